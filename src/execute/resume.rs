//! Taking up the finished ranges of a copy that failed.

use std::time::Duration;

use super::recover::Leftover;
use crate::plan::loading::{Label, Loading};
use crate::schema::clickhouse::table::TableName;
use crate::schema::mysql::select::Condition;

pub struct Resumed {
    pub ranges: Vec<Condition>,
    /// By range.
    pub pieces: Vec<(usize, TableName)>,
    pub oldest: Duration,
}

/// The finished pieces that an earlier run of this very load left.
pub fn find(loading: &Loading, kept: &[Leftover]) -> Option<Resumed> {
    let labelled = kept.iter().filter(|piece| loading.prefix.covers(&piece.prefix));
    let labelled =
        labelled.filter_map(|piece| Some((piece, serde_json::from_str::<Label>(&piece.comment).ok()?)));
    let mut labelled: Vec<_> =
        labelled.filter(|(_, label)| Some(&label.plan) == loading.identity.as_ref()).collect();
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
