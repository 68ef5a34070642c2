//! Scopes and tenants. A tenant is text, compared bytewise. This is that one rule, for load, delete and verify.

use std::collections::HashMap;

use anyhow::Result;

use super::table::TablePlan;
use crate::problem::{Problem, nearest_hint};
use crate::row::Row;
use crate::schema::clickhouse::types::Base;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::{SourceColumn, SourceTable};
use crate::schema::mysql::types::Kind;
use crate::schema::{clickhouse, wrapped};
use crate::source::mysql::gateway;

pub const FILL_TENANT_COLUMN: &str = "copy the whole table once, with --add-columns and without --tenant";

/// The rows of one table that a run replaces: those of some tenants, or all.
#[derive(Debug, Clone)]
pub struct Scope {
    /// Empty for the whole table.
    pub tenants: Vec<Tenant>,
    /// The rows to read, the config's `where` included.
    pub source: Condition,
    /// The rows to replace, as a ClickHouse condition.
    pub target: String,
}

#[derive(Debug, Clone)]
pub struct Tenant {
    pub value: String,
    pub column: SourceColumn,
    pub target_column: String,
    target_type: Base,
    /// The tenant as a value of the target column.
    pub literal: String,
    /// The tenant's bytes in the source, and its text in the target.
    pub bytes: Vec<u8>,
    pub stored: Vec<u8>,
}

impl Scope {
    pub fn new(plan: &TablePlan, tenant: Option<&str>) -> Result<Self, Problem> {
        Ok(Self::of(
            plan,
            tenant.map(|value| Tenant::new(plan, value)).into_iter().collect::<Result<_, _>>()?,
        ))
    }

    pub fn of(plan: &TablePlan, tenants: Vec<Tenant>) -> Self {
        let name = |tenant: &Tenant| clickhouse::quote::name(&tenant.target_column);
        let target = match &tenants[..] {
            [] => "1".into(),
            [only] => format!("{} = {}", name(only), only.literal),
            [first, ..] => {
                let listed = tenants.iter().map(|tenant| clickhouse::quote::bytes(&tenant.stored));
                format!("{} IN ({})", name(first), wrapped(listed, "    "))
            }
        };
        Self { source: filter(&tenants).and(&plan.inspected.condition()), target, tenants }
    }

    /// The first tenant. All have the same columns.
    pub fn tenant(&self) -> Option<&Tenant> {
        self.tenants.first()
    }

    pub fn values(&self) -> Vec<String> {
        self.tenants.iter().map(|tenant| tenant.value.clone()).collect()
    }

    /// Selects `aggregates` for each tenant, from `table WHERE ...` in ClickHouse. See [`Self::counts`].
    pub fn per_tenant(&self, aggregates: &str, from: &str) -> String {
        match &self.tenants[..] {
            [first, _, ..] => {
                let column = clickhouse::quote::name(&first.target_column);
                format!("SELECT {}, {aggregates} FROM {from} GROUP BY {column}", first.key_of(&column))
            }
            _ => format!("SELECT '', {aggregates} FROM {from}"),
        }
    }

    /// One number for each tenant, or for the whole table, from rows that start with a [`Tenant::key_of`].
    pub fn counts(&self, rows: &[Row], field: usize) -> Result<Vec<u64>> {
        self.counts_by(rows, field, |tenant| &tenant.stored)
    }

    /// The same for rows that start with other bytes of their tenant, in hex.
    pub fn counts_by(&self, rows: &[Row], field: usize, key: fn(&Tenant) -> &Vec<u8>) -> Result<Vec<u64>> {
        if self.tenants.len() < 2 {
            return Ok(vec![rows.iter().map(|row| row.number::<u64>(field)).sum::<Result<_>>()?]);
        }
        let found = rows.iter().map(|row| Ok((hex::decode(row.text(0))?, row.number(field)?)));
        let found: HashMap<Vec<u8>, u64> = found.collect::<Result<_>>()?;
        Ok(self.tenants.iter().map(|tenant| found.get(key(tenant)).copied().unwrap_or(0)).collect())
    }

    /// Counts the source's rows of each tenant: in MySQL, and over a mounted table.
    pub fn count_in_source(&self, table: &SourceTable) -> (Select, String) {
        let [Tenant { column, .. }, _, ..] = &self.tenants[..] else {
            let Select { columns, rest } = Select::count(table, &self.source);
            return (Select::new(["''", &columns[0]], rest), "'', count()".into());
        };
        // Grouping by the bare column lets MySQL walk its index. A collation would join spellings.
        let (key, group) = match column.kind.kind {
            Kind::Text | Kind::Enum(_) | Kind::Uuid => (bytewise(column), "1"),
            Kind::Binary { .. } => (format!("MIN({})", column.sql), column.sql.as_str()),
            _ => (format!("CAST(MIN({} + 0) AS CHAR)", column.sql), column.sql.as_str()),
        };
        let rest = format!("FROM {}{} GROUP BY {group}", table.for_reading(), self.source.mysql());
        let mounted = format!("hex(toString({})), count()", clickhouse::quote::name(&column.name));
        (Select::new([format!("HEX({key})"), "COUNT(*)".into()], rest), mounted)
    }
}

