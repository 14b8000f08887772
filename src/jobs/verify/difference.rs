//! Which fields of two documents differ. Order and spacing do not count, and no digit of a number is lost.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::value::RawValue;

/// Deeper than any JSON that MySQL stores.
const MOST_DEPTH: usize = 110;
/// Two numbers this short are the same if their doubles are.
const EXACT_DIGITS: usize = 15;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Missing,
    Differing,
    Extra,
}

#[derive(Serialize)]
pub struct Difference {
    pub kind: Kind,
    pub table: String,
    pub index: String,
    pub id: String,
    pub fields: Vec<String>,
    /// Only under `--values`.
    #[serde(flatten)]
    pub values: Option<Values>,
}

/// Both sides of the fields that differ. A field that the row lacks is left out, since a rule may keep it out.
#[derive(Default, Serialize)]
pub struct Values {
    row: BTreeMap<String, Box<RawValue>>,
    document: BTreeMap<String, Box<RawValue>>,
    /// `queued` or `dead letter`, if the row is one of these.
    pub pending: Option<&'static str>,
}

impl Values {
    /// With no document, all of the row is shown.
    pub fn new(row: &[u8], document: Option<&[u8]>, fields: &[String]) -> Self {
        let members = |json| serde_json::from_slice::<BTreeMap<String, Box<RawValue>>>(json).unwrap_or_default();
        let (mut row, mut stored) = (members(row), document.map(members).unwrap_or_default());
        row.retain(|field, _| document.is_none() || fields.contains(field));
        stored.retain(|field, _| row.contains_key(field));
        Self { row, document: stored, pending: None }
    }
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = format!("{:?}", self.kind).to_lowercase();
        let id: String =
            self.id.chars().flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] }).collect();
        write!(f, "{}", format!("{kind} {} {id} {}", self.table, self.fields.join(",")).trim_end())?;
        let Some(Values { row, document, pending }) = &self.values else { return Ok(()) };
        pending.iter().try_for_each(|pending| write!(f, " ({pending})"))?;
        for (field, value) in row {
            // Another writer's JSON may hold line breaks between its tokens.
            let stored =
                document.get(field).map_or("nothing".into(), |stored| stored.get().replace(char::is_control, " "));
            write!(f, "\n  {}: the row has {value}, the document has {stored}", field.escape_debug())?;
        }
        Ok(())
    }
}

type Members<'a> = BTreeMap<String, &'a RawValue>;

pub fn differing_fields(row: &[u8], document: &[u8]) -> Vec<String> {
    if row == document {
        return Vec::new();
    }
    let [row, document] = [row, document].map(|json| serde_json::from_slice::<Members<'_>>(json).unwrap_or_default());
    differing_members(&row, &document, 0).cloned().collect()
}

fn differing_members<'a>(a: &'a Members<'_>, b: &'a Members<'_>, depth: usize) -> impl Iterator<Item = &'a String> {
    let names: BTreeSet<_> = a.keys().chain(b.keys()).collect();
    names
        .into_iter()
        .filter(move |name| !a.get(*name).zip(b.get(*name)).is_some_and(|(a, b)| same(a.get(), b.get(), depth)))
}

fn same(a: &str, b: &str, depth: usize) -> bool {
    fn both<'a, T: serde::Deserialize<'a>>(a: &'a str, b: &'a str) -> Option<(T, T)> {
        serde_json::from_str(a).ok().zip(serde_json::from_str(b).ok())
    }
    if a == b || depth > MOST_DEPTH {
        a == b
    } else if let Some((a, b)) = both::<Members<'_>>(a, b) {
        differing_members(&a, &b, depth + 1).next().is_none()
    } else if let Some((a, b)) = both::<Vec<&RawValue>>(a, b) {
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a.get(), b.get(), depth + 1))
    } else if let Some((a, b)) = both::<String>(a, b) {
        a == b
    } else {
        a.len().max(b.len()) <= EXACT_DIGITS && both::<f64>(a, b).is_some_and(|(a, b)| a == b)
    }
}

#[cfg(test)]
mod tests {
    use super::differing_fields;

    fn differing(a: &str, b: &str) -> Vec<String> {
        differing_fields(a.as_bytes(), b.as_bytes())
    }

    #[test]
    fn spelling_is_no_difference() {
        assert!(
            differing(r#"{"a":{"x":[1.10,"é"],"y":null},"b":1}"#, r#"{"b":1.0,"a":{"y":null, "x":[1.1,"\u00e9"]}}"#)
                .is_empty()
        );
    }

    #[test]
    fn the_last_digit_and_a_lacking_field_are() {
        let (row, document) =
            (r#"{"a":[123456789012345678.91],"b":null,"c":"1"}"#, r#"{"a":[123456789012345678.92],"c":1,"d":0}"#);
        assert_eq!(differing(row, document), ["a", "b", "c", "d"]);
    }
}
