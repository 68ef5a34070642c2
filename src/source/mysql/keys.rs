//! Points in the order of a table's key, and conditions that compare rows with them.
//!
//! We never order keys ourselves: only MySQL knows a collation. Guesses at what lies between
//! two keys may be poor, but each is snapped to a real key and sorted by the server.

use chrono::{NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};

use crate::row::Row;
use crate::schema::clickhouse;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::table::{SourceColumn, SourceTable};
use crate::schema::mysql::types::Kind;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Part {
    Integer(i128),
    Decimal(String),
    Text(String),
    Bytes(Vec<u8>),
    Clock(NaiveDateTime),
}

impl Part {
    fn sql(&self) -> String {
        match self {
            Self::Integer(number) => number.to_string(),
            Self::Decimal(number) => number.clone(),
            Self::Text(text) => quote::text(text),
            Self::Bytes(bytes) => quote::bytes(bytes),
            Self::Clock(clock) => format!("'{clock}'"),
        }
    }
}

/// Values for the first columns of the key.
pub type Point = Vec<Part>;

/// The leading key columns whose comparisons agree with their order. Those of ENUM, FLOAT and
/// TIMESTAMP (in the repeated hour of autumn) do not, and could leave a row in no range.
pub struct Key<'a> {
    pub index: &'a str,
    pub columns: Vec<&'a SourceColumn>,
}

impl<'a> Key<'a> {
    pub fn of(table: &'a SourceTable) -> Option<Self> {
        let index = table.key().filter(|index| !index.partial)?;
        let comparable = |column: &&SourceColumn| match column.kind.kind {
            Kind::Integer(_) | Kind::Decimal { .. } | Kind::Binary { .. } => true,
            Kind::Date | Kind::DateTime { .. } => true,
            Kind::Text => column.kind.is_unicode() || column.kind.charset.as_deref() == Some("ascii"),
            _ => false,
        };
        let columns: Vec<_> = table.key_columns().into_iter().take_while(comparable).collect();
        (!columns.is_empty()).then_some(Self { index: &index.name, columns })
    }

    /// The columns as a list, each followed by `suffix`.
    pub fn list(&self, suffix: &str) -> String {
        self.columns.iter().map(|column| format!("{}{suffix}", column.sql)).collect::<Vec<_>>().join(", ")
    }

    /// The expressions whose text [`Self::point`] reads.
    pub fn exports(&self) -> Vec<String> {
        let export = |column: &&SourceColumn| match column.kind.kind {
            Kind::Text => format!("HEX(CONVERT({} USING utf8mb4))", column.sql),
            Kind::Binary { .. } => format!("HEX({})", column.sql),
            _ => column.sql.clone(),
        };
        self.columns.iter().map(export).collect()
    }

