//! Filling staging, range by range.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::failure::RefusedTenants;
use super::progress::Progress;
use super::recover::Leftover;
use super::resume::{self, Resumed};
use super::throttle::Throttle;
use super::transfer::Transfer;
use crate::console::{self, rows};
use crate::parallel::{self, Budget};
use crate::plan::job::CopyJob;
use crate::plan::loading::Loading;
use crate::plan::moment::Moment;
use crate::plan::scope::Tenant;
use crate::plan::sharding;
use crate::plan::sync::keys;
use crate::plan::work_tables::drop_tables;
use crate::problem::{Lost, Problem, ProblemKind, server_code};
use crate::publish::removal;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{TableName, TargetTable};
use crate::source::Source;
use crate::source::mysql::binlog::Bookmark;
use crate::source::mysql::direct::Direct;
use crate::target::connection::{ACCESS_DENIED, Connection, UNKNOWN_TABLE};
use crate::target::lookups::Listed;
use crate::target::shards::Shard;
use crate::target::{Target, mutations};
use crate::{cancel, retry};

/// A load's source is looked at this often, and less often as the load goes on.
const WATCHED_EVERY: Duration = Duration::from_secs(1);

/// What all loads of a run share.
pub struct Loader<'a> {
    pub source: &'a dyn Source,
    target: &'a Target,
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
    /// The moment that they are of, where the source can change, and where a `sync` can go on from.
    pub moment: Option<Moment>,
    pub bookmark: Option<Bookmark>,
    /// The source's count, if it was taken at another moment and is not staging's.
    pub counted_apart: Option<u64>,
    /// With `--checksum`: the columns that it could not cover.
    pub checksummed: Option<Vec<String>>,
}

pub struct Stager<'a> {
    loader: &'a Loader<'a>,
    pub plan: Loading,
    resumed: Vec<(usize, TableName)>,
    /// Every table that we may have made or taken over.
    tables: Arc<Mutex<BTreeSet<TableName>>>,
    finished: Mutex<BTreeSet<TableName>>,
    tries: Vec<AtomicUsize>,
    first_failure: Mutex<Option<anyhow::Error>>,
    is_filled: AtomicBool,
}

impl<'a> Loader<'a> {
    pub fn new(
        source: &'a dyn Source,
        target: &'a Target,
        job: &'a CopyJob,
        resumable: Vec<Leftover>,
    ) -> Self {
        let (budget, throttle, progress) =
            (Budget::new(job.jobs), Throttle::new(source, &job.limits), Progress::default());
        Self {
            source,
            target,
            clickhouse: &target.clickhouse,
            jobs: job.jobs,
            budget,
            throttle,
            progress,
            resumable: job.resume.then_some(resumable),
        }
    }

    /// With `--resume`, it has an earlier run's ranges, and the pieces that this finished.
    pub fn stager(&'a self, mut plan: Loading) -> Result<Stager<'a>> {
        let mut resumed = Vec::new();
        if let Some(kept) = self.resumable.as_ref().filter(|_| plan.identity.is_some()) {
            match resume::find(&plan, kept) {
                Ok(Resumed { ranges, pieces, oldest, since }) => {
                    let (done, all, age) = (pieces.len(), ranges.len(), humantime::format_duration(oldest));
                    console::log(&format!(
                        "{}: resuming with {done} of {all} ranges from an earlier run, up to {age} old",
                        plan.title
                    ));
                    (plan.reading.ranges, plan.since, resumed) = (ranges, since, pieces);
                }
                Err(why) => console::log(&format!("{}: {why}; copying afresh", plan.title)),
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
            tables: Arc::default(),
            finished: Mutex::default(),
            first_failure: Mutex::default(),
            is_filled: AtomicBool::new(false),
        })
    }
}

impl Stager<'_> {
    /// For a further load, whose tables are cleared with this one's.
    pub fn further(&self, loading: Loading) -> Result<Self> {
        Ok(Self { tables: self.tables.clone(), ..self.loader.stager(loading)? })
    }

    pub fn is_resumed(&self) -> bool {
        !self.resumed.is_empty()
    }

