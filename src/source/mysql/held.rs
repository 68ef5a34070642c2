//! A connection that holds a snapshot open. Work takes turns on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex};
use std::thread;

use anyhow::Result;
use mysql::Conn;
use mysql::prelude::Queryable;

use super::inherited;
use crate::problem::{moved, server_code};

/// Frees the tables that were read, so that no DDL, and no write behind it, waits for an idle
/// snapshot. It fails if an error has ended the transaction.
const AFTER_EACH_TURN: &str = "ROLLBACK TO SAVEPOINT clickferry";

pub struct Held {
    conn: Mutex<Option<Conn>>,
    is_gone: AtomicBool,
    is_busy: Mutex<bool>,
    freed: Condvar,
    recycle: Option<Box<dyn FnOnce(Conn) + Send + Sync>>,
}

impl Held {
    /// The clock stops too, so that a `where` with NOW() finds the same rows in each statement.
    pub const BEGIN: &str = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY; SAVEPOINT clickferry;
        SET wait_timeout = 2000000 /*!50708 , timestamp = @@timestamp */;
        /*M!100307 EXECUTE IMMEDIATE IF(@@secure_timestamp = 'NO', 'SET timestamp = @@timestamp', 'DO 0') */
          /*!50708 DO 0 */";

    /// `conn` has run [`Self::BEGIN`]. `recycle` gets it back as it was before.
    pub fn new(conn: Conn, recycle: impl FnOnce(Conn) + Send + Sync + 'static) -> Self {
        Self {
            conn: Mutex::new(Some(conn)),
            is_gone: AtomicBool::new(false),
            is_busy: Mutex::new(false),
            freed: Condvar::new(),
            recycle: Some(Box::new(recycle)),
        }
    }

    pub fn take_turn(&self) {
        *self.freed.wait_while(self.is_busy.lock().unwrap(), |is_busy| *is_busy).unwrap() = true;
    }

    /// Work that has not ended may never give the connection back.
    pub fn end_turn(&self, has_ended: bool) {
        self.is_gone.fetch_or(!has_ended, Ordering::Relaxed);
        *self.is_busy.lock().unwrap() = false;
        self.freed.notify_one();
    }

    /// Runs `work` on the connection, and hands its result to `report`.
    pub fn lend(&self, work: impl FnOnce(&mut Option<Conn>) -> Result<()>, report: impl FnOnce(Result<()>)) {
        let slot = (!self.is_gone.load(Ordering::Relaxed)).then(|| self.conn.lock().unwrap());
        let Some(mut slot) = slot.filter(|slot| slot.is_some()) else {
            return report(Err(moved("the connection that held MySQL's snapshot was lost")));
        };
        let result = work(&mut slot);
        // After any other error, unread rows may be left on it.
        let is_sound = result.as_ref().err().is_none_or(|error| server_code(error).is_some());
        report(result);
        slot.take_if(|conn| !is_sound || conn.query_drop(AFTER_EACH_TURN).is_err());
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let conn = self.conn.get_mut().unwrap().take().filter(|_| !*self.is_gone.get_mut());
        if let Some((mut conn, recycle)) = conn.zip(self.recycle.take()) {
            thread::spawn(move || {
                super::direct::results(&mut conn, &inherited::reset_sql()).map(|_| recycle(conn))
            });
        }
    }
}
