//! `clickferry purge`

use anyhow::Result;

use super::args::{Global, PurgeFlags};
use super::config::Config;
use super::{Exit, settings};
use crate::commands::purge;
use crate::plan::job::Selection;
use crate::problem::problem;
use crate::report;
use crate::target::Target;

pub fn run(global: &Global, config: &Config, flags: &PurgeFlags) -> Result<Exit> {
    // The config's tables are those to copy. A tenant is to go from all.
    let tables = Some(settings::distinct(&flags.scope.table)).filter(|named| !named.is_empty());
    let selection = Selection { tables, ..settings::selection_or_all(&flags.scope, config)? };
    if selection.tenants.is_empty() {
        return Err(problem(
            "purge needs the tenants to remove",
            "name each with --tenant, or list them with --tenants-from",
        ));
    }
    let clickhouse = settings::clickhouse(global, config)?;
    let target = Target::open(&clickhouse, &settings::layout_with_shards(global, config, &clickhouse)?)?;
    let receipt = purge::run(&target, &selection, flags.dry_run)?;
    report::purge::print(global.format, &receipt);
    Ok(if receipt.is_complete() { Exit::Fine } else { Exit::Found })
}
