//! A source table, its types, and the SQL that reads it.

pub mod link;
pub mod quote;
pub mod select;
pub mod table;
pub mod types;
