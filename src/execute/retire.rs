//! After an exchange: waiting for the old table's last writer, carrying over what came late, and
//! dropping it. A run can die anywhere in this, and the next goes through it again.

use std::collections::HashMap;

use anyhow::{Context, Result};

use crate::console::{self, number, rows};
use crate::plan::work_tables::{BASE, alter, attach_all, create_as, drop_tables, unmerged_engine};
use crate::problem::{Problem, ProblemKind, server_code};
use crate::publish::handover::{DIFFERENCE, FROZEN, Handover, LATE, OLD};
use crate::schema::clickhouse::table::TableName;
use crate::target::connection::Connection;
use crate::target::mutations::{self, Wait};
use crate::target::state::{Footprint, naming, uuid_of};
use crate::{cancel, parallel, retry};

const STILL_IN_USE: u32 = 57;
const NO_SUCH_TABLE: u32 = 390;

/// Renames the shadow to [`OLD`], so that no late statement finds it. True if the exchange had been made.
pub fn fence(clickhouse: &Connection, handover: &Handover) -> Result<bool> {
    let (shadow, old, uuid) = (handover.shadow(), handover.table(OLD), &handover.record.uuid);
    if handover.record.before.is_some() {
        [&shadow, &old].into_iter().try_for_each(|table| attach(clickhouse, table))?;
    }
    let rename = format!("RENAME TABLE IF EXISTS {} TO {}", shadow.sql(), old.sql());
    retry::when_lost(|| mutations::send(&handover.prefix, || clickhouse.request(&rename)))?;
    Ok(match uuid_of(clickhouse, &old)? {
        none if none.is_empty() => uuid_of(clickhouse, &handover.target.name)? == *uuid,
        other => other != *uuid,
    })
}

/// Attaches a table that may be detached, once no statement uses it.
fn attach(clickhouse: &Connection, table: &TableName) -> Result<()> {
    let ([_, attach], mut wait) = (Handover::detach_and_attach(table), Wait::new());
    loop {
        match clickhouse.execute(&attach) {
            Err(error) if server_code(&error) == Some(STILL_IN_USE) => wait.pause(|| {
                "the new rows are in place; waiting for statements that still use the old table".into()
            })?,
            Err(error) if server_code(&error) == Some(NO_SUCH_TABLE) => return Ok(()),
            other => return other,
        }
    }
}

/// An ALTER has reached the old table just before the exchange. Unless the new one has been written to
/// as well, this puts the old one back, and says so. `rows` is what the new one had.
pub fn undo(clickhouse: &Connection, handover: &Handover, rows: u64) -> Result<bool> {
    let (target, old) = (&handover.target.name, handover.table(OLD));
    let is_as_published = |table: &TableName| -> Result<bool> {
        Ok(clickhouse.footprint(table)?.is_some_and(|now| now.mutation == 0)
            && clickhouse.count(&table.sql())? == rows)
    };
    if !is_as_published(target)? || !fence(clickhouse, handover)? {
        return Ok(false);
    }
    mutations::send(&handover.prefix, || {
        clickhouse.request(format!("EXCHANGE TABLES {} AND {}", target.sql(), old.sql()))
    })?;
    await_last_user(clickhouse, &old)?;
    if !is_as_published(&old)? {
        let kept = TableName::new(&old.database, format!("{}_kept_by_{}", target.table, handover.prefix.run));
        clickhouse.execute(&format!("RENAME TABLE {} TO {}", old.sql(), kept.sql()))?;
        console::warn(&format!(
            "{target} was written to while its swap was undone. Those rows are in {kept}"
        ));
    }
    clickhouse.execute(&handover.drop([old], &clickhouse.server)).map(|()| true)
}

fn await_last_user(clickhouse: &Connection, table: &TableName) -> Result<()> {
    let [detach, _] = Handover::detach_and_attach(table);
    clickhouse.execute(&detach)?;
    attach(clickhouse, table)
}

/// `old` is the name that the old table has by now. True if it had changed since the clone.
pub fn retire(clickhouse: &Connection, handover: &Handover, old: &TableName) -> Result<bool> {
    let (mut tables, base) = (vec![old.clone()], handover.table(BASE));
    // Under its first name, the old table has not been through this before, and so has its base.
    let has_base =
        || Ok::<_, anyhow::Error>(*old == handover.shadow() || !uuid_of(clickhouse, &base)?.is_empty());
    if let Some(before) = &handover.record.before
        && has_base()?
    {
        await_last_user(clickhouse, old)?;
        // Merges may have dropped masked rows from one of them, so only a count can show a difference.
        let same_count = || -> Result<bool> {
            let [stored, in_base] = clickhouse.listed([old, &base])?.map(|table| table.stored_rows);
            Ok((stored.is_some() && stored == in_base)
                || clickhouse.count(&old.sql())? == clickhouse.count(&base.sql())?)
        };
        let (now, same_count) = parallel::both(|| cancel::shielded(|| clickhouse.footprint(old)), same_count);
        let now = now?.context("the ClickHouse user can no longer read system.parts")?;
        if now != *before || !same_count? {
            carry_over(clickhouse, handover, old, before, &now)?;
            tables.extend([FROZEN, DIFFERENCE, LATE].map(|role| handover.table(role)));
        }
    }
    let has_changed = tables.len() > 1;
    clickhouse.execute(&handover.drop(tables, &clickhouse.server)).map(|()| has_changed)
}

