//! Making sure that a read sees what the binlog holds. MySQL logs a transaction first, and
//! commits it afterwards.

use std::time::Duration;

use anyhow::Result;

use super::Binlog;
use crate::problem::server_code;
use crate::row::Row;
use crate::source::mysql::reader::Link;
use crate::source::mysql::variables;
use crate::{cancel, retry};

/// Where the server shows no commit in progress, this long is allowed for the disk.
const UNSEEN_COMMIT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(5);

/// Every commit holds this lock from before it is logged until it is visible.
const COMMITTING: &str = "SELECT OWNER_THREAD_ID, OWNER_EVENT_ID, OBJECT_INSTANCE_BEGIN FROM performance_schema.metadata_locks \
    WHERE OBJECT_TYPE = 'COMMIT' AND LOCK_TYPE = 'INTENTION_EXCLUSIVE' AND LOCK_STATUS = 'GRANTED'";
const IS_WATCHED: &str = "SELECT 1 FROM performance_schema.setup_instruments \
    WHERE NAME = 'wait/lock/metadata/sql/mdl' AND ENABLED = 'YES' AND VERSION() NOT LIKE '%MariaDB%'";

impl Binlog {
    /// Whether the transactions that wrote these rows have committed. Each is `FROM ... WHERE ...`.
    /// A shared lock on a row is granted only then, and we hold it for one short statement.
    pub fn have_committed(&self, rows: &[String]) -> Result<bool> {
        if rows.is_empty() {
            return Ok(true);
        }
        let reads = rows.iter().flat_map(|row| {
            [
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED".into(),
                format!("SELECT * {row} LOCK IN SHARE MODE"),
            ]
        });
        let patience = |seconds: &str| format!("SET innodb_lock_wait_timeout = {seconds}");
        let statements: Vec<String> =
            [patience("1")].into_iter().chain(reads).chain([patience("DEFAULT")]).collect();
        match self.direct.batch(&statements) {
            Err(error) if server_code(&error).is_some() => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// Waits until all that was logged at the first call is visible, in tables whose keys we have not read.
    pub fn await_commits(&self) -> Result<()> {
        let mut awaited = self.awaited.lock().unwrap();
        if !*awaited && !self.watch_commits()? {
            self.outwait_commits()?;
        }
        *awaited = true;
        Ok(())
    }

    /// Whether the commits that are in progress now were seen to end. It is a quick no where the
    /// server does not show them.
    pub fn watch_commits(&self) -> Result<bool> {
        let mut committing = match self.direct.batch(&[IS_WATCHED.into(), COMMITTING.into()]) {
            Ok(mut answers) if !answers[0].is_empty() => answers.remove(1),
            Err(error) if server_code(&error).is_none() => return Err(error),
            _ => return Ok(false),
        };
        // A busy session may be seen in one commit after another, but not for ever.
        for _ in 0..(UNSEEN_COMMIT.as_millis() / POLL.as_millis()) {
            if committing.is_empty() {
                return Ok(true);
            }
            cancel::sleep(POLL)?;
            let now: Vec<Row> = self.direct.batch(&[COMMITTING.into()])?.concat();
            committing.retain(|lock| now.contains(lock));
        }
        Ok(false)
    }

    /// Waits out the two delays that a server can be set to put between logging and committing.
    fn outwait_commits(&self) -> Result<()> {
        cancel::sleep(UNSEEN_COMMIT + Duration::from_micros(self.commit_delay_micros))?;
        let semi_sync = |counters: &[&str]| -> Result<u64> {
            let names: Vec<String> = ["source", "master"]
                .iter()
                .flat_map(|role| counters.iter().map(move |name| format!("Rpl_semi_sync_{role}_{name}")))
                .collect();
            let names: Vec<&str> = names.iter().map(String::as_str).collect();
            let status =
                retry::when_lost(|| variables::global_status(&Link::Direct(self.direct.clone()), &names))?;
            Ok(status.values().filter_map(|value| value.parse::<u64>().ok()).sum())
        };
        let answered = semi_sync(&["yes_tx", "no_tx"])?;
        while semi_sync(&["wait_sessions"])? > 0 && semi_sync(&["yes_tx", "no_tx"])? == answered {
            cancel::sleep(cancel::TICK)?;
        }
        Ok(())
    }
}
