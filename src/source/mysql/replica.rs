//! How far behind and how busy the source is.

use anyhow::Result;
use mysql::prelude::Queryable;

use super::direct::classify;
use super::reader::{Link, Reader, Scan};
use super::{cluster, variables};
use crate::problem::server_code;
use crate::retry;
use crate::row::Row;
use crate::schema::mysql::select::Condition;

const SYNTAX_ERROR: u32 = 1064;

/// From best to worst, so that the greatest of a server's channels speaks for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Replication {
    NoReplica,
    /// So many seconds behind.
    Running {
        lag: u64,
    },
    /// It is running, and this is why its lag is not known.
    Untimed {
        why: &'static str,
    },
    /// The grants do not let us see.
    Hidden,
    /// The same for a member of Group Replication, which takes another grant.
    HiddenGroup,
    Stopped,
}

impl Replication {
    pub fn lag(self) -> Option<u64> {
        match self {
            Self::Running { lag } => Some(lag),
            _ => None,
        }
    }
}

pub fn replication(reader: &Reader) -> Result<Replication> {
    let channels = match &reader.link {
        Link::Direct(direct) => retry::when_lost(|| direct.run(shown_status)),
        Link::Gateway(_) => service_states(reader),
    };
    Ok(match (or_if_rejected(channels, Replication::Hidden)?, cluster::membership(reader)?) {
        // A cluster that is fed by a channel is mostly behind by that channel's lag.
        (channels @ Replication::Running { .. }, Replication::Untimed { .. }) => channels,
        (channels, membership) => channels.max(membership),
    })
}

pub(super) fn or_if_rejected(seen: Result<Replication>, instead: Replication) -> Result<Replication> {
    seen.or_else(|error| if server_code(&error).is_some() { Ok(instead) } else { Err(error) })
}

/// One row per channel. The statement and its columns were renamed in MySQL 8.0.22.
fn shown_status(conn: &mut mysql::Conn) -> Result<Replication> {
    let channels: Vec<mysql::Row> = match conn.query("SHOW REPLICA STATUS").map_err(classify) {
        Err(error) if server_code(&error) == Some(SYNTAX_ERROR) => {
            conn.query("SHOW SLAVE STATUS").map_err(classify)?
        }
        other => other?,
    };
    let state = |row: &mysql::Row| {
        let field = |names: &[&str]| names.iter().find_map(|&name| row.get::<Option<String>, _>(name)?);
        let runs = [["Replica_IO_Running", "Slave_IO_Running"], ["Replica_SQL_Running", "Slave_SQL_Running"]]
            .iter()
            .all(|names| field(names).as_deref() == Some("Yes"));
        let lag = field(&["Seconds_Behind_Source", "Seconds_Behind_Master"]).and_then(|lag| lag.parse().ok());
        let running = lag.map_or(Replication::Untimed { why: "MySQL does not show it" }, |lag| {
            Replication::Running { lag }
        });
        channel(&field(&["Channel_Name"]).unwrap_or_default(), runs.then_some(running))
    };
    Ok(channels.iter().map(state).max().unwrap_or(Replication::NoReplica))
}

fn service_states(reader: &Reader) -> Result<Replication> {
    let scan = |table| Scan {
        database: "performance_schema",
        table,
        columns: vec!["CHANNEL_NAME", "SERVICE_STATE"],
        condition: Condition::everything(),
    };
    let states =
        reader.scan_all(&[scan("replication_connection_status"), scan("replication_applier_status")])?;
    let running = Replication::Untimed { why: "it can be seen only on a direct connection to MySQL" };
    let state = |row: &Row| channel(&row.text(0), (row.get(1) == Some("ON")).then_some(running));
    Ok(states.concat().iter().map(state).max().unwrap_or(Replication::NoReplica))
}

/// A group's own channels say little: that for recovery is off in a healthy member.
fn channel(name: &str, if_running: Option<Replication>) -> Replication {
    match name {
        "group_replication_applier" | "group_replication_recovery" => Replication::NoReplica,
        _ => if_running.unwrap_or(Replication::Stopped),
    }
}

pub fn threads_running(reader: &Reader) -> Result<u64> {
    let status = retry::when_lost(|| variables::global_status(&reader.link, &["Threads_running"]))?;
    Ok(status.get("threads_running").and_then(|threads| threads.parse().ok()).unwrap_or(0))
}
