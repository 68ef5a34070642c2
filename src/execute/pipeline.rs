//! The copy of one scope: load, check, publish, record, and clear up whatever happens.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::load::{Staged, Stager};
use super::publishing::Publisher;
use super::recover::Leftover;
use super::{checksum, origin, resume, target_check};
use crate::cancel::{self, Interrupted};
use crate::commands::copy::{Copied, Engine};
use crate::commands::planning::inspect;
use crate::plan::copy::CopyPlan;
use crate::plan::hazards;
use crate::plan::saved::{Mark, Saved};
use crate::plan::work_tables::drop_tables;
use crate::problem::{hint_of, is_lost, problem, server_code};
use crate::publish::Publication;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::source::mysql::catalog;
use crate::target::ledger::{Entry, Outcome};
use crate::target::mutations;
use crate::target::shards::ShardLinks;
use crate::{console, parallel};

/// Finished ranges are worth keeping once a load has run this long; longer after Ctrl-C, by
/// which the operator has said that the work is not wanted.
const WORTH_RESUMING: Duration = Duration::from_secs(5);
const WORTH_RESUMING_INTERRUPTED: Duration = Duration::from_secs(30);

/// How far a failed copy got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Loading,
    Checking,
    /// The target may have changed.
    Publishing,
}

impl Engine<'_> {
    /// `mark` is where a `sync` can go on from, taken before any row is read.
    pub fn copy(&self, plan: &CopyPlan, mark: Option<Mark>) -> Result<Copied> {
        let started = Instant::now();
        let (plan, resumed) = self.resumed(plan)?;
        let (stager, mut stage, mut entry) = (Stager::new(self, &plan), Stage::Loading, self.entry(&plan));
        let result = self.stage_and_publish(&plan, &stager, &resumed, &mut stage, &mut entry);
        entry.seconds = started.elapsed().as_secs_f64();
        cancel::shielded(|| match result {
            Ok((copied, target_uuid)) => {
                // Resumed ranges are older than the mark.
                let saved =
                    Saved { target_uuid, mark: mark.filter(|_| resumed.is_empty()), ..Saved::new(&plan) };
                let finished =
                    Entry { result: Outcome::Ok, position: serde_json::to_string(&saved)?, ..entry };
                let (cleared, recorded) = parallel::both(
                    || cancel::shielded(|| stager.clear(false, false)),
                    || self.ledger.write(&finished),
                );
                recorded.and(cleared).map_err(|error| {
                    problem(
                        format!("{} is published and verified, but then {error:#}", plan.title()),
                        hint_of(&error),
                    )
                })?;
                Ok(Copied { elapsed: started.elapsed(), ..copied })
            }
            Err(error) => Err(self.fail(&plan, &stager, stage, entry, error)),
        })
    }

    /// The plan with an earlier run's ranges, and the pieces that it finished.
    fn resumed(&self, plan: &CopyPlan) -> Result<(CopyPlan, Vec<(usize, TableName)>)> {
        let (mut plan, mut pieces) = (plan.clone(), Vec::new());
        match resume::find(&plan, &self.resumable) {
            Some(found) => {
                let age = humantime::format_duration(found.oldest);
                console::log(&format!(
                    "{}: resuming with {} of {} ranges from an earlier run, up to {age} old",
                    plan.title(),
                    found.pieces.len(),
                    found.ranges.len()
                ));
                (plan.reading.ranges, pieces) = (found.ranges, found.pieces);
            }
            None if self.job.resume => console::log(&format!(
                "{}: no finished ranges of this same plan to resume; copying afresh",
                plan.title()
            )),
            None => {}
        }
        let is_unused = |table: &&Leftover| {
            plan.stem.covers(&table.stem) && !pieces.iter().any(|(_, piece)| *piece == table.name)
        };
        let unused: Vec<&TableName> =
            self.resumable.iter().filter(is_unused).map(|table| &table.name).collect();
        if !unused.is_empty() {
            self.session.clickhouse.execute(&drop_tables(unused))?;
        }
        Ok((plan, pieces))
    }

    pub fn entry(&self, plan: &CopyPlan) -> Entry {
        let (source, target, tenant) =
            (plan.table.source(), &plan.table.target.name, plan.scope.tenant.as_ref());
        Entry {
            run: self.session.run.clone(),
            command: self.command.into(),
            who: self.session.who.clone(),
            target_database: target.database.clone(),
            target_table: target.table.clone(),
            tenant: tenant.map(|tenant| tenant.value.clone()),
            tenant_column: tenant.map(|tenant| tenant.column.name.clone()).unwrap_or_default(),
            scope: plan.scope.target.clone(),
            source_server: self.session.reader.server.name.clone(),
            source_database: source.database.clone(),
            source_table: source.name.clone(),
            route: plan.route.route.name().into(),
            step: Some(plan.step),
            replaced: plan.facts.old_rows,
            inherited: tenant
                .map_or(0, |tenant| self.history.inherited(target, &tenant.value, plan.facts.old_rows)),
            replica_lag: self.replication.lag(),
            position: serde_json::to_string(&Saved::new(plan)).unwrap_or_default(),
            ..Entry::default()
        }
    }

    /// Also gives the uuid of the table that is the target afterwards.
    fn stage_and_publish(
        &self,
        plan: &CopyPlan,
        stager: &Stager,
        resumed: &[(usize, TableName)],
        stage: &mut Stage,
        entry: &mut Entry,
    ) -> Result<(Copied, String)> {
        let (session, clickhouse) = (self.session, &self.session.clickhouse);
        let summer = self
            .job
            .checksum
            .then(|| checksum::Summer::new(session, &plan.table, &plan.scope.source))
            .transpose()?;
        // An Iceberg source is one snapshot anyway.
        let staged = match self.job.consistent && session.snapshot.is_none() {
            true => stager.fill_from_snapshot(
                summer
                    .iter()
                    .map(|summer| summer.source_sum(&plan.reading.hint, &plan.scope.source))
                    .collect(),
            ),
            false => stager.fill(resumed),
        };
        let staged = staged.map_err(|error| self.explain_failed_load(plan, error))?;
        *stage = Stage::Checking;
        entry.rows = staged.staging.rows;
        hazards::shrink(&plan.table, &plan.facts, staged.staging.rows, &self.job.allowed)?;
        if !self.job.allowed.other_source {
            origin::check(clickhouse, plan, &stager.loaded_rows())?;
        }
        target_check::check_folding(clickhouse, plan, &stager.loaded_rows())?;
        if let Some(summer) = &summer {
            summer.require_match(plan, &staged.answers, &stager.loaded_rows(), self.job.jobs)?;
        }
        let (source, target) = parallel::both(|| self.check_source(plan), || self.check_target(plan));
        let staging_uuid = source.and(target)?;
        if !self.views_have_these_rows(plan)? {
            self.publish(plan, &staged, &staging_uuid, stage, entry)?;
        }
        let target = &plan.table.target;
        let target_uuid = match (plan.step.swaps(), plan.table.creates) {
            (true, _) => staging_uuid,
            (false, false) => target.uuid.clone(),
            (false, true) => {
                let catalog =
                    cancel::shielded(|| inspect::read_targets(session, std::slice::from_ref(&target.name)))?;
                catalog.table(&target.name).map(|created| created.uuid.clone()).unwrap_or_default()
            }
        };
        let copied = Copied {
            rows: staged.staging.rows,
            replaced: plan.facts.old_rows,
            elapsed: Duration::ZERO,
            changing_by: staged.changing_by,
            checksummed: summer.map(|summer| summer.uncovered()),
        };
        Ok((copied, target_uuid))
    }

    /// A failed load is first checked for its likeliest cause.
    pub fn explain_failed_load(&self, plan: &CopyPlan, error: anyhow::Error) -> anyhow::Error {
        if is_lost(&error) || error.is::<Interrupted>() {
            return error;
        }
        self.check_source(plan).err().unwrap_or(error)
    }

    pub fn check_source(&self, plan: &CopyPlan) -> Result<()> {
        let source = plan.table.source();
        if !source.is_iceberg && catalog::columns(&self.session.reader, source)? != source.columns {
            return Err(problem(
                format!("the schema of {} changed in MySQL during the copy", source.name),
                "run the same command again, which plans anew",
            ));
        }
        Ok(())
    }

    /// Fails if the target is no longer what was planned for. Gives staging's uuid.
    pub fn check_target(&self, plan: &CopyPlan) -> Result<String> {
        let (table, name) = (&plan.table, &plan.table.target.name);
        let (existing, staging) = (table.inspected.existing.as_ref(), plan.staging());
        let old_rows = existing
            .filter(|_| plan.scope.tenant.is_none())
            .map_or("0".into(), |existing| format!("(SELECT count() FROM {})", existing.live("1")));
        let row = self.session.clickhouse.row(&format!(
            "SELECT anyIf(toString(uuid), name = {0}), anyIf(create_table_query, database = {1} AND name = {2}), {old_rows} \
             FROM system.tables WHERE database IN ({1}, {3}) AND name IN ({0}, {2})",
            quote::text(&staging.table),
            quote::text(&name.database),
            quote::text(&name.table),
            quote::text(&staging.database)
        ))?;
        // Another tenant of this very run may have made the table, or added the columns.
        let ours_to_change = !plan.prepare_target().is_empty();
        if !ours_to_change && row.text(1) != existing.map_or("", |existing| &existing.definition) {
            return Err(problem(
                format!("the schema of {name} changed in ClickHouse during the copy"),
                "run the same command again, which plans anew",
            ));
        }
        hazards::foreign_rows(table, &plan.scope, row.number(2)?, plan.facts.own_rows, &self.job.allowed)?;
        self.lock.confirm(name, plan.scope.tenant_value())?;
        Ok(row.text(0))
    }

    /// The rerun of a first load that fired the views has nothing to do if MySQL is unchanged.
    fn views_have_these_rows(&self, plan: &CopyPlan) -> Result<bool> {
        let scope_of = |table: &TableName| format!("{} WHERE {}", table.sql(), plan.scope.target);
        match hazards::views(&plan.table, &plan.facts, &self.job.allowed) {
            Ok(()) => Ok(false),
            Err(_)
                if target_check::same_rows(
                    &self.session.clickhouse,
                    plan,
                    &scope_of(&plan.staging()),
                    &scope_of(&plan.table.target.name),
                )? =>
            {
                Ok(true)
            }
            Err(refusal) => Err(refusal.into()),
        }
    }

    fn publish(
        &self,
        plan: &CopyPlan,
        staged: &Staged,
        staging_uuid: &str,
        stage: &mut Stage,
        entry: &Entry,
    ) -> Result<()> {
        let (clickhouse, target, staging) = (&self.session.clickhouse, &plan.table.target, &staged.staging);
        let publication = Publication {
            step: plan.step,
            target,
            stem: &plan.stem,
            staging: &staging.table,
            scope: &plan.scope.target,
            rows: staging.rows,
            partitions: &staging.partitions,
        };
        let shards = ShardLinks::open(self.session, target, &plan.scope.target)?;
        cancel::check()?;
        for sql in plan.prepare_target() {
            clickhouse.execute(&sql)?;
            let what = if plan.table.creates { "created the table" } else { "added the new columns" };
            self.changes.note(&target.name, None, what);
        }
        if publication.deletes_in_background() {
            // A mutation may have come up during the load.
            let (fits, clear) = parallel::both(
                || clickhouse.execute(&publication.structure_check()),
                || mutations::await_foreign_mutations(clickhouse, &target.name),
            );
            fits.and(clear)?;
        }
        cancel::check()?;
        cancel::shielded(|| {
            self.ledger.write(entry)?;
            *stage = Stage::Publishing;
            let mut publisher =
                Publisher::new(clickhouse, &shards, publication, staging_uuid, plan.facts.old_rows);
            let published = publisher.publish();
            match &published {
                Ok(()) => {}
                Err(error) if server_code(error).is_some() && publisher.left_untouched() => {
                    *stage = Stage::Checking
                }
                Err(_) => return published,
            }
            published.and(publisher.clear())
        })
    }

    /// Clears up after a failure, records it, and words it.
    fn fail(
        &self,
        plan: &CopyPlan,
        stager: &Stager,
        stage: Stage,
        entry: Entry,
        error: anyhow::Error,
    ) -> anyhow::Error {
        let interrupted = error.is::<Interrupted>();
        let worth = if interrupted { WORTH_RESUMING_INTERRUPTED } else { WORTH_RESUMING };
        let resumable = stage == Stage::Loading
            && stager.finished_ranges() > 0
            && (is_lost(&error) || entry.seconds > worth.as_secs_f64());
        let in_doubt = stage == Stage::Publishing;
        let result = if interrupted { Outcome::Interrupted } else { Outcome::Failed };
        // With ClickHouse gone, the next run clears up.
        let reachable =
            self.session.clickhouse.request("SELECT 1").within(Duration::from_secs(3)).rows().is_ok();
        if reachable && stager.clear(resumable, in_doubt).is_ok() {
            self.ledger.write(&Entry { result, error: format!("{error:#}"), ..entry }).ok();
        }
        let offer = format!(
            "add --resume to reuse the {} of {} ranges that are finished",
            stager.finished_ranges(),
            plan.reading.ranges.len()
        );
        match (interrupted, in_doubt, resumable) {
            (true, _, resumable) => {
                resumable.then(|| console::note(&offer));
                error
            }
            (_, true, _) => problem(
                format!("{} failed while publishing: {error:#}. Its verified staging is kept", plan.title()),
                format!("{}; the rerun repairs the target first", hint_of(&error)),
            ),
            (_, _, true) => {
                problem(self.refusal(plan, &error).to_string(), format!("{}; {offer}", hint_of(&error)))
            }
            _ => self.refusal(plan, &error),
        }
    }
}
