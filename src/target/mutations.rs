//! Sending the statements that change a target, and waiting for the mutations that they queue.
//!
//! A table that is not replicated gives a mutation its number first, and lists it a moment later. If a
//! second one is listed and run within that moment, the first is marked as done without ever running.
//! So no mutation of ours is trusted without a count.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::connection::{Connection, LONG_WAIT, QUERY_ID_IN_USE, Request};
use super::state::{naming, running_merges};
use crate::cancel::{self, Interrupted};
use crate::console;
use crate::plan::work_tables::WorkTablePrefix;
use crate::problem::{problem, server_code};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{TableName, TargetTable};

/// Marks our mutations in `system.mutations`.
pub const MUTATION_MARK: &str = "clickferry";
/// A rewrite without masked rows can carry no mark. It changes nothing for readers, so any counts as ours.
const IS_OURS: &str = "match(command, 'clickferry|^[(]?APPLY DELETED MASK')";
/// The condition of a mutation that is to change no row, and what finds it in `system.mutations`.
pub const PROBE: &str = "ignore('probe')";
const IS_PROBE: &str = "position(command, 'ignore(\\'probe\\')') > 0";
/// Why a mutation fails, as SQL. An ATTACH breaks off the running mutations with code 236, and they
/// then start again, so that is no failure.
const FAILURE: &str = "if(position(latest_fail_reason, 'Code: 236.') > 0, '', latest_fail_reason)";

/// One id for all that changes a table. The server runs no two statements under one id, so a retry,
/// a repair and a dead run's last statement never overlap.
fn query_id(prefix: &WorkTablePrefix) -> String {
    format!("clickferry-publish-{}", prefix.table)
}

/// Sends a statement once, as soon as no other runs under the table's id.
pub fn send<'a>(prefix: &WorkTablePrefix, request: impl Fn() -> Request<'a>) -> Result<()> {
    let (token, mut wait) = (format!("clickferry-{:032x}", fastrand::u128(..)), Wait::new());
    loop {
        match request()
            .id(query_id(prefix))
            .setting("insert_deduplication_token", &token)
            .writing()
            .followed_up()
            .rows()
        {
            Err(error) if server_code(&error) == Some(QUERY_ID_IN_USE) => {
                wait.pause(|| format!("waiting for an earlier statement, {}", query_id(prefix)))?
            }
            other => return other.map(drop),
        }
    }
}

/// Waits until the server has finished whatever was last sent so.
pub fn await_statement(clickhouse: &Connection, prefix: &WorkTablePrefix) -> Result<()> {
    let (id, mut wait) = (query_id(prefix), Wait::new());
    while clickhouse.count(&format!("{} WHERE query_id = '{id}'", clickhouse.processes()?))? > 0 {
        wait.pause(|| format!("waiting for an earlier statement, {id}"))?;
    }
    Ok(())
}

/// The pauses of a wait on the server, which grow with it.
pub struct Wait {
    started: Instant,
    signalled: Option<Instant>,
    told: bool,
}

impl Wait {
    pub fn new() -> Self {
        Self { started: Instant::now(), signalled: None, told: false }
    }

    /// Says once what a long wait is for. The server finishes its work without us, so even a shielded
    /// caller need not outwait a signal.
    pub fn pause(&mut self, reason: impl FnOnce() -> String) -> Result<()> {
        let waited = self.started.elapsed();
        if waited > LONG_WAIT && !std::mem::replace(&mut self.told, true) {
            console::note(&reason());
        }
        if cancel::signalled()
            && self.signalled.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(3)
        {
            return Err(Interrupted.into());
        }
        cancel::sleep((waited / 8).clamp(Duration::from_millis(4), Duration::from_millis(250)))
    }
}

/// An unfinished mutation.
struct Pending {
    id: String,
    parts_left: u64,
}

impl Pending {
    fn problem(&self, table: &TableName, state: &str) -> anyhow::Error {
        let (id, named) = (&self.id, naming(table));
        let hint = format!(
            "run again once it is done, or end it: KILL MUTATION WHERE {named} AND mutation_id = '{id}'"
        );
        problem(format!("mutation {id} of {table} {state}"), hint)
    }
}

