//! `clickferry find`

use anyhow::Result;

use super::args::{FindFlags, Global};
use super::config::Config;
use super::{Exit, settings};
use crate::commands::connect::Settings;
use crate::commands::find;
use crate::{cancel, console, report};

pub fn run(global: &Global, config: &Config, flags: &FindFlags) -> Result<Exit> {
    let selection = settings::selection_or_all(&flags.scope, config)?;
    let names =
        if flags.scope.all { vec!["*".into()] } else { [&flags.name[..], &flags.scope.table].concat() };
    let settings = settings::settings(global, config)?;
    let _busy = console::busy("looking");
    let look = |settings: &Settings| {
        let (mysql, target) = settings.open_mysql()?;
        find::run(&mysql, &target.clickhouse, &names, &selection, global.jobs(&target.clickhouse))
    };
    let (mut found, mut exit) =
        (if settings.spread.shards.is_empty() { look(&settings)? } else { Vec::new() }, Exit::Fine);
    for shard in &settings.spread.shards {
        match look(&settings.at(shard)) {
            Ok(tables) => find::add_shard(&mut found, tables, &shard.address()),
            Err(error) => {
                report::failure(global.format, &shard.address(), &error);
                exit = Exit::Failed;
            }
        }
    }
    cancel::check()?;
    report::find::print(global.format, &found, &selection.tenants);
    Ok(exit)
}
