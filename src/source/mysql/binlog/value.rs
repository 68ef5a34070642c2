//! One field of a row image: how long it is, and its value as a load would export it.

use mysql::consts::ColumnType::{self, *};

use crate::schema::mysql::table::SourceColumn;
use crate::schema::mysql::types::{Kind, SourceType};

/// A column as a table map describes it.
pub struct Stored {
    pub kind: ColumnType,
    pub meta: [u8; 2],
    pub nullable: bool,
}

/// The bytes that so many decimal digits take, up to a whole group of nine.
const DIGIT_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl Stored {
    /// Takes this field off the front of `data`. `None` for a format that we do not know.
    pub fn take<'a>(&self, data: &mut &'a [u8]) -> Option<&'a [u8]> {
        let [first, second] = self.meta.map(usize::from);
        let mut prefixed = |width: usize| Some(little_endian(data.split_off(..width)?) as usize);
        let packed = |digits: usize| digits / 9 * 4 + DIGIT_BYTES[digits % 9];
        let length = match self.kind {
            MYSQL_TYPE_TINY | MYSQL_TYPE_YEAR => 1,
            MYSQL_TYPE_SHORT => 2,
            MYSQL_TYPE_INT24 | MYSQL_TYPE_NEWDATE => 3,
            MYSQL_TYPE_LONG | MYSQL_TYPE_FLOAT => 4,
            MYSQL_TYPE_LONGLONG | MYSQL_TYPE_DOUBLE => 8,
            MYSQL_TYPE_TIME2 => 3 + first.div_ceil(2),
            MYSQL_TYPE_TIMESTAMP2 => 4 + first.div_ceil(2),
            MYSQL_TYPE_DATETIME2 => 5 + first.div_ceil(2),
            MYSQL_TYPE_BIT => second + first.div_ceil(8),
            MYSQL_TYPE_ENUM | MYSQL_TYPE_SET => second,
            MYSQL_TYPE_NEWDECIMAL => packed(first.checked_sub(second)?) + packed(second),
            MYSQL_TYPE_VARCHAR => prefixed(if second == 0 { 1 } else { 2 })?,
            // The high bits of a CHAR's width are hidden, inverted, in its type.
            MYSQL_TYPE_STRING => prefixed(if first & 0x30 == 0x30 { 1 } else { 2 })?,
            MYSQL_TYPE_BLOB | MYSQL_TYPE_GEOMETRY | MYSQL_TYPE_JSON | MYSQL_TYPE_VECTOR => prefixed(first)?,
            MYSQL_TYPE_TYPED_ARRAY => prefixed(4)?,
            _ => return None,
        };
        data.split_off(..length)
    }

    /// Whether the catalog's column would be logged as this one.
    pub fn is(&self, column: &SourceColumn) -> bool {
        let is_same_type = match (&column.kind.kind, self.kind) {
            (Kind::Integer(integer), logged) => matches!(
                (integer.bits, logged),
                (8, MYSQL_TYPE_TINY)
                    | (16, MYSQL_TYPE_SHORT)
                    | (24, MYSQL_TYPE_INT24)
                    | (32, MYSQL_TYPE_LONG)
                    | (64, MYSQL_TYPE_LONGLONG)
            ),
            (&Kind::Decimal { precision, scale }, MYSQL_TYPE_NEWDECIMAL) => self.meta == [precision, scale],
            (Kind::DateTime { digits }, MYSQL_TYPE_DATETIME2)
            | (Kind::Timestamp { digits }, MYSQL_TYPE_TIMESTAMP2)
            | (Kind::Time { digits }, MYSQL_TYPE_TIME2) => self.meta[0] == *digits,
            (Kind::Text | Kind::Binary { .. }, MYSQL_TYPE_BLOB) => column.kind.is_large(),
            (Kind::Text | Kind::Binary { .. }, MYSQL_TYPE_STRING | MYSQL_TYPE_VARCHAR) => {
                !column.kind.is_large()
            }
            (Kind::Bit(_), MYSQL_TYPE_BIT)
            | (Kind::Year, MYSQL_TYPE_YEAR)
            | (Kind::Float, MYSQL_TYPE_FLOAT)
            | (Kind::Double, MYSQL_TYPE_DOUBLE)
            | (Kind::Date, MYSQL_TYPE_NEWDATE)
            | (Kind::Enum(_), MYSQL_TYPE_ENUM)
            | (Kind::Set, MYSQL_TYPE_SET)
            | (Kind::Json, MYSQL_TYPE_JSON)
            | (Kind::Geometry, MYSQL_TYPE_GEOMETRY)
            | (Kind::Vector, MYSQL_TYPE_VECTOR)
            | (Kind::Uuid | Kind::Inet4 | Kind::Inet6, MYSQL_TYPE_STRING)
            | (Kind::Unknown, _) => true,
            _ => false,
        };
        is_same_type && self.nullable == column.nullable
    }

    /// The field as the text of a load's statement, but text stays in its own character set.
    /// `labels` are an ENUM's or a SET's. `None` where the catalog's type is not the logged one.
    pub fn export(&self, field: &[u8], column: &SourceType, labels: &[String]) -> Option<Vec<u8>> {
        let is_string = matches!(self.kind, MYSQL_TYPE_STRING | MYSQL_TYPE_VARCHAR | MYSQL_TYPE_BLOB);
        let (low_first, high_first) = (little_endian(field), big_endian(field));
        let text = match (&column.kind, self.kind) {
            (Kind::Integer(integer), _) if !is_string && usize::from(integer.bits) == 8 * field.len() => {
                let unused = 64 - integer.bits;
                match integer.signed {
                    true => ((low_first << unused) as i64 >> unused).to_string(),
                    false => low_first.to_string(),
                }
            }
            (Kind::Text | Kind::Binary { length: None }, _) if is_string => return Some(field.into()),
            (&Kind::Binary { length: Some(length) }, _) if is_string => {
                return Some(
                    field.iter().copied().chain(std::iter::repeat(0)).take(length as usize).collect(),
                );
            }
            (Kind::Bit(_), MYSQL_TYPE_BIT) => high_first.to_string(),
            (Kind::Year, MYSQL_TYPE_YEAR) => if low_first == 0 { 0 } else { 1900 + low_first }.to_string(),
            (Kind::Float, MYSQL_TYPE_FLOAT) => format!("{:e}", f64::from(f32::from_bits(low_first as u32))),
            (Kind::Double, MYSQL_TYPE_DOUBLE) => format!("{:e}", f64::from_bits(low_first)),
            (Kind::Decimal { .. }, MYSQL_TYPE_NEWDECIMAL) => decimal(field, self.meta)?,
            (Kind::Enum(_), MYSQL_TYPE_ENUM) => match low_first.checked_sub(1) {
                Some(index) => labels.get(index as usize)?.clone(),
                None => String::new(),
            },
            (Kind::Set, MYSQL_TYPE_SET) => {
                let chosen = labels.iter().enumerate().filter(|(bit, _)| low_first >> bit & 1 == 1);
                chosen.map(|(_, label)| label.as_str()).collect::<Vec<_>>().join(",")
            }
            (Kind::Date, MYSQL_TYPE_NEWDATE) => {
                format!("{:04}-{:02}-{:02}", low_first >> 9, low_first >> 5 & 15, low_first & 31)
            }
            (Kind::DateTime { .. }, MYSQL_TYPE_DATETIME2) => {
                let (whole, fraction) = field.split_at(5);
                let (day, time) = (big_endian(whole) >> 17 & 0x3F_FFFF, big_endian(whole) & 0x1_FFFF);
                let clock = self.clock(time, big_endian(fraction));
                format!("{:04}-{:02}-{:02} {clock}", (day >> 5) / 13, (day >> 5) % 13, day & 31)
            }
            (Kind::Timestamp { .. }, MYSQL_TYPE_TIMESTAMP2) => {
                let (seconds, fraction) = field.split_at(4);
                (big_endian(seconds) * 1_000_000 + self.micros(big_endian(fraction))).to_string()
            }
            (Kind::Time { .. }, MYSQL_TYPE_TIME2) => {
                let (signed, fraction_bits) =
                    (high_first as i64 - (1 << (8 * field.len() - 1)), 8 * (field.len() - 3));
                let size = signed.unsigned_abs();
                let clock = self.clock(size >> fraction_bits, size & ((1 << fraction_bits) - 1));
                format!("{}{clock}", if signed < 0 { "-" } else { "" })
            }
            _ => return None,
        };
        Some(text.into_bytes())
    }

    /// Each byte of a fraction holds two digits.
    fn micros(&self, fraction: u64) -> u64 {
        fraction * 100_u64.pow(3_u32.saturating_sub(self.meta[0].div_ceil(2).into()))
    }

    fn clock(&self, time: u64, fraction: u64) -> String {
        let mut text = format!("{:02}:{:02}:{:02}", time >> 12, time >> 6 & 63, time & 63);
        if self.meta[0] > 0 {
            text.extend(format!(".{:06}", self.micros(fraction)).chars().take(1 + usize::from(self.meta[0])));
        }
        text
    }
}

/// Groups of nine digits, from the point outwards. A negative number has every bit inverted.
fn decimal(field: &[u8], [precision, scale]: [u8; 2]) -> Option<String> {
    let negative = field.first()? & 0x80 == 0;
    let mut bytes: Vec<u8> = field.iter().map(|&byte| if negative { !byte } else { byte }).collect();
    bytes[0] ^= 0x80;
    let (whole, scale, mut rest) = (usize::from(precision - scale), usize::from(scale), &bytes[..]);
    let groups = [vec![whole % 9], vec![9; whole / 9 + scale / 9], vec![scale % 9]].concat();
    let mut digits = String::new();
    for width in groups.into_iter().filter(|&width| width > 0) {
        digits += &format!("{:0width$}", big_endian(rest.split_off(..DIGIT_BYTES[width])?));
    }
    let (whole, fraction) = digits.split_at_checked(whole)?;
    let (sign, point) = (if negative { "-" } else { "" }, if scale > 0 { "." } else { "" });
    Some(format!("{sign}{:0>1}{point}{fraction}", whole.trim_start_matches('0')))
}
