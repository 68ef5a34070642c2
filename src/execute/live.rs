//! Judging a load that differs from MySQL's count, on a source that may be being written to.

use anyhow::Result;

use crate::console::{number, rows};
use crate::plan::loading::Loading;
use crate::problem::problem;
use crate::schema::mysql::select::{Condition, Select};
use crate::source::Source;

/// What was seen of one range: MySQL's counts in order, and the rows of each load.
#[derive(Debug, Default)]
pub struct Sightings {
    pub counts: Vec<u64>,
    pub loads: Vec<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The last load has as many rows as MySQL had just before or just after it.
    Matches,
    /// MySQL provably changes, by enough to explain the difference.
    Changing,
    Reload,
    /// The difference is steady, or too large for the changes seen.
    Differs,
}

const MOST_LOADS: usize = 4;

impl Sightings {
    /// Call after counting, which follows each load.
    pub fn verdict(&self) -> Verdict {
        let (Some(&loaded), [.., after]) = (self.loads.last(), &self.counts[..]) else {
            return Verdict::Reload;
        };
        let before = *self.counts.iter().nth_back(1).unwrap_or(after);
        if loaded == *after || loaded == before {
            return Verdict::Matches;
        }
        if (before.min(*after)..before.max(*after)).contains(&loaded) {
            return Verdict::Changing;
        }
        if self.loads.len() < MOST_LOADS {
            return Verdict::Reload;
        }
        // A load that is cut short must not hide behind a busy source.
        let spread =
            |seen: &[u64]| seen.iter().max().zip(seen.iter().min()).map_or(0, |(most, least)| most - least);
        let churn = spread(&self.counts).max(spread(&self.loads).min(1));
        if loaded.abs_diff(*after) <= 3 * churn { Verdict::Changing } else { Verdict::Differs }
    }
}

/// For when each range has the rows that MySQL counts in it, and yet they add up to `loaded`, not
/// to the scope's earlier `count`. Fails if that is because the ranges overlap or leave a gap.
pub fn check_coverage(source: &dyn Source, plan: &Loading, loaded: u64, count: u64) -> Result<()> {
    let (table, scope, ranges) = (plan.table.source(), &plan.scope.source, &plan.reading.ranges);
    let beyond = ranges.last().and_then(Condition::beyond);
    // Rows with new, higher keys are the usual cause, and cost little to count.
    let appended = beyond.as_ref().map_or(Ok(0), |beyond| source.count(table, &scope.and(beyond)))?;
    if (loaded..=loaded + appended).contains(&count) {
        return Ok(());
    }
    let parts: Vec<Condition> =
        [Condition::everything()].into_iter().chain(ranges.clone()).chain(beyond).collect();
    // One statement counts all, so that the counts are of one moment.
    let count = |part| format!("(SELECT COUNT(*) FROM {}{})", table.for_reading(), scope.and(part).mysql());
    let mounted: Vec<String> = parts.iter().filter_map(Condition::count_if).collect();
    let row = source.aggregate(
        table,
        &Select::new(parts.iter().map(count), "FROM DUAL"),
        &mounted.join(", "),
        scope,
    )?;
    let counts: Vec<u64> = (0..parts.len()).map(|at| row.number(at)).collect::<Result<_>>()?;
    let (whole, by_ranges) = (counts[0], counts[1..].iter().sum());
    if whole == by_ranges {
        return Ok(());
    }
    Err(problem(
        format!(
            "{}: its key ranges hold {} where MySQL counts {} at the same moment",
            plan.title,
            rows(by_ranges),
            number(whole)
        ),
        "run CHECK TABLE in MySQL, and look for a `where` that is not deterministic; --consistent reads without ranges",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(counts: &[u64], loads: &[u64]) -> Verdict {
        Sightings { counts: counts.into(), loads: loads.into() }.verdict()
    }

    #[test]
    fn growth_explains_a_difference_and_truncation_does_not() {
        assert_eq!(verdict(&[100], &[100]), Verdict::Matches);
        assert_eq!(verdict(&[100], &[99]), Verdict::Reload);
        assert_eq!(verdict(&[100, 120], &[90, 110]), Verdict::Changing);
        assert_eq!(verdict(&[100; 4], &[99; 4]), Verdict::Differs);
        assert_eq!(verdict(&[5000, 5001, 5002, 5003], &[100; 4]), Verdict::Differs);
    }
}
