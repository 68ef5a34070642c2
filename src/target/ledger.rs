//! The ledger: a ClickHouse table with a row for each step that changed, or failed to change, a target.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

use super::connection::{Connection, UNKNOWN_TABLE};
use super::history::History;
use super::topology::{Home, Topology, WITHOUT_THE_DEAD};
use crate::batch::Batch;
use crate::plan::saved::Saved;
use crate::problem::server_code;
use crate::publish::Way;
use crate::retry;
use crate::row::Row;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::stored::known;

pub const NAME: &str = "_clickferry_ledger";
/// The `command` of a row which says that its tenant was removed for good.
pub const PURGE: &str = "purge";
/// In a cluster, this field of `position` names the server that the run went through.
const VIA: &str = "via";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// Staging is verified and about to be published. A row with `ok` follows, unless the run dies.
    #[default]
    Publishing,
    Ok,
    Failed,
    Interrupted,
}

/// A row with any other result is a later release's, and is passed over.
const OUTCOMES: &str = "'publishing', 'ok', 'failed', 'interrupted'";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// The server's clock, in microseconds since 1970. It is set when the row is written.
    #[serde(skip_serializing)]
    pub at_micros: u64,
    pub run: String,
    pub command: String,
    pub who: String,
    pub result: Outcome,
    pub target_database: String,
    pub target_table: String,
    pub tenant: Option<String>,
    pub tenant_column: String,
    /// The rows that were replaced, as a ClickHouse condition.
    pub scope: String,
    pub source_server: String,
    pub source_database: String,
    pub source_table: String,
    pub route: String,
    #[serde(deserialize_with = "known")]
    pub step: Option<Way>,
    /// The scope's rows after the run, and before it.
    pub rows: u64,
    pub replaced: u64,
    /// The rows that this tenant had from the last whole-table copy.
    pub inherited: u64,
    pub seconds: f64,
    pub replica_lag: Option<u64>,
    pub error: String,
    /// A [`Saved`], as JSON. It is empty where 0.1.0 made a plain copy.
    pub position: String,
}

impl Entry {
    pub fn target(&self) -> TableName {
        TableName::new(&self.target_database, &self.target_table)
    }

    pub fn saved(&self) -> Option<Saved> {
        serde_json::from_str(&self.position).ok()
    }
}

/// The stored columns, which are [`Entry`]'s fields.
const COLUMNS: [(&str, &str); 21] = [
    ("run", "String"),
    ("command", "LowCardinality(String)"),
    ("who", "String"),
    ("result", "LowCardinality(String)"),
    ("target_database", "String"),
    ("target_table", "String"),
    ("tenant", "Nullable(String)"),
    ("tenant_column", "String"),
    ("scope", "String"),
    ("source_server", "String"),
    ("source_database", "String"),
    ("source_table", "String"),
    ("route", "LowCardinality(String)"),
    ("step", "Nullable(String)"),
    ("rows", "UInt64"),
    ("replaced", "UInt64"),
    ("inherited", "UInt64"),
    ("seconds", "Float64"),
    ("replica_lag", "Nullable(UInt64)"),
    ("error", "String"),
    ("position", "String"),
];

pub struct Ledger {
    clickhouse: Connection,
    pub table: TableName,
    exists: AtomicBool,
    writes: Batch<Vec<Entry>, ()>,
}

impl Ledger {
    pub fn new(clickhouse: &Connection, work_database: &str) -> Self {
        let table = TableName::new(work_database, NAME);
        Self {
            clickhouse: clickhouse.clone(),
            table,
            exists: AtomicBool::new(false),
            writes: Batch::default(),
        }
    }

