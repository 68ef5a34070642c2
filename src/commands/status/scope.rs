//! From one table's ledger rows to the state of each of its scopes.

use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use crate::commands::tenants;
use crate::plan::job::Selection;
use crate::plan::table::tenant_column;
use crate::schema::clickhouse::table::{TableName, TargetTable};
use crate::schema::mysql::table::same_name;
use crate::target::ledger::{Entry, Outcome, PURGE};
use crate::target::lock::Holder;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    Failed,
    Interrupted,
    Publishing,
    /// The run ended while publishing; the next copy repairs the scope.
    Died,
    /// The target table is gone.
    Dropped,
    Purged,
    Never,
}

/// A ledger row, as it is shown.
#[derive(Debug, Clone, Serialize)]
pub struct Run {
    pub table: String,
    pub tenant: Option<String>,
    pub result: State,
    pub finished_at: String,
    pub age_seconds: u64,
    pub seconds: f64,
    /// `None` unless the run published them.
    pub rows: Option<u64>,
    pub replaced: Option<u64>,
    pub command: String,
    pub route: String,
    pub who: String,
    pub run: String,
    pub source_server: String,
    pub source_database: String,
    pub error: Option<String>,
}

#[derive(Debug)]
pub struct ScopeStatus {
    pub table: String,
    pub target: TableName,
    pub tenant: Option<String>,
    /// Of the last attempt.
    pub result: State,
    /// The run whose rows are there. For a tenant it may be a later copy of the whole table.
    pub copy: Option<Run>,
    /// An attempt since then that did not finish.
    pub attempt: Option<Run>,
    pub stale: bool,
}

impl ScopeStatus {
    /// The ledger does not know a tenant's share of a whole-table copy.
    pub fn rows(&self) -> Option<u64> {
        self.copy.as_ref().filter(|copy| copy.tenant == self.tenant)?.rows
    }
}

/// A table, with the newest ledger row of each of its scopes and results, newest first.
pub struct Recorded<'a> {
    /// In MySQL.
    pub name: &'a str,
    pub target: &'a TableName,
    pub existing: Option<&'a TargetTable>,
    pub entries: Vec<&'a Entry>,
}

impl<'a> Recorded<'a> {
    /// The scopes to show. A table that was named shows those asked for, copied or not.
    pub fn scopes(&self, selection: &'a Selection) -> Vec<Option<&'a str>> {
        let mut copied: Vec<Option<&str>> =
            self.entries.iter().map(|entry| entry.tenant.as_deref()).collect();
        copied.sort_by_key(|tenant| tenant.map(tenants::rank));
        copied.dedup();
        if selection.tenants_of(self.name).is_empty() && !copied.is_empty() {
            return copied;
        }
        let column = |name: &str| self.existing?.columns.iter().find(|column| same_name(&column.name, name));
        let options = selection.options(self.name);
        let has_tenants = options.parent.is_some()
            || !matches!(tenant_column(self.name, options.tenant_column.as_deref(), column), Ok(None));
        let shows_any = selection.tables.is_some() || (has_tenants && copied.contains(&None));
        selection
            .scopes(self.name)
            .into_iter()
            .filter(|tenant| shows_any || copied.contains(tenant))
            .collect()
    }

    pub fn status(&self, tenant: Option<&str>, max_age: Option<Duration>, now: &Now) -> ScopeStatus {
        let is_own = |entry: &&Entry| entry.tenant.as_deref() == tenant;
        let is_good = |entry: &&Entry| entry.result == Outcome::Ok;
        let covering =
            || self.entries.iter().copied().filter(|entry| entry.tenant.is_none() || is_own(entry));
        let copy = covering().find(is_good);
        let attempt = covering().take_while(|entry| !is_good(entry)).find(is_own).map(|entry| now.run(entry));
        let is_purged = self
            .entries
            .iter()
            .copied()
            .filter(is_own)
            .find(is_good)
            .is_some_and(|entry| entry.command == PURGE);
        let age = self.existing.and(copy).map(|copy| now.age(copy));
        ScopeStatus {
            table: self.name.into(),
            target: self.target.clone(),
            tenant: tenant.map(Into::into),
            result: match (copy, &attempt) {
                (_, Some(attempt)) => attempt.result,
                (None, _) => State::Never,
                _ if is_purged => State::Purged,
                _ if self.existing.is_none() => State::Dropped,
                _ => State::Ok,
            },
            stale: !is_purged && max_age.is_some_and(|limit| age.is_none_or(|age| age > limit)),
            copy: copy.map(|entry| now.run(entry)),
            attempt,
        }
    }
}

/// The server's clock, and the runs that are alive.
pub struct Now<'a> {
    pub micros: u64,
    pub holders: &'a [Holder],
}

impl Now<'_> {
    fn age(&self, entry: &Entry) -> Duration {
        Duration::from_micros(self.micros.saturating_sub(entry.at_micros))
    }

    pub fn run(&self, entry: &Entry) -> Run {
        let published = entry.result == Outcome::Ok;
        Run {
            table: entry.source_table.clone(),
            tenant: entry.tenant.clone(),
            result: match entry.result {
                Outcome::Ok if entry.command == PURGE => State::Purged,
                Outcome::Ok => State::Ok,
                Outcome::Failed => State::Failed,
                Outcome::Interrupted => State::Interrupted,
                Outcome::Publishing if self.holders.iter().any(|holder| holder.claim.run == entry.run) => {
                    State::Publishing
                }
                Outcome::Publishing => State::Died,
            },
            finished_at: humantime::format_rfc3339_seconds(
                UNIX_EPOCH + Duration::from_micros(entry.at_micros),
            )
            .to_string(),
            age_seconds: self.age(entry).as_secs(),
            seconds: entry.seconds,
            rows: published.then_some(entry.rows),
            replaced: published.then_some(entry.replaced),
            command: entry.command.clone(),
            route: entry.route.clone(),
            who: entry.who.clone(),
            run: entry.run.clone(),
            source_server: entry.source_server.clone(),
            source_database: entry.source_database.clone(),
            error: Some(entry.error.clone()).filter(|error| !error.is_empty()),
        }
    }
}
