//! A plan as the SQL that it would send.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Format, casts, failure, print_json, print_text, scope_json};
use crate::console::{number, rows};
use crate::plan::copy::{CopyPlan, Statement, title};
use crate::target::connection::PASSWORD_PARAMETER;

pub struct Previewed {
    pub table: String,
    pub tenant: Option<String>,
    pub script: Result<Script>,
}

pub struct Script {
    pub plan: CopyPlan,
    pub statements: Vec<Statement>,
    /// What the statements would do: as a line, and as fields for JSON.
    pub outcome: String,
    pub fields: Value,
}

impl Script {
    pub fn of_copy(statements: Vec<Statement>, source_rows: u64, plan: CopyPlan) -> Self {
        let absent =
            casts::no_such_tenant(&plan, source_rows).map(|text| format!(": {text}")).unwrap_or_default();
        let outcome =
            format!("  {} would replace {}{absent}", rows(source_rows), number(plan.facts.old_rows));
        Self { plan, statements, outcome, fields: json!({ "rows": source_rows }) }
    }
}

/// Names and values can hold line breaks, so every line gets its own mark.
fn comment(text: &str) -> String {
    text.split(['\n', '\r']).map(|line| format!("-- {line}")).collect::<Vec<_>>().join("\n")
}

pub fn print(format: Format, settings: &str, previews: &[Previewed]) {
    if previews.iter().any(|preview| preview.script.is_ok()) {
        let heading = format!(
            "A dry run: nothing was written. Where a statement has {PASSWORD_PARAMETER}, the password goes beside it."
        );
        print_text(format, &format!("{}\n{settings};", comment(&heading)));
    }
    for preview in previews {
        match &preview.script {
            Ok(script) => print_text(format, &text(script)),
            Err(error) => failure(format, &title(&preview.table, preview.tenant.as_deref()), error),
        }
    }
    if format == Format::Json {
        let scope = |preview: &Previewed| {
            let fields = preview.script.as_ref().map(|script| {
                let mut fields = casts::plan_json(&script.plan);
                for (name, value) in script.fields.as_object().into_iter().flatten() {
                    fields[name] = value.clone();
                }
                fields["statements"] = json!(script.statements);
                fields
            });
            scope_json(&preview.table, preview.tenant.as_deref(), fields)
        };
        let ok = previews.iter().all(|preview| preview.script.is_ok());
        print_json(
            &json!({ "ok": ok, "dry_run": true, "settings": settings, "tables": previews.iter().map(scope).collect::<Vec<_>>() }),
        );
    }
}

fn text(Script { plan, statements, outcome, .. }: &Script) -> String {
    let heading = [casts::summary(plan), vec![outcome.clone()]].concat();
    let mut lines = vec![String::new(), comment(&heading.join("\n"))];
    for statement in statements {
        if !statement.comment.is_empty() {
            lines.extend([String::new(), comment(&statement.comment)]);
        }
        lines.push(if statement.server == "mysql" {
            comment(&format!("MySQL: {}", statement.sql))
        } else {
            format!("{};", statement.sql)
        });
    }
    lines.join("\n")
}
