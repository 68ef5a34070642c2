//! ClickHouse: its types and catalog, and how statements and rows reach it.

pub mod catalog;
pub mod connection;
pub mod history;
pub mod http;
pub mod ledger;
pub mod lock;
pub mod lookups;
pub mod mutations;
pub mod native;
pub mod relay;
pub mod settings;
pub mod shards;
pub mod state;
pub mod survey;
pub mod upload;

use std::time::Duration;

use anyhow::Result;

use self::catalog::Catalog;
use self::connection::Connection;
use self::http::ClickhouseEndpoint;
use self::ledger::Ledger;
use crate::plan::options::TableOptions;
use crate::schema::clickhouse::table::TableName;

/// ClickHouse, as one run sees it.
pub struct Target {
    pub clickhouse: Connection,
    pub work_database: String,
    /// One for each shard of a Distributed table, if the config lists them.
    pub shards: Vec<ClickhouseEndpoint>,
    pub ledger: Ledger,
    /// Names this run in working tables, query ids and the ledger.
    pub run: String,
    /// `user@host (pid 123)`
    pub who: String,
}

impl Target {
    pub fn open(
        endpoint: &ClickhouseEndpoint,
        work_database: Option<&str>,
        shards: &[ClickhouseEndpoint],
    ) -> Result<Self> {
        let (run, work_database) = (new_run_id(), work_database.unwrap_or(&endpoint.database));
        let clickhouse = Connection::open(endpoint, &run)?;
        let (user, host) = (whoami::username().unwrap_or_default(), whoami::hostname().unwrap_or_default());
        Ok(Self {
            ledger: Ledger::new(&clickhouse, work_database),
            clickhouse,
            work_database: work_database.into(),
            shards: shards.into(),
            run,
            who: format!("{user}@{host} (pid {})", std::process::id()),
        })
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
