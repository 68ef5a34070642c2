//! Settling on which servers a table's rows are to go, and refusing a cluster that could not take them now.

use anyhow::Result;

use crate::console;
use crate::plan::create::Replicas;
use crate::plan::table::Inspected;
use crate::problem::{problem, server_code};
use crate::schema::clickhouse::table::TableName;
use crate::target::connection::Connection;
use crate::target::topology::Cluster;
use crate::target::{Target, replicas};

/// The server's defaults would give each shard rows of its own.
const ONE_TABLE_ON_ALL_SHARDS: &[&str] = &["/clickhouse/tables/{uuid}/all", "{shard}-{replica}"];

pub fn settle(run: &Target, table: &Inspected) -> Result<Inspected> {
    let (clickhouse, name, mut table) = (&run.clickhouse, &table.target_name, table.clone());
    let in_database = clickhouse.server.replicates(&name.database);
    let is_distributed = table.existing.as_ref().is_some_and(|existing| existing.shards.is_some());
    if in_database && !is_distributed && database_shards(clickhouse, &name.database)? > 1 {
        return Err(problem(
            format!(
                "the database {} has several shards, and would repeat a change of {name} on each",
                name.database
            ),
            "copy into a Distributed table over the shards' tables; `target` in the config names it",
        ));
    }
    match &mut table.existing {
        None => table.replicas = for_new_table(run, name, in_database)?,
        Some(existing) if is_distributed => run.reach_shards(existing)?,
        Some(existing) if existing.engine.is_replicated() => drop(replicas::await_current(clickhouse, name)?),
        Some(existing) if in_database && existing.engine.is_merge_tree() => {
            return Err(problem(
                format!(
                    "{name} is in a Replicated database, but its engine {} keeps other rows on each replica",
                    existing.engine.name
                ),
                format!("DROP TABLE {}; the next copy creates it Replicated", name.sql()),
            ));
        }
        Some(_) => {}
    }
    Ok(table)
}

fn database_shards(clickhouse: &Connection, database: &str) -> Result<usize> {
    let topology = clickhouse.topology()?;
    match (topology.of_database(database), &topology.obstacle) {
        (None, Some(why)) => Err(problem(
            format!("cannot see the replicas of the Replicated database {database}: {why}"),
            "`clickferry doctor` prints the grants that a cluster needs",
        )),
        (cluster, _) => Ok(cluster.map_or(1, Cluster::shards)),
    }
}

fn for_new_table(run: &Target, name: &TableName, in_database: bool) -> Result<Option<Replicas>> {
    let (clickhouse, named) = (&run.clickhouse, run.layout.cluster.as_deref());
    let topology = clickhouse.topology()?;
    let says_yes = |sql: &str| clickhouse.row(sql).is_ok_and(|row| row.get(0) == Some("1"));
    let can_replicate =
        in_database || named.is_some() || (!topology.clusters.is_empty() && has_ddl_queue(clickhouse)?);
    let cluster = if can_replicate { topology.for_new_table(&name.database, named)? } else { None };
    let Some(cluster) = cluster else {
        let may_have_others = !topology.clusters.is_empty()
            || (topology.obstacle.is_some() && says_yes("SELECT zookeeperSessionUptime() > 0"));
        if may_have_others && !in_database {
            console::note(&format!(
                "{name} is created on this server alone; `clickferry doctor` shows what a cluster needs"
            ));
        }
        return Ok(in_database.then(Replicas::default));
    };
    if let [first, ..] = &cluster.down()[..] {
        return Err(problem(
            format!(
                "{name} is to be created on the cluster {}, whose node {first} does not answer",
                cluster.name
            ),
            "bring that node back, or create the table yourself; `clickferry diff` prints its columns",
        ));
    }
    Ok(Some(Replicas {
        on_cluster: cluster.on_cluster(),
        keeper: if cluster.shards() > 1 { ONE_TABLE_ON_ALL_SHARDS } else { &[] },
    }))
}

/// Whether the server has Keeper, and so `ON CLUSTER`. It is taken to have, if the user may not look.
fn has_ddl_queue(clickhouse: &Connection) -> Result<bool> {
    match clickhouse.rows_if_allowed("SELECT 1 FROM system.distributed_ddl_queue LIMIT 1") {
        Err(error) if server_code(&error).is_some() => Ok(false),
        other => other.map(|_| true),
    }
}
