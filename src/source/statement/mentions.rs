//! The table and database names that may appear in a statement whose effect is unknown.

use std::fmt;

use sqlparser::tokenizer::Token;

use super::tokens::{Readings, identifier};
use crate::table::TableName;

#[derive(Clone, PartialEq, Eq)]
pub struct Mentions {
    /// In lower case: the statement without its strings and comments where they can be told apart, or else all of it.
    text: String,
    default_database: String,
}

impl Mentions {
    pub(super) fn new(sql: &[u8], readings: &Readings, default_database: &str) -> Self {
        let text = if readings.are_whole {
            let tokens = readings.each.iter().flatten();
            let shown = |token| identifier(token).unwrap_or(if *token == Token::Period { "." } else { "?" });
            tokens.flat_map(|token| [shown(token), " "]).collect::<String>().to_lowercase()
        } else {
            String::from_utf8_lossy(sql).to_lowercase()
        };
        Self { text, default_database: default_database.to_lowercase() }
    }

    /// Whether the statement may name `table`, in any case. True when that cannot be told.
    pub fn table(&self, table: &TableName) -> bool {
        self.database(&table.database) && self.has_name(&table.table, |_| true)
    }

    /// Whether `database` is the default one, or may qualify a name.
    pub fn database(&self, database: &str) -> bool {
        // A comment may stand between the name and its dot.
        let qualifies =
            |after: &str| after.trim_start_matches(['`', '"']).trim_start().starts_with(['.', '/', '*', '#', '-']);
        database.to_lowercase() == self.default_database || self.has_name(database, qualifies)
    }

    fn has_name(&self, name: &str, accepts_rest: impl Fn(&str) -> bool) -> bool {
        let may_be_spelled_otherwise =
            name.contains(['`', '"']) || (!name.is_ascii() && self.text.contains(char::REPLACEMENT_CHARACTER));
        // A digit before a name may be the version of a `/*!` comment.
        let starts_name = |ch: char| ch.is_ascii_alphabetic() || matches!(ch, '_' | '$');
        may_be_spelled_otherwise
            || self.text.match_indices(&name.to_lowercase()).any(|(at, found)| {
                let (before, after) = (&self.text[..at], &self.text[at + found.len()..]);
                !before.ends_with(starts_name)
                    && !after.starts_with(|ch: char| starts_name(ch) || ch.is_ascii_digit())
                    && accepts_rest(after)
            })
    }
}

/// The text may hold row values and passwords.
impl fmt::Debug for Mentions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mentions").field("default_database", &self.default_database).finish_non_exhaustive()
    }
}
