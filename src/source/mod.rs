//! Where rows come from.

pub mod iceberg;
pub mod mysql;

use std::sync::Arc;

use anyhow::Result;

use self::mysql::Mysql;
use self::mysql::direct::Direct;
use self::mysql::gateway::{Mount, Path};
use self::mysql::reading::Split;
use self::mysql::replica::Replication;
use crate::plan::insert::RangeLoad;
use crate::plan::job::{CopyJob, Selection};
use crate::plan::loading::Reading;
use crate::plan::route::Choice;
use crate::plan::scope::{Scope, Tenant};
use crate::plan::table::TablePlan;
use crate::problem::{Problem, problem};
use crate::row::{Row, single};
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::{Dialect, SourceTable};
use crate::schema::mysql::types::SourceType;
use crate::target::connection::Request;

/// Which source this is, and what statements about it depend on.
#[derive(Debug, Clone)]
pub struct SourcePlace {
    /// The server as it names itself, and what tells it from any other.
    pub server: String,
    pub identity: String,
    /// Whether it is one snapshot of one table. Each snapshot then stands as a server.
    pub is_snapshot: bool,
    /// Whether we have a connection of our own to it.
    pub is_direct: bool,
    /// Whether names of tables match in any letter case.
    pub ignores_case: bool,
    pub dialect: Dialect,
    pub access: Access,
}

/// How ClickHouse reaches the rows.
#[derive(Debug, Clone)]
pub enum Access {
    Mysql(Path),
    Table(Mount),
}

impl Access {
    pub fn mount(&self, table: &SourceTable) -> Mount {
        match self {
            Self::Mysql(path) => path.mount(table),
            Self::Table(mount) => mount.clone(),
        }
    }
}

/// Chooses the route for a table.
pub type Router<'a> = Box<dyn Fn(&TablePlan) -> Result<Choice, Problem> + Send + Sync + 'a>;
/// Makes a ClickHouse query from the name under which a source table is mounted.
pub type Mounted<'a> = &'a dyn Fn(&str) -> Result<String>;

/// MySQL, or an Iceberg table. The defaults suit a source that does not change while it is read.
pub trait Source: Sync {
    fn place(&self) -> &Arc<SourcePlace>;

    /// The selection with its tables spelled as the source does.
    fn resolve(&self, selection: &Selection) -> Result<Selection> {
        Ok(selection.clone())
    }

    /// The selected tables. An unknown name stops the whole run.
    fn tables(&self, selection: &Selection) -> Result<Vec<SourceTable>>;

    /// The type of one of the config's expressions.
    fn describe(&self, table: &SourceTable, expression: &str) -> Result<SourceType>;

    fn router(&self, job: &CopyJob) -> Router<'_>;

    /// How to read the scope, and in which ranges.
    fn split(&self, table: &SourceTable, scope: &Scope, split: Split) -> Result<Reading>;

    /// Puts one question: as a statement in MySQL where one can run there, and else to ClickHouse.
    fn ask(&self, table: &SourceTable, in_mysql: &Select, mounted: Mounted) -> Result<Vec<Row>>;

    /// Fails unless the mounted table delivers these rows exactly.
    fn check_mounted(&self, _plan: &TablePlan, _rows: &Condition) -> Result<()> {
        Ok(())
    }

    /// Has ClickHouse fetch the rows of a range itself. `adjust` completes the request.
    fn insert(&self, load: &RangeLoad, adjust: &dyn Fn(Request) -> Request) -> Result<()>;

    /// The server behind a source that can change.
    fn mysql(&self) -> Option<&Mysql> {
        None
    }

    /// Our own connection, over which the stream route reads.
    fn direct(&self) -> Option<&Direct> {
        self.mysql()?.reader.direct()
    }

    /// For each tenant: other spellings that the source takes for it, and that rows really have.
    fn other_spellings(
        &self,
        _table: &SourceTable,
        tenants: &[Tenant],
    ) -> Result<Vec<Result<Vec<String>, Problem>>> {
        Ok(vec![Ok(Vec::new()); tenants.len()])
    }

    fn has_same_columns(&self, _table: &SourceTable) -> Result<bool> {
        Ok(true)
    }

    fn replication(&self) -> Result<Replication> {
        Ok(Replication::NoReplica)
    }

    fn threads_running(&self) -> Result<u64> {
        Ok(0)
    }

    /// Ends the statements that ClickHouse has sent there for a run. It would itself read them to the end.
    fn stop_reads(&self, _run: &str) {}

    /// One row of aggregates over some rows: `in_mysql` as a whole statement, or `mounted` as a list.
    fn aggregate(
        &self,
        table: &SourceTable,
        in_mysql: &Select,
        mounted: &str,
        rows: &Condition,
    ) -> Result<Row> {
        single(self.ask(table, in_mysql, &|name| over_mounted(name, mounted, rows))?)
    }

    fn count(&self, table: &SourceTable, rows: &Condition) -> Result<u64> {
        self.aggregate(table, &Select::count(table, rows), "count()", rows)?.number(0)
    }

    /// The rows of each tenant of the scope, or of the whole table.
    fn count_shares(&self, table: &SourceTable, scope: &Scope) -> Result<Vec<u64>> {
        let (in_mysql, mounted) = scope.count_in_source(table);
        let group = if scope.tenants.len() > 1 { " GROUP BY 1" } else { "" };
        let rows =
            self.ask(table, &in_mysql, &|name| Ok(over_mounted(name, &mounted, &scope.source)? + group))?;
        scope.counts_by(&rows, 1, |tenant| &tenant.bytes)
    }
}

pub fn over_mounted(name: &str, columns: &str, rows: &Condition) -> Result<String> {
    Ok(format!("SELECT {columns} FROM {name}{}", rows.clickhouse().ok_or_else(needs_statements)?))
}

pub fn needs_statements() -> anyhow::Error {
    problem(
        "this needs a statement run in MySQL, which ClickHouse can pass on only from version 26.7",
        "open a tunnel to MySQL as well, or upgrade ClickHouse",
    )
}
