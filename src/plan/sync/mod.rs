//! Planning a round of `sync`: which rows to read again, and how they replace the old ones.

pub mod comparison;
pub mod keys;
pub mod patch;
pub mod versions;
