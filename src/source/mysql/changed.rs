//! The keys of changed rows, and the conditions by which MySQL finds exactly those rows.

use anyhow::Result;
use chrono::NaiveDate;

use super::reader::Reader;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::{Dialect, SourceColumn};
use crate::schema::mysql::types::Kind;

/// A row's key: each column as the text that a load's statement exports, or as its bytes.
pub type RowKey = Vec<Vec<u8>>;

/// Leaves room for the rest of a statement that carries the password as a parameter.
const BATCH_BYTES: usize = 80_000;
const MOST_LISTED: usize = 10_000;
/// MySQL tests each row against every term of an OR.
const MOST_ALTERNATIVES: usize = 500;

/// Whether a column's values can be written as literals that match them alone.
pub fn is_listable(column: &SourceColumn) -> bool {
    use Kind::*;
    !matches!(column.kind.kind, Json | Geometry | Vector | Uuid | Inet4 | Inet6 | Unknown)
}

/// Whether a text column holds other bytes than UTF-8.
pub fn needs_converting(column: &SourceColumn) -> bool {
    let is_utf8 = column.kind.charset.as_deref().is_none_or(|charset| charset.starts_with("utf8"));
    column.kind.kind == Kind::Text && !is_utf8 && !column.kind.is_ascii()
}

/// Turns text that is in its column's character set into UTF-8. Only MySQL knows them all.
pub fn convert(reader: &Reader, columns: &[&SourceColumn], keys: &mut [RowKey]) -> Result<()> {
    for (index, column) in columns.iter().enumerate().filter(|(_, column)| needs_converting(column)) {
        let charset = column.kind.charset.as_deref().unwrap_or_default();
        for keys in keys.chunks_mut(1000) {
            let converted = |key: &RowKey| {
                format!("HEX(CONVERT(_{charset} {} USING utf8mb4))", quote::bytes(&key[index]))
            };
            let row =
                crate::row::single(reader.select(&Select::new(keys.iter().map(converted), "FROM DUAL"))?)?;
            for (at, key) in keys.iter_mut().enumerate() {
                key[index] = hex::decode(row.text(at))?;
            }
        }
    }
    Ok(())
}

/// `None` for a value that no literal stands for, such as a zero date.
fn literal(column: &SourceColumn, value: &[u8]) -> Option<String> {
    if let Kind::Binary { .. } = column.kind.kind {
        return Some(quote::bytes(value));
    }
    let text = str::from_utf8(value).ok()?;
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || "-.: ".contains(c));
    let is_date =
        || text.get(..10).is_some_and(|day| day.parse::<NaiveDate>().is_ok() && !day.starts_with("0000"));
    Some(match column.kind.kind {
        Kind::Text | Kind::Enum(_) | Kind::Set => quote::text(text),
        Kind::Float | Kind::Double => format!("{:e}", text.parse::<f64>().ok()?),
        _ if !is_plain => return None,
        Kind::Date => is_date().then(|| format!("DATE'{text}'"))?,
        Kind::DateTime { .. } => is_date().then(|| format!("TIMESTAMP'{text}'"))?,
        Kind::Time { .. } => format!("TIME'{text}'"),
        Kind::Timestamp { .. } => {
            let micros = text.parse::<u64>().ok().filter(|&micros| micros > 0)?;
            format!("{}.{:06}", micros / 1_000_000, micros % 1_000_000)
        }
        _ => text.into(),
    })
}

/// The column among `literals`. A collation would also match other spellings, and so find one row
/// under two keys.
fn among(column: &SourceColumn, literals: &[&str], server: Dialect) -> String {
    let (sql, list) = (&column.sql, literals.join(","));
    match column.kind.kind {
        Kind::Text => {
            format!("{sql} IN ({list}) AND CAST(CONVERT({sql} USING utf8mb4) AS BINARY) IN ({list})")
        }
        // A wall clock names two instants in autumn, so the index only narrows the search.
        Kind::Timestamp { .. } => {
            let margin = if server.is_utc { "INTERVAL 0 HOUR" } else { "INTERVAL 2 HOUR" };
            let around = format!("FROM_UNIXTIME({list}) - {margin} AND FROM_UNIXTIME({list}) + {margin}");
            format!("{sql} BETWEEN {around} AND UNIX_TIMESTAMP({sql}) = {list}")
        }
        _ => format!("{sql} IN ({list})"),
    }
}

/// Conditions that each fit into a statement, and between them match each key's row once.
pub fn batches(columns: &[&SourceColumn], keys: &[RowKey], server: Dialect) -> Option<Vec<Condition>> {
    let row = |key: &RowKey| columns.iter().zip(key).map(|(column, value)| literal(column, value)).collect();
    let rows: Vec<Vec<String>> = keys.iter().map(row).collect::<Option<_>>()?;
    let integers = columns.iter().all(|column| matches!(column.kind.kind, Kind::Integer(_)));
    let alone = matches!(columns, [column] if !matches!(column.kind.kind, Kind::Timestamp { .. }));
    let condition = |rows: &[Vec<String>]| {
        if integers {
            let tuple =
                |parts: Vec<String>| if alone { parts.concat() } else { format!("({})", parts.join(",")) };
            let list = rows.iter().cloned().map(tuple).collect::<Vec<_>>().join(",");
            let listed = |name: fn(&str) -> String| {
                format!("{} IN ({list})", tuple(columns.iter().map(|column| name(&column.name)).collect()))
            };
            return Condition::new(listed(quote::name), Some(listed(crate::schema::clickhouse::quote::name)));
        }
        if alone {
            let list: Vec<&str> = rows.iter().map(|row| row[0].as_str()).collect();
            return Condition::new(among(columns[0], &list, server), None);
        }
        // In a list of tuples MySQL does not convert a literal to its column's character set.
        let alternative = |row: &Vec<String>| {
            let terms = columns.iter().zip(row).map(|(column, literal)| among(column, &[literal], server));
            terms.collect::<Vec<_>>().join(" AND ")
        };
        Condition::new(format!("({})", rows.iter().map(alternative).collect::<Vec<_>>().join(" OR ")), None)
    };
    // Batches run side by side, so they are of one size.
    let wanted = rows.len().div_ceil(if integers || alone { MOST_LISTED } else { MOST_ALTERNATIVES });
    let mut open: Vec<&[Vec<String>]> =
        rows.chunks(rows.len().div_ceil(wanted.max(1)).max(1)).rev().collect();
    let mut batches = Vec::new();
    while let Some(rows) = open.pop() {
        match condition(rows) {
            batch if batch.mysql().len() <= BATCH_BYTES || rows.len() == 1 => batches.push(batch),
            _ => open.extend(rows.chunks(rows.len().div_ceil(2)).rev()),
        }
    }
    Some(batches)
}
