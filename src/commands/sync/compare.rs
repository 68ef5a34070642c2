//! A round by comparison: load the keys, find the rows that differ, and apply them.

use std::collections::{BTreeSet, HashMap};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;

use super::decide::{Trail, setting};
use super::{NeedsCopy, Round, Tally, split};
use crate::execute::load::Stager;
use crate::plan::cast::wire::Transport;
use crate::plan::copy::CopyPlan;
use crate::plan::saved::{Mark, Unsettled};
use crate::plan::sync::comparison::Comparison;
use crate::plan::sync::keys::most_keys;
use crate::plan::sync::patch::Patch;
use crate::plan::sync::versions::Version;
use crate::plan::work_tables::drop_tables;
use crate::problem::server_code;
use crate::row::Row;
use crate::source::mysql::binlog::watch::too_many;
use crate::source::mysql::changed::RowKey;
use crate::target::ledger::unix_seconds;
use crate::{cancel, parallel, retry};

const MEMORY_LIMIT_EXCEEDED: u32 = 241;

fn unix_millis() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

struct Differences {
    /// MySQL's rows.
    scanned: u64,
    /// The hashes of the keys that are new, gone or changed.
    changed: BTreeSet<u64>,
    /// Those that MySQL has, and that are to be read again.
    keys: HashMap<u64, RowKey>,
    /// Whether the target has a row of any changed key.
    replaces: bool,
    unsettled: Option<Unsettled>,
}

/// A key with its hash, from a row of one of a comparison's queries.
fn hashed_key(row: &Row) -> Result<(u64, RowKey)> {
    Ok((row.number(0)?, row.text(1).split(',').skip(1).map(hex::decode).collect::<Result<_, _>>()?))
}

