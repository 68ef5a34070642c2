//! Rules for masked columns. What arrives is a hash in hex, or NULL, whatever the source's type.

use super::{Pair, Rule, STORED, Wire, numbers, wire};
use crate::mask::{HASH_LENGTH, Mask};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::types::Base;
use crate::schema::mysql::table::{Dialect, SourceColumn};
use crate::schema::mysql::types::Kind;

/// What MySQL selects in place of a value that must stay there.
pub const NOTHING: &str = "CAST(NULL AS CHAR)";

/// A hash has no digest: MySQL would need the key. Nor is it cut to fit, since values would then collide.
pub fn rule(pair: &Pair, mask: Mask, v: &str) -> Option<Rule> {
    let exact = |value: String| Rule::exact(Wire::Text, value);
    match (mask, &pair.target.base) {
        (Mask::Hash, Base::String) => Some(exact(v.into())),
        (Mask::Hash, Base::FixedString(HASH_LENGTH)) => {
            Some(exact(format!("toFixedString({v}, {HASH_LENGTH})")))
        }
        (Mask::Hash, _) => None,
        // Every row is NULL, so this value only gives the expression its type.
        (Mask::Null, _) => Some(
            exact(format!("defaultValueOfTypeName({})", quote::text(&pair.target.inner)))
                .digest(NOTHING, format!("toString({STORED})")),
        ),
    }
}

/// Whether equal values of the type have one text.
pub fn is_hashable(kind: &Kind) -> bool {
    !matches!(kind, Kind::Float | Kind::Double | Kind::Geometry | Kind::Vector | Kind::Unknown)
}

/// The text that is hashed. It is the same for equal values of any width, scale or character set.
pub fn hashed_text(column: &SourceColumn, server: Dialect) -> String {
    let text = wire::text(column, server);
    match column.kind.kind {
        Kind::Decimal { scale: digits, .. } | Kind::DateTime { digits } | Kind::Time { digits } => {
            numbers::trimmed(&text, digits)
        }
        Kind::Timestamp { .. } => {
            let utc = format!("'1970-01-01 00:00:00' + INTERVAL {} MICROSECOND", wire::instant(&column.sql));
            numbers::trimmed(&format!("DATE_FORMAT({utc}, '%Y-%m-%d %H:%i:%s.%f')"), 6)
        }
        _ => text,
    }
}
