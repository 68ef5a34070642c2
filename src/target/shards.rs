//! Reaching the shards of a Distributed table, so that each can stage and publish its own rows.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::Target;
use super::catalog::Catalog;
use super::connection::Connection;
use super::http::ClickhouseEndpoint;
use super::replicas::{self, Replica};
use super::state::naming;
use super::topology::{Cluster, Node, SERVER_ID};
use crate::problem::{problem, server_code};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{Shards, TableName, TargetColumn, TargetTable};
use crate::schema::clickhouse::types::TargetType;
use crate::source::mysql::endpoint::is_loopback;
use crate::{cancel, console, parallel};

/// A server that stages a part of the rows.
pub struct Shard {
    pub number: u64,
    pub run: Target,
    /// Its local table.
    pub table: TargetTable,
    /// False for a further replica, which gets the rows only because the cluster writes to all.
    pub publishes: bool,
}

/// A connection to each node that we reach, by its id.
type Servers = Arc<HashMap<String, Connection>>;

/// What a run has learnt of its Distributed targets.
#[derive(Default)]
pub struct KnownShards {
    /// For a cluster, and the database of its local tables.
    servers: Mutex<HashMap<(String, String), Servers>>,
    tables: Mutex<HashMap<TableName, Arc<[Shard]>>>,
}

impl Target {
    /// Empty unless [`reach_shards`](Self::reach_shards) has found that each shard can stage its own rows.
    pub fn staging_shards(&self, target: &TargetTable) -> Arc<[Shard]> {
        let known = self.known_shards.tables.lock().unwrap();
        target.on_each_shard().and(known.get(&target.name)).cloned().unwrap_or_default()
    }

    /// Notes in `target` that each shard stages its own rows, or says why not. Fails if a shard could not take its rows.
    pub fn reach_shards(&self, target: &mut TargetTable) -> Result<()> {
        let Some(shards) = target.shards.clone() else { return Ok(()) };
        let found = match self.find_shards(target, &shards)? {
            Ok(found) => found,
            Err(why) => {
                console::note(&format!(
                    "the shards of {} cannot publish their own rows, as {why}",
                    target.name
                ));
                return Ok(());
            }
        };
        let local = found[0].table.clone();
        target.views =
            Vec::from_iter(BTreeSet::from_iter(found.iter().flat_map(|shard| shard.table.views.clone())));
        target.shards =
            Some(Shards { engine: Some(local.engine.clone()), staged_as: Some(local.into()), ..shards });
        self.known_shards.tables.lock().unwrap().insert(target.name.clone(), found.into());
        Ok(())
    }

    fn find_shards(&self, target: &TargetTable, shards: &Shards) -> Result<Result<Vec<Shard>, String>> {
        let (clickhouse, local) = (&self.clickhouse, &shards.local);
        let cluster =
            match Cluster::read(clickhouse, &shards.cluster, &[&local.database, &self.ledger.table.database])
            {
                Err(error) if server_code(&error).is_some() => {
                    return Ok(Err(format!("they cannot be asked ({error:#})")));
                }
                cluster => cluster?.unwrap_or_default(),
            };
        let is_replicated = cluster.answering().any(|node| node.is_replicated(local));
        let by_shard: Vec<&[Node]> = cluster.nodes.chunk_by(|a, b| a.shard == b.shard).collect();
        for nodes in &by_shard {
            let down = nodes.iter().find(|node| node.contents.is_none());
            let has_stand_in = is_replicated
                && cluster.writes_one_replica
                && nodes.iter().any(|node| node.contents.is_some());
            if let Some(node) = down.filter(|_| !has_stand_in) {
                return Err(problem(
                    format!(
                        "shard {} of {} cannot take rows: its node {} does not answer",
                        node.shard,
                        target.name,
                        node.address()
                    ),
                    "bring that node back, then run the same command again",
                ));
            }
        }
        let obstacles = [
            (by_shard.is_empty(), "this server does not list their cluster"),
            (
                by_shard.len() > 1 && clickhouse.server.replicates(&local.database),
                "their Replicated database would repeat each one's statements on all",
            ),
            (!cluster.has_database(&self.ledger.table.database), "not all of them have the work database"),
            (
                clickhouse.holds("TABLE ENGINE", "Distributed") == Some(false),
                "the user may not create Distributed tables",
            ),
            (
                !is_replicated && cluster.writes_one_replica && by_shard.len() < cluster.nodes.len(),
                "their replicas do not have the same rows",
            ),
        ];
        if let Some((_, why)) = obstacles.into_iter().find(|(holds, _)| *holds) {
            return Ok(Err(why.into()));
        }

        let (servers, ours) = (
            self.servers_of(&cluster, &local.database)?,
            clickhouse.row(&format!("SELECT {SERVER_ID}"))?.text(0),
        );
        let lagging: Vec<String> = (Replica::read(clickhouse, &naming(local), true)?.into_iter().flatten())
            .filter_map(|replica| (!replica.is_current()).then_some(replica.server))
            .collect();
        let mut chosen = Vec::new();
        for nodes in by_shard {
            let mut ids: Vec<&String> =
                nodes.iter().filter_map(|node| Some(&node.contents.as_ref()?.server)).collect();
            // A Distributed table prefers its own server, whatever state that is in.
            ids.sort_by_key(|id| (**id != ours, !servers.contains_key(*id), lagging.contains(id)));
            ids.truncate(if cluster.writes_one_replica { 1 } else { usize::MAX });
            for (at, id) in ids.into_iter().enumerate() {
                let Some(server) = servers.get(id) else {
                    return Ok(Err(format!(
                        "clickferry has no URL for shard {}; shard_urls in the config takes them",
                        nodes[0].shard
                    )));
                };
                chosen.push((nodes[0].shard, server, at == 0 || !is_replicated));
            }
        }
        let open = |&(number, server, publishes): &(u64, &Connection, bool)| {
            check_columns(server, target, local)?;
            let catalog = Catalog::read_in(server, &local.database, std::slice::from_ref(&local.table))?;
            if publishes && is_replicated {
                replicas::await_current(server, local)?;
            }
            let table = catalog.table(local).filter(|table| table.engine.is_merge_tree()).cloned();
            Ok(table.map(|table| Shard { number, run: self.on(server.clone()), table, publishes }))
        };
        let found: Option<Vec<Shard>> =
            parallel::map(&chosen, chosen.len(), open).into_iter().collect::<Result<_>>()?;
        Ok(match found {
            None => Err(format!("{local} is not a MergeTree table on all of them")),
            Some(found)
                if target
                    .views
                    .iter()
                    .any(|view| found.iter().all(|shard| !shard.table.views.contains(view))) =>
            {
                Err("a view reads the Distributed table itself".into())
            }
            Some(found) => Ok(found),
        })
    }

