//! The delete of the delete-then-insert step, which may have to reach several servers.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Target;
use super::connection::Connection;
use super::lock::Hold;
use super::mutations::{self, Wait, await_delete};
use super::shards::check_columns;
use super::state::naming;
use crate::console::{number, rows};
use crate::problem::{Problem, problem, server_code};
use crate::publish::delete_insert::{self, Reach};
use crate::publish::{Attempt, Publication};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{Shards, TargetTable};

const DELETES: usize = 3;
pub const STOP_OTHER_WRITERS: &str = "stop whatever else writes or deletes these rows, or hides them from this user, and run the same command again";
/// No Keeper, no `distributed_ddl`, or `allow_distributed_ddl = 0`.
const NO_ON_CLUSTER: [u32; 3] = [139, 225, 392];

/// Connections to the shards that the config lists, if it lists any and the target has shards.
pub struct Deleter(pub Vec<Connection>);

impl Deleter {
    /// Fails unless they hold the whole scope between them, in columns like the target's.
    pub fn open(run: &Target, target: &TargetTable, scope: &str) -> Result<Self> {
        let Some(shards) = &target.shards else { return Ok(Self(Vec::new())) };
        let open = |endpoint| Connection::open(endpoint, &run.run);
        let links: Vec<Connection> = run.layout.shard_urls.iter().map(open).collect::<Result<_>>()?;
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
    pub fn delete(&self, clickhouse: &Connection, attempt: &Attempt) -> Result<()> {
        let Publication { target, scope, .. } = &attempt.publication;
        let count = || clickhouse.count(&format!("{} WHERE {scope}", target.name.sql()));
        let before = count()?;
        let mut left = before;
        for _ in 0..DELETES {
            self.queue(clickhouse, attempt)?;
            left = self.await_end(clickhouse, &attempt.publication, &count)?;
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

    /// No statement waits for its mutation: with a replica down, that would hold up all of the cluster's DDL.
    fn queue(&self, clickhouse: &Connection, attempt: &Attempt) -> Result<()> {
        let (publication, sql) = (&attempt.publication, delete_insert::delete(attempt));
        let send = |server: &Connection| mutations::send(&publication.prefix, || server.request(&sql));
        if publication.target.shards.is_none() {
            return send(clickhouse);
        }
        // Shards cannot look at staging, so that is done here.
        let check_staging = || clickhouse.execute(&publication.guard());
        if attempt.reach == Reach::Directly {
            return self.0.iter().try_for_each(|shard| {
                let _alive = Hold::sign_of_life(shard, &clickhouse.run)?;
                check_staging().and_then(|()| send(shard))
            });
        }
        check_staging()?;
        send(clickhouse).map_err(|error| match server_code(&error) {
            Some(code) if NO_ON_CLUSTER.contains(&code) => error.context(Problem::new(
                "this cluster takes no ON CLUSTER statement",
                "list each shard's HTTP URL in shard_urls, under [clickhouse] in the config",
            )),
            _ => error,
        })
    }

    /// Gives the rows that are left. A Replicated table lists a mutation only after a moment, and other servers' may
    /// not be visible to us at all. So in a cluster the count is watched too.
    fn await_end(
        &self,
        clickhouse: &Connection,
        publication: &Publication,
        count: &dyn Fn() -> Result<u64>,
    ) -> Result<u64> {
        const LISTED_BY_THEN: Duration = Duration::from_secs(2);
        const UNSEEN_BY_THEN: Duration = Duration::from_secs(600);
        let Publication { target, prefix, .. } = publication;
        let stored = target.shards.as_ref().map_or(&target.name, |shards| &shards.local);
        let is_blind = target.shards.is_some() && self.0.is_empty() && clickhouse.neighbours()?.is_none();
        let (mut wait, mut moved, mut last) = (Wait::new(), Instant::now(), u64::MAX);
        let select = format!(
            "SELECT 1 FROM system.mutations WHERE {} AND NOT is_done AND {}",
            naming(stored),
            mutations::of_scope(prefix)
        );
        loop {
            self.0.iter().chain([clickhouse]).try_for_each(|server| await_delete(server, prefix, stored))?;
            let left = count()?;
            let is_running = left > 0
                && target.shards.is_some()
                && clickhouse.count(&clickhouse.everywhere(&select)?)? > 0;
            if is_running || left < last {
                (moved, last) = (Instant::now(), left);
            }
            if left == 0
                || !target.is_clustered()
                || moved.elapsed() > if is_blind { UNSEEN_BY_THEN } else { LISTED_BY_THEN }
            {
                return Ok(left);
            }
            wait.pause(|| format!("waiting for the delete from {stored} on other servers; it needs their merges to be running"))?;
        }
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
