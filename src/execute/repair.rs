//! Finishing the publish of a run that died in it.
//!
//! Others may have written into the scope since. So a repair goes by which of the staged rows are
//! missing, and deletes only where old rows are left among them.

use anyhow::{Result, ensure};

use super::books::Books;
use super::checks::same_values;
use super::failure::{Changes, cause_of};
use super::publishing::{self, Publisher};
use super::recover::Leftover;
use crate::cancel::{self, Interrupted};
use crate::console;
use crate::plan::sharding;
use crate::plan::work_tables::{STAGING, drop_tables};
use crate::problem::is_lost;
use crate::publish::{Publication, Way, delete_insert};
use crate::target::connection::Connection;
use crate::target::ledger::{Entry, Outcome};
use crate::target::state::{contents_of, naming, uuid_of};
use crate::target::{Target, mutations};

enum Damage {
    /// The scope has its old rows, or all of the new ones.
    None,
    /// The old rows are gone, and not all of the new ones have arrived.
    Short,
    /// Some old rows may be left, with or without new ones.
    Mixed,
}

/// `entries` are the dead run's rows in the ledger, one for each share.
pub fn repair(run: &Target, changes: &Changes, entries: &[Entry], staging: &Leftover) -> Result<()> {
    let (clickhouse, name, dead) = (&run.clickhouse, entries[0].target(), &staging.prefix.run);
    let catalog = run.catalog(std::slice::from_ref(&name))?;
    // A run through another server cannot see this staging, and may have replaced the rows since.
    let history = run.ledger.latest(std::slice::from_ref(&name))?;
    let is_outdated = |entry: &Entry| {
        let later = |other: &&Entry| other.result == Outcome::Ok && other.at_micros > entry.at_micros;
        history
            .of_table(&name)
            .filter(later)
            .any(|other| [&entry.tenant, &other.tenant].contains(&&None) || other.tenant == entry.tenant)
    };
    let [listed] = clickhouse.listed([&staging.name])?;
    let is_sharded = listed.definition.contains(" ENGINE = Distributed(");
    let way = entries[0]
        .step
        .filter(|way| (way.can_be_half_done() || is_sharded) && !entries.iter().any(is_outdated));
    let (Some(way), Some(target)) = (way.filter(|_| !listed.uuid.is_empty()), catalog.table(&name)) else {
        mutations::await_statement(clickhouse, &staging.prefix)?;
        return mutations::await_delete(clickhouse, &staging.prefix, &name);
    };
    let scope =
        format!("({})", entries.iter().map(|entry| entry.scope.as_str()).collect::<Vec<_>>().join(" OR "));
    let rows = entries.iter().map(|entry| entry.rows).sum();
    if is_sharded {
        let publication = Publication {
            staging: staging.name.clone(),
            rows,
            ..Publication::new(way, target, staging.prefix.clone(), &scope)
        };
        return unless_unfit(dead, repair_shards(run, changes, entries, publication));
    }
    let (staged_rows, partitions) = contents_of(clickhouse, &staging.name)?;
    let way = if matches!(way, Way::Attach | Way::InPlace) { Way::for_any_rows(target) } else { way };
    let publication = Publication {
        staging: staging.name.clone(),
        rows,
        partitions,
        ..Publication::new(way, target, staging.prefix.clone(), &scope)
    };
    let (replaced, is_whole) =
        (entries.iter().map(|entry| entry.replaced).sum(), staged_rows == publication.rows);
    let mut publisher = Publisher::new(run, changes, publication, Books::new(run, target, &|_| Ok(())))?;
    publisher.fence()?;
    publisher.attempt.is_deleted = replaced == 0;
    let publication = publisher.attempt.publication.clone();
    let mend = || -> Result<()> {
        let damage = damage(clickhouse, &publication, replaced)?;
        if matches!(damage, Damage::None) || !is_whole {
            return Ok(());
        }
        let insert = delete_insert::insert_missing(&publication);
        take_up(run, changes, entries, || match damage {
            Damage::Short => mutations::send(&staging.prefix, || clickhouse.request(&insert)),
            _ => publisher.publish().map(drop),
        })
    };
    unless_unfit(dead, mend())?;
    clickhouse.execute(&drop_tables([&publication.staging]))
}

