//! A checksum of rows that both servers compute alike, whatever the order and the casts.
//!
//! A row's fields are joined without ambiguity and hashed with SHA-256, and the hashes are
//! summed. A CRC would miss two rows trading values.

use super::cast::{STORED, Wire};
use super::columns::{ColumnPlan, Substitute};
use super::hazards::is_constant;
use super::table::TablePlan;
use crate::schema::{clickhouse, mysql};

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

fn covered(
    plan: &TablePlan,
) -> impl Iterator<Item = (&ColumnPlan, &crate::plan::cast::Digest, Option<String>)> {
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
        let text =
            |(column, digest, substitute): (&ColumnPlan, &crate::plan::cast::Digest, Option<String>)| {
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
            if let Some(constant) = substitute.and_then(|_| constants.next()) {
                text.mysql =
                    format!("IFNULL(CAST({} AS BINARY), {})", text.mysql, mysql::quote::bytes(constant));
            }
            fields.push(Field { name: column.target.name.clone(), encoded: encode(column, &text), text });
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

    pub fn row_hash(&self) -> BothDialects {
        self.hash(0..self.fields.len())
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
        // The text of a number or a time holds no comma.
        (format!("CAST({mysql} AS BINARY)"), clickhouse.clone())
    };
    BothDialects {
        mysql: format!("IFNULL({mysql}, x'4E')"),
        clickhouse: format!("ifNull({clickhouse}, 'N')"),
    }
}
