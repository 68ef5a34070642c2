//! How a value gets from MySQL to a rule: what MySQL selects, and how ClickHouse reads that.

use chrono::DateTime;

use super::masked;
use crate::mask::Mask;
use crate::schema::clickhouse::types::Integer;
use crate::schema::mysql::table::{Dialect, SourceColumn};
use crate::schema::mysql::types::Kind;
use crate::source::mysql::gateway::is_misquoted;
use crate::source::mysql::rows::NO_DATE;
use crate::target::native::NativeType;

/// Starts the text of a value that MySQL could not export. No UTF-8 text holds this byte.
const UNEXPORTABLE: u8 = 0xFF;

/// A view's column of this type can be an expression over BIT, which MySQL sends as digits in a
/// field that it calls BIT. A cast makes it a number.
const UINT64: Integer = Integer { bits: 64, signed: false };

/// How much of a refused value or key is shown.
pub const SHOWN_BYTES: usize = 80;

/// The longest text of a date and time. Its end pads any shorter one.
pub const ZERO_MOMENT: &str = "0000-00-00 00:00:00.000000000";

/// The form in which a rule sees a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wire {
    Integer(Integer),
    /// Float64, with the source's exact bits.
    Float,
    /// MySQL's own text, or the bytes of a binary column.
    Text,
    /// Int64 microseconds of a wall clock, counted as if it were UTC; see [`NO_DATE`].
    Clock,
    /// Int64 microseconds since 1970, or [`NO_DATE`] for the zero date.
    Instant,
}

/// How rows leave MySQL.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// As text, from our own statement inside `mysql()`.
    Statement,
    /// As text, from a MySQL-engine table: bare columns only.
    Mounted,
    /// Over the binary protocol, through us.
    Binary,
}

impl Wire {
    /// What MySQL selects. ClickHouse's reader of MySQL changes floats and is slow on times and
    /// decimals, so it gets floats as their bytes and the others as text.
    pub fn export(self, column: &SourceColumn, transport: Transport, server: Dialect) -> String {
        let (v, kind) = (&column.sql, &column.kind.kind);
        match (self, transport) {
            // It is hashed as it passes through us. No other transport may carry it.
            (_, Transport::Binary) if column.is_hashed() => masked::hashed_text(column, server),
            _ if column.mask.is_some() => masked::NOTHING.into(),
            (Self::Integer(integer), _) if matches!(kind, Kind::Bit(_) | Kind::Year) || integer == UINT64 => {
                format!("CAST({v} AS UNSIGNED)")
            }
            (Self::Instant, _) if may_be_ambiguous(column, server) => instant_or_mark(v),
            (Self::Instant, _) => instant(v),
            (Self::Integer(_), _) | (Self::Float | Self::Clock, Transport::Binary) => v.clone(),
            (Self::Text, Transport::Binary) if matches!(kind, Kind::Decimal { .. }) => unpadded(column),
            // A point ends with the eight bytes of its y. Printing a float costs MySQL ten times as much.
            (Self::Float, _) => format!("RIGHT(POINT(0, {v}), 8)"),
            (Self::Clock, _) => format!("CAST({v} AS BINARY)"),
            _ => text(column, server),
        }
    }

