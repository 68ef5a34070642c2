//! ClickHouse column types, as far as casts care about them.

use std::fmt;

use super::syntax::{call, split_once, unquote};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Integer {
    pub bits: u16,
    pub signed: bool,
}

impl Integer {
    /// The smallest and largest value, narrowed to `i128`, which is wider than any MySQL integer.
    pub fn range(self) -> (i128, i128) {
        let magnitude = u32::from(self.bits) - u32::from(self.signed);
        let max = if magnitude >= 127 { i128::MAX } else { (1 << magnitude) - 1 };
        (if self.signed { -max - 1 } else { 0 }, max)
    }

    /// The smallest and largest value in full, as text.
    pub fn bounds(self) -> (String, String) {
        const INT256_MIN: &str =
            "-57896044618658097711785492504343953926634992332820282019728792003956564819968";
        const INT256_MAX: &str =
            "57896044618658097711785492504343953926634992332820282019728792003956564819967";
        const UINT256_MAX: &str =
            "115792089237316195423570985008687907853269984665640564039457584007913129639935";
        let (low, high) = self.range();
        match (self.bits, self.signed) {
            (256, true) => (INT256_MIN.into(), INT256_MAX.into()),
            (256, false) => ("0".into(), UINT256_MAX.into()),
            (128, false) => ("0".into(), u128::MAX.to_string()),
            _ => (low.to_string(), high.to_string()),
        }
    }
}

impl fmt::Display for Integer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}Int{}", if self.signed { "" } else { "U" }, self.bits)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Base {
    Integer(Integer),
    Bool,
    Float32,
    Float64,
    Decimal {
        precision: u8,
        scale: u8,
    },
    String,
    FixedString(u64),
    Enum(Vec<String>),
    Uuid,
    Ipv4,
    Ipv6,
    Date,
    Date32,
    /// `digits` is `None` for the 32-bit DateTime.
    DateTime {
        digits: Option<u8>,
        zone: Option<String>,
    },
    Time {
        digits: u8,
    },
    Json,
    Array(Box<Base>),
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TargetType {
    pub base: Base,
    /// The base type as written, without Nullable or LowCardinality around it.
    pub inner: String,
    pub nullable: bool,
    pub text: String,
}

impl TargetType {
    pub fn parse(text: &str) -> Self {
        let (mut inner, mut nullable) = (text.trim(), false);
        loop {
            match call(inner) {
                ("Nullable", arguments) if arguments.len() == 1 => (inner, nullable) = (arguments[0], true),
                ("LowCardinality" | "SimpleAggregateFunction", arguments) if !arguments.is_empty() => {
                    inner = arguments[arguments.len() - 1];
                }
                _ => break,
            }
        }
        let base = parse_base(inner).unwrap_or(Base::Other);
        Self { base, inner: inner.into(), nullable, text: text.trim().into() }
    }
}

impl fmt::Display for TargetType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

fn parse_base(text: &str) -> Option<Base> {
    let (name, arguments) = call(text);
    let number = |index: usize| arguments.get(index)?.parse::<u8>().ok();
    let zone = |index: usize| arguments.get(index).map(|zone| unquote(zone));
    let decimal = |precision| Some(Base::Decimal { precision, scale: number(0)? });
    Some(match name {
        "Bool" => Base::Bool,
        "Float32" => Base::Float32,
        "Float64" => Base::Float64,
        "Decimal" => Base::Decimal { precision: number(0)?, scale: number(1).unwrap_or(0) },
        "Decimal32" => decimal(9)?,
        "Decimal64" => decimal(18)?,
        "Decimal128" => decimal(38)?,
        "Decimal256" => decimal(76)?,
        "String" => Base::String,
        "FixedString" => Base::FixedString(arguments.first()?.parse().ok()?),
        "Enum" | "Enum8" | "Enum16" => {
            let label = |item: &&str| unquote(split_once(item, "=").map_or(item, |(label, _)| label));
            Base::Enum(arguments.iter().map(label).collect())
        }
        "UUID" => Base::Uuid,
        "IPv4" => Base::Ipv4,
        "IPv6" => Base::Ipv6,
        "Date" => Base::Date,
        "Date32" => Base::Date32,
        "DateTime" => Base::DateTime { digits: None, zone: zone(0) },
        "DateTime64" => Base::DateTime { digits: Some(number(0).unwrap_or(3)), zone: zone(1) },
        "Time" => Base::Time { digits: 0 },
        "Time64" => Base::Time { digits: number(0)? },
        "JSON" => Base::Json,
        "Array" => Base::Array(Box::new(TargetType::parse(arguments.first()?).base)),
        _ => {
            let bits = name.trim_start_matches('U').strip_prefix("Int")?.parse().ok();
            let bits = bits.filter(|bits| [8, 16, 32, 64, 128, 256].contains(bits))?;
            Base::Integer(Integer { bits, signed: !name.starts_with('U') })
        }
    })
}