impl Tenant {
    pub fn new(plan: &TablePlan, value: &str) -> Result<Self, Problem> {
        let column = plan.inspected.tenant_column()?.ok_or_else(|| plan.inspected.no_tenant_column())?;
        if plan.is_masked(column) {
            return Err(Problem::new(
                format!(
                    "{}.{} is masked, so it cannot be the tenant column",
                    plan.source().name,
                    column.name
                ),
                "take `mask` off that column, or copy the whole table",
            ));
        }
        let carrier = plan.carrying(column).ok_or_else(|| {
            Problem::new(
                format!(
                    "{} takes no {} from MySQL, so one tenant's rows cannot be told from another's",
                    plan.target.name, column.name
                ),
                match column.inherited.is_some() && !plan.inspected.options.ignores(&column.name) {
                    true => FILL_TENANT_COLUMN,
                    false => "give the target that column, and do not ignore it",
                },
            )
        })?;
        if carrier.may_turn_others_into(value) {
            return Err(Problem::new(
                format!(
                    "the config lets {}.{} turn other rows into tenant '{value}', and a refresh would delete them",
                    plan.source().name,
                    column.name
                ),
                "take `lossy` or `null_as` off the tenant column, or copy the whole table",
            ));
        }
        let bytes = bytes(&plan.source().name, column, value)?;
        let literal =
            literal(&carrier.target.kind.base, &bytes, matches!(column.kind.kind, Kind::Binary { .. }))
                .ok_or_else(|| {
                    let cause = format!(
                        "tenant '{value}' is no value of {}.{}, which is {}",
                        plan.target.name, carrier.target.name, carrier.target.kind
                    );
                    Problem::new(cause, "check the tenant, or make that column a String")
                })?;
        let stored = match (&carrier.target.kind.base, &column.kind.kind) {
            (Base::Uuid, Kind::Binary { .. }) => uuid(&hex::encode(&bytes)).unwrap_or_default().into_bytes(),
            (Base::Uuid, _) => bytes.to_ascii_lowercase(),
            _ => bytes.clone(),
        };
        let (target_column, target_type) = (carrier.target.name.clone(), carrier.target.kind.base.clone());
        Ok(Self {
            value: value.into(),
            column: column.clone(),
            target_column,
            target_type,
            literal,
            bytes,
            stored,
        })
    }

    /// What gives [`Self::stored`], in hex, for a value of the target's tenant column.
    pub fn key_of(&self, value: &str) -> String {
        match self.target_type {
            Base::String | Base::FixedString(_) => format!("hex({value})"),
            Base::Enum(_) | Base::Uuid | Base::Integer(_) => format!("hex(toString({value}))"),
            _ => format!("hex(toString(toInt256({value})))"),
        }
    }
}

pub fn bytewise(column: &SourceColumn) -> String {
    format!("CAST(CONVERT({} USING utf8mb4) AS BINARY)", column.sql)
}

/// Only one spelling of a number is a tenant: MySQL would take `42abc` and `042` for 42.
fn plain_integer(text: &str, (low, high): (i128, i128)) -> Option<i128> {
    text.parse().ok().filter(|number: &i128| number.to_string() == text && (low..=high).contains(number))
}

