//! One table's round: the shares with known keys together, then the compared ones, then those to copy in full.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::Result;

use super::Done;
use super::decide::{ChangeSource, Doubt, RoundPlan};
use super::follow::{Followed, Keys, Pass};
use crate::commands::copy::{self, Copied};
use crate::commands::planning::{self, expiry};
use crate::commands::run::Run;
use crate::console::{number, rows};
use crate::execute::checksum::ChecksumQuery;
use crate::execute::failure::isolating;
use crate::execute::load::Staged;
use crate::execute::publishing::Published;
use crate::execute::{Executed, Hooks};
use crate::plan::copy::{CopyPlan, Failed, Share};
use crate::plan::hazards::Facts;
use crate::plan::options::Route;
use crate::plan::program::Program;
use crate::plan::saved::{Mark, Saved};
use crate::plan::scope::Scope;
use crate::plan::sync::{FullCopy, patch};
use crate::plan::work_tables::WorkTablePrefix;
use crate::publish::Way;
use crate::source::Source;
use crate::target::Target;
use crate::target::ledger::{Entry, Outcome};
use crate::{cancel, parallel};

pub struct Round<'a> {
    pub run: &'a Run<'a>,
    pub source: &'a dyn Source,
    pub target: &'a Target,
    pub plan: &'a RoundPlan,
    /// The ledger's rows that are written together, as the whole run ends.
    pub unrecorded: &'a Mutex<Vec<Entry>>,
    pub started: Instant,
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
    /// By how much changes in MySQL since can have moved the two apart.
    pub explained: u64,
    /// How many of the rows that the binlog only updated were not found in the target.
    pub missed: u64,
    pub mark: Option<Mark>,
}

pub struct Applied {
    pub plan: CopyPlan,
    pub tallies: Vec<Tally>,
    pub published: Option<Published>,
}

/// The shares that are to be copied in full, and why.
#[derive(Default)]
pub struct Reasons {
    shares: Vec<Share>,
    why: HashMap<Option<String>, String>,
}

impl Reasons {
    pub fn of(round: &RoundPlan) -> Self {
        let mut reasons = Self::default();
        for share in &round.plan.shares {
            round.of(share).last.as_ref().err().inspect(|why| reasons.add(share.clone(), why));
        }
        reasons
    }

    pub fn add(&mut self, share: Share, why: &FullCopy) {
        self.why.insert(share.tenant().map(Into::into), why.0.clone());
        self.shares.push(share);
    }

    pub fn of_shares(&self, plan: &CopyPlan) -> Vec<String> {
        plan.shares.iter().map(|share| self.why[&share.tenant().map(Into::into)].clone()).collect()
    }

    /// With the key ranges that a read of all those rows is worth.
    pub fn plan(
        &self,
        source: &dyn Source,
        round: &RoundPlan,
    ) -> Result<Option<CopyPlan>, (Box<CopyPlan>, anyhow::Error)> {
        if self.shares.is_empty() {
            return Ok(None);
        }
        let plan = round.plan.with_shares(self.shares.clone());
        match planning::reading(source, &plan, plan.job.split()) {
            Ok(reading) => Ok(Some(CopyPlan { reading, ..plan })),
            Err(error) => Err((plan.into(), error)),
        }
    }
}

impl RoundPlan {
    pub fn logged_keys(&self, share: &Share) -> u64 {
        self.of(share).followed.as_ref().map_or(0, |followed| followed.seen.keys.len() as u64)
    }

    /// The binlog's keys of the shares of `plan`.
    pub fn keys<'a>(&'a self, source: &'a dyn Source, plan: &'a CopyPlan) -> Option<(Keys<'a>, &'a Pass)> {
        let ChangeSource::Binlog(identity, pass) = &self.changes else { return None };
        let shares = plan.shares.iter().filter_map(|share| self.of(share).followed.as_ref()).collect();
        Some((Keys { source, plan, identity, shares }, pass))
    }

    /// The program that applies those keys, if there are any.
    pub fn patch(&self, source: &dyn Source, plan: &CopyPlan) -> Result<Option<Program>> {
        let Some(plan) = plan.only(|share| self.logged_keys(share) > 0) else { return Ok(None) };
        let Some((keys, _)) = self.keys(source, &plan) else { return Ok(None) };
        let (identity, all) = (keys.identity, keys.all()?);
        let loading = patch::loading(&plan, identity, &all, may_stream(source, &plan), "keys")?;
        Ok(Some(patch::program(&plan, loading, &identity.rows(&all))?))
    }
}

