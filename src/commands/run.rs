//! What `copy` and `sync` share: taking the lock, repairing, planning, and the ledger's rows.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;

use super::planning::{self, Plans, Purpose, Surveyed};
use crate::cancel::{self, Interrupted};
use crate::execute::Executor;
use crate::execute::books::Books;
use crate::execute::failure::{Changes, cause_of};
use crate::execute::load::Loader;
use crate::execute::publishing::first_attempt;
use crate::execute::recover::{self, Recovered};
use crate::execute::sharded;
use crate::parallel;
use crate::plan::copy::{CopyPlan, Failed, Share};
use crate::plan::job::CopyJob;
use crate::plan::program::{Program, Statement};
use crate::plan::saved::Saved;
use crate::publish::{Attempt, Publication};
use crate::source::Source;
use crate::source::mysql::replica::Replication;
use crate::source::mysql::witness::Witness;
use crate::target::Target;
use crate::target::history::History;
use crate::target::ledger::{Entry, Outcome};
use crate::target::lock::{Claimed, Lock};
use crate::target::settings::Need;
use crate::target::topology::require_one_server;

pub struct Run<'a> {
    pub executor: Executor<'a>,
    /// As the ledger names it.
    command: &'static str,
    pub left_out: Vec<String>,
    pub history: History,
    pub replication: Replication,
}

impl<'a> Run<'a> {
    /// Locks the scopes, repairs what dead runs left, and plans. Also gives the refusals.
    pub fn start(
        purpose: Purpose,
        source: &'a dyn Source,
        witness: Option<&'a Witness>,
        target: &'a Target,
        job: &'a CopyJob,
    ) -> Result<(Self, Vec<CopyPlan>, Vec<Failed>)> {
        target.clickhouse.require(Need::Writing)?;
        let (mut held, changes) = (None, Changes::default());
        let planned = planning::plan(source, witness, target, job, purpose, |scopes| {
            let (is_one, lock) =
                parallel::both(|| require_one_server(&target.clickhouse), || Lock::scopes(target, scopes));
            let lock = is_one.and(lock)?;
            target.prepare_to_write()?;
            let survey = || planning::survey(target, scopes);
            let (surveyed, recovered) = parallel::both(survey, || {
                recover::recover(Some(source), target, lock.held(), job.resume, &changes)
            });
            let Recovered { touched, resumable, blocked } = recovered?;
            let whole =
                |(target, why)| (Claimed { target, tenants: BTreeSet::new(), tenant_column: None }, why);
            let blocked = lock.denied.iter().cloned().chain(blocked.into_iter().map(whole)).collect();
            held = Some((lock, resumable));
            Ok(Surveyed { survey: if touched { survey() } else { surveyed }?, blocked })
        });
        let Plans { plans, refused, left_out, replication, history } =
            planned.map_err(|error| match error.is::<Interrupted>() {
                true => error.context("No copy had begun."),
                false => error,
            })?;
        let refused = refused.into_iter().map(|(table, failed)| changes.explain(&table, failed)).collect();
        let (lock, resumable) = held.expect("planning has prepared");
        let executor =
            Executor { loader: Loader::new(source, target, job, resumable), witness, target, lock, changes };
        let command = if purpose == Purpose::Sync { super::sync::record::COMMAND } else { "copy" };
        Ok((Self { executor, command, left_out, history, replication }, plans, refused))
    }

    /// A ledger row for each share, as a run that has done nothing would write it.
    pub fn entries(&self, plan: &CopyPlan, saved: &Saved) -> Vec<Entry> {
        let (source, target, position) = (plan.table.source(), &plan.table.target.name, saved.json());
        let entry = |share: &Share| Entry {
            run: plan.run.clone(),
            command: self.command.into(),
            who: self.executor.target.who.clone(),
            target_database: target.database.clone(),
            target_table: target.table.clone(),
            tenant: share.tenant().map(Into::into),
            tenant_column: share.scope.tenant().map(|tenant| tenant.column.name.clone()).unwrap_or_default(),
            scope: share.scope.target.clone(),
            source_server: plan.place.server.clone(),
            source_database: source.database.clone(),
            source_table: source.name.clone(),
            route: plan.route.route.name().into(),
            replaced: share.facts.old_rows,
            inherited: share
                .tenant()
                .map_or(0, |tenant| self.history.inherited(target, tenant, share.facts.old_rows)),
            replica_lag: self.replication.lag(),
            position: position.clone(),
            ..Entry::default()
        };
        plan.shares.iter().map(entry).collect()
    }

    /// Words the failures of one table, and records them if ClickHouse still answers.
    pub fn fail(&self, failures: Vec<(CopyPlan, anyhow::Error)>, started: Instant) -> Vec<Failed> {
        let (target, mut entries, mut failed) = (self.executor.target, Vec::new(), Vec::new());
        for (plan, error) in failures {
            let result = if error.is::<Interrupted>() { Outcome::Interrupted } else { Outcome::Failed };
            let seconds = started.elapsed().as_secs_f64();
            let ended = |entry| Entry { result, seconds, error: cause_of(&error), ..entry };
            entries.extend(self.entries(&plan, &Saved::default()).into_iter().map(ended));
            failed.push(self.executor.changes.explain(&plan.table.target.name, Failed::new(&plan, error)));
        }
        cancel::shielded(|| {
            (!entries.is_empty() && target.is_reachable()).then(|| target.ledger.write(&entries).ok())
        });
        failed
    }
}

/// What a dry run prints for a program. Its load would bring `rows`.
pub fn statements(target: &Target, program: &Program, rows: u64) -> Result<Vec<Statement>> {
    let attempt = |publication: &Publication| -> Result<Attempt> {
        let (books, shards) = (
            Books::new(target, &publication.target, &|_| Ok(())),
            target.staging_shards(&publication.target),
        );
        let (server, publication) = match shards.first() {
            Some(shard) => (&shard.run, sharded::on_shard(publication, shard)),
            None => (target, publication.clone()),
        };
        let mut attempt = first_attempt(server, Publication { rows, ..publication.clone() });
        attempt.state = books.observe(&server.clickhouse, &publication)?;
        attempt.state.emptied.retain(|_| rows == 0);
        // Staging's partitions are taken to be those of the old rows.
        attempt.publication.partitions =
            match (&publication.target.engine.partition_by, &attempt.state.affected[..]) {
                _ if rows == 0 => Vec::new(),
                (None, _) => vec!["all".into()],
                (_, []) => vec!["<each partition id in staging>".into()],
                (_, affected) => affected.into(),
            };
        Ok(attempt)
    };
    Ok(program
        .statements(program.publication().map(attempt).transpose()?.as_ref(), &target.clickhouse.server))
}
