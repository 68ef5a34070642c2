//! Finishing the publish of a run that died in it.
//!
//! Others may have written into the scope since. So a repair goes by which of the staged rows are
//! missing, and deletes only where old rows are left among them.

use anyhow::Result;

use super::changes::Changes;
use super::publishing::{self, Publisher};
use super::recover::Leftover;
use crate::commands::connect::Session;
use crate::commands::planning::inspect;
use crate::plan::ttl;
use crate::plan::work_tables::STAGING;
use crate::problem::is_lost;
use crate::publish::{Publication, Step};
use crate::schema::clickhouse::quote;
use crate::target::connection::Connection;
use crate::target::ledger::{Entry, Ledger};
use crate::target::shards::ShardLinks;
use crate::{cancel, console};

enum Damage {
    /// The scope has its old rows, or all of the new ones.
    None,
    /// The old rows are gone, and not all of the new ones have arrived.
    Short,
    /// Some old rows may be left, with or without new ones.
    Mixed,
}

pub fn repair(
    session: &Session,
    ledger: &Ledger,
    entry: &Entry,
    staging: &Leftover,
    changes: &Changes,
) -> Result<()> {
    let (clickhouse, name) = (&session.clickhouse, entry.target());
    let catalog = inspect::read_targets(session, std::slice::from_ref(&name))?;
    let (Some(step), Some(target)) = (entry.step.filter(|step| !step.swaps()), catalog.table(&name)) else {
        return publishing::await_quiet(clickhouse, &staging.stem, &name);
    };
    let census = clickhouse.row(&format!(
        "SELECT count(), toJSONString(groupUniqArray(_partition_id)) FROM {}",
        staging.name.sql()
    ))?;
    let partitions: Vec<String> = serde_json::from_str(&census.text(1))?;
    let publication = Publication {
        step,
        target,
        stem: &staging.stem,
        staging: &staging.name,
        scope: &entry.scope,
        rows: entry.rows,
        partitions: &partitions,
    };
    let shards = ShardLinks::open(session, target, &entry.scope)?;
    let mut publisher = Publisher::new(clickhouse, &shards, publication, "", entry.replaced);
    publisher.take_over()?;
    let mut mend = || -> Result<()> {
        let damage = damage(clickhouse, &publisher.publication(), entry)?;
        if matches!(damage, Damage::None) || census.number::<u64>(0)? != entry.rows {
            return Ok(());
        }
        console::log(&format!(
            "repairing {name} from the staging of run {}, which died while publishing",
            entry.run
        ));
        if publication.deletes_in_background() {
            clickhouse.execute(&publisher.publication().structure_check())?;
        }
        let what = format!("took up the publish in which run {} died", entry.run);
        changes.note(&name, entry.tenant.as_deref(), what);
        cancel::shielded(|| match damage {
            Damage::Short => {
                publishing::send(clickhouse.request(publisher.publication().insert_missing()), &staging.stem)
            }
            _ => publisher.publish(),
        })?;
        // It stays a row of the dead run, with its age: these are not fresh rows.
        ledger.write(&Entry { command: "repair".into(), who: session.who.clone(), ..entry.clone() })
    };
    match mend() {
        Ok(()) => {}
        Err(error) if is_lost(&error) || error.is::<cancel::Interrupted>() => return Err(error),
        // The table has changed since, or the like. The fresh copy that follows replaces the scope.
        Err(error) => console::note(&format!("the staging of run {} no longer fits: {error:#}", entry.run)),
    }
    publisher.clear()
}

fn damage(clickhouse: &Connection, publication: &Publication, entry: &Entry) -> Result<Damage> {
    let Publication { step, target, staging, scope, .. } = *publication;
    let (found, engine) = (clickhouse.count(&target.live(scope))?, target.storage());
    if found == entry.rows {
        return Ok(Damage::None);
    }
    let is_deleted = entry.replaced == 0 || was_deleted(clickhouse, publication)?;
    // Merges change the rows of such a table, so only their number can be compared.
    if engine.folds() || !ttl::expiries(engine).is_empty() {
        let is_short = found < if is_deleted { entry.rows } else { entry.replaced.min(entry.rows) };
        return Ok(if is_short && found != entry.replaced { Damage::Mixed } else { Damage::None });
    }
    let (columns, name) = (target.carried_names(), target.name.sql());
    let missing = clickhouse.count(&format!(
        "(SELECT {columns} FROM {} EXCEPT SELECT {columns} FROM {name} WHERE {scope})",
        staging.sql()
    ))?;
    Ok(match (is_deleted, missing) {
        (true, 0) => Damage::None,
        (true, _) if entry.replaced == 0 && missing == entry.rows => Damage::None,
        // An insert would fire the views that the other steps are there to keep the rows from.
        (true, _) if step == Step::DeleteInsert || target.views.is_empty() => Damage::Short,
        (true, _) => Damage::Mixed,
        (false, _) if found < entry.replaced && missing > 0 => Damage::Mixed,
        (false, _) => Damage::None,
    })
}

/// Whether the server has the dead run's delete on record. A Distributed table has none.
fn was_deleted(clickhouse: &Connection, publication: &Publication) -> Result<bool> {
    let name = &publication.target.name;
    let done = clickhouse.count(&format!(
        "system.mutations WHERE database = {} AND table = {} AND is_done AND position(command, '{}') > 0",
        quote::text(&name.database),
        quote::text(&name.table),
        publication.stem.name("", STAGING).table
    ))?;
    Ok(done > 0)
}
