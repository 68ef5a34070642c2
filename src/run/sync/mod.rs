//! One round of `sync`. For each scope: decide, act, count both sides, and only then save the position.

mod apply;
pub mod decide;
mod follow;
mod publish;
mod record;
mod versions;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::decide::{Course, Decider, Decision, Trail};
use super::checksum::Summer;
use super::copy::{self, Copied, Engine, unchanged};
use super::expiry;
use super::job::CopyJob;
use super::ledger::Entry;
use super::planning::{self, Planned};
use super::session::Session;
use crate::console::{number, rows};
use crate::mysql::binlog::Gap;
use crate::plan::copy::{CopyPlan, Statement};
use crate::plan::sync::keys::most_keys;
use crate::plan::sync::patch::Patch;
use crate::plan::sync::saved::Mark;
use crate::plan::tenant::Scope;
use crate::problem::server_code;
use crate::{cancel, console, parallel};

#[derive(Debug, Clone)]
pub struct SyncJob {
    /// Its `splits` is for full copies alone.
    pub copy: CopyJob,
    pub version_column: Option<String>,
}

impl SyncJob {
    fn unsplit(&self) -> CopyJob {
        CopyJob { splits: false, ..self.copy.clone() }
    }
}

pub enum Done {
    /// `changed` keys were applied, which may be none. `behind` is how far a live source's count is off.
    Applied {
        changed: u64,
        rows: u64,
        behind: u64,
    },
    Copied {
        why: Gap,
        copied: Copied,
    },
}

pub struct Synced {
    pub done: Done,
    pub plan: CopyPlan,
    /// What tells of changes, such as `the binlog`.
    pub by: Option<String>,
    pub elapsed: Duration,
    /// How far ClickHouse can be behind the primary as the round ends.
    pub lag: Duration,
}

/// A scope, and what became of it.
pub struct Scoped<T> {
    pub table: String,
    pub tenant: Option<String>,
    pub result: Result<T>,
}

/// Syncs every scope, going on after one fails. `report` hears of each as it ends.
pub fn round(
    session: &Session,
    job: &SyncJob,
    report: impl Fn(&Scoped<Synced>) + Sync,
) -> Result<Vec<Scoped<Synced>>> {
    let unsplit = job.unsplit();
    let (mut engine, scopes) = copy::start(session, &unsplit)?;
    engine.command = record::COMMAND;
    let looked = Instant::now();
    let decider = Decider { session, job, history: &engine.history, replication: engine.replication };
    let (courses, pruned) = parallel::both(|| decider.decide(&scopes), || record::prune(&engine));
    if let Some(error) = pruned.err().filter(|error| server_code(error).is_some()) {
        console::note(&format!("the ledger keeps its rows of old rounds: {error:#}"));
    }
    let scopes: Vec<_> = scopes.iter().zip(courses?).collect();
    let unrecorded = Mutex::default();
    let finished = engine.each(&scopes, |(scope, course)| {
        let result = planned(scope, course).and_then(|(plan, course)| {
            let (round, started) =
                (Round { engine: &engine, job, plan, course, unrecorded: &unrecorded }, Instant::now());
            let (done, plan) = cancel::check().and_then(|()| round.run())?;
            let lag = looked.elapsed() + Duration::from_secs(engine.replication.lag().unwrap_or(0));
            Ok(Synced { done, plan, by: course.trail.name(), elapsed: started.elapsed(), lag })
        });
        let finished = Scoped { table: scope.table.clone(), tenant: scope.tenant.clone(), result };
        report(&finished);
        finished
    });
    cancel::shielded(|| engine.ledger.write_all(&unrecorded.lock().unwrap()))?;
    Ok(finished)
}

fn planned<'a>(scope: &'a Planned, course: &'a Option<Result<Course>>) -> Result<(&'a CopyPlan, &'a Course)> {
    let plan = scope.plan.as_ref().map_err(unchanged)?;
    Ok((plan, course.as_ref().expect("each plan has a course").as_ref().map_err(unchanged)?))
}

/// What a round would do.
pub struct Preview {
    pub plan: CopyPlan,
    pub decision: Decision,
    pub statements: Vec<Statement>,
}

/// Nothing is locked or written.
pub fn preview(session: &Session, job: &SyncJob) -> Result<Vec<Scoped<Preview>>> {
    let plans = copy::preview(session, &job.unsplit())?;
    let decider = Decider { session, job, history: &plans.history, replication: plans.replication };
    let scopes: Vec<_> = plans.scopes.iter().zip(decider.decide(&plans.scopes)?).collect();
    let (server, shard_by_shard) = (&session.clickhouse.server, !session.settings.shards.is_empty());
    Ok(parallel::map(&scopes, job.copy.jobs, |(scope, course)| {
        let result = planned(scope, course).and_then(|(plan, course)| {
            let statements = match &course.decision {
                Decision::Unchanged => Vec::new(),
                Decision::Apply(patch) => patch.script(server, shard_by_shard),
                Decision::Compare(comparison, _) => comparison.script(most_keys(plan) + 1),
                Decision::Copy(_) => {
                    let rows = copy::count_source(session, &job.copy, plan)?;
                    split(session, job, plan)?.script(rows, server, shard_by_shard)
                }
            };
            Ok(Preview { plan: plan.clone(), decision: course.decision.clone(), statements })
        });
        Scoped { table: scope.table.clone(), tenant: scope.tenant.clone(), result }
    }))
}

