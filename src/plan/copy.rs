//! The plan for one table's scope, and the program that copies it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::cast::wire::Transport;
use super::checksum::Checksum;
use super::hazards::{self, Facts, is_volatile};
use super::insert::Insert;
use super::job::CopyJob;
use super::loading::{Loading, Reading};
use super::moment::Method;
use super::options::Route;
use super::program::{Check, Program};
use super::route::Choice;
use super::saved::plan_fingerprint;
use super::scope::Scope;
use super::table::TablePlan;
use super::work_tables::{WorkTablePrefix, create_as_defined, fingerprint};
use super::{drift, ttl};
use crate::console::number;
use crate::problem::{Problem, ProblemKind, kind_of};
use crate::publish::{Publication, Way};
use crate::schema::clickhouse::table::Filling;
use crate::schema::mysql::select::Condition;
use crate::source::SourcePlace;
use crate::source::mysql::witness::Since;

/// One tenant's part of a scope, or the whole table. Refusals, results and ledger rows are for shares.
#[derive(Debug, Clone)]
pub struct Share {
    pub scope: Scope,
    pub facts: Facts,
}

impl Share {
    pub fn tenant(&self) -> Option<&str> {
        self.scope.tenant().map(|tenant| tenant.value.as_str())
    }
}

#[derive(Debug, Clone)]
pub struct CopyPlan {
    pub table: Arc<TablePlan>,
    /// All shares together, with their tenants in the same order.
    pub scope: Scope,
    pub shares: Vec<Share>,
    pub route: Choice,
    pub place: Arc<SourcePlace>,
    pub reading: Reading,
    pub method: Method,
    /// From 0. Each try at reading has working tables of its own.
    pub attempt: usize,
    /// Whether new columns have their usual types, which some value may yet turn out not to fit.
    pub has_guessed_types: bool,
    /// With `--checksum`: the values of [`Checksum::constants`].
    pub constants: Vec<Vec<u8>>,
    /// The way to publish, unless the target's state then rules it out.
    pub way: Way,
    /// Above every `_sync_version` that the target holds.
    pub version: u64,
    pub job: Arc<CopyJob>,
    pub work_database: String,
    pub run: String,
}

impl CopyPlan {
    pub fn title(&self) -> String {
        title(&self.table.source().name, &self.scope.values())
    }

    /// The same plan for some of its shares, of which there must be one.
    pub fn with_shares(&self, shares: Vec<Share>) -> Self {
        let tenants = shares.iter().flat_map(|share| share.scope.tenants.clone()).collect();
        Self {
            scope: Scope::of(&self.table, tenants),
            shares,
            table: self.table.clone(),
            route: self.route.clone(),
            place: self.place.clone(),
            reading: self.reading.clone(),
            job: self.job.clone(),
            constants: self.constants.clone(),
            work_database: self.work_database.clone(),
            run: self.run.clone(),
            ..*self
        }
    }

    /// `None` if no share is kept.
    pub fn only(&self, keeps: impl Fn(&Share) -> bool) -> Option<Self> {
        let shares: Vec<Share> = self.shares.iter().filter(|share| keeps(share)).cloned().collect();
        (!shares.is_empty()).then(|| self.with_shares(shares))
    }

    pub fn old_rows(&self) -> u64 {
        self.shares.iter().map(|share| share.facts.old_rows).sum()
    }

    pub fn estimated_rows(&self) -> u64 {
        self.reading.estimated_rows.unwrap_or_else(|| self.old_rows())
    }

    /// Whether a load may have failed only for want of other types.
    pub fn has_guessed_wrong(&self, error: &anyhow::Error) -> bool {
        self.has_guessed_types && kind_of(error) == Some(ProblemKind::Value)
    }

    /// Whether the statements around the rows are the whole cost, and it holds no connection between them.
    pub fn is_light(&self) -> bool {
        self.table.source().is_tiny() && self.reading.ranges.len() == 1 && self.method != Method::Snapshot
    }

    pub fn checksum(&self) -> Checksum {
        Checksum::new(&self.table, &self.constants)
    }

