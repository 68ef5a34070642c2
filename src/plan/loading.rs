//! A load, as data: each key range goes into a piece of its own, and the pieces are linked into staging.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::insert::{Insert, RangeLoad};
use super::moment::Method;
use super::program::Statement;
use super::scope::Scope;
use super::sharding;
use super::table::TablePlan;
use super::work_tables::{
    FINISHED, STAGING, WorkTablePrefix, alter, attach_all, create_like, drop_tables, plain_engine,
    unmerged_engine,
};
use crate::schema::clickhouse::table::{ClickhouseServer, TableName, TargetTable};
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
        self.identity.is_some()
            && self.method.is_resumable()
            && self.reading.ranges.len() > 1
            && self.table.target.on_each_shard().is_none()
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
        let engine = sharding::engine(target, table).unwrap_or(engine);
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
        let target = &self.table.target;
        let is_partitioned = target.on_each_shard().unwrap_or(target).engine.partition_by.is_some();
        let partitions =
            if is_partitioned { "groupUniqArray(_partition_id)" } else { "if(count() > 0, ['all'], [])" };
        self.scope.per_tenant(&format!("count(), {in_scope}, toJSONString({partitions})"), &table.sql())
    }

    /// Creates staging, or a table to delete from, and links the parts of each piece into it, given
    /// the ids of its partitions.
    pub fn link(
        &self,
        into: &TableName,
        pieces: &[(&TableName, &[String])],
        server: &ClickhouseServer,
    ) -> Vec<String> {
        let target = &self.table.target;
        if target.on_each_shard().is_some() {
            return self.create(into, 0);
        }
        let commands = pieces.iter().flat_map(|(piece, partitions)| attach_all(piece, partitions, server));
        // A delete in any other would wait for its merges.
        let create = match *into == self.staging() {
            true => self.create(into, 0),
            false => create_like(&self.table, into, Some(&unmerged_engine(target)), ""),
        };
        create.into_iter().chain(alter(into, commands.collect())).collect()
    }

    /// The same for the part of the shard that holds `local`.
    pub fn link_parts(
        &self,
        local: &TargetTable,
        into: &TableName,
        pieces: &[(&TableName, &[String])],
        server: &ClickhouseServer,
    ) -> Vec<String> {
        let commands = pieces
            .iter()
            .flat_map(|(piece, partitions)| attach_all(&sharding::part_of(piece), partitions, server));
        let create = sharding::create_part(local, into, *into == self.staging());
        [create].into_iter().chain(alter(&sharding::part_of(into), commands.collect())).collect()
    }

    /// Drops the tables of a finished load. Without SYNC the server keeps their files for eight minutes,
    /// in which the many tables of a run could fill its disk.
    pub fn drop(&self, tables: &[&TableName], server: &ClickhouseServer) -> String {
        const WORTH_A_WAIT: u64 = 16 << 20;
        let bytes =
            self.reading.estimated_bytes.max(if self.is_exact { self.table.target.total_bytes } else { 0 });
        drop_tables(tables.iter().copied())
            + if server.drops_at_once && bytes > WORTH_A_WAIT { " SYNC" } else { "" }
    }

    /// The statements of a load in which nothing is tried twice, and the one that clears up after it.
    pub fn statements(
        &self,
        partitions: &[String],
        server: &ClickhouseServer,
    ) -> (Vec<Statement>, Statement) {
        let (ranges, mut statements, mut tables) = (&self.reading.ranges, Vec::new(), Vec::new());
        let local = self.table.target.on_each_shard();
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
            let part = local.map(|local| sharding::create_part(local, &piece, true));
            let mut all = Statement::list(part.into_iter().chain(self.create(&piece, range)));
            all.extend(load.select.map(Statement::in_mysql));
            all.extend(Statement::list(insert.into_iter().chain(finished.clone().map(|(_, rename)| rename))));
            all[0].comment = match range {
                0 if local.is_some() => {
                    format!("Load range 1 of {}. The first table is made on each shard.", ranges.len())
                }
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
            let (staging, pieces) =
                (self.staging(), Vec::from_iter(tables.iter().map(|piece| (piece, partitions))));
            let parts = local.map(|local| self.link_parts(local, &staging, &pieces, server));
            let link = [parts.unwrap_or_default(), self.link(&staging, &pieces, server)].concat();
            statements.extend(Statement::group("Link the ranges into one staging table.", link));
            tables.push(self.staging());
        }
        if self.is_checksummed {
            statements.extend(Statement::group("Check that the checksums match.", []));
        }
        (statements, Statement::new(self.drop(&Vec::from_iter(BTreeSet::from_iter(&tables)), server)))
    }
}
