//! How names and values enter ClickHouse statements.

use std::fmt::Write;

pub fn name(name: &str) -> String {
    enclose(name, '`')
}

pub fn text(value: &str) -> String {
    enclose(value, '\'')
}

pub fn bytes(value: &[u8]) -> String {
    match str::from_utf8(value) {
        Ok(value) => text(value),
        Err(_) => format!("unhex('{}')", hex::encode(value)),
    }
}

/// The inside of `IN (...)`.
pub fn list<S: AsRef<str>>(values: impl IntoIterator<Item = S>) -> String {
    values.into_iter().map(|value| text(value.as_ref())).collect::<Vec<_>>().join(", ")
}

/// A long text inside a statement, kept readable where a heredoc can hold it.
pub fn heredoc(tag: &str, sql: &str) -> String {
    if sql.contains('$') { text(sql) } else { format!("${tag}${sql}${tag}$") }
}

fn enclose(value: &str, mark: char) -> String {
    let mut quoted = String::from(mark);
    for c in value.chars() {
        match c {
            c if c == mark || c == '\\' => quoted.extend(['\\', c]),
            c if c.is_ascii_control() => write!(quoted, "\\x{:02X}", c as u8).unwrap(),
            c => quoted.push(c),
        }
    }
    quoted.push(mark);
    quoted
}

/// Undoes the backslash escapes of TSV fields and of literals in the catalog.
pub fn unescape(escaped: &str) -> String {
    let mut plain = String::with_capacity(escaped.len());
    let mut chars = escaped.chars();
    while let Some(c) = chars.next() {
        plain.push(match c {
            '\\' => match chars.next().unwrap_or('\\') {
                'n' => '\n',
                't' => '\t',
                'r' => '\r',
                '0' => '\0',
                'b' => '\x08',
                'f' => '\x0c',
                other => other,
            },
            c => c,
        });
    }
    plain
}
