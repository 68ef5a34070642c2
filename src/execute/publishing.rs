//! Running a publish step until the target provably holds staging's rows.
//!
//! A statement whose answer was lost may still run, or arrive late. Every statement that changes
//! the target therefore names staging, and after any doubt staging is renamed.

use std::time::Duration;

use anyhow::Result;

use super::target_check::{holds_staged_rows, miscount};
use crate::console::{self, number, rows};
use crate::plan::work_tables::{STAGING, Stem, drop_tables};
use crate::problem::{Lost, problem, server_code};
use crate::publish::{Publication, Step};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::target::connection::{Connection, QUERY_ID_IN_USE, Request};
use crate::target::mutations::{self, await_delete, hastened};
use crate::target::shards::ShardLinks;
use crate::{cancel, retry};

pub const TRIES: usize = 3;
pub const STOP_OTHER_WRITERS: &str = "stop whatever else writes or deletes these rows, or hides them from this user, and run the same command again";

/// One id for every run's publishing of a scope. The server runs no two statements under one id,
/// so a retry, a repair and a dead run's last statement never overlap. A statement that queues a
/// delete has its table's id instead.
fn query_id(stem: &Stem) -> String {
    format!("clickferry-{}", stem.label("publish"))
}

/// Sends a statement once, under the scope's one id.
pub fn send(request: Request, stem: &Stem) -> Result<()> {
    let token = format!("clickferry-{:032x}", fastrand::u128(..));
    match request.id(query_id(stem)).setting("insert_deduplication_token", token).rows() {
        Err(error) if server_code(&error) == Some(QUERY_ID_IN_USE) => {
            Err(Lost("an earlier statement is still publishing these rows".into()).into())
        }
        other => other.map(drop),
    }
}

/// Waits until the server has finished whatever was last sent to publish this scope.
pub fn await_quiet(clickhouse: &Connection, stem: &Stem, target: &TableName) -> Result<()> {
    await_statement(clickhouse, stem)?;
    await_delete(clickhouse, stem, target)
}

fn await_statement(clickhouse: &Connection, stem: &Stem) -> Result<()> {
    let ids = quote::list([query_id(stem), mutations::query_id(stem)]);
    let running = format!("{} WHERE query_id IN ({ids})", clickhouse.processes());
    while clickhouse.count(&running)? > 0 {
        cancel::sleep(Duration::from_millis(50))?;
    }
    Ok(())
}

pub struct Publisher<'a> {
    clickhouse: &'a Connection,
    shards: &'a ShardLinks,
    planned: Publication<'a>,
    /// Staging's uuid, by which a swap that may have happened is recognised.
    staging_uuid: &'a str,
    /// What the scope held before.
    old_rows: u64,
    /// Staging's name by now.
    staging: TableName,
    /// Whether a statement was sent under that name.
    in_doubt: bool,
    /// Whether no old row is left, so that any row in the scope is staging's.
    deleted: bool,
    applied: bool,
}

impl<'a> Publisher<'a> {
    pub fn new(
        clickhouse: &'a Connection,
        shards: &'a ShardLinks,
        planned: Publication<'a>,
        staging_uuid: &'a str,
        old_rows: u64,
    ) -> Self {
        let (staging, in_doubt, deleted, applied) = (planned.staging.clone(), false, false, false);
        Self { clickhouse, shards, planned, staging_uuid, old_rows, staging, in_doubt, deleted, applied }
    }

    /// Takes a dead run's staging over, after which none of its statements can act any more.
    pub fn take_over(&mut self) -> Result<()> {
        self.deleted = self.old_rows == 0;
        self.fence()
    }

    pub fn publish(&mut self) -> Result<()> {
        // Another round would undo a swap, or send the views every row once more.
        let Publication { step, target, .. } = self.planned;
        let repeatable = !step.swaps() && (step != Step::DeleteInsert || target.views.is_empty());
        let mut tries = if repeatable { TRIES } else { 1 };
        loop {
            tries -= 1;
            let (error, half_done) = match self.apply_and_count() {
                Ok(None) => return Ok(()),
                Ok(Some(mismatch)) => (mismatch, true),
                Err(error) => {
                    let half_done = server_code(&error).is_some() && !self.left_untouched();
                    (error, half_done)
                }
            };
            if tries == 0 || !half_done {
                return Err(error);
            }
            console::note(&format!("{error:#}; publishing again"));
        }
    }

