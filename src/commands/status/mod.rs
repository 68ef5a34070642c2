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
use crate::problem::{nearest_hint, problem};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::schema::mysql::table::same_name;
use crate::target::catalog::Catalog;
use crate::target::connection::Connection;
use crate::target::ledger::{Entry, History, Ledger};

const HISTORY_LIMIT: usize = 1000;

pub struct Question<'a> {
    pub selection: Selection,
    pub work_database: &'a str,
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

pub fn read(clickhouse: &Connection, question: &Question) -> Result<Status> {
    let (selection, database) = (&question.selection, &clickhouse.endpoint.database);
    let ledger = Ledger::new(clickhouse, question.work_database);
    let ours = format!("target_database = {}", quote::text(database));
    // Before the ledger, so that a run which ends in between is not taken for dead.
    let holders = running::holders(clickhouse)?;
    let latest = History(ledger.read(&ours, "LIMIT 1 BY target_table, tenant, result")?);
    let mut running = running::read(clickhouse, question.work_database, &holders, &latest)?;
    let now: u64 = clickhouse.row("SELECT toUnixTimestamp64Micro(now64(6))")?.number(0)?;
    let now = Now { micros: now, holders: &holders };

    let tables = tables(selection, &latest);
    // An empty IN list is no SQL to older servers.
    let targets: Vec<String> = tables.keys().cloned().chain([String::new()]).collect();
    let catalog = Catalog::read(clickhouse, &targets)?;
    let mut scopes = Vec::new();
    for (target, name) in &tables {
        let target = TableName::new(database, target);
        let entries: Vec<&Entry> = latest.0.iter().filter(|entry| entry.target() == target).collect();
        let table = Recorded { name, existing: catalog.table(&target), target: &target, entries };
        let is_running = running.iter().any(|scope| scope.table == target.table);
        if table.entries.is_empty() && table.existing.is_none() && !is_running {
            check_spelling(question, name, &latest)?;
        }
        scopes.extend(
            table.scopes(selection).into_iter().map(|tenant| table.status(tenant, question.max_age, &now)),
        );
    }
    let is_asked = |target: &String, tenant: &Option<String>| {
        (selection.tables.is_none() || tables.contains_key(target))
            && tenant
                .as_ref()
                .is_none_or(|tenant| selection.tenants.is_empty() || selection.tenants.contains(tenant))
    };
    running.retain(|scope| is_asked(&scope.table, &scope.tenant));
    let history = question.history.then(|| -> Result<_> {
        let mut condition = format!("{ours} AND target_table IN ({})", quote::list(&targets));
        if !selection.tenants.is_empty() {
            condition += &format!(" AND (tenant IS NULL OR tenant IN ({}))", quote::list(&selection.tenants));
        }
        let entries = ledger
            .read(&condition, &format!("LIMIT 1 BY run, target_table, tenant LIMIT {HISTORY_LIMIT}"))?;
        Ok(entries.iter().map(|entry| now.run(entry)).collect())
    });
    let has_copy = |tenant: &String| scopes.iter().any(|scope| scope.tenant.as_ref() == Some(tenant));
    let covered = !scopes.is_empty() && selection.tenants.iter().all(has_copy);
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
    let Some(names) = &selection.tables else { return latest.0.iter().rev().map(recorded).collect() };
    let resolve = |name: &String| {
        let configured = selection.options(name).target;
        let is_it = |entry: &&Entry| match &configured {
            Some(target) => entry.target_table == *target,
            None => entry.source_table == *name || entry.target_table == *name,
        };
        // MySQL is not asked whether it ignores letter case.
        let is_like_it = |entry: &&Entry| configured.is_none() && same_name(&entry.source_table, name);
        let entry = latest.0.iter().find(is_it).or_else(|| latest.0.iter().find(is_like_it));
        entry.map_or_else(|| (configured.clone().unwrap_or(name.clone()), name.clone()), recorded)
    };
    names.iter().map(resolve).collect()
}

/// MySQL is not asked, so only a name that is close to a recorded one can be called mistyped.
/// To `--max-age` it is a copy that was never made.
fn check_spelling(question: &Question, table: &str, latest: &History) -> Result<()> {
    let hint = nearest_hint(table, latest.0.iter().map(|entry| entry.source_table.as_str()));
    if !hint.starts_with("did you mean") || question.selection.configured.contains_key(table) {
        return Ok(());
    }
    let cause = format!("ClickHouse has no table `{table}`, and no copy of one is recorded");
    if question.max_age.is_none() {
        return Err(problem(cause, hint));
    }
    console::note(&format!("{cause}; {hint}"));
    Ok(())
}
