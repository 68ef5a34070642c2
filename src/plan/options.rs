//! What the operator asked for, as the planner sees it.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

use super::cast::Lossy;
use crate::mask::{Mask, MaskKey};
use crate::schema::mysql::table::same_name;

/// One `[tables.NAME]` section of the config, with the flags that stand for its keys applied.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct TableOptions {
    pub target: Option<String>,
    pub tenant_column: Option<String>,
    /// The table whose rows give this table's rows their tenant.
    pub parent: Option<String>,
    /// The columns that refer to the parent, and the parent's columns that they refer to.
    #[serde(deserialize_with = "names")]
    pub via: Vec<String>,
    #[serde(deserialize_with = "names")]
    pub parent_key: Vec<String>,
    /// Whether it is copied whole in a run of some tenants too.
    pub shared: bool,
    #[serde(rename = "where", deserialize_with = "expression")]
    pub condition: Option<String>,
    pub ignore: Vec<String>,
    pub engine: Option<String>,
    #[serde(deserialize_with = "key")]
    pub order_by: Option<String>,
    #[serde(deserialize_with = "key")]
    pub partition_by: Option<String>,
    pub versioned: bool,
    /// Makes `sync` compare this column in place of reading the binlog.
    pub version_column: Option<String>,
    /// How many rows a scope may lose without a refusal, however few are left.
    #[serde(deserialize_with = "rows_or_any")]
    pub allow_shrink: Option<u64>,
    /// Differences that `diff --accept` recorded.
    pub accepted: Vec<String>,
    pub columns: BTreeMap<String, ColumnOptions>,
    /// From its variable, never from the config.
    #[serde(skip)]
    pub mask_key: Option<MaskKey>,
}

impl TableOptions {
    pub fn ignores(&self, column: &str) -> bool {
        self.ignore.iter().any(|ignored| same_name(ignored, column))
    }

    pub fn column(&self, name: &str) -> Option<&ColumnOptions> {
        let loosely =
            || self.columns.iter().find(|(key, _)| same_name(key, name)).map(|(_, options)| options);
        self.columns.get(name).or_else(loosely)
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ColumnOptions {
    #[serde(deserialize_with = "expression")]
    pub from: Option<String>,
    #[serde(deserialize_with = "scalar")]
    pub null_as: Option<String>,
    pub lossy: Option<Lossy>,
    pub mask: Option<Mask>,
    /// The type that the column gets when we create it.
    #[serde(rename = "type")]
    pub created_type: Option<String>,
}

/// An expression that left its brackets would also leave the tenant filter.
fn expression<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let sql = String::deserialize(from)?;
    match crate::schema::clickhouse::syntax::is_balanced(&sql) {
        true => Ok(Some(sql)),
        false => Err(serde::de::Error::custom("the quotes or brackets of this expression do not balance")),
    }
}

/// Any TOML value, as the text that the operator wrote.
fn scalar<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    Ok(Some(match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        toml::Value::Datetime(moment) => moment.to_string().replace('T', " "),
        other => other.to_string(),
    }))
}

fn rows_or_any<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "true, false or a number of rows")]
    enum Allowance {
        Any(bool),
        Rows(u64),
    }
    Ok(match Allowance::deserialize(from)? {
        Allowance::Any(any) => any.then_some(u64::MAX),
        Allowance::Rows(rows) => Some(rows),
    })
}

fn names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match Key::deserialize(from) {
        Ok(Key::One(name)) => Ok(vec![name]),
        Ok(Key::Many(names)) => Ok(names),
        Err(_) => Err(serde::de::Error::custom("a column's name, or a list of names, is expected")),
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "an expression, or a list of expressions")]
enum Key {
    One(String),
    Many(Vec<String>),
}

/// A key as one expression or as a list of them.
fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let list = match Key::deserialize(from)? {
        Key::One(list) => list,
        Key::Many(parts) => parts.join(", "),
    };
    Ok(Some(if crate::schema::clickhouse::syntax::items(&list).len() == 1 {
        list
    } else {
        format!("({list})")
    }))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Views {
    /// Insert the rows, so that views get them again
    Fire,
    /// Replace the rows without the views noticing
    Skip,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    Server,
    Stream,
}

impl Route {
    pub fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Stream => "stream",
        }
    }
}

/// The ways past each refusal, and the changes to the target that a run may make.
#[derive(Debug, Clone, Default)]
pub struct Allowed {
    pub shrink: bool,
    pub foreign_rows: bool,
    pub other_source: bool,
    pub erased_values: bool,
    pub unmask: bool,
    pub create: bool,
    pub views: Option<Views>,
    pub recreate: bool,
    pub add_columns: bool,
    pub low_disk: bool,
}
