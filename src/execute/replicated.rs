//! The steps of a publish that concern a Replicated table's other replicas.

use anyhow::Result;

use crate::problem::{Problem, server_code};
use crate::publish::{Attempt, swap_partitions};
use crate::schema::clickhouse::quote;
use crate::target::connection::Connection;
use crate::target::mutations;
use crate::target::replicas::{LOG_END, Replication, await_current, await_others};
use crate::target::state::naming;
use crate::{cancel, console, parallel, retry};

const NO_SUCH_PART: u32 = 232;
/// Nodes that were current a moment ago need far less.
const SECONDS_ON_CLUSTER: u64 = 5;

pub fn on_cluster(clickhouse: &Connection, sql: &str) -> Result<()> {
    clickhouse.request(sql).on_cluster_within(SECONDS_ON_CLUSTER).rows().map(drop)
}

/// A replica that is not done by then fetches whole partitions, and is right all the same.
pub fn await_shadows(clickhouse: &Connection, attempt: &Attempt) -> Result<()> {
    await_others(clickhouse, &swap_partitions::shadow(attempt), |replica| {
        !replica.is_current() || replica.unmutated > 0
    })
    .map(drop)
}

pub fn drop_empty_parts(clickhouse: &Connection, attempt: &Attempt) -> Result<()> {
    let shadow = swap_partitions::shadow(attempt);
    for part in clickhouse
        .rows(&format!("SELECT name FROM system.parts WHERE {} AND active AND rows = 0", naming(&shadow)))?
    {
        match clickhouse.execute(&format!(
            "ALTER TABLE {} DROP PART {}",
            shadow.sql(),
            quote::text(&part.text(0))
        )) {
            // The server does the same in its own time.
            Err(error) if server_code(&error) == Some(NO_SUCH_PART) => {}
            other => other?,
        }
    }
    Ok(())
}

/// Whether `unwritten` holds. The attempt then knows the end of the log at which it did.
pub fn confirm_no_write(clickhouse: &Connection, attempt: &mut Attempt, unwritten: &str) -> Result<bool> {
    /// A merge also adds to the log.
    const LOOKS: usize = 3;
    for _ in 0..LOOKS {
        let ours = await_current(clickhouse, &attempt.publication.target.name)?;
        attempt.state.replication.iter_mut().for_each(|seen| seen.ours.clone_from(&ours));
        if clickhouse.row(&at_log_end(unwritten, attempt))?.get(0) == Some("1") {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Fills in [`LOG_END`].
pub fn at_log_end(sql: &str, attempt: &Attempt) -> String {
    let ours = attempt.state.replication.as_ref().and_then(|seen| seen.ours.as_ref());
    sql.replace(&format!("!= {LOG_END} OR"), &format!("!= {} OR", ours.map_or(0, |ours| ours.log_end)))
}

pub fn drop_shadow(clickhouse: &Connection, attempt: &Attempt) -> Result<()> {
    let statements = swap_partitions::drop_shadow(attempt);
    let here = || mutations::send(&attempt.publication.prefix, || clickhouse.request(&statements[0]));
    // A node that is slow drops its own when it comes to it.
    let elsewhere = || statements.get(1).map(|sql| on_cluster(clickhouse, sql).ok());
    cancel::shielded(|| parallel::both(|| cancel::shielded(elsewhere), || retry::when_lost(here)).1)
}

/// The problem, if someone wrote in the instant between the statement's last check and its replacement.
pub fn overtaken(
    clickhouse: &Connection,
    attempt: &Attempt,
    partitions: &[String],
    commands: u64,
) -> Result<Option<Problem>> {
    let Some(Replication { ours: Some(ours), writes: Some(writes), .. }) = &attempt.state.replication else {
        return Ok(None);
    };
    let overtaken = writes.overtaken(clickhouse, ours, partitions, commands)?;
    Ok((!overtaken.is_empty()).then(|| {
        Problem::new(
            format!("an insert or a mutation reached {} in the instant of its swap, and is undone in the partitions {}", ours.table, overtaken.join(", ")),
            "have its writer repeat it; once the table holds another writer's rows, clickferry no longer swaps it",
        )
    }))
}

pub fn await_replicas(clickhouse: &Connection, attempt: &Attempt) -> Result<()> {
    let Some(Replication { ours: Some(ours), .. }) = &attempt.state.replication else { return Ok(()) };
    let behind = match ours.all.len() > 1 && clickhouse.neighbours()?.is_some() {
        true => await_others(clickhouse, &ours.table, |replica| {
            replica.path == ours.path && !replica.is_current()
        })?,
        false => Vec::new(),
    };
    let down = ours
        .down()
        .into_iter()
        .filter(|name| behind.iter().all(|replica| replica.name != *name))
        .map(|name| (name, "is down".into()));
    for (name, state) in behind.iter().map(|replica| (&*replica.name, replica.state())).chain(down) {
        console::note(&format!(
            "the replica {name} of {} {state}; it gets the new rows as it catches up",
            ours.table
        ));
    }
    Ok(())
}
