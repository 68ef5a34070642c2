//! `clickferry sync`

use std::time::{Duration, Instant};

use anyhow::Result;

use super::args::{Global, SyncFlags};
use super::config::Config;
use super::copy::{self, exit};
use super::{Exit, settings};
use crate::commands::connect::Settings;
use crate::commands::homes::{self, Visit};
use crate::commands::sync::Synced;
use crate::commands::sync::{self, SyncJob};
use crate::plan::copy::Failed;
use crate::{cancel, console, report};

/// A server that is down is not asked more often than this, whatever `--every` says.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub fn run(global: &Global, config: &Config, flags: &SyncFlags) -> Result<Exit> {
    let job = SyncJob {
        copy: copy::job(global, config, &flags.copy)?,
        version_column: flags.version_column.clone(),
    };
    if let Some(period) = flags.every {
        return repeat(global, config, &job, period);
    }
    let settings = settings::settings(global, config)?;
    if flags.copy.dry_run {
        let preview = |visit: Visit| {
            let previews = sync::preview(visit.source, visit.target, &at_home(&job, global, &visit))?;
            Ok(previews.into_iter().map(|preview| preview.map(report::sync::script)).collect())
        };
        let (scripts, clickhouse) = homes::visit(&settings, &job.copy.selection, preview, Err)?;
        report::dry_run::print(global.format, &clickhouse, &scripts);
        return Ok(exit(&scripts));
    }
    let results = one_round(global, &settings, &job, |result| report::sync::one(global.format, result))?;
    report::sync::all(global.format, &results);
    Ok(exit(&results))
}

fn at_home(job: &SyncJob, global: &Global, visit: &Visit) -> SyncJob {
    SyncJob { copy: copy::at_home(&job.copy, global, visit), ..job.clone() }
}

fn one_round(
    global: &Global,
    settings: &Settings,
    job: &SyncJob,
    report: impl Fn(&Result<Synced, Failed>) + Sync,
) -> Result<Vec<Result<Synced, Failed>>> {
    let round =
        |visit: Visit| sync::round(visit.source, visit.target, &at_home(job, global, &visit), &report);
    Ok(homes::visit(settings, &job.copy.selection, round, |failed| copy::reported(failed, &report))?.0)
}

/// Each round connects and locks afresh. A first round in which nothing works is taken for a wrong
/// setting, and ends the command. Any other failure is logged, and the next round tries again.
/// The rounds also end once their results can no longer be written.
fn repeat(global: &Global, config: &Config, job: &SyncJob, period: Duration) -> Result<Exit> {
    console::say_notes_once();
    for round in 1.. {
        let started = Instant::now();
        let finished = settings::settings(global, config).and_then(|settings| {
            one_round(global, &settings, job, |scope| report::sync::failed(global.format, scope))
        });
        cancel::check()?;
        let ended = finished.as_deref().map_or(Exit::Failed, exit);
        let some_worked = finished.iter().flatten().any(Result::is_ok);
        match finished {
            Ok(finished) => report::sync::round(global.format, round, &finished, started.elapsed()),
            Err(error) if round == 1 => return Err(error),
            Err(error) => report::sync::lost_round(global.format, round, &error),
        }
        let pause = match ended {
            _ if console::lost_results().is_some() => break,
            Exit::Fine => period.saturating_sub(started.elapsed()),
            _ if round == 1 && !some_worked => break,
            _ => period.saturating_sub(started.elapsed()).max(PAUSE_AFTER_FAILURE),
        };
        cancel::sleep(pause)?;
    }
    Ok(Exit::Failed)
}
