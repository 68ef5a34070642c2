//! Rules for values that travel as text or bytes.

use super::{Pair, Rule, STORED, Wire, calendar, numbers, wire};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::types::Base;
use crate::schema::mysql::types::Kind;

/// The tokens of a JSON text: strings, numbers, literals and brackets.
const JSON_TOKEN: &str = r#""(?:[^"\\]|\\.)*"|[^\s,:\[\]{}"]+|[\[\]{}]"#;

/// The source's text as UTF-8, which is what ClickHouse is sent.
fn unicode(pair: &Pair) -> String {
    let text = wire::text(pair.source, pair.servers.source);
    match pair.source.kind.kind {
        Kind::Date | Kind::DateTime { .. } => format!("NULLIF({text}, '{}')", wire::zero_text(pair.source)),
        Kind::Json => text,
        Kind::Text | Kind::Enum(_) | Kind::Set
            if pair.source.kind.charset.as_deref().is_some_and(|charset| charset.starts_with("utf8")) =>
        {
            text
        }
        Kind::Text | Kind::Enum(_) | Kind::Set if pair.source.kind.is_unicode() => {
            format!("CONVERT({text} USING utf8mb4)")
        }
        _ => text,
    }
}

/// A rule whose target prints as the source's text.
fn same_text(pair: &Pair, rule: Rule) -> Rule {
    let printed = match pair.target.base {
        Base::String => STORED.into(),
        // toString would drop trailing zero bytes.
        Base::FixedString(_) => format!("unhex(hex({STORED}))"),
        Base::Bool => format!("toString(toUInt8({STORED}))"),
        _ => format!("toString({STORED})"),
    };
    rule.digest(unicode(pair), printed)
}

/// Into a type that keeps text as it is.
pub fn kept(pair: &Pair, v: &str) -> Option<Rule> {
    let exact = |value: String| Rule::exact(Wire::Text, value);
    let rule = match (&pair.target.base, &pair.source.kind.kind) {
        (Base::String, _) => exact(v.into()),
        (&Base::FixedString(size), source) => {
            exact(format!("toFixedString(substring({v}, 1, {size}), {size})"))
                .guard_if(*source != Kind::Binary { length: Some(size) }, format!("length({v}) = {size}"))
        }
        (Base::Enum(labels), source) => {
            // By label alone: ClickHouse would take '2' for the second label.
            let known = format!("{v} IN ({})", quote::list(labels));
            let first = quote::text(labels.first()?);
            let mut rule =
                exact(format!("CAST(if({known}, {v}, {first}), {})", quote::text(&pair.target.inner)))
                    .guard(known);
            rule.narrow =
                !matches!(source, Kind::Enum(_)) || !pair.source.kind.labels_beyond(labels).is_empty();
            rule
        }
        _ => return None,
    };
    Some(same_text(pair, rule))
}

pub fn integer(pair: &Pair, v: &str) -> Option<Rule> {
    Some(Rule { wire: Wire::Integer(pair.source.kind.integer()?), ..kept(pair, &format!("toString({v})"))? })
}

/// Text is unchanged when the parsed value prints as the same text, so `007` is no integer.
pub fn parsed(pair: &Pair, v: &str) -> Option<Rule> {
    let exact = |value: String| Rule::exact(Wire::Text, value);
    let rule = match pair.target.base {
        Base::Bool => {
            return Some(same_text(pair, exact(format!("{v} = '1'")).guard(format!("{v} IN ('0', '1')"))));
        }
        Base::Uuid => {
            let rule = exact(format!("toUUIDOrZero({v})"))
                .guard(format!("toString(toUUIDOrZero({v})) = lower({v})"));
            return Some(rule.digest(
                format!("LOWER(CONVERT({} USING utf8mb4))", unicode(pair)),
                format!("toString({STORED})"),
            ));
        }
        Base::Float32 => exact(format!("toFloat32(toFloat64OrZero({v}))")),
        Base::Integer(_) | Base::Float64 | Base::Ipv4 | Base::Ipv6 => {
            exact(format!("to{}OrZero({v})", pair.target.inner))
        }
        Base::Decimal { precision, scale } => return Some(decimal(pair, v, precision, scale)),
        Base::Date | Base::Date32 | Base::DateTime { .. } => {
            return calendar::parsed(pair, v, &unicode(pair));
        }
        _ => return None,
    };
    let returns = format!("toString({}) = {v}", rule.value);
    Some(same_text(pair, rule.guard(returns)))
}

