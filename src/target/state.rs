//! The target's parts and mutations just before publishing, which decide the way and its statements.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::mutations::Wait;
use super::replicas::Replication;
use crate::parallel;
use crate::problem::{problem, server_code};
use crate::publish::{Publication, Way, whole_table};
use crate::row::{Row, single};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName, TargetTable};

/// With so many parts in a partition that could still be merged, merges get their time.
const CROWD: u64 = 32;
const FULL_GROWN_BYTES: u64 = 10 << 30;

/// What changes with any insert, mutation, ALTER or swap of a table, and not with a merge.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint {
    pub uuid: String,
    /// A hash of the CREATE statement without the table's name.
    pub definition: String,
    /// The highest block numbers of a part and of a mutation.
    pub block: u64,
    pub mutation: u64,
    pub unfinished: u64,
}

/// Selects a table's rows in a system table.
pub fn naming(table: &TableName) -> String {
    format!("database = {} AND table = {}", quote::text(&table.database), quote::text(&table.table))
}

/// Empty for a table that does not exist.
pub fn uuid_of(clickhouse: &Connection, table: &TableName) -> Result<String> {
    clickhouse.listed([table]).map(|[listed]| listed.uuid)
}

/// A table's rows, and the sorted ids of its partitions.
pub fn contents_of(clickhouse: &Connection, table: &TableName) -> Result<(u64, Vec<String>)> {
    let row = clickhouse.row(&format!(
        "SELECT count(), toJSONString(arraySort(groupUniqArray(_partition_id))) FROM {}",
        table.sql()
    ))?;
    Ok((row.number(0)?, serde_json::from_str(&row.text(1))?))
}

/// The part of its uuid that a table passes on to each shadow that takes its place.
pub fn lineage(uuid: &str) -> &str {
    uuid.get(..24).unwrap_or(uuid)
}

#[derive(Debug, Clone, Default)]
pub struct Partition {
    pub id: String,
    pub rows: u64,
    pub has_masks: bool,
    pub small_parts: u64,
    /// The bytes of its largest part, and that part's disk.
    pub largest: (u64, String),
}

#[derive(Debug, Clone, Default)]
pub struct TargetState {
    pub target_uuid: String,
    pub staging_uuid: String,
    /// Whether the target's database and the work database can exchange tables, and detach them.
    pub is_atomic: bool,
    /// Whether another run has left a base of this table.
    pub has_leftovers: bool,
    /// `None`, and no partitions, if the user may not see parts.
    pub footprint: Option<Footprint>,
    pub partitions: Vec<Partition>,
    pub has_detached_parts: bool,
    pub numbers_rows: bool,
    /// False if the user is known to lack a grant for a swap.
    pub may_swap: bool,
    /// The partitions that hold rows of the scope, and those rows, old versions included.
    pub affected: Vec<String>,
    pub old_rows: u64,
    /// All rows that those partitions store, and the masked ones among them.
    pub stored_rows: u64,
    pub masked_rows: u64,
    /// Set for a Replicated table.
    pub replication: Option<Replication>,
    /// For [`Way::SwapPartitions`]: the affected partitions that hold no other rows, and get no new ones.
    pub emptied: Vec<String>,
}

