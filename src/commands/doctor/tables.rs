//! The checks of the selected tables: an index for tenants, and the plan that `copy` would make.

use anyhow::Result;

use super::{Check, Level, Patient, grants, source};
use crate::commands::connect::Session;
use crate::commands::copy;
use crate::commands::planning::{Planned, inspect};
use crate::console::rows;
use crate::parallel;
use crate::plan::copy::{CopyPlan, title};
use crate::plan::hazards;
use crate::plan::job::CopyJob;
use crate::plan::options::Allowed;
use crate::plan::table::Inspected;
use crate::schema::mysql::quote;
use crate::schema::mysql::table::SourceTable;
use crate::source::mysql::binlog;
use crate::source::mysql::binlog::table::Unfollowed;
use crate::source::mysql::endpoint::MysqlEndpoint;

pub fn examine(session: &Session, endpoint: &MysqlEndpoint, patient: &Patient) -> Vec<Check> {
    let mut checks = Vec::new();
    let examined = inspect::tables(session, &patient.job.selection).and_then(|tables| {
        checks.extend(indexes(&tables));
        checks.extend(followed(session, endpoint, &tables, patient.job.jobs)?);
        checks.extend(if patient.plans { plans(session, &patient.job)? } else { Vec::new() });
        Ok(())
    });
    let level = if patient.plans { Level::Failed } else { Level::Warning };
    checks.extend(examined.err().map(|error| Check::of("tables", level, &error)));
    checks
        .into_iter()
        .map(|check| source::with_select_grant(check, Some(&session.reader), endpoint))
        .collect()
}

fn indexes(tables: &[Inspected]) -> Vec<Check> {
    const NAME: &str = "tenant index";
    let (mut checks, mut indexed) = (Vec::new(), 0);
    for table in tables.iter().filter(|table| !table.source.is_view) {
        let source = &table.source;
        match table.tenant_column() {
            Ok(None) if table.options.tenant_column.is_some() && tables.len() == 1 => {
                checks.push(Check::failed(NAME, &table.no_tenant_column().into()).about(&source.name));
            }
            Ok(None) => {}
            Ok(Some(column)) if column.is_expression() => {}
            Ok(Some(column)) if source.index_on(&column.name).is_some() => indexed += 1,
            Ok(Some(column)) => {
                let detail = format!(
                    "no index starts with {}.{}, so a tenant's copy reads the whole table",
                    source.name, column.name
                );
                let fix = format!("ALTER TABLE {} ADD INDEX ({});", source.sql(), quote::name(&column.name));
                let check = Check::new(NAME, Level::Warning, detail).fix(fix).about(&source.name);
                checks.push(Check { column: Some(column.name.clone()), ..check });
            }
            Err(both) => checks.push(Check::of(NAME, Level::Warning, &both.into()).about(&source.name)),
        }
    }
    if checks.is_empty() {
        let detail = format!(
            "tables with a tenant column: {indexed} of {}, none without an index on it",
            tables.len()
        );
        checks.push(Check::ok(NAME, detail));
    }
    checks
}

/// Whether the binlog tells of all that changes these tables. What it lacks itself is another check's.
fn followed(
    session: &Session,
    endpoint: &MysqlEndpoint,
    tables: &[Inspected],
    jobs: usize,
) -> Result<Vec<Check>> {
    const NAME: &str = "sync";
    let Ok(binlog) = binlog::check(&session.reader) else { return Ok(Vec::new()) };
    let by_binlog = |table: &&Inspected| !table.source.is_view && table.options.version_column.is_none();
    let sources: Vec<&SourceTable> = tables.iter().filter(by_binlog).map(|table| &table.source).collect();
    let mut checks = Vec::new();
    for (source, parents) in
        sources.iter().zip(parallel::map(&sources, jobs, |source| binlog.parents(source)))
    {
        let Err(why) = parents? else { continue };
        let detail = format!("{why}, so `sync` makes full copies of {}", source.name);
        let mut check = Check::new(NAME, Level::Warning, detail).about(&source.name);
        if let Unfollowed::Hidden { database, table } = &why {
            // A user who may read only some of the table's columns is not to be given the others.
            let privilege =
                if (database, table) == (&source.database, &source.name) { "SHOW VIEW" } else { "SELECT" };
            let account = source::account(Some(&session.reader), endpoint);
            check =
                check.fix(format!("GRANT {privilege} ON {} TO {account};", quote::table(database, table)));
        }
        checks.push(check);
    }
    if checks.is_empty() {
        checks.push(Check::ok(NAME, "the binlog tells of all changes to these tables; `sync` can follow it"));
    }
    Ok(checks)
}

/// Without `--tenant` the operator may yet mean to copy tenants. So the refusals that guard the
/// rows already in a whole table are only warnings.
fn plans(session: &Session, job: &CopyJob) -> Result<Vec<Check>> {
    let whole = job.selection.tenants.is_empty();
    let allowed = Allowed {
        foreign_rows: whole,
        other_source: whole,
        erased_values: whole,
        shrink: whole,
        ..Allowed::default()
    };
    let lenient = CopyJob { allowed, ..job.clone() };
    let check = |scope: &Planned| {
        let check = match &scope.plan {
            Ok(plan) => planned(session, &lenient, plan),
            Err(error) => Check::failed("plan", error),
        };
        let title = title(&scope.table, scope.tenant.as_deref());
        let detail = if check.detail.starts_with(&title) {
            check.detail
        } else {
            format!("{title}: {}", check.detail)
        };
        Check { detail, ..check }.about(&scope.table)
    };
    Ok(parallel::map(&copy::preview(session, &lenient)?.scopes, job.jobs, check))
}

fn planned(session: &Session, job: &CopyJob, plan: &CopyPlan) -> Check {
    if let Some(lacking) = grants::of_plan(&session.clickhouse, plan) {
        return lacking;
    }
    let count = match copy::count_source(session, job, plan) {
        Ok(count) => count,
        Err(error) => return Check::failed("plan", &error),
    };
    let (table, strict) = (&plan.table, Allowed::default());
    let refusal = hazards::check(table, &plan.scope, &plan.facts, &strict)
        .and_then(|()| hazards::shrink(table, &plan.facts, count, &strict));
    match refusal {
        Err(refusal) => Check::of("plan", Level::Warning, &refusal.into()),
        Ok(()) => {
            let new = if table.creates { "a new " } else { "" };
            let route = plan.route.route.name();
            Check::ok(
                "plan",
                format!("{} into {new}{}, by the {route} route", rows(count), table.target.name),
            )
        }
    }
}
