//! The two kinds of error that have a remedy, and the one function that decides what an error means.

use std::fmt;

/// A failure that waiting will not mend: what is wrong, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    pub cause: String,
    pub remedy: String,
}

/// A failure of one server that may pass by itself.
#[derive(Debug)]
pub struct Outage {
    side: Side,
    fault: Fault,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Source,
    Index,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Policy {
    Stop,
    /// Try again, and show the error in the status meanwhile. The side is None for an error of an unknown kind.
    Retry(Option<Side>),
}

pub fn policy(error: &anyhow::Error) -> Policy {
    match Fault::of(error) {
        Some(_) => Policy::Stop,
        None => Policy::Retry(error.downcast_ref::<Outage>().map(|outage| outage.side)),
    }
}

impl Fault {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }

    /// The same words for a failure that may pass by itself.
    pub fn outage(self, side: Side) -> Outage {
        Outage { side, fault: self }
    }

    pub fn of(error: &anyhow::Error) -> Option<&Self> {
        error.downcast_ref()
    }

    /// The cause and the remedy of either kind of error.
    pub fn explaining(error: &anyhow::Error) -> Option<&Self> {
        Self::of(error).or_else(|| error.downcast_ref::<Outage>().map(|outage| &outage.fault))
    }
}

/// The error in one line. It ends with its remedy, if it has one.
pub fn describe(error: &anyhow::Error) -> String {
    let (mut parts, last) = (Vec::<String>::new(), Fault::explaining(error).map(Fault::to_string));
    for part in error.chain().map(ToString::to_string) {
        let is_last = Some(&part) == last.as_ref();
        // Some libraries repeat their source's words.
        if parts.last().is_none_or(|previous| !previous.contains(&part)) {
            parts.push(part);
        }
        if is_last {
            break;
        }
    }
    parts.join(": ")
}

/// What went wrong, without the remedy.
pub fn cause_of(error: &anyhow::Error) -> String {
    Fault::explaining(error).map_or_else(|| describe(error), |fault| fault.cause.clone())
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. Remedy: {}", self.cause, self.remedy)
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fault.fmt(f)
    }
}

impl std::error::Error for Fault {}
impl std::error::Error for Outage {}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn the_type_decides_and_not_the_words() {
        let fault = || Fault::new("a. Remedy: b", "c");
        let outage = anyhow!("detail").context(fault().outage(Side::Index)).context("while writing");
        assert_eq!(policy(&outage), Policy::Retry(Some(Side::Index)));
        assert_eq!(describe(&outage), "while writing: a. Remedy: b. Remedy: c");
        assert_eq!(cause_of(&outage), "a. Remedy: b");
        assert_eq!(policy(&anyhow!(fault()).context("while reading")), Policy::Stop);
        assert_eq!(policy(&anyhow!("{}", fault())), Policy::Retry(None));
    }
}
