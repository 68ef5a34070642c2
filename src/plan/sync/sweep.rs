//! Which rows a round by the binlog counts. A round costs what has changed, so the count that finds
//! a change which was not logged is spread over the rounds of an hour.

use serde::{Deserialize, Serialize};

use super::keys::Identity;
use crate::plan::columns::ColumnPlan;
use crate::plan::scope::Scope;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::types::Base;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::types::Kind;

/// Up to this size a scope is counted whole in every round.
pub const COUNTED_WHOLE: u64 = 250_000;
const PERIOD_MILLIS: u64 = 3_600_000;

/// How far the rounds have counted. It is stored in the ledger.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sweep {
    /// The first key that is yet to be counted. `None` at the start of a pass.
    pub next: Option<String>,
    /// When it got there, in milliseconds since 1970.
    pub at: u64,
}

/// What one round counts.
#[derive(Debug, PartialEq, Eq)]
pub enum Part {
    Whole,
    /// From the first key on, and below the second.
    Keys(Option<i128>, Option<i128>),
    Nothing,
}

/// The key's first column, if both servers put its values in the same order.
pub fn ordered_key(identity: &Identity) -> Option<&ColumnPlan> {
    let first = identity.0.first()?;
    matches!((&first.source.kind.kind, &first.target.kind.base), (Kind::Integer(_), Base::Integer(_)))
        .then_some(first)
}

impl Sweep {
    fn next(&self) -> Option<i128> {
        self.next.as_ref()?.parse().ok()
    }

    /// For shares that are counted together: what leaves none of them behind.
    pub fn covering(self, other: Self) -> Self {
        Self { next: self.next().min(other.next()).map(|key| key.to_string()), at: self.at.min(other.at) }
    }

    /// The part that is due `now`, and the sweep after it. `ends` are the lowest and highest key,
    /// without which the scope is counted whole, once in a period.
    pub fn advance(&self, now: u64, ends: Option<(i128, i128)>) -> (Part, Self) {
        let (elapsed, anew) = (now.abs_diff(self.at), Self { next: None, at: now });
        if elapsed >= PERIOD_MILLIS {
            return (Part::Whole, anew);
        }
        let Some((low, high)) = ends else { return (Part::Nothing, self.clone()) };
        let end = self.next().unwrap_or(low).max(low)
            + (high - low) * i128::from(elapsed) / i128::from(PERIOD_MILLIS)
            + 1;
        match end > high {
            true => (Part::Keys(self.next(), None), anew),
            false => (Part::Keys(self.next(), Some(end)), Self { next: Some(end.to_string()), at: now }),
        }
    }
}

/// The scope's rows from one value of the `key` on, and below another.
pub fn narrowed(mut scope: Scope, key: &ColumnPlan, from: Option<i128>, below: Option<i128>) -> Scope {
    for (operator, bound) in [(">=", from), ("<", below)] {
        let Some(bound) = bound else { continue };
        scope.source =
            scope.source.and(&Condition::new(format!("{} {operator} {bound}", key.source.sql), None));
        scope.target += &format!(" AND {} {operator} {bound}", quote::name(&key.target.name));
    }
    scope
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_at_any_pace_count_every_key_within_a_period_and_a_round() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let (low, span) = (random.i64(..).into(), i128::from(random.u64(..) >> random.u32(..64)));
            let (longest, mut sweep, mut now, mut reached) =
                (random.u64(1000..=2 * PERIOD_MILLIS), Sweep::default(), 0, None);
            loop {
                now += random.u64(1..=longest);
                let (part, later) = sweep.advance(now, Some((low, low + span)));
                let Part::Keys(from, below) = part else { break assert_eq!(part, Part::Whole) };
                assert_eq!(from, reached, "a gap");
                assert!(now <= PERIOD_MILLIS + longest);
                if below.is_none() {
                    break;
                }
                (sweep, reached) = (later, below);
            }
        }
    }

    #[test]
    fn other_keys_are_counted_whole_once_in_a_period() {
        let sweep = Sweep { next: None, at: 5 };
        assert_eq!(sweep.advance(PERIOD_MILLIS, None), (Part::Nothing, sweep.clone()));
        assert_eq!(sweep.advance(PERIOD_MILLIS + 5, None).0, Part::Whole);
    }
}
