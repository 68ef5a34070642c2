//! What a run is to do: flags and config, validated once.

use std::collections::BTreeMap;
use std::time::Duration;

use super::options::{Allowed, Route, TableOptions};
use crate::schema::mysql::quote;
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
}

impl Selection {
    /// The tenant of each scope that a table has in this run.
    pub fn scopes(&self) -> Vec<Option<&str>> {
        if self.tenants.is_empty() {
            vec![None]
        } else {
            self.tenants.iter().map(|tenant| Some(tenant.as_str())).collect()
        }
    }

    /// A table's section of the config, with the flags on top.
    pub fn options(&self, table: &str) -> TableOptions {
        let mut options = self.configured.get(table).cloned().unwrap_or_default();
        options.tenant_column = self.tenant_column.clone().or(options.tenant_column);
        options.versioned |= self.versioned;
        if let Some(tenant) = &self.database_tenant {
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
