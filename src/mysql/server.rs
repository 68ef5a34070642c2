//! What is known of the server that holds the source.

/// The one limit that shortens a result without an error.
pub const ROW_LIMIT: &str = "sql_select_limit";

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
    /// Global limits that would cut a long SELECT short.
    pub limits: Vec<&'static str>,
}

impl MysqlServer {
    pub fn is_mariadb(&self) -> bool {
        self.version.contains("MariaDB")
    }

    /// MySQL 8 brought `SET_VAR` hints and the axis order of geometries.
    pub fn is_mysql_8(&self) -> bool {
        !self.is_mariadb() && !self.version.starts_with("5.")
    }

    /// The limits that stay in force on ClickHouse's connections. Only hints in a statement lift them.
    pub fn limits_through_clickhouse(&self, takes_statements: bool) -> &[&'static str] {
        if takes_statements && self.is_mysql_8() { &[] } else { &self.limits }
    }

    pub fn is_utc(&self) -> bool {
        ["UTC", "+00:00", "Etc/UTC"].contains(&self.time_zone.as_str())
    }
}
