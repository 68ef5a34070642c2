//! Running statements on ClickHouse: pinned settings, cancelling, and noticing a dead link.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clickhouse::Client;
use tokio::time::{sleep, timeout};

use super::http::{self, ClickhouseEndpoint, RUNTIME, classify};
use super::lookups::Lookups;
use super::lost_answer;
use super::relay::Relay;
use super::settings::{ALWAYS_LIFTED, LIFTED_TO_GREET, Need, PINNED, Pins, TUNED};
use super::topology::{Topology, WITHOUT_THE_DEAD};
use crate::problem::{Lost, ProblemKind, is_lost, kind_of, nearest_hint, problem, server_code};
use crate::row::{Row, single};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::ClickhouseServer;
use crate::secret::Password;
use crate::{cancel, console, retry};

pub const UNKNOWN_TABLE: u32 = 60;
pub const QUERY_ID_IN_USE: u32 = 216;
pub const ACCESS_DENIED: u32 = 497;
const AUTHENTICATION_FAILED: [u32; 3] = [192, 194, 516];
const SETTING_LOCKED: [u32; 2] = [164, 452];

/// Stands in a statement for the password of [`Request::password`].
pub const PASSWORD_PARAMETER: &str = "{password:String}";
/// The server takes no longer form field, and a statement with parameters travels as one.
const LONGEST_FIELD: usize = 128_000;

/// The cluster of all replicas of a ClickHouse Cloud service. A load balancer stands before them.
pub const CLOUD_CLUSTER: &str = "default";

/// How long a server may take over a question that costs it nothing.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a service that was idle may take over its first answer.
const WAKING: Duration = Duration::from_secs(45);
const LONGEST_ON_ALL_NODES: Duration = Duration::from_secs(120);
/// After so long, the operator is told what a run waits for.
pub const LONG_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Connection {
    client: Client,
    pins: Arc<Pins>,
    /// Read when it is first needed.
    pub(super) topology: Arc<Mutex<Option<Arc<Topology>>>>,
    pub ledger_database: String,
    pub(super) lookups: Arc<Lookups>,
    pub run: String,
    /// Starts the query_id of every statement of this run.
    pub prefix: String,
    /// The quickest answer so far, in microseconds.
    quickest: Arc<AtomicU64>,
    pub endpoint: Arc<ClickhouseEndpoint>,
    pub server: Arc<ClickhouseServer>,
    /// Set when requests do not reach ClickHouse as we sent them.
    pub relay: Option<Relay>,
}

struct Greeting {
    server: ClickhouseServer,
    /// Name, value, readonly and max of each setting that matters to us.
    settings: Vec<Row>,
    is_relayed: bool,
}

/// The start of the query_id of every statement that a run sends.
pub fn query_prefix(run: &str) -> String {
    format!("clickferry-{run}-")
}

impl Connection {
    pub fn open(endpoint: &ClickhouseEndpoint, run: &str) -> Result<Self> {
        let mut connection = Self {
            client: http::client(endpoint)?,
            pins: Arc::new(Pins::choose(&[])),
            topology: Arc::default(),
            ledger_database: endpoint.database.clone(),
            lookups: Arc::default(),
            run: run.into(),
            prefix: query_prefix(run),
            quickest: Arc::new(u64::MAX.into()),
            endpoint: Arc::new(endpoint.clone()),
            server: Arc::default(),
            relay: None,
        };
        let Greeting { server, settings, is_relayed } =
            connection.greet().map_err(|error| unreachable(endpoint, error))?;
        if !server.databases.contains_key(&endpoint.database) {
            return Err(problem(
                format!("ClickHouse has no database `{}` that this user may see", endpoint.database),
                nearest_hint(&endpoint.database, server.databases.keys().map(String::as_str)),
            ));
        }
        let pins = Pins::choose(&settings);
        connection.client = connection.client.with_database(&endpoint.database);
        for (name, value) in &pins.sent {
            connection.client.set_setting(*name, value);
        }
        (connection.pins, connection.server) = (Arc::new(pins), Arc::new(server));
        connection.require(Need::Reading)?;
        connection.relay = is_relayed.then(|| Relay::examine(&connection)).transpose()?;
        Ok(connection)
    }

