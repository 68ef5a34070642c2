//! The results of `doctor`.

use serde_json::json;

use super::{Format, annotate, inert, print_json, print_text};
use crate::commands::doctor::{Check, Level};

pub fn print(format: Format, checks: &[Check]) {
    let ok = checks.iter().all(|check| check.level != Level::Failed);
    if format == Format::Json {
        return print_json(&json!({ "ok": ok, "checks": checks }));
    }
    let width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
    for check in checks {
        let (word, annotation) = match check.level {
            Level::Ok => ("ok", None),
            Level::Warning => ("warning", Some("warning")),
            Level::Failed => ("FAILED", Some("error")),
        };
        print_text(format, &format!("{word:<8} {:<width$}  {}", check.name, inert(format, &check.detail)));
        for fix in &check.fixes {
            print_text(format, &format!("{:<8} {:>width$}  {}", "", "fix:", inert(format, fix)));
        }
        if let Some(level) = annotation {
            annotate(
                format,
                level,
                check.name,
                &[std::slice::from_ref(&check.detail), &check.fixes].concat().join("\n"),
            );
        }
    }
    if ok {
        print_text(format, "\na copy would work");
    }
}
