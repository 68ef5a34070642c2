//! Running the tasks of a publication, and trying again until the target provably holds staging's rows.
//!
//! A statement whose answer was lost may still run, or arrive late. Every statement that changes
//! the target therefore names a working table, and after any doubt that table is renamed.

use std::fmt;

use anyhow::Result;

use super::books::Books;
use super::checks::schema_changed;
use super::failure::{Changes, Left};
use super::{recount, recover, replicated, retire, sharded};
use crate::plan::work_tables::{BASE, STAGING, drop_tables};
use crate::problem::{ProblemKind, is_lost, kind_of, problem, server_code};
use crate::publish::delete_insert::Reach;
use crate::publish::handover::{Handover, OLD};
use crate::publish::{Action, Attempt, FIRE_OR_DETACH, JOINED, Publication, WRITTEN, Way, swap_partitions};
use crate::schema::clickhouse::table::TableName;
use crate::target::connection::ACCESS_DENIED;
use crate::target::deletes::Deleter;
use crate::target::keeper_turn::KeeperTurn;
use crate::target::state::{self, TargetState};
use crate::target::{Target, mutations, shared_ledger};
use crate::{cancel, console, parallel, retry};

/// How often a publish that has gone wrong halfway is begun.
const TRIES: usize = 3;
/// The code of a guard's `throwIf`.
const GUARD_FAILED: u32 = 395;
/// How a server refuses to clone a partition that a lightweight update has changed.
const UNAPPLIED_PATCHES: u32 = 344;

#[derive(Debug, Clone)]
pub struct Published {
    pub way: Way,
    /// Why it was in place, or by delete and insert, where a swap would have been better.
    pub in_place_because: Option<String>,
    /// Of the table that is the target now.
    pub uuid: String,
}

/// Ends a try after which another is to be made, in a different way.
#[derive(Debug)]
enum Fallback {
    Written,
    WithoutMask,
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("this way to publish is closed")
    }
}

impl std::error::Error for Fallback {}

/// Publishes on our own server, or on each shard.
pub fn publish(
    target: &Target,
    changes: &Changes,
    publication: &Publication,
    announce: &(dyn Fn(Way) -> Result<()> + Sync),
) -> Result<Published> {
    let books = Books::new(target, &publication.target, announce);
    match publication.target.on_each_shard() {
        Some(_) => sharded::publish(target, changes, publication, books),
        None => Publisher::new(target, changes, publication.clone(), books)?.publish(),
    }
}

pub struct Publisher<'a> {
    target: &'a Target,
    changes: &'a Changes,
    deleter: Deleter,
    books: Books<'a>,
    /// Staging's first name, under which it is the caller's to drop.
    first_staging: TableName,
    /// The last try, or the coming one.
    pub attempt: Attempt,
    /// The exchange that the last try has prepared, until its tables are gone.
    handover: Option<Handover>,
    /// Whether the last try may have left a shadow of partitions.
    has_shadow: bool,
    /// Whether a change was sent since the last fence, and how many were in all.
    is_in_doubt: bool,
    changes_sent: usize,
    left: Left,
}

/// The try that a publication would make if it began now.
pub fn first_attempt(target: &Target, publication: Publication) -> Attempt {
    let reach = match &publication.target.shards {
        Some(shards) if target.clickhouse.server.replicates(&shards.local.database) => Reach::ByDatabase,
        _ if target.layout.shard_urls.is_empty() => Reach::OnCluster,
        _ => Reach::Directly,
    };
    Attempt {
        publication,
        state: TargetState::default(),
        server: target.clickhouse.server.clone(),
        number: 0,
        swap_failed: None,
        may_mask: true,
        is_deleted: false,
        may_share: true,
        reach,
        sign_of_life: target.clickhouse.sign_of_life(),
    }
}

