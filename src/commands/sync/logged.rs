//! A round by the binlog: read the logged keys again in a snapshot, and count the scope in the same one.

use std::collections::HashMap;
use std::sync::mpsc;

use anyhow::Result;

use super::compare::unix_millis;
use super::decide::{ChangeSource, Decision, Doubt, RoundPlan};
use super::round::{Applied, Round, Tally};
use crate::commands::planning::method;
use crate::execute::checksum::{self, ChecksumQuery};
use crate::execute::follow::{self, Followed, Keys};
use crate::execute::load::Staged;
use crate::execute::moment::changed_without_snapshots;
use crate::parallel;
use crate::plan::columns::ColumnPlan;
use crate::plan::copy::{CopyPlan, Share};
use crate::plan::moment::{Method, Moment};
use crate::plan::program::Program;
use crate::plan::saved::Mark;
use crate::plan::scope::Scope;
use crate::plan::sync::keys::Identity;
use crate::plan::sync::sweep::{self, COUNTED_WHOLE, Part, Sweep};
use crate::plan::sync::{FullCopy, patch};
use crate::schema::mysql::select::Select;
use crate::source::Source;
use crate::source::mysql::binlog::Bookmark;

impl RoundPlan {
    pub fn logged_keys(&self, share: &Share) -> u64 {
        self.of(share).followed.as_ref().map_or(0, |followed| followed.seen.keys.len() as u64)
    }

    /// Whether there is nothing to do for these shares but to count them.
    pub fn is_idle(&self, plan: &CopyPlan) -> bool {
        let is_idle = |share: &Share| {
            let Decision { followed, doubt, .. } = self.of(share);
            self.logged_keys(share) == 0
                && doubt.is_none()
                && followed.iter().all(|share| share.seen.new_parents.is_empty())
        };
        !plan.job.checksum && !plan.job.consistent && plan.shares.iter().all(is_idle)
    }

    /// The binlog's keys of the shares of `plan`.
    pub fn keys<'a>(&'a self, source: &'a dyn Source, plan: &'a CopyPlan) -> Option<Keys<'a>> {
        let ChangeSource::Binlog(identity, _) = &self.changes else { return None };
        let shares = plan.shares.iter().filter_map(|share| self.of(share).followed.as_ref()).collect();
        Some(Keys { mysql: source.mysql()?, table: &plan.table, identity, shares })
    }

    /// The program that applies those keys, if there are any.
    pub fn patch(&self, source: &dyn Source, plan: &CopyPlan) -> Result<Option<Program>> {
        let Some(plan) = plan.only(|share| self.logged_keys(share) > 0).map(CopyPlan::streamed) else {
            return Ok(None);
        };
        let Some(keys) = self.keys(source, &plan) else { return Ok(None) };
        let (identity, all) = (keys.identity, keys.all()?);
        let loading = patch::loading(&plan, identity, &all, "keys")?;
        Ok(Some(patch::program(&plan, loading, &identity.rows(&all))?))
    }
}

