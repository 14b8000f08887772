//! Everything that is read from MySQL: the binlog, layouts and rows.

pub mod cascade;
mod compressed;
pub mod events;
pub mod gtid;
mod link;
pub mod locate;
pub mod log;
pub mod position;
mod rows;
pub mod schema;
pub mod server;
mod session;
pub mod statement;
#[cfg(test)]
mod tests;
mod variables;
mod visibility;
mod wire;