impl<'a> Publisher<'a> {
    pub fn new(
        target: &'a Target,
        changes: &'a Changes,
        publication: Publication,
        books: Books<'a>,
    ) -> Result<Self> {
        Ok(Self {
            deleter: Deleter::open(target, &publication.target, &publication.scope)?,
            first_staging: publication.staging.clone(),
            attempt: first_attempt(target, publication),
            target,
            changes,
            books,
            handover: None,
            has_shadow: false,
            is_in_doubt: false,
            changes_sent: 0,
            left: Left::OldRows,
        })
    }

    pub fn publish(mut self) -> Result<Published> {
        let result = self.prepare_target().and_then(|()| {
            let Publication { target, prefix, .. } = &self.attempt.publication;
            let _turn = KeeperTurn::take(&self.target.clickhouse, target, prefix)?;
            // A dead run's last statement may still be at work on another server.
            if target.is_clustered() {
                mutations::await_statement(&self.target.clickhouse, prefix)?;
            }
            self.try_until_done()
        });
        let is_known = matches!(self.left, Left::OldRows | Left::NewRows);
        let cleared = if is_known && !result.as_ref().is_err_and(is_lost) { self.clear() } else { Ok(()) };
        result.and(cleared).map_err(|error| self.left.after(error))?;
        let ((way, in_place_because), state) = (self.attempt.way(), self.attempt.state);
        Ok(Published {
            way,
            in_place_because,
            uuid: if way.replaces_table() { state.staging_uuid } else { state.target_uuid },
        })
    }

    /// Drops staging if it was renamed.
    pub fn clear(&self) -> Result<()> {
        let staging =
            Some(&self.attempt.publication.staging).filter(|staging| **staging != self.first_staging);
        staging.map_or(Ok(()), |staging| {
            cancel::shielded(|| self.target.clickhouse.execute(&drop_tables([staging])))
        })
    }

    fn prepare_target(&mut self) -> Result<()> {
        let Publication { preparation, target, recreates, .. } = &mut self.attempt.publication;
        let creates_replicas = *recreates && target.engine.is_replicated();
        for sql in std::mem::take(preparation) {
            self.target.clickhouse.execute(&sql)?;
            self.changes.note(
                &target.name,
                &[],
                if *recreates { "created the table" } else { "added the new columns" },
            );
        }
        if creates_replicas {
            self.target.clickhouse.refresh_topology()?;
            shared_ledger::share(self.target)?;
        }
        Ok(())
    }

    fn try_until_done(&mut self) -> Result<()> {
        let mut tries = TRIES;
        loop {
            let error = match retry::when_lost(|| self.guarded(Self::try_once)) {
                Err(error) if !is_lost(&error) && matches!(self.left, Left::OldRows | Left::Doubt) => error,
                ended => return ended,
            };
            if cancel::shielded(|| self.settle())? {
                return Ok(());
            }
            let (way, is_rejected) = (self.attempt.way().0, server_code(&error).is_some());
            // A rejected ALTER can have queued its delete all the same. The new rows may be as many
            // as the old, so a count is evidence only after the first change.
            if is_rejected
                && self.left == Left::Doubt
                && self.changes_sent == 1
                && self.count()? == self.attempt.state.old_rows
            {
                self.left = Left::OldRows;
            }
            // Another try would send the views every row once more.
            let is_repeatable = way != Way::DeleteInsert || self.attempt.publication.target.views.is_empty();
            let is_half_done =
                self.left == Left::Doubt && (is_rejected || kind_of(&error) == Some(ProblemKind::Miscount));
            match error.downcast_ref() {
                // A merge on another replica looks the same for a moment.
                Some(Fallback::Written) if way == Way::SwapPartitions && tries > 1 => tries -= 1,
                Some(Fallback::Written) => self.attempt.swap_failed = Some(WRITTEN.into()),
                Some(Fallback::WithoutMask) => self.attempt.may_mask = false,
                None if is_rejected && way == Way::Swap => {
                    self.attempt.swap_failed = Some(format!("the swap failed ({error:#})"))
                }
                None if is_rejected
                    && way == Way::SwapPartitions
                    && swap_partitions::shared_on(&self.attempt).is_some() =>
                {
                    self.attempt.may_share = false
                }
                None if way == Way::SwapPartitions && server_code(&error) == Some(UNAPPLIED_PATCHES) => {
                    self.attempt.swap_failed = Some(WRITTEN.into())
                }
                None if is_half_done && is_repeatable && tries > 1 => {
                    tries -= 1;
                    console::note(&format!("{error:#}; publishing again"));
                }
                None => return Err(error),
            }
        }
    }

