//! The clusters that our server is part of, and what their other nodes hold.
//!
//! We ask them through our own server, with `clusterAllReplicas`, so one URL is enough.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;

use super::connection::Connection;
use crate::parallel;
use crate::problem::{Problem, problem, server_code};
use crate::row::Row;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName};

/// Tells one server from another. An embedded one has no uuid.
pub const SERVER_ID: &str = "if(empty(serverUUID()), toString(tcpPort()), toString(serverUUID()))";
/// A node that is down is passed over at once, and one that hangs after some seconds.
pub const WITHOUT_THE_DEAD: &str = " SETTINGS skip_unavailable_shards = 1, connections_with_failover_max_tries = 1, \
    handshake_timeout_ms = 3000, receive_timeout = 10";

#[derive(Debug, Clone)]
pub struct Node {
    pub shard: u64,
    pub host: String,
    /// The host's IP address, as our server resolves it.
    pub ip: String,
    /// The native port.
    pub port: u16,
    /// `None` if it did not answer.
    pub contents: Option<Contents>,
}

impl Node {
    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }
}

/// What a server holds in the databases of a run.
#[derive(Debug, Clone, Default)]
pub struct Contents {
    /// See [`SERVER_ID`].
    pub server: String,
    pub databases: BTreeSet<String>,
    pub tables: HashMap<TableName, Home>,
}

/// Where a table's rows live.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Home {
    OneServer,
    /// On all servers whose table has this path in Keeper.
    Replicas(String),
    Shards,
}

#[derive(Debug, Clone, Default)]
pub struct Cluster {
    pub name: String,
    /// Whether it is that of a Replicated database, and not one of `remote_servers`.
    pub is_database: bool,
    /// Whether a Distributed table writes to one replica of each shard, and not to all.
    pub writes_one_replica: bool,
    pub nodes: Vec<Node>,
}

impl Cluster {
    /// A `SELECT` on each node that answers, as a table. `_node` counts the nodes from 1.
    pub fn everywhere(name: &str, select: &str) -> String {
        format!(
            "(SELECT _shard_num AS _node, * FROM clusterAllReplicas({}, view({select})){WITHOUT_THE_DEAD})",
            quote::text(name)
        )
    }

    /// The clusters that meet a condition on `system.clusters`, before their nodes are asked.
    fn list(clickhouse: &Connection, condition: &str) -> Result<Vec<Self>> {
        let rows = clickhouse.rows(&format!(
            "SELECT cluster, database_shard_name != '', internal_replication, shard_num, host_name, host_address, port \
             FROM system.clusters WHERE cluster IN (SELECT cluster FROM system.clusters WHERE {condition}) \
             ORDER BY cluster, shard_num, replica_num"
        ))?;
        let mut clusters = BTreeMap::<String, Self>::new();
        for row in rows {
            let (name, is_database, writes_one_replica) =
                (row.text(0), row.text(1) == "1", row.text(2) == "1");
            let cluster = clusters.entry(name.clone()).or_insert(Self {
                name,
                is_database,
                writes_one_replica,
                nodes: Vec::new(),
            });
            let node = Node {
                shard: row.number(3)?,
                host: row.text(4),
                ip: row.text(5),
                port: row.number(6)?,
                contents: None,
            };
            if cluster.nodes.iter().all(|other| other.address() != node.address()) {
                cluster.nodes.push(node);
            }
        }
        Ok(clusters.into_values().collect())
    }

    /// As it is just now. `name` may be a macro. `None` if there is no such cluster.
    pub fn read(clickhouse: &Connection, name: &str, databases: &[&str]) -> Result<Option<Self>> {
        let name = match name.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            Some(inner) => format!("getMacro({})", quote::text(inner)),
            None => quote::text(name),
        };
        Self::list(clickhouse, &format!("cluster = {name}"))?
            .pop()
            .map(|cluster| cluster.asked(clickhouse, databases))
            .transpose()
    }

    fn asked(mut self, clickhouse: &Connection, databases: &[&str]) -> Result<Self> {
        let databases = quote::list(databases);
        let select = format!(
            "SELECT 1 AS kind, '' AS db, '' AS object, {SERVER_ID} AS detail \
             UNION ALL SELECT 2, name, '', '' FROM system.databases WHERE name IN ({databases}) \
             UNION ALL SELECT 3, database, name, engine FROM system.tables WHERE database IN ({databases}) \
             AND NOT match(name, '^{OWN_PREFIX}[0-9a-f]+_') \
             UNION ALL SELECT 4, database, table, zookeeper_path FROM system.replicas WHERE database IN ({databases})"
        );
        for row in clickhouse
            .rows(&format!("SELECT * FROM {} ORDER BY kind", Self::everywhere(&self.name, &select)))?
        {
            let Some(node) = self.nodes.get_mut(row.number::<usize>(0)? - 1) else { continue };
            node.contents.get_or_insert_default().add(&row);
        }
        Ok(self)
    }

    pub fn answering(&self) -> impl Iterator<Item = &Contents> {
        self.nodes.iter().filter_map(|node| node.contents.as_ref())
    }

    /// The addresses of the nodes that did not answer.
    pub fn down(&self) -> Vec<String> {
        self.nodes.iter().filter(|node| node.contents.is_none()).map(Node::address).collect()
    }

    pub fn shards(&self) -> usize {
        BTreeSet::from_iter(self.nodes.iter().map(|node| node.shard)).len()
    }

    pub fn has_database(&self, database: &str) -> bool {
        self.answering().all(|node| node.databases.contains(database))
    }

    /// What sends a statement to all nodes, with a space before it. A Replicated database does that by itself.
    pub fn on_cluster(&self) -> String {
        if self.is_database { String::new() } else { format!(" ON CLUSTER {}", quote::name(&self.name)) }
    }
}

