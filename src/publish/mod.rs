//! How verified staging takes the place of the old rows.

use serde::{Deserialize, Serialize};

use crate::plan::options::Views;
use crate::plan::scope::Scope;
use crate::plan::table::TablePlan;
use crate::plan::work_tables::{Stem, attach_commands};
use crate::problem::Problem;
use crate::schema::clickhouse::table::{ClickhouseServer, TableName, TargetTable, key_parts};
use crate::schema::clickhouse::{quote, syntax};

/// Marks our mutations in `system.mutations`.
pub const MUTATION_MARK: &str = "clickferry";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    /// Staging becomes the missing table.
    Rename,
    Exchange,
    ReplacePartition,
    DeleteAttach,
    DeleteInsert,
}

impl Step {
    pub fn choose(plan: &TablePlan, scope: &Scope, views: Option<Views>) -> Result<Self, Problem> {
        let (target, old) = (&plan.target, plan.inspected.existing.as_ref());
        let feeds_views = old.is_some_and(|old| !old.views.is_empty());
        let refuse = |cause: &str, hint: &str| Err(Problem::new(format!("{} {cause}", target.name), hint));
        if let Some(other) = [Some(target), old]
            .into_iter()
            .flatten()
            .find(|table| !table.engine.is_merge_tree() && table.shards.is_none())
        {
            let cause = format!("has the engine {}, whose rows cannot be replaced safely", other.engine.name);
            return refuse(
                &cause,
                "copy into a MergeTree table, or a Distributed table over them; `target` in the config names another table",
            );
        }
        if plan.creates
            && old.is_some()
            && (scope.tenant.is_some() || target.is_clustered() || old.is_some_and(TargetTable::is_clustered))
        {
            return match scope.tenant {
                Some(_) => refuse(
                    "would lose every other tenant to --recreate",
                    "recreate it without --tenant, or use --add-columns",
                ),
                None => refuse(
                    "lives on several servers, and --recreate swaps a table on one",
                    "change it on every server with ALTER, a Distributed table after its shards' tables; `clickferry diff` prints each change",
                ),
            };
        }
        if target.shards.is_some() && !plan.added.is_empty() {
            return refuse(
                "is Distributed, and --add-columns would not reach its shards",
                "add the columns to the table on every shard, and then to this one; `clickferry diff` prints each ALTER",
            );
        }
        if feeds_views && views == Some(Views::Skip) && target.is_clustered() {
            return refuse(
                "lives on several servers, so rows reach it by INSERT, which always fires views",
                "use --views fire, or detach the views meanwhile",
            );
        }
        if feeds_views && plan.creates && views != Some(Views::Skip) {
            return refuse(
                "feeds materialized views, which --recreate would leave as they are",
                "pass --views skip, then rebuild the views",
            );
        }
        let by_tenant =
            |column: &str| {
                target.engine.partition_by.as_deref().is_some_and(
                    |key| matches!(key_parts(key)[..], [part] if syntax::unquote(part) == column),
                )
            };
        Ok(match &scope.tenant {
            _ if target.is_clustered() || (feeds_views && views != Some(Views::Skip)) => Self::DeleteInsert,
            None if old.is_none() => Self::Rename,
            None => Self::Exchange,
            Some(tenant) if by_tenant(&tenant.target_column) => Self::ReplacePartition,
            Some(_) => Self::DeleteAttach,
        })
    }

    /// Whether staging itself becomes the target, and so has its exact definition.
    pub fn swaps(self) -> bool {
        matches!(self, Self::Rename | Self::Exchange)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Rename => "rename",
            Self::Exchange => "exchange",
            Self::ReplacePartition => "replace-partition",
            Self::DeleteAttach => "delete-attach",
            Self::DeleteInsert => "delete-insert",
        }
    }

    /// What readers may see while the step runs, and what a crash leaves.
    pub fn meanwhile(self) -> &'static str {
        match self {
            Self::Rename => "the table appears whole",
            Self::Exchange => "one swap of tables: readers see the old rows, then the new",
            Self::ReplacePartition => {
                "one swap of the tenant's partition: readers see the old rows, then the new"
            }
            Self::DeleteAttach => {
                "one statement deletes and attaches: readers see old and new rows together until the delete ends"
            }
            Self::DeleteInsert => {
                "delete, then insert: readers see the rows missing meanwhile, and after a crash until the rerun"
            }
        }
    }
}

