//! A checksum of rows that both servers compute alike, whatever the order and the casts.
//!
//! Each field becomes a number of 32 bits. Those of a row are weighed by their place and added, that sum is
//! hashed, and the rows' hashes are summed. The sum is hashed as decimal text, which is not linear in its
//! bits: a CRC of the row itself could miss two rows trading values.
//!
//! Rows are told apart by SHA-256, which is several times as slow.

use super::cast::{Digest, STORED, Wire};
use super::columns::{ColumnPlan, Substitute};
use super::hazards::is_constant;
use super::table::TablePlan;
use super::work_tables::fingerprint;
use crate::schema::{clickhouse, mysql};

/// The largest prime of 32 bits.
const PRIME: u64 = 4_294_967_291;
/// What no value's number is.
const NULL: u64 = 1 << 32;

/// One expression in each dialect, with equal results for equal rows.
#[derive(Debug, Clone)]
pub struct BothDialects {
    pub mysql: String,
    pub clickhouse: String,
}

#[derive(Debug, Clone)]
pub struct Field {
    pub name: String,
    /// The value as text; NULL where the target holds NULL.
    pub text: BothDialects,
    /// That text, delimited so that fields can be joined.
    pub encoded: BothDialects,
    /// A number of 32 bits that depends on all of the value, or [`NULL`].
    number: BothDialects,
}

#[derive(Debug, Clone)]
pub struct Checksum {
    pub fields: Vec<Field>,
    /// Columns left out, because MySQL cannot compute what the target should hold.
    pub uncovered: Vec<String>,
    /// The fields that identify a row. Empty if it has no key among them.
    pub key: Vec<usize>,
    /// The first of them as a number, if it is an integer on both sides.
    pub integer_key: Option<BothDialects>,
}

/// What stands in for a NULL in a column, as an expression that ClickHouse can evaluate alone.
/// `Err` where that differs from row to row.
fn substitute(plan: &TablePlan, column: &ColumnPlan) -> Result<Option<String>, ()> {
    let value = |substitute: &Substitute| match substitute {
        Substitute::Constant { rule, .. } => Ok(Some(rule.value.clone())),
        Substitute::Default(default) if is_constant(plan, default) => Ok(Some(default.clone())),
        Substitute::Default(_) => Err(()),
        Substitute::Null | Substitute::Refuse => Ok(None),
    };
    let values: Vec<_> = column.substitutes().map(value).collect::<Result<_, _>>()?;
    Ok(values.into_iter().flatten().next())
}

fn covered(plan: &TablePlan) -> impl Iterator<Item = (&ColumnPlan, &Digest, Option<String>)> {
    plan.columns
        .iter()
        .filter(|column| column.target.is_stored())
        .filter_map(|column| Some((column, column.rule.digest.as_ref()?, substitute(plan, column).ok()?)))
}

fn as_stored(column: &ColumnPlan, substitute: Option<&str>) -> String {
    let (value, kind) = (column.value(), clickhouse::quote::text(&column.target.kind.text));
    let filled = substitute.map(|other| format!("ifNull({value}, CAST({other}, {kind}))"));
    format!("CAST({}, {kind})", filled.unwrap_or(value))
}

impl Checksum {
    /// Expressions for ClickHouse to evaluate first: the text of each substitute, in hex.
    pub fn constants(plan: &TablePlan) -> Vec<String> {
        let text = |(column, digest, substitute): (&ColumnPlan, &Digest, Option<String>)| {
            let stored =
                format!("CAST({}, {})", substitute?, clickhouse::quote::text(&column.target.kind.inner));
            Some(format!("hex({})", digest.clickhouse.replace(STORED, &stored)))
        };
        covered(plan).filter_map(text).collect()
    }

    /// `constants` are the values of [`Self::constants`].
    pub fn new(plan: &TablePlan, constants: &[Vec<u8>]) -> Self {
        Self::over(plan, constants, |column, _| clickhouse::quote::name(&column.target.name))
    }

    /// The same checksum inside a load, over the values that it is about to store.
    pub fn in_load(plan: &TablePlan, constants: &[Vec<u8>]) -> Self {
        Self::over(plan, constants, as_stored)
    }

