//! ClickHouse: its types and catalog, and how statements and rows reach it.

pub mod catalog;
pub mod connection;
pub mod http;
pub mod ledger;
pub mod lock;
pub mod mutations;
pub mod native;
pub mod relay;
pub mod settings;
pub mod shards;
pub mod survey;
pub mod upload;
