//! The types, names, conditions and quoting of both sides. Nothing here talks to a server.

pub mod clickhouse;
pub mod mysql;
