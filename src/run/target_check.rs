//! Checks of the target itself: before staging goes in, and after.

use anyhow::Result;

use super::ledger::unix_seconds;
use crate::clickhouse::connection::Connection;
use crate::clickhouse::schema::{Engine, TableName, TargetTable};
use crate::clickhouse::{quote, syntax};
use crate::console::rows;
use crate::plan::copy::CopyPlan;
use crate::plan::publish::Publication;
use crate::plan::staging::{drop_tables, plain_engine};
use crate::plan::ttl;
use crate::problem::problem;

/// Refuses rows that the target's engine would fold into each other, or into another tenant's.
/// `loaded` is a table expression.
pub fn check_folding(clickhouse: &Connection, plan: &CopyPlan, loaded: &str) -> Result<()> {
    let (table, target) = (&plan.table, &plan.table.target);
    let engine = target.storage();
    if !engine.folds() {
        return Ok(());
    }
    let parts = engine.folding_key();
    let key = format!("tuple({})", parts.join(", "));
    let has_bare = |name: &str| parts.iter().any(|part| syntax::unquote(part) == name);
    let identity = table.source().key_columns();
    let keeps_identity = !identity.is_empty()
        && identity.iter().all(|column| {
            table
                .carrying(column)
                .is_some_and(|carrier| carrier.keeps_values() && has_bare(&carrier.target.name))
        });
    let sign = engine.sign();
    if let Some(sign) = &sign {
        check_signs(clickhouse, target, sign, loaded)?;
    }
    // Signs that come from MySQL cancel rows on purpose.
    let is_filled = |name: &str| table.columns.iter().any(|column| column.target.name == name);
    let drops_rows = engine.replaces() || sign.is_some_and(|sign| !is_filled(&sign));
    if drops_rows && !keeps_identity {
        let sql = format!(
            "SELECT toString({key}), count() FROM {loaded} GROUP BY {key} HAVING count() > 1 LIMIT 1"
        );
        if let Some(row) = clickhouse.rows(&sql)?.first() {
            return Err(problem(
                format!(
                    "{} is a {} with the key ({}), which would merge {} of MySQL at {}",
                    target.name,
                    engine.name,
                    parts.join(", "),
                    rows(row.number(1)?),
                    row.text(0)
                ),
                "give the table an ORDER BY that holds MySQL's primary key; --recreate does that",
            ));
        }
    }
    if let Some(tenant) =
        plan.scope.tenant.as_ref().filter(|tenant| !has_bare(&tenant.target_column) && !table.creates)
    {
        // Keys are compared as text, since IN matches no NULL.
        let others = target.live(&format!(
            "NOT ifNull({}, 0) AND toString({key}) GLOBAL IN (SELECT toString({key}) FROM {loaded})",
            plan.scope.target
        ));
        if let Some(row) = clickhouse
            .rows(&format!(
                "SELECT toString({key}), toString({}) FROM {others} LIMIT 1",
                quote::name(&tenant.target_column)
            ))?
            .first()
        {
            return Err(problem(
                format!(
                    "{} is a {} whose key ({}) would merge tenant {} with tenant {} at {}",
                    target.name,
                    engine.name,
                    parts.join(", "),
                    tenant.value,
                    row.get(1).unwrap_or("NULL"),
                    row.text(0)
                ),
                format!(
                    "put {} into the table's ORDER BY; if the row has moved between them, refresh the other tenant first",
                    tenant.target_column
                ),
            ));
        }
    }
    Ok(())
}

/// Staging takes any sign, and the target's merges would then fail for ever.
fn check_signs(clickhouse: &Connection, target: &TargetTable, sign: &str, loaded: &str) -> Result<()> {
    let column = quote::name(sign);
    match clickhouse
        .rows(&format!("SELECT {column} FROM {loaded} WHERE {column} NOT IN (1, -1) LIMIT 1"))?
        .first()
    {
        None => Ok(()),
        Some(row) => Err(problem(
            format!(
                "{} collapses rows by {sign}, which would be {} instead of 1 or -1",
                target.name,
                row.text(0)
            ),
            format!(
                "give {sign} a DEFAULT of 1, or fill it with columns.{sign} = {{ from = \"1\" }} in the config"
            ),
        )),
    }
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
