//! A target table, its types, and the SQL that names it.

pub mod quote;
pub mod syntax;
pub mod table;
pub mod types;