impl TargetState {
    /// It only reads, so a dry run sees what a real run would.
    pub fn observe(clickhouse: &Connection, publication: &Publication) -> Result<Self> {
        let Publication { way, target, .. } = publication;
        // First of all, so that a write which the rest misses shows as a later one.
        let replication = target
            .engine
            .is_replicated()
            .then(|| Replication::observe(clickhouse, &target.name))
            .transpose()?;
        let reads_parts = way.clones() || *way == Way::Exchange;
        let parts = || -> Result<_> {
            // In this order, a write that the list of partitions misses changes the footprint.
            let footprint = clickhouse.footprint(&target.name)?;
            let is_listed = way.clones() || !clickhouse.server.attaches_all_at_once();
            let rows = if is_listed {
                clickhouse.rows_if_allowed(&partitions_sql(target))?
            } else {
                Some(Vec::new())
            };
            Ok(footprint.zip(rows))
        };
        let may_swap = || {
            *way != Way::Swap
                || clickhouse.holds(&whole_table::GRANTS.join(", "), &target.name.sql()) != Some(false)
        };
        let (parts, (state, affected)) = parallel::both(
            || if reads_parts { parts() } else { Ok(None) },
            || {
                parallel::both(
                    || {
                        let (state, may_swap) =
                            parallel::both(|| Self::of_names(clickhouse, publication), may_swap);
                        state.map(|state| Self { may_swap, ..state })
                    },
                    || affected(clickhouse, publication),
                )
            },
        );
        let (mut state, affected) = (Self { replication, ..state? }, affected?);
        if *way == Way::SwapPartitions {
            state.emptied = emptied(clickhouse, publication, &affected)?;
        }
        for row in affected {
            state.old_rows += row.number::<u64>(1)?;
            state.affected.push(row.text(0));
        }
        if let Some((footprint, rows)) = parts? {
            let says = |field: usize| rows.first().is_some_and(|row| row.get(field) == Some("1"));
            let is_set = |name: &str| {
                target
                    .engine
                    .settings
                    .iter()
                    .any(|setting| setting.starts_with(name) && !setting.ends_with("= 0"))
            };
            (state.has_detached_parts, state.numbers_rows) = (says(6), says(7) || is_set("enable_block_"));
            (state.footprint, state.partitions) =
                (Some(footprint), rows.iter().map(partition).collect::<Result<_>>()?);
        }
        if way.clones() && !state.affected.is_empty() {
            state.count_masked(clickhouse, &target.name)?;
        }
        Ok(state)
    }

    fn of_names(clickhouse: &Connection, publication: &Publication) -> Result<Self> {
        let Publication { target, staging, prefix, .. } = publication;
        let (listed, bases) = parallel::both(
            || clickhouse.listed([&target.name, staging]),
            || clickhouse.bases(&prefix.database),
        );
        let ([target, staging], of_table, ours) =
            (listed?, format!("{OWN_PREFIX}{}_", prefix.table), prefix.name("").table);
        let has_leftovers = bases?.iter().any(|base| base.starts_with(&of_table) && !base.starts_with(&ours));
        // In a dry run there is no staging, and the work database is taken to be like the target's.
        let is_atomic = [&target, &staging]
            .iter()
            .all(|table| table.is_atomic || table.uuid.is_empty() && table.definition.is_empty());
        let (target_uuid, staging_uuid) = (target.uuid, staging.uuid);
        Ok(Self { target_uuid, staging_uuid, has_leftovers, is_atomic, ..Self::default() })
    }

    fn count_masked(&mut self, clickhouse: &Connection, table: &TableName) -> Result<()> {
        self.stored_rows = self.affected_partitions().map(|partition| partition.rows).sum();
        if self.footprint.is_none() || self.affected_partitions().any(|partition| partition.has_masks) {
            let row = clickhouse.row(&format!(
                "SELECT count(), countIf(NOT _row_exists) FROM {} WHERE _partition_id IN ({}) SETTINGS apply_deleted_mask = 0",
                table.sql(),
                quote::list(&self.affected)
            ))?;
            (self.stored_rows, self.masked_rows) = (row.number(0)?, row.number(1)?);
        }
        Ok(())
    }

    pub fn affected_partitions(&self) -> impl Iterator<Item = &Partition> {
        self.partitions.iter().filter(|partition| self.affected.binary_search(&partition.id).is_ok())
    }

    pub fn partition_ids(&self) -> Vec<String> {
        self.partitions.iter().map(|partition| partition.id.clone()).collect()
    }

    pub fn is_crowded(&self) -> bool {
        self.partitions.iter().any(|partition| partition.small_parts >= CROWD)
    }

    /// Whether a fifth of what the affected partitions store would be masked.
    pub fn masks_would_pile_up(&self) -> bool {
        5 * (self.masked_rows + self.old_rows) > self.stored_rows
    }
}

fn affected(
    clickhouse: &Connection,
    Publication { way, target, scope, preparation, .. }: &Publication,
) -> Result<Vec<Row>> {
    if way.replaces_table() {
        return Ok(Vec::new());
    }
    let id = if target.shards.is_some() { "'all'" } else { "_partition_id" };
    match clickhouse
        .rows(&format!("SELECT {id}, count() FROM {} WHERE {scope} GROUP BY 1 ORDER BY 1", target.name.sql()))
    {
        // In a dry run, the table or its tenant column is yet to be made.
        Err(error) if !preparation.is_empty() && server_code(&error).is_some() => Ok(Vec::new()),
        rows => rows,
    }
}

