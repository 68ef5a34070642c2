//! One table's round: the shares with known keys together, then the compared ones, then those to copy in full.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::Instant;

use anyhow::Result;

use super::Done;
use super::decide::{ChangeSource, RoundPlan};
use crate::commands::copy::{self, Copied};
use crate::commands::planning::{expiry, method};
use crate::commands::run::Run;
use crate::console::{number, rows};
use crate::execute::failure::isolating;
use crate::execute::follow::found_no_row;
use crate::execute::load::Staged;
use crate::execute::publishing::Published;
use crate::execute::{Executed, Hooks};
use crate::plan::copy::{CopyPlan, Failed, Share};
use crate::plan::hazards::Facts;
use crate::plan::moment::Moment;
use crate::plan::program::Program;
use crate::plan::saved::{Mark, Saved};
use crate::plan::scope::Scope;
use crate::plan::sync::FullCopy;
use crate::plan::sync::sweep::Sweep;
use crate::plan::work_tables::WorkTablePrefix;
use crate::problem::{ProblemKind, kind_of};
use crate::publish::Way;
use crate::source::Source;
use crate::source::mysql::witness::{Snapshot, Witness};
use crate::target::Target;
use crate::target::ledger::{Entry, Outcome};
use crate::{cancel, retry};

/// One try at the shares that need no full copy.
pub struct Round<'a> {
    pub run: &'a Run<'a>,
    /// The snapshot, if there is one, or else the run's source.
    pub source: &'a dyn Source,
    pub snapshot: Option<&'a Snapshot>,
    pub target: &'a Target,
    pub plan: &'a RoundPlan,
}

/// Both sides of one share, once the changes are in.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub changed: u64,
    /// The rows that are compared, on each side.
    pub source: u64,
    pub target: u64,
    /// The target's rows, with those that its TTL is about to remove.
    pub held: u64,
    /// How many of the rows that the binlog only updated were not found in the target.
    pub missed: u64,
    pub mark: Option<Mark>,
    /// Set where only a part of the rows was counted.
    pub sweep: Option<Sweep>,
}

pub struct Applied {
    pub plan: CopyPlan,
    pub tallies: Vec<Tally>,
    pub moment: Option<Moment>,
    pub published: Option<Published>,
}

/// The shares that are to be copied in full, and why.
#[derive(Default)]
pub struct Reasons {
    shares: Vec<Share>,
    why: HashMap<Option<String>, String>,
}

impl Reasons {
    /// Adds the `open` shares that the round has given up on.
    pub fn add_undecided(&mut self, round: &RoundPlan, open: impl Fn(&Share) -> bool) {
        for share in round.plan.shares.iter().filter(|share| open(share)) {
            round.of(share).last.as_ref().err().inspect(|why| self.add(share.clone(), why));
        }
    }

    pub fn add(&mut self, share: Share, why: &FullCopy) {
        self.why.insert(share.tenant().map(Into::into), why.0.clone());
        self.shares.push(share);
    }

    pub fn of_shares(&self, plan: &CopyPlan) -> Vec<String> {
        plan.shares.iter().map(|share| self.why[&share.tenant().map(Into::into)].clone()).collect()
    }

    pub fn plan(
        &self,
        source: &dyn Source,
        witness: Option<&Witness>,
        round: &RoundPlan,
    ) -> Result<Option<CopyPlan>, (Box<CopyPlan>, anyhow::Error)> {
        if self.shares.is_empty() {
            return Ok(None);
        }
        let plan = round.plan.with_shares(self.shares.clone());
        method::for_copying(source, witness, plan.clone()).map(Some).map_err(|error| (plan.into(), error))
    }
}

/// What has become of one table's shares so far.
struct Standing<'a> {
    run: &'a Run<'a>,
    /// The ledger's rows that are written together, as the whole run ends.
    unrecorded: &'a Mutex<Vec<Entry>>,
    started: Instant,
    /// The tenants that are none of the following yet.
    open: HashSet<Option<String>>,
    done: Vec<Result<Done, Failed>>,
    reasons: Reasons,
    failures: Vec<(CopyPlan, anyhow::Error)>,
}

pub fn run(run: &Run, round: &mut RoundPlan, unrecorded: &Mutex<Vec<Entry>>) -> Vec<Result<Done, Failed>> {
    let open = round.plan.shares.iter().map(|share| share.tenant().map(Into::into)).collect();
    let (done, reasons, failures) = Default::default();
    let mut standing = Standing { run, unrecorded, started: Instant::now(), open, done, reasons, failures };
    let tried =
        retry::when_moved(round.plan.job.tries_at_a_moment(), |attempt| standing.go_on(round, attempt));
    standing.give_up_undecided(round);
    if let Some((error, plan)) = tried.err().zip(round.plan.only(|share| standing.is_open(share))) {
        standing.failures.push((plan, error));
    }
    standing.copy_the_rest(round)
}

