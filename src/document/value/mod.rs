//! Single values: reading them from the binlog or from a SELECT, and writing them as text.

pub mod cell;
pub mod charset;
pub mod decimal;
pub mod json;
pub mod spatial;
pub mod temporal;
pub mod text;
