//! The foreign keys between the tables of one database.

use std::collections::BTreeMap;

use anyhow::Result;

use super::catalog::{information, naming};
use super::reader::Reader;
use crate::schema::mysql::table::{SourceColumn, SourceTable};

/// The columns `via` of `table` refer to the columns `key` of `parent`.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ForeignKey {
    pub table: String,
    pub parent: String,
    pub via: Vec<String>,
    pub key: Vec<String>,
}

/// Sorted, and without repeats.
pub fn all(reader: &Reader) -> Result<Vec<ForeignKey>> {
    let columns = [
        "TABLE_NAME",
        "CONSTRAINT_NAME",
        "ORDINAL_POSITION",
        "COLUMN_NAME",
        "REFERENCED_TABLE_SCHEMA",
        "REFERENCED_TABLE_NAME",
        "REFERENCED_COLUMN_NAME",
    ];
    let scan = information("KEY_COLUMN_USAGE", &columns, &naming(&reader.database, None));
    let mut rows = reader.scan_all(&[scan])?.concat();
    rows.retain(|row| row.get(4) == Some(&reader.database));
    rows.sort_by_cached_key(|row| row.optional::<u32>(2));
    let mut found: BTreeMap<_, ForeignKey> = BTreeMap::new();
    for row in rows {
        let foreign = found.entry((row.text(0), row.text(1))).or_default();
        (foreign.table, foreign.parent) = (row.text(0), row.text(5));
        foreign.via.push(row.text(3));
        foreign.key.push(row.text(6));
    }
    let mut found: Vec<ForeignKey> = found.into_values().collect();
    found.sort();
    found.dedup();
    Ok(found)
}

/// The collation of a text column.
pub fn collation(reader: &Reader, table: &SourceTable, column: &SourceColumn) -> Result<String> {
    let of_table = naming(&reader.database, Some(std::slice::from_ref(&table.name)));
    let columns = ["TABLE_NAME", "COLUMN_NAME", "COLLATION_NAME"];
    let rows = reader.scan_all(&[information("COLUMNS", &columns, &of_table)])?.concat();
    let found = rows.iter().find(|row| row.text(0) == table.name && row.text(1) == column.name);
    Ok(found.map(|row| row.text(2)).unwrap_or_default())
}
