//! Between a table's plan and the binlog: what to watch for, and what the keys found there mean.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;

use crate::console::number;
use crate::plan::copy::{CopyPlan, Share};
use crate::plan::saved::Mark;
use crate::plan::sync::FullCopy;
use crate::plan::sync::keys::{Identity, most_keys};
use crate::plan::table::TablePlan;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::table::{Index, SourceColumn};
use crate::source::mysql::binlog::stamp::Stamp;
use crate::source::mysql::binlog::table::{Unfollowed, outside_the_row};
use crate::source::mysql::binlog::watch::{Column, Seen, Watch, XaTransactions};
use crate::source::mysql::binlog::{Binlog, Bookmark, Position};
use crate::source::mysql::changed::{self, RowKey};
use crate::source::{ChangeLog, Source};

/// This round's pass over the binlog, for one table.
pub struct Pass {
    pub binlog: Binlog,
    /// The table's times just before the pass.
    pub stamp: Stamp,
}

/// What the pass saw of one share, and a watch that starts where it ended.
pub struct Followed {
    pub watch: Watch,
    pub seen: Seen,
}

impl Pass {
    /// Where these shares, of which there must be one, go on from.
    pub fn mark(&self, shares: &[&Followed]) -> Mark {
        let Watch { from, unrelated_xa, .. } = &shares[0].watch;
        let concerns_none = |id: &&String| shares.iter().all(|share| share.watch.unrelated_xa.contains(id));
        let (position, unrelated_xa) =
            (from.clone(), unrelated_xa.iter().filter(concerns_none).cloned().collect());
        Mark::Binlog(Bookmark { position, stamp: self.stamp, unrelated_xa, awaited: true })
    }

    /// What has been logged since, for each.
    pub fn later(&self, shares: &[&Followed]) -> Result<Vec<Seen>> {
        if shares.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.binlog.scan(shares.iter().map(|share| share.watch.clone()).collect())?.seen)
    }
}

/// The logged keys of some shares of a table.
pub struct Keys<'a> {
    pub source: &'a dyn Source,
    pub plan: &'a CopyPlan,
    pub identity: &'a Identity,
    pub shares: Vec<&'a Followed>,
}

