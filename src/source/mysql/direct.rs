//! Our own connections to MySQL.
//!
//! The driver blocks and cannot be interrupted, so each piece of work runs on its own thread
//! while the caller watches for a signal or a dead link.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use mysql::prelude::Queryable;
use mysql::{Conn, DriverError, Error, Value};

use super::endpoint::MysqlEndpoint;
use super::held::Held;
use super::login::Login;
pub use super::task::Polled;
use super::task::{Outlet, SharedStage, Stage, Task};
use super::{identity, inherited, login_refusal, vitess};
use crate::problem::{Lost, Rejected, is_lost};
use crate::row::{Row, single};
use crate::secret::scrub;
use crate::{cancel, console, retry};

/// How long a server may take over a question that costs it nothing.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
/// Shutdown in progress, too many connections, and the ways in which a connection is closed.
const BROKEN_CONNECTION: [u16; 9] = [1053, 1040, 1203, 1226, 1152, 1158, 1160, 1927, 4031];

#[derive(Clone)]
pub struct Direct {
    pool: Arc<Pool>,
    /// Set where all work takes turns on one connection, and so reads one snapshot.
    held: Option<Arc<Held>>,
}

struct Pool {
    login: Login,
    address: String,
    /// The identity of the server that the first connection reached. All others must reach it too.
    server: OnceLock<String>,
    noted_others: Once,
    is_vitess: OnceLock<bool>,
    /// Whether a proxy numbers connections in its own way. A `KILL` could then hit another client:
    /// some proxies read its number as their own, and others pass it on.
    is_renumbered: AtomicBool,
    idle: Mutex<Vec<Conn>>,
    /// How many pieces of work have a spare connection, or are opening one.
    busy: AtomicU32,
    losses: AtomicU32,
}

impl Direct {
    /// `database` is the default one, for names in the config's expressions.
    pub fn new(endpoint: &MysqlEndpoint, database: Option<&str>) -> Self {
        let pool = Pool {
            login: Login::new(endpoint, database),
            address: endpoint.address(),
            server: OnceLock::new(),
            noted_others: Once::new(),
            is_vitess: OnceLock::new(),
            is_renumbered: AtomicBool::new(false),
            idle: Mutex::default(),
            busy: AtomicU32::new(0),
            losses: AtomicU32::new(0),
        };
        Self { pool: pool.into(), held: None }
    }

    /// Opens a snapshot, in which all work of the result is done. It ends with the last clone.
    pub fn snapshot(&self) -> Result<Self> {
        if self.is_vitess() {
            return Err(vitess::no_snapshots().into());
        }
        let conn = retry::when_lost(|| {
            let begin = |mut conn, outlet: &Outlet<Conn>| {
                results(&mut conn, Held::BEGIN).and_then(|_| outlet.send(conn))
            };
            self.use_up(begin).only()
        })?;
        let pool = self.pool.clone();
        let held = Held::new(conn, move |conn| pool.idle.lock().unwrap().push(conn));
        Ok(Self { held: Some(held.into()), ..self.clone() })
    }

    /// See [`Login::sends_password`].
    pub fn sends_password(&self) -> bool {
        self.pool.login.sends_password()
    }

    /// Known from the first connection on.
    pub fn is_vitess(&self) -> bool {
        self.pool.is_vitess.get() == Some(&true)
    }

    pub fn is_snapshot(&self) -> bool {
        self.held.is_some()
    }

    /// How often a connection has been lost so far. A restart of the server adds to that.
    pub fn losses(&self) -> u32 {
        self.pool.losses.load(Ordering::Relaxed)
    }

    pub(super) fn note_loss(&self) {
        self.pool.losses.fetch_add(1, Ordering::Relaxed);
        self.pool.idle.lock().unwrap().clear();
    }

    /// Runs `work` on a spare connection, and keeps that for later work if all went well.
    fn on_spare(
        &self,
        stage: &SharedStage,
        work: impl FnOnce(&mut Option<Conn>) -> Result<()>,
    ) -> Result<()> {
        self.pool.busy.fetch_add(1, Ordering::SeqCst);
        let result = self.spare(stage).and_then(|conn| {
            let mut slot = Some(conn);
            work(&mut slot)?;
            // A task that was dropped may be about to kill this connection.
            if stage.advance(Stage::Finished) {
                self.pool.idle.lock().unwrap().extend(slot);
            }
            Ok(())
        });
        self.pool.busy.fetch_sub(1, Ordering::SeqCst);
        result
    }

