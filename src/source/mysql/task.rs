//! Work in progress on one of our connections to MySQL, as its thread and its caller see it.

use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use mysql::Conn;

use super::direct::{Direct, PATIENCE};
use crate::cancel;
use crate::problem::Lost;

#[derive(Default)]
pub enum Stage {
    #[default]
    Connecting,
    /// MySQL allows no more connections, so the work waits for one of ours.
    Queued,
    /// With a second handle on the connection's socket, by which the caller can close it.
    Running {
        id: u32,
        socket: TcpStream,
    },
    Finished,
    /// The caller has gone.
    Abandoned,
}

impl Stage {
    pub fn running_on(conn: &Conn) -> Result<Self> {
        // SAFETY: the descriptor stays open for as long as `conn` is borrowed.
        let socket = unsafe { BorrowedFd::borrow_raw(conn.as_raw_fd()) }.try_clone_to_owned()?;
        Ok(Self::Running { id: conn.connection_id(), socket: socket.into() })
    }
}

#[derive(Clone, Default)]
pub struct SharedStage(Arc<Mutex<Stage>>);

impl SharedStage {
    fn lock(&self) -> MutexGuard<'_, Stage> {
        self.0.lock().unwrap()
    }

    /// False, and no change, if the caller has gone.
    pub fn advance(&self, next: Stage) -> bool {
        let mut stage = self.lock();
        let is_wanted = !matches!(*stage, Stage::Abandoned);
        if is_wanted {
            *stage = next;
        }
        is_wanted
    }
}

pub struct Outlet<T>(SyncSender<Result<Option<T>>>);

impl<T> Outlet<T> {
    /// Blocks while the caller is behind, and fails once the caller has gone.
    pub fn send(&self, item: T) -> Result<()> {
        self.0.send(Ok(Some(item))).map_err(|_| anyhow!("nobody waits for these rows"))
    }

    pub(super) fn finish(&self, result: Result<()>) {
        self.0.send(result.map(|()| None)).ok();
    }
}

/// Work in progress on one connection. Dropping it kills the statement on the server.
pub struct Task<T> {
    direct: Direct,
    receiver: Receiver<Result<Option<T>>>,
    stage: SharedStage,
    heard: Instant,
    misses: u8,
}

pub enum Polled<T> {
    Item(T),
    Waiting,
    Finished,
}

impl<T> Task<T> {
    /// The task, and what its thread takes.
    pub(super) fn new(direct: &Direct) -> (Self, Outlet<T>, SharedStage) {
        let ((sender, receiver), stage) = (sync_channel(1), SharedStage::default());
        let task =
            Self { direct: direct.clone(), receiver, stage: stage.clone(), heard: Instant::now(), misses: 0 };
        (task, Outlet(sender), stage)
    }

    /// Waits for the one item of the work, and for its end.
    pub(super) fn only(mut self) -> Result<T> {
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
        let id = match *self.stage.lock() {
            Stage::Connecting => return Err(Lost(format!("no answer within {PATIENCE:?}")).into()),
            Stage::Running { id, .. } => Some(id),
            _ => None,
        };
        let working = id.is_none_or(|id| self.direct.is_working_for(id));
        (self.heard, self.misses) = (Instant::now(), if working { 0 } else { self.misses + 1 });
        if self.misses == 2 {
            self.direct.note_loss();
            return Err(Lost("the connection to MySQL fell silent".into()).into());
        }
        Ok(())
    }

    /// Ends the statement, if it has begun, and spares its connection. False if the work does not end soon.
    fn break_off(&self, stage: &Stage) -> bool {
        let deadline = Instant::now() + PATIENCE;
        if let Stage::Running { id, .. } = stage {
            self.direct.kill("QUERY", id);
        }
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
        let stage = std::mem::replace(&mut *self.stage.lock(), Stage::Abandoned);
        // Other work may yet need the snapshot, unless its link is dead or the run is ending.
        let may_spare = self.direct.is_snapshot() && self.misses < 2 && !cancel::signalled();
        let has_ended = matches!(stage, Stage::Finished) || (may_spare && self.break_off(&stage));
        if let (Stage::Running { id, socket }, false) = (stage, has_ended) {
            self.direct.kill("CONNECTION", id);
            // Where no KILL gets through, a proxy or the server ends the statement on seeing this.
            socket.shutdown(Shutdown::Both).ok();
        }
        self.direct.end_turn(has_ended);
    }
}
