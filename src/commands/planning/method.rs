//! Choosing how a scope is read: in which ranges, and how they come to be one moment.

use anyhow::Result;

use crate::execute::follow::{Follower, reads_only_its_row};
use crate::plan::cast::wire::Transport;
use crate::plan::copy::CopyPlan;
use crate::plan::loading::Reading;
use crate::plan::moment::Method;
use crate::plan::sync::FullCopy;
use crate::problem::problem;
use crate::schema::mysql::select::Condition;
use crate::source::Source;
use crate::source::mysql::reading::Split;
use crate::source::mysql::witness::Witness;

/// How the source is to read the plan's whole scope.
pub fn reading(source: &dyn Source, plan: &CopyPlan, split: Split) -> Result<Reading> {
    let mut reading = source.split(plan.table.source(), &plan.scope, split)?;
    if plan.route.transport == Transport::Mounted
        && reading.ranges.iter().any(|range| range.clickhouse().is_none())
    {
        reading.ranges = vec![Condition::everything()];
    }
    Ok(reading)
}

/// The plan with all that a copy of its rows needs.
pub fn for_copying(source: &dyn Source, witness: Option<&Witness>, plan: CopyPlan) -> Result<CopyPlan> {
    let Some(witness) = witness else {
        return Ok(CopyPlan {
            reading: reading(source, &plan, plan.job.split())?,
            method: Method::Still,
            ..plan
        });
    };
    // Through ClickHouse alone, nothing could vouch for several ranges.
    // Nor could a snapshot, where a parent has none.
    let can_vouch =
        plan.place.is_direct && plan.table.inspected.links().all(|link| link.parent.has_snapshots());
    let split = if can_vouch || plan.job.no_snapshot { plan.job.split() } else { Split::Never };
    let plan = CopyPlan { reading: reading(source, &plan, split)?, ..plan };
    Ok(match side_by_side(witness, &plan)? {
        Some(method) => CopyPlan { method, ..plan },
        None => plan.in_one_read(),
    })
}

/// The method by which ranges can be read side by side, if there is one.
fn side_by_side(witness: &Witness, plan: &CopyPlan) -> Result<Option<Method>> {
    let (job, table) = (&plan.job, plan.table.source());
    // A child's rows change with its parents', which its own times and logged rows do not show.
    let is_child = plan.table.inspected.links().next().is_some();
    let times_tell = !is_child && witness.trusts_times(table) && reads_only_its_row(&plan.table).is_ok();
    if job.no_snapshot {
        return Ok(Some(Method::NoSnapshot));
    }
    let unheld = plan.table.inspected.tables_read().find(|table| !table.has_snapshots());
    if let Some(table) = unheld.filter(|_| !times_tell && job.consistent) {
        return Err(problem(
            format!(
                "{} cannot be read at the moment of other tables: its engine, {}, has no snapshots",
                table.name, table.engine
            ),
            "copy it in a run without --consistent, or convert it to InnoDB",
        ));
    }
    if !table.has_snapshots() {
        if job.consistent {
            witness.await_rest(table)?;
        }
        return Ok(times_tell.then_some(Method::Unchanged));
    }
    if job.consistent || is_child {
        return Ok(None);
    }
    let since = witness.start(false)?.of(table);
    // `--resume` brings the ranges of the earlier run.
    if (plan.reading.ranges.len() > 1 || job.resume)
        && since.bookmark.is_some_and(|bookmark| bookmark.awaited)
    {
        match Follower::new(&witness.binlog()??, &plan.table) {
            Err(error) if error.is::<FullCopy>() => {}
            follower => return follower.map(|_| Some(Method::CaughtUp)),
        }
    }
    Ok((times_tell && since.stamp.is_quiet()).then_some(Method::Unchanged))
}
