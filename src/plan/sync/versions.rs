//! Finding changed rows without the binlog: every key and version of the scope is loaded into a
//! working table, and ClickHouse compares that with the target.

use std::sync::Arc;
use std::time::Duration;

use super::keys::{Identity, cast, listed};
use crate::clickhouse::quote;
use crate::clickhouse::schema::{Engine, Filling, TargetColumn, TargetTable};
use crate::clickhouse::types::TargetType;
use crate::mysql::binlog::Gap;
use crate::mysql::schema::SourceColumn;
use crate::mysql::select::{Condition, Select};
use crate::mysql::types::Kind;
use crate::plan::cast::wire::{self, Transport};
use crate::plan::cast::{Servers, Wire};
use crate::plan::columns::{ColumnPlan, Substitute};
use crate::plan::copy::{CopyPlan, Reading, Statement};
use crate::plan::load::Load;
use crate::plan::options::ColumnOptions;
use crate::plan::publish::Step;
use crate::plan::table::TablePlan;
use crate::plan::tenant::Scope;

const BUCKETS: u32 = 1 << 18;
const SECOND: i128 = 1_000_000;
/// No time zone is further ahead of UTC.
const FURTHEST_ZONE: i128 = 14 * 3600 * SECOND;

#[derive(Debug, Clone)]
pub struct Comparison {
    /// Loads the keys and versions, as they come from MySQL, into its staging table.
    pub load: CopyPlan,
    /// The key and the version, numbered as in that table.
    pub identity: Identity,
    /// Whether that load reads an index alone, in one range.
    pub is_covered: bool,
    version: ColumnPlan,
    target: String,
}

impl Comparison {
    pub fn new(
        plan: &CopyPlan,
        identity: &Identity,
        version: &SourceColumn,
        servers: Servers,
    ) -> Result<Self, Gap> {
        let table = &plan.table;
        let version = table
            .carrying(version)
            .ok_or_else(|| format!("{} is not copied, so it cannot be compared", version.name))?;
        let renumbered = |options: &dyn Fn(&ColumnPlan) -> ColumnOptions| {
            let column = |(index, column): (usize, &ColumnPlan)| {
                ColumnPlan::new(index, &column.source, &column.target, &options(column), servers).ok()?
            };
            let columns = identity.0.iter().chain([version]).enumerate().map(column);
            columns.collect::<Option<Vec<_>>>().ok_or("the key has no cast rule")
        };
        let configured = |column: &ColumnPlan| {
            table.inspected.options.column(&column.source.name).cloned().unwrap_or_default()
        };
        let mut compared = renumbered(&configured)?;
        let columns: Vec<ColumnPlan> =
            renumbered(&|_| ColumnOptions::default())?.into_iter().map(uncast).collect();
        let mut engine = Engine::parse("MergeTree ORDER BY tuple()");
        // It is read five times within seconds, and then dropped.
        engine
            .settings
            .extend(servers.clickhouse.at_least(25, 8).then(|| "default_compression_codec = 'NONE'".into()));
        let target = TargetTable {
            engine,
            columns: columns.iter().map(|column| column.target.clone()).collect(),
            comment: String::new(),
            shards: None,
            ..table.target.clone()
        };
        let narrow = TablePlan { target, columns, creates: true, added: Vec::new(), ..(**table).clone() };
        let covering = covering_hint(plan, &narrow);
        let load = CopyPlan {
            reading: Reading {
                hint: covering.clone().unwrap_or(plan.reading.hint.clone()),
                ..plan.reading.clone()
            },
            load: Load::new(&narrow, plan.route.transport, 0, servers.mysql),
            table: Arc::new(narrow),
            scope: Scope { target: "1".into(), ..plan.scope.clone() },
            step: Step::Rename,
            ..plan.clone()
        };
        let version = compared.remove(identity.0.len());
        Ok(Self {
            load,
            identity: Identity(compared),
            is_covered: covering.is_some(),
            version,
            target: table.target.live(&plan.scope.target),
        })
    }

    pub fn column(&self) -> &SourceColumn {
        &self.version.source
    }

