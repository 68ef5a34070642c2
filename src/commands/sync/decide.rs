//! The one decision for each share: apply its logged keys, compare it, or copy it afresh for some reason.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::SystemTime;

use anyhow::Result;

use super::SyncJob;
use super::record::{self, Last, NO_POSITION};
use crate::commands::connect::servers;
use crate::execute::follow::{self, Followed, Follower};
use crate::parallel;
use crate::plan::copy::{CopyPlan, Failed, Share};
use crate::plan::saved::{Mark, Saved};
use crate::plan::sync::FullCopy;
use crate::plan::sync::comparison::Comparison;
use crate::plan::sync::keys::{Identity, most_keys};
use crate::problem::{nearest_hint, problem};
use crate::schema::mysql::table::SourceColumn;
use crate::source::Source;
use crate::source::mysql::binlog::{Binlog, Bookmark, Position, Reason};
use crate::source::mysql::stamp::Unlogged;
use crate::source::mysql::witness::{Start, Witness};
use crate::target::Target;
use crate::target::history::History;

/// Up to this size a scope's checksum costs less than to wait out a second.
const SMALL_SCOPE: u64 = 50_000;

/// What tells the next round of changes, and so which mark this one saves.
pub enum ChangeSource {
    /// Nothing does: every round is a full copy.
    None,
    Binlog(Identity, Binlog),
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

/// A reason to compare the rows that the binlog shows no change of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    /// The table's times leave room for a change that was not logged.
    Unlogged,
    /// MariaDB's GTIDs are only numbers, which a server with other rows can have too. And any replica can have drifted.
    OtherServer,
    /// A transaction was logged before the last position, and may have been committed after it.
    LateCommit,
}

impl Doubt {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Unlogged => "the table may have changed, and the binlog holds no change",
            Self::OtherServer => "the position is of another server",
            Self::LateCommit => {
                "a transaction may have been committed after the position that the last run saved"
            }
        }
    }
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
    /// When the source was asked what has changed.
    pub time: SystemTime,
    decisions: HashMap<Option<String>, Decision>,
}

impl RoundPlan {
    fn new(
        plan: &CopyPlan,
        changes: ChangeSource,
        decide: impl Fn(&Share) -> Result<Decision, FullCopy>,
    ) -> Self {
        let decision = |share: &Share| {
            let in_full = |why| Decision { last: Err(why), followed: None, doubt: None };
            (share.tenant().map(Into::into), decide(share).unwrap_or_else(in_full))
        };
        Self {
            decisions: plan.shares.iter().map(decision).collect(),
            plan: plan.clone(),
            changes,
            time: SystemTime::now(),
        }
    }

    pub fn of(&self, share: &Share) -> &Decision {
        &self.decisions[&share.tenant().map(Into::into)]
    }

    /// Of the shares that are `open`: those whose changed keys are known, and those that must be
    /// compared to find them. The binlog does not hold the rows that a cascade changes.
    pub fn incremental(&self, open: impl Fn(&Share) -> bool) -> [Option<CopyPlan>; 2] {
        let is_compared = |decision: &Decision| {
            matches!(self.changes, ChangeSource::Versions(..))
                || decision.followed.as_ref().is_some_and(|followed| followed.seen.cascades)
        };
        [false, true].map(|compared| {
            self.plan.only(|share| {
                open(share) && self.of(share).last.is_ok() && is_compared(self.of(share)) == compared
            })
        })
    }

    /// Whether the round reads in a snapshot of ours. One by the binlog is brief, and always does.
    pub fn takes_snapshot(&self) -> bool {
        let CopyPlan { place, job, table, .. } = &self.plan;
        matches!(self.changes, ChangeSource::Binlog(..))
            || (place.is_direct && !job.no_snapshot && table.source().has_snapshots())
    }

    fn followed(&mut self) -> impl Iterator<Item = &mut Followed> {
        self.decisions.values_mut().filter_map(|decision| decision.followed.as_mut())
    }

