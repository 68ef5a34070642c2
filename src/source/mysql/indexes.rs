//! A table's indexes in the catalog: those to read by, and those to keep MySQL away from.

use super::catalog::information;
use super::reader::Scan;
use super::server::MysqlServer;
use crate::row::Row;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::table::{Index, SourceTable};
use crate::version::at_least;

/// A row for each column of each index.
pub fn scan(server: &MysqlServer, condition: &Condition) -> Scan {
    let everywhere = [
        "TABLE_NAME",
        "SEQ_IN_INDEX",
        "INDEX_NAME",
        "NON_UNIQUE",
        "COLUMN_NAME",
        "SUB_PART",
        "INDEX_TYPE",
        "COMMENT",
    ];
    let newer: &[&str] = match (server.is_mariadb(), &server.version) {
        (true, version) if at_least(version, &[10, 6]) => &["IGNORED"],
        (false, version) if at_least(version, &[8, 0, 13]) => &["IS_VISIBLE", "EXPRESSION"],
        (false, version) if at_least(version, &[8]) => &["IS_VISIBLE"],
        _ => &[],
    };
    information("STATISTICS", &[&everywhere, newer].concat(), condition)
}

/// Takes a row of [`scan`]. The rows of one index must come in order.
pub fn add_part(table: &mut SourceTable, row: &Row, server: &MysqlServer) {
    let (name, indexes) = (row.text(2), &mut table.indexes);
    // A hint fails if it names a disabled, ignored or invisible index.
    let hidden = if server.is_mariadb() { "YES" } else { "NO" };
    if row.get(7) == Some("disabled") || row.get(8) == Some(hidden) || table.lossy_indexes.contains(&name) {
        return;
    }
    // A multi-valued index has no entry for a row whose array is empty, and yet MySQL looks rows up
    // by the columns before the array: https://bugs.mysql.com/118299
    if row.get(1) != Some("1") && row.text(9).ends_with(" array)") {
        indexes.retain(|index| index.name != name);
        return table.lossy_indexes.push(name);
    }
    let at = indexes.iter().position(|index| index.name == name).unwrap_or_else(|| {
        indexes.push(Index { name, unique: row.get(3) == Some("0"), columns: Vec::new(), partial: false });
        indexes.len() - 1
    });
    indexes[at].columns.push(row.text(4));
    indexes[at].partial |= row.get(5).is_some() || row.get(6) != Some("BTREE");
}
