//! Filling staging, range by range, and proving that it holds the source's rows.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Result, anyhow, bail};

use super::failure::RefusedTenants;
use super::live::{self, Sightings, Verdict};
use super::progress::Progress;
use super::recover::Leftover;
use super::resume::{self, Resumed};
use super::throttle::Throttle;
use super::transfer::{Loaded, Transfer};
use crate::console::{self, number, rows};
use crate::parallel::{self, Budget};
use crate::plan::job::CopyJob;
use crate::plan::loading::{Count, Loading};
use crate::plan::scope::Tenant;
use crate::plan::sync::keys;
use crate::plan::work_tables::drop_tables;
use crate::problem::{Lost, Problem, ProblemKind, problem, server_code};
use crate::row::{Row, single};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::schema::mysql::select::Select;
use crate::source::Source;
use crate::target::connection::{Connection, UNKNOWN_TABLE};
use crate::{cancel, retry};

/// What all loads of a run share.
pub struct Loader<'a> {
    pub source: &'a dyn Source,
    pub clickhouse: &'a Connection,
    pub jobs: usize,
    pub budget: Budget,
    pub throttle: Throttle<'a>,
    pub progress: Progress,
    /// With `--resume`: the finished ranges that earlier runs have left.
    pub resumable: Option<Vec<Leftover>>,
}

/// A working table, as counted.
#[derive(Debug, Clone, Default)]
pub struct Piece {
    pub table: TableName,
    pub rows: u64,
    /// Those of each tenant, or of the whole table.
    pub shares: Vec<u64>,
    pub partitions: Vec<String>,
}

#[derive(Default)]
pub struct Staged {
    pub staging: Piece,
    /// The loaded rows on an engine that folds none, as a table expression.
    pub loaded: String,
    /// By how many rows a source that is being written to differs from staging.
    pub changing_by: Option<u64>,
    /// The answers to the questions that were asked in the load's snapshot.
    pub answers: Vec<Vec<Row>>,
    /// Whether some ranges are from an earlier run.
    pub is_resumed: bool,
}

pub struct Stager<'a> {
    loader: &'a Loader<'a>,
    plan: Loading,
    resumed: Vec<(usize, TableName)>,
    /// Every table that we may have made or taken over.
    tables: Mutex<BTreeSet<TableName>>,
    finished: Mutex<BTreeSet<TableName>>,
    tries: Vec<AtomicUsize>,
    first_failure: Mutex<Option<anyhow::Error>>,
    is_filled: AtomicBool,
}

impl<'a> Loader<'a> {
    pub fn new(
        source: &'a dyn Source,
        clickhouse: &'a Connection,
        job: &'a CopyJob,
        resumable: Vec<Leftover>,
    ) -> Self {
        let (budget, throttle, progress) =
            (Budget::new(job.jobs), Throttle::new(source, &job.limits), Progress::default());
        Self {
            source,
            clickhouse,
            jobs: job.jobs,
            budget,
            throttle,
            progress,
            resumable: job.resume.then_some(resumable),
        }
    }

    /// With `--resume`, it has an earlier run's ranges, and the pieces that this finished.
    pub fn stager(&'a self, loading: &Loading) -> Result<Stager<'a>> {
        let (mut plan, mut resumed) = (loading.clone(), Vec::new());
        if let Some(kept) = self.resumable.as_ref().filter(|_| plan.identity.is_some()) {
            match resume::find(&plan, kept) {
                Some(Resumed { ranges, pieces, oldest }) => {
                    let (done, all, age) = (pieces.len(), ranges.len(), humantime::format_duration(oldest));
                    console::log(&format!(
                        "{}: resuming with {done} of {all} ranges from an earlier run, up to {age} old",
                        plan.title
                    ));
                    (plan.reading.ranges, resumed) = (ranges, pieces);
                }
                None => console::log(&format!(
                    "{}: no finished ranges of this same plan to resume; copying afresh",
                    plan.title
                )),
            }
            let is_unused = |table: &&Leftover| {
                plan.prefix.covers(&table.prefix) && !resumed.iter().any(|(_, piece)| *piece == table.name)
            };
            let unused: Vec<&TableName> = kept.iter().filter(is_unused).map(|table| &table.name).collect();
            if !unused.is_empty() {
                self.clickhouse.execute(&drop_tables(unused))?;
            }
        }
        Ok(Stager {
            loader: self,
            tries: plan.reading.ranges.iter().map(|_| AtomicUsize::new(0)).collect(),
            plan,
            resumed,
            tables: Mutex::default(),
            finished: Mutex::default(),
            first_failure: Mutex::default(),
            is_filled: AtomicBool::new(false),
        })
    }
}

impl Stager<'_> {
    /// `questions` are asked in the load's snapshot, if it has one.
    pub fn fill(&self, questions: Vec<Select>) -> Result<Staged> {
        let plan = &self.plan;
        let (pieces, changing_by, answers) = match plan.count {
            Count::InSnapshot => {
                let count = Select::count(plan.table.source(), &plan.scope.source);
                let (piece, mut answers) = self.load(0, &[vec![count], questions].concat())?;
                let count = single(answers.remove(0))?.number(0)?;
                if piece.rows != count {
                    return Err(self.mismatch(piece.rows, count));
                }
                (vec![piece], None, answers)
            }
            _ => self.load_all().map(|(pieces, changing_by)| (pieces, changing_by, Vec::new()))?,
        };
        let staging = self.link(&pieces)?;
        let names: Vec<&str> = pieces.iter().map(|piece| piece.table.table.as_str()).collect();
        let loaded = match plan.staging_keeps_rows() {
            true => staging.table.sql(),
            false => format!(
                "merge({}, {})",
                quote::text(&plan.prefix.database),
                quote::text(&format!("^({})$", names.join("|")))
            ),
        };
        self.is_filled.store(true, Ordering::Relaxed);
        Ok(Staged { staging, loaded, changing_by, answers, is_resumed: !self.resumed.is_empty() })
    }

