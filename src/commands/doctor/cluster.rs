//! The checks of a cluster: what leads to it, who is in it, and the state of each replica.

use anyhow::Result;

use super::grants::{grant, is_denied};
use super::{Check, Level};
use crate::schema::clickhouse::quote;
use crate::target::Target;
use crate::target::connection::Connection;
use crate::target::replicas::Replica;
use crate::target::topology::{Cluster, Topology, require_one_server};

const NAME: &str = "cluster";

pub fn examine(run: &Target) -> Vec<Check> {
    let clickhouse = &run.clickhouse;
    if let Err(error) = require_one_server(clickhouse) {
        return vec![Check::failed(NAME, &error)];
    }
    if clickhouse.server.is_cloud {
        return vec![Check::ok(NAME, "ClickHouse Cloud, whose replicas share their tables")];
    }
    let examined = clickhouse.topology().and_then(|topology| {
        Ok([nodes(run, &topology), replicas(clickhouse)?].into_iter().flatten().collect())
    });
    examined.unwrap_or_else(|error| vec![Check::failed(NAME, &error)])
}

fn nodes(run: &Target, topology: &Topology) -> Vec<Check> {
    let (clickhouse, database) = (&run.clickhouse, &run.clickhouse.endpoint.database);
    let mut checks: Vec<Check> = topology.clusters.iter().map(describe).collect();
    if clickhouse.server.replicates(database) {
        checks.push(Check::ok(
            NAME,
            format!(
                "{database} is a Replicated database; working tables are in {}, on this server",
                run.work_database
            ),
        ));
    }
    let is_blind = topology.clusters.is_empty() && clickhouse.server.is_clustered;
    if is_blind {
        let why = topology.obstacle.as_deref().unwrap_or("no cluster of remote_servers holds it with others");
        let level = if clickhouse.server.replicates(database) && topology.obstacle.is_some() {
            Level::Failed
        } else {
            Level::Warning
        };
        let mut check = Check::new(
            NAME,
            level,
            format!("this server's neighbours cannot be asked, so each keeps a ledger of its own: {why}"),
        );
        let denied = ["system.clusters", "system.replicas"]
            .into_iter()
            .filter(|table| is_denied(clickhouse, &format!("SELECT * FROM {table} LIMIT 0")));
        check.fixes.extend(denied.map(|table| grant(clickhouse, "SELECT", table)));
        check.fixes.extend(
            (clickhouse.holds("REMOTE", "*.*") == Some(false)).then(|| grant(clickhouse, "REMOTE", "*.*")),
        );
        checks.push(check);
    }
    let has_to_do_with_others = clickhouse.server.is_clustered || !topology.clusters.is_empty();
    for engine in ["ReplicatedMergeTree", "Distributed"].into_iter().filter(|_| has_to_do_with_others) {
        let check = Check::new(NAME, Level::Warning, format!("no right to create {engine} working tables"));
        checks.extend(
            (clickhouse.holds("TABLE ENGINE", engine) == Some(false))
                .then(|| check.fix(grant(clickhouse, "TABLE ENGINE", engine))),
        );
    }
    if has_to_do_with_others && clickhouse.holds("CLUSTER", "*.*") == Some(false) {
        let detail = "without ON CLUSTER, no table or ledger is created on all nodes, and replicas fetch whole partitions";
        checks.push(Check::new(NAME, Level::Warning, detail).fix(grant(clickhouse, "CLUSTER", "*.*")));
    }
    checks
}

fn describe(cluster: &Cluster) -> Check {
    let shards = cluster.nodes.chunk_by(|a, b| a.shard == b.shard).map(|nodes| {
        format!(
            "shard {} is {}",
            nodes[0].shard,
            nodes.iter().map(|node| node.address()).collect::<Vec<_>>().join(" and ")
        )
    });
    let detail = format!("{}: {}", cluster.name, shards.collect::<Vec<_>>().join("; "));
    match &cluster.down()[..] {
        [] => Check::ok(NAME, detail),
        down => Check::new(NAME, Level::Warning, format!("{detail}. Down: {}", down.join(", ")))
            .fix("bring it back; meanwhile copies go on where its shard has another replica, and no table is created"),
    }
}

/// Nothing where the database has no Replicated table.
fn replicas(clickhouse: &Connection) -> Result<Vec<Check>> {
    const NAME: &str = "replicas";
    let condition = format!("database = {}", quote::text(&clickhouse.endpoint.database));
    let (ours, all) = (
        Replica::read(clickhouse, &condition, false)?.unwrap_or_default(),
        Replica::read(clickhouse, &condition, true)?.unwrap_or_default(),
    );
    let mut checks = Vec::new();
    for replica in all.iter().filter(|replica| !replica.is_current()) {
        let is_fatal = replica.is_cut_off && ours.iter().any(|own| own.server == replica.server);
        let detail = format!("the replica {} of {} {}", replica.name, replica.table, replica.state());
        let fix = if replica.is_cut_off {
            "check its connection to Keeper"
        } else {
            "system.replication_queue on it shows what it waits for"
        };
        checks.push(Check::new(NAME, if is_fatal { Level::Failed } else { Level::Warning }, detail).fix(fix));
    }
    for replica in ours.iter().filter(|replica| !replica.down().is_empty()) {
        let detail =
            format!("of the replicas of {}, these are down: {}", replica.table, replica.down().join(", "));
        checks.push(
            Check::new(NAME, Level::Warning, detail)
                .fix("bring them back, or remove them with SYSTEM DROP REPLICA"),
        );
    }
    if checks.is_empty() && !ours.is_empty() {
        checks.push(Check::ok(NAME, format!("all {} that answer are current", all.len())));
    }
    Ok(checks)
}
