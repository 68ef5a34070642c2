//! The cast rules: for a pair of types, how a value travels, is parsed, and is proved unchanged.
//!
//! A rule sees one value that is not NULL, in its [`Wire`] form. Both routes deliver that form,
//! so they share every rule. A rule's expressions must not throw on any input: a row that does
//! not fit is stopped by the guard, which can then name it.

mod calendar;
mod constant;
pub mod masked;
mod numbers;
mod text;
pub mod wire;

use serde::{Deserialize, Serialize};

use crate::schema::clickhouse::table::ClickhouseServer;
use crate::schema::clickhouse::types::{Base, Integer, TargetType};
use crate::schema::mysql::table::{Dialect, SourceColumn};
use crate::schema::mysql::types::Kind;

pub use constant::constant;
pub use wire::Wire;

/// Stands for the target column in [`Digest::clickhouse`].
pub const STORED: &str = "{stored}";

/// What the config allows to happen to a value that does not fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Lossy {
    Round,
    Clamp,
    Null,
}

impl Lossy {
    /// As the config spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Round => "round",
            Self::Clamp => "clamp",
            Self::Null => "null",
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Servers<'a> {
    pub source: Dialect,
    pub clickhouse: &'a ClickhouseServer,
}

pub struct Pair<'a> {
    pub source: &'a SourceColumn,
    pub target: &'a TargetType,
    pub lossy: Option<Lossy>,
    pub servers: Servers<'a>,
}

/// The same text from both servers exactly when the target holds the source's value.
#[derive(Debug, Clone)]
pub struct Digest {
    pub mysql: String,
    pub clickhouse: String,
    /// Where that text is a whole number, and equal 64 bits mean equal numbers: the number in ClickHouse.
    pub number: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub wire: Wire,
    /// The value for the target.
    pub value: String,
    /// All true when that value is the source's. Empty where the two types prove it.
    pub guards: Vec<String>,
    /// Whether ordinary values of the source type can fail the guards.
    pub narrow: bool,
    /// `None` where MySQL cannot compute what the target should hold.
    pub digest: Option<Digest>,
}

impl Rule {
    fn exact(wire: Wire, value: impl Into<String>) -> Self {
        Self { wire, value: value.into(), guards: Vec::new(), narrow: false, digest: None }
    }

    fn guard(mut self, guard: impl Into<String>) -> Self {
        self.narrow = true;
        self.guard_oddities(guard)
    }

    /// A guard against values that no healthy column holds, such as 31 February.
    fn guard_oddities(mut self, guard: impl Into<String>) -> Self {
        self.guards.push(guard.into());
        self
    }

    fn guard_if(self, needed: bool, guard: impl Into<String>) -> Self {
        if needed { self.guard(guard) } else { self }
    }

    fn digest(mut self, mysql: impl Into<String>, clickhouse: impl Into<String>) -> Self {
        self.digest = Some(Digest { mysql: mysql.into(), clickhouse: clickhouse.into(), number: None });
        self
    }

    /// See [`Digest::number`].
    fn numbered(mut self, mysql: impl Into<String>, clickhouse: String) -> Self {
        self.digest = Some(Digest {
            mysql: mysql.into(),
            clickhouse: format!("toString({clickhouse})"),
            number: Some(clickhouse),
        });
        self
    }
}

/// The rule for a pair, over the value `v`. A pair with no rule is refused, never guessed.
pub fn rule(pair: &Pair, v: &str) -> Option<Rule> {
    if let Some(mask) = pair.source.mask {
        return masked::rule(pair, mask, v);
    }
    let (mut rule, strict) = (by_types(pair, v)?, by_types(&Pair { lossy: None, ..*pair }, v)?);
    let changes_values = match pair.lossy {
        Some(Lossy::Null) => !rule.guards.is_empty(),
        _ => (&rule.value, &rule.guards) != (&strict.value, &strict.guards),
    };
    if changes_values {
        rule.digest = numbers::lossy_digest(pair).or_else(|| calendar::lossy_digest(pair));
    }
    Some(rule)
}

fn by_types(pair: &Pair, v: &str) -> Option<Rule> {
    use Base as To;
    use Kind as From;
    let is_integer = pair.source.kind.integer().is_some();
    let mut rule = match (&pair.source.kind.kind, &pair.target.base) {
        (From::Unknown, _) => return None,
        (_, To::Integer(_) | To::Bool | To::Decimal { .. } | To::Ipv4) if is_integer => {
            numbers::integer(pair, v)?
        }
        (_, To::Float32 | To::Float64) if is_integer => numbers::integer_to_float(pair, v)?,
        (_, To::String | To::FixedString(_) | To::Enum(_)) if is_integer => text::integer(pair, v)?,
        (From::Decimal { .. }, To::Integer(_) | To::Bool | To::Decimal { .. }) => numbers::decimal(pair, v)?,
        (From::Decimal { .. }, To::Float32 | To::Float64) => numbers::decimal_to_float(pair, v)?,
        (From::Float | From::Double, To::Float32 | To::Float64) => numbers::float(pair, v),
        (From::Float | From::Double, To::Integer(Integer { bits: ..=64, .. }) | To::Bool) => {
            numbers::float_to_integer(pair, v)?
        }
        (From::Float | From::Double, To::Integer(_) | To::Decimal { .. }) => {
            numbers::float_to_decimal(pair, v)?
        }
        (From::Float | From::Double, _) => numbers::float_to_text(pair, v)?,
        (
            From::Date | From::DateTime { .. } | From::Timestamp { .. },
            To::Date | To::Date32 | To::DateTime { .. },
        ) => calendar::calendar(pair, v)?,
        (From::Timestamp { .. }, To::String) => calendar::instant_to_text(pair, v),
        (From::Timestamp { .. }, _) => return None,
        (From::Time { .. }, To::Time { .. }) => calendar::time(pair, v)?,
        (From::Set, To::Array(item)) if **item == To::String => text::set(pair, v),
        (From::Vector, To::Array(item)) if matches!(**item, To::Float32 | To::Float64) => {
            text::vector(pair, v)
        }
        (From::Binary { .. }, To::Uuid | To::Ipv4 | To::Ipv6) => text::packed(pair, v)?,
        (From::Uuid, To::Uuid) | (From::Inet4, To::Ipv4) | (From::Inet6, To::Ipv6) => text::native(pair, v),
        (From::Json | From::Text, To::Json) => text::json(pair, v),
        (_, To::String | To::FixedString(_) | To::Enum(_)) => text::kept(pair, v)?,
        (From::Text | From::Enum(_) | From::Set | From::Json | From::Binary { .. }, _) => {
            text::parsed(pair, v)?
        }
        _ => return None,
    };
    rule.guards.extend(wire::exported(pair.source, pair.servers.source, v));
    Some(rule)
}

/// The first and last day that a DateTime64 of this server holds, as `YYYYMMDD`.
pub fn date_range(server: &ClickhouseServer) -> (u32, u32) {
    if server.wide_dates { (10101, 99991231) } else { (19000101, 22991231) }
}
