//! The file of `--tenants-from`.

use std::path::Path;

use anyhow::Result;

use super::config::{as_text, read_limited, read_text};
use crate::problem::problem;

pub fn read(path: &Path) -> Result<Vec<String>> {
    match path == Path::new("-") {
        true => parse("stdin", &as_text("stdin", read_limited(std::io::stdin()))?),
        false => parse(&path.display().to_string(), &read_text(path)?),
    }
}

/// An empty list is refused: it would mean whole tables.
fn parse(name: &str, text: &str) -> Result<Vec<String>> {
    let lines = text.split(['\n', '\r']).map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty());
    let tenant = |(line, number): (&str, usize)| match line.chars().find(|c| c.is_control()) {
        Some(c) => Err(problem(
            format!("{name}, line {number}: a tenant holds the character {}", c.escape_default()),
            "write one tenant on each line, with no other column, and save the file as UTF-8",
        )),
        None => Ok(line.to_owned()),
    };
    let tenants: Vec<String> = lines.map(tenant).collect::<Result<_>>()?;
    match tenants.is_empty() {
        true => Err(problem(format!("{name} lists no tenant"), "write one tenant on each line")),
        false => Ok(tenants),
    }
}
