//! Servers that replicate, through ZooKeeper. Rows are judged on every node.

mod cloud;
mod creation;
mod faults;
mod ledger;
mod outages;
mod proxies;
mod purge;
mod replicated;
mod sharded;

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use clickferry_sandbox::{ClickHouse, Cluster, Pair, Sandbox};

use crate::safety::gate::Gate;
use crate::safety::orders::{COLUMNS, Orders, TENANT, digest, repeating};
use crate::support::{CLICKHOUSE_URL, Cli, numbers, wait_until};

const REPLICATED: &str = "ReplicatedMergeTree ORDER BY (org_id, id)";
const BY_MONTH: &str = "ReplicatedMergeTree PARTITION BY toYYYYMM(day) ORDER BY (org_id, id)";
const COPY_ALL: &str = "copy --table orders --create";
/// Only in the statement that changes a Replicated target.
const SWAP: &str = "PARALLEL WITH";
const BY_DELETE: &str = "by delete, then insert";

/// Two shards of two replicas, for tests that stop no server.
fn shared() -> &'static [ClickHouse] {
    static CLUSTER: OnceLock<Cluster> = OnceLock::new();
    &CLUSTER.get_or_init(|| Cluster::start(2)).nodes
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Database {
    Atomic,
    Replicated,
}

/// `orders` in MySQL, and a database for it on some nodes. The first is the one in the URL.
struct Site {
    orders: Orders,
    nodes: Vec<ClickHouse>,
    database: Database,
    /// The table that holds each node's rows.
    stored: &'static str,
}

impl Deref for Site {
    type Target = Orders;

    fn deref(&self) -> &Orders {
        &self.orders
    }
}

