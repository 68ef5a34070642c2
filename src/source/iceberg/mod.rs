//! An Iceberg table as a source. ClickHouse reads it; we choose the snapshot and the casts.

pub mod location;
pub mod relation;
pub mod snapshot;