impl Round<'_> {
    /// `logged` are keys that the binlog has shown to have changed.
    pub(super) fn compare(&self, comparison: &Comparison, logged: &[RowKey]) -> Result<Tally> {
        let (session, plan) = (self.engine.session, self.plan);
        let bookmark = match &self.course.trail {
            Trail::Binlog(tail) => Some(tail.awaited()?),
            _ => None,
        };
        let (mut load, started) = (comparison.load.clone(), unix_millis());
        if !comparison.is_covered {
            load.reading = split(session, self.job, plan)?.reading;
        }
        let stager = Stager::new(self.engine, &load);
        self.engine.progress.expect(plan.facts.estimated_rows as i64);
        let found = stager
            .fill(&[])
            .and_then(|staged| self.differences(comparison, logged, staged.staging.rows, started));
        let cleared = cancel::shielded(|| stager.clear(false, false));
        let Differences { scanned, changed, keys, replaces, unsettled } =
            found.and_then(|found| cleared.map(|_| found)).map_err(|error| match server_code(&error) {
                Some(MEMORY_LIMIT_EXCEEDED) => {
                    NeedsCopy("ClickHouse has too little memory to compare the keys".into()).into()
                }
                _ => self.refusal(error),
            })?;
        let mut tally = Tally {
            changed: changed.len() as u64,
            counted: plan.scope.clone(),
            source: scanned,
            target: plan.facts.old_rows,
            held: plan.facts.old_rows,
            explained: 0,
            deleted: None,
            mark: bookmark.or(unsettled.map(Mark::Version)),
        };
        if changed.is_empty() {
            return Ok(tally);
        }
        let keys: Vec<RowKey> = keys.into_values().collect();
        let mut patch = self.patch(comparison, &keys, changed.into_iter())?;
        (patch.changed, patch.replaces) = (tally.changed, replaces);
        let applied = self.apply(&patch, |_| Ok(()))?;
        tally.source = scanned - patch.read + applied.found;
        (tally.target, tally.held) = (applied.rows, applied.rows);
        // A key that is not found again was deleted just now, unless MySQL's count says otherwise.
        if applied.found < patch.read
            && session.reader.count(plan.table.source(), &plan.scope.source)? == scanned
        {
            tally.source = scanned;
        }
        Ok(tally)
    }

    fn patch(
        &self,
        comparison: &Comparison,
        keys: &[RowKey],
        hashes: impl Iterator<Item = u64>,
    ) -> Result<Patch> {
        let (identity, setting) = (&comparison.identity, setting(self.engine.session, self.job));
        Ok(Patch::new(self.plan, identity, keys, &identity.hashed_rows(hashes), setting)
            .map_err(NeedsCopy)?)
    }

    fn differences(
        &self,
        comparison: &Comparison,
        logged: &[RowKey],
        scanned: u64,
        started: u64,
    ) -> Result<Differences> {
        let (clickhouse, most) = (&self.engine.session.clickhouse, most_keys(self.plan));
        let within_limit = |keys: usize| if keys > most { Err(NeedsCopy(too_many(most))) } else { Ok(()) };
        let hashes = |rows: &[Row]| rows.iter().map(|row| row.number(0)).collect::<Result<BTreeSet<u64>>>();
        let top = |version: &Version, except: &BTreeSet<u64>| -> Result<i128> {
            let sql = comparison.top(version, unix_seconds(), except.iter().copied());
            Ok(clickhouse.row(&sql)?.optional(0).unwrap_or(0))
        };
        let (buckets, newest) = parallel::both(
            || clickhouse.rows(&comparison.unequal_buckets()),
            || comparison.version.as_ref().map(|version| top(version, &BTreeSet::new())).transpose(),
        );
        let (buckets, newest) = (buckets?, newest?);
        within_limit(buckets.len())?;
        // An updated row differs twice: as it was, and as it is.
        let unequal = match buckets.is_empty() {
            true => Vec::new(),
            false => clickhouse
                .rows(&comparison.unequal_keys(buckets.iter().map(|row| row.text(0)), 2 * most + 1))?,
        };
        within_limit(unequal.len().div_ceil(2))?;
        let mut changed = hashes(&unequal)?;
        let (in_source, in_target): (Vec<&Row>, _) = unequal.iter().partition(|row| row.get(1) != Some(""));
        let mut keys: HashMap<u64, RowKey> = in_source.into_iter().map(hashed_key).collect::<Result<_>>()?;
        let (mut further, mut unsettled) = (BTreeSet::new(), None);
        if !logged.is_empty() {
            further = hashes(&clickhouse.rows(&comparison.hashes_of(logged))?)?;
        }
        if let Some((version, newest)) = comparison.version.as_ref().zip(newest) {
            let column = version.column().name.clone();
            let last = match &self.last().saved.mark {
                Some(Mark::Version(last)) if last.column == column => last.clone(),
                _ => Unsettled {
                    floor: version.first_floor(top(version, &changed)?, self.last().seconds).to_string(),
                    top: newest.to_string(),
                    since: unix_millis(),
                    column,
                },
            };
            further = hashes(&self.changed_in_place(comparison, version, last.floor.parse()?, &changed)?)?;
            within_limit(further.len())?;
            unsettled = Some(version.advance(last, newest, started, unix_millis()));
        }
        further.retain(|hash| !changed.contains(hash));
        if !further.is_empty() {
            for row in clickhouse.rows(&comparison.keys(further.into_iter()))? {
                let (hash, key) = hashed_key(&row)?;
                changed.insert(hash);
                keys.insert(hash, key);
            }
        }
        within_limit(changed.len())?;
        Ok(Differences { scanned, changed, keys, replaces: !in_target.is_empty(), unsettled })
    }

    /// Reads the rows with unsettled versions again, and gives the hashes of the keys of those that
    /// differ from the target's. Keys that are `known` to have changed need no such look.
    fn changed_in_place(
        &self,
        comparison: &Comparison,
        version: &Version,
        floor: i128,
        known: &BTreeSet<u64>,
    ) -> Result<Vec<Row>> {
        let (session, most, now) = (self.engine.session, most_keys(self.plan), unix_seconds());
        let recent =
            session.clickhouse.rows(&comparison.recent_keys(version, floor, now, most + known.len() + 1))?;
        let mut recent: HashMap<u64, RowKey> = recent.iter().map(hashed_key).collect::<Result<_>>()?;
        recent.retain(|hash, _| !known.contains(hash));
        if recent.is_empty() {
            return Ok(Vec::new());
        }
        let keys: Vec<RowKey> = recent.into_values().collect();
        let by_key = (keys.len() <= most).then(|| self.patch(comparison, &keys, std::iter::empty()).ok());
        let plan: CopyPlan = match by_key.flatten() {
            Some(patch) => patch.plan,
            None => {
                let mut scan = split(session, self.job, self.plan)?;
                if scan.route.transport != Transport::Mounted {
                    scan.scope.source = scan.scope.source.and(&version.source_between(floor, now));
                }
                scan
            }
        };
        let mut tables = Vec::new();
        let differing = retry::when_lost(|| {
            let table = plan.working(&format!("recent{}", tables.len()));
            tables.push(table.clone());
            self.stage(&plan, keys.len() as u64, &table)?;
            session.clickhouse.request(comparison.differing(&plan.table, &table, most + 1)).rows()
        });
        let cleared = cancel::shielded(|| session.clickhouse.execute(&drop_tables(&tables)));
        differing.and_then(|rows| cleared.map(|()| rows))
    }
}
