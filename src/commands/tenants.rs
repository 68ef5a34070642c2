//! Finding the tenants that MySQL has, and those that only ClickHouse still has.

use anyhow::Result;

use super::connect::servers;
use super::planning::inspect;
use super::purge;
use crate::console::{self, number};
use crate::parallel;
use crate::plan::create::Probed;
use crate::plan::job::Selection;
use crate::plan::options::Allowed;
use crate::plan::scope::{self, Scope, Tenant, bytewise};
use crate::plan::table::{Inspected, TablePlan};
use crate::problem::problem;
use crate::schema::clickhouse::quote;
use crate::schema::mysql::select::Select;
use crate::schema::mysql::table::SourceColumn;
use crate::schema::mysql::types::Kind;
use crate::source::{Source, over_mounted};
use crate::target::Target;

const TABLES_AT_ONCE: usize = 4;

/// The selected tables but for the shared ones.
fn of_tenants(source: &dyn Source, target: &Target, selection: &Selection) -> Result<Vec<Inspected>> {
    let all = inspect::tables(source, target, &Selection { tenants: Vec::new(), ..selection.clone() })?;
    Ok(all.into_iter().filter(|table| !table.options.shared).collect())
}

/// The tenants that have rows in the selected tables: all, or those among the named ones.
pub fn in_source(source: &dyn Source, target: &Target, selection: &Selection) -> Result<Vec<String>> {
    let all = of_tenants(source, target, selection)?;
    let mut tables: Vec<(&Inspected, &SourceColumn)> =
        all.iter().filter_map(|table| Some((table, table.tenant_column().ok()??))).collect();
    if let (Some(first), true) = (all.first(), tables.is_empty()) {
        return Err(first.tenant_column().err().unwrap_or_else(|| first.no_tenant_column()).into());
    }
    // A child has no tenant that its parent lacks, and is dearer to ask.
    let is_asked =
        |name: &str| all.iter().any(|table| table.source.name == name && table.options.condition.is_none());
    tables.retain(|(_, column)| !column.links().any(|link| is_asked(&link.parent.name)));
    let found = parallel::map(&tables, TABLES_AT_ONCE, |(table, column)| {
        in_table(source, table, column, &selection.tenants)
    });
    Ok(sorted(found.into_iter().collect::<Result<Vec<_>>>()?.concat()))
}

/// Names and returns the tenants that the targets hold, and that are not among `all`.
pub fn vanished(
    source: &dyn Source,
    target: &Target,
    selection: &Selection,
    all: &[String],
) -> Result<Vec<String>> {
    let tables = of_tenants(source, target, selection)?;
    let held = parallel::map(&tables, TABLES_AT_ONCE, |table| only_in_target(source, target, table, all));
    let vanished = sorted(held.into_iter().collect::<Result<Vec<_>>>()?.concat());
    if !vanished.is_empty() {
        console::warn(&format!(
            "these tenants have vanished from MySQL, and keep their rows in ClickHouse: {}. `clickferry purge` removes one",
            some_of(&vanished)
        ));
    }
    Ok(vanished)
}

/// Names and returns those of `all` that were purged. Fails if no other is left.
pub fn purged(target: &Target, all: &[String]) -> Result<Vec<String>> {
    let purged = purge::purged_tenants(target)?;
    let left_out = sorted(all.iter().filter(|tenant| purged.contains(*tenant)).cloned().collect());
    if !left_out.is_empty() {
        console::note(&format!(
            "left out, as purged: {}. A copy with --tenant brings one back",
            some_of(&left_out)
        ));
    }
    match all.iter().all(|tenant| purged.contains(tenant)) {
        true => Err(problem(
            "there is no tenant to copy in the selected tables",
            "check the database in the MySQL URL, and the tenant column",
        )),
        false => Ok(left_out),
    }
}

/// A tenant's place in a list. Numbers go by their value.
pub fn rank(tenant: &str) -> (Option<i128>, &str) {
    (tenant.parse().ok(), tenant)
}

/// In order, and each once.
pub fn sorted(mut tenants: Vec<String>) -> Vec<String> {
    tenants.sort_by(|a, b| rank(a).cmp(&rank(b)));
    tenants.dedup();
    tenants
}

