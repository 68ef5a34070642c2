//! Doing it: inspect, plan, load into staging, verify, publish, ledger.

pub mod changes;
pub mod checksum;
pub mod live;
pub mod load;
pub mod login_refusal;
pub mod origin;
pub mod pipeline;
pub mod progress;
pub mod publishing;
pub mod recover;
pub mod repair;
pub mod reread;
pub mod resume;
pub mod target_check;
pub mod throttle;
pub mod transfer;
