//! Between a scope's plan and the binlog: what to watch for, and what the keys found there mean.

use anyhow::Result;

use super::NeedsCopy;
use crate::console::number;
use crate::plan::copy::CopyPlan;
use crate::plan::saved::Mark;
use crate::plan::scope;
use crate::plan::sync::keys::{Identity, most_keys};
use crate::schema::mysql::table::Index;
use crate::source::mysql::binlog::stamp::Stamp;
use crate::source::mysql::binlog::table::outside_the_row;
use crate::source::mysql::binlog::watch::{Column, Seen, Watch};
use crate::source::mysql::binlog::{Binlog, Bookmark, Gap, Position};
use crate::source::mysql::changed::{self, RowKey};
use crate::source::mysql::reader::Reader;

/// This round's pass over the binlog: what it saw, and where it ended.
pub struct Tail {
    pub binlog: Binlog,
    pub identity: Identity,
    /// Starts at that end.
    pub watch: Watch,
    pub seen: Seen,
    /// The table's times just before the pass.
    pub stamp: Stamp,
}

impl Tail {
    pub fn mark(&self) -> Mark {
        let (position, unrelated_xa) = (self.watch.from.clone(), self.watch.unrelated_xa.clone());
        Mark::Binlog(Bookmark { position, stamp: self.stamp, unrelated_xa, awaited: true })
    }

    /// The mark, once all that was logged before it is visible.
    pub fn awaited(&self) -> Result<Mark> {
        self.binlog.await_commits().map(|()| self.mark())
    }

    /// Whether a read now sees every change that the pass saw.
    pub fn is_visible(&self, reader: &Reader, plan: &CopyPlan) -> Result<bool> {
        if self.seen.xa.holds_rows_back() {
            return Ok(false);
        }
        // Its commit is logged apart from its rows, which so need not be the last.
        if self.seen.xa.committed || self.seen.xa.committed_unseen {
            return self.binlog.await_commits().map(|()| true);
        }
        let (source, columns) = (plan.table.source(), self.identity.sources());
        let hint = source.key().map(Index::hint).unwrap_or_default();
        let keys = exported(reader, &self.identity, self.seen.latest.iter().cloned().collect())?;
        let conditions =
            keys.chunks(1).filter_map(|key| changed::batches(&columns, key, &reader.server)).flatten();
        let rows = conditions.map(|row| format!("FROM {}{hint}{}", source.for_reading(), row.mysql()));
        self.binlog.have_committed(&rows.collect::<Vec<_>>())
    }

    /// What has been logged since.
    pub fn later(&self) -> Result<Seen> {
        Ok(self.binlog.scan(vec![self.watch.clone()])?.seen.pop().unwrap_or_default())
    }

    /// Fails unless each key under which the binlog left a row finds one in MySQL. `in_scope` have been found.
    pub fn check_source_rows(&self, reader: &Reader, plan: &CopyPlan, in_scope: u64) -> Result<()> {
        let existing = || self.seen.keys.iter().filter(|(_, fate)| fate.exists).map(|(key, _)| key);
        let expected = existing().count() as u64;
        if in_scope >= expected || self.seen.has_rollback {
            return Ok(());
        }
        // The others may lie outside the scope, or have been changed again.
        let keys = exported(reader, &self.identity, existing().cloned().collect())?;
        let batches = changed::batches(&self.identity.sources(), &keys, &reader.server).unwrap_or_default();
        let found =
            batches.iter().map(|batch| reader.count(plan.table.source(), batch)).sum::<Result<u64>>()?;
        if found >= expected {
            return Ok(());
        }
        let later = self.later()?;
        let is_known = later.gap.is_none() && later.overflow.is_none() && !later.cascades;
        let missing = (expected - found)
            .saturating_sub(existing().filter(|key| later.keys.contains_key(*key)).count() as u64);
        if missing == 0 || !is_known {
            return Ok(());
        }
        Err(NeedsCopy(format!("{} of the binlog's keys found no row in MySQL", number(missing))).into())
    }

    /// Fails unless each row that was only updated has been found in the target, of which `deleted` were.
    pub fn check_target_rows(&self, deleted: u64) -> Result<()> {
        match (self.seen.keys.values().filter(|fate| fate.stayed).count() as u64).saturating_sub(deleted) {
            0 => Ok(()),
            missing => {
                Err(NeedsCopy(format!("{} of the binlog's keys found no row in ClickHouse", number(missing)))
                    .into())
            }
        }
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
        Err(why) => return Ok(Err(why.to_string())),
    };
    let key = identity.sources().into_iter().map(|column| Column::of(column, &source.columns));
    let Some(key) = key.collect() else {
        return Ok(Err("no usable key: the catalog does not show its labels".into()));
    };
    let tenant =
        plan.scope.tenant.as_ref().filter(|tenant| !changed::needs_converting(&tenant.column)).and_then(
            |tenant| {
                let (_, bytes) = scope::filter(&source.name, &tenant.column, &tenant.value).ok()?;
                Some((Column::of(&tenant.column, &source.columns)?, bytes))
            },
        );
    Ok(Ok(Watch {
        from: Position::default(),
        unrelated_xa: Vec::new(),
        columns: source.columns.clone(),
        database: source.database.clone(),
        table: source.name.clone(),
        key,
        filtered: plan.table.inspected.options.condition.is_some()
            || plan.expires_rows()
            || tenant.is_some() != plan.scope.tenant.is_some(),
        tenant,
        parents,
        most_keys: most_keys(plan),
    }))
}

/// The binlog's keys as a load exports them, with whole numbers in their order.
pub fn exported(reader: &Reader, identity: &Identity, mut keys: Vec<RowKey>) -> Result<Vec<RowKey>> {
    changed::convert(reader, &identity.sources(), &mut keys)?;
    keys.sort_unstable_by(|a, b| (a[0].len(), a).cmp(&(b[0].len(), b)));
    keys.dedup();
    Ok(keys)
}
