//! The ledger's side of a publish: announcing it, and telling whether all the target's rows are ours.

use anyhow::Result;

use crate::parallel;
use crate::publish::{Publication, Way};
use crate::schema::clickhouse::table::TargetTable;
use crate::target::Target;
use crate::target::connection::Connection;
use crate::target::state::TargetState;

/// Knows the target by its own name, also where shards publish into theirs.
#[derive(Clone, Copy)]
pub struct Books<'a> {
    run: &'a Target,
    table: &'a TargetTable,
    pub announce: &'a (dyn Fn(Way) -> Result<()> + Sync),
}

impl<'a> Books<'a> {
    pub fn new(
        run: &'a Target,
        table: &'a TargetTable,
        announce: &'a (dyn Fn(Way) -> Result<()> + Sync),
    ) -> Self {
        Self { run, table, announce }
    }

    /// The target's state on one server. It only reads, so a dry run sees what a real run would.
    pub fn observe(&self, server: &Connection, publication: &Publication) -> Result<TargetState> {
        let mut state = TargetState::observe(server, publication)?;
        if let Some(seen) = state.replication.as_mut().filter(|_| publication.way == Way::SwapPartitions) {
            seen.holds_only_ours = self.account_for_all_rows()?;
        }
        Ok(state)
    }

    fn account_for_all_rows(&self) -> Result<bool> {
        let (clickhouse, name) = (&self.run.clickhouse, &self.table.name);
        let (history, listed) = parallel::both(
            || self.run.ledger.latest(std::slice::from_ref(name)),
            || clickhouse.listed([name]),
        );
        let (ours, [listed]) = (history?.own_rows(name), listed?);
        Ok(listed.definition.is_empty()
            || listed.stored_rows.is_some_and(|rows| rows <= ours)
            || clickhouse.count(&self.table.live("1"))? <= ours)
    }
}
