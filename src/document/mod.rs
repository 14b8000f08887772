//! Turns rows into documents. Nothing here does I/O.
//!
//! | Module | Job |
//! |---|---|
//! | `layout` | A table's columns and keys |
//! | `rule` | A `[[rule]]` of the configuration file, with its filter and its index name |
//! | `mapping` | The index's mapping, and the form in which it wants each field |
//! | `plan` | Those three compiled together; document ids |
//! | `binlog`, `select` | The two sources of rows. Both produce a `change` |
//! | `value` | Single values of each SQL type |
//!
//! A row must give the same bytes from both sources. So each source only converts its own encoding to a `Cell`, and
//! all later steps are shared: the fields, the key, the filter, the index name and the routing. If the binlog does not
//! hold a value exactly, the decoder does not guess. It asks for the row to be read again from MySQL.

mod binlog;
mod change;
mod layout;
mod mapping;
mod plan;
mod rule;
mod select;
#[cfg(test)]
mod tests;
mod value;

pub use binlog::decoder::Decoder;
pub use binlog::table_map::{RowsKind, TableMap, table_of};
pub use change::{Change, Decoded, Key, Place, Places, Row};
pub use layout::{Column, KeyPart, Kind, Label, Layout, UniqueKey};
pub use plan::id::{Owner, id_head};
pub use plan::{Plan, Target};
pub use rule::Rule;
pub use rule::index_name::{check_index_name, glob, overlap};
pub use select::scope::Scope;
pub use value::charset::{Charset, CodeTable};
pub use value::text::write_escaped;
