//! Two servers, and a database of the same name on both.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use crate::clickhouse::{ClickHouse, default_user_url};
use crate::mysql::{Mysql, Rows, first_value, reader_url};

pub struct Sandbox {
    pub mysql: Mysql,
    pub clickhouse: ClickHouse,
}

impl Sandbox {
    /// The servers that all tests of this process share. A test that kills a server, or changes a
    /// global setting, starts its own.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Sandbox> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    pub fn start() -> Self {
        std::thread::scope(|scope| {
            let mysql = scope.spawn(Mysql::start);
            let clickhouse = ClickHouse::start();
            let mysql = (mysql.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            Self { mysql, clickhouse }
        })
    }

    pub fn database(&self) -> Pair {
        Pair::new(&self.mysql, &self.clickhouse)
    }

    pub fn database_named(&self, name: &str) -> Pair {
        Pair::named(&self.mysql, &self.clickhouse, name)
    }
}

/// A new database on both servers, dropped with the last clone. It keeps the servers running.
#[derive(Clone)]
pub struct Pair(Arc<Database>);

struct Database {
    name: String,
    mysql: Mysql,
    clickhouse: ClickHouse,
}

impl Pair {
    pub fn new(mysql: &Mysql, clickhouse: &ClickHouse) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        // One width, so that no name is the start of another and snapshots line up.
        let name = format!("db{:04}", NEXT.fetch_add(1, Ordering::Relaxed));
        Self::named(mysql, clickhouse, &name)
    }

    pub fn named(mysql: &Mysql, clickhouse: &ClickHouse, name: &str) -> Self {
        let create = format!("CREATE DATABASE IF NOT EXISTS {}", quoted(name));
        mysql.execute(&create);
        clickhouse.query(&create);
        Self(Arc::new(Database { name: name.into(), mysql: mysql.clone(), clickhouse: clickhouse.clone() }))
    }

    /// The same database in ClickHouse, beside one of its name on another MySQL server, which is
    /// created if it is missing. ClickHouse's goes with the first of the two pairs to be dropped.
    pub fn with_source(&self, mysql: &Mysql) -> Self {
        let Database { name, clickhouse, .. } = &*self.0;
        mysql.execute(&format!("CREATE DATABASE IF NOT EXISTS {}", quoted(name)));
        Self(Arc::new(Database { name: name.clone(), mysql: mysql.clone(), clickhouse: clickhouse.clone() }))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn mysql_server(&self) -> &Mysql {
        &self.0.mysql
    }

    pub fn clickhouse_server(&self) -> &ClickHouse {
        &self.0.clickhouse
    }

    /// For the read-only user, with [`READER_PASSWORD`](crate::READER_PASSWORD) in it.
    pub fn mysql_url(&self) -> String {
        self.0.mysql.url(&self.0.name)
    }

    /// [`mysql_url`](Self::mysql_url) at the port of a proxy or a replica.
    pub fn mysql_url_at(&self, port: u16) -> String {
        reader_url(port, &self.0.name)
    }

    pub fn clickhouse_url(&self) -> String {
        self.0.clickhouse.url(&self.0.name)
    }

    /// [`clickhouse_url`](Self::clickhouse_url) at the port of a proxy.
    pub fn clickhouse_url_at(&self, port: u16) -> String {
        default_user_url(port, &self.0.name)
    }

    /// Runs statements as root, in a new session with `time_zone = '+00:00'`.
    pub fn mysql(&self, sql: &str) {
        self.mysql_rows(sql);
    }

    pub fn try_mysql(&self, sql: &str) -> Result<Rows, String> {
        self.0.mysql.try_query(Some(&self.0.name), sql)
    }

    pub fn mysql_rows(&self, sql: &str) -> Rows {
        self.0.mysql.query(Some(&self.0.name), sql)
    }

    /// The first field of the first row; `NULL` for NULL.
    pub fn mysql_value(&self, sql: &str) -> String {
        first_value(&self.mysql_rows(sql), sql)
    }

    /// A session that lasts, for transactions, locks and steady writers.
    pub fn mysql_connection(&self) -> mysql::Conn {
        self.0.mysql.connect(Some(&self.0.name))
    }

    /// Runs one statement and returns its TSV, without the last line break.
    pub fn clickhouse(&self, sql: &str) -> String {
        self.0.clickhouse.query_in(&self.0.name, sql)
    }

    pub fn try_clickhouse(&self, sql: &str) -> Result<String, String> {
        self.0.clickhouse.try_query(&self.0.name, sql)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // Errors are expected: the test may have killed a server or left a lock held.
        let drop = format!("DROP DATABASE {}", quoted(&self.name));
        let _ = self.mysql.try_query(None, &format!("SET lock_wait_timeout = 1; {drop}"));
        let _ = self.clickhouse.try_query("default", &drop);
    }
}

fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
