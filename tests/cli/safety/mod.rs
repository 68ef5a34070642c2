//! Whatever fails, other tenants are untouched, and the same command finishes the job.

pub mod cluster;
mod connections;
mod crashes;
mod deletes;
pub mod faults;
pub mod gate;
pub mod grants;
mod late_writes;
mod live;
pub mod orders;
mod passwords;
mod races;
mod replica;
mod settings;
mod swap;
mod targets;
mod tenants;
pub mod tls;
