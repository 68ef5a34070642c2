//! Rewriting one table without a tenant's rows, on every server that has it, and checking that on each.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::tables::Holding;
use crate::console::rows;
use crate::plan::work_tables::WorkTablePrefix;
use crate::problem::problem;
use crate::schema::clickhouse::quote;
use crate::target::Target;
use crate::target::connection::Connection;
use crate::target::mutations::{self, MUTATION_MARK, Wait};
use crate::target::replicas::Replica;
use crate::target::state::naming;
use crate::target::topology::{Cluster, Home, WITHOUT_THE_DEAD};

const WITH_MASKED: &str = "apply_deleted_mask = 0";

pub fn count(clickhouse: &Connection, holding: &Holding) -> Result<u64> {
    clickhouse.count(&format!(
        "{} WHERE {} SETTINGS {WITH_MASKED}",
        holding.table.name.sql(),
        holding.condition()
    ))
}

/// The cluster with the table's other servers, as it is just now.
fn cluster_of(clickhouse: &Connection, holding: &Holding) -> Result<Option<Cluster>> {
    match (&holding.table.shards, clickhouse.neighbours()?) {
        (Some(shards), _) => Cluster::read(clickhouse, &shards.cluster, &[&shards.local.database]),
        (None, topology) => Ok(topology.map(|topology| topology.clusters[0].clone())),
    }
}

/// Each server that answers and has rows of the tenants, with their number.
fn holders(
    clickhouse: &Connection,
    holding: &Holding,
    cluster: Option<&Cluster>,
) -> Result<Vec<(String, u64)>> {
    let (stored, condition) = (holding.stored().sql(), holding.condition());
    let Some(cluster) = cluster else {
        return Ok(Vec::from_iter(
            Some(("this server".into(), count(clickhouse, holding)?)).filter(|(_, rows)| *rows > 0),
        ));
    };
    let found = clickhouse.rows(&format!(
        "SELECT _shard_num, count() FROM clusterAllReplicas({}, {stored}) WHERE {condition} GROUP BY 1 ORDER BY 1{WITHOUT_THE_DEAD}, {WITH_MASKED}",
        quote::text(&cluster.name)
    ))?;
    found
        .iter()
        .map(|row| Ok((cluster.nodes[row.number::<usize>(0)? - 1].address(), row.number(1)?)))
        .collect()
}

/// Returns once no server that answers has a row of the tenants.
pub fn remove(run: &Target, holding: &Holding) -> Result<()> {
    const STANDSTILL: Duration = Duration::from_secs(10);
    let (clickhouse, stored) = (&run.clickhouse, holding.stored());
    let cluster = cluster_of(clickhouse, holding)?;
    // A replica that is down may have rows that the others lack.
    if holders(clickhouse, holding, cluster.as_ref())?.is_empty() && !holding.table.storage().is_replicated()
    {
        return Ok(());
    }
    delete(run, holding)?;
    let merges = clickhouse.everywhere(&format!("SELECT 1 FROM system.merges WHERE {}", naming(stored)))?;
    let (mut wait, mut moved, mut last) = (Wait::new(), Instant::now(), Vec::new());
    loop {
        mutations::await_own_mutations(clickhouse, stored)?;
        let left = holders(clickhouse, holding, cluster.as_ref())?;
        if left.is_empty() {
            return Ok(());
        }
        let described: Vec<String> =
            left.iter().map(|(server, count)| format!("{server} still has {}", rows(*count))).collect();
        if left != last
            || clickhouse
                .rows_if_allowed(&format!("SELECT 1 FROM {merges}"))?
                .is_some_and(|running| !running.is_empty())
        {
            (moved, last) = (Instant::now(), left);
        }
        if moved.elapsed() > STANDSTILL {
            let cause = format!(
                "{}; stop what writes them, let that server catch up, or purge through it",
                described.join(", and ")
            );
            return Err(problem(cause, "run the same command again"));
        }
        wait.pause(|| format!("waiting for the delete from {stored}: {}", described.join(", and ")))?;
    }
}

/// A DELETE passes over rows that are masked already, so the masks are applied too.
fn delete(run: &Target, holding: &Holding) -> Result<()> {
    let (clickhouse, stored, mut table) = (&run.clickhouse, holding.stored(), holding.table.clone());
    let prefix = WorkTablePrefix::new(&run.work_database, stored, &[], &run.run);
    let masks = if table.engine.name == "Memory" { "" } else { ", APPLY DELETED MASK" };
    let send = |server: &Connection, on_cluster: &str| {
        let sql = format!(
            "ALTER TABLE {}{on_cluster} DELETE WHERE {} AND ignore('{MUTATION_MARK}') = 0{masks}",
            stored.sql(),
            holding.condition()
        );
        mutations::send(&prefix, || server.request(&sql))
    };
    run.reach_shards(&mut table)?;
    match (&table.shards, &run.staging_shards(&table)[..]) {
        (Some(shards), []) if !clickhouse.server.replicates(&stored.database) => {
            send(clickhouse, &format!(" ON CLUSTER {}", quote::name(&shards.cluster)))
        }
        (_, []) => send(clickhouse, ""),
        (_, shards) => shards
            .iter()
            .filter(|shard| shard.publishes)
            .try_for_each(|shard| send(&shard.run.clickhouse, "")),
    }
}

/// Where the table may have rows that can be neither counted nor removed just now.
pub fn beyond_reach(clickhouse: &Connection, holding: &Holding) -> Result<Option<String>> {
    let (stored, cluster) = (holding.stored(), cluster_of(clickhouse, holding)?);
    let on_all = |select: String| {
        cluster.as_ref().map_or(format!("({select})"), |cluster| Cluster::everywhere(&cluster.name, &select))
    };
    let detached = on_all(format!("SELECT name FROM system.detached_parts WHERE {}", naming(stored)));
    match clickhouse.rows_if_allowed(&format!("SELECT name FROM {detached}"))? {
        None => {
            return Ok(Some(
                "the user may not read system.detached_parts, so detached parts cannot be ruled out".into(),
            ));
        }
        Some(parts) if !parts.is_empty() => {
            return Ok(Some(format!(
                "it has detached parts, such as {}, which cannot be searched; attach or drop them",
                parts[0].text(0)
            )));
        }
        Some(_) => {}
    }
    let unanswered = match (&cluster, &holding.table.shards) {
        (Some(cluster), Some(_)) => cluster.down(),
        _ if holding.table.engine.is_replicated() && !clickhouse.server.is_cloud => {
            let Some(ours) = Replica::ours(clickhouse, stored)? else {
                return Ok(Some(
                    "the user may not read system.replicas, so its other replicas cannot be checked".into(),
                ));
            };
            let is_replica = |home: &Home| *home == Home::Replicas(ours.path.clone());
            let asked = cluster
                .iter()
                .flat_map(Cluster::answering)
                .filter(|node| node.tables.get(stored).is_some_and(is_replica))
                .count();
            let unasked = ours.all.len().saturating_sub(asked.max(1));
            let down: Vec<String> = ours.down().into_iter().map(Into::into).collect();
            if unasked > down.len() { vec![format!("{unasked} of its replicas")] } else { down }
        }
        _ => Vec::new(),
    };
    Ok((!unanswered.is_empty()).then(|| {
        format!(
            "{} could not be asked; a replica applies the delete once it is back, so purge again then",
            unanswered.join(" and ")
        )
    }))
}