    /// After the server has rejected a statement: whether the scope is sure to be as it was.
    /// A rejected ALTER can have queued its delete all the same.
    pub fn left_untouched(&self) -> bool {
        let Publication { step, target, stem, scope, .. } = self.planned;
        let untouched = || -> Result<bool> {
            if step.swaps() {
                return Ok(!self.is_swapped()?);
            }
            // The new rows may be as many as the old, so a count is evidence only on a first try.
            if self.staging != *self.planned.staging || (self.deleted && self.old_rows > 0) {
                return Ok(false);
            }
            await_quiet(self.clickhouse, stem, &target.name)?;
            Ok(self.clickhouse.count(&target.live(scope))? == self.old_rows)
        };
        !self.applied && untouched().unwrap_or(false)
    }

    /// Drops staging if it was renamed. Under its first name it is the caller's to drop.
    pub fn clear(&self) -> Result<()> {
        if self.staging == *self.planned.staging {
            return Ok(());
        }
        self.clickhouse.execute(&drop_tables([&self.staging]))
    }

    pub fn publication(&self) -> Publication<'_> {
        Publication { staging: &self.staging, ..self.planned }
    }

    fn fence(&mut self) -> Result<()> {
        let Publication { stem, target, .. } = self.planned;
        let renamed = stem.name(&self.staging.database, &format!("{STAGING}{:08x}", fastrand::u32(..)));
        let rename = format!("RENAME TABLE IF EXISTS {} TO {}", self.staging.sql(), renamed.sql());
        for server in self.shards.0.iter().chain([self.clickhouse]) {
            await_statement(server, stem)?;
        }
        retry::when_lost(|| self.send(&rename))?;
        (self.staging, self.in_doubt) = (renamed, false);
        // A delete has another id than the rename, so it may have passed its guard just before.
        await_quiet(self.clickhouse, stem, &target.name)
    }

    /// Gives what is wrong with the scope's rows afterwards, if they are not staging's.
    fn apply_and_count(&mut self) -> Result<Option<anyhow::Error>> {
        retry::when_lost(|| {
            let again = self.in_doubt;
            if again {
                // It has had its own retries, so its error goes round this loop.
                if let Err(error) = self.fence() {
                    return Ok(Err(error));
                }
            }
            self.in_doubt = true;
            self.apply(again).map(Ok)
        })??;
        self.applied = true;
        if self.planned.deletes_in_background() {
            let Publication { stem, target, .. } = self.planned;
            hastened(self.clickhouse, target, || await_delete(self.clickhouse, stem, &target.name))?;
        }
        let (target, expected) = (&self.planned.target.name, number(self.planned.rows));
        let mismatch = match miscount(self.clickhouse, &self.publication())? {
            Some(found) => format!("has {} in the scope, not {expected}", rows(found)),
            None if self.may_hide_old_rows()? => "may have merged the new rows with the old".into(),
            None => return Ok(None),
        };
        Ok(Some(problem(format!("after publishing, {target} {mismatch}"), STOP_OTHER_WRITERS)))
    }

    /// Where the engine folds rows, old ones that a lost delete has left may not show in a count.
    fn may_hide_old_rows(&self) -> Result<bool> {
        let Publication { step, target, .. } = self.planned;
        Ok(step == Step::DeleteAttach
            && target.engine.folds()
            && self.old_rows > 0
            && mutations::may_be_lost(self.clickhouse, &target.name, &self.staging)?
            && !holds_staged_rows(self.clickhouse, &self.publication())?)
    }

    fn apply(&mut self, again: bool) -> Result<()> {
        let publication = self.publication();
        match (publication.step, publication.replace_partition()) {
            (Step::Rename | Step::Exchange, _) if again && self.is_swapped()? => Ok(()),
            (Step::Rename | Step::Exchange, _) => self.send(&publication.swap()),
            (Step::ReplacePartition, Some(replace)) => self.send(&replace),
            (Step::ReplacePartition | Step::DeleteAttach, _) => {
                let sql = publication.delete_and_attach(&self.clickhouse.server);
                mutations::queue(publication.stem, || self.clickhouse.request(&sql))
            }
            // The views have the rows that arrived, and must not get them twice.
            (Step::DeleteInsert, _) if self.deleted && !publication.target.views.is_empty() => {
                self.send(&publication.insert_missing())
            }
            (Step::DeleteInsert, _) => {
                self.shards.delete(self.clickhouse, &publication)?;
                self.deleted = true;
                self.send(&self.publication().insert())
            }
        }
    }

    fn is_swapped(&self) -> Result<bool> {
        let target = &self.planned.target.name;
        let (database, table, uuid) =
            (quote::text(&target.database), quote::text(&target.table), quote::text(self.staging_uuid));
        Ok(self.clickhouse.count(&format!(
            "system.tables WHERE database = {database} AND name = {table} AND toString(uuid) = {uuid}"
        ))? == 1)
    }

    fn send(&self, sql: &str) -> Result<()> {
        send(self.clickhouse.request(sql), self.planned.stem)
    }
}