impl Standing<'_> {
    fn is_open(&self, share: &Share) -> bool {
        self.open.contains(&share.tenant().map(Into::into))
    }

    fn close(&mut self, plan: &CopyPlan) {
        for share in &plan.shares {
            self.open.remove(&share.tenant().map(Into::into));
        }
    }

    fn give_up_undecided(&mut self, round: &RoundPlan) {
        let open = &self.open;
        self.reasons.add_undecided(round, |share| open.contains(&share.tenant().map(Into::into)));
        round.plan.only(|share| round.of(share).last.is_err()).inspect(|plan| self.close(plan));
    }

    /// Brings the open shares to one moment. Those for which that is worth another try stay open.
    fn go_on(&mut self, plan: &mut RoundPlan, attempt: usize) -> Result<()> {
        let (run, source, target) = (self.run, self.run.executor.loader.source, self.run.executor.target);
        match plan.incremental(|share| self.is_open(share)) {
            [None, None] => return Ok(()),
            // If nothing was logged, counts that agree need no snapshot.
            [Some(idle), None] if attempt == 0 && plan.is_idle(&idle) => {
                let round = Round { run, source, snapshot: None, target, plan };
                let applied = round.catch_up(&idle)?;
                if applied.tallies.iter().all(|tally| tally.source == tally.target) {
                    return self.conclude(&round, applied);
                }
            }
            _ => {}
        }
        let witness = run.executor.witness.filter(|_| plan.takes_snapshot());
        let snapshot = witness.map(|witness| witness.snapshot(attempt > 0)).transpose()?;
        if let Some(snapshot) = &snapshot {
            plan.follow_past(&snapshot.start, attempt > 0)?;
            plan.find_adoptions(&snapshot.source)?;
        }
        plan.plan.attempt = attempt;
        let source = snapshot.as_ref().map_or(source, |snapshot| &snapshot.source);
        let round = Round { run, source, snapshot: snapshot.as_deref(), target, plan };
        if let [Some(by_keys), _] = plan.incremental(|share| self.is_open(share)) {
            for (share, why) in round.rightly_doubted(&by_keys)? {
                self.open.remove(&share.tenant().map(Into::into));
                self.reasons.add(share, &why);
            }
        }
        let [by_keys, compared] = plan.incremental(|share| self.is_open(share));
        let attempts = [
            by_keys.map(|plan| isolating(plan, |plan| round.catch_up(plan))),
            compared.map(|plan| isolating(plan, |plan| round.compare(plan))),
        ];
        let mut result = Ok(());
        for (applied, mut failed) in attempts.into_iter().flatten() {
            for applied in applied {
                let plan = applied.plan.clone();
                failed.extend(self.conclude(&round, applied).err().map(|error| (plan, error)));
            }
            for (plan, error) in failed {
                if kind_of(&error) == Some(ProblemKind::Moved) {
                    result = Err(error);
                    continue;
                }
                self.close(&plan);
                match error.downcast_ref::<FullCopy>() {
                    Some(why) => plan.shares.iter().for_each(|share| self.reasons.add(share.clone(), why)),
                    None => self.failures.push((plan, error)),
                }
            }
        }
        result
    }

    fn copy_the_rest(mut self, round: &mut RoundPlan) -> Vec<Result<Done, Failed>> {
        let (run, reasons) = (self.run, &self.reasons);
        round.plan.attempt = 0;
        match reasons.plan(run.executor.loader.source, run.executor.witness, round) {
            Ok(None) => {}
            Ok(Some(plan)) => {
                run.executor.loader.progress.expect(plan.reading.estimated_rows.unwrap_or(0) as i64);
                let done = |copied: Copied| Done::Copied(reasons.of_shares(&copied.plan), copied.into());
                self.done.extend(copy::copy(run, &plan).into_iter().map(|copied| copied.map(done)));
            }
            Err((plan, error)) => self.failures.push((*plan, error)),
        }
        self.done.extend(run.fail(self.failures, self.started).into_iter().map(Err));
        self.done
    }

    /// Saves the positions of the shares whose two sides agree. The others join the full copy.
    fn conclude(
        &mut self,
        round: &Round,
        Applied { plan, tallies, moment, published }: Applied,
    ) -> Result<()> {
        let differing = if plan.job.checksum { round.differing(&plan, false)? } else { HashMap::new() };
        let (mut shares, mut kept, mut unequal) = (Vec::new(), Vec::new(), Vec::new());
        for (share, tally) in plan.shares.iter().zip(tallies) {
            let why = if tally.missed > 0 {
                found_no_row(tally.missed, "ClickHouse")
            } else if tally.source != tally.target {
                let (source, target) = (rows(tally.source), number(tally.target));
                FullCopy(format!(
                    "the counts differ, {source} in MySQL and {target} in ClickHouse, and no change explains it"
                ))
            } else if let Some(&what) = differing.get(&share.tenant().map(Into::into)) {
                FullCopy::because(what)
            } else {
                shares.push(share.clone());
                kept.push(tally);
                continue;
            };
            // The rows that this round added are ours too.
            let (old_rows, own_rows) = (tally.held, share.facts.own_rows + tally.changed);
            unequal.push((
                Share { facts: Facts { old_rows, own_rows, ..share.facts.clone() }, ..share.clone() },
                why,
            ));
        }
        if !shares.is_empty() {
            let applied = Applied { plan: plan.with_shares(shares), tallies: kept, moment, published };
            self.record(&applied)?;
            self.done.push(Ok(Done::Applied(applied.into())));
        }
        unequal.into_iter().for_each(|(share, why)| self.reasons.add(share, &why));
        self.close(&plan);
        Ok(())
    }

    fn record(&self, Applied { plan, tallies, moment, published }: &Applied) -> Result<()> {
        let (saved, seconds) =
            (Saved { moment: moment.clone(), ..Saved::new(plan) }, self.started.elapsed().as_secs_f64());
        let entry = |(entry, tally): (Entry, &Tally)| {
            let position =
                Saved { mark: tally.mark.clone(), sweep: tally.sweep.clone(), ..saved.clone() }.json();
            Entry { result: Outcome::Ok, rows: tally.held, seconds, position, ..entry }
        };
        let entries: Vec<Entry> =
            self.run.entries(plan, &saved).into_iter().zip(tallies).map(entry).collect();
        match published {
            Some(_) => cancel::shielded(|| self.run.executor.target.ledger.write(&entries))?,
            // The last positions still hold, so these rows can wait for those of the other tables.
            None => self.unrecorded.lock().unwrap().extend(entries),
        }
        Ok(())
    }
}