impl Contents {
    pub fn is_replicated(&self, table: &TableName) -> bool {
        matches!(self.tables.get(table), Some(Home::Replicas(_)))
    }

    fn add(&mut self, row: &Row) {
        let (name, detail) = (TableName::new(row.text(2), row.text(3)), row.text(4));
        match row.get(1) {
            Some("1") => self.server = detail,
            Some("2") => drop(self.databases.insert(name.database)),
            Some("3") if detail == "Distributed" => drop(self.tables.insert(name, Home::Shards)),
            Some("3") => drop(self.tables.insert(name, Home::OneServer)),
            _ => drop(self.tables.insert(name, Home::Replicas(detail))),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Topology {
    /// What our own server holds. Empty without a cluster.
    pub here: Contents,
    /// Those of our server and at least one other. The largest is first.
    pub clusters: Vec<Cluster>,
    /// Why a cluster could not be asked, such as a missing grant.
    pub obstacle: Option<String>,
}

impl Topology {
    /// `databases` are those of the run.
    pub fn read(clickhouse: &Connection, databases: &[&str]) -> Result<Self> {
        let mut topology = Self::default();
        let ours = format!("is_local OR cluster IN ({})", quote::list(databases));
        let listed = topology.unless_rejected(Cluster::list(clickhouse, &ours))?.unwrap_or_default();
        let is_wanted = |cluster: &Cluster| {
            cluster.nodes.len() > 1 && (!cluster.is_database || databases.contains(&&*cluster.name))
        };
        let listed: Vec<Cluster> = listed.into_iter().filter(is_wanted).collect();
        if listed.is_empty() {
            return Ok(topology);
        }
        let (id, asked) = parallel::both(
            || clickhouse.row(&format!("SELECT {SERVER_ID}")),
            || parallel::map(&listed, listed.len(), |cluster| cluster.clone().asked(clickhouse, databases)),
        );
        let id = id?.text(0);
        for cluster in asked {
            let Some(cluster) = topology.unless_rejected(cluster)? else { continue };
            let Some(here) = cluster.answering().find(|node| node.server == id).cloned() else { continue };
            // One server can stand in a cluster under several addresses.
            if cluster.nodes.iter().any(|node| node.contents.as_ref().is_none_or(|other| other.server != id))
            {
                topology.here = here;
                topology.clusters.push(cluster);
            }
        }
        topology.clusters.sort_by_key(|cluster| std::cmp::Reverse(cluster.nodes.len()));
        Ok(topology)
    }

    fn unless_rejected<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if server_code(&error).is_some() => {
                self.obstacle.get_or_insert(format!("{error:#}"));
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// The replicas of a Replicated database.
    pub fn of_database(&self, database: &str) -> Option<&Cluster> {
        self.clusters.iter().find(|cluster| cluster.is_database && cluster.name == database)
    }

    fn contents(&self, server: &str) -> Option<&Contents> {
        self.clusters.iter().flat_map(Cluster::answering).find(|node| node.server == server)
    }

    /// Whether a table of this name on that server holds, or may hold, the rows of ours.
    pub fn shares(&self, table: &TableName, server: &str) -> bool {
        match self.here.tables.get(table) {
            Some(Home::OneServer) if !table.table.starts_with(OWN_PREFIX) => server == self.here.server,
            Some(ours @ Home::Replicas(_)) => self
                .contents(server)
                .and_then(|node| node.tables.get(table))
                .is_none_or(|theirs| theirs == ours),
            _ => true,
        }
    }

    /// The nodes of a cluster that hold a replica of our table.
    pub fn replicas<'c>(
        &self,
        cluster: &'c Cluster,
        table: &TableName,
    ) -> impl Iterator<Item = &'c Contents> {
        let (ours, table) = (self.here.tables.get(table).cloned(), table.clone());
        cluster.answering().filter(move |node| {
            matches!(ours, Some(Home::Replicas(_))) && node.tables.get(&table) == ours.as_ref()
        })
    }

    /// The cluster on which a missing table of this database is to be created. `None` for our server alone.
    /// `named` is the operator's choice.
    pub fn for_new_table(&self, database: &str, named: Option<&str>) -> Result<Option<&Cluster>> {
        let mut fitting: Vec<&Cluster> = self
            .clusters
            .iter()
            .filter(|cluster| !cluster.is_database && cluster.has_database(database))
            .collect();
        let names = |clusters: &[&Cluster]| {
            clusters.iter().map(|cluster| &*cluster.name).collect::<Vec<_>>().join(", ")
        };
        let all = names(&fitting);
        fitting.retain(|cluster| named.is_none_or(|named| named == cluster.name));
        // Of several names for the same servers, any will do.
        let servers = |cluster: &Cluster| BTreeSet::from_iter(cluster.nodes.iter().map(Node::address));
        let is_ambiguous = fitting.iter().any(|cluster| servers(cluster) != servers(fitting[0]));
        match (self.of_database(database), named, fitting.first()) {
            (Some(cluster), ..) => Ok(Some(cluster)),
            (_, Some(named), None) => Err(problem(
                format!(
                    "this server is in no cluster `{named}` whose nodes all have the database {database}"
                ),
                match (&self.obstacle, all.is_empty()) {
                    (Some(why), _) => {
                        format!("`clickferry doctor` shows the grants that a cluster needs ({why})")
                    }
                    (None, true) => "create the database on every node, or name no cluster".into(),
                    (None, false) => format!("choose from: {all}"),
                },
            )),
            _ if is_ambiguous => Err(problem(
                format!("a new table in {database} could be replicated on any of the clusters {all}"),
                "name one with --cluster, or as `cluster` under [clickhouse] in the config",
            )),
            (.., cluster) => Ok(cluster.copied()),
        }
    }
}

/// Refuses a URL whose requests reach one server now and another then. A run's working tables are on one.
pub fn require_one_server(clickhouse: &Connection) -> Result<()> {
    // The replicas of a Cloud service share their tables.
    if clickhouse.server.is_cloud {
        return Ok(());
    }
    // They go side by side, on a connection each, so that any balancer has cause to spread them.
    let probes = vec![(); if clickhouse.server.is_clustered { 8 } else { 4 }];
    let sql = format!("SELECT {SERVER_ID}, concat(hostName(), ':', toString(tcpPort()))");
    let mut servers = BTreeMap::new();
    for answer in parallel::map(&probes, probes.len(), |()| clickhouse.row(&sql)) {
        match answer {
            Err(error) if server_code(&error).is_some() => return Ok(()),
            answer => drop(answer.map(|row| servers.insert(row.text(0), row.text(1)))?),
        }
    }
    if servers.len() < 2 {
        return Ok(());
    }
    let (address, servers) =
        (clickhouse.endpoint.address(), Vec::from_iter(servers.into_values()).join(", "));
    Err(Problem::new(
        format!("{address} is a load balancer: its requests reach several ClickHouse servers ({servers}), and a run's working tables are on one"),
        "put one server's own address in the URL, or have the balancer keep a client on one server; any replica will do",
    )
    .into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(shard: u64, id: &str, home: Home) -> Node {
        let tables = [(TableName::new("app", "t"), home)].into();
        let contents = Contents { server: id.into(), databases: ["app".into()].into(), tables };
        Node { shard, host: id.into(), ip: String::new(), port: 9000, contents: Some(contents) }
    }

    fn topology(clusters: &[(&str, &[Node])]) -> Topology {
        let cluster = |(name, nodes): &(&str, &[Node])| Cluster {
            name: (*name).into(),
            nodes: nodes.to_vec(),
            ..Cluster::default()
        };
        Topology {
            here: clusters[0].1[0].contents.clone().unwrap(),
            clusters: clusters.iter().map(cluster).collect(),
            obstacle: None,
        }
    }

    #[test]
    fn a_table_is_shared_with_its_replicas_and_with_no_other_shard() {
        let (table, path) = (TableName::new("app", "t"), |path: &str| Home::Replicas(path.into()));
        let replicated = topology(&[(
            "c",
            &[node(1, "a", path("/1")), node(1, "b", path("/1")), node(2, "c", path("/2"))],
        )]);
        assert_eq!(
            ["a", "b", "c", "unknown"].map(|server| replicated.shares(&table, server)),
            [true, true, false, true]
        );
        let plain = topology(&[("c", &[node(1, "a", Home::OneServer), node(1, "b", Home::OneServer)])]);
        assert_eq!(["a", "b", "unknown"].map(|server| plain.shares(&table, server)), [true, false, false]);
    }

    #[test]
    fn a_cluster_is_asked_for_only_where_the_choice_matters() {
        let nodes = ["a", "b", "c"].map(|id| node(1, id, Home::Shards));
        let chosen = |topology: &Topology, named| {
            topology.for_new_table("app", named).map(|found| found.map(|cluster| cluster.name.clone())).ok()
        };
        assert_eq!(chosen(&topology(&[("x", &nodes), ("alias", &nodes)]), None), Some(Some("x".into())));
        let two = topology(&[("x", &nodes), ("y", &nodes[..2])]);
        assert_eq!(
            [None, Some("y"), Some("z")].map(|named| chosen(&two, named)),
            [None, Some(Some("y".into())), None]
        );
        assert!(two.for_new_table("local", None).unwrap().is_none());
    }
}
