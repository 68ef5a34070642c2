//! Rules between integers, decimals and floats.

use super::{Digest, Lossy, Pair, Rule, STORED, Wire, text, wire};
use crate::schema::clickhouse::types::{Base, Integer};
use crate::schema::mysql::types::Kind;

/// The values of a target that counts exactly.
struct Exact {
    low: String,
    high: String,
    scale: u8,
    /// Makes the target's type from a number or from text, before its closing bracket.
    function: String,
    arguments: String,
}

impl Exact {
    fn of(base: &Base) -> Option<Self> {
        let whole = |integer: Integer, function: String| {
            let (low, high) = integer.bounds();
            Self { low, high, scale: 0, function, arguments: String::new() }
        };
        Some(match *base {
            Base::Integer(integer) => whole(integer, format!("to{integer}")),
            Base::Bool => whole(Integer { bits: 1, signed: false }, "toUInt8".into()),
            Base::Ipv4 => whole(Integer { bits: 32, signed: false }, "toUInt32".into()),
            Base::Decimal { precision, scale } => {
                let digits =
                    if precision == scale { "0".into() } else { "9".repeat((precision - scale).into()) };
                let high = if scale == 0 { digits } else { format!("{digits}.{}", "9".repeat(scale.into())) };
                let (function, arguments) = (to_decimal(precision), format!(", {scale}"));
                Self { low: format!("-{high}"), high, scale, function, arguments }
            }
            _ => return None,
        })
    }

    fn make(&self, value: &str) -> String {
        format!("{}({value}{})", self.function, self.arguments)
    }

    /// Gives zero for text that does not fit, which the caller guards against.
    fn parse(&self, text: &str) -> String {
        format!("{}OrZero({text}{})", self.function, self.arguments)
    }

    /// Keeps `rule` within the bounds, given the conditions under which it falls below and above.
    fn bound(&self, pair: &Pair, mut rule: Rule, below: Option<String>, above: Option<String>) -> Rule {
        for (outside, bound) in [(below, &self.low), (above, &self.high)] {
            let Some(outside) = outside else { continue };
            if pair.lossy == Some(Lossy::Clamp) {
                rule.value = format!("if({outside}, {}, {})", self.make(&format!("'{bound}'")), rule.value);
                rule.guards.iter_mut().for_each(|guard| *guard = format!("({outside} OR {guard})"));
            } else {
                rule = rule.guard(format!("NOT ({outside})"));
            }
        }
        rule
    }
}

pub fn to_decimal(precision: u8) -> String {
    let bits =
        [(9, 32), (18, 64), (38, 128)].iter().find(|(most, _)| precision <= *most).map_or(256, |fit| fit.1);
    format!("toDecimal{bits}")
}

fn whole_part(bound: &str) -> &str {
    bound.split('.').next().unwrap_or(bound)
}

fn to_float(base: &Base, value: &str) -> String {
    format!("to{}({value})", if *base == Base::Float32 { "Float32" } else { "Float64" })
}

/// A target that counts exactly, printed as a plain number.
fn printed(base: &Base) -> String {
    match base {
        Base::Bool | Base::Ipv4 => format!("toString(toUInt32({STORED}))"),
        _ => format!("toString({STORED})"),
    }
}

pub fn integer(pair: &Pair, v: &str) -> Option<Rule> {
    let (base, (low, high)) = (&pair.target.base, pair.source.kind.range()?);
    let target = Exact::of(base)?;
    let bound = |text: &str| whole_part(text).parse::<i128>().ok();
    let below = bound(&target.low).filter(|&bound| low < bound).map(|bound| format!("{v} < {bound}"));
    let above = bound(&target.high).filter(|&bound| high > bound).map(|bound| format!("{v} > {bound}"));
    let source = pair.source.kind.integer()?;
    let value = match base {
        Base::Integer(same) if *same == source => v.into(),
        // A decimal throws on overflow, where an integer wraps.
        Base::Decimal { .. } if below.is_some() || above.is_some() => target.parse(&format!("toString({v})")),
        _ => target.make(v),
    };
    let mut rule = target.bound(pair, Rule::exact(Wire::Integer(source), value), below, above);
    // UInt8 is ClickHouse's usual flag, and a negative flag is as odd as 31 February.
    rule.narrow &= !(pair.source.kind.is_flag() && matches!(base, Base::Integer(_)));
    if *base == Base::Ipv4 {
        rule.value = format!("toIPv4({})", rule.value);
    }
    Some(match *base {
        Base::Integer(Integer { bits, signed })
            if bits < 64 && source.bits < 64 || (bits <= 64 && signed == source.signed) =>
        {
            rule.numbered(wire::unpadded(pair.source), STORED.into())
        }
        _ => rule.digest(wire::unpadded(pair.source), printed(base)),
    })
}

