//! What the catalog says of a target table, and of the server that holds it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::types::TargetType;
use super::{quote, syntax};
use crate::schema::wrapped;

pub const VERSION_COLUMN: &str = "_sync_version";
pub const DELETED_COLUMN: &str = "_sync_is_deleted";
/// Every table of our own starts with this.
pub const OWN_PREFIX: &str = "_clickferry_";
pub const MASKED: &str = "'[HIDDEN]'";

#[derive(Debug, Clone, Default)]
pub struct ClickhouseServer {
    pub version: String,
    pub time_zone: String,
    /// Whether DateTime64 reaches beyond the years 1900 to 2299.
    pub wide_dates: bool,
    /// Whether `DROP TABLE ... SYNC` is sure to return. In an older embedded engine it never does.
    pub drops_at_once: bool,
    /// How many threads one of our statements may use, which is the server's cores unless a profile says otherwise.
    pub threads: usize,
    pub is_cloud: bool,
    /// Whether the run's database is Replicated, or holds a table whose rows are on several servers.
    pub is_clustered: bool,
    /// The engine of each database that the user may see.
    pub databases: BTreeMap<String, String>,
}

impl ClickhouseServer {
    pub fn at_least(&self, major: u32, minor: u32) -> bool {
        crate::version::at_least(&self.version, &[major, minor])
    }

    /// Whether one command attaches all partitions of a table, and does so at once.
    pub fn attaches_all_at_once(&self) -> bool {
        self.at_least(25, 1)
    }

    /// Whether the database repeats each of its DDL statements on other servers, and the user's own tables alone belong there.
    pub fn replicates(&self, database: &str) -> bool {
        !self.is_cloud && self.databases.get(database).is_some_and(|engine| engine == "Replicated")
    }

    /// Whether one request can hold two statements, joined by PARALLEL WITH.
    pub fn joins_statements(&self) -> bool {
        self.at_least(25, 3)
    }

    /// Whether `mysql()` takes a statement in place of a table.
    pub fn has_mysql_query(&self) -> bool {
        self.at_least(26, 7)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub database: String,
    pub table: String,
}

impl TableName {
    pub fn new(database: impl Into<String>, table: impl Into<String>) -> Self {
        Self { database: database.into(), table: table.into() }
    }

    pub fn sql(&self) -> String {
        format!("{}.{}", quote::name(&self.database), quote::name(&self.table))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.table)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Filling {
    /// Plain: it holds what is inserted, or its type's zero.
    Plain,
    Default(String),
    /// It is computed at each insert, and stored.
    Materialized,
    /// It is computed at each read.
    Alias,
    /// It takes inserts for other columns' sake, and stores nothing.
    Ephemeral,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TargetColumn {
    pub name: String,
    pub kind: TargetType,
    pub filling: Filling,
    pub comment: String,
}

impl TargetColumn {
    pub fn is_stored(&self) -> bool {
        matches!(self.filling, Filling::Plain | Filling::Default(_))
    }

    pub fn definition(&self) -> String {
        let mut sql = format!("{} {}", quote::name(&self.name), self.kind);
        if let Filling::Default(default) = &self.filling {
            sql += &format!(" DEFAULT {default}");
        }
        if !self.comment.is_empty() {
            sql += &format!(" COMMENT {}", quote::text(&self.comment));
        }
        sql
    }
}

/// An ENGINE clause, taken apart.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Engine {
    pub name: String,
    pub arguments: Vec<String>,
    pub partition_by: Option<String>,
    pub primary_key: Option<String>,
    pub order_by: Option<String>,
    pub sample_by: Option<String>,
    pub ttl: Option<String>,
    pub settings: Vec<String>,
}

impl Engine {
    /// Reads `system.tables.engine_full`, whose clauses always come in one order.
    pub fn parse(mut full: &str) -> Self {
        let mut take_last = |keyword: &str| {
            let (before, clause) = syntax::split_once(full, keyword)?;
            full = before;
            Some(clause.to_owned())
        };
        let settings = take_last(" SETTINGS ").unwrap_or_default();
        let ttl = take_last(" TTL ");
        let sample_by = take_last(" SAMPLE BY ");
        let order_by = take_last(" ORDER BY ");
        let primary_key = take_last(" PRIMARY KEY ");
        let partition_by = take_last(" PARTITION BY ");
        let (name, arguments) = syntax::call(full);
        Self {
            name: name.into(),
            arguments: arguments.into_iter().map(Into::into).collect(),
            partition_by,
            primary_key,
            order_by,
            sample_by,
            ttl,
            settings: syntax::items(&settings).into_iter().map(Into::into).collect(),
        }
    }

