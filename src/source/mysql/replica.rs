//! How far behind and how busy the source is.

use anyhow::Result;
use mysql::prelude::Queryable;

use super::direct::classify;
use super::reader::{Link, Reader, Scan};
use super::variables;
use crate::problem::server_code;
use crate::retry;
use crate::schema::mysql::select::Condition;

const SYNTAX_ERROR: u32 = 1064;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replication {
    NoReplica,
    /// The lag in seconds is not known through ClickHouse.
    Running {
        lag: Option<u64>,
    },
    Stopped,
    /// The grants do not let us see.
    Hidden,
}

impl Replication {
    pub fn lag(self) -> Option<u64> {
        match self {
            Self::Running { lag } => lag,
            _ => None,
        }
    }
}

pub fn replication(reader: &Reader) -> Result<Replication> {
    let seen = match &reader.link {
        Link::Direct(direct) => retry::when_lost(|| direct.run(shown_status)),
        Link::Gateway(_) => service_states(reader),
    };
    match seen {
        Err(error) if server_code(&error).is_some() => Ok(Replication::Hidden),
        other => other,
    }
}

/// One row per channel. The statement and its columns were renamed in MySQL 8.0.22.
fn shown_status(conn: &mut mysql::Conn) -> Result<Replication> {
    let channels: Vec<mysql::Row> = match conn.query("SHOW REPLICA STATUS").map_err(classify) {
        Err(error) if server_code(&error) == Some(SYNTAX_ERROR) => {
            conn.query("SHOW SLAVE STATUS").map_err(classify)?
        }
        other => other?,
    };
    let field = |row: &mysql::Row, names: [&str; 2]| {
        names.iter().find_map(|&name| row.get::<Option<String>, _>(name)?)
    };
    let runs = |row: &mysql::Row| {
        [["Replica_IO_Running", "Slave_IO_Running"], ["Replica_SQL_Running", "Slave_SQL_Running"]]
            .iter()
            .all(|&names| field(row, names).as_deref() == Some("Yes"))
    };
    let lag = |row| field(row, ["Seconds_Behind_Source", "Seconds_Behind_Master"])?.parse().ok();
    Ok(summary(channels.iter().map(runs).collect(), channels.iter().filter_map(lag).max()))
}

fn service_states(reader: &Reader) -> Result<Replication> {
    let scan = |table| Scan {
        database: "performance_schema",
        table,
        columns: vec!["SERVICE_STATE"],
        condition: Condition::everything(),
    };
    let states =
        reader.scan_all(&[scan("replication_connection_status"), scan("replication_applier_status")])?;
    Ok(summary(states.concat().iter().map(|row| row.get(0) == Some("ON")).collect(), None))
}

fn summary(running: Vec<bool>, lag: Option<u64>) -> Replication {
    match (running.is_empty(), running.contains(&false)) {
        (true, _) => Replication::NoReplica,
        (_, true) => Replication::Stopped,
        _ => Replication::Running { lag },
    }
}

pub fn threads_running(reader: &Reader) -> Result<u64> {
    let status = retry::when_lost(|| variables::global_status(&reader.link, &["Threads_running"]))?;
    Ok(status.get("threads_running").and_then(|threads| threads.parse().ok()).unwrap_or(0))
}
