//! What the ledger says of each scope. It needs ClickHouse alone.

pub mod running;
pub mod scope;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use self::running::Running;
use self::scope::{Now, Recorded, Run, ScopeStatus};
use crate::console;
use crate::plan::job::Selection;
use crate::problem::{nearest, nearest_hint, problem};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::schema::mysql::table::same_name;
use crate::target::Target;
use crate::target::catalog::Catalog;
use crate::target::history::History;
use crate::target::ledger::Entry;

const HISTORY_LIMIT: usize = 1000;

pub struct Question {
    pub selection: Selection,
    pub max_age: Option<Duration>,
    pub history: bool,
}

pub struct Status {
    /// False when `--max-age` finds a stale copy, or none at all.
    pub ok: bool,
    pub database: String,
    pub scopes: Vec<ScopeStatus>,
    pub running: Vec<Running>,
    pub history: Option<Vec<Run>>,
}

pub fn read(run: &Target, question: &Question) -> Result<Status> {
    let Target { clickhouse, ledger, .. } = run;
    let (selection, database) = (&question.selection, &clickhouse.endpoint.database);
    let ours = format!("target_database = {}", quote::text(database));
    // Before the ledger, so that a run which ends in between is not taken for dead.
    let holders = running::holders(clickhouse)?;
    let latest = History::new(ledger.read(&ours, "target_table, tenant, result", None)?);
    let mut running = running::read(run, &holders, &latest)?;
    let now: u64 = clickhouse.row("SELECT toUnixTimestamp64Micro(now64(6))")?.number(0)?;
    let now = Now { micros: now, holders: &holders };

    let tables = tables(selection, &latest);
    // An empty IN list is no SQL to older servers.
    let targets: Vec<String> = tables.keys().cloned().chain([String::new()]).collect();
    let catalog = Catalog::read(clickhouse, &targets)?;
    let mut scopes = Vec::new();
    for (target, name) in &tables {
        let target = TableName::new(database, target);
        let entries: Vec<&Entry> = latest.of_table(&target).collect();
        let table = Recorded { name, existing: catalog.table(&target), target: &target, entries };
        let is_running = running.iter().any(|scope| scope.table == target.table);
        if table.entries.is_empty() && table.existing.is_none() && !is_running {
            check_spelling(question, name, &latest)?;
        }
        scopes.extend(
            table.scopes(selection).into_iter().map(|tenant| table.status(tenant, question.max_age, &now)),
        );
    }
    running.retain(|Running { table, tenants, .. }| {
        let is_asked = tenants.is_empty()
            || selection.tenants.is_empty()
            || tenants.iter().any(|tenant| selection.tenants.contains(tenant));
        is_asked && (selection.tables.is_none() || tables.contains_key(table))
    });
    let history = question.history.then(|| -> Result<_> {
        let mut condition = format!("{ours} AND target_table IN ({})", quote::list(&targets));
        if !selection.tenants.is_empty() {
            condition += &format!(" AND (tenant IS NULL OR tenant IN ({}))", quote::list(&selection.tenants));
        }
        let entries = ledger.read(&condition, "run, target_table, tenant", Some(HISTORY_LIMIT))?;
        Ok(entries.iter().map(|entry| now.run(entry)).collect())
    });
    let has_copy = |tenant: &String| scopes.iter().any(|scope| scope.tenant.as_ref() == Some(tenant));
    let is_shared = |table: &String| selection.options(table).shared;
    let covered =
        !scopes.is_empty() && (selection.tenants.iter().all(has_copy) || tables.values().all(is_shared));
    Ok(Status {
        ok: question.max_age.is_none() || (covered && !scopes.iter().any(|scope| scope.stale)),
        database: database.clone(),
        history: history.transpose()?,
        scopes,
        running,
    })
}

/// The targets asked about, each with its name in MySQL.
fn tables(selection: &Selection, latest: &History) -> BTreeMap<String, String> {
    let recorded = |entry: &Entry| (entry.target_table.clone(), entry.source_table.clone());
    let Some(names) = &selection.tables else { return latest.entries.iter().rev().map(recorded).collect() };
    let resolve = |name: &String| {
        let configured = selection.options(name).target;
        let is_it = |entry: &&Entry| match &configured {
            Some(target) => entry.target_table == *target,
            None => entry.source_table == *name || entry.target_table == *name,
        };
        // MySQL is not asked whether it ignores letter case.
        let is_like_it = |entry: &&Entry| configured.is_none() && same_name(&entry.source_table, name);
        let entry = latest.entries.iter().find(is_it).or_else(|| latest.entries.iter().find(is_like_it));
        entry.map_or_else(|| (configured.clone().unwrap_or(name.clone()), name.clone()), recorded)
    };
    names.iter().map(resolve).collect()
}

/// MySQL is not asked, so only a name that is close to a recorded one can be called mistyped.
/// To `--max-age` it is a copy that was never made.
fn check_spelling(question: &Question, table: &str, latest: &History) -> Result<()> {
    let recorded = || latest.entries.iter().map(|entry| entry.source_table.as_str());
    let hint = nearest_hint(table, recorded());
    if !matches!(nearest(table, recorded()), Some((_, true)))
        || question.selection.configured.contains_key(table)
    {
        return Ok(());
    }
    let cause = format!("ClickHouse has no table `{table}`, and no copy of one is recorded");
    if question.max_age.is_none() {
        return Err(problem(cause, hint));
    }
    console::note(&format!("{cause}; {hint}"));
    Ok(())
}
