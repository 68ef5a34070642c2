//! The checks of the selected tables: an index for tenants, and the plan that `copy` would make.

use anyhow::Result;

use super::{Check, Level, Setup, grants, source};
use crate::commands::copy::{self, Preview};
use crate::commands::planning::inspect;
use crate::console::rows;
use crate::parallel;
use crate::plan::copy::Share;
use crate::plan::hazards;
use crate::plan::job::CopyJob;
use crate::plan::options::Allowed;
use crate::plan::table::Inspected;
use crate::schema::mysql::table::{SourceColumn, SourceTable};
use crate::schema::mysql::{link, quote};
use crate::source::mysql::binlog::table::Unfollowed;
use crate::source::mysql::{Mysql, binlog};
use crate::target::Target;
use crate::target::connection::Connection;

pub fn examine(mysql: &Mysql, target: &Target, setup: &Setup) -> Vec<Check> {
    let mut checks = Vec::new();
    let examined = inspect::tables(mysql, target, &setup.job.selection).and_then(|tables| {
        checks.extend(indexes(&tables));
        checks.extend(followed(mysql, &tables, setup.job.jobs)?);
        checks.extend(if setup.plans { plans(mysql, target, &setup.job)? } else { Vec::new() });
        Ok(())
    });
    let level = if setup.plans { Level::Failed } else { Level::Warning };
    checks.extend(examined.err().map(|error| Check::of("tables", level, &error)));
    checks
        .into_iter()
        .map(|check| source::with_select_grant(check, Some(&mysql.reader), &mysql.endpoint))
        .collect()
}

fn indexes(tables: &[Inspected]) -> Vec<Check> {
    const NAME: &str = "tenant index";
    let (mut checks, mut indexed) = (Vec::new(), 0);
    for table in tables.iter().filter(|table| !table.source.is_view && !table.options.shared) {
        let source = &table.source;
        match table.tenant_column() {
            Ok(None) if table.options.tenant_column.is_some() && tables.len() == 1 => {
                checks.push(Check::failed(NAME, &table.no_tenant_column().into()).about(&source.name));
            }
            Ok(None) => {}
            Ok(Some(column)) if column.is_expression() && column.inherited.is_none() => {}
            Ok(Some(column)) => {
                // A child is reached by each `via` on the way, from the tenant column of its last parent.
                let root = table.links().last().map_or(column, |link| &link.tenant);
                let looked_up = table.links().map(|link| &link.via[..]).chain([std::slice::from_ref(root)]);
                let lacks_index = |(table, columns): &(&SourceTable, &[SourceColumn])| {
                    columns
                        .iter()
                        .all(|column| !column.is_expression() && table.index_on(&column.name).is_none())
                };
                let Some((lacking, columns)) = table.tables_read().zip(looked_up).find(lacks_index) else {
                    indexed += 1;
                    continue;
                };
                let detail = format!(
                    "no index starts with {}.{}, so a tenant's copy reads the whole table",
                    lacking.name, columns[0].name
                );
                let fix = format!("ALTER TABLE {} ADD INDEX ({});", lacking.sql(), link::list(columns));
                if checks.iter().all(|check: &Check| check.detail != detail) {
                    let check = Check::new(NAME, Level::Warning, detail).fix(fix).about(&lacking.name);
                    checks.push(Check { column: Some(columns[0].name.clone()), ..check });
                }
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
fn followed(mysql: &Mysql, tables: &[Inspected], jobs: usize) -> Result<Vec<Check>> {
    const NAME: &str = "sync";
    let Ok(binlog) = binlog::check(&mysql.reader) else { return Ok(Vec::new()) };
    let by_binlog = |table: &&Inspected| !table.source.is_view && table.options.version_column.is_none();
    let sources: Vec<&SourceTable> = tables.iter().filter(by_binlog).map(|table| &table.source).collect();
    let mut checks = Vec::new();
    for (source, parents) in
        sources.iter().zip(parallel::map(&sources, jobs, |source| binlog.parents(source)))
    {
        let Err(error) = parents else { continue };
        let why = error.downcast::<Unfollowed>()?;
        let detail = format!("{why}, so `sync` makes full copies of {}", source.name);
        let mut check = Check::new(NAME, Level::Warning, detail).about(&source.name);
        if let Unfollowed::Hidden { database, table } = &why {
            // A user who may read only some of the table's columns is not to be given the others.
            let privilege =
                if (database, table) == (&source.database, &source.name) { "SHOW VIEW" } else { "SELECT" };
            let account = source::account(Some(&mysql.reader), &mysql.endpoint);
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
fn plans(mysql: &Mysql, target: &Target, job: &CopyJob) -> Result<Vec<Check>> {
    let whole = job.selection.tenants.is_empty();
    let allowed = Allowed {
        foreign_rows: whole,
        other_source: whole,
        erased_values: whole,
        shrink: whole,
        ..Allowed::default()
    };
    let lenient = CopyJob { allowed, ..job.clone() };
    let mut checks = Vec::new();
    for preview in copy::preview_all(mysql, target, &lenient)? {
        let (table, title, found) = match &preview {
            Ok(preview) => (
                &preview.plan.table.source().name,
                preview.plan.title(),
                planned(&target.clickhouse, preview),
            ),
            Err(failed) => (&failed.table, failed.title(), vec![Check::failed("plan", &failed.error)]),
        };
        checks.extend(
            found
                .into_iter()
                .map(|check| Check { detail: format!("{title}: {}", check.detail), ..check }.about(table)),
        );
    }
    Ok(checks)
}

fn planned(clickhouse: &Connection, Preview { plan, rows: counts, .. }: &Preview) -> Vec<Check> {
    if let Some(lacking) = grants::of_plan(clickhouse, plan) {
        return vec![lacking];
    }
    let (table, strict) = (&plan.table, Allowed::default());
    let refusal = plan.shares.iter().zip(counts).try_for_each(|(Share { scope, facts }, &count)| {
        hazards::check(table, scope, facts, &strict)
            .and_then(|()| hazards::shrink(table, facts, count, &strict))
    });
    let check = match refusal {
        Err(refusal) => Check::of("plan", Level::Warning, &refusal.into()),
        Ok(()) => {
            let (new, route) = (if table.creates { "a new " } else { "" }, plan.route.route.name());
            Check::ok(
                "plan",
                format!(
                    "{} into {new}{}, by the {route} route",
                    rows(counts.iter().sum()),
                    table.target.name
                ),
            )
        }
    };
    [check].into_iter().chain(grants::for_a_swap(clickhouse, plan)).collect()
}
