//! Deciding what to do. Nothing here does I/O: a plan is plain data, built from what was inspected.

pub mod cast;
pub mod checksum;
pub mod columns;
pub mod copy;
pub mod create;
pub mod drift;
pub mod folding;
pub mod hazards;
pub mod insert;
pub mod job;
pub mod loading;
pub mod masks;
pub mod moment;
pub mod options;
pub mod program;
pub mod refusal;
pub mod route;
pub mod rules;
pub mod saved;
pub mod scope;
pub mod sharding;
pub mod sync;
pub mod table;
pub mod ttl;
pub mod work_tables;