fn carry_over(
    clickhouse: &Connection,
    handover: &Handover,
    old: &TableName,
    before: &Footprint,
    now: &Footprint,
) -> Result<()> {
    let (target, late, difference) =
        (&handover.target.name, handover.table(LATE), handover.table(DIFFERENCE));
    let give_up = |what: &str, more: &str| {
        let cause = format!(
            "{what} of {target} arrived just as its rows were swapped{more}. Its result is kept in {old}"
        );
        let drop = format!("DROP TABLE {}", handover.table(BASE).sql());
        Problem::new(
            cause,
            format!("repeat it if it is still wanted; then run {drop}, and the same command again"),
        )
    };
    if now.definition != before.definition
        && clickhouse.footprint(target)?.is_none_or(|new| new.definition != now.definition)
    {
        return Err(give_up("an ALTER", "").of_kind(ProblemKind::Altered).into());
    }
    let exists = |table: &TableName| uuid_of(clickhouse, table).map(|uuid| !uuid.is_empty());
    if !exists(&late)? {
        let was_mutated = now.mutation != before.mutation || now.uuid != before.uuid || before.unfinished > 0;
        let [frozen_parts, base_parts] = freeze(clickhouse, handover, old)?;
        clickhouse.execute(&handover.find_difference(&frozen_parts, &base_parts, was_mutated))?;
        let counts = clickhouse.row(&handover.count_difference())?;
        let (gained, lost): (u64, u64) = (counts.number(0)?, counts.number(1)?);
        let found = if lost > 0 { clickhouse.count(&handover.lost_in_target())? } else { 0 };
        if was_mutated && gained > 0 && found < lost {
            return Err(give_up("a mutation", ", and its rows have been changed again since").into());
        }
        let collected = handover.prefix.name(&format!("collected{:08x}", fastrand::u32(..)));
        let rename = format!("RENAME TABLE {} TO {}", collected.sql(), late.sql());
        clickhouse
            .send_each(&[handover.collect(&collected, &frozen_parts, found > 0), vec![rename]].concat())?;
        if gained + lost > 0 {
            let (gained, lost) = (rows(gained), number(lost));
            console::note(&format!(
                "{target} was written to just as it was swapped; carrying over {gained} added and {lost} removed"
            ));
        }
    }
    // The difference is dropped before any row moves, so that this delete can never meet a moved row.
    if exists(&difference)? {
        if clickhouse.row(&handover.count_difference())?.get(1) != Some("0") {
            let delete = handover.delete_lost();
            mutations::send(&handover.prefix, || clickhouse.request(&delete))?;
            mutations::await_delete(clickhouse, &handover.prefix, target)?;
        }
        clickhouse.execute(&drop_tables([&difference]))?;
    }
    for row in clickhouse.rows(&format!("SELECT DISTINCT _partition_id FROM {}", late.sql()))? {
        let sql = handover.move_late(&row.text(0));
        mutations::send(&handover.prefix, || clickhouse.request(&sql))?;
    }
    Ok(())
}

/// Clones the old table where no merge renames its parts. Gives the parts of that clone, and of the
/// base, which the other has no link to.
fn freeze(clickhouse: &Connection, handover: &Handover, old: &TableName) -> Result<[Vec<String>; 2]> {
    let (frozen, base) = (handover.table(FROZEN), handover.table(BASE));
    mutations::await_own_table(clickhouse, old)?;
    let ids = clickhouse
        .rows(&format!("SELECT DISTINCT partition_id FROM system.parts WHERE {} AND active", naming(old)))?;
    let link = attach_all(old, &ids.iter().map(|row| row.text(0)).collect::<Vec<_>>(), &clickhouse.server);
    let create = create_as(&frozen.sql(), old, Some(&unmerged_engine(&handover.target)), "");
    clickhouse.send_each(
        &[drop_tables([&frozen]), create].into_iter().chain(alter(&frozen, link)).collect::<Vec<_>>(),
    )?;
    let mut by_content = HashMap::<String, [Vec<String>; 2]>::new();
    for (side, table) in [&frozen, &base].into_iter().enumerate() {
        let parts = format!(
            "SELECT concat(partition_id, hash_of_all_files), name FROM system.parts WHERE {} AND active",
            naming(table)
        );
        clickhouse
            .rows(&parts)?
            .iter()
            .for_each(|row| by_content.entry(row.text(0)).or_default()[side].push(row.text(1)));
    }
    let unpaired = |side: usize| {
        by_content
            .values()
            .flat_map(|parts| parts[side].iter().skip(parts[1 - side].len()))
            .cloned()
            .collect()
    };
    Ok([unpaired(0), unpaired(1)])
}
