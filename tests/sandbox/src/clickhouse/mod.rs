//! A ClickHouse server.

mod cluster;
mod config;
mod engine;

use std::process::Command;
use std::sync::Arc;

pub use cluster::Cluster;
pub use engine::CLICKHOUSE_VERSIONS;
use engine::Engine;

use crate::port::Port;
use crate::process::Process;
use crate::zones;

/// A running server. Clones share it, and it stops when the last one is dropped.
#[derive(Clone)]
pub struct ClickHouse(Arc<Server>);

struct Server {
    process: Process,
    command: Command,
    engine: Engine,
    http_port: Port,
    tcp_port: Port,
    _fetch_port: Option<Port>,
}

#[must_use]
pub struct ClickHouseBuilder {
    version: Option<String>,
    time_zone: String,
    config_xml: Vec<String>,
    users_xml: Vec<String>,
    bare_front: bool,
    /// Set for a node of a [`Cluster`].
    fetch_port: Option<Port>,
    http_port: Port,
    tcp_port: Port,
}

impl ClickHouseBuilder {
    /// One of [`CLICKHOUSE_VERSIONS`]. The default is the server on PATH, or else 26.7.
    pub fn version(mut self, version: &str) -> Self {
        self.version = Some(version.into());
        self
    }

    /// For the versions behind the HTTP front: it takes no parameters and lists no statements.
    pub fn bare_front(mut self) -> Self {
        self.bare_front = true;
        self
    }

    /// The default is Europe/Berlin.
    pub fn time_zone(mut self, zone: &str) -> Self {
        self.time_zone = zone.into();
        self
    }

    /// Elements to merge into `config.xml`, without the `<clickhouse>` root.
    pub fn config_xml(mut self, elements: impl Into<String>) -> Self {
        self.config_xml.push(elements.into());
        self
    }

    /// Elements to merge into `users.xml`, without the root: users, profiles, row policies.
    pub fn users_xml(mut self, elements: impl Into<String>) -> Self {
        self.users_xml.push(elements.into());
        self
    }

    /// A user with exactly these grants, each written like `SELECT, INSERT ON db.*`.
    pub fn user(self, name: &str, password: &str, grants: &[&str]) -> Self {
        self.users_xml(config::user(name, password, grants))
    }

    /// The native port that the server will have, for use in `remote_servers`.
    pub fn tcp_port(&self) -> u16 {
        self.tcp_port.number
    }

    pub fn start(mut self) -> ClickHouse {
        let engine = Engine::find(self.version.as_deref());
        self.config_xml.extend(self.fetch_port.as_ref().map(|port| engine.fetch_listener(port.number)));
        let process = Process::new();
        config::write_files(process.folder(), &self);
        let mut command = engine.command(process.folder(), self.http_port.number, self.tcp_port());
        // The embedded builds ignore <timezone>.
        command.env("TZ", &self.time_zone);
        command.envs(self.bare_front.then_some(("FRONT_IS_BARE", "1")));
        command.envs(self.fetch_port.as_ref().map(|_| ("REPLICA_PORT", self.http_port.number.to_string())));
        let server = ClickHouse(Arc::new(Server {
            process,
            command,
            engine,
            http_port: self.http_port,
            tcp_port: self.tcp_port,
            _fetch_port: self.fetch_port,
        }));
        server.restart();
        // A test's own profile may forbid any query, and has no say in the server's zones.
        if self.users_xml.is_empty() {
            assert_eq!(server.query("SELECT timezone()"), self.time_zone, "ClickHouse is in another zone");
            zones::assert_offsets(
                "ClickHouse",
                |time, zone| format!("toString(toDateTime('{time}', 'UTC'), '{zone}')"),
                |expression| server.query(&format!("SELECT {expression}")),
            );
        }
        server
    }
}

impl ClickHouse {
    pub fn builder() -> ClickHouseBuilder {
        ClickHouseBuilder {
            version: std::env::var("CLICKFERRY_SANDBOX_CLICKHOUSE").ok(),
            time_zone: zones::CLICKHOUSE_ZONE.into(),
            config_xml: Vec::new(),
            users_xml: Vec::new(),
            bare_front: false,
            fetch_port: None,
            http_port: Port::reserve(),
            tcp_port: Port::reserve(),
        }
    }

    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Servers without Keeper that each know the others as the shards of a cluster of that name.
    pub fn start_cluster<const SHARDS: usize>(name: &str) -> [Self; SHARDS] {
        let shards = std::array::from_fn(|_| Self::builder());
        let cluster = config::cluster(name, &shards);
        shards.map(|shard| shard.config_xml(&cluster).start())
    }

    /// The HTTP port.
    pub fn port(&self) -> u16 {
        self.0.http_port.number
    }

    pub fn tcp_port(&self) -> u16 {
        self.0.tcp_port.number
    }

    /// The URL of a database for the user `default`, who has every grant and no password.
    pub fn url(&self, database: &str) -> String {
        default_user_url(self.port(), database)
    }

    pub fn pid(&self) -> u32 {
        self.0.process.pid()
    }

    /// The folder whose files statements may read.
    pub fn user_files(&self) -> &std::path::Path {
        self.0.process.folder()
    }

    /// Everything that the server has printed.
    pub fn log(&self) -> String {
        self.0.process.log()
    }

    /// Sends SIGKILL and waits for the process to end.
    pub fn kill(&self) {
        self.0.process.kill();
    }

    /// Stops the process where it is, as a machine that hangs, or lets it go on.
    pub fn freeze(&self, is_frozen: bool) {
        self.0.process.freeze(is_frozen);
    }

    /// Starts the server again on the same ports and data, killing it first if it is running.
    pub fn restart(&self) {
        let process = &self.0.process;
        process.kill();
        if !matches!(self.0.engine, Engine::Server(_)) {
            // The embedded builds forget their query log, then trip over its files.
            let _ = std::fs::remove_dir_all(process.folder().join("data/data/system"));
        }
        process.spawn(&self.0.command);
        // Any reply will do: a test's profile may well forbid this query.
        process.wait_until_ready("ClickHouse", || self.post("default", "SELECT 1").is_ok());
    }

    /// Runs one statement as `default`. Returns its output, TSV unless the statement names a
    /// format, without the last line break; or else the server's error.
    pub fn try_query(&self, database: &str, sql: &str) -> Result<String, String> {
        let (succeeded, body) = self.post(database, sql).map_err(|error| error.to_string())?;
        let text = String::from_utf8_lossy(body.strip_suffix(b"\n").unwrap_or(&body)).into_owned();
        if succeeded { Ok(text) } else { Err(text) }
    }

    /// [`try_query`](Self::try_query) in the database `default`, panicking on an error.
    pub fn query(&self, sql: &str) -> String {
        self.query_in("default", sql)
    }

    pub(crate) fn query_in(&self, database: &str, sql: &str) -> String {
        self.try_query(database, sql)
            .unwrap_or_else(|error| panic!("ClickHouse failed: {error}\nin: {sql:.2000}"))
    }

    fn post(&self, database: &str, sql: &str) -> Result<(bool, Vec<u8>), ureq::Error> {
        let response = ureq::post(format!("http://127.0.0.1:{}/", self.port()))
            .config()
            .proxy(None)
            .http_status_as_error(false)
            .build()
            .query("database", database)
            .query("wait_end_of_query", "1")
            .send(sql)?;
        let succeeded = response.status().is_success();
        Ok((succeeded, response.into_body().into_with_config().read_to_vec()?))
    }
}

pub(crate) fn default_user_url(port: u16, database: &str) -> String {
    format!("http://default@127.0.0.1:{port}/{database}")
}
