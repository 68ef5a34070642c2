//! Our working tables: their names, and the statements that make them.
//!
//! Each key range loads into a piece of its own, so that it can be counted, retried or kept for
//! `--resume` alone. The pieces' parts are then linked into one staging table.

use sha2::{Digest, Sha256};

use super::drift;
use super::table::TablePlan;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{ClickhouseServer, Engine, OWN_PREFIX, TableName, TargetTable};

const WHOLE: &str = "all";

pub fn fingerprint(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..6])
}

/// Names a run's working tables for one scope: `_clickferry_<table>_<tenant>_<run>_<role>`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stem {
    pub table: String,
    pub tenant: String,
    pub run: String,
}

pub const STAGING: &str = "staging";

impl Stem {
    pub fn new(target: &TableName, tenant: Option<&str>, run: &str) -> Self {
        Self {
            table: fingerprint(&target.sql()),
            tenant: tenant.map_or(WHOLE.into(), fingerprint),
            run: run.into(),
        }
    }

    /// The stem and role of one of our working tables.
    pub fn parse(name: &str) -> Option<(Self, &str)> {
        let [table, tenant, run, role] =
            <[&str; 4]>::try_from(name.strip_prefix(OWN_PREFIX)?.split('_').collect::<Vec<_>>()).ok()?;
        hex::decode(table)
            .ok()
            .map(|_| (Self { table: table.into(), tenant: tenant.into(), run: run.into() }, role))
    }

    pub fn name(&self, database: &str, role: &str) -> TableName {
        TableName::new(database, format!("{OWN_PREFIX}{}_{}_{}_{role}", self.table, self.tenant, self.run))
    }

    /// Labels the query_id of this scope's statements of one kind.
    pub fn label(&self, kind: &str) -> String {
        format!("{kind}-{}-{}", self.table, self.tenant)
    }

    /// Whether every row of the other scope lies in this one.
    pub fn covers(&self, other: &Self) -> bool {
        self.table == other.table && (self.tenant == WHOLE || self.tenant == other.tenant)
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
    let ttl = keyed.ttl.clone().filter(|_| !keyed.is_replicated());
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
    let is_kept = |setting: &String| {
        let name = setting.split(' ').next().unwrap_or_default();
        !ours.iter().any(|own| own.starts_with(name))
            && !foreign.iter().any(|prefix| name.starts_with(prefix))
    };
    Engine {
        name: "MergeTree".into(),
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
    if comment.is_empty() { String::new() } else { format!(" COMMENT {}", quote::text(comment)) }
}

/// Creates `name` with the columns of a table that we define.
pub fn create_as_defined(target: &TargetTable, name: &TableName, engine: &Engine, comment: &str) -> String {
    let columns: Vec<String> = target.columns.iter().map(|column| column.definition()).collect();
    format!(
        "CREATE TABLE IF NOT EXISTS {} (\n  {}\n) {}{}",
        name.sql(),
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
        return vec![create_as_defined(&plan.target, name, engine.unwrap_or(&plan.target.engine), comment)];
    }
    let engine = engine.map(|engine| format!(" {}", engine.sql())).unwrap_or_default();
    let create = format!(
        "CREATE TABLE IF NOT EXISTS {} AS {}{engine}{}",
        name.sql(),
        plan.target.name.sql(),
        commented(comment)
    );
    [create].into_iter().chain(plan.added.iter().map(|column| drift::add(name, column))).collect()
}

/// ALTER commands that link all of a table's parts into another. No data is copied.
/// `partitions` are the ids in `from`, which servers without `ATTACH PARTITION ALL FROM` need.
pub fn attach_commands(from: &TableName, partitions: &[String], server: &ClickhouseServer) -> Vec<String> {
    if server.at_least(25, 1) {
        return vec![format!("ATTACH PARTITION ALL FROM {}", from.sql())];
    }
    partitions
        .iter()
        .map(|id| format!("ATTACH PARTITION ID {} FROM {}", quote::text(id), from.sql()))
        .collect()
}

pub fn drop_tables<'a>(tables: impl IntoIterator<Item = &'a TableName>) -> String {
    format!("DROP TABLE IF EXISTS {}", tables.into_iter().map(TableName::sql).collect::<Vec<_>>().join(", "))
}
