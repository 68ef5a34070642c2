//! Between a scope's plan and the binlog: what to watch for, and what the keys found there mean.

use anyhow::Result;

use crate::mysql::binlog::table::outside_the_row;
use crate::mysql::binlog::watch::{Column, Watch};
use crate::mysql::binlog::{Binlog, Gap, Position};
use crate::mysql::changed::{self, RowKey};
use crate::mysql::reader::Reader;
use crate::mysql::schema::Index;
use crate::plan::copy::CopyPlan;
use crate::plan::sync::keys::{Identity, most_keys};
use crate::plan::tenant;

/// Where this round's pass over the binlog ended.
pub struct Tail {
    /// Starts there.
    pub watch: Watch,
    /// Rows that the last transactions before it wrote, each as `FROM ... WHERE ...`.
    pub last_rows: Vec<String>,
}

impl Tail {
    /// By how many rows the scope's count can have changed since.
    pub fn moves_since(&self, binlog: &Binlog) -> Result<u64> {
        let scanned = binlog.scan(vec![Watch { most_keys: None, ..self.watch.clone() }])?;
        Ok(scanned.seen.iter().map(|seen| seen.moves).sum())
    }
}

/// Fails if the config can give a row other values, or drop it, while the row stays as it is.
pub fn reads_only_its_row(plan: &CopyPlan) -> Result<(), Gap> {
    let options = &plan.table.inspected.options;
    let expressions = plan.table.inspected.expressions.iter().filter(|column| column.sql.starts_with('('));
    let mut configured = options.condition.iter().chain(expressions.map(|column| &column.sql));
    match configured.find_map(|sql| Some((sql, outside_the_row(sql)?))) {
        Some((sql, word)) => {
            Err(format!("`{sql}` in the config uses {word}, so it can change while the row does not"))
        }
        None => Ok(()),
    }
}

/// A watch for the scope, with no position yet.
pub fn watch(binlog: &Binlog, plan: &CopyPlan, identity: &Identity) -> Result<Result<Watch, Gap>> {
    let source = plan.table.source();
    let parents = match binlog.parents(source)? {
        Ok(parents) => parents,
        Err(why) => return Ok(Err(why)),
    };
    let key = identity.sources().into_iter().map(|column| Column::of(column, &source.columns));
    let Some(key) = key.collect() else {
        return Ok(Err("no usable key: the catalog does not show its labels".into()));
    };
    let tenant =
        plan.scope.tenant.as_ref().filter(|tenant| !changed::needs_converting(&tenant.column)).and_then(
            |tenant| {
                let (_, bytes) = tenant::filter(&source.name, &tenant.column, &tenant.value).ok()?;
                Some((Column::of(&tenant.column, &source.columns)?, bytes))
            },
        );
    Ok(Ok(Watch {
        from: Position::default(),
        database: source.database.clone(),
        table: source.name.clone(),
        key,
        filtered: plan.table.inspected.options.condition.is_some()
            || plan.expires_rows()
            || tenant.is_some() != plan.scope.tenant.is_some(),
        tenant,
        parents,
        most_keys: Some(most_keys(plan)),
    }))
}

/// The binlog's keys as a load exports them, with whole numbers in their order.
pub fn exported(reader: &Reader, identity: &Identity, mut keys: Vec<RowKey>) -> Result<Vec<RowKey>> {
    changed::convert(reader, &identity.sources(), &mut keys)?;
    keys.sort_unstable_by(|a, b| (a[0].len(), a).cmp(&(b[0].len(), b)));
    keys.dedup();
    Ok(keys)
}

/// Each key's row, whatever its tenant is by now.
pub fn rows_of(
    reader: &Reader,
    plan: &CopyPlan,
    identity: &Identity,
    keys: Vec<RowKey>,
) -> Result<Vec<String>> {
    let source = plan.table.source();
    let hint = source.key().map(Index::hint).unwrap_or_default();
    let keys = exported(reader, identity, keys)?;
    let conditions =
        keys.chunks(1).filter_map(|key| changed::batches(&identity.sources(), key, &reader.server)).flatten();
    Ok(conditions.map(|row| format!("FROM {}{hint}{}", source.for_reading(), row.mysql())).collect())
}
