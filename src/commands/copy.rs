//! `copy`: all tenants of a table are read, verified and published together.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::planning::{self, MANY_TABLES, Plans, Purpose, probe};
use super::run::{Run, statements};
use crate::execute::failure::isolating;
use crate::execute::load::Staged;
use crate::execute::publishing::Published;
use crate::execute::{Executed, Hooks, checks};
use crate::plan::copy::{CopyPlan, Failed, Share};
use crate::plan::hazards;
use crate::plan::job::CopyJob;
use crate::plan::moment::Moment;
use crate::plan::program::Statement;
use crate::plan::saved::{Mark, Saved};
use crate::publish::Way;
use crate::source::Source;
use crate::source::mysql::witness::Witness;
use crate::target::Target;
use crate::target::ledger::{Entry, Outcome};
use crate::{parallel, retry};

/// Some shares of a table that have been copied.
pub struct Copied {
    pub plan: CopyPlan,
    /// Those of each share.
    pub rows: Vec<u64>,
    pub elapsed: Duration,
    pub moment: Option<Moment>,
    /// The source's count, if it was taken at another moment and is not that of the rows.
    pub counted_apart: Option<u64>,
    /// With `--checksum`: the columns that it could not cover.
    pub checksummed: Option<Vec<String>>,
    pub published: Option<Published>,
}

/// What became of the selected tables.
pub struct Summary {
    pub results: Vec<Result<Copied, Failed>>,
    /// Those that belong to no tenant, and are not shared.
    pub left_out: Vec<String>,
}

/// Copies every table, going on after one fails. `report` hears of each result as it comes.
pub fn run(
    source: &dyn Source,
    target: &Target,
    job: &CopyJob,
    report: impl Fn(&Result<Copied, Failed>) + Sync,
) -> Result<Summary> {
    let witness = Witness::of(source, &job.selection, job.consistent);
    let (run, mut plans, refused) = Run::start(Purpose::Copy, source, witness.as_ref(), target, job)?;
    let mut results: Vec<_> = refused.into_iter().map(Err).inspect(&report).collect();
    run.executor
        .loader
        .progress
        .expect(plans.iter().map(|plan| plan.reading.estimated_rows.unwrap_or(0) as i64).sum());
    plans.sort_by_key(CopyPlan::is_light);
    let light = plans.iter().filter(|plan| plan.is_light()).count();
    results.extend(run.executor.each(&plans, if light >= MANY_TABLES { light } else { 0 }, |plan| {
        copy(&run, plan).into_iter().inspect(&report).collect()
    }));
    Ok(Summary { results, left_out: run.left_out.clone() })
}

pub fn copy(run: &Run, plan: &CopyPlan) -> Vec<Result<Copied, Failed>> {
    let started = Instant::now();
    let once = |plan: CopyPlan| {
        let Executed { staged, published } =
            run.executor.run(&plan.program(), &Copying { run, plan: &plan, started })?;
        let Staged { staging, moment, counted_apart, checksummed, .. } = staged;
        Ok(Copied {
            plan,
            rows: staging.shares,
            elapsed: started.elapsed(),
            moment,
            counted_apart,
            checksummed,
            published,
        })
    };
    let attempt = |plan: &CopyPlan| {
        retry::when_moved(plan.job.tries_at_a_moment(), |attempt| match attempt {
            0 => once(plan.clone()),
            _ => {
                run.executor.loader.progress.expect(plan.estimated_rows() as i64);
                once(CopyPlan { attempt: plan.attempt + attempt, ..plan.clone() }.in_one_read())
            }
        })
    };
    let settled = OnceLock::new();
    let attempt = |plan: &CopyPlan| {
        let with_settled_types = |settled: &CopyPlan| attempt(&settled.with_shares(plan.shares.clone()));
        match settled.get().map_or_else(|| attempt(plan), with_settled_types) {
            Err(error) if settled.get().is_none() && plan.has_guessed_wrong(&error) => {
                run.executor.loader.progress.expect(plan.estimated_rows() as i64);
                let plan = probe::settle(run.executor.loader.source, run.executor.target, plan)?;
                with_settled_types(settled.get_or_init(|| plan))
            }
            other => other,
        }
    };
    // The views have the rows of a first load that a repair has finished. Those are only compared.
    let is_compared = |share: &Share| hazards::views(&plan.table, &share.facts, &plan.job.allowed).is_err();
    let (mut results, mut failures) = (Vec::new(), Vec::new());
    for plan in [plan.only(is_compared), plan.only(|share| !is_compared(share))].into_iter().flatten() {
        let (copied, failed) = isolating(plan, attempt);
        results.extend(copied.into_iter().map(Ok));
        failures.extend(failed);
    }
    results.extend(run.fail(failures, started).into_iter().map(Err));
    results
}

