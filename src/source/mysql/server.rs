//! What is known of the server that holds the source.

use super::inherited::Limit;
use super::variables::Variables;
use crate::problem::Problem;

#[derive(Debug, Clone, Default)]
pub struct MysqlServer {
    pub version: String,
    /// `host:port` as the server knows itself.
    pub name: String,
    /// Differs between any two servers, also when one was cloned from the other.
    pub identity: String,
    pub time_zone: String,
    /// Whether names of databases and tables match in any letter case (`lower_case_table_names`).
    pub ignores_case: bool,
    pub is_vitess: bool,
    /// The session's variables on the link that was asked.
    pub session: Variables,
    /// The harmful settings that stay in force on that link. Our own connections have none, except to Vitess.
    pub limits: Vec<Limit>,
}

impl MysqlServer {
    pub fn is_mariadb(&self) -> bool {
        self.version.contains("MariaDB")
    }

    pub fn is_galera(&self) -> bool {
        self.session.get("wsrep_on") == "ON" && !["", "none"].contains(&self.session.get("wsrep_provider"))
    }

    /// MySQL 8 brought `SET_VAR` hints and the axis order of geometries.
    pub fn is_mysql_8(&self) -> bool {
        !self.is_mariadb() && !self.version.starts_with("5.")
    }

    /// Fails if a limit could change rows, or lock them, without a word.
    pub fn require_exact_rows(&self) -> Result<(), Problem> {
        let silent = self.limits.iter().find(|limit| !limit.fails_aloud);
        silent.map_or(Ok(()), |limit| Err(limit.problem.clone()))
    }

    pub fn is_utc(&self) -> bool {
        ["UTC", "+00:00", "Etc/UTC"].contains(&self.time_zone.as_str())
    }
}
