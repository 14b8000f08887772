//! The TOML file.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::options::Options;
use super::secret::mask;
use crate::document::Rule;
use crate::fault::Fault;

/// Enough for tens of thousands of rules. A wrong path, such as a device or a dump, then fails quickly.
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Source {
    path: PathBuf,
    text: String,
}

impl Source {
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub fn place(&self, offset: usize) -> String {
        let line = 1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        format!("{}, line {line}", self.path.display())
    }

    /// Built from the bare message, because toml's own rendering quotes the line.
    fn fault(&self, error: &toml::de::Error) -> Fault {
        let place = self.place(error.span().map_or(0, |span| span.start));
        let message = error.message();
        let (found, expected) = message.rsplit_once(", expected ").unwrap_or((message, ""));
        if let Some(key) = found.strip_prefix("unknown field ") {
            let is_in_rule = !expected.contains("`rule`");
            let hint = if is_in_rule { "; a setting goes above the first [[rule]]" } else { "" };
            Fault::new(format!("{place}: unknown key {}", mask(key)), format!("use {expected}{hint}"))
        } else if found.starts_with("invalid type: map") && expected == "a sequence" {
            Fault::new(format!("{place}: expected a list, found a table"), "start each rule with [[rule]]")
        } else if found.starts_with("invalid type") || found.starts_with("invalid value") {
            // What was found is the value itself.
            Fault::new(format!("{place}: the value has the wrong type"), format!("give {expected}"))
        } else {
            Fault::new(format!("{place}: {}", mask(message)), "correct the line; the file is TOML, with text in quotes")
        }
    }
}

pub(super) fn read(path: &Path) -> Result<(Options, Vec<Rule>, Source), Fault> {
    let text = read_text(path).map_err(|error| {
        let cause = format!("The configuration file {} cannot be read: {error}", mask(&path.to_string_lossy()));
        Fault::new(cause, "give --config a TOML file in UTF-8 that this user can read")
    })?;
    let source = Source { path: path.to_owned(), text };
    let mut options: Options = toml::from_str(&source.text).map_err(|error| source.fault(&error))?;
    for rule in &options.rule {
        let placed =
            |fault: Fault| Fault::new(format!("{}: {}", source.place(rule.span().start), fault.cause), fault.remedy);
        rule.get_ref().validate().map_err(placed)?;
    }
    let rules = options.rule.drain(..).map(toml::Spanned::into_inner).collect();
    Ok((options, rules, source))
}

/// Without a byte order mark, and with plain line ends, which toml would keep as they are inside long strings.
pub(super) fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is over 16 MiB"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.replace("\r\n", "\n")),
        (_, _, true) => Err(io::Error::other("it is not UTF-8")),
    }
}
