//! Reading target tables from ClickHouse's catalog: two statements for any number of tables.

use std::collections::BTreeMap;

use anyhow::Result;

use super::connection::Connection;
use crate::parallel;
use crate::row::Row;
use crate::schema::clickhouse::table::{Engine, Filling, Shards, TableName, TargetColumn, TargetTable};
use crate::schema::clickhouse::types::TargetType;
use crate::schema::clickhouse::{quote, syntax};

/// Every table with one of the asked names, in any database. Columns are read for ours, and for those
/// whose name ours lacks.
pub struct Catalog {
    tables: BTreeMap<TableName, TargetTable>,
}

impl Catalog {
    pub fn read(clickhouse: &Connection, names: &[String]) -> Result<Self> {
        Self::read_in(clickhouse, &clickhouse.endpoint.database, names)
    }

    /// With the columns of another database's tables.
    pub fn read_in(clickhouse: &Connection, database: &str, names: &[String]) -> Result<Self> {
        let here = format!("database = {}", quote::text(database));
        let (tables, columns) =
            parallel::both(|| tables(clickhouse, names), || columns(clickhouse, &here, names));
        let (mut tables, mut columns) = (tables?, columns?);
        let is_missing = |name: &&String| !tables.contains_key(&TableName::new(database, *name));
        let elsewhere: Vec<String> =
            tables.keys().map(|name| &name.table).filter(is_missing).cloned().collect();
        if !elsewhere.is_empty() {
            columns.extend(self::columns(
                clickhouse,
                &format!("NOT {here} AND {IN_LOCAL_DATABASE}"),
                &elsewhere,
            )?);
        }
        for row in columns {
            if let Some(table) = tables.get_mut(&TableName::new(row.text(6), row.text(0))) {
                table.columns.push(column(&row));
            }
        }
        for table in tables.values_mut().filter(|table| table.name.database == database) {
            if let Some(shards) = &mut table.shards {
                let local = self::tables(clickhouse, std::slice::from_ref(&shards.local.table))?
                    .remove(&shards.local);
                table.views.extend(local.iter().flat_map(|local| local.views.clone()));
                shards.engine = local.map(|local| local.engine);
            }
        }
        Ok(Self { tables })
    }

    pub fn table(&self, name: &TableName) -> Option<&TargetTable> {
        self.tables.get(name)
    }

    /// Tables of the same name in other databases.
    pub fn namesakes(&self, name: &TableName) -> Vec<&TargetTable> {
        let elsewhere = |other: &&TargetTable| other.name.table == name.table && other.name != *name;
        self.tables.values().filter(elsewhere).collect()
    }
}

/// Databases with other engines (MySQL, DataLakeCatalog) would call out to their servers.
pub const IN_LOCAL_DATABASE: &str = "database IN (SELECT name FROM system.databases WHERE name = currentDatabase() \
    OR (engine IN ('Atomic', 'Ordinary', 'Replicated', 'Shared', 'Overlay') AND name != 'system'))";

/// A table's uuid in `system.tables`. The default database of an embedded server shows it only in the path.
pub const UUID: &str =
    "if(empty(uuid), extract(arrayStringConcat(data_paths), '/store/.../([0-9a-f-]{36})'), toString(uuid))";

fn tables(clickhouse: &Connection, names: &[String]) -> Result<BTreeMap<TableName, TargetTable>> {
    let rows = clickhouse.rows(&format!(
        "SELECT database, name, if(engine_full = '', engine, engine_full), comment, create_table_query, total_rows, \
         total_bytes, toJSONString(arrayZip(dependencies_database, dependencies_table)), {UUID} \
         FROM system.tables WHERE name IN ({}) AND {IN_LOCAL_DATABASE}",
        quote::list(names)
    ))?;
    rows.iter().map(|row| table(row).map(|table| (table.name.clone(), table))).collect()
}

fn columns(clickhouse: &Connection, databases: &str, names: &[String]) -> Result<Vec<Row>> {
    clickhouse.rows(&format!(
        "SELECT table, name, type, default_kind, default_expression, comment, database FROM system.columns \
         WHERE {databases} AND table IN ({}) ORDER BY table, position",
        quote::list(names)
    ))
}

fn table(row: &Row) -> Result<TargetTable> {
    let name = TableName::new(row.text(0), row.text(1));
    let engine = Engine::parse(&row.text(2));
    let views: Vec<(String, String)> = serde_json::from_str(&row.text(7))?;
    let shards = match (engine.name.as_str(), engine.arguments.as_slice()) {
        ("Distributed", [cluster, database, table, ..]) => {
            let database = Some(syntax::unquote(database)).filter(|database| !database.is_empty());
            let local = TableName::new(database.as_ref().unwrap_or(&name.database), syntax::unquote(table));
            Some(Shards { cluster: syntax::unquote(cluster), local, engine: None, staged_as: None })
        }
        _ => None,
    };
    Ok(TargetTable {
        name,
        uuid: row.text(8),
        engine,
        comment: row.text(3),
        columns: Vec::new(),
        definition: row.text(4),
        total_rows: row.optional(5),
        total_bytes: row.optional(6).unwrap_or(0),
        views: views.into_iter().map(|(database, table)| TableName::new(database, table)).collect(),
        shards,
    })
}

fn column(row: &Row) -> TargetColumn {
    let filling = match row.get(3) {
        Some("DEFAULT") => Filling::Default(row.text(4)),
        Some("MATERIALIZED") => Filling::Materialized,
        Some("ALIAS") => Filling::Alias,
        Some("EPHEMERAL") => Filling::Ephemeral,
        _ => Filling::Plain,
    };
    TargetColumn { name: row.text(1), kind: TargetType::parse(&row.text(2)), filling, comment: row.text(5) }
}
