//! Finding changed rows without row events: every key of the scope is loaded into a working table,
//! with the few columns that tell of a change, and ClickHouse compares that with the target.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::keys::{Identity, cast, has_hash, listed};
use super::versions::Version;
use crate::plan::cast::wire::{self, Transport};
use crate::plan::cast::{Servers, Wire};
use crate::plan::columns::{Alias, ColumnPlan, Substitute};
use crate::plan::copy::CopyPlan;
use crate::plan::hazards::is_constant;
use crate::plan::insert::Insert;
use crate::plan::loading::{Loading, Reading};
use crate::plan::options::ColumnOptions;
use crate::plan::program::Program;
use crate::plan::rules;
use crate::plan::scope::{Scope, Tenant};
use crate::plan::table::TablePlan;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{Engine, Filling, TableName, TargetColumn, TargetTable};
use crate::schema::clickhouse::types::{Base, TargetType};
use crate::schema::mysql::table::SourceColumn;
use crate::source::mysql::binlog::Reason;
use crate::source::mysql::changed::RowKey;

const BUCKETS: u32 = 1 << 18;

#[derive(Debug, Clone)]
pub struct Comparison {
    /// Loads the compared columns, as they come from MySQL, into its staging table.
    pub loading: Loading,
    /// The key, numbered as in that table.
    pub identity: Identity,
    pub version: Option<Version>,
    /// The columns that tell of a change: the version, and those that a foreign key or a parent can change.
    telling: Vec<ColumnPlan>,
    /// The tenant column, where the scope has several tenants, between which a row can move.
    tenant: Option<(ColumnPlan, Tenant)>,
    target: String,
}

