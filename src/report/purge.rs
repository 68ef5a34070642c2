//! The receipt of `purge`.

use serde_json::json;

use super::{Format, annotate, inert, listing, print_json, print_text};
use crate::commands::purge::{Line, Receipt};
use crate::console::{number, rows};

pub fn print(format: Format, receipt: &Receipt) {
    let Receipt { tenants, is_dry_run, lines } = receipt;
    let total: u64 = lines.iter().map(|line| line.rows).sum();
    if format == Format::Json {
        return print_json(
            &json!({ "ok": receipt.is_complete(), "dry_run": is_dry_run, "tenants": tenants, "rows": total, "tables": lines }),
        );
    }
    let cells = |line: &Line| {
        let result = match (&line.unaccounted, &line.tenant_column, line.rows, is_dry_run) {
            (Some(_), ..) => "NOT ACCOUNTED FOR",
            (_, Some(_), 0, _) => "none there",
            (_, Some(_), _, true) => "would be removed",
            (_, Some(_), _, false) => "removed",
            (_, None, _, true) => "would be dropped",
            (_, None, _, false) => "dropped",
        };
        let count = line.tenant_column.as_ref().map(|_| number(line.rows));
        vec![
            line.table.clone(),
            line.tenant_column.clone().unwrap_or_default(),
            count.unwrap_or_default(),
            result.into(),
        ]
    };
    let mut text = vec![
        listing(format, &["table", "column", "rows", "result"], lines.iter().map(cells).collect(), &[2]),
        String::new(),
    ];
    let open: Vec<(&String, &String)> =
        lines.iter().filter_map(|line| Some((&line.table, line.unaccounted.as_ref()?))).collect();
    text.extend(open.iter().map(|(table, why)| inert(format, &format!("{table}: {why}"))));
    let whose = match &tenants[..] {
        [only] => format!("tenant {}", inert(format, only)),
        _ => format!("{} tenants", number(tenants.len() as u64)),
    };
    let verb = match (is_dry_run, open.is_empty()) {
        (true, _) => "would be removed",
        (false, true) => "removed",
        (false, false) => "found",
    };
    let rest = if open.is_empty() {
        "every table is accounted for".into()
    } else {
        format!("tables not accounted for: {}", open.len())
    };
    text.push(format!("{whose}: {} {verb}; {rest}", rows(total)));
    print_text(format, &text.join("\n"));
    open.iter().for_each(|(table, why)| annotate(format, "error", table, why));
}
