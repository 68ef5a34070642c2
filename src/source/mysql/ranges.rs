//! Splitting a table into key ranges of about equal size, without scanning it.
//!
//! The key space is cut into cells by index seeks, each cell is weighed, and heavy cells are cut
//! again. Even keys take one round; sparse or skewed ones take a few.

use anyhow::Result;
use mysql::prelude::Queryable;

use super::direct::classify;
use super::keys::{Key, Part, Point};
use super::reader::Reader;
use crate::retry;
use crate::row::single;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::SourceTable;
use crate::source::over_mounted;

const ROUNDS: usize = 8;
/// Seeks per round, shared among the heavy cells.
const SEEKS: usize = 400;

/// Some rows of a table, and the index that finds them.
pub type Portion<'a> = (Option<&'a str>, Condition);

/// How many rows each portion holds. Directly, that is the optimiser's estimate from index dives,
/// which for a large portion is up to double. Through ClickHouse, where EXPLAIN cannot run, it is a
/// count that stops at `cap`.
pub fn weigh(reader: &Reader, table: &SourceTable, portions: &[Portion], cap: u64) -> Result<Vec<u64>> {
    // Under FORCE INDEX, MySQL makes no dives.
    let from = |(index, rows): &Portion| {
        let hint = index.map(|index| format!(" USE INDEX ({})", quote::name(index))).unwrap_or_default();
        format!("FROM {}{hint}{}", table.for_reading(), rows.mysql())
    };
    let Some(direct) = reader.direct() else {
        let count =
            |portion| format!("(SELECT COUNT(*) FROM (SELECT 1 {} LIMIT {cap}) AS capped)", from(portion));
        let row = single(reader.select(&Select::new(portions.iter().map(count), "FROM DUAL"))?)?;
        return (0..portions.len()).map(|index| row.number(index)).collect();
    };
    let format = if reader.server.is_mysql_8() { "FORMAT=TRADITIONAL " } else { "" };
    let explains: Vec<String> =
        portions.iter().map(|portion| format!("EXPLAIN {format}SELECT 1 {}", from(portion))).collect();
    retry::when_lost(|| {
        let sql = explains.join(";");
        direct.run(move |conn| {
            let mut answer = conn.query_iter(sql).map_err(classify)?;
            let mut weights = Vec::new();
            while let Some(steps) = answer.iter() {
                let steps: Vec<mysql::Row> = steps.collect::<Result<_, _>>().map_err(classify)?;
                weights.push(
                    steps.iter().filter_map(|step| step.get_opt::<u64, _>("rows")?.ok()).max().unwrap_or(0),
                );
            }
            Ok(weights)
        })
    })
}

pub struct Splitter<'a> {
    pub reader: &'a Reader,
    pub table: &'a SourceTable,
    pub key: Key<'a>,
    /// An index that lists the rows of `within` in key order.
    pub index: &'a str,
    pub within: Condition,
    pub estimated_rows: u64,
}

/// From its first key up to the next cell's.
struct Cell {
    first: Point,
    last: Option<Point>,
    weight: u64,
}