    /// How long rows can go on getting one version. A counter may be a clock in seconds.
    pub fn tick(&self) -> Duration {
        Duration::from_secs(if self.column().kind.kind == Kind::Date { 25 * 3600 } else { 1 })
    }

    /// The highest version that is of the present. Later ones are no sign of how far the clock is.
    fn ceiling(&self, now: u64) -> i128 {
        match self.column().kind.kind {
            Kind::Timestamp { .. } => (i128::from(now) + 60) * SECOND,
            Kind::Date | Kind::DateTime { .. } => i128::from(now) * SECOND + FURTHEST_ZONE,
            _ => u64::MAX.into(),
        }
    }

    /// Asks MySQL for the highest version, as [`Self::top`] gives it.
    pub fn source_top(&self, now: u64) -> Select {
        let column = &self.column().sql;
        let number = match self.column().kind.kind {
            Kind::Timestamp { .. } => wire::instant(column),
            Kind::Date | Kind::DateTime { .. } => {
                format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {column})")
            }
            _ => format!("({column} + 0)"),
        };
        let present = Condition::new(format!("{number} <= {}", self.ceiling(now)), None);
        let rows = self.load.scope.source.and(&present).mysql();
        Select::new(
            [format!("MAX({number})")],
            format!("FROM {}{}{rows}", self.load.table.source().for_reading(), self.load.reading.hint),
        )
    }

    /// The loaded rows, under the names that cast rules use.
    fn source(&self) -> String {
        let columns = self
            .identity
            .0
            .iter()
            .chain([&self.version])
            .map(|column| format!("assumeNotNull(c{0}) AS v{0}, isNull(c{0}) AS n{0}", column.index));
        format!("(SELECT {} FROM {})", columns.collect::<Vec<_>>().join(", "), self.load.staging().sql())
    }

    /// A loaded version as a number.
    fn number(&self) -> String {
        let v = format!("v{}", self.version.index);
        match (self.version.rule.wire, self.column().kind.is_calendar()) {
            (Wire::Text, true) => Wire::Clock.decode(&v, Transport::Mounted),
            _ => v,
        }
    }

    pub fn top(&self, now: u64) -> String {
        let (number, null) = (self.number(), self.version.index);
        format!(
            "SELECT max({number}) FROM {} WHERE NOT n{null} AND {number} <= {}",
            self.source(),
            self.ceiling(now)
        )
    }

    /// A hash of key and version: for a loaded row, and for a row of the target.
    fn hashes(&self) -> [String; 2] {
        [
            (self.identity.cast(), cast(&self.version)),
            (self.identity.stored(), quote::name(&self.version.target.name)),
        ]
        .map(|(key, version)| format!("cityHash64({key}, ifNull(cityHash64({version}), 0))"))
    }

    /// A loaded key's hash, and its columns in hex, each after a comma.
    fn key(&self) -> String {
        let text = |column: &ColumnPlan| match (format!("v{}", column.index), column.rule.wire) {
            (v, Wire::Clock) => {
                let length = wire::zero_text(&column.source).len();
                format!("',', hex(left(toString(fromUnixTimestamp64Micro({v}, 'UTC')), {length}))")
            }
            (v, _) => format!("',', hex(toString({v}))"),
        };
        let texts: Vec<String> = self.identity.0.iter().map(text).collect();
        format!("cityHash64({}) AS _key, concat({}) AS _text", self.identity.cast(), texts.join(", "))
    }

    /// The bucket of a loaded row's key, and of a key in the target.
    fn buckets(&self) -> [String; 2] {
        [self.identity.cast(), self.identity.stored()]
            .map(|key| format!("toUInt32(cityHash64({key}) % {BUCKETS})"))
    }

    /// The buckets in which the two sides differ. Looking for keys in these alone spares ClickHouse
    /// two sets of every row. `Resample` keeps them in an array, which is quicker than GROUP BY.
    pub fn unequal_buckets(&self) -> String {
        let ([loaded, stored], [loaded_in, stored_in]) = (self.hashes(), self.buckets());
        format!(
            "SELECT arrayJoin(arrayFilter((bucket, sum) -> sum != 0, range({BUCKETS}), sums)) FROM \
             (SELECT groupBitXorResample(0, {BUCKETS}, 1)(_hash, _bucket) AS sums FROM \
             (SELECT {loaded} AS _hash, {loaded_in} AS _bucket FROM {} UNION ALL SELECT {stored}, {stored_in} FROM {}))",
            self.source(),
            self.target
        )
    }

    /// The keys whose version one side has and the other lacks. The target's come without a text.
    pub fn unequal_keys(&self, buckets: impl Iterator<Item = String>, limit: usize) -> String {
        let ([loaded, stored], [loaded_in, stored_in]) = (self.hashes(), self.buckets());
        let buckets = format!("SELECT toUInt32(listed) FROM ({})", listed(buckets));
        format!(
            "SELECT any(_key), max(_text) FROM (SELECT {}, {loaded} AS _hash, 1 AS _side FROM {} WHERE {loaded_in} IN ({buckets}) \
             UNION ALL SELECT cityHash64({}), '', {stored} AS _hash, 2 FROM {} AND {stored_in} IN ({buckets})) \
             GROUP BY _hash HAVING groupBitOr(_side) != 3 LIMIT {limit}",
            self.key(),
            self.source(),
            self.identity.stored(),
            self.target
        )
    }

    /// The keys whose version is the last round's highest, or a commit's delay below it.
    pub fn at_top(&self, top: i128, limit: usize) -> String {
        let margin = if self.column().kind.is_calendar() { SECOND } else { 0 };
        self.between(top - margin, top, limit)
    }

    /// The keys whose version was given out during the last round, or since.
    pub fn past_top(&self, top: i128, now: u64, limit: usize) -> String {
        self.between(top + 1, self.ceiling(now), limit)
    }

    fn between(&self, low: i128, high: i128, limit: usize) -> String {
        let (number, null) = (self.number(), self.version.index);
        format!(
            "SELECT {} FROM {} WHERE NOT n{null} AND {number} BETWEEN {low} AND {high} LIMIT {limit}",
            self.key(),
            self.source()
        )
    }

    /// The dry run's statements. Which rows follow is known only once these have run.
    pub fn script(&self, limit: usize) -> Vec<Statement> {
        let staging = self.load.staging();
        let mut script =
            Statement::list("Load every key and version.", "clickhouse", self.load.create_staging());
        script.extend(self.load.load_script(0, &staging));
        let comment = "Find the keys that differ. Their rows are then read again and replaced.";
        let keys = self.unequal_keys(["<those buckets>".into()].into_iter(), 2 * limit);
        script.extend(Statement::list(comment, "clickhouse", vec![self.unequal_buckets(), keys]));
        script
    }
}