    /// For each field, the target's column and what a load would store there.
    pub fn stored_values(plan: &TablePlan) -> Vec<(String, String)> {
        let name = |column: &ColumnPlan| clickhouse::quote::name(&column.target.name);
        covered(plan)
            .map(|(column, _, substitute)| (name(column), as_stored(column, substitute.as_deref())))
            .collect()
    }

    fn over(plan: &TablePlan, constants: &[Vec<u8>], value: fn(&ColumnPlan, Option<&str>) -> String) -> Self {
        let mut constants = constants.iter();
        let mut fields = Vec::new();
        for (column, digest, substitute) in covered(plan) {
            let name = value(column, substitute.as_deref());
            let stored = digest.clickhouse.replace(STORED, &format!("assumeNotNull({name})"));
            let mut text = BothDialects { mysql: digest.mysql.clone(), clickhouse: stored };
            if column.target.kind.nullable {
                text.clickhouse = format!("if(isNull({name}), NULL, {})", text.clickhouse);
            }
            let constant = substitute.and_then(|_| constants.next());
            let number = number(column, digest, &name, constant);
            if let Some(constant) = constant {
                text.mysql =
                    format!("IFNULL(CAST({} AS BINARY), {})", text.mysql, mysql::quote::bytes(constant));
            }
            fields.push(Field {
                name: column.target.name.clone(),
                encoded: encode(column, &text),
                text,
                number,
            });
        }
        let is_field = |column: &&ColumnPlan| fields.iter().any(|field| field.name == column.target.name);
        let uncovered = plan
            .columns
            .iter()
            .filter(|column| !is_field(column))
            .map(|column| column.target.name.clone())
            .chain(plan.unruled.iter().map(|(_, target)| target.name.clone()))
            .collect();
        let key: Option<Vec<&ColumnPlan>> = plan
            .source()
            .key_columns()
            .into_iter()
            .map(|column| plan.carrying(column).filter(is_field))
            .collect();
        let key = key.unwrap_or_default();
        let is_integer = |column: &&&ColumnPlan| {
            column.lossy.is_none()
                && matches!(
                    (column.rule.wire, &column.target.kind.base),
                    (Wire::Integer(_), clickhouse::types::Base::Integer(_))
                )
        };
        let integer_key = key.first().filter(is_integer).map(|column| BothDialects {
            mysql: column.source.sql.clone(),
            clickhouse: clickhouse::quote::name(&column.target.name),
        });
        let key = key
            .iter()
            .filter_map(|column| fields.iter().position(|field| field.name == column.target.name))
            .collect();
        Self { fields, uncovered, key, integer_key }
    }

    /// 64 bits of the hash of some fields, as an unsigned number.
    pub fn hash(&self, fields: impl IntoIterator<Item = usize>) -> BothDialects {
        let (mysql, clickhouse): (Vec<&str>, Vec<&str>) = fields
            .into_iter()
            .map(|at| &self.fields[at].encoded)
            .map(|field| (field.mysql.as_str(), field.clickhouse.as_str()))
            .unzip();
        BothDialects {
            mysql: format!(
                "CAST(CONV(LEFT(SHA2(CONCAT_WS(x'2C', x'', {}), 256), 16), 16, 10) AS UNSIGNED)",
                or_empty(&mysql)
            ),
            clickhouse: format!(
                "reinterpretAsUInt64(reverse(substring(SHA256(concatWithSeparator(',', '', {})), 1, 8)))",
                or_empty(&clickhouse)
            ),
        }
    }

    /// 32 bits of the hash of all fields.
    pub fn row_hash(&self) -> BothDialects {
        // As large as keeps the sum below 2^63, and unrelated, so that small changes of two fields do not cancel.
        let bits = 29 - self.fields.len().next_power_of_two().ilog2();
        let weight = |at: usize| {
            let random = u64::from_str_radix(&fingerprint(&at.to_string()), 16).unwrap_or_default();
            (1 << bits) | (random % (1 << bits)) | 1
        };
        let sum = |side: fn(&BothDialects) -> &String| {
            let terms = self
                .fields
                .iter()
                .enumerate()
                .map(|(at, field)| format!("{} * {}", side(&field.number), weight(at)));
            balanced_sum(&terms.collect::<Vec<_>>())
        };
        BothDialects {
            mysql: format!("CRC32({})", sum(|both| &both.mysql)),
            clickhouse: format!("CRC32(toString({}))", sum(|both| &both.clickhouse)),
        }
    }