pub fn integer_to_float(pair: &Pair, v: &str) -> Option<Rule> {
    let value = to_float(&pair.target.base, v);
    let mantissa =
        if pair.target.base == Base::Float32 { f32::MANTISSA_DIGITS } else { f64::MANTISSA_DIGITS };
    let may_round = pair.source.kind.range()?.1 > 1 << mantissa && pair.lossy != Some(Lossy::Round);
    Some(
        Rule::exact(Wire::Integer(pair.source.kind.integer()?), &value)
            // ClickHouse compares a float with an integer exactly.
            .guard_if(may_round, format!("{value} = {v}"))
            .digest(
                wire::unpadded(pair.source),
                format!("if({STORED} = floor({STORED}), toString(toInt128(toFloat64({STORED}))), '')"),
            ),
    )
}

/// A number of that scale without trailing zeros, as ClickHouse prints it.
pub fn trimmed(number: &str, scale: u8) -> String {
    if scale == 0 {
        number.into()
    } else {
        format!("TRIM(TRAILING '.' FROM TRIM(TRAILING '0' FROM {number}))")
    }
}

/// What MySQL expects in a target that counts exactly, once `lossy` has had its way.
pub fn lossy_digest(pair: &Pair) -> Option<Digest> {
    const MYSQL_MAX_SCALE: u8 = 30;
    let (target, number) = (Exact::of(&pair.target.base)?, wire::unpadded(pair.source));
    let (low, high, kept) = (&target.low, &target.high, target.scale.min(MYSQL_MAX_SCALE));
    let scale = match pair.source.kind.kind {
        Kind::Decimal { scale, .. } => Some(scale),
        _ => pair.source.kind.integer().map(|_| 0),
    };
    let mysql = match (pair.lossy?, scale) {
        (Lossy::Round, Some(_)) => trimmed(&format!("ROUND({number}, {kept})"), kept),
        (Lossy::Clamp, Some(scale)) => format!(
            "CASE WHEN {number} < {low} THEN '{low}' WHEN {number} > {high} THEN '{high}' ELSE {} END",
            trimmed(&number, scale)
        ),
        (Lossy::Null, Some(scale)) => format!(
            "IF({number} BETWEEN {low} AND {high} AND {number} = ROUND({number}, {kept}), {}, NULL)",
            trimmed(&number, scale)
        ),
        _ => return None,
    };
    Some(Digest { mysql, clickhouse: printed(&pair.target.base), number: None })
}

pub fn decimal(pair: &Pair, v: &str) -> Option<Rule> {
    let Kind::Decimal { precision, scale } = pair.source.kind.kind else { return None };
    let rule = decimal_text(pair, v, precision, scale)?;
    Some(rule.digest(trimmed(&wire::unpadded(pair.source), scale), printed(&pair.target.base)))
}

/// From text of at most `precision` digits, `scale` of them behind the point.
fn decimal_text(pair: &Pair, text: &str, precision: u8, scale: u8) -> Option<Rule> {
    let target = Exact::of(&pair.target.base)?;
    // One more digit leaves room for rounding up.
    let number = |text: &str| format!("{}({text}, {scale})", to_decimal(precision.saturating_add(1)));
    let (loses_scale, rounds) = (scale > target.scale, pair.lossy == Some(Lossy::Round));
    let rounded = format!("round({}, {})", number(text), target.scale);
    let kept = if loses_scale && rounds { rounded.clone() } else { number(text) };
    let beyond = |operator: &str, bound: &str| {
        let (whole, fraction) = bound.split_once('.').unwrap_or((bound, ""));
        let digits = whole.trim_start_matches(['-', '0']);
        let all_nines = digits.chars().all(|digit| digit == '9') && bound != "0";
        let reach = usize::from(precision - scale) + usize::from(loses_scale && rounds);
        let passable = digits.len() < reach || (digits.len() == reach && !all_nines);
        let fraction = &fraction[..fraction.len().min(scale.into())];
        let literal =
            if fraction.is_empty() { format!("'{whole}'") } else { format!("'{whole}.{fraction}'") };
        passable.then(|| format!("{kept} {operator} {}", number(&literal)))
    };
    let below =
        beyond("<", &target.low).filter(|_| target.low != "0" || !pair.source.kind.text.contains("unsigned"));
    let above = beyond(">", &target.high);
    let value = match (loses_scale, &below, &above, &pair.target.base) {
        (false, None, None, Base::Decimal { .. }) => target.make(text),
        _ => target.parse(&format!("toString({kept})")),
    };
    let rule = Rule::exact(Wire::Text, value)
        .guard_if(loses_scale && !rounds, format!("{rounded} = {}", number(text)));
    Some(target.bound(pair, rule, below, above))
}

/// A decimal is unchanged when the float's shortest text gives it back.
pub fn decimal_to_float(pair: &Pair, v: &str) -> Option<Rule> {
    let Kind::Decimal { precision, scale } = pair.source.kind.kind else { return None };
    let value = to_float(&pair.target.base, &format!("toFloat64({v})"));
    let digits = if pair.target.base == Base::Float32 { f32::DIGITS } else { f64::DIGITS };
    let back = |float: &str| format!("toDecimal256OrZero(toString({float}), {scale})");
    let guard = match pair.lossy {
        Some(Lossy::Round) => (precision - scale > 38).then(|| format!("isFinite({value})")),
        _ => {
            (u32::from(precision) > digits).then(|| format!("{} = toDecimal256({v}, {scale})", back(&value)))
        }
    };
    let rule = guard.into_iter().fold(Rule::exact(Wire::Text, &value), Rule::guard);
    // Parsing cuts off further digits, which would hide a float that is off by one bit.
    let text = format!("toString({})", back(STORED));
    let whole = format!("{} = {STORED}", to_float(&pair.target.base, &format!("toFloat64({text})")));
    Some(rule.digest(trimmed(&wire::unpadded(pair.source), scale), format!("if({whole}, {text}, '')")))
}