/// Names an index that holds all that `narrow` reads of the scope, and so spares MySQL the rows.
fn covering_hint(plan: &CopyPlan, narrow: &TablePlan) -> Option<String> {
    let tenant = plan.scope.tenant.as_ref().map(|tenant| &tenant.column);
    let read = || narrow.columns.iter().map(|column| &column.source);
    // A `where` or an expression may read any column.
    if narrow.inspected.options.condition.is_some() || read().chain(tenant).any(SourceColumn::is_expression) {
        return None;
    }
    let names: Vec<&str> = read().map(|column| column.name.as_str()).collect();
    Some(narrow.source().covering_index(tenant.map(|tenant| tenant.name.as_str()), &names)?.hint())
}

/// The same column, stored in the form in which its rule would see it.
fn uncast(mut column: ColumnPlan) -> ColumnPlan {
    let (kind, nullable) = (column.rule.wire.arrives_as(Transport::Binary).0, column.source.nullable);
    column.target = TargetColumn {
        name: format!("c{}", column.index),
        kind: TargetType::parse(&if nullable { format!("Nullable({kind})") } else { kind }),
        filling: Filling::Plain,
        comment: String::new(),
    };
    (column.rule.value, column.rule.guards) = (format!("v{}", column.index), Vec::new());
    (column.on_null, column.on_zero_date) = (nullable.then_some(Substitute::Null), None);
    column
}
