//! `clickferry find`

use anyhow::Result;

use super::args::{FindFlags, Global};
use super::config::Config;
use super::{Exit, settings};
use crate::commands::find;
use crate::{cancel, console, report};

pub fn run(global: &Global, config: &Config, flags: &FindFlags) -> Result<Exit> {
    let selection = settings::selection_or_all(&flags.scope, config)?;
    let names =
        if flags.scope.all { vec!["*".into()] } else { [&flags.name[..], &flags.scope.table].concat() };
    let (mysql, target) = settings::settings(global, config)?.open_mysql()?;
    let _busy = console::busy("looking");
    let found = find::run(&mysql, &target.clickhouse, &names, &selection, global.jobs(&target.clickhouse))?;
    cancel::check()?;
    report::find::print(global.format, &found, &selection.tenants);
    Ok(Exit::Fine)
}
