//! The results of `sync`.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::{Format, casts, copy, detail, dry_run, failure, print_json, print_text, scope_json};
use crate::cancel::Interrupted;
use crate::commands::sync::decide::Decision;
use crate::commands::sync::{Done, Preview, Scoped, Synced};
use crate::console::{self, number, rows};
use crate::plan::copy::{CopyPlan, title};
use crate::plan::drift::{self, DriftKind};
use crate::problem::hint_of;

/// Reports a scope if it has failed.
pub fn failed<T>(format: Format, scope: &Scoped<T>) {
    if let Some(error) = scope.result.as_ref().err().filter(|error| !error.is::<Interrupted>()) {
        failure(format, &title(&scope.table, scope.tenant.as_deref()), error);
    }
}

/// Reports a scope as soon as it ends.
pub fn one(format: Format, scope: &Scoped<Synced>) {
    let Ok(synced) = &scope.result else { return failed(format, scope) };
    let lines = match &synced.done {
        Done::Copied { why, copied } => [
            casts::summary(&synced.plan),
            vec![detail("sync", &format!("full copy, because {why}"))],
            copy::outcome(&synced.plan, copied),
        ]
        .concat(),
        Done::Applied { changed, rows: held, behind } => [format!(
            "{}: {} changed, by {}, in {:.1} s; {}",
            synced.plan.title(),
            rows(*changed),
            synced.by.as_deref().unwrap_or_default(),
            synced.elapsed.as_secs_f64(),
            casts::no_such_tenant(&synced.plan, *held + *changed)
                .map_or_else(|| counts(*held, *behind), Into::into)
        )]
        .into_iter()
        .chain(left_behind(&synced.plan).map(|columns| detail("skipped", &columns)))
        .collect(),
    };
    print_text(format, &lines.join("\n"));
}

/// MySQL's columns that no round brings, unless the config has accepted that.
fn left_behind(plan: &CopyPlan) -> Option<String> {
    let drift = drift::find(&plan.table)
        .into_iter()
        .filter(|drift| drift.kind == DriftKind::OnlyInMysql && !drift.accepted);
    let names = drift.filter_map(|drift| drift.column).reduce(|a, b| format!("{a}, {b}"))?;
    Some(format!("{names} (not in ClickHouse; --add-columns adds what is missing)"))
}

fn counts(held: u64, behind: u64) -> String {
    match behind {
        0 => format!("counts match at {}", number(held)),
        _ => format!("counts are {} apart at {}, as MySQL has changed since", number(behind), number(held)),
    }
}

pub fn all(format: Format, finished: &[Scoped<Synced>]) {
    if format == Format::Json {
        print_json(&document(finished));
    }
}

fn changed(synced: &Synced) -> u64 {
    match &synced.done {
        Done::Applied { changed, .. } => *changed,
        Done::Copied { copied, .. } => copied.rows,
    }
}

fn document(finished: &[Scoped<Synced>]) -> Value {
    let fields = |synced: &Synced| {
        let (action, reason, held, behind) = match &synced.done {
            Done::Applied { changed: 0, rows, behind } => ("unchanged", None, *rows, *behind),
            Done::Applied { rows, behind, .. } => ("applied", None, *rows, *behind),
            Done::Copied { why, copied } => {
                ("full-copy", Some(why), copied.rows, copied.changing_by.unwrap_or(0))
            }
        };
        json!({
            "action": action,
            "reason": reason,
            "by": synced.by,
            "changed": changed(synced),
            "rows": held,
            "tenant_found": casts::tenant_found(&synced.plan, held + changed(synced)),
            "skipped": casts::skipped(&synced.plan.table),
            "source_changing_by": (behind > 0).then_some(behind),
            "seconds": synced.elapsed.as_secs_f64(),
            "lag_seconds": synced.lag.as_secs_f64(),
        })
    };
    let scope = |scope: &Scoped<Synced>| {
        let mut object = scope_json(&scope.table, scope.tenant.as_deref(), scope.result.as_ref().map(fields));
        object["result"] = if scope.result.is_ok() { "ok" } else { "failed" }.into();
        object
    };
    json!({ "ok": finished.iter().all(|scope| scope.result.is_ok()), "tables": finished.iter().map(scope).collect::<Vec<_>>() })
}