/// A decimal does not count trailing zeros, so `1.50` is unchanged though it prints as `1.5`.
fn decimal(pair: &Pair, v: &str, precision: u8, scale: u8) -> Rule {
    let (value, text) = (format!("{}OrZero({v}, {scale})", numbers::to_decimal(precision)), unicode(pair));
    let trimmed = format!(r"replaceRegexpOne({v}, '([.][0-9]*[1-9])0+$|[.]0+$', '\\1')");
    Rule::exact(Wire::Text, &value)
        .guard(format!("length(extract({v}, '^-?0*([0-9]*)')) <= {}", precision - scale))
        .guard(format!("toString({value}) = {trimmed}"))
        .digest(
            format!("IF(LOCATE('.', {text}), {}, {text})", numbers::trimmed(&text, 1)),
            format!("toString({STORED})"),
        )
}

/// Bytes that are a UUID or an address, taken in order.
pub fn packed(pair: &Pair, v: &str) -> Option<Rule> {
    let fixed = |size: u64| format!("toFixedString(substring({v}, 1, {size}), {size})");
    let (size, value, bytes) = match pair.target.base {
        Base::Uuid => {
            (16, format!("toUUIDOrZero(hex({v}))"), format!("upper(replaceAll(toString({STORED}), '-', ''))"))
        }
        Base::Ipv6 => (16, format!("CAST({}, 'IPv6')", fixed(16)), format!("hex({STORED})")),
        Base::Ipv4 => (
            4,
            format!("toIPv4(reinterpretAsUInt32(reverse({})))", fixed(4)),
            format!("leftPad(hex(toUInt32({STORED})), 8, '0')"),
        ),
        _ => return None,
    };
    let sized = pair.source.kind.kind == Kind::Binary { length: Some(size) };
    let rule = Rule::exact(Wire::Text, value).guard_if(!sized, format!("length({v}) = {size}"));
    Some(rule.digest(format!("HEX({})", pair.source.sql), bytes))
}

/// MariaDB's UUID, INET4 and INET6 into their like.
pub fn native(pair: &Pair, v: &str) -> Rule {
    let parse = format!("to{}", pair.target.inner);
    let rule = Rule::exact(Wire::Text, format!("{parse}OrZero({v})"))
        .guard_oddities(format!("isNotNull({parse}OrNull({v}))"));
    match pair.target.base {
        // The two servers shorten some addresses differently.
        Base::Ipv6 => rule.digest(format!("HEX({})", pair.source.sql), format!("hex({STORED})")),
        _ => same_text(pair, rule),
    }
}

pub fn set(pair: &Pair, v: &str) -> Rule {
    Rule::exact(Wire::Text, format!("if({v} = '', [], splitByChar(',', {v}))"))
        .digest(unicode(pair), format!("arrayStringConcat({STORED}, ',')"))
}

pub fn vector(pair: &Pair, v: &str) -> Rule {
    Rule::exact(
        Wire::Text,
        format!("arrayMap(x -> reinterpretAsFloat32(unhex(x)), extractAll(hex({v}), '.{{8}}'))"),
    )
    .digest(
        format!("HEX(CAST({} AS BINARY))", pair.source.sql),
        format!("arrayStringConcat(arrayMap(x -> hex(reinterpretAsFixedString(toFloat32(x))), {STORED}))"),
    )
}

/// ClickHouse's JSON type drops nulls and empty objects, and rewrites numbers and dates. It also
/// sorts keys, so the two texts are compared as sorted tokens.
pub fn json(pair: &Pair, v: &str) -> Rule {
    let object = format!("if(startsWith(trimLeft({v}), '{{') AND isValidJSON({v}), {v}, '{{}}')");
    let tokens = |text: &str| format!("arraySort(extractAll({text}, {}))", quote::text(JSON_TOKEN));
    let value = format!("CAST({object}, {})", quote::text(&pair.target.inner));
    Rule::exact(Wire::Text, &value).guard(format!(
        "{} = {}",
        tokens(&format!("toString({value})")),
        tokens(v)
    ))
}
