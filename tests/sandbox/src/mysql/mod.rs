//! A MySQL or MariaDB server.

mod client;
mod install;
mod replica;
mod template;

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

pub use client::Rows;
pub(crate) use client::first_value;
use install::Installation;
pub use install::{MYSQL_VERSIONS, galera_provider, mariadb_test_plugins};

use crate::port::Port;
use crate::process::{Process, copy_folder};
use crate::zones;

/// A user with only SELECT, SHOW VIEW, REPLICATION SLAVE and REPLICATION CLIENT.
pub const READER: &str = "reader";
/// Distinctive, so that a test can search any output for it.
pub const READER_PASSWORD: &str = "Quokka-7f3e-Marmalade";

/// A running server. Clones share it, and it stops when the last one is dropped.
#[derive(Clone)]
pub struct Mysql(Arc<Server>);

struct Server {
    process: Process,
    command: Command,
    port: Port,
    version: Option<String>,
    keeps_data: bool,
}

#[must_use]
pub struct MysqlBuilder {
    version: Option<String>,
    time_zone: String,
    arguments: Vec<String>,
    data_folder: Option<PathBuf>,
}

impl MysqlBuilder {
    /// One of [`MYSQL_VERSIONS`]. The default is the server on PATH, or else 8.4.
    pub fn version(mut self, version: &str) -> Self {
        self.version = Some(version.into());
        self
    }

    /// A zone name or an offset such as `+00:00`. The default is America/New_York.
    pub fn time_zone(mut self, zone: &str) -> Self {
        self.time_zone = zone.into();
        self
    }

    /// An option for `mysqld`, which overrides the sandbox's own.
    pub fn arg(mut self, argument: impl Into<String>) -> Self {
        self.arguments.push(argument.into());
        self
    }

    /// Keeps the data in this folder, and reuses what an earlier server left there.
    pub fn data_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.data_folder = Some(std::path::absolute(folder.into()).expect("a usable path"));
        self
    }

    pub fn start(self) -> Mysql {
        let installation = Installation::find(self.version.as_deref());
        let (process, port) = (Process::new(), Port::reserve());
        let keeps_data = self.data_folder.is_some();
        let data = (self.data_folder).unwrap_or_else(|| process.folder().join("data"));
        if !data.exists() {
            copy_folder(&template::data_folder(&installation), &data);
        }

        let mut command = installation.server(&data);
        listen(&mut command, &process, &port);
        command
            .arg(format!("--default-time-zone={}", self.time_zone))
            .arg(format!("--server-id={}", port.number))
            .args(["--log-bin=binlog", "--relay-log=relay", "--binlog-format=ROW"])
            .args(["--max-allowed-packet=256M", "--max-connections=500"])
            .args(self.arguments);
        let server = Mysql(Arc::new(Server { process, command, port, version: self.version, keeps_data }));
        server.restart();
        zones::assert_offsets(
            "MySQL",
            |time, zone| format!("CONVERT_TZ('{time}', '+00:00', '{zone}')"),
            // A LIMIT of its own overrides any sql_select_limit.
            |expression| server.value(&format!("SELECT {expression} LIMIT 1")),
        );
        server
    }
}

fn listen(server: &mut Command, process: &Process, port: &Port) {
    let folder = process.folder().display();
    server
        .args(["--bind-address=127.0.0.1", "--loose-mysqlx=OFF"])
        .arg(format!("--port={}", port.number))
        .arg(format!("--socket={folder}/socket"))
        .arg(format!("--pid-file={folder}/pid"))
        .arg(format!("--tmpdir={folder}"));
}

impl Mysql {
    pub fn builder() -> MysqlBuilder {
        MysqlBuilder {
            version: std::env::var("CLICKFERRY_SANDBOX_MYSQL").ok(),
            time_zone: zones::MYSQL_ZONE.into(),
            arguments: Vec::new(),
            data_folder: None,
        }
    }

    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn port(&self) -> u16 {
        self.0.port.number
    }

    /// `HOST:PORT`, as ClickHouse's `mysql()` takes it.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port())
    }

    /// The URL of a database for [`READER`], with the password.
    pub fn url(&self, database: &str) -> String {
        reader_url(self.port(), database)
    }

    pub fn pid(&self) -> u32 {
        self.0.process.pid()
    }

    /// Everything that the server has printed.
    pub fn log(&self) -> String {
        self.0.process.log()
    }

    /// Sends SIGKILL and waits for the process to end.
    pub fn kill(&self) {
        self.0.process.kill();
    }

    /// Starts the server again on the same port and data, killing it first if it is running.
    pub fn restart(&self) {
        self.0.process.spawn(&self.0.command);
        let answers = || client::connect(self.port(), None).is_ok();
        self.0.process.wait_until_ready("MySQL", answers);
    }

    /// A session as root, with `time_zone = '+00:00'`.
    pub fn connect(&self, database: Option<&str>) -> mysql::Conn {
        client::connect(self.port(), database)
            .unwrap_or_else(|error| panic!("cannot connect to MySQL: {error}"))
    }

    /// Runs statements, separated by semicolons, in a new session like [`connect`](Self::connect)'s.
    pub fn try_query(&self, database: Option<&str>, sql: &str) -> Result<Rows, String> {
        client::query(self.port(), database, sql).map_err(|error| error.to_string())
    }

    pub fn execute(&self, sql: &str) {
        self.rows(sql);
    }

    pub fn rows(&self, sql: &str) -> Rows {
        self.query(None, sql)
    }

    /// The first field of the first row; `NULL` for NULL.
    pub fn value(&self, sql: &str) -> String {
        first_value(&self.rows(sql), sql)
    }

    pub(crate) fn query(&self, database: Option<&str>, sql: &str) -> Rows {
        self.try_query(database, sql).unwrap_or_else(|error| panic!("MySQL failed: {error}\nin: {sql:.2000}"))
    }
}

pub(crate) fn reader_url(port: u16, database: &str) -> String {
    format!("mysql://{READER}:{READER_PASSWORD}@127.0.0.1:{port}/{database}")
}

impl Drop for Server {
    fn drop(&mut self) {
        // A clean stop spares the next server a crash recovery.
        if self.keeps_data {
            self.process.terminate();
        }
    }
}