/// The plan with the key ranges that a read of the whole scope is worth.
fn split(session: &Session, job: &SyncJob, plan: &CopyPlan) -> Result<CopyPlan> {
    let reading = planning::reading(session, &job.copy, &plan.table, &plan.scope, &plan.route)?;
    Ok(CopyPlan { reading, ..plan.clone() })
}

/// One scope's round.
struct Round<'a> {
    engine: &'a Engine<'a>,
    job: &'a SyncJob,
    plan: &'a CopyPlan,
    course: &'a Course,
    /// The ledger's rows that are written together, as the round ends.
    unrecorded: &'a Mutex<Vec<Entry>>,
}

/// Both sides, once the changes are in.
struct Tally {
    changed: u64,
    /// The rows that are compared, and their number on each side.
    counted: Scope,
    source: u64,
    target: u64,
    /// The target's rows, with those that its TTL is about to remove.
    held: u64,
    /// By how much changes in MySQL since can have moved the two apart.
    explained: u64,
    mark: Mark,
}

impl Round<'_> {
    fn run(&self) -> Result<(Done, CopyPlan)> {
        let (started, mut plan) = (Instant::now(), self.plan.clone());
        let tally = match &self.course.decision {
            Decision::Copy(why) => Ok(Err(why.clone())),
            Decision::Unchanged => self.catch_up(None).map(Ok),
            Decision::Apply(patch) => self.catch_up(Some(patch)).map(Ok),
            Decision::Compare(comparison, tick) => self.compare(comparison, tick),
        };
        let tally = tally.inspect_err(|error| self.record_failure(error))?;
        let why = match tally {
            Err(why) => why,
            Ok(tally) => match self.drift(&tally)? {
                None => {
                    self.record(&tally, started)?;
                    let behind = tally.source.abs_diff(tally.target);
                    return Ok((Done::Applied { changed: tally.changed, rows: tally.target, behind }, plan));
                }
                Some(why) => {
                    // The rows that this round added are ours too.
                    plan.facts.own_rows += tally.changed;
                    plan.facts.old_rows = tally.held;
                    why
                }
            },
        };
        let plan = split(self.engine.session, self.job, &plan)?;
        Ok((Done::Copied { why, copied: self.copy(&plan)? }, plan))
    }

    /// Applies the binlog's keys, while MySQL counts the scope.
    fn catch_up(&self, patch: Option<&Patch>) -> Result<Tally> {
        let (plan, session, mut counted) = (self.plan, self.engine.session, self.plan.scope.clone());
        let (Trail::Binlog(binlog, tail), Some(saved)) = (&self.course.trail, &self.course.saved) else {
            // A snapshot cannot change, and the target has the rows that were counted from it.
            let (held, mark) = (plan.facts.old_rows, Mark::Snapshot);
            return Ok(Tally { changed: 0, counted, source: held, target: held, held, explained: 0, mark });
        };
        let visible = binlog.have_committed(&tail.last_rows)?;
        if plan.expires_rows() {
            expiry::leave_out(session, &plan.table, &mut counted)?;
        }
        let (source, held) = parallel::both(
            || session.reader.count(plan.table.source(), &counted.source),
            || patch.map_or(anyhow::Ok(plan.facts.old_rows), |patch| Ok(self.apply(patch)?.rows)),
        );
        let (held, source, changed) = (held?, source?, patch.map_or(0, |patch| patch.changed));
        let target = match plan.expires_rows() {
            true => session.clickhouse.count(&plan.table.target.live(&counted.target))?,
            false => held,
        };
        let later = if source == target { 0 } else { tail.moves_since(binlog)? };
        // The next round reads again what this one may not have seen.
        let (mark, unseen) =
            if visible { (Mark::Binlog(tail.watch.from.clone()), 0) } else { (saved.mark.clone(), changed) };
        Ok(Tally { changed, counted, source, target, held, explained: later + unseen, mark })
    }

    fn drift(&self, tally: &Tally) -> Result<Option<Gap>> {
        let (session, plan) = (self.engine.session, self.plan);
        if tally.source.abs_diff(tally.target) > tally.explained {
            return Ok(Some(format!(
                "the counts differ, {} in MySQL and {} in ClickHouse, and no change explains it",
                rows(tally.source),
                number(tally.target)
            )));
        }
        if !self.job.copy.checksum {
            return Ok(None);
        }
        let (reading, target) =
            (split(session, self.job, plan)?.reading, plan.table.target.live(&tally.counted.target));
        let (source, target) = Summer::new(session, &plan.table, &tally.counted.source)?.compare(
            &reading,
            &target,
            self.job.copy.jobs,
        )?;
        Ok((source != target).then(|| "the checksums differ".into()))
    }

    /// A full copy. Its position is taken before any row is read.
    fn copy(&self, plan: &CopyPlan) -> Result<Copied> {
        let started = Instant::now();
        let mark = match &self.course.trail {
            Trail::None => None,
            Trail::Snapshot => Some(Mark::Snapshot),
            Trail::Binlog(binlog, tail) => {
                binlog.await_commits()?;
                Some(Mark::Binlog(tail.watch.from.clone()))
            }
            Trail::Versions(comparison) => Some(Mark::Version(self.tick_before_copy(comparison)?)),
        };
        self.engine.progress.expect(plan.facts.estimated_rows as i64);
        let copied = self.engine.copy(plan)?;
        if let Some(mark) = mark {
            self.record_first(mark, copied.rows, started)?;
        }
        Ok(copied)
    }
}
