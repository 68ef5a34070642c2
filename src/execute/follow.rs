//! Between a table's plan and the binlog: what to watch for, and what the keys found there mean.
//!
//! A row that no event touches between two positions is the same in every read made between them.
//! So to read the touched keys again in one snapshot brings all rows to that snapshot's moment.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;

use crate::console::number;
use crate::plan::scope::Scope;
use crate::plan::sync::FullCopy;
use crate::plan::sync::keys::Identity;
use crate::plan::table::TablePlan;
use crate::schema::mysql::link::Link;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::table::{SourceColumn, SourceTable};
use crate::source::Source;
use crate::source::mysql::Mysql;
use crate::source::mysql::binlog::table::{Parent, Unfollowed, outside_the_row};
use crate::source::mysql::binlog::watch::{Column, MOST_BYTES, Seen, TOO_MANY_BYTES, Watch, too_many};
use crate::source::mysql::binlog::{Binlog, Bookmark, Position, Reason};
use crate::source::mysql::changed::{self, RowKey};
use crate::source::mysql::stamp::Stamp;

/// What the binlog has shown of one share so far.
#[derive(Clone)]
pub struct Followed {
    /// It starts where the last pass ended.
    watch: Watch,
    pub seen: Seen,
    /// The last place before which every change of the share is visible. A later run goes on from here.
    pub mark: Bookmark,
    /// Whether changes of the share have been seen beyond the mark.
    pub is_later: bool,
}

impl Followed {
    fn new(watch: Watch, from: &Bookmark) -> Self {
        let open_xa = from.unrelated_xa.iter().map(|id| (id.clone(), false)).collect();
        let watch = Watch { from: from.position.clone(), open_xa, ..watch };
        Self { seen: watch.start(), watch, mark: from.clone(), is_later: false }
    }

    /// The same from here on, with nothing seen yet.
    pub fn afresh(&self) -> Self {
        Self { watch: self.watch.clone(), seen: self.watch.start(), mark: self.mark.clone(), is_later: false }
    }

    /// Why the keys that were seen are not all that changed.
    pub fn gap(&self) -> Option<&Reason> {
        self.seen.gap.as_ref().or(self.seen.overflow.as_ref())
    }

    fn absorb(&mut self, later: Seen, until: Bookmark) {
        self.is_later |= !later.keys.is_empty() || later.cascades || !later.new_parents.is_empty();
        self.seen.absorb(later, until.awaited);
        if self.seen.keys.len() > self.watch.most_keys {
            self.seen.drop_keys(too_many(self.watch.most_keys));
        }
        if self.watch.from.is_after(&until.position.file, until.position.offset) {
            return;
        }
        (self.watch.from, self.watch.open_xa) = (until.position.clone(), self.seen.xa.open.clone());
        if until.awaited && !self.seen.xa.holds_rows_back() {
            (self.mark, self.is_later) =
                (Bookmark { unrelated_xa: self.seen.xa.unrelated(), ..until }, false);
        }
    }
}

/// One pass up to `until`, for shares of any tables. Each comes with its table's times from just before then.
pub fn advance(binlog: &Binlog, shares: Vec<(&mut Followed, Stamp)>, until: &Bookmark) -> Result<()> {
    let mut shares: Vec<_> = shares.into_iter().filter(|(share, _)| share.seen.gap.is_none()).collect();
    let watches = shares.iter().map(|(share, _)| share.watch.clone()).collect();
    let mut bytes = 0;
    for ((share, stamp), later) in shares.iter_mut().zip(binlog.scan(watches, &until.position)?) {
        share.absorb(later, Bookmark { stamp: *stamp, ..until.clone() });
        if bytes + share.seen.bytes > MOST_BYTES {
            share.seen.drop_keys(TOO_MANY_BYTES);
        }
        bytes += share.seen.bytes;
    }
    Ok(())
}

