//! Row events to changes of documents.

pub mod decoder;
pub mod table_map;
