//! A value that the operator typed, such as `null_as`, held to the same rules as the rows.

use super::wire::Transport;
use super::{Pair, Rule, Servers, rule};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::types::{Base, TargetType};
use crate::schema::mysql::table::SourceColumn;
use crate::schema::mysql::types::SourceType;

/// The rule that brings `text` into the target's type. Its expressions are constants.
pub fn constant(text: &str, target: &TargetType, servers: Servers) -> Option<Rule> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = |part: &str| part.len() <= 35 && part.chars().all(|c| c.is_ascii_digit());
    let is_decimal = text.parse::<f64>().is_ok() && digits(whole.trim_start_matches('-')) && digits(fraction);
    let (kind, text) = match (&target.base, text) {
        (Base::Bool | Base::Integer(_), "true") => ("text".into(), "1"),
        (Base::Bool | Base::Integer(_), "false") => ("text".into(), "0"),
        (Base::Decimal { .. } | Base::Float32 | Base::Float64, _) if is_decimal => {
            (format!("decimal({},{})", whole.len().max(1) + fraction.len(), fraction.len()), text)
        }
        (Base::Date | Base::Date32 | Base::DateTime { .. }, _) if text.len() >= 10 => {
            ("datetime(6)".into(), text)
        }
        (Base::Time { .. }, _) => (format!("time({})", fraction.len().min(6)), text),
        (Base::Array(_), "[]") => {
            (if target.base == Base::Array(Base::String.into()) { "set" } else { "vector" }.into(), "")
        }
        (Base::Array(_), _) => ("set".into(), text),
        _ => ("text".into(), text),
    };
    let source = SourceColumn {
        name: String::new(),
        sql: String::new(),
        kind: SourceType::parse(&kind, None),
        nullable: false,
        comment: String::new(),
        mask: None,
        declared: Default::default(),
        inherited: None,
    };
    let pair = Pair { source: &source, target, lossy: None, servers };
    let literal = quote::text(text);
    rule(&pair, &rule(&pair, &literal)?.wire.decode(&literal, Transport::Statement))
}