    /// Our own server, and those of `shard_urls` or else those that the cluster names, as far as they answer.
    fn servers_of(&self, cluster: &Cluster, database: &str) -> Result<Servers> {
        let (mut known, key) =
            (self.known_shards.servers.lock().unwrap(), (cluster.name.clone(), database.to_owned()));
        if let Some(servers) = known.get(&key) {
            return Ok(servers.clone());
        }
        let others = if self.layout.shard_urls.is_empty() {
            self.advertised(cluster)
        } else {
            self.layout.shard_urls.clone()
        };
        let endpoints: Vec<&ClickhouseEndpoint> =
            [&*self.clickhouse.endpoint].into_iter().chain(&others).collect();
        let open = |endpoint: &&ClickhouseEndpoint| -> Result<(String, Connection)> {
            let mut server = Connection::open(
                &ClickhouseEndpoint { database: database.into(), ..(*endpoint).clone() },
                &self.run,
            )?;
            server.ledger_database.clone_from(&self.clickhouse.ledger_database);
            Ok((server.row(&format!("SELECT {SERVER_ID}"))?.text(0), server))
        };
        let opened = parallel::map(&endpoints, endpoints.len(), open);
        cancel::check()?;
        Ok(known.entry(key).or_insert(Arc::new(opened.into_iter().rev().flatten().collect())).clone())
    }

    /// The other nodes at the addresses that they have for each other, with our user and password. That is tried only
    /// if our URL is such an address itself: through a tunnel or a proxy, theirs could lead anywhere from here.
    fn advertised(&self, cluster: &Cluster) -> Vec<ClickhouseEndpoint> {
        let (clickhouse, ours) = (&self.clickhouse, &self.clickhouse.endpoint);
        let port = format!("getServerPort('{}_port')", ours.url.scheme());
        let is_our_host = |node: &Node| {
            ours.url.host_str().is_some_and(|host| {
                [&node.host, &node.ip].contains(&&host.to_owned())
                    || (is_loopback(host) && is_loopback(&node.ip))
            })
        };
        let Ok(rows) = clickhouse.rows(&format!(
            "SELECT *, {SERVER_ID} FROM {}",
            Cluster::everywhere(&cluster.name, &format!("SELECT {SERVER_ID} AS server, {port} AS port"))
        )) else {
            return Vec::new();
        };
        let node = |row: &crate::row::Row| {
            Some((
                cluster.nodes.get(row.optional::<usize>(0)? - 1)?,
                row.optional::<u16>(2)?,
                row.get(1) == row.get(3),
            ))
        };
        let nodes: Vec<(&Node, u16, bool)> = rows.iter().filter_map(node).collect();
        let is_among_them = nodes.iter().any(|&(node, port, is_ours)| {
            is_ours && is_our_host(node) && ours.url.port_or_known_default() == Some(port)
        });
        let endpoint = |&(node, port, _): &(&Node, u16, bool)| {
            let mut url = ours.url.clone();
            url.set_host(Some(&node.host)).ok().and(url.set_port(Some(port)).ok())?;
            Some(ClickhouseEndpoint { url, ..(**ours).clone() })
        };
        nodes.iter().filter(|(.., is_ours)| is_among_them && !is_ours).filter_map(endpoint).collect()
    }
}

/// Values were checked against the Distributed table's types. A shard would cast them again, unchecked.
pub fn check_columns(server: &Connection, target: &TargetTable, local: &TableName) -> Result<()> {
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
