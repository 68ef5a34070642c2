//! Reading a patch's rows into staging, checking them, and having them published.

use std::time::Instant;

use anyhow::Result;

use super::Round;
use crate::console::rows;
use crate::execute::load::{Piece, Stager};
use crate::execute::publishing::await_quiet;
use crate::execute::target_check::check_folding;
use crate::execute::transfer::{Loaded, Transfer};
use crate::plan::copy::CopyPlan;
use crate::plan::hazards;
use crate::plan::sync::patch::Patch;
use crate::plan::work_tables::drop_tables;
use crate::problem::{hint_of, is_lost, problem};
use crate::schema::clickhouse::table::TableName;
use crate::{cancel, parallel, retry};

pub struct Applied {
    /// How many of the keys MySQL still had in the scope.
    pub found: u64,
    /// The scope's rows afterwards.
    pub rows: u64,
}

impl Round<'_> {
    /// Starts over if a connection drops, since a patch can be applied any number of times.
    /// `accept` hears how many of the keys MySQL has in the scope, before anything is changed.
    pub(super) fn apply(&self, patch: &Patch, accept: impl Fn(u64) -> Result<()>) -> Result<Applied> {
        let (clickhouse, plan) = (&self.engine.session.clickhouse, &patch.plan);
        let (mut tables, mut touched) = (Vec::new(), false);
        let applied = retry::when_lost(|| {
            // Without its staging, a statement that arrives late can do nothing.
            if !tables.is_empty() {
                clickhouse.request(drop_tables(&tables)).rows()?;
                await_quiet(clickhouse, &plan.stem, &plan.table.target.name)?;
            }
            tables.push(patch.staging(tables.len()));
            self.try_apply(patch, &tables[tables.len() - 1], &accept, &mut touched)
        });
        if !applied.as_ref().is_err_and(is_lost) {
            cancel::shielded(|| clickhouse.execute(&drop_tables(&tables))).ok();
        }
        if touched {
            let what = format!("applied the changes of {}", rows(patch.changed));
            self.engine.changes.note(&plan.table.target.name, plan.scope.tenant_value(), what);
        }
        applied.map_err(|error| match touched {
            _ if error.is::<cancel::Interrupted>() => error,
            false => self.refusal(error),
            true => problem(
                format!(
                    "{} failed while applying changes: {error:#}. The changed rows may be missing",
                    plan.title()
                ),
                format!("{}; the next round applies them again", hint_of(&error)),
            ),
        })
    }

    fn try_apply(
        &self,
        patch: &Patch,
        table: &TableName,
        accept: &dyn Fn(u64) -> Result<()>,
        touched: &mut bool,
    ) -> Result<Applied> {
        let (engine, plan) = (self.engine, &patch.plan);
        let (clickhouse, target, old_rows) =
            (&engine.session.clickhouse, &plan.table.target, plan.facts.old_rows);
        let old = target.live(&patch.rows);
        let check_shrink = |found: u64, replaced: u64| {
            let left = (old_rows + found).saturating_sub(replaced);
            hazards::shrink(&plan.table, &plan.facts, left, &engine.job.allowed)
        };
        // Counting the old rows takes a scan. A bound will do if there are some, and not too many.
        let bound = Some(patch.read + patch.changed)
            .filter(|&bound| patch.replaces && check_shrink(0, bound).is_ok());
        let (replaced, staged) = parallel::both(
            || bound.map_or_else(|| clickhouse.count(&old), Ok),
            || self.stage(plan, patch.read, table),
        );
        let (staged, replaced) =
            (staged.map_err(|error| engine.explain_failed_load(plan, error))?, replaced?);
        let found = staged.rows;
        if !*touched {
            accept(found)?;
            if replaced + found == 0 {
                return Ok(Applied { found, rows: old_rows });
            }
            check_shrink(found, replaced)?;
            check_folding(clickhouse, plan, &table.sql())?;
            let (source, target) = parallel::both(|| engine.check_source(plan), || engine.check_target(plan));
            source.and(target)?;
        }
        cancel::check()?;
        cancel::shielded(|| {
            self.announce(old_rows + patch.read)?;
            *touched = true;
            self.publish(patch, staged, replaced > 0)?;
            Ok(Applied { found, rows: clickhouse.count(&target.live(&plan.scope.target))? })
        })
    }

    /// Loads all of the plan's ranges, which hold about so many `rows`, into one new table.
    pub(super) fn stage(&self, plan: &CopyPlan, rows: u64, table: &TableName) -> Result<Piece> {
        let engine = self.engine;
        let stager = Stager::new(engine, plan);
        stager.create(table, plan.create_piece(table, ""))?;
        let (session, throttle, progress) = (engine.session, &engine.throttle, &engine.progress);
        let transfer = Transfer { session, plan, throttle, progress, wanted: &cancel::check };
        let batches: Vec<usize> = (0..plan.reading.ranges.len()).collect();
        let load = |&batch: &usize| {
            engine.budget.spend(|| {
                throttle.await_calm()?;
                let (started, mut loaded) = (Instant::now(), Loaded::default());
                transfer.run(&plan.load_range(batch, table), &[], &mut loaded)?;
                throttle.pace((rows / batches.len() as u64).saturating_sub(loaded.shown), started)
            })
        };
        parallel::map(&batches, engine.job.jobs, load).into_iter().collect::<Result<()>>()?;
        stager.census(table)
    }
}
