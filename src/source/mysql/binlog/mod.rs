//! MySQL's binlog, as a list of the keys that changed. No value of a row is taken from it.

mod gtid;
mod image;
mod scan;
pub mod statement;
pub mod table;
mod value;
mod visibility;
pub mod watch;

use std::fmt;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::stamp::Stamp;
use crate::problem::{Problem, ProblemKind, problem, server_code};
use crate::retry;
use crate::source::mysql::direct::Direct;
use crate::source::mysql::reader::Reader;
use crate::source::mysql::replica::Replication;
use crate::source::mysql::variables;

const SYNTAX_ERROR: u32 = 1064;
const ACCESS_DENIED: [u32; 2] = [1045, 1227];
pub const GRANT: &str = "GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.*";
const OR_VERSIONS: &str = "or use --version-column";

/// Why the binlog cannot tell the whole story.
pub type Reason = String;

/// A place between two transactions.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub file: String,
    pub offset: u64,
    /// When the file was begun. After a reset, another file has the same name.
    pub file_begun: u32,
}

impl Position {
    /// Files are numbered in their names.
    pub fn is_after(&self, file: &str, offset: u64) -> bool {
        (self.file.len(), self.file.as_str(), self.offset) > (file.len(), file, offset)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}

/// Where a scope goes on from in the binlog, and what must be known of the time before.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    #[serde(flatten)]
    pub position: Position,
    pub stamp: Stamp,
    /// The XA transactions that were prepared by then, and hold none of the scope's rows.
    pub unrelated_xa: Vec<String>,
    /// Whether all that was logged by then was known to be visible before the rows were read.
    pub awaited: bool,
    /// Where the server has GTIDs, which also hold on its replicas: those logged by then, and those
    /// of which the rows that were read may hold changes.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub gtids: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub gtids_read: String,
}

/// A binlog that holds every change of rows, and that we may read.
#[derive(Clone)]
pub struct Binlog {
    direct: Direct,
    /// Whether transactions become visible in the order in which they are logged.
    ordered_commits: bool,
    logs_cascades: bool,
    ignores_case: bool,
    commit_delay_micros: u64,
    is_mariadb: bool,
    has_gtids: bool,
    /// The last end that was looked up, for when its file was begun.
    known_end: Arc<Mutex<Position>>,
}

