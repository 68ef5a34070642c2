//! The plan for one table, whatever the tenant: which column goes where, and how.

use super::cast::{Servers, date_range};
use super::columns::{Alias, ColumnPlan};
use super::create::{self, Probed};
use super::options::{Allowed, TableOptions};
use super::{masks, rules};
use crate::mask::MaskKey;
use crate::problem::{Problem, is_near, nearest_hint};
use crate::schema::clickhouse::table::{
    DELETED_COLUMN, Filling, TableName, TargetColumn, TargetTable, VERSION_COLUMN,
};
use crate::schema::mysql::link::Link;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::table::{SourceColumn, SourceTable, System, same_name};

pub const TENANT_COLUMNS: [&str; 2] = ["org_id", "tenant_id"];

/// The named column, or else the only one of the usual two that `find` finds.
pub fn tenant_column<T>(
    table: &str,
    named: Option<&str>,
    find: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, Problem> {
    if let Some(name) = named {
        return Ok(find(name));
    }
    match TENANT_COLUMNS.map(find) {
        [Some(_), Some(_)] => Err(Problem::new(
            format!("{table} has both org_id and tenant_id"),
            "say which one holds the tenant with --tenant-column",
        )),
        [first, second] => Ok(first.or(second)),
    }
}

/// All that is known of a table before anything is decided.
#[derive(Debug, Clone)]
pub struct Inspected {
    pub source: SourceTable,
    /// The config's `from` expressions, masked columns and a child's tenant, each under the name of the column that it fills.
    pub expressions: Vec<SourceColumn>,
    pub options: TableOptions,
    pub target_name: TableName,
    pub existing: Option<TargetTable>,
    /// Set where a missing table is to be created on several servers.
    pub replicas: Option<create::Replicas>,
    /// Tables of the target's name in other ClickHouse databases that may be meant instead, with their rows.
    pub namesakes: Vec<(TableName, Option<u64>)>,
}

impl Inspected {
    /// The columns on offer: MySQL's own, unless ignored, renamed or replaced, and the expressions.
    pub fn offered(&self) -> Vec<&SourceColumn> {
        let expression = |name: &str| self.expressions.iter().find(|other| same_name(&other.name, name));
        let in_target =
            |name: &str| self.existing.as_ref().is_some_and(|target| target.column(name).is_some());
        let renamed = |column: &SourceColumn| {
            self.expressions.iter().any(|other| other.sql == column.sql) && !in_target(&column.name)
        };
        let own =
            self.source.columns.iter().filter_map(|column| {
                expression(&column.name).or(Some(column).filter(|column| !renamed(column)))
            });
        let added = self.expressions.iter().filter(|other| self.source.column(&other.name).is_none());
        own.chain(added).filter(|column| !self.options.ignores(&column.name)).collect()
    }

    /// The offered columns that this run would create in ClickHouse.
    pub fn to_create(&self, allowed: &Allowed) -> Vec<&SourceColumn> {
        let mut offered = self.offered();
        match &self.existing {
            Some(target) if !allowed.recreate => {
                offered.retain(|column| allowed.add_columns && matching(target, &column.name).is_none())
            }
            _ => {}
        }
        offered
    }

    /// The MySQL column, or expression, that tells tenants apart. `Ok(None)` if the table has none.
    pub fn tenant_column(&self) -> Result<Option<&SourceColumn>, Problem> {
        let find = |name: &str| {
            self.expressions.iter().find(|other| same_name(&other.name, name)).or(self.source.column(name))
        };
        tenant_column(&self.source.name, self.options.tenant_column.as_deref(), find)
    }

    /// The way to a child's tenant, nearest parent first.
    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.expressions.iter().flat_map(SourceColumn::links)
    }

    /// The tables that a read of this one reads: itself, and then its parents.
    pub fn tables_read(&self) -> impl Iterator<Item = &SourceTable> {
        [&self.source].into_iter().chain(self.links().map(|link| &link.parent))
    }

    /// The config's `where`.
    pub fn condition(&self) -> Condition {
        let configured = self.options.condition.as_deref();
        configured.map_or_else(Condition::everything, |sql| Condition::new(quote::expression(sql), None))
    }

    pub fn no_tenant_column(&self) -> Problem {
        let names = self.source.columns.iter().map(|column| column.name.as_str());
        match &self.options.tenant_column {
            Some(name) => Problem::new(
                format!("{} has no column `{name}` in MySQL", self.source.name),
                nearest_hint(name, names),
            ),
            None => Problem::new(
                format!("{} has neither org_id nor tenant_id", self.source.name),
                "name the column that holds the tenant with --tenant-column; if it has none, pass --follow-keys, or set its `parent` or `shared` in the config",
            ),
        }
    }

    /// A name in the config that neither table has is a typing error, which must not pass.
    fn check_names(&self) -> Result<(), Problem> {
        let targets =
            self.existing.iter().flat_map(|target| &target.columns).map(|column| column.name.as_str());
        let sources = self.source.columns.iter().map(|column| column.name.as_str());
        let created = self.expressions.iter().map(|column| column.name.as_str());
        let known: Vec<&str> = sources.chain(targets).chain(created).collect();
        match self
            .options
            .columns
            .keys()
            .chain(&self.options.ignore)
            .find(|name| !known.iter().any(|other| same_name(other, name)))
        {
            Some(name) => Err(Problem::new(
                format!("{} has no column `{name}`", self.source.name),
                nearest_hint(name, known),
            )),
            None => self.check_masks(),
        }
    }

    /// Each `from` that fills a new column with nearly the name of a MySQL column, and that column.
    /// A column that the config mentions has not been mistyped.
    pub fn near_misses(&self) -> impl Iterator<Item = (&SourceColumn, &SourceColumn)> {
        let is_new = |expression: &&SourceColumn| {
            self.source.column(&expression.name).is_none()
                && expression.inherited.is_none()
                && self.existing.as_ref().is_none_or(|target| matching(target, &expression.name).is_none())
        };
        self.expressions.iter().filter(is_new).filter_map(|expression| {
            let is_constant =
                !self.source.columns.iter().any(|column| rules::reads(expression, &column.name));
            let is_meant = |column: &&SourceColumn| {
                is_near(&column.name, &expression.name)
                    && self.options.column(&column.name).is_none()
                    && (is_constant || rules::reads(expression, &column.name))
            };
            Some((expression, self.offered().into_iter().find(is_meant)?))
        })
    }

    /// A mask under a mistyped name would leave the column that it was meant for in clear.
    fn check_masks(&self) -> Result<(), Problem> {
        match self.near_misses().find(|(expression, meant)| !rules::reveals(expression, &meant.name)) {
            Some((expression, meant)) => Err(Problem::new(
                format!(
                    "{} has no column `{}`, so the config's `from` would fill a new one, and `{}` would be copied as it is",
                    self.source.name, expression.name, meant.name
                ),
                format!(
                    "did you mean `{}`? To copy both, add columns.{} = {{}} to the config",
                    meant.name,
                    toml_edit::Key::new(&meant.name)
                ),
            )),
            None => Ok(()),
        }
    }
}

