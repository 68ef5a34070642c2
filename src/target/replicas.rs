//! A Replicated table's replicas: whether each has all that was written, and what was written when.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::connection::Connection;
use super::mutations::Wait;
use super::state::naming;
use super::topology::{Cluster, SERVER_ID};
use crate::problem::problem;
use crate::row::Row;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::{console, parallel};

/// In `system.replicas`: the entries of the shared log that change rows, and that this replica has yet to apply.
/// The log's end is read from Keeper, so nothing that another replica has acknowledged is missed.
const BEHIND: &str = "greatest(toInt64(log_max_index) + (log_max_index > 0) - toInt64(log_pointer), 0) \
    + queue_size - merges_in_queue - part_mutations_in_queue";
const IS_CUT_OFF: &str = "is_readonly OR is_session_expired OR zookeeper_exception != ''";

/// One row of `system.replicas`.
#[derive(Debug, Clone, Default)]
pub struct Replica {
    pub table: TableName,
    pub name: String,
    pub server: String,
    /// The table's path in Keeper.
    pub path: String,
    /// Whether it has no session in Keeper, and so is read-only.
    pub is_cut_off: bool,
    pub behind: u64,
    /// The parts that it has yet to mutate.
    pub unmutated: u64,
    /// The last entry of the shared log.
    pub log_end: u64,
    /// The names of all the table's replicas, and whether each has a session.
    pub all: HashMap<String, bool>,
}

impl Replica {
    /// Those that meet a condition on `system.replicas`. `None` if the user may not see them.
    pub fn read(clickhouse: &Connection, condition: &str, everywhere: bool) -> Result<Option<Vec<Self>>> {
        let select = format!(
            "SELECT database, table, replica_name, {SERVER_ID} AS server, zookeeper_path, {IS_CUT_OFF} AS cut, {BEHIND} AS behind, \
             log_max_index, toJSONString(replica_is_active) AS active, part_mutations_in_queue FROM system.replicas WHERE {condition}"
        );
        let sql = if everywhere {
            format!("SELECT * EXCEPT _node FROM {}", clickhouse.everywhere(&select)?)
        } else {
            select
        };
        let replica = |row: &Row| {
            let all: HashMap<String, u8> = serde_json::from_str(&row.text(8))?;
            Ok(Self {
                table: TableName::new(row.text(0), row.text(1)),
                name: row.text(2),
                server: row.text(3),
                path: row.text(4),
                is_cut_off: row.text(5) == "1",
                behind: row.number(6)?,
                unmutated: row.number(9)?,
                log_end: row.number(7)?,
                all: all.into_iter().map(|(name, is_active)| (name, is_active == 1)).collect(),
            })
        };
        clickhouse.rows_if_allowed(&sql)?.map(|rows| rows.iter().map(replica).collect()).transpose()
    }

    pub fn ours(clickhouse: &Connection, table: &TableName) -> Result<Option<Self>> {
        Ok(Self::read(clickhouse, &naming(table), false)?.and_then(|mut found| found.pop()))
    }

    pub fn is_current(&self) -> bool {
        !self.is_cut_off && self.behind == 0
    }

    /// The names of the table's replicas that have no session in Keeper.
    pub fn down(&self) -> Vec<&str> {
        let mut down: Vec<&str> =
            self.all.iter().filter(|(_, is_active)| !**is_active).map(|(name, _)| &**name).collect();
        down.sort_unstable();
        down
    }

    pub fn state(&self) -> String {
        match self.is_cut_off {
            true => "is read-only, as it has no session in Keeper".into(),
            false => format!("is behind, with {} of its log still to apply", console::number(self.behind)),
        }
    }
}

