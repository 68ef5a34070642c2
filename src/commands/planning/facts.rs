//! Asking both servers what the hazards of one scope depend on.

use anyhow::Result;

use crate::commands::connect::Session;
use crate::execute::origin;
use crate::plan::hazards::{self, Facts, Strangers};
use crate::plan::rules::Rules;
use crate::plan::scope::{Scope, Tenant};
use crate::plan::table::TablePlan;
use crate::problem::problem;
use crate::row::single;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::VERSION_COLUMN;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::types::Kind;
use crate::target::ledger::{Entry, History, Outcome};
use crate::target::survey::Survey;

/// The facts from ClickHouse.
pub fn of_target(session: &Session, survey: &Survey, plan: &TablePlan, scope: &Scope) -> Result<Facts> {
    let (name, tenant) = (&plan.target.name, scope.tenant_value());
    let rules = |history: &History| history.rules(name, tenant, &plan.source().name);
    let mut facts = Facts {
        own_rows: survey.history.own_rows(name),
        origins: origin::others(session, plan, &survey.history.fillers(name, tenant)),
        earlier_rules: [rules(&survey.history), rules(&survey.elsewhere)].concat(),
        finished_first_load: survey.history.died_in_first_load(name, tenant),
        escapes_row_policy: survey.has_row_policy(name) && session.work_database() == name.database,
        partly_hidden: survey.partly_hidden.contains(name),
        free_bytes: survey.free_bytes,
        ..Facts::default()
    };
    let Some(existing) = plan
        .inspected
        .existing
        .as_ref()
        .filter(|table| table.total_rows != Some(0) || table.engine.is_replicated())
    else {
        return Ok(facts);
    };
    // Where this run adds the tenant column, no row belongs to the tenant yet.
    if scope.tenant.as_ref().is_some_and(|tenant| existing.column(&tenant.target_column).is_none()) {
        return Ok(facts);
    }
    let resettable = hazards::resettable(plan, &facts.earlier_rules);
    let written: String = resettable.iter().map(|(_, written)| format!(", countIf({written})")).collect();
    let version = match existing.column(VERSION_COLUMN) {
        Some(_) => format!("(SELECT toUInt64(max({VERSION_COLUMN})) FROM {})", name.sql()),
        None => "0".into(),
    };
    let row = session
        .clickhouse
        .row(&format!("SELECT count(), {version}{written} FROM {}", existing.live(&scope.target)))?;
    (facts.old_rows, facts.highest_version) = (row.number(0)?, row.optional(1).unwrap_or(0));
    let counts =
        resettable.iter().enumerate().map(|(at, (column, _))| Ok((column.name.clone(), row.number(at + 2)?)));
    facts.written_columns = counts.collect::<Result<_>>()?;
    facts.written_columns.retain(|(_, count)| *count > 0);
    if let Some((tenant, whole)) = scope.tenant.as_ref().zip(survey.history.last(name, None, Outcome::Ok))
        && facts.old_rows > 0
    {
        facts.strangers = strangers(session, plan, tenant, whole)?;
    }
    Ok(facts)
}

/// Whether the copy of the whole table can have put rows under the tenant that are not the tenant's.
fn strangers(
    session: &Session,
    plan: &TablePlan,
    tenant: &Tenant,
    whole: &Entry,
) -> Result<Option<Strangers>> {
    // The rules of 0.1.0 were not recorded, and are taken to be today's.
    let recorded = whole.saved().filter(|saved| saved.format > 0).map(|saved| saved.rules);
    let rules = recorded.unwrap_or_else(|| Rules::of(plan, &[]));
    if rules.altered.contains(&tenant.target_column) {
        return Ok(Some(Strangers::Lossy));
    }
    let Some((stand_in, column)) =
        rules.null_becomes.get(&tenant.target_column).zip(plan.target.column(&tenant.target_column))
    else {
        return Ok(None);
    };
    let is_other =
        format!("SELECT CAST({stand_in}, {}) != {}", quote::text(&column.kind.text), tenant.literal);
    if hazards::is_constant(plan, stand_in) && session.clickhouse.row(&is_other)?.get(0) == Some("1") {
        return Ok(None);
    }
    let mounted =
        (!tenant.column.is_expression()).then(|| format!("{} IS NULL", quote::name(&tenant.column.name)));
    let nulls = Condition::new(format!("{} IS NULL", tenant.column.sql), mounted);
    let count = session.reader.count(plan.source(), &nulls.and(&plan.inspected.condition()))?;
    Ok((count > 0).then_some(Strangers::Nulls(count)))
}

/// Spellings that MySQL's collation takes for the tenant, and that rows really have.
pub fn other_spellings(session: &Session, plan: &TablePlan, scope: &Scope) -> Result<Vec<String>> {
    let Some((tenant, select)) =
        scope.tenant.as_ref().and_then(|tenant| Some((tenant, tenant.other_spellings.as_ref()?)))
    else {
        return Ok(Vec::new());
    };
    if session.reader.tables_only().is_some() && tenant.column.kind.kind == Kind::Text {
        // The collation is out of reach here, so this looks for letter case and trailing spaces.
        let (column, value) = (quote::name(&tenant.column.name), quote::text(&tenant.value));
        let alike =
            format!("{column} != {value} AND lowerUTF8(trimRight({column})) = lowerUTF8(trimRight({value}))");
        let list = format!("toJSONString(groupUniqArrayIf(10)({column}, {alike}))");
        // Those spellings lie in one range of the index, by MySQL's order and by ClickHouse's.
        let is_plain = tenant.value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let (first, last) = (tenant.value.to_uppercase(), tenant.value.to_lowercase());
        let near = match is_plain {
            true => format!(" WHERE {column} >= '{first}' AND {column} <= '{last}z'"),
            false => String::new(),
        };
        let sql = |mount: &str| format!("SELECT {list} FROM {mount}{near}");
        let row = single(session.reader.with_mounted(plan.source(), sql)?)?;
        return Ok(serde_json::from_str(&row.text(0))?);
    }
    let rows = session.reader.select(select).map_err(|error| {
        match error.to_string().contains("Illegal mix of collations") {
            true => problem(
                format!(
                    "tenant '{}' is no value of {}.{}, whose character set is {}",
                    tenant.value,
                    plan.source().name,
                    tenant.column.name,
                    tenant.column.kind.charset.as_deref().unwrap_or_default()
                ),
                "check the tenant's spelling",
            ),
            false => error,
        }
    })?;
    rows.iter().map(|row| Ok(String::from_utf8_lossy(&hex::decode(row.text(0))?).into_owned())).collect()
}

/// Fails on a `null_as` that the target column would not hold unchanged.
pub fn check_constants(session: &Session, plan: &TablePlan) -> Result<()> {
    let (problems, fits): (Vec<_>, Vec<String>) =
        plan.columns.iter().flat_map(|column| column.constants()).unzip();
    if fits.is_empty() {
        return Ok(());
    }
    let row = session.clickhouse.row(&format!(
        "SELECT {}",
        fits.iter().map(|fits| format!("toUInt8({fits})")).collect::<Vec<_>>().join(", ")
    ))?;
    problems
        .into_iter()
        .enumerate()
        .find(|(index, _)| row.get(*index) != Some("1"))
        .map_or(Ok(()), |(_, problem)| Err(problem.into()))
}
