//! MySQL: its types and catalog, the two ways to reach it, key ranges and the row reader.

pub mod binlog;
pub mod catalog;
pub mod changed;
mod cluster;
pub mod connect;
pub mod direct;
pub mod endpoint;
pub mod foreign_keys;
pub mod gateway;
mod held;
pub mod identity;
pub mod indexes;
pub mod inherited;
pub mod keys;
pub mod login;
pub mod login_refusal;
pub mod ranges;
pub mod reader;
pub mod reading;
pub mod replica;
pub mod rows;
pub mod selection;
pub mod server;
pub mod spellings;
pub mod stamp;
mod task;
pub mod variables;
mod vitess;
pub mod witness;

use std::sync::Arc;

use anyhow::Result;

use self::endpoint::MysqlEndpoint;
use self::gateway::Gateway;
use self::reader::Reader;
use self::reading::Split;
use self::replica::Replication;
use crate::batch::Batch;
use crate::plan::cast::Servers;
use crate::plan::insert::RangeLoad;
use crate::plan::job::{CopyJob, Selection};
use crate::plan::loading::Reading;
use crate::plan::options::Route;
use crate::plan::route::{self, Reach};
use crate::plan::scope::{Scope, Tenant};
use crate::plan::table::TablePlan;
use crate::problem::Problem;
use crate::row::Row;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::{Dialect, SourceColumn, SourceTable};
use crate::schema::mysql::types::SourceType;
use crate::source::{Access, Mounted, Router, Source, SourcePlace};
use crate::target::connection::{Connection, Request, query_prefix};

/// A MySQL server, reached directly, through ClickHouse, or both.
#[derive(Clone)]
pub struct Mysql {
    pub endpoint: MysqlEndpoint,
    pub reader: Reader,
    pub gateway: Gateway,
    /// Why we have no connection of our own, if we have none.
    pub not_direct: Option<Problem>,
    place: Arc<SourcePlace>,
    columns: Arc<Batch<(String, bool), Vec<SourceColumn>>>,
}

impl Mysql {
    /// `direct` is what came of [`connect::directly`].
    pub fn new(endpoint: &MysqlEndpoint, direct: Result<Reader>, clickhouse: &Connection) -> Result<Self> {
        let gateway = Gateway::new(clickhouse, endpoint);
        let (reader, not_direct) = connect::either(endpoint, direct, &gateway)?;
        let (server, gateway) = (&reader.server, gateway.only_to(&reader.server));
        let place = SourcePlace {
            server: server.name.clone(),
            identity: server.identity.clone(),
            is_snapshot: false,
            is_direct: not_direct.is_none(),
            ignores_case: server.ignores_case,
            dialect: Dialect { is_utc: server.is_utc(), has_axis_order: server.is_mysql_8() },
            access: Access::Mysql(gateway.path.clone()),
        };
        Ok(Self {
            endpoint: endpoint.clone(),
            reader,
            gateway,
            not_direct,
            place: place.into(),
            columns: Arc::default(),
        })
    }

    /// Which routes are open. ClickHouse is sent to MySQL only if `try_server`.
    pub fn reach(&self, try_server: bool) -> Reach {
        let stream = self.not_direct.as_ref().map_or(Ok(()), |why| {
            Err(Problem::new(
                format!("the stream route needs a direct connection: {}", why.cause),
                "make MySQL reachable from here, as through a second tunnel, or leave out --route stream",
            ))
        });
        let from_clickhouse = match self.not_direct {
            Some(_) => Ok(self.reader.server.clone()),
            None if try_server => {
                // This gateway has no guard, so that it can tell which server it finds.
                let gateway = Gateway::new(&self.gateway.clickhouse, &self.endpoint);
                connect::same_from_clickhouse(&self.endpoint, &gateway, &self.reader)
            }
            None => Err(Problem::new("the server route was not tried", "leave out --route stream")),
        };
        let server = from_clickhouse.and_then(|server| server.require_exact_rows().map(|()| server.limits));
        Reach { server, stream }
    }

    fn servers(&self) -> Servers<'_> {
        Servers { source: self.place.dialect, clickhouse: &self.gateway.clickhouse.server }
    }
}

impl Source for Mysql {
    fn place(&self) -> &Arc<SourcePlace> {
        &self.place
    }

    fn resolve(&self, selection: &Selection) -> Result<Selection> {
        selection::resolve(&self.reader, selection)
    }

    fn tables(&self, selection: &Selection) -> Result<Vec<SourceTable>> {
        selection::sources(&self.reader, selection)
    }

    fn describe(&self, table: &SourceTable, expression: &str) -> Result<SourceType> {
        catalog::describe(&self.reader, table, &quote::expression(expression))
    }

    fn router(&self, job: &CopyJob) -> Router<'_> {
        let (asked, consistent) = (job.route, job.consistent);
        let reach = self.reach(asked != Some(Route::Stream) && !consistent);
        Box::new(move |plan| route::choose(plan, asked, consistent, &reach, self.servers()))
    }

    fn split(&self, table: &SourceTable, scope: &Scope, split: Split) -> Result<Reading> {
        reading::choose(&self.reader, table, scope, split)
    }

    fn ask(&self, table: &SourceTable, in_mysql: &Select, mounted: Mounted) -> Result<Vec<Row>> {
        match self.reader.tables_only() {
            Some(_) => self.reader.with_mounted(table, mounted),
            None => self.reader.select(in_mysql),
        }
    }

    fn check_mounted(&self, plan: &TablePlan, rows: &Condition) -> Result<()> {
        Ok(route::require_mountable(plan, rows, self.servers())?)
    }

    fn insert(&self, load: &RangeLoad, adjust: &dyn Fn(Request) -> Request) -> Result<()> {
        self.gateway.run(load.mount.as_ref(), &load.insert, adjust).map(drop)
    }

    fn mysql(&self) -> Option<&Mysql> {
        Some(self)
    }

    fn other_spellings(
        &self,
        table: &SourceTable,
        tenants: &[Tenant],
    ) -> Result<Vec<Result<Vec<String>, Problem>>> {
        spellings::find(&self.reader, table, tenants)
    }

    fn has_same_columns(&self, table: &SourceTable) -> Result<bool> {
        let now = self
            .columns
            .ask((table.name.clone(), table.is_view), |tables| catalog::columns(&self.reader, tables))?;
        Ok(now == table.columns)
    }

    fn replication(&self) -> Result<Replication> {
        replica::replication(&self.reader)
    }

    fn threads_running(&self) -> Result<u64> {
        replica::threads_running(&self.reader)
    }

    fn stop_reads(&self, run: &str) {
        self.direct().inspect(|direct| direct.kill_marked(&query_prefix(run)));
    }
}
