//! Dealing with what dead runs left: finishing their publishing, and clearing their tables.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result};

use super::failure::{Changes, cause_of};
use super::repair::repair;
use super::{replicated, retire};
use crate::cancel::{self, Interrupted};
use crate::console;
use crate::plan::work_tables::{BASE, FINISHED, SHARED, STAGING, WorkTablePrefix, drop_tables};
use crate::problem::{Problem, hint_of, is_lost};
use crate::publish::handover::{Handover, OLD};
use crate::publish::{Way, swap_partitions};
use crate::row::Row;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName};
use crate::source::Source;
use crate::target::connection::{Connection, query_prefix};
use crate::target::ledger::{Entry, Outcome};
use crate::target::lock::{self, Claimed, Lock};
use crate::target::{Target, keeper_turn};

/// How long a run of another scope leaves tables that their own rerun could still use.
pub const KEPT_FOR_OTHERS: Duration = Duration::from_secs(24 * 3600);
/// How long a live run may be without its lock after its connection was cut.
const LOCK_REGAINED: Duration = Duration::from_millis(500);

/// A working table of some run.
#[derive(Debug, Clone)]
pub struct Leftover {
    pub name: TableName,
    pub prefix: WorkTablePrefix,
    pub role: String,
    pub comment: String,
    pub age: Duration,
    pub rows: u64,
}

pub fn working_tables(target: &Target) -> Result<Vec<Leftover>> {
    let rows = target.clickhouse.rows(&format!(
        "SELECT name, comment, greatest(now() - metadata_modification_time, 0), total_rows FROM system.tables \
         WHERE database = {} AND startsWith(name, '{OWN_PREFIX}')",
        quote::text(&target.work_database)
    ))?;
    let table = |row: &Row| {
        let name = TableName::new(&target.work_database, row.text(0));
        let (prefix, role) = WorkTablePrefix::parse(&name)?;
        let (role, age) = (role.into(), Duration::from_secs(row.optional(2)?));
        Some(Leftover { name, prefix, role, comment: row.text(1), age, rows: row.optional(3).unwrap_or(0) })
    };
    Ok(rows.iter().filter_map(table).collect())
}

#[derive(Default)]
pub struct Recovered {
    /// Whether a target may have changed since it was surveyed.
    pub touched: bool,
    /// Finished ranges of our scopes, kept for `--resume`.
    pub resumable: Vec<Leftover>,
    /// The targets whose repair has failed.
    pub blocked: Vec<(TableName, Problem)>,
}

/// Finishes all that dead runs left half done in the tables of `scopes`, whichever tenants they had.
pub fn recover(
    source: Option<&dyn Source>,
    target: &Target,
    scopes: &[Claimed],
    resume: bool,
    changes: &Changes,
) -> Result<Recovered> {
    let (mut dead, mut recovered) = (working_tables(target)?, Recovered::default());
    let prefix =
        |scope: &Claimed| WorkTablePrefix::new("", &scope.target, &Vec::from_iter(scope.tenants.clone()), "");
    let ours: HashMap<String, (&TableName, WorkTablePrefix)> =
        scopes.iter().map(|scope| (prefix(scope).table, (&scope.target, prefix(scope)))).collect();
    let is_ours = |table: &Leftover| {
        ours.get(&table.prefix.table).is_some_and(|(_, prefix)| prefix.covers(&table.prefix))
    };
    // Looked at after the tables, so that a run which made one is sure to be seen.
    keep_dead(target, &mut dead)?;
    if !dead.iter().all(is_ours) {
        cancel::sleep(LOCK_REGAINED)?;
        keep_dead(target, &mut dead)?;
    }
    let runs = BTreeSet::from_iter(dead.iter().map(|table| table.prefix.run.as_str()));
    if runs.is_empty() {
        return Ok(recovered);
    }
    for run in &runs {
        target.clickhouse.kill(&query_prefix(run));
        source.inspect(|source| source.stop_reads(run));
    }
    let entries = target.ledger.read(
        &format!("run IN ({}) AND result IN ('publishing', 'ok')", quote::list(&runs)),
        "run, target_database, target_table, tenant",
        None,
    )?;
    let mut unfinished = HashMap::<(String, String, String), Vec<Entry>>::new();
    for entry in entries.into_iter().filter(|entry| entry.result == Outcome::Publishing) {
        let own = WorkTablePrefix::new("", &entry.target(), entry.tenant.as_slice(), &entry.run);
        let scope = entry.saved().map(|saved| saved.staging).filter(|scope| !scope.is_empty());
        unfinished.entry((own.table, scope.unwrap_or(own.scope), own.run)).or_default().push(entry);
    }
    let entries_of = |WorkTablePrefix { table, scope, run, .. }: &WorkTablePrefix| {
        unfinished.get(&(table.clone(), scope.clone(), run.clone()))
    };
    let is_published = |table: &&Leftover| {
        table.role.starts_with(BASE)
            || (table.role.starts_with(STAGING) && entries_of(&table.prefix).is_some())
    };

    // All tables of a publish stay for as long as it is not finished.
    let mut kept: Vec<&WorkTablePrefix> = Vec::new();
    for table in dead.iter().filter(is_published) {
        let entries = entries_of(&table.prefix).map_or(&[][..], Vec::as_slice);
        let Some((name, _)) = ours.get(&table.prefix.table) else {
            let is_needed = table.role.starts_with(BASE) || entries[0].step == Some(Way::DeleteInsert);
            if is_needed {
                let name = entries.first().map_or("another table".into(), |entry| entry.target().to_string());
                console::note(&format!(
                    "run {} died while publishing into {name}, whose next run finishes that",
                    table.prefix.run
                ));
            }
            kept.extend((is_needed || table.age <= KEPT_FOR_OTHERS).then_some(&table.prefix));
            continue;
        };
        recovered.touched = true;
        let finished = Lock::turn(target, name).and_then(|_turn| {
            handovers(target, changes, name)?;
            if table.role.starts_with(STAGING) { repair(target, changes, entries, table) } else { Ok(()) }
        });
        match finished {
            Err(error) if is_lost(&error) || error.is::<Interrupted>() => return Err(error),
            Err(error) => {
                recovered.blocked.push(((*name).clone(), Problem::new(cause_of(&error), hint_of(&error))));
                kept.push(&table.prefix);
            }
            Ok(()) => {}
        }
    }
    dead.iter()
        .filter(|table| table.role.starts_with(FINISHED) && is_ours(table) && resume)
        .for_each(|table| recovered.resumable.push(table.clone()));
    let is_kept = |table: &Leftover| match table.role.starts_with(FINISHED) {
        true if is_ours(table) => resume,
        true => table.age <= KEPT_FOR_OTHERS && entries_of(&table.prefix).is_none(),
        false => kept.contains(&&table.prefix),
    };
    let dropped: Vec<&Leftover> = dead.iter().filter(|table| !is_kept(table)).collect();
    if !dropped.is_empty() {
        let plural = if dropped.len() == 1 { "" } else { "s" };
        console::log(&format!("clearing {} working table{plural} of an earlier run", dropped.len()));
    }
    drop_leftovers(&target.clickhouse, &dropped).map(|()| recovered)
}

