//! An Iceberg table's columns in the form that a mounted MySQL table has: integers as such, and
//! all else as exact text. From there on, a copy treats the two alike.

use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::types::{Base, TargetType};
use crate::schema::mysql::table::SourceColumn;
use crate::schema::mysql::types::SourceType;

/// The source column that stands for a column which ClickHouse describes, and what selects it.
pub fn column(name: &str, described: &TargetType, comment: String) -> (SourceColumn, String) {
    let v = format!("t.{}", quote::name(name));
    let kind = match described.base {
        Base::DateTime { digits: Some(7..), .. } => SourceType::parse("timestamp_ns", None),
        Base::DateTime { digits, zone: Some(_) } => {
            SourceType::parse(&format!("timestamptz({})", digits.unwrap_or(0)), None)
        }
        _ => SourceType::seen_by_clickhouse(described),
    };
    let value = match described.base {
        Base::Bool => format!("toUInt8({v})"),
        Base::Float32 | Base::Float64 => format!("toString(toFloat64({v}))"),
        Base::Decimal { scale: scale @ 1.., .. } => format!("toDecimalString({v}, {scale})"),
        Base::Decimal { .. } | Base::Uuid => format!("toString({v})"),
        // toString would drop trailing zero bytes.
        Base::FixedString(_) => format!("unhex(hex({v}))"),
        Base::Date | Base::Date32 => clock(name, &format!("toInt64({v}) * 86400000000"), 10),
        Base::DateTime { digits: Some(digits @ 1..=6), .. } => {
            clock(name, &format!("toUnixTimestamp64Micro({v})"), 20 + digits)
        }
        _ => v,
    };
    let column = SourceColumn {
        name: name.into(),
        sql: crate::schema::mysql::quote::name(name),
        kind,
        nullable: described.nullable,
        comment,
        mask: None,
        declared: Default::default(),
        inherited: None,
    };
    (column, format!("{value} AS {}", quote::name(name)))
}

/// The first `length` characters of a moment's text in UTC. ClickHouse prints a year beyond its
/// calendar as the nearest one that it has, so the text must come back.
fn clock(name: &str, micros: &str, length: u8) -> String {
    let text = format!("toString(fromUnixTimestamp64Micro({micros}, 'UTC'))");
    let changed =
        format!("ifNull(toUnixTimestamp64Micro(toDateTime64OrZero({text}, 6, 'UTC')) != {micros}, 0)");
    let message = quote::text(&format!("column {name} holds a year that ClickHouse cannot represent"));
    format!("left({text}, {length} + throwIf({changed}, {message}))")
}
