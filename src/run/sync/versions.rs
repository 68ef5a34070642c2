//! A round by version column: load keys and versions, compare, and apply what differs.

use std::collections::{BTreeSet, HashMap};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;

use super::decide::setting;
use super::{Round, Tally, split};
use crate::mysql::binlog::Gap;
use crate::mysql::binlog::watch::too_many;
use crate::mysql::changed::RowKey;
use crate::plan::sync::keys::most_keys;
use crate::plan::sync::patch::Patch;
use crate::plan::sync::saved::{Mark, Tick};
use crate::plan::sync::versions::Comparison;
use crate::problem::server_code;
use crate::row::{Row, single};
use crate::run::copy::unchanged;
use crate::run::ledger::unix_seconds;
use crate::run::staging::Stager;
use crate::{cancel, parallel};

/// Up to so many rows of the highest version are read again in every round. More than that, as
/// after a bulk load, are read again only until their tick has passed.
const ALWAYS_REREAD: usize = 1_000;
const MEMORY_LIMIT_EXCEEDED: u32 = 241;

fn unix_millis() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

#[derive(Default)]
struct Differences {
    /// MySQL's rows.
    scanned: u64,
    top: String,
    /// The keys to read again, by their hashes.
    keys: HashMap<u64, RowKey>,
    /// The hashes of the keys that are new, gone, or of another version.
    changed: BTreeSet<u64>,
    /// Whether the target has a row of any of those.
    replaces: bool,
}

impl Round<'_> {
    pub(super) fn compare(&self, comparison: &Comparison, last: &Tick) -> Result<Result<Tally, Gap>> {
        let (session, plan, started) = (self.engine.session, self.plan, unix_millis());
        let mut load = comparison.load.clone();
        if !comparison.is_covered {
            load.reading = split(session, self.job, plan)?.reading;
        }
        let stager = Stager::new(self.engine, &load);
        self.engine.progress.expect(plan.facts.estimated_rows as i64);
        let found =
            stager.fill(&[]).and_then(|staged| self.differences(comparison, last, staged.staging.rows));
        let cleared = cancel::shielded(|| stager.clear(false, false));
        let Differences { scanned, top, keys, changed, replaces } =
            match found.and_then(|found| cleared.map(|_| found)) {
                Ok(Ok(differences)) => differences,
                Ok(Err(why)) => return Ok(Err(why)),
                Err(error) if server_code(&error) == Some(MEMORY_LIMIT_EXCEEDED) => {
                    return Ok(Err("ClickHouse has too little memory to compare the versions".into()));
                }
                Err(error) if error.is::<cancel::Interrupted>() => return Err(error),
                Err(error) => return Err(unchanged(&error)),
            };
        let since = if top == last.top { last.since } else { unix_millis() };
        let passed = started > since + comparison.tick().as_millis() as u64;
        let mark = Mark::Version(Tick { column: last.column.clone(), top, since, passed });
        let mut tally = Tally {
            changed: changed.len() as u64,
            counted: plan.scope.clone(),
            source: scanned,
            target: plan.facts.old_rows,
            held: plan.facts.old_rows,
            explained: 0,
            mark,
        };
        if keys.is_empty() && changed.is_empty() {
            return Ok(Ok(tally));
        }
        let rechecked = keys.keys().copied().filter(|hash| !changed.contains(hash));
        let in_target = comparison.identity.hashed_rows(changed.iter().copied().chain(rechecked));
        let keys: Vec<RowKey> = keys.into_values().collect();
        let patch =
            match Patch::new(plan, &comparison.identity, &keys, &in_target, setting(session, self.job)) {
                Ok(mut patch) => {
                    (patch.changed, patch.replaces) = (tally.changed, replaces);
                    patch
                }
                Err(why) => return Ok(Err(why)),
            };
        let applied = self.apply(&patch)?;
        tally.source = scanned - patch.read + applied.found;
        (tally.target, tally.held) = (applied.rows, applied.rows);
        if applied.wrote && tally.changed == 0 {
            tally.changed = patch.read;
        }
        // A key that is not found again was deleted just now, unless MySQL's count says otherwise.
        if applied.found < patch.read
            && session.reader.count(plan.table.source(), &plan.scope.source)? == scanned
        {
            tally.source = scanned;
        }
        Ok(Ok(tally))
    }

    fn differences(
        &self,
        comparison: &Comparison,
        last: &Tick,
        scanned: u64,
    ) -> Result<Result<Differences, Gap>> {
        let (clickhouse, most, now) = (&self.engine.session.clickhouse, most_keys(self.plan), unix_seconds());
        let (last_top, most_at_top) =
            (last.top.parse().unwrap_or(0), if last.passed { ALWAYS_REREAD } else { most });
        let questions = [
            comparison.unequal_buckets(),
            comparison.past_top(last_top, now, most + 1),
            comparison.at_top(last_top, most_at_top + 1),
            comparison.top(now),
        ];
        let mut answers: Vec<Vec<Row>> =
            parallel::map(&questions, 2, |sql| clickhouse.rows(sql)).into_iter().collect::<Result<_>>()?;
        let [buckets, past_top, mut at_top, top] = [0, 1, 2, 3].map(|at| std::mem::take(&mut answers[at]));
        if last.passed && at_top.len() > ALWAYS_REREAD {
            at_top.clear();
        }
        if buckets.len().max(past_top.len()).max(at_top.len()) > most {
            return Ok(Err(too_many(most)));
        }
        // An updated row differs twice: with its old version, and with its new one.
        let unequal = match buckets.is_empty() {
            true => Vec::new(),
            false => clickhouse
                .rows(&comparison.unequal_keys(buckets.iter().map(|row| row.text(0)), 2 * most + 1))?,
        };
        let changed: BTreeSet<u64> = unequal.iter().map(|row| row.number(0)).collect::<Result<_>>()?;
        if unequal.len() > 2 * most || changed.len() > most {
            return Ok(Err(too_many(most)));
        }
        let key = |row: &Row| {
            Ok((row.number(0)?, row.text(1).split(',').skip(1).map(hex::decode).collect::<Result<_, _>>()?))
        };
        let in_source = unequal.iter().filter(|row| row.get(1) != Some("")).chain(&past_top).chain(&at_top);
        Ok(Ok(Differences {
            scanned,
            top: single(top)?.text(0),
            keys: in_source.map(key).collect::<Result<_>>()?,
            changed,
            replaces: unequal.iter().any(|row| row.get(1) == Some("")),
        }))
    }

    /// A large scope waits out a short tick, so that rows loaded in bulk need no second reading.
    pub(super) fn tick_before_copy(&self, comparison: &Comparison) -> Result<Tick> {
        let question = comparison.source_top(unix_seconds());
        let top = single(self.engine.session.reader.select(&question)?)?.optional::<i128>(0).unwrap_or(0);
        let (since, tick) = (unix_millis(), comparison.tick());
        let passed = self.plan.facts.estimated_rows > ALWAYS_REREAD as u64 && tick.as_secs() <= 1;
        if passed {
            cancel::sleep(tick)?;
        }
        Ok(Tick { column: comparison.column().name.clone(), top: top.to_string(), since, passed })
    }
}