impl Splitter<'_> {
    /// At most `wanted` conditions that never overlap, and cover every key.
    pub fn split(&self, wanted: usize) -> Result<Vec<Condition>> {
        let cuts = match self.reader.tables_only() {
            Some(_) => self.even_cuts(wanted)?,
            None => self.balanced_cuts(wanted)?,
        };
        let starts = cuts.iter().map(|cut| self.key.compare(">=", cut));
        let ends = cuts.iter().map(|cut| self.key.compare("<", cut));
        let open = || [Condition::everything()].into_iter();
        Ok(open().chain(starts).zip(ends.chain(open())).map(|(start, end)| start.and(&end)).collect())
    }

    fn balanced_cuts(&self, wanted: usize) -> Result<Vec<Point>> {
        let everything = Condition::everything();
        let ends = self.reader.select_all(&[self.edge(&everything, ""), self.edge(&everything, " DESC")])?;
        let mut ends = ends.iter().map(|rows| self.key.point(rows.first()?));
        let (Some(Some(first)), Some(Some(last))) = (ends.next(), ends.next()) else {
            return Ok(Vec::new());
        };
        let mut cells = vec![Cell { first, last: Some(last.clone()), weight: 1 }];
        for _ in 0..ROUNDS {
            let total: u64 = cells.iter().map(|cell| cell.weight).sum();
            let outweighs =
                |cell: &Cell, part_of_range: u64| cell.weight * part_of_range * wanted as u64 > total;
            if !cells.iter().any(|cell| outweighs(cell, 3)) {
                break;
            }
            // Estimates shrink as cells do, so the nearly heavy ones would each cost a round of their own.
            let is_heavy = |cell: &Cell| outweighs(cell, 5);
            self.find_last_keys(&mut cells, is_heavy)?;
            let heavy: Vec<&Cell> = cells.iter().filter(|cell| is_heavy(cell)).collect();
            let each = (6 * wanted).min(SEEKS).div_ceil(heavy.len().max(1)).max(7) as u32;
            let guesses = heavy
                .iter()
                .filter_map(|cell| Some(self.key.between(&cell.first, cell.last.as_ref()?, each)));
            let guesses: Vec<Point> = guesses.flatten().collect();
            if guesses.is_empty() || cells.len() > SEEKS {
                break;
            }
            let firsts = self.snap(cells.iter().map(|cell| &cell.first).chain(&guesses), &last)?;
            if firsts.len() <= cells.len() {
                break;
            }
            cells = self.weighed(firsts)?;
        }
        Ok(even_shares(cells, wanted))
    }

    fn from(&self, condition: &Condition) -> String {
        format!(
            "FROM {} FORCE INDEX ({}){}",
            self.table.for_reading(),
            quote::name(self.index),
            self.within.and(condition).mysql()
        )
    }

    /// The first key that meets `condition`, or with `" DESC"` the last.
    fn edge(&self, condition: &Condition, direction: &str) -> Select {
        Select::new(
            self.key.exports(),
            format!("{} ORDER BY {} LIMIT 1", self.from(condition), self.key.list(direction)),
        )
    }

    fn find_last_keys(&self, cells: &mut [Cell], wanted: impl Fn(&Cell) -> bool) -> Result<()> {
        let open: Vec<usize> =
            (0..cells.len()).filter(|&at| cells[at].last.is_none() && wanted(&cells[at])).collect();
        if open.is_empty() {
            return Ok(());
        }
        let below = |at: usize| {
            cells.get(at + 1).map_or_else(Condition::everything, |next| self.key.compare("<", &next.first))
        };
        let seeks: Vec<Select> = open.iter().map(|&at| self.edge(&below(at), " DESC")).collect();
        for (at, rows) in open.into_iter().zip(self.reader.select_all(&seeks)?) {
            cells[at].last = rows.first().and_then(|row| self.key.point(row));
        }
        Ok(())
    }

    /// The first real key at or after each guess, without repeats, in MySQL's own order.
    fn snap<'p>(&self, guesses: impl Iterator<Item = &'p Point>, last: &Point) -> Result<Vec<Point>> {
        let (columns, top) = (self.key.list(""), self.key.compare("<=", last));
        let seek = |guess: &Point| {
            format!(
                "(SELECT {columns} {} ORDER BY {columns} LIMIT 1)",
                self.from(&self.key.compare(">=", guess).and(&top))
            )
        };
        let seeks = guesses.map(seek).collect::<Vec<_>>().join(" UNION ");
        // Without a LIMIT, MySQL drops the ORDER BY of a statement that ClickHouse wraps in another.
        let rest = format!("FROM ({seeks}) AS found ORDER BY {columns} LIMIT {}", u32::MAX);
        let rows = self.reader.select(&Select::new(self.key.exports(), rest))?;
        Ok(rows.iter().filter_map(|row| self.key.point(row)).collect())
    }

    fn weighed(&self, firsts: Vec<Point>) -> Result<Vec<Cell>> {
        let cell = |(at, first): (usize, &Point)| {
            let end =
                firsts.get(at + 1).map_or_else(Condition::everything, |next| self.key.compare("<", next));
            (Some(self.index), self.within.and(&self.key.compare(">=", first)).and(&end))
        };
        let cap = (self.estimated_rows / 300).clamp(100, 20_000);
        let mut weights =
            weigh(self.reader, self.table, &firsts.iter().enumerate().map(cell).collect::<Vec<_>>(), cap)?;
        if self.reader.direct().is_none() {
            // All we know of cells that reach the cap is that they share the rest of the table.
            let full = weights.iter().filter(|&&weight| weight == cap).count() as u64;
            weights
                .iter_mut()
                .filter(|weight| **weight == cap)
                .for_each(|weight| *weight = self.estimated_rows / full);
        }
        Ok(firsts
            .into_iter()
            .zip(weights)
            .map(|(first, weight)| Cell { first, last: None, weight })
            .collect())
    }

    /// Where no statement can reach MySQL: equal steps of an integer, whose ends ClickHouse finds.
    fn even_cuts(&self, wanted: usize) -> Result<Vec<Point>> {
        let first = self.key.columns[0];
        if first.kind.integer().is_none() {
            return Ok(Vec::new());
        }
        let name = crate::schema::clickhouse::quote::name(&first.name);
        let ends = single(self.reader.with_mounted(self.table, &|mount| {
            over_mounted(mount, &format!("min({name}), max({name})"), &self.within)
        })?)?;
        let [Some(low), Some(high)] = [0, 1].map(|at| ends.optional(at).map(|end| vec![Part::Integer(end)]))
        else {
            return Ok(Vec::new());
        };
        Ok(self.key.between(&low, &high, wanted as u32 - 1))
    }
}

/// The first keys of the cells at which to cut for `wanted` equal shares of the weight.
fn even_shares(cells: Vec<Cell>, wanted: usize) -> Vec<Point> {
    let total = cells.iter().map(|cell| u128::from(cell.weight)).sum::<u128>().max(1);
    let (mut before, mut share) = (0, 0);
    let mut cuts = Vec::new();
    for cell in cells {
        let middle = (before + u128::from(cell.weight) / 2) * wanted as u128 / total;
        if middle > share && before > 0 && cuts.len() + 1 < wanted {
            cuts.push(cell.first);
        }
        share = share.max(middle);
        before += u128::from(cell.weight);
    }
    cuts
}
