//! Checks of the target itself: before staging goes in, and after.

use anyhow::Result;

use crate::plan::copy::CopyPlan;
use crate::plan::folding::{self, Check};
use crate::plan::ttl;
use crate::plan::work_tables::{drop_tables, plain_engine};
use crate::problem::problem;
use crate::publish::Publication;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{Engine, TableName};
use crate::target::connection::Connection;
use crate::target::ledger::unix_seconds;

/// Refuses rows that the target's engine would lose, or fold into another tenant's.
/// `loaded` is a table expression.
pub fn check_folding(clickhouse: &Connection, plan: &CopyPlan, loaded: &str) -> Result<()> {
    for Check { sql, refusal } in folding::checks(&plan.table, &plan.scope, loaded) {
        if let Some(row) = clickhouse.rows(&sql)?.first() {
            return Err(problem(format!("{} {}", refusal.cause, row.text(0)), refusal.hint));
        }
    }
    Ok(())
}

/// The scope's rows in the target, if they are not what was published.
pub fn miscount(clickhouse: &Connection, publication: &Publication) -> Result<Option<u64>> {
    let (target, scope, expected) = (publication.target, publication.scope, publication.rows);
    let found = clickhouse.count(&format!("{} WHERE {scope}", target.name.sql()))?;
    let engine = target.storage();
    let may_shrink = engine.folds() || !ttl::expiries(engine).is_empty();
    let agrees = match publication.step.swaps() {
        // The table that was counted is now the target. Others may already be inserting into it.
        true => found >= expected || may_shrink,
        false => {
            found == expected
                || (found < expected && may_shrink && agrees_once_merged(clickhouse, publication, engine)?)
        }
    };
    Ok((!agrees).then_some(found))
}

/// Compares the target with staging, leaving out what merges may already have removed.
fn agrees_once_merged(clickhouse: &Connection, publication: &Publication, engine: &Engine) -> Result<bool> {
    const MARGIN_SECONDS: u64 = 600;
    let (target, staging) = (publication.target, publication.staging);
    let lasting = ttl::lasting(engine, unix_seconds() + MARGIN_SECONDS);
    if !engine.folds() {
        let count = |table: &TableName| {
            clickhouse.count(&format!("{} WHERE {} AND {lasting}", table.sql(), publication.scope))
        };
        return Ok(count(&target.name)? == count(staging)?);
    }
    // Only the same engine can say what staging folds into.
    let twin = publication.stem.name(&staging.database, "folded");
    let keys = if target.shards.is_some() { engine.local() } else { plain_engine(target) };
    let folding =
        Engine { name: engine.local().name, arguments: engine.local().arguments, ttl: None, ..keys };
    clickhouse.execute(&format!(
        "CREATE OR REPLACE TABLE {} AS {} {}",
        twin.sql(),
        staging.sql(),
        folding.sql()
    ))?;
    let count = |table: &TableName| {
        clickhouse.count(&format!("{} FINAL WHERE {} AND {lasting}", table.sql(), publication.scope))
    };
    let copied = clickhouse.request(target.carry(&twin, &target.carried_names(), &staging.sql())).rows();
    // Shards fold apart from each other, and so can keep more.
    let agrees = copied
        .and_then(|_| Ok((count(&target.name)?, count(&twin)?)))
        .map(|(found, folded)| found == folded || (target.shards.is_some() && found > folded));
    clickhouse.execute(&drop_tables([&twin]))?;
    agrees
}

/// Whether both hold the same rows, as far as MySQL fills them. Each reads `table WHERE ...`.
pub fn same_rows(clickhouse: &Connection, plan: &CopyPlan, a: &str, b: &str) -> Result<bool> {
    let filled = plan
        .table
        .columns
        .iter()
        .filter(|column| column.target.is_stored())
        .map(|column| quote::name(&column.target.name));
    same_values(clickhouse, &filled.collect::<Vec<_>>().join(", "), a, b)
}

/// Whether the scope holds staging's rows and no others, value for value.
pub fn holds_staged_rows(clickhouse: &Connection, publication: &Publication) -> Result<bool> {
    let Publication { target, staging, scope, .. } = *publication;
    let published = format!("{} WHERE {scope}", target.name.sql());
    same_values(clickhouse, &target.carried_names(), &published, &staging.sql())
}

fn same_values(clickhouse: &Connection, columns: &str, a: &str, b: &str) -> Result<bool> {
    let sum = |rows: &str| {
        clickhouse.row(&format!("SELECT count(), sum(cityHash64(toString(tuple({columns})))) FROM {rows}"))
    };
    Ok(sum(a)? == sum(b)?)
}