    /// Follows the binlog up to its end, and so past the moment of a snapshot that began with this `start`.
    pub fn follow_past(&mut self, start: &Start, is_repeated: bool) -> Result<()> {
        let ChangeSource::Binlog(_, binlog) = &self.changes else { return Ok(()) };
        let (binlog, since) = (binlog.clone(), start.of(self.plan.table.source()));
        if let Some(settled) = &since.bookmark {
            follow::advance(&binlog, self.followed().map(|share| (share, since.stamp)).collect(), settled)?;
        }
        follow::to_the_end(&binlog, self.followed())?;
        for last in self.decisions.values_mut().filter_map(|decision| decision.last.as_mut().ok()) {
            last.was_cut_short |= is_repeated;
        }
        self.judge(None);
        Ok(())
    }

    /// A new parent that has adopted an orphan has changed it without the binlog, as a cascade does.
    pub fn find_adoptions(&mut self, snapshot: &dyn Source) -> Result<()> {
        let [Some(plan), _] = self.incremental(|_| true) else { return Ok(()) };
        let Some(keys) = self.keys(snapshot, &plan) else { return Ok(()) };
        if keys.may_miss_adopted(snapshot, &plan.scope)? {
            self.followed().for_each(|share| share.seen.cascades = true);
            self.judge(None);
        }
        Ok(())
    }

    /// Takes in what the binlog has shown so far. With the `start` up to which that was, also the table's times.
    fn judge(&mut self, start: Option<&Start>) {
        self.time = start.map_or(self.time, |start| start.time);
        let stamp = start.map(|start| start.of(self.plan.table.source()).stamp);
        for share in &mut self.plan.shares {
            let Some(Decision { last, followed: Some(followed), doubt }) =
                self.decisions.get_mut(&share.tenant().map(Into::into))
            else {
                continue;
            };
            let Ok(Last { mark: Some(Mark::Binlog(saved)), other_server, .. }) = &*last else { continue };
            let seen = &followed.seen;
            share.facts.logged_removals = if seen.cascades { u64::MAX } else { seen.removals };
            // Each server has times of its own.
            let unlogged = stamp.filter(|_| other_server.is_none()).map_or(Unlogged::NoSign, |stamp| {
                stamp.since(&saved.stamp, seen.has_rows || seen.cascades, seen.has_rebuild)
            });
            let doubts = [
                (unlogged == Unlogged::Maybe && share.facts.old_rows <= SMALL_SCOPE, Doubt::Unlogged),
                (other_server.is_some(), Doubt::OtherServer),
                (seen.xa.committed_unseen || !saved.awaited, Doubt::LateCommit),
            ];
            *doubt =
                doubts.into_iter().filter_map(|(holds, doubt)| holds.then_some(doubt)).chain(*doubt).max();
            match (followed.gap(), unlogged, *doubt) {
                (Some(why), ..) => *last = Err(FullCopy::because(why)),
                (_, Unlogged::Surely(why), _) => *last = Err(FullCopy(why)),
                // The rows that it has changed cannot be told from those in doubt.
                (.., Some(doubt)) if seen.cascades => *last = Err(FullCopy::because(doubt.reason())),
                _ => {}
            }
        }
    }
}

pub struct Decider<'a> {
    pub source: &'a dyn Source,
    pub witness: Option<&'a Witness>,
    pub target: &'a Target,
    pub job: &'a SyncJob,
    pub history: &'a History,
}

/// Where each set of GTIDs, as logged and as read, was found in this server's binlog.
type Located = Mutex<HashMap<[String; 2], Result<Position, Reason>>>;

