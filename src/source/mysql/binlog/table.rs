//! What can change a table's rows, or what a scope reads of them, without a row event.

use std::fmt;

use anyhow::Result;

use super::Binlog;
use super::image::{Field, Image};
use super::statement::names;
use crate::problem::server_code;
use crate::schema::mysql::link::Link;
use crate::schema::mysql::quote;
use crate::schema::mysql::table::{SourceColumn, SourceTable, same_name};

/// Engines whose rows live elsewhere, or vanish at a restart.
const UNLOGGED_ENGINES: [&str; 6] = ["MEMORY", "FEDERATED", "MRG_MYISAM", "CONNECT", "SPIDER", "NDBCLUSTER"];
/// Words by which an expression reads more than its own row.
const NOT_OF_THE_ROW: [&str; 19] = [
    "select",
    "table",
    "now",
    "sysdate",
    "curdate",
    "curtime",
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
    "utc_date",
    "utc_time",
    "utc_timestamp",
    "unix_timestamp()",
    "rand",
    "random_bytes",
    "uuid(",
    "uuid_short",
];

/// Why the binlog does not tell of every change to a table.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unfollowed {
    /// The user may not see this table's definition: ours, or one that cascades into ours.
    Hidden {
        database: String,
        table: String,
    },
    Engine(&'static str),
    UnreadKey,
}

impl std::error::Error for Unfollowed {}

impl fmt::Display for Unfollowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hidden { table, .. } => write!(f, "the MySQL user may not see the foreign keys of {table}"),
            Self::Engine(engine) => write!(f, "the rows of a {engine} table change without the binlog"),
            Self::UnreadKey => f.write_str("a foreign key cascades from a table whose name cannot be read"),
        }
    }
}

/// A table from which a foreign key carries changes to ours, or from which ours has its tenant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Parent {
    pub database: String,
    pub table: String,
    pub on_delete: bool,
    pub on_update: bool,
    /// The places of the columns that the key refers to, if they are known.
    referenced: Option<Vec<usize>>,
}

impl Parent {
    /// The parent of a child, whose rows change their tenant with it.
    pub fn of(link: &Link) -> Self {
        let onward =
            link.tenant.inherited.as_ref().map_or(std::slice::from_ref(&link.tenant), |next| &next.via);
        let place = |column: &SourceColumn| {
            (!column.is_expression() && !column.declared.is_virtual).then_some(column.declared.position)
        };
        Self {
            database: link.parent.database.clone(),
            table: link.parent.name.clone(),
            on_delete: true,
            on_update: true,
            referenced: link.key.iter().chain(onward).map(place).collect(),
        }
    }

    /// Whether this update or delete of one of its rows can reach our table.
    pub fn cascades(&self, before: &Image, after: &Image) -> bool {
        let changed =
            |&at: &usize| after.get(at).is_none_or(|new| *new != Field::Absent && *new != before[at]);
        match after.is_empty() {
            true => self.on_delete,
            false => {
                self.on_update && self.referenced.as_ref().is_none_or(|places| places.iter().any(changed))
            }
        }
    }
}

/// The word, if there is one, by which an expression's value can change while its row does not.
pub fn outside_the_row(expression: &str) -> Option<&'static str> {
    let text = expression.to_lowercase();
    let is_used = |word: &&str| match word.contains('(') {
        true => text.replace(char::is_whitespace, "").contains(word),
        false => names(&text, word),
    };
    NOT_OF_THE_ROW.into_iter().find(is_used)
}

/// The quoted names in a piece of SHOW CREATE TABLE up to the first `end` outside them, and what follows.
fn quoted_names(text: &str, end: char) -> (Vec<String>, String) {
    let (mut found, mut chars) = (Vec::new(), text.chars().peekable());
    while let Some(mark @ ('`' | '"')) = chars.find(|&c| c == '`' || c == '"' || c == end) {
        let mut name = String::new();
        while let Some(c) = chars.next().filter(|&c| c != mark || chars.next_if_eq(&mark).is_some()) {
            name.push(c);
        }
        found.push(name);
    }
    (found, chars.collect())
}

impl Binlog {
    /// The tables whose changes cascade into this one unlogged. Fails with [`Unfollowed`] if it cannot be followed at all.
    pub fn parents(&self, table: &SourceTable) -> Result<Vec<Parent>> {
        let mut parents: Vec<Parent> = Vec::new();
        let mut open = vec![(table.database.clone(), table.name.clone())];
        let mut is_ours = true;
        while let Some((database, name)) = open.pop() {
            // information_schema hides foreign keys from a user who may only SELECT.
            let definition =
                match self.direct.batch(&[format!("SHOW CREATE TABLE {}", quote::table(&database, &name))]) {
                    Err(error) if server_code(&error).is_some() => {
                        return Err(Unfollowed::Hidden { database, table: name }.into());
                    }
                    other => other?.concat().first().map(|row| row.text(1)).unwrap_or_default(),
                };
            let has_engine =
                |engine: &&str| definition.to_uppercase().contains(&format!("\n) ENGINE={engine}"));
            if let Some(engine) = UNLOGGED_ENGINES.into_iter().find(has_engine).filter(|_| is_ours) {
                return Err(Unfollowed::Engine(engine).into());
            }
            is_ours = false;
            let constraints =
                definition.lines().filter(|line| line.starts_with("  CONSTRAINT ") && !self.logs_cascades);
            for (_, rule) in constraints.filter_map(|line| line.split_once(") REFERENCES ")) {
                let acts = |on: &str| {
                    ["CASCADE", "SET "].iter().any(|action| rule.contains(&format!(" ON {on} {action}")))
                };
                let (on_delete, on_update) = (acts("DELETE"), acts("UPDATE"));
                let (path, columns) = quoted_names(rule, '(');
                let (database, table) = match &path[..] {
                    _ if !on_delete && !on_update => continue,
                    [table] => (database.clone(), table.clone()),
                    [database, table] => (database.clone(), table.clone()),
                    _ => return Err(Unfollowed::UnreadKey.into()),
                };
                let referenced = match on_update {
                    true => self.places(&database, &table, &quoted_names(&columns, ')').0)?,
                    false => None,
                };
                let parent = Parent { database, table, on_delete, on_update, referenced };
                if !parents.contains(&parent) {
                    open.push((parent.database.clone(), parent.table.clone()));
                    parents.push(parent);
                }
            }
        }
        Ok(parents)
    }

    /// Where the named columns stand in a table's rows. `None` if the catalog does not show them all.
    fn places(&self, database: &str, table: &str, names: &[String]) -> Result<Option<Vec<usize>>> {
        let sql = format!(
            "SELECT COLUMN_NAME, ORDINAL_POSITION - 1 FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = {} AND TABLE_NAME = {}",
            quote::text(database),
            quote::text(table)
        );
        let columns = self.direct.batch(&[sql])?.concat();
        let place = |name: &String| columns.iter().find(|row| same_name(&row.text(0), name))?.optional(1);
        Ok(names.iter().map(place).collect::<Option<Vec<_>>>().filter(|places| !places.is_empty()))
    }
}
