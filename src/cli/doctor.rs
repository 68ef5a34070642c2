//! `clickferry doctor`

use anyhow::Result;

use super::args::{Global, ScopeFlags};
use super::config::Config;
use super::{Exit, settings};
use crate::commands::connect::SourceAddress;
use crate::commands::doctor::{self, Level, Setup};
use crate::plan::job::CopyJob;
use crate::problem::problem;
use crate::{cancel, console, report};

const TABLES_AT_ONCE: usize = 4;

pub fn run(global: &Global, config: &Config, scope: &ScopeFlags) -> Result<Exit> {
    let job = CopyJob {
        selection: settings::selection_or_all(scope, config)?,
        jobs: global.jobs.map_or(TABLES_AT_ONCE, |jobs| jobs.get().into()),
        route: global.route.asked(),
        ..CopyJob::default()
    };
    let (clickhouse, mysql) = (settings::clickhouse(global, config), settings::mysql(global, config));
    let both = mysql.as_ref().ok().zip(clickhouse.as_ref().ok());
    let setup = Setup {
        settings: both
            .map(|(mysql, clickhouse)| {
                settings::combine(global, config, SourceAddress::Mysql(mysql.clone()), clickhouse.clone())
            })
            .transpose()?,
        layout: settings::layout(global, config),
        plans: scope.all || job.selection.tables.is_some() || !job.selection.tenants.is_empty(),
        mysql,
        clickhouse,
        job,
    };
    let busy = console::busy("checking");
    // The notes that a copy would print are checks here.
    console::set_quiet(true);
    let checks = doctor::examine(&setup);
    console::set_quiet(global.quiet);
    drop(busy);
    cancel::check()?;
    report::doctor::print(global.format, &checks);
    let failed = checks.iter().filter(|check| check.level == Level::Failed);
    match settings::distinct(&failed.map(|check| check.name.to_owned()).collect::<Vec<_>>())[..] {
        [] => Ok(Exit::Fine),
        ref failed => Err(problem(
            format!("a copy would not work; failed: {}", failed.join(", ")),
            "apply the fix under each failed check, then run doctor again",
        )),
    }
}
