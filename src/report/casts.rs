//! What a plan does to columns, in words.

use serde_json::{Value, json};

use super::detail;
use crate::execute::publishing::Published;
use crate::mask::Mask;
use crate::plan::cast::Lossy;
use crate::plan::columns::{ColumnPlan, Substitute};
use crate::plan::copy::{CopyPlan, Share};
use crate::plan::create::might_create;
use crate::plan::table::TablePlan;
use crate::publish::{Way, in_place};

/// Each substitution in a column, such as `NULL to 0`.
pub fn substitutions(column: &ColumnPlan) -> Vec<String> {
    let null = column.on_null.as_ref().and_then(Substitute::label).map(|value| format!("NULL to {value}"));
    let zero = column.on_zero_date.as_ref().and_then(|substitute| match substitute {
        Substitute::Null => Some("NULL".into()),
        other => other.label(),
    });
    let lossy = column.lossy.map(|lossy| match lossy {
        Lossy::Round => "rounded to fit".into(),
        Lossy::Clamp => "clamped to fit".into(),
        Lossy::Null => "misfits to NULL".into(),
    });
    let mask = column.source.mask.map(|mask| match mask {
        Mask::Hash => "values to hashes".into(),
        Mask::Null => "values to NULL".into(),
    });
    [mask, null, zero.map(|value| format!("zero date to {value}")), lossy].into_iter().flatten().collect()
}

/// Columns that share a phrase, in the order of their first use.
fn grouped<'a>(phrases: impl Iterator<Item = (String, &'a str)>) -> Vec<(String, String)> {
    let mut groups: Vec<(String, String)> = Vec::new();
    for (phrase, column) in phrases {
        match groups.iter_mut().find(|(known, _)| *known == phrase) {
            Some((_, columns)) => *columns += &format!(", {column}"),
            None => groups.push((phrase, column.into())),
        }
    }
    groups
}

/// The heading of a scope and the lines below it, before any result.
pub fn summary(plan: &CopyPlan) -> Vec<String> {
    let (table, route) = (&plan.table, &plan.route);
    let target = &table.target.name;
    let into = if target.table == table.source().name { target.database.clone() } else { target.to_string() };
    let mut lines = vec![format!(
        "{}: {} ({}) → {into} (ClickHouse), {} route ({})",
        plan.title(),
        table.source().database,
        table.source().system(),
        route.route.name(),
        route.why
    )];
    let names = |columns: Vec<&str>| columns.join(", ");
    let cast = table.columns.iter().filter(|column| !might_create(&column.source, &column.target.kind));
    let cast = grouped(cast.map(|column| (column.target.kind.inner.clone(), column.target.name.as_str())));
    let substituted = grouped(table.columns.iter().flat_map(|column| {
        substitutions(column).into_iter().map(|phrase| (phrase, column.target.name.as_str()))
    }));
    let cast = cast.iter().map(|(kind, columns)| format!("{columns} to {kind}"));
    let cast: Vec<String> =
        cast.chain(substituted.iter().map(|(phrase, columns)| format!("{phrase} in {columns}"))).collect();
    let because =
        |columns: String, why: &str| if columns.is_empty() { columns } else { format!("{columns} ({why})") };
    let skipped = [
        because(
            names(table.left_behind.iter().map(|column| column.name.as_str()).collect()),
            "not in ClickHouse",
        ),
        because(table.computed.join(", "), "ClickHouse computes it"),
        because(table.inspected.options.ignore.join(", "), "ignored"),
    ];
    let details = [
        (
            "create",
            if table.creates {
                let on_cluster =
                    table.inspected.replicas.as_ref().map_or("", |replicas| &replicas.on_cluster);
                format!("{target}{on_cluster} {}", table.target.engine.sql().replace("\n ", ""))
            } else {
                String::new()
            },
        ),
        ("add", names(table.added.iter().map(|column| column.name.as_str()).collect())),
        ("cast", cast.join("; ")),
        ("skipped", skipped.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("; ")),
        (
            "default",
            because(
                names(table.unfilled.iter().map(|column| column.name.as_str()).collect()),
                "not in MySQL",
            ),
        ),
    ];
    lines
        .extend(details.iter().filter(|(_, text)| !text.is_empty()).map(|(label, text)| detail(label, text)));
    lines.extend(plan.notes().iter().map(|note| detail("note", note)));
    lines
}

pub fn columns_json(plan: &TablePlan) -> Value {
    let column = |column: &ColumnPlan| {
        json!({
            "column": column.target.name,
            "mysql_type": column.source.kind.text,
            "clickhouse_type": column.target.kind.text,
            "guarded": column.refused().is_some(),
            "substitutions": substitutions(column),
        })
    };
    plan.columns.iter().map(column).collect()
}

pub fn skipped(plan: &TablePlan) -> Vec<&String> {
    plan.left_behind.iter().map(|column| &column.name).collect()
}

pub const NO_SUCH_TENANT: &str = "no such tenant was found, on either side";

/// Whether either side has a row of the tenant, where the source has `source_rows`. `None` for a whole table.
pub fn tenant_found(share: &Share, source_rows: u64) -> Option<bool> {
    share.tenant().map(|_| source_rows + share.facts.old_rows > 0)
}

/// Names the tenants that neither side has, given the source's rows of each share.
pub fn not_found(plan: &CopyPlan, source_rows: &[u64]) -> Option<String> {
    let absent = plan
        .shares
        .iter()
        .zip(source_rows)
        .filter(|(share, rows)| tenant_found(share, **rows) == Some(false));
    let names = absent
        .filter_map(|(share, _)| share.tenant())
        .map(str::to_owned)
        .reduce(|a, b| format!("{a}, {b}"))?;
    Some(if plan.shares.len() == 1 { NO_SUCH_TENANT.into() } else { format!("{NO_SUCH_TENANT}: {names}") })
}

/// Says what readers could see, unless that was only the old rows and then the new.
pub fn publishing(published: Option<&Published>) -> Option<String> {
    let text = match published? {
        Published { way: Way::DeleteInsert, in_place_because, .. } => {
            let because = in_place_because.as_ref().map(|why| format!(", because {why}")).unwrap_or_default();
            format!("by delete, then insert{because}; readers can see the rows missing meanwhile")
        }
        Published { in_place_because: Some(why), .. } => {
            format!("in place, because {why}; {}", in_place::MEANWHILE)
        }
        _ => return None,
    };
    Some(detail("publish", &text))
}

pub fn plan_json(plan: &CopyPlan, share: &Share) -> Value {
    json!({
        "target": plan.table.target.name.to_string(),
        "creates": plan.table.creates,
        "route": plan.route.route,
        "route_reason": plan.route.why,
        "ranges": plan.reading.ranges.len(),
        "publish": plan.way,
        "replaced": share.facts.old_rows,
        "columns": columns_json(&plan.table),
        "skipped": skipped(&plan.table),
        "notes": plan.notes(),
    })
}