impl Binlog {
    /// A [`Problem`] says why this server's binlog is of no use.
    pub fn open(reader: &Reader, replication: Replication) -> Result<Self> {
        let unusable = |cause: &str, fix: &str| Err(problem(cause, format!("{fix}, {OR_VERSIONS}")));
        let Some(direct) = reader.direct() else {
            return unusable(
                "the binlog needs a direct connection to MySQL",
                "open a tunnel to MySQL as well",
            );
        };
        let names = [
            "log_bin",
            "binlog_format",
            "log_replica_updates",
            "log_slave_updates",
            "gtid_slave_pos",
            "gtid_mode",
            "binlog_order_commits",
            "binlog_group_commit_sync_delay",
            "innodb_native_foreign_keys",
            "lower_case_table_names",
        ];
        let variables = retry::when_lost(|| variables::global_variables(&reader.link, &names))?;
        let get = |name: &str| variables.get(name).map_or("", String::as_str);
        let is_replica = match replication {
            _ if reader.server.is_galera() => true,
            Replication::NoReplica => false,
            // MariaDB hides its replication from most users, but not the trace of it.
            Replication::Hidden if reader.server.is_mariadb() => {
                let status =
                    retry::when_lost(|| variables::global_status(&reader.link, &["Slaves_running"]))?;
                !get("gtid_slave_pos").is_empty()
                    || status.get("slaves_running").is_none_or(|running| running != "0")
            }
            _ => true,
        };
        if get("log_bin") != "ON" {
            return unusable("MySQL's binlog is off", "turn on log_bin");
        }
        if get("binlog_format") != "ROW" {
            let cause = format!(
                "binlog_format is {}, so statements are logged in place of rows",
                get("binlog_format")
            );
            return unusable(&cause, "set binlog_format = ROW");
        }
        let status = match direct.batch(&["SHOW BINARY LOG STATUS".into()]) {
            Err(error) if server_code(&error) == Some(SYNTAX_ERROR) => {
                direct.batch(&["SHOW MASTER STATUS".into()])
            }
            other => other,
        };
        let status = match status {
            Err(error) if server_code(&error).is_some() => {
                return Err(lacks_grant(
                    "the MySQL user lacks REPLICATION CLIENT, which the binlog needs".into(),
                ));
            }
            other => other?.concat(),
        };
        if status.iter().any(|row| !row.text(2).is_empty() || !row.text(3).is_empty()) {
            return unusable(
                "the binlog has a filter, which can leave changes out",
                "remove binlog-do-db and binlog-ignore-db",
            );
        }
        if is_replica && get("log_replica_updates") != "ON" && get("log_slave_updates") != "ON" {
            let name = if variables.contains_key("log_replica_updates") { "replica" } else { "slave" };
            return unusable(
                "this replica does not log the updates that it applies",
                &format!("turn on log_{name}_updates"),
            );
        }
        let binlog = Self {
            direct: direct.clone(),
            ordered_commits: get("binlog_order_commits") != "OFF",
            logs_cascades: get("innodb_native_foreign_keys") == "OFF" && !is_replica,
            ignores_case: get("lower_case_table_names") != "0",
            is_mariadb: reader.server.is_mariadb(),
            has_gtids: reader.server.is_mariadb() || get("gtid_mode") == "ON",
            known_end: Arc::default(),
            commit_delay_micros: get("binlog_group_commit_sync_delay").parse().unwrap_or(0),
        };
        let last = status.first().context("MySQL lists no binlog file")?;
        match binlog.position(last.text(0), last.number(1)?) {
            Err(error) if server_code(&error).is_some_and(|code| ACCESS_DENIED.contains(&code)) => {
                Err(lacks_grant("the MySQL user lacks REPLICATION SLAVE, which the binlog needs".into()))
            }
            Err(error) if server_code(&error).is_some() => unusable(
                &format!("the binlog cannot be read ({error:#})"),
                "connect to MySQL itself, not to a proxy",
            ),
            other => other.map(|_| binlog),
        }
    }

    /// Where the log ends now.
    pub fn end(&self) -> Result<Position> {
        let (file, offset) = self.files()?.pop().context("MySQL lists no binlog file")?;
        self.position(file, offset)
    }

    fn position(&self, file: String, offset: u64) -> Result<Position> {
        let mut known = self.known_end.lock().unwrap();
        let is_known = known.file == file && known.offset <= offset;
        let file_begun = if is_known { known.file_begun } else { self.file_begun(&file)? };
        *known = Position { file, offset, file_begun };
        Ok(known.clone())
    }

    /// The end, once all that was logged by then is visible; or without `awaited`, if that takes long.
    pub fn settled_end(&self) -> Result<Bookmark> {
        let (gtids, position) = (self.logged_gtids()?, self.end()?);
        Ok(Bookmark { awaited: self.await_commits(&position)?, position, gtids, ..Bookmark::default() })
    }

    /// Each file with its size, oldest first. The last size is where the log ends.
    fn files(&self) -> Result<Vec<(String, u64)>> {
        let rows = self.direct.batch(&["SHOW BINARY LOGS".into()])?.concat();
        rows.iter().map(|row| Ok((row.text(0), row.number(1)?))).collect()
    }
}

/// Fails, with the fix, unless this server's binlog can be followed.
pub fn check(reader: &Reader) -> Result<Binlog> {
    Binlog::open(reader, crate::source::mysql::replica::replication(reader)?)
}

fn lacks_grant(cause: String) -> anyhow::Error {
    Problem::new(cause, format!("{GRANT} to the MySQL user, {OR_VERSIONS}"))
        .of_kind(ProblemKind::BinlogGrant)
        .into()
}