/// Waits until the table has no unfinished mutation that meets `condition`, or one fails, or `is_enough` says so.
fn await_mutations(
    clickhouse: &Connection,
    table: &TableName,
    condition: &str,
    mut is_enough: impl FnMut(&Pending) -> Result<bool>,
) -> Result<()> {
    const FAILING_TOO_LONG: Duration = Duration::from_secs(5);
    let sql = format!(
        "SELECT mutation_id, parts_to_do, {FAILURE} AS failure FROM system.mutations \
         WHERE {} AND NOT is_done AND ({condition} OR failure != '') ORDER BY failure DESC, create_time LIMIT 1",
        naming(table)
    );
    let (mut failing_since, mut wait) = (None, Wait::new());
    while let Some(row) = clickhouse.rows(&sql)?.first() {
        let (pending, failure) = (Pending { id: row.text(0), parts_left: row.number(1)? }, row.text(2));
        // A mutation is retried, and may get past a passing shortage.
        failing_since = (!failure.is_empty()).then(|| failing_since.unwrap_or_else(Instant::now));
        if failing_since.is_some_and(|since| since.elapsed() > FAILING_TOO_LONG) {
            return Err(pending
                .problem(table, &format!("keeps failing ({})", failure.lines().next().unwrap_or_default())));
        }
        if is_enough(&pending)? {
            break;
        }
        wait.pause(|| {
            format!(
                "waiting for mutation {} of {table}; it needs the table's merges to be running",
                pending.id
            )
        })?;
    }
    Ok(())
}

pub fn of_scope(prefix: &WorkTablePrefix) -> String {
    format!("position(command, '{}') > 0", prefix.label(MUTATION_MARK))
}

/// Waits until the server has finished every mutation of this scope.
pub fn await_delete(clickhouse: &Connection, prefix: &WorkTablePrefix, table: &TableName) -> Result<()> {
    await_mutations(clickhouse, table, &of_scope(prefix), |_| Ok(false))
}

/// The mutations that could hold ours up for long, as a condition on `system.mutations`.
pub fn foreign_or_failing() -> String {
    format!("NOT {IS_OURS} OR {FAILURE} != ''")
}

/// A clone would drop someone else's unfinished mutation, and a mask would queue behind it.
pub fn await_foreign_mutations(clickhouse: &Connection, table: &TableName) -> Result<()> {
    const PATIENCE: Duration = Duration::from_secs(10);
    let (started, now) = (Instant::now(), clickhouse.row("SELECT toUnixTimestamp(now())")?.number::<u64>(0)?);
    // A steady writer always has a newer one.
    let condition = format!("({}) AND toUnixTimestamp(create_time) <= {now}", foreign_or_failing());
    await_mutations(clickhouse, table, &condition, |pending| match started.elapsed() > PATIENCE {
        true => Err(pending.problem(table, "has not finished")),
        false => Ok(false),
    })
}

/// Waits for the mutations that meet `condition`, and fails if they stand still for no visible reason.
/// With `most_parts`, it is enough that a mutation of more parts than that has got going.
fn await_while_moving(
    clickhouse: &Connection,
    table: &TableName,
    condition: &str,
    most_parts: u64,
) -> Result<()> {
    let (mut left, mut moved) = (None, Instant::now());
    await_mutations(clickhouse, table, condition, |pending| {
        let before = left.replace(pending.parts_left).unwrap_or(pending.parts_left);
        if pending.parts_left != before {
            moved = Instant::now();
        }
        if moved.elapsed() < Duration::from_secs(1) {
            return Ok(pending.parts_left < before && before > most_parts);
        }
        let (seconds, cause) = match running_merges(clickhouse, table)? {
            Some((1.., _)) => {
                moved = Instant::now();
                return Ok(false);
            }
            Some((0, 0)) => (4, "its merges are stopped"),
            Some((0, _)) => (30, "its merges are stopped, or other tables' merges fill the server's pool"),
            None => (60, "its merges are stopped, or a long one is in the way"),
        };
        match moved.elapsed().as_secs() >= seconds {
            true => Err(problem(
                format!("ClickHouse runs no mutation of {table}: {cause}"),
                format!(
                    "let them run, as with SYSTEM START MERGES {}; then run the same command again",
                    table.sql()
                ),
            )),
            false => Ok(false),
        }
    })
}

/// Waits for the mutations that any run of ours has queued.
pub fn await_own_mutations(clickhouse: &Connection, table: &TableName) -> Result<()> {
    let ours = format!("{IS_OURS} AND NOT {IS_PROBE}");
    await_while_moving(clickhouse, table, &ours, u64::MAX)
}

/// Waits for all mutations of a table that nobody else uses.
pub fn await_own_table(clickhouse: &Connection, table: &TableName) -> Result<()> {
    await_while_moving(clickhouse, table, "1", u64::MAX)
}