impl Round<'_> {
    pub fn catch_up(&self, plan: &CopyPlan) -> Result<Applied> {
        let unchanged = |share: &Share| {
            let rows = share.facts.old_rows;
            Tally { source: rows, target: rows, held: rows, ..Tally::default() }
        };
        let mut tallies: Vec<Tally> = plan.shares.iter().map(unchanged).collect();
        // Iceberg's snapshot cannot change, and the target has the rows that were counted from it.
        let Some(keys) = self.plan.keys(self.source, plan) else {
            return Ok(Applied { plan: plan.clone(), tallies, moment: None, published: None });
        };
        let (program, (counted, sweep)) =
            (self.plan.patch(self.source, plan)?, self.due(plan, keys.identity)?);
        let (counted, none) = (counted.as_ref(), || Ok(vec![0; plan.shares.len()]));
        // The snapshot is one connection. It reads the keys first, and counts while they are published.
        let (keys_are_read, may_count) = mpsc::channel();
        let (source, patched) = parallel::both(
            move || {
                may_count.recv().ok();
                counted.map_or_else(none, |scope| self.source.count_shares(plan.table.source(), scope))
            },
            || {
                let keys_are_read = keys_are_read;
                let accept = |staged: &Staged| {
                    self.require_still(&keys)?;
                    keys.check_source_rows(self.source, staged.staging.rows)?;
                    keys_are_read.send(()).ok();
                    Ok(())
                };
                program.as_ref().map(|program| self.apply(plan, program, &accept)).transpose()
            },
        );
        let (patched, source) = (patched?, source?);
        let is_part = plan.table.expires_rows() || sweep.is_some();
        let lasting =
            is_part.then(|| counted.map_or_else(none, |scope| self.count_target(plan, scope))).transpose()?;
        for (at, ((tally, share), mark)) in
            tallies.iter_mut().zip(&plan.shares).zip(self.marks(&keys)?).enumerate()
        {
            let (found, held) = patched.as_ref().map_or((0, tally.held), |(counts, _)| counts[at]);
            if self.plan.of(share).last.as_ref().is_ok_and(|last| !last.was_cut_short) {
                tally.missed =
                    keys.shares[at].seen.stayed().saturating_sub((tally.held + found).saturating_sub(held));
            }
            (tally.changed, tally.source, tally.held) = (self.plan.logged_keys(share), source[at], held);
            (tally.target, tally.mark) = (lasting.as_ref().map_or(held, |counts| counts[at]), Some(mark));
            tally.sweep.clone_from(&sweep);
        }
        let method = if program.is_some() { Method::CaughtUp } else { Method::Unchanged };
        let moment = Moment {
            read_again: tallies.iter().map(|tally| tally.changed).sum(),
            ..self.moment(method, Some(&keys))
        };
        let published = patched.and_then(|(_, published)| published);
        Ok(Applied { plan: plan.clone(), tallies, moment: Some(moment), published })
    }

    /// The rows that this round is to count, and unless that is all of them, how far the rounds have then got.
    fn due(&self, plan: &CopyPlan, identity: &Identity) -> Result<(Option<Scope>, Option<Sweep>)> {
        let (scope, table, key) = (self.lasting(plan)?, plan.table.source(), sweep::ordered_key(identity));
        let lasts = plan.shares.iter().filter_map(|share| self.plan.of(share).last.as_ref().ok());
        // A round that died may have left any rows missing.
        let is_whole = plan.old_rows() <= COUNTED_WHOLE || lasts.clone().any(|last| last.was_cut_short);
        let Some(sweep) = lasts.map(|last| last.sweep.clone()).reduce(Sweep::covering).filter(|_| !is_whole)
        else {
            return Ok((Some(scope), None));
        };
        let ends = |key: &ColumnPlan| {
            let ends = ["MIN", "MAX"].map(|end| format!("{end}({})", key.source.sql));
            let row = self.source.aggregate(
                table,
                &Select::new(ends, format!("FROM {}", table.sql())),
                "",
                &scope.source,
            )?;
            Ok::<_, anyhow::Error>(row.optional(0).zip(row.optional(1)).unwrap_or_default())
        };
        Ok(match (sweep.advance(unix_millis(), key.map(ends).transpose()?), key) {
            ((Part::Whole, _), _) => (Some(scope), None),
            ((Part::Keys(from, below), sweep), Some(key)) => {
                (Some(sweep::narrowed(scope, key, from, below)), Some(sweep))
            }
            ((_, sweep), _) => (None, Some(sweep)),
        })
    }

    pub fn moment(&self, method: Method, keys: Option<&Keys>) -> Moment {
        let time = self.snapshot.map_or(self.plan.time, |snapshot| snapshot.time);
        let is_later = keys.is_none_or(|keys| keys.shares.iter().any(|share| share.is_later));
        Moment { is_later, ..Moment::new(method, time, keys.map(Keys::mark).as_ref()) }
    }

    /// Where each share goes on from, once its rows are read.
    pub fn marks(&self, keys: &Keys) -> Result<Vec<Mark>> {
        let ChangeSource::Binlog(_, binlog) = &self.plan.changes else { return Ok(Vec::new()) };
        let is_ahead = |share: &&Followed| share.is_later || !share.mark.awaited;
        let visible = keys.shares.iter().any(is_ahead).then(|| binlog.visible_gtids()).transpose()?;
        let mark = |share: &&Followed| {
            let gtids_read =
                visible.clone().filter(|_| is_ahead(share)).unwrap_or_else(|| share.mark.gtids.clone());
            Mark::Binlog(Bookmark { gtids_read, ..share.mark.clone() })
        };
        Ok(keys.shares.iter().map(mark).collect())
    }

    /// A snapshot does not hold a MyISAM table still, so the binlog must show that nothing else was needed.
    fn require_still(&self, keys: &Keys) -> Result<()> {
        let table = keys.table.source();
        let (ChangeSource::Binlog(_, binlog), false) =
            (&self.plan.changes, table.has_snapshots() || self.plan.plan.job.no_snapshot)
        else {
            return Ok(());
        };
        let mut later: Vec<Followed> = keys.shares.iter().map(|share| share.afresh()).collect();
        follow::to_the_end(binlog, &mut later)?;
        match later.iter().all(|share| share.seen.keys.is_empty() && share.gap().is_none()) {
            true => Ok(()),
            false => Err(changed_without_snapshots(table).into()),
        }
    }

    /// Of the shares that are in doubt, those in which a row is wrong that the binlog shows no change of.
    pub fn rightly_doubted(&self, plan: &CopyPlan) -> Result<Vec<(Share, FullCopy)>> {
        let mut found = Vec::new();
        for doubt in [Doubt::Unlogged, Doubt::OtherServer, Doubt::LateCommit] {
            let Some(doubted) = plan.only(|share| self.plan.of(share).doubt == Some(doubt)) else { continue };
            let doubted =
                CopyPlan { constants: checksum::constants(&self.target.clickhouse, &plan.table)?, ..doubted };
            let checksum = doubted.checksum();
            if checksum.key.is_empty() || (doubt == Doubt::LateCommit && !checksum.uncovered.is_empty()) {
                let why = FullCopy::because(doubt.reason());
                found.extend(doubted.shares.into_iter().map(|share| (share, why.clone())));
                continue;
            }
            let differing = self.differing(&doubted, true)?;
            found.extend(doubted.shares.into_iter().filter_map(|share| {
                let what = differing.get(&share.tenant().map(Into::into))?;
                Some((share, FullCopy(format!("{what}: {}", doubt.reason()))))
            }));
        }
        Ok(found)
    }

    /// The tenants whose checksums differ, and what to say of each. `but_logged` leaves the logged keys out.
    pub fn differing(
        &self,
        plan: &CopyPlan,
        but_logged: bool,
    ) -> Result<HashMap<Option<String>, &'static str>> {
        let (clickhouse, mut differing, mut open) =
            (&self.target.clickhouse, HashMap::new(), vec![plan.clone()]);
        while let Some(plan) = open.pop() {
            let mut scope = self.lasting(&plan)?;
            if let Some(keys) = self.plan.keys(self.source, &plan).filter(|_| but_logged) {
                scope = checksum::without_keys(
                    clickhouse,
                    &plan.table,
                    &plan.constants,
                    &scope,
                    (keys.identity, &keys.all()?),
                )?;
            }
            let difference = |source: &dyn Source, reading| {
                let query =
                    ChecksumQuery::new(source, clickhouse, &plan.table, &scope.source, &plan.constants);
                let (source, target) =
                    query.compare(reading, &plan.table.target.live(&scope.target), plan.job.jobs)?;
                let what =
                    if source.rows == target.rows { "the checksums differ" } else { "the counts differ" };
                Ok::<_, anyhow::Error>((source != target).then_some(what))
            };
            // Ranges side by side are quicker than the snapshot, and do for a table that nobody writes to.
            let live = self.run.executor.loader.source;
            let looks_quiet = self.snapshot.is_none_or(|snapshot| {
                !but_logged && snapshot.start.of(plan.table.source()).stamp.is_quiet()
            });
            let ranges = looks_quiet.then(|| method::reading(live, &plan, plan.job.split())).transpose()?;
            let mut found = ranges.as_ref().map(|ranges| difference(live, ranges)).transpose()?;
            if found != Some(None) && self.snapshot.is_some() {
                found = Some(difference(self.source, &plan.reading)?);
            }
            let Some(what) = found.flatten() else { continue };
            match &plan.shares[..] {
                [only] => differing.extend([(only.tenant().map(Into::into), what)]),
                shares => open.extend(
                    shares.chunks(shares.len().div_ceil(2)).map(|half| plan.with_shares(half.into())),
                ),
            }
        }
        Ok(differing)
    }
}
