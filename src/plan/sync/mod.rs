//! Planning a round of `sync`: which rows to read again, and how they replace the old ones.

pub mod comparison;
pub mod keys;
pub mod patch;
pub mod sweep;
pub mod versions;

use std::fmt;

/// Ends a round's work on keys, and says why the rows are copied in full instead.
#[derive(Debug, Clone)]
pub struct FullCopy(pub String);

impl FullCopy {
    pub fn because(reason: impl Into<String>) -> Self {
        Self(reason.into())
    }
}

impl fmt::Display for FullCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for FullCopy {}
