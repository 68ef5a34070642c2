//! Every small read of MySQL: directly where we can reach it, and otherwise through ClickHouse.

use anyhow::Result;

use super::direct::{Direct, results};
use super::gateway::{Gateway, Mount};
use super::server::MysqlServer;
use crate::row::Row;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::SourceTable;
use crate::source::{Mounted, needs_statements};
use crate::{parallel, retry};

/// Statements in flight at once through ClickHouse, where each is a request of its own.
const GATEWAY_WIDTH: usize = 8;
/// Columns that a scan's condition may name without selecting them.
const FILTERED: [&str; 2] = ["TABLE_SCHEMA", "TABLE_NAME"];

#[derive(Clone)]
pub enum Link {
    Direct(Direct),
    Gateway(Box<Gateway>),
}

#[derive(Clone)]
pub struct Reader {
    pub link: Link,
    pub server: MysqlServer,
    pub database: String,
}

/// Plain columns of one table, which every link can read.
pub struct Scan {
    pub database: &'static str,
    pub table: &'static str,
    pub columns: Vec<&'static str>,
    pub condition: Condition,
}

impl Scan {
    fn select(&self) -> Select {
        let rest = format!("FROM {}{}", quote::table(self.database, self.table), self.condition.mysql());
        Select::new(self.columns.iter().map(|column| quote::name(column)), rest)
    }
}

impl Reader {
    pub fn direct(&self) -> Option<&Direct> {
        match &self.link {
            Link::Direct(direct) => Some(direct),
            Link::Gateway(_) => None,
        }
    }

    /// The gateway, when it is all we have and it can only read tables, not run statements.
    pub fn tables_only(&self) -> Option<&Gateway> {
        match &self.link {
            Link::Gateway(gateway) if !gateway.takes_statements() => Some(gateway),
            _ => None,
        }
    }

    pub fn select(&self, select: &Select) -> Result<Vec<Row>> {
        Ok(self.select_all(std::slice::from_ref(select))?.pop().unwrap_or_default())
    }

    /// The results of several statements, in one round trip.
    pub fn select_all(&self, selects: &[Select]) -> Result<Vec<Vec<Row>>> {
        self.server.require_exact_rows()?;
        self.ask_all(selects)
    }

    /// As [`Self::select_all`], for the catalog, which the limits of a session leave as it is.
    fn ask_all(&self, selects: &[Select]) -> Result<Vec<Vec<Row>>> {
        match &self.link {
            Link::Direct(direct) => {
                direct.batch(&selects.iter().map(|select| select.sql()).collect::<Vec<_>>())
            }
            Link::Gateway(_) => {
                let ask = |select| retry::when_lost(|| self.select_once(select));
                parallel::map(selects, GATEWAY_WIDTH, ask).into_iter().collect()
            }
        }
    }

    fn select_once(&self, select: &Select) -> Result<Vec<Row>> {
        match &self.link {
            Link::Direct(direct) => {
                let sql = select.sql();
                Ok(direct.run(move |conn| results(conn, &sql))?.pop().unwrap_or_default())
            }
            Link::Gateway(gateway) if gateway.takes_statements() => {
                // MySQL 5.7 cuts a number's text to its declared width when it stores the result that
                // ClickHouse wraps. The branch that is never taken makes room.
                let as_text =
                    select.columns.iter().map(|column| format!("IF(1, CAST({column} AS CHAR), SPACE(100))"));
                let sql = Select::new(as_text, &select.rest).sql();
                gateway.select(&self.database, &run_once(&sql, select))
            }
            Link::Gateway(_) => Err(needs_statements()),
        }
    }

    pub fn scan_all(&self, scans: &[Scan]) -> Result<Vec<Vec<Row>>> {
        if self.tables_only().is_none() {
            return self.ask_all(&scans.iter().map(Scan::select).collect::<Vec<_>>());
        }
        parallel::map(scans, GATEWAY_WIDTH, |scan| retry::when_lost(|| self.scan_once(scan)))
            .into_iter()
            .collect()
    }

    pub fn scan_once(&self, scan: &Scan) -> Result<Vec<Row>> {
        let Some(gateway) = self.tables_only() else { return self.select_once(&scan.select()) };
        let names = scan.columns.iter().chain(FILTERED.iter().filter(|name| !scan.columns.contains(name)));
        let mount =
            gateway.path.mount_columns(scan.database, scan.table, names.map(|&name| (name, "String".into())));
        let filter = scan.condition.clickhouse().ok_or_else(needs_statements)?;
        self.read_mount(&mount, &format!("SELECT {} FROM {}{filter}", scan.columns.join(", "), mount.name))
    }

    fn read_mount(&self, mount: &Mount, sql: &str) -> Result<Vec<Row>> {
        self.tables_only().ok_or_else(needs_statements)?.run(Some(mount), sql, |request| request)
    }

    /// Runs the ClickHouse statement that `sql` makes from the name under which `table` is mounted.
    pub fn with_mounted(&self, table: &SourceTable, sql: Mounted) -> Result<Vec<Row>> {
        let gateway = self.tables_only().ok_or_else(needs_statements)?;
        self.server.require_exact_rows()?;
        retry::when_lost(|| {
            let mount = gateway.path.mount(table);
            self.read_mount(&mount, &sql(&mount.name)?)
        })
    }
}

/// ClickHouse first sends a statement with LIMIT 0 to learn its types, and MySQL computes a
/// one-row result even then. A second branch, which never has a row, makes it wait.
fn run_once(sql: &str, select: &Select) -> String {
    if select.rest.contains(" LIMIT ") || select.rest.contains(" ORDER BY ") {
        return sql.into();
    }
    let nulls = vec!["NULL"; select.columns.len()].join(", ");
    format!("{sql} UNION ALL SELECT {nulls} FROM (SELECT 1 UNION SELECT 2) AS never WHERE RAND() > 2")
}
