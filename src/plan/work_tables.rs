//! Our working tables: their names, and the statements that make them.
//!
//! Each key range loads into a piece of its own, so that it can be counted, retried or kept for
//! `--resume` alone. The pieces' parts are then linked into one staging table.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::drift;
use super::table::TablePlan;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{
    ClickhouseServer, Engine, MASKED, OWN_PREFIX, TableName, TargetTable,
};
use crate::schema::wrapped;

const WHOLE: &str = "all";

pub fn fingerprint(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..6])
}

/// Names a run's working tables for one scope: `_clickferry_<table>_<scope>_<run>_<role>`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkTablePrefix {
    pub database: String,
    /// Fingerprints of the target and of the tenants.
    pub table: String,
    pub scope: String,
    pub run: String,
}

/// The roles of working tables that a later run looks for. A number may follow each.
pub const STAGING: &str = "staging";
pub const FINISHED: &str = "done";
pub const BASE: &str = "base";
/// A table that is on all nodes of the cluster which its comment names.
pub const SHARED: &str = "shared";

impl WorkTablePrefix {
    pub fn new(database: &str, target: &TableName, tenants: &[String], run: &str) -> Self {
        let sorted = BTreeSet::from_iter(tenants.iter().map(String::as_str));
        let scope =
            if tenants.is_empty() { WHOLE.into() } else { fingerprint(&Vec::from_iter(sorted).join("\0")) };
        Self { database: database.into(), table: fingerprint(&target.sql()), scope, run: run.into() }
    }

    /// For another load of the same scope in the same run.
    pub fn apart(&self, purpose: &str) -> Self {
        Self { scope: fingerprint(&format!("{}{purpose}", self.scope)), ..self.clone() }
    }

    /// The prefix and role of one of our working tables.
    pub fn parse(name: &TableName) -> Option<(Self, &str)> {
        let parts: Vec<&str> = name.table.strip_prefix(OWN_PREFIX)?.split('_').collect();
        let [table, scope, run, role] = parts.try_into().ok()?;
        hex::decode(table).ok()?;
        Some((
            Self {
                database: name.database.clone(),
                table: table.into(),
                scope: scope.into(),
                run: run.into(),
            },
            role,
        ))
    }

    pub fn name(&self, role: &str) -> TableName {
        TableName::new(
            &self.database,
            format!("{OWN_PREFIX}{}_{}_{}_{role}", self.table, self.scope, self.run),
        )
    }

    /// Labels the query_id of this scope's statements of one kind.
    pub fn label(&self, kind: &str) -> String {
        format!("{kind}-{}-{}", self.table, self.scope)
    }

    /// Whether the other scope is known to lie in this one.
    pub fn covers(&self, other: &Self) -> bool {
        self.table == other.table && (self.scope == WHOLE || self.scope == other.scope)
    }
}

/// The target's keys on an engine that never drops a row: no folding, no expiry, no replication.
pub fn plain_engine(target: &TargetTable) -> Engine {
    engine(target, true)
}

/// The same, for a table that lives too briefly for merges to be worth their time.
pub fn unmerged_engine(target: &TargetTable) -> Engine {
    engine(target, false)
}