/// The same for a table that we have made to delete from. Once a mutation's parts fill the server's
/// pool, the table's scheduler sleeps for up to 1.1 seconds, however soon the pool is free again. This
/// statement wakes it, if the user may send it, and does nothing else.
pub fn await_edit(clickhouse: &Connection, table: &TableName, partitions: usize) -> Result<()> {
    // The pauses then add the same share to the wait, into however many lots the parts fall.
    let lots = 1 + partitions as u32 / 4;
    let pause = move |waited: Duration| {
        (waited / 16 / lots).clamp(Duration::from_millis(10), Duration::from_millis(250))
    };
    let waker = clickhouse.repeat(format!("SYSTEM START TTL MERGES {}", table.sql()), pause);
    let result = await_own_table(clickhouse, table);
    waker.abort();
    result
}

/// Waits for a mutation that changes no row, and takes it back if it does not run.
pub fn await_probe(clickhouse: &Connection, prefix: &WorkTablePrefix, target: &TargetTable) -> Result<()> {
    /// The server mutates about so many parts at a time.
    const ONE_LOT: u64 = 32;
    let table = &target.name;
    let here = || await_while_moving(clickhouse, table, &of_scope(prefix), ONE_LOT);
    (if target.engine.is_replicated() { await_on_replicas(clickhouse, prefix, table) } else { here() })
        .inspect_err(|_| {
            let kill =
                format!("KILL MUTATION WHERE {} AND {} AND {IS_PROBE}", naming(table), of_scope(prefix));
            cancel::shielded(|| clickhouse.request(kill).within(Duration::from_secs(3)).rows().ok());
        })
}

/// Waits for the probe on every replica that answers. One that ran no delete would show old and new rows together.
fn await_on_replicas(clickhouse: &Connection, prefix: &WorkTablePrefix, table: &TableName) -> Result<()> {
    const STANDSTILL: Duration = Duration::from_secs(5);
    let (named, staging) = (naming(table), quote::text(&prefix.name("").table));
    let probes = clickhouse.everywhere(&format!(
        "SELECT if(is_done, 0, parts_to_do + 1) AS left, concat(hostName(), ':', toString(tcpPort())) AS server \
         FROM system.mutations WHERE {named} AND {IS_PROBE} AND position(command, {staging}) > 0"
    ))?;
    let merges = clickhouse.everywhere(&format!("SELECT 1 FROM system.merges WHERE {named}"))?;
    let (mut wait, mut moved, mut last) = (Wait::new(), Instant::now(), u64::MAX);
    loop {
        let row =
            clickhouse.row(&format!("SELECT count(), sum(left), argMax(server, left) FROM {probes}"))?;
        let (is_listed, left, server) = (row.text(0) != "0", row.number::<u64>(1)?, row.text(2));
        if is_listed && left == 0 {
            return Ok(());
        }
        let is_merging = || {
            Ok::<_, anyhow::Error>(
                clickhouse
                    .rows_if_allowed(&format!("SELECT 1 FROM {merges}"))?
                    .is_some_and(|rows| !rows.is_empty()),
            )
        };
        if left != last || (moved.elapsed() > STANDSTILL && is_merging()?) {
            (moved, last) = (Instant::now(), left);
        }
        if moved.elapsed() > STANDSTILL {
            return Err(problem(
                format!(
                    "the replica of {table} at {server} runs no mutation, and would show old and new rows together: its merges or fetches are stopped"
                ),
                format!(
                    "let them run there, as with SYSTEM START MERGES {}; then run the same command again",
                    table.sql()
                ),
            ));
        }
        wait.pause(|| format!("waiting for the replica of {table} at {server} to run a mutation"))?;
    }
}

/// Whether the mutation that made room for this staging table may not have run: it was killed, or
/// someone else's came close enough behind it to overtake it.
pub fn may_be_lost(clickhouse: &Connection, table: &TableName, staging: &TableName) -> Result<bool> {
    let row = clickhouse.row(&format!(
        "SELECT maxIf(toInt64(create_time), {}) AS ours, \
         arrayExists(at -> at - ours BETWEEN -1 AND 5, groupArrayIf(toInt64(create_time), position(command, '{MUTATION_MARK}') = 0)) \
         FROM system.mutations WHERE {}",
        made_room_for(staging),
        naming(table)
    ))?;
    Ok(row.text(0) == "0" || row.text(1) == "1")
}

/// Finds in `system.mutations` the deletes that name a staging table, under that name or a later one.
pub fn made_room_for(staging: &TableName) -> String {
    format!("position(command, {}) > 0 AND NOT {IS_PROBE}", quote::text(&staging.table))
}