impl Decider<'_> {
    /// One pass over the binlog serves all plans.
    pub fn decide(&self, plans: &[CopyPlan]) -> Result<Vec<Result<RoundPlan, Failed>>> {
        let Some(witness) = self.witness else {
            return Ok(plans.iter().map(|plan| Ok(self.going_on(plan, ChangeSource::Snapshot))).collect());
        };
        let (start, located) = (witness.start(false)?, Located::default());
        let binlog = witness.binlog()?.map_err(|why| FullCopy(format!("{}; {}", why.cause, why.hint)));
        let mut rounds = parallel::map(plans, self.job.copy.jobs, |plan| {
            self.prepare(plan, binlog.as_ref().map(|binlog| (binlog, &*start, &located))).or_else(|error| {
                match error.downcast::<FullCopy>() {
                    Ok(why) => Ok(RoundPlan::new(plan, ChangeSource::None, |_| Err(why.clone()))),
                    Err(error) => Err(Failed::new(plan, error)),
                }
            })
        });
        if let Some((binlog, end)) = binlog.ok().zip(start.end.as_ref()) {
            let shares = rounds.iter_mut().flatten().flat_map(|round| {
                let stamp = start.of(round.plan.table.source()).stamp;
                round.followed().map(move |share| (share, stamp))
            });
            follow::advance(&binlog, shares.collect(), end)?;
            rounds.iter_mut().flatten().for_each(|round| round.judge(Some(&start)));
        }
        Ok(rounds)
    }

    /// A round without the binlog, in which each share goes on from its last run, if it can.
    fn going_on(&self, plan: &CopyPlan, changes: ChangeSource) -> RoundPlan {
        let wanted = Saved::new(plan);
        RoundPlan::new(plan, changes, |share| match record::last(plan, share, &wanted, self.history)? {
            Last { other_server: Some(server), .. } => Err(FullCopy(record::of_another_server(&server))),
            last => Ok(Decision { last: Ok(last), followed: None, doubt: None }),
        })
    }

    /// Fails with [`FullCopy`] where nothing can tell of changes.
    fn prepare(
        &self,
        plan: &CopyPlan,
        binlog: Result<(&Binlog, &Start, &Located), &FullCopy>,
    ) -> Result<RoundPlan> {
        let version = self.version_column(plan)?;
        let identity = Identity::of(&plan.table).map_err(FullCopy)?;
        follow::reads_only_its_row(&plan.table)?;
        let Some(version) = version else {
            let (binlog, start, located) = binlog.map_err(FullCopy::clone)?;
            return self.by_binlog(plan, binlog, start, located);
        };
        if self.source.mysql().is_some_and(|mysql| mysql.reader.tables_only().is_some()) {
            return Err(
                FullCopy::because("comparing versions through one tunnel takes ClickHouse 26.7").into()
            );
        }
        Comparison::new(plan, &identity, Some(version), &[], servers(self.source, self.target))
            .map_err(FullCopy)?;
        Ok(self.going_on(plan, ChangeSource::Versions(identity, version.clone())))
    }

    fn by_binlog(
        &self,
        plan: &CopyPlan,
        binlog: &Binlog,
        start: &Start,
        located: &Located,
    ) -> Result<RoundPlan> {
        let (follower, wanted) = (Follower::new(binlog, &plan.table)?, Saved::new(plan));
        let locate = |saved: &Bookmark, server: &str| {
            let (mut known, gtids) =
                (located.lock().unwrap(), [&saved.gtids, &saved.gtids_read].map(String::clone));
            let end = start.end.as_ref().map(|end| end.position.clone()).unwrap_or_default();
            let found = known
                .entry(gtids)
                .or_insert_with(|| binlog.locate(saved, &end).map_err(|why| format!("{why:#}")));
            found.clone().map_err(|why| {
                FullCopy(format!(
                    "{}, and this one cannot go on from it: {why}",
                    record::of_another_server(server)
                ))
            })
        };
        Ok(RoundPlan::new(plan, ChangeSource::Binlog(follower.identity.clone(), binlog.clone()), |share| {
            let last = record::last(plan, share, &wanted, self.history)?;
            let from = match (&last.mark, &last.other_server) {
                (Some(Mark::Binlog(saved)), None) => saved.clone(),
                (Some(Mark::Binlog(saved)), Some(server)) => Bookmark {
                    position: locate(saved, server)?,
                    stamp: start.of(plan.table.source()).stamp,
                    ..saved.clone()
                },
                (Some(Mark::Version(_)), _) => {
                    return Err(FullCopy::because("the last round found its changes another way"));
                }
                (None, _) => return Err(FullCopy::because(NO_POSITION)),
            };
            let followed = follower.follow(&share.scope, &from, most_keys(share.facts.old_rows));
            Ok(Decision { last: Ok(last), followed: Some(followed), doubt: None })
        }))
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
