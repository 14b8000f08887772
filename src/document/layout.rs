//! A table's columns and keys, as far as they decide its documents.

use serde::{Deserialize, Serialize};

use super::Charset;
use crate::table::TableName;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layout {
    pub name: TableName,
    pub columns: Vec<Column>,
    /// The unique keys made of NOT NULL columns, the primary key first.
    pub keys: Vec<UniqueKey>,
    /// MariaDB's system versioning, which logs history rows as inserts and deletes as updates.
    pub versioned: bool,
    pub estimated_rows: u64,
    pub estimated_row_bytes: u64,
}

impl Layout {
    /// A column's ordinal. As in MySQL, the case of its name does not matter.
    pub fn find(&self, name: &str) -> Option<usize> {
        let name = name.to_lowercase();
        self.columns.iter().position(|column| column.name.to_lowercase() == name)
    }
}

pub type UniqueKey = Vec<KeyPart>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyPart {
    pub column: usize,
    pub descending: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    /// The type as the server prints it.
    pub sql_type: String,
    pub nullable: bool,
    /// The most bytes that a string column holds.
    pub max_bytes: u64,
    /// The names of the character set and the collation.
    pub collation: Option<(String, String)>,
    /// The expression of a generated column.
    pub generated: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Kind {
    Integer {
        bytes: u8,
        unsigned: bool,
    },
    Year,
    Bit {
        bits: u8,
    },
    Decimal {
        precision: u8,
        scale: u8,
    },
    Float,
    Double,
    /// A stored layout leaves the charset out. It is loaded again from the column's collation.
    Text(#[serde(skip)] Charset),
    /// The log leaves out the zero bytes that fill a BINARY up to `width`, which is 0 for the other binary types.
    Binary {
        width: u8,
    },
    Enum(Vec<Label>),
    Set(Vec<Label>),
    Date,
    DateTime {
        digits: u8,
    },
    Timestamp {
        digits: u8,
    },
    Time {
        digits: u8,
    },
    /// MySQL's binary JSON.
    Json,
    /// MariaDB's JSON: text with a check.
    JsonText(#[serde(skip)] Charset),
    Spatial,
    Vector,
    Uuid,
    Inet4,
    Inet6,
    /// A type that is known only by the text that SELECT gives.
    Other,
}

impl Kind {
    pub(super) fn is_date(&self) -> bool {
        matches!(self, Self::Date | Self::DateTime { .. } | Self::Timestamp { .. })
    }

    pub(super) fn is_json(&self) -> bool {
        matches!(self, Self::Json | Self::JsonText(_))
    }

    /// Whether a value has one plain text, which ids, routing, index names and filters need.
    pub(super) fn is_scalar(&self) -> bool {
        !self.is_json() && !matches!(self, Self::Spatial | Self::Vector)
    }

    /// The least and the greatest value of a type of whole numbers.
    pub(super) fn range(&self) -> Option<(i128, i128)> {
        match *self {
            Self::Integer { bytes, unsigned: true } => Some((0, (1 << (8 * bytes)) - 1)),
            Self::Integer { bytes, unsigned: false } => Some((-(1 << (8 * bytes - 1)), (1 << (8 * bytes - 1)) - 1)),
            Self::Bit { bits } => Some((0, (1 << bits) - 1)),
            Self::Year => Some((0, 2155)),
            _ => None,
        }
    }

    /// The digits after the point of a temporal type.
    pub(super) fn digits(&self) -> u8 {
        match *self {
            Self::DateTime { digits } | Self::Timestamp { digits } | Self::Time { digits } => digits,
            _ => 0,
        }
    }
}

/// A member of an ENUM or a SET.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub text: String,
    /// False where `information_schema` may have put `?` for a character that it cannot show.
    pub exact: bool,
}