/// Says that a repair begins, makes it, and records it.
fn take_up(
    run: &Target,
    changes: &Changes,
    entries: &[Entry],
    mend: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (name, dead) = (entries[0].target(), &entries[0].run);
    console::log(&format!("repairing {name} from the staging of run {dead}, which died while publishing"));
    changes.note(&name, &[], format!("took up the publish in which run {dead} died"));
    cancel::shielded(mend)?;
    // They stay rows of the dead run: these are not fresh rows.
    let repaired = |entry: &Entry| Entry { command: "repair".into(), who: run.who.clone(), ..entry.clone() };
    run.ledger.write(&entries.iter().map(repaired).collect::<Vec<_>>())
}

fn unless_unfit(dead: &str, mended: Result<()>) -> Result<()> {
    match mended {
        Err(error) if is_lost(&error) || error.is::<Interrupted>() => return Err(error),
        // The table has changed since, or the like. The next copy of these rows replaces them.
        Err(error) => {
            console::note(&format!("the staging of run {dead} no longer fits: {}", cause_of(&error)))
        }
        Ok(()) => {}
    }
    Ok(())
}

/// Some shards may have published and others not. Unless the scope is staging's already, all publish again.
fn repair_shards(
    run: &Target,
    changes: &Changes,
    entries: &[Entry],
    mut publication: Publication,
) -> Result<()> {
    run.reach_shards(&mut publication.target)?;
    let Publication { target, staging, scope, rows, way, .. } = &publication;
    let (clickhouse, shards, part) =
        (&run.clickhouse, run.staging_shards(target), sharding::part_of(staging));
    let parts =
        shards.iter().map(|shard| uuid_of(&shard.run.clickhouse, &part)).collect::<Result<Vec<_>>>()?;
    ensure!(
        !parts.is_empty()
            && parts.iter().all(|uuid| !uuid.is_empty())
            && clickhouse.count(&staging.sql())? == *rows,
        "some of it is gone"
    );
    if same_values(
        clickhouse,
        &target.carried_names(),
        &format!("{} WHERE {scope}", target.name.sql()),
        &staging.sql(),
    )? {
        return Ok(());
    }
    let way =
        if *way == Way::DeleteInsert && !target.views.is_empty() { *way } else { Way::for_any_rows(target) };
    let publication = Publication { way, ..publication.clone() };
    take_up(run, changes, entries, || publishing::publish(run, changes, &publication, &|_| Ok(())).map(drop))
}

/// The scope had `replaced` rows before.
fn damage(clickhouse: &Connection, publication: &Publication, replaced: u64) -> Result<Damage> {
    let Publication { way, target, staging, scope, rows, .. } = publication;
    let (found, rows) = (clickhouse.count(&target.live(scope))?, *rows);
    if found == rows {
        return Ok(Damage::None);
    }
    let is_deleted = replaced == 0 || was_deleted(clickhouse, publication)?;
    // Merges change the rows of such a table, so only their number can be compared.
    if target.may_shrink() {
        let is_short = found < if is_deleted { rows } else { replaced.min(rows) };
        return Ok(if is_short && found != replaced { Damage::Mixed } else { Damage::None });
    }
    let (columns, name) = (target.carried_names(), target.name.sql());
    let missing = clickhouse.count(&format!(
        "(SELECT {columns} FROM {} EXCEPT SELECT {columns} FROM {name} WHERE {scope})",
        staging.sql()
    ))?;
    Ok(match (is_deleted, missing) {
        (true, 0) => Damage::None,
        (true, _) if replaced == 0 && missing == rows => Damage::None,
        // An insert would fire the views that the other steps are there to keep the rows from.
        (true, _) if *way == Way::DeleteInsert || target.views.is_empty() => Damage::Short,
        (true, _) => Damage::Mixed,
        (false, _) if found < replaced && missing > 0 => Damage::Mixed,
        (false, _) => Damage::None,
    })
}

/// Whether the server has the dead run's delete on record. A Distributed table has none.
fn was_deleted(clickhouse: &Connection, publication: &Publication) -> Result<bool> {
    let (table, ours) =
        (naming(&publication.target.name), mutations::made_room_for(&publication.prefix.name(STAGING)));
    Ok(clickhouse.count(&format!("system.mutations WHERE {table} AND is_done AND {ours}"))? > 0)
}