fn some_of(tenants: &[String]) -> String {
    const NAMED: usize = 50;
    let named: Vec<String> =
        tenants.iter().take(NAMED).map(|tenant| tenant.escape_debug().to_string()).collect();
    let more = tenants
        .len()
        .checked_sub(NAMED)
        .filter(|more| *more > 0)
        .map(|more| format!(", and {} more", number(more as u64)));
    named.join(", ") + &more.unwrap_or_default()
}

/// As `--tenant` takes them.
fn in_table(
    source: &dyn Source,
    table: &Inspected,
    column: &SourceColumn,
    named: &[String],
) -> Result<Vec<String>> {
    // Grouping by a bare column lets MySQL skip through its index. A collation would join spellings.
    let bare = if column.is_expression() { "1" } else { &column.sql };
    let (key, group) = match column.kind.kind {
        Kind::Text | Kind::Enum(_) | Kind::Uuid => (bytewise(column), "1"),
        Kind::Binary { .. } => (column.sql.clone(), bare),
        _ => (format!("CAST({} + 0 AS CHAR)", column.sql), bare),
    };
    let (name, mut rows) = (&table.source.name, table.condition());
    let named: Vec<(&String, Vec<u8>)> = match named {
        [] => Vec::new(),
        _ => {
            let possible: Vec<_> = named
                .iter()
                .filter_map(|tenant| Some((tenant, scope::bytes(name, column, tenant).ok()?)))
                .collect();
            if possible.is_empty() {
                return Ok(Vec::new());
            }
            rows = scope::holding(column, &Vec::from_iter(possible.iter().map(|(_, bytes)| &bytes[..])))
                .and(&rows);
            possible
        }
    };
    let select = Select::new(
        [format!("HEX({key})")],
        format!("FROM {}{} GROUP BY {group}", table.source.for_reading(), rows.mysql()),
    );
    let mounted = format!("DISTINCT hex(toString({}))", quote::name(&column.name));
    let mut tenants = Vec::new();
    for row in source.ask(&table.source, &select, &|name| over_mounted(name, &mounted, &rows))? {
        match (row.get(0), &column.kind.kind) {
            (None, _) => console::note(&format!(
                "rows of {name} whose {} is NULL belong to no tenant, and are left out",
                column.name
            )),
            (Some(digits), _) if !named.is_empty() => {
                tenants.extend(
                    named
                        .iter()
                        .filter(|(_, bytes)| hex::encode_upper(bytes) == digits)
                        .map(|(tenant, _)| (*tenant).clone()),
                );
            }
            (Some(digits), Kind::Binary { length: Some(_) }) => {
                tenants.push(format!("0x{}", digits.to_lowercase()))
            }
            (Some(digits), _) => tenants.push(String::from_utf8(hex::decode(digits)?).map_err(|_| {
                problem(
                    format!("{name}.{} holds the tenant 0x{digits}, which is no text", column.name),
                    "copy that table whole",
                )
            })?),
        }
    }
    Ok(tenants)
}

fn only_in_target(
    source: &dyn Source,
    target: &Target,
    table: &Inspected,
    tenants: &[String],
) -> Result<Vec<String>> {
    // The run itself reports what keeps a table from being planned.
    let plan = TablePlan::new(table.clone(), &Allowed::default(), &Probed::new(), servers(source, target));
    let Some(plan) = plan.ok().filter(|plan| !plan.creates) else { return Ok(Vec::new()) };
    let scope =
        Scope::of(&plan, tenants.iter().filter_map(|tenant| Tenant::new(&plan, tenant).ok()).collect());
    let Some(tenant) = scope.tenant() else { return Ok(Vec::new()) };
    let column = quote::name(&tenant.target_column);
    let spelled = match tenant.column.kind.kind {
        Kind::Binary { length: Some(_) } => format!("concat('0x', lower(hex({column})))"),
        _ => format!("toString({column})"),
    };
    let others = plan.target.live(&format!("NOT ({})", scope.target));
    Ok(target
        .clickhouse
        .rows(&format!("SELECT DISTINCT {spelled} FROM {others}"))?
        .iter()
        .map(|row| row.text(0))
        .collect())
}
