//! `clickferry diff`

use anyhow::{Context, Result};
use toml_edit::{Array, DocumentMut, Item, Table};

use super::args::{DiffFlags, Global};
use super::config::{Config, read_text};
use super::{Exit, settings};
use crate::commands::connect::servers;
use crate::commands::homes::{self, Visit};
use crate::commands::planning::inspect;
use crate::plan::copy::Failed;
use crate::plan::create::Probed;
use crate::plan::drift::{self, Drift};
use crate::plan::options::Allowed;
use crate::plan::table::TablePlan;
use crate::schema::mysql::table::same_name;
use crate::{console, report};

pub fn run(global: &Global, config: &Config, flags: &DiffFlags) -> Result<Exit> {
    let selection = settings::selection(&flags.scope, config)?;
    let compare = |Visit { source, target, selection, name, .. }: Visit| {
        let mut tables = Vec::new();
        for table in inspect::tables(source, target, &selection)? {
            if table.options.tenant_column.is_some() && selection.tables.is_some() && !table.options.shared {
                table.tenant_column()?.ok_or_else(|| table.no_tenant_column())?;
            }
            let plan = TablePlan::new(table, &Allowed::default(), &Probed::new(), servers(source, target))?;
            let drift = drift::find(&plan);
            tables.push((plan, drift));
        }
        // What is accepted is so for all homes, and is taken from the first.
        if flags.accept && selection.home.unwrap_or(0) == 0 {
            accept(config, source.place().ignores_case, &mut tables)?;
        }
        Ok(tables.into_iter().map(|table| Some((name.clone(), table))).collect())
    };
    let failed = |failed: Failed| {
        report::failure(global.format, &failed.title(), &failed.error);
        None
    };
    let (compared, _) = homes::visit(&settings::settings(global, config)?, &selection, compare, failed)?;
    let has_failed = compared.iter().any(Option::is_none);
    let (homes, tables): (Vec<_>, Vec<_>) = compared.into_iter().flatten().unzip();
    report::diff::print(global.format, &tables, &homes, has_failed);
    let has_drift = tables.iter().flat_map(|(_, drift)| drift).any(|drift| !drift.accepted);
    Ok(match (has_failed, has_drift) {
        (true, _) => Exit::Failed,
        (_, true) => Exit::Found,
        _ => Exit::Fine,
    })
}

/// Rewrites each table's `accepted` list, and keeps the rest of the file as it is.
fn accept(config: &Config, ignores_case: bool, tables: &mut [(TablePlan, Vec<Drift>)]) -> Result<()> {
    let path = &config.path;
    let text = if path.exists() { read_text(path)? } else { String::new() };
    let mut document: DocumentMut = text.parse()?;
    let mut recorded = 0;
    for (plan, drift) in tables
        .iter_mut()
        .filter(|(plan, drift)| !drift.is_empty() || !plan.inspected.options.accepted.is_empty())
    {
        let mut list: Array = drift.iter().map(Drift::fingerprint).collect();
        list.iter_mut().for_each(|item| item.decor_mut().set_prefix("\n  "));
        list.set_trailing_comma(true);
        list.set_trailing("\n");
        let mut implicit = Table::new();
        implicit.set_implicit(true);
        // A server that ignores letter case has taken the section for this table's, however it is spelled.
        let is_its_own = |name: &&String| ignores_case && same_name(name, &plan.source().name);
        let section = config.tables.keys().find(is_its_own).unwrap_or(&plan.source().name).clone();
        let sections = document.entry("tables").or_insert(Item::Table(implicit));
        let section = sections
            .as_table_like_mut()
            .context("`tables` is no table")?
            .entry(&section)
            .or_insert(toml_edit::table());
        let section = section.as_table_like_mut().context("a table's section is no table")?;
        if drift.is_empty() {
            section.remove("accepted");
        } else {
            section.insert("accepted", toml_edit::value(list));
        }
        drift.iter_mut().for_each(|drift| drift.accepted = true);
        recorded += drift.len();
    }
    if document.to_string() != text {
        std::fs::write(path, document.to_string())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    console::log(&format!("{recorded} accepted in {}", path.display()));
    Ok(())
}
