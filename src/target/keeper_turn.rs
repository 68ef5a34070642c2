//! Taking turns at a Replicated table whose other replicas our server cannot ask, for want of a cluster or a grant.
//!
//! The turn is a table with a fixed path and replica name in Keeper, which only one server can have.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::connection::{ACCESS_DENIED, Connection};
use super::mutations::Wait;
use crate::plan::work_tables::{WorkTablePrefix, drop_tables};
use crate::problem::{problem, server_code};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName, TargetTable};
use crate::{cancel, console};

pub const ROLE: &str = "turn";
/// Another server has the table, or is dropping it just now.
const TAKEN: [u32; 2] = [253, 415];
const PATIENCE: Duration = Duration::from_secs(60);

pub struct KeeperTurn {
    clickhouse: Connection,
    table: TableName,
}

impl KeeperTurn {
    /// `None` where the ordinary turn, which the caller has, reaches all replicas.
    pub fn take(
        clickhouse: &Connection,
        target: &TargetTable,
        prefix: &WorkTablePrefix,
    ) -> Result<Option<Self>> {
        if !target.storage().is_replicated()
            || clickhouse.server.is_cloud
            || clickhouse.neighbours()?.is_some()
        {
            return Ok(None);
        }
        let turn = Self { clickhouse: clickhouse.clone(), table: prefix.name(ROLE) };
        let create = format!(
            "CREATE TABLE IF NOT EXISTS {} (turn UInt8) ENGINE = ReplicatedMergeTree('/clickferry/turns/{}', 'turn') ORDER BY ()",
            turn.table.sql(),
            prefix.table
        );
        let pattern = format!("^{OWN_PREFIX}{}_.*_{ROLE}$", prefix.table);
        let here = format!(
            "SELECT name FROM system.tables WHERE database = {} AND match(name, '{pattern}')",
            quote::text(&prefix.database)
        );
        let (started, mut wait) = (Instant::now(), Wait::new());
        loop {
            match clickhouse.execute(&create) {
                Err(error) if server_code(&error).is_some_and(|code| TAKEN.contains(&code)) => {}
                Err(error) if server_code(&error) == Some(ACCESS_DENIED) => {
                    console::warn(&format!(
                        "runs into {} through different replicas cannot be kept apart: send all through one, or add the grants that `clickferry doctor` prints",
                        target.name
                    ));
                    return Ok(None);
                }
                created => return created.map(|()| Some(turn)),
            }
            // One on our own server is a dead run's.
            for dead in clickhouse.rows(&here)? {
                give_up(clickhouse, &TableName::new(&prefix.database, dead.text(0)))?;
            }
            let cause = format!(
                "a run through another replica is publishing into {}, or has died in that",
                target.name
            );
            if started.elapsed() > PATIENCE {
                return Err(problem(
                    cause,
                    "wait for it; if it has died, run any copy through that replica, which clears up",
                ));
            }
            wait.pause(|| format!("waiting: {cause}"))?;
        }
    }
}

/// Without SYNC, the path would stay taken for minutes.
pub fn give_up(clickhouse: &Connection, table: &TableName) -> Result<()> {
    clickhouse.execute(&(drop_tables([table]) + " SYNC"))
}

impl Drop for KeeperTurn {
    fn drop(&mut self) {
        // If this fails, the next run through this server drops it.
        cancel::shielded(|| give_up(&self.clickhouse, &self.table).ok());
    }
}
