//! The results of `copy`.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Format, casts, columns, detail, failure, moment, print_json, print_text, shares_json};
use crate::cancel::Interrupted;
use crate::commands::copy::{Copied, Summary};
use crate::console::{number, rows};
use crate::plan::copy::Failed;

/// Reports a result as soon as it comes.
pub fn one(format: Format, result: &Result<Copied, Failed>) {
    match result {
        Err(failed) => failure(format, &failed.title(), &failed.error),
        Ok(copied) => {
            print_text(format, &[casts::summary(&copied.plan), outcome(copied)].concat().join("\n"))
        }
    }
}

pub fn outcome(copied: &Copied) -> Vec<String> {
    let (plan, mut absent) = (&copied.plan, casts::not_found(&copied.plan, &copied.rows));
    let checked =
        match (absent.take_if(|_| plan.shares.len() == 1), copied.counted_apart, &copied.checksummed) {
            (Some(absent), ..) => absent,
            (.., Some(_)) => "counts and checksums match".into(),
            (_, Some(count), None) => format!("MySQL counted {} at another moment", number(count)),
            (_, None, None) => "counts match".into(),
        };
    let uncovered = copied.checksummed.iter().filter(|columns| !columns.is_empty());
    let notes =
        uncovered.map(|columns| format!("the checksum leaves out {}", columns.join(", "))).chain(absent);
    let (total, seconds) = (rows(copied.rows.iter().sum()), copied.elapsed.as_secs_f64());
    let last = format!("  {total} in {seconds:.1} s; {checked}; replaced {}", number(plan.old_rows()));
    notes
        .map(|note| detail("note", &note))
        .chain(copied.moment.as_ref().map(moment::line))
        .chain(casts::publishing(copied.published.as_ref()))
        .chain([last])
        .collect()
}

/// The JSON document, or after several shares a table of them.
pub fn all(format: Format, Summary { results, left_out }: &Summary) {
    if format == Format::Json {
        let mut document = shares_json(results, |copied| &copied.plan, fields);
        document["left_out"] = json!(left_out);
        return print_json(&document);
    }
    let (mut lines, mut copied, mut total) = (Vec::new(), 0, 0);
    for result in results {
        match result {
            Ok(Copied { plan, rows, elapsed, .. }) => {
                (copied, total) = (copied + rows.len(), total + rows.iter().sum::<u64>());
                lines.extend(plan.shares.iter().zip(rows).map(|(share, &rows)| {
                    let (table, tenant, route) =
                        (&plan.table.source().name, share.tenant().unwrap_or(ALL), plan.route.route.name());
                    let time = format!("{:.1} s", elapsed.as_secs_f64());
                    [table, tenant, route, &number(rows), &number(share.facts.old_rows), &time, "ok"]
                        .map(String::from)
                        .to_vec()
                }));
            }
            Err(Failed { table, tenants, error }) => {
                let result = if error.is::<Interrupted>() { "interrupted" } else { "FAILED" };
                let tenants = tenants.iter().map(String::as_str).chain(tenants.is_empty().then_some(ALL));
                lines.extend(
                    tenants.map(|tenant| [table, tenant, "", "", "", "", result].map(String::from).to_vec()),
                );
            }
        }
    }
    let all = lines.len();
    if all > 1 || !left_out.is_empty() {
        let left_out = match left_out.len() {
            0 => String::new(),
            1 => "; 1 table left out".into(),
            tables => format!("; {tables} tables left out"),
        };
        let table =
            columns(&["table", "tenant", "route", "rows", "replaced", "time", "result"], lines, &[3, 4, 5]);
        print_text(format, &format!("\n{table}\n{copied} of {all} copied, {}{left_out}", rows(total)));
    }
}

const ALL: &str = "(all)";

fn fields(copied: &Copied, at: usize) -> Value {
    let (share, rows) = (&copied.plan.shares[at], copied.rows[at]);
    let mut fields = casts::plan_json(&copied.plan, share);
    if let Some(published) = &copied.published {
        (fields["publish"], fields["in_place_because"]) =
            (json!(published.way), json!(published.in_place_because));
    }
    fields["rows"] = rows.into();
    fields["tenant_found"] = casts::tenant_found(share, rows).into();
    fields["seconds"] = copied.elapsed.as_secs_f64().into();
    fields["moment"] = json!(copied.moment);
    fields["counted_apart"] = copied.counted_apart.into();
    fields["checksum_leaves_out"] = copied.checksummed.clone().into();
    fields
}
