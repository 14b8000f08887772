//! Rows to documents: cells to JSON, ids, mappings and rules. No I/O.
//!
//! A row reaches the index by two roads, the binlog and SELECT, and must give the same bytes by both. So each road
//! only turns its own encoding into a `Cell`, which borrows from its input, and everything after that is shared: the
//! field writers, the key, the filter and the place. What the log does not tell exactly is never guessed: the decoder
//! asks for the row to be read again.

mod cell;
mod change;
mod charset;
mod date_format;
mod date_shape;
mod decimal;
mod decoder;
mod field;
mod filter;
mod id;
mod index_name;
mod json;
mod layout;
mod mapping;
mod plan;
mod recognise;
mod rule;
mod select;
mod spatial;
mod table_map;
mod temporal;
#[cfg(test)]
mod tests;
mod text;
mod timestamp_key;

pub use change::{Change, Decoded, Key, Place, Places, Row};
pub use charset::{Charset, CodeTable};
pub use decoder::Decoder;
pub use id::Owner;
pub use index_name::check_index_name;
pub use layout::{Column, KeyPart, Kind, Label, Layout, UniqueKey};
pub use plan::{Plan, Target};
pub use rule::Rule;
pub use table_map::{RowsKind, TableMap, table_of};
pub use text::write_escaped;
