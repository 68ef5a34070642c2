//! In the target itself, with one statement that masks the old rows and attaches the new. Other
//! writers go on undisturbed. Readers see old and new rows together until the mask is written.

use super::{Action, Attempt, Publication, Task, prepare, task};
use crate::plan::work_tables::{alter, attach_all};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::TableName;
use crate::schema::wrapped;
use crate::target::mutations::PROBE;

pub const GRANTS: [&str; 3] = ["SELECT", "INSERT", "ALTER DELETE"];
pub const MEANWHILE: &str = "readers can see old and new rows together meanwhile";

pub fn tasks(attempt: &Attempt) -> Vec<Task> {
    let Attempt { publication, state, server, .. } = attempt;
    let name = &publication.target.name;
    let attach = attach_all(&publication.staging, &publication.partitions, server);
    let mut tasks = Vec::from_iter(attempt.await_merges());
    if state.affected.is_empty() {
        tasks.push(task("", Action::Announce));
        let change = alter(name, attach).filter(|_| publication.rows > 0).map(Action::Change);
        tasks.extend(change.map(|change| task("There are no old rows, so attach the new ones.", change)));
        tasks.push(task("", Action::Count));
        return tasks;
    }
    // The server folds each guard to a constant before it queues the mask, so that one which fails stops
    // the statement with nothing changed. The mask comes first: it then touches only the older parts.
    let guards: String = [publication.guard(), column_guard(publication)]
        .map(|guard| format!("\n    AND ({guard}) = 0"))
        .concat();
    let removal = remove(attempt, attempt.masks(), &(publication.marked(&publication.scope) + &guards));
    let change = alter(name, [vec![removal], attach].concat()).unwrap_or_default();
    let why = attempt.way().1.unwrap_or_default();
    tasks.extend([
        // A real ATTACH would fail too, but only after the mask before it was queued.
        prepare(
            "Check that staging fits the target, and that a mutation of it can run.",
            alter(name, publication.structure_check()),
        ),
        probe(attempt, attempt.masks()),
        task("", Action::Announce),
        task(format!("Publish in place, because {why}:\n{MEANWHILE}."), Action::Change(change)),
        task("", Action::AwaitDelete),
        task("", Action::Count),
    ]);
    tasks.extend(tidy(attempt));
    tasks
}

/// Keeps masked rows from piling up.
pub fn tidy(attempt: &Attempt) -> Option<Task> {
    let Attempt { publication, state, .. } = attempt;
    if !(attempt.masks_large_partitions() && state.masks_would_pile_up()) {
        return None;
    }
    let apply =
        state.affected.iter().map(|id| format!("APPLY DELETED MASK IN PARTITION ID {}", quote::text(id)));
    let rewrite = Action::Tidy(alter(&publication.target.name, apply.collect())?);
    Some(task("Have the server rewrite the parts without their masked rows, in the background.", rewrite))
}

/// Finds stopped merges, or a missing grant, before the target changes.
pub fn probe(attempt: &Attempt, masks: bool) -> Task {
    let publication = &attempt.publication;
    let nothing = alter(&publication.target.name, vec![remove(attempt, masks, &publication.marked(PROBE))]);
    task("", Action::Probe(nothing.unwrap_or_default()))
}

/// The command that takes rows out of the partitions that hold the scope's.
fn remove(attempt: &Attempt, masks: bool, condition: &str) -> String {
    let verb = super::removal::verb(masks);
    match &attempt.state.affected[..] {
        [only] => format!("{verb} IN PARTITION ID {} WHERE {condition}", quote::text(only)),
        ids => {
            let ids = wrapped(ids.iter().map(|id| quote::text(id)), "    ");
            format!("{verb} WHERE _partition_id IN ({ids})\n    AND {condition}")
        }
    }
}

/// Fails if a column has changed even since the check of the structure. The two lists keep the server
/// from opening other tables.
fn column_guard(Publication { target, staging, .. }: &Publication) -> String {
    let target = &target.name;
    let pair = |name: &TableName| format!("({})", quote::list([&name.database, &name.table]));
    format!(
        "SELECT throwIf(count() != 2 * uniqExact(name, type), 'the columns changed during the copy') FROM system.columns\n      \
         WHERE database IN ({}) AND table IN ({})\n      AND (database, table) IN ({}, {})",
        quote::list([&target.database, &staging.database]),
        quote::list([&target.table, &staging.table]),
        pair(target),
        pair(staging)
    )
}