pub fn may_stream(source: &dyn Source, plan: &CopyPlan) -> bool {
    source.direct().is_some() && plan.job.route != Some(Route::Server)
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
    fn accept(&self, staged: &Staged) -> Result<()> {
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
    pub fn run(&self) -> Vec<Result<Done, Failed>> {
        let ([by_keys, compared], mut reasons) = (self.plan.incremental(), Reasons::of(self.plan));
        let (mut done, mut failures) = (Vec::new(), Vec::new());
        let attempts = [
            by_keys.map(|plan| isolating(plan, |plan| self.catch_up(plan))),
            compared.map(|plan| isolating(plan, |plan| self.compare(plan))),
        ];
        for (applied, failed) in attempts.into_iter().flatten() {
            for applied in applied {
                let plan = applied.plan.clone();
                match self.conclude(applied, &mut reasons) {
                    Ok(applied) => done.extend(applied.map(|applied| Ok(Done::Applied(applied.into())))),
                    Err(error) => failures.push((plan, error)),
                }
            }
            for (plan, error) in failed {
                match error.downcast_ref::<FullCopy>() {
                    Some(why) => plan.shares.iter().for_each(|share| reasons.add(share.clone(), why)),
                    None => failures.push((plan, error)),
                }
            }
        }
        match reasons.plan(self.source, self.plan) {
            Ok(plan) => done.extend(plan.iter().flat_map(|plan| self.copy(plan, &reasons))),
            Err((plan, error)) => failures.push((*plan, error)),
        }
        done.extend(self.run.fail(failures, self.started).into_iter().map(Err));
        done
    }

    fn copy(&self, plan: &CopyPlan, reasons: &Reasons) -> Vec<Result<Done, Failed>> {
        let mark = |plan: &CopyPlan| match self.plan.keys(self.source, plan) {
            Some((keys, pass)) => pass.binlog.await_commits().map(|()| Some(pass.mark(&keys.shares))),
            None => Ok(None),
        };
        self.run.executor.loader.progress.expect(plan.reading.estimated_rows.unwrap_or(0) as i64);
        let done = |copied: Copied| Done::Copied(reasons.of_shares(&copied.plan), copied.into());
        copy::copy(self.run, plan, &mark).into_iter().map(|copied| copied.map(done)).collect()
    }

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

    fn count_target(&self, plan: &CopyPlan, scope: &Scope) -> Result<Vec<u64>> {
        scope.counts(
            &self
                .target
                .clickhouse
                .rows(&scope.per_tenant("count()", &plan.table.target.live(&scope.target)))?,
            1,
        )
    }

    /// The scope without the rows that the target's TTL may remove at any moment.
    fn lasting(&self, plan: &CopyPlan) -> Result<Scope> {
        let mut scope = plan.scope.clone();
        if plan.expires_rows() && matches!(self.plan.changes, ChangeSource::Binlog(..)) {
            expiry::leave_out(&self.target.clickhouse, &plan.table, &mut scope)?;
        }
        Ok(scope)
    }

    /// Applies the binlog's keys, while MySQL counts the scope.
    fn catch_up(&self, plan: &CopyPlan) -> Result<Applied> {
        let unchanged = |Share { facts: Facts { old_rows: rows, .. }, .. }: &Share| Tally {
            source: *rows,
            target: *rows,
            held: *rows,
            ..Tally::default()
        };
        let mut applied = Applied {
            plan: plan.clone(),
            tallies: plan.shares.iter().map(unchanged).collect(),
            published: None,
        };
        // A snapshot cannot change, and the target has the rows that were counted from it.
        let Some((keys, pass)) = self.plan.keys(self.source, plan) else { return Ok(applied) };
        let (program, visible, counted) =
            (self.plan.patch(self.source, plan)?, keys.are_visible(pass)?, self.lasting(plan)?);
        let accept = |staged: &Staged| {
            if visible { keys.check_source_rows(pass, staged.staging.rows) } else { Ok(()) }
        };
        let (source, patched) = parallel::both(
            || self.source.count_shares(plan.table.source(), &counted),
            || program.as_ref().map(|program| self.apply(plan, program, &accept)).transpose(),
        );
        let (patched, source) = (patched?, source?);
        let lasting = plan.expires_rows().then(|| self.count_target(plan, &counted)).transpose()?;
        for (at, (tally, share)) in applied.tallies.iter_mut().zip(&plan.shares).enumerate() {
            let (followed, last) = (keys.shares[at], self.plan.of(share).last.as_ref().ok());
            let (found, held) = patched.as_ref().map_or((0, tally.held), |(counts, _)| counts[at]);
            let stayed = followed.seen.keys.values().filter(|fate| fate.stayed).count() as u64;
            if last.is_some_and(|last| !last.was_cut_short) {
                tally.missed = stayed.saturating_sub((tally.held + found).saturating_sub(held));
            }
            (tally.changed, tally.source, tally.held) = (self.plan.logged_keys(share), source[at], held);
            tally.target = lasting.as_ref().map_or(held, |counts| counts[at]);
            // The next round reads again what this one may not have seen.
            (tally.mark, tally.explained) = match visible {
                true => (Some(pass.mark(&[followed])), 0),
                false => (last.and_then(|last| last.mark.clone()), tally.changed),
            };
        }
        let (apart, followed): (Vec<&mut Tally>, Vec<&Followed>) = applied
            .tallies
            .iter_mut()
            .zip(keys.shares)
            .filter(|(tally, _)| tally.source != tally.target)
            .unzip();
        for (tally, later) in apart.into_iter().zip(pass.later(&followed)?) {
            // After a cascade the next round compares every key, and so finds what it has done.
            tally.explained += if later.cascades { tally.source.abs_diff(tally.target) } else { later.moves };
        }
        Ok(Applied { published: patched.and_then(|(_, published)| published), ..applied })
    }

    /// Saves the positions of the shares whose two sides agree. The others join the full copy.
    fn conclude(
        &self,
        Applied { plan, tallies, published }: Applied,
        reasons: &mut Reasons,
    ) -> Result<Option<Applied>> {
        let mut differing = self.differing_content(&plan)?;
        let (mut shares, mut kept) = (Vec::new(), Vec::new());
        for (share, tally) in plan.shares.iter().zip(tallies) {
            let (source, target) = (rows(tally.source), number(tally.target));
            let why = match differing.remove(&share.tenant().map(Into::into)) {
                _ if tally.missed > 0 => {
                    format!("{} of the binlog's keys found no row in ClickHouse", number(tally.missed))
                }
                _ if tally.source.abs_diff(tally.target) > tally.explained => {
                    format!(
                        "the counts differ, {source} in MySQL and {target} in ClickHouse, and no change explains it"
                    )
                }
                Some(why) => why,
                None => {
                    shares.push(share.clone());
                    kept.push(tally);
                    continue;
                }
            };
            // The rows that this round added are ours too.
            let facts = Facts {
                old_rows: tally.held,
                own_rows: share.facts.own_rows + tally.changed,
                ..share.facts.clone()
            };
            reasons.add(Share { facts, ..share.clone() }, &FullCopy(why));
        }
        if shares.is_empty() {
            return Ok(None);
        }
        let (plan, seconds) = (plan.with_shares(shares), self.started.elapsed().as_secs_f64());
        let saved = Saved::new(&plan);
        let entry = |(entry, tally): (Entry, &Tally)| {
            let position = Saved { mark: tally.mark.clone(), ..saved.clone() }.json();
            Entry { result: Outcome::Ok, rows: tally.held, seconds, position, ..entry }
        };
        let entries: Vec<Entry> = self.run.entries(&plan, &saved).into_iter().zip(&kept).map(entry).collect();
        match published {
            Some(_) => cancel::shielded(|| self.target.ledger.write(&entries))?,
            // The last positions still hold, so these rows can wait for those of the other tables.
            None => self.unrecorded.lock().unwrap().extend(entries),
        }
        Ok(Some(Applied { plan, tallies: kept, published }))
    }

    /// Compares the content of the shares that are in doubt, or of all under `--checksum`. Gives those that differ.
    fn differing_content(&self, plan: &CopyPlan) -> Result<HashMap<Option<String>, String>> {
        const LATE: &str = "a transaction may have been committed after the position that the last run saved";
        let (job, mut differing) = (&plan.job, HashMap::new());
        let mut open = Vec::from_iter(plan.only(|share| job.checksum || self.plan.of(share).doubt.is_some()));
        while let Some(plan) = open.pop() {
            let counted = self.lasting(&plan)?;
            let query =
                ChecksumQuery::new(self.source, &self.target.clickhouse, &plan.table, &counted.source)?;
            let is_late =
                plan.shares.iter().any(|share| self.plan.of(share).doubt == Some(Doubt::LateCommit));
            let (reading, target) = (
                planning::reading(self.source, &plan, job.split())?,
                plan.table.target.live(&counted.target),
            );
            let is_blind = is_late && !query.uncovered().is_empty();
            if !is_blind
                && query.compare(&reading, &target, job.jobs).map(|(source, target)| source == target)?
            {
                continue;
            }
            // What has been logged since explains a difference, unless there is more to doubt than the table's times.
            if let Some((keys, pass)) =
                self.plan.keys(self.source, &plan).filter(|_| !is_late && !job.checksum)
                && pass.later(&keys.shares[..1])?.iter().any(|later| later.has_rows || later.cascades)
            {
                continue;
            }
            let why = match () {
                () if is_blind => LATE.into(),
                () if plan.shares.len() > 1 => {
                    open.extend(
                        plan.shares
                            .chunks(plan.shares.len().div_ceil(2))
                            .map(|half| plan.with_shares(half.into())),
                    );
                    continue;
                }
                () if job.checksum => "the checksums differ".into(),
                () if is_late => format!("the checksums differ: {LATE}"),
                () => "the checksums differ, and the binlog holds no change".into(),
            };
            differing.extend(
                plan.shares.iter().map(|share| (share.tenant().map(Into::into), String::clone(&why))),
            );
        }
        Ok(differing)
    }
}
