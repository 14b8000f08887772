//! A setting's text, and where it came from.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::builder::{StringValueParser, TypedValueParser};
use clap::parser::ValueSource;
use parking_lot::Mutex;
use serde::de::{Deserialize, Deserializer, Error};
use toml::{Spanned, Value};

use super::file::Source;
use super::secret::Secret;
use crate::fault::Fault;

/// A setting's raw text. It accepts any text, so that clap and toml never quote a password in an error.
#[derive(Clone, Default)]
pub(super) struct Given {
    values: Arc<Mutex<Vec<String>>>,
    /// Where it stands in the file.
    offset: usize,
}

impl Given {
    fn new(values: Vec<String>, offset: usize) -> Self {
        Self { values: Arc::new(Mutex::new(values)), offset }
    }
}

impl fmt::Debug for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<given>")
    }
}

/// Empty text counts as not given: service managers and containers pass unset variables that way.
impl From<String> for Given {
    fn from(text: String) -> Self {
        Self::new(if text.is_empty() { Vec::new() } else { vec![text] }, 0)
    }
}

impl<'de> Deserialize<'de> for Given {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = |value| match value {
            Value::String(text) => Ok(text),
            Value::Integer(number) => Ok(number.to_string()),
            other => Err(D::Error::custom(format!("expected text in quotes, found {}", other.type_str()))),
        };
        let spanned = Spanned::<Value>::deserialize(deserializer)?;
        let offset = spanned.span().start;
        match spanned.into_inner() {
            Value::Array(items) => Ok(Self::new(items.into_iter().map(text).collect::<Result<_, _>>()?, offset)),
            single => Ok(Self { offset, ..text(single)?.into() }),
        }
    }
}

/// Parses a repeatable flag. Of a global flag given on both sides of the subcommand, clap keeps only the values after
/// it. Both sides share this parser, so every occurrence adds to one list and yields that list. The order is
/// clap's own, not always the order typed.
#[derive(Clone, Default)]
pub(super) struct ListParser(Given);

impl TypedValueParser for ListParser {
    type Value = Given;

    fn parse_ref(&self, command: &clap::Command, arg: Option<&clap::Arg>, value: &OsStr) -> Result<Given, clap::Error> {
        self.0.values.lock().push(StringValueParser::new().parse_ref(command, arg, value)?);
        Ok(self.0.clone())
    }

    fn parse_ref_(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
        source: ValueSource,
    ) -> Result<Given, clap::Error> {
        if source == ValueSource::CommandLine {
            return self.parse_ref(command, arg, value);
        }
        let list = StringValueParser::new().parse_ref(command, arg, value)?;
        Ok(Given::new(list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect(), 0))
    }
}

/// One setting's values, from the source that has priority. Empty if it was not given.
pub(super) struct Setting {
    pub values: Vec<String>,
    /// The setting's name and source, for messages.
    name: String,
    /// The configuration file's folder, if the values come from that file.
    folder: Option<PathBuf>,
}

impl Setting {
    pub fn choose(key: &str, flag: Option<&Given>, in_file: Option<&Given>, file: &Source) -> Self {
        let values = flag.map(|given| given.values.lock().clone()).unwrap_or_default();
        match in_file {
            Some(given) if values.is_empty() => Self {
                values: given.values.lock().clone(),
                name: format!("{}: `{key}`", file.place(given.offset)),
                folder: Some(file.folder().to_owned()),
            },
            _ => {
                let name = format!("--{} (BINLOG2ES_{})", key.replace('_', "-"), key.to_uppercase());
                Self { values, name, folder: None }
            }
        }
    }

    pub fn fault(&self, cause: &str, remedy: impl Into<String>) -> Fault {
        Fault::new(format!("{} {cause}", self.name), remedy)
    }

    pub fn is_given(&self) -> bool {
        !self.values.is_empty()
    }

    /// Whether this is from the file and `other` from a flag or the environment.
    pub fn is_overridden_by(&self, other: &Self) -> bool {
        self.is_from_file() && !other.is_from_file() && other.is_given()
    }

    pub fn is_from_file(&self) -> bool {
        self.folder.is_some()
    }

    pub fn text(&self) -> Result<Option<&str>, Fault> {
        match self.values.as_slice() {
            [] => Ok(None),
            [text] => Ok(Some(text)),
            _ => Err(self.fault("is a list", "give one value")),
        }
    }

    pub fn parse<T>(&self, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, Fault> {
        self.text()?
            .map(|text| parse(text).ok_or_else(|| self.fault("is not valid", format!("give {wanted}"))))
            .transpose()
    }

    pub fn path(&self) -> Result<Option<PathBuf>, Fault> {
        Ok(self.text()?.map(|path| self.locate(path)))
    }

    /// A relative path in the file starts from the file's folder.
    pub fn locate(&self, path: &str) -> PathBuf {
        self.folder.as_deref().unwrap_or(Path::new("")).join(path)
    }

    /// The content of the file that this names, without what editors and `echo` put around it.
    pub fn read_secret(&self) -> Result<Option<Secret>, Fault> {
        let Some(path) = self.path()? else { return Ok(None) };
        let text = super::file::read_text(&path).map_err(|error| {
            self.fault(
                &format!("names a file that cannot be read: {error}"),
                "give the path of a file that this user can read",
            )
        })?;
        match text.trim_end_matches('\n') {
            "" => Err(self.fault("names an empty file", "put the secret in it, alone on one line")),
            secret => Ok(Some(Secret::new(secret))),
        }
    }
}
