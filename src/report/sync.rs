//! The results of `sync`.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::{Value, json};

use super::dry_run::Script;
use super::{Format, casts, copy, detail, failure, moment, print_json, print_text, shares_json};
use crate::commands::sync::round::Tally;
use crate::commands::sync::{Done, RoundPreview, Synced, Work};
use crate::console::{self, number, rows};
use crate::execute::publishing::Published;
use crate::plan::copy::{CopyPlan, Failed, Share, title};
use crate::plan::drift::{self, DriftKind};
use crate::problem::hint_of;

/// Reports a result if it is a failure.
pub fn failed(format: Format, result: &Result<Synced, Failed>) {
    if let Err(failed) = result {
        failure(format, &failed.title(), &failed.error);
    }
}

/// Reports a result as soon as it comes.
pub fn one(format: Format, result: &Result<Synced, Failed>) {
    let Ok(synced) = result else { return failed(format, result) };
    let lines = match &synced.done {
        Done::Copied(reasons, copied) => {
            let reasons =
                full_copies(&copied.plan, reasons).into_iter().map(|reason| detail("sync", &reason));
            [casts::summary(&copied.plan), reasons.collect(), copy::outcome(copied)].concat()
        }
        Done::Applied(applied) => {
            let (plan, by, seconds) =
                (&applied.plan, synced.by.as_deref().unwrap_or_default(), synced.elapsed.as_secs_f64());
            let line = |(share, tally): (&Share, &Tally)| {
                let counted = match casts::tenant_found(share, tally.held + tally.changed) {
                    Some(false) => casts::NO_SUCH_TENANT.into(),
                    _ if tally.sweep.is_some() => {
                        format!(
                            "{} in all; counts match in the {} that were due",
                            rows(tally.held),
                            number(tally.target)
                        )
                    }
                    _ => format!("counts match at {}", number(tally.target)),
                };
                format!(
                    "{}: {} changed, by {by}, in {seconds:.1} s; {counted}",
                    share_title(plan, share),
                    rows(tally.changed)
                )
            };
            let skipped = left_behind(plan).map(|columns| detail("skipped", &columns));
            plan.shares
                .iter()
                .zip(&applied.tallies)
                .map(line)
                .chain(skipped)
                .chain(applied.moment.as_ref().map(moment::line))
                .chain(casts::publishing(applied.published.as_ref()))
                .collect()
        }
    };
    print_text(format, &lines.join("\n"));
}

fn share_title(plan: &CopyPlan, share: &Share) -> String {
    title(&plan.table.source().name, share.tenant().as_slice())
}

/// Each reason once. Where there are several, each says which tenants it is for.
fn full_copies(plan: &CopyPlan, reasons: &[String]) -> Vec<String> {
    let mut tenants = BTreeMap::<&String, Vec<&str>>::new();
    plan.shares
        .iter()
        .zip(reasons)
        .for_each(|(share, why)| tenants.entry(why).or_default().extend(share.tenant()));
    let line = |(why, those): (&&String, &Vec<&str>)| match tenants.len() {
        1 => format!("full copy, because {why}"),
        _ => format!("full copy, because {why} ({})", title("", those).trim_start_matches(", ")),
    };
    tenants.iter().map(line).collect()
}

/// MySQL's columns that no round brings, unless the config has accepted that.
fn left_behind(plan: &CopyPlan) -> Option<String> {
    let drift = drift::find(&plan.table)
        .into_iter()
        .filter(|drift| drift.kind == DriftKind::OnlyInMysql && !drift.accepted);
    let names = drift.filter_map(|drift| drift.column).reduce(|a, b| format!("{a}, {b}"))?;
    Some(format!("{names} (not in ClickHouse; --add-columns adds what is missing)"))
}

pub fn all(format: Format, results: &[Result<Synced, Failed>]) {
    if format == Format::Json {
        print_json(&shares_json(results, plan, fields));
    }
}

fn plan(synced: &Synced) -> &CopyPlan {
    match &synced.done {
        Done::Applied(applied) => &applied.plan,
        Done::Copied(_, copied) => &copied.plan,
    }
}

/// For one share: the rows that changed, and the rows that there are.
fn figures(synced: &Synced, at: usize) -> (u64, u64) {
    match &synced.done {
        Done::Applied(applied) => {
            let Tally { changed, target, held, sweep, .. } = &applied.tallies[at];
            (*changed, if sweep.is_some() { *held } else { *target })
        }
        Done::Copied(_, copied) => (copied.rows[at], copied.rows[at]),
    }
}