pub fn drop_leftovers(clickhouse: &Connection, tables: &[&Leftover]) -> Result<()> {
    for table in tables {
        if table.role == keeper_turn::ROLE {
            keeper_turn::give_up(clickhouse, &table.name)?;
        } else if table.role.starts_with(SHARED) {
            // A node that is down drops its own when it is back.
            replicated::on_cluster(clickhouse, &swap_partitions::drop_shared(&table.name, &table.comment))
                .ok();
        }
    }
    if tables.is_empty() {
        Ok(())
    } else {
        clickhouse.execute(&drop_tables(tables.iter().map(|table| &table.name)))
    }
}

pub fn keep_dead(target: &Target, tables: &mut Vec<Leftover>) -> Result<()> {
    if !tables.is_empty() {
        let holders = lock::holders(&target.clickhouse)?;
        // A dead run's holds end one by one. Only that on its scopes keeps us off them, so only that counts.
        let alive = holders
            .iter()
            .map(|holder| &holder.claim)
            .filter(|claim| !claim.is_turn && !claim.scopes.is_empty());
        let alive: BTreeSet<&String> = alive.map(|claim| &claim.run).chain([&target.run]).collect();
        tables.retain(|table| !alive.contains(&table.prefix.run));
    }
    Ok(())
}

/// Finishes or clears each exchange of this table that has left a base. The caller has the turn, so
/// none of them is still under way.
pub fn handovers(target: &Target, changes: &Changes, name: &TableName) -> Result<()> {
    let (clickhouse, table) = (&target.clickhouse, WorkTablePrefix::new("", name, &[], "").table);
    for base in working_tables(target)?.into_iter().filter(|base| base.prefix.table == table) {
        let Some(number) = base.role.strip_prefix(BASE) else { continue };
        let record = serde_json::from_str(&base.comment)
            .with_context(|| format!("a newer clickferry has left {}", base.name))?;
        // With the table gone, so is the place for what came late.
        let Some(existing) = target.catalog(std::slice::from_ref(name))?.table(name).cloned() else {
            continue;
        };
        let handover =
            Handover { target: existing, prefix: base.prefix.clone(), number: number.into(), record };
        let old = handover.table(OLD);
        match retire::fence(clickhouse, &handover)? {
            true => {
                if retire::retire(clickhouse, &handover, &old)? {
                    changes.note(
                        name,
                        &[],
                        format!(
                            "carried over what others wrote as run {} swapped the table",
                            base.prefix.run
                        ),
                    );
                }
            }
            false => clickhouse.execute(&handover.drop([old], &clickhouse.server))?,
        }
    }
    Ok(())
}