    /// Loads every range but the resumed ones, while the source counts the scope.
    fn load_all(&self) -> Result<(Vec<Piece>, Option<u64>)> {
        let (plan, Loader { source, progress, jobs, .. }) = (&self.plan, self.loader);
        let ranges: Vec<usize> = (0..plan.reading.ranges.len()).collect();
        let piece = |&range: &usize| match self.resumed.iter().find(|(done, _)| *done == range) {
            Some((_, table)) => self.take_over(table),
            None => self.load(range, &[]).map(|(piece, _)| piece),
        };
        let estimate = plan.reading.estimated_rows.unwrap_or(0) as i64;
        let count = || {
            source
                .count(plan.table.source(), &plan.scope.source)
                .inspect(|&count| progress.expect(count as i64 - estimate))
        };
        let (count, pieces) = parallel::both(
            || (plan.count == Count::Beside).then(|| self.noting(count())).transpose(),
            || parallel::map(&ranges, *jobs, |range| self.noting(piece(range))),
        );
        let (pieces, count) = (self.unless_failed(pieces)?, count?);
        let Some(count) = count.filter(|&count| pieces.iter().map(|piece| piece.rows).sum::<u64>() != count)
        else {
            return Ok((pieces, None));
        };
        let earlier = (ranges.len() == 1).then_some(count);
        let settled = parallel::map(&ranges, *jobs, |&range| {
            self.noting(self.settle(range, pieces[range].clone(), earlier))
        });
        let (pieces, moved): (Vec<Piece>, Vec<u64>) = self.unless_failed(settled)?.into_iter().unzip();
        let (loaded, moved) = (pieces.iter().map(|piece| piece.rows).sum(), moved.iter().sum::<u64>());
        if moved == 0 && loaded != count && ranges.len() > 1 {
            live::check_coverage(*source, plan, loaded, count)?;
        }
        Ok((pieces, Some(moved.max(count.abs_diff(loaded)))))
    }

