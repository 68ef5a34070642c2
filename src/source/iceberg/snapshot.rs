//! Finding a table's current snapshot, and reading that one alone.

use anyhow::{Context, Result};
use serde::Deserialize;

use super::location::{Location, Place};
use super::relation;
use crate::problem::{problem, server_code};
use crate::retry;
use crate::row::{Row, single};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::schema::clickhouse::types::TargetType;
use crate::schema::mysql::table::{Index, SourceColumn, SourceTable, System};
use crate::source::mysql::gateway::Mount;
use crate::target::connection::Connection;

/// The parts of a metadata file that ClickHouse does not tell.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Metadata {
    table_uuid: String,
    current_snapshot_id: Option<i64>,
    current_schema_id: i64,
    schemas: Vec<Schema>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Schema {
    schema_id: i64,
    identifier_field_ids: Vec<i64>,
    fields: Vec<Field>,
}

#[derive(Deserialize)]
struct Field {
    id: i64,
    name: String,
}

#[derive(Clone)]
pub struct Snapshot {
    pub(super) clickhouse: Connection,
    pub location: Location,
    /// `None` for a table that has had no commit yet.
    pub id: Option<i64>,
    /// Each with what selects it.
    columns: Vec<(SourceColumn, String)>,
    /// Differs between two tables that were at one location in turn, where the metadata tells.
    pub table_uuid: String,
    /// The table's identifier fields.
    key: Vec<String>,
}

impl Snapshot {
    pub fn current(clickhouse: &Connection, location: &Location) -> Result<Self> {
        if !clickhouse.server.at_least(25, 8) {
            return Err(problem(
                format!("ClickHouse {} does not apply Iceberg's equality deletes", clickhouse.server.version),
                "upgrade ClickHouse to 25.8 or later",
            ));
        }
        let mut snapshot = Self {
            clickhouse: clickhouse.clone(),
            location: location.clone(),
            id: None,
            columns: Vec::new(),
            table_uuid: String::new(),
            key: Vec::new(),
        };
        let metadata = match &location.place {
            Place::Table(name) => snapshot.history(name),
            _ => snapshot.newest_metadata(),
        }?;
        snapshot.id = metadata.current_snapshot_id.filter(|&id| id != -1);
        snapshot.table_uuid = metadata.table_uuid;
        if let Some(schema) =
            metadata.schemas.iter().find(|schema| schema.schema_id == metadata.current_schema_id)
        {
            let name = |id: &i64| Some(schema.fields.iter().find(|field| field.id == *id)?.name.clone());
            snapshot.key =
                schema.identifier_field_ids.iter().map(name).collect::<Option<_>>().unwrap_or_default();
        }
        let described =
            snapshot.rows(&format!("DESCRIBE {} SETTINGS {}", location.rows(), snapshot.settings()))?;
        let column =
            |row: &Row| relation::column(&row.text(0), &TargetType::parse(&row.text(1)), row.text(4));
        snapshot.columns = described.iter().map(column).collect();
        Ok(snapshot)
    }

    fn rows(&self, sql: &str) -> Result<Vec<Row>> {
        let rows = retry::when_lost(|| self.clickhouse.request(sql).password(&self.location.secret).rows());
        rows.map_err(|error| unreadable(&self.location, error))
    }

    /// Files are named `v12.metadata.json` or `00012-<uuid>.metadata.json`. The highest number is
    /// the one that ClickHouse reads too.
    fn newest_metadata(&self) -> Result<Metadata> {
        let files =
            |files: &str, format| self.location.metadata(files, format).context("a catalog has no files");
        let names = self.rows(&format!("SELECT _file FROM {}", files("*.metadata.json*", "One")?))?;
        let version = |name: &str| name.trim_start_matches('v').split(['.', '-']).next()?.parse::<u64>().ok();
        let newest = names
            .iter()
            .map(|row| row.text(0))
            .filter(|name| version(name).is_some())
            .max_by_key(|name| version(name));
        let newest = newest.ok_or_else(|| {
            problem(
                format!("ClickHouse finds no Iceberg metadata under {}", self.location.place),
                "give the table's own folder, which holds `metadata` and `data`, as ClickHouse's machine sees it",
            )
        })?;
        let compression = if newest.contains(".gz") { "gzip" } else { "none" };
        let file = files(&newest, &format!("RawBLOB', 'json String', '{compression}"))?;
        let text = single(self.rows(&format!("SELECT json FROM {file}"))?)?.text(0);
        serde_json::from_str(&text).with_context(|| format!("{newest} is no Iceberg metadata"))
    }

