//! Keeps passwords out of whatever is printed.

use std::fmt;

use clap::error::{ContextKind, ContextValue};
use percent_encoding::percent_decode_str;
use url::Url;

use super::given::Setting;
use crate::fault::Fault;

const HIDDEN: &str = "<hidden>";

/// Has no `Display` and no `Serialize`, so it can only leak through `expose`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(secret: impl Into<String>) -> Self {
        Self(secret.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}

/// Hides text that may be a URL with a password.
pub(super) fn mask(text: &str) -> &str {
    if text.contains("://") || (text.contains(':') && text.contains('@')) { HIDDEN } else { text }
}

/// clap quotes an argument that it did not expect, such as a URL whose flag was left out.
pub fn without_secrets(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue] {
        if matches!(error.get(kind), Some(ContextValue::String(text)) if mask(text) == HIDDEN) {
            error.insert(kind, ContextValue::String(HIDDEN.into()));
            error.remove(ContextKind::Suggested);
        }
    }
    error
}

/// A URL, and the credentials that were taken out of it.
pub(super) struct Login {
    pub url: Url,
    pub user: String,
    pub password: Option<Secret>,
}

impl Login {
    pub fn parse(text: &str, schemes: [&str; 2], setting: &Setting, form: &str) -> Result<Self, Fault> {
        let invalid = |why: &str| {
            let remedy = format!("write it as {form}, with # / ? % in a password as %23 %2F %3F %25");
            setting.fault(&format!("is not a valid URL: {why}"), remedy)
        };
        let mut url = Url::parse(text).map_err(|error| invalid(&error.to_string()))?;
        if !schemes.contains(&url.scheme()) {
            return Err(invalid(&format!("it does not start with {}:// or {}://", schemes[0], schemes[1])));
        }
        // In `user:12/34@host` the password would pass for a port and a path, and be printed as such.
        if url.fragment().is_some() || url.path().contains('@') {
            return Err(invalid("it has a stray # or @"));
        }
        let decode = |part| decode(part).ok_or_else(|| invalid("a % escape is not UTF-8"));
        let (user, password) = (decode(url.username())?, url.password().map(decode).transpose()?.map(Secret));
        url.set_password(None).and_then(|()| url.set_username("")).map_err(|()| invalid("it has no host"))?;
        Ok(Self { url, user, password })
    }
}

pub(super) fn decode(part: &str) -> Option<String> {
    percent_decode_str(part).decode_utf8().ok().map(Into::into)
}

/// A password file has priority over a password in the URL, unless the URL is a flag or a variable and the password
/// file is named only in the configuration file.
pub(super) fn choose(in_place: Option<Secret>, place: &Setting, file: &Setting) -> Result<Option<Secret>, Fault> {
    if in_place.is_some() && file.is_overridden_by(place) { Ok(in_place) } else { Ok(file.read_secret()?.or(in_place)) }
}
