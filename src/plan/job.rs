//! What a run is to do: flags and config, validated once.

use std::collections::BTreeMap;
use std::time::Duration;

use super::options::{Allowed, Route, TableOptions};
use crate::schema::mysql::quote;
use crate::schema::mysql::table::SourceColumn;
use crate::source::mysql::reading::Split;

const DATABASE_TENANT_COLUMN: &str = "tenant";

/// The tables and tenants of a run.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// `None` for every base table.
    pub tables: Option<Vec<String>>,
    /// Empty for whole tables.
    pub tenants: Vec<String>,
    /// Whether `tenants` is yet to be filled with all those of the source.
    pub all_tenants: bool,
    /// Where the tenants are spread over several databases or servers: which of them this is, from 0.
    pub home: Option<usize>,
    /// The tenant whose database this is. Each table gains a column that says so.
    pub database_tenant: Option<String>,
    pub configured: BTreeMap<String, TableOptions>,
    pub tenant_column: Option<String>,
    /// `--null-as`: `column` or `table.column`, and the value.
    pub null_as: Vec<(String, String)>,
    pub versioned: bool,
    pub key_following: KeyFollowing,
    /// What has been found out about the tables that have no tenant column.
    pub belongings: BTreeMap<String, Belonging>,
    /// The tables for which that is only a guess, and why.
    pub guesses: BTreeMap<String, String>,
}

/// Whether foreign keys are to say how a table belongs to tenants, where the config does not.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum KeyFollowing {
    #[default]
    Off,
    /// Any doubt stops the run.
    Strict,
    /// For a draft, which someone will read.
    Guessing,
}

#[derive(Debug, Clone)]
pub enum Belonging {
    /// This column holds the tenant: one of the table's own, or one that it inherits.
    Column(Box<SourceColumn>),
    Shared,
}

impl Selection {
    /// Empty if the table is taken whole.
    pub fn tenants_of(&self, table: &str) -> &[String] {
        if self.options(table).shared { &[] } else { &self.tenants }
    }

    /// The tenant of each scope that a table has in this run.
    pub fn scopes(&self, table: &str) -> Vec<Option<&str>> {
        match self.tenants_of(table) {
            [] => vec![None],
            tenants => tenants.iter().map(|tenant| Some(tenant.as_str())).collect(),
        }
    }

    /// The tenant column that a child gets from its parent.
    pub fn inherited(&self, table: &str) -> Option<SourceColumn> {
        match self.belongings.get(table)? {
            Belonging::Column(column) if column.inherited.is_some() => Some((**column).clone()),
            _ => None,
        }
    }

    /// A shared table comes from the first home alone.
    pub fn is_taken_here(&self, table: &str) -> bool {
        self.home.unwrap_or(0) == 0 || !self.options(table).shared
    }

    /// Whether the run may read tables that it does not copy. In a tenant's own database no row needs a parent.
    pub fn may_have_parents(&self) -> bool {
        let has_parents = self.configured.values().any(|table| table.parent.is_some());
        self.database_tenant.is_none() && (self.key_following != KeyFollowing::Off || has_parents)
    }

    /// A table's section of the config, with the flags and then the findings on top.
    pub fn options(&self, table: &str) -> TableOptions {
        let mut options = self.configured.get(table).cloned().unwrap_or_default();
        options.tenant_column = self.tenant_column.clone().or(options.tenant_column);
        options.versioned |= self.versioned;
        match self.belongings.get(table) {
            Some(Belonging::Column(column)) => options.tenant_column = Some(column.name.clone()),
            Some(Belonging::Shared) => options.shared = true,
            None => {}
        }
        if let Some(tenant) = self.database_tenant.as_ref().filter(|_| !options.shared) {
            let name = options.tenant_column.get_or_insert(DATABASE_TENANT_COLUMN.into()).clone();
            let column = options.columns.entry(name).or_default();
            column.from = Some(quote::text(tenant));
            column.created_type.get_or_insert("LowCardinality(String)".into());
        }
        options
    }
}

#[derive(Debug, Clone, Default)]
pub struct Limits {
    pub rows_per_second: Option<u64>,
    pub lag: Option<Duration>,
    pub threads_running: Option<u64>,
    pub allow_stale: bool,
}

#[derive(Debug, Clone, Default)]
pub struct CopyJob {
    pub selection: Selection,
    pub jobs: usize,
    /// `None` for auto.
    pub route: Option<Route>,
    pub allowed: Allowed,
    pub limits: Limits,
    pub checksum: bool,
    pub consistent: bool,
    pub no_snapshot: bool,
    pub resume: bool,
    pub is_dry_run: bool,
}

impl CopyJob {
    /// How often a table is read in search of one moment. That of all tables does not come again.
    pub fn tries_at_a_moment(&self) -> usize {
        if self.consistent { 1 } else { 5 }
    }

    /// How a read of a whole scope is cut into key ranges.
    pub fn split(&self) -> Split {
        Split::For { jobs: self.jobs, rows_per_second: self.limits.rows_per_second }
    }
}