    /// The current snapshot is the one of its line that is no other's parent.
    fn history(&self, name: &TableName) -> Result<Metadata> {
        let (database, table) = (quote::text(&name.database), quote::text(&name.table));
        let catalogs = "SETTINGS show_data_lake_catalogs_in_system_tables = 1";
        let engine = self.rows(&format!(
            "SELECT engine FROM system.tables WHERE database = {database} AND name = {table} {catalogs}"
        ))?;
        if !engine.first().is_some_and(|row| row.text(0).starts_with("Iceberg")) {
            return Err(problem(
                format!("ClickHouse has no Iceberg table {name}"),
                format!("SHOW TABLES FROM {} lists the names", quote::name(&name.database)),
            ));
        }
        let line = self.rows(&format!(
            "SELECT toInt64(snapshot_id), toInt64(parent_id) FROM system.iceberg_history \
             WHERE database = {database} AND table = {table} AND is_current_ancestor {catalogs}"
        ))?;
        let current = line.iter().find(|row| line.iter().all(|other| other.get(1) != row.get(0)));
        // Without one, rows would be passed over as if the table were new.
        if current.is_none() && !self.rows(&format!("SELECT 1 FROM {} LIMIT 1", name.sql()))?.is_empty() {
            return Err(problem(
                format!("system.iceberg_history shows no snapshot of {name}"),
                "GRANT SHOW TABLES ON *.* to the ClickHouse user, or give the table's folder or S3 URL instead",
            ));
        }
        Ok(Metadata {
            current_snapshot_id: current.map(|row| row.number(0)).transpose()?,
            ..Metadata::default()
        })
    }

    /// The snapshot as a source table called `name`.
    pub(super) fn table(&self, name: &str) -> SourceTable {
        // It gives new tables their order and errors their key. Nothing can seek in it.
        let key = Index { name: "PRIMARY".into(), unique: true, columns: self.key.clone(), partial: true };
        SourceTable {
            database: self.location.place.to_string(),
            name: name.into(),
            is_view: false,
            system: System::Iceberg,
            engine: String::new(),
            comment: String::new(),
            estimated_rows: 0,
            estimated_bytes: 0,
            columns: self.columns.iter().map(|(column, _)| column.clone()).collect(),
            indexes: if self.key.is_empty() { Vec::new() } else { vec![key] },
            lossy_indexes: Vec::new(),
        }
    }

    /// Pins the snapshot. Counts that ClickHouse takes from file metadata ignore equality deletes,
    /// and its Iceberg reader fails on a guard that is moved into PREWHERE.
    fn settings(&self) -> String {
        let pin = self.id.map(|id| format!(", iceberg_snapshot_id = {id}")).unwrap_or_default();
        format!(
            "optimize_trivial_count_query = 0, optimize_count_from_files = 0, use_cache_for_count_from_files = 0, \
             optimize_move_to_prewhere = 0, query_plan_optimize_prewhere = 0{pin}"
        )
    }

    /// The way to the snapshot's rows.
    pub(super) fn mount(&self) -> Mount {
        let columns: Vec<&str> = self.columns.iter().map(|(_, select)| select.as_str()).collect();
        // A first commit that lands meanwhile is no part of this snapshot.
        let limit = if self.id.is_some() { "" } else { " LIMIT 0" };
        let rows = format!("(SELECT {} FROM {} AS t{limit})", columns.join(", "), self.location.rows());
        Mount::subquery(rows, self.settings())
    }
}

fn unreadable(location: &Location, error: anyhow::Error) -> anyhow::Error {
    let hint = match location.place {
        _ if server_code(&error).is_none() => return error,
        Place::Folder(_) => {
            "the folder must be on ClickHouse's machine, inside its user_files_path, and the user needs the FILE grant"
        }
        Place::S3(_) => {
            "check the URL, the user's S3 grant, and CLICKFERRY_S3_ACCESS_KEY_ID and CLICKFERRY_S3_SECRET_ACCESS_KEY"
        }
        Place::Table(_) => "check the name, and that the user may read the table and system.iceberg_history",
    };
    problem(format!("ClickHouse cannot read the Iceberg table {}: {error:#}", location.place), hint)
}
