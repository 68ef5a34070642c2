//! Dealing with what dead runs left: repairing a half-published target, and clearing their tables.

use std::time::Duration;

use anyhow::Result;

use super::changes::Changes;
use super::publishing;
use super::repair::repair;
use super::resume::FINISHED;
use crate::commands::connect::Session;
use crate::plan::work_tables::{STAGING, Stem, drop_tables};
use crate::problem::Problem;
use crate::publish::Step;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName};
use crate::target::connection::{Connection, query_prefix};
use crate::target::ledger::{Ledger, Outcome};
use crate::target::lock::{self, Claimed};
use crate::{cancel, console};

/// How long a run of another scope leaves tables that their own rerun could still use.
const KEPT_FOR_OTHERS: Duration = Duration::from_secs(24 * 3600);

/// How long a live run may be without its lock after its connection was cut.
const LOCK_REGAINED: Duration = Duration::from_millis(500);

/// A working table of some run.
#[derive(Debug, Clone)]
pub struct Leftover {
    pub name: TableName,
    pub stem: Stem,
    pub role: String,
    pub comment: String,
    pub age: Duration,
    pub rows: u64,
}

pub fn working_tables(clickhouse: &Connection, database: &str) -> Result<Vec<Leftover>> {
    let rows = clickhouse.rows(&format!(
        "SELECT name, comment, greatest(now() - metadata_modification_time, 0), total_rows FROM system.tables WHERE database = {} AND startsWith(name, '{OWN_PREFIX}')",
        quote::text(database)
    ))?;
    let table = |row: &crate::row::Row| {
        let (stem, role) = Stem::parse(row.get(0)?)?;
        Some(Leftover {
            name: TableName::new(database, row.text(0)),
            stem,
            role: role.into(),
            comment: row.text(1),
            age: Duration::from_secs(row.optional(2)?),
            rows: row.optional(3).unwrap_or(0),
        })
    };
    Ok(rows.iter().filter_map(table).collect())
}

#[derive(Default)]
pub struct Recovered {
    /// Whether a target may have changed since it was surveyed.
    pub touched: bool,
    /// Finished ranges of our scopes, kept for `--resume`.
    pub resumable: Vec<Leftover>,
    pub blocked: Vec<(Claimed, Problem)>,
}

/// `scopes` are locked by this run, so no other live run has tables for them.
pub fn recover(
    session: &Session,
    ledger: &Ledger,
    scopes: &[Claimed],
    resume: bool,
    changes: &Changes,
) -> Result<Recovered> {
    let (clickhouse, mut recovered) = (&session.clickhouse, Recovered::default());
    let mut dead = working_tables(clickhouse, session.work_database())?;
    if dead.is_empty() {
        return Ok(recovered);
    }
    let stem_of =
        |target: &TableName, tenant: &Option<String>, run: &str| Stem::new(target, tenant.as_deref(), run);
    let stems: Vec<Stem> = scopes.iter().map(|scope| stem_of(&scope.target, &scope.tenant, "")).collect();
    let is_ours = |table: &Leftover| stems.iter().any(|stem| stem.covers(&table.stem));
    // Looked at after the tables, so that a run which made one is sure to be seen.
    keep_dead(session, &mut dead)?;
    if !dead.iter().all(is_ours) {
        cancel::sleep(LOCK_REGAINED)?;
        keep_dead(session, &mut dead)?;
    }
    let mut runs: Vec<&str> = dead.iter().map(|table| table.stem.run.as_str()).collect();
    runs.sort_unstable();
    runs.dedup();
    if runs.is_empty() {
        return Ok(recovered);
    }
    for run in runs.iter().filter(|run| **run != session.run) {
        clickhouse.kill(&query_prefix(run));
        stop_reads(session, run);
    }
    let entries = ledger.read(
        &format!("run IN ({}) AND result IN ('publishing', 'ok')", quote::list(&runs)),
        "LIMIT 1 BY run, target_database, target_table, tenant",
    )?;
    let mut dropped = Vec::new();
    for table in &dead {
        let is_ours = is_ours(table);
        let unfinished = entries.iter().find(|entry| {
            table.role.starts_with(STAGING)
                && entry.result == Outcome::Publishing
                && stem_of(&entry.target(), &entry.tenant, &entry.run) == table.stem
        });
        let drop = match unfinished {
            Some(entry) if is_ours => {
                recovered.touched = true;
                repair(session, ledger, entry, table, changes)?;
                true
            }
            // Only its own rerun can make that scope whole again.
            Some(entry) if entry.step == Some(Step::DeleteInsert) => {
                let inside = scopes
                    .iter()
                    .filter(|scope| table.stem.covers(&stem_of(&scope.target, &scope.tenant, "")));
                let why = Problem::new(
                    format!("a whole-table copy into {} died while publishing", entry.target()),
                    "run that copy again first",
                );
                console::note(&format!(
                    "run {} died while publishing into {}, whose rows where {} may be incomplete until it is run again",
                    entry.run,
                    entry.target(),
                    entry.scope
                ));
                recovered.blocked.extend(inside.map(|scope| (scope.clone(), why.clone())));
                false
            }
            // Its last statement may still be on its way in.
            Some(entry) if entry.step.is_some_and(Step::swaps) => {
                publishing::await_quiet(clickhouse, &table.stem, &entry.target())?;
                recovered.touched = true;
                true
            }
            Some(_) => table.age > KEPT_FOR_OTHERS,
            None if table.role.starts_with(FINISHED) && is_ours && resume => {
                recovered.resumable.push(table.clone());
                false
            }
            None => is_ours || !table.role.starts_with(FINISHED) || table.age > KEPT_FOR_OTHERS,
        };
        dropped.extend(drop.then_some(&table.name));
    }
    if !dropped.is_empty() {
        console::log(&format!(
            "clearing {} working table{} of an earlier run",
            dropped.len(),
            if dropped.len() == 1 { "" } else { "s" }
        ));
        clickhouse.execute(&drop_tables(dropped))?;
    }
    Ok(recovered)
}

fn keep_dead(session: &Session, tables: &mut Vec<Leftover>) -> Result<()> {
    let holders = lock::holders(&session.clickhouse)?;
    let is_alive = |run: &str| run != session.run && holders.iter().any(|holder| holder.claim.run == run);
    tables.retain(|table| !is_alive(&table.stem.run));
    Ok(())
}

/// Ends the statements that ClickHouse sent to MySQL for a run. It would itself read them to the end.
pub fn stop_reads(session: &Session, run: &str) {
    if let Some(direct) = session.reader.direct() {
        direct.kill_marked(&query_prefix(run));
    }
}
