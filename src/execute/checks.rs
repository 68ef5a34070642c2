//! The checks of loaded rows, and of both schemas, before the target is touched.

use std::fmt;

use anyhow::Result;

use super::failure::RefusedTenants;
use super::load::{Staged, Stager};
use super::origin;
use crate::cancel::Interrupted;
use crate::parallel;
use crate::plan::copy::{CopyPlan, Share};
use crate::plan::program::Check;
use crate::plan::{folding, hazards};
use crate::problem::{Problem, ProblemKind, is_lost, kind_of, problem};
use crate::schema::clickhouse::quote;
use crate::source::Source;
use crate::target::connection::Connection;

pub struct Checks<'a> {
    pub source: &'a dyn Source,
    pub clickhouse: &'a Connection,
    pub plan: &'a CopyPlan,
}

impl Checks<'_> {
    pub fn run(&self, check: Check, staged: &Staged) -> Result<()> {
        let (plan, loaded) = (self.plan, &staged.loaded);
        match check {
            Check::Shrink => shrink(plan, &staged.staging.shares),
            Check::Origin => origin::check(self.clickhouse, plan, loaded),
            Check::Folding => {
                folding::checks(&plan.table, &plan.scope, loaded).into_iter().try_for_each(|check| {
                    let Some(found) = self.clickhouse.rows(&check.sql)?.pop() else { return Ok(()) };
                    let cause = format!("{} {}", check.refusal.cause, found.text(0));
                    Err(Problem { cause, ..check.refusal }.of_kind(ProblemKind::Rows).into())
                })
            }
            Check::Views => self.views_have(loaded),
            Check::Schemas => {
                let (source, target) = parallel::both(|| self.source_schema(), || self.target_as_planned());
                source.and(target)
            }
        }
    }

    /// A failed load is first checked for its likeliest cause. A refused value is looked for in each tenant.
    pub fn explain(&self, error: anyhow::Error, stager: &Stager) -> anyhow::Error {
        if is_lost(&error) || error.is::<Interrupted>() || self.plan.has_guessed_wrong(&error) {
            return error;
        }
        let blames_tenants = || {
            if kind_of(&error) == Some(ProblemKind::Value) { stager.find_refused_values() } else { Ok(()) }
        };
        self.source_schema().and_then(|()| blames_tenants()).err().unwrap_or(error)
    }

    fn source_schema(&self) -> Result<()> {
        let table = self.plan.table.source();
        match self.source.has_same_columns(table)? {
            true => Ok(()),
            false => Err(schema_changed(&table.name, "MySQL")),
        }
    }

    fn target_as_planned(&self) -> Result<()> {
        let (plan, name) = (self.plan, &self.plan.table.target.name);
        let existing = plan.table.inspected.existing.as_ref();
        let [listed] = self.clickhouse.listed([name])?;
        // Another run on other tenants may have made the table, or added the columns, as this one would.
        if plan.prepare_target().is_empty()
            && listed.definition != existing.map_or("", |existing| &existing.definition)
        {
            return Err(schema_changed(name, "ClickHouse"));
        }
        let own_rows = plan.shares[0].facts.own_rows;
        let may_have_grown =
            plan.scope.tenants.is_empty() && listed.stored_rows.is_none_or(|rows| rows > own_rows);
        let rows = existing
            .filter(|_| may_have_grown)
            .map(|table| self.clickhouse.count(&table.live("1")))
            .transpose()?;
        Ok(hazards::foreign_rows(&plan.table, &plan.scope, rows.unwrap_or(0), own_rows, &plan.job.allowed)?)
    }

    fn views_have(&self, loaded: &str) -> Result<()> {
        let (plan, table) = (self.plan, &self.plan.table);
        let filled = table.columns.iter().filter(|column| column.target.is_stored());
        let columns: Vec<String> = filled.map(|column| quote::name(&column.target.name)).collect();
        let published = format!("{} WHERE {}", table.target.name.sql(), plan.scope.target);
        if same_values(self.clickhouse, &columns.join(", "), loaded, &published)? {
            return Ok(());
        }
        RefusedTenants::among(
            plan.shares.iter().map(|share| (share, hazards::views(table, &share.facts, &plan.job.allowed))),
        )
    }
}

/// `counts` are the source's rows of each share.
pub fn shrink(plan: &CopyPlan, counts: &[u64]) -> Result<()> {
    let verdict =
        |share: &Share, rows: u64| hazards::shrink(&plan.table, &share.facts, rows, &plan.job.allowed);
    RefusedTenants::among(plan.shares.iter().zip(counts).map(|(share, &rows)| (share, verdict(share, rows))))
}

pub fn schema_changed(table: &impl fmt::Display, server: &str) -> anyhow::Error {
    problem(
        format!("the schema of {table} changed in {server} during the copy"),
        "run the same command again, which plans anew",
    )
}

/// Whether two sets of rows are equal in these columns.
pub fn same_values(clickhouse: &Connection, columns: &str, a: &str, b: &str) -> Result<bool> {
    let sum = |rows: &str| {
        clickhouse.row(&format!("SELECT count(), sum(cityHash64(toString(tuple({columns})))) FROM {rows}"))
    };
    Ok(sum(a)? == sum(b)?)
}
