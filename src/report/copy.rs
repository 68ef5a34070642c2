//! The results of `copy`.

use serde_json::{Value, json};

use super::{Format, casts, columns, detail, failure, print_json, print_text, scope_json};
use crate::cancel::Interrupted;
use crate::commands::copy::{Copied, Finished};
use crate::console::{number, rows};
use crate::plan::copy::{CopyPlan, title};

/// Reports a scope as soon as it ends.
pub fn one(format: Format, finished: &Finished) {
    match (&finished.plan, &finished.result) {
        (_, Err(error)) if error.is::<Interrupted>() => {}
        (_, Err(error)) => failure(format, &title(&finished.table, finished.tenant.as_deref()), error),
        (plan, Ok(copied)) => {
            let lines = plan.iter().flat_map(|plan| [casts::summary(plan), outcome(plan, copied)].concat());
            print_text(format, &lines.collect::<Vec<_>>().join("\n"));
        }
    }
}

pub fn outcome(plan: &CopyPlan, copied: &Copied) -> Vec<String> {
    let checked = match (copied.changing_by, &copied.checksummed) {
        _ if casts::no_such_tenant(plan, copied.rows).is_some() => casts::NO_SUCH_TENANT.into(),
        (_, Some(_)) => "counts and checksums match".into(),
        (Some(difference), None) => {
            format!("counts match by key range, and MySQL was still changing, by {}", rows(difference))
        }
        (None, None) => "counts match".into(),
    };
    let uncovered = copied.checksummed.iter().filter(|columns| !columns.is_empty());
    let mut lines: Vec<String> = uncovered
        .map(|columns| detail("note", &format!("the checksum leaves out {}", columns.join(", "))))
        .collect();
    lines.push(format!(
        "  {} in {:.1} s; {checked}; replaced {}",
        rows(copied.rows),
        copied.elapsed.as_secs_f64(),
        number(copied.replaced)
    ));
    lines
}

/// The JSON document, or after several scopes a table of them.
pub fn all(format: Format, finished: &[Finished]) {
    if format == Format::Json {
        let ok = finished.iter().all(|scope| scope.result.is_ok());
        return print_json(&json!({ "ok": ok, "tables": finished.iter().map(to_json).collect::<Vec<_>>() }));
    }
    if finished.len() < 2 {
        return;
    }
    let row = |scope: &Finished| {
        let route = scope.plan.as_ref().map_or("", |plan| plan.route.route.name());
        let (rows, replaced, time, result) = match &scope.result {
            Ok(copied) => (
                number(copied.rows),
                number(copied.replaced),
                format!("{:.1} s", copied.elapsed.as_secs_f64()),
                "ok",
            ),
            Err(error) => (
                String::new(),
                String::new(),
                String::new(),
                if error.is::<Interrupted>() { "interrupted" } else { "FAILED" },
            ),
        };
        vec![
            scope.table.clone(),
            scope.tenant.clone().unwrap_or("(all)".into()),
            route.into(),
            rows,
            replaced,
            time,
            result.into(),
        ]
    };
    let table = columns(
        &["table", "tenant", "route", "rows", "replaced", "time", "result"],
        finished.iter().map(row).collect(),
        &[3, 4, 5],
    );
    let copied: Vec<&Copied> = finished.iter().filter_map(|scope| scope.result.as_ref().ok()).collect();
    let total = rows(copied.iter().map(|copied| copied.rows).sum());
    print_text(format, &format!("\n{table}\n{} of {} copied, {total}", copied.len(), finished.len()));
}

fn to_json(scope: &Finished) -> Value {
    let fields = scope.result.as_ref().map(|copied| {
        let mut fields = scope.plan.as_ref().map_or_else(|| json!({}), casts::plan_json);
        fields["rows"] = copied.rows.into();
        fields["tenant_found"] =
            scope.plan.as_ref().and_then(|plan| casts::tenant_found(plan, copied.rows)).into();
        fields["seconds"] = copied.elapsed.as_secs_f64().into();
        fields["source_changing_by"] = copied.changing_by.into();
        fields["checksum_leaves_out"] = copied.checksummed.clone().into();
        fields
    });
    let mut object = scope_json(&scope.table, scope.tenant.as_deref(), fields);
    object["result"] = if scope.result.is_ok() { "ok" } else { "failed" }.into();
    object
}
