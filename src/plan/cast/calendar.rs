//! Rules for dates and times. They compute in microseconds, since ClickHouse's own conversions
//! between its calendar types wrap, clamp and truncate without a word.

use chrono::{NaiveDate, NaiveTime};

use super::wire::{self, ZERO_MOMENT};
use super::{Digest, Lossy, Pair, Rule, STORED, Wire, date_range};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::types::Base;
use crate::schema::mysql::types::{Kind, SourceType};
use crate::source::mysql::rows::NO_DATE;

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
/// Every real date lies above this, and every one that no calendar has lies below.
const REAL: i64 = NO_DATE / 2;

fn midnight(yyyymmdd: u32) -> i64 {
    let date = NaiveDate::from_ymd_opt((yyyymmdd / 10_000) as i32, yyyymmdd / 100 % 100, yyyymmdd % 100);
    date.unwrap_or_default().and_time(NaiveTime::MIN).and_utc().timestamp_micros()
}

/// The microseconds in one step of a type with so many digits of a second.
fn step(digits: u8) -> i64 {
    10_i64.pow(6 - u32::from(digits.min(6)))
}

/// The values of a calendar type, in microseconds.
#[derive(Clone, Copy)]
struct Span {
    first: i64,
    last: i64,
    step: i64,
}

impl Span {
    fn days((first, last): (u32, u32), step: i64) -> Self {
        Self { first: midnight(first), last: midnight(last) + DAY - step, step }
    }

    /// What rounding adds first. A date drops the time of day; a time goes to the nearest step.
    fn half_step(self) -> i64 {
        if self.step == DAY { 0 } else { self.step / 2 }
    }

    fn of_target(pair: &Pair) -> Option<Self> {
        Some(match pair.target.base {
            Base::Date => Self::days((19700101, 21490606), DAY),
            Base::Date32 => Self::days((19000101, 22991231), DAY),
            Base::DateTime { digits: None, .. } => {
                Self { first: 0, last: i64::from(u32::MAX) * SECOND, step: SECOND }
            }

            Base::DateTime { digits: Some(digits), .. } => {
                let known = Self::days(date_range(pair.servers.clickhouse), step(digits));
                // The finer the ticks, the sooner they fill 64 bits: nanoseconds end in 2262.
                let reach = i64::MAX / 10_i64.pow(u32::from(digits.saturating_sub(6)));
                Self { first: known.first.max(-reach), last: known.last.min(reach), ..known }
            }
            _ => return None,
        })
    }

    fn of_source(source: &SourceType) -> Self {
        let all = (10101, 99991231);
        match source.kind {
            Kind::Date => Self::days(all, DAY),
            // MariaDB's reaches 2106.
            Kind::Timestamp { digits } if source.is_unix_time() => {
                Self { first: 0, last: i64::from(u32::MAX) * SECOND, step: step(digits) }
            }
            Kind::DateTime { digits } | Kind::Timestamp { digits } => Self::days(all, step(digits)),
            _ => Self::days(all, 1),
        }
    }
}

/// DATE and DATETIME are wall clocks, which read the same in the target column's zone.
/// TIMESTAMP is an instant.
pub fn calendar(pair: &Pair, v: &str) -> Option<Rule> {
    let rule = moment(pair, v)?;
    if is_instant(pair) {
        return Some(instant_digest(pair, rule, &format!("toDateTime64({STORED}, 6, 'UTC')")));
    }
    // MySQL is the slower at this, so it prints the value as it is, and ClickHouse fits its own text to that.
    let (v, length, stored) = (&pair.source.sql, wire::zero_text(pair.source).len(), padded(pair, STORED));
    let fitted = match printed_length(pair) {
        own if own == length => format!("toString({STORED})"),
        _ => format!(
            "if(endsWith({stored}, '{}'), left({stored}, {length}), {stored})",
            &ZERO_MOMENT[length..]
        ),
    };
    Some(rule.digest(format!("IF({v} + 0e0 = 0, NULL, CAST({v} AS BINARY))"), fitted))
}