    /// The aggregate over all rows.
    pub fn sum(&self) -> BothDialects {
        let row = self.row_hash();
        BothDialects {
            mysql: format!("IFNULL(SUM({}), 0)", row.mysql),
            clickhouse: format!("sum(toUInt128({}))", row.clickhouse),
        }
    }
}

/// Neither server takes a chain of a thousand additions.
fn balanced_sum(terms: &[String]) -> String {
    match terms {
        [] => "0".into(),
        [only] => only.clone(),
        _ => format!(
            "({} + {})",
            balanced_sum(&terms[..terms.len() / 2]),
            balanced_sum(&terms[terms.len() / 2..])
        ),
    }
}

/// `stored` is the target's value, and `constant` the text of what takes the place of a NULL.
fn number(column: &ColumnPlan, digest: &Digest, stored: &str, constant: Option<&Vec<u8>>) -> BothDialects {
    let (mysql, clickhouse) = (&digest.mysql, &digest.clickhouse);
    let in_mysql = |value: &str| match (&digest.number, &column.source.kind.kind) {
        (Some(_), _) => format!("(({value}) | 0) % {PRIME}"),
        // Bytes may end with their own CRC, which gives them all the same one.
        (_, mysql::types::Kind::Binary { .. }) => format!("CRC32(SHA2({value}, 256))"),
        _ => format!("CRC32({value})"),
    };
    let clickhouse = match (&digest.number, &column.source.kind.kind) {
        (Some(number), _) => format!("toUInt64({number}) % {PRIME}"),
        (_, mysql::types::Kind::Binary { .. }) => {
            format!("toUInt64(CRC32(lower(hex(SHA256({clickhouse})))))")
        }
        _ => format!("toUInt64(CRC32({clickhouse}))"),
    };
    let clickhouse = clickhouse.replace(STORED, &format!("assumeNotNull({stored})"));
    let instead = constant.map_or(NULL.to_string(), |text| match digest.number {
        Some(_) => in_mysql(&String::from_utf8_lossy(text)),
        None => in_mysql(&mysql::quote::bytes(text)),
    });
    BothDialects {
        mysql: format!("IFNULL({}, {instead})", in_mysql(mysql)),
        clickhouse: match column.target.kind.nullable {
            true => format!("if(isNull({stored}), {NULL}, {clickhouse})"),
            false => format!("({clickhouse})"),
        },
    }
}

fn or_empty(fields: &[&str]) -> String {
    if fields.is_empty() { "''".into() } else { fields.join(", ") }
}

fn encode(column: &ColumnPlan, text: &BothDialects) -> BothDialects {
    let (mysql, clickhouse) = (&text.mysql, &text.clickhouse);
    let kind = &column.source.kind;
    let (mysql, clickhouse) = if kind.is_large() {
        // CONCAT gives NULL beyond max_allowed_packet.
        (format!("SHA2({mysql}, 256)"), format!("lower(hex(SHA256({clickhouse})))"))
    } else if kind.charset.is_some()
        || column.source.is_expression()
        || matches!(kind.kind, mysql::types::Kind::Binary { .. })
    {
        (
            format!("CONCAT(LENGTH({mysql}), x'3A', CAST({mysql} AS BINARY))"),
            format!("concat(toString(length({clickhouse})), ':', {clickhouse})"),
        )
    } else {
        // The text of a number or a time holds no comma, and a float's bytes are always eight.
        (format!("CAST({mysql} AS BINARY)"), clickhouse.clone())
    };
    BothDialects {
        mysql: format!("IFNULL({mysql}, x'4E')"),
        clickhouse: format!("ifNull({clickhouse}, 'N')"),
    }
}
