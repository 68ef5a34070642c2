//! The ways to read a table as it was at one moment, and what is recorded of that moment.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::source::mysql::binlog::Bookmark;

/// How a load comes to hold one moment of its source. The ledger stores these names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// Ranges side by side. The rows that the binlog shows changing meanwhile are read again in a snapshot.
    CaughtUp,
    /// Ranges side by side, of a table whose times show that it has not changed.
    Unchanged,
    /// Range after range in one snapshot, on a connection of ours.
    Snapshot,
    /// One statement that ClickHouse sends.
    Statement,
    /// Ranges side by side, each at a moment of its own.
    NoSnapshot,
    /// The source holds still: it is Iceberg, or the caller's snapshot.
    Still,
    /// The same, for some of the scope's rows, whose number is for the caller to judge.
    ByKey,
}

impl Method {
    /// Whether a later run can take up its finished ranges.
    pub fn is_resumable(self) -> bool {
        matches!(self, Self::CaughtUp | Self::Unchanged | Self::NoSnapshot | Self::Still)
    }

    /// For a dry run.
    pub fn intent(self) -> &'static str {
        match self {
            Self::CaughtUp => {
                "Count the source. Rows that its binlog shows changing during the load are then read again, in a snapshot."
            }
            Self::Unchanged => {
                "Count the source. If its times show a change during the load, it is read again in one snapshot."
            }
            Self::Snapshot => "Count the source, in the snapshot that the load reads.",
            _ => "Count the source, beside the load.",
        }
    }
}

/// The moment of the source that some rows are of.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    /// By our clock, in UTC.
    pub time: String,
    pub method: Method,
    /// The rows hold all that was logged up to here.
    pub binlog: Option<String>,
    pub gtids: Option<String>,
    /// Whether they may hold later changes too.
    pub is_later: bool,
    /// How many keys a catch-up has read again.
    pub read_again: u64,
}

impl Moment {
    /// At `time`, and not before `logged`.
    pub fn new(method: Method, time: SystemTime, logged: Option<&Bookmark>) -> Self {
        let logged = logged.filter(|logged| logged.awaited && method != Method::NoSnapshot);
        Self {
            time: humantime::format_rfc3339_millis(time).to_string(),
            method,
            binlog: logged.map(|logged| logged.position.to_string()),
            gtids: logged.map(|logged| logged.gtids.clone()).filter(|gtids| !gtids.is_empty()),
            is_later: true,
            read_again: 0,
        }
    }
}
