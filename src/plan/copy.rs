//! The plan for one scope: all that a copy will do, as data. A dry run prints it.

use std::sync::Arc;

use super::hazards::{Facts, is_volatile};
use super::insert::{Load, RangeLoad};
use super::route::Choice;
use super::scope::Scope;
use super::table::TablePlan;
use super::work_tables::{self, STAGING, Stem};
use super::{drift, ttl};
use crate::publish::{Publication, Step, waking_comment};
use crate::schema::clickhouse::table::{ClickhouseServer, Engine, Filling, TableName};
use crate::schema::mysql::select::{Condition, Select};
use crate::source::mysql::gateway::Path;

/// How MySQL is to read a scope.
#[derive(Debug, Clone)]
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
pub struct CopyPlan {
    pub table: Arc<TablePlan>,
    pub scope: Scope,
    pub facts: Facts,
    pub route: Choice,
    pub path: Path,
    /// Tells the source server from any other.
    pub source_identity: String,
    pub reading: Reading,
    pub load: Load,
    /// The most rows a second for each statement.
    pub pace: Option<u64>,
    pub step: Step,
    pub stem: Stem,
    pub work_database: String,
}

/// One statement of a dry run.
#[derive(Debug, serde::Serialize)]
pub struct Statement {
    pub comment: String,
    pub server: &'static str,
    pub sql: String,
}

impl Statement {
    /// The comment goes on the first.
    pub fn list(comment: &str, server: &'static str, statements: Vec<String>) -> Vec<Self> {
        let comments = std::iter::once(comment).chain(std::iter::repeat(""));
        statements
            .into_iter()
            .zip(comments)
            .map(|(sql, comment)| Self { comment: comment.into(), server, sql })
            .collect()
    }
}

impl CopyPlan {
    /// `orders, tenant 42`
    pub fn title(&self) -> String {
        title(&self.table.source().name, self.scope.tenant_value())
    }

    pub fn working(&self, role: &str) -> TableName {
        self.stem.name(&self.work_database, role)
    }

    pub fn staging(&self) -> TableName {
        self.working(STAGING)
    }

    /// Whether the target has a TTL that removes rows, and none that adds them up.
    pub fn expires_rows(&self) -> bool {
        let engine = self.table.target.storage();
        !ttl::expiries(engine).is_empty() && !ttl::groups(engine)
    }

    /// Whether the only range can load straight into staging.
    pub fn loads_in_place(&self) -> bool {
        self.reading.ranges.len() == 1 && self.staging_keeps_rows()
    }

    /// Staging that becomes the target has its engine, which may fold or expire rows.
    pub fn staging_keeps_rows(&self) -> bool {
        let engine = &self.table.target.engine;
        !(self.step.swaps() && (engine.folds() || engine.ttl.is_some()))
    }

    /// Where a try at a range loads. Each try has a table of its own: a failed statement may live on.
    pub fn piece(&self, range: usize, attempt: usize) -> TableName {
        if self.loads_in_place() && attempt == 0 {
            self.staging()
        } else {
            self.working(&format!("range{range}try{attempt}"))
        }
    }

    /// Whether the load writes small parts and leaves them unmerged. A lone range then writes while
    /// it reads, and wide rows go through memory that ClickHouse has already touched. A larger load,
    /// or one over partitions, would leave too many parts so; a cluster may not let us stop merges.
    pub fn writes_small_parts(&self) -> bool {
        const MOST_ROWS: u64 = 16_000_000;
        const MOST_BYTES: u64 = 2 << 30;
        const WIDE_ROW: u64 = 1 << 10;
        let (target, reading) = (&self.table.target, &self.reading);
        let gains = |rows: u64| reading.ranges.len() == 1 || reading.estimated_bytes / rows >= WIDE_ROW;
        reading.estimated_rows.is_some_and(|rows| (1..=MOST_ROWS).contains(&rows) && gains(rows))
            && reading.estimated_bytes <= MOST_BYTES
            && target.engine.partition_by.is_none()
            && !target.is_clustered()
    }