    /// `None` for a key that no literal can stand for, such as a zero date.
    pub fn point(&self, row: &Row) -> Option<Point> {
        let part = |(index, column): (usize, &&SourceColumn)| {
            let text = row.get(index)?;
            Some(match column.kind.kind {
                Kind::Integer(_) => Part::Integer(text.parse().ok()?),
                Kind::Text => Part::Text(String::from_utf8(hex::decode(text).ok()?).ok()?),
                Kind::Binary { .. } => Part::Bytes(hex::decode(text).ok()?),
                Kind::Date => Part::Clock(text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN)),
                Kind::DateTime { .. } => Part::Clock(text.replace(' ', "T").parse().ok()?),
                _ => Part::Decimal(text.into()),
            })
        };
        self.columns.iter().enumerate().map(part).collect()
    }

    /// Rows whose key is `operator` (`<`, `<=`, `>` or `>=`) the point. It is spelled out, since
    /// MySQL uses no index for a comparison of tuples.
    pub fn compare(&self, operator: &str, point: &[Part]) -> Condition {
        let spell = |name: fn(&str) -> String| {
            let mut pairs =
                self.columns.iter().zip(point).map(|(column, part)| (name(&column.name), part.sql())).rev();
            let last =
                pairs.next().map(|(name, value)| format!("{name} {operator} {value}")).unwrap_or_default();
            let strict = &operator[..1];
            pairs.fold(last, |rest, (name, value)| {
                format!("({name} {strict} {value} OR ({name} = {value} AND {rest}))")
            })
        };
        let integers = point.iter().all(|part| matches!(part, Part::Integer(_)));
        Condition::new(spell(quote::name), integers.then(|| spell(clickhouse::quote::name)))
    }

    /// About `count` points that may lie between two keys.
    pub fn between(&self, low: &Point, high: &Point, count: u32) -> Vec<Point> {
        let Some(at) = low.iter().zip(high).position(|(a, b)| a != b) else { return Vec::new() };
        let mut parts: Vec<Part> = match (&low[at], &high[at]) {
            (Part::Integer(low), Part::Integer(high)) => {
                spread(*low, *high, count).map(Part::Integer).collect()
            }
            (Part::Decimal(low), Part::Decimal(high)) => {
                let [low, high] = [low, high].map(|text| text.parse::<f64>().unwrap_or(0.0));
                let at = |step: i128| low + (high - low) * step as f64 / 1e6;
                spread(0, 1_000_000, count).map(|step| Part::Decimal(at(step).to_string())).collect()
            }
            (Part::Clock(low), Part::Clock(high)) => spread(0, (*high - *low).num_seconds().into(), count)
                .map(|seconds| Part::Clock(*low + TimeDelta::seconds(seconds as i64)))
                .collect(),
            (Part::Bytes(low), Part::Bytes(high)) => bytes_between(low, high, count),
            (Part::Text(low), Part::Text(high)) => texts_between(low, high, count, self.columns[at]),
            _ => Vec::new(),
        };
        parts.dedup();
        parts.into_iter().map(|part| [&low[..at], &[part]].concat()).collect()
    }
}

/// `count` even steps above `low`, up to `high`.
fn spread(low: i128, high: i128, count: u32) -> impl Iterator<Item = i128> {
    let count = if high > low { i128::from(count) } else { 0 };
    (1..=count).map(move |step| low + ((high - low) * step + count) / (count + 1))
}

/// Steps in the four bytes that follow the shared start.
fn bytes_between(low: &[u8], high: &[u8], count: u32) -> Vec<Part> {
    let shared = low.iter().zip(high).take_while(|(a, b)| a == b).count();
    let next = |bytes: &[u8]| {
        (0..4).fold(0, |value, at| value << 8 | i128::from(*bytes.get(shared + at).unwrap_or(&0)))
    };
    let guess = |value: i128| Part::Bytes([&low[..shared], &(value as u32).to_be_bytes()].concat());
    spread(next(low), next(high), count).map(guess).collect()
}

/// The shared start, followed by each ASCII letter and digit, and by steps in the keys' own script.
fn texts_between(low: &str, high: &str, count: u32, column: &SourceColumn) -> Vec<Part> {
    let shared: String = low.chars().zip(high.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a).collect();
    let [first, last] = [low, high].map(|text| text[shared.len()..].chars().next());
    let [from, to] = [first, last].map(|c| c.map_or(0, |c| c as i128));
    // MySQL refuses to compare a column with a character that its character set lacks.
    let fits = |c: &char| match column.kind.charset.as_deref() {
        Some("latin1") => ('\u{A0}'..='\u{FF}').contains(c),
        Some("utf8mb4") => !c.is_ascii(),
        _ => (2..=3).contains(&c.len_utf8()),
    };
    let script =
        spread(from.min(to), from.max(to), count).filter_map(|code| char::from_u32(code as u32)).filter(fits);
    let letters = ('0'..='9').chain('a'..='z').chain('A'..='Z');
    letters.chain(script).chain(last).map(|c| Part::Text(format!("{shared}{c}"))).collect()
}
