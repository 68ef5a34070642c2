//! One round of `sync`. For each table: decide, act, count both sides, and only then save the positions.

pub mod compare;
pub mod decide;
pub mod logged;
pub mod record;
pub mod round;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::decide::{Decider, RoundPlan};
use self::round::{Applied, Reasons};
use crate::commands::copy::{self, Copied, Preview};
use crate::commands::planning::{self, Plans, Purpose};
use crate::commands::run::{Run, statements};
use crate::plan::copy::{CopyPlan, Failed};
use crate::plan::job::CopyJob;
use crate::plan::program::Statement;
use crate::plan::sync::FullCopy;
use crate::problem::server_code;
use crate::source::Source;
use crate::source::mysql::witness::Witness;
use crate::target::Target;
use crate::{cancel, console, parallel};

#[derive(Debug, Clone)]
pub struct SyncJob {
    pub copy: CopyJob,
    pub version_column: Option<String>,
}

pub enum Done {
    /// With a tally for each share.
    Applied(Box<Applied>),
    /// With the reason of each share.
    Copied(Vec<String>, Box<Copied>),
}

/// Some shares of a table that are up to date.
pub struct Synced {
    pub done: Done,
    /// What tells of changes, such as `the binlog`.
    pub by: Option<String>,
    pub elapsed: Duration,
    /// How far ClickHouse can be behind the primary as the round ends.
    pub lag: Duration,
}

/// Syncs every table, going on after one fails. `report` hears of each result as it comes.
pub fn round(
    source: &dyn Source,
    target: &Target,
    job: &SyncJob,
    report: impl Fn(&Result<Synced, Failed>) + Sync,
) -> Result<Vec<Result<Synced, Failed>>> {
    let witness = &Witness::of(source, &job.copy.selection, job.copy.consistent);
    let (run, plans, mut refused) = Run::start(Purpose::Sync, source, witness.as_ref(), target, &job.copy)?;
    let looked = Instant::now();
    let decider = Decider { source, witness: witness.as_ref(), target, job, history: &run.history };
    let (decided, pruned) = parallel::both(|| decider.decide(&plans), || record::prune(target, &run.history));
    if let Some(error) = pruned.err().filter(|error| server_code(error).is_some()) {
        console::note(&format!("the ledger keeps its rows of old rounds: {error:#}"));
    }
    let mut rounds = Vec::new();
    for (plan, round) in plans.iter().zip(decided?) {
        match round {
            Ok(round) => rounds.push(Mutex::new(round)),
            Err(failed) => refused.push(run.executor.changes.explain(&plan.table.target.name, failed)),
        }
    }
    let mut results: Vec<_> = refused.into_iter().map(Err).inspect(&report).collect();
    let unrecorded = Mutex::default();
    results.extend(run.executor.each(&rounds, 0, |plan| {
        let (started, mut plan) = (Instant::now(), plan.lock().unwrap());
        let done = round::run(&run, &mut plan, &unrecorded);
        let lag = looked.elapsed() + Duration::from_secs(run.replication.lag().unwrap_or(0));
        let synced = |done| Synced { done, by: plan.changes.name(), elapsed: started.elapsed(), lag };
        done.into_iter().map(|done| done.map(synced)).inspect(&report).collect()
    }));
    cancel::shielded(|| target.ledger.write(&unrecorded.lock().unwrap()))?;
    Ok(results)
}

/// What a round would do with some shares of a table.
pub struct RoundPreview {
    pub plan: CopyPlan,
    pub work: Work,
    pub compares_content: bool,
    pub statements: Vec<Statement>,
}

pub enum Work {
    /// With the changed keys of each share.
    Apply(Vec<u64>),
    /// With what is compared.
    Compare(String),
    /// With the reason of each share.
    Copy(Vec<String>),
}

/// Nothing is locked or written.
pub fn preview(
    source: &dyn Source,
    target: &Target,
    job: &SyncJob,
) -> Result<Vec<Result<RoundPreview, Failed>>> {
    let witness = Witness::of(source, &job.copy.selection, job.copy.consistent);
    let witness = witness.as_ref();
    let Plans { plans, refused, history, .. } =
        planning::preview(source, witness, target, &job.copy, Purpose::Sync)?;
    let mut previews: Vec<_> = refused.into_iter().map(|(_, failed)| Err(failed)).collect();
    for round in (Decider { source, witness, target, job, history: &history }).decide(&plans)? {
        match round {
            Ok(round) => previews.extend(preview_table(source, witness, target, &round)),
            Err(failed) => previews.push(Err(failed)),
        }
    }
    Ok(previews)
}

fn preview_table(
    source: &dyn Source,
    witness: Option<&Witness>,
    target: &Target,
    round: &RoundPlan,
) -> Vec<Result<RoundPreview, Failed>> {
    let ([by_keys, compared], mut reasons, mut previews) =
        (round.incremental(|_| true), Reasons::default(), Vec::new());
    reasons.add_undecided(round, |_| true);
    let applying = |plan: &CopyPlan| {
        let program = round.patch(source, plan)?;
        let changed: Vec<u64> = plan.shares.iter().map(|share| round.logged_keys(share)).collect();
        let statements =
            program.map(|program| statements(target, &program, changed.iter().sum())).transpose()?;
        Ok::<_, anyhow::Error>((Work::Apply(changed), statements.unwrap_or_default()))
    };
    let comparing = |plan: &CopyPlan| {
        let (plan, comparison) = round.comparison(source, target, plan)?;
        let mut statements = statements(target, &comparison.program(&plan), 0)?;
        let then = "Find the keys that differ. Their rows are then read again and replaced.";
        statements.insert(statements.len() - 1, Statement::new(comparison.unequal_buckets()).about(then));
        Ok((Work::Compare(comparison.name()), statements))
    };
    let works = [by_keys.map(|plan| (applying(&plan), plan)), compared.map(|plan| (comparing(&plan), plan))];
    for (work, plan) in works.into_iter().flatten() {
        let compares_content =
            plan.job.checksum || plan.shares.iter().any(|share| round.of(share).doubt.is_some());
        match work.map_err(anyhow::Error::downcast::<FullCopy>) {
            Ok((work, statements)) => {
                previews.push(Ok(RoundPreview { plan, work, compares_content, statements }))
            }
            Err(Ok(why)) => plan.shares.iter().for_each(|share| reasons.add(share.clone(), &why)),
            Err(Err(error)) => previews.push(Err(Failed::new(&plan, error))),
        }
    }
    let copying = |Preview { plan, statements, .. }| RoundPreview {
        work: Work::Copy(reasons.of_shares(&plan)),
        plan,
        compares_content: false,
        statements,
    };
    match reasons.plan(source, witness, round) {
        Ok(plan) => previews.extend(
            plan.iter()
                .flat_map(|plan| copy::preview(source, target, plan))
                .map(|preview| preview.map(copying)),
        ),
        Err((plan, error)) => previews.push(Err(Failed::new(&plan, error))),
    }
    previews
}