    pub fn prefix(&self) -> WorkTablePrefix {
        let (target, tenants) = (&self.table.target.name, self.scope.values());
        let prefix = WorkTablePrefix::new(&self.work_database, target, &tenants, &self.run);
        if self.attempt == 0 { prefix } else { prefix.apart(&self.attempt.to_string()) }
    }

    /// The same plan on the stream route, which alone can read in a snapshot of ours.
    pub fn streamed(mut self) -> Self {
        if self.route.route != Route::Stream {
            self.route = Choice::stream("it is read in one snapshot");
        }
        self
    }

    /// The same plan where ranges side by side cannot be shown to be one moment.
    pub fn in_one_read(mut self) -> Self {
        if self.method == Method::NoSnapshot {
            return self;
        }
        // A mounted table cannot count itself. For a small one, a count beside it is worth a try.
        let is_blind =
            self.route.transport == Transport::Mounted && (self.attempt > 0 || self.reading.ranges.len() > 1);
        if is_blind && self.place.is_direct && self.job.route != Some(Route::Server) {
            self = self.streamed();
        }
        self.method = if self.route.route == Route::Stream { Method::Snapshot } else { Method::Statement };
        if self.method == Method::Statement || !self.table.source().has_snapshots() {
            self.reading.ranges = vec![Condition::everything()];
        }
        self
    }

    /// A load of the scope's rows that `reading` selects, into plain tables.
    pub fn loading(
        &self,
        prefix: WorkTablePrefix,
        reading: Reading,
        insert: Insert,
        method: Method,
    ) -> Loading {
        let readers =
            if matches!(method, Method::Statement | Method::Snapshot) { 1 } else { self.job.jobs as u64 };
        let counts = matches!(method, Method::Statement | Method::NoSnapshot)
            && insert.transport == Transport::Statement;
        Loading {
            title: self.title(),
            table: self.table.clone(),
            scope: self.scope.clone(),
            reading,
            insert: if counts { insert.counted() } else { insert },
            access: self.place.access.clone(),
            pace: self.job.limits.rows_per_second.map(|rate| (rate / readers).max(1)),
            method,
            since: Since::default(),
            is_checksummed: false,
            prefix,
            is_exact: false,
            identity: None,
        }
    }

    /// The program that replaces the scope with the source's rows.
    pub fn program(&self) -> Program {
        let (job, table) = (&self.job, &self.table);
        let insert = Insert::new(table, self.route.transport, self.version, self.place.dialect);
        let mut loading = Loading {
            is_checksummed: job.checksum,
            is_exact: self.way.replaces_table(),
            identity: Some(self.identity()),
            ..self.loading(self.prefix(), self.reading.clone(), insert, self.method)
        };
        if job.checksum && loading.insert.checks_itself() {
            loading.insert = loading.insert.hashed(Checksum::in_load(table, &self.constants).row_hash());
        }
        let any = |holds: &dyn Fn(&Facts) -> bool| self.shares.iter().any(|share| holds(&share.facts));
        let checks = [
            (Check::Shrink, !job.allowed.shrink && self.old_rows() > 0),
            (
                Check::Origin,
                !job.allowed.other_source && any(&|facts| facts.old_rows > 0 && !facts.origins.is_empty()),
            ),
            (Check::Views, any(&|facts| hazards::views(table, facts, &job.allowed).is_err())),
        ];
        let checks = checks.into_iter().filter_map(|(check, applies)| applies.then_some(check)).collect();
        let publication = Publication {
            preparation: self.prepare_target(),
            recreates: table.creates,
            ..Publication::new(self.way, &table.target, loading.prefix.clone(), &self.scope.target)
        };
        Program::publishing(self, loading, checks, publication)
    }

    /// Equal for two plans that put the same rows into the same columns, by either route.
    fn identity(&self) -> String {
        let (table, target) = (&self.table, &self.table.target);
        let casts =
            table.columns.iter().flat_map(|column| [column.value(), column.refused().unwrap_or_default()]);
        let rows = [self.place.identity.clone(), plan_fingerprint(table), self.scope.source.mysql()];
        let shape = target.columns.iter().map(|column| column.definition()).chain([target.engine.sql()]);
        fingerprint(&casts.chain(rows).chain(shape).collect::<Vec<_>>().join("\n"))
    }

