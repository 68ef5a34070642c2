//! `verify`: comparing a scope on both servers. No rows are moved.

use anyhow::Result;
use serde::Serialize;

use super::checksum::{Difference, Summer};
use super::job::Selection;
use super::reading::{self, Split};
use super::session::Session;
use super::{facts, inspect};
use crate::clickhouse::types::Base;
use crate::clickhouse::{quote, syntax};
use crate::mysql::select::{Condition, Select};
use crate::mysql::types::Kind;
use crate::parallel;
use crate::plan::columns::ColumnPlan;
use crate::plan::create::Probed;
use crate::plan::options::Allowed;
use crate::plan::table::{Inspected, TablePlan};
use crate::plan::tenant::Scope;
use crate::plan::{hazards, ttl};
use crate::problem::problem;
use crate::row::single;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Comparison {
    /// MySQL or Iceberg.
    #[serde(skip)]
    pub source: &'static str,
    pub matches: bool,
    pub mysql_rows: u64,
    /// `None` if the table is missing.
    pub clickhouse_rows: Option<u64>,
    /// `None` without `--checksum`.
    pub checksum_matches: Option<bool>,
    pub differences: Vec<Difference>,
    /// Columns that the checksum could not cover.
    pub uncovered: Vec<String>,
    pub notes: Vec<String>,
}

pub struct Verified {
    pub table: String,
    pub tenant: Option<String>,
    pub result: Result<Comparison>,
}

pub fn run(session: &Session, selection: &Selection, checksum: bool, jobs: usize) -> Result<Vec<Verified>> {
    let tables = inspect::tables(session, selection)?;
    let scopes: Vec<_> = tables
        .iter()
        .flat_map(|table| selection.scopes().into_iter().map(move |tenant| (table, tenant)))
        .collect();
    let readers = (jobs / scopes.len().max(1)).max(2).min(jobs);
    Ok(parallel::map(&scopes, jobs, |&(table, tenant)| Verified {
        table: table.source.name.clone(),
        tenant: tenant.map(Into::into),
        result: verify(session, table, tenant, checksum.then_some(readers)),
    }))
}

/// `checksum` is the number of readers for it, if one is wanted.
fn verify(
    session: &Session,
    table: &Inspected,
    tenant: Option<&str>,
    checksum: Option<usize>,
) -> Result<Comparison> {
    let plan = TablePlan::new(table.clone(), &Allowed::default(), &Probed::new(), session.servers())?;
    let mut scope = Scope::new(&plan, tenant)?;
    hazards::spellings(&scope, &facts::other_spellings(session, &plan, &scope)?)?;
    let mut comparison = Comparison { source: plan.source().system(), ..Comparison::default() };
    if plan.creates {
        comparison.mysql_rows = session.reader.count(plan.source(), &scope.source)?;
        return Ok(comparison);
    }
    comparison.notes.extend(leave_out_expiring(session, &plan, &mut scope)?);
    let (engine, target) = (plan.target.storage(), plan.target.live(&scope.target));
    let (source_rows, target_rows) = match checksum {
        _ if engine.folds() && !engine.replaces() => {
            let (counts, note) = folded_counts(session, &plan, &scope, checksum.is_some())?;
            comparison.notes.push(note);
            counts
        }
        Some(jobs) => {
            let summer = Summer::new(session, &plan, &scope.source)?;
            let reading = reading::choose(
                &session.reader,
                plan.source(),
                &scope,
                Split::For { jobs, rows_per_second: None },
            )?;
            let (source, found) = summer.compare(&reading, &target, jobs)?;
            (comparison.checksum_matches, comparison.uncovered) = (Some(source == found), summer.uncovered());
            if source != found {
                comparison.differences = summer.differences(&target)?;
            }
            (source.rows, found.rows)
        }
        None => {
            let (source, found) = parallel::both(
                || session.reader.count(plan.source(), &scope.source),
                || session.clickhouse.count(&target),
            );
            (source?, found?)
        }
    };
    let matches = source_rows == target_rows && comparison.checksum_matches != Some(false);
    Ok(Comparison { matches, mysql_rows: source_rows, clickhouse_rows: Some(target_rows), ..comparison })
}

fn filling<'a>(plan: &'a TablePlan, target_column: &str) -> Option<&'a ColumnPlan> {
    plan.columns.iter().find(|column| column.target.name == syntax::unquote(target_column))
}

