//! `clickferry verify`

use anyhow::Result;

use super::args::{Global, VerifyFlags};
use super::config::Config;
use super::{Exit, settings};
use crate::commands::homes::{self, Visit};
use crate::commands::verify;
use crate::plan::copy::Failed;
use crate::{console, report};

pub fn run(global: &Global, config: &Config, flags: &VerifyFlags) -> Result<Exit> {
    let selection = settings::selection(&flags.scope, config)?;
    let settings = settings::settings(global, config)?;
    let _busy = console::busy("comparing");
    let verify = |Visit { source, target, mut selection, vanished, .. }: Visit| {
        selection.tenants.extend(vanished);
        verify::run(source, target, &selection, flags.checksum, global.jobs(&target.clickhouse))
    };
    let failed = |Failed { table, mut tenants, error }| verify::Verified {
        table,
        tenant: tenants.pop().filter(|_| tenants.is_empty()),
        result: Err(error),
    };
    let (verified, _) = homes::visit(&settings, &selection, verify, failed)?;
    crate::cancel::check()?;
    report::verify::print(global.format, &verified);
    let exit = |scope: &verify::Verified| match &scope.result {
        Ok(comparison) if comparison.matches => Exit::Fine,
        Ok(_) => Exit::Found,
        Err(_) => Exit::Failed,
    };
    Ok(verified.iter().map(exit).max().unwrap_or(Exit::Fine))
}