/// The bytes that a tenant has in the source's column. Fails if the column cannot hold it.
pub fn bytes(table: &str, column: &SourceColumn, value: &str) -> Result<Vec<u8>, Problem> {
    let no_value = |hint: String| {
        let cause =
            format!("tenant '{value}' is no value of {table}.{}, which is {}", column.name, column.kind);
        Err(Problem::new(cause, hint))
    };
    match (&column.kind.kind, column.kind.range()) {
        (_, Some((low, high))) if plain_integer(value, (low, high)).is_none() => {
            no_value(format!("give a whole number from {low} to {high}, with no leading zeros or spaces"))
        }
        (Kind::Decimal { scale: 0, .. }, _) if plain_integer(value, (i128::MIN, i128::MAX)).is_none() => {
            no_value("give a whole number".into())
        }
        (Kind::Binary { length }, _) => {
            let as_uuid = (*length == Some(16) && value.len() == 36).then(|| value.replace('-', ""));
            let digits = as_uuid.as_deref().or(value.strip_prefix("0x").filter(|_| length.is_some()));
            let bytes = digits.and_then(|digits| hex::decode(digits).ok()).unwrap_or(value.into());
            match length.filter(|&length| length != bytes.len() as u64) {
                Some(length) => no_value(format!(
                    "give exactly {length} bytes: as text, as 0x and hex digits, or as a UUID"
                )),
                None => Ok(bytes),
            }
        }
        // The catalog prints `?` for characters that it cannot show.
        (Kind::Enum(labels), _) if !labels.iter().any(|label| label == value || label.contains('?')) => {
            no_value(nearest_hint(value, labels.iter().map(String::as_str)))
        }
        (Kind::Uuid, _) if uuid(value).as_deref() != Some(value) => {
            no_value("give a UUID in lower case".into())
        }
        (_, Some(_)) | (Kind::Decimal { scale: 0, .. } | Kind::Text | Kind::Enum(_) | Kind::Uuid, _) => {
            Ok(value.into())
        }
        _ => Err(Problem::new(
            format!("{table}.{} is {}, which cannot be a tenant column", column.name, column.kind),
            "choose an integer, text, enum or binary column with --tenant-column",
        )),
    }
}

/// The rows of these tenants in the source, without the config's `where`.
pub fn filter(tenants: &[Tenant]) -> Condition {
    let values: Vec<&[u8]> = tenants.iter().map(|tenant| &tenant.bytes[..]).collect();
    tenants.first().map_or_else(Condition::everything, |first| holding(&first.column, &values))
}

/// The rows whose column holds one of the values from [`bytes`], in a form that can use an index.
pub fn holding(column: &SourceColumn, values: &[&[u8]]) -> Condition {
    if let Some(link) = &column.inherited {
        return link.children_of(&holding(&link.tenant, values));
    }
    let among = |literal: fn(&[u8]) -> String| match values {
        [only] => format!("= {}", literal(only)),
        _ => format!("IN ({})", wrapped(values.iter().copied().map(literal), "      ")),
    };
    let (sql, numbers) = (&column.sql, || among(|digits| String::from_utf8_lossy(digits).into()));
    let mysql = match column.kind.kind {
        Kind::Binary { .. } => format!("{sql} {}", among(quote::bytes)),
        Kind::Text | Kind::Enum(_) | Kind::Uuid => {
            let texts = among(|text| quote::text(&String::from_utf8_lossy(text)));
            format!("{sql} {texts} AND {} {}", bytewise(column), among(quote::bytes))
        }
        _ => format!("{sql} {}", numbers()),
    };
    let mounted = match column.kind.range() {
        Some(_) => format!("{} {}", clickhouse::quote::name(&column.name), numbers()),
        None => gateway::holds_one_of(&column.name, values),
    };
    Condition::new(mysql, (!column.is_expression()).then_some(mounted))
}

fn uuid(text: &str) -> Option<String> {
    let digits = text.replace('-', "").to_lowercase();
    let part = |from: usize, to: usize| digits.get(from..to);
    let whole = hex::decode(&digits).is_ok_and(|bytes| bytes.len() == 16);
    whole.then(|| Some([part(0, 8)?, part(8, 12)?, part(12, 16)?, part(16, 20)?, part(20, 32)?].join("-")))?
}

/// The tenant as a constant that equals the target column on the tenant's rows and on no others.
pub fn literal(target: &Base, bytes: &[u8], is_binary: bool) -> Option<String> {
    let text = str::from_utf8(bytes).ok();
    let number = |range| plain_integer(text?, range);
    Some(match target {
        Base::String => clickhouse::quote::bytes(bytes),
        Base::FixedString(size) if *size == bytes.len() as u64 => clickhouse::quote::bytes(bytes),
        Base::Enum(labels) => {
            clickhouse::quote::text(labels.iter().find(|label| Some(label.as_str()) == text)?)
        }
        Base::Integer(integer) => format!("to{integer}('{}')", number(integer.range())?),
        Base::Bool => number((0, 1))?.to_string(),
        Base::Float32 => number((-1 << f32::MANTISSA_DIGITS, 1 << f32::MANTISSA_DIGITS))?.to_string(),
        Base::Float64 => number((-1 << f64::MANTISSA_DIGITS, 1 << f64::MANTISSA_DIGITS))?.to_string(),
        Base::Decimal { scale, .. } => {
            format!("toDecimal256('{}', {scale})", number((i128::MIN, i128::MAX))?)
        }
        Base::Uuid if is_binary => format!("toUUID('{}')", uuid(&hex::encode(bytes))?),
        Base::Uuid => format!(
            "toUUID('{}')",
            uuid(text?).filter(|uuid| Some(uuid.as_str()) == text.map(str::to_lowercase).as_deref())?
        ),
        _ => return None,
    })
}
