//! Keys and ids: from a row's cells to its `_id`, and back.

use std::borrow::Cow;

use sha2::{Digest, Sha256};

use crate::document::value::cell::Cell;
use crate::document::value::text::{utf8, write_escaped};
use crate::document::{Key, Plan};

const MAX_ID_BYTES: usize = 512;
const HASH_MARK: &str = "sha256-";
const HASH_DIGITS: usize = 64;
/// The longest start of an id that leaves room for a hash.
pub const MAX_HEAD_BYTES: usize = MAX_ID_BYTES - HASH_MARK.len() - HASH_DIGITS;

/// Whether an id belongs to a plan's table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Owner {
    /// The id has another prefix, or belongs to another table.
    Other,
    Key(Key),
    /// The id belongs to this table, but holds only a hash of the key.
    Hashed,
}

pub fn escape_part(part: &str) -> Cow<'_, str> {
    if part.contains(['%', ':']) { part.replace('%', "%25").replace(':', "%3A").into() } else { part.into() }
}

/// `None` if `escape_part` cannot produce this text.
pub fn unescape_part(escaped: &str) -> Option<String> {
    Some(escaped.replace("%3A", ":").replace("%25", "%")).filter(|part| escape_part(part) == escaped)
}

impl Owner {
    pub fn into_key(self) -> Option<Key> {
        if let Self::Key(key) = self { Some(key) } else { None }
    }
}

/// What stands before the key in an id: the prefix, and the table's name where ids include it.
pub fn id_head(id_prefix: &str, table: Option<&crate::table::TableName>) -> String {
    table.map_or_else(|| id_prefix.to_owned(), |table| format!("{id_prefix}{}:", escape_part(&table.to_string())))
}

impl Plan {
    /// `None` if a cell of the key cannot be read.
    #[inline]
    pub(in crate::document) fn key_from<'a>(
        &self,
        cell: &impl Fn(usize) -> Option<Cell<'a>>,
        scratch: &mut Vec<u8>,
    ) -> Option<Key> {
        let mut key = Key::default();
        for (index, part) in self.key.iter().enumerate() {
            if index > 0 {
                key.push(':');
            }
            match cell(part.column)? {
                Cell::Null => return None,
                Cell::Signed(number) => key.push_str(itoa::Buffer::new().format(number)),
                Cell::Unsigned(number) => key.push_str(itoa::Buffer::new().format(number)),
                cell => {
                    let text = self.text_of(part.column, cell, scratch)?;
                    key.push_str(&if self.key.len() > 1 { escape_part(&text) } else { Cow::Borrowed(&*text) });
                }
            }
        }
        Some(key)
    }

    pub(in crate::document) fn text_of<'s>(
        &self,
        column: usize,
        cell: Cell,
        scratch: &'s mut Vec<u8>,
    ) -> Option<Cow<'s, str>> {
        scratch.clear();
        cell.write_text(&self.layout.columns[column].kind, self.zone.as_ref(), scratch)?;
        Some(utf8(scratch))
    }

    /// Appends the `_id` as the contents of a JSON string.
    #[inline]
    pub fn write_id(&self, key: &str, out: &mut Vec<u8>) {
        if !self.id_head.is_empty() {
            write_escaped(&self.id_head, out);
        }
        write_escaped(&self.id_tail(key), out);
    }

    pub fn id(&self, key: &str) -> String {
        [self.id_head.as_str(), &self.id_tail(key)].concat()
    }

    /// A hash replaces only the key, so that the id still shows its prefix and its table.
    #[inline]
    fn id_tail<'a>(&self, key: &'a str) -> Cow<'a, str> {
        let tail = if self.table_makes_composite() { escape_part(key) } else { key.into() };
        if (1..=MAX_ID_BYTES).contains(&(self.id_head.len() + tail.len())) {
            return tail;
        }
        let digest = Sha256::new().chain_update(&self.id_head).chain_update(&*tail).finalize();
        format!("{HASH_MARK}{}", hex::encode(digest)).into()
    }

    /// Whether a key of one column becomes the second part of an id, and so needs escaping.
    fn table_makes_composite(&self) -> bool {
        self.merged && self.key.len() == 1
    }

    pub fn key_of(&self, id: &str) -> Owner {
        let Some(tail) = id.strip_prefix(&self.id_head) else { return Owner::Other };
        let is_digest = |text: &str| text.len() == HASH_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        if tail.strip_prefix(HASH_MARK).is_some_and(is_digest) {
            Owner::Hashed
        } else if self.table_makes_composite() {
            unescape_part(tail).map_or(Owner::Other, |key| Owner::Key(key.into()))
        } else {
            Owner::Key(tail.into())
        }
    }
}
