//! The copies that are running now, as any terminal can see them on the server.

use anyhow::Result;
use serde::Serialize;

use crate::console;
use crate::execute::progress::SERVER_LOAD;
use crate::execute::recover::{Leftover, working_tables};
use crate::execute::transfer::STREAM_LOAD;
use crate::plan::loading::Label;
use crate::plan::work_tables::{FINISHED, STAGING, WorkTablePrefix};
use crate::problem::server_code;
use crate::row::Row;
use crate::target::Target;
use crate::target::connection::{ACCESS_DENIED, Connection, query_prefix};
use crate::target::history::History;
use crate::target::ledger::{Entry, Outcome};
use crate::target::lock::{self, Claim, Claimed, Holder};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Claimed by a run that is planning, or busy with other tables.
    Waiting,
    Loading,
    Publishing,
    /// Done, in a run that goes on.
    Finished,
}

#[derive(Debug, Serialize)]
pub struct Running {
    /// The target, which is all that a claim names.
    pub table: String,
    /// Set where there is exactly one. The figures are for all `tenants` together.
    pub tenant: Option<String>,
    pub tenants: Vec<String>,
    pub phase: Phase,
    pub rows: u64,
    pub expected_rows: Option<u64>,
    /// Since its load began.
    pub seconds: u64,
    pub who: String,
    pub run: String,
}

/// One for each live run.
pub fn holders(clickhouse: &Connection) -> Result<Vec<Holder>> {
    let mut holders = lock::holders(clickhouse).or_else(|error| {
        if server_code(&error) != Some(ACCESS_DENIED) {
            return Err(error);
        }
        console::note("running copies are not shown: that takes SELECT on system.processes");
        Ok(Vec::new())
    })?;
    holders.retain(|holder| !holder.claim.is_turn);
    // Holds overlap while they are renewed.
    holders.sort_by(|a, b| a.claim.run.cmp(&b.claim.run));
    holders.dedup_by(|a, b| a.claim.run == b.claim.run);
    Ok(holders)
}

pub fn read(run: &Target, holders: &[Holder], latest: &History) -> Result<Vec<Running>> {
    if holders.is_empty() {
        return Ok(Vec::new());
    }
    let (clickhouse, tables) = (&run.clickhouse, working_tables(run)?);
    let loads = clickhouse.rows(
        "SELECT query_id, greatest(read_rows, written_rows) FROM system.processes WHERE startsWith(query_id, 'clickferry-')",
    )?;
    let claims =
        holders.iter().flat_map(|holder| holder.claim.scopes.iter().map(|scope| (&holder.claim, scope)));
    let here = claims.filter(|(_, scope)| scope.target.database == clickhouse.endpoint.database);
    Ok(here.map(|(claim, scope)| progress(claim, scope, &tables, &loads, latest)).collect())
}

fn progress(claim: &Claim, scope: &Claimed, tables: &[Leftover], loads: &[Row], latest: &History) -> Running {
    let (target, tenants) = (&scope.target, Vec::from_iter(scope.tenants.iter().cloned()));
    let (tenant, table) =
        (tenants.first().map(String::as_str), WorkTablePrefix::new("", target, &[], "").table);
    let is_load = |role: &str| [STAGING, FINISHED, "range"].iter().any(|kind| role.starts_with(kind));
    let is_its_own =
        |own: &&Leftover| own.prefix.table == table && own.prefix.run == claim.run && is_load(&own.role);
    let tables: Vec<&Leftover> = tables.iter().filter(is_its_own).collect();
    let stored = |role: &str| -> u64 {
        tables.iter().filter(|table| table.role.starts_with(role)).map(|table| table.rows).sum()
    };
    let prefixes =
        [SERVER_LOAD, STREAM_LOAD].map(|kind| format!("{}{kind}-{table}", query_prefix(&claim.run)));
    let loads = loads.iter().filter(|row| prefixes.iter().any(|prefix| row.text(0).starts_with(prefix)));
    let in_flight: u64 = loads.filter_map(|row| row.optional::<u64>(1)).sum();
    // A load's blocks are in its table and in its statement's count, and staging repeats the pieces.
    let unfinished = stored("") - stored(FINISHED) - stored(STAGING);
    let rows = (stored(FINISHED) + in_flight.max(unfinished)).max(stored(STAGING));
    let recorded: Vec<&Entry> = latest.of_table(target).filter(|entry| entry.run == claim.run).collect();
    let total = |result| recorded.iter().filter(|entry| entry.result == result).map(|entry| entry.rows).sum();
    let (phase, rows) = match recorded.first() {
        Some(entry) if entry.result == Outcome::Publishing => (Phase::Publishing, total(entry.result)),
        Some(entry) if in_flight == 0 => (Phase::Finished, total(entry.result)),
        _ if tables.is_empty() => (Phase::Waiting, 0),
        _ => (Phase::Loading, rows),
    };
    let label = tables.iter().find_map(|table| serde_json::from_str::<Label>(&table.comment).ok());
    // A load of one range has no label.
    let last_time =
        latest.last(target, tenant, Outcome::Ok).filter(|_| tenants.len() < 2).map(|entry| entry.rows);
    let expected = label.map(|label| label.expected_rows).filter(|&rows| rows > 0).or(last_time);
    Running {
        table: target.table.clone(),
        tenant: tenant.filter(|_| tenants.len() == 1).map(Into::into),
        tenants,
        phase,
        rows,
        expected_rows: expected.map(|expected| expected.max(rows)),
        seconds: tables.iter().map(|table| table.age.as_secs()).max().unwrap_or(0),
        who: claim.who.clone(),
        run: claim.run.clone(),
    }
}
