//! Reading rows over MySQL's binary protocol into Native blocks.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytes::Bytes;
use chrono::{Datelike, NaiveDate};
use mysql::prelude::Queryable;
use mysql::{Conn, Value};

use super::direct::classify;
use crate::mask::MaskKey;
use crate::target::native::{Block, Column, Field, LARGE_VALUE};

/// A date and time travels as microseconds since 1970. One that no calendar has travels as this
/// plus its digits, `YYYYMMDDhhmmss`, so this itself is the zero date.
pub const NO_DATE: i64 = i64::MIN + 1;

/// A block is sent once it is this large, which bounds memory whatever the width of a row.
const BLOCK_BYTES: usize = 1 << 20;
/// Or this old, so that a slow source still shows progress.
const BLOCK_AGE: Duration = Duration::from_secs(1);

const TYPE_CHANGED: &str = "a column's type changed in MySQL during the copy";

#[derive(Default)]
pub struct Batch {
    pub rows: u64,
    pub block: Vec<Bytes>,
}

/// Runs `sql` and hands its rows to `send`, at most `block_rows` at a time. The `hashed` fields go as their hashes.
pub fn read(
    conn: &mut Conn,
    sql: &str,
    fields: &[Field],
    hashed: &[(usize, MaskKey)],
    block_rows: u64,
    mut send: impl FnMut(Batch) -> Result<()>,
) -> Result<()> {
    let mut result = conn.exec_iter(sql, ()).map_err(classify)?;
    let outcome = fill(&mut result, fields, hashed, block_rows, &mut send);
    if outcome.is_err() {
        // Dropping it would read the rest of the table. The connection is closed instead.
        std::mem::forget(result);
    }
    outcome
}

fn fill(
    rows: &mut impl Iterator<Item = mysql::Result<mysql::Row>>,
    fields: &[Field],
    hashed: &[(usize, MaskKey)],
    block_rows: u64,
    send: &mut impl FnMut(Batch) -> Result<()>,
) -> Result<()> {
    let mut block = Block::new(fields);
    let (mut bytes, mut started) = (0, Instant::now());
    for row in rows {
        let mut row = row.map_err(classify)?;
        for (index, key) in hashed {
            match row.as_ref(*index) {
                Some(Value::Bytes(clear)) => row.place(*index, key.hash(clear).into()),
                Some(Value::NULL) => {}
                _ => bail!(TYPE_CHANGED),
            }
        }
        for (index, column) in block.columns.iter_mut().enumerate() {
            let size = match row.as_ref(index) {
                Some(Value::Bytes(value)) if value.len() >= LARGE_VALUE => {
                    let value: Vec<u8> = row.take(index).unwrap_or_default();
                    Some(value.len()).filter(|_| column.push_large(value))
                }
                value => value.and_then(|value| push(column, value)),
            };
            let Some(size) = size else {
                bail!(TYPE_CHANGED);
            };
            bytes += size;
        }
        block.rows += 1;
        let stale = block.rows.is_multiple_of(64) && started.elapsed() > BLOCK_AGE;
        if bytes >= BLOCK_BYTES || block.rows >= block_rows || stale {
            send(Batch { rows: block.rows, block: block.take() })?;
            // The receiver is one batch behind. It has let go of a large row once it takes the second after it.
            (0..2).filter(|_| bytes >= LARGE_VALUE).try_for_each(|_| send(Batch::default()))?;
            (bytes, started) = (0, Instant::now());
        }
    }
    if block.rows > 0 {
        send(Batch { rows: block.rows, block: block.take() })?;
    }
    Ok(())
}

/// About how many bytes the value took, or `None` if the column cannot hold it.
#[inline]
fn push(column: &mut Column, value: &Value) -> Option<usize> {
    let held = match *value {
        Value::Bytes(ref bytes) => return column.push_bytes(bytes).then_some(bytes.len() + 1),
        Value::NULL => column.push_null(),
        Value::Int(number) => column.push_integer(number as u64),
        Value::UInt(number) => column.push_integer(number),
        Value::Float(number) => column.push_float(number.into()),
        Value::Double(number) => column.push_float(number),
        Value::Date(year, month, day, hour, minute, second, micros) => {
            column.push_integer(wall_clock(year, [month, day, hour, minute, second], micros) as u64)
        }
        Value::Time(..) => false,
    };
    held.then_some(8)
}

#[inline]
fn wall_clock(year: u16, parts: [u8; 5], micros: u32) -> i64 {
    const DAYS_BEFORE_1970: i64 = 719_163;
    let [month, day, hour, minute, second] = parts.map(i64::from);
    match NaiveDate::from_ymd_opt(year.into(), month as u32, day as u32).filter(|_| year > 0) {
        Some(date) => {
            let days = i64::from(date.num_days_from_ce()) - DAYS_BEFORE_1970;
            (((days * 24 + hour) * 60 + minute) * 60 + second) * 1_000_000 + i64::from(micros)
        }
        None => {
            let digits = parts.iter().fold(i64::from(year), |digits, &part| digits * 100 + i64::from(part));
            // A fraction alone must not pass for the zero date.
            NO_DATE + digits.max(i64::from(micros > 0))
        }
    }
}
