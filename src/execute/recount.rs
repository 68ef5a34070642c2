//! Checking the target after rows have gone into it in place.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::checks::same_values;
use crate::console::{number, rows};
use crate::plan::ttl;
use crate::plan::work_tables::{drop_tables, plain_engine};
use crate::problem::{Problem, ProblemKind};
use crate::publish::{Attempt, Publication, Way};
use crate::schema::clickhouse::table::{Engine, TableName};
use crate::target::connection::Connection;
use crate::target::deletes::STOP_OTHER_WRITERS;
use crate::target::ledger::unix_seconds;
use crate::target::mutations::{self, Wait};

/// Fails unless the scope, whose rows `count` gives, holds staging's.
pub fn check(clickhouse: &Connection, attempt: &Attempt, count: &dyn Fn() -> Result<u64>) -> Result<()> {
    /// A Distributed table may read a replica that is a moment behind.
    const CAUGHT_UP: Duration = Duration::from_secs(5);
    let publication = &attempt.publication;
    let Publication { target, staging, scope, rows: expected, .. } = publication;
    let (mut found, started, mut wait) = (count()?, Instant::now(), Wait::new());
    while found != *expected
        && target.shards.is_some()
        && target.storage().is_replicated()
        && !target.may_shrink()
        && started.elapsed() < CAUGHT_UP
    {
        wait.pause(String::new)?;
        found = count()?;
    }
    let agrees = found == *expected
        || (found < *expected && target.may_shrink() && agrees_once_merged(clickhouse, publication)?);
    // Where the engine folds rows, old ones that a lost delete has left may not show in a count.
    let hides_old_rows = || -> Result<bool> {
        let published = format!("{} WHERE {scope}", target.name.sql());
        Ok(attempt.way().0 == Way::InPlace
            && target.engine.folds()
            && mutations::may_be_lost(clickhouse, &target.name, staging)?
            && !same_values(clickhouse, &target.carried_names(), &published, &staging.sql())?)
    };
    let mismatch = match agrees {
        false => format!("has {} in the scope, not {}", rows(found), number(*expected)),
        true if hides_old_rows()? => "may have merged the new rows with the old".into(),
        true => return Ok(()),
    };
    Err(Problem::new(format!("after publishing, {} {mismatch}", target.name), STOP_OTHER_WRITERS)
        .of_kind(ProblemKind::Miscount)
        .into())
}

/// Compares the target with staging, leaving out what merges may already have removed.
fn agrees_once_merged(
    clickhouse: &Connection,
    Publication { target, staging, scope, prefix, .. }: &Publication,
) -> Result<bool> {
    const MARGIN_SECONDS: u64 = 600;
    let engine = target.storage().local();
    let (lasting, folded) =
        (ttl::lasting(&engine, unix_seconds() + MARGIN_SECONDS), if engine.folds() { " FINAL" } else { "" });
    let count =
        |table: &TableName| clickhouse.count(&format!("{}{folded} WHERE {scope} AND {lasting}", table.sql()));
    if !engine.folds() {
        return Ok(count(&target.name)? == count(staging)?);
    }
    // Only the same engine can say what staging folds into.
    let twin = prefix.name("folded");
    let keys = if target.shards.is_some() { engine.clone() } else { plain_engine(target) };
    let folding =
        Engine { name: engine.name.clone(), arguments: engine.arguments.clone(), ttl: None, ..keys };
    clickhouse.execute(&format!(
        "CREATE OR REPLACE TABLE {} AS {} {}",
        twin.sql(),
        staging.sql(),
        folding.sql()
    ))?;
    let copied = clickhouse.request(target.carry(&twin, &target.carried_names(), &staging.sql())).rows();
    let counts = copied.and_then(|_| Ok((count(&target.name)?, count(&twin)?)));
    clickhouse.execute(&drop_tables([&twin]))?;
    // Shards fold apart from each other, and so can keep more.
    counts.map(|(found, folded)| found == folded || (target.shards.is_some() && found > folded))
}