    /// Without a name, it is for `CREATE TABLE ... AS`, which then keeps the other table's engine and settings.
    pub fn sql(&self) -> String {
        let mut sql = if self.name.is_empty() { String::new() } else { format!("ENGINE = {}", self.name) };
        if !self.arguments.is_empty() {
            sql += &format!("({})", self.arguments.join(", "));
        }
        for (keyword, clause) in [
            ("PARTITION BY", &self.partition_by),
            ("PRIMARY KEY", &self.primary_key),
            ("ORDER BY", &self.order_by),
            ("SAMPLE BY", &self.sample_by),
            ("TTL", &self.ttl),
            ("SETTINGS", &self.settings.first().cloned()),
        ] {
            if let Some(clause) = clause {
                sql += &format!(" {keyword} {clause}");
            }
        }
        wrapped([&sql].into_iter().chain(self.settings.iter().skip(1)), "  ")
    }

    /// Whether the catalog masks one of its settings, as it does the arguments of an inline disk.
    pub fn has_masked_setting(&self) -> bool {
        self.settings.iter().any(|setting| setting.contains(MASKED))
    }

    /// Whether it chooses its disks, and does not leave that to the server.
    pub fn names_its_storage(&self) -> bool {
        self.settings
            .iter()
            .any(|setting| setting.starts_with("disk") || setting.starts_with("storage_policy"))
    }

    pub fn is_merge_tree(&self) -> bool {
        self.name.ends_with("MergeTree")
    }

    pub fn is_replicated(&self) -> bool {
        self.name.starts_with("Replicated") || self.name.starts_with("Shared")
    }

    /// The same engine on one server, without replication or its two leading arguments.
    pub fn local(&self) -> Self {
        let name = self.name.trim_start_matches("Replicated").trim_start_matches("Shared").to_owned();
        let keeper =
            self.is_replicated() && self.arguments.first().is_some_and(|path| path.starts_with('\''));
        let arguments = self.arguments.iter().skip(if keeper { 2 } else { 0 }).cloned().collect();
        Self { name, arguments, ..self.clone() }
    }

    /// The same engine on several servers. Without `keeper`, its path and replica name are the server's defaults.
    pub fn replicated(&self, keeper: &[&str]) -> Self {
        let arguments = keeper.iter().map(|text| quote::text(text)).chain(self.arguments.clone()).collect();
        Self { name: format!("Replicated{}", self.name), arguments, ..self.clone() }
    }

    /// Whether merges fold rows with equal keys into fewer.
    pub fn folds(&self) -> bool {
        self.is_merge_tree() && self.local().name != "MergeTree"
    }

    pub fn replaces(&self) -> bool {
        self.name.ends_with("ReplacingMergeTree")
    }

    /// The column by which a collapsing engine cancels rows.
    pub fn sign(&self) -> Option<String> {
        let arguments = self.local().arguments;
        arguments
            .first()
            .filter(|_| self.name.ends_with("CollapsingMergeTree"))
            .map(|sign| syntax::unquote(sign))
    }