    /// An idle connection, or else a new one. Where MySQL allows no more, it waits for a busy one.
    fn spare(&self, stage: &SharedStage) -> Result<Conn> {
        loop {
            let idle = self.pool.idle.lock().unwrap().pop();
            match idle.map_or_else(|| self.connect(), Ok) {
                Err(error) if login_refusal::is_for_too_many(&error) && self.await_other_work(stage) => {}
                other => return other,
            }
        }
    }

    /// Waits until other work frees a connection. False if there is no such work, or the caller has gone.
    fn await_other_work(&self, stage: &SharedStage) -> bool {
        let Pool { busy, idle, .. } = &*self.pool;
        let none_idle = || idle.lock().unwrap().is_empty();
        let has_chance = busy.fetch_sub(1, Ordering::SeqCst) > 1 || !none_idle();
        while busy.load(Ordering::SeqCst) > 0 && none_idle() && stage.advance(Stage::Queued) {
            thread::sleep(cancel::TICK);
        }
        busy.fetch_add(1, Ordering::SeqCst);
        has_chance && stage.advance(Stage::Connecting)
    }

    /// A new connection. It has inherited no setting that changes a result, and leads to the same server as every other one of this run.
    fn connect(&self) -> Result<Conn> {
        let Pool { login, address, server, noted_others, is_vitess, is_renumbered, .. } = &*self.pool;
        for _ in 0..identity::TRIES {
            let mut conn = login.open()?;
            if is_vitess.get().is_none() {
                // The LIMIT overrides any `sql_select_limit`, which is not yet reset.
                let version = single(results(&mut conn, "SELECT @@version LIMIT 1")?.concat())?.text(0);
                is_vitess.get_or_init(|| vitess::is_version(&version));
            }
            let reset = if self.is_vitess() { vitess::SET_UP.into() } else { inherited::reset_sql() };
            let set_up = format!("{reset};\nSELECT {}, CONNECTION_ID()", identity::SQL);
            let session = single(results(&mut conn, &set_up)?.concat())?;
            is_renumbered.fetch_or(session.optional(1) != Some(conn.connection_id()), Ordering::Relaxed);
            let reached = session.text(0);
            if *server.get_or_init(|| reached.clone()) == reached {
                return Ok(conn);
            }
            noted_others.call_once(|| {
                console::note(&format!(
                    "{address} leads to more than one MySQL server; a run reads only one"
                ));
            });
        }
        Err(identity::leads_elsewhere(address).into())
    }

