//! Watching a table while its ranges are read, and reading again the rows that change meanwhile.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::follow::{self, Followed, Follower, Keys, found_no_row};
use super::load::{Piece, Staged, Stager};
use super::moment::{Prover, changed_without_snapshots, stamped};
use crate::plan::copy::CopyPlan;
use crate::plan::moment::Method;
use crate::plan::sync::keys::MOST_KEYS;
use crate::plan::sync::{FullCopy, patch};
use crate::problem::moved;
use crate::source::mysql::binlog::{Binlog, Bookmark};
use crate::source::mysql::stamp::Stamp;
use crate::source::mysql::witness::{Since, Witness};
use crate::{cancel, parallel};

pub struct Vigil<'a> {
    witness: &'a Witness,
    plan: &'a CopyPlan,
    stager: &'a Stager<'a>,
    since: &'a Since,
    /// The table's times at the last look.
    latest: Stamp,
    /// Set once the times no longer show that nothing has changed.
    trail: Option<Trail>,
}

/// What the binlog holds of each share.
struct Trail {
    binlog: Binlog,
    follower: Follower,
    shares: Vec<Followed>,
}

impl<'a> Vigil<'a> {
    pub fn new(witness: &'a Witness, plan: &'a CopyPlan, stager: &'a Stager<'a>) -> Self {
        let since = &stager.plan.since;
        Self { witness, plan, stager, since, latest: since.stamp, trail: None }
    }

    pub fn looks_quiet(&self) -> bool {
        self.stager.plan.method == Method::Unchanged || self.since.stamp.is_quiet()
    }

    /// Whether no row of the scope has changed since the load began. Fails if some have, and their keys are not known.
    pub fn is_untouched(&mut self) -> Result<bool> {
        let (table, before) = (self.plan.table.source(), &self.since.stamp);
        // A time that MySQL has forgotten says nothing of an earlier run's hours.
        let is_known = before.updated.is_some() || !self.stager.is_resumed();
        if self.trail.is_none() && is_known && self.witness.shows_no_change(table, before)? {
            return Ok(true);
        }
        match self.stager.plan.method {
            Method::Unchanged if table.has_snapshots() => Err(self.moved("it is being written to")),
            Method::Unchanged => Err(changed_without_snapshots(table).into()),
            _ => self.advance().map(|()| self.seen().all(|share| share.seen.keys.is_empty())),
        }
    }

    /// The same, once all is read. A writer that bypasses the binlog shows in the times only from the next second on.
    pub fn stayed_untouched(&mut self) -> Result<bool> {
        let mut is_untouched = self.is_untouched()?;
        let (before, is_logged) = (self.since.stamp, self.seen().any(|share| share.seen.has_rows));
        let mut may_hide = !is_logged && self.trail.is_some() && !before.is_older_than(1);
        while is_untouched && may_hide {
            may_hide = self.latest.seen == before.seen;
            cancel::sleep(Duration::from_millis(100))?;
            is_untouched = self.is_untouched()?;
        }
        Ok(is_untouched)
    }

    fn seen(&self) -> impl Iterator<Item = &Followed> {
        self.trail.iter().flat_map(|trail| &trail.shares)
    }

    fn moved(&self, why: &str) -> anyhow::Error {
        moved(format!("{}: ranges side by side would not be one moment, as {why}", self.plan.title()))
    }

    fn begin_trail(&self) -> Result<Trail> {
        let from = self.since.bookmark.as_ref().filter(|bookmark| bookmark.awaited);
        let from = from.ok_or_else(|| self.moved("a commit was still under way at the start"))?;
        let binlog = self.witness.binlog()??;
        let follower = Follower::new(&binlog, &self.plan.table)
            .map_err(|error| error.downcast().map_or_else(|other| other, |FullCopy(why)| self.moved(&why)))?;
        let shares =
            self.plan.shares.iter().map(|share| follower.follow(&share.scope, from, MOST_KEYS)).collect();
        Ok(Trail { binlog, follower, shares })
    }

