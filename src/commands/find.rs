//! Looking for tables in every database of both servers.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Serialize;
use wildmatch::WildMatch;

use crate::parallel;
use crate::plan::job::Selection;
use crate::plan::scope;
use crate::plan::table::tenant_column;
use crate::problem::{nearest_hint, problem, server_code};
use crate::row::{Row, single};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName, TargetTable};
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::{SourceTable, same_name};
use crate::schema::mysql::types::Kind;
use crate::source::Source;
use crate::source::mysql::reader::{Reader, Scan};
use crate::source::mysql::{Mysql, catalog};
use crate::target::catalog::{Catalog, IN_LOCAL_DATABASE};
use crate::target::connection::Connection;

const MYSQL_OWN: [&str; 4] = ["mysql", "sys", "information_schema", "performance_schema"];
/// MySQL's statistics can be a day old, so tables up to this size are counted.
const COUNTED_UP_TO: u64 = 100_000;

#[derive(Debug, Serialize)]
pub struct Found {
    pub server: String,
    pub database: String,
    pub table: String,
    /// Whether the server's URL names this database.
    pub in_url: bool,
    /// `table` or `view` in MySQL, and the engine in ClickHouse.
    pub kind: String,
    pub rows: Option<u64>,
    pub rows_estimated: bool,
    pub bytes: u64,
    pub tenant_column: Option<String>,
    pub tenants: Vec<TenantRows>,
    #[serde(skip)]
    columns: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct TenantRows {
    pub tenant: String,
    /// `None` without a tenant column, or without the grant.
    pub rows: Option<u64>,
}

const CLICKHOUSE: &str = "ClickHouse";

/// Adds what one shard has. ClickHouse's tables stand once, at the end.
pub fn add_shard(found: &mut Vec<Found>, mut tables: Vec<Found>, address: &str) {
    tables
        .iter_mut()
        .filter(|table| table.server != CLICKHOUSE)
        .for_each(|table| table.server += &format!(" {address}"));
    found.retain(|table| table.server != CLICKHOUSE);
    found.extend(tables);
}

struct Pattern<'a> {
    text: &'a str,
    wild: WildMatch,
}

impl<'a> Pattern<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, wild: WildMatch::new_case_insensitive(&text.replace('%', "*")) }
    }

    /// With its database if the pattern has a dot.
    fn spelling(&self, name: &TableName) -> String {
        if self.text.contains('.') { name.to_string() } else { name.table.clone() }
    }

    fn fits(&self, name: &TableName) -> bool {
        self.wild.matches(&name.table) || self.wild.matches(&self.spelling(name))
    }

    fn require_match<'n>(&self, names: impl Iterator<Item = &'n TableName> + Clone) -> Result<()> {
        if names.clone().any(|name| self.fits(name)) {
            return Ok(());
        }
        let known: BTreeSet<String> = names.map(|name| self.spelling(name)).collect();
        Err(problem(
            format!("neither server shows this user a table like `{}`", self.text),
            nearest_hint(self.text, known.iter().map(String::as_str)),
        ))
    }
}

pub fn run(
    mysql: &Mysql,
    clickhouse: &Connection,
    patterns: &[String],
    selection: &Selection,
    jobs: usize,
) -> Result<Vec<Found>> {
    let (in_mysql, in_clickhouse) = parallel::both(|| mysql_names(mysql), || clickhouse_names(clickhouse));
    let (in_mysql, in_clickhouse) = (in_mysql?, in_clickhouse?);
    let patterns: Vec<Pattern> = patterns.iter().map(|text| Pattern::new(text)).collect();
    patterns.iter().try_for_each(|pattern| pattern.require_match(in_mysql.iter().chain(&in_clickhouse)))?;
    let is_asked = |name: &TableName| patterns.iter().any(|pattern| pattern.fits(name));
    // A table that the config renames is found under its target's name too.
    let source_of = |target: &str| {
        let renamed =
            selection.configured.iter().find(|(_, options)| options.target.as_deref() == Some(target));
        renamed.map(|(source, _)| TableName::new(&mysql.reader.database, source))
    };
    let sources = parallel::map(
        &by_database(in_mysql.iter().filter(|name| is_asked(name))),
        jobs,
        |(database, names)| {
            let reader = Reader { database: database.clone(), ..mysql.reader.clone() };
            catalog::tables(&reader, Some(names))
        },
    );
    let sources = sources.into_iter().collect::<Result<Vec<_>>>()?.concat();
    let wanted =
        |name: &&TableName| is_asked(name) || source_of(&name.table).is_some_and(|source| is_asked(&source));
    let mut targets = Vec::new();
    for (database, names) in by_database(in_clickhouse.iter().filter(wanted)) {
        let catalog = Catalog::read_in(clickhouse, &database, &names)?;
        targets
            .extend(names.iter().filter_map(|name| catalog.table(&TableName::new(&database, name)).cloned()));
    }
    let named_column = |table: &str| selection.options(table).tenant_column;
    let mut found = parallel::map(&sources, jobs, |source| {
        measure_source(mysql, source, named_column(&source.name), &selection.tenants)
    });
    found.extend(parallel::map(&targets, jobs, |target| {
        let table = source_of(&target.name.table).unwrap_or_else(|| target.name.clone()).table;
        let source = sources.iter().find(|source| source.name == table);
        measure_target(clickhouse, target, source, named_column(&table), &selection.tenants)
    }));
    let found = found.into_iter().collect::<Result<Vec<_>>>()?;
    match &selection.tenant_column {
        Some(name) if found.iter().all(|table| table.tenant_column.is_none()) => Err(problem(
            format!("none of these tables has a column `{name}`"),
            nearest_hint(name, found.iter().flat_map(|table| &table.columns).map(String::as_str)),
        )),
        _ => Ok(found),
    }
}

