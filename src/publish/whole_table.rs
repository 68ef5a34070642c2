//! The scope is the whole table: staging takes the target's name. Readers see the old rows, then the new.

use super::handover::{self, Handover};
use super::{Action, Attempt, Task, Way, prepare, task};

pub const GRANTS: [&str; 4] = ["SELECT", "INSERT", "CREATE TABLE", "DROP TABLE"];

pub fn handover(attempt: &Attempt) -> Handover {
    let Attempt { publication, state, .. } = attempt;
    let can_clone = publication.way == Way::Exchange
        && !publication.recreates
        && state.is_atomic
        && handover::unlike_its_clone(&publication.target).is_none();
    let before = state.footprint.clone().filter(|_| can_clone);
    Handover::new(attempt, &publication.staging, state.staging_uuid.clone(), before)
}

pub fn tasks(attempt: &Attempt) -> Vec<Task> {
    let handover = handover(attempt);
    let (target, staging) = (attempt.publication.target.name.sql(), attempt.publication.staging.sql());
    let change = match attempt.publication.way {
        Way::Rename => {
            task("The table appears whole.", Action::Change(format!("RENAME TABLE {staging} TO {target}")))
        }
        _ => handover.exchange(),
    };
    let mut tasks = vec![task("", Action::Announce), change];
    if handover.record.before.is_some() {
        tasks.insert(
            0,
            prepare(
                "Clone the target, to tell later what others write to it meanwhile.",
                handover.clone_target(attempt),
            ),
        );
        tasks.push(handover.retire());
    }
    tasks
}
