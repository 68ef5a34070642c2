//! A version column, and which of its values do not yet prove that a row is unchanged.
//!
//! Two updates within one tick of a clock give a row one version. The second can commit long after
//! a round has read the first, so rows with recent versions are compared in full.

use std::time::Duration;

use crate::plan::cast::Wire;
use crate::plan::cast::wire::{self, Transport};
use crate::plan::columns::ColumnPlan;
use crate::plan::saved::Unsettled;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::table::SourceColumn;
use crate::schema::mysql::types::Kind;

/// How long after giving out a version a transaction may still commit, and be noticed.
const LONGEST_TRANSACTION: Duration = Duration::from_secs(600);
const SECOND: i128 = 1_000_000;
/// No time zone is further ahead of UTC.
const FURTHEST_ZONE: i128 = 14 * 3600 * SECOND;

/// The column, numbered as in the table that a comparison loads.
#[derive(Debug, Clone)]
pub struct Version(pub ColumnPlan);

impl Version {
    pub fn column(&self) -> &SourceColumn {
        &self.0.source
    }

    /// How long a version stays unsettled: while rows can get it, and then while they can be committed.
    fn window(&self) -> Duration {
        LONGEST_TRANSACTION
            + Duration::from_secs(if self.column().kind.kind == Kind::Date { 25 * 3600 } else { 1 })
    }

    /// After a full copy that took `seconds`, and whose rows have versions up to `top`.
    pub fn first_floor(&self, top: i128, seconds: f64) -> i128 {
        // An integer of ten digits may count seconds since 1970, one of thirteen milliseconds, and so on.
        let per_second = match top.checked_ilog10() {
            _ if self.column().kind.is_calendar() => SECOND,
            Some(digits @ 9..) => 1000_i128.pow((digits - 9) / 3),
            _ => 0,
        };
        top - (self.window().as_secs_f64() + seconds).ceil() as i128 * per_second
    }

    /// What a round leaves unsettled. It began to read at `started`, and by `now` has seen versions up to `top`.
    pub fn advance(&self, last: Unsettled, top: i128, started: u64, now: u64) -> Unsettled {
        match last.top.parse::<i128>() {
            Ok(settled) if started > last.since + self.window().as_millis() as u64 => {
                Unsettled { floor: (settled + 1).to_string(), top: top.to_string(), since: now, ..last }
            }
            _ => last,
        }
    }

    /// The highest version that is of the present. Later ones are no sign of how far the clock is.
    fn ceiling(&self, now: u64) -> i128 {
        match self.column().kind.kind {
            Kind::Timestamp { .. } => (i128::from(now) + 60) * SECOND,
            Kind::Date | Kind::DateTime { .. } => i128::from(now) * SECOND + FURTHEST_ZONE,
            _ => u64::MAX.into(),
        }
    }

    /// A loaded version as a number.
    pub fn loaded(&self) -> String {
        let v = self.0.alias.value();
        match (self.0.rule.wire, self.column().kind.is_calendar()) {
            (Wire::Text, true) => Wire::Clock.decode(&v, Transport::Mounted),
            _ => v,
        }
    }

    /// The loaded rows with versions from `floor` to the present.
    pub fn loaded_between(&self, floor: i128, now: u64) -> String {
        format!(
            "NOT {} AND {} BETWEEN {floor} AND {}",
            self.0.alias.is_null(),
            self.loaded(),
            self.ceiling(now)
        )
    }

    /// The same rows in MySQL.
    pub fn source_between(&self, floor: i128, now: u64) -> Condition {
        let column = &self.column().sql;
        let number = match self.column().kind.kind {
            Kind::Timestamp { .. } => wire::instant(column),
            Kind::Date | Kind::DateTime { .. } => {
                format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {column})")
            }
            _ => format!("({column} + 0)"),
        };
        Condition::new(format!("{number} BETWEEN {floor} AND {}", self.ceiling(now)), None)
    }
}
