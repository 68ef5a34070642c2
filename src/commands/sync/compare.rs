//! A round by comparison: load the keys, find the rows that differ, and apply them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

use super::decide::{ChangeSource, RoundPlan};
use super::round::{Applied, Round, Tally};
use crate::commands::connect::servers;
use crate::execute::follow::Keys;
use crate::execute::load::Staged;
use crate::execute::{Hooks, checks};
use crate::parallel;
use crate::plan::copy::CopyPlan;
use crate::plan::insert::Insert;
use crate::plan::moment::Method;
use crate::plan::program::Program;
use crate::plan::saved::{Mark, Unsettled};
use crate::plan::sync::comparison::Comparison;
use crate::plan::sync::keys::most_keys;
use crate::plan::sync::versions::Version;
use crate::plan::sync::{FullCopy, patch};
use crate::problem::server_code;
use crate::row::Row;
use crate::source::Source;
use crate::source::mysql::binlog::watch::too_many;
use crate::source::mysql::catalog;
use crate::source::mysql::changed::RowKey;
use crate::target::Target;
use crate::target::ledger::unix_seconds;

const MEMORY_LIMIT_EXCEEDED: u32 = 241;

pub fn unix_millis() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

struct Differences {
    /// The hashes of the keys that are new, gone or changed.
    changed: BTreeSet<u64>,
    /// Those that MySQL has, and that are to be read again.
    keys: HashMap<u64, RowKey>,
    /// For each share: its rows in MySQL, those that are read again, and its changed keys.
    shares: Vec<[u64; 3]>,
    unsettled: Option<Unsettled>,
}

/// A key with its hash, from a row of one of a comparison's queries.
fn hashed_key(row: &Row) -> Result<(u64, RowKey)> {
    Ok((row.number(0)?, row.text(1).split(',').skip(1).map(hex::decode).collect::<Result<_, _>>()?))
}

/// Looks at a load's rows before they are dropped.
struct Look<'a, T> {
    source: &'a dyn Source,
    at: &'a (dyn Fn(&Staged) -> Result<T> + Sync),
    seen: Mutex<Option<T>>,
}

impl<T: Send> Hooks for Look<'_, T> {
    fn source(&self) -> Option<&dyn Source> {
        Some(self.source)
    }

    fn accept(&self, staged: &Staged) -> Result<()> {
        *self.seen.lock().unwrap() = Some((self.at)(staged)?);
        Ok(())
    }
}

impl RoundPlan {
    /// The plan by which a comparison reads, and the comparison.
    pub fn comparison(
        &self,
        source: &dyn Source,
        target: &Target,
        plan: &CopyPlan,
    ) -> Result<(CopyPlan, Comparison)> {
        let (identity, version, reader) = match (&self.changes, source.mysql()) {
            (ChangeSource::Versions(identity, version), Some(mysql)) => {
                (identity, Some(version), &mysql.reader)
            }
            (ChangeSource::Binlog(identity, _), Some(mysql)) => (identity, None, &mysql.reader),
            _ => unreachable!("only rows with keys in MySQL are compared"),
        };
        let plan = match self.takes_snapshot() {
            true => CopyPlan { method: Method::Still, ..plan.clone() }.streamed(),
            false if plan.job.no_snapshot => CopyPlan { method: Method::NoSnapshot, ..plan.clone() },
            false => plan.clone().in_one_read(),
        };
        let cascaded = catalog::cascaded_columns(reader, plan.table.source())?;
        let comparison = Comparison::new(&plan, identity, version, &cascaded, servers(source, target))
            .map_err(FullCopy)?;
        Ok((plan, comparison))
    }
}