/// Waits until our own replica has all that was written through the others. `None` if the user may not see that.
pub fn await_current(clickhouse: &Connection, table: &TableName) -> Result<Option<Replica>> {
    const STANDSTILL: Duration = Duration::from_secs(15);
    const KEEPER_AWAY: Duration = Duration::from_secs(60);
    let (mut wait, mut moved, mut last) = (Wait::new(), Instant::now(), (u64::MAX, false));
    loop {
        let replica = match Replica::ours(clickhouse, table)? {
            Some(replica) if !replica.is_current() => replica,
            current => return Ok(current),
        };
        if replica.behind < last.0 || replica.is_cut_off != last.1 {
            moved = Instant::now();
        }
        last = (replica.behind, replica.is_cut_off);
        let cause = format!("this server's replica {} of {table} {}", replica.name, replica.state());
        if moved.elapsed() > if replica.is_cut_off { KEEPER_AWAY } else { STANDSTILL } {
            let hint = match replica.is_cut_off {
                true => "bring Keeper back, then run the same command again",
                false => {
                    "run through another replica, or let this one catch up: system.replication_queue shows what it waits for"
                }
            };
            return Err(problem(cause, hint));
        }
        wait.pause(|| format!("waiting: {cause}"))?;
    }
}

/// Gives the other servers a moment to catch up. Returns the replicas of that name for which `lags` still holds.
pub fn await_others(
    clickhouse: &Connection,
    table: &TableName,
    lags: impl Fn(&Replica) -> bool,
) -> Result<Vec<Replica>> {
    const PATIENCE: Duration = Duration::from_secs(3);
    let (started, mut wait) = (Instant::now(), Wait::new());
    loop {
        let mut behind = Replica::read(clickhouse, &naming(table), true)?.unwrap_or_default();
        behind.retain(&lags);
        if behind.iter().all(|replica| replica.is_cut_off) || started.elapsed() > PATIENCE {
            return Ok(behind);
        }
        wait.pause(String::new)?;
    }
}

/// What a publish into a Replicated table depends on.
#[derive(Debug, Clone, Default)]
pub struct Replication {
    /// Each is `None` if the user may not see it.
    pub ours: Option<Replica>,
    pub writes: Option<Writes>,
    /// Whether the ledger accounts for all the table's rows.
    pub holds_only_ours: bool,
    /// A cluster with all of the table's replicas, each of them current, and whether it has other nodes too.
    pub cluster: Option<(String, bool)>,
}

impl Replication {
    /// Waits until our replica is current. The ledger is the caller's to ask.
    pub fn observe(clickhouse: &Connection, table: &TableName) -> Result<Self> {
        let ours = await_current(clickhouse, table)?;
        let (writes, cluster) = parallel::both(
            || Writes::read(clickhouse, table),
            || ours.as_ref().map_or(Ok(None), |ours| healthy_cluster(clickhouse, ours)),
        );
        Ok(Self { ours, writes: writes?, holds_only_ours: false, cluster: cluster? })
    }
}

fn healthy_cluster(clickhouse: &Connection, ours: &Replica) -> Result<Option<(String, bool)>> {
    let Some(topology) = clickhouse.neighbours()?.filter(|_| ours.down().is_empty()) else { return Ok(None) };
    let count = ours.all.len();
    let covers = |cluster: &&Cluster| {
        !cluster.is_database
            && cluster.down().is_empty()
            && cluster.has_database(&clickhouse.ledger_database)
            && topology.replicas(cluster, &ours.table).count() == count
    };
    let Some(smallest) = topology.clusters.iter().rfind(covers).filter(|_| count > 1) else {
        return Ok(None);
    };
    let all = Replica::read(clickhouse, &naming(&ours.table), true)?.unwrap_or_default();
    let current = all.iter().filter(|replica| replica.path == ours.path && replica.is_current()).count();
    Ok((current == count).then(|| (smallest.name.clone(), smallest.nodes.len() > count)))
}