    fn working_engine(&self) -> Engine {
        let engine =
            if self.writes_small_parts() { work_tables::unmerged_engine } else { work_tables::plain_engine };
        engine(&self.table.target)
    }

    pub fn create_staging(&self) -> Vec<String> {
        let (target, plain) = (&self.table.target, self.working_engine());
        let (engine, comment) =
            if self.step.swaps() { (None, target.comment.as_str()) } else { (Some(&plain), "") };
        work_tables::create_like(&self.table, &self.staging(), engine, comment)
    }

    pub fn create_piece(&self, piece: &TableName, comment: &str) -> Vec<String> {
        if *piece == self.staging() {
            return self.create_staging();
        }
        work_tables::create_like(&self.table, piece, Some(&self.working_engine()), comment)
    }

    pub fn range_rows(&self, range: usize) -> Condition {
        self.scope.source.and(&self.reading.ranges[range])
    }

    pub fn load_range(&self, range: usize, into: &TableName) -> RangeLoad {
        self.load.range(&self.table, into, &self.range_rows(range), &self.reading.hint, &self.path, self.pace)
    }

    /// [`load_range`](Self::load_range), for a dry run.
    pub fn load_script(&self, range: usize, into: &TableName) -> Vec<Statement> {
        let load = self.load_range(range, into);
        let insert = match load.mount {
            Some(mount) => mount.around(load.insert),
            None => vec![load.insert],
        };
        let comment = "clickferry reads these rows, and sends them as the data of the INSERT.";
        let mut script = Statement::list(comment, "mysql", load.select.into_iter().collect());
        script.extend(Statement::list("", "clickhouse", insert));
        script
    }

