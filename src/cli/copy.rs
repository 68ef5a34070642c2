//! `clickferry copy`

use anyhow::Result;

use super::args::{CopyFlags, Global};
use super::config::Config;
use super::{Exit, settings};
use crate::commands::connect::Session;
use crate::commands::copy;
use crate::plan::job::{CopyJob, Limits, Selection};
use crate::plan::options::Allowed;
use crate::report::dry_run::{Previewed, Script};
use crate::{parallel, report};

/// One reader keeps up with a rate limit below this, and loads MySQL more evenly than several.
const ONE_READER_RATE: u64 = 200_000;

pub fn run(global: &Global, config: &Config, flags: &CopyFlags) -> Result<Exit> {
    let job = job(global, config, flags)?;
    let session = settings::connect(global, config)?;
    if flags.dry_run {
        return dry_run(global, &session, &job);
    }
    let finished = copy::run(&session, &job, |finished| report::copy::one(global.format, finished))?;
    report::copy::all(global.format, &finished);
    Ok(if finished.iter().all(|scope| scope.result.is_ok()) { Exit::Fine } else { Exit::Failed })
}

fn dry_run(global: &Global, session: &Session, job: &CopyJob) -> Result<Exit> {
    let plans = copy::preview(session, job)?;
    let counts = parallel::map(&plans.scopes, job.jobs, |scope| {
        scope.plan.as_ref().ok().map(|plan| copy::count_source(session, job, plan))
    });
    let previews = plans.scopes.into_iter().zip(counts).map(|(scope, count)| {
        let script = scope.plan.and_then(|plan| {
            let rows = count.unwrap_or(Ok(0))?;
            Ok(Script::of_copy(
                plan.script(rows, &session.clickhouse.server, !session.settings.shards.is_empty()),
                rows,
                plan,
            ))
        });
        Previewed { table: scope.table, tenant: scope.tenant, script }
    });
    let previews: Vec<Previewed> = previews.collect();
    report::dry_run::print(global.format, &session.clickhouse.settings_sql(), &previews);
    Ok(if previews.iter().all(|preview| preview.script.is_ok()) { Exit::Fine } else { Exit::Failed })
}

pub fn job(global: &Global, config: &Config, flags: &CopyFlags) -> Result<CopyJob> {
    let (overrides, rate) = (&flags.overrides, flags.limits.max_rows_per_second.map(u64::from));
    Ok(CopyJob {
        selection: Selection {
            versioned: flags.shape.versioned,
            ..settings::selection(&flags.scope, config)?
        },
        jobs: if rate.is_some_and(|rate| rate < ONE_READER_RATE) { 1 } else { global.jobs.get().into() },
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
        resume: flags.resume,
        splits: !flags.consistent,
    })
}