impl Round<'_> {
    pub fn compare(&self, planned: &CopyPlan) -> Result<Applied> {
        let (clickhouse, executor) = (&self.target.clickhouse, &self.run.executor);
        let (plan, comparison) = &self.plan.comparison(executor.loader.source, self.target, planned)?;
        let keys = self.plan.keys(self.source, plan);
        let (logged, started) =
            (keys.as_ref().map(Keys::all).transpose()?.unwrap_or_default(), unix_millis());
        executor.loader.progress.expect(comparison.loading.reading.estimated_rows.unwrap_or(0) as i64);
        // Without a snapshot, the rows are of one moment if no key or version changes until they are read.
        let is_unheld = self.snapshot.is_none() && !plan.job.no_snapshot;
        let sum =
            |staged: &Staged| is_unheld.then(|| clickhouse.row(&Comparison::sum(&staged.loaded))).transpose();
        let found = self.look(&comparison.program(plan), &|staged| {
            Ok((self.differences(plan, comparison, &logged, staged.staging.rows, started)?, sum(staged)?))
        });
        let (Differences { changed, keys: read, shares, unsettled }, first_sum) =
            found.map_err(|error| match server_code(&error) {
                Some(MEMORY_LIMIT_EXCEEDED) => {
                    FullCopy::because("ClickHouse has too little memory to compare the keys").into()
                }
                _ => error,
            })?;
        checks::shrink(plan, &shares.iter().map(|[scanned, ..]| *scanned).collect::<Vec<_>>())?;

        let (mut counts, mut published): (Vec<_>, _) =
            (plan.shares.iter().map(|share| (0, share.facts.old_rows)).collect(), None);
        let is_changed = plan.shares.iter().zip(&shares).filter(|(_, [.., changed])| *changed > 0);
        if !changed.is_empty() {
            let (patched, identity) = (
                plan.with_shares(is_changed.map(|(share, _)| share.clone()).collect()),
                &comparison.identity,
            );
            let loading =
                patch::loading(&patched, identity, &Vec::from_iter(read.into_values()), "differing")?;
            let program = patch::program(&patched, loading, &identity.hashed_rows(changed.into_iter()))?;
            let is_still =
                |_: &Staged| match is_unheld && self.look(&comparison.again(plan), &sum)? != first_sum {
                    true => Err(FullCopy::because(
                        "the table changed during the round, which no snapshot of ours could hold still",
                    )
                    .into()),
                    false => Ok(()),
                };
            (counts, published) = self.apply(plan, &program, &is_still)?;
        }
        let marks = keys.as_ref().map(|keys| self.marks(keys)).transpose()?;
        let tally = |at: usize| {
            let ([scanned, read, changed], (found, held)) = (shares[at], counts[at]);
            let mark = marks.as_ref().map(|marks| marks[at].clone()).or(unsettled.clone().map(Mark::Version));
            // Only then can a key have gone between the two reads.
            let source = if plan.method == Method::NoSnapshot { scanned - read + found } else { scanned };
            Tally { changed, source, target: held, held, mark, ..Tally::default() }
        };
        let method = match plan.method {
            Method::Still => Method::Snapshot,
            Method::NoSnapshot => Method::NoSnapshot,
            _ => Method::Unchanged,
        };
        let (tallies, moment) = ((0..shares.len()).map(tally).collect(), self.moment(method, keys.as_ref()));
        Ok(Applied { plan: planned.clone(), tallies, moment: Some(moment), published })
    }

    fn look<T: Send>(&self, program: &Program, at: &(dyn Fn(&Staged) -> Result<T> + Sync)) -> Result<T> {
        let look = Look { source: self.source, at, seen: Mutex::default() };
        self.run.executor.run(program, &look)?;
        look.seen.into_inner().unwrap().context("the program has no load")
    }

    /// `logged` are keys that the binlog has shown to have changed.
    fn differences(
        &self,
        plan: &CopyPlan,
        comparison: &Comparison,
        logged: &[RowKey],
        scanned: u64,
        started: u64,
    ) -> Result<Differences> {
        let (clickhouse, most) = (&self.target.clickhouse, most_keys(plan.old_rows()));
        let within_limit = |keys: usize| if keys > most { Err(FullCopy(too_many(most))) } else { Ok(()) };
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
        let in_source = unequal.iter().filter(|row| row.get(1) != Some(""));
        let mut keys: HashMap<u64, RowKey> = in_source.map(hashed_key).collect::<Result<_>>()?;
        let (mut further, mut unsettled) = (BTreeSet::new(), None);
        if !logged.is_empty() {
            further = hashes(&clickhouse.rows(&comparison.hashes_of(logged))?)?;
        }
        if let Some((version, newest)) = comparison.version.as_ref().zip(newest) {
            let column = version.column().name.clone();
            let lasts = plan.shares.iter().filter_map(|share| self.plan.of(share).last.as_ref().ok());
            let saved = lasts.clone().map(|last| match &last.mark {
                Some(Mark::Version(saved)) if saved.column == column => Some(saved.clone()),
                _ => None,
            });
            let last = match saved
                .collect::<Option<Vec<_>>>()
                .and_then(|saved| saved.into_iter().reduce(Unsettled::covering))
            {
                Some(last) => last,
                None => {
                    let seconds = lasts.map(|last| last.seconds).fold(0.0, f64::max);
                    let floor = version.first_floor(top(version, &changed)?, seconds).to_string();
                    Unsettled { floor, top: newest.to_string(), since: unix_millis(), column }
                }
            };
            further =
                hashes(&self.changed_in_place(plan, comparison, version, last.floor.parse()?, &changed)?)?;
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
        let mut shares = vec![[scanned, keys.len() as u64, changed.len() as u64]];
        if let Some(sql) = comparison.per_tenant(&changed) {
            let rows = clickhouse.rows(&sql)?;
            let (scanned, read, changed) =
                (plan.scope.counts(&rows, 1)?, plan.scope.counts(&rows, 2)?, plan.scope.counts(&rows, 3)?);
            shares = (0..scanned.len()).map(|at| [scanned[at], read[at], changed[at]]).collect();
        }
        Ok(Differences { changed, keys, shares, unsettled })
    }

    /// Reads the rows with unsettled versions again, and gives the hashes of the keys of those that
    /// differ from the target's. Keys that are `known` to have changed need no such look.
    fn changed_in_place(
        &self,
        plan: &CopyPlan,
        comparison: &Comparison,
        version: &Version,
        floor: i128,
        known: &BTreeSet<u64>,
    ) -> Result<Vec<Row>> {
        let (clickhouse, most, now) = (&self.target.clickhouse, most_keys(plan.old_rows()), unix_seconds());
        let recent = clickhouse.rows(&comparison.recent_keys(version, floor, now, most + known.len() + 1))?;
        let mut recent: HashMap<u64, RowKey> = recent.iter().map(hashed_key).collect::<Result<_>>()?;
        recent.retain(|hash, _| !known.contains(hash));
        if recent.is_empty() {
            return Ok(Vec::new());
        }
        let keys: Vec<RowKey> = recent.into_values().collect();
        let by_key = || patch::loading(plan, &comparison.identity, &keys, "recent").ok();
        let loading = match (keys.len() <= most).then(by_key).flatten() {
            Some(loading) => loading,
            None => {
                let insert = Insert::new(&plan.table, plan.route.transport, plan.version, plan.place.dialect);
                let mut scan =
                    plan.loading(plan.prefix().apart("recent"), plan.reading.clone(), insert, Method::ByKey);
                scan.scope.source = scan.scope.source.and(&version.source_between(floor, now));
                scan
            }
        };
        let differing = |staged: &Staged| {
            clickhouse.rows(&comparison.differing(&plan.table, &staged.staging.table, most + 1))
        };
        self.look(&Program::loading(plan, loading), &differing)
    }
}