    fn advance(&mut self) -> Result<()> {
        let trail = self.trail.take().map_or_else(|| self.begin_trail(), Ok)?;
        let (Trail { binlog, shares, .. }, stamp) =
            (self.trail.insert(trail), self.witness.stamp(self.plan.table.source())?);
        follow::advance(
            binlog,
            shares.iter_mut().map(|share| (share, stamp)).collect(),
            &binlog.settled_end()?,
        )?;
        self.latest = stamp;
        self.require_every_key()
    }

    fn require_every_key(&self) -> Result<()> {
        let (before, now) = (&self.since.stamp, &self.latest);
        let obstacle = |share: &'_ Followed| -> Option<String> {
            let (seen, is_updated) = (&share.seen, now.updated.is_some() && now.updated != before.updated);
            let is_unlogged =
                !seen.has_rebuild && (now.created != before.created || (is_updated && !seen.has_rows));
            let others = [
                (seen.cascades, "a foreign key may have changed rows, which the binlog does not hold"),
                (seen.xa.committed_unseen, "an XA transaction from before the start was committed"),
                (is_unlogged, "the table has changed, and the binlog does not hold that"),
            ];
            share.gap().cloned().or(others.into_iter().find_map(|(holds, why)| holds.then(|| why.into())))
        };
        let keys: usize = self.seen().map(|share| share.seen.keys.len()).sum();
        let too_many = || (keys > MOST_KEYS).then(|| "too many rows have changed".into());
        self.seen().find_map(obstacle).or_else(too_many).map_or(Ok(()), |why| Err(self.moved(&why)))
    }

    fn keys(&self) -> Option<Keys<'_>> {
        let Trail { follower, shares, .. } = self.trail.as_ref()?;
        let (mysql, table) = (&self.witness.mysql, &*self.plan.table);
        Some(Keys { mysql, table, identity: &follower.identity, shares: shares.iter().collect() })
    }

    fn mark(&self) -> Option<Bookmark> {
        self.keys().map(|keys| keys.mark()).or_else(|| self.since.bookmark.clone())
    }

    /// For rows that have stayed untouched until this time.
    pub fn stamped(&self, staged: Staged, time: SystemTime) -> Staged {
        let mut staged = stamped(staged, Method::Unchanged, time, self.mark());
        staged.moment.iter_mut().for_each(|moment| moment.is_later = false);
        staged
    }

    /// Takes the changed keys out of the loaded `pieces`, and reads them again in a new snapshot.
    pub fn catch_up(mut self, prover: &Prover, pieces: &[Piece]) -> Result<Staged> {
        let snapshot = self.witness.snapshot(false)?;
        let Trail { binlog, shares, .. } = self.trail.as_mut().context("no change was seen")?;
        follow::to_the_end(binlog, shares)?;
        self.require_every_key()?;
        let (keys, prover) =
            (self.keys().context("no change was seen")?, Prover { source: &snapshot.source, ..*prover });
        let all = keys.all()?;
        let again = self.stager.further(patch::loading(
            &self.plan.clone().streamed(),
            keys.identity,
            &all,
            "again",
        )?)?;
        let rows = |pieces: &[Piece]| pieces.iter().map(|piece| piece.rows).sum::<u64>();
        let read = || {
            let fresh = again.load_alone(prover.source)?;
            keys.check_source_rows(prover.source, rows(&fresh))?;
            Ok::<_, anyhow::Error>((fresh, prover.tally()?))
        };
        let (read, kept) = parallel::both(read, || self.stager.without(pieces, &keys.identity.rows(&all)));
        let ((fresh, tally), kept) = (read?, kept?);
        self.witness.confirm(&snapshot, &self.plan.table.inspected)?;
        let stayed: u64 = self.seen().map(|share| share.seen.stayed()).sum();
        if let missed @ 1.. = stayed.saturating_sub(rows(pieces) - kept.rows) {
            return Err(found_no_row(missed, "the loaded ranges").into());
        }
        let staged = prover.agreed(self.stager.stage(&[vec![kept], fresh].concat())?, tally)?;
        let mut staged = stamped(staged, Method::CaughtUp, snapshot.time, self.mark());
        if let Some(moment) = &mut staged.moment {
            (moment.is_later, moment.read_again) =
                (self.seen().any(|share| share.is_later), all.len() as u64);
        }
        Ok(staged)
    }
}
