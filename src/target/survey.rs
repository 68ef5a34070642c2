//! What ClickHouse holds for all of a run's targets, read in one round trip.

use std::thread;

use anyhow::Result;

use super::catalog::{Catalog, IN_LOCAL_DATABASE};
use super::connection::Connection;
use super::history::History;
use super::ledger::{self, Ledger};
use super::{Target, mutations};
use crate::parallel::{self, finish};
use crate::problem::server_code;
use crate::row::Row;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{TableName, TargetTable};

pub struct Survey {
    pub catalog: Catalog,
    pub history: History,
    /// For targets that the ledger does not know: what the ledgers of other work databases say.
    pub elsewhere: History,
    /// Each target that exists, with the free bytes of the emptiest of its disks. An empty name
    /// stands for a new table. There are none where the grants do not let us see.
    room: Vec<Row>,
    /// Database and table of each row policy. An empty table stands for the whole database.
    policies: Option<Vec<Row>>,
    /// Tables of our database with unfinished mutations that are not ours.
    pub mutating: Vec<String>,
    /// Tables of which a row policy hides rows from our own user.
    pub partly_hidden: Vec<TableName>,
}

impl Survey {
    pub fn take(run: &Target, targets: &[TableName]) -> Result<Self> {
        let clickhouse = &run.clickhouse;
        let mut survey = thread::scope(|scope| -> Result<Self> {
            let history = scope.spawn(|| run.ledger.latest(targets));
            let room = scope.spawn(|| room(clickhouse, targets));
            let policies =
                scope.spawn(|| clickhouse.rows_if_allowed("SELECT database, table FROM system.row_policies"));
            let mutating = scope.spawn(|| {
                clickhouse.rows_if_allowed(&format!(
                    "SELECT DISTINCT table FROM system.mutations WHERE database = currentDatabase() AND table IN ({}) AND NOT is_done \
                     AND ({})",
                    quote::list(targets.iter().map(|target| &target.table)),
 mutations::foreign_or_failing()
                ))
            });
            Ok(Self {
                catalog: run.catalog(targets)?,
                history: finish(history)?,
                elsewhere: History::default(),
                room: finish(room)?,
                policies: finish(policies)?,
                mutating: finish(mutating)?.unwrap_or_default().iter().map(|row| row.text(0)).collect(),
                partly_hidden: Vec::new(),
            })
        })?;
        let is_unrecorded = |target: &&TableName| {
            survey.catalog.table(target).is_some_and(|table| table.total_rows != Some(0))
                && survey.history.of_table(target).next().is_none()
        };
        let unrecorded: Vec<TableName> = targets.iter().filter(is_unrecorded).cloned().collect();
        if !unrecorded.is_empty() {
            survey.elsewhere = other_ledgers(run, &unrecorded)?;
        }
        for target in targets {
            if survey.has_row_policy(target) && hides_rows(run, target)? {
                survey.partly_hidden.push(target.clone());
            }
        }
        Ok(survey)
    }

    /// On the disks that this table can use. `None` where that is not known.
    pub fn free_bytes(&self, table: &TargetTable, is_new: bool) -> Option<u64> {
        let of = |name: &str| self.room.iter().find(|row| row.text(0) == name)?.optional(1);
        match is_new {
            true => of("").filter(|_| !table.engine.names_its_storage()),
            false => of(&table.name.table).or_else(|| of("")),
        }
    }

    pub fn sees_policies(&self) -> bool {
        self.policies.is_some()
    }

    /// Whether a policy names this table alone.
    pub fn has_row_policy(&self, table: &TableName) -> bool {
        self.policies.iter().flatten().any(|row| row.text(0) == table.database && row.text(1) == table.table)
    }
}

/// A table's paths tell its disks without a grant. Only a new table needs the server's policy.
fn room(clickhouse: &Connection, targets: &[TableName]) -> Result<Vec<Row>> {
    let of_tables = format!(
        "SELECT t.name, max(d.unreserved_space) FROM system.disks AS d, \
         (SELECT name, data_paths FROM system.tables WHERE database = currentDatabase() AND name IN ({})) AS t \
         WHERE arrayExists(p -> startsWith(p, d.path || 'store/') OR startsWith(p, d.path || 'data/'), t.data_paths) \
         GROUP BY t.name",
        quote::list(targets.iter().map(|target| &target.table))
    );
    let of_new = |disks: &str| {
        clickhouse
            .rows_if_allowed(&format!("SELECT '', maxOrNull(unreserved_space) FROM system.disks{disks}"))
    };
    let in_default_policy = " WHERE name IN (SELECT arrayJoin(disks) FROM system.storage_policies WHERE policy_name = \
        (SELECT value FROM system.merge_tree_settings WHERE name = 'storage_policy'))";
    let (of_tables, of_new) = parallel::both(
        || clickhouse.rows_if_allowed(&of_tables),
        || of_new(in_default_policy)?.map_or_else(|| of_new(""), |rows| Ok(Some(rows))),
    );
    Ok([of_tables?, of_new?].into_iter().flatten().flatten().collect())
}

/// A run that has lost its config has lost its `work_database` too.
fn other_ledgers(run: &Target, targets: &[TableName]) -> Result<History> {
    const AT_ONCE: usize = 8;
    let databases = run.clickhouse.rows(&format!(
        "SELECT database FROM system.tables WHERE name = '{}' AND database != {} AND {IN_LOCAL_DATABASE}",
        ledger::NAME,
        quote::text(&run.work_database)
    ))?;
    let read = |database: &Row| match Ledger::new(&run.clickhouse, &database.text(0)).latest(targets) {
        Err(error) if server_code(&error).is_some() => Ok(Vec::new()),
        history => history.map(|history| history.entries),
    };
    let mut entries =
        parallel::map(&databases, AT_ONCE, read).into_iter().collect::<Result<Vec<_>>>()?.concat();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.at_micros));
    Ok(History::new(entries))
}

/// Inserts and merges move the stored total, but only a policy keeps our count below it on both sides.
fn hides_rows(run: &Target, target: &TableName) -> Result<bool> {
    let stored = || -> Result<u64> {
        let catalog = run.catalog(std::slice::from_ref(target))?;
        Ok(catalog.table(target).and_then(|table| table.total_rows).unwrap_or(0))
    };
    let seen = || run.clickhouse.count(&format!("{} SETTINGS apply_deleted_mask = 0", target.sql()));
    let before = stored()?;
    Ok(before > 0 && seen()? < before.min(stored()?))
}
