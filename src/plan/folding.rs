//! What a merging engine could do to MySQL's rows, each as a query that finds a row it would harm.
//!
//! Rows are grouped by the sorting key alone. Merges stay within a partition, but FINAL does not.

use super::columns::ColumnPlan;
use super::drift;
use super::hazards::is_constant;
use super::scope::Scope;
use super::table::TablePlan;
use crate::problem::Problem;
use crate::schema::clickhouse::table::{Engine, Filling, TargetColumn};
use crate::schema::clickhouse::types::{Base, Integer};
use crate::schema::clickhouse::{quote, syntax};
use crate::schema::mysql::types::Kind;

/// A query that returns no row, or else one text that says where the harm would be done.
pub struct HarmQuery {
    pub sql: String,
    /// The text that the query returns completes the cause.
    pub refusal: Problem,
}

/// The checks that prove the rows in `loaded`, a table expression, safe in the target.
pub fn checks(table: &TablePlan, scope: &Scope, loaded: &str) -> Vec<HarmQuery> {
    let engine = table.target.storage().local();
    if !engine.folds() {
        return Vec::new();
    }
    let key = Engine { partition_by: None, ..engine.clone() }.folding_key();
    let folding = Folding { table, engine, key, loaded };
    let argument = |index: usize| folding.engine.arguments.get(index).map(|name| syntax::unquote(name));
    let mut checks = Vec::new();
    match (folding.engine.name.as_str(), folding.engine.sign()) {
        ("SummingMergeTree" | "AggregatingMergeTree", _) => checks.extend(folding.rollup()),
        // It drops nothing but pairs of a state and its cancel.
        ("VersionedCollapsingMergeTree", Some(sign)) => checks.push(folding.signs(&sign)),
        (_, Some(sign)) => {
            checks.extend([Some(folding.signs(&sign)), folding.collapsed(&sign)].into_iter().flatten())
        }
        ("ReplacingMergeTree", _) => {
            checks.extend(argument(1).map(|flag| folding.deleted(&flag)));
            checks.extend(folding.shared_keys());
        }
        _ => checks.extend(folding.shared_keys()),
    }
    checks.extend(folding.other_tenants(scope));
    checks.extend(folding.own_tenants(scope));
    checks
}

struct Folding<'a> {
    table: &'a TablePlan,
    engine: Engine,
    /// The expressions of the sorting key.
    key: Vec<String>,
    loaded: &'a str,
}

