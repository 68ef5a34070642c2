//! A tenant is text, compared bytewise. This is that one rule, for load, delete and verify.

use super::table::TablePlan;
use crate::problem::{Problem, nearest_hint};
use crate::schema::clickhouse;
use crate::schema::clickhouse::types::Base;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::SourceColumn;
use crate::schema::mysql::types::Kind;
use crate::source::mysql::gateway;

/// The rows that a run replaces: one tenant's, or all.
#[derive(Debug, Clone)]
pub struct Scope {
    pub tenant: Option<Tenant>,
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
    /// The tenant as a value of the target column.
    pub literal: String,
    /// The tenant's rows alone, without the config's `where`.
    pub filter: Condition,
    /// Finds other spellings that MySQL's collation takes for this tenant.
    pub other_spellings: Option<Select>,
}

impl Scope {
    pub fn new(plan: &TablePlan, tenant: Option<&str>) -> Result<Self, Problem> {
        let Some(value) = tenant else {
            return Ok(Self { tenant: None, source: plan.inspected.condition(), target: "1".into() });
        };
        let tenant = Tenant::new(plan, value)?;
        Ok(Self {
            source: tenant.filter.and(&plan.inspected.condition()),
            target: format!("{} = {}", clickhouse::quote::name(&tenant.target_column), tenant.literal),
            tenant: Some(tenant),
        })
    }

    pub fn tenant_value(&self) -> Option<&str> {
        self.tenant.as_ref().map(|tenant| tenant.value.as_str())
    }
}

impl Tenant {
    fn new(plan: &TablePlan, value: &str) -> Result<Self, Problem> {
        let column = plan.inspected.tenant_column()?.ok_or_else(|| plan.inspected.no_tenant_column())?;
        let carrier = plan.carrying(column).ok_or_else(|| {
            Problem::new(
                format!(
                    "{} takes no {} from MySQL, so one tenant's rows cannot be told from another's",
                    plan.target.name, column.name
                ),
                "give the target that column, and do not ignore it",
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
        let (filter, bytes) = filter(&plan.source().name, column, value)?;
        let literal =
            literal(&carrier.target.kind.base, &bytes, matches!(column.kind.kind, Kind::Binary { .. }))
                .ok_or_else(|| {
                    let cause = format!(
                        "tenant '{value}' is no value of {}.{}, which is {}",
                        plan.target.name, carrier.target.name, carrier.target.kind
                    );
                    Problem::new(cause, "check the tenant, or make that column a String")
                })?;
        let other_spellings = (column.kind.kind == Kind::Text && !plan.source().is_iceberg).then(|| {
            let (text, exact) = (quote::text(value), bytewise(column));
            let rest = format!(
                "FROM {} WHERE {} = {text} AND {exact} <> {} GROUP BY 1 LIMIT 10",
                plan.source().for_reading(),
                column.sql,
                quote::bytes(&bytes)
            );
            Select::new([format!("HEX({exact})")], rest)
        });
        Ok(Self {
            value: value.into(),
            column: column.clone(),
            target_column: carrier.target.name.clone(),
            literal,
            filter,
            other_spellings,
        })
    }
}

fn bytewise(column: &SourceColumn) -> String {
    format!("CAST(CONVERT({} USING utf8mb4) AS BINARY)", column.sql)
}

/// Only one spelling of a number is a tenant: MySQL would take `42abc` and `042` for 42.
fn plain_integer(text: &str, (low, high): (i128, i128)) -> Option<i128> {
    text.parse().ok().filter(|number: &i128| number.to_string() == text && (low..=high).contains(number))
}

/// The tenant's rows in MySQL, in a form that can use an index, and the tenant's bytes.
pub fn filter(table: &str, column: &SourceColumn, value: &str) -> Result<(Condition, Vec<u8>), Problem> {
    let no_value = |hint: String| {
        Problem::new(
            format!("tenant '{value}' is no value of {table}.{}, which is {}", column.name, column.kind),
            hint,
        )
    };
    let (sql, name) = (&column.sql, clickhouse::quote::name(&column.name));
    let mut bytes = value.as_bytes().to_vec();
    let (mysql, mounted) = match (&column.kind.kind, column.kind.range()) {
        (_, Some(range)) => {
            let hint = format!(
                "give a whole number from {} to {}, with no leading zeros or spaces",
                range.0, range.1
            );
            let number = plain_integer(value, range).ok_or_else(|| no_value(hint))?;
            (format!("{sql} = {number}"), format!("{name} = {number}"))
        }
        (&Kind::Decimal { scale: 0, .. }, _) => {
            let number = plain_integer(value, (i128::MIN, i128::MAX))
                .ok_or_else(|| no_value("give a whole number".into()))?;
            (format!("{sql} = {number}"), gateway::holds_one_of(&column.name, &[value]))
        }
        (Kind::Binary { length }, _) => {
            let as_uuid = (*length == Some(16) && value.len() == 36).then(|| value.replace('-', ""));
            let digits = as_uuid.as_deref().or(value.strip_prefix("0x").filter(|_| length.is_some()));
            bytes = digits.and_then(|digits| hex::decode(digits).ok()).unwrap_or(bytes);
            if let Some(length) = length.filter(|&length| length != bytes.len() as u64) {
                return Err(no_value(format!(
                    "give exactly {length} bytes: as text, as 0x and hex digits, or as a UUID"
                )));
            }
            (format!("{sql} = {}", quote::bytes(&bytes)), gateway::holds_one_of(&column.name, &[&bytes]))
        }
        // The catalog prints `?` for characters that it cannot show.
        (Kind::Enum(labels), _) if !labels.iter().any(|label| label == value || label.contains('?')) => {
            return Err(no_value(nearest_hint(value, labels.iter().map(String::as_str))));
        }
        (Kind::Uuid, _) if uuid(value).as_deref() != Some(value) => {
            return Err(no_value("give a UUID in lower case".into()));
        }
        (Kind::Text | Kind::Enum(_) | Kind::Uuid, _) => {
            let mysql =
                format!("{sql} = {} AND {} = {}", quote::text(value), bytewise(column), quote::bytes(&bytes));
            (mysql, gateway::holds_one_of(&column.name, &[value]))
        }
        _ => {
            return Err(Problem::new(
                format!("{table}.{} is {}, which cannot be a tenant column", column.name, column.kind),
                "choose an integer, text, enum or binary column with --tenant-column",
            ));
        }
    };
    Ok((Condition::new(mysql, (!column.is_expression()).then_some(mounted)), bytes))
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