    /// Links each piece's parts into staging. `None` if there is nothing to link.
    pub fn assemble<'a>(
        &self,
        pieces: impl IntoIterator<Item = (&'a TableName, &'a [String])>,
        server: &ClickhouseServer,
    ) -> Option<String> {
        let commands: Vec<String> = pieces
            .into_iter()
            .flat_map(|(piece, partitions)| work_tables::attach_commands(piece, partitions, server))
            .collect();
        (!commands.is_empty())
            .then(|| format!("ALTER TABLE {}\n  {}", self.staging().sql(), commands.join(",\n  ")))
    }

    /// Counts a working table: all rows, rows of the scope, and its partitions.
    pub fn census(&self, table: &TableName) -> String {
        // A bare count reads no column.
        let in_scope = match self.scope.target.as_str() {
            "1" => "count()".into(),
            scope => format!("countIf({scope})"),
        };
        let is_partitioned = self.table.target.engine.partition_by.is_some();
        let partitions =
            if is_partitioned { "groupUniqArray(_partition_id)" } else { "if(count() > 0, ['all'], [])" };
        format!("SELECT count(), {in_scope}, toJSONString({partitions}) FROM {}", table.sql())
    }

    /// Makes the target, or its new columns. It runs only once staging is verified.
    pub fn prepare_target(&self) -> Vec<String> {
        let target = &self.table.target;
        match (self.step.swaps(), self.table.creates) {
            (true, _) => Vec::new(),
            (false, true) => work_tables::create_like(&self.table, &target.name, None, &target.comment),
            (false, false) => {
                self.table.added.iter().map(|column| drift::add(&target.name, column)).collect()
            }
        }
    }

    /// What an operator should know before the copy runs.
    pub fn notes(&self) -> Vec<String> {
        let (table, mut notes) = (&self.table, Vec::new());
        if let Some(condition) = &table.inspected.options.condition {
            notes.push(format!("rows outside `{condition}` are removed from the scope"));
        }
        for column in &table.unfilled {
            if let Filling::Default(default) = &column.filling
                && is_volatile(default)
            {
                notes.push(format!("{} gets a new {default}", column.name));
            }
        }
        for (expression, meant) in table.inspected.near_misses() {
            notes
                .push(format!("columns.{} is a column of its own, beside `{}`", expression.name, meant.name));
        }
        if !ttl::expiries(table.target.storage()).is_empty() {
            notes.push("rows past the table's TTL are copied, and then expire".into());
        }
        let old_columns = table.inspected.existing.iter().flat_map(|existing| &existing.columns);
        for dropped in old_columns.filter(|column| table.target.column(&column.name).is_none()) {
            notes.push(format!("the new table has no column {}", dropped.name));
        }
        if !table.added.is_empty() && self.scope.tenant.is_some() {
            notes.push("other tenants have no values in the new columns until they are copied".into());
        }
        if table.inspected.existing.as_ref().is_none_or(|existing| existing.total_rows == Some(0)) {
            notes.extend(
                table
                    .inspected
                    .namesakes
                    .iter()
                    .map(|(name, _)| format!("another database has a table of this name: {name}")),
            );
        }
        notes
    }

    /// The statements of a run in which nothing goes wrong, in order.
    pub fn script(
        &self,
        source_rows: u64,
        server: &ClickhouseServer,
        shard_by_shard: bool,
    ) -> Vec<Statement> {
        let mut script = Vec::new();
        let mut add = |comment: &str, server: &'static str, statements: Vec<String>| {
            script.extend(Statement::list(comment, server, statements));
        };
        let (staging, ranges) = (self.staging(), self.reading.ranges.len());
        let pieces: Vec<TableName> = (0..ranges).map(|range| self.piece(range, 0)).collect();
        let count = Select::count(self.table.source(), &self.scope.source);
        add(
            "Count the source, beside the load.",
            "mysql",
            vec![format!("SELECT {} {}", count.columns[0], count.rest)],
        );
        for (range, piece) in pieces.iter().enumerate() {
            add(
                &format!("Load range {} of {ranges}.", range + 1),
                "clickhouse",
                self.create_piece(piece, ""),
            );
            for statement in self.load_script(range, piece) {
                add(&statement.comment, statement.server, vec![statement.sql]);
            }
            add("", "clickhouse", vec![self.census(piece)]);
        }
        let partitions = [if self.table.target.engine.partition_by.is_some() {
            "<each partition id in staging>"
        } else {
            "all"
        }
        .to_owned()];
        if !self.loads_in_place() {
            let assemble = self.assemble(pieces.iter().map(|piece| (piece, &partitions[..])), server);
            add(
                "Link the ranges into one staging table.",
                "clickhouse",
                self.create_staging().into_iter().chain(assemble).collect(),
            );
        }
        let target = &self.table.target;
        let publication = Publication {
            step: self.step,
            target,
            stem: &self.stem,
            staging: &staging,
            scope: &self.scope.target,
            rows: source_rows,
            partitions: &partitions,
        };
        let publish = match self.step {
            Step::Rename | Step::Exchange => vec![publication.swap()],
            Step::ReplacePartition => publication.replace_partition().into_iter().collect(),
            Step::DeleteAttach => vec![publication.structure_check(), publication.delete_and_attach(server)],
            Step::DeleteInsert => vec![
                publication.delete(shard_by_shard.then_some("<a query of this run>")),
                publication.insert(),
            ],
        };
        let deletes = matches!(self.step, Step::DeleteAttach | Step::DeleteInsert);
        let waking = if deletes { waking_comment(target) } else { String::new() };
        add(
            &format!("Once the counts match, publish; {}.{waking}", self.step.meanwhile()),
            "clickhouse",
            [self.prepare_target(), publish].concat(),
        );
        let count = format!("SELECT count() FROM {} WHERE {}", target.name.sql(), self.scope.target);
        let working = pieces.iter().filter(|piece| **piece != staging).chain([&staging]);
        add(
            "Count the target, write the ledger, and clear up.",
            "clickhouse",
            vec![count, work_tables::drop_tables(working)],
        );
        script
    }
}

pub fn title(table: &str, tenant: Option<&str>) -> String {
    tenant.map_or_else(|| table.into(), |tenant| format!("{table}, tenant {tenant}"))
}
