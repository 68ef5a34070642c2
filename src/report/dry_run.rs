//! A program as the SQL that it would send.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Format, casts, failure, print_json, print_text, shares_json};
use crate::commands::copy::Preview;
use crate::console::{number, rows};
use crate::plan::copy::{CopyPlan, Failed};
use crate::plan::program::Statement;
use crate::target::connection::{Connection, PASSWORD_PARAMETER};

/// In lines.
const PARAGRAPH: usize = 12;

pub struct Script {
    pub plan: CopyPlan,
    pub statements: Vec<Statement>,
    /// What the statements would do: as a line, and as JSON fields for each share.
    pub outcome: String,
    pub fields: Vec<Value>,
}

impl Script {
    pub fn of_copy(Preview { plan, rows: counts, statements }: Preview) -> Self {
        let absent = casts::not_found(&plan, &counts).map(|text| format!(": {text}")).unwrap_or_default();
        let outcome =
            format!("  {} would replace {}{absent}", rows(counts.iter().sum()), number(plan.old_rows()));
        Self {
            plan,
            statements,
            outcome,
            fields: counts.iter().map(|rows| json!({ "rows": rows })).collect(),
        }
    }

    pub fn text(&self) -> String {
        let heading = [casts::summary(&self.plan), vec![self.outcome.clone()]].concat();
        let (mut lines, mut follows_sql) = (vec![comment(&heading.join("\n"))], true);
        for Statement { comment: about, server, sql, conditional, is_repeat } in &self.statements {
            if !about.is_empty() {
                // Short steps stand together.
                let is_long = lines
                    .iter()
                    .rev()
                    .take_while(|line| !line.is_empty())
                    .flat_map(|text| text.lines())
                    .count()
                    > PARAGRAPH;
                lines.extend((follows_sql && !is_repeat && is_long).then(String::new));
                lines.push(comment(about));
                follows_sql = *is_repeat;
            }
            if !sql.is_empty() && !is_repeat {
                follows_sql = true;
                lines.push(match (*server, conditional) {
                    ("mysql", _) => comment(&format!("MySQL: {sql}")),
                    (_, true) => comment(&format!("{sql};")),
                    _ => format!("{sql};"),
                });
            }
        }
        lines.join("\n")
    }
}

/// Names and values can hold line breaks, so every line gets its own mark.
fn comment(text: &str) -> String {
    text.split(['\n', '\r']).map(|line| format!("-- {line}")).collect::<Vec<_>>().join("\n")
}

pub fn print(format: Format, clickhouse: &Connection, scripts: &[Result<Script, Failed>]) {
    let (count, settings) = clickhouse.settings();
    if scripts.iter().any(Result::is_ok) {
        let heading = format!(
            "A dry run: nothing was written. Each statement runs under {count} settings, which --format json lists.\n\
             Where one has {PASSWORD_PARAMETER}, the password goes beside it."
        );
        print_text(format, &comment(&heading));
    }
    for script in scripts {
        match script {
            Ok(script) => print_text(format, &format!("\n{}", script.text())),
            Err(failed) => failure(format, &failed.title(), &failed.error),
        }
    }
    if format == Format::Json {
        let fields = |script: &Script, at: usize| {
            let mut fields = casts::plan_json(&script.plan, &script.plan.shares[at]);
            script.fields[at]
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(name, value)| fields[name] = value.clone());
            // All tenants of a scope have the same statements, so they stand with the first.
            fields["statements"] = script
                .statements
                .iter()
                .filter(|statement| at == 0 && !statement.sql.is_empty())
                .map(|statement| json!(statement))
                .collect();
            fields
        };
        let mut document = shares_json(scripts, |script| &script.plan, fields);
        (document["dry_run"], document["settings"]) = (true.into(), settings.into());
        print_json(&document);
    }
}
