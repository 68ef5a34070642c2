//! What a run can learn of the changes to its tables: their times, the binlog, and snapshots.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::binlog::{Binlog, Bookmark};
use super::direct::Direct;
use super::reader::{Link, Reader};
use super::stamp::{self, Stamp};
use super::{Mysql, replica};
use crate::batch::Batch;
use crate::plan::job::Selection;
use crate::plan::table::Inspected;
use crate::problem::{Problem, moved};
use crate::schema::mysql::table::SourceTable;
use crate::source::Source;
use crate::{cancel, console, parallel};

/// A later table of a long run starts from a new look, and so has less of the binlog to read.
const STALE: Duration = Duration::from_secs(10);
const LONG_SNAPSHOT: Duration = Duration::from_secs(60);

/// Each answer is sought when it is first needed.
pub struct Witness {
    pub mysql: Mysql,
    tables: Option<Vec<String>>,
    /// Whether all tables are read at one moment, and so from one start and one snapshot.
    is_consistent: bool,
    binlog: Mutex<Option<Result<Binlog, Problem>>>,
    start: Mutex<Option<Arc<Start>>>,
    shared: Mutex<Option<Arc<Snapshot>>>,
    stamps: Batch<String, Stamp>,
}

/// A look at the server from before some rows are read.
pub struct Start {
    stale_at: Instant,
    stamps: HashMap<String, Stamp>,
    /// Of the binlog, if it is of use.
    pub end: Option<Bookmark>,
    pub time: SystemTime,
}

/// What such a look saw of one table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Since {
    pub stamp: Stamp,
    pub bookmark: Option<Bookmark>,
}

impl Start {
    pub fn of(&self, table: &SourceTable) -> Since {
        let stamp = self.stamps.get(&table.name).copied().unwrap_or_default();
        Since { stamp, bookmark: self.end.clone().map(|end| Bookmark { stamp, ..end }) }
    }
}

/// The source as it was at one moment.
pub struct Snapshot {
    pub source: Mysql,
    pub time: SystemTime,
    /// It sees all that this look did.
    pub start: Arc<Start>,
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        note_if_long(self.time);
    }
}

/// For a snapshot that was opened at this time, and has just ended.
pub fn note_if_long(opened: SystemTime) {
    if let Some(lasted) = opened.elapsed().ok().filter(|&lasted| lasted >= LONG_SNAPSHOT) {
        console::note(&format!(
            "a snapshot of MySQL lasted {}, and held back its purge of old row versions for that long",
            humantime::format_duration(Duration::from_secs(lasted.as_secs()))
        ));
    }
}

impl Witness {
    /// `None` for a source that cannot change.
    pub fn of(source: &dyn Source, selection: &Selection, is_consistent: bool) -> Option<Self> {
        let mysql = source.mysql()?.clone();
        // The catalog may spell them in another way, and their parents are not known yet.
        let tables = selection
            .tables
            .clone()
            .filter(|_| !mysql.reader.server.ignores_case && !selection.may_have_parents());
        let (binlog, start, shared, stamps) = Default::default();
        Some(Self { mysql, tables, is_consistent, binlog, start, shared, stamps })
    }

    /// A [`Problem`] says why the binlog is of no use.
    pub fn binlog(&self) -> Result<Result<Binlog, Problem>> {
        let (mut known, reader) = (self.binlog.lock().unwrap(), &self.mysql.reader);
        if let Some(known) = &*known {
            return Ok(known.clone());
        }
        let opened = match Binlog::open(reader, replica::replication(reader)?) {
            Ok(binlog) => Ok(binlog),
            Err(error) => Err(error.downcast()?),
        };
        Ok(known.insert(opened).clone())
    }

    /// A recent look, or with `afresh` a new one.
    pub fn start(&self, afresh: bool) -> Result<Arc<Start>> {
        let mut latest = self.start.lock().unwrap();
        let is_current =
            |start: &&Arc<Start>| self.is_consistent || (!afresh && Instant::now() < start.stale_at);
        if let Some(start) = latest.as_ref().filter(is_current) {
            return Ok(start.clone());
        }
        let (time, began) = (SystemTime::now(), Instant::now());
        let (stamps, binlog) = parallel::both(
            || self.stamps(self.tables.as_deref()),
            || self.mysql.direct().map(|_| self.binlog()),
        );
        let stamps = stamps?;
        let end = binlog.transpose()?.and_then(Result::ok).map(|binlog| binlog.settled_end()).transpose()?;
        // With thousands of tables a look is slow.
        let stale_at = Instant::now() + STALE.max(10 * began.elapsed());
        Ok(latest.insert(Arc::new(Start { stale_at, stamps, end, time })).clone())
    }