    /// Why a MySQL-engine table cannot deliver the column exactly, if it cannot.
    pub fn lost_when_mounted(self, column: &SourceColumn, server: Dialect) -> Option<&'static str> {
        let kind = &column.kind;
        Some(match kind.kind {
            _ if column.mask == Some(Mask::Null) => return None,
            _ if column.is_hashed() => "it is hashed",
            _ if column.is_expression() => "it is an expression",
            _ if is_misquoted(&column.name) => "its name holds a backslash or a control character",
            Kind::Float => "MySQL prints a FLOAT with six digits",
            Kind::Double if kind.text.contains('(') || kind.text.contains("zerofill") => {
                "MySQL prints it rounded or padded"
            }
            Kind::Decimal { .. } if kind.text.contains("zerofill") => "MySQL prints it padded",
            Kind::Timestamp { .. } if !server.is_utc => "MySQL's time zone is not UTC",
            Kind::Geometry => "geometries would not arrive as text",
            _ if !kind.is_unicode() && !kind.is_ascii() => "its character set goes beyond Unicode",
            _ => return None,
        })
    }

    pub fn native(self) -> NativeType {
        match self {
            Self::Integer(integer) => NativeType::Integer(integer),
            Self::Float => NativeType::Float64,
            Self::Text => NativeType::String,
            Self::Clock | Self::Instant => NativeType::Integer(Integer { bits: 64, signed: true }),
        }
    }

    /// The type in which the exported column reaches ClickHouse, and a harmless value of it.
    pub fn arrives_as(self, transport: Transport) -> (String, &'static str) {
        match (self, transport) {
            (Self::Integer(integer), _) => (integer.to_string(), "0"),
            (Self::Float, Transport::Binary) => ("Float64".into(), "0"),
            (Self::Clock, Transport::Binary) | (Self::Instant, Transport::Binary | Transport::Statement) => {
                ("Int64".into(), "0")
            }
            _ => ("String".into(), "'0'"),
        }
    }

    /// From the exported value `c`, which is not NULL, to this form.
    pub fn decode(self, c: &str, transport: Transport) -> String {
        match (self, transport) {
            (Self::Float, Transport::Statement) => format!("reinterpretAsFloat64({c})"),
            (Self::Float, Transport::Mounted) => format!("toFloat64({c})"),
            (Self::Clock, Transport::Statement | Transport::Mounted)
            | (Self::Instant, Transport::Mounted) => clock_of_text(c),
            (Self::Instant, _) => format!("if({c} = 0, {NO_DATE}, {c})"),
            _ => c.into(),
        }
    }

    /// A value in this form as a person would write it. `printed` is its `toString`.
    pub fn display(self, printed: &[u8]) -> String {
        let more = if printed.len() >= SHOWN_BYTES { "..." } else { "" };
        let text = match str::from_utf8(printed) {
            // Cut inside a character.
            Err(error) if !more.is_empty() && error.error_len().is_none() => {
                str::from_utf8(&printed[..error.valid_up_to()])
            }
            whole => whole,
        };
        let text = text.ok().filter(|text| !text.contains('\0'));
        match (self, text) {
            (Self::Clock | Self::Instant, Some(micros)) => {
                display_clock(micros.parse().unwrap_or(NO_DATE), self)
            }
            (Self::Text, Some(text)) => format!("'{}'{more}", text.escape_debug()).replace("\\\"", "\""),
            (_, Some(number)) => number.into(),
            (_, None) => format!("x'{}'{more}", hex::encode_upper(printed)),
        }
    }
}

fn display_clock(micros: i64, wire: Wire) -> String {
    match DateTime::from_timestamp_micros(micros) {
        Some(moment) => {
            format!("'{}'{}", moment.naive_utc(), if wire == Wire::Instant { " UTC" } else { "" })
        }
        None => {
            let d = format!("{:014}", micros.saturating_sub(NO_DATE));
            format!("'{}-{}-{} {}:{}:{}'", &d[..4], &d[4..6], &d[6..8], &d[8..10], &d[10..12], &d[12..])
        }
    }
    .replace(" 00:00:00'", "'")
}

/// ClickHouse turns 31 February into March without a word, so the text must come back.
pub fn clock_of_text(c: &str) -> String {
    let parsed = format!("toDateTime64OrZero({c}, 6, 'UTC')");
    let digits =
        format!("toInt64OrZero(left(concat(replaceRegexpAll(left({c}, 19), '[^0-9]', ''), '000000'), 14))");
    let odd = format!("{NO_DATE} + greatest({digits},\n        match({c}, '[1-9]'))");
    format!("if(startsWith(toString({parsed}), {c}),\n      toUnixTimestamp64Micro({parsed}),\n      {odd})")
}

/// Unlike its text, this does not depend on the session's time zone. A DOUBLE is quicker than a
/// DECIMAL, and below 2^32 seconds its two roundings add up to less than half a microsecond.
pub fn instant(v: &str) -> String {
    format!("CAST(UNIX_TIMESTAMP({v}) * 1e6 AS SIGNED)")
}

/// A number without the zeros that ZEROFILL puts before it.
pub fn unpadded(column: &SourceColumn) -> String {
    let bare =
        !column.kind.text.contains("zerofill") && !matches!(column.kind.kind, Kind::Bit(_) | Kind::Year);
    if bare { column.sql.clone() } else { format!("({} + 0)", column.sql) }
}

