//! Running a load so that its rows are those of one moment, and proving that they are all of them.

use std::time::SystemTime;

use anyhow::Result;

use super::catch_up::Vigil;
use super::checksum::{ChecksumQuery, Sum};
use super::load::{Loader, Staged, Stager};
use crate::console::{number, rows};
use crate::plan::copy::CopyPlan;
use crate::plan::loading::{Loading, UNEXPLAINED};
use crate::plan::moment::{Method, Moment};
use crate::plan::sync::FullCopy;
use crate::problem::{Problem, ProblemKind, moved, server_code};
use crate::schema::mysql::table::SourceTable;
use crate::source::Source;
use crate::source::mysql::binlog::Bookmark;
use crate::source::mysql::witness::{Witness, note_if_long};

/// MySQL's error for a table that is newer than the snapshot which reads it.
const DEFINITION_CHANGED: u32 = 1412;

pub struct Prover<'a> {
    pub loader: &'a Loader<'a>,
    /// The run's source, or a snapshot of it.
    pub source: &'a dyn Source,
    pub plan: &'a CopyPlan,
    pub stager: &'a Stager<'a>,
}

impl Prover<'_> {
    /// Fails as [`ProblemKind::Moved`] where another read may do better.
    pub fn fill(&self, witness: Option<&Witness>) -> Result<Staged> {
        let loading = &self.stager.plan;
        let mut staged = match (loading.method, witness) {
            (Method::ByKey, _) => return self.stager.stage(&self.stager.load_alone(self.source)?),
            (Method::Still, _) | (_, None) => self.still(),
            (Method::Snapshot, Some(witness)) => self.in_snapshot(witness),
            (Method::CaughtUp | Method::Unchanged, Some(witness)) => self.watched(witness),
            (Method::Statement | Method::NoSnapshot, Some(witness)) => self.unwatched(witness),
        }?;
        if let Some((bookmark, witness)) = staged.bookmark.as_mut().zip(witness) {
            witness.note_read(bookmark)?;
        }
        staged.checksummed = loading.is_checksummed.then(|| self.plan.checksum().uncovered);
        Ok(staged)
    }

    fn still(&self) -> Result<Staged> {
        let (pieces, count) = self.stager.load_ranges(self.source, || self.count_beside(), || Ok(()))?;
        let tally = count.map_or_else(|| self.tally(), Ok)?;
        self.agreed(self.stager.stage(&pieces)?, tally)
    }

    fn in_snapshot(&self, witness: &Witness) -> Result<Staged> {
        let (snapshot, table) = (witness.snapshot(self.plan.attempt > 0)?, self.plan.table.source());
        let staged = Prover { source: &snapshot.source, ..*self }.still();
        if staged.as_ref().err().is_none_or(|error| server_code(error) == Some(DEFINITION_CHANGED)) {
            witness.confirm(&snapshot, &self.plan.table.inspected)?;
        }
        Ok(stamped(staged?, Method::Snapshot, snapshot.time, snapshot.start.of(table).bookmark))
    }

    /// Ranges side by side, which are one moment if nothing has changed meanwhile, or once that is read again.
    fn watched(&self, witness: &Witness) -> Result<Staged> {
        let mut vigil = Vigil::new(witness, self.plan, self.stager);
        // A count of a busy table would be of no moment that counts.
        let looks_quiet = vigil.looks_quiet();
        let count = || if looks_quiet { self.count_beside() } else { Ok(None) };
        let (pieces, mut tally) =
            self.stager.load_ranges(self.source, count, || vigil.is_untouched().map(drop))?;
        if tally.is_none() && vigil.is_untouched()? {
            tally = Some(self.tally()?);
        }
        let time = SystemTime::now();
        match tally {
            Some(tally) if vigil.stayed_untouched()? => {
                let staged = self.agreed(self.stager.stage(&pieces)?, tally);
                let staged =
                    if witness.trusts_times(self.plan.table.source()) { staged } else { as_moved(staged) };
                Ok(vigil.stamped(staged?, time))
            }
            _ => as_moved(vigil.catch_up(self, &pieces)),
        }
    }

    /// Nothing is known of changes. Each statement is one moment, and a count beside it is of another.
    fn unwatched(&self, witness: &Witness) -> Result<Staged> {
        let (loading, time) = (&self.stager.plan, SystemTime::now());
        let is_counted = loading.insert.checks_itself();
        let count = || if is_counted { Ok(None) } else { self.count_beside() };
        let (pieces, count) = self.stager.load_ranges(self.source, count, || Ok(()))?;
        if loading.method == Method::Statement {
            note_if_long(time);
        }
        let staged =
            stamped(self.stager.stage(&pieces)?, loading.method, time, loading.since.bookmark.clone());
        let loaded = staged.staging.rows;
        // Without a row, a statement has no count to send.
        if is_counted && loaded > 0 {
            return Ok(staged);
        }
        let tally = count.map_or_else(|| self.tally(), Ok)?;
        if tally.rows != loaded && !is_counted && !loading.is_checksummed {
            let is_explained = match loading.method {
                Method::NoSnapshot => {
                    !witness.shows_no_change(self.plan.table.source(), &loading.since.stamp)?
                }
                _ => tally.rows.abs_diff(loaded) <= tally.rows.abs_diff(self.tally()?.rows),
            };
            if is_explained {
                return Ok(Staged { counted_apart: Some(tally.rows), ..staged });
            }
        }
        match loading.method {
            Method::NoSnapshot => self.agreed(staged, tally),
            _ => as_moved(self.agreed(staged, tally)),
        }
    }

    /// A checksum takes as many readers as the load, and so follows it.
    fn count_beside(&self) -> Result<Option<Sum>> {
        let (loading, progress) = (&self.stager.plan, &self.loader.progress);
        let tally = (!loading.is_checksummed).then(|| self.tally()).transpose()?;
        let estimate = loading.reading.estimated_rows.unwrap_or(0) as i64;
        Ok(tally.inspect(|tally| progress.expect(tally.rows as i64 - estimate)))
    }

    fn checksum(&self) -> ChecksumQuery<'_> {
        let Loading { table, scope, .. } = &self.stager.plan;
        ChecksumQuery::new(self.source, self.loader.clickhouse, table, &scope.source, &self.plan.constants)
    }

    /// The source's count, and with `--checksum` its sum.
    pub fn tally(&self) -> Result<Sum> {
        let loading = &self.stager.plan;
        if loading.is_checksummed {
            return self.checksum().of_source(&loading.reading, self.loader.jobs);
        }
        let count = || self.source.count(loading.table.source(), &loading.scope.source);
        Ok(Sum {
            rows: if self.plan.is_light() { self.loader.budget.spend(count) } else { count() }?,
            hash: 0,
        })
    }

    /// Fails unless the staged rows have this tally.
    pub fn agreed(&self, staged: Staged, tally: Sum) -> Result<Staged> {
        let (loading, loaded) = (&self.stager.plan, format!("{} WHERE 1", staged.loaded));
        let (title, table) = (&loading.title, loading.table.source());
        let cause = if staged.staging.rows != tally.rows {
            format!(
                "{} arrived where {} counts {}",
                rows(staged.staging.rows),
                table.system(),
                number(tally.rows)
            )
        } else if loading.is_checksummed && self.checksum().of_target(&loaded)? != tally {
            let first = self.checksum().differences(&loaded)?.first().map(|first| format!(" ({first})"));
            format!(
                "the checksum of the loaded rows differs from {}'s{}",
                table.system(),
                first.unwrap_or_default()
            )
        } else {
            return Ok(staged);
        };
        let problem = match loading.method {
            Method::Snapshot if !table.has_snapshots() => changed_without_snapshots(table),
            Method::NoSnapshot if loading.is_checksummed => Problem::new(
                format!("{title}: {cause}"),
                "if the table is being written to, leave out --no-snapshot",
            ),
            _ => Problem::new(format!("{title}: {cause}"), UNEXPLAINED).of_kind(ProblemKind::Unequal),
        };
        Err(problem.into())
    }
}

/// The rows are of a moment at this time, which is not before the bookmark.
pub fn stamped(staged: Staged, method: Method, time: SystemTime, bookmark: Option<Bookmark>) -> Staged {
    Staged { moment: Some(Moment::new(method, time, bookmark.as_ref())), bookmark, ..staged }
}

/// Where a change that went unseen may explain a difference, it calls for another read.
fn as_moved(staged: Result<Staged>) -> Result<Staged> {
    staged.map_err(|error| match (error.downcast_ref::<Problem>(), error.downcast_ref()) {
        (Some(problem), _) if problem.kind == ProblemKind::Unequal => {
            problem.clone().of_kind(ProblemKind::Moved).into()
        }
        (_, Some(FullCopy(why))) => moved(why),
        _ => error,
    })
}

pub fn changed_without_snapshots(table: &SourceTable) -> Problem {
    Problem::new(
        format!("{} changed as it was read, and its engine, {}, has no snapshots", table.name, table.engine),
        "copy it while nothing writes to it, convert it to InnoDB, or pass --no-snapshot to take rows of different moments",
    )
}