fn names(rows: &[Row]) -> impl Iterator<Item = TableName> {
    rows.iter().map(|row| TableName::new(row.text(0), row.text(1)))
}

fn mysql_names(mysql: &Mysql) -> Result<Vec<TableName>> {
    let rows = mysql.reader.scan_all(&[Scan {
        database: "information_schema",
        table: "TABLES",
        columns: vec!["TABLE_SCHEMA", "TABLE_NAME"],
        condition: Condition::everything(),
    }])?;
    Ok(names(&rows.concat()).filter(|name| !MYSQL_OWN.contains(&name.database.as_str())).collect())
}

fn clickhouse_names(clickhouse: &Connection) -> Result<Vec<TableName>> {
    let rows = clickhouse.rows(&format!(
        "SELECT database, name FROM system.tables WHERE {IN_LOCAL_DATABASE} \
         AND NOT startsWith(name, '{OWN_PREFIX}') AND NOT startsWith(name, '.inner') ORDER BY name"
    ))?;
    Ok(names(&rows).collect())
}

fn by_database<'a>(names: impl Iterator<Item = &'a TableName>) -> Vec<(String, Vec<String>)> {
    let mut databases = BTreeMap::<String, Vec<String>>::new();
    names.for_each(|name| databases.entry(name.database.clone()).or_default().push(name.table.clone()));
    databases.into_iter().collect()
}

/// A table that may be seen but not read, or a broken view, is still worth listing.
fn unless_rejected(count: Result<u64>) -> Result<Option<u64>> {
    count.map(Some).or_else(|error| server_code(&error).map(|_| None).ok_or(error))
}

fn each_tenant(tenants: &[String], count: impl Fn(&str) -> Result<Option<u64>>) -> Result<Vec<TenantRows>> {
    tenants.iter().map(|tenant| Ok(TenantRows { tenant: tenant.clone(), rows: count(tenant)? })).collect()
}

fn measure_source(
    mysql: &Mysql,
    table: &SourceTable,
    named: Option<String>,
    tenants: &[String],
) -> Result<Found> {
    let reader = &mysql.reader;
    let mut counted = None;
    if !table.is_view && table.estimated_rows < COUNTED_UP_TO && reader.tables_only().is_none() {
        let first = format!("(SELECT 1 FROM {} LIMIT {COUNTED_UP_TO}) AS first_rows", table.sql());
        let count = reader.select(&Select::new(["COUNT(*)"], format!("FROM {first}")));
        counted = unless_rejected(count.and_then(|rows| single(rows)?.number(0)))?;
    }
    let column = tenant_column(&table.name, named.as_deref(), |name| table.column(name)).unwrap_or(None);
    let count = |value: &str| match column
        .map(|column| scope::bytes(&table.name, column, value).map(|bytes| scope::holding(column, &[&bytes])))
    {
        None => Ok(None),
        Some(Ok(filter)) => unless_rejected(Source::count(mysql, table, &filter)),
        // The column cannot hold this tenant.
        Some(Err(_)) => Ok(Some(0)),
    };
    Ok(Found {
        server: "MySQL".into(),
        database: table.database.clone(),
        table: table.name.clone(),
        in_url: table.database == reader.database,
        kind: if table.is_view { "view" } else { "table" }.into(),
        rows: counted.or((!table.is_view).then_some(table.estimated_rows)),
        rows_estimated: !table.is_view && counted.is_none_or(|rows| rows == COUNTED_UP_TO),
        bytes: table.estimated_bytes,
        tenant_column: column.map(|column| column.name.clone()),
        tenants: each_tenant(tenants, count)?,
        columns: table.columns.iter().map(|column| column.name.clone()).collect(),
    })
}

/// `source` is a MySQL table of that name, whose column says how a binary tenant is spelled.
fn measure_target(
    clickhouse: &Connection,
    table: &TargetTable,
    source: Option<&SourceTable>,
    named: Option<String>,
    tenants: &[String],
) -> Result<Found> {
    let find = |name: &str| table.columns.iter().find(|column| same_name(&column.name, name));
    let column = tenant_column(&table.name.table, named.as_deref(), find).unwrap_or(None);
    // A read of any other engine could call out to a server, or consume a queue.
    let holds_rows = table.total_rows.is_some() || table.shards.is_some();
    let count = |value: &str| {
        let Some(column) = column.filter(|_| holds_rows) else { return Ok(None) };
        let binary = source.and_then(|source| source.column(&column.name));
        let binary = binary.filter(|own| matches!(own.kind.kind, Kind::Binary { .. }));
        let bytes = binary.and_then(|own| scope::bytes(&table.name.table, own, value).ok());
        let is_binary = bytes.is_some();
        let bytes = bytes.unwrap_or_else(|| value.into());
        let Some(literal) = scope::literal(&column.kind.base, &bytes, is_binary) else { return Ok(Some(0)) };
        unless_rejected(clickhouse.count(&table.live(&format!("{} = {literal}", quote::name(&column.name)))))
    };
    Ok(Found {
        server: CLICKHOUSE.into(),
        database: table.name.database.clone(),
        table: table.name.table.clone(),
        in_url: table.name.database == clickhouse.endpoint.database,
        kind: table.engine.name.clone(),
        rows: table.total_rows,
        // Rows that are yet to be folded are in the total.
        rows_estimated: table.engine.folds(),
        bytes: table.total_bytes,
        tenant_column: column.map(|column| column.name.clone()),
        tenants: each_tenant(tenants, count)?,
        columns: table.columns.iter().map(|column| column.name.clone()).collect(),
    })
}
