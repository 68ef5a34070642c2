//! Our own tables, which may hold a tenant's rows too: working tables, and the ledger.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Line;
use crate::execute::replicated::on_cluster;
use crate::plan::job::Selection;
use crate::plan::work_tables::{BASE, WorkTablePrefix, drop_tables, fingerprint};
use crate::publish::swap_partitions::drop_shared;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName};
use crate::target::mutations::{self, MUTATION_MARK};
use crate::target::{Target, lock};

/// Drops the working tables that dead runs have left of these tables, whichever tenants they had, on all nodes.
/// Gives a line for each that must stay.
pub fn clear(
    run: &Target,
    selection: &Selection,
    names: &[TableName],
    is_dry_run: bool,
) -> Result<Vec<Line>> {
    let clickhouse = &run.clickhouse;
    let tables = BTreeSet::from_iter(names.iter().map(|name| fingerprint(&name.sql())));
    // A first copy that died has left tables of a target that does not exist.
    let takes_all = selection.tables.is_none() && run.ledger.table.database == clickhouse.endpoint.database;
    let listed = clickhouse.everywhere(&format!(
        "SELECT name FROM system.tables WHERE database = {} AND startsWith(name, '{OWN_PREFIX}')",
        quote::text(&run.work_database)
    ))?;
    let working = || -> Result<Vec<(TableName, WorkTablePrefix, String)>> {
        let names = clickhouse.rows(&format!("SELECT DISTINCT name FROM {listed} ORDER BY name"))?;
        let parsed = names.iter().filter_map(|row| {
            let name = TableName::new(&run.work_database, row.text(0));
            let (prefix, role) =
                WorkTablePrefix::parse(&name).map(|(prefix, role)| (prefix, role.to_owned()))?;
            Some((name, prefix, role))
        });
        Ok(parsed.filter(|(_, prefix, _)| takes_all || tables.contains(&prefix.table)).collect())
    };
    let found = working()?;
    let claims: Vec<lock::Claim> =
        lock::holders(clickhouse)?.into_iter().map(|holder| holder.claim).collect();
    // A live run has other tenants, or we would not have the lock. Its clones of a table end with its turn, which we have had since.
    let is_alive = |prefix: &WorkTablePrefix| claims.iter().any(|claim| claim.run == prefix.run);
    let awaits_repair = |prefix: &WorkTablePrefix| {
        found.iter().any(|(_, other, role)| other == prefix && role.starts_with(BASE))
    };
    let mut lines = Vec::new();
    for (name, prefix, _) in found.iter().filter(|(_, prefix, _)| !is_alive(prefix)) {
        let line = Line { table: name.table.clone(), ..Line::default() };
        if awaits_repair(prefix) && !is_dry_run {
            let why = "a dead run's swap needs this working table; a copy through its server finishes that, and then purge again";
            lines.push(Line { unaccounted: Some(why.into()), ..line });
            continue;
        }
        if !is_dry_run {
            clickhouse.execute(
                &(drop_tables([name]) + if clickhouse.server.drops_at_once { " SYNC" } else { "" }),
            )?;
            // What this leaves is found below.
            clickhouse
                .neighbours()?
                .map(|topology| on_cluster(clickhouse, &drop_shared(name, &topology.clusters[0].name)).ok());
        }
        lines.push(line);
    }
    if is_dry_run {
        return Ok(lines);
    }
    let left = working()?;
    for line in lines.iter_mut().filter(|line| left.iter().any(|(name, ..)| name.table == line.table)) {
        line.unaccounted
            .get_or_insert("this working table is on another node; purge through that one too".into());
    }
    forget_errors(run, selection).map(|()| lines)
}

/// The message of a failed copy can quote a value.
fn forget_errors(run: &Target, selection: &Selection) -> Result<()> {
    let (clickhouse, ledger) = (&run.clickhouse, &run.ledger.table);
    let failed = format!(
        "target_database = {} AND tenant IN ({}) AND error != ''",
        quote::text(&clickhouse.endpoint.database),
        quote::list(&selection.tenants)
    );
    if run.ledger.read(&failed, "tenant", None)?.is_empty() {
        return Ok(());
    }
    let delete =
        format!("ALTER TABLE {} DELETE WHERE {failed} AND ignore('{MUTATION_MARK}') = 0", ledger.sql());
    mutations::send(&WorkTablePrefix::new("", ledger, &[], ""), || {
        clickhouse.request(&delete).setting("mutations_sync", 1)
    })
}