impl Keys<'_> {
    /// Those that `pick` takes from each share, as a load exports them, with whole numbers in their order.
    fn exported<'k, K: Iterator<Item = &'k RowKey>>(
        &'k self,
        pick: impl Fn(&'k Seen) -> K,
    ) -> Result<Vec<RowKey>> {
        let mut keys: Vec<RowKey> = self.shares.iter().flat_map(|share| pick(&share.seen)).cloned().collect();
        if let ChangeLog::Mysql(reader) = self.source.changes() {
            changed::convert(reader, &self.identity.sources(), &mut keys)?;
        }
        keys.sort_unstable_by(|a, b| (a[0].len(), a).cmp(&(b[0].len(), b)));
        keys.dedup();
        Ok(keys)
    }

    pub fn all(&self) -> Result<Vec<RowKey>> {
        self.exported(|seen| seen.keys.keys())
    }

    fn batches(&self, keys: &[RowKey]) -> Vec<Condition> {
        changed::batches(&self.identity.sources(), keys, self.plan.place.dialect).unwrap_or_default()
    }

    /// Whether a read now sees every change that the pass saw.
    pub fn are_visible(&self, pass: &Pass) -> Result<bool> {
        let any = |holds: fn(&XaTransactions) -> bool| self.shares.iter().any(|share| holds(&share.seen.xa));
        if any(XaTransactions::holds_rows_back) {
            return Ok(false);
        }
        // Its commit is logged apart from its rows, which so need not be the last.
        if any(|xa| xa.committed || xa.committed_unseen) {
            return pass.binlog.await_commits().map(|()| true);
        }
        let (table, latest) = (self.plan.table.source(), self.exported(|seen| seen.latest.iter())?);
        let hint = table.key().map(Index::hint).unwrap_or_default();
        let rows = latest.chunks(1).flat_map(|key| self.batches(key));
        pass.binlog.have_committed(
            &rows.map(|row| format!("FROM {}{hint}{}", table.for_reading(), row.mysql())).collect::<Vec<_>>(),
        )
    }

    /// Fails unless each key under which the binlog left a row finds one in MySQL. `in_scope` have been found.
    pub fn check_source_rows(&self, pass: &Pass, in_scope: u64) -> Result<()> {
        fn existing(seen: &Seen) -> impl Iterator<Item = &RowKey> {
            seen.keys.iter().filter(|(_, fate)| fate.exists).map(|(key, _)| key)
        }
        let expected: HashSet<&RowKey> = self.shares.iter().flat_map(|share| existing(&share.seen)).collect();
        if in_scope >= expected.len() as u64 || self.shares.iter().any(|share| share.seen.has_rollback) {
            return Ok(());
        }
        // The others may lie outside the scope, or have been changed again.
        let count = |batch: &Condition| self.source.count(self.plan.table.source(), batch);
        let found = self.batches(&self.exported(existing)?).iter().map(count).sum::<Result<u64>>()?;
        if found >= expected.len() as u64 {
            return Ok(());
        }
        let later = pass.later(&self.shares)?;
        let is_known =
            later.iter().all(|later| later.gap.is_none() && later.overflow.is_none() && !later.cascades);
        let again: HashSet<&RowKey> = later.iter().flat_map(|later| later.keys.keys()).collect();
        match (expected.difference(&again).count() as u64).saturating_sub(found) {
            missing @ 1.. if is_known => {
                Err(FullCopy(format!("{} of the binlog's keys found no row in MySQL", number(missing)))
                    .into())
            }
            _ => Ok(()),
        }
    }
}

/// Fails if the config can give a row other values, or drop it, while the row stays as it is.
pub fn reads_only_its_row(table: &TablePlan) -> Result<(), FullCopy> {
    let expressions = table.inspected.expressions.iter().filter(|column| column.sql.starts_with('('));
    let mut configured =
        table.inspected.options.condition.iter().chain(expressions.map(|column| &column.sql));
    match configured.find_map(|sql| Some((sql, outside_the_row(sql)?))) {
        Some((sql, word)) => Err(FullCopy(format!(
            "`{sql}` in the config uses {word}, so it can change while the row does not"
        ))),
        None => Ok(()),
    }
}

/// A watch for each share, with no position yet.
pub fn watches(binlog: &Binlog, plan: &CopyPlan, identity: &Identity) -> Result<Vec<Watch>> {
    let source = plan.table.source();
    let parents = binlog.parents(source).map_err(|error| {
        error.downcast::<Unfollowed>().map_or_else(|other| other, |why| FullCopy(why.to_string()).into())
    })?;
    let key: Option<Vec<Column>> =
        identity.sources().into_iter().map(|column| Column::of(column, &source.columns)).collect();
    let key = key.ok_or_else(|| FullCopy::because("no usable key: the catalog does not show its labels"))?;
    let columns: Arc<[SourceColumn]> = source.columns.clone().into();
    let watch = |share: &Share| {
        let comparable = share.scope.tenant().filter(|tenant| !changed::needs_converting(&tenant.column));
        let tenant = comparable
            .and_then(|tenant| Some((Column::of(&tenant.column, &source.columns)?, tenant.bytes.clone())));
        Watch {
            from: Position::default(),
            unrelated_xa: Vec::new(),
            columns: columns.clone(),
            database: source.database.clone(),
            table: source.name.clone(),
            key: key.clone(),
            filtered: plan.table.inspected.options.condition.is_some()
                || plan.expires_rows()
                || tenant.is_some() != share.tenant().is_some(),
            tenant,
            parents: parents.clone(),
            most_keys: most_keys(share.facts.old_rows),
        }
    };
    Ok(plan.shares.iter().map(watch).collect())
}
