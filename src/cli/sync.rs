//! `clickferry sync`

use std::time::{Duration, Instant};

use anyhow::Result;

use super::args::{Global, SyncFlags};
use super::config::Config;
use super::{Exit, copy, settings};
use crate::commands::sync::{self, Scoped, SyncJob};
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
    let session = settings::connect(global, config)?;
    if flags.copy.dry_run {
        let previews = sync::preview(&session, &job)?;
        let ended = exit(&previews);
        report::sync::dry_run(global.format, &session.clickhouse.settings_sql(), previews);
        return Ok(ended);
    }
    let finished = sync::round(&session, &job, |scope| report::sync::one(global.format, scope))?;
    report::sync::all(global.format, &finished);
    Ok(exit(&finished))
}

fn exit<T>(scopes: &[Scoped<T>]) -> Exit {
    if scopes.iter().all(|scope| scope.result.is_ok()) { Exit::Fine } else { Exit::Failed }
}

/// Each round connects and locks afresh. A first round in which nothing works is taken for a wrong
/// setting, and ends the command. Any other failure is logged, and the next round tries again.
/// The rounds also end once their results can no longer be written.
fn repeat(global: &Global, config: &Config, job: &SyncJob, period: Duration) -> Result<Exit> {
    console::say_notes_once();
    for round in 1.. {
        let started = Instant::now();
        let finished = settings::connect(global, config).and_then(|session| {
            sync::round(&session, job, |scope| report::sync::failed(global.format, scope))
        });
        cancel::check()?;
        let ended = finished.as_deref().map_or(Exit::Failed, exit);
        let some_worked = finished.iter().flatten().any(|scope| scope.result.is_ok());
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
