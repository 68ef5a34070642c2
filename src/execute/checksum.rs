//! Comparing content: one sum from each server, and on a mismatch the first rows that differ.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use crate::parallel;
use crate::plan::cast::wire::Transport;
use crate::plan::checksum::{BothDialects, Checksum};
use crate::plan::insert::Insert;
use crate::plan::loading::Reading;
use crate::plan::scope::Scope;
use crate::plan::sync::keys::{Identity, listed};
use crate::plan::table::TablePlan;
use crate::row::{Row, single};
use crate::schema::mysql::select::{Condition, Select};
use crate::source::Source;
use crate::source::mysql::changed::RowKey;
use crate::target::connection::Connection;

const BUCKETS: i128 = 1024;
/// Buckets are split until one is this small. Only then are rows compared, as hashes.
const FEW_ROWS: u64 = 2_000;
const SHOWN: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Sum {
    pub rows: u64,
    pub hash: u128,
}

impl Sum {
    fn read(row: &Row, first: usize) -> Result<Self> {
        Ok(Self { rows: row.number(first)?, hash: row.number(first + 1)? })
    }

    fn total(results: impl IntoIterator<Item = Result<Vec<Row>>>) -> Result<Self> {
        results.into_iter().try_fold(Self::default(), |total, rows| {
            let part = Self::read(&single(rows?)?, 0)?;
            Ok(Self { rows: total.rows + part.rows, hash: total.hash + part.hash })
        })
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Difference {
    #[serde(skip)]
    source: &'static str,
    /// `id = 7`; for a table without a key, the row's first columns.
    pub key: String,
    pub mysql_rows: usize,
    pub clickhouse_rows: usize,
    /// The columns that differ, where each side has the row once.
    pub columns: Vec<String>,
    /// Whether the row has changed in MySQL since it was copied, where that is known.
    pub changed_since_copy: Option<bool>,
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.mysql_rows, self.clickhouse_rows) {
            (_, 0) => write!(f, "{}: only in {}", self.key, self.source),
            (0, _) => write!(f, "{}: only in ClickHouse", self.key),
            (1, 1) => write!(f, "{}: differs in {}", self.key, self.columns.join(", ")),
            (mysql, clickhouse) => {
                write!(f, "{}: {mysql} in {}, {clickhouse} in ClickHouse", self.key, self.source)
            }
        }
    }
}

pub struct ChecksumQuery<'a> {
    source: &'a dyn Source,
    clickhouse: &'a Connection,
    plan: &'a TablePlan,
    rows: &'a Condition,
    checksum: Checksum,
}

/// Some rows on both sides. `target` reads `table WHERE ...`.
#[derive(Clone)]
struct Slice {
    source: Condition,
    target: String,
    /// Narrows `target`, as ` AND ...`.
    within: String,
}

/// The values of [`Checksum::constants`].
pub fn constants(clickhouse: &Connection, plan: &TablePlan) -> Result<Vec<Vec<u8>>> {
    let expressions = Checksum::constants(plan);
    if expressions.is_empty() {
        return Ok(Vec::new());
    }
    let row = clickhouse.row(&format!("SELECT {}", expressions.join(", ")))?;
    Ok((0..expressions.len()).map(|index| hex::decode(row.text(index))).collect::<Result<_, _>>()?)
}

/// The scope's rows that have none of these keys. A checksum must cover the key.
pub fn without_keys(
    clickhouse: &Connection,
    plan: &TablePlan,
    constants: &[Vec<u8>],
    scope: &Scope,
    (identity, keys): (&Identity, &[RowKey]),
) -> Result<Scope> {
    let (stored, loaded) = (Checksum::new(plan, constants), Checksum::in_load(plan, constants));
    if keys.is_empty() {
        return Ok(scope.clone());
    }
    // MySQL finds a number in a list at once, whatever the key's type.
    let hashes = clickhouse.rows(&identity.select(&loaded.hash(loaded.key.clone()).clickhouse, keys))?;
    let hashes: Vec<String> = hashes.iter().map(|row| row.text(0)).chain(["0".into()]).collect();
    let hash = stored.hash(stored.key.clone());
    let in_mysql = Condition::new(format!("{} NOT IN ({})", hash.mysql, hashes.join(",")), None);
    let listed = format!("SELECT toUInt64(_listed) FROM ({})", listed(hashes.into_iter()));
    Ok(Scope {
        source: scope.source.and(&in_mysql),
        target: format!("{} AND {} NOT IN ({listed})", scope.target, hash.clickhouse),
        ..scope.clone()
    })
}

impl<'a> ChecksumQuery<'a> {
    pub fn new(
        source: &'a dyn Source,
        clickhouse: &'a Connection,
        plan: &'a TablePlan,
        rows: &'a Condition,
        constants: &[Vec<u8>],
    ) -> Self {
        Self { source, clickhouse, plan, rows, checksum: Checksum::new(plan, constants) }
    }

    pub fn uncovered(&self) -> &[String] {
        &self.checksum.uncovered
    }