    /// If a limit in the user's profile spoils the first answer, the limits are lifted for good.
    fn greet(&mut self) -> Result<Greeting> {
        for name in ALWAYS_LIFTED {
            self.client.set_setting(name, "0");
        }
        self.ask_about_server().or_else(|error| {
            let is_refused = server_code(&error).is_some_and(|code| AUTHENTICATION_FAILED.contains(&code));
            if is_refused || is_lost(&error) || kind_of(&error).is_some() {
                return Err(error);
            }
            for name in LIFTED_TO_GREET {
                self.client.set_setting(name, "0");
            }
            self.ask_about_server()
        })
    }

    /// One round trip.
    fn ask_about_server(&self) -> Result<Greeting> {
        let names = quote::list(PINNED.iter().map(|pin| pin.0).chain(TUNED).chain(["readonly"]));
        let sql = format!(
            "SELECT version(), serverTimeZone(), \
             toString(toDateTime64OrZero('9999-12-31 00:00:00', 6, 'UTC')) LIKE '9999-12-31%', \
             toJSONString(groupArrayIf([name, value, toString(readonly), max, min], name IN ({names}))), \
             toJSONString((SELECT groupArray([name, engine]) FROM system.databases)), queryID(), \
             extract(anyIf(value, name = 'max_threads'), '[0-9]+'), anyIf(value, name = 'cloud_mode'), \
             (SELECT count() FROM system.tables WHERE database = {} AND match(engine, '^(Replicated|Distributed)')) FROM system.settings",
            quote::text(&self.endpoint.database)
        );
        let row = single(
            self.request(sql)
                .within(WAKING)
                .awaited("answer, as an idle service takes a while to wake")
                .rows()?,
        )?;
        let databases: Vec<(String, String)> = serde_json::from_str(&row.text(4))?;
        let (version, is_relayed) = (row.text(0), !row.text(5).starts_with(&self.prefix));
        let drops_at_once = !is_relayed && crate::version::at_least(&version, &[26, 7]);
        let mut server = ClickhouseServer {
            version,
            time_zone: row.text(1),
            wide_dates: row.text(2) == "1",
            drops_at_once,
            threads: row.optional(6).unwrap_or(1),
            is_cloud: row.text(7) == "1",
            is_clustered: row.text(8) != "0",
            databases: databases.into_iter().collect(),
        };
        server.is_clustered |= server.replicates(&self.endpoint.database);
        let settings: Vec<Vec<Option<String>>> = serde_json::from_str(&row.text(3))?;
        ensure!(!settings.is_empty(), "ClickHouse cut its answer short");
        Ok(Greeting { server, settings: settings.into_iter().map(Row).collect(), is_relayed })
    }

    /// Refuses when the profile locks a setting that such work depends on.
    pub fn require(&self, need: Need) -> Result<()> {
        let user = &self.endpoint.user;
        if need == Need::Writing && self.pins.read_only {
            return Err(problem(
                format!("the ClickHouse user `{user}` is read-only"),
                "use a user whose profile has readonly = 0; `diff`, `verify` and `--dry-run` work with this one",
            ));
        }
        if need == Need::Writing && self.relay.is_some_and(|relay| !relay.shows_statements) {
            return Err(problem(
                format!(
                    "the proxy at {} hides our statements, so runs could not be kept apart",
                    self.endpoint.address()
                ),
                "use ClickHouse's own HTTP port, or let the proxy pass query_id on; `diff`, `verify` and `--dry-run` work through this one",
            ));
        }
        if need == Need::Writing
            && self.server.is_cloud
            && self.rows_if_allowed(&format!("SELECT count() FROM {}", self.processes()?))?.is_none()
        {
            return Err(problem(
                format!("`{user}` cannot see this service's other replicas, so runs could not be kept apart"),
                format!("GRANT READ ON REMOTE TO {}", quote::name(user)),
            ));
        }
        match self.pins.locked.iter().find(|(.., needed)| *needed == need) {
            Some((name, value, _)) => Err(problem(
                format!(
                    "the ClickHouse setting {name} is locked at {value}, which could lose or change rows in silence"
                ),
                format!("let `{user}` change {name}, or take it out of that user's profile"),
            )),
            None => Ok(()),
        }
    }

