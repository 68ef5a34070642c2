//! Positions in the ledger: saving one, and judging whether the last one still holds.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Round, Tally};
use crate::cancel;
use crate::commands::copy::Engine;
use crate::console::{number, rows};
use crate::plan::copy::CopyPlan;
use crate::plan::saved::{FORMAT, Mark, Saved};
use crate::schema::clickhouse::quote;
use crate::source::mysql::binlog::Gap;
use crate::target::ledger::{Entry, History, Outcome};

pub const COMMAND: &str = "sync";
/// With more rows than this for each scope, the ledger is pruned.
const ROWS_KEPT: u64 = 100;

/// The run that a round goes on from: a round, or a copy.
pub struct Last {
    pub saved: Saved,
    /// How long it took.
    pub seconds: f64,
    /// Whether a round has died since, which may have left changed rows missing.
    pub was_cut_short: bool,
}

/// The scope's last run, unless the target is no longer what that left. For a tenant it may be a
/// run over the whole table.
pub fn last(plan: &CopyPlan, history: &History) -> Result<Last, Gap> {
    let (target, tenant) = (&plan.table.target.name, plan.scope.tenant_value());
    let covering = [tenant, None].into_iter().filter_map(|tenant| history.last(target, tenant, Outcome::Ok));
    let last = covering.max_by_key(|entry| entry.at_micros).ok_or("this is the first run")?;
    let (saved, wanted) =
        (last.saved().ok_or("the last copy of these rows saved no position")?, Saved::new(plan));
    let overlaps =
        |entry: &Entry| entry.tenant.is_none() || tenant.is_none() || entry.tenant.as_deref() == tenant;
    let later = history.0.iter().filter(|entry| {
        let wrote = matches!(entry.result, Outcome::Ok | Outcome::Publishing);
        wrote && entry.at_micros > last.at_micros && entry.target() == *target && overlaps(entry)
    });
    let (died, others): (Vec<&Entry>, _) = later.partition(|entry| {
        entry.command == COMMAND && entry.step.is_none() && entry.tenant.as_deref() == tenant
    });
    let (found, left, is_own) = (plan.facts.old_rows, last.rows, last.tenant.as_deref() == tenant);
    // The count check of a round by the binlog tells expired rows from lost ones.
    let expired = found < left && plan.expires_rows() && matches!(saved.mark, Some(Mark::Binlog(_)));
    Err(if saved.format < FORMAT {
        "the position was saved by clickferry 0.1.0, which could miss updates".into()
    } else if saved.format > FORMAT {
        "a newer clickferry saved the position".into()
    } else if !others.is_empty() || (!is_own && plan.table.source().is_iceberg) {
        "another run has replaced some of these rows since the last round".into()
    } else if saved.server != wanted.server {
        match plan.table.source().is_iceberg {
            true => "the snapshot has changed".into(),
            false => format!("the position is of another server, {}", last.source_server),
        }
    } else if plan.table.creates || saved.target_uuid != wanted.target_uuid {
        format!("{target} is not the table that the last round filled")
    } else if saved.plan != wanted.plan || (is_own && last.scope != plan.scope.target) {
        "the columns, their casts or the `where` have changed, by DDL or in the config".into()
    } else if is_own && found != left && died.is_empty() && !expired {
        format!("the counts differ: {target} has {}, and the last round left {}", rows(found), number(left))
    } else {
        return Ok(Last { saved, seconds: last.seconds, was_cut_short: !died.is_empty() });
    })
}

impl Round<'_> {
    fn entry(&self, mark: Option<Mark>, rows: u64) -> Result<Entry> {
        let position = serde_json::to_string(&Saved { mark, ..Saved::new(self.plan) })?;
        Ok(Entry { step: None, rows, position, ..self.engine.entry(self.plan) })
    }

    pub(super) fn last(&self) -> &Last {
        self.course.last.as_ref().expect("only a round with a last run applies keys")
    }

    /// Says that the target is about to change, and to hold at most `rows`.
    pub(super) fn announce(&self, rows: u64) -> Result<()> {
        self.engine.ledger.write(&self.entry(self.last().saved.mark.clone(), rows)?)
    }

    /// Where the target is unchanged the last position still holds, so the row can wait for the other scopes'.
    pub(super) fn record(&self, tally: &Tally, started: Instant) -> Result<()> {
        let (result, seconds) = (Outcome::Ok, started.elapsed().as_secs_f64());
        let entry = Entry { result, seconds, ..self.entry(tally.mark.clone(), tally.held)? };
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
