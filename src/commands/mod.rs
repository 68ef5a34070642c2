//! What each command does, once its flags are validated into a job.

pub mod connect;
pub mod copy;
pub mod doctor;
pub mod find;
pub mod homes;
pub mod planning;
pub mod purge;
pub mod run;
pub mod status;
pub mod sync;
pub mod tenants;
pub mod verify;
