//! The one decision for each share: apply its logged keys, compare it, or copy it afresh for some reason.

use std::collections::HashMap;

use anyhow::Result;

use super::SyncJob;
use super::follow::{self, Followed, Pass};
use super::record::{self, Last, NO_POSITION};
use crate::commands::bookmarks::SMALL_SCOPE;
use crate::commands::connect::servers;
use crate::parallel;
use crate::plan::copy::{CopyPlan, Failed, Share};
use crate::plan::saved::{Mark, Saved};
use crate::plan::sync::FullCopy;
use crate::plan::sync::comparison::Comparison;
use crate::plan::sync::keys::Identity;
use crate::problem::{Problem, nearest_hint, problem};
use crate::schema::mysql::table::SourceColumn;
use crate::source::mysql::binlog::scan::Scanned;
use crate::source::mysql::binlog::stamp::Unlogged;
use crate::source::mysql::binlog::watch::{Seen, Watch};
use crate::source::mysql::binlog::{Binlog, Bookmark, Position};
use crate::source::mysql::reader::Reader;
use crate::source::mysql::replica::Replication;
use crate::source::{ChangeLog, Source};
use crate::target::Target;
use crate::target::history::History;

/// What tells the next round of changes, and so which mark this one saves.
pub enum ChangeSource {
    /// Nothing does: every round is a full copy.
    None,
    Binlog(Identity, Pass),
    Versions(Identity, SourceColumn),
    Snapshot,
}

impl ChangeSource {
    pub fn name(&self) -> Option<String> {
        match self {
            Self::None => None,
            Self::Snapshot => Some("the snapshot".into()),
            Self::Binlog(..) => Some("the binlog".into()),
            Self::Versions(_, column) => Some(column.name.clone()),
        }
    }
}

/// A reason to compare content, although the binlog shows nothing amiss.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Doubt {
    /// The table's times leave room for a change that was not logged.
    Unlogged,
    /// A transaction was logged before the last position, and may have been committed after it.
    LateCommit,
}

/// What is known of one share.
pub struct Decision {
    /// The run to go on from, or else why there is to be a full copy.
    pub last: Result<Last, FullCopy>,
    pub followed: Option<Followed>,
    pub doubt: Option<Doubt>,
}

/// One table's round.
pub struct RoundPlan {
    /// With what the binlog adds to its facts.
    pub plan: CopyPlan,
    pub changes: ChangeSource,
    decisions: HashMap<Option<String>, Decision>,
}

impl RoundPlan {
    fn new(plan: &CopyPlan, changes: ChangeSource, last: impl Fn(&Share) -> Result<Last, FullCopy>) -> Self {
        let decision = |share: &Share| {
            (share.tenant().map(Into::into), Decision { last: last(share), followed: None, doubt: None })
        };
        Self { decisions: plan.shares.iter().map(decision).collect(), plan: plan.clone(), changes }
    }

    pub fn of(&self, share: &Share) -> &Decision {
        &self.decisions[&share.tenant().map(Into::into)]
    }

    /// The shares whose changed keys are known, and those that must be compared to find them. The
    /// binlog does not hold the rows that a cascade changes.
    pub fn incremental(&self) -> [Option<CopyPlan>; 2] {
        let is_compared = |decision: &Decision| {
            matches!(self.changes, ChangeSource::Versions(..))
                || decision.followed.as_ref().is_some_and(|followed| followed.seen.cascades)
        };
        [false, true].map(|compared| {
            self.plan.only(|share| self.of(share).last.is_ok() && is_compared(self.of(share)) == compared)
        })
    }

    /// Takes in what the pass over the binlog saw of each share, and where it ended.
    fn follow(&mut self, watches: Vec<Watch>, end: &Position, seen: &mut impl Iterator<Item = Seen>) {
        let ChangeSource::Binlog(_, Pass { stamp, .. }) = &self.changes else { return };
        for (share, watch) in self.plan.shares.iter_mut().zip(watches) {
            let Some(decision) = self.decisions.get_mut(&share.tenant().map(Into::into)) else { continue };
            let bookmark = decision.last.as_ref().ok().and_then(|last| bookmark(last).ok()).cloned();
            let seen = bookmark.as_ref().and_then(|_| seen.next()).unwrap_or_default();
            if let Some(bookmark) = bookmark {
                share.facts.logged_removals = if seen.cascades { u64::MAX } else { seen.removals };
                let unlogged = stamp.since(&bookmark.stamp, seen.has_rows || seen.cascades, seen.has_rebuild);
                if let (Some(why), _) | (None, Unlogged::Surely(why)) =
                    (seen.gap.as_ref().or(seen.overflow.as_ref()), &unlogged)
                {
                    decision.last = Err(FullCopy::because(why));
                }
                decision.doubt = match unlogged {
                    _ if seen.xa.committed_unseen || !bookmark.awaited => Some(Doubt::LateCommit),
                    Unlogged::Maybe if share.facts.old_rows <= SMALL_SCOPE => Some(Doubt::Unlogged),
                    _ => None,
                };
            }
            decision.followed = Some(Followed {
                watch: Watch { from: end.clone(), unrelated_xa: seen.xa.unrelated(), ..watch },
                seen,
            });
        }
    }
}

fn bookmark(last: &Last) -> Result<&Bookmark, FullCopy> {
    match &last.mark {
        Some(Mark::Binlog(bookmark)) => Ok(bookmark),
        Some(Mark::Version(_)) => Err(FullCopy::because("the last round found its changes another way")),
        None => Err(FullCopy::because(NO_POSITION)),
    }
}