    /// Makes the target, or its new columns. It runs only once staging is verified.
    pub fn prepare_target(&self) -> Vec<String> {
        let target = &self.table.target;
        match (self.way.replaces_table(), self.table.creates) {
            (true, _) => Vec::new(),
            (false, true) => {
                let on_cluster =
                    self.table.inspected.replicas.as_ref().map_or("", |replicas| &replicas.on_cluster);
                vec![create_as_defined(
                    target,
                    &(target.name.sql() + on_cluster),
                    &target.engine,
                    &target.comment,
                )]
            }
            (false, false) => {
                self.table.added.iter().map(|column| drift::add(&target.name, column)).collect()
            }
        }
    }

    /// What an operator should know before the copy runs.
    pub fn notes(&self) -> Vec<String> {
        let (table, mut notes) = (&self.table, Vec::new());
        if let Some(condition) = &table.inspected.options.condition {
            notes.push(format!("rows outside `{condition}` are removed from the scope"));
        }
        for column in &table.unfilled {
            if let Filling::Default(default) = &column.filling
                && is_volatile(default)
            {
                notes.push(format!("{} gets a new {default}", column.name));
            }
        }
        for (expression, meant) in table.inspected.near_misses() {
            notes
                .push(format!("columns.{} is a column of its own, beside `{}`", expression.name, meant.name));
        }
        if !ttl::expiries(table.target.storage()).is_empty() {
            notes.push("rows past the table's TTL are copied, and then expire".into());
        }
        let old_columns = table.inspected.existing.iter().flat_map(|existing| &existing.columns);
        for dropped in old_columns.filter(|column| table.target.column(&column.name).is_none()) {
            notes.push(format!("the new table has no column {}", dropped.name));
        }
        if !table.added.is_empty() && self.scope.tenant().is_some() {
            notes.push("other tenants have no values in the new columns until they are copied".into());
        }
        for column in table.columns.iter().filter(|column| column.source.mask.is_some()) {
            let mut earlier = self.shares.iter().flat_map(|share| &share.facts.earlier_rules);
            let was_clear = earlier.any(|rules| {
                rules.fills(&column.target.name) && !rules.withheld.contains_key(&column.source.name)
            });
            if was_clear && self.scope.tenant().is_some() {
                notes.push(format!(
                    "other tenants keep {} in clear until they are copied",
                    column.target.name
                ));
            }
        }
        if table.inspected.existing.as_ref().is_none_or(|existing| existing.total_rows == Some(0)) {
            notes.extend(
                table
                    .inspected
                    .namesakes
                    .iter()
                    .map(|(name, _)| format!("another database has a table of this name: {name}")),
            );
        }
        notes
    }
}

/// `orders`; `orders, tenant 42`; or `orders, 200 tenants`.
pub fn title<S: AsRef<str>>(table: &str, tenants: &[S]) -> String {
    match tenants {
        [] => table.into(),
        [only] => format!("{table}, tenant {}", only.as_ref()),
        _ => format!("{table}, {} tenants", number(tenants.len() as u64)),
    }
}

/// Some shares of a table that were not copied, and why.
pub struct Failed {
    pub table: String,
    /// Empty for the whole table.
    pub tenants: Vec<String>,
    pub error: anyhow::Error,
}

impl Failed {
    pub fn new(plan: &CopyPlan, error: anyhow::Error) -> Self {
        Self { table: plan.table.source().name.clone(), tenants: plan.scope.values(), error }
    }

    pub fn title(&self) -> String {
        title(&self.table, &self.tenants)
    }

    /// One for each problem, with all the tenants that have it.
    pub fn grouped(table: &str, refusals: Vec<(Option<String>, Problem)>) -> Vec<Self> {
        let mut groups = BTreeMap::<(String, String), Self>::new();
        for (tenant, problem) in refusals {
            let key = (problem.cause.clone(), problem.hint.clone());
            let new = || Self { table: table.into(), tenants: Vec::new(), error: problem.into() };
            groups.entry(key).or_insert_with(new).tenants.extend(tenant);
        }
        groups.into_values().collect()
    }
}
