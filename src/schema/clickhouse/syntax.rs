//! Just enough lexing to take apart the definitions that ClickHouse's catalog prints.

use super::quote;

/// Byte offsets of the characters that stand outside all quotes, with their bracket depth.
fn unquoted(sql: &str) -> impl Iterator<Item = (usize, usize)> {
    let (mut quote, mut escaped, mut depth) = (None, false, 0_usize);
    sql.char_indices().filter_map(move |(at, c)| {
        match (quote, c) {
            (Some(_), _) if escaped => escaped = false,
            (Some(_), '\\') => escaped = true,
            (Some(mark), c) if c == mark => quote = None,
            (Some(_), _) => {}
            (None, '\'' | '`' | '"') => quote = Some(c),
            (None, '(' | '[') => {
                depth += 1;
                return Some((at, depth - 1));
            }
            (None, ')' | ']') => depth = depth.saturating_sub(1),
            (None, _) => return Some((at, depth)),
        }
        None
    })
}

/// Splits at the first `separator` outside quotes and brackets.
pub fn split_once<'a>(sql: &'a str, separator: &str) -> Option<(&'a str, &'a str)> {
    let (at, _) = unquoted(sql).find(|&(at, depth)| depth == 0 && sql[at..].starts_with(separator))?;
    Some((sql[..at].trim(), sql[at + separator.len()..].trim()))
}

/// Whether the text stays inside a pair of brackets put around it.
pub fn is_balanced(sql: &str) -> bool {
    // Only the opening bracket and the final mark may stand outside.
    unquoted(&format!("({sql});")).filter(|&(_, depth)| depth == 0).count() == 2
}

/// How deep its brackets nest.
pub fn depth(sql: &str) -> usize {
    unquoted(sql).map(|(_, depth)| depth).max().unwrap_or(0)
}

/// The items of a comma-separated list.
pub fn items(mut sql: &str) -> Vec<&str> {
    let mut items = Vec::new();
    while let Some((item, rest)) = split_once(sql, ",") {
        items.push(item);
        sql = rest;
    }
    items.extend(Some(sql.trim()).filter(|last| !last.is_empty()));
    items
}

/// `Name(a, b)` as its name and arguments.
pub fn call(sql: &str) -> (&str, Vec<&str>) {
    match sql.trim().strip_suffix(')').and_then(|open| open.split_once('(')) {
        Some((name, arguments)) => (name.trim(), items(arguments)),
        None => (sql.trim(), Vec::new()),
    }
}

/// The text of a literal or of a name, quoted or not.
pub fn unquote(token: &str) -> String {
    let inside = ['\'', '`', '"'].iter().find_map(|&mark| token.strip_prefix(mark)?.strip_suffix(mark));
    inside.map_or_else(|| token.to_owned(), quote::unescape)
}

/// The bare words of an expression: function names, keywords and unquoted column names.
pub fn words(sql: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    unquoted(sql)
        .filter(|&(at, _)| sql[at..].starts_with(is_word) && !sql[..at].ends_with(is_word))
        .filter_map(|(at, _)| sql[at..].split(|c| !is_word(c)).next())
        .collect()
}

/// Whether an expression reads the named column.
pub fn mentions(sql: &str, column: &str) -> bool {
    words(sql).contains(&column) || sql.contains(&quote::name(column))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_brackets_hide_separators() {
        assert_eq!(items(r"a, f(b, c), 'd,\')', `e,`"), ["a", "f(b, c)", r"'d,\')'", "`e,`"]);
        assert_eq!(split_once("f(' TTL ') TTL d", " TTL "), Some(("f(' TTL ')", "d")));
        assert_eq!(call("Decimal(10, 2)"), ("Decimal", vec!["10", "2"]));
        assert_eq!(depth("f(g([1]), '((((') + h(2)"), 3);
        assert_eq!(words("toDate(at) + 'now'"), ["toDate", "at"]);
    }
}