    /// Loads every range but the resumed ones. `beside` runs once meanwhile, and `watch` now and then.
    pub fn load_ranges<T: Send>(
        &self,
        source: &dyn Source,
        beside: impl FnOnce() -> Result<T> + Send,
        mut watch: impl FnMut() -> Result<()> + Send,
    ) -> Result<(Vec<Piece>, T)> {
        let (ranges, started) = (Vec::from_iter(0..self.plan.reading.ranges.len()), Instant::now());
        let piece = |&range: &usize| match self.resumed.iter().find(|(done, _)| *done == range) {
            Some((_, table)) => self.take_over(table),
            None => self.load(source, range),
        };
        // One reads while the other's rows are written.
        let readers = if source.direct().is_some_and(Direct::is_snapshot) { 2 } else { usize::MAX };
        let (loading, loaded) = mpsc::channel::<()>();
        let (found, pieces) = parallel::both(
            move || {
                let found = self.noting(beside())?;
                while loaded.recv_timeout(WATCHED_EVERY.max(started.elapsed() / 8))
                    == Err(RecvTimeoutError::Timeout)
                {
                    self.noting(watch())?;
                }
                Ok::<_, anyhow::Error>(found)
            },
            move || {
                let _loading = loading;
                parallel::map(&ranges, self.loader.jobs.min(readers), |range| self.noting(piece(range)))
            },
        );
        Ok((self.unless_failed(pieces)?, found?))
    }

    /// Loads every range, and does nothing else.
    pub fn load_alone(&self, source: &dyn Source) -> Result<Vec<Piece>> {
        Ok(self.load_ranges(source, || Ok(()), || Ok(()))?.0)
    }

    /// Links the pieces into staging.
    pub fn stage(&self, pieces: &[Piece]) -> Result<Staged> {
        let staging = self.link(self.plan.staging(), pieces)?;
        let names: Vec<&str> = pieces.iter().map(|piece| piece.table.table.as_str()).collect();
        let loaded = match self.plan.staging_keeps_rows() {
            true => staging.table.sql(),
            false => format!(
                "merge({}, {})",
                quote::text(&self.plan.prefix.database),
                quote::text(&format!("^({})$", names.join("|")))
            ),
        };
        self.is_filled.store(true, Ordering::Relaxed);
        Ok(Staged { staging, loaded, ..Staged::default() })
    }

    /// One piece with the rows of all, but for those that meet a condition. The pieces stay as they are.
    pub fn without(&self, pieces: &[Piece], condition: &str) -> Result<Piece> {
        let (plan, clickhouse) = (&self.plan, self.loader.clickhouse);
        let all = self.link(plan.prefix.name("kept"), pieces)?;
        let remove_from = |server: &Connection, target: &TargetTable, table: &TableName| {
            let remove = |masks: bool| {
                server.execute(&format!(
                    "ALTER TABLE {} {} WHERE {condition}",
                    table.sql(),
                    removal::verb(masks)
                ))
            };
            let masks = removal::can_mask(target, &server.server)
                && removal::is_large(all.rows, plan.reading.estimated_bytes);
            match remove(masks) {
                Err(error) if masks && server_code(&error) == Some(ACCESS_DENIED) => remove(false)?,
                other => other?,
            }
            mutations::await_edit(server, table, all.partitions.len())
        };
        match plan.table.target.on_each_shard() {
            Some(_) => self.on_shards(|shard| {
                remove_from(&shard.run.clickhouse, &shard.table, &sharding::part_of(&all.table))
            })?,
            None => remove_from(clickhouse, &plan.table.target, &all.table)?,
        }
        self.census(&all.table)
    }

    /// Works on each server that stages a part of the rows, if the target has such. All go to their end.
    fn on_shards(&self, work: impl Fn(&Shard) -> Result<()> + Sync) -> Result<()> {
        let shards = self.loader.target.staging_shards(&self.plan.table.target);
        parallel::map(&shards, shards.len(), |shard| cancel::shielded(|| work(shard))).into_iter().collect()
    }

