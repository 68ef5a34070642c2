//! Making one Replicated ledger of those that a cluster's nodes have, so that it outlives any one of them.
//!
//! Readers ask all nodes in any case. So this can wait until all are up, and a run can die anywhere in it.

use std::sync::Mutex;

use anyhow::Result;

use super::Target;
use super::lock::Lock;
use super::topology::{Cluster, Home, Topology};
use crate::problem::server_code;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::{cancel, console};

const SECONDS_FOR_EACH_STEP: u64 = 30;

/// The table that takes the ledger's place. After the exchange, the old ledgers have its name.
fn successor(ledger: &TableName) -> TableName {
    TableName::new(&ledger.database, format!("{}_next", ledger.table))
}

/// The cluster that needs a shared ledger, and can be given one now.
pub fn lacking<'t>(topology: &'t Topology, ledger: &TableName) -> Option<&'t Cluster> {
    let has_keeper = topology.here.tables.values().any(|home| matches!(home, Home::Replicas(_)));
    let is_whole = |cluster: &&Cluster| cluster.down().is_empty() && cluster.has_database(&ledger.database);
    let cluster = match topology.of_database(&ledger.database) {
        Some(cluster) => Some(cluster).filter(is_whole)?,
        None => topology.clusters.iter().filter(|cluster| !cluster.is_database).find(is_whole)?,
    };
    let is_done = cluster
        .answering()
        .all(|node| node.is_replicated(ledger) && !node.tables.contains_key(&successor(ledger)));
    ((has_keeper || cluster.is_database) && !is_done).then_some(cluster)
}

pub fn share(run: &Target) -> Result<()> {
    // A turn keeps out other runs, and this the run's own other tables.
    static ALONE: Mutex<()> = Mutex::new(());
    let (_alone, clickhouse, ledger) = (ALONE.lock().unwrap(), &run.clickhouse, &run.ledger.table);
    let Some(topology) = clickhouse.neighbours()? else { return Ok(()) };
    if lacking(&topology, ledger)
        .is_some_and(|cluster| cluster.is_database || clickhouse.holds("CLUSTER", "*.*") != Some(false))
    {
        let _turn = Lock::turn(run, &successor(ledger))?;
        let topology = clickhouse.refresh_topology()?;
        let statements =
            lacking(&topology, ledger).map(|cluster| statements(run, cluster)).unwrap_or_default();
        let send =
            |sql: &String| clickhouse.request(sql).on_cluster_within(SECONDS_FOR_EACH_STEP).rows().map(drop);
        let shared = cancel::shielded(|| statements.iter().try_for_each(send));
        clickhouse.refresh_topology()?;
        match shared {
            Err(error) if server_code(&error).is_some() => {
                console::note(&format!("each node keeps a ledger of its own for now: {error:#}"))
            }
            other => return other,
        }
    }
    // The other nodes' ledgers can be read only through one of our own.
    let is_elsewhere = topology.clusters[0].answering().any(|node| node.tables.contains_key(ledger));
    if is_elsewhere && !topology.here.tables.contains_key(ledger) {
        run.ledger.require_table()
    } else {
        Ok(())
    }
}

fn statements(run: &Target, cluster: &Cluster) -> Vec<String> {
    let (ledger, next, on_cluster) = (&run.ledger.table, successor(&run.ledger.table), cluster.on_cluster());
    let any_has = |table: &TableName| cluster.answering().any(|node| node.tables.contains_key(table));
    let engine = if cluster.is_database {
        "ReplicatedMergeTree"
    } else {
        "ReplicatedMergeTree('/clickferry/ledgers/{uuid}', '{server_uuid}')"
    };
    if !any_has(ledger) {
        return vec![run.ledger.create(ledger, &on_cluster, engine)];
    }
    let on_every_node = |table: &TableName| run.ledger.create(table, &on_cluster, "MergeTree");
    let carry = |from: &TableName, into: &TableName| {
        let (cluster, from, into) = (quote::text(&cluster.name), from.sql(), into.sql());
        format!(
            "INSERT INTO {into} SELECT DISTINCT * FROM clusterAllReplicas({cluster}, {from}) EXCEPT SELECT * FROM {into}"
        )
    };
    let retire = [carry(&next, ledger), format!("DROP TABLE IF EXISTS {}{on_cluster} SYNC", next.sql())];
    let mut statements = Vec::from_iter((!cluster.is_database).then(|| on_every_node(ledger)));
    if any_has(&next) {
        statements.extend((!cluster.is_database).then(|| on_every_node(&next)));
        statements.extend(retire.clone());
    }
    statements.extend([
        run.ledger.create(&next, &on_cluster, engine),
        carry(ledger, &next),
        format!("EXCHANGE TABLES {} AND {}{on_cluster}", ledger.sql(), next.sql()),
    ]);
    statements.extend(retire);
    statements
}