struct Copying<'a> {
    run: &'a Run<'a>,
    plan: &'a CopyPlan,
    started: Instant,
}

impl Copying<'_> {
    fn entries(&self, staged: &Staged, saved: &Saved, result: Outcome, step: Option<Way>) -> Vec<Entry> {
        let (entries, seconds) = (self.run.entries(self.plan, saved), self.started.elapsed().as_secs_f64());
        let entry = |(entry, &rows): (Entry, &u64)| Entry { result, step, rows, seconds, ..entry };
        entries.into_iter().zip(&staged.staging.shares).map(entry).collect()
    }
}

impl Hooks for Copying<'_> {
    fn announcement(&self, staged: &Staged, way: Way) -> Vec<Entry> {
        let saved = Saved { staging: self.plan.prefix().scope, ..Saved::new(self.plan) };
        self.entries(staged, &saved, Outcome::Publishing, Some(way))
    }

    fn record(&self, Executed { staged, published, .. }: &Executed) -> Vec<Entry> {
        let (mark, moment) = (staged.bookmark.clone().map(Mark::Binlog), staged.moment.clone());
        let mut saved = Saved { mark, moment, ..Saved::new(self.plan) };
        published.iter().for_each(|published| saved.target_uuid.clone_from(&published.uuid));
        self.entries(
            staged,
            &saved,
            Outcome::Ok,
            Some(published.as_ref().map_or(self.plan.way, |published| published.way)),
        )
    }
}

/// What a copy would do.
pub struct Preview {
    pub plan: CopyPlan,
    /// The source's rows of each share.
    pub rows: Vec<u64>,
    pub statements: Vec<Statement>,
}

/// Counts the source, and refuses the shares that a real run would. Nothing is locked or written.
pub fn preview(source: &dyn Source, target: &Target, plan: &CopyPlan) -> Vec<Result<Preview, Failed>> {
    let (previews, failures) = isolating(plan.clone(), |plan| {
        let rows = source.count_shares(plan.table.source(), &plan.scope)?;
        checks::shrink(plan, &rows)?;
        Ok(Preview {
            statements: statements(target, &plan.program(), rows.iter().sum())?,
            plan: plan.clone(),
            rows,
        })
    });
    previews
        .into_iter()
        .map(Ok)
        .chain(failures.into_iter().map(|(plan, error)| Err(Failed::new(&plan, error))))
        .collect()
}

pub fn preview_all(
    source: &dyn Source,
    target: &Target,
    job: &CopyJob,
) -> Result<Vec<Result<Preview, Failed>>> {
    let witness = Witness::of(source, &job.selection, job.consistent);
    let Plans { plans, refused, .. } =
        planning::preview(source, witness.as_ref(), target, job, Purpose::Copy)?;
    let previews = parallel::map(&plans, job.jobs, |plan| preview(source, target, plan));
    Ok(refused.into_iter().map(|(_, failed)| Err(failed)).chain(previews.into_iter().flatten()).collect())
}
