//! What a connection knows of the servers beside its own, and how it asks all of them at once.

use std::sync::Arc;

use anyhow::Result;

use super::connection::{CLOUD_CLUSTER, Connection};
use super::topology::{Cluster, SERVER_ID, Topology};

impl Connection {
    pub fn topology(&self) -> Result<Arc<Topology>> {
        let known = self.topology.lock().unwrap().clone();
        known.map_or_else(|| self.refresh_topology(), Ok)
    }

    /// Asks anew, as after a table was created.
    pub fn refresh_topology(&self) -> Result<Arc<Topology>> {
        let databases = [&*self.endpoint.database, &self.ledger_database];
        let fresh =
            if self.server.is_cloud { Topology::default() } else { Topology::read(self, &databases)? };
        Ok(self.topology.lock().unwrap().insert(fresh.into()).clone())
    }

    /// The topology, if the run has to do with other servers.
    pub fn neighbours(&self) -> Result<Option<Arc<Topology>>> {
        let is_known = self.topology.lock().unwrap().is_some();
        let topology = (is_known || self.server.is_clustered).then(|| self.topology()).transpose()?;
        Ok(topology.filter(|topology| !topology.clusters.is_empty()))
    }

    /// A `SELECT` on every server that may hold the run's tables, as a table.
    pub fn everywhere(&self, select: &str) -> Result<String> {
        Ok(match self.neighbours()? {
            _ if self.server.is_cloud => Cluster::everywhere(CLOUD_CLUSTER, select),
            Some(topology) => Cluster::everywhere(&topology.clusters[0].name, select),
            None => format!("(SELECT 1 AS _node, * FROM ({select}))"),
        })
    }

    /// The running statements of all those servers, as a table.
    pub fn processes(&self) -> Result<String> {
        let is_alone = !self.server.is_cloud && self.neighbours()?.is_none();
        let server = if is_alone { "''" } else { SERVER_ID };
        let select = format!(
            "SELECT query_id, query, elapsed, is_cancelled, {server} AS server FROM system.processes"
        );
        if is_alone { Ok(format!("({select})")) } else { self.everywhere(&select) }
    }

    /// A query that fails unless this run still holds a lock. With it, a dead run's statement cannot act late,
    /// even though the next run has come through another server and knows nothing of its tables.
    pub fn sign_of_life(&self) -> String {
        format!(
            "SELECT throwIf(count() = 0, 'this run has gone') FROM {} WHERE startsWith(query_id, '{}hold-')",
            self.own("processes"),
            self.prefix
        )
    }

    /// A system table of whichever server has run our statements.
    pub fn own(&self, table: &str) -> String {
        match self.server.is_cloud {
            true => Cluster::everywhere(CLOUD_CLUSTER, &format!("SELECT * FROM system.{table}")),
            false => format!("system.{table}"),
        }
    }
}