    pub fn of_source(&self, reading: &Reading, jobs: usize) -> Result<Sum> {
        let range = |range: &Condition| {
            let (rows, sum) = (self.rows.and(range), self.checksum.sum());
            let from = format!("FROM {}{}{}", self.plan.source().for_reading(), reading.hint, rows.mysql());
            let select = Select::new(["COUNT(*)".into(), sum.mysql], from);
            self.ask_source(&select, &rows, &format!("count(), {}", sum.clickhouse), "")
        };
        Sum::total(parallel::map(&reading.ranges, jobs, range))
    }

    /// `target` reads `table WHERE ...`.
    pub fn of_target(&self, target: &str) -> Result<Sum> {
        let sum = self.checksum.sum().clickhouse;
        Sum::read(&self.clickhouse.row(&format!("SELECT count(), {sum} FROM {target}"))?, 0)
    }

    pub fn compare(&self, reading: &Reading, target: &str, jobs: usize) -> Result<(Sum, Sum)> {
        let (source, target) = parallel::both(|| self.of_source(reading, jobs), || self.of_target(target));
        Ok((source?, target?))
    }

    /// Where no statement reaches MySQL, ClickHouse reads the `rows` again, casts them as a load would,
    /// and answers `SELECT columns FROM <them, as the target should hold them> WHERE 1<rest>`.
    fn ask_source(&self, in_mysql: &Select, rows: &Condition, columns: &str, rest: &str) -> Result<Vec<Row>> {
        let insert = Insert::new(self.plan, Transport::Mounted, 0, self.source.place().dialect);
        // Naming takes a second step, since a column is called like one of the load's own values.
        let (values, names): (Vec<String>, Vec<String>) =
            (Checksum::stored_values(self.plan).into_iter().enumerate())
                .map(|(at, (name, value))| {
                    (format!("{value} AS _clickferry_{at}"), format!("_clickferry_{at} AS {name}"))
                })
                .unzip();
        let answer = self.source.ask(self.plan.source(), in_mysql, &|mount| {
            self.source.check_mounted(self.plan, rows)?;
            let stored = insert.select(&values, &insert.mounted(mount, rows), None);
            Ok(format!("SELECT {columns} FROM (SELECT {} FROM ({stored})) WHERE 1{rest}", names.join(", ")))
        });
        answer.map_err(|error| insert.refusal(self.plan, &format!("{error:#}")).map_or(error, Into::into))
    }

    /// The first rows that differ. Only hashes and a few keys leave the servers.
    pub fn differences(&self, target: &str) -> Result<Vec<Difference>> {
        let all = Slice { source: self.rows.clone(), target: target.into(), within: String::new() };
        let (mut found, span) = (Vec::new(), self.key_span(&all)?);
        self.narrow(&all, span, &mut found)?;
        found.truncate(SHOWN);
        Ok(found)
    }

    /// The number by which rows are put into buckets: an integer key, or else a hash of the key.
    fn position(&self) -> BothDialects {
        self.checksum.integer_key.clone().unwrap_or_else(|| self.identity())
    }

    fn identity(&self) -> BothDialects {
        if self.checksum.key.is_empty() {
            self.checksum.hash(0..self.checksum.fields.len())
        } else {
            self.checksum.hash(self.checksum.key.clone())
        }
    }

    fn key_span(&self, slice: &Slice) -> Result<(i128, i128)> {
        let Some(key) = &self.checksum.integer_key else { return Ok((0, u64::MAX.into())) };
        let ends = |key: &str| vec![format!("MIN({key})"), format!("MAX({key})")];
        let (source, target) = self.ask(slice, ends(&key.mysql), ends(&key.clickhouse), "")?;
        let ends: Vec<i128> = source
            .iter()
            .chain(&target)
            .flat_map(|row| [row.optional(0), row.optional(1)])
            .flatten()
            .collect();
        Ok((ends.iter().copied().min().unwrap_or(0), ends.iter().copied().max().unwrap_or(0)))
    }

    fn ask(
        &self,
        slice: &Slice,
        mysql: Vec<String>,
        clickhouse: Vec<String>,
        tail: &str,
    ) -> Result<(Vec<Row>, Vec<Row>)> {
        let select = Select::new(
            mysql,
            format!("FROM {}{}{tail}", self.plan.source().for_reading(), slice.source.mysql()),
        );
        let (columns, rest) = (clickhouse.join(", "), format!("{}{tail}", slice.within));
        let source = || self.ask_source(&select, self.rows, &columns, &rest);
        let sql = format!("SELECT {columns} FROM {}{rest}", slice.target);
        let (source, target) = parallel::both(source, || self.clickhouse.rows(&sql));
        Ok((source?, target?))
    }