    /// Whether statements are meant to run under our value of this setting.
    pub fn pins(&self, setting: &str) -> bool {
        self.pins.held.iter().any(|(name, _)| *name == setting)
    }

    /// Whether the user has these privileges. `None` where the server is too old for CHECK GRANT.
    pub fn holds(&self, privileges: &str, object: &str) -> Option<bool> {
        Some(self.row(&format!("CHECK GRANT {privileges} ON {object}")).ok()?.get(0) == Some("1"))
    }

    /// How many settings statements run under, and those as a statement.
    pub fn settings(&self) -> (usize, String) {
        let assignments = self.pins.held.iter().map(|(name, value)| match value.parse::<u64>() {
            Ok(number) => format!("{name} = {number}"),
            Err(_) => format!("{name} = {}", quote::text(value)),
        });
        (self.pins.held.len(), format!("SET {}", assignments.collect::<Vec<_>>().join(", ")))
    }

    /// Whether answers take as long as only a network makes them, even if the address is local.
    pub fn is_far(&self) -> bool {
        self.relay.is_none() && self.quickest.load(Ordering::Relaxed) > 20_000
    }

    /// A new query_id. The label lets other runs tell what a statement of ours is doing.
    pub fn query_id(&self, label: &str) -> String {
        static SEQUENCE: AtomicU64 = AtomicU64::new(0);
        format!("{}{label}-{}", self.prefix, SEQUENCE.fetch_add(1, Ordering::Relaxed))
    }

