//! One ledger for all replicas.

use clickferry_sandbox::{Pair, Sandbox};

use super::{COPY_ALL, Database, REPLICATED, Site, shared};
use crate::safety::orders::{COLUMNS, SHARED_PARTS};
use crate::support::{CLICKHOUSE_URL, Cli};

#[test]
fn the_ledgers_that_0_1_0_left_on_each_node_become_one() {
    let statements = include_str!("../stored/0.1.0/clickhouse.sql").split_terminator(";\n");
    let of_ledger: Vec<&str> =
        statements.filter(|sql| sql.lines().any(|line| line.contains("_clickferry_ledger"))).collect();
    for database in [Database::Atomic, Database::Replicated] {
        let site = Site::without_target(&shared()[..2], database);
        site.create(&format!("orders ({COLUMNS}) ENGINE = {REPLICATED}"));
        for (node, sql) in (0..2).flat_map(|node| of_ledger.iter().map(move |sql| (node, sql))) {
            let sql = sql.replace("released.", "").replace("CREATE TABLE ", "CREATE TABLE IF NOT EXISTS ");
            site.on(node, &sql.replace("edc79011ea", &format!("edc79011e{node}")));
        }
        let rows = |node| {
            site.on(
                node,
                "SELECT DISTINCT * FROM _clickferry_ledger WHERE target_database = 'released' ORDER BY ALL",
            )
        };
        let before = std::collections::BTreeSet::from_iter(
            [rows(0), rows(1)].iter().flat_map(|rows| rows.lines().map(String::from)),
        );
        assert!(before.len() > rows(0).lines().count(), "the two ledgers are alike");

        site.through(1).run(COPY_ALL).ok();
        for node in 0..2 {
            site.on(node, "SYSTEM SYNC REPLICA _clickferry_ledger");
            assert_eq!(std::collections::BTreeSet::from_iter(rows(node).lines().map(String::from)), before);
            assert_eq!(
                site.on(
                    node,
                    "SELECT count() FROM _clickferry_ledger WHERE target_table = 'orders' AND result = 'ok'"
                ),
                "1"
            );
        }
        site.assert_no_working_tables();
        // The whole table is ours, whichever node is asked.
        site.through(0).run(COPY_ALL).ok();
    }
}

#[test]
fn a_table_that_only_shares_its_name_shares_neither_lock_nor_history() {
    let site = Site::replicated(shared(), Database::Atomic, REPLICATED);
    site.mysql("CREATE TABLE plain LIKE orders; INSERT INTO plain SELECT * FROM orders");
    site.create(&format!("plain ({COLUMNS}) {SHARED_PARTS}"));
    let (gate, cli) = site.gated_through(0);
    gate.stop(crate::safety::gate::Moment::Before, "EXCHANGE TABLES");
    let first = gate.caught(cli.spawn("sync --table plain"));
    site.through(1).run("sync --table plain").ok();
    gate.release();
    first.wait().ok();

    // Had the second node the first one's position, it would miss this update.
    site.mysql("UPDATE plain SET version = 7 WHERE id = 1");
    for node in 0..2 {
        site.through(node).run("sync --table plain").ok().never_says("full copy");
        assert_eq!(site.on(node, "SELECT version FROM plain WHERE id = 1"), "7");
    }
}

#[test]
fn a_node_without_a_ledger_reads_those_of_the_others() {
    let nodes = shared();
    let pair = Pair::new(&Sandbox::shared().mysql, &nodes[0]);
    let name = pair.name();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    // The two are of different shards, so that no cluster has the database on all its nodes.
    nodes[2].query(&format!("CREATE DATABASE {name}"));
    for node in [0, 2] {
        nodes[node].query(&format!("CREATE TABLE {name}.t (id Int32) ENGINE = ReplicatedMergeTree('/{name}', '{{replica}}') ORDER BY id"));
    }
    Cli::new(&pair).run("copy --table t").ok();
    pair.mysql("INSERT INTO t VALUES (2)");
    Cli::new(&pair).env(CLICKHOUSE_URL, nodes[2].url(name)).run("copy --table t").ok();
    assert_eq!(pair.clickhouse("SELECT count() FROM t"), "2");
}
