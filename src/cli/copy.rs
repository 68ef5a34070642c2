//! `clickferry copy`

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::Result;

use super::args::{CopyFlags, Global};
use super::config::Config;
use super::{Exit, settings};
use crate::commands::copy::{self, Summary};
use crate::commands::homes::{self, Visit};
use crate::plan::copy::Failed;
use crate::plan::job::{CopyJob, Limits, Selection};
use crate::plan::options::Allowed;
use crate::report;
use crate::report::dry_run::Script;

/// One reader keeps up with a rate limit below this, and loads MySQL more evenly than several.
const ONE_READER_RATE: u64 = 200_000;

pub fn run(global: &Global, config: &Config, flags: &CopyFlags) -> Result<Exit> {
    let job = job(global, config, flags)?;
    let settings = settings::settings(global, config)?;
    if flags.dry_run {
        let preview = |visit: Visit| {
            let previews = copy::preview_all(visit.source, visit.target, &at_home(&job, global, &visit))?;
            Ok(previews.into_iter().map(|preview| preview.map(Script::of_copy)).collect())
        };
        let (scripts, clickhouse) = homes::visit(&settings, &job.selection, preview, Err)?;
        report::dry_run::print(global.format, &clickhouse, &scripts);
        return Ok(exit(&scripts));
    }
    let (report, left_out) =
        (|result: &_| report::copy::one(global.format, result), RefCell::new(BTreeSet::new()));
    let copy = |visit: Visit| {
        let summary = copy::run(visit.source, visit.target, &at_home(&job, global, &visit), report)?;
        left_out.borrow_mut().extend(summary.left_out);
        Ok(summary.results)
    };
    let (results, _) = homes::visit(&settings, &job.selection, copy, |failed| reported(failed, report))?;
    let summary = Summary { results, left_out: Vec::from_iter(left_out.take()) };
    report::copy::all(global.format, &summary);
    Ok(exit(&summary.results))
}

pub fn reported<T>(failed: Failed, report: impl Fn(&Result<T, Failed>)) -> Result<T, Failed> {
    let result = Err(failed);
    report(&result);
    result
}

pub fn exit<T>(results: &[Result<T, Failed>]) -> Exit {
    if results.iter().all(Result::is_ok) { Exit::Fine } else { Exit::Failed }
}

/// The job for one home's tenants, with as many readers as suit this server.
pub fn at_home(job: &CopyJob, global: &Global, visit: &Visit) -> CopyJob {
    let is_slow = job.limits.rows_per_second.is_some_and(|rate| rate < ONE_READER_RATE);
    let jobs = if is_slow { 1 } else { global.jobs(&visit.target.clickhouse) };
    CopyJob { selection: visit.selection.clone(), jobs, ..job.clone() }
}

pub fn job(global: &Global, config: &Config, flags: &CopyFlags) -> Result<CopyJob> {
    let (overrides, rate) = (&flags.overrides, flags.limits.max_rows_per_second.map(u64::from));
    Ok(CopyJob {
        selection: Selection {
            versioned: flags.shape.versioned,
            ..settings::selection(&flags.scope, config)?
        },
        jobs: 1,
        route: global.route.asked(),
        allowed: Allowed {
            shrink: overrides.allow_shrink,
            foreign_rows: overrides.replace_foreign_rows || overrides.replace,
            other_source: overrides.replace_source || overrides.replace,
            erased_values: overrides.replace_values || overrides.replace,
            unmask: overrides.allow_unmask,
            create: overrides.create,
            views: overrides.views,
            recreate: flags.shape.recreate,
            add_columns: flags.shape.add_columns,
            low_disk: overrides.skip_disk_check,
        },
        limits: Limits {
            rows_per_second: rate,
            lag: flags.limits.max_lag,
            threads_running: flags.limits.max_threads_running.map(u64::from),
            allow_stale: overrides.allow_stale,
        },
        checksum: flags.checksum,
        consistent: flags.consistent,
        no_snapshot: flags.no_snapshot,
        resume: flags.resume,
        is_dry_run: flags.dry_run,
    })
}