/// One pass up to the log's end, and so over all that any read so far can have seen.
pub fn to_the_end<'a>(binlog: &Binlog, shares: impl IntoIterator<Item = &'a mut Followed>) -> Result<()> {
    let end = Bookmark { position: binlog.end()?, ..Bookmark::default() };
    advance(binlog, shares.into_iter().map(|share| (share, Stamp::default())).collect(), &end)
}

/// The logged keys of some shares of a table, of which there must be one.
pub struct Keys<'a> {
    pub mysql: &'a Mysql,
    pub table: &'a TablePlan,
    pub identity: &'a Identity,
    pub shares: Vec<&'a Followed>,
}

impl Keys<'_> {
    /// Where they all can go on from.
    pub fn mark(&self) -> Bookmark {
        let marks = || self.shares.iter().map(|share| &share.mark);
        let is_earlier =
            |a: &Bookmark, b: &Bookmark| b.position.is_after(&a.position.file, a.position.offset);
        let mut earliest =
            marks().reduce(|a, b| if is_earlier(b, a) { b } else { a }).cloned().unwrap_or_default();
        earliest.unrelated_xa.retain(|id| marks().all(|mark| mark.unrelated_xa.contains(id)));
        earliest
    }

    /// As a load exports them, with whole numbers in their order.
    fn exported<'k>(&self, keys: impl IntoIterator<Item = &'k RowKey>) -> Result<Vec<RowKey>> {
        let mut keys: Vec<RowKey> = keys.into_iter().cloned().collect();
        changed::convert(&self.mysql.reader, &self.identity.sources(), &mut keys)?;
        keys.sort_unstable_by(|a, b| (a[0].len(), a).cmp(&(b[0].len(), b)));
        keys.dedup();
        Ok(keys)
    }

    pub fn all(&self) -> Result<Vec<RowKey>> {
        self.exported(self.shares.iter().flat_map(|share| share.seen.keys.keys()))
    }

    /// Whether a new parent may have a child in the scope that is older than it, and so is not among the keys.
    pub fn may_miss_adopted(&self, snapshot: &dyn Source, scope: &Scope) -> Result<bool> {
        let (links, dialect) = (Vec::from_iter(self.table.inspected.links()), snapshot.place().dialect);
        let count = |rows: &Condition| snapshot.count(self.table.source(), &scope.source.and(rows));
        for (at, link) in links.iter().enumerate() {
            let new = self.shares.iter().flat_map(|share| &share.seen.new_parents);
            let new: HashSet<&RowKey> = new.filter(|(place, _)| *place == at).map(|(_, key)| key).collect();
            if new.is_empty() {
                continue;
            }
            let (columns, mut new) = (Vec::from_iter(&link.key), Vec::from_iter(new.into_iter().cloned()));
            changed::convert(&self.mysql.reader, &columns, &mut new)?;
            let logged = changed::batches(&self.identity.sources(), &self.all()?, dialect);
            let Some((new, logged)) = changed::batches(&columns, &new, dialect).zip(logged) else {
                return Ok(true);
            };
            for parents in new {
                let children = links[..=at].iter().rev().fold(parents, |rows, link| link.children_of(&rows));
                let known = logged.iter().map(|keys| count(&children.and(keys))).sum::<Result<u64>>()?;
                if count(&children)? > known {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Fails unless each key under which the binlog left a row finds one in the `snapshot`. `in_scope` have been found.
    pub fn check_source_rows(&self, snapshot: &dyn Source, in_scope: u64) -> Result<()> {
        let fates = self.shares.iter().flat_map(|share| &share.seen.keys);
        let expected: HashSet<&RowKey> = fates.filter(|(_, fate)| fate.exists).map(|(key, _)| key).collect();
        let may_be_undone = |share: &&Followed| share.seen.has_rollback || share.seen.xa.holds_rows_back();
        if in_scope >= expected.len() as u64 || self.shares.iter().any(may_be_undone) {
            return Ok(());
        }
        // The others may lie outside the scope.
        let keys = self.exported(expected)?;
        let batches = changed::batches(&self.identity.sources(), &keys, snapshot.place().dialect);
        let count = |batch: &Condition| snapshot.count(self.table.source(), batch);
        let found = batches.iter().flatten().map(count).sum::<Result<u64>>()?;
        match (keys.len() as u64).saturating_sub(found) {
            0 => Ok(()),
            missing => Err(found_no_row(missing, "MySQL").into()),
        }
    }
}

pub fn found_no_row(keys: u64, server: &str) -> FullCopy {
    FullCopy(format!("{} of the binlog's keys found no row in {server}", number(keys)))
}

/// Fails if the config can give a row other values, or drop it, while the row stays as it is.
pub fn reads_only_its_row(table: &TablePlan) -> Result<(), FullCopy> {
    if let Some(link) = table.inspected.links().find(|link| !link.parent.has_snapshots()) {
        let SourceTable { name, engine, .. } = &link.parent;
        return Err(FullCopy(format!("its parent {name} is a {engine} table, which has no snapshots")));
    }
    // A child's parents are watched, but not what an expression in one of them reads.
    let expressions =
        table.inspected.expressions.iter().chain(table.inspected.links().map(|link| &link.tenant));
    let expressions = expressions.filter(|column| column.inherited.is_none() && column.sql.starts_with('('));
    let mut configured =
        table.inspected.options.condition.iter().chain(expressions.map(|column| &column.sql));
    match configured.find_map(|sql| Some((sql, outside_the_row(sql)?))) {
        Some((sql, word)) => Err(FullCopy(format!(
            "`{sql}` in the config uses {word}, so it can change while the row does not"
        ))),
        None => Ok(()),
    }
}

/// How to follow one table.
pub struct Follower {
    pub identity: Identity,
    /// For the whole table, with no position yet.
    watch: Watch,
}

impl Follower {
    /// Fails with [`FullCopy`] where the binlog does not tell which of the table's rows change.
    pub fn new(binlog: &Binlog, table: &TablePlan) -> Result<Self> {
        let (identity, source) = (Identity::of(table).map_err(FullCopy)?, table.source());
        reads_only_its_row(table)?;
        let cascading = table.inspected.tables_read().map(|table| binlog.parents(table));
        let cascading = cascading.collect::<Result<Vec<_>>>().map_err(|error| {
            error.downcast::<Unfollowed>().map_or_else(|other| other, |why| FullCopy(why.to_string()).into())
        })?;
        let parents = cascading.concat().into_iter().chain(table.inspected.links().map(Parent::of)).collect();
        let key: Option<Vec<Column>> =
            identity.sources().into_iter().map(|column| Column::of(column, &source.columns)).collect();
        let parent_key = |Link { parent, key, .. }: &Link| {
            let read = |column| Column::of(column, &parent.columns).filter(|_| changed::is_listable(column));
            (parent.name.clone(), key.iter().map(read).collect())
        };
        let watch = Watch {
            from: Position::default(),
            open_xa: Vec::new(),
            columns: Arc::<[SourceColumn]>::from(source.columns.clone()),
            database: source.database.clone(),
            table: source.name.clone(),
            key: key
                .ok_or_else(|| FullCopy::because("no usable key: the catalog does not show its labels"))?,
            filtered: table.inspected.options.condition.is_some() || table.expires_rows(),
            tenant: None,
            parents,
            links: table.inspected.links().map(parent_key).collect(),
            most_keys: 0,
        };
        Ok(Self { identity, watch })
    }

    /// Begins to follow one tenant, or the whole table.
    pub fn follow(&self, scope: &Scope, from: &Bookmark, most_keys: usize) -> Followed {
        let comparable = scope.tenant().filter(|tenant| !changed::needs_converting(&tenant.column));
        let tenant = comparable.and_then(|tenant| {
            Some((Column::of(&tenant.column, &self.watch.columns)?, tenant.bytes.clone()))
        });
        let filtered = self.watch.filtered || tenant.is_some() != scope.tenant().is_some();
        Followed::new(Watch { tenant, filtered, most_keys, ..self.watch.clone() }, from)
    }
}
