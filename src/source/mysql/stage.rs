//! How far a piece of work on a MySQL connection has come, as its thread and its caller both see it.

use std::net::TcpStream;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use mysql::Conn;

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
    pub fn lock(&self) -> MutexGuard<'_, Stage> {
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
