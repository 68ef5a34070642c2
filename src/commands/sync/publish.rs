//! Putting a patch's staged rows in place of the old ones.

use anyhow::Result;

use super::Round;
use crate::execute::load::{Piece, Stager};
use crate::execute::publishing::{Publisher, send};
use crate::parallel;
use crate::plan::sync::patch::{Method, Patch, add, delete_lightly};
use crate::problem::server_code;
use crate::publish::{Publication, Step};
use crate::target::connection::{ACCESS_DENIED, Connection};
use crate::target::mutations::{self, await_delete, await_foreign_mutations, hastened};
use crate::target::shards::ShardLinks;

/// Lightweight deletes are turned off.
const SUPPORT_IS_DISABLED: u32 = 344;
const UNFINISHED: u32 = 341;
const TIMEOUT_EXCEEDED: u32 = 159;
/// A profile can force a delete to wait on the server. After so long it is watched instead: that wait
/// says what it is for, and heeds a signal.
const BLIND_WAIT_SECONDS: u64 = 5;

impl Round<'_> {
    pub(super) fn publish(&self, patch: &Patch, mut staged: Piece, replaces: bool) -> Result<()> {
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
    let request = || clickhouse.request(delete_lightly(publication)).stop_after(BLIND_WAIT_SECONDS);
    if let Err(error) = mutations::queue(stem, request) {
        match server_code(&error) {
            Some(ACCESS_DENIED | SUPPORT_IS_DISABLED) => return Ok(false),
            // The server goes on with it, also after another run's ATTACH has broken it off.
            Some(UNFINISHED | TIMEOUT_EXCEEDED) => {}
            _ => return Err(error),
        }
    }
    hastened(clickhouse, target, || await_delete(clickhouse, stem, &target.name))?;
    Ok(clickhouse.count(&format!("{} WHERE {scope}", target.name.sql()))? == 0)
}