    /// The expressions on which rows must agree to be folded.
    pub fn folding_key(&self) -> Vec<String> {
        let sorted = self.order_by.as_ref().or(self.primary_key.as_ref());
        let parts = [self.partition_by.as_ref(), sorted].into_iter().flatten().flat_map(|key| key_parts(key));
        parts.map(|part| part.trim_end_matches(" DESC").trim_end_matches(" ASC").to_owned()).collect()
    }
}

/// The expressions of a key, which the catalog writes bare, in brackets or as `tuple(...)`.
pub fn key_parts(key: &str) -> Vec<&str> {
    match syntax::call(key) {
        ("" | "tuple", parts) if syntax::split_once(key, " ").is_none() => parts,
        _ => vec![key],
    }
}

/// Where a Distributed table keeps its rows.
#[derive(Debug, Clone)]
pub struct Shards {
    pub cluster: String,
    pub local: TableName,
    /// The local table's engine, when this server holds one.
    pub engine: Option<Engine>,
    /// The local table, where each shard is to stage and publish its own rows.
    pub staged_as: Option<Box<TargetTable>>,
}

#[derive(Debug, Clone)]
pub struct TargetTable {
    pub name: TableName,
    /// Empty for a table that is yet to be created.
    pub uuid: String,
    pub engine: Engine,
    pub comment: String,
    pub columns: Vec<TargetColumn>,
    /// The whole CREATE statement, to notice any change.
    pub definition: String,
    pub total_rows: Option<u64>,
    pub total_bytes: u64,
    /// Materialized views that inserts into this table fire.
    pub views: Vec<TableName>,
    pub shards: Option<Shards>,
}

impl TargetTable {
    pub fn column(&self, name: &str) -> Option<&TargetColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The engine that holds the rows.
    pub fn storage(&self) -> &Engine {
        self.shards.as_ref().and_then(|shards| shards.engine.as_ref()).unwrap_or(&self.engine)
    }

    /// The table of each shard, where that stages and publishes its own rows.
    pub fn on_each_shard(&self) -> Option<&Self> {
        self.shards.as_ref()?.staged_as.as_deref()
    }

    /// Whether its rows live on several servers.
    pub fn is_clustered(&self) -> bool {
        self.shards.is_some() || self.engine.is_replicated()
    }

    /// On disk, on average.
    pub fn row_bytes(&self) -> u64 {
        self.total_bytes.checked_div(self.total_rows.unwrap_or(0)).unwrap_or(0)
    }

    /// Whether merges may leave fewer rows than were put in.
    pub fn may_shrink(&self) -> bool {
        self.storage().folds() || self.storage().ttl.is_some()
    }

    pub fn has_ephemeral(&self) -> bool {
        self.columns.iter().any(|column| column.filling == Filling::Ephemeral)
    }

    /// The columns by which a row goes whole from one table of this shape into another. A MATERIALIZED
    /// one is computed anew, unless that may take an EPHEMERAL column, whose value is gone by then.
    pub fn carried(&self) -> impl Iterator<Item = &TargetColumn> {
        let has_ephemeral = self.has_ephemeral();
        let is_carried = move |column: &&TargetColumn| {
            column.is_stored() || (has_ephemeral && column.filling == Filling::Materialized)
        };
        self.columns.iter().filter(is_carried)
    }

    /// Their names, as a list.
    pub fn carried_names(&self) -> String {
        self.carried().map(|column| quote::name(&column.name)).collect::<Vec<_>>().join(", ")
    }

    /// Inserts `values` for those columns into a table of this shape.
    pub fn carry(&self, into: &TableName, values: &str, from: &str) -> String {
        let allowed = match self.carried().all(TargetColumn::is_stored) {
            true => "",
            false => " SETTINGS insert_allow_materialized_columns = 1",
        };
        format!("INSERT INTO {} ({}){allowed} SELECT {values} FROM {from}", into.sql(), self.carried_names())
    }

    /// `table WHERE ...` for the rows that a reader should see: no old versions, no tombstones.
    pub fn live(&self, condition: &str) -> String {
        let table = self.name.sql();
        match (self.storage().replaces(), self.column(DELETED_COLUMN)) {
            (true, Some(_)) => format!("{table} FINAL WHERE {condition} AND {DELETED_COLUMN} = 0"),
            (true, None) => format!("{table} FINAL WHERE {condition}"),
            (false, _) => format!("{table} WHERE {condition}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_clause_survives_being_taken_apart() {
        let full = "ReplicatedReplacingMergeTree('/t/{shard}', '{replica}', v) PARTITION BY org_id % 16 \
                    ORDER BY (org_id, id) TTL at + toIntervalDay(1) SETTINGS index_granularity = 8192";
        let engine = Engine::parse(full);
        assert_eq!(engine.sql(), format!("ENGINE = {full}"));
        assert_eq!(engine.folding_key(), ["org_id % 16", "org_id", "id"]);
        assert!(engine.local().sql().starts_with("ENGINE = ReplacingMergeTree(v) PARTITION"));
    }
}