/// Text in MySQL's own format is a wall clock too. `unicode` is that text in MySQL.
pub fn parsed(pair: &Pair, v: &str, unicode: &str) -> Option<Rule> {
    let rule = Rule { wire: Wire::Text, ..moment(&Pair { lossy: None, ..*pair }, &wire::clock_of_text(v))? };
    let pad = |text: &str| format!("concat({text}, substring('{ZERO_MOMENT}', length({text}) + 1))");
    let returns = format!("{} = {}", padded(pair, &rule.value), pad(v));
    let rule = rule.guard(format!("(length({v}) IN (10, 19) OR length({v}) > 20)")).guard(returns);
    Some(rule.digest(pad(unicode), padded(pair, STORED)))
}

fn is_instant(pair: &Pair) -> bool {
    matches!(pair.source.kind.kind, Kind::Timestamp { .. })
}

/// How long ClickHouse prints a value of the target's type.
fn printed_length(pair: &Pair) -> usize {
    match pair.target.base {
        Base::DateTime { digits: Some(digits @ 1..), .. } => 20 + usize::from(digits),
        Base::DateTime { .. } => 19,
        _ => 10,
    }
}

/// A value of the target's type as a wall clock with nine digits of a second.
fn padded(pair: &Pair, value: &str) -> String {
    format!("concat(toString({value}), '{}')", &ZERO_MOMENT[printed_length(pair)..])
}

/// The zone in which a wall clock must be read, unless that is UTC.
fn local_zone<'a>(pair: &Pair<'a>) -> Option<&'a str> {
    let Base::DateTime { zone, .. } = &pair.target.base else { return None };
    let zone = zone.as_deref().unwrap_or(&pair.servers.clickhouse.time_zone);
    (!is_instant(pair) && !["UTC", "Etc/UTC"].contains(&zone)).then_some(zone)
}

/// What MySQL expects in a calendar target, once `lossy` has had its way.
pub fn lossy_digest(pair: &Pair) -> Option<Digest> {
    let (target, v) = (Span::of_target(pair).filter(|_| pair.source.kind.is_calendar())?, &pair.source.sql);
    let (micros, stored) = match is_instant(pair) {
        true => (format!("NULLIF({}, 0)", wire::instant(v)), format!("toDateTime64({STORED}, 6, 'UTC')")),
        false => (
            format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {v})"),
            format!("toDateTime64OrZero(toString({STORED}), 6, 'UTC')"),
        ),
    };
    let mysql = match pair.lossy? {
        Lossy::Round => {
            let (raised, step) = (format!("({micros} + {})", target.half_step()), target.step);
            format!("({raised} - MOD(MOD({raised}, {step}) + {step}, {step}))")
        }
        Lossy::Clamp if local_zone(pair).is_none() => {
            format!("LEAST(GREATEST({micros}, {}), {})", target.first, target.last)
        }
        _ => return None,
    };
    Some(Digest { mysql, clickhouse: format!("toString(toUnixTimestamp64Micro({stored}))"), number: None })
}