/// What any insert or mutation changes in a Replicated table, and no merge does, as a table of `partition` and `last`.
/// Each partition numbers its blocks by itself.
fn last_blocks(table: &TableName) -> String {
    let named = naming(table);
    format!(
        "(SELECT partition, max(block) AS last FROM (\n      \
         SELECT partition_id AS partition, greatest(max_block_number, toInt64(data_version)) AS block FROM system.parts\n        \
         WHERE {named} AND active AND rows > 0\n      \
         UNION ALL SELECT partition, block FROM system.mutations\n        \
         ARRAY JOIN `block_numbers.partition_id` AS partition, `block_numbers.number` AS block WHERE {named})\n    \
         GROUP BY partition)"
    )
}

/// Stands in a statement for the last entry of the table's log, as it was a moment before.
pub const LOG_END: &str = "<the last entry just now>";
const DIGEST: &str = "sum(cityHash64(partition, last))";

/// All writes to a Replicated table so far.
#[derive(Debug, Clone, Default)]
pub struct Writes {
    /// Each partition's last block number.
    pub blocks: HashMap<String, u64>,
    pub digest: String,
}

impl Writes {
    /// `None` if the user may not see parts.
    pub fn read(clickhouse: &Connection, table: &TableName) -> Result<Option<Self>> {
        let sql = format!("SELECT partition, last, {DIGEST} OVER () FROM {}", last_blocks(table));
        let Some(rows) = clickhouse.rows_if_allowed(&sql)? else { return Ok(None) };
        let blocks = rows.iter().map(|row| Ok((row.text(0), row.number(1)?))).collect::<Result<_>>()?;
        Ok(Some(Self { blocks, digest: rows.first().map_or("0".into(), |row| row.text(2)) }))
    }

    /// A condition that holds if there has been no further write, through any replica. It needs [`LOG_END`] filled in.
    ///
    /// A row of `system.replicas` is not read at one instant: an entry can be missed on its way from the log to the
    /// queue. So the log must not have grown at all since an earlier request found the replica current.
    pub fn are_all(&self, table: &TableName) -> String {
        format!(
            "(SELECT countIf({IS_CUT_OFF} OR log_max_index != {LOG_END} OR 0 <\n      {BEHIND})\n    FROM system.replicas WHERE {}) = 0\n  AND (SELECT {DIGEST} FROM {}) = {}",
            naming(table),
            last_blocks(table),
            self.digest
        )
    }

    /// After `commands` have replaced these partitions: those in which a write came between the last check and the
    /// replacement. Ours takes the next block number, so a number in between is someone else's. It may be from a write
    /// that failed long ago, so the log, or the list of mutations, must have grown too.
    pub fn overtaken(
        &self,
        clickhouse: &Connection,
        before: &Replica,
        partitions: &[String],
        commands: u64,
    ) -> Result<Vec<String>> {
        let named = naming(&before.table);
        let rows = clickhouse.rows(&format!(
            "SELECT partition_id, min(min_block_number), (SELECT max(log_max_index) FROM system.replicas WHERE {named}), \
             (SELECT toJSONString(groupArray(mapFromArrays(`block_numbers.partition_id`, `block_numbers.number`))) FROM system.mutations WHERE {named}) \
             FROM system.parts WHERE {named} AND active AND rows > 0 AND partition_id IN ({}) GROUP BY partition_id",
            quote::list(partitions.iter().map(String::as_str).chain([""]))
        ))?;
        let mut overtaken = Vec::new();
        for row in rows {
            let (id, first) = (row.text(0), row.number::<u64>(1)?);
            let Some(unexplained) = self.blocks.get(&id).map(|last| last + 1..first.saturating_sub(1)) else {
                continue;
            };
            let mutations: Vec<HashMap<String, u64>> = serde_json::from_str(&row.text(3))?;
            let was_mutated = mutations
                .iter()
                .any(|numbers| numbers.get(&id).is_some_and(|number| unexplained.contains(number)));
            if was_mutated || (!unexplained.is_empty() && row.number::<u64>(2)? > before.log_end + commands) {
                overtaken.push(id);
            }
        }
        Ok(overtaken)
    }
}