    /// A row written twice, after a dropped connection, does no harm.
    pub fn write(&self, entries: &[Entry]) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        self.writes.ask(entries.into(), |all| self.insert(&all.concat()).map(|()| vec![(); all.len()]))
    }

    /// Creates it where it is missing. `on_cluster` has a space before it, or is empty.
    pub fn create(&self, table: &TableName, on_cluster: &str, engine: &str) -> String {
        let columns = COLUMNS.map(|(name, kind)| format!("`{name}` {kind}")).join(", ");
        format!(
            "CREATE TABLE IF NOT EXISTS {}{on_cluster} (at DateTime64(6, 'UTC') DEFAULT now64(6), {columns}) \
             ENGINE = {engine} ORDER BY (target_database, target_table, at) COMMENT 'What clickferry copied, and when'",
            table.sql()
        )
    }

    pub fn require_table(&self) -> Result<()> {
        if self.exists.load(Ordering::Relaxed) {
            return Ok(());
        }
        let clickhouse = &self.clickhouse;
        match clickhouse.server.replicates(&self.table.database) {
            // The other replicas follow when they can.
            true => retry::when_lost(|| {
                clickhouse
                    .request(self.create(&self.table, "", "ReplicatedMergeTree"))
                    .on_cluster_within(0)
                    .rows()
                    .map(drop)
            }),
            false => clickhouse.execute(&self.create(&self.table, "", "MergeTree")),
        }?;
        self.exists.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn insert(&self, entries: &[Entry]) -> Result<()> {
        self.require_table()?;
        let topology = self.clickhouse.neighbours()?;
        let row = |entry: &Entry| match topology.as_ref().zip(entry.position.strip_suffix('}')) {
            Some((topology, fields)) => {
                let position = format!("{fields},\"{VIA}\":{}}}", Value::from(&*topology.here.server));
                serde_json::to_string(&Entry { position, ..entry.clone() })
            }
            None => serde_json::to_string(entry),
        };
        let (names, rows): (_, Vec<String>) = (names(), entries.iter().map(row).collect::<Result<_, _>>()?);
        self.clickhouse.execute(&format!(
            "INSERT INTO {} ({names}) FORMAT JSONEachRow {}",
            self.table.sql(),
            rows.join("\n")
        ))
    }

    /// The rows that meet `condition`, newest first: one of each `kind`, which is a list of columns.
    ///
    /// In a cluster they come from every node that answers, so none is missed that a replica has yet to fetch,
    /// or that a node holds in a ledger of its own. Those about another server's table of the same name are left out.
    pub fn read(&self, condition: &str, kind: &str, most: Option<usize>) -> Result<Vec<Entry>> {
        let topology = self.clickhouse.neighbours()?;
        let (from, via) = topology
            .as_deref()
            .map_or((self.table.sql(), "''".into()), |topology| self.of_all_nodes(topology));
        let sql = format!(
            "SELECT toUnixTimestamp64Micro(at) AS micros, {}, {via} AS via FROM {from} \
             WHERE {condition} AND result IN ({OUTCOMES}) ORDER BY micros DESC LIMIT 1 BY {kind}, via{}{}",
            names(),
            most.map(|most| format!(" LIMIT {most}")).unwrap_or_default(),
            if topology.is_some() { WITHOUT_THE_DEAD } else { "" }
        );
        let rows = match self.clickhouse.rows(&sql) {
            Err(error) if server_code(&error) == Some(UNKNOWN_TABLE) => return Ok(Vec::new()),
            rows => rows?,
        };
        self.exists.store(true, Ordering::Relaxed);
        let mut entries = Vec::new();
        for row in rows {
            let (entry, via) = (entry(&row)?, row.text(COLUMNS.len() + 1));
            if via.is_empty() || topology.iter().all(|topology| topology.shares(&entry.target(), &via)) {
                entries.push(entry);
            }
        }
        Ok(entries)
    }

    /// The ledgers of the largest cluster as one table, and the server through which a row of it was written, if that is known.
    fn of_all_nodes(&self, topology: &Topology) -> (String, String) {
        let cluster = &topology.clusters[0];
        let owners = cluster.nodes.iter().map(|node| match &node.contents {
            Some(node) if node.tables.get(&self.table) == Some(&Home::OneServer) => &*node.server,
            _ => "",
        });
        (
            format!("clusterAllReplicas({}, {})", quote::text(&cluster.name), self.table.sql()),
            format!(
                "coalesce(nullIf(JSONExtractString(position, '{VIA}'), ''), [{}][_shard_num])",
                quote::list(owners)
            ),
        )
    }

    /// For each scope of the targets, its newest row of each result. So too for the tables which
    /// copies of MySQL tables of those names have filled.
    pub fn latest(&self, targets: &[TableName]) -> Result<History> {
        let names = quote::list(targets.iter().map(|target| &target.table));
        let condition = format!(
            "target_database = {} AND (target_table IN ({names}) OR source_table IN ({names}))",
            quote::text(&self.clickhouse.endpoint.database)
        );
        Ok(History::new(self.read(&condition, "target_table, tenant, result", None)?))
    }
}

fn names() -> String {
    COLUMNS.map(|(name, _)| quote::name(name)).join(", ")
}

/// A field that does not parse keeps its default.
fn entry(row: &Row) -> Result<Entry> {
    let field = |(index, (name, kind)): (usize, (&str, &str))| {
        let value = match kind {
            _ if kind.contains("String") => row.get(index)?.into(),
            "Float64" => Value::Number(Number::from_f64(row.optional(index)?)?),
            _ => row.optional::<u64>(index)?.into(),
        };
        Some((name.to_owned(), value))
    };
    let fields = [("at_micros", "UInt64")].into_iter().chain(COLUMNS).enumerate().filter_map(field);
    Ok(serde_json::from_value(Value::Object(fields.collect()))?)
}

pub fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