    fn stamps(&self, tables: Option<&[String]>) -> Result<HashMap<String, Stamp>> {
        let Reader { link: Link::Direct(direct), database, .. } = &self.mysql.reader else {
            return Ok(HashMap::new());
        };
        stamp::take(direct, database, tables)
    }

    pub fn stamp(&self, table: &SourceTable) -> Result<Stamp> {
        self.stamps.ask(table.name.clone(), |names| {
            let stamps = self.stamps(Some(names))?;
            Ok(names.iter().map(|name| stamps.get(name).copied().unwrap_or_default()).collect())
        })
    }

    /// Whether the table's times can prove that it has not changed. Through ClickHouse they come from a cache.
    pub fn trusts_times(&self, table: &SourceTable) -> bool {
        self.mysql.direct().is_some() && stamp::tells_of_changes(&self.mysql.reader.server, table)
    }

    /// Whether the table's times prove that it is as it was at an earlier look of this run.
    pub fn shows_no_change(&self, table: &SourceTable, before: &Stamp) -> Result<bool> {
        if !self.trusts_times(table) || !before.is_older_than(1) || !self.stamp(table)?.has_times_of(before) {
            return Ok(false);
        }
        // A restart makes MySQL forget the time of a change, and breaks our connections.
        Ok(before.updated.is_some() || self.mysql.direct().map(Direct::losses) == Some(0))
    }

    /// Times are whole seconds, so a table that only they can vouch for must first have rested for one.
    /// Then the run looks again, unless its one moment has begun.
    pub fn await_rest(&self, table: &SourceTable) -> Result<()> {
        if self.shared.lock().unwrap().is_none() && !self.start(false)?.of(table).stamp.is_older_than(1) {
            cancel::sleep(Duration::from_secs(1))?;
            self.start.lock().unwrap().take();
        }
        Ok(())
    }

    /// What is known of a table before its rows are read.
    pub fn since(&self, table: &SourceTable, afresh: bool) -> Result<Since> {
        if self.is_consistent {
            return Ok(self.snapshot(afresh)?.start.of(table));
        }
        if self.trusts_times(table) && !table.has_snapshots() {
            self.start(true)?;
            self.await_rest(table)?;
        }
        Ok(self.start(afresh)?.of(table))
    }

    /// Call it once rows are read. It adds to their bookmark what a replica must have, to go on from there.
    pub fn note_read(&self, bookmark: &mut Bookmark) -> Result<()> {
        bookmark.gtids_read = self.binlog()??.visible_gtids()?;
        Ok(())
    }

    /// A new snapshot, or the run's one. See [`Self::start`] for `afresh`.
    pub fn snapshot(&self, afresh: bool) -> Result<Arc<Snapshot>> {
        let open = || -> Result<Arc<Snapshot>> {
            let (start, mut source) = (self.start(afresh)?, self.mysql.clone());
            let direct = source.direct().context("a snapshot needs a direct connection to MySQL")?;
            source.reader.link = Link::Direct(direct.snapshot()?);
            Ok(Arc::new(Snapshot { source, time: SystemTime::now(), start }))
        };
        if !self.is_consistent {
            return open();
        }
        let mut shared = self.shared.lock().unwrap();
        shared.clone().map_or_else(|| Ok(shared.insert(open()?).clone()), Ok)
    }

    /// Ends the run's one snapshot, once nothing more is to be read.
    pub fn finish(&self) {
        self.shared.lock().unwrap().take();
    }

    /// Call it after reading. A snapshot would show a table that has taken this one's name since, as
    /// that was while a migration was still filling it.
    pub fn confirm(&self, snapshot: &Snapshot, read: &Inspected) -> Result<()> {
        for table in read.tables_read() {
            if self.stamp(table)?.created != snapshot.start.of(table).stamp.created {
                return Err(moved(format!("{} was rebuilt or replaced in MySQL as it was read", table.name)));
            }
        }
        Ok(())
    }
}