/// Floats compare by their bits, which MySQL shows only inside a geometry. Adding zero makes
/// -0 and 0 one value.
fn bits(pair: &Pair, rule: Rule, stored_as_float64: &str) -> Rule {
    rule.digest(
        format!("RIGHT(POINT(0, {} + 0e0), 8)", pair.source.sql),
        // Unlike a cast, this keeps trailing zero bytes.
        format!("concat(reinterpretAsFixedString({stored_as_float64} + 0), '')"),
    )
}

pub fn float(pair: &Pair, v: &str) -> Rule {
    let value = to_float(&pair.target.base, v);
    let largest = format!("toFloat64('{:e}')", f64::from(f32::MAX));
    let rule = match (pair.source.kind.kind == Kind::Double && pair.target.base == Base::Float32, pair.lossy)
    {
        (false, _) => Rule::exact(Wire::Float, value),
        (true, Some(Lossy::Round)) => Rule::exact(Wire::Float, &value).guard(format!("isFinite({value})")),
        (true, Some(Lossy::Clamp)) => {
            Rule::exact(Wire::Float, format!("toFloat32(least(greatest({v}, -{largest}), {largest}))"))
                .guard(format!("(abs({v}) > {largest} OR toFloat64({value}) = {v})"))
        }
        (true, _) => Rule::exact(Wire::Float, &value).guard(format!("toFloat64({value}) = {v}")),
    };
    bits(pair, rule, &format!("toFloat64({STORED})"))
}

pub fn float_to_integer(pair: &Pair, v: &str) -> Option<Rule> {
    let target = Exact::of(&pair.target.base)?;
    let kept = if pair.lossy == Some(Lossy::Round) { format!("round({v})") } else { v.into() };
    // Both are powers of two, which a float holds exactly.
    let edge = |bound: &str, step: f64| Some(format!("toFloat64('{:e}')", bound.parse::<f64>().ok()? + step));
    let (below, above) =
        (format!("{kept} < {}", edge(&target.low, 0.0)?), format!("{kept} >= {}", edge(&target.high, 1.0)?));
    let value = target.make(&kept);
    let rule = Rule::exact(Wire::Float, &value).guard(format!("toFloat64({value}) = {kept}"));
    Some(bits(pair, target.bound(pair, rule, Some(below), Some(above)), &format!("toFloat64({STORED})")))
}

/// A Float64 in the source column's own width.
fn own(pair: &Pair, float: &str) -> String {
    if pair.source.kind.kind == Kind::Float { format!("toFloat32({float})") } else { float.into() }
}

/// The shortest text that gives the float back: `0.1` for a FLOAT, not `0.10000000149011612`.
fn shortest(pair: &Pair, float: &str) -> String {
    format!("toString({})", own(pair, float))
}

/// The float that the source column would make of a stored decimal or text.
fn reread(pair: &Pair, stored: &str) -> String {
    format!("toFloat64({})", own(pair, &format!("ifNull(toFloat64OrNull(toString({stored})), nan)")))
}

pub fn float_to_text(pair: &Pair, v: &str) -> Option<Rule> {
    let rule = Rule { wire: Wire::Float, ..text::kept(pair, &shortest(pair, v))? };
    Some(bits(pair, rule, &reread(pair, STORED)))
}

/// Through the float's shortest text. Multiplying would turn 4.35 into 4.34, and `toInt128` turns
/// 1e20 into 100000000000000000003.
pub fn float_to_decimal(pair: &Pair, v: &str) -> Option<Rule> {
    const WIDEST: u8 = 75;
    let target = Exact::of(&pair.target.base)?;
    let back = |decimal: &str| reread(pair, decimal);
    // One digit more than the target's decides the rounding.
    let scale = target.scale.min(WIDEST - 2) + 1;
    let (reach, whole_digits) = (usize::from(WIDEST - scale - 1), whole_part(&target.high).len());
    let limit = format!("1e{reach}");
    let text = shortest(pair, &format!("least(greatest({v}, -{limit}), {limit})"));
    let number = format!("toDecimal256OrZero({text}, {scale})");
    let mut rule = decimal_text(pair, &format!("toString({number})"), WIDEST, scale)?;
    let faithful = match pair.lossy {
        Some(Lossy::Round) => format!("abs({v}) < {limit}"),
        Some(Lossy::Clamp) if whole_digits <= reach => {
            format!("(abs({v}) >= 1e{whole_digits} OR {} = {v})", back(&number))
        }
        _ => format!("{} = {v}", back(&number)),
    };
    rule.wire = Wire::Float;
    Some(bits(pair, rule.guard(faithful), &back(STORED)))
}
