//! A round into a versioned table: higher versions, and tombstones for the rows that are gone.
//! Nothing is deleted, and readers who use FINAL see the old rows, then the new.

use std::collections::BTreeSet;

use super::{Action, Attempt, Publication, Task, prepare, task};
use crate::plan::scope::Scope;
use crate::plan::sync::keys::sorts_by;
use crate::plan::table::TablePlan;
use crate::plan::work_tables::{alter, attach_all};
use crate::schema::clickhouse::table::{DELETED_COLUMN, TargetTable, VERSION_COLUMN};
use crate::schema::clickhouse::{quote, syntax};

/// A tombstone must merge with its row, and with no other tenant's or shard's.
pub fn suits(table: &TablePlan, scope: &Scope) -> bool {
    let target = &table.target;
    target.engine.replaces()
        && target
            .engine
            .local()
            .arguments
            .first()
            .is_some_and(|version| syntax::unquote(version) == VERSION_COLUMN)
        && table.version_column().is_some()
        && target.column(DELETED_COLUMN).is_some_and(|column| column.is_stored())
        && table.columns.iter().all(|column| column.target.name != DELETED_COLUMN)
        && scope.tenant().is_none_or(|tenant| sorts_by(&target.engine, &tenant.target_column))
}

pub fn tasks(Attempt { publication, state, server, .. }: &Attempt) -> Vec<Task> {
    let target = &publication.target;
    // An INSERT arrives one partition at a time, and fires views. But an ATTACH breaks off merges.
    let is_partitioned = target.engine.partition_by.is_some() && server.attaches_all_at_once();
    let attaches = !publication.inserts && (is_partitioned || !target.views.is_empty());
    let partitions = BTreeSet::from_iter(publication.partitions.iter().chain(&state.affected).cloned());
    let add = match attaches {
        true => alter(&target.name, attach_all(&publication.staging, &Vec::from_iter(partitions), server)),
        false => Some(publication.insert()),
    };
    let tombstones = (state.old_rows > 0).then(|| add_tombstones(publication));
    let mut tasks =
        vec![prepare("Add the new versions, with tombstones.", tombstones), task("", Action::Announce)];
    tasks.extend(add.map(|add| task("", Action::Change(add))));
    tasks
}

/// Whether a tombstone needs the column's old value: for a key, a TTL or a constraint, or to compute what they use.
fn is_needed(target: &TargetTable, column: &str) -> bool {
    let head = syntax::split_once(&target.definition, " ENGINE = ").map_or("", |(head, _)| head);
    let rules =
        syntax::call(head.find(" (`").map_or("", |at| &head[at + 1..])).1.into_iter().filter_map(|item| {
            item.strip_prefix("CONSTRAINT ").or_else(|| Some(syntax::split_once(item, " MATERIALIZED ")?.1))
        });
    rules.chain([target.engine.sql().as_str()]).any(|rule| syntax::mentions(rule, column))
}

/// A tombstone for each old row that no new row will merge with. It has the old row's key, so it
/// also reaches one whose sort key or partition has changed, and none of its other values.
fn add_tombstones(Publication { target, staging, scope, version, .. }: &Publication) -> String {
    let values = target.carried().map(|column| match column.name.as_str() {
        VERSION_COLUMN => format!("CAST({version}, {})", quote::text(&column.kind.text)),
        DELETED_COLUMN => "1".into(),
        name if is_needed(target, name) => quote::name(name),
        _ => format!("defaultValueOfTypeName({})", quote::text(&column.kind.text)),
    });
    // As text, since IN matches no NULL.
    let key = format!("toString(tuple({}))", target.engine.folding_key().join(", "));
    let gone = target.live(&format!("{scope} AND {key} NOT IN (SELECT {key} FROM {})", staging.sql()));
    target.carry(staging, &values.collect::<Vec<_>>().join(", "), &gone)
}
