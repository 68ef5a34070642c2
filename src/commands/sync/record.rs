//! Positions in the ledger: judging whether the last one still holds, and removing older ones.

use anyhow::Result;

use crate::console::{number, rows};
use crate::plan::copy::{CopyPlan, Share};
use crate::plan::saved::{FORMAT, Mark, Saved};
use crate::plan::sync::FullCopy;
use crate::plan::sync::sweep::Sweep;
use crate::schema::clickhouse::quote;
use crate::target::Target;
use crate::target::history::History;
use crate::target::ledger::{Entry, Outcome};
use crate::target::state::lineage;

pub const COMMAND: &str = "sync";
/// With more rows than this for each scope, the ledger is pruned.
const ROWS_KEPT: u64 = 100;

/// The run that a round goes on from: a round, or a copy.
pub struct Last {
    pub mark: Option<Mark>,
    pub sweep: Sweep,
    /// How long it took.
    pub seconds: f64,
    /// Whether a round has died since, which may have left changed rows missing.
    pub was_cut_short: bool,
    /// The server that it read, if that is another than ours.
    pub other_server: Option<String>,
}

/// The share's last run, unless the target is no longer what that left. For a tenant it may be a
/// run over the whole table. `wanted` is what this run would save.
pub fn last(plan: &CopyPlan, share: &Share, wanted: &Saved, history: &History) -> Result<Last, FullCopy> {
    let (target, tenant) = (&plan.table.target.name, share.tenant());
    let covering = [tenant, None].into_iter().filter_map(|tenant| history.last(target, tenant, Outcome::Ok));
    let last = covering
        .max_by_key(|entry| entry.at_micros)
        .ok_or_else(|| FullCopy::because("this is the first run"))?;
    let saved = last.saved().ok_or_else(|| FullCopy::because(NO_POSITION))?;
    let overlapping: Vec<&Entry> = match tenant {
        Some(_) => history.of_scope(target, tenant).chain(history.of_scope(target, None)).collect(),
        None => history.of_table(target).collect(),
    };
    let wrote_later = |entry: &&Entry| {
        matches!(entry.result, Outcome::Ok | Outcome::Publishing) && entry.at_micros > last.at_micros
    };
    let is_own_round = |entry: &&Entry| {
        entry.command == COMMAND && entry.step.is_none() && entry.tenant.as_deref() == tenant
    };
    let (died, others): (Vec<&Entry>, _) =
        overlapping.into_iter().filter(wrote_later).partition(is_own_round);
    let (found, left, is_own) = (share.facts.old_rows, last.rows, last.tenant.as_deref() == tenant);
    // The count check of a round by the binlog tells expired rows from lost ones.
    let expired = found < left && plan.table.expires_rows() && matches!(saved.mark, Some(Mark::Binlog(_)));
    let has_gtids = matches!(&saved.mark, Some(Mark::Binlog(bookmark)) if !bookmark.gtids.is_empty());
    // Each replica may have a uuid of its own. A table that was made anew shows in its count.
    let is_another_table =
        !plan.table.target.is_clustered() && lineage(&saved.target_uuid) != lineage(&wanted.target_uuid);
    Err(FullCopy(if saved.format < FORMAT {
        "the position was saved by clickferry 0.1.0, which could miss updates".into()
    } else if saved.format > FORMAT {
        "a newer clickferry saved the position".into()
    } else if !others.is_empty() || (!is_own && plan.place.is_snapshot) {
        "another run has replaced some of these rows since the last round".into()
    } else if saved.server != wanted.server && plan.place.is_snapshot {
        "the snapshot has changed".into()
    } else if saved.server != wanted.server && !has_gtids {
        of_another_server(&last.source_server)
    } else if plan.table.creates || is_another_table {
        format!("{target} is not the table that the last round filled")
    } else if saved.plan != wanted.plan || (is_own && last.scope != share.scope.target) {
        "the columns, their casts or the `where` have changed, by DDL or in the config".into()
    } else if is_own && found != left && died.is_empty() && !expired {
        format!("the counts differ: {target} has {}, and the last round left {}", rows(found), number(left))
    } else {
        let other_server = (saved.server != wanted.server).then(|| last.source_server.clone());
        return Ok(Last {
            mark: saved.mark,
            sweep: saved.sweep.unwrap_or(Sweep { next: None, at: last.at_micros / 1000 }),
            seconds: last.seconds,
            was_cut_short: !died.is_empty(),
            other_server,
        });
    }))
}

pub fn of_another_server(server: &str) -> String {
    format!("the position is of another server, {server}")
}

pub const NO_POSITION: &str = "the last copy of these rows saved no position";

/// Now and then removes the rows of earlier rounds. Each scope keeps its newest row of each result.
pub fn prune(target: &Target, history: &History) -> Result<()> {
    let newest: Vec<&Entry> = history.entries.iter().filter(|entry| entry.command == COMMAND).collect();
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
    let (clickhouse, ledger) = (&target.clickhouse, target.ledger.table.sql());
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
