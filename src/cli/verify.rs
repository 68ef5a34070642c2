//! `clickferry verify`

use anyhow::Result;

use super::args::{Global, VerifyFlags};
use super::config::Config;
use super::{Exit, settings};
use crate::commands::{tenants, verify};
use crate::{console, report};

pub fn run(global: &Global, config: &Config, flags: &VerifyFlags) -> Result<Exit> {
    let selection = settings::selection(&flags.scope, config)?;
    let (source, target) = settings::connect(global, config)?;
    let _busy = console::busy("comparing");
    let (mut selection, vanished) = tenants::resolve(&*source, &target, &selection)?;
    selection.tenants.extend(vanished);
    let verified =
        verify::run(&*source, &target, &selection, flags.checksum, global.jobs(&target.clickhouse))?;
    crate::cancel::check()?;
    report::verify::print(global.format, &verified);
    let exit = |scope: &verify::Verified| match &scope.result {
        Ok(comparison) if comparison.matches => Exit::Fine,
        Ok(_) => Exit::Found,
        Err(_) => Exit::Failed,
    };
    Ok(verified.iter().map(exit).max().unwrap_or(Exit::Fine))
}
