//! Our own connections to MySQL.
//!
//! The driver blocks and cannot be interrupted, so each piece of work runs on its own thread
//! while the caller watches for a signal or a dead link.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use mysql::prelude::Queryable;
use mysql::{Conn, DriverError, Error, Value};

use super::endpoint::MysqlEndpoint;
use super::held::Held;
use super::login::Login;
use super::{identity, inherited};
use crate::problem::{Lost, Rejected, is_lost, server_code};
use crate::row::{Row, single};
use crate::secret::scrub;
use crate::{cancel, console, retry};

/// How long a server may take over a question that costs it nothing.
const PATIENCE: Duration = Duration::from_secs(5);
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
    idle: Mutex<Vec<Conn>>,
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
            idle: Mutex::default(),
            losses: AtomicU32::new(0),
        };
        Self { pool: pool.into(), held: None }
    }

    /// Opens a snapshot, in which all work of the result is done. It ends with the last clone.
    pub fn snapshot(&self) -> Result<Self> {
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

    pub fn is_snapshot(&self) -> bool {
        self.held.is_some()
    }

    /// How often a connection has been lost so far. A restart of the server adds to that.
    pub fn losses(&self) -> u32 {
        self.pool.losses.load(Ordering::Relaxed)
    }

    fn note_loss(&self) {
        self.pool.losses.fetch_add(1, Ordering::Relaxed);
        self.pool.idle.lock().unwrap().clear();
    }

    /// An idle connection, or else a new one.
    fn spare(&self) -> Result<Conn> {
        let idle = self.pool.idle.lock().unwrap().pop();
        idle.map_or_else(|| self.connect(), Ok)
    }

    /// A new connection. It has inherited no setting that changes a result, and leads to the same server as every other one of this run.
    fn connect(&self) -> Result<Conn> {
        let Pool { login, address, server, noted_others, .. } = &*self.pool;
        let set_up = format!("{};\nSELECT {}", inherited::reset_sql(), identity::SQL);
        for _ in 0..identity::TRIES {
            let mut conn = login.open()?;
            let reached = single(results(&mut conn, &set_up)?.concat())?.text(0);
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
        let (sender, receiver) = sync_channel(1);
        let connection_id = Arc::new(AtomicU32::new(0));
        let (direct, id) = (self.clone(), connection_id.clone());
        self.held.iter().for_each(|held| held.take_turn());
        thread::spawn(move || {
            let outlet = Outlet(sender);
            let run = |slot: &mut Option<Conn>| {
                id.store(slot.as_ref().map_or(0, Conn::connection_id), Ordering::Relaxed);
                work(slot, &outlet)
            };
            let report = |result: Result<()>| {
                id.store(FINISHED, Ordering::Relaxed);
                if result.as_ref().is_err_and(is_lost) {
                    direct.note_loss();
                }
                outlet.0.send(result.map(|()| None)).ok();
            };
            match &direct.held {
                Some(held) => held.lend(run, report),
                None => report(direct.spare().and_then(|conn| {
                    let mut slot = Some(conn);
                    run(&mut slot)?;
                    // A task that was dropped may be about to kill this connection.
                    if id.swap(FINISHED, Ordering::Relaxed) != ABANDONED {
                        direct.pool.idle.lock().unwrap().extend(slot);
                    }
                    Ok(())
                })),
            }
        });
        Task { direct: self.clone(), receiver, connection_id, heard: Instant::now(), misses: 0 }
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
            self.aside(format!("KILL {}", row.text(0)));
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

/// Marks in place of a connection id.
const FINISHED: u32 = u32::MAX;
const ABANDONED: u32 = u32::MAX - 1;

pub struct Outlet<T>(SyncSender<Result<Option<T>>>);

impl<T> Outlet<T> {
    /// Blocks while the caller is behind, and fails once the caller has gone.
    pub fn send(&self, item: T) -> Result<()> {
        self.0.send(Ok(Some(item))).map_err(|_| anyhow!("nobody waits for these rows"))
    }
}

/// Work in progress on one connection. Dropping it kills the statement on the server.
pub struct Task<T> {
    direct: Direct,
    receiver: Receiver<Result<Option<T>>>,
    connection_id: Arc<AtomicU32>,
    heard: Instant,
    misses: u8,
}

pub enum Polled<T> {
    Item(T),
    Waiting,
    Finished,
}

impl<T> Task<T> {
    /// Waits for the one item of the work, and for its end.
    fn only(mut self) -> Result<T> {
        let value = self.next()?.context("MySQL sent no answer")?;
        self.next()?;
        Ok(value)
    }

    pub fn next(&mut self) -> Result<Option<T>> {
        loop {
            match self.poll()? {
                Polled::Item(item) => return Ok(Some(item)),
                Polled::Finished => return Ok(None),
                Polled::Waiting => {}
            }
        }
    }

    /// Waits a moment for the next item.
    pub fn poll(&mut self) -> Result<Polled<T>> {
        cancel::check()?;
        match self.receiver.recv_timeout(cancel::TICK) {
            Ok(message) => {
                (self.heard, self.misses) = (Instant::now(), 0);
                Ok(message?.map_or(Polled::Finished, Polled::Item))
            }
            Err(RecvTimeoutError::Disconnected) => Err(anyhow!("the MySQL driver stopped unexpectedly")),
            Err(RecvTimeoutError::Timeout) => self.check_link().map(|()| Polled::Waiting),
        }
    }

    /// A statement may be silent for an hour, so silence alone is no fault. It is one when the
    /// server, asked twice, is not working on the statement or is stuck sending to us.
    fn check_link(&mut self) -> Result<()> {
        if self.heard.elapsed() < PATIENCE {
            return Ok(());
        }
        let id = self.connection_id.load(Ordering::Relaxed);
        if id == 0 {
            return Err(Lost(format!("no answer within {PATIENCE:?}")).into());
        }
        let working = match self.direct.aside(format!(
            "SELECT 1 FROM information_schema.PROCESSLIST WHERE ID = {id} AND COMMAND <> 'Sleep' \
             AND IFNULL(STATE, '') NOT IN ('Sending to client', 'Writing to net')"
        )) {
            Some(Ok(results)) => results.iter().any(|rows| !rows.is_empty()),
            // A refusal to tell is still a sign of life.
            Some(Err(error)) => server_code(&error).is_some(),
            None => false,
        };
        (self.heard, self.misses) = (Instant::now(), if working { 0 } else { self.misses + 1 });
        if self.misses == 2 {
            self.direct.note_loss();
            return Err(Lost("the connection to MySQL fell silent".into()).into());
        }
        Ok(())
    }
}

impl<T> Task<T> {
    /// Ends the statement and spares its connection. False if the work does not end soon.
    fn break_off(&self, id: u32) -> bool {
        let deadline = Instant::now() + PATIENCE;
        self.direct.aside(format!("KILL QUERY {id}"));
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if let Ok(Ok(None) | Err(_)) = self.receiver.recv_timeout(left) {
                return true;
            }
        }
        false
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        let id = self.connection_id.swap(ABANDONED, Ordering::Relaxed);
        // Other work may yet need the snapshot, unless its link is dead or the run is ending.
        let may_spare = self.direct.is_snapshot() && self.misses < 2 && !cancel::signalled();
        let has_ended = id == FINISHED || (may_spare && self.break_off(id));
        if !has_ended && id != 0 {
            self.direct.aside(format!("KILL {id}"));
        }
        self.direct.held.iter().for_each(|held| held.end_turn(has_ended));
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
