//! The delete of the delete-then-insert step, which may have to reach several servers.

use std::collections::HashMap;

use anyhow::Result;

use super::Target;
use super::connection::Connection;
use super::lock::Hold;
use super::mutations::{self, await_delete};
use crate::console::{number, rows};
use crate::problem::{Problem, problem, server_code};
use crate::publish::{Publication, delete_insert};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{Shards, TableName, TargetColumn, TargetTable};
use crate::schema::clickhouse::types::TargetType;

/// The wait for a mutation has ended early, as for a replica that is down. The count that follows tells more.
const UNFINISHED: u32 = 341;
const DELETES: usize = 3;
pub const STOP_OTHER_WRITERS: &str = "stop whatever else writes or deletes these rows, or hides them from this user, and run the same command again";
/// No Keeper, no `distributed_ddl`, or `allow_distributed_ddl = 0`.
const NO_ON_CLUSTER: [u32; 3] = [139, 225, 392];

/// Connections to the shards that the config lists, if it lists any and the target has shards.
pub struct ShardLinks(pub Vec<Connection>);

impl ShardLinks {
    /// Fails unless they hold the whole scope between them, in columns like the target's.
    pub fn open(run: &Target, target: &TargetTable, scope: &str) -> Result<Self> {
        let Some(shards) = &target.shards else { return Ok(Self(Vec::new())) };
        let open = |endpoint| Connection::open(endpoint, &run.run);
        let links: Vec<Connection> = run.shards.iter().map(open).collect::<Result<_>>()?;
        for server in links.iter().chain([&run.clickhouse]) {
            check_columns(server, target, &shards.local)?;
        }
        if links.is_empty() {
            return Ok(Self(links));
        }
        let in_all = run.clickhouse.count(&format!("{} WHERE {scope}", target.name.sql()))?;
        let on_shards = held(&links, shards, scope)?;
        if on_shards < in_all {
            return Err(problem(
                format!(
                    "the servers in shard_urls hold {} of the {} to replace in {}",
                    number(on_shards),
                    rows(in_all),
                    target.name
                ),
                format!("list one URL for every shard of the cluster `{}`", shards.cluster),
            ));
        }
        Ok(Self(links))
    }

    /// Returns once the old rows are gone. A delete can be killed or lost, so a count must show it.
    pub fn delete(&self, clickhouse: &Connection, publication: &Publication) -> Result<()> {
        let target = &publication.target;
        let count = || clickhouse.count(&format!("{} WHERE {}", target.name.sql(), publication.scope));
        let before = count()?;
        let mut left = before;
        for _ in 0..DELETES {
            self.delete_once(clickhouse, publication)?;
            left = count()?;
            if left == 0 {
                return Ok(());
            }
        }
        // Fewer rows than before are a steady writer's new ones. The count after the insert reports them.
        if left < before {
            return Ok(());
        }
        let cause = format!("after {DELETES} deletes, {} still has {} in the scope", target.name, rows(left));
        Err(problem(cause, STOP_OTHER_WRITERS))
    }

    fn delete_once(&self, clickhouse: &Connection, publication: &Publication) -> Result<()> {
        let Publication { target, prefix, .. } = publication;
        let delete = |sign_of_life| delete_insert::delete(publication, sign_of_life);
        if !target.is_clustered() {
            mutations::send(prefix, || clickhouse.request(delete(None)))?;
            return await_delete(clickhouse, prefix, &target.name);
        }
        let awaited = || clickhouse.request(delete(None)).setting("mutations_sync", 2);
        if target.shards.is_none() {
            return despite_inactive_replicas(mutations::send(prefix, awaited));
        }
        // Shards cannot look at staging, so that is done here, and they look at a sign of life.
        let check_staging = || clickhouse.execute(&publication.guard());
        for shard in &self.0 {
            let alive = Hold::sign_of_life(shard, &prefix.run)?;
            check_staging()?;
            let sql = delete_insert::delete(publication, Some(&alive.id));
            despite_inactive_replicas(mutations::send(prefix, || {
                shard.request(&sql).setting("mutations_sync", 2)
            }))?;
        }
        if !self.0.is_empty() {
            return Ok(());
        }
        check_staging()?;
        let on_cluster = || {
            awaited()
                .setting("distributed_ddl_output_mode", "throw_only_active")
                .setting("distributed_ddl_task_timeout", 6 * 3600)
        };
        despite_inactive_replicas(mutations::send(prefix, on_cluster)).map_err(|error| {
            match server_code(&error) {
                Some(code) if NO_ON_CLUSTER.contains(&code) => error.context(Problem::new(
                    "this cluster takes no ON CLUSTER statement",
                    "list each shard's HTTP URL in shard_urls, under [clickhouse] in the config",
                )),
                _ => error,
            }
        })
    }
}

fn despite_inactive_replicas(deleted: Result<()>) -> Result<()> {
    match deleted {
        Err(error) if server_code(&error) == Some(UNFINISHED) => Ok(()),
        other => other,
    }
}

/// Values were checked against the Distributed table's types. A shard would cast them again, unchecked.
fn check_columns(server: &Connection, target: &TargetTable, local: &TableName) -> Result<()> {
    let columns = server.rows(&format!(
        "SELECT name, type FROM system.columns WHERE database = {} AND table = {}",
        quote::text(&local.database),
        quote::text(&local.table)
    ))?;
    let is_there = |column: &&TargetColumn| {
        let found =
            columns.iter().find(|row| row.text(0) == column.name).map(|row| TargetType::parse(&row.text(1)));
        found.is_some_and(|found| found.inner == column.kind.inner && found.nullable >= column.kind.nullable)
    };
    match target.columns.iter().filter(|column| column.is_stored()).find(|column| !is_there(column)) {
        Some(column) if !columns.is_empty() => Err(problem(
            format!(
                "{local} at {} has no column {} {}, as {} has",
                server.endpoint.address(),
                column.name,
                column.kind,
                target.name
            ),
            "give the Distributed table and its shards the same columns",
        )),
        _ => Ok(()),
    }
}

/// The scope's rows on these servers. One that is listed twice counts once.
fn held(links: &[Connection], shards: &Shards, scope: &str) -> Result<u64> {
    let local = &shards.local;
    let sql = format!(
        "SELECT toString((serverUUID(), hostName(), (SELECT any(uuid) FROM system.tables WHERE database = {} AND name = {}))), \
         count() FROM {} WHERE {scope}",
        quote::text(&local.database),
        quote::text(&local.table),
        local.sql()
    );
    let count = |link: &Connection| link.row(&sql).and_then(|row| Ok((row.text(0), row.number::<u64>(1)?)));
    Ok(links.iter().map(count).collect::<Result<HashMap<_, _>>>()?.values().sum())
}
