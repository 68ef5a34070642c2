//! Running programs: loading, checking, publishing, and clearing up whatever happens.

pub mod books;
pub mod catch_up;
pub mod checks;
pub mod checksum;
pub mod failure;
pub mod follow;
pub mod load;
pub mod moment;
pub mod origin;
pub mod progress;
pub mod publishing;
pub mod recount;
pub mod recover;
pub mod repair;
pub mod replicated;
pub mod resume;
pub mod retire;
pub mod sharded;
pub mod throttle;
pub mod transfer;

use std::time::{Duration, Instant};

use anyhow::Result;

use self::checks::Checks;
use self::failure::{Changes, Left, RefusedTenants};
use self::load::{Loader, Piece, Staged, Stager};
use self::moment::Prover;
use self::publishing::Published;
use crate::cancel::{self, Interrupted};
use crate::parallel;
use crate::plan::moment::Method;
use crate::plan::program::{Check, Program, Step};
use crate::problem::{ProblemKind, is_lost, kind_of};
use crate::publish::{Publication, Way};
use crate::source::Source;
use crate::source::mysql::witness::Witness;
use crate::target::Target;
use crate::target::ledger::Entry;
use crate::target::lock::Lock;

/// Finished ranges are worth keeping once a load has run this long; longer after Ctrl-C, by
/// which the operator has said that the work is not wanted.
const WORTH_RESUMING: Duration = Duration::from_secs(5);
const WORTH_RESUMING_INTERRUPTED: Duration = Duration::from_secs(30);

const LIGHT_AT_ONCE: usize = 32;

/// Runs the programs of one run, whose scopes it holds the lock on.
pub struct Executor<'a> {
    pub loader: Loader<'a>,
    /// `None` for a source that cannot change.
    pub witness: Option<&'a Witness>,
    pub target: &'a Target,
    pub lock: Lock,
    pub changes: Changes,
}

/// What a program has done.
pub struct Executed {
    pub staged: Staged,
    pub published: Option<Published>,
}

/// What the command behind a program adds to it.
pub trait Hooks: Sync {
    /// A snapshot that the load is to read.
    fn source(&self) -> Option<&dyn Source> {
        None
    }

    /// Looks at the loaded rows, before any check.
    fn accept(&self, _staged: &Staged) -> Result<()> {
        Ok(())
    }

    /// The ledger's rows that say that the target is about to change.
    fn announcement(&self, _staged: &Staged, _way: Way) -> Vec<Entry> {
        Vec::new()
    }

    /// Those that say that it has.
    fn record(&self, _executed: &Executed) -> Vec<Entry> {
        Vec::new()
    }
}

impl Executor<'_> {
    /// An error carries a [`Left`], unless the old rows are all that it leaves.
    pub fn run(&self, program: &Program, command: &dyn Hooks) -> Result<Executed> {
        let (started, mut stager, mut turn) = (Instant::now(), None, None);
        let result = self.steps(program, command, &mut stager, &mut turn);
        let clear = |keep_finished, keep_staging| {
            cancel::shielded(|| {
                stager.as_ref().map_or(Ok(()), |stager: &Stager| stager.clear(keep_finished, keep_staging))
            })
        };
        let error = match result {
            Ok(executed) => {
                let record = || cancel::shielded(|| self.target.ledger.write(&command.record(&executed)));
                let (cleared, (recorded, ())) =
                    parallel::both(|| clear(false, false), || parallel::both(record, || drop(turn)));
                let state = if executed.published.is_some() { Left::NewRows } else { Left::OldRows };
                return recorded.and(cleared).map(|()| executed).map_err(|error| state.after(error));
            }
            Err(error) => error,
        };
        let worth = if error.is::<Interrupted>() { WORTH_RESUMING_INTERRUPTED } else { WORTH_RESUMING };
        let ranges = stager
            .as_ref()
            .and_then(Stager::unfinished_load)
            .filter(|_| is_lost(&error) || started.elapsed() > worth);
        // These are followed at once by another load: of the other tenants, or in another way.
        let ranges = ranges.filter(|_| {
            !error.is::<RefusedTenants>()
                && kind_of(&error) != Some(ProblemKind::Moved)
                && !program.plan.has_guessed_wrong(&error)
        });
        let is_in_doubt = Left::of(&error) != Left::OldRows;
        // With ClickHouse gone, the next run clears up.
        if cancel::shielded(|| self.target.is_reachable()) {
            clear(ranges.is_some(), is_in_doubt).ok();
        }
        Err(match ranges {
            Some((finished, all)) => Left::Ranges { finished, all }.after(error),
            None => error,
        })
    }

    fn steps<'p>(
        &'p self,
        program: &'p Program,
        command: &dyn Hooks,
        stager: &mut Option<Stager<'p>>,
        turn: &mut Option<Lock>,
    ) -> Result<Executed> {
        let (plan, target) = (&program.plan, self.target);
        let mut done = Executed { staged: Staged::default(), published: None };
        let checks = Checks { source: self.loader.source, clickhouse: &target.clickhouse, plan };
        for step in &program.steps {
            cancel::check()?;
            match step {
                Step::Load(loading) => {
                    let mut loading = (**loading).clone();
                    if let Some(witness) =
                        self.witness.filter(|_| !matches!(loading.method, Method::Still | Method::ByKey))
                    {
                        loading.since = witness.since(plan.table.source(), plan.attempt > 0)?;
                    }
                    let (stager, source) = (
                        stager.insert(self.loader.stager(loading)?),
                        command.source().unwrap_or(self.loader.source),
                    );
                    let filled = Prover { loader: &self.loader, source, plan, stager }.fill(self.witness);
                    done.staged = filled.map_err(|error| checks.explain(error, stager))?;
                    command.accept(&done.staged)?;
                }
                // The rerun of a first load that fired the views has nothing to do if MySQL is unchanged.
                Step::Check(Check::Views) => return checks.run(Check::Views, &done.staged).map(|()| done),
                Step::Check(check) => checks.run(*check, &done.staged)?,
                Step::TakeTurn => *turn = Some(Lock::turn(target, &plan.table.target.name)?),
                Step::Publish(publication) => {
                    self.lock.confirm(&publication.target.name, &plan.scope.values())?;
                    let Piece { rows, partitions, .. } = done.staged.staging.clone();
                    let announce = |way| target.ledger.write(&command.announcement(&done.staged, way));
                    let publication = Publication { rows, partitions, ..(**publication).clone() };
                    done.published =
                        Some(publishing::publish(target, &self.changes, &publication, &announce)?);
                }
            }
        }
        Ok(done)
    }

    /// Works through the tables side by side, showing progress. The `light` ones at the end go many at a time,
    /// so that they share their questions to the servers; their reads still keep to `--jobs`.
    pub fn each<I: Sync, T: Send>(
        &self,
        tables: &[I],
        light: usize,
        work: impl Fn(&I) -> Vec<T> + Sync,
    ) -> Vec<T> {
        let (jobs, (heavy, light)) = (self.loader.jobs, tables.split_at(tables.len() - light));
        let many = if jobs == 1 { 1 } else { jobs.max(LIGHT_AT_ONCE) };
        let all = || [parallel::map(heavy, jobs, &work), parallel::map(light, many, &work)];
        let finished = self.loader.progress.shown(&self.target.clickhouse, &self.target.run, all);
        self.witness.inspect(|witness| witness.finish());
        if cancel::signalled() {
            self.loader.source.stop_reads(&self.target.run);
        }
        finished.into_iter().flatten().flatten().collect()
    }
}