/// The column as text, or as bytes where it is binary. That is exact for all but floats, which
/// MySQL rounds to six digits or to 22 characters.
pub fn text(column: &SourceColumn, server: Dialect) -> String {
    let v = &column.sql;
    match &column.kind.kind {
        Kind::Geometry => {
            let order = if server.has_axis_order { ", 'axis-order=long-lat'" } else { "" };
            let srid = format!("IF(ST_SRID({v}) = 0, '', CONCAT('SRID=', ST_SRID({v}), ';'))");
            // CONCAT gives NULL for a result beyond max_allowed_packet.
            format!(
                "IFNULL(CAST(CONCAT({srid}, ST_AsText({v}{order})) AS BINARY), IF({v} IS NULL, NULL, x'{UNEXPORTABLE:X}'))"
            )
        }
        Kind::Text | Kind::Enum(_) | Kind::Set if column.kind.is_ascii() => format!("CAST({v} AS BINARY)"),
        Kind::Text | Kind::Enum(_) | Kind::Set if !column.kind.is_unicode() => {
            // A character that Unicode lacks turns into `?` or U+FFFD. The way back alone is no
            // test, since Shift JIS and others have two codes for some characters.
            let (unicode, bytes) = (format!("CONVERT({v} USING utf8mb4)"), format!("CAST({v} AS BINARY)"));
            let charset = column.kind.charset.as_deref().unwrap_or("binary");
            let returns = format!("CAST(CONVERT({unicode} USING {charset}) AS BINARY) = {bytes}");
            let unmarked = format!("REPLACE(REPLACE({unicode}, '?', ''), _utf8mb4 x'EFBFBD', '')");
            let complete = format!("CHAR_LENGTH({unmarked}) = CHAR_LENGTH(REPLACE({v}, '?', ''))");
            // A refusal shows only the start. A hash must tell whole values apart.
            let kept = if column.is_hashed() { bytes } else { format!("LEFT({bytes}, 100)") };
            format!(
                "IF({returns} OR {complete}, CAST({unicode} AS BINARY), CONCAT(x'{UNEXPORTABLE:X}', {kept}))"
            )
        }
        // A view's bare NULL has this type, and ClickHouse would find it of none.
        Kind::Binary { .. } if column.kind.text.ends_with("(0)") => format!("CAST({v} AS BINARY)"),
        // The connection's character set makes these UTF-8.
        Kind::Text | Kind::Enum(_) | Kind::Set | Kind::Json | Kind::Binary { .. } | Kind::Vector => v.clone(),
        _ => format!("CAST({} AS CHAR)", unpadded(column)),
    }
}

fn may_be_unexportable(column: &SourceColumn) -> bool {
    column.kind.kind == Kind::Geometry || !(column.kind.is_unicode() || column.kind.is_ascii())
}

/// Only a table's own TIMESTAMP column keeps the two hours of an autumn overlap apart.
fn may_be_ambiguous(column: &SourceColumn, server: Dialect) -> bool {
    matches!(column.kind.kind, Kind::Timestamp { .. }) && column.kind.computed && !server.is_utc
}

/// The instant, negated where the same wall clock comes again. MySQL takes the earlier one.
fn instant_or_mark(v: &str) -> String {
    let later = |seconds: u32| format!("FROM_UNIXTIME(UNIX_TIMESTAMP({v}) + {seconds})");
    format!("IF({v} IN ({}, {}), -1, 1) * {}", later(1800), later(3600), instant(v))
}

/// True when MySQL could export the value `v`, for the columns where it may not.
pub fn exported(column: &SourceColumn, server: Dialect, v: &str) -> Option<String> {
    if may_be_ambiguous(column, server) {
        return Some(format!("{v} > 0"));
    }
    // As a number: ClickHouse quotes constants in its errors, which must stay valid UTF-8.
    may_be_unexportable(column).then(|| format!("reinterpretAsUInt8({v}) != {UNEXPORTABLE}"))
}

/// The first bytes of a value that has no text, if `printed` stands for one.
pub fn unexported<'a>(column: &SourceColumn, printed: &'a [u8]) -> Option<&'a [u8]> {
    printed.strip_prefix(&[UNEXPORTABLE]).filter(|_| may_be_unexportable(column))
}

/// The earlier of two instants, if `printed` stands for both.
pub fn ambiguous(wire: Wire, printed: &[u8]) -> Option<&[u8]> {
    printed.strip_prefix(b"-").filter(|_| wire == Wire::Instant && printed != NO_DATE.to_string().as_bytes())
}

/// The text of the zero date in a calendar column.
pub fn zero_text(column: &SourceColumn) -> &'static str {
    let length = match column.kind.kind {
        Kind::DateTime { digits } | Kind::Timestamp { digits } => {
            19 + usize::from(digits) + usize::from(digits > 0)
        }
        _ => 10,
    };
    &ZERO_MOMENT[..length]
}