    /// A statement that is sent once.
    pub fn request(&self, sql: impl Into<String>) -> Request<'_> {
        let (client, sql) = (self.client.clone().with_setting("wait_end_of_query", "1"), sql.into());
        // A question to all nodes has time limits of its own. Killing it would only break their connections.
        let deadline = sql.contains(WITHOUT_THE_DEAD).then_some(LONGEST_ON_ALL_NODES);
        Request {
            connection: self,
            client,
            sql,
            id: self.query_id("ask"),
            deadline,
            awaited: None,
            token: None,
        }
    }

    /// Reads, trying again if the connection drops.
    pub fn rows(&self, sql: &str) -> Result<Vec<Row>> {
        retry::when_lost(|| self.request(sql).rows())
    }

    pub fn row(&self, sql: &str) -> Result<Row> {
        single(self.rows(sql)?)
    }

    pub fn count(&self, from: &str) -> Result<u64> {
        self.row(&format!("SELECT count() FROM {from}"))?.number(0)
    }

    /// Runs a statement that is safe to repeat, trying again if the connection drops.
    pub fn execute(&self, sql: &str) -> Result<()> {
        retry::when_lost(|| self.request(sql).writing().rows()).map(drop)
    }

    /// Sends each statement once. None is broken off: a CREATE could then land after the clearing up.
    pub fn send_each(&self, statements: &[String]) -> Result<()> {
        cancel::shielded(|| {
            statements.iter().try_for_each(|sql| self.request(sql).writing().rows().map(drop))
        })
    }

    /// Sends a statement again and again in the background, until it fails or the task is aborted.
    /// `pause` gives the wait before each, from the time so far.
    pub fn repeat(
        &self,
        sql: String,
        pause: impl Fn(Duration) -> Duration + Send + 'static,
    ) -> tokio::task::JoinHandle<Result<()>> {
        let (connection, started) = (self.clone(), Instant::now());
        RUNTIME.spawn(async move {
            loop {
                sleep(pause(started.elapsed())).await;
                let client = connection.request(&sql).prepared();
                fetch(client, sql.clone()).await?;
            }
        })
    }

    /// Reads a system table that the user may lack the grant for.
    pub fn rows_if_allowed(&self, sql: &str) -> Result<Option<Vec<Row>>> {
        match self.rows(sql) {
            Err(error) if server_code(&error) == Some(ACCESS_DENIED) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Asks the server to stop the statements whose query_id starts with `prefix`. Best effort:
    /// one that runs on can only write into a table that we are about to drop.
    pub fn kill(&self, prefix: &str) {
        self.kill_where(&format!("startsWith(query_id, {})", quote::text(prefix)), PATIENCE);
    }

    fn kill_where(&self, condition: &str, patience: Duration) {
        let kill = |place: &str| {
            let sql = format!("KILL QUERY{place} WHERE {condition} ASYNC");
            cancel::shielded(|| self.request(sql).within(patience).rows().is_ok())
        };
        // Without the CLUSTER grant, one replica is better than none.
        if !(self.server.is_cloud && kill(&format!(" ON CLUSTER {CLOUD_CLUSTER}"))) {
            kill("");
        }
    }

    /// Waits for the answer to statement `id`. A statement may run for hours, so there is no
    /// time limit; instead a second connection asks now and then whether it still runs.
    pub fn wait<T>(
        &self,
        id: &str,
        deadline: Option<Duration>,
        answer: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let started = Instant::now();
        let interrupted = async {
            loop {
                cancel::check()?;
                if deadline.is_some_and(|deadline| started.elapsed() > deadline) {
                    return Err(Lost(format!("no answer within {:.0?}", started.elapsed())).into());
                }
                sleep(cancel::TICK).await;
            }
        };
        let result = RUNTIME.block_on(async {
            tokio::select! {
                biased;
                result = interrupted => result,
                result = answer => result,
                // A relay may hold the question back behind the very statement that it asks about.
                () = self.vanished(id), if self.relay.is_none() && deadline.is_none() => Err(Lost("the connection to ClickHouse fell silent".into()).into()),
            }
        });
        if deadline.is_none() && result.as_ref().is_err_and(|error| error.is::<cancel::Interrupted>()) {
            self.kill_where(&format!("query_id = {}", quote::text(id)), Duration::from_secs(2));
        }
        result
    }

    /// Ends once the server has twice running been unable to show the statement.
    async fn vanished(&self, id: &str) {
        let sql =
            format!("SELECT count() FROM {} WHERE query_id = {}", self.own("processes"), quote::text(id));
        let mut misses = 0;
        while misses < 2 {
            sleep(PATIENCE).await;
            let running = match timeout(PATIENCE, fetch(self.client.clone(), sql.clone())).await {
                Ok(Ok(rows)) => rows.first().is_some_and(|row| row.get(0) != Some("0")),
                // A refusal to tell is still a sign of life.
                Ok(Err(error)) => server_code(&error).is_some(),
                Err(_) => false,
            };
            misses = if running { 0 } else { misses + 1 };
        }
    }
}

pub struct Request<'a> {
    pub(super) connection: &'a Connection,
    pub(super) client: Client,
    pub(super) sql: String,
    pub(super) id: String,
    deadline: Option<Duration>,
    /// What the operator is told if the answer takes long. It goes on from "waiting for ClickHouse to".
    awaited: Option<String>,
    /// Set where a lost answer is to be followed up. It marks the statement in the server's log.
    token: Option<String>,
}

