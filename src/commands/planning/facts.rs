//! Asking both servers what the hazards of a scope depend on, with the same few queries for any number of tenants.

use anyhow::Result;

use crate::console;
use crate::execute::origin;
use crate::plan::hazards::{self, Facts, Strangers};
use crate::plan::rules::Rules;
use crate::plan::scope::{Scope, Tenant};
use crate::plan::table::TablePlan;
use crate::problem::problem;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{TargetColumn, TargetTable, VERSION_COLUMN};
use crate::schema::mysql::select::Condition;
use crate::source::Source;
use crate::target::Target;
use crate::target::connection::Connection;
use crate::target::ledger::{Entry, Outcome, unix_seconds};
use crate::target::survey::Survey;

/// For each share, the facts from ClickHouse and its ledger.
pub fn of_shares(
    source: &dyn Source,
    target: &Target,
    survey: &Survey,
    plan: &TablePlan,
    scope: &Scope,
) -> Result<Vec<Facts>> {
    let (name, history) = (&plan.target.name, &survey.history);
    let mask_keys = if plan.mask_key().is_some() { history.mask_keys(name) } else { Default::default() };
    let recorded = |tenant: Option<&str>| Facts {
        mask_keys: mask_keys.clone(),
        own_rows: if tenant.is_none() { history.own_rows(name) } else { 0 },
        origins: origin::others(source.place(), plan, &history.fillers(name, tenant)),
        earlier_rules: [history, &survey.elsewhere]
            .map(|history| history.rules(name, tenant, &plan.source().name))
            .concat(),
        finished_first_load: history.died_in_first_load(name, tenant),
        escapes_row_policy: survey.has_row_policy(name) && target.work_database == name.database,
        partly_hidden: survey.partly_hidden.contains(name),
        ..Facts::default()
    };
    let mut all: Vec<Facts> = scope.tenants.iter().map(|tenant| recorded(Some(&tenant.value))).collect();
    all.extend(scope.tenants.is_empty().then(|| recorded(None)));
    if let count @ 1.. = unassigned_rows(&target.clickhouse, survey, plan, scope)? {
        all.iter_mut().for_each(|facts| facts.strangers = Some(Strangers::Unassigned(count)));
    }
    // Where this run adds the tenant column, no row belongs to a tenant yet.
    let has_rows = |table: &&TargetTable| {
        (table.total_rows != Some(0) || table.engine.is_replicated())
            && scope.tenant().is_none_or(|tenant| table.column(&tenant.target_column).is_some())
    };
    let Some(existing) = plan.inspected.existing.as_ref().filter(has_rows) else { return Ok(all) };

    let mut earlier: Vec<Rules> = all.iter().flat_map(|facts| facts.earlier_rules.clone()).collect();
    earlier.dedup();
    let resettable = hazards::resettable(plan, &earlier);
    let written: String = resettable.iter().map(|(_, written)| format!(", countIf({written})")).collect();
    let counted = target
        .clickhouse
        .rows(&scope.per_tenant(&format!("count(){written}"), &existing.live(&scope.target)))?;
    all.iter_mut().zip(scope.counts(&counted, 1)?).for_each(|(facts, rows)| facts.old_rows = rows);
    for (at, (column, _)) in resettable.iter().enumerate() {
        let holding = all.iter_mut().zip(scope.counts(&counted, at + 2)?).filter(|(_, count)| *count > 0);
        holding.for_each(|(facts, count)| facts.written_columns.push((column.name.clone(), count)));
    }
    if let Some(whole) = history.last(name, None, Outcome::Ok) {
        let held = all.iter_mut().zip(&scope.tenants).filter(|(facts, _)| facts.old_rows > 0);
        note_strangers(source, &target.clickhouse, plan, whole, held.collect())?;
    }
    Ok(all)
}

/// The rows of a child that were stored without their tenant, and that no tenant's copy would replace.
fn unassigned_rows(clickhouse: &Connection, survey: &Survey, plan: &TablePlan, scope: &Scope) -> Result<u64> {
    let tenant = scope.tenant().filter(|tenant| tenant.column.inherited.is_some() && !plan.creates);
    let Some((tenant, existing)) = tenant.zip(plan.inspected.existing.as_ref()) else { return Ok(0) };
    let Some(column) = existing.column(&tenant.target_column) else {
        return clickhouse.count(&existing.live("1"));
    };
    let whole = survey.history.last(&existing.name, None, Outcome::Ok);
    if whole.is_none_or(|whole| whole.saved().is_some_and(|saved| saved.rules.fills(&column.name))) {
        return Ok(0);
    }
    let name = quote::name(&column.name);
    clickhouse.count(
        &existing.live(&format!("ifNull({name} = defaultValueOfArgumentType({name}), isNull({name}))")),
    )
}

