//! How names and values enter MySQL statements. Nothing here depends on `sql_mode`.

pub fn name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn table(database: &str, table: &str) -> String {
    format!("{}.{}", name(database), name(table))
}

pub fn text(value: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || " _-.:,@/+=".contains(c);
    if value.chars().all(plain) {
        format!("'{value}'")
    } else {
        format!("_utf8mb4 {}", bytes(value.as_bytes()))
    }
}

pub fn bytes(value: &[u8]) -> String {
    format!("x'{}'", hex::encode(value))
}

/// An expression from the config. The line break ends any trailing comment in it.
pub fn expression(sql: &str) -> String {
    let may_end_in_comment = sql.contains("--") || sql.contains('#');
    format!("({sql}{})", if may_end_in_comment { "\n" } else { "" })
}
