//! What the catalog says of a source table.

use std::sync::Arc;

use super::link::Link;
use super::quote;
use super::types::SourceType;
use crate::mask::Mask;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceColumn {
    pub name: String,
    /// What reads the column in MySQL: its quoted name, or the config's `from`.
    pub sql: String,
    pub kind: SourceType,
    pub nullable: bool,
    pub comment: String,
    /// What ClickHouse gets in place of its values. Only a plan's columns have one.
    pub mask: Option<Mask>,
    pub declared: Declaration,
    /// Set for the tenant column of a child, which `sql` reads from its parent.
    pub inherited: Option<Arc<Link>>,
}

/// What only a table's own column has, and an expression lacks.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Declaration {
    /// From 0, among all of the table's columns: also those that this user may not see.
    pub position: usize,
    pub default: Option<String>,
    /// Whether MySQL computes it from other columns at each read.
    pub is_virtual: bool,
}

impl SourceColumn {
    pub fn is_expression(&self) -> bool {
        self.sql != quote::name(&self.name)
    }

    pub fn is_hashed(&self) -> bool {
        self.mask == Some(Mask::Hash)
    }

    /// What is to be cast, for messages.
    pub fn cast_from(&self) -> &str {
        if self.is_hashed() { "a hash of 64 characters" } else { &self.kind.text }
    }

    /// The way to the table that really holds this column, nearest parent first.
    pub fn links(&self) -> impl Iterator<Item = &Link> {
        std::iter::successors(self.inherited.as_deref(), |link| link.tenant.inherited.as_deref())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Index {
    pub name: String,
    pub unique: bool,
    pub columns: Vec<String>,
    /// Whether it holds a prefix of a column or a masked one, or is no B-tree: it cannot be walked in key order.
    pub partial: bool,
}

impl Index {
    /// Makes MySQL read by this index. It starts with a space.
    pub fn hint(&self) -> String {
        format!(" FORCE INDEX ({})", quote::name(&self.name))
    }
}

/// What holds a source table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum System {
    Mysql,
    Iceberg,
}

/// What the SQL that reads a source depends on.
#[derive(Debug, Clone, Copy)]
pub struct Dialect {
    pub is_utc: bool,
    /// Whether the order of a geometry's axes must be asked for, as from MySQL 8 on.
    pub has_axis_order: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceTable {
    pub database: String,
    pub name: String,
    pub is_view: bool,
    pub system: System,
    /// Empty for a view, and outside MySQL.
    pub engine: String,
    pub comment: String,
    /// The optimiser's statistics, which can be a day old.
    pub estimated_rows: u64,
    pub estimated_bytes: u64,
    pub columns: Vec<SourceColumn>,
    pub indexes: Vec<Index>,
    /// The names of further indexes, by which MySQL would find too few rows.
    pub lossy_indexes: Vec<String>,
}

impl SourceTable {
    /// What holds the table, for messages.
    pub fn system(&self) -> &'static str {
        match self.system {
            System::Mysql => "MySQL",
            System::Iceberg => "Iceberg",
        }
    }

    /// Whether a transaction sees the table as it was when it began. A view is taken to.
    pub fn has_snapshots(&self) -> bool {
        ["", "InnoDB", "RocksDB", "TokuDB"].iter().any(|engine| same_name(engine, &self.engine))
    }

    /// By its statistics.
    pub fn is_tiny(&self) -> bool {
        !self.is_view && self.estimated_bytes <= 256 << 10
    }

    /// Statistics that show few rows may be from before the table was filled.
    pub fn may_have_wide_rows(&self) -> bool {
        let is_unsure =
            self.estimated_rows < 100_000 && self.columns.iter().any(|column| column.kind.is_large());
        is_unsure || self.estimated_bytes / self.estimated_rows.max(1) >= 512
    }

    pub fn sql(&self) -> String {
        quote::table(&self.database, &self.name)
    }

    /// What to put after FROM. Further index hints may follow.
    pub fn for_reading(&self) -> String {
        let ignored = self.lossy_indexes.iter().map(|name| format!(" IGNORE INDEX ({})", quote::name(name)));
        self.sql() + &ignored.collect::<String>()
    }

    /// MySQL ignores letter case in column names.
    pub fn column(&self, name: &str) -> Option<&SourceColumn> {
        self.columns.iter().find(|column| same_name(&column.name, name))
    }

    /// The primary key, or else a unique index without NULLs.
    pub fn key(&self) -> Option<&Index> {
        let required = |name: &String| self.column(name).is_some_and(|column| !column.nullable);
        let identifies = |index: &&Index| index.unique && index.columns.iter().all(required);
        self.indexes.iter().filter(identifies).min_by_key(|index| index.name != "PRIMARY")
    }

    pub fn key_columns(&self) -> Vec<&SourceColumn> {
        let names = self.key().map_or(&[][..], |key| &key.columns);
        names.iter().filter_map(|name| self.column(name)).collect()
    }

    /// The narrowest index from which alone `columns` can be read, and that starts with `first`.
    /// InnoDB ends every index with the primary key.
    pub fn covering_index(&self, first: Option<&str>, columns: &[&str]) -> Option<&Index> {
        let primary = self.key().filter(|key| key.name == "PRIMARY" && !key.partial)?;
        let covers = |index: &&Index| {
            let holds =
                |name: &&str| index.columns.iter().chain(&primary.columns).any(|held| same_name(held, name));
            let leads = first.is_none_or(|first| same_name(&index.columns[0], first));
            *index != primary && !index.partial && leads && columns.iter().all(holds)
        };
        self.indexes.iter().filter(covers).min_by_key(|index| index.columns.len())
    }

    /// The narrowest index that starts with `column`.
    pub fn index_on(&self, column: &str) -> Option<&Index> {
        let leads = |index: &&Index| index.columns.first().is_some_and(|first| same_name(first, column));
        self.indexes.iter().filter(leads).min_by_key(|index| (index.name != "PRIMARY", index.columns.len()))
    }
}

pub fn same_name(a: &str, b: &str) -> bool {
    a == b || a.to_lowercase() == b.to_lowercase()
}
