//! Reading MySQL's catalog: three statements for any number of tables.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use mysql::consts::{ColumnFlags, ColumnType};
use mysql::prelude::Queryable;

use super::direct::classify;
use super::indexes;
use super::reader::{Link, Reader, Scan};
use crate::problem::problem;
use crate::row::{Row, single};
use crate::schema::clickhouse::syntax;
use crate::schema::clickhouse::types::TargetType;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::{Declaration, SourceColumn, SourceTable, System};
use crate::schema::mysql::types::{Kind, SourceType};

pub(super) fn information(table: &'static str, columns: &[&'static str], condition: &Condition) -> Scan {
    Scan { database: "information_schema", table, columns: columns.into(), condition: condition.clone() }
}

pub fn databases(reader: &Reader) -> Result<Vec<String>> {
    let rows = reader.scan_all(&[information("SCHEMATA", &["SCHEMA_NAME"], &Condition::everything())])?;
    Ok(rows.concat().iter().map(|row| row.text(0)).collect())
}

/// The named tables and views of the reader's database, or all of them.
pub fn tables(reader: &Reader, names: Option<&[String]>) -> Result<Vec<SourceTable>> {
    let condition = naming(&reader.database, names);
    let [tables, columns, index_parts] = <[_; 3]>::try_from(reader.scan_all(&[
        information(
            "TABLES",
            &["TABLE_NAME", "TABLE_TYPE", "TABLE_COMMENT", "TABLE_ROWS", "DATA_LENGTH", "ENGINE"],
            &condition,
        ),
        column_scan(&condition),
        indexes::scan(&reader.server, &condition),
    ])?)
    .ok()
    .context("MySQL left a catalog query unanswered")?;
    let mut found: BTreeMap<String, SourceTable> = tables
        .iter()
        .filter(|row| row.get(1) != Some("SEQUENCE"))
        .map(|row| (row.text(0), table(&reader.database, row)))
        .collect();
    for row in in_order(columns) {
        if let Some(table) = found.get_mut(&row.text(0)) {
            table.columns.push(column(&row, table.is_view));
        }
    }
    for row in in_order(index_parts) {
        if let Some(table) = found.get_mut(&row.text(0)) {
            indexes::add_part(table, &row, &reader.server);
        }
    }
    Ok(found.into_values().collect())
}

/// The columns that these tables have now. Each comes with whether it is a view.
pub fn columns(reader: &Reader, tables: &[(String, bool)]) -> Result<Vec<Vec<SourceColumn>>> {
    let names: Vec<String> = tables.iter().map(|(name, _)| name.clone()).collect();
    let rows = in_order(reader.scan_all(&[column_scan(&naming(&reader.database, Some(&names)))])?.concat());
    let of = |(name, is_view): &(String, bool)| {
        rows.iter().filter(|row| row.get(0) == Some(name)).map(|row| column(row, *is_view)).collect()
    };
    Ok(tables.iter().map(of).collect())
}

/// The names of the database's tables and views.
pub fn table_names(reader: &Reader) -> Result<Vec<String>> {
    let rows = reader.scan_all(&[information("TABLES", &["TABLE_NAME"], &naming(&reader.database, None))])?;
    Ok(rows.concat().iter().map(|row| row.text(0)).collect())
}

/// The columns that a foreign key can change when its parent changes. Where the catalog hides a
/// key's rules, as MariaDB's does from a user who may only SELECT, its columns are among them.
pub fn cascaded_columns(reader: &Reader, table: &SourceTable) -> Result<Vec<String>> {
    let name = std::slice::from_ref(&table.name);
    let constraints = Condition::one_of("CONSTRAINT_SCHEMA", &[&reader.database]);
    let found = reader.scan_all(&[
        information(
            "KEY_COLUMN_USAGE",
            &["CONSTRAINT_NAME", "COLUMN_NAME", "REFERENCED_TABLE_NAME"],
            &naming(&reader.database, Some(name)),
        ),
        information(
            "REFERENTIAL_CONSTRAINTS",
            &["CONSTRAINT_NAME", "UPDATE_RULE", "DELETE_RULE"],
            &constraints.and(&Condition::one_of("TABLE_NAME", name)),
        ),
    ])?;
    let keeps_values = |rules: &Row| {
        matches!(rules.get(1), Some("RESTRICT" | "NO ACTION")) && !rules.text(2).starts_with("SET")
    };
    let may_change = |column: &&Row| {
        column.get(2).is_some()
            && !found[1].iter().any(|rules| rules.get(0) == column.get(0) && keeps_values(rules))
    };
    Ok(found[0].iter().filter(may_change).map(|column| column.text(1)).collect())
}

/// The catalog's rows of the named tables, or of all.
pub(super) fn naming(database: &str, names: Option<&[String]>) -> Condition {
    let database = Condition::one_of("TABLE_SCHEMA", &[database]);
    names.map_or_else(|| database.clone(), |names| database.and(&Condition::one_of("TABLE_NAME", names)))
}

fn column_scan(condition: &Condition) -> Scan {
    let columns = &[
        "TABLE_NAME",
        "ORDINAL_POSITION",
        "COLUMN_NAME",
        "COLUMN_TYPE",
        "CHARACTER_SET_NAME",
        "IS_NULLABLE",
        "COLUMN_COMMENT",
        "COLUMN_DEFAULT",
        "EXTRA",
    ];
    information("COLUMNS", columns, condition)
}