/// Notes the tenants under which the copy of the `whole` table can have put rows that are not theirs.
fn note_strangers(
    source: &dyn Source,
    clickhouse: &Connection,
    plan: &TablePlan,
    whole: &Entry,
    mut shares: Vec<(&mut Facts, &Tenant)>,
) -> Result<()> {
    let Some(&(_, first)) = shares.first() else { return Ok(()) };
    // The rules of 0.1.0 were not recorded, and are taken to be today's.
    let recorded = whole.saved().filter(|saved| saved.format > 0).map(|saved| saved.rules);
    let (rules, name) = (recorded.unwrap_or_else(|| Rules::of(plan, &[])), &first.target_column);
    let strangers = match rules.null_becomes.get(name).zip(plan.target.column(name)) {
        _ if rules.altered.contains(name) => Strangers::Lossy,
        None => return Ok(()),
        Some((stand_in, column)) => {
            if hazards::is_constant(plan, stand_in) {
                let key = first.key_of(&format!("CAST({stand_in}, {})", quote::text(&column.kind.text)));
                let key = clickhouse.row(&format!("SELECT {key}"))?.text(0);
                shares.retain(|(_, tenant)| hex::encode_upper(&tenant.stored) == key);
            }
            let mounted = (!first.column.is_expression())
                .then(|| format!("{} IS NULL", quote::name(&first.column.name)));
            let nulls = Condition::new(format!("{} IS NULL", first.column.sql), mounted)
                .and(&plan.inspected.condition());
            match if shares.is_empty() { 0 } else { source.count(plan.source(), &nulls)? } {
                0 => return Ok(()),
                count => Strangers::Nulls(count),
            }
        }
    };
    shares.into_iter().for_each(|(facts, _)| facts.strangers = Some(strangers));
    Ok(())
}

/// A copy of the whole table must not bring a purged tenant back. One that names the tenant may, and says so.
pub fn check_purged(source: &dyn Source, survey: &Survey, plan: &TablePlan, scope: &Scope) -> Result<()> {
    let name = &plan.target.name;
    let purged: Vec<Tenant> =
        survey.history.purged(name).filter_map(|tenant| Tenant::new(plan, tenant).ok()).collect();
    for tenant in
        purged.iter().filter(|purged| scope.tenants.iter().any(|tenant| tenant.value == purged.value))
    {
        console::warn(&format!("tenant {} was purged from {name}, and is being copied again", tenant.value));
    }
    if purged.is_empty() || !scope.tenants.is_empty() {
        return Ok(());
    }
    let purged = Scope::of(plan, purged);
    match purged
        .tenants
        .iter()
        .zip(source.count_shares(plan.source(), &purged)?)
        .find(|(_, count)| *count > 0)
    {
        Some((tenant, count)) => Err(problem(
            format!(
                "tenant {} was purged from {name}, and the whole table would bring its {} back",
                tenant.value,
                console::rows(count)
            ),
            "delete them in MySQL, or use --all-tenants, which leaves the tenant out; a copy with --tenant ends its purge",
        )),
        None => Ok(()),
    }
}

/// Where several databases fill one table, one that lacks a column which the others have brought has drifted.
pub fn check_drift(survey: &Survey, plan: &TablePlan) -> Result<()> {
    let last = survey
        .history
        .of_table(&plan.target.name)
        .filter(|entry| entry.result == Outcome::Ok)
        .find_map(Entry::saved);
    let is_lacking = |column: &&TargetColumn| {
        last.iter().any(|saved| saved.rules.fills(&column.name))
            && !plan.inspected.options.ignores(&column.name)
    };
    plan.unfilled.iter().find(is_lacking).map_or(Ok(()), |column| {
        Err(problem(
            format!(
                "{}.{} has no column {}, which other copies into {} have filled",
                plan.source().database,
                plan.source().name,
                column.name,
                plan.target.name
            ),
            "migrate that database; or, if the column is gone for good, pass --replace-values",
        ))
    })
}

/// A `_sync_version` above every one there is, and above what a script that counts in seconds last wrote.
pub fn next_version(clickhouse: &Connection, plan: &TablePlan) -> Result<u64> {
    let versioned = plan.inspected.existing.as_ref().filter(|table| table.column(VERSION_COLUMN).is_some());
    let highest = versioned.map(|table| {
        clickhouse.row(&format!("SELECT toUInt64(max({VERSION_COLUMN})) FROM {}", table.name.sql()))
    });
    Ok(highest
        .transpose()?
        .and_then(|row| row.optional::<u64>(0))
        .unwrap_or(0)
        .saturating_add(1)
        .max(unix_seconds()))
}

/// Fails on a `null_as` that the target column would not hold unchanged.
pub fn check_constants(clickhouse: &Connection, plan: &TablePlan) -> Result<()> {
    let (problems, fits): (Vec<_>, Vec<String>) =
        plan.columns.iter().flat_map(|column| column.constants()).unzip();
    if fits.is_empty() {
        return Ok(());
    }
    let row = clickhouse.row(&format!(
        "SELECT {}",
        fits.iter().map(|fits| format!("toUInt8({fits})")).collect::<Vec<_>>().join(", ")
    ))?;
    problems
        .into_iter()
        .enumerate()
        .find(|(index, _)| row.get(*index) != Some("1"))
        .map_or(Ok(()), |(_, problem)| Err(problem.into()))
}
