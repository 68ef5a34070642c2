//! Where rows come from.

pub mod iceberg;
pub mod mysql;
