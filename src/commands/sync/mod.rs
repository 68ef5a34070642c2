//! One round of `sync`. For each scope: decide, act, count both sides, and only then save the position.

pub mod apply;
pub mod compare;
pub mod decide;
pub mod follow;
pub mod publish;
pub mod record;

use std::fmt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::decide::{Course, Decider, Decision, Doubt, Trail};
use crate::commands::connect::Session;
use crate::commands::copy::{self, Copied, Engine};
use crate::commands::planning::{self, Planned, expiry};
use crate::console::{self, number, rows};
use crate::execute::changes::Changes;
use crate::execute::checksum::Summer;
use crate::plan::copy::{CopyPlan, Statement};
use crate::plan::job::CopyJob;
use crate::plan::saved::Mark;
use crate::plan::scope::Scope;
use crate::plan::sync::keys::most_keys;
use crate::plan::sync::patch::Patch;
use crate::problem::server_code;
use crate::source::mysql::binlog::Gap;
use crate::target::ledger::Entry;
use crate::{cancel, parallel};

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
        let result = planned(scope, course, &engine.changes).and_then(|course| {
            let plan = &course.plan;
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

fn planned<'a>(scope: &Planned, course: &'a Option<Result<Course>>, changes: &Changes) -> Result<&'a Course> {
    let refusal = |error| changes.refusal(&scope.target, scope.tenant.as_deref(), error);
    scope.plan.as_ref().map_err(refusal)?;
    course.as_ref().expect("each plan has a course").as_ref().map_err(refusal)
}

/// What a round would do.
pub struct Preview {
    pub plan: CopyPlan,
    pub decision: Decision,
    pub compares_content: bool,
    pub statements: Vec<Statement>,
}

/// Nothing is locked or written.
pub fn preview(session: &Session, job: &SyncJob) -> Result<Vec<Scoped<Preview>>> {
    let plans = copy::preview(session, &job.unsplit())?;
    let decider = Decider { session, job, history: &plans.history, replication: plans.replication };
    let scopes: Vec<_> = plans.scopes.iter().zip(decider.decide(&plans.scopes)?).collect();
    let (server, shard_by_shard) = (&session.clickhouse.server, !session.settings.shards.is_empty());
    Ok(parallel::map(&scopes, job.copy.jobs, |(scope, course)| {
        let result = planned(scope, course, &Changes::default()).and_then(|course| {
            let plan = &course.plan;
            let statements = match &course.decision {
                Decision::Unchanged => Vec::new(),
                Decision::Apply(patch) => patch.script(server, shard_by_shard),
                Decision::Compare(comparison, _) => comparison.script(most_keys(plan) + 1),
                Decision::Copy(_) => {
                    let rows = copy::count_source(session, &job.copy, plan)?;
                    split(session, job, plan)?.script(rows, server, shard_by_shard)
                }
            };
            let compares_content = job.copy.checksum || course.doubt.is_some();
            Ok(Preview {
                plan: plan.clone(),
                decision: course.decision.clone(),
                compares_content,
                statements,
            })
        });
        Scoped { table: scope.table.clone(), tenant: scope.tenant.clone(), result }
    }))
}

/// The plan with the key ranges that a read of the whole scope is worth.
pub fn split(session: &Session, job: &SyncJob, plan: &CopyPlan) -> Result<CopyPlan> {
    let reading = planning::reading(session, &job.copy, &plan.table, &plan.scope, &plan.route)?;
    Ok(CopyPlan { reading, ..plan.clone() })
}

/// One scope's round.
pub struct Round<'a> {
    engine: &'a Engine<'a>,
    job: &'a SyncJob,
    plan: &'a CopyPlan,
    course: &'a Course,
    /// The ledger's rows that are written together, as the round ends.
    unrecorded: &'a Mutex<Vec<Entry>>,
}

/// Both sides, once the changes are in.
pub struct Tally {
    changed: u64,
    /// The rows that are compared, and their number on each side.
    counted: Scope,
    source: u64,
    target: u64,
    /// The target's rows, with those that its TTL is about to remove.
    held: u64,
    /// By how much changes in MySQL since can have moved the two apart.
    explained: u64,
    /// The old rows that the binlog's keys found in the target.
    deleted: Option<u64>,
    mark: Option<Mark>,
}

/// Ends a round's work on keys, and says why the scope is copied in full instead.
#[derive(Debug)]
pub struct NeedsCopy(pub Gap);

impl fmt::Display for NeedsCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NeedsCopy {}

