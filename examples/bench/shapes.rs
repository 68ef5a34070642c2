//! The tables that are copied, and how they come to exist on both servers.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Result, anyhow, ensure};

use crate::Bench;

/// Owns 70% of the contacts.
pub const LARGE_TENANT: u32 = 42;
/// Owns about 6,000 contacts.
pub const SMALL_TENANT: u32 = 100;

/// What a table can be split by, for the contenders that are told rather than find out.
#[derive(Clone, Copy, PartialEq)]
pub enum Key {
    Integer,
    HexText,
    None,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub name: &'static str,
    pub title: &'static str,
    pub key: Key,
    /// Rows in the one table, or else the number of tables.
    size: u64,
    pub many_tables: bool,
    /// What the statement by hand selects.
    pub select_list: &'static str,
    source_sql: &'static str,
    target_sql: &'static str,
}

macro_rules! shape {
    ($name:literal, $title:literal, $key:expr, $size:expr) => {
        Shape {
            name: $name,
            title: $title,
            key: $key,
            size: $size,
            many_tables: false,
            select_list: "*",
            source_sql: include_str!(concat!("sql/", $name, ".mysql.sql")),
            target_sql: include_str!(concat!("sql/", $name, ".clickhouse.sql")),
        }
    };
}

pub const CONTACTS: Shape = Shape {
    select_list: "id, toString(org_id), toString(segment), email, first_name, company, stage,
        ifNull(overwritten, 0), ifNull(is_marketing, 0), score, revenue, props, created_at,
        updated_at",
    ..shape!("contacts", "Contacts", Key::Integer, 4_000_000)
};

pub const TENTH_OF_CONTACTS: Shape = Shape { name: "contacts_tenth", size: CONTACTS.size / 10, ..CONTACTS };

pub const TINY: Shape = Shape { many_tables: true, ..shape!("tiny", "Many tiny tables", Key::Integer, 300) };

/// Each is sized so that the statement by hand takes a few seconds.
pub const LARGE: [Shape; 6] = [
    shape!("narrow", "Narrow numbers", Key::Integer, 4_000_000),
    shape!("wide_text", "Wide text", Key::Integer, 330_000),
    shape!("blobs", "1 MiB blobs", Key::Integer, 800),
    shape!("text_key", "Random text key", Key::HexText, 2_500_000),
    shape!("composite", "Composite key, wide text, a FLOAT", Key::None, 1_200_000),
    shape!("no_key", "No key", Key::None, 2_500_000),
];

/// One tenant, or all, of a shape that is in MySQL, and the ClickHouse database it goes to.
#[derive(Clone)]
pub struct Scope<'a> {
    pub bench: &'a Bench,
    pub shape: Shape,
    pub tables: Vec<String>,
    pub tenant: Option<u32>,
    pub target_database: String,
}

impl<'a> Scope<'a> {
    pub fn seed(bench: &'a Bench, shape: Shape, tenant: Option<u32>) -> Result<Self> {
        let size = shape.size * bench.percent / 100;
        let tables = if shape.many_tables {
            (0..size).map(|n| format!("{}_{n:03}", shape.name)).collect()
        } else {
            vec![shape.name.to_owned()]
        };
        let scope = Self { bench, shape, tables, tenant, target_database: shape.name.into() };
        scope.fill_source(size)?;
        Ok(scope)
    }

    fn fill_source(&self, size: u64) -> Result<()> {
        let (mysql, name) = (&self.bench.servers.mysql, self.shape.name);
        let sql = self.shape.source_sql.replace("{rows}", &size.to_string());
        let mut recipe = DefaultHasher::new();
        (&sql, size).hash(&mut recipe);
        let recipe = recipe.finish();

        mysql.execute(include_str!("sql/setup.mysql.sql"));
        let seeded = format!("SELECT 1 FROM bench.seeded WHERE name = '{name}' AND recipe = {recipe}");
        if !mysql.rows(&seeded).is_empty() {
            return Ok(());
        }
        eprintln!("seeding {name}");
        mysql.execute(&format!(
            "DELETE FROM bench.seeded WHERE name = '{name}';
             DROP DATABASE IF EXISTS {name}; CREATE DATABASE {name}"
        ));
        self.in_mysql(&format!("SET sql_log_bin = 0; {sql} ANALYZE TABLE {{table}}"))?;
        mysql.execute(&format!("INSERT INTO bench.seeded VALUES ('{name}', {recipe})"));
        self.wait_for_flush();
        Ok(())
    }

    /// Otherwise InnoDB writes the new pages in the background, during the first contender's run.
    fn wait_for_flush(&self) {
        let mysql = &self.bench.servers.mysql;
        mysql.execute(&format!(
            "USE {}; FLUSH TABLES {} FOR EXPORT; UNLOCK TABLES",
            self.shape.name,
            self.tables.join(", ")
        ));
    }

    /// Runs the statements once for each table, which `{table}` stands for.
    pub fn in_mysql(&self, sql: &str) -> Result<()> {
        let mysql = &self.bench.servers.mysql;
        for table in &self.tables {
            (mysql.try_query(Some(self.shape.name), &sql.replace("{table}", table)))
                .map_err(|error| anyhow!(error))?;
        }
        Ok(())
    }

    /// Runs the statement once for each table, which `{table}` stands for.
    pub fn in_clickhouse(&self, sql: &str) -> Result<()> {
        let clickhouse = &self.bench.servers.clickhouse;
        for table in &self.tables {
            (clickhouse.try_query(&self.target_database, &sql.replace("{table}", table)))
                .map_err(|error| anyhow!(error))?;
        }
        Ok(())
    }

    pub fn create_empty_target(&self) -> Result<()> {
        let create = format!("CREATE DATABASE IF NOT EXISTS {}", self.target_database);
        self.bench.servers.clickhouse.query(&create);
        self.drop_target()?;
        self.in_clickhouse(self.shape.target_sql)
    }

    /// Synchronous, so that no merge or cleanup runs into the next measurement.
    pub fn drop_target(&self) -> Result<()> {
        self.in_clickhouse("DROP TABLE IF EXISTS {table} SYNC")
    }

    /// The MySQL condition that selects the scope.
    pub fn condition(&self) -> String {
        self.tenant.map_or("TRUE".into(), |tenant| format!("org_id = {tenant}"))
    }

    /// Whether an expert would read by primary key, not through the tenant index.
    pub fn favours_primary_key(&self) -> bool {
        self.shape.key != Key::None && self.tenant.is_none_or(|tenant| tenant == LARGE_TENANT)
    }

    pub fn source_rows(&self) -> Result<u64> {
        let (database, condition) = (self.shape.name, self.condition());
        let count = |table| {
            let sql = format!("SELECT COUNT(*) FROM {database}.{table} WHERE {condition}");
            Ok(self.bench.servers.mysql.value(&sql).parse::<u64>()?)
        };
        self.tables.iter().map(count).sum()
    }

    pub fn expect_target_rows(&self, expected: u64) -> Result<()> {
        let count = format!(
            "SELECT count() FROM merge('{}', '^{}(_[0-9]+)?$')",
            self.target_database, self.shape.name
        );
        let rows: u64 = self.bench.servers.clickhouse.query(&count).parse()?;
        ensure!(rows == expected, "ClickHouse has {rows} rows, not {expected}");
        Ok(())
    }
}
