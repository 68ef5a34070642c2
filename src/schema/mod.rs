//! The types, names, conditions and quoting of both sides. Nothing here talks to a server.

pub mod clickhouse;
pub mod mysql;

/// Joins the items of a list, and starts a new line where one would grow long.
pub fn wrapped<S: AsRef<str>>(items: impl IntoIterator<Item = S>, indent: &str) -> String {
    const WIDTH: usize = 175;
    let mut text = String::new();
    for item in items {
        let (item, line) = (item.as_ref(), text.rsplit('\n').next().unwrap_or_default());
        match line.len() {
            _ if text.is_empty() => {}
            used if used + item.len() > WIDTH => text += &format!(",\n{indent}"),
            _ => text += ", ",
        }
        text += item;
    }
    text
}
