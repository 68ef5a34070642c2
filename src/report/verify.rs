//! The results of `verify`.

use serde_json::json;

use super::casts::NO_SUCH_TENANT;
use super::{Format, annotate, detail, failure, print_json, print_text, scope_json};
use crate::commands::verify::{Comparison, Verified};
use crate::console::{number, rows};
use crate::plan::copy::title;

pub fn print(format: Format, verified: &[Verified]) {
    for scope in verified {
        let title = title(&scope.table, scope.tenant.as_slice());
        match &scope.result {
            Ok(comparison) => {
                let text = describe(comparison);
                print_text(format, &format!("{title}: {text}"));
                if !comparison.matches {
                    annotate(format, "error", &title, &text);
                }
            }
            Err(error) => failure(format, &title, error),
        }
    }
    let matching = verified
        .iter()
        .filter(|scope| scope.result.as_ref().is_ok_and(|comparison| comparison.matches))
        .count();
    if format == Format::Json {
        let scope = |scope: &Verified| {
            scope_json(
                &scope.table,
                scope.tenant.as_deref(),
                scope.result.as_ref().map(|comparison| json!(comparison)),
            )
        };
        print_json(
            &json!({ "ok": matching == verified.len(), "tables": verified.iter().map(scope).collect::<Vec<_>>() }),
        );
    } else if verified.len() > 1 {
        print_text(format, &format!("{matching} of {} match", verified.len()));
    }
}

fn describe(comparison: &Comparison) -> String {
    let (source, system) = (rows(comparison.mysql_rows), comparison.source);
    let mut lines = vec![match (comparison.clickhouse_rows, comparison.checksum_matches) {
        (None, _) => format!("MISMATCH: {source} in {system}, and no such table in ClickHouse"),
        (Some(found), _) if found != comparison.mysql_rows => {
            format!("MISMATCH: {source} in {system}, {} in ClickHouse", number(found))
        }
        _ if comparison.tenant_found == Some(false) => format!("{source}; {NO_SUCH_TENANT}"),
        (_, Some(false)) => format!("MISMATCH: {source} on both sides, but the checksums differ"),
        (_, Some(true)) => format!("{source}; counts and checksums match"),
        (_, None) => format!("{source}; counts match"),
    }];
    lines.extend(
        match (
            comparison.changed_since_copy.map(|changed| (changed, rows(changed))),
            comparison.has_wrong_rows,
        ) {
            (Some((0, _)), Some(true)) => {
                Some("  the binlog shows no change since the copy, so these rows are wrong:".into())
            }
            (Some((_, changed)), Some(true)) => {
                Some(format!("  {changed} changed in MySQL since the copy; these others are wrong:"))
            }
            (Some((_, changed)), _) => {
                Some(format!("  {changed} changed in MySQL since the copy, and all others match:"))
            }
            _ => None,
        },
    );
    lines.extend(comparison.differences.iter().map(|difference| format!("  {difference}")));
    lines.extend(comparison.notes.iter().map(|note| detail("note", note)));
    if !comparison.uncovered.is_empty() {
        lines.push(detail("note", &format!("the checksum leaves out {}", comparison.uncovered.join(", "))));
    }
    lines.join("\n")
}
