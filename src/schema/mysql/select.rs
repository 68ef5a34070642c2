//! SELECT statements for MySQL, as data.

use serde::{Deserialize, Serialize};

use super::quote;
use super::table::SourceTable;
use crate::source::mysql::gateway;

/// A filter on source rows, in MySQL's dialect and, where it can be said there, in ClickHouse's.
/// The second is for sources that ClickHouse reads as a table, without a statement of ours.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    mysql: Vec<String>,
    clickhouse: Option<Vec<String>>,
}

impl Condition {
    pub fn everything() -> Self {
        Self { mysql: Vec::new(), clickhouse: Some(Vec::new()) }
    }

    /// Both must be safe beside AND.
    pub fn new(mysql: String, clickhouse: Option<String>) -> Self {
        Self { mysql: vec![mysql], clickhouse: clickhouse.map(|sql| vec![sql]) }
    }

    pub fn one_of<S: AsRef<str>>(column: &str, values: &[S]) -> Self {
        let listed: Vec<String> = values.iter().map(|value| quote::text(value.as_ref())).collect();
        Self::new(
            format!("{} IN ({})", quote::name(column), listed.join(", ")),
            Some(gateway::holds_one_of(column, &values.iter().map(AsRef::as_ref).collect::<Vec<&str>>())),
        )
    }

    pub fn and(&self, other: &Self) -> Self {
        let clickhouse = self.clickhouse.as_ref().zip(other.clickhouse.as_ref());
        Self {
            mysql: [&self.mysql[..], &other.mysql].concat(),
            clickhouse: clickhouse.map(|(a, b)| [&a[..], b].concat()),
        }
    }

    /// ` WHERE ...`, or nothing.
    pub fn mysql(&self) -> String {
        clause(&self.mysql)
    }

    /// The same, with a line for each term.
    pub fn mysql_lines(&self) -> String {
        let keywords = std::iter::once("WHERE").chain(std::iter::repeat("  AND"));
        keywords.zip(&self.mysql).map(|(keyword, term)| format!("\n    {keyword} {term}")).collect()
    }

    pub fn clickhouse(&self) -> Option<String> {
        self.clickhouse.as_deref().map(clause)
    }
}

fn clause(terms: &[String]) -> String {
    if terms.is_empty() { String::new() } else { format!(" WHERE {}", terms.join(" AND ")) }
}

#[derive(Debug, Clone)]
pub struct Select {
    pub columns: Vec<String>,
    /// From `FROM` on.
    pub rest: String,
}

impl Select {
    pub fn new<S: Into<String>>(columns: impl IntoIterator<Item = S>, rest: impl Into<String>) -> Self {
        Self { columns: columns.into_iter().map(Into::into).collect(), rest: rest.into() }
    }

    /// For a bare `COUNT(*)` MySQL 8 starts threads, which takes longer than to read a small table.
    pub fn count(table: &SourceTable, condition: &Condition) -> Self {
        const WORTH_THREADS: u64 = 20_000;
        let is_slow = condition.mysql.is_empty() && table.estimated_rows < WORTH_THREADS;
        let count = if is_slow { "IFNULL(SUM(1), 0)" } else { "COUNT(*)" };
        Self::new([count], format!("FROM {}{}", table.for_reading(), condition.mysql()))
    }

    /// Columns are named `c0`, `c1` and so on.
    pub fn sql(&self) -> String {
        let named = self.columns.iter().enumerate().map(|(index, sql)| format!("{sql} AS c{index}"));
        format!("SELECT {} {}", named.collect::<Vec<_>>().join(", "), self.rest)
    }
}
