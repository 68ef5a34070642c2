//! The results of `diff`.

use serde_json::json;

use super::{Format, annotate, casts, columns, detail, print_json, print_text};
use crate::plan::columns::ColumnPlan;
use crate::plan::drift::Drift;
use crate::plan::table::TablePlan;

/// With more tables than this, only drift is shown, and not every column's cast.
const SHOWN_IN_FULL: usize = 5;

/// `homes` name each table's database and server, where there are several.
pub fn print(format: Format, tables: &[(TablePlan, Vec<Drift>)], homes: &[Option<String>], has_failed: bool) {
    let is_new = |drift: &&Drift| !drift.accepted;
    let drifted = tables.iter().filter(|(_, drift)| drift.iter().any(|drift| !drift.accepted)).count();
    if format == Format::Json {
        let table = |((plan, drift), home): (&(TablePlan, Vec<Drift>), &Option<String>)| {
            let (accepted, drift): (Vec<&Drift>, Vec<&Drift>) =
                drift.iter().partition(|drift| drift.accepted);
            json!({ "table": plan.source().name, "source": home, "target": plan.target.name.to_string(), "columns": casts::columns_json(plan), "drift": drift, "accepted": accepted })
        };
        return print_json(
            &json!({ "ok": drifted == 0 && !has_failed, "tables": tables.iter().zip(homes).map(table).collect::<Vec<_>>() }),
        );
    }
    for ((plan, drift), home) in tables.iter().zip(homes) {
        let home = home.as_ref().map(|home| format!(" of {home}")).unwrap_or_default();
        let verdict = if drift.iter().any(|drift| !drift.accepted) { "DRIFT" } else { "no drift" };
        let mut lines = vec![format!("{}{home} → {}: {verdict}", plan.source().name, plan.target.name)];
        if tables.len() <= SHOWN_IN_FULL && !plan.creates {
            lines.extend(column_table(plan).lines().map(|line| format!("  {line}")));
        }
        for drift in drift {
            lines.push(detail(if drift.accepted { "accepted" } else { "drift" }, &drift.fingerprint()));
            if !drift.accepted {
                lines.extend(drift.fix.iter().map(|fix| detail("fix", &format!("{fix};"))));
                lines.extend(drift.advice.map(|advice| detail("hint", advice)));
            }
        }
        print_text(format, &lines.join("\n"));
        for drift in drift.iter().filter(is_new) {
            let fix =
                drift.fix.as_deref().or(drift.advice).map(|fix| format!("\nFix: {fix}")).unwrap_or_default();
            annotate(
                format,
                "error",
                &format!("Schema drift in {}", drift.table),
                &format!("{}: {}{fix}", drift.table, drift.fingerprint()),
            );
        }
    }
    if tables.len() > 1 {
        print_text(format, &format!("{drifted} of {} tables have drift", tables.len()));
    }
}

fn column_table(plan: &TablePlan) -> String {
    let source_type = |source: &crate::schema::mysql::table::SourceColumn| {
        format!("{}{}", source.kind, if source.nullable { " NULL" } else { "" })
    };
    let cast = |column: &ColumnPlan| {
        let from = column.source.is_expression().then(|| format!("from {}", column.source.sql));
        let kind = if column.refused().is_some() { "guarded" } else { "exact" };
        let words: Vec<String> =
            [kind.into()].into_iter().chain(from).chain(casts::substitutions(column)).collect();
        vec![
            column.target.name.clone(),
            source_type(&column.source),
            column.target.kind.text.clone(),
            words.join("; "),
        ]
    };
    let mut rows: Vec<Vec<String>> = plan.columns.iter().map(cast).collect();
    rows.extend(plan.unruled.iter().map(|(source, target)| {
        vec![target.name.clone(), source_type(source), target.kind.text.clone(), "no rule".into()]
    }));
    rows.extend(
        plan.left_behind
            .iter()
            .map(|source| vec![source.name.clone(), source_type(source), "-".into(), "left behind".into()]),
    );
    rows.extend(plan.unfilled.iter().map(|target| {
        vec![target.name.clone(), "-".into(), target.kind.text.clone(), "takes its default".into()]
    }));
    rows.extend(
        plan.computed
            .iter()
            .map(|name| vec![name.clone(), String::new(), String::new(), "ClickHouse computes it".into()]),
    );
    columns(&["column", "MySQL", "ClickHouse", "cast"], rows, &[])
}