impl Folding<'_> {
    fn sorts_by(&self, name: &str) -> bool {
        self.key.iter().any(|part| syntax::unquote(part) == name)
    }

    fn filled(&self, name: &str) -> Option<&ColumnPlan> {
        self.table.columns.iter().find(|column| column.target.name == name)
    }

    /// The columns that carry MySQL's key, with `None` for a part that is not copied.
    fn mysql_key(&self) -> Vec<Option<&ColumnPlan>> {
        self.table.source().key_columns().iter().map(|column| self.table.carrying(column)).collect()
    }

    fn sorts_by_mysql_key(&self) -> bool {
        let key = self.mysql_key();
        !key.is_empty() && key.iter().all(|part| part.is_some_and(|part| self.sorts_by(&part.target.name)))
    }

    /// Whether it is certain, without a look at the rows, that no two of them share a sorting key.
    fn keys_are_distinct(&self) -> bool {
        self.sorts_by_mysql_key() && self.mysql_key().into_iter().flatten().all(stays_distinct)
    }

    /// The sorting key as one value. The engine takes -0 for 0, and GROUP BY does not.
    fn key_tuple(&self) -> String {
        let part = |part: &String| match self.table.target.column(&syntax::unquote(part)) {
            Some(column) if matches!(column.kind.base, Base::Float32 | Base::Float64) => {
                format!("{part} + 0")
            }
            _ => part.clone(),
        };
        format!("tuple({})", self.key.iter().map(part).collect::<Vec<_>>().join(", "))
    }

    /// Looks for a sorting key whose rows meet a condition over aggregates.
    fn any_key(&self, condition: &str, harm: &str, hint: String) -> HarmQuery {
        let (key, loaded) = (self.key_tuple(), self.loaded);
        let place = format!(
            "concat(toString(count()), if(count() = 1, ' row', ' rows'), ' of MySQL at ', toString({key}))"
        );
        let cause = format!("{} with the key ({}), which would {harm}", self.subject(), self.key.join(", "));
        HarmQuery {
            sql: format!("SELECT {place} FROM {loaded} GROUP BY {key} HAVING {condition} LIMIT 1"),
            refusal: Problem::new(cause, hint),
        }
    }

    /// Looks for a row whose value in a column is not among the allowed ones.
    fn any_other_value(&self, name: &str, allowed: &str, harm: &str, hint: String) -> HarmQuery {
        let column = quote::name(name);
        HarmQuery {
            sql: format!(
                "SELECT toString({column}) FROM {} WHERE {column} NOT IN ({allowed}) LIMIT 1",
                self.loaded
            ),
            refusal: Problem::new(format!("{}, which {harm}, and {name} would be", self.subject()), hint),
        }
    }

    fn subject(&self) -> String {
        let article = if self.engine.name.starts_with('A') { "an" } else { "a" };
        format!("{} is {article} {}", self.table.target.name, self.engine.name)
    }

    /// The way to a target that keeps every row.
    fn keep_rows(&self) -> String {
        const PLAIN: &str = "set engine = \"MergeTree\" for the table in the config";
        let (table, target) = (self.table, &self.table.target);
        if table.creates {
            return PLAIN.into();
        }
        let elsewhere =
            format!("copy into a new table with target = \"{}_rows\" in the config", target.name.table);
        // --recreate would otherwise choose an engine that folds rows again.
        let keeps_engine = table.inspected.options.engine.is_some() || table.version_column().is_some();
        match (target.is_clustered(), keeps_engine) {
            (true, _) => elsewhere,
            (false, true) => format!("{PLAIN}, and rebuild it with `copy --recreate`, without --tenant"),
            (false, false) => format!(
                "{elsewhere}; or rebuild this one as a MergeTree with `copy --recreate`, without --tenant"
            ),
        }
    }

    /// For an engine that keeps one row of each key, or whose ways are unknown.
    fn shared_keys(&self) -> Option<HarmQuery> {
        (!self.keys_are_distinct()).then(|| self.any_key("count() > 1", "merge", self.keep_rows()))
    }

    fn is_from_mysql(&self, column: &TargetColumn) -> bool {
        self.filled(&column.name).is_some()
            || match &column.filling {
                Filling::Default(default) => !is_constant(self.table, default),
                filling => *filling == Filling::Materialized,
            }
    }

    /// Staging takes any sign, and the target's merges would then fail for ever.
    fn signs(&self, sign: &str) -> HarmQuery {
        // ClickHouse lets no ALTER give the sign a DEFAULT.
        let fill = format!("fill it with columns.{sign} = {{ from = \"1\" }} in the config");
        match self.table.target.column(sign).is_none_or(|column| self.is_from_mysql(column)) {
            true => self.any_other_value(sign, "1, -1", "takes only 1 or -1 as a sign", fill),
            false => self.any_other_value(sign, "1", "shows only rows whose sign is 1", fill),
        }
    }

    /// Signs that come from MySQL cancel rows on purpose. Of the rows that are left, a key keeps one.
    fn collapsed(&self, sign: &str) -> Option<HarmQuery> {
        if self.filled(sign).is_none() || self.keys_are_distinct() {
            return self.shared_keys();
        }
        let excess = format!("abs(sum({})) > 1", quote::name(sign));
        Some(self.any_key(&excess, "drop a row that no other row cancels, among", self.keep_rows()))
    }

    /// The second argument of a ReplacingMergeTree: 1 hides the row, and anything higher fails every merge.
    fn deleted(&self, flag: &str) -> HarmQuery {
        let mut hint = format!("keep every row with columns.{flag} = {{ from = \"0\" }} in the config");
        if let Some(column) = self.filled(flag).filter(|column| !column.source.is_expression()) {
            hint += &format!(
                "; or leave the deleted ones out with where = \"{} IS NOT TRUE\"",
                column.source.sql
            );
        }
        self.any_other_value(flag, "0", &format!("shows only rows whose {flag} is 0"), hint)
    }

    /// The aggregate function by which the engine combines a column's values, if it does.
    fn function<'c>(&self, column: &'c TargetColumn) -> Option<&'c str> {
        let declared = declared_function(column);
        if self.engine.name == "AggregatingMergeTree" {
            return declared.filter(|_| !self.sorts_by(&column.name));
        }
        let in_keys = syntax::mentions(&self.engine.folding_key().join(", "), &column.name);
        let is_listed = self.engine.arguments.first().is_none_or(|list| syntax::mentions(list, &column.name));
        let is_number = matches!(
            column.kind.base,
            Base::Integer(_) | Base::Bool | Base::Float32 | Base::Float64 | Base::Decimal { .. }
        );
        declared.or(is_number.then_some("sum")).filter(|_| is_listed && !in_keys)
    }

    /// Summing and Aggregating engines may combine rows, as long as every value counts towards the result.
    /// MySQL's key is the exception: it names the single rows, which a rollup is there to give up.
    fn rollup(&self) -> Vec<HarmQuery> {
        let (target, mysql_key) = (&self.table.target, self.mysql_key());
        let stored = target
            .columns
            .iter()
            .filter(|column| column.is_stored() || column.filling == Filling::Materialized);
        let is_mysql_key = |name: &str| mysql_key.iter().flatten().any(|part| part.target.name == name);
        let values =
            stored.clone().filter(|column| !self.sorts_by(&column.name) && !is_mysql_key(&column.name));
        // The functions any and anyLast keep one value, as a plain column does.
        let (combined, plain): (Vec<_>, Vec<_>) = values
            .partition(|column| self.function(column).is_some_and(|function| !function.starts_with("any")));
        // A computed column has a value of its own only if that comes from an EPHEMERAL one.
        let has_value = |column: &&TargetColumn| {
            self.filled(&column.name).is_some() || (target.has_ephemeral() && self.is_from_mysql(column))
        };
        let plain: Vec<_> = plain.into_iter().filter(has_value).collect();
        let counts_rows = |column: &TargetColumn| column.filling == Filling::Default("1".into());

        let mut checks = Vec::new();
        if !combined.iter().any(|column| self.is_from_mysql(column) || counts_rows(column)) {
            checks.extend(self.shared_keys());
        } else if !self.keys_are_distinct() {
            checks.extend(plain.iter().map(|column| self.differing(column)));
            checks.extend(combined.iter().filter_map(|column| self.overflowing(column)));
        }
        let summed: Vec<_> = stored.filter(|column| self.function(column).is_some()).collect();
        // An aggregate function's column keeps its row, whatever the sums are.
        let drops_zeros =
            !summed.is_empty() && summed.iter().all(|column| declared_function(column).is_none());
        if drops_zeros && (!plain.is_empty() || self.sorts_by_mysql_key()) {
            checks.push(self.vanishing(&summed));
        }
        checks
    }

    fn differing(&self, column: &TargetColumn) -> HarmQuery {
        // The server unwraps a tuple inside uniqExact, which then skips NULL. So that is counted apart.
        let name = quote::name(&column.name);
        let condition = format!("uniqExact(toString({name})) + (count({name}) < count()) > 1");
        let harm = format!("keep only one of the different values of {} in", column.name);
        self.any_key(&condition, &harm, self.keep_rows())
    }

    fn overflowing(&self, column: &TargetColumn) -> Option<HarmQuery> {
        self.function(column).filter(|function| ["sum", "sumWithOverflow"].contains(function))?;
        let (name, kind) = (quote::name(&column.name), &column.kind);
        let outside = |(low, high)| {
            format!("sum(toInt256({name})) NOT BETWEEN toInt256('{low}') AND toInt256('{high}')")
        };
        let (condition, wider) = match kind.base {
            Base::Bool => (outside(("0".into(), "1".into())), "Int64".into()),
            Base::Integer(integer @ Integer { bits: ..256, .. }) => (
                outside(integer.bounds()),
                Integer { bits: (2 * integer.bits).max(64), ..integer }.to_string(),
            ),
            Base::Decimal { precision: precision @ ..76, scale } => {
                let limit = format!("toDecimal256('1{}', {scale})", "0".repeat((precision - scale).into()));
                let wider = format!("Decimal({}, {scale})", if precision <= 18 { 38 } else { 76 });
                (format!("abs(sum(toDecimal256({name}, {scale}))) >= {limit}"), wider)
            }
            Base::Float32 => (format!("abs(sum({name})) > {:e}", f32::MAX), "Float64".into()),
            Base::Float64 => {
                let harm = format!("overflow {kind} in the sum of {} over", column.name);
                return Some(self.any_key(&format!("NOT isFinite(sum({name}))"), &harm, self.keep_rows()));
            }
            _ => return None,
        };
        let wider = kind.text.replace(&kind.inner, &wider);
        let hint = match self.table.creates {
            true => format!("set columns.{} = {{ type = \"{wider}\" }} in the config", column.name),
            false => drift::modify(&self.table.target.name, column, &wider),
        };
        Some(self.any_key(
            &condition,
            &format!("overflow {} in the sum of {} over", kind.inner, column.name),
            hint,
        ))
    }

    /// A SummingMergeTree drops a row whose sums are all zero, or NULL in a column that holds NULL.
    fn vanishing(&self, summed: &[&TargetColumn]) -> HarmQuery {
        let is_empty = |column: &&TargetColumn| match (quote::name(&column.name), column.kind.nullable) {
            (name, true) => format!("count({name}) = 0"),
            (name, false) => format!("sum({name}) = 0"),
        };
        let condition = summed.iter().map(is_empty).collect::<Vec<_>>().join(" AND ");
        self.any_key(&condition, "find every sum to be zero, and drop", self.keep_rows())
    }

    /// A merge must not fold a row into another tenant's. That never happens across partitions.
    fn other_tenants(&self, scope: &Scope) -> Option<HarmQuery> {
        let (tenant, parts) = (scope.tenant()?, self.engine.folding_key());
        let column = &tenant.target_column;
        if self.table.creates || parts.iter().any(|part| syntax::unquote(part) == *column) {
            return None;
        }
        // Keys are compared as text, since IN matches no NULL.
        let key = format!("toString(tuple({}))", parts.join(", "));
        let others = self.table.target.live(&format!(
            "NOT ifNull({}, 0) AND {key} GLOBAL IN (SELECT {key} FROM {})",
            scope.target, self.loaded
        ));
        let ours =
            if scope.tenants.len() == 1 { format!("tenant {}", tenant.value) } else { "a tenant".into() };
        let other = format!("ifNull(toString({}), 'NULL')", quote::name(column));
        Some(HarmQuery {
            sql: format!("SELECT concat({other}, ' at ', {key}) FROM {others} LIMIT 1"),
            refusal: Problem::new(
                format!("{} whose key ({}) would merge {ours} with tenant", self.subject(), parts.join(", "),),
                format!(
                    "put {column} into the table's ORDER BY; if the row has moved between them, refresh the other tenant first"
                ),
            ),
        })
    }

    /// Nor into the row of another tenant of the same scope.
    fn own_tenants(&self, scope: &Scope) -> Option<HarmQuery> {
        let column = &scope.tenants.get(1)?.target_column;
        let is_apart = self.engine.folding_key().iter().any(|part| syntax::unquote(part) == *column);
        let (mixes, hint) = (
            format!("uniqExact({}) > 1", quote::name(column)),
            format!("put {column} into the table's ORDER BY"),
        );
        (!is_apart).then(|| self.any_key(&mixes, "merge several tenants'", hint))
    }
}

/// The function of an AggregateFunction or SimpleAggregateFunction column.
fn declared_function(column: &TargetColumn) -> Option<&str> {
    let (wrapper, arguments) = syntax::call(&column.kind.text);
    arguments.first().copied().filter(|_| wrapper.ends_with("AggregateFunction"))
}

/// Whether different values are sure to stay different. Text that is parsed is not: a UUID has no letter
/// case, and a decimal no trailing zeros. Some character sets have two codes for one character.
fn stays_distinct(column: &ColumnPlan) -> bool {
    let source = &column.source.kind;
    let is_kept = matches!(column.target.kind.base, Base::String | Base::FixedString(_));
    column.keeps_values()
        && match source.kind {
            Kind::Integer(_) | Kind::Bit(_) | Kind::Year | Kind::Decimal { .. } | Kind::Uuid => true,
            Kind::Binary { .. } => is_kept,
            Kind::Text => is_kept && source.is_unicode(),
            _ => false,
        }
}