impl Comparison {
    /// `cascaded` names MySQL's columns that a foreign key can change, which moves no version.
    pub fn new(
        plan: &CopyPlan,
        identity: &Identity,
        version: Option<&SourceColumn>,
        cascaded: &[String],
        servers: Servers,
    ) -> Result<Self, Reason> {
        let table = &plan.table;
        let carrier = |version: &SourceColumn| {
            let why = if table.is_masked(version) { "masked" } else { "not copied" };
            table
                .carrying(version)
                .ok_or_else(|| format!("{} is {why}, so it cannot be compared", version.name))
        };
        let version = version.map(carrier).transpose()?;
        let follows_a_key = |column: &&ColumnPlan| {
            let is_virtual = |own: &&SourceColumn| own.declared.is_virtual && !cascaded.is_empty();
            let mut changing =
                cascaded.iter().chain(table.source().columns.iter().filter(is_virtual).map(|own| &own.name));
            column.target.is_stored()
                && (column.source.inherited.is_some()
                    || changing.any(|name| rules::reads(&column.source, name)))
        };
        let mut telling: Vec<&ColumnPlan> =
            version.into_iter().chain(table.columns.iter().filter(follows_a_key)).collect();
        let is_unforeseen = |column: &&&ColumnPlan| {
            matches!(column.target.kind.base, Base::Array(_) | Base::Json)
                || default_of(column).is_some_and(|default| !is_constant(table, default))
        };
        if let Some(column) = telling.iter().skip(version.iter().len()).find(is_unforeseen) {
            return Err(format!("a foreign key can change {}, which cannot be compared", column.target.name));
        }
        let tenant = plan.scope.tenants.get(1);
        telling.extend(tenant.and_then(|tenant| table.carrying(&tenant.column)));
        let renumbered = |options: &dyn Fn(&ColumnPlan) -> ColumnOptions| {
            let column = |(index, column): (usize, &ColumnPlan)| {
                ColumnPlan::new(
                    (index, Alias::new(index, None)),
                    &column.source,
                    &column.target,
                    &options(column),
                    servers,
                )
                .ok()?
            };
            let columns = identity.0.iter().chain(telling.iter().copied()).enumerate().map(column);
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
        let hint = covering_hint(plan, &narrow).unwrap_or(plan.reading.hint.clone());
        let reading = Reading { hint, ..plan.reading.clone() };
        let insert = Insert::new(&narrow, plan.route.transport, 0, servers.source);
        let loading = Loading {
            table: Arc::new(narrow),
            scope: Scope { tenants: Vec::new(), target: "1".into(), source: plan.scope.source.clone() },
            is_exact: true,
            ..plan.loading(plan.prefix().apart("compared"), reading, insert, plan.method)
        };
        let telling = compared.split_off(identity.0.len());
        Ok(Self {
            loading,
            tenant: telling.last().cloned().zip(tenant.cloned()),
            identity: Identity(compared),
            version: version.map(|_| Version(telling[0].clone())),
            telling,
            target: table.target.live(&plan.scope.target),
        })
    }

    /// Its rows are for the caller to look at, and go nowhere.
    pub fn program(&self, plan: &CopyPlan) -> Program {
        Program::loading(plan, self.loading.clone())
    }

    /// The same load again. [`Self::sum`] tells whether it has brought the same rows.
    pub fn again(&self, plan: &CopyPlan) -> Program {
        Program::loading(plan, Loading { prefix: self.loading.prefix.apart("again"), ..self.loading.clone() })
    }

    pub fn sum(loaded: &str) -> String {
        format!("SELECT sum(cityHash64(toString(tuple(*)))) FROM {loaded}")
    }

    /// What is compared, for messages.
    pub fn name(&self) -> String {
        self.version.as_ref().map_or("foreign keys".into(), |version| version.column().name.clone())
    }

    /// The loaded rows, under the names that cast rules use.
    fn source(&self) -> String {
        let columns =
            (self.identity.0.iter().chain(&self.telling)).map(|ColumnPlan { index, alias, .. }| {
                format!(
                    "assumeNotNull(c{index}) AS {}, isNull(c{index}) AS {}",
                    alias.value(),
                    alias.is_null()
                )
            });
        format!("(SELECT {} FROM {})", columns.collect::<Vec<_>>().join(", "), self.loading.staging().sql())
    }

    /// The highest version of the present, among the loaded rows but those with these hashes.
    pub fn top(&self, version: &Version, now: u64, except: impl Iterator<Item = u64>) -> String {
        let present = version.loaded_between(i64::MIN.into(), now);
        let others = self.loaded_rows(except);
        format!("SELECT max({}) FROM {} WHERE {present} AND NOT ({others})", version.loaded(), self.source())
    }

    /// A hash of the key and the telling columns: for a loaded row, and for a row of the target.
    fn hashes(&self) -> [String; 2] {
        let loaded = |column: &ColumnPlan| match default_of(column)
            .filter(|default| is_constant(&self.loading.table, default))
        {
            Some(default) => format!(
                "ifNull({}, CAST({default}, {}))",
                cast(column),
                quote::text(&column.target.kind.inner)
            ),
            None => cast(column),
        };
        let hash = |key: String, value: &dyn Fn(&ColumnPlan) -> String| {
            let values =
                self.telling.iter().map(|column| format!(", ifNull(cityHash64({}), 0)", value(column)));
            format!("cityHash64({key}{})", values.collect::<String>())
        };
        [
            hash(self.identity.cast(), &loaded),
            hash(self.identity.stored(), &|column| quote::name(&column.target.name)),
        ]
    }

    /// A loaded key's hash, and its columns in hex, each after a comma.
    fn key(&self) -> String {
        let text = |column: &ColumnPlan| match (column.alias.value(), column.rule.wire) {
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

    /// The keys of the rows that one side has and the other lacks. The target's come without a text.
    pub fn unequal_keys(&self, buckets: impl Iterator<Item = String>, limit: usize) -> String {
        let ([loaded, stored], [loaded_in, stored_in]) = (self.hashes(), self.buckets());
        let buckets = format!("SELECT toUInt32(_listed) FROM ({})", listed(buckets));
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

    /// The keys whose version is `floor` or later.
    pub fn recent_keys(&self, version: &Version, floor: i128, now: u64, limit: usize) -> String {
        format!(
            "SELECT {} FROM {} WHERE {} LIMIT {limit}",
            self.key(),
            self.source(),
            version.loaded_between(floor, now)
        )
    }

    /// The loaded keys that have these hashes.
    pub fn keys(&self, hashes: impl Iterator<Item = u64>) -> String {
        format!("SELECT {} FROM {} WHERE {}", self.key(), self.source(), self.loaded_rows(hashes))
    }

    fn loaded_rows(&self, hashes: impl Iterator<Item = u64>) -> String {
        has_hash(&self.identity.cast(), hashes)
    }

    /// The hashes of keys from the binlog.
    pub fn hashes_of(&self, keys: &[RowKey]) -> String {
        self.identity.select(&format!("cityHash64({})", self.identity.cast()), keys)
    }

    /// The hashes of the keys whose rows in `fresh`, a table of the target's shape, are not the target's.
    pub fn differing(&self, plan: &TablePlan, fresh: &TableName, limit: usize) -> String {
        let (key, fresh) = (format!("cityHash64({})", self.identity.stored()), fresh.sql());
        let filled = plan.columns.iter().filter(|column| column.target.is_stored());
        let names: Vec<String> = filled.map(|column| quote::name(&column.target.name)).collect();
        let row = format!("cityHash64(toString(tuple({})))", names.join(", "));
        format!(
            "SELECT {key} FROM {fresh} WHERE {row} NOT IN \
             (SELECT {row} FROM {} AND {key} GLOBAL IN (SELECT {key} FROM {fresh})) LIMIT {limit}",
            self.target
        )
    }

    /// For each of several tenants: its loaded rows, those of them that have `changed` keys, and
    /// its changed keys on either side.
    pub fn per_tenant(&self, changed: &BTreeSet<u64>) -> Option<String> {
        let (column, tenant) = self.tenant.as_ref()?;
        let side = |tenant: String, key: String, from: &str, is_loaded: u8| {
            let is_changed = has_hash(&key, changed.iter().copied());
            format!(
                "SELECT {tenant} AS _tenant, cityHash64({key}) AS _key, {is_changed} AS _changed, {is_loaded} AS _loaded FROM {from}"
            )
        };
        Some(format!(
            "SELECT _tenant, sum(_loaded), countIf(_loaded AND _changed), uniqExactIf(_key, _changed) \
             FROM ({} UNION ALL {}) GROUP BY _tenant",
            side(tenant.key_of(&cast(column)), self.identity.cast(), &self.source(), 1),
            side(tenant.key_of(&quote::name(&column.target.name)), self.identity.stored(), &self.target, 0)
        ))
    }
}

/// The target's DEFAULT, where that takes the place of a NULL.
fn default_of(column: &ColumnPlan) -> Option<&str> {
    column.substitutes().find_map(|substitute| match substitute {
        Substitute::Default(default) => Some(default.as_str()),
        _ => None,
    })
}

/// Names an index that holds all that `narrow` reads of the scope, and so spares MySQL the rows.
fn covering_hint(plan: &CopyPlan, narrow: &TablePlan) -> Option<String> {
    let tenant = plan.scope.tenant().map(|tenant| &tenant.column);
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
    (column.rule.value, column.rule.guards) = (column.alias.value(), Vec::new());
    (column.on_null, column.on_zero_date) = (nullable.then_some(Substitute::Null), None);
    column
}
