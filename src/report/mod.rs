//! Results as text, JSON or GitHub annotations.

pub mod casts;
pub mod copy;
pub mod diff;
pub mod doctor;
pub mod dry_run;
pub mod find;
pub mod init;
mod moment;
pub mod purge;
#[cfg(test)]
mod snapshots;
pub mod status;
pub mod sync;
pub mod verify;

use comfy_table::{CellAlignment, Table, presets};
use serde_json::{Value, json};

use crate::cancel::Interrupted;
use crate::console;
use crate::plan::copy::{CopyPlan, Failed, Share};
use crate::problem::{hint_of, problem};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    /// Text, with GitHub Actions annotations
    Github,
    /// For status and find
    Markdown,
}

pub fn print_json(document: &Value) {
    console::result(&format!("{document:#}"));
}

/// Prints text. GitHub reads commands from a job's output, and names come from outside.
pub fn print_text(format: Format, text: &str) {
    match format {
        Format::Github => console::result(&text.replace("::", ": :").replace("##[", "## [")),
        Format::Json => {}
        Format::Text | Format::Markdown => console::result(text),
    }
}

/// An annotation, when the format has them. `level` is `error`, `warning` or `notice`.
pub fn annotate(format: Format, level: &str, title: &str, message: &str) {
    let data = |text: &str| text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
    if format == Format::Github {
        console::result(&format!(
            "::{level} title={}::{}",
            data(title).replace(':', "%3A").replace(',', "%2C"),
            data(message)
        ));
    }
}

/// Reports the failure of one scope among several.
pub fn failure(format: Format, title: &str, error: &anyhow::Error) {
    if error.is::<Interrupted>() {
        return console::warn(&format!("{title}: interrupted. {error}"));
    }
    let cause = format!("{error:#}");
    // Some causes name their scope themselves.
    let named = if cause.starts_with(title) { cause } else { format!("{title}: {cause}") };
    console::error(&problem(named, hint_of(error)));
    annotate(format, "error", title, &format!("{error:#}\n{}", hint_of(error)));
}

/// A JSON object for each tenant of each result, or for its whole table. `fields` gives those of a share.
pub fn shares_json<T>(
    results: &[Result<T, Failed>],
    plan: fn(&T) -> &CopyPlan,
    fields: impl Fn(&T, usize) -> Value,
) -> Value {
    let mut tables = Vec::new();
    for result in results {
        let (table, mut tenants): (_, Vec<Option<&str>>) = match result {
            Ok(done) => {
                (&plan(done).table.source().name, plan(done).shares.iter().map(Share::tenant).collect())
            }
            Err(failed) => {
                (&failed.table, failed.tenants.iter().map(|tenant| Some(tenant.as_str())).collect())
            }
        };
        tenants.resize(tenants.len().max(1), None);
        for (at, tenant) in tenants.into_iter().enumerate() {
            let mut object = scope_json(
                table,
                tenant,
                result.as_ref().map(|done| fields(done, at)).map_err(|failed| &failed.error),
            );
            object["result"] = if result.is_ok() { "ok" } else { "failed" }.into();
            tables.push(object);
        }
    }
    json!({ "ok": results.iter().all(Result::is_ok), "tables": tables })
}

/// A scope's JSON object: its names, and either `fields` or the error.
pub fn scope_json(table: &str, tenant: Option<&str>, fields: Result<Value, &anyhow::Error>) -> Value {
    let mut object =
        fields.unwrap_or_else(|error| json!({ "error": format!("{error:#}"), "hint": hint_of(error) }));
    (object["table"], object["tenant"]) = (table.into(), tenant.into());
    object
}

/// Aligned columns without rules. Those numbered in `numeric` are set to the right.
pub fn columns(header: &[&str], rows: Vec<Vec<String>>, numeric: &[usize]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if numeric.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// [`columns`] of text from the servers, which stays text in a terminal and in Markdown.
pub fn listing(format: Format, header: &[&str], rows: Vec<Vec<String>>, numeric: &[usize]) -> String {
    let plain = |row: Vec<String>| row.iter().map(|cell| inert(format, cell)).collect();
    let rows: Vec<Vec<String>> = rows.into_iter().map(plain).collect();
    if format != Format::Markdown {
        return columns(header, rows, numeric);
    }
    let header: Vec<String> = header.iter().map(|cell| inert(format, cell)).collect();
    Table::new().load_style(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows).to_string()
}

/// The text on one line, with nothing that a terminal or Markdown would act on.
pub fn inert(format: Format, text: &str) -> String {
    let escaped = |c: char| match c {
        c if c.is_control() => c.escape_default().to_string(),
        '\\' | '|' | '`' | '*' | '<' | '[' | '~' | '&' if format == Format::Markdown => format!("\\{c}"),
        c => c.into(),
    };
    text.chars().map(escaped).collect()
}

/// `  label    text`
pub fn detail(label: &str, text: &str) -> String {
    format!("  {label:<8} {text}")
}