impl Site {
    fn without_target(nodes: &[ClickHouse], database: Database) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        let name = format!("site{:04}", NEXT.fetch_add(1, Ordering::Relaxed));
        let engine = match database {
            Database::Atomic => "Atomic".into(),
            Database::Replicated => format!("Replicated('/databases/{name}', '{{shard}}', '{{replica}}')"),
        };
        nodes.iter().for_each(|node| drop(node.query(&format!("CREATE DATABASE {name} ENGINE = {engine}"))));
        let orders = Orders::without_target(Pair::named(&Sandbox::shared().mysql, &nodes[0], &name));
        Self { orders, nodes: nodes.into(), database, stored: "orders" }
    }

    /// With a target on the first shard's replicas, filled by clickferry. Tenant 1's rows have changed since.
    fn replicated(nodes: &[ClickHouse], database: Database, engine: &str) -> Self {
        let site = Self::without_target(&nodes[..2], database);
        site.create(&format!("orders ({COLUMNS}) ENGINE = {engine}"));
        site.filled()
    }

    /// The same with a Distributed target over all nodes.
    fn sharded(nodes: &[ClickHouse], database: Database, engine: &str, key: &str) -> Self {
        let mut site = Self::without_target(nodes, database);
        site.stored = "orders_local";
        site.create(&format!("orders_local ({COLUMNS}) ENGINE = {engine}"));
        site.create(&format!(
            "orders AS orders_local ENGINE = Distributed(two, {}, orders_local, {key})",
            site.name()
        ));
        site.filled()
    }

    fn filled(self) -> Self {
        self.fill();
        self
    }

    fn fill(&self) {
        self.through(0).run(COPY_ALL).ok();
        self.assert_exact();
        self.change_tenant();
    }

    /// Gives tenant 3 so many rows that their partition is not small.
    fn enlarge(&self) {
        self.mysql(&format!(
            "INSERT INTO orders SELECT 1000000 + n, 3, CRC32(n) >> 1, '2024-01-01' FROM {}",
            numbers(210_000)
        ));
        self.fill();
    }

    fn enlarged(self) -> Self {
        self.enlarge();
        self
    }

    fn create(&self, table: &str) {
        let (name, rest) = table.split_once(' ').unwrap();
        let cluster = if self.nodes.len() == 2 { "one" } else { "two" };
        let on_cluster =
            if self.database == Database::Atomic { format!("ON CLUSTER {cluster}") } else { String::new() };
        self.clickhouse(&format!("CREATE TABLE {name} {on_cluster} {rest}"));
    }

    fn change_tenant(&self) {
        self.mysql(&format!("UPDATE orders SET version = version + 1 WHERE {TENANT}"));
    }

    fn on(&self, node: usize, sql: &str) -> String {
        self.nodes[node]
            .try_query(self.name(), sql)
            .unwrap_or_else(|error| panic!("node {node}: {error}\nin: {sql}"))
    }

    fn through(&self, node: usize) -> Cli {
        Cli::new(self).env(CLICKHOUSE_URL, self.nodes[node].url(self.name()))
    }

    fn gated_through(&self, node: usize) -> (Gate, Cli) {
        let gate = Gate::start(self.nodes[node].port());
        let cli = Cli::new(self).env(CLICKHOUSE_URL, self.clickhouse_url_at(gate.port()));
        (gate, cli)
    }

    /// The count and a hash of the rows that a node's readers see.
    fn rows_on(&self, node: usize, condition: &str) -> String {
        self.on(node, &digest("orders", condition))
    }

    /// Once they have caught up, these nodes must each hold exactly MySQL's tenants.
    #[track_caller]
    fn assert_exact_on(&self, nodes: impl IntoIterator<Item = usize> + Clone) {
        for node in nodes.clone() {
            let sync = format!("SYSTEM SYNC REPLICA {} LIGHTWEIGHT", self.stored);
            wait_until("the replica has a session", || {
                self.nodes[node].try_query(self.name(), &sync).is_ok()
            });
            let pending =
                "SELECT count() FROM system.mutations WHERE database = currentDatabase() AND NOT is_done";
            wait_until("mutations end", || self.on(node, pending) == "0");
        }
        for node in nodes {
            assert_eq!(self.rows_on(node, "org_id <= 3"), self.source("TRUE"), "on node {node}");
        }
    }

    #[track_caller]
    fn assert_exact(&self) {
        self.assert_exact_on(0..self.nodes.len());
    }

    #[track_caller]
    fn assert_no_working_tables(&self) {
        let name = self.name();
        let left = format!(
            "SELECT name FROM system.tables WHERE database IN ('{name}', '_clickferry_{name}')
             AND startsWith(name, '_clickferry') AND name != '_clickferry_ledger'"
        );
        (0..self.nodes.len()).for_each(|node| assert_eq!(self.on(node, &left), "", "on node {node}"));
    }

    /// Runs the action while each node's stored rows of tenant 1 are read again and again. Gives all
    /// that was seen, as `N rows of M versions`.
    fn seen_during(&self, action: impl FnOnce()) -> BTreeSet<String> {
        let sql = format!(
            "SELECT concat(count(), ' rows of ', uniqExact(version), ' versions') FROM {} WHERE {TENANT}",
            self.stored
        );
        let mut seen = BTreeSet::new();
        // A node may be down.
        let read = |turn: u64| {
            seen.extend(self.nodes[turn as usize % self.nodes.len()].try_query(self.name(), &sql))
        };
        repeating(Duration::from_millis(2), read, action);
        seen
    }

    /// Readers of every node must see the tenant whole throughout, with so many rows on each.
    #[track_caller]
    fn stays_whole(&self, rows: u64, action: impl FnOnce()) {
        assert_eq!(Vec::from_iter(self.seen_during(action)), [format!("{rows} rows of 1 versions")]);
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        for node in &self.nodes {
            for prefix in ["", "_clickferry_"] {
                // The test may have stopped a server.
                let _ =
                    node.try_query("default", &format!("DROP DATABASE IF EXISTS {prefix}{}", self.name()));
            }
        }
    }
}

/// Runs tests side by side that mostly wait.
fn side_by_side(tests: &[(&str, &(dyn Fn() + Sync))]) {
    std::thread::scope(|scope| {
        for (name, test) in tests {
            std::thread::Builder::new().name((*name).into()).spawn_scoped(scope, test).unwrap();
        }
    });
}