fn engine(target: &TargetTable, merges: bool) -> Engine {
    let keyed = if target.shards.is_some() { Engine::default() } else { target.engine.clone() };
    // Parts that carry block numbers of their own could make a later delete hit another tenant.
    let mut ours = vec![
        "enable_block_number_column = 0",
        "enable_block_offset_column = 0",
        "non_replicated_deduplication_window = 0",
    ];
    // A part that was written without the TTL would not expire in the target. So the TTL stays,
    // and the merges that would apply it are off.
    let ttl = keyed.ttl.clone();
    if ttl.is_some() || !merges {
        ours.extend([
            "max_number_of_merges_with_ttl_in_pool = 0",
            "max_bytes_to_merge_at_max_space_in_pool = 1",
            "max_bytes_to_merge_at_min_space_in_pool = 1",
            "min_age_to_force_merge_seconds = 0",
        ]);
    }
    let foreign = [
        "replicated_",
        "shared_merge_tree_",
        "allow_experimental_replacing",
        "enable_replacing",
        "part_minmax_index_columns",
    ];
    // The catalog masks the arguments of an inline disk. Only a table that takes over the target's
    // engine gets that disk too, so for any other engine the working tables go to the default disk.
    let inherits = keyed.name == "MergeTree" && keyed.has_masked_setting();
    let is_kept = |setting: &String| {
        let name = setting.split(' ').next().unwrap_or_default();
        !setting.contains(MASKED)
            && !ours.iter().any(|own| own.starts_with(name))
            && !foreign.iter().any(|prefix| name.starts_with(prefix))
    };
    Engine {
        name: if inherits { "" } else { "MergeTree" }.into(),
        arguments: Vec::new(),
        order_by: keyed.order_by.clone().or_else(|| keyed.primary_key.clone()).or(Some("tuple()".into())),
        ttl,
        settings: keyed
            .settings
            .iter()
            .filter(|setting| is_kept(setting))
            .cloned()
            .chain(ours.iter().map(ToString::to_string))
            .collect(),
        ..keyed
    }
}

fn commented(comment: &str) -> String {
    if comment.is_empty() {
        String::new()
    } else {
        format!("\nCOMMENT {}", quote::heredoc("comment", comment))
    }
}

/// Creates `name` as `like` is. Without an `engine`, it has that table's exact definition.
pub fn create_as(name: &str, like: &TableName, engine: Option<&Engine>, comment: &str) -> String {
    let engine = engine.map(|engine| format!("\n{}", engine.sql())).unwrap_or_default();
    format!("CREATE TABLE IF NOT EXISTS {name} AS {}{engine}{}", like.sql(), commented(comment))
}

/// Creates `name` with the columns of a table that we define.
pub fn create_as_defined(target: &TargetTable, name: &str, engine: &Engine, comment: &str) -> String {
    let columns: Vec<String> = target.columns.iter().map(|column| column.definition()).collect();
    format!(
        "CREATE TABLE IF NOT EXISTS {name} (\n  {}\n) {}{}",
        columns.join(",\n  "),
        engine.sql(),
        commented(comment)
    )
}

/// Creates `name` with the columns, indexes, projections and constraints that the target will
/// have. Without an `engine`, it has the target's exact definition.
pub fn create_like(
    plan: &TablePlan,
    name: &TableName,
    engine: Option<&Engine>,
    comment: &str,
) -> Vec<String> {
    if plan.creates {
        return vec![create_as_defined(
            &plan.target,
            &name.sql(),
            engine.unwrap_or(&plan.target.engine),
            comment,
        )];
    }
    let create = create_as(&name.sql(), &plan.target.name, engine, comment);
    [create].into_iter().chain(plan.added.iter().map(|column| drift::add(name, column))).collect()
}

/// ALTER commands that link all of a table's parts into another. No data is copied.
/// `partitions` are the ids in `from`, which servers without `ATTACH PARTITION ALL FROM` need.
pub fn attach_all(from: &TableName, partitions: &[String], server: &ClickhouseServer) -> Vec<String> {
    if server.attaches_all_at_once() {
        return vec![format!("ATTACH PARTITION ALL FROM {}", from.sql())];
    }
    attach(from, partitions)
}

pub fn attach(from: &TableName, partitions: &[String]) -> Vec<String> {
    partitions
        .iter()
        .map(|id| format!("ATTACH PARTITION ID {} FROM {}", quote::text(id), from.sql()))
        .collect()
}

/// `None` without commands.
pub fn alter(table: &TableName, commands: Vec<String>) -> Option<String> {
    (!commands.is_empty()).then(|| format!("ALTER TABLE {}\n  {}", table.sql(), commands.join(",\n  ")))
}

pub fn drop_tables<'a>(tables: impl IntoIterator<Item = &'a TableName>) -> String {
    format!("DROP TABLE IF EXISTS {}", wrapped(tables.into_iter().map(|table| table.sql()), "  "))
}