    /// Once the target may have changed, a signal no longer stops the work.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.left == Left::OldRows {
            cancel::check().and_then(|()| work(self))
        } else {
            cancel::shielded(|| work(self))
        }
    }

    fn try_once(&mut self) -> Result<()> {
        if self.settle()? {
            return Ok(());
        }
        self.observe()?;
        if self.is_inserted()? {
            self.left = Left::NewRows;
            return Ok(());
        }
        (self.handover, self.has_shadow) =
            (self.attempt.handover(), self.attempt.way().0 == Way::SwapPartitions);
        self.attempt
            .tasks()
            .into_iter()
            .try_for_each(|task| self.guarded(|publisher| publisher.run(task.action)))?;
        (self.left, self.handover) = (Left::NewRows, None);
        Ok(())
    }

    /// Whether an insert whose answer was lost has brought all the new rows.
    fn is_inserted(&self) -> Result<bool> {
        let Attempt { publication, is_deleted, .. } = &self.attempt;
        Ok(*is_deleted
            && self.changes_sent > 0
            && !publication.target.may_shrink()
            && self.count()? == publication.rows)
    }

    fn observe(&mut self) -> Result<()> {
        let (clickhouse, publication) = (&self.target.clickhouse, &self.attempt.publication);
        let (name, mut state) = (&publication.target.name, self.books.observe(clickhouse, publication)?);
        let deletes = publication.way.clones() && !state.affected.is_empty();
        let is_mutating = (deletes || publication.way == Way::SwapPartitions)
            && state.footprint.as_ref().is_none_or(|footprint| footprint.unfinished > 0);
        if state.has_leftovers {
            recover::handovers(self.target, self.changes, name)?;
        }
        if is_mutating {
            mutations::await_foreign_mutations(clickhouse, name)?;
            mutations::await_own_mutations(clickhouse, name)?;
        }
        if state.has_leftovers || (is_mutating && state.footprint.is_some()) {
            state = self.books.observe(clickhouse, publication)?;
        }
        if deletes {
            state::check_room(clickhouse, name, &state)?;
        }
        self.attempt.state = state;
        match (self.attempt.way(), &self.attempt.publication.target) {
            ((Way::DeleteInsert, Some(why)), target) if !target.views.is_empty() => Err(problem(
                format!("rows must reach {} by INSERT, which always fires views, because {why}", target.name),
                FIRE_OR_DETACH,
            )),
            _ => Ok(()),
        }
    }

    /// Makes sure that nothing of the last try can act any more. True if it has turned out to have published.
    fn settle(&mut self) -> Result<bool> {
        if self.has_shadow {
            self.drop_shadow()?;
            (self.is_in_doubt, self.attempt.number) = (false, self.attempt.number + 1);
        }
        let Some(handover) = self.handover.clone() else {
            return if self.is_in_doubt { self.fence().map(|()| false) } else { Ok(false) };
        };
        let (clickhouse, replaces_table) =
            (&self.target.clickhouse, self.attempt.publication.way.replaces_table());
        let mut shadow = handover.shadow();
        if self.is_in_doubt {
            shadow = handover.table(OLD);
            if retire::fence(clickhouse, &handover)? {
                self.left = Left::OldTable;
                retire::retire(clickhouse, &handover, &shadow)?;
                self.left = Left::NewRows;
                return Ok(true);
            }
            self.changes_sent -= 1;
            self.left = if self.changes_sent == 0 { Left::OldRows } else { Left::Doubt };
        }
        if replaces_table {
            self.attempt.publication.staging = shadow.clone();
        }
        self.is_in_doubt = false;
        clickhouse.execute(&handover.drop((!replaces_table).then_some(shadow), &clickhouse.server))?;
        (self.handover, self.attempt.number) = (None, self.attempt.number + 1);
        Ok(false)
    }

    fn drop_shadow(&mut self) -> Result<()> {
        replicated::drop_shadow(&self.target.clickhouse, &self.attempt)?;
        self.has_shadow = false;
        Ok(())
    }

    /// Renames staging, after which no statement that was sent so far can act.
    pub fn fence(&mut self) -> Result<()> {
        let (clickhouse, Publication { prefix, target, staging, .. }) =
            (&self.target.clickhouse, &mut self.attempt.publication);
        let renamed = prefix.name(&format!("{STAGING}{:08x}", fastrand::u32(..)));
        let rename = format!("RENAME TABLE IF EXISTS {} TO {}", staging.sql(), renamed.sql());
        self.deleter.0.iter().try_for_each(|shard| mutations::await_statement(shard, prefix))?;
        retry::when_lost(|| mutations::send(prefix, || clickhouse.request(&rename)))?;
        (*staging, self.is_in_doubt) = (renamed, false);
        mutations::await_delete(clickhouse, prefix, &target.name)
    }

    fn count(&self) -> Result<u64> {
        let Publication { target, scope, .. } = &self.attempt.publication;
        self.target.clickhouse.count(&format!("{} WHERE {scope}", target.name.sql()))
    }

    fn run(&mut self, action: Action) -> Result<()> {
        let before = (self.left, self.is_in_doubt, self.changes_sent);
        if matches!(action, Action::Change(_) | Action::DeleteEverywhere) {
            (self.left, self.is_in_doubt, self.changes_sent) = (Left::Doubt, true, self.changes_sent + 1);
        }
        let (clickhouse, attempt) = (&self.target.clickhouse, &self.attempt);
        let Publication { target, prefix, .. } = &attempt.publication;
        let unless_denied = |sent: Result<()>| match sent {
            Err(error) if server_code(&error) == Some(ACCESS_DENIED) && attempt.may_mask => {
                Err(Fallback::WithoutMask.into())
            }
            other => other,
        };
        let written = || Err(Fallback::Written.into());
        match action {
            Action::Prepare(lists) => {
                parallel::map(&lists, lists.len(), |list| clickhouse.send_each(list)).into_iter().collect()
            }
            Action::Share(statements) => cancel::shielded(|| {
                statements.iter().try_for_each(|sql| replicated::on_cluster(clickhouse, sql))
            }),
            Action::Edit(table, sql) => unless_denied(clickhouse.send_each(&[sql]))
                .and_then(|()| mutations::await_edit(clickhouse, &table, attempt.state.affected.len())),
            Action::Verify(sql) => {
                if clickhouse.row(&sql)?.get(0) == Some("1") {
                    Ok(())
                } else {
                    written()
                }
            }
            Action::AwaitMerges => state::await_merges(clickhouse, &target.name),
            Action::Probe(sql) => {
                unless_denied(cancel::shielded(|| mutations::send(prefix, || clickhouse.request(&sql))))?;
                mutations::await_probe(clickhouse, prefix, target)
            }
            Action::Announce => cancel::shielded(|| (self.books.announce)(attempt.way().0)),
            Action::ConfirmUnwritten => {
                match clickhouse.footprint(&target.name)?.zip(attempt.state.footprint.as_ref()) {
                    Some((now, before)) if now == *before => Ok(()),
                    Some((now, before)) if now.definition != before.definition => {
                        Err(schema_changed(&target.name, "ClickHouse"))
                    }
                    _ => written(),
                }
            }
            Action::Change(sql) if sql.lines().any(|line| line == JOINED) => {
                let sql = replicated::at_log_end(&sql, attempt);
                match cancel::shielded(|| {
                    mutations::send(prefix, || clickhouse.request(&sql).setting("max_threads", 1))
                }) {
                    Err(error) if server_code(&error) == Some(GUARD_FAILED) && self.has_shadow => {
                        (self.left, self.is_in_doubt, self.changes_sent) = before;
                        written()
                    }
                    other => other,
                }
            }
            Action::Change(sql) => cancel::shielded(|| mutations::send(prefix, || clickhouse.request(&sql))),
            Action::ConfirmNoWrite(sql) => {
                match replicated::confirm_no_write(clickhouse, &mut self.attempt, &sql)? {
                    true => Ok(()),
                    false => written(),
                }
            }
            Action::DropEmptyParts => replicated::drop_empty_parts(clickhouse, attempt),
            Action::AwaitShadows => replicated::await_shadows(clickhouse, attempt),
            Action::CheckBlocks(partitions, commands) => {
                let overtaken = replicated::overtaken(clickhouse, attempt, &partitions, commands)?;
                overtaken.map_or(Ok(()), |problem| {
                    self.left = Left::NewRows;
                    self.drop_shadow().and(Err(problem.into()))
                })
            }
            Action::AwaitReplicas => {
                self.left = Left::NewRows;
                replicated::await_replicas(clickhouse, attempt)
            }
            Action::CountAndDropShadow => {
                self.changes_sent += 1;
                let clear_up = || {
                    replicated::await_replicas(clickhouse, attempt)
                        .and_then(|()| replicated::drop_shadow(clickhouse, attempt))
                };
                let (dropped, counted) = parallel::both(
                    || cancel::shielded(clear_up),
                    || recount::check(clickhouse, attempt, &|| self.count()),
                );
                counted?;
                (self.left, self.has_shadow) = (Left::NewRows, dropped.is_err());
                dropped
            }
            Action::AwaitDelete => {
                let awaited = mutations::await_delete(clickhouse, prefix, &target.name);
                self.left = if awaited.as_ref().is_err_and(|error| !is_lost(error)) {
                    Left::BothForNow
                } else {
                    Left::Doubt
                };
                awaited
            }
            Action::DeleteEverywhere => cancel::shielded(|| self.deleter.delete(clickhouse, attempt)),
            Action::NoteDeleted => {
                self.attempt.is_deleted = true;
                Ok(())
            }
            Action::Count => {
                // What follows a count is no longer a first change, whatever the server says.
                self.changes_sent += 1;
                recount::check(clickhouse, &self.attempt, &|| self.count())
            }
            Action::Tidy(sql) => {
                if let Err(error) = mutations::send(prefix, || clickhouse.request(&sql)) {
                    console::note(&format!("{} still stores its masked rows: {error:#}", target.name));
                }
                Ok(())
            }
            Action::Retire => self.retire(),
        }
    }

    fn retire(&mut self) -> Result<()> {
        let (clickhouse, Attempt { publication, state, .. }) = (&self.target.clickhouse, &self.attempt);
        let Some(handover) = &self.handover else { return Ok(()) };
        self.left = Left::OldTable;
        match retire::retire(clickhouse, handover, &handover.shadow()) {
            Err(error) if kind_of(&error) == Some(ProblemKind::Altered) => {
                let spared = match publication.way.replaces_table() {
                    true => 0,
                    false => clickhouse.count(&handover.table(BASE).sql())?.saturating_sub(state.old_rows),
                };
                if !retire::undo(clickhouse, handover, spared + publication.rows)? {
                    return Err(error);
                }
                (self.left, self.handover, self.is_in_doubt) = (Left::OldRows, None, false);
                Err(schema_changed(&publication.target.name, "ClickHouse"))
            }
            retired => retired.map(drop),
        }
    }
}