/// Once a mutation's parts fill the server's pool, the table's scheduler sleeps for up to 1.1 seconds,
/// however soon the pool is free again. This statement wakes it, and does nothing else to a table
/// without a TTL. On a table with one, it could undo an operator's SYSTEM STOP TTL MERGES.
pub fn wake_scheduler(target: &TargetTable) -> Option<String> {
    (!target.is_clustered() && !syntax::words(&target.definition).contains(&"TTL"))
        .then(|| format!("SYSTEM START TTL MERGES {}", target.name.sql()))
}

/// What a dry run says of [`wake_scheduler`], after the comment on a delete.
pub fn waking_comment(target: &TargetTable) -> String {
    let said = |sql| format!(" Until the delete ends, {sql} is repeated, to wake the table's scheduler.");
    wake_scheduler(target).map(said).unwrap_or_default()
}

/// All that a publish step needs. A later run can rebuild it from the ledger, to repair.
#[derive(Clone, Copy)]
pub struct Publication<'a> {
    pub step: Step,
    pub target: &'a TargetTable,
    pub stem: &'a Stem,
    pub staging: &'a TableName,
    /// The rows to replace, as a condition.
    pub scope: &'a str,
    /// What staging holds.
    pub rows: u64,
    pub partitions: &'a [String],
}

