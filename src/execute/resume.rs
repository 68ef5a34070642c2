//! Taking up the finished ranges of a copy that failed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::recover::Leftover;
use crate::plan::copy::CopyPlan;
use crate::plan::saved::plan_fingerprint;
use crate::plan::work_tables::{Stem, fingerprint};
use crate::schema::clickhouse::table::TableName;
use crate::schema::mysql::select::Condition;

/// Starts the role in the name of a piece whose load is complete.
pub const FINISHED: &str = "done";

/// The comment of a piece: enough to go on from it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Label {
    plan: String,
    pub range: usize,
    pub ranges: Vec<Condition>,
    /// The scope's rows, as estimated, for those who watch.
    pub expected_rows: u64,
}

impl Label {
    pub fn new(plan: &CopyPlan, range: usize) -> Self {
        Self {
            plan: identity(plan),
            range,
            ranges: plan.reading.ranges.clone(),
            expected_rows: plan.facts.estimated_rows,
        }
    }
}

/// Equal for two plans that put the same rows into the same columns, by either route.
fn identity(plan: &CopyPlan) -> String {
    let (table, target) = (&plan.table, &plan.table.target);
    let casts =
        table.columns.iter().flat_map(|column| [column.value(), column.refused().unwrap_or_default()]);
    let rows = [plan.source_identity.clone(), plan_fingerprint(plan), plan.scope.source.mysql()];
    let shape = target.columns.iter().map(|column| column.definition()).chain([target.engine.sql()]);
    fingerprint(&casts.chain(rows).chain(shape).collect::<Vec<_>>().join("\n"))
}

pub struct Resumed {
    pub ranges: Vec<Condition>,
    /// By range.
    pub pieces: Vec<(usize, TableName)>,
    pub oldest: Duration,
}

/// The finished pieces that an earlier run of this very plan left.
pub fn find(plan: &CopyPlan, kept: &[Leftover]) -> Option<Resumed> {
    let own = identity(plan);
    let labelled = kept.iter().filter(|piece| is_for(plan, &piece.stem));
    let labelled = labelled.filter_map(|piece| {
        Some((piece, serde_json::from_str::<Label>(&piece.comment).ok().filter(|label| label.plan == own)?))
    });
    let mut labelled: Vec<(&Leftover, Label)> = labelled.collect();
    labelled.sort_by_key(|(piece, _)| piece.age);
    let mut ranges = labelled.first()?.1.ranges.clone();
    labelled.retain(|(_, label)| {
        label.ranges.iter().zip(&ranges).all(|(a, b)| a == b) && label.range < ranges.len()
    });
    labelled.sort_by_key(|(_, label)| label.range);
    labelled.dedup_by_key(|(_, label)| label.range);
    // The old ranges end at what was then the last key.
    ranges.extend(ranges.last()?.beyond());
    Some(Resumed {
        ranges,
        oldest: labelled.iter().map(|(piece, _)| piece.age).max()?,
        pieces: labelled.iter().map(|(piece, label)| (label.range, piece.name.clone())).collect(),
    })
}

pub fn is_for(plan: &CopyPlan, stem: &Stem) -> bool {
    plan.stem.covers(stem) && stem.covers(&plan.stem)
}
