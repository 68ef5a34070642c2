//! `verify`: comparing a scope on both servers. No rows are moved.

mod since_copy;

use anyhow::Result;
use serde::Serialize;

use self::since_copy::SinceCopy;
use super::connect::servers;
use super::planning::{expiry, inspect, parents};
use crate::execute::checksum::{self, ChecksumQuery, Difference};
use crate::parallel;
use crate::plan::columns::ColumnPlan;
use crate::plan::create::Probed;
use crate::plan::job::Selection;
use crate::plan::options::Allowed;
use crate::plan::scope::Scope;
use crate::plan::sync::FullCopy;
use crate::plan::table::{Inspected, TablePlan};
use crate::plan::{hazards, masks};
use crate::problem::{ProblemKind, kind_of, problem, server_code};
use crate::row::single;
use crate::schema::mysql::select::Select;
use crate::source::mysql::reading::Split;
use crate::source::mysql::witness::Witness;
use crate::source::{Source, needs_statements};
use crate::target::Target;
use crate::target::connection::Connection;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Comparison {
    /// MySQL or Iceberg.
    #[serde(skip)]
    pub source: &'static str,
    pub matches: bool,
    pub mysql_rows: u64,
    /// `None` if the table is missing.
    pub clickhouse_rows: Option<u64>,
    /// Whether either side has a row of the tenant. `None` for a whole table.
    pub tenant_found: Option<bool>,
    /// `None` without `--checksum`.
    pub checksum_matches: Option<bool>,
    pub differences: Vec<Difference>,
    /// Where the checksums differ and the binlog tells: how many rows have changed since the copy,
    /// and whether any other row differs.
    pub changed_since_copy: Option<u64>,
    pub has_wrong_rows: Option<bool>,
    /// Columns that the checksum could not cover.
    pub uncovered: Vec<String>,
    pub notes: Vec<String>,
}

impl Comparison {
    /// Lists the wrong rows, or if none is known to be, `all` that differ.
    fn explain(
        &mut self,
        since: Option<Result<SinceCopy>>,
        all: impl FnOnce() -> Result<Vec<Difference>>,
    ) -> Result<()> {
        let (differences, are_changed) = match since {
            Some(Ok(SinceCopy { changed, wrong })) => {
                (self.changed_since_copy, self.has_wrong_rows) = (Some(changed), Some(wrong.is_some()));
                let are_changed = wrong.is_none();
                (wrong.map_or_else(all, Ok)?, Some(are_changed))
            }
            Some(Err(why))
                if why.is::<FullCopy>()
                    || server_code(&why).is_some()
                    || kind_of(&why) == Some(ProblemKind::Moved) =>
            {
                self.notes.push(format!(
                    "cannot tell rows that have changed since the copy from wrong ones: {why:#}"
                ));
                (all()?, None)
            }
            Some(Err(error)) => return Err(error),
            None => (all()?, None),
        };
        self.differences = differences;
        self.differences.iter_mut().for_each(|difference| difference.changed_since_copy = are_changed);
        Ok(())
    }
}

pub struct Verified {
    pub table: String,
    pub tenant: Option<String>,
    pub result: Result<Comparison>,
}

pub fn run(
    source: &dyn Source,
    target: &Target,
    selection: &Selection,
    checksum: bool,
    jobs: usize,
) -> Result<Vec<Verified>> {
    let selection = &parents::resolve(source, selection)?;
    let tables = inspect::resolved_tables(source, target, selection)?;
    // The key is part of the plan that a saved position is held against.
    if checksum {
        masks::require_key(&tables)?;
    }
    let scopes: Vec<_> = tables
        .iter()
        .flat_map(|table| selection.scopes(&table.source.name).into_iter().map(move |tenant| (table, tenant)))
        .collect();
    let readers = (jobs / scopes.len().max(1)).max(2).min(jobs);
    let witness = Witness::of(source, selection, false);
    Ok(parallel::map(&scopes, jobs, |&(table, tenant)| Verified {
        table: table.source.name.clone(),
        tenant: tenant.map(Into::into),
        result: verify(source, witness.as_ref(), target, table, tenant, checksum.then_some(readers)),
    }))
}

/// `checksum` is the number of readers for it, if one is wanted.
fn verify(
    from: &dyn Source,
    witness: Option<&Witness>,
    to: &Target,
    table: &Inspected,
    tenant: Option<&str>,
    checksum: Option<usize>,
) -> Result<Comparison> {
    let plan = TablePlan::new(table.clone(), &Allowed::default(), &Probed::new(), servers(from, to))?;
    let mut scope = Scope::new(&plan, tenant)?;
    for spellings in from.other_spellings(plan.source(), &scope.tenants)? {
        hazards::spellings(&scope, &spellings?)?;
    }
    let clickhouse = &to.clickhouse;
    let mut comparison = Comparison { source: plan.source().system(), ..Comparison::default() };
    if plan.creates {
        comparison.mysql_rows = from.count(plan.source(), &scope.source)?;
        return Ok(comparison);
    }
    comparison.notes.extend(expiry::leave_out(clickhouse, &plan, &mut scope)?);
    let (engine, target) = (plan.target.storage(), plan.target.live(&scope.target));
    let (source_rows, target_rows) = match checksum {
        _ if engine.folds() && !engine.replaces() => {
            let (counts, note) = folded_counts(from, clickhouse, &plan, &scope, checksum.is_some())?;
            comparison.notes.push(note);
            counts
        }
        Some(jobs) => {
            let constants = checksum::constants(clickhouse, &plan)?;
            let query = ChecksumQuery::new(from, clickhouse, &plan, &scope.source, &constants);
            let reading = from.split(plan.source(), &scope, Split::For { jobs, rows_per_second: None })?;
            let (source, found) = query.compare(&reading, &target, jobs)?;
            (comparison.checksum_matches, comparison.uncovered) =
                (Some(source == found), query.uncovered().into());
            if source != found {
                let examine =
                    |witness| since_copy::examine(witness, to, (&plan, &constants), &scope, &reading);
                comparison.explain(witness.map(examine), || query.differences(&target))?;
            }
            (source.rows, found.rows)
        }
        None => {
            let (source, found) =
                parallel::both(|| from.count(plan.source(), &scope.source), || clickhouse.count(&target));
            (source?, found?)
        }
    };
    let matches = source_rows == target_rows && comparison.checksum_matches != Some(false);
    // With a note, not all rows were counted.
    comparison.tenant_found = tenant.map(|_| source_rows + target_rows > 0 || !comparison.notes.is_empty());
    Ok(Comparison { matches, mysql_rows: source_rows, clickhouse_rows: Some(target_rows), ..comparison })
}

/// For an engine that adds rows up, a figure that merges do not change.
fn folded_counts(
    from: &dyn Source,
    clickhouse: &Connection,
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
    let columns: Option<Vec<&ColumnPlan>> = parts.iter().map(|part| plan.filling(part)).collect();
    let (mysql, figure, note) = match (collapses, columns) {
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
    let found = clickhouse.row(&format!("SELECT {figure} FROM {}", plan.target.live(&scope.target)))?;
    Ok((
        (
            single(from.ask(plan.source(), &select, &|_| Err(needs_statements()))?)?.number(0)?,
            found.number(0)?,
        ),
        note.into(),
    ))
}