impl Publication<'_> {
    pub fn swap(&self) -> String {
        let (target, staging) = (self.target.name.sql(), self.staging.sql());
        match self.step {
            Step::Rename => format!("RENAME TABLE {staging} TO {target}"),
            _ => format!("EXCHANGE TABLES {target} AND {staging}"),
        }
    }

    /// `None` for empty staging, which servers refuse here or take for "drop the partition".
    pub fn replace_partition(&self) -> Option<String> {
        let id = quote::text(self.partitions.first()?);
        Some(format!(
            "ALTER TABLE {} REPLACE PARTITION ID {id} FROM {}",
            self.target.name.sql(),
            self.staging.sql()
        ))
    }

    /// Changes nothing, and fails if the two structures differ. A real ATTACH would fail too,
    /// but only after the DELETE before it was queued.
    pub fn structure_check(&self) -> String {
        format!(
            "ALTER TABLE {} ATTACH PARTITION ID 'none' FROM {}",
            self.target.name.sql(),
            self.staging.sql()
        )
    }

    /// Fails if a column has changed even since [`structure_check`](Self::structure_check). The two
    /// lists keep the server from opening other tables.
    fn column_guard(&self) -> String {
        let (target, staging) = (&self.target.name, self.staging);
        let is = |name: &TableName| {
            format!("(database = {} AND table = {})", quote::text(&name.database), quote::text(&name.table))
        };
        format!(
            "SELECT throwIf(count() != 2 * uniqExact(name, type), 'the columns changed during the copy') \
             FROM system.columns WHERE database IN ({}) AND table IN ({}) AND ({} OR {})",
            quote::list([&target.database, &staging.database]),
            quote::list([&target.table, &staging.table]),
            is(target),
            is(staging)
        )
    }

    /// Whether the step returns with its delete still queued.
    pub fn deletes_in_background(&self) -> bool {
        self.step == Step::DeleteAttach || (self.step == Step::ReplacePartition && self.partitions.is_empty())
    }

    /// Fails unless staging is there, and whole.
    pub fn guard(&self) -> String {
        let check = format!("throwIf(count() != {}, 'staging is not as it was verified')", self.rows);
        format!("SELECT {check} FROM {}", self.staging.sql())
    }

    /// The server folds each guard to a constant before it queues the delete, so that a guard
    /// which fails stops the statement with nothing changed.
    fn delete_command(&self, guards: impl IntoIterator<Item = String>) -> String {
        let guards: String = guards.into_iter().map(|guard| format!(" AND ({guard}) = 0")).collect();
        format!("DELETE WHERE {}{guards}", self.marked_scope())
    }

    /// The scope, with marks by which `system.mutations` shows whose delete it is, and of which try.
    pub fn marked_scope(&self) -> String {
        let (scope, staging) = (self.stem.label(MUTATION_MARK), quote::text(&self.staging.table));
        format!("{} AND ignore('{scope}', {staging}) = 0", self.scope)
    }

    /// One request, which the server completes without us. The delete must come first: it then
    /// touches only the parts that were there before.
    pub fn delete_and_attach(&self, server: &ClickhouseServer) -> String {
        let mut commands = vec![self.delete_command([self.guard(), self.column_guard()])];
        commands.extend(attach_commands(self.staging, self.partitions, server));
        format!("ALTER TABLE {}\n  {}", self.target.name.sql(), commands.join(",\n  "))
    }

    /// The delete of the delete-then-insert step. Shards do not have our staging table. One that
    /// we reach ourselves checks instead that our statement `sign_of_life` still runs there.
    pub fn delete(&self, sign_of_life: Option<&str>) -> String {
        let alive = |id: &str| {
            let id = quote::text(id);
            format!(
                "SELECT throwIf(count() = 0, 'this run has gone') FROM system.processes WHERE query_id = {id}"
            )
        };
        let (table, guard) = match (&self.target.shards, sign_of_life) {
            (None, _) => (self.target.name.sql(), Some(self.guard())),
            (Some(shards), Some(id)) => (shards.local.sql(), Some(alive(id))),
            (Some(shards), None) => {
                (format!("{} ON CLUSTER {}", shards.local.sql(), quote::name(&shards.cluster)), None)
            }
        };
        format!("ALTER TABLE {table} {}", self.delete_command(guard))
    }

    /// [`insert`](Self::insert), without the rows that an earlier try has already put there.
    pub fn insert_missing(&self) -> String {
        let (columns, target) = (self.target.carried_names(), self.target.name.sql());
        format!("{} EXCEPT SELECT {columns} FROM {target} WHERE {}", self.insert(), self.scope)
    }

    pub fn insert(&self) -> String {
        self.target.carry(&self.target.name, &self.target.carried_names(), &self.staging.sql())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::work_tables::plain_engine;
    use crate::schema::clickhouse::table::Engine;

    /// No test server can run these engines, so their statements are pinned here.
    #[test]
    fn a_replicated_target_gets_local_staging_and_a_guarded_delete() {
        for family in ["Replicated", "Shared"] {
            let engine = Engine::parse(&format!(
                "{family}ReplacingMergeTree('/t/{{shard}}', '{{replica}}', v) ORDER BY id \
                 TTL at + toIntervalDay(1) SETTINGS replicated_deduplication_window = 9"
            ));
            let (name, staging) = (TableName::new("d", "t"), TableName::new("d", "s"));
            let stem = Stem { table: "a".into(), tenant: "b".into(), run: "c".into() };
            let target = TargetTable {
                name,
                uuid: String::new(),
                engine,
                comment: String::new(),
                columns: Vec::new(),
                definition: String::new(),
                total_rows: None,
                total_bytes: 0,
                views: Vec::new(),
                shards: None,
            };
            assert_eq!(
                plain_engine(&target).sql(),
                "ENGINE = MergeTree ORDER BY id SETTINGS enable_block_number_column = 0, \
                 enable_block_offset_column = 0, non_replicated_deduplication_window = 0"
            );
            let publication = Publication {
                step: Step::DeleteInsert,
                target: &target,
                stem: &stem,
                staging: &staging,
                scope: "org = 1",
                rows: 7,
                partitions: &[],
            };
            assert_eq!(
                publication.delete(None),
                "ALTER TABLE `d`.`t` DELETE WHERE org = 1 AND ignore('clickferry-a-b', 's') = 0 AND \
                 (SELECT throwIf(count() != 7, 'staging is not as it was verified') FROM `d`.`s`) = 0"
            );
        }
    }
}
