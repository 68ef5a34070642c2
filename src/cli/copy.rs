//! `clickferry copy`

use anyhow::Result;

use super::args::{CopyFlags, Global};
use super::config::Config;
use super::{Exit, settings};
use crate::commands::{copy, tenants};
use crate::plan::copy::Failed;
use crate::plan::job::{CopyJob, Limits, Selection};
use crate::plan::options::Allowed;
use crate::report;
use crate::report::dry_run::Script;
use crate::source::Source;
use crate::target::Target;

/// One reader keeps up with a rate limit below this, and loads MySQL more evenly than several.
const ONE_READER_RATE: u64 = 200_000;

pub fn run(global: &Global, config: &Config, flags: &CopyFlags) -> Result<Exit> {
    let job = job(global, config, flags)?;
    let (source, target) = settings::connect(global, config)?;
    let job = completed(&job, global, &*source, &target)?;
    if flags.dry_run {
        let previews = copy::preview_all(&*source, &target, &job)?;
        let scripts: Vec<_> = previews.into_iter().map(|preview| preview.map(Script::of_copy)).collect();
        report::dry_run::print(global.format, &target.clickhouse, &scripts);
        return Ok(exit(&scripts));
    }
    let results = copy::run(&*source, &target, &job, |result| report::copy::one(global.format, result))?;
    report::copy::all(global.format, &results);
    Ok(exit(&results))
}

pub fn exit<T>(results: &[Result<T, Failed>]) -> Exit {
    if results.iter().all(Result::is_ok) { Exit::Fine } else { Exit::Failed }
}

/// The job with what only the servers can tell: how many readers suit them, and who all tenants are.
pub fn completed(job: &CopyJob, global: &Global, source: &dyn Source, target: &Target) -> Result<CopyJob> {
    let is_slow = job.limits.rows_per_second.is_some_and(|rate| rate < ONE_READER_RATE);
    let (selection, _) = tenants::resolve(source, target, &job.selection)?;
    Ok(CopyJob { selection, jobs: if is_slow { 1 } else { global.jobs(&target.clickhouse) }, ..job.clone() })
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