    /// Keeps the first error, which is the cause of the later ones, and stops the other ranges.
    fn noting<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| {
            let is_first = {
                let mut first = self.first_failure.lock().unwrap();
                first.is_none() && first.replace(error).is_none()
            };
            if is_first {
                self.transfer(&|| Ok(())).stop();
            }
            anyhow!("another range failed")
        })
    }

    fn unless_failed<T>(&self, results: Vec<Result<T>>) -> Result<Vec<T>> {
        self.first_failure.lock().unwrap().take().map_or_else(|| results.into_iter().collect(), Err)
    }

    fn transfer<'t>(&'t self, wanted: &'t (dyn Fn() -> Result<()> + Sync)) -> Transfer<'t> {
        Transfer { loader: self.loader, plan: &self.plan, wanted }
    }

    fn still_wanted(&self) -> Result<()> {
        if self.first_failure.lock().unwrap().is_some() {
            bail!("another range failed");
        }
        cancel::check()
    }

    fn take_over(&self, table: &TableName) -> Result<Piece> {
        self.tables.lock().unwrap().insert(table.clone());
        self.finished.lock().unwrap().insert(table.clone());
        self.census(table).inspect(|piece| self.loader.progress.advance(piece.rows as i64))
    }

    /// Loads a range into a new piece, and again into another if the connection drops.
    fn load(&self, range: usize, questions: &[Select]) -> Result<(Piece, Vec<Vec<Row>>)> {
        let (piece, answers) = retry::when_lost(|| {
            self.loader.budget.spend(|| {
                let mut loaded = Loaded::default();
                let piece = self.try_load(range, questions, &mut loaded);
                self.loader
                    .progress
                    .advance(piece.as_ref().map_or(0, |piece| piece.rows as i64) - loaded.shown as i64);
                Ok((piece?, loaded.answers))
            })
        })?;
        let Some((table, rename)) = self.plan.mark_finished(&piece.table) else {
            return Ok((piece, answers));
        };
        self.tables.lock().unwrap().insert(table.clone());
        match self.loader.clickhouse.execute(&rename) {
            // A repeat of a rename that worked. Were the table really gone, linking it would fail.
            Err(error) if server_code(&error) == Some(UNKNOWN_TABLE) => {}
            other => other?,
        }
        self.tables.lock().unwrap().remove(&piece.table);
        self.finished.lock().unwrap().insert(table.clone());
        Ok((Piece { table, ..piece }, answers))
    }

    fn try_load(&self, range: usize, questions: &[Select], loaded: &mut Loaded) -> Result<Piece> {
        self.still_wanted()?;
        self.loader.throttle.await_calm()?;
        let table = self.plan.piece(range, self.tries[range].fetch_add(1, Ordering::Relaxed));
        self.create(&table, self.plan.create(&table, range))?;
        let started = Instant::now();
        self.transfer(&|| self.still_wanted()).run(&self.plan.load(range, &table), questions, loaded)?;
        let piece = self.census(&table)?;
        self.loader.throttle.pace(piece.rows.saturating_sub(loaded.shown), started)?;
        Ok(piece)
    }

    fn create(&self, table: &TableName, statements: Vec<String>) -> Result<()> {
        self.tables.lock().unwrap().insert(table.clone());
        self.loader.clickhouse.send_each(&statements)
    }

    fn census(&self, table: &TableName) -> Result<Piece> {
        let (scope, counted) = (&self.plan.scope, self.loader.clickhouse.rows(&self.plan.census(table))?);
        let total = |field: usize| counted.iter().map(|row| row.number::<u64>(field)).sum::<Result<u64>>();
        let (all, in_scope, shares) = (total(1)?, total(2)?, scope.counts(&counted, 2)?);
        if all != in_scope || all != shares.iter().sum::<u64>() {
            let cause = format!(
                "{}: {} would not belong to the tenant in ClickHouse",
                self.plan.title,
                rows(all - in_scope)
            );
            let hint = "make the tenant column arrive unchanged: it cannot have `lossy`, or an expression that alters it";
            return Err(Problem::new(cause, hint).of_kind(ProblemKind::Rows).into());
        }
        let partitions = counted
            .iter()
            .map(|row| serde_json::from_str(&row.text(3)))
            .collect::<Result<Vec<Vec<String>>, _>>()?;
        Ok(Piece {
            table: table.clone(),
            rows: all,
            shares,
            partitions: Vec::from_iter(BTreeSet::from_iter(partitions.concat())),
        })
    }

    /// Counts a range, and reloads it until that agrees. Also gives how far the source has moved on.
    fn settle(&self, range: usize, mut piece: Piece, earlier_count: Option<u64>) -> Result<(Piece, u64)> {
        let mut seen = Sightings { counts: earlier_count.into_iter().collect(), loads: Vec::new() };
        loop {
            let count = self.loader.source.count(self.plan.table.source(), &self.plan.range_rows(range))?;
            seen.loads.push(piece.rows);
            seen.counts.push(count);
            match seen.verdict() {
                Verdict::Matches | Verdict::Changing => {
                    return Ok((piece.clone(), piece.rows.abs_diff(count)));
                }
                Verdict::Differs => return Err(self.mismatch(piece.rows, count)),
                Verdict::Reload => {
                    self.finished.lock().unwrap().remove(&piece.table);
                    self.loader.progress.advance(-(piece.rows as i64));
                    piece = self.load(range, &[])?.0;
                }
            }
        }
    }

    fn mismatch(&self, loaded: u64, count: u64) -> anyhow::Error {
        let (title, loaded, count) = (&self.plan.title, rows(loaded), number(count));
        problem(
            format!(
                "{title}: {loaded} arrived where MySQL counts {count}, and no change in MySQL explains it"
            ),
            "look for a row limit on either server or on a proxy between them, and for a `where` that is not deterministic",
        )
    }

    /// Links the pieces into staging, which starts anew if the connection drops.
    fn link(&self, pieces: &[Piece]) -> Result<Piece> {
        let (plan, clickhouse, table) = (&self.plan, self.loader.clickhouse, self.plan.staging());
        if let [only] = pieces
            && only.table == table
        {
            return Ok(only.clone());
        }
        let rows = pieces.iter().map(|piece| piece.rows).sum();
        let link =
            plan.link(pieces.iter().map(|piece| (&piece.table, &piece.partitions[..])), &clickhouse.server);
        retry::when_lost(|| {
            if self.tables.lock().unwrap().contains(&table) {
                clickhouse.request(drop_tables([&table])).rows()?;
            }
            self.create(&table, link.clone())?;
            match clickhouse.count(&table.sql())? {
                // Merges may already have folded or expired some rows.
                found if found == rows || (found < rows && !plan.staging_keeps_rows()) => Ok(()),
                found => {
                    Err(Lost(format!("staging holds {found} rows, not the {rows} that were loaded")).into())
                }
            }
        })?;
        let shares =
            (0..plan.scope.tenants.len().max(1)).map(|at| pieces.iter().map(|piece| piece.shares[at]).sum());
        let partitions = BTreeSet::from_iter(pieces.iter().flat_map(|piece| piece.partitions.clone()));
        Ok(Piece { table, rows, shares: shares.collect(), partitions: Vec::from_iter(partitions) })
    }

    /// Of several tenants, fails with all that have a value which a guard stops. That takes one more read.
    pub fn find_refused_values(&self) -> Result<()> {
        let (plan, clickhouse, table) =
            (&self.plan, self.loader.clickhouse, self.plan.prefix.name("refused"));
        let [tenant, _, ..] = &plan.scope.tenants[..] else { return Ok(()) };
        let Some(column) = plan.table.carrying(&tenant.column) else { return Ok(()) };
        let search =
            Loading { insert: plan.insert.of_refusals(tenant.key_of(&keys::cast(column))), ..plan.clone() };
        let create = format!(
            "CREATE TABLE {} (tenant Nullable(String), refusal String) ENGINE = MergeTree ORDER BY ()",
            table.sql()
        );
        self.create(&table, vec![create])?;
        let transfer = Transfer { loader: self.loader, plan: &search, wanted: &cancel::check };
        let read = |&range: &usize| {
            self.loader.throttle.await_calm()?;
            retry::when_lost(|| {
                self.loader
                    .budget
                    .spend(|| transfer.run(&search.load(range, &table), &[], &mut Loaded::default()))
            })
        };
        parallel::map(&Vec::from_iter(0..plan.reading.ranges.len()), self.loader.jobs, read)
            .into_iter()
            .collect::<Result<()>>()?;
        let found =
            clickhouse.rows(&format!("SELECT tenant, min(refusal) FROM {} GROUP BY tenant", table.sql()))?;
        let found: HashMap<String, String> = found.iter().map(|row| (row.text(0), row.text(1))).collect();
        let refused = |tenant: &Tenant| {
            let problem = plan.insert.refusal(&plan.table, found.get(&hex::encode_upper(&tenant.stored))?)?;
            Some((Some(tenant.value.clone()), problem))
        };
        let refused: Vec<_> = plan.scope.tenants.iter().filter_map(refused).collect();
        if refused.is_empty() { Ok(()) } else { Err(RefusedTenants(refused).into()) }
    }

    /// If the load has stopped with some ranges finished: how many, and of how many.
    pub fn unfinished_load(&self) -> Option<(usize, usize)> {
        let finished = self.finished.lock().unwrap().len();
        (finished > 0 && !self.is_filled.load(Ordering::Relaxed))
            .then_some((finished, self.plan.reading.ranges.len()))
    }

    /// Drops our working tables, apart from those to keep.
    pub fn clear(&self, keep_finished: bool, keep_staging: bool) -> Result<()> {
        let (tables, finished) = (self.tables.lock().unwrap(), self.finished.lock().unwrap());
        let is_kept = |table: &&TableName| {
            (keep_finished && finished.contains(*table)) || (keep_staging && **table == self.plan.staging())
        };
        let dropped: Vec<&TableName> = tables.iter().filter(|table| !is_kept(table)).collect();
        if dropped.is_empty() { Ok(()) } else { self.loader.clickhouse.execute(&drop_tables(dropped)) }
    }
}
