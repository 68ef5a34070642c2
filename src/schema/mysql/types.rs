//! MySQL column types, as far as casts care about them.

use std::fmt;

use crate::schema::clickhouse::types::{Base, Integer, TargetType};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Kind {
    Integer(Integer),
    Bit(u8),
    Year,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Float,
    Double,
    Date,
    DateTime {
        digits: u8,
    },
    Timestamp {
        digits: u8,
    },
    Time {
        digits: u8,
    },
    Text,
    Enum(Vec<String>),
    Set,
    Json,
    /// `length` is known for BINARY(n) alone.
    Binary {
        length: Option<u64>,
    },
    Geometry,
    Vector,
    /// MariaDB's own types.
    Uuid,
    Inet4,
    Inet6,
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceType {
    pub kind: Kind,
    pub charset: Option<String>,
    /// As the catalog prints it, such as `int(10) unsigned zerofill`.
    pub text: String,
    /// Whether the values come from a view or an expression, and not straight from a table.
    pub computed: bool,
}

impl SourceType {
    pub fn parse(text: &str, charset: Option<&str>) -> Self {
        let name = text.split(['(', ' ']).next().unwrap_or_default().to_lowercase();
        let open = text.split_once('(').and_then(|(_, rest)| rest.rsplit_once(')'));
        let (arguments, attributes) = open.unwrap_or(("", text));
        let number = |index: usize| arguments.split(',').nth(index)?.trim().parse::<u8>().ok();
        let digits = number(0).unwrap_or(0);
        let integer = |bits| Kind::Integer(Integer { bits, signed: !attributes.contains("unsigned") });
        let kind = match name.as_str() {
            "tinyint" => integer(8),
            "smallint" => integer(16),
            "mediumint" => integer(24),
            "int" => integer(32),
            "bigint" => integer(64),
            "bit" => Kind::Bit(digits.max(1)),
            "year" => Kind::Year,
            "decimal" => Kind::Decimal { precision: number(0).unwrap_or(10), scale: number(1).unwrap_or(0) },
            "float" => Kind::Float,
            "double" => Kind::Double,
            "date" => Kind::Date,
            "datetime" => Kind::DateTime { digits },
            "timestamp" | "timestamptz" => Kind::Timestamp { digits },
            "time" => Kind::Time { digits },
            "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => Kind::Text,
            "enum" => Kind::Enum(labels(arguments)),
            "set" => Kind::Set,
            "json" => Kind::Json,
            "binary" => Kind::Binary { length: arguments.parse().ok() },
            "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => Kind::Binary { length: None },
            "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring"
            | "multipolygon" | "geomcollection" | "geometrycollection" => Kind::Geometry,
            "vector" => Kind::Vector,
            "uuid" => Kind::Uuid,
            "inet4" => Kind::Inet4,
            "inet6" => Kind::Inet6,
            _ => Kind::Unknown,
        };
        Self { kind, charset: charset.map(Into::into), text: text.into(), computed: false }
    }

    /// The MySQL type that stands for a column which ClickHouse describes.
    pub fn seen_by_clickhouse(described: &TargetType) -> Self {
        let text = match &described.base {
            Base::Integer(Integer { bits, signed }) if *bits <= 64 => {
                let name = ["tinyint", "smallint", "int", "bigint"][(bits / 8).ilog2() as usize];
                format!("{name}{}", if *signed { "" } else { " unsigned" })
            }
            Base::Bool => "bit(1)".into(),
            Base::Float32 => "float".into(),
            Base::Float64 => "double".into(),
            Base::Decimal { precision, scale } => format!("decimal({precision},{scale})"),
            Base::Date | Base::Date32 => "date".into(),
            Base::DateTime { digits: None, .. } => "timestamp".into(),
            Base::DateTime { digits: Some(digits), .. } => format!("datetime({digits})"),
            Base::String | Base::FixedString(_) | Base::Enum(_) => "longtext".into(),
            Base::Uuid => "uuid".into(),
            _ => described.inner.clone(),
        };
        Self { computed: true, ..Self::parse(&text, None) }
    }

    /// The ClickHouse integer that holds every value of an integer, BIT or YEAR column.
    pub fn integer(&self) -> Option<Integer> {
        let holding = |bits: u16, signed| Integer { bits: bits.next_power_of_two().max(8), signed };
        match self.kind {
            Kind::Integer(Integer { bits, signed }) => Some(holding(bits, signed)),
            Kind::Bit(bits) => Some(holding(bits.into(), false)),
            Kind::Year => Some(holding(16, false)),
            _ => None,
        }
    }

    /// The smallest and largest value of an integer, BIT or YEAR column.
    pub fn range(&self) -> Option<(i128, i128)> {
        match self.kind {
            Kind::Integer(integer) => Some(integer.range()),
            Kind::Bit(bits) => Some(Integer { bits: bits.into(), signed: false }.range()),
            Kind::Year => Some((0, 2155)),
            _ => None,
        }
    }

    pub fn is_flag(&self) -> bool {
        self.text.starts_with("tinyint(1)") || self.kind == Kind::Bit(1)
    }

    /// Whether every character that the column can hold has a place in Unicode.
    pub fn is_unicode(&self) -> bool {
        self.charset.as_ref().is_none_or(|charset| {
            charset.starts_with("utf") || ["latin1", "ucs2"].contains(&charset.as_str())
        })
    }

    /// Such a column travels as its bytes, which also keeps any stray ones above 127.
    pub fn is_ascii(&self) -> bool {
        self.charset.as_deref() == Some("ascii")
    }

    /// The labels of an ENUM that `known` lacks. The catalog prints `?` for a character outside
    /// Unicode's first plane.
    pub fn labels_beyond(&self, known: &[String]) -> Vec<&String> {
        let Kind::Enum(own) = &self.kind else { return Vec::new() };
        let as_printed = |label: &String| label.replace(|c| c > '\u{FFFF}', "?");
        own.iter()
            .filter(|&label| !known.iter().any(|other| other == label || as_printed(other) == *label))
            .collect()
    }

    /// Whether instants begin in 1970 and end within 32 bits of seconds, as Iceberg's do not.
    pub fn is_unix_time(&self) -> bool {
        matches!(self.kind, Kind::Timestamp { .. }) && !self.text.starts_with("timestamptz")
    }

    pub fn is_calendar(&self) -> bool {
        matches!(self.kind, Kind::Date | Kind::DateTime { .. } | Kind::Timestamp { .. })
    }

    /// Whether one value can be longer than a row's 64 KiB.
    pub fn is_large(&self) -> bool {
        matches!(self.kind, Kind::Json | Kind::Geometry | Kind::Vector)
            || self.text.ends_with("text")
            || self.text.ends_with("blob")
    }
}

impl fmt::Display for SourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The labels of `'a','it''s'`, in which the catalog also writes backslash escapes.
fn labels(list: &str) -> Vec<String> {
    let mut labels = Vec::new();
    let mut chars = list.chars().peekable();
    while chars.any(|c| c == '\'') {
        let mut label = String::new();
        while let Some(c) = chars.next() {
            if c == '\'' && chars.next_if_eq(&'\'').is_none() {
                break;
            }
            label.push(c);
        }
        labels.push(crate::schema::clickhouse::quote::unescape(&label));
    }
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_enum_labels() {
        let parsed = SourceType::parse(r"enum('point','a,''b) unsigned','c\\d','')", None);
        let expected = ["point", "a,'b) unsigned", r"c\d", ""].map(String::from);
        assert_eq!(parsed.kind, Kind::Enum(expected.into()));
    }
}