impl Request<'_> {
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.id = id.into();
        self
    }

    pub fn setting(mut self, name: &str, value: impl ToString) -> Self {
        self.client.set_setting(name, value.to_string());
        self
    }

    /// Has an INSERT write a part once it has this many rows or bytes, if the profile allows. Unless
    /// `block_bytes` is 0, it ends a block from MySQL, which otherwise has 65,000 rows of any width.
    pub fn parts_of(self, (rows, bytes): (u64, u64), block_bytes: u64) -> Self {
        let settings =
            TUNED.into_iter().zip([rows, bytes, block_bytes]).filter(|_| self.connection.pins.tunable);
        settings
            .collect::<Vec<_>>()
            .into_iter()
            .fold(self, |request, (name, value)| request.setting(name, value))
    }

    pub fn within(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    fn awaited(self, what: impl Into<String>) -> Self {
        Self { awaited: Some(what.into()), ..self }
    }

    /// For a statement that should be quick, but may wait for Keeper or for other servers.
    pub fn writing(self) -> Self {
        let verb = self.sql.split_whitespace().next().unwrap_or_default().to_owned();
        self.awaited(format!("finish one {verb} statement"))
    }

    /// For a statement `ON CLUSTER`: how long the other servers have for it.
    pub fn on_cluster_within(self, seconds: u64) -> Self {
        self.writing().setting("distributed_ddl_task_timeout", seconds)
    }

    /// If the answer is lost, finds out whether the statement has succeeded all the same.
    pub fn followed_up(self) -> Self {
        let token = format!("clickferry-{:032x}", fastrand::u128(..));
        Self { token: Some(token.clone()), ..self.setting("log_comment", token) }
    }

    /// Sends the password beside the statement, so that not even a syntax error can log it.
    /// Where that cannot be done, it goes as a literal, which the server masks in its logs.
    pub fn password(mut self, password: &Password) -> Self {
        let Some((before, after)) = self.sql.rsplit_once(PASSWORD_PARAMETER) else { return self };
        let literal = quote::text(password.expose());
        if self.sql.len() > LONGEST_FIELD
            || self.connection.relay.is_some_and(|relay| !relay.passes_parameters)
        {
            self.sql = format!("{before}{literal}{after}");
            return self;
        }
        self.setting("param_password", &literal[1..literal.len() - 1])
    }

    /// The client with this request's id, and room for a statement longer than the default.
    pub(super) fn prepared(&self) -> Client {
        let client = self.client.clone().with_setting("query_id", &self.id);
        match self.sql.len() {
            ..LONGEST_FIELD => client,
            length => client.with_setting("max_query_size", (2 * length).to_string()),
        }
    }

    pub fn rows(self) -> Result<Vec<Row>> {
        let started = Instant::now();
        let answer = async {
            let told = async {
                sleep(LONG_WAIT).await;
                self.awaited
                    .iter()
                    .for_each(|what| console::note(&format!("waiting for ClickHouse to {what}")));
                std::future::pending().await
            };
            tokio::select! { rows = fetch(self.prepared(), self.sql.clone()) => rows, never = told => never }
        };
        let rows = match (self.connection.wait(&self.id, self.deadline, answer), &self.token) {
            (Err(lost), Some(token)) if is_lost(&lost) => {
                return lost_answer::follow_up(self.connection, &self.id, token, started.elapsed(), lost)
                    .map(|()| Vec::new());
            }
            (answer, _) => answer?,
        };
        self.connection.quickest.fetch_min(started.elapsed().as_micros() as u64, Ordering::Relaxed);
        Ok(rows)
    }

    /// Starts the statement in the background. Aborting the task closes its connection.
    pub fn spawn(self) -> tokio::task::JoinHandle<Result<Vec<Row>>> {
        RUNTIME.spawn(fetch(self.prepared(), self.sql))
    }
}

async fn fetch(client: Client, sql: String) -> Result<Vec<Row>> {
    let mut cursor = client.query_raw(&sql).fetch_bytes("TabSeparated").map_err(classify)?;
    let body = cursor.collect().await.map_err(classify)?;
    let field = |field: &str| (field != "\\N").then(|| quote::unescape(field));
    Ok(String::from_utf8_lossy(&body)
        .lines()
        .map(|line| Row(line.split('\t').map(field).collect()))
        .collect())
}

fn unreachable(endpoint: &ClickhouseEndpoint, error: anyhow::Error) -> anyhow::Error {
    let (address, why) = (endpoint.address(), format!("{error:#}"));
    match server_code(&error) {
        _ if error.is::<cancel::Interrupted>() => error,
        Some(code) if AUTHENTICATION_FAILED.contains(&code) => problem(
            format!("ClickHouse at {address} refused the password of user `{}`", endpoint.user),
            "check the user and password in the ClickHouse URL, or in the [clickhouse] password settings",
        ),
        Some(code) if SETTING_LOCKED.contains(&code) => problem(
            format!("the profile of `{}` locks a limit that could cut a copy short: {why}", endpoint.user),
            "let that user change the setting, or take it out of the profile",
        ),
        Some(_) => error,
        None if kind_of(&error) == Some(ProblemKind::Certificate) => problem(
            format!("cannot trust ClickHouse at {address}: {why}"),
            "give the CA that signed its certificate with --clickhouse-ca or ca_file, and use the host name on the certificate",
        ),
        None => problem(
            format!("cannot reach ClickHouse at {address}: {why}"),
            "check the host, the HTTP port (8123, or 8443 with https; not 9000) and any tunnel",
        ),
    }
}
