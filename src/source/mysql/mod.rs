//! MySQL: its types and catalog, the two ways to reach it, key ranges and the row reader.

pub mod binlog;
pub mod catalog;
pub mod changed;
pub mod connect;
pub mod direct;
pub mod endpoint;
pub mod gateway;
pub mod identity;
pub mod indexes;
pub mod inherited;
pub mod keys;
pub mod login;
pub mod ranges;
pub mod reader;
pub mod reading;
pub mod replica;
pub mod rows;
pub mod selection;
pub mod server;
pub mod variables;