pub struct Decider<'a> {
    pub source: &'a dyn Source,
    pub target: &'a Target,
    pub job: &'a SyncJob,
    pub history: &'a History,
    pub replication: Replication,
}

impl Decider<'_> {
    /// One pass over the binlog serves all plans.
    pub fn decide(&self, plans: &[CopyPlan]) -> Result<Vec<Result<RoundPlan, Failed>>> {
        let ChangeLog::Mysql(reader) = self.source.changes() else {
            return Ok(plans.iter().map(|plan| Ok(self.going_on(plan, ChangeSource::Snapshot))).collect());
        };
        let binlog = match Binlog::open(reader, self.replication) {
            Ok(binlog) => Ok(binlog),
            Err(error) => Err(error
                .downcast::<Problem>()
                .map(|why| FullCopy(format!("{}; {}", why.cause, why.hint)))?),
        };
        let tables: Vec<String> = plans.iter().map(|plan| plan.table.source().name.clone()).collect();
        let usable = binlog.as_ref().ok().filter(|_| !tables.is_empty());
        let stamps = usable
            .map(|binlog| binlog.stamps(&reader.database, Some(&tables)))
            .transpose()?
            .unwrap_or_default();
        let mut rounds = parallel::map(plans, self.job.copy.jobs, |plan| {
            let stamp = stamps.get(&plan.table.source().name).copied().unwrap_or_default();
            let pass = binlog.clone().map(|binlog| Pass { binlog, stamp });
            self.prepare(plan, reader, pass).or_else(|error| match error.downcast::<FullCopy>() {
                Ok(why) => Ok((always_copy(plan, &why), Vec::new())),
                Err(error) => Err(Failed::new(plan, error)),
            })
        });
        let mut watching: Vec<_> =
            rounds.iter_mut().flatten().filter(|(_, watches)| !watches.is_empty()).collect();
        if let Some(binlog) = usable.filter(|_| !watching.is_empty()) {
            let started = watching.iter().flat_map(|(round, watches)| {
                round.plan.shares.iter().zip(watches).filter_map(|(share, watch)| {
                    let Bookmark { position, unrelated_xa, .. } =
                        bookmark(round.of(share).last.as_ref().ok()?).ok()?.clone();
                    Some(Watch { from: position, unrelated_xa, ..watch.clone() })
                })
            });
            let Scanned { seen, end } = binlog.scan(started.collect())?;
            let mut seen = seen.into_iter();
            for (round, watches) in &mut watching {
                match &end {
                    Ok(end) => round.follow(std::mem::take(watches), end, &mut seen),
                    Err(why) => *round = always_copy(&round.plan, &FullCopy::because(why)),
                }
            }
        }
        Ok(rounds.into_iter().map(|round| round.map(|(round, _)| round)).collect())
    }

    /// A round in which each share goes on from its last run, if it can.
    fn going_on(&self, plan: &CopyPlan, changes: ChangeSource) -> RoundPlan {
        let (wanted, by_binlog) = (Saved::new(plan), matches!(changes, ChangeSource::Binlog(..)));
        RoundPlan::new(plan, changes, |share| {
            let last = record::last(plan, share, &wanted, self.history)?;
            by_binlog.then(|| bookmark(&last)).transpose()?;
            Ok(last)
        })
    }

    /// Also gives a watch for each share, if the binlog is to be read. Fails with [`FullCopy`] where
    /// nothing can tell of changes.
    fn prepare(
        &self,
        plan: &CopyPlan,
        reader: &Reader,
        pass: Result<Pass, FullCopy>,
    ) -> Result<(RoundPlan, Vec<Watch>)> {
        let version = self.version_column(plan)?;
        let identity = Identity::of(&plan.table).map_err(FullCopy)?;
        follow::reads_only_its_row(&plan.table)?;
        let Some(version) = version else {
            let pass = pass?;
            let watches = follow::watches(&pass.binlog, plan, &identity)?;
            return Ok((self.going_on(plan, ChangeSource::Binlog(identity, pass)), watches));
        };
        if reader.tables_only().is_some() {
            return Err(
                FullCopy::because("comparing versions through one tunnel takes ClickHouse 26.7").into()
            );
        }
        Comparison::new(plan, &identity, Some(version), &[], servers(self.source, self.target))
            .map_err(FullCopy)?;
        Ok((self.going_on(plan, ChangeSource::Versions(identity, version.clone())), Vec::new()))
    }

    /// Under `--all`, a table without the flag's column goes by the binlog.
    fn version_column<'p>(&self, plan: &'p CopyPlan) -> Result<Option<&'p SourceColumn>> {
        let (table, source) = (&plan.table.inspected, plan.table.source());
        let has = |name: &&String| self.job.copy.selection.tables.is_some() || source.column(name).is_some();
        let Some(name) =
            self.job.version_column.as_ref().filter(has).or(table.options.version_column.as_ref())
        else {
            return Ok(None);
        };
        match source.column(name) {
            Some(column) if column.kind.is_calendar() || column.kind.integer().is_some() => Ok(Some(column)),
            Some(column) => Err(problem(
                format!("{}.{name} is {}, which cannot be a version column", source.name, column.kind),
                "choose an integer, DATETIME or TIMESTAMP column that every update changes",
            )),
            None => Err(problem(
                format!("{} has no version column `{name}` in MySQL", source.name),
                nearest_hint(name, source.columns.iter().map(|column| column.name.as_str())),
            )),
        }
    }
}

fn always_copy(plan: &CopyPlan, why: &FullCopy) -> RoundPlan {
    RoundPlan::new(plan, ChangeSource::None, |_| Err(why.clone()))
}