/// Under `--every`: one line in the log, or one line of JSON.
fn log_round(format: Format, round: u64, mut document: Value, text: &str) {
    let now = humantime::format_rfc3339_seconds(SystemTime::now());
    if format == Format::Json {
        (document["round"], document["at"]) = (round.into(), now.to_string().into());
        return console::result(&document.to_string());
    }
    console::log(&format!("{now} round {round}: {}", text.replace(['\n', '\r'], " ")));
}

pub fn round(format: Format, round: u64, finished: &[Scoped<Synced>], elapsed: Duration) {
    let synced = || finished.iter().filter_map(|scope| scope.result.as_ref().ok());
    for scope in synced() {
        let (plan, held) = (&scope.plan, if let Done::Applied { rows, .. } = scope.done { rows } else { 0 });
        let skipped =
            left_behind(plan).map(|columns| format!("{}: skipped {columns}", plan.table.source().name));
        let absent = casts::no_such_tenant(plan, held + changed(scope))
            .map(|text| format!("{}: {text}", plan.title()));
        skipped.iter().chain(&absent).for_each(|note| console::note(note));
    }
    let remark = |scope: &Scoped<Synced>| {
        let remark = match scope.result.as_ref().map(|synced| &synced.done) {
            Err(_) => "FAILED".into(),
            Ok(Done::Copied { why, .. }) => format!("full copy, because {why}"),
            Ok(Done::Applied { behind: 0, .. }) => return None,
            Ok(Done::Applied { rows, behind, .. }) => counts(*rows, *behind),
        };
        Some(format!("; {}: {remark}", title(&scope.table, scope.tenant.as_deref())))
    };
    let lag = synced().map(|synced| synced.lag).max().map(|lag| format!(", lag {:.1} s", lag.as_secs_f64()));
    let text = format!(
        "{} changed in {:.1} s{}{}",
        rows(synced().map(changed).sum()),
        elapsed.as_secs_f64(),
        lag.unwrap_or_default(),
        finished.iter().filter_map(remark).collect::<String>()
    );
    log_round(format, round, document(finished), &text);
}

/// A round that failed before it came to any scope.
pub fn lost_round(format: Format, round: u64, error: &anyhow::Error) {
    failure(format, "sync", error);
    let document =
        json!({ "ok": false, "error": format!("{error:#}"), "hint": hint_of(error), "tables": [] });
    log_round(format, round, document, "FAILED; the next round tries again");
}

pub fn dry_run(format: Format, settings: &str, previews: Vec<Scoped<Preview>>) {
    let shown = previews.into_iter().map(|scope| {
        let script = scope.result.map(|Preview { plan, decision, compares_content, statements }| {
            let (action, reason, changed, line) = match &decision {
                Decision::Unchanged => {
                    ("unchanged", None, Some(0), "nothing changed; the counts would be compared".into())
                }
                Decision::Apply(patch) => (
                    "apply",
                    None,
                    Some(patch.changed),
                    format!("{} changed, by the binlog, and would be applied", rows(patch.changed)),
                ),
                Decision::Compare(comparison, _) => (
                    "compare",
                    None,
                    None,
                    format!(
                        "keys and {} would be compared, and the rows that differ applied",
                        comparison.name()
                    ),
                ),
                Decision::Copy(why) => ("full-copy", Some(why), None, format!("full copy, because {why}")),
            };
            let line = if compares_content && reason.is_none() {
                line + ", with a checksum at the end"
            } else {
                line
            };
            let fields = json!({ "action": action, "reason": reason, "changed": changed });
            dry_run::Script { plan, statements, outcome: detail("sync", &line), fields }
        });
        dry_run::Previewed { table: scope.table, tenant: scope.tenant, script }
    });
    dry_run::print(format, settings, &shown.collect::<Vec<_>>());
}
