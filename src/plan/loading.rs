//! A load, as data: each key range goes into a piece of its own, and the pieces are linked into staging.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::insert::{Insert, RangeLoad};
use super::moment::Method;
use super::program::Statement;
use super::scope::Scope;
use super::table::TablePlan;
use super::work_tables::{
    FINISHED, STAGING, WorkTablePrefix, alter, attach_all, create_like, drop_tables, plain_engine,
    unmerged_engine,
};
use crate::schema::clickhouse::table::{ClickhouseServer, TableName};
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::wrapped;
use crate::source::Access;
use crate::source::mysql::witness::Since;

/// The hint for rows that are not those of MySQL at the same moment.
pub const UNEXPLAINED: &str = "look for a row limit on either server or on a proxy between them, and for a `where` or `from` that is not deterministic";

/// How the source is to read a scope.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    /// An index hint, with a space before it. Empty leaves the choice to MySQL.
    pub hint: String,
    pub ranges: Vec<Condition>,
    /// The scope's rows, where an index tells.
    pub estimated_rows: Option<u64>,
    /// The bytes that MySQL goes through.
    pub estimated_bytes: u64,
}

#[derive(Debug, Clone)]
pub struct Loading {
    pub title: String,
    pub table: Arc<TablePlan>,
    pub scope: Scope,
    pub reading: Reading,
    pub insert: Insert,
    pub access: Access,
    /// The most rows a second for each statement.
    pub pace: Option<u64>,
    pub method: Method,
    /// What was seen of the source before its first range was read.
    pub since: Since,
    /// Whether the rows must have the source's checksum, besides its count.
    pub is_checksummed: bool,
    pub prefix: WorkTablePrefix,
    /// Whether staging gets the exact definition of the plan's target, as when it is to take its place.
    pub is_exact: bool,
    /// Set where `--resume` may reuse finished ranges. It is equal for loads of the same rows.
    pub identity: Option<String>,
}

/// The comment of a piece: enough to go on from it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Label {
    pub plan: String,
    pub range: usize,
    pub ranges: Vec<Condition>,
    /// The scope's rows, as estimated, for those who watch.
    pub expected_rows: u64,
    pub since: Since,
}

impl Loading {
    pub fn staging(&self) -> TableName {
        self.prefix.name(STAGING)
    }

    /// Staging that becomes the target has its engine, which may fold or expire rows.
    pub fn staging_keeps_rows(&self) -> bool {
        !(self.is_exact && self.table.target.may_shrink())
    }

    /// Where a try at a range loads. Each try has a table of its own: a failed statement may live on.
    pub fn piece(&self, range: usize, attempt: usize) -> TableName {
        if attempt == 0 && self.reading.ranges.len() == 1 && self.staging_keeps_rows() {
            self.staging()
        } else {
            self.prefix.name(&format!("range{range}try{attempt}"))
        }
    }

    /// The name by which a later run knows that a piece is complete, and the statement that gives it.
    pub fn mark_finished(&self, piece: &TableName) -> Option<(TableName, String)> {
        let (_, role) = WorkTablePrefix::parse(piece).filter(|_| self.is_resumable())?;
        let finished = self.prefix.name(&format!("{FINISHED}{role}"));
        let rename = format!("RENAME TABLE {}\n  TO {}", piece.sql(), finished.sql());
        Some((finished, rename))
    }

    fn is_resumable(&self) -> bool {
        self.identity.is_some() && self.method.is_resumable() && self.reading.ranges.len() > 1
    }

    /// Whether the load writes small parts and leaves them unmerged. ClickHouse then writes while it
    /// reads, and through memory that it has already touched. A larger load, or one over partitions,
    /// would leave too many parts so; a cluster may not let us stop merges.
    pub fn writes_small_parts(&self) -> bool {
        const MOST_ROWS: u64 = 16_000_000;
        const MOST_BYTES: u64 = 2 << 30;
        let (target, reading) = (&self.table.target, &self.reading);
        reading.estimated_rows.is_some_and(|rows| rows <= MOST_ROWS)
            && reading.estimated_bytes <= MOST_BYTES
            && target.engine.partition_by.is_none()
            && !target.is_clustered()
    }

