//! Reading a patch's rows into staging, and putting them in place of the old ones.

use std::time::Instant;

use anyhow::Result;

use super::Round;
use crate::clickhouse::connection::{ACCESS_DENIED, Connection};
use crate::clickhouse::schema::TableName;
use crate::plan::hazards;
use crate::plan::publish::{Publication, Step};
use crate::plan::staging::drop_tables;
use crate::plan::sync::patch::{Method, Patch, add, delete_lightly};
use crate::problem::{hint_of, is_lost, problem, server_code};
use crate::run::copy::unchanged;
use crate::run::mutations::{await_foreign_mutations, hastened};
use crate::run::publish::{Publisher, await_quiet, send};
use crate::run::routes::{Loaded, Transfer};
use crate::run::shards::ShardLinks;
use crate::run::staging::{Piece, Stager};
use crate::run::target_check::{check_folding, same_rows};
use crate::{cancel, parallel, retry};

/// Lightweight deletes are turned off.
const SUPPORT_IS_DISABLED: u32 = 344;
const UNFINISHED: u32 = 341;
const TIMEOUT_EXCEEDED: u32 = 159;
/// A delete that lasts longer is watched instead: that wait says what it is for, and heeds a signal.
const BLIND_WAIT_SECONDS: u64 = 5;

pub struct Applied {
    /// How many of the keys MySQL still had in the scope.
    pub found: u64,
    /// The scope's rows afterwards.
    pub rows: u64,
    /// Whether the target was written to.
    pub wrote: bool,
}

impl Round<'_> {
    /// Starts over if a connection drops, since a patch can be applied any number of times.
    pub(super) fn apply(&self, patch: &Patch) -> Result<Applied> {
        let (clickhouse, plan) = (&self.engine.session.clickhouse, &patch.plan);
        let (mut tables, mut touched) = (Vec::new(), false);
        let applied = retry::when_lost(|| {
            // Without its staging, a statement that arrives late can do nothing.
            if !tables.is_empty() {
                clickhouse.request(drop_tables(&tables)).rows()?;
                await_quiet(clickhouse, &plan.stem, &plan.table.target.name)?;
            }
            tables.push(patch.staging(tables.len()));
            self.try_apply(patch, &tables[tables.len() - 1], &mut touched)
        });
        if !applied.as_ref().is_err_and(is_lost) {
            cancel::shielded(|| clickhouse.execute(&drop_tables(&tables))).ok();
        }
        applied.map_err(|error| match touched {
            _ if error.is::<cancel::Interrupted>() => error,
            false => unchanged(&error),
            true => problem(
                format!(
                    "{} failed while applying changes: {error:#}. The changed rows may be missing",
                    plan.title()
                ),
                format!("{}; the next round applies them again", hint_of(&error)),
            ),
        })
    }

    fn try_apply(&self, patch: &Patch, table: &TableName, touched: &mut bool) -> Result<Applied> {
        let (engine, plan) = (self.engine, &patch.plan);
        let (clickhouse, target, old_rows) =
            (&engine.session.clickhouse, &plan.table.target, plan.facts.old_rows);
        let old = target.live(&patch.rows);
        let check_shrink = |found: u64, replaced: u64| {
            hazards::shrink(
                &plan.table,
                (old_rows + found).saturating_sub(replaced),
                old_rows,
                &engine.job.allowed,
            )
        };
        // Counting the old rows takes a scan. A bound will do if there are some, and not too many.
        let bound = Some(patch.read + patch.changed)
            .filter(|&bound| patch.replaces && check_shrink(0, bound).is_ok());
        let (replaced, staged) =
            parallel::both(|| bound.map_or_else(|| clickhouse.count(&old), Ok), || self.stage(patch, table));
        let (staged, replaced) =
            (staged.map_err(|error| engine.explain_failed_load(plan, error))?, replaced?);
        let found = staged.rows;
        let is_same = || same_rows(clickhouse, plan, &table.sql(), &old);
        if !*touched && (replaced + found == 0 || (patch.changed == 0 && is_same()?)) {
            return Ok(Applied { found, rows: old_rows, wrote: false });
        }
        if !*touched {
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
            Ok(Applied { found, rows: clickhouse.count(&target.live(&plan.scope.target))?, wrote: true })
        })
    }

    fn stage(&self, patch: &Patch, table: &TableName) -> Result<Piece> {
        let (engine, plan) = (self.engine, &patch.plan);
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
                throttle.pace((patch.read / batches.len() as u64).saturating_sub(loaded.shown), started)
            })
        };
        parallel::map(&batches, engine.job.jobs, load).into_iter().collect::<Result<()>>()?;
        stager.census(table)
    }

    fn publish(&self, patch: &Patch, mut staged: Piece, replaces: bool) -> Result<()> {
        let (session, plan) = (self.engine.session, &patch.plan);
        let (clickhouse, target) = (&session.clickhouse, &plan.table.target);
        if patch.method == Method::Versions && replaces {
            clickhouse.request(patch.add_tombstones(&staged.table)).rows()?;
            staged = Stager::new(self.engine, plan).census(&staged.table)?;
        }
        let publication = patch.publication(&staged.table, staged.rows, &staged.partitions);
        // A replica may not have fetched every part yet, and a merging table holds more than it shows.
        let deletes = patch.method != Method::Versions
            && (replaces || target.storage().folds() || target.storage().is_replicated());
        if deletes && plan.step == Step::DeleteAttach {
            let (fits, clear) = parallel::both(
                || clickhouse.execute(&publication.structure_check()),
                || await_foreign_mutations(clickhouse, &target.name),
            );
            fits.and(clear)?;
        }
        let deleted =
            !deletes || (patch.method == Method::Lightweight && try_lightly(clickhouse, &publication)?);
        if !deleted {
            let shards = ShardLinks::open(session, target, &patch.rows)?;
            let replaced = clickhouse.count(&target.live(&patch.rows))?;
            let mut publisher = Publisher::new(clickhouse, &shards, publication, "", replaced);
            return publisher.publish().and(publisher.clear());
        }
        if staged.rows == 0 {
            return Ok(());
        }
        send(clickhouse.request(add(&publication, &clickhouse.server)), &plan.stem)
    }
}

/// Whether the rows are gone. If not, the slower delete of a copy is left to try.
fn try_lightly(clickhouse: &Connection, publication: &Publication) -> Result<bool> {
    let Publication { target, stem, scope, .. } = *publication;
    let request = clickhouse.request(delete_lightly(publication)).stop_after(BLIND_WAIT_SECONDS);
    let Err(error) = hastened(clickhouse, target, || send(request, stem)) else { return Ok(true) };
    match server_code(&error) {
        Some(ACCESS_DENIED | SUPPORT_IS_DISABLED) => Ok(false),
        // The server goes on with it, also after another run's ATTACH has broken it off.
        Some(UNFINISHED | TIMEOUT_EXCEEDED) => {
            hastened(clickhouse, target, || await_quiet(clickhouse, stem, &target.name))?;
            Ok(clickhouse.count(&format!("{} WHERE {scope}", target.name.sql()))? == 0)
        }
        _ => Err(error),
    }
}