/// Of one share: the rows that a patch has read, and the rows that the target then holds.
type FoundAndHeld = (u64, u64);

/// What a round adds to the program of a patch.
struct Patching<'a> {
    round: &'a Round<'a>,
    plan: &'a CopyPlan,
    accept: &'a (dyn Fn(&Staged) -> Result<()> + Sync),
}

impl Hooks for Patching<'_> {
    fn source(&self) -> Option<&dyn Source> {
        Some(self.round.source)
    }

    fn accept(&self, staged: &Staged) -> Result<()> {
        if let Some((witness, snapshot)) = self.round.run.executor.witness.zip(self.round.snapshot) {
            witness.confirm(snapshot, &self.plan.table.inspected)?;
        }
        (self.accept)(staged)
    }

    /// Each share keeps its position, and may hold its old rows and the new ones.
    fn announcement(&self, staged: &Staged, _: Way) -> Vec<Entry> {
        let staging =
            WorkTablePrefix::parse(&staged.staging.table).map(|(prefix, _)| prefix.scope).unwrap_or_default();
        let entries = self.round.run.entries(self.plan, &Saved { staging, ..Saved::new(self.plan) });
        entries
            .into_iter()
            .zip(&staged.staging.shares)
            .map(|(entry, added)| Entry { rows: entry.replaced + added, ..entry })
            .collect()
    }
}

impl Round<'_> {
    /// Runs a patch of some shares of `plan`, and gives figures for all of them.
    pub fn apply(
        &self,
        plan: &CopyPlan,
        program: &Program,
        accept: &(dyn Fn(&Staged) -> Result<()> + Sync),
    ) -> Result<(Vec<FoundAndHeld>, Option<Published>)> {
        let Executed { staged, published, .. } =
            self.run.executor.run(program, &Patching { round: self, plan: &program.plan, accept })?;
        self.run.executor.changes.note(
            &plan.table.target.name,
            &program.plan.scope.values(),
            "applied the changes",
        );
        let held = cancel::shielded(|| self.count_target(&program.plan, &program.plan.scope))?;
        let patched: HashMap<_, _> = program
            .plan
            .shares
            .iter()
            .map(Share::tenant)
            .zip(staged.staging.shares.into_iter().zip(held))
            .collect();
        let counts = plan
            .shares
            .iter()
            .map(|share| patched.get(&share.tenant()).copied().unwrap_or((0, share.facts.old_rows)));
        Ok((counts.collect(), published))
    }

    pub fn count_target(&self, plan: &CopyPlan, scope: &Scope) -> Result<Vec<u64>> {
        scope.counts(
            &self
                .target
                .clickhouse
                .rows(&scope.per_tenant("count()", &plan.table.target.live(&scope.target)))?,
            1,
        )
    }

    /// The scope without the rows that the target's TTL may remove at any moment.
    pub fn lasting(&self, plan: &CopyPlan) -> Result<Scope> {
        let mut scope = plan.scope.clone();
        if plan.table.expires_rows() && matches!(self.plan.changes, ChangeSource::Binlog(..)) {
            expiry::leave_out(&self.target.clickhouse, &plan.table, &mut scope)?;
        }
        Ok(scope)
    }
}