    /// Starts `work` on a connection. What it sends arrives through the task, one item ahead.
    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Conn, &Outlet<T>) -> Result<()> + Send + 'static,
    ) -> Task<T> {
        self.launch(|slot, outlet| slot.as_mut().map_or(Ok(()), |conn| work(conn, outlet)))
    }

    /// The same for work that does not give its connection back.
    pub fn use_up<T: Send + 'static>(
        &self,
        work: impl FnOnce(Conn, &Outlet<T>) -> Result<()> + Send + 'static,
    ) -> Task<T> {
        self.launch(|slot, outlet| slot.take().map_or(Ok(()), |conn| work(conn, outlet)))
    }

    /// `work` gets a slot with a connection in it.
    fn launch<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Option<Conn>, &Outlet<T>) -> Result<()> + Send + 'static,
    ) -> Task<T> {
        let direct = self.clone();
        self.held.iter().for_each(|held| held.take_turn());
        let (task, outlet, stage) = Task::new(self);
        thread::spawn(move || {
            let run = |slot: &mut Option<Conn>| {
                let running = slot.as_ref().map_or(Ok(Stage::Connecting), Stage::running_on)?;
                if stage.advance(running) { work(slot, &outlet) } else { Ok(()) }
            };
            let report = |result: Result<()>| {
                stage.advance(Stage::Finished);
                if result.as_ref().is_err_and(is_lost) {
                    direct.note_loss();
                }
                outlet.finish(result);
            };
            match &direct.held {
                Some(held) => held.lend(run, report),
                None => report(direct.on_spare(&stage, run)),
            }
        });
        task
    }

    /// Lets the next work have the snapshot, if this is one.
    pub(super) fn end_turn(&self, has_ended: bool) {
        self.held.iter().for_each(|held| held.end_turn(has_ended));
    }

    /// Runs `work` once on a connection, and waits for what it returns.
    pub fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Conn) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.start(|conn, outlet| outlet.send(work(conn)?)).only()
    }

    /// The results of several statements in one round trip, tried again if the connection drops.
    pub fn batch(&self, statements: &[String]) -> Result<Vec<Vec<Row>>> {
        retry::when_lost(|| {
            let sql = statements.join(";\n");
            self.run(move |conn| results(conn, &sql))
        })
    }

    /// Kills this user's statements that hold the mark. Best effort.
    pub fn kill_marked(&self, mark: &str) {
        let found = self.aside(format!(
            "SELECT ID FROM information_schema.PROCESSLIST WHERE ID <> CONNECTION_ID() AND INSTR(INFO, {}) > 0",
            crate::schema::mysql::quote::text(mark)
        ));
        for row in found.and_then(Result::ok).unwrap_or_default().concat() {
            self.kill("CONNECTION", row.text(0));
        }
    }

    /// Ends a `CONNECTION` or its `QUERY`, unless the id may mean another client's. Best effort.
    pub(super) fn kill(&self, what: &str, id: impl std::fmt::Display) {
        if !self.pool.is_renumbered.load(Ordering::Relaxed) {
            self.aside(format!("KILL {what} {id}"));
        }
    }

    /// Whether the server is working on a connection's statement, and is not stuck sending to us.
    pub(super) fn is_working_for(&self, id: u32) -> bool {
        // A proxy may move a session between its own connections, so work on any of them counts.
        let whose = match self.pool.is_renumbered.load(Ordering::Relaxed) {
            true => "ID <> CONNECTION_ID()".into(),
            false => format!("ID = {id}"),
        };
        match self.aside(format!(
            "SELECT 1 FROM information_schema.PROCESSLIST WHERE {whose} AND COMMAND NOT IN ('Sleep', 'Daemon') \
             AND IFNULL(STATE, '') NOT IN ('Sending to client', 'Writing to net')"
        )) {
            Some(Ok(results)) => results.iter().any(|rows| !rows.is_empty()),
            // A refusal to tell, or to take one more connection, is still a sign of life.
            Some(Err(error)) => login_refusal::of_ours(&error).is_some(),
            None => false,
        }
    }

    /// A question on a fresh connection that must be answered at once, or not at all.
    fn aside(&self, sql: String) -> Option<Result<Vec<Vec<Row>>>> {
        let (sender, receiver) = sync_channel(1);
        let direct = self.clone();
        thread::spawn(move || sender.send(direct.connect().and_then(|mut conn| results(&mut conn, &sql))));
        receiver.recv_timeout(PATIENCE / 2).ok()
    }
}

/// Every result of one or more statements, as text.
pub fn results(conn: &mut Conn, sql: &str) -> Result<Vec<Vec<Row>>> {
    let mut answer = conn.query_iter(sql).map_err(classify)?;
    let mut results = Vec::new();
    while let Some(result) = answer.iter() {
        results.push(result.map(|row| row.map(text_row).map_err(classify)).collect::<Result<_>>()?);
    }
    Ok(results)
}

fn text_row(row: mysql::Row) -> Row {
    let text = |value| match value {
        Value::Bytes(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
        _ => None,
    };
    Row(row.unwrap().into_iter().map(text).collect())
}

pub fn classify(error: Error) -> anyhow::Error {
    let lost = |why: anyhow::Error| why.context(Lost("the connection to MySQL failed".into()));
    match error {
        Error::MySqlError(error) if BROKEN_CONNECTION.contains(&error.code) => lost(error.into()),
        Error::MySqlError(error) => {
            Rejected { server: "MySQL", code: error.code.into(), message: scrub(&error.message) }.into()
        }
        Error::IoError(error) => lost(anyhow!("{error}")),
        Error::CodecError(error) => lost(anyhow!("{error}")),
        Error::DriverError(DriverError::CouldNotConnect(Some((_, why, _)))) => lost(anyhow!(why)),
        Error::DriverError(error @ (DriverError::ConnectTimeout | DriverError::CouldNotConnect(_))) => {
            lost(anyhow!("{error}"))
        }
        other => anyhow!("MySQL: {}", scrub(&other.to_string())),
    }
}
