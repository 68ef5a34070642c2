//! `purge`: removing tenants from ClickHouse for good. It needs no MySQL.

mod leftovers;
mod removal;
mod tables;

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Serialize;

use self::tables::Holding;
use crate::cancel::{self, Interrupted};
use crate::execute::failure::Changes;
use crate::execute::recover::recover;
use crate::plan::job::Selection;
use crate::plan::saved::Saved;
use crate::problem::is_lost;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::target::Target;
use crate::target::history::History;
use crate::target::ledger::{Entry, Outcome, PURGE};
use crate::target::lock::{Claimed, Lock};
use crate::target::settings::Need;
use crate::target::survey::Survey;
use crate::target::topology::require_one_server;

pub struct Receipt {
    pub tenants: Vec<String>,
    pub is_dry_run: bool,
    pub lines: Vec<Line>,
}

/// One table of a receipt.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Line {
    pub table: String,
    pub tenant_column: Option<String>,
    /// Masked rows, old versions and tombstones included. Replicas count once.
    pub rows: u64,
    /// Why the table may still hold some.
    pub unaccounted: Option<String>,
}

impl Receipt {
    pub fn is_complete(&self) -> bool {
        self.lines.iter().all(|line| line.unaccounted.is_none())
    }
}

pub fn run(target: &Target, selection: &Selection, is_dry_run: bool) -> Result<Receipt> {
    let names = tables::in_scope(target, selection)?;
    let look = || {
        Survey::take(target, &names)
            .and_then(|survey| Ok((tables::examine(&survey, &names, selection)?, survey.history)))
    };
    // Bad input is refused before anything is repaired.
    let mut looked = look()?;
    let lock = if is_dry_run { None } else { Some(take_over(target, selection, &names)?) };
    if lock.is_some() {
        looked = look()?;
    }
    let ((holdings, mut lines), history) = looked;
    for holding in &holdings {
        let line = Line {
            table: holding.table.name.table.clone(),
            tenant_column: Some(holding.column.clone()),
            ..Line::default()
        };
        lines.push(match purge_table(target, holding, &history, is_dry_run) {
            Ok((rows, unaccounted)) => Line { rows, unaccounted, ..line },
            Err(error) if is_lost(&error) || error.is::<Interrupted>() => {
                return Err(
                    error.context(format!("the purge has stopped at {}; run it again", holding.table.name))
                );
            }
            Err(error) => Line { unaccounted: Some(format!("{error:#}")), ..line },
        });
    }
    lines.sort_by(|a, b| a.table.cmp(&b.table));
    lines.extend(leftovers::clear(target, selection, &names, is_dry_run)?);
    Ok(Receipt { tenants: selection.tenants.clone(), is_dry_run, lines })
}

/// Locks the tenants, and finishes what dead runs left half done, which could otherwise bring rows back later.
fn take_over(target: &Target, selection: &Selection, names: &[TableName]) -> Result<Lock> {
    target.clickhouse.require(Need::Writing)?;
    require_one_server(&target.clickhouse)?;
    let tenants = BTreeSet::from_iter(selection.tenants.iter().cloned());
    let claim =
        |name: &TableName| Claimed { target: name.clone(), tenants: tenants.clone(), tenant_column: None };
    let lock = Lock::scopes(target, &Vec::from_iter(names.iter().map(claim)))?;
    if let Some((_, why)) = lock.denied.first() {
        return Err(why.clone().into());
    }
    target.prepare_to_write()?;
    recover(None, target, lock.held(), false, &Changes::default())?;
    Ok(lock)
}

/// Gives the rows that there were, and why some may be left.
fn purge_table(
    target: &Target,
    holding: &Holding,
    history: &History,
    is_dry_run: bool,
) -> Result<(u64, Option<String>)> {
    let (clickhouse, table) = (&target.clickhouse, &holding.table);
    let _turn = (!is_dry_run).then(|| Lock::turn(target, &table.name)).transpose()?;
    let rows = removal::count(clickhouse, holding)?;
    if is_dry_run {
        return Ok((rows, removal::beyond_reach(clickhouse, holding)?));
    }
    // First, so that no run brings the tenant back even if this one dies.
    target.ledger.write(&entries(target, holding, history)?)?;
    removal::remove(target, holding)?;
    cancel::check()?;
    Ok((rows, removal::beyond_reach(clickhouse, holding)?))
}

/// A tenant's row keeps the rules of its last copy, so that a later one cannot unmask it unnoticed.
fn entries(target: &Target, holding: &Holding, history: &History) -> Result<Vec<Entry>> {
    let name = &holding.table.name;
    let entry = |(tenant, condition): &(String, String)| {
        let held = target.clickhouse.count(&holding.table.live(&format!("({condition})")))?;
        let last = history
            .fillers(name, Some(tenant))
            .first()
            .copied()
            .or(history.of_table(name).next())
            .cloned()
            .unwrap_or_default();
        let saved = last.saved().map(|saved| Saved {
            mark: None,
            moment: None,
            sweep: None,
            staging: String::new(),
            ..saved
        });
        Ok(Entry {
            run: target.run.clone(),
            command: PURGE.into(),
            who: target.who.clone(),
            result: Outcome::Ok,
            target_database: name.database.clone(),
            target_table: name.table.clone(),
            tenant: Some(tenant.clone()),
            tenant_column: holding.column.clone(),
            scope: condition.clone(),
            source_table: if last.source_table.is_empty() { name.table.clone() } else { last.source_table },
            source_server: last.source_server,
            source_database: last.source_database,
            replaced: held,
            inherited: history.inherited(name, tenant, held),
            position: saved.map(|saved| saved.json()).unwrap_or_default(),
            ..Entry::default()
        })
    };
    holding.tenants.iter().map(entry).collect()
}

/// The tenants whose last good run in this database, on any table, was a purge.
pub fn purged_tenants(target: &Target) -> Result<BTreeSet<String>> {
    let ours = format!(
        "target_database = {} AND result = 'ok' AND tenant IS NOT NULL",
        quote::text(&target.clickhouse.endpoint.database)
    );
    let mut latest = target.ledger.read(&ours, "tenant", None)?;
    let mut seen = BTreeSet::new();
    latest.retain(|entry| seen.insert(entry.tenant.clone()) && entry.command == PURGE);
    Ok(latest.into_iter().filter_map(|entry| entry.tenant).collect())
}