/// The target column of that name; failing that, the only one that differs in letter case alone.
fn matching<'a>(target: &'a TargetTable, name: &str) -> Option<&'a TargetColumn> {
    let mut loosely = target.columns.iter().filter(|column| same_name(&column.name, name));
    target.column(name).or_else(|| loosely.next().filter(|_| loosely.next().is_none()))
}

#[derive(Debug, Clone)]
pub struct TablePlan {
    pub inspected: Inspected,
    /// The table as it will be once published.
    pub target: TargetTable,
    /// Whether we define that table, rather than take it as it is.
    pub creates: bool,
    /// Columns that `--add-columns` brings.
    pub added: Vec<TargetColumn>,
    pub columns: Vec<ColumnPlan>,
    /// Pairs of types with no cast rule.
    pub unruled: Vec<(SourceColumn, TargetColumn)>,
    /// MySQL columns that the target lacks.
    pub left_behind: Vec<SourceColumn>,
    /// MySQL columns whose namesake ClickHouse computes itself.
    pub computed: Vec<String>,
    /// Stored columns that nothing in MySQL fills, the `_sync_*` ones aside.
    pub unfilled: Vec<TargetColumn>,
    /// The first and last day that the server's calendar has, as `YYYYMMDD`.
    pub days: (u32, u32),
}

impl TablePlan {
    /// Whether the target has a TTL that removes rows, and none that adds them up.
    pub fn expires_rows(&self) -> bool {
        let engine = self.target.storage();
        !super::ttl::expiries(engine).is_empty() && !super::ttl::groups(engine)
    }

