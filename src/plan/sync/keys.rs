//! How a row of MySQL is found again in the target: by its key, cast as a load casts it.

use crate::plan::cast::Wire;
use crate::plan::cast::wire::Transport;
use crate::plan::columns::ColumnPlan;
use crate::plan::table::TablePlan;
use crate::schema::clickhouse::table::{Engine, key_parts};
use crate::schema::clickhouse::types::Base;
use crate::schema::clickhouse::{quote, syntax};
use crate::schema::mysql::table::SourceColumn;
use crate::schema::mysql::types::Kind;
use crate::source::mysql::binlog::Reason;
use crate::source::mysql::changed::{RowKey, is_listable};

/// Reading a row by its key costs several times as much as reading it in a scan.
const ROWS_PER_KEY: u64 = 4;
/// So few keys are always worth applying, and no more than so many are.
const KEYS: std::ops::RangeInclusive<u64> = 2_000..=MOST_KEYS as u64;
pub const MOST_KEYS: usize = 300_000;

/// With more changed keys than this, a reload is cheaper.
pub fn most_keys(old_rows: u64) -> usize {
    (old_rows / ROWS_PER_KEY).clamp(*KEYS.start(), *KEYS.end()) as usize
}

pub fn sorts_by(engine: &Engine, column: &str) -> bool {
    let key = engine.order_by.as_deref().or(engine.primary_key.as_deref()).unwrap_or_default();
    key_parts(key).iter().any(|part| syntax::unquote(part) == column)
}

/// What the target holds for a loaded column, in its exact type.
pub fn cast(column: &ColumnPlan) -> String {
    format!("CAST({}, {})", column.value(), quote::text(&format!("Nullable({})", column.target.kind.inner)))
}

/// The columns that carry MySQL's key into the target.
#[derive(Debug, Clone)]
pub struct Identity(pub Vec<ColumnPlan>);

impl Identity {
    pub fn of(table: &TablePlan) -> Result<Self, Reason> {
        let (source, engine) = (table.source(), table.target.storage());
        if source.is_view {
            return Err(format!("{} is a view, which has no key", source.name));
        }
        if source.key().is_none() {
            return Err(format!("{} has no primary key, nor a unique key without NULLs", source.name));
        }
        if engine.folds() && !engine.replaces() {
            return Err(format!("a {} folds rows, so a key does not find its row", engine.name));
        }
        let carrier = |column: &SourceColumn| {
            let unusable = |why: &str| Err(format!("no usable key: {} {why}", column.name));
            if table.is_masked(column) {
                return unusable("is masked, and ClickHouse must not be sent its values");
            }
            let Some(carrier) = table.carrying(column) else { return unusable("is not copied") };
            let float_as_text =
                matches!(column.kind.kind, Kind::Float | Kind::Double) && carrier.rule.wire != Wire::Float;
            if !is_listable(column)
                || float_as_text
                || matches!(carrier.target.kind.base, Base::Array(_) | Base::Json)
            {
                return unusable(&format!("is a {} that goes into {}", column.kind, carrier.target.kind));
            }
            if !carrier.keeps_values() {
                return unusable("may change on its way, by `lossy` or `null_as`");
            }
            if engine.replaces() && !sorts_by(engine, &carrier.target.name) {
                return unusable("is not in the ORDER BY by which the target merges rows");
            }
            Ok(carrier.clone())
        };
        source.key_columns().into_iter().map(carrier).collect::<Result<_, _>>().map(Self)
    }

    pub fn sources(&self) -> Vec<&SourceColumn> {
        self.0.iter().map(|column| &column.source).collect()
    }

    /// The key from each column's decoded value, as a list.
    pub fn cast(&self) -> String {
        self.list(|column| format!("assumeNotNull({})", cast(column)))
    }

    /// The key in the target, as a list.
    pub fn stored(&self) -> String {
        self.list(|column| match (quote::name(&column.target.name), column.target.kind.nullable) {
            (name, true) => format!("assumeNotNull({name})"),
            (name, false) => name,
        })
    }

    fn list(&self, item: impl Fn(&ColumnPlan) -> String) -> String {
        self.0.iter().map(item).collect::<Vec<_>>().join(", ")
    }

    /// The target's rows with these keys. The condition reads no table, so any shard or replica can run it.
    pub fn rows(&self, keys: &[RowKey]) -> String {
        let stored = self.list(|column| quote::name(&column.target.name));
        format!("({stored}) IN ({})", self.select(&self.cast(), keys))
    }

    /// Selects `values` over the decoded columns of each key. Keys travel as one text, which ClickHouse parses far
    /// faster than a list.
    pub fn select(&self, values: &str, keys: &[RowKey]) -> String {
        let in_hex = |column: &ColumnPlan| column.rule.wire == Wire::Text;
        let field = |(column, value): (&ColumnPlan, &Vec<u8>)| match in_hex(column) {
            true => hex::encode(value),
            false => String::from_utf8_lossy(value).into(),
        };
        let key = |key: &RowKey| self.0.iter().zip(key).map(field).collect::<Vec<_>>().join(",");
        let decoded = self.0.iter().enumerate().map(|(at, column)| {
            let (wire, field) = (column.rule.wire, format!("splitByChar(',', _listed)[{}]", at + 1));
            let transport = if wire == Wire::Instant { Transport::Statement } else { Transport::Mounted };
            let arrived = match in_hex(column) {
                true => format!("unhex({field})"),
                false => format!("CAST({field}, '{}')", wire.arrives_as(transport).0),
            };
            format!("{} AS {}", wire.decode(&arrived, transport), column.alias.value())
        });
        // A key that does not fit the target is not there, and its cast could be another row's key.
        let misfits: String = self
            .0
            .iter()
            .filter_map(ColumnPlan::refused)
            .map(|misfit| format!(" AND NOT {misfit}"))
            .collect();
        format!(
            "SELECT {values} FROM (SELECT {} FROM ({})) WHERE 1{misfits}",
            decoded.collect::<Vec<_>>().join(", "),
            listed(keys.iter().map(key))
        )
    }

    /// The target's rows whose keys have these hashes.
    pub fn hashed_rows(&self, hashes: impl Iterator<Item = u64>) -> String {
        has_hash(&self.stored(), hashes)
    }
}

/// Whether the hash of `key`, a list of expressions, is among these.
pub fn has_hash(key: &str, hashes: impl Iterator<Item = u64>) -> String {
    let hashes = listed(hashes.map(|hash| hash.to_string()));
    format!("cityHash64({key}) IN (SELECT toUInt64(_listed) FROM ({hashes}) WHERE _listed != '')")
}

/// A query with a row for each item, in the column `_listed`.
pub fn listed(items: impl Iterator<Item = String>) -> String {
    format!(
        "SELECT arrayJoin(splitByChar(';', {})) AS _listed",
        quote::text(&items.collect::<Vec<_>>().join(";"))
    )
}
