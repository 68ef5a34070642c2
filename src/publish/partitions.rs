//! The scope is whole partitions: each tenant is one, or it is all of a table on several servers. Each is
//! replaced at once. Readers see its old rows, then the new.

use super::{Action, Attempt, Task, task};
use crate::plan::scope::Tenant;
use crate::plan::work_tables::alter;
use crate::schema::clickhouse::table::{TargetTable, key_parts};
use crate::schema::clickhouse::{quote, syntax};

/// Whether the partition key is exactly the tenant column, and staging is sure to be on the same disks.
pub fn suits(target: &TargetTable, tenant: &Tenant) -> bool {
    let key = target.engine.partition_by.as_deref().map(key_parts).unwrap_or_default();
    !target.engine.has_masked_setting()
        && matches!(key[..], [part] if syntax::unquote(part) == tenant.target_column)
}

pub fn tasks(attempt @ Attempt { publication, state, .. }: &Attempt) -> Vec<Task> {
    let (staged, staging) = (&publication.partitions, publication.staging.sql());
    let replace = staged.iter().map(|id| format!("REPLACE PARTITION ID {} FROM {staging}", quote::text(id)));
    // Servers refuse to replace a partition with nothing.
    let emptied = state.affected.iter().filter(|id| staged.binary_search(id).is_err());
    let drop = emptied.map(|id| format!("DROP PARTITION ID {}", quote::text(id)));
    // A DROP names no staging, so the check before it must keep it from acting late.
    let commands = publication.structure_check().into_iter().chain(replace).chain(drop).collect();
    let change = attempt.only_if(None, alter(&publication.target.name, commands).unwrap_or_default());
    vec![
        task("", Action::Announce),
        task("Replace each partition: readers see its old rows, then the new.", Action::Change(change)),
        task("", Action::Count),
    ]
}
