//! Waiting for deletes, which ClickHouse runs in the background, a few parts at a time.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::clickhouse::connection::Connection;
use crate::clickhouse::quote;
use crate::clickhouse::schema::{TableName, TargetTable};
use crate::plan::publish::{MUTATION_MARK, wake_scheduler};
use crate::problem::problem;
use crate::{cancel, console};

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
pub fn await_mutations(
    clickhouse: &Connection,
    table: &TableName,
    condition: &str,
    patience: Option<Duration>,
) -> Result<()> {
    const FAILING_TOO_LONG: Duration = Duration::from_secs(5);
    let (database, name, started) = (quote::text(&table.database), quote::text(&table.table), Instant::now());
    let sql = format!(
        "SELECT mutation_id, latest_fail_reason FROM system.mutations WHERE database = {database} AND table = {name} \
         AND NOT is_done AND ({condition}) ORDER BY latest_fail_reason DESC, create_time LIMIT 1"
    );
    let (mut failing_since, mut signalled, mut told) = (None, None, false);
    while let Some(row) = clickhouse.rows(&sql)?.first() {
        let (id, failure) = (row.text(0), row.text(1));
        // A mutation is retried, and may get past a passing shortage.
        failing_since = (!failure.is_empty()).then(|| failing_since.unwrap_or_else(Instant::now));
        if failing_since.is_some_and(|since| since.elapsed() > FAILING_TOO_LONG)
            || patience.is_some_and(|patience| started.elapsed() > patience)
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
        if started.elapsed() > Duration::from_secs(15) && !std::mem::replace(&mut told, true) {
            console::note(&format!(
                "waiting for mutation {id} of {table}; it needs the table's merges to be running"
            ));
        }
        // The server finishes it without us, so even a shielded caller need not outwait a signal.
        if cancel::signalled()
            && signalled.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(3)
        {
            return Err(cancel::Interrupted.into());
        }
        cancel::sleep((started.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(500)))?;
    }
    Ok(())
}

/// Our delete would queue behind someone else's mutation, with old and new rows both in view.
pub fn await_foreign_mutations(clickhouse: &Connection, table: &TableName) -> Result<()> {
    let condition = format!("position(command, '{MUTATION_MARK}') = 0 OR latest_fail_reason != ''");
    await_mutations(clickhouse, table, &condition, Some(Duration::from_secs(10)))
}
