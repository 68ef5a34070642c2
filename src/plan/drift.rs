//! Drift: differences by which a copy could fail or leave data behind, each with its fix.

use serde::Serialize;

use super::columns::{ColumnPlan, Substitute};
use super::create::{self, Needs, Probed};
use super::table::TablePlan;
use super::work_tables::create_as_defined;
use crate::schema::clickhouse::table::{Filling, TableName, TargetColumn, TargetTable};
use crate::schema::clickhouse::types::Base;
use crate::schema::clickhouse::{quote, syntax};
use crate::schema::mysql::types::Kind;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DriftKind {
    MissingTable,
    OnlyInMysql,
    OnlyInClickhouse,
    Type,
    Null,
    EnumLabel,
}

#[derive(Debug, Clone, Serialize)]
pub struct Drift {
    pub table: String,
    pub column: Option<String>,
    pub kind: DriftKind,
    pub message: String,
    /// A ClickHouse statement.
    pub fix: Option<String>,
    /// Another way out, or the only one.
    pub advice: Option<&'static str>,
    pub accepted: bool,
}

impl Drift {
    fn new(plan: &TablePlan, column: Option<&str>, kind: DriftKind, message: String) -> Self {
        let (table, column) = (plan.source().name.clone(), column.map(Into::into));
        let drift = Self { table, column, kind, message, fix: None, advice: None, accepted: false };
        Self { accepted: plan.inspected.options.accepted.contains(&drift.fingerprint()), ..drift }
    }

    /// What `diff --accept` records. It names the types, so that a further change is new drift.
    pub fn fingerprint(&self) -> String {
        self.column
            .as_ref()
            .map_or_else(|| self.message.clone(), |column| format!("{column}: {}", self.message))
    }
}

pub fn modify(table: &TableName, column: &TargetColumn, kind: &str) -> String {
    format!("ALTER TABLE {} MODIFY COLUMN {} {kind}", table.sql(), quote::name(&column.name))
}

pub fn add(table: &TableName, column: &TargetColumn) -> String {
    format!("ALTER TABLE {} ADD COLUMN IF NOT EXISTS {}", table.sql(), column.definition())
}

/// ClickHouse changes the type of no column that a key reads, except to add labels to an enum.
pub fn is_in_key(table: &TargetTable, column: &TargetColumn) -> bool {
    let engine = table.storage();
    let mut keys = [&engine.order_by, &engine.partition_by].into_iter().flatten();
    keys.any(|key| syntax::mentions(key, &column.name))
}

pub const REBUILD: &str =
    "the column is part of a key, which no ALTER can change; `copy --recreate` rebuilds the table";

pub fn find(plan: &TablePlan) -> Vec<Drift> {
    let (options, table) = (&plan.inspected.options, &plan.target.name);
    let mut found = Vec::new();
    if plan.creates {
        let fix = create_as_defined(&plan.target, &table.sql(), &plan.target.engine, &plan.target.comment);
        let missing = Drift::new(plan, None, DriftKind::MissingTable, "no such table in ClickHouse".into());
        let advice = Some("or let `clickferry copy` create it, with types that suit the values present");
        return vec![Drift { fix: Some(fix), advice, ..missing }];
    }
    for source in &plan.left_behind {
        let message = format!("only in MySQL ({})", source.kind);
        found.push(Drift {
            fix: create::column(source, plan.source().system, options, &Probed::new(), plan.days)
                .ok()
                .map(|column| add(table, &column)),
            ..Drift::new(plan, Some(&source.name), DriftKind::OnlyInMysql, message)
        });
    }
    let is_bare = |column: &&TargetColumn| column.filling == Filling::Plain && !options.ignores(&column.name);
    for target in plan.unfilled.iter().filter(is_bare) {
        let message = format!("only in ClickHouse ({}), with no DEFAULT", target.kind);
        let drop = format!("ALTER TABLE {} DROP COLUMN {}", table.sql(), quote::name(&target.name));
        found.push(Drift {
            fix: Some(drop).filter(|_| !is_in_key(&plan.target, target)),
            advice: Some("that erases its values, as the next refresh would; if MySQL has renamed it, fill it with `from` in the config; `diff --accept` lets it stay"),
            ..Drift::new(plan, Some(&target.name), DriftKind::OnlyInClickhouse, message)
        });
    }
    for (source, target) in &plan.unruled {
        let message = format!("no rule casts {} to {}", source.cast_from(), target.kind);
        let kind = create::widened(source, target, Needs { null: source.nullable, ..Needs::default() });
        found.push(retype(plan, target, DriftKind::Type, message, kind));
    }
    found.extend(plan.columns.iter().flat_map(|column| of_column(plan, column)));
    found
}

fn of_column(plan: &TablePlan, column: &ColumnPlan) -> Vec<Drift> {
    let (source, target) = (&column.source, &column.target);
    let too_narrow = column.is_narrow() && !create::might_create(source, &target.kind);
    // We create no Nullable for a vector without NULLs, and MySQL calls any expression nullable.
    let may_be_null = source.mask.is_some() || (source.kind.kind != Kind::Vector && !source.is_expression());
    let lacks_null = may_be_null && column.on_null.as_ref().is_some_and(Substitute::is_refusal);
    // One type mends both, so that the fixes can be applied in any order.
    let mended = match too_narrow {
        true => {
            let mut wanted = target.clone();
            wanted.kind.nullable |= lacks_null;
            create::widened(source, &wanted, Needs::default())
        }
        false => Some(create::nullable(target)),
    };
    let narrow = too_narrow.then(|| match (&source.kind.kind, &target.kind.base) {
        (Kind::Enum(_), Base::Enum(known)) => {
            let new = quote::list(source.kind.labels_beyond(known));
            (DriftKind::EnumLabel, format!("the enum in ClickHouse lacks {new}"))
        }
        _ => (DriftKind::Type, format!("{} does not hold every {}", target.kind, source.kind)),
    });
    let null = lacks_null
        .then(|| (DriftKind::Null, format!("may be NULL in MySQL, and {} holds no NULL", target.kind)));
    let drift = |(kind, message)| retype(plan, target, kind, message, mended.clone());
    narrow.into_iter().chain(null).map(drift).collect()
}

/// Drift that goes away when the column gets the type `mended`.
fn retype(
    plan: &TablePlan,
    column: &TargetColumn,
    kind: DriftKind,
    message: String,
    mended: Option<String>,
) -> Drift {
    let drift = Drift::new(plan, Some(&column.name), kind, message);
    if kind != DriftKind::EnumLabel && is_in_key(&plan.target, column) {
        return Drift { advice: Some(REBUILD), ..drift };
    }
    Drift { fix: mended.map(|mended| modify(&plan.target.name, column, &mended)), ..drift }
}
