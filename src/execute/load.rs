//! Filling staging, range by range, and proving that it holds the source's rows.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Result, anyhow, bail};

use super::live::{self, Sightings, Verdict};
use super::resume::{FINISHED, Label};
use super::transfer::{Loaded, Transfer};
use crate::commands::copy::Engine;
use crate::console::{number, rows};
use crate::plan::copy::CopyPlan;
use crate::plan::work_tables::drop_tables;
use crate::problem::{Lost, problem, server_code};
use crate::row::{Row, single};
use crate::schema::clickhouse::table::TableName;
use crate::schema::mysql::select::Select;
use crate::target::connection::UNKNOWN_TABLE;
use crate::{parallel, retry};

/// A working table, as counted.
#[derive(Debug, Clone)]
pub struct Piece {
    pub table: TableName,
    pub rows: u64,
    pub partitions: Vec<String>,
}

pub struct Staged {
    pub staging: Piece,
    /// By how many rows a source that is being written to differs from staging.
    pub changing_by: Option<u64>,
    /// The answers to the questions that were asked in the load's snapshot.
    pub answers: Vec<Vec<Row>>,
}

pub struct Stager<'a> {
    engine: &'a Engine<'a>,
    plan: &'a CopyPlan,
    /// Every table that we may have made or taken over.
    tables: Mutex<BTreeSet<TableName>>,
    finished: Mutex<BTreeSet<TableName>>,
    tries: Vec<AtomicUsize>,
    first_failure: Mutex<Option<anyhow::Error>>,
}

impl<'a> Stager<'a> {
    pub fn new(engine: &'a Engine<'a>, plan: &'a CopyPlan) -> Self {
        let tries = plan.reading.ranges.iter().map(|_| AtomicUsize::new(0)).collect();
        Self {
            engine,
            plan,
            tables: Mutex::default(),
            finished: Mutex::default(),
            tries,
            first_failure: Mutex::default(),
        }
    }

    /// Loads every range but the `resumed` ones, while MySQL counts the scope.
    pub fn fill(&self, resumed: &[(usize, TableName)]) -> Result<Staged> {
        let (plan, progress) = (self.plan, &self.engine.progress);
        let ranges: Vec<usize> = (0..plan.reading.ranges.len()).collect();
        let piece = |&range: &usize| match resumed.iter().find(|(done, _)| *done == range) {
            Some((_, table)) => self.take_over(table),
            None => self.load(range, &[]).map(|(piece, _)| piece),
        };
        let count = || {
            let count = self.engine.session.reader.count(plan.table.source(), &plan.scope.source);
            count.inspect(|&count| progress.expect(count as i64 - plan.facts.estimated_rows as i64))
        };
        let (count, pieces) = parallel::both(
            || self.noting(count()),
            || parallel::map(&ranges, self.engine.job.jobs, |range| self.noting(piece(range))),
        );
        let (count, mut pieces) = self
            .first_failure()
            .map_or_else(|| Ok((count?, pieces.into_iter().collect::<Result<Vec<_>>>()?)), Err)?;
        let mut changing_by = None;
        if pieces.iter().map(|piece| piece.rows).sum::<u64>() != count {
            let earlier = (ranges.len() == 1).then_some(count);
            let settled = parallel::map(&ranges, self.engine.job.jobs, |&range| {
                self.noting(self.settle(range, pieces[range].clone(), earlier))
            });
            let settled =
                self.first_failure().map_or_else(|| settled.into_iter().collect::<Result<Vec<_>>>(), Err)?;
            let moved: u64 = settled.iter().map(|(_, moved)| moved).sum();
            pieces = settled.into_iter().map(|(piece, _)| piece).collect();
            let loaded = pieces.iter().map(|piece| piece.rows).sum();
            if moved == 0 && loaded != count && ranges.len() > 1 {
                live::check_coverage(&self.engine.session.reader, plan, loaded, count)?;
            }
            changing_by = Some(moved.max(count.abs_diff(loaded)));
        }
        Ok(Staged { staging: self.assemble(&pieces)?, changing_by, answers: Vec::new() })
    }

