//! The results of `status`.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::{Format, annotate, inert, listing, print_json, print_text};
use crate::commands::status::Status;
use crate::commands::status::running::{Phase, Running};
use crate::commands::status::scope::{Run, ScopeStatus, State};
use crate::console::number;
use crate::plan::copy::title;

pub fn print(format: Format, status: &Status) {
    if format == Format::Json {
        let tables: Vec<Value> = status.scopes.iter().map(scope_json).collect();
        let mut document = json!({ "ok": status.ok, "database": status.database, "tables": tables, "running": status.running });
        status.history.iter().for_each(|history| document["history"] = json!(history));
        return print_json(&document);
    }
    let mut parts = match &status.history {
        Some(runs) if !runs.is_empty() => vec![history(format, runs)],
        _ if status.scopes.is_empty() => {
            vec![inert(format, &format!("no matching copy is recorded in {}", status.database))]
        }
        _ => vec![scopes(format, &status.scopes)],
    };
    let attempts = status.scopes.iter().filter_map(|scope| scope.attempt.as_ref());
    let runs: Vec<&Run> = status.history.as_ref().map_or(attempts.collect(), |runs| runs.iter().collect());
    parts.push(bullets(format, runs.into_iter().filter_map(trouble)));
    parts.extend(running(format, &status.running));
    let stale: Vec<String> = (status.scopes.iter().filter(|scope| scope.stale))
        .map(|scope| title(&scope.table, scope.tenant.as_slice()))
        .collect();
    let verdict = match &stale[..] {
        _ if status.ok => String::new(),
        [] => "stale: a copy that was asked about was never made".into(),
        stale => format!("stale: {}", stale.join("; ")),
    };
    parts.push(inert(format, &verdict));
    parts.retain(|part| !part.is_empty());
    print_text(format, &parts.join("\n\n"));
    if !status.ok {
        annotate(format, "error", "Stale copy", &verdict);
    }
}

/// The fields of the last good copy, under the scope's own names and last result.
fn scope_json(scope: &ScopeStatus) -> Value {
    let copy = scope.copy.as_ref();
    json!({
        "table": scope.table,
        "tenant": scope.tenant,
        "target": scope.target.to_string(),
        "result": scope.result,
        "stale": scope.stale,
        "rows": scope.rows(),
        "whole_table": copy.map(|copy| copy.tenant.is_none()),
        "finished_at": copy.map(|copy| &copy.finished_at),
        "age_seconds": copy.map(|copy| copy.age_seconds),
        "seconds": copy.map(|copy| copy.seconds),
        "route": copy.map(|copy| &copy.route),
        "who": copy.map(|copy| &copy.who),
        "source_server": copy.map(|copy| &copy.source_server),
        "source_database": copy.map(|copy| &copy.source_database),
        "later_attempt": scope.attempt,
    })
}

fn word(state: impl Serialize) -> String {
    json!(state).as_str().unwrap_or_default().into()
}

fn tenant(tenant: &Option<String>) -> String {
    tenant.clone().unwrap_or("(all)".into())
}

fn count(rows: Option<u64>) -> String {
    rows.map_or("-".into(), number)
}

/// The two largest units: `3h 12m`.
fn age(seconds: u64) -> String {
    let text = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// How long a run took, its route and who ran it. The pid of a run that has ended says nothing.
fn how(run: &Run) -> [String; 3] {
    let who = run.who.split(" (pid").next().unwrap_or_default();
    [format!("{:.1} s", run.seconds), run.route.clone(), who.into()]
}

fn scopes(format: Format, scopes: &[ScopeStatus]) -> String {
    let source = |scope: &ScopeStatus| {
        scope.copy.as_ref().map(|copy| format!("{} at {}", copy.source_database, copy.source_server))
    };
    let of_copies = scopes.iter().filter(|scope| scope.result != State::Purged).filter_map(source);
    let has_several_sources = std::collections::HashSet::<String>::from_iter(of_copies).len() > 1;
    let row = |scope: &ScopeStatus| {
        let copy = scope.copy.as_ref();
        let mut cells = vec![scope.table.clone(), tenant(&scope.tenant), count(scope.rows())];
        cells.push(copy.map_or("-".into(), |copy| age(copy.age_seconds)));
        cells.extend(copy.map_or_else(|| ["-"; 3].map(String::from), how));
        let by_whole = scope.result == State::Ok && scope.rows().is_none();
        cells.push(format!(
            "{}{}{}",
            word(scope.result),
            if by_whole { " (whole table)" } else { "" },
            if scope.stale { ", STALE" } else { "" }
        ));
        cells.extend(has_several_sources.then(|| source(scope).unwrap_or("-".into())));
        cells
    };
    let mut header = vec!["table", "tenant", "rows", "age", "took", "route", "by", "result"];
    header.extend(has_several_sources.then_some("source"));
    listing(format, &header, scopes.iter().map(row).collect(), &[2, 3, 4])
}

fn history(format: Format, runs: &[Run]) -> String {
    let row = |run: &Run| {
        let mut cells = vec![run.finished_at.clone(), run.command.clone(), run.table.clone()];
        cells.extend([tenant(&run.tenant), count(run.rows), count(run.replaced)]);
        cells.extend(how(run));
        cells.push(word(run.result));
        cells
    };
    let header =
        ["finished", "command", "table", "tenant", "rows", "replaced", "took", "route", "by", "result"];
    listing(format, &header, runs.iter().map(row).collect(), &[4, 5, 6])
}

fn trouble(run: &Run) -> Option<String> {
    let why = match run.result {
        State::Died => "while publishing; run it again, which repairs the target first",
        State::Failed => run.error.as_deref()?,
        _ => return None,
    };
    let scope = title(&run.table, run.tenant.as_slice());
    Some(format!("{scope}: {} {} ago: {why}", word(run.result), age(run.age_seconds)))
}

fn bullets(format: Format, lines: impl Iterator<Item = String>) -> String {
    let bullet = if format == Format::Markdown { "- " } else { "" };
    lines.map(|line| format!("{bullet}{}", inert(format, &line))).collect::<Vec<_>>().join("\n")
}

/// For each run a line, and below it the scopes that it is working on.
fn running(format: Format, scopes: &[Running]) -> Vec<String> {
    let run = |scopes: &[Running]| {
        let finished = scopes.iter().filter(|scope| scope.phase == Phase::Finished).count();
        let (who, run) = (&scopes[0].who, &scopes[0].run);
        let heading = format!("running: {who}, run {run}, {finished} of {} finished", scopes.len());
        let is_shown =
            |scope: &&Running| scopes.len() == 1 || matches!(scope.phase, Phase::Loading | Phase::Publishing);
        let lines = scopes.iter().filter(is_shown).map(|scope| {
            let indent = if format == Format::Markdown { "" } else { "  " };
            format!("{indent}{}: {}", title(&scope.table, &scope.tenants), progress(scope))
        });
        format!("{}\n{}", inert(format, &heading), bullets(format, lines)).trim_end().to_owned()
    };
    scopes.chunk_by(|a, b| a.run == b.run).map(run).collect()
}

fn progress(scope: &Running) -> String {
    match scope.phase {
        Phase::Loading => {}
        Phase::Waiting => return "planning".into(),
        phase => return word(phase),
    }
    let share = scope.expected_rows.filter(|&expected| expected > 0);
    let share =
        share.map(|expected| format!(" of about {} ({}%)", number(expected), scope.rows * 100 / expected));
    format!("loading, {} rows{} in {}", number(scope.rows), share.unwrap_or_default(), age(scope.seconds))
}
