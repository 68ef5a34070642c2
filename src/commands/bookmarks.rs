//! The place in the binlog that a `copy` saves, so that a `sync` can go on from it.

use std::collections::HashMap;

use anyhow::Result;

use crate::cancel;
use crate::plan::copy::CopyPlan;
use crate::plan::saved::Mark;
use crate::source::mysql::binlog::stamp::Stamp;
use crate::source::mysql::binlog::{Binlog, Bookmark, Position};
use crate::source::mysql::replica;
use crate::source::{ChangeLog, Source};

/// Up to this size a scope's checksum costs less than to wait out a second.
pub const SMALL_SCOPE: u64 = 50_000;

/// The binlog's end, taken before any row is read.
pub struct Bookmarks {
    binlog: Binlog,
    end: Position,
    stamps: HashMap<String, Stamp>,
    awaited: bool,
}

impl Bookmarks {
    /// `None` where the binlog is of no use. A copy does not need it, so no failure here stops one.
    pub fn take(source: &dyn Source, tables: Option<&[String]>) -> Option<Self> {
        let ChangeLog::Mysql(reader) = source.changes() else { return None };
        reader.direct()?;
        let binlog = Binlog::open(reader, replica::replication(reader).ok()?).ok()?;
        let stamps = binlog.stamps(&reader.database, tables).ok()?;
        let end = binlog.scan(Vec::new()).ok()?.end.ok()?;
        Some(Self { awaited: binlog.watch_commits().ok()?, binlog, end, stamps })
    }

    /// Where commits in progress cannot be seen, a large scope waits them out now, and a small one
    /// has its content compared by the next round.
    pub fn mark(&self, plan: &CopyPlan) -> Result<Option<Mark>> {
        let Some(&stamp) = self.stamps.get(&plan.table.source().name) else { return Ok(None) };
        let waits = !self.awaited && plan.estimated_rows() > SMALL_SCOPE;
        if waits && self.binlog.await_commits().is_err() {
            return cancel::check().map(|()| None);
        }
        let (position, awaited) = (self.end.clone(), self.awaited || waits);
        Ok(Some(Mark::Binlog(Bookmark { position, stamp, unrelated_xa: Vec::new(), awaited })))
    }
}
