//! Taking up the finished ranges of a copy that failed.

use std::time::Duration;

use super::recover::Leftover;
use crate::plan::loading::{Label, Loading};
use crate::plan::moment::Method;
use crate::schema::clickhouse::table::TableName;
use crate::schema::mysql::select::Condition;
use crate::source::mysql::witness::Since;

pub struct Resumed {
    pub ranges: Vec<Condition>,
    /// By range.
    pub pieces: Vec<(usize, TableName)>,
    pub oldest: Duration,
    /// What was seen of the source before the first of them was read.
    pub since: Since,
}

/// The finished pieces that an earlier run of this very load left, or why there are none to use.
pub fn find(loading: &Loading, kept: &[Leftover]) -> Result<Resumed, &'static str> {
    let labelled = kept.iter().filter(|piece| loading.prefix.covers(&piece.prefix));
    let labelled =
        labelled.filter_map(|piece| Some((piece, serde_json::from_str::<Label>(&piece.comment).ok()?)));
    let mut labelled: Vec<_> =
        labelled.filter(|(_, label)| Some(&label.plan) == loading.identity.as_ref()).collect();
    let newest = labelled.iter().min_by_key(|(piece, _)| piece.age);
    let (_, newest) = newest.ok_or("no finished ranges of this same plan to resume")?;
    let (ranges, since) = (newest.ranges.clone(), newest.since.clone());
    let is_exact = match loading.method {
        Method::CaughtUp => since.bookmark.as_ref().is_some_and(|bookmark| bookmark.awaited),
        // A restart makes MySQL forget the time of the last change.
        Method::Unchanged => since.stamp.updated.is_some() && loading.since.stamp.has_times_of(&since.stamp),
        method => method.is_resumable(),
    };
    if !is_exact {
        return Err("without the binlog, the finished ranges cannot be shown to be current");
    }
    labelled
        .retain(|(_, label)| label.ranges == ranges && label.since == since && label.range < ranges.len());
    labelled.sort_by_key(|(_, label)| label.range);
    labelled.dedup_by_key(|(_, label)| label.range);
    Ok(Resumed {
        oldest: labelled.iter().map(|(piece, _)| piece.age).max().unwrap_or_default(),
        pieces: labelled.iter().map(|(piece, label)| (label.range, piece.name.clone())).collect(),
        ranges,
        since,
    })
}
