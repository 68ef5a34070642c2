//! Positions in the ledger: saving one, and judging whether the last one still holds.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Round, Tally};
use crate::cancel;
use crate::clickhouse::quote;
use crate::clickhouse::schema::TableName;
use crate::console::{number, rows};
use crate::mysql::binlog::Gap;
use crate::plan::copy::CopyPlan;
use crate::plan::staging::fingerprint;
use crate::plan::sync::saved::{Mark, Saved, plan_fingerprint};
use crate::run::copy::Engine;
use crate::run::ledger::{Entry, History, Outcome};
use crate::run::session::Session;

pub const COMMAND: &str = "sync";
/// With more rows than this for each scope, the ledger is pruned.
const ROWS_KEPT: u64 = 100;

pub fn target_uuids(session: &Session, plans: &[&CopyPlan]) -> Result<HashMap<TableName, String>> {
    if plans.is_empty() {
        return Ok(HashMap::new());
    }
    let rows = session.clickhouse.rows(&format!(
        "SELECT database, name, toString(uuid) FROM system.tables WHERE database = currentDatabase() AND name IN ({})",
        quote::list(plans.iter().map(|plan| &plan.table.target.name.table))
    ))?;
    Ok(rows.iter().map(|row| (TableName::new(row.text(0), row.text(1)), row.text(2))).collect())
}

/// The scope's position, unless the target is no longer what that round left.
pub fn saved(plan: &CopyPlan, history: &History, target_uuid: Option<&String>) -> Result<Saved, Gap> {
    let (target, tenant) = (&plan.table.target.name, plan.scope.tenant_value());
    let last = history.last(target, tenant, Outcome::Ok).ok_or("this is the first run")?;
    if last.position.is_empty() {
        return Err("the last copy of these rows saved no position".into());
    }
    let saved: Saved =
        serde_json::from_str(&last.position).map_err(|_| "a newer clickferry saved the position")?;
    let overlaps =
        |entry: &Entry| entry.tenant.is_none() || tenant.is_none() || entry.tenant.as_deref() == tenant;
    let later = history.0.iter().filter(|entry| {
        let wrote = matches!(entry.result, Outcome::Ok | Outcome::Publishing);
        wrote && entry.at_micros > last.at_micros && entry.target() == *target && overlaps(entry)
    });
    let (died, others): (Vec<&Entry>, _) = later.partition(|entry| {
        entry.command == COMMAND && !entry.position.is_empty() && entry.tenant == last.tenant
    });
    let (found, left) = (plan.facts.old_rows, last.rows);
    // The count check of a round by the binlog tells expired rows from lost ones.
    let expired = found < left && plan.expires_rows() && matches!(saved.mark, Mark::Binlog(_));
    Err(if !others.is_empty() {
        "another run has replaced some of these rows since the last round".into()
    } else if saved.server != fingerprint(&plan.source_identity) {
        match saved.mark {
            Mark::Snapshot => "the snapshot has changed".into(),
            _ => format!("the position is of another server, {}", last.source_server),
        }
    } else if plan.table.creates || target_uuid != Some(&saved.target_uuid) {
        format!("{target} is not the table that the last round filled")
    } else if saved.plan != plan_fingerprint(plan) {
        "the columns, their casts or the `where` have changed, by DDL or in the config".into()
    } else if found != left && died.is_empty() && !expired {
        format!("the counts differ: {target} has {}, and the last round left {}", rows(found), number(left))
    } else {
        return Ok(saved);
    })
}

impl Round<'_> {
    fn entry(&self, saved: &Saved, rows: u64) -> Result<Entry> {
        let position = serde_json::to_string(saved)?;
        Ok(Entry { step: None, rows, position, ..self.engine.entry(self.plan) })
    }

    fn last(&self) -> &Saved {
        self.course.saved.as_ref().expect("only a round with a position applies keys")
    }

    /// Says that the target is about to change, and to hold at most `rows`. The position stays.
    pub(super) fn announce(&self, rows: u64) -> Result<()> {
        self.engine.ledger.write(&self.entry(self.last(), rows)?)
    }

    /// Where the target is unchanged the last position still holds, so the row can wait for the other scopes'.
    pub(super) fn record(&self, tally: &Tally, started: Instant) -> Result<()> {
        let saved = Saved { mark: tally.mark.clone(), ..self.last().clone() };
        let entry = self.finished(&saved, tally.held, started)?;
        if tally.changed > 0 {
            return cancel::shielded(|| self.engine.ledger.write(&entry));
        }
        self.unrecorded.lock().unwrap().push(entry);
        Ok(())
    }

    /// Best effort, since the failure may be ClickHouse's.
    pub(super) fn record_failure(&self, error: &anyhow::Error) {
        let result = if error.is::<cancel::Interrupted>() { Outcome::Interrupted } else { Outcome::Failed };
        let entry = Entry { result, step: None, error: format!("{error:#}"), ..self.engine.entry(self.plan) };
        let clickhouse = &self.engine.session.clickhouse;
        cancel::shielded(|| {
            let answers = clickhouse.request("SELECT 1").within(Duration::from_secs(3)).rows().is_ok();
            answers.then(|| self.engine.ledger.write(&entry).ok())
        });
    }

    /// After a full copy, which may have made another table the target.
    pub(super) fn record_first(&self, mark: Mark, rows: u64, started: Instant) -> Result<()> {
        let plan = self.plan;
        let uuids = cancel::shielded(|| target_uuids(self.engine.session, &[plan]))?;
        let target_uuid = uuids.into_values().next().unwrap_or_default();
        let (server, plan) = (fingerprint(&plan.source_identity), plan_fingerprint(plan));
        let entry = self.finished(&Saved { mark, server, plan, target_uuid }, rows, started)?;
        cancel::shielded(|| self.engine.ledger.write(&entry))
    }

    fn finished(&self, saved: &Saved, rows: u64, started: Instant) -> Result<Entry> {
        Ok(Entry {
            result: Outcome::Ok,
            seconds: started.elapsed().as_secs_f64(),
            ..self.entry(saved, rows)?
        })
    }
}

/// Now and then removes the rows of earlier rounds. Each scope keeps its newest row of each result.
pub fn prune(engine: &Engine) -> Result<()> {
    let newest: Vec<&Entry> = engine.history.0.iter().filter(|entry| entry.command == COMMAND).collect();
    if newest.is_empty() {
        return Ok(());
    }
    let scopes = newest.iter().filter(|entry| entry.result != Outcome::Publishing).count() as u64;
    let kind = |entry: &&Entry| {
        let result = serde_json::to_string(&entry.result).unwrap_or_default();
        let tenant = entry.tenant.as_ref().map_or("all".into(), hex::encode_upper);
        format!("{} {tenant} {}", result.trim_matches('"'), entry.target_table)
    };
    let moments: Vec<String> = newest.iter().map(|entry| entry.at_micros.to_string()).collect();
    let (clickhouse, ledger) = (&engine.session.clickhouse, engine.ledger.table.sql());
    let rows = format!(
        "WHERE command = '{COMMAND}' AND target_database = {} AND toUnixTimestamp64Micro(at) < \
         transform(concat(result, ' ', ifNull(hex(tenant), 'all'), ' ', target_table), [{}], [{}], 0)",
        quote::text(&clickhouse.endpoint.database),
        quote::list(newest.iter().map(kind)),
        moments.join(", ")
    );
    if clickhouse.count(&format!("{ledger} {rows}"))? > ROWS_KEPT * scopes {
        clickhouse.execute(&format!("ALTER TABLE {ledger} DELETE {rows}"))?;
    }
    Ok(())
}