impl Round<'_> {
    fn run(&self) -> Result<(Done, CopyPlan)> {
        let (started, mut plan) = (Instant::now(), self.plan.clone());
        let tally = match &self.course.decision {
            Decision::Copy(why) => Err(NeedsCopy(why.clone()).into()),
            Decision::Unchanged => self.catch_up(None),
            Decision::Apply(patch) => self.catch_up(Some(patch)),
            Decision::Compare(comparison, logged) => self.compare(comparison, logged),
        };
        let checked = tally.and_then(|tally| {
            // The rows that this round added are ours too.
            plan.facts.own_rows += tally.changed;
            plan.facts.old_rows = tally.held;
            self.check(&tally).map(|()| tally)
        });
        let why = match checked.map_err(anyhow::Error::downcast::<NeedsCopy>) {
            Ok(tally) => {
                self.record(&tally, started)?;
                let behind = tally.source.abs_diff(tally.target);
                return Ok((
                    Done::Applied { changed: tally.changed, rows: tally.target, behind },
                    self.plan.clone(),
                ));
            }
            Err(Ok(NeedsCopy(why))) => why,
            Err(Err(error)) => {
                self.record_failure(&error);
                return Err(error);
            }
        };
        let plan = split(self.engine.session, self.job, &plan)?;
        let mark = match &self.course.trail {
            Trail::Binlog(tail) => Some(tail.awaited()?),
            _ => None,
        };
        self.engine.progress.expect(plan.facts.estimated_rows as i64);
        Ok((Done::Copied { why, copied: self.engine.copy(&plan, mark)? }, plan))
    }

    /// The error of a step that has left the target as it found it.
    fn refusal(&self, error: anyhow::Error) -> anyhow::Error {
        match error.is::<cancel::Interrupted>() || error.is::<NeedsCopy>() {
            true => error,
            false => self.engine.refusal(self.plan, &error),
        }
    }

    /// Applies the binlog's keys, while MySQL counts the scope.
    fn catch_up(&self, patch: Option<&Patch>) -> Result<Tally> {
        let (plan, session, mut counted) = (self.plan, self.engine.session, self.plan.scope.clone());
        let old_rows = plan.facts.old_rows;
        let Trail::Binlog(tail) = &self.course.trail else {
            // A snapshot cannot change, and the target has the rows that were counted from it.
            let (source, target, held) = (old_rows, old_rows, old_rows);
            return Ok(Tally {
                changed: 0,
                counted,
                source,
                target,
                held,
                explained: 0,
                mark: None,
                deleted: None,
            });
        };
        let visible = tail.is_visible(&session.reader, plan)?;
        if plan.expires_rows() {
            expiry::leave_out(session, &plan.table, &mut counted)?;
        }
        let accept =
            |found| if visible { tail.check_source_rows(&session.reader, plan, found) } else { Ok(()) };
        let (source, applied) = parallel::both(
            || session.reader.count(plan.table.source(), &counted.source),
            || patch.map(|patch| self.apply(patch, accept)).transpose(),
        );
        let (applied, source, changed) = (applied?, source?, patch.map_or(0, |patch| patch.changed));
        let held = applied.as_ref().map_or(old_rows, |applied| applied.rows);
        let target = match plan.expires_rows() {
            true => session.clickhouse.count(&plan.table.target.live(&counted.target))?,
            false => held,
        };
        let later = match source == target {
            true => 0,
            // The next round compares every key, and so finds what a cascade has done.
            false => tail
                .later()
                .map(|later| if later.cascades { source.abs_diff(target) } else { later.moves })?,
        };
        // The next round reads again what this one may not have seen.
        let (mark, unseen) =
            if visible { (Some(tail.mark()), 0) } else { (self.last().saved.mark.clone(), changed) };
        let deleted = applied.map(|applied| (old_rows + applied.found).saturating_sub(held));
        Ok(Tally { changed, counted, source, target, held, explained: later + unseen, mark, deleted })
    }

    /// Fails with [`NeedsCopy`] unless the two sides agree.
    fn check(&self, tally: &Tally) -> Result<()> {
        let (session, plan, doubt) = (self.engine.session, self.plan, self.course.doubt);
        let needs_copy = |why: String| Err(NeedsCopy(why).into());
        let tail = match &self.course.trail {
            Trail::Binlog(tail) => Some(tail),
            _ => None,
        };
        if let Some((tail, deleted)) = tail.zip(tally.deleted).filter(|_| !self.last().was_cut_short) {
            tail.check_target_rows(deleted)?;
        }
        if tally.source.abs_diff(tally.target) > tally.explained {
            return needs_copy(format!(
                "the counts differ, {} in MySQL and {} in ClickHouse, and no change explains it",
                rows(tally.source),
                number(tally.target)
            ));
        }
        if !self.job.copy.checksum && doubt.is_none() {
            return Ok(());
        }
        let summer = Summer::new(session, &plan.table, &tally.counted.source)?;
        let late = "a transaction may have been committed after the position that the last run saved";
        if doubt == Some(Doubt::LateCommit) && !summer.uncovered().is_empty() {
            return needs_copy(late.into());
        }
        let (reading, target) =
            (split(session, self.job, plan)?.reading, plan.table.target.live(&tally.counted.target));
        let (source, target) = summer.compare(&reading, &target, self.job.copy.jobs)?;
        match (doubt, tail) {
            _ if source == target => Ok(()),
            _ if self.job.copy.checksum => needs_copy("the checksums differ".into()),
            (Some(Doubt::Unlogged), Some(tail)) => match tail.later()? {
                later if later.has_rows || later.cascades => Ok(()),
                _ => needs_copy("the checksums differ, and the binlog holds no change".into()),
            },
            _ => needs_copy(format!("the checksums differ: {late}")),
        }
    }
}