/// Sorts by the position in the second column.
fn in_order(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort_by_cached_key(|row| row.optional::<u32>(1));
    rows
}

fn table(database: &str, row: &Row) -> SourceTable {
    let is_view = row.text(1).ends_with("VIEW");
    SourceTable {
        database: database.into(),
        name: row.text(0),
        is_view,
        system: System::Mysql,
        engine: row.text(5),
        comment: if is_view { String::new() } else { row.text(2) },
        estimated_rows: row.optional(3).unwrap_or(0),
        estimated_bytes: row.optional(4).unwrap_or(0),
        columns: Vec::new(),
        indexes: Vec::new(),
        lossy_indexes: Vec::new(),
    }
}

fn column(row: &Row, computed: bool) -> SourceColumn {
    SourceColumn {
        name: row.text(2),
        sql: quote::name(&row.text(2)),
        kind: SourceType { computed, ..SourceType::parse(&row.text(3), row.get(4)) },
        nullable: row.get(5) == Some("YES"),
        comment: row.text(6),
        mask: None,
        declared: Declaration {
            position: row.optional::<usize>(1).unwrap_or(0).saturating_sub(1),
            // MariaDB prints a literal with its quotes.
            default: row.get(7).map(|default| default.trim_matches('\'').into()),
            is_virtual: row.text(8).contains("VIRTUAL"),
        },
        inherited: None,
    }
}

/// The type of an expression over a table, as MySQL would send it. No row is read.
pub fn describe(reader: &Reader, table: &SourceTable, expression: &str) -> Result<SourceType> {
    let mut kind = as_sent(reader, table, expression)?;
    if kind.kind == Kind::Text {
        // Text is described in the connection's character set, on the way to which a character may be lost.
        let no_row = format!("FROM (SELECT 1) AS _clickferry LEFT JOIN {} ON FALSE", table.sql());
        let charset =
            single(reader.select(&Select::new([format!("CHARSET({expression})")], no_row))?)?.text(0);
        let own = SourceType { charset: Some(charset).filter(|charset| charset != "binary"), ..kind.clone() };
        kind = if own.is_unicode() { kind } else { own };
    }
    Ok(kind)
}

fn as_sent(reader: &Reader, table: &SourceTable, expression: &str) -> Result<SourceType> {
    let sql = Select::new([expression], format!("FROM {}", table.sql())).sql();
    match &reader.link {
        Link::Direct(direct) => direct.run(move |conn| {
            let statement = conn.prep(format!("{sql} LIMIT 0")).map_err(classify)?;
            statement.columns().first().map(result_type).context("MySQL described no column")
        }),
        Link::Gateway(gateway) => {
            // Fails with the reason where this ClickHouse passes no statement on.
            reader.select(&Select::new(["1"], "FROM DUAL"))?;
            let function = gateway.path.function(&table.database, &sql);
            let row = single(gateway.run(None, &format!("DESCRIBE {function}"), |request| request)?)?;
            unambiguous(table, expression, SourceType::seen_by_clickhouse(&TargetType::parse(&row.text(1))))
        }
    }
}

/// ClickHouse describes a TIMESTAMP with a fraction just as it does a DATETIME, and to take an
/// instant for a wall clock would move it by hours.
fn unambiguous(table: &SourceTable, sql: &str, kind: SourceType) -> Result<SourceType> {
    let lowered = sql.to_lowercase();
    let is_read_instant = |column: &SourceColumn| {
        matches!(column.kind.kind, Kind::Timestamp { .. })
            && syntax::mentions(&lowered, &column.name.to_lowercase())
    };
    if matches!(kind.kind, Kind::DateTime { digits: 1.. }) && table.columns.iter().any(is_read_instant) {
        return Err(problem(
            format!(
                "{}: through ClickHouse there is no telling whether {sql} is a TIMESTAMP or a DATETIME",
                table.name
            ),
            "open a tunnel to MySQL as well, or put the expression into a view and copy that",
        ));
    }
    Ok(kind)
}

fn result_type(column: &mysql::Column) -> SourceType {
    use ColumnType::*;
    const BINARY_CHARSET: u16 = 63;
    let sign = if column.flags().contains(ColumnFlags::UNSIGNED_FLAG) { " unsigned" } else { "" };
    let scale = column.decimals();
    let text = match column.column_type() {
        // MySQL's widths for integer expressions are estimates, so take the widest.
        MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG | MYSQL_TYPE_LONGLONG => {
            format!("bigint{sign}")
        }
        MYSQL_TYPE_YEAR => "year".into(),
        MYSQL_TYPE_BIT => "bit(64)".into(),
        MYSQL_TYPE_FLOAT | MYSQL_TYPE_DOUBLE => "double".into(),
        MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL => {
            format!("decimal({},{scale})", column.column_length().clamp(u32::from(scale).max(1), 65))
        }
        MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE => "date".into(),
        MYSQL_TYPE_DATETIME => format!("datetime({})", scale.min(6)),
        MYSQL_TYPE_TIMESTAMP => format!("timestamp({})", scale.min(6)),
        MYSQL_TYPE_TIME => format!("time({})", scale.min(6)),
        MYSQL_TYPE_JSON => "json".into(),
        MYSQL_TYPE_GEOMETRY => "geometry".into(),
        _ if column.character_set() == BINARY_CHARSET => "longblob".into(),
        _ => "longtext".into(),
    };
    SourceType { computed: true, ..SourceType::parse(&text, None) }
}