    /// Splits the positions from `low` to `high` into buckets, and goes into those that differ.
    fn narrow(&self, slice: &Slice, (low, high): (i128, i128), found: &mut Vec<Difference>) -> Result<()> {
        let (position, sum, width) = (self.position(), self.checksum.sum(), (high - low) / BUCKETS + 1);
        let mysql = vec![
            format!("(CAST({} AS DECIMAL(30)) - ({low})) DIV {width}", position.mysql),
            "COUNT(*)".into(),
            sum.mysql,
        ];
        let clickhouse = vec![
            format!("intDiv(toInt128({}) - toInt128('{low}'), toInt128('{width}'))", position.clickhouse),
            "count()".into(),
            sum.clickhouse,
        ];
        let (source, target) = self.ask(slice, mysql, clickhouse, " GROUP BY 1")?;
        let mut buckets = BTreeMap::<i128, [Sum; 2]>::new();
        for (side, row) in source.iter().map(|row| (0, row)).chain(target.iter().map(|row| (1, row))) {
            buckets.entry(row.optional(0).unwrap_or(0)).or_default()[side] = Sum::read(row, 1)?;
        }
        // Without an integer key, each look is a scan of the scope.
        let looks = if self.checksum.integer_key.is_some() { SHOWN } else { 3 };
        for (bucket, [source, target]) in
            buckets.into_iter().filter(|(_, [source, target])| source != target).take(looks)
        {
            let (first, last) = (low + bucket * width, (low + (bucket + 1) * width - 1).min(high));
            let inside = Slice {
                source: slice
                    .source
                    .and(&Condition::new(format!("{} BETWEEN {first} AND {last}", position.mysql), None)),
                target: slice.target.clone(),
                within: format!("{} AND {} BETWEEN {first} AND {last}", slice.within, position.clickhouse),
            };
            match source.rows.max(target.rows) {
                _ if found.len() >= SHOWN => break,
                rows if rows <= FEW_ROWS => found.extend(self.compare_rows(&inside)?),
                _ if width > 1 => self.narrow(&inside, (first, last), found)?,
                // Many rows share the first column of the key.
                _ => ChecksumQuery {
                    checksum: Checksum { integer_key: None, ..self.checksum.clone() },
                    ..*self
                }
                .narrow_by_hash(&inside, self.checksum.integer_key.is_some(), found)?,
            }
        }
        Ok(())
    }

    fn narrow_by_hash(&self, slice: &Slice, can_split: bool, found: &mut Vec<Difference>) -> Result<()> {
        if can_split {
            return self.narrow(slice, (0, u64::MAX.into()), found);
        }
        found.extend(self.compare_rows(slice)?);
        Ok(())
    }

    fn compare_rows(&self, slice: &Slice) -> Result<Vec<Difference>> {
        let (fields, key) = (&self.checksum.fields, &self.checksum.key);
        let named: Vec<usize> = if key.is_empty() { (0..fields.len().min(3)).collect() } else { key.clone() };
        let shown = named.iter().map(|&at| &fields[at].text).map(|text| BothDialects {
            mysql: format!("HEX(LEFT(CAST({} AS BINARY), 80))", text.mysql),
            clickhouse: format!("hex(left({}, 80))", text.clickhouse),
        });
        let columns = [self.identity()]
            .into_iter()
            .chain(shown)
            .chain((0..fields.len()).map(|at| self.checksum.hash([at])));
        let (mysql, clickhouse) = columns.map(|both| (both.mysql, both.clickhouse)).unzip();
        let (source, target) = self.ask(slice, mysql, clickhouse, " LIMIT 100000")?;
        let mut rows = BTreeMap::<(Option<i128>, String), [Vec<&Row>; 2]>::new();
        let value = |row: &Row, at: usize| row.get(1 + at).and_then(|text| hex::decode(text).ok());
        for (side, row) in source.iter().map(|row| (0, row)).chain(target.iter().map(|row| (1, row))) {
            let order = value(row, 0).and_then(|bytes| String::from_utf8(bytes).ok()?.parse().ok());
            rows.entry((order, row.text(0))).or_default()[side].push(row);
        }
        let difference = |[source, target]: &[Vec<&Row>; 2]| {
            let row = source.first().or(target.first())?;
            let differs = |at: &usize| {
                source.len() == 1
                    && target.len() == 1
                    && source[0].get(1 + named.len() + at) != target[0].get(1 + named.len() + at)
            };
            let columns: Vec<String> =
                (0..fields.len()).filter(differs).map(|at| fields[at].name.clone()).collect();
            let text = |bytes: Vec<u8>| {
                String::from_utf8(bytes).map_or_else(
                    |raw| format!("x'{}'", hex::encode(raw.as_bytes())),
                    |text| text.escape_debug().to_string(),
                )
            };
            let key = named.iter().enumerate().map(|(index, &at)| {
                format!("{} = {}", fields[at].name, value(row, index).map_or("NULL".into(), text))
            });
            let key = key.collect::<Vec<_>>().join(", ");
            (source.len() != target.len() || !columns.is_empty()).then(|| Difference {
                source: self.plan.source().system(),
                key,
                mysql_rows: source.len(),
                clickhouse_rows: target.len(),
                columns,
                changed_since_copy: None,
            })
        };
        Ok(rows.values().filter_map(difference).take(SHOWN).collect())
    }
}
