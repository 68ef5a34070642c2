//! Delete, then insert: for a target whose views are to get the rows, a Replicated one that others write
//! to, or a Distributed one whose shards cannot publish by themselves.

use super::{Action, Attempt, Publication, Task, in_place, task};
use crate::schema::clickhouse::quote;

pub const MEANWHILE: &str = "readers see the rows missing meanwhile, and after a crash until the rerun";

/// How a delete reaches the shards of a Distributed table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// We send it to each of `shard_urls`.
    Directly,
    OnCluster,
    /// A Replicated database sends it on.
    ByDatabase,
}

pub fn tasks(attempt: &Attempt) -> Vec<Task> {
    let Attempt { publication, state, .. } = attempt;
    let (target, announce, count) =
        (&publication.target, task("", Action::Announce), task("", Action::Count));
    // The views have the rows that have arrived, and must not get them twice.
    if attempt.is_deleted && !target.views.is_empty() {
        return vec![announce, task("", Action::Change(insert_missing(publication))), count];
    }
    let probes = target.shards.is_none() && state.old_rows > 0;
    // A count proves nothing on a replica that may not have fetched every part yet.
    let is_current = state.replication.as_ref().is_some_and(|seen| seen.ours.is_some());
    let deletes = state.old_rows > 0 || (target.is_clustered() && !is_current);
    let because = attempt.way().1.map(|why| format!(", because {why}:\n")).unwrap_or(": ".into());
    let mut tasks = Vec::from_iter(probes.then(|| in_place::probe(attempt, false)));
    tasks.push(announce);
    tasks.extend(
        deletes.then(|| task(format!("Delete, then insert{because}{MEANWHILE}."), Action::DeleteEverywhere)),
    );
    let alive = if target.is_clustered() {
        format!("\n  WHERE ({}) = 0", attempt.sign_of_life)
    } else {
        String::new()
    };
    tasks.extend([
        task("", Action::NoteDeleted),
        task("", Action::Change(publication.insert() + &alive)),
        count,
    ]);
    tasks
}

/// Other servers have no staging table to check. One that we reach ourselves checks that we still hold a lock there.
pub fn delete(Attempt { publication, reach, sign_of_life, .. }: &Attempt) -> String {
    let target = &publication.target;
    let (table, guards) = match (&target.shards, reach) {
        (None, _) if target.is_clustered() => {
            (target.name.sql(), vec![publication.guard(), sign_of_life.clone()])
        }
        (None, _) => (target.name.sql(), vec![publication.guard()]),
        (Some(shards), Reach::Directly) => (shards.local.sql(), vec![sign_of_life.clone()]),
        (Some(shards), Reach::OnCluster) => {
            (format!("{} ON CLUSTER {}", shards.local.sql(), quote::name(&shards.cluster)), Vec::new())
        }
        (Some(shards), Reach::ByDatabase) => (shards.local.sql(), Vec::new()),
    };
    let guards: String = guards.iter().map(|guard| format!("\n    AND ({guard}) = 0")).collect();
    format!("ALTER TABLE {table} DELETE WHERE {}{guards}", publication.marked(&publication.scope))
}

/// Inserts those of staging's rows that the target lacks.
pub fn insert_missing(publication: &Publication) -> String {
    let (columns, target) = (publication.target.carried_names(), publication.target.name.sql());
    format!("{} EXCEPT SELECT {columns} FROM {target} WHERE {}", publication.insert(), publication.scope)
}