    /// Keeps the first error, which is the cause of the later ones, and stops the other ranges.
    fn noting<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| {
            let is_first = {
                let mut first = self.first_failure.lock().unwrap();
                first.is_none() && first.replace(error).is_none()
            };
            if is_first {
                self.transfer(self.loader.source, &|| Ok(())).stop();
            }
            anyhow!("another range failed")
        })
    }

    fn unless_failed<T>(&self, results: Vec<Result<T>>) -> Result<Vec<T>> {
        self.first_failure.lock().unwrap().take().map_or_else(|| results.into_iter().collect(), Err)
    }

    fn transfer<'t>(
        &'t self,
        source: &'t dyn Source,
        wanted: &'t (dyn Fn() -> Result<()> + Sync),
    ) -> Transfer<'t> {
        Transfer { loader: self.loader, source, plan: &self.plan, wanted }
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
    fn load(&self, source: &dyn Source, range: usize) -> Result<Piece> {
        let piece = retry::when_lost(|| {
            let mut shown = 0;
            let piece = self.try_load(source, range, &mut shown);
            self.loader.progress.advance(piece.as_ref().map_or(0, |piece| piece.rows as i64) - shown as i64);
            piece
        })?;
        let Some((table, rename)) = self.plan.mark_finished(&piece.table) else { return Ok(piece) };
        self.tables.lock().unwrap().insert(table.clone());
        match self.loader.clickhouse.execute(&rename) {
            // A repeat of a rename that worked. Were the table really gone, linking it would fail.
            Err(error) if server_code(&error) == Some(UNKNOWN_TABLE) => {}
            other => other?,
        }
        self.tables.lock().unwrap().remove(&piece.table);
        self.finished.lock().unwrap().insert(table.clone());
        Ok(Piece { table, ..piece })
    }

    fn try_load(&self, source: &dyn Source, range: usize, shown: &mut u64) -> Result<Piece> {
        let table = self.plan.piece(range, self.tries[range].fetch_add(1, Ordering::Relaxed));
        let started = self.loader.budget.spend(|| -> Result<Instant> {
            self.still_wanted()?;
            self.loader.throttle.await_calm()?;
            self.create(&table, self.plan.create(&table, range))?;
            self.on_shards(|shard| {
                shard.run.clickhouse.send_each(&[sharding::create_part(&shard.table, &table, true)])
            })?;
            let started = Instant::now();
            self.transfer(source, &|| self.still_wanted()).run(&self.plan.load(range, &table), shown)?;
            Ok(started)
        })?;
        let piece = match self.plan.scope.tenants.is_empty()
            && self.plan.table.target.engine.partition_by.is_none()
        {
            true => self.as_listed(table)?,
            false => self.census(&table)?,
        };
        self.loader.throttle.pace(piece.rows.saturating_sub(*shown), started)?;
        Ok(piece)
    }

    fn create(&self, table: &TableName, statements: Vec<String>) -> Result<()> {
        self.tables.lock().unwrap().insert(table.clone());
        self.loader.clickhouse.send_each(&statements)
    }

    /// A new piece with one partition and no tenants has nothing to tell but its size.
    fn as_listed(&self, table: TableName) -> Result<Piece> {
        let [Listed { stored_rows: Some(rows), .. }] = self.loader.clickhouse.listed([&table])? else {
            return self.census(&table);
        };
        Ok(Piece {
            table,
            rows,
            shares: vec![rows],
            partitions: Vec::from_iter((rows > 0).then(|| "all".into())),
        })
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
            let hint =
                "make the tenant column arrive unchanged, without a cast or an expression that alters it";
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

    /// Links the pieces into a table, which starts anew if the connection drops.
    fn link(&self, table: TableName, pieces: &[Piece]) -> Result<Piece> {
        let (plan, clickhouse) = (&self.plan, self.loader.clickhouse);
        if let [only] = pieces
            && only.table == table
        {
            return Ok(only.clone());
        }
        let rows = pieces.iter().map(|piece| piece.rows).sum();
        let sources = Vec::from_iter(pieces.iter().map(|piece| (&piece.table, &piece.partitions[..])));
        retry::when_lost(|| {
            if self.tables.lock().unwrap().contains(&table) {
                self.drop(&[&table])?;
            }
            self.create(&table, plan.link(&table, &sources, &clickhouse.server))?;
            self.on_shards(|shard| {
                let server = &shard.run.clickhouse;
                server.send_each(&plan.link_parts(&shard.table, &table, &sources, &server.server))
            })?;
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
        let transfer = Transfer {
            loader: self.loader,
            source: self.loader.source,
            plan: &search,
            wanted: &cancel::check,
        };
        let read = |&range: &usize| {
            self.loader.throttle.await_calm()?;
            retry::when_lost(|| {
                self.loader.budget.spend(|| transfer.run(&search.load(range, &table), &mut 0))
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
        if dropped.is_empty() { Ok(()) } else { self.drop(&dropped) }
    }

    fn drop(&self, tables: &[&TableName]) -> Result<()> {
        let (clickhouse, parts) =
            (self.loader.clickhouse, Vec::from_iter(tables.iter().map(|table| sharding::part_of(table))));
        let is_filled = self.is_filled.load(Ordering::Relaxed);
        // An unfinished load may still run, and would hold a SYNC up.
        let drop = |server: &Connection, tables: &[&TableName]| match is_filled {
            true => server.execute(&self.plan.drop(tables, &server.server)),
            false => server.execute(&drop_tables(tables.iter().copied())),
        };
        let on_shards = self.on_shards(|shard| drop(&shard.run.clickhouse, &Vec::from_iter(&parts)));
        drop(clickhouse, tables).and(on_shards)
    }
}