fn emptied(clickhouse: &Connection, publication: &Publication, affected: &[Row]) -> Result<Vec<String>> {
    let unstaged: Vec<String> = affected
        .iter()
        .map(|row| row.text(0))
        .filter(|id| publication.partitions.binary_search(id).is_err())
        .collect();
    if unstaged.is_empty() {
        return Ok(unstaged);
    }
    let all = clickhouse.rows(&format!(
        "SELECT _partition_id FROM {} WHERE _partition_id IN ({}) GROUP BY 1 HAVING countIf({}) = count() ORDER BY 1",
        publication.target.name.sql(),
        quote::list(&unstaged),
        publication.scope
    ))?;
    Ok(all.iter().map(|row| row.text(0)).collect())
}

fn partitions_sql(target: &TargetTable) -> String {
    format!(
        "SELECT partition_id, sum(rows), max(has_lightweight_delete), countIf(bytes_on_disk < {FULL_GROWN_BYTES}), \
         max(bytes_on_disk), argMax(disk_name, bytes_on_disk), \
         (SELECT count() > 0 FROM system.detached_parts WHERE {name} AND reason NOT IN ('ignored', 'clone', 'covered-by-broken')), \
         (SELECT max(value = '1') FROM system.merge_tree_settings WHERE startsWith(name, 'enable_block_')) \
         FROM system.parts WHERE {name} AND active GROUP BY partition_id ORDER BY partition_id",
        name = naming(&target.name)
    )
}

fn partition(row: &Row) -> Result<Partition> {
    let (id, rows, has_masks, small_parts) =
        (row.text(0), row.number(1)?, row.text(2) == "1", row.number(3)?);
    Ok(Partition { id, rows, has_masks, small_parts, largest: (row.number(4)?, row.text(5)) })
}

/// Waits while the table has a crowd of parts, and merges are at work on it or about to be.
pub fn await_merges(clickhouse: &Connection, table: &TableName) -> Result<()> {
    /// The table's scheduler sleeps for up to 1.1 seconds.
    const LONGEST_SLEEP: Duration = Duration::from_millis(1500);
    let crowded = format!(
        "(SELECT 1 FROM system.parts WHERE {} AND active AND bytes_on_disk < {FULL_GROWN_BYTES} \
         GROUP BY partition_id HAVING count() >= {CROWD})",
        naming(table)
    );
    let (mut wait, mut busy) = (Wait::new(), Instant::now());
    while busy.elapsed() < LONGEST_SLEEP && clickhouse.count(&crowded)? > 0 {
        if running_merges(clickhouse, table)?.is_some_and(|(own, _)| own > 0) {
            busy = Instant::now();
        }
        wait.pause(|| format!("waiting for merges of {table}, which has many parts"))?;
    }
    Ok(())
}

/// The merges and mutations at work on the table, and on the whole server. `None` if the user may not see them.
pub fn running_merges(clickhouse: &Connection, table: &TableName) -> Result<Option<(u64, u64)>> {
    let rows = clickhouse
        .rows_if_allowed(&format!("SELECT countIf({}), count() FROM system.merges", naming(table)))?;
    rows.map(single).transpose()?.map(|row| Ok((row.number(0)?, row.number(1)?))).transpose()
}

/// ClickHouse starts no mutation of a part, not even a mask, without room for all of it and a tenth more.
pub fn check_room(clickhouse: &Connection, table: &TableName, state: &TargetState) -> Result<()> {
    const NEGLIGIBLE: u64 = 1 << 20;
    let largest = state.affected_partitions().map(|partition| &partition.largest).max();
    let Some((bytes, disk)) = largest.filter(|(bytes, _)| *bytes > NEGLIGIBLE) else { return Ok(()) };
    let sql = format!("SELECT unreserved_space FROM system.disks WHERE name = {}", quote::text(disk));
    let free = clickhouse.rows_if_allowed(&sql)?.and_then(|rows| rows.first()?.optional::<u64>(0));
    let needed = bytes + bytes / 10;
    free.filter(|&free| free < needed).map_or(Ok(()), |free| {
        let (needed, free) = (HumanBytes(needed), HumanBytes(free));
        let cause = format!("to take old rows out of the largest part of {table}, ClickHouse needs {needed} on the disk `{disk}`, which has {free} free");
        Err(problem(cause, "free some of that disk, then run the same command again"))
    })
}