/// Narrows the scope to rows that the target's TTL has not reached, for rules of the usual form
/// `column + INTERVAL`. Says what it did.
fn leave_out_expiring(session: &Session, plan: &TablePlan, scope: &mut Scope) -> Result<Option<String>> {
    let mut note = None;
    for expiry in ttl::expiries(plan.target.storage()) {
        let (start, interval) =
            syntax::split_once(expiry.expires, " + ").unwrap_or((expiry.expires, "toIntervalSecond(0)"));
        let (function, arguments) = syntax::call(start);
        let column = filling(plan, arguments.first().unwrap_or(&start))
            .filter(|column| column.source.kind.is_calendar() && interval.starts_with("toInterval"));
        let Some(column) = column else {
            return Ok(Some(format!("rows past the TTL {} count as missing", expiry.expires)));
        };
        let (zone, by_day) = match &column.target.kind.base {
            Base::DateTime { zone, .. } => (zone.clone(), !["toDateTime", start].contains(&function)),
            _ => (None, true),
        };
        let zone = quote::text(zone.as_ref().unwrap_or(&session.clickhouse.server.time_zone));
        let soon = format!("now({zone}) - {interval} + 600");
        let cutoff = if by_day { format!("toStartOfDay({soon}) + toIntervalDay(1)") } else { soon };
        let row = session.clickhouse.row(&format!("SELECT toString({cutoff}), toUnixTimestamp({cutoff})"))?;
        let (source, wall) = (&column.source.sql, row.text(0));
        let mysql = match column.source.kind.kind {
            Kind::Timestamp { .. } => format!("UNIX_TIMESTAMP({source}) >= {}", row.text(1)),
            _ => format!("{source} >= '{wall}'"),
        };
        scope.source = scope.source.and(&Condition::new(mysql, None));
        scope.target += &format!(
            " AND toDateTime64({}, 6, {zone}) >= toDateTime64({}, 6, {zone})",
            quote::name(&column.target.name),
            row.text(1)
        );
        note = Some(format!(
            "rows with {} before {wall} are left out: the TTL removes them",
            column.target.name
        ));
    }
    Ok(note)
}

/// For an engine that adds rows up, a figure that merges do not change.
fn folded_counts(
    session: &Session,
    plan: &TablePlan,
    scope: &Scope,
    checksum: bool,
) -> Result<((u64, u64), String)> {
    let engine = plan.target.storage().local();
    let cannot = |what: &str| {
        problem(
            format!("{} is a {}, which folds rows together, so {what}", plan.target.name, engine.name),
            "`copy --checksum` compares the rows before they are folded",
        )
    };
    if checksum {
        return Err(cannot("its content cannot be compared with MySQL's"));
    }
    let collapses = engine.name.ends_with("CollapsingMergeTree");
    let parts = if collapses { engine.arguments[..1].to_vec() } else { engine.folding_key() };
    let columns: Option<Vec<&ColumnPlan>> = parts.iter().map(|part| filling(plan, part)).collect();
    let (mysql, clickhouse, note) = match (collapses, columns) {
        (true, Some(sign)) => (
            format!("GREATEST(IFNULL(SUM({}), 0), 0)", sign[0].source.sql),
            format!("greatest(sum({}), 0)", parts[0]),
            "rows are counted by their sign",
        ),
        // MySQL does not fill the sign, so every row is a state.
        (true, None) => {
            ("COUNT(*)".into(), "count()".into(), "rows that the engine has collapsed count as missing")
        }
        (false, Some(key)) if !key.is_empty() => {
            let texts: Vec<String> = key
                .iter()
                .map(|column| format!("IFNULL(HEX(CAST({} AS BINARY)), 'N')", column.source.sql))
                .collect();
            (
                format!("COUNT(DISTINCT {})", texts.join(", ")),
                format!("uniqExact(tuple({}))", parts.join(", ")),
                "distinct keys are counted, since the engine adds rows up",
            )
        }
        _ => ("COUNT(*)".into(), "count()".into(), "rows that the engine has added up count as missing"),
    };
    let select =
        Select::new([mysql], format!("FROM {}{}", plan.source().for_reading(), scope.source.mysql()));
    let found =
        session.clickhouse.row(&format!("SELECT {clickhouse} FROM {}", plan.target.live(&scope.target)))?;
    Ok(((single(session.reader.select(&select)?)?.number(0)?, found.number(0)?), note.into()))
}