    pub fn new(
        inspected: Inspected,
        allowed: &Allowed,
        probed: &Probed,
        servers: Servers,
    ) -> Result<Self, Problem> {
        inspected.check_names()?;
        let (options, days) = (&inspected.options, date_range(servers.clickhouse));
        let new = inspected
            .to_create(allowed)
            .into_iter()
            .map(|column| create::column(column, inspected.source.system, options, probed, days));
        let new: Vec<TargetColumn> = new.collect::<Result<_, _>>()?;
        let (target, added) = match &inspected.existing {
            Some(existing) if !allowed.recreate => {
                (TargetTable { columns: [&existing.columns[..], &new].concat(), ..existing.clone() }, new)
            }
            existing => {
                let was_versioned = existing
                    .as_ref()
                    .is_some_and(|old| old.engine.replaces() && old.column(VERSION_COLUMN).is_some());
                let options =
                    TableOptions { versioned: options.versioned || was_versioned, ..options.clone() };
                let tenant = inspected.tenant_column().ok().flatten();
                let offered = inspected.offered();
                let tenant = tenant.and_then(|tenant| offered.iter().find(|column| column.sql == tenant.sql));
                let tenant = tenant.map(|column| column.name.as_str());
                let mut target =
                    create::table(&inspected.target_name, &inspected.source, new, tenant, &options)?;
                if let Some(replicas) = inspected.replicas.as_ref().filter(|_| !target.engine.is_replicated())
                {
                    target.engine = target.engine.replicated(replicas.keeper);
                }
                (target, Vec::new())
            }
        };
        let mut plan = Self {
            creates: inspected.existing.is_none() || allowed.recreate,
            inspected: inspected.clone(),
            target,
            added,
            columns: Vec::new(),
            unruled: Vec::new(),
            left_behind: Vec::new(),
            computed: Vec::new(),
            unfilled: Vec::new(),
            days,
        };
        for source in inspected.offered() {
            plan.place(source, servers)?;
        }
        let is_filled = |name: &str| {
            plan.columns
                .iter()
                .map(|column| &column.target)
                .chain(plan.unruled.iter().map(|pair| &pair.1))
                .any(|filled| filled.name == name)
        };
        let unfilled =
            plan.target.columns.iter().filter(|column| column.is_stored() && !is_filled(&column.name));
        plan.unfilled = unfilled
            .filter(|column| ![VERSION_COLUMN, DELETED_COLUMN].contains(&column.name.as_str()))
            .cloned()
            .collect();
        Ok(plan)
    }

    fn place(&mut self, source: &SourceColumn, servers: Servers) -> Result<(), Problem> {
        match matching(&self.target, &source.name) {
            None => self.left_behind.push(source.clone()),
            Some(target) if matches!(target.filling, Filling::Materialized | Filling::Alias) => {
                self.computed.push(target.name.clone())
            }
            Some(target) => {
                let options = self.inspected.options.column(&source.name).cloned().unwrap_or_default();
                let (index, name) = (self.columns.len(), Some(source.name.as_str()));
                match ColumnPlan::new((index, Alias::new(index, name)), source, target, &options, servers)? {
                    Some(column) => self.columns.push(column),
                    None => self.unruled.push((source.clone(), target.clone())),
                }
            }
        }
        Ok(())
    }

    /// The key, if a column is hashed.
    pub fn mask_key(&self) -> Option<&MaskKey> {
        let is_needed = self.columns.iter().any(|column| column.source.is_hashed());
        self.inspected.options.mask_key.as_ref().filter(|_| is_needed)
    }

    pub fn is_masked(&self, source: &SourceColumn) -> bool {
        self.inspected.expressions.iter().any(|other| other.mask.is_some() && other.sql == source.sql)
    }

    /// The column that fills a target column, whose name may be quoted.
    pub fn filling(&self, target_column: &str) -> Option<&ColumnPlan> {
        self.columns
            .iter()
            .find(|column| column.target.name == crate::schema::clickhouse::syntax::unquote(target_column))
    }

    pub fn source(&self) -> &SourceTable {
        &self.inspected.source
    }

    /// The plan's column that carries a source column unchanged by any expression or mask.
    pub fn carrying(&self, source: &SourceColumn) -> Option<&ColumnPlan> {
        if self.is_masked(source) {
            return None;
        }
        let carriers =
            self.columns.iter().filter(|column| column.source.sql == source.sql && column.target.is_stored());
        carriers.min_by_key(|column| !same_name(&column.target.name, &source.name))
    }

    /// The target's `_sync_version`, unless MySQL fills it.
    pub fn version_column(&self) -> Option<&TargetColumn> {
        let filled = self.columns.iter().any(|column| column.target.name == VERSION_COLUMN);
        self.target.column(VERSION_COLUMN).filter(|column| column.is_stored() && !filled)
    }

    /// Fails unless every matched column has a rule, and there is at least one.
    pub fn require_rules(&self) -> Result<(), Problem> {
        let table = &self.source().name;
        if let Some((source, target)) = self.unruled.first() {
            let retype = create::widened(source, target, create::Needs::default());
            let retype = retype.map(|kind| crate::plan::refusal::retyping(self, target, &kind));
            let other_way = match self.source().system {
                _ if source.is_hashed() => create::ONLY_IGNORE,
                System::Mysql => "convert it with `from` in the config, or add it to `ignore`",
                System::Iceberg => create::ONLY_IGNORE,
            };
            return Err(Problem::new(
                format!("{table}.{}: no rule casts {} to {}", source.name, source.cast_from(), target.kind),
                retype.unwrap_or_default() + other_way,
            ));
        }
        if self.columns.is_empty() {
            return Err(Problem::new(
                format!("{table} in MySQL and {} in ClickHouse share no column", self.target.name),
                "check the `target` and `ignore` settings; `clickferry diff` shows both sides",
            ));
        }
        masks::require_nulls_fit(self)
    }
}