    /// Loads the one range and counts it in the same snapshot, where `questions` are asked too.
    pub fn fill_from_snapshot(&self, questions: Vec<Select>) -> Result<Staged> {
        let count = Select::count(self.plan.table.source(), &self.plan.scope.source);
        let (piece, mut answers) = self.load(0, &[vec![count], questions].concat())?;
        let count = single(answers.remove(0))?.number(0)?;
        if piece.rows != count {
            return Err(self.mismatch(piece.rows, count));
        }
        Ok(Staged { staging: self.assemble(&[piece])?, changing_by: None, answers })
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

    fn first_failure(&self) -> Option<anyhow::Error> {
        self.first_failure.lock().unwrap().take()
    }

    fn transfer<'t>(&'t self, wanted: &'t (dyn Fn() -> Result<()> + Sync)) -> Transfer<'t> {
        Transfer {
            session: self.engine.session,
            plan: self.plan,
            throttle: &self.engine.throttle,
            progress: &self.engine.progress,
            wanted,
        }
    }

    fn still_wanted(&self) -> Result<()> {
        if self.first_failure.lock().unwrap().is_some() {
            bail!("another range failed");
        }
        crate::cancel::check()
    }

    fn take_over(&self, table: &TableName) -> Result<Piece> {
        self.tables.lock().unwrap().insert(table.clone());
        self.finished.lock().unwrap().insert(table.clone());
        self.census(table).inspect(|piece| self.engine.progress.advance(piece.rows as i64))
    }

    /// Loads a range into a new piece, and again into another if the connection drops.
    fn load(&self, range: usize, questions: &[Select]) -> Result<(Piece, Vec<Vec<Row>>)> {
        let (piece, answers) = retry::when_lost(|| {
            self.engine.budget.spend(|| {
                let mut loaded = Loaded::default();
                let piece = self.try_load(range, questions, &mut loaded);
                self.engine
                    .progress
                    .advance(piece.as_ref().map_or(0, |piece| piece.rows as i64) - loaded.shown as i64);
                Ok((piece?, loaded.answers))
            })
        })?;
        Ok((if self.plan.reading.ranges.len() > 1 { self.mark_finished(piece)? } else { piece }, answers))
    }

    fn try_load(&self, range: usize, questions: &[Select], loaded: &mut Loaded) -> Result<Piece> {
        self.still_wanted()?;
        self.engine.throttle.await_calm()?;
        let table = self.plan.piece(range, self.tries[range].fetch_add(1, Ordering::Relaxed));
        self.create(
            &table,
            self.plan.create_piece(&table, &serde_json::to_string(&Label::new(self.plan, range))?),
        )?;
        let started = Instant::now();
        self.transfer(&|| self.still_wanted()).run(
            &self.plan.load_range(range, &table),
            questions,
            loaded,
        )?;
        let piece = self.census(&table)?;
        self.engine.throttle.pace(piece.rows.saturating_sub(loaded.shown), started)?;
        Ok(piece)
    }

    /// Sends each statement once, since the caller starts over if the connection drops.
    pub fn create(&self, table: &TableName, statements: Vec<String>) -> Result<()> {
        self.tables.lock().unwrap().insert(table.clone());
        // A CREATE that is broken off could land after the clearing up.
        crate::cancel::shielded(|| {
            statements
                .into_iter()
                .try_for_each(|sql| self.engine.session.clickhouse.request(sql).rows().map(drop))
        })
    }

    fn mark_finished(&self, piece: Piece) -> Result<Piece> {
        let role = piece.table.table.rsplit('_').next().unwrap_or_default();
        let table = self.plan.working(&format!("{FINISHED}{role}"));
        self.tables.lock().unwrap().insert(table.clone());
        match self.engine.session.clickhouse.execute(&format!(
            "RENAME TABLE {} TO {}",
            piece.table.sql(),
            table.sql()
        )) {
            // A repeat of a rename that worked. Were the table really gone, linking it would fail.
            Err(error) if server_code(&error) == Some(UNKNOWN_TABLE) => {}
            other => other?,
        }
        self.tables.lock().unwrap().remove(&piece.table);
        self.finished.lock().unwrap().insert(table.clone());
        Ok(Piece { table, ..piece })
    }

    pub fn census(&self, table: &TableName) -> Result<Piece> {
        let row = self.engine.session.clickhouse.row(&self.plan.census(table))?;
        let (all, in_scope) = (row.number::<u64>(0)?, row.number::<u64>(1)?);
        if all != in_scope {
            return Err(problem(
                format!(
                    "{}: {} would not belong to the tenant in ClickHouse",
                    self.plan.title(),
                    rows(all - in_scope)
                ),
                "make the tenant column arrive unchanged: it cannot have `lossy`, or an expression that alters it",
            ));
        }
        Ok(Piece { table: table.clone(), rows: all, partitions: serde_json::from_str(&row.text(2))? })
    }

    /// Counts a range, and reloads it until that agrees. Also gives how far the source has moved on.
    fn settle(&self, range: usize, mut piece: Piece, earlier_count: Option<u64>) -> Result<(Piece, u64)> {
        let mut seen = Sightings { counts: earlier_count.into_iter().collect(), loads: Vec::new() };
        loop {
            let count =
                self.engine.session.reader.count(self.plan.table.source(), &self.plan.range_rows(range))?;
            seen.loads.push(piece.rows);
            seen.counts.push(count);
            match seen.verdict() {
                Verdict::Matches | Verdict::Changing => {
                    return Ok((piece.clone(), piece.rows.abs_diff(count)));
                }
                Verdict::Differs => return Err(self.mismatch(piece.rows, count)),
                Verdict::Reload => {
                    self.finished.lock().unwrap().remove(&piece.table);
                    self.engine.progress.advance(-(piece.rows as i64));
                    piece = self.load(range, &[])?.0;
                }
            }
        }
    }

    fn mismatch(&self, loaded: u64, count: u64) -> anyhow::Error {
        problem(
            format!(
                "{}: {} arrived where MySQL counts {}, and no change in MySQL explains it",
                self.plan.title(),
                rows(loaded),
                number(count)
            ),
            "look for a row limit on either server or on a proxy between them, and for a `where` that is not deterministic",
        )
    }

    /// Links the pieces into staging, which starts anew if the connection drops.
    fn assemble(&self, pieces: &[Piece]) -> Result<Piece> {
        let (plan, clickhouse, staging) = (self.plan, &self.engine.session.clickhouse, self.plan.staging());
        if let [only] = pieces
            && only.table == staging
        {
            return Ok(only.clone());
        }
        let rows = pieces.iter().map(|piece| piece.rows).sum();
        let linked =
            pieces.iter().filter(|piece| piece.rows > 0).map(|piece| (&piece.table, &piece.partitions[..]));
        let link = plan.assemble(linked, &clickhouse.server);
        retry::when_lost(|| {
            if self.tables.lock().unwrap().contains(&staging) {
                clickhouse.request(drop_tables([&staging])).rows()?;
            }
            self.create(&staging, plan.create_staging().into_iter().chain(link.clone()).collect())?;
            let assembled = self.census(&staging)?;
            // A table that folds or expires rows is checked once it is the target.
            if assembled.rows > rows || (assembled.rows < rows && plan.staging_keeps_rows()) {
                return Err(Lost(format!(
                    "staging holds {} rows, not the {rows} that were loaded",
                    assembled.rows
                ))
                .into());
            }
            Ok(Piece { rows, ..assembled })
        })
    }

    /// Drops our working tables, apart from those to keep. Returns how many finished ranges are kept.
    pub fn clear(&self, keep_finished: bool, keep_staging: bool) -> Result<usize> {
        let (tables, finished) = (self.tables.lock().unwrap(), self.finished.lock().unwrap());
        let is_kept = |table: &&TableName| {
            (keep_finished && finished.contains(*table)) || (keep_staging && **table == self.plan.staging())
        };
        let dropped: Vec<&TableName> = tables.iter().filter(|table| !is_kept(table)).collect();
        if !dropped.is_empty() {
            self.engine.session.clickhouse.execute(&drop_tables(dropped))?;
        }
        Ok(if keep_finished { finished.len() } else { 0 })
    }

    pub fn finished_ranges(&self) -> usize {
        self.finished.lock().unwrap().len()
    }

    /// The loaded rows on an engine that folds none, for checks that must see them all.
    pub fn loaded_rows(&self) -> String {
        let finished = self.finished.lock().unwrap();
        let last_try = || self.plan.piece(0, self.tries[0].load(Ordering::Relaxed).saturating_sub(1));
        let pieces: Vec<TableName> = match self.plan.staging_keeps_rows() {
            true => return self.plan.staging().sql(),
            false if finished.is_empty() => vec![last_try()],
            false => finished.iter().cloned().collect(),
        };
        let names: Vec<&str> = pieces.iter().map(|piece| piece.table.as_str()).collect();
        let quote = crate::schema::clickhouse::quote::text;
        format!("merge({}, {})", quote(&self.plan.work_database), quote(&format!("^({})$", names.join("|"))))
    }
}
