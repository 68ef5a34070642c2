//! Clone and swap: the slow and fallible work is done on links to the target's parts, where no reader looks.
//!
//! The *base* keeps the target as it was. The *edit* has the partitions that hold old rows, and
//! loses those. Neither merges, so the delete waits for nobody. The *shadow* has the target's exact
//! definition, gets the rest of the base, the edit and staging, and is exchanged for the target.

use std::collections::HashSet;

use super::handover::{self, EDIT, Handover};
use super::{Action, Attempt, Publication, Task, in_place, prepare, removal, task};
use crate::plan::work_tables::{BASE, alter, attach, attach_all, create_as, fingerprint, unmerged_engine};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{Filling, TableName};
use crate::schema::wrapped;
use crate::target::state::lineage;

pub const LACKS_A_GRANT: &str =
    "the ClickHouse user lacks a grant that the swap needs (`clickferry doctor` prints it)";
pub const TAKE_OUT: &str = "Take the old rows out of the partitions that hold them.";

/// Why the target must be published into in place, if it must.
pub fn obstacle(Attempt { publication, state, swap_failed, .. }: &Attempt) -> Option<String> {
    let Some(footprint) = state.footprint.as_ref().filter(|_| state.may_swap) else {
        return Some(LACKS_A_GRANT.into());
    };
    let found = [
        (!state.is_atomic, "its database, or the work database, is not Atomic"),
        (state.has_detached_parts, "it has detached parts, which a swap would drop"),
        (state.numbers_rows, "its rows carry block numbers, which a clone would confuse"),
        (footprint.unfinished > 0, "someone else is mutating it"),
    ];
    let found = found.into_iter().find_map(|(holds, why)| holds.then_some(why));
    swap_failed.clone().or(handover::unlike_its_clone(&publication.target).or(found).map(Into::into))
}

pub fn handover(attempt: &Attempt) -> Handover {
    let shadow = attempt.publication.prefix.name(&format!("shadow{}", attempt.number));
    let uuid = format!("{}{}", lineage(&attempt.state.target_uuid), fingerprint(&shadow.table));
    Handover::new(attempt, &shadow, uuid, attempt.state.footprint.clone())
}

pub fn tasks(attempt: &Attempt) -> Vec<Task> {
    let Attempt { publication, state, server, .. } = attempt;
    let (target, handover) = (&publication.target, handover(attempt));
    let (base, edit, shadow) = (handover.table(BASE), handover.table(EDIT), handover.shadow());

    let create_edit = create_as(&edit.sql(), &target.name, Some(&unmerged_engine(target)), "");
    let named = format!("{} UUID '{}'", shadow.sql(), handover.record.uuid);
    let create_shadow = create_as(&named, &target.name, None, &target.comment);
    let affected: HashSet<&String> = state.affected.iter().collect();
    let spared: Vec<String> = state.partition_ids().into_iter().filter(|id| !affected.contains(id)).collect();
    let linked = [
        attach(&base, &spared),
        attach_all(&edit, &state.affected, server),
        attach_all(&publication.staging, &publication.partitions, server),
    ];

    let mut tasks = Vec::from_iter(attempt.await_merges());
    tasks.extend([task(
        "Clone the target. Its parts are linked, and no data is copied.",
        Action::Prepare(vec![handover.clone_target(attempt), vec![create_edit, create_shadow]]),
    )]);
    tasks.extend(without_old_rows(attempt, &base, &edit));
    tasks.extend([
        prepare("Put the table together in the shadow, and count it.", alter(&shadow, linked.concat())),
        task("", Action::Verify(verification(attempt, &base, &edit, &shadow))),
        task("", Action::Announce),
        task(
            "If someone else has written to the target by now, drop these tables and publish in place:",
            Action::ConfirmUnwritten,
        ),
        handover.exchange(),
        handover.retire(),
    ]);
    tasks.extend(in_place::tidy(attempt));
    tasks
}

/// Whether the other rows of the affected partitions are copied, which for a few is quicker than any mutation.
/// Merges and computed columns could make a copy differ, and masks would hide how many rows there must be.
fn copies_other_rows(attempt: &Attempt) -> bool {
    let (target, state) = (&attempt.publication.target, &attempt.state);
    let is_computed = target.columns.iter().any(|column| column.filling == Filling::Materialized);
    let has_masks = state.affected_partitions().any(|partition| partition.has_masks);
    !(attempt.has_large_partitions() || target.may_shrink() || is_computed || has_masks)
}

fn without_old_rows(attempt: &Attempt, base: &TableName, edit: &TableName) -> Vec<Task> {
    let Attempt { publication: Publication { target, scope, .. }, state, .. } = attempt;
    if copies_other_rows(attempt) {
        let ids = wrapped(state.affected.iter().map(|id| quote::text(id)).chain(["''".into()]), "    ");
        let others =
            format!("{}\n  WHERE _partition_id IN ({ids})\n    AND NOT ifNull({scope}, 0)", base.sql());
        return vec![prepare(TAKE_OUT, [target.carry(edit, &target.carried_names(), &others)])];
    }
    let mutation = format!("ALTER TABLE {}\n  {}", edit.sql(), edit_command(attempt));
    vec![
        prepare(TAKE_OUT, alter(edit, attach(base, &state.affected))),
        task("", Action::Edit(edit.clone(), mutation)),
    ]
}

/// A mask, or else a rewrite without the old rows and without those masked before.
pub fn edit_command(attempt: &Attempt) -> String {
    let masks = attempt.masks_large_partitions();
    let earlier = if !masks && attempt.state.masked_rows > 0 { ",\n  APPLY DELETED MASK" } else { "" };
    format!("{} WHERE {}{earlier}", removal::verb(masks), attempt.publication.scope)
}

fn verification(
    attempt @ Attempt { publication, state, .. }: &Attempt,
    base: &TableName,
    edit: &TableName,
    shadow: &TableName,
) -> String {
    let count =
        |table: &TableName, condition: &str| format!("(SELECT count() FROM {}{condition})", table.sql());
    if !publication.target.may_shrink() {
        // A row policy would hide rows from the copy and from these counts alike, but not from the parts.
        let is_whole = match copies_other_rows(attempt) {
            true => format!(" AND {} + {} = {}", count(edit, ""), state.old_rows, state.stored_rows),
            false => String::new(),
        };
        return format!(
            "SELECT {} + {} = {} + {}{is_whole}",
            count(shadow, ""),
            state.old_rows,
            count(base, ""),
            publication.rows
        );
    }
    // The shadow's merges may have removed rows already.
    let affected = format!(" WHERE _partition_id IN ({})", quote::list(&state.affected));
    let old = format!(" WHERE {}", publication.scope);
    format!("SELECT {} + {} = {}", count(edit, ""), count(base, &old), count(base, &affected))
}