/// From microseconds `v` to a calendar type.
fn moment(pair: &Pair, v: &str) -> Option<Rule> {
    let (source, target) = (Span::of_source(&pair.source.kind), Span::of_target(pair)?);
    let is_instant = is_instant(pair);
    let mut rule = Rule::exact(if is_instant { Wire::Instant } else { Wire::Clock }, "");
    let (mut micros, mut span) = (v.to_owned(), source);
    if !is_instant {
        rule = rule.guard_oddities(format!("{v} > {REAL}"));
    }
    // As a bare literal a day is unsigned, and the remainder of a time before 1970 comes out wrong.
    let step = format!("toInt64({})", target.step);
    match pair.lossy {
        _ if source.step >= target.step => {}
        Some(Lossy::Round) => {
            let half = target.half_step();
            micros = format!("({v} + {half} - positiveModulo({v} + {half}, {step}))");
            span.last += half;
        }
        // A clamped value need not fit the step.
        Some(Lossy::Clamp) => {
            rule = rule
                .guard(format!("({v} % {step} = 0 OR {v} NOT BETWEEN {} AND {})", target.first, target.last))
        }
        _ => rule = rule.guard(format!("{v} % {step} = 0")),
    }
    if let Some(zone) = local_zone(pair) {
        let (zone, known) = (quote::text(zone), Span::days(date_range(pair.servers.clickhouse), target.step));
        let inside = format!("least(greatest({micros}, {}), {})", known.first, known.last);
        let wall = format!("toString(fromUnixTimestamp64Micro(toInt64({inside}), 'UTC'))");
        let there = format!("toDateTime64OrZero({wall}, 6, {zone})");
        // An hour that daylight saving skips does not come back.
        rule = rule.guard(format!("toString({there}) = {wall}"));
        if pair.lossy != Some(Lossy::Clamp) {
            rule = rule.guard(format!("{inside} = {micros}"));
        }
        micros = format!("toUnixTimestamp64Micro({there})");
        span = Span { first: span.first - DAY, last: span.last + DAY, ..span };
    }
    let wide = (target.first, target.last / DAY) == (source.first, source.last / DAY);
    if (span.first < target.first || span.last > target.last) && !(local_zone(pair).is_some() && wide) {
        match pair.lossy {
            Some(Lossy::Clamp) => {
                micros = format!("least(greatest({micros}, {}), {})", target.first, target.last)
            }
            _ => rule = rule.guard(format!("{micros} BETWEEN {} AND {}", target.first, target.last)),
        }
    }
    let steps = if target.step == 1 { micros } else { format!("intDiv({micros}, {step})") };
    let ticks = match pair.target.base {
        Base::Date => format!("toUInt16({steps})"),
        // The one calendar type that `reinterpret` does not make.
        Base::Date32 => {
            return Some(Rule { value: format!("addDays(toDate32('1970-01-01'), {steps})"), ..rule });
        }
        Base::DateTime { digits: None, .. } => format!("toUInt32({steps})"),
        Base::DateTime { digits: Some(digits @ 7..), .. } => {
            format!("toInt64({steps} * {})", 10_i64.pow(u32::from(digits) - 6))
        }
        _ => format!("toInt64({steps})"),
    };
    rule.value = format!("reinterpret({ticks}, {})", quote::text(&pair.target.inner));
    Some(rule)
}

fn instant_digest(pair: &Pair, rule: Rule, stored: &str) -> Rule {
    rule.numbered(
        format!("NULLIF({}, 0)", wire::instant(&pair.source.sql)),
        format!("toUnixTimestamp64Micro({stored})"),
    )
}

/// An instant is written in UTC.
pub fn instant_to_text(pair: &Pair, v: &str) -> Rule {
    let length = wire::zero_text(pair.source).len();
    let first = Span::of_source(&pair.source.kind).first;
    let value =
        format!("left(toString(fromUnixTimestamp64Micro(toInt64(greatest({v}, {first})), 'UTC')), {length})");
    instant_digest(
        pair,
        Rule::exact(Wire::Instant, value),
        &format!("toDateTime64OrZero({STORED}, 6, 'UTC')"),
    )
}

pub fn time(pair: &Pair, v: &str) -> Option<Rule> {
    let (Kind::Time { digits: from }, Base::Time { digits: to }) =
        (&pair.source.kind.kind, &pair.target.base)
    else {
        return None;
    };
    let padded = |text: &str, digits: u8| format!("concat({text}, '{}')", padding(digits));
    let value = match pair.target.inner.as_str() {
        "Time" => format!("toTimeOrZero(splitByChar('.', {v})[1])"),
        _ => format!("toTime64OrZero({v}, {to})"),
    };
    let returns = format!("{} = {}", padded(&format!("toString({value})"), *to), padded(v, *from));
    let mut rule = Rule::exact(Wire::Text, &value).guard_oddities(returns);
    rule.narrow = from > to;
    Some(rule.digest(
        format!("CONCAT(CAST({} AS CHAR), '{}')", pair.source.sql, padding(*from)),
        padded(&format!("toString({STORED})"), *to),
    ))
}

/// What brings a time with so many digits to nine.
fn padding(digits: u8) -> &'static str {
    &".000000000"[usize::from(digits) + usize::from(digits > 0)..]
}
