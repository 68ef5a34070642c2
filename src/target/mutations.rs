//! Queueing deletes and waiting for them. ClickHouse runs them in the background, a few parts at a time.
//!
//! A table that is not replicated gives a mutation its number first, and lists it a moment later. If a
//! second one is listed and run within that moment, the parts take the higher number, and the first is
//! marked as done without ever running. So our deletes take turns, and none is trusted without evidence.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::connection::{Connection, QUERY_ID_IN_USE, Request};
use crate::plan::work_tables::Stem;
use crate::problem::{problem, server_code};
use crate::publish::{MUTATION_MARK, wake_scheduler};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{TableName, TargetTable};
use crate::{cancel, console};

/// Why a mutation fails, as SQL. An ATTACH breaks off the running mutations with code 236, and they
/// then start again, so that is no failure.
const FAILURE: &str = "if(position(latest_fail_reason, 'Code: 236.') > 0, '', latest_fail_reason)";

/// The id under which every run queues its deletes in a table. The server runs no two statements under one id.
pub fn query_id(stem: &Stem) -> String {
    format!("clickferry-delete-{}", stem.table)
}

/// Sends a statement that queues a delete, as soon as no other is doing so in the same table.
pub fn queue<'a>(stem: &Stem, request: impl Fn() -> Request<'a>) -> Result<()> {
    // The scopes of one run take turns here, which keeps rejected statements out of the server's log.
    static TURNS: Mutex<BTreeMap<String, Arc<Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let turn = Arc::clone(TURNS.lock().unwrap().entry(stem.table.clone()).or_default());
    let _held = turn.lock().unwrap();
    let mut wait = Wait::new();
    loop {
        match request().id(query_id(stem)).rows() {
            Err(error) if server_code(&error) == Some(QUERY_ID_IN_USE) => {
                wait.pause(|| format!("waiting for another run's statement, {}", query_id(stem)))?
            }
            other => return other.map(drop),
        }
    }
}

/// The pauses of a wait on the server, which grow with it.
struct Wait {
    started: Instant,
    signalled: Option<Instant>,
    told: bool,
}

impl Wait {
    fn new() -> Self {
        Self { started: Instant::now(), signalled: None, told: false }
    }

    /// Says once what a long wait is for. The server finishes its work without us, so even a shielded
    /// caller need not outwait a signal.
    fn pause(&mut self, reason: impl FnOnce() -> String) -> Result<()> {
        let waited = self.started.elapsed();
        if waited > Duration::from_secs(15) && !std::mem::replace(&mut self.told, true) {
            console::note(&reason());
        }
        if cancel::signalled()
            && self.signalled.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(3)
        {
            return Err(cancel::Interrupted.into());
        }
        cancel::sleep((waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(500)))
    }
}

/// Runs `wait`, which ends with a delete in `target`, and keeps the table's scheduler awake meanwhile.
pub fn hastened<T>(clickhouse: &Connection, target: &TargetTable, wait: impl FnOnce() -> T) -> T {
    let waker = wake_scheduler(target).map(|sql| clickhouse.repeat(sql, pause_after));
    let result = wait();
    waker.inspect(|waker| waker.abort());
    result
}

/// Short enough to add little to a wait that has lasted so long.
fn pause_after(waited: Duration) -> Duration {
    (waited / 16).clamp(Duration::from_millis(10), Duration::from_millis(250))
}

/// Waits until the table has no unfinished mutation that meets `condition`, or one fails.
/// With `patience`, running out of it is an error too.
fn await_mutations(
    clickhouse: &Connection,
    table: &TableName,
    condition: &str,
    patience: Option<Duration>,
) -> Result<()> {
    const FAILING_TOO_LONG: Duration = Duration::from_secs(5);
    let (database, name) = (quote::text(&table.database), quote::text(&table.table));
    let sql = format!(
        "SELECT mutation_id, {FAILURE} AS failure FROM system.mutations WHERE database = {database} AND table = {name} \
         AND NOT is_done AND ({condition}) ORDER BY failure DESC, create_time LIMIT 1"
    );
    let (mut failing_since, mut wait) = (None, Wait::new());
    while let Some(row) = clickhouse.rows(&sql)?.first() {
        let (id, failure) = (row.text(0), row.text(1));
        // A mutation is retried, and may get past a passing shortage.
        failing_since = (!failure.is_empty()).then(|| failing_since.unwrap_or_else(Instant::now));
        if failing_since.is_some_and(|since| since.elapsed() > FAILING_TOO_LONG)
            || patience.is_some_and(|patience| wait.started.elapsed() > patience)
        {
            let state = if failure.is_empty() {
                "has not finished".into()
            } else {
                format!("keeps failing ({})", failure.lines().next().unwrap_or_default())
            };
            return Err(problem(
                format!("mutation {id} of {table} {state}"),
                format!(
                    "run again once it is done, or end it: KILL MUTATION WHERE database = {database} AND table = {name} AND mutation_id = '{id}'"
                ),
            ));
        }
        wait.pause(|| {
            format!("waiting for mutation {id} of {table}; it needs the table's merges to be running")
        })?;
    }
    Ok(())
}

/// Waits until the server has finished every delete of this scope.
pub fn await_delete(clickhouse: &Connection, stem: &Stem, table: &TableName) -> Result<()> {
    let ours = format!("position(command, '{}') > 0 OR {FAILURE} != ''", stem.label(MUTATION_MARK));
    await_mutations(clickhouse, table, &ours, None)
}

/// The mutations that could hold our delete up for long, as a condition on `system.mutations`.
pub fn foreign_or_failing() -> String {
    format!("position(command, '{MUTATION_MARK}') = 0 OR {FAILURE} != ''")
}

/// Our delete would queue behind someone else's mutation, with old and new rows both in view.
pub fn await_foreign_mutations(clickhouse: &Connection, table: &TableName) -> Result<()> {
    await_mutations(clickhouse, table, &foreign_or_failing(), Some(Duration::from_secs(10)))
}

/// Whether the delete that made room for this staging table may not have run: it was killed, or
/// someone else's mutation came close enough behind it to overtake it.
pub fn may_be_lost(clickhouse: &Connection, table: &TableName, staging: &TableName) -> Result<bool> {
    let row = clickhouse.row(&format!(
        "SELECT maxIf(toInt64(create_time), position(command, {}) > 0) AS ours, \
         arrayExists(at -> at - ours BETWEEN -1 AND 5, groupArrayIf(toInt64(create_time), position(command, '{MUTATION_MARK}') = 0)) \
         FROM system.mutations WHERE database = {} AND table = {}",
        quote::text(&staging.table),
        quote::text(&table.database),
        quote::text(&table.table)
    ))?;
    Ok(row.text(0) == "0" || row.text(1) == "1")
}
