//! Small questions about single tables. A system table costs as much to ask about one as about
//! fifty, so those that a run's tables have at the same time are asked together.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;

use super::catalog::UUID;
use super::connection::Connection;
use super::state::Footprint;
use crate::batch::Batch;
use crate::plan::work_tables::BASE;
use crate::row::Row;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName};

/// A table's row in `system.tables`. All is empty for one that does not exist.
#[derive(Debug, Clone, Default)]
pub struct Listed {
    pub uuid: String,
    pub definition: String,
    /// Masked rows included.
    pub stored_rows: Option<u64>,
    /// Whether its database can exchange tables, and detach them.
    pub is_atomic: bool,
}

#[derive(Default)]
pub struct Lookups {
    listed: Batch<Vec<TableName>, Vec<Listed>>,
    footprints: Batch<TableName, Option<Footprint>>,
    bases: Batch<String, Vec<String>>,
}

/// `column` holds a table's name.
fn among<'t>(tables: impl Iterator<Item = &'t TableName> + Clone, column: &str) -> String {
    let databases = BTreeSet::from_iter(tables.clone().map(|table| &table.database));
    format!(
        "database IN ({}) AND {column} IN ({})",
        quote::list(databases),
        quote::list(tables.map(|table| &table.table))
    )
}

fn by_name(rows: &[Row]) -> HashMap<TableName, &Row> {
    rows.iter().map(|row| (TableName::new(row.text(0), row.text(1)), row)).collect()
}

impl Connection {
    pub fn listed<const N: usize>(&self, tables: [&TableName; N]) -> Result<[Listed; N]> {
        let found = self.lookups.listed.ask(tables.map(TableName::clone).into(), |asked| {
            let rows = self.rows(&format!(
                "SELECT database, name, {UUID}, create_table_query, total_rows, \
                 database IN (SELECT name FROM system.databases WHERE engine IN ('Atomic', 'Overlay')) FROM system.tables WHERE {}",
                among(asked.iter().flatten(), "name")
            ))?;
            let rows = by_name(&rows);
            let listed = |table: &TableName| {
                rows.get(table).map_or_else(Listed::default, |row| Listed {
                    uuid: row.text(2),
                    definition: row.text(3),
                    stored_rows: row.optional(4),
                    is_atomic: row.text(5) == "1",
                })
            };
            Ok(asked.iter().map(|tables| tables.iter().map(listed).collect()).collect())
        })?;
        Ok(std::array::from_fn(|at| found[at].clone()))
    }

    /// `None` if the user may not see parts.
    pub fn footprint(&self, table: &TableName) -> Result<Option<Footprint>> {
        self.lookups.footprints.ask(table.clone(), |tables| {
            let (named, of_tables) = (among(tables.iter(), "name"), among(tables.iter(), "table"));
            let rows = self.rows_if_allowed(&format!(
                "SELECT database, table, max(id), max(definition), max(block), max(mutation), sum(unfinished) FROM ( \
                 SELECT database, name AS table, {UUID} AS id, \
                 hex(cityHash64(substring(create_table_query, position(create_table_query, ' (`')))) AS definition, \
                 0 AS block, 0 AS mutation, 0 AS unfinished FROM system.tables WHERE {named} \
                 UNION ALL SELECT database, table, '', '', max_block_number, 0, 0 FROM system.parts WHERE {of_tables} AND active \
                 UNION ALL SELECT database, table, '', '', 0, arrayMax(`block_numbers.number`), NOT is_done \
                 FROM system.mutations WHERE {of_tables}) GROUP BY database, table"
            ))?;
            let rows = rows.as_deref().map(by_name);
            let footprint = |row: &&Row| {
                let (block, mutation, unfinished) = (row.number(4)?, row.number(5)?, row.number(6)?);
                Ok(Footprint { uuid: row.text(2), definition: row.text(3), block, mutation, unfinished })
            };
            let of = |table| rows.as_ref().map(|rows| rows.get(table).map_or(Ok(Footprint::default()), footprint)).transpose();
            tables.iter().map(of).collect()
        })
    }

    /// The names of all runs' bases in a work database.
    pub fn bases(&self, database: &str) -> Result<Vec<String>> {
        self.lookups.bases.ask(database.into(), |databases| {
            let rows = self.rows(&format!(
                "SELECT name FROM system.tables WHERE database IN ({}) AND match(name, '^{OWN_PREFIX}.*_{BASE}[0-9]+$')",
                quote::list(BTreeSet::from_iter(databases))
            ))?;
            Ok(vec![rows.iter().map(|row| row.text(0)).collect(); databases.len()])
        })
    }
}