fn published(synced: &Synced) -> Option<&Published> {
    match &synced.done {
        Done::Applied(applied) => applied.published.as_ref(),
        Done::Copied(_, copied) => copied.published.as_ref(),
    }
}

fn fields(synced: &Synced, at: usize) -> Value {
    let ((changed, held), plan) = (figures(synced, at), plan(synced));
    let (action, reason, moment) = match &synced.done {
        Done::Applied(applied) => (if changed == 0 { "unchanged" } else { "applied" }, None, &applied.moment),
        Done::Copied(reasons, copied) => ("full-copy", Some(&reasons[at]), &copied.moment),
    };
    json!({
        "action": action,
        "reason": reason,
        "by": synced.by,
        "changed": changed,
        "rows": held,
        "tenant_found": casts::tenant_found(&plan.shares[at], held + changed),
        "skipped": casts::skipped(&plan.table),
        "publish": published(synced).map(|published| published.way),
        "in_place_because": published(synced).and_then(|published| published.in_place_because.as_ref()),
        "moment": moment,
        "seconds": synced.elapsed.as_secs_f64(),
        "lag_seconds": synced.lag.as_secs_f64(),
    })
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

pub fn round(format: Format, round: u64, results: &[Result<Synced, Failed>], elapsed: Duration) {
    let (mut total, mut remarks) = (0, String::new());
    for result in results {
        let synced = match result {
            Ok(synced) => synced,
            Err(failed) => {
                remarks += &format!("; {}: FAILED", failed.title());
                continue;
            }
        };
        let (plan, mut seen) = (plan(synced), Vec::new());
        for at in 0..plan.shares.len() {
            let (changed, held) = figures(synced, at);
            total += changed;
            seen.push(changed + held);
        }
        if let Done::Copied(reasons, _) = &synced.done {
            remarks.extend(
                full_copies(plan, reasons).iter().map(|reason| format!("; {}: {reason}", plan.title())),
            );
        }
        let skipped = left_behind(plan).map(|columns| format!("skipped {columns}"));
        let publishing = casts::publishing(published(synced))
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
        for note in [skipped, casts::not_found(plan, &seen), publishing].into_iter().flatten() {
            console::note(&format!("{}: {note}", plan.title()));
        }
    }
    let lag = results
        .iter()
        .flatten()
        .map(|synced| synced.lag)
        .max()
        .map(|lag| format!(", lag {:.1} s", lag.as_secs_f64()));
    let text = format!(
        "{} changed in {:.1} s{}{remarks}",
        rows(total),
        elapsed.as_secs_f64(),
        lag.unwrap_or_default()
    );
    log_round(format, round, shares_json(results, plan, fields), &text);
}

/// A round that failed before it came to any scope.
pub fn lost_round(format: Format, round: u64, error: &anyhow::Error) {
    failure(format, "sync", error);
    let document =
        json!({ "ok": false, "error": format!("{error:#}"), "hint": hint_of(error), "tables": [] });
    log_round(format, round, document, "FAILED; the next round tries again");
}

pub fn script(RoundPreview { plan, work, compares_content, statements }: RoundPreview) -> Script {
    let field = |action: &str, reason: Option<&String>, changed: Option<u64>| json!({ "action": action, "reason": reason, "changed": changed });
    let (line, fields) = match &work {
        Work::Apply(changed) => (
            match changed.iter().sum() {
                0 => "nothing changed; the counts would be compared".into(),
                all => format!("{} changed, by the binlog, and would be applied", rows(all)),
            },
            changed
                .iter()
                .map(|&keys| field(if keys == 0 { "unchanged" } else { "apply" }, None, Some(keys)))
                .collect(),
        ),
        Work::Compare(what) => (
            format!("keys and {what} would be compared, and the rows that differ applied"),
            vec![field("compare", None, None); plan.shares.len()],
        ),
        Work::Copy(reasons) => (
            full_copies(&plan, reasons).join("; "),
            reasons.iter().map(|why| field("full-copy", Some(why), None)).collect(),
        ),
    };
    let outcome =
        detail("sync", &(line + if compares_content { ", with a checksum at the end" } else { "" }));
    Script { plan, statements, outcome, fields }
}
