//! Carrying out the plans of a run.

use std::time::Duration;

use anyhow::Result;

use super::bookmarks::Bookmarks;
use super::connect::Session;
use super::planning::{self, Ground, Planned, Plans};
use crate::cancel;
use crate::execute::changes::Changes;
use crate::execute::progress::Progress;
use crate::execute::recover::{self, Leftover};
use crate::execute::throttle::Throttle;
use crate::parallel::{self, Budget};
use crate::plan::copy::CopyPlan;
use crate::plan::hazards;
use crate::plan::job::CopyJob;
use crate::schema::clickhouse::table::TableName;
use crate::source::mysql::replica::Replication;
use crate::target::ledger::{History, Ledger};
use crate::target::lock::{Claim, Claimed, Lock};
use crate::target::settings::Need;
use crate::target::survey::Survey;

#[derive(Debug, Clone, Default)]
pub struct Copied {
    pub rows: u64,
    pub replaced: u64,
    pub elapsed: Duration,
    pub changing_by: Option<u64>,
    /// With `--checksum`: the columns that it could not cover.
    pub checksummed: Option<Vec<String>>,
}

/// A scope, and how its copy went.
pub struct Finished {
    pub table: String,
    pub tenant: Option<String>,
    pub plan: Option<CopyPlan>,
    pub result: Result<Copied>,
}

/// What all scopes of a run share.
pub struct Engine<'a> {
    pub session: &'a Session,
    pub job: &'a CopyJob,
    /// As the ledger names it.
    pub command: &'static str,
    pub budget: Budget,
    pub throttle: Throttle<'a>,
    pub progress: Progress,
    pub ledger: Ledger,
    pub lock: Lock,
    pub history: History,
    pub replication: Replication,
    pub resumable: Vec<Leftover>,
    pub changes: Changes,
}

fn targets(scopes: &[Claimed]) -> Vec<TableName> {
    let mut targets: Vec<TableName> = scopes.iter().map(|scope| scope.target.clone()).collect();
    targets.dedup();
    targets
}

/// The plans alone. Nothing is locked or written.
pub fn preview(session: &Session, job: &CopyJob) -> Result<Plans> {
    let ledger = Ledger::new(&session.clickhouse, session.work_database());
    planning::plan(session, job, |scopes| {
        Ok(Ground { survey: Survey::take(session, &ledger, &targets(scopes))?, blocked: Vec::new() })
    })
}

/// The scope's rows in MySQL, unless they are too few to replace the old ones.
pub fn count_source(session: &Session, job: &CopyJob, plan: &CopyPlan) -> Result<u64> {
    let rows = session.reader.count(plan.table.source(), &plan.scope.source)?;
    hazards::shrink(&plan.table, &plan.facts, rows, &job.allowed)?;
    Ok(rows)
}

/// Locks the scopes, repairs what dead runs left, and plans.
pub fn start<'a>(session: &'a Session, job: &'a CopyJob) -> Result<(Engine<'a>, Vec<Planned>)> {
    session.clickhouse.require(Need::Writing)?;
    let ledger = Ledger::new(&session.clickhouse, session.work_database());
    let (mut held, changes) = (None, Changes::default());
    let plans = planning::plan(session, job, |scopes| {
        let claim = Claim { run: session.run.clone(), who: session.who.clone(), scopes: scopes.into() };
        let lock = Lock::acquire(&session.clickhouse, claim)?;
        let survey = || Survey::take(session, &ledger, &targets(scopes));
        let (surveyed, recovered) = parallel::both(survey, || {
            recover::recover(session, &ledger, lock.scopes(), job.resume, &changes)
        });
        let recovered = recovered?;
        let ground = Ground {
            survey: if recovered.touched { survey() } else { surveyed }?,
            blocked: [lock.denied.clone(), recovered.blocked].concat(),
        };
        held = Some((lock, recovered.resumable));
        Ok(ground)
    })?;
    let (lock, resumable) = held.expect("planning has prepared");
    let engine = Engine {
        session,
        job,
        command: "copy",
        budget: Budget::new(job.jobs),
        throttle: Throttle::new(&session.reader, &job.limits),
        progress: Progress::default(),
        ledger,
        lock,
        history: plans.history,
        replication: plans.replication,
        resumable,
        changes,
    };
    Ok((engine, plans.scopes))
}

/// Copies every scope, going on after one fails. `report` hears of each as it ends.
pub fn run(session: &Session, job: &CopyJob, report: impl Fn(&Finished) + Sync) -> Result<Vec<Finished>> {
    let (bookmarks, started) =
        parallel::both(|| Bookmarks::take(session, job.selection.tables.as_deref()), || start(session, job));
    let (engine, scopes) = started?;
    let copy = |plan: &CopyPlan| {
        cancel::check()?;
        engine.copy(plan, bookmarks.as_ref().map_or(Ok(None), |bookmarks| bookmarks.mark(plan))?)
    };
    let plans = scopes.iter().filter_map(|scope| scope.plan.as_ref().ok());
    engine.progress.expect(plans.map(|plan| plan.facts.estimated_rows as i64).sum());
    let finish = |scope: &Planned| {
        let (plan, result) = match &scope.plan {
            Ok(plan) => (Some(plan.clone()), copy(plan)),
            Err(error) => (None, Err(engine.changes.refusal(&scope.target, scope.tenant.as_deref(), error))),
        };
        let finished = Finished { table: scope.table.clone(), tenant: scope.tenant.clone(), plan, result };
        report(&finished);
        finished
    };
    Ok(engine.each(&scopes, finish))
}

impl Engine<'_> {
    /// The error of a step that has left the scope as it found it.
    pub fn refusal(&self, plan: &CopyPlan, error: &anyhow::Error) -> anyhow::Error {
        self.changes.refusal(&plan.table.target.name, plan.scope.tenant_value(), error)
    }

    /// Works through the scopes side by side, showing progress.
    pub fn each<I: Sync, T: Send>(&self, scopes: &[I], work: impl Fn(&I) -> T + Sync) -> Vec<T> {
        let (session, all) = (self.session, || parallel::map(scopes, self.job.jobs, work));
        let finished = self.progress.shown(&session.clickhouse, &session.run, all);
        if cancel::signalled() {
            recover::stop_reads(session, &session.run);
        }
        finished
    }
}
