//! Working tables for a Distributed target. Each is a Distributed table itself, with the target's sharding key,
//! over a plain table on each shard. So a row is staged where it will stay, and checks read all rows as one table.

use super::work_tables::{WorkTablePrefix, create_as, plain_engine, unmerged_engine};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{Engine, TableName, TargetTable};

/// Starts the role of a shard's part of a working table.
pub const PART: &str = "part";

/// The name of each shard's part.
pub fn part_of(table: &TableName) -> TableName {
    WorkTablePrefix::parse(table)
        .map_or_else(|| table.clone(), |(prefix, role)| prefix.name(&format!("{PART}{role}")))
}

/// The engine of a working table for this target, unless the rows are to be staged on one server.
pub fn engine(target: &TargetTable, table: &TableName) -> Option<Engine> {
    target.on_each_shard()?;
    let (part, theirs) = (part_of(table), &target.engine.arguments);
    let cluster_and_table = [theirs[0].clone(), quote::text(&part.database), quote::text(&part.table)];
    let arguments = cluster_and_table.into_iter().chain(theirs.get(3).cloned()).collect();
    Some(Engine { name: "Distributed".into(), arguments, ..Engine::default() })
}

/// Creates the part on the shard that holds `local`.
pub fn create_part(local: &TargetTable, table: &TableName, merges: bool) -> String {
    let engine = if merges { plain_engine(local) } else { unmerged_engine(local) };
    create_as(&part_of(table).sql(), &local.name, Some(&engine), "")
}