    /// Creates staging, or the piece of a range.
    pub fn create(&self, table: &TableName, range: usize) -> Vec<String> {
        let (target, is_staging) = (&self.table.target, *table == self.staging());
        if is_staging && self.is_exact {
            return create_like(&self.table, table, None, &target.comment);
        }
        let engine = if self.writes_small_parts() { unmerged_engine(target) } else { plain_engine(target) };
        let label = self.identity.clone().filter(|_| self.is_resumable() && !is_staging).map(|plan| {
            let (ranges, expected_rows) =
                (self.reading.ranges.clone(), self.reading.estimated_rows.unwrap_or(0));
            let label = serde_json::to_string(&Label {
                plan,
                range,
                ranges,
                expected_rows,
                since: self.since.clone(),
            });
            // In JSON a quote inside a text has a backslash, so this breaks lines between ranges only.
            label.unwrap_or_default().replace(r#"{"mysql":"#, "\n  {\"mysql\":")
        });
        create_like(&self.table, table, Some(&engine), &label.unwrap_or_default())
    }

    pub fn range_rows(&self, range: usize) -> Condition {
        self.scope.source.and(&self.reading.ranges[range])
    }

    pub fn load(&self, range: usize, into: &TableName) -> RangeLoad {
        let (source, rows) = (self.table.source(), self.range_rows(range));
        self.insert.range(source, into, &rows, &self.reading.hint, &self.access, self.pace)
    }

    /// Counts a working table for each tenant: all rows, rows of the scope, and its partitions.
    pub fn census(&self, table: &TableName) -> String {
        // A bare count reads no column.
        let in_scope = match self.scope.target.as_str() {
            "1" => "count()".into(),
            scope => format!("countIf({scope})"),
        };
        let is_partitioned = self.table.target.engine.partition_by.is_some();
        let partitions =
            if is_partitioned { "groupUniqArray(_partition_id)" } else { "if(count() > 0, ['all'], [])" };
        self.scope.per_tenant(&format!("count(), {in_scope}, toJSONString({partitions})"), &table.sql())
    }

    /// Creates staging, or a table to delete from, and links the parts of each piece into it, given
    /// the ids of its partitions.
    pub fn link<'a>(
        &self,
        into: &TableName,
        pieces: impl IntoIterator<Item = (&'a TableName, &'a [String])>,
        server: &ClickhouseServer,
    ) -> Vec<String> {
        let commands =
            pieces.into_iter().flat_map(|(piece, partitions)| attach_all(piece, partitions, server));
        // A delete in any other would wait for its merges.
        let create = match *into == self.staging() {
            true => self.create(into, 0),
            false => create_like(&self.table, into, Some(&unmerged_engine(&self.table.target)), ""),
        };
        create.into_iter().chain(alter(into, commands.collect())).collect()
    }

    /// The statements of a load in which nothing is tried twice, and the one that clears up after it.
    pub fn statements(
        &self,
        partitions: &[String],
        server: &ClickhouseServer,
    ) -> (Vec<Statement>, Statement) {
        let (ranges, mut statements, mut tables) = (&self.reading.ranges, Vec::new(), Vec::new());
        if self.method != Method::ByKey && !self.insert.checks_itself() {
            let count = Select::count(self.table.source(), &self.scope.source).sql();
            statements.push(Statement::in_mysql(count).about(self.method.intent()));
        }
        let bounds = |range: &Condition| {
            Some(range.mysql().trim_start().to_owned())
                .filter(|sql| sql.len() < 160)
                .unwrap_or("WHERE ...".into())
        };
        for range in 0..ranges.len() {
            let piece = self.piece(range, 0);
            let (load, finished) = (self.load(range, &piece), self.mark_finished(&piece));
            let insert = load.mount.map_or(vec![load.insert.clone()], |mount| mount.around(load.insert));
            let mut all = Statement::list(self.create(&piece, range));
            all.extend(load.select.map(Statement::in_mysql));
            all.extend(Statement::list(insert.into_iter().chain(finished.clone().map(|(_, rename)| rename))));
            all[0].comment = match range {
                0 => format!("Load range 1 of {}.", ranges.len()),
                1 => format!(
                    "Load the others in the same way: {}",
                    wrapped(ranges[1..].iter().map(bounds), "  ")
                ),
                _ => String::new(),
            };
            statements
                .extend(all.into_iter().map(|statement| Statement { is_repeat: range > 0, ..statement }));
            tables.push(finished.map_or(piece, |(name, _)| name));
        }
        if tables != [self.staging()] {
            let link = self.link(&self.staging(), tables.iter().map(|piece| (piece, partitions)), server);
            statements.extend(Statement::group("Link the ranges into one staging table.", link));
            tables.push(self.staging());
        }
        if self.is_checksummed {
            statements.extend(Statement::group("Check that the checksums match.", []));
        }
        (statements, Statement::new(drop_tables(&BTreeSet::from_iter(tables))))
    }
}
