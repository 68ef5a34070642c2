//! ClickHouse: its types and catalog, and how statements and rows reach it.

pub mod catalog;
pub mod connection;
pub mod deletes;
pub mod history;
pub mod http;
pub mod keeper_turn;
pub mod ledger;
pub mod lock;
pub mod lookups;
pub mod lost_answer;
pub mod mutations;
pub mod native;
mod neighbours;
pub mod relay;
pub mod replicas;
pub mod settings;
pub mod shards;
pub mod shared_ledger;
pub mod state;
pub mod survey;
pub mod topology;
pub mod upload;

use std::time::Duration;

use anyhow::Result;

use self::catalog::Catalog;
use self::connection::{ACCESS_DENIED, Connection};
use self::http::ClickhouseEndpoint;
use self::ledger::Ledger;
use self::shards::KnownShards;
use crate::plan::options::TableOptions;
use crate::problem::{problem, server_code};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{ClickhouseServer, OWN_PREFIX, TableName};

/// What the operator has said about where things are in ClickHouse.
#[derive(Debug, Clone, Default)]
pub struct Layout {
    pub work_database: Option<String>,
    /// For a table that is to be created.
    pub cluster: Option<String>,
    /// The servers of a Distributed table's shards.
    pub shard_urls: Vec<ClickhouseEndpoint>,
}

impl Layout {
    /// The database of the ledger, and that of the working tables. A Replicated database would repeat
    /// their statements on every replica and wait for all, so they get one of their own on our server.
    pub fn databases(&self, endpoint: &ClickhouseEndpoint, server: &ClickhouseServer) -> [String; 2] {
        let named = self.work_database.as_ref().unwrap_or(&endpoint.database);
        [named.clone(), if server.replicates(named) { format!("{OWN_PREFIX}{named}") } else { named.clone() }]
    }
}

/// ClickHouse, as one run sees it.
pub struct Target {
    pub clickhouse: Connection,
    pub layout: Layout,
    /// Where the working tables are.
    pub work_database: String,
    pub ledger: Ledger,
    known_shards: KnownShards,
    /// Names this run in working tables, query ids and the ledger.
    pub run: String,
    /// `user@host (pid 123)`
    pub who: String,
}

impl Target {
    pub fn open(endpoint: &ClickhouseEndpoint, layout: &Layout) -> Result<Self> {
        let run = new_run_id();
        let mut clickhouse = Connection::open(endpoint, &run)?;
        let [ledger_database, work_database] = layout.databases(endpoint, &clickhouse.server);
        clickhouse.ledger_database = ledger_database;
        let (user, host) = (whoami::username().unwrap_or_default(), whoami::hostname().unwrap_or_default());
        Ok(Self {
            ledger: Ledger::new(&clickhouse, &clickhouse.ledger_database),
            clickhouse,
            layout: layout.clone(),
            work_database,
            known_shards: KnownShards::default(),
            run,
            who: format!("{user}@{host} (pid {})", std::process::id()),
        })
    }

    /// The same run on another server.
    pub fn on(&self, clickhouse: Connection) -> Self {
        Self {
            ledger: Ledger::new(&clickhouse, &self.ledger.table.database),
            clickhouse,
            layout: Layout::default(),
            work_database: self.work_database.clone(),
            known_shards: KnownShards::default(),
            run: self.run.clone(),
            who: self.who.clone(),
        }
    }

    /// Whether the work database is one that we make ourselves.
    pub fn has_own_work_database(&self) -> bool {
        self.work_database != self.ledger.table.database
    }

    /// Makes the work database if that is ours to do, and has the ledger reach all replicas.
    pub fn prepare_to_write(&self) -> Result<()> {
        let (clickhouse, database) = (&self.clickhouse, quote::name(&self.work_database));
        if self.has_own_work_database() && !clickhouse.server.databases.contains_key(&self.work_database) {
            match clickhouse.execute(&format!("CREATE DATABASE IF NOT EXISTS {database} ENGINE = Atomic")) {
                Err(error) if server_code(&error) == Some(ACCESS_DENIED) => {
                    let (replicated, user) =
                        (&self.ledger.table.database, quote::name(&clickhouse.endpoint.user));
                    return Err(problem(
                        format!(
                            "{replicated} is a Replicated database, so working tables need another, which {user} may not create"
                        ),
                        format!(
                            "GRANT CREATE DATABASE, SELECT, INSERT, ALTER DELETE, CREATE TABLE, DROP TABLE ON {database}.* TO {user}"
                        ),
                    ));
                }
                other => other?,
            }
        }
        shared_ledger::share(self)
    }

    /// Where a source table goes.
    pub fn table_for(&self, source: &str, options: &TableOptions) -> TableName {
        TableName::new(&self.clickhouse.endpoint.database, options.target.as_deref().unwrap_or(source))
    }

    pub fn catalog(&self, targets: &[TableName]) -> Result<Catalog> {
        Catalog::read(
            &self.clickhouse,
            &targets.iter().map(|target| target.table.clone()).collect::<Vec<_>>(),
        )
    }

    /// Whether it answers soon, for work that is not worth waiting for a server that is gone.
    pub fn is_reachable(&self) -> bool {
        self.clickhouse.request("SELECT 1").within(Duration::from_secs(3)).rows().is_ok()
    }
}

pub fn new_run_id() -> String {
    format!("{:010x}", fastrand::u64(..1 << 40))
}
