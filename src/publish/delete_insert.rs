//! Delete, then insert: for a target that lives on several servers, or whose views are to get the rows.

use super::{Action, Attempt, Publication, Task, in_place, task};
use crate::schema::clickhouse::quote;

pub const MEANWHILE: &str = "readers see the rows missing meanwhile, and after a crash until the rerun";

pub fn tasks(attempt: &Attempt) -> Vec<Task> {
    let Attempt { publication, state, .. } = attempt;
    let (target, announce, count) =
        (&publication.target, task("", Action::Announce), task("", Action::Count));
    // The views have the rows that have arrived, and must not get them twice.
    if attempt.is_deleted && !target.views.is_empty() {
        return vec![announce, task("", Action::Change(insert_missing(publication))), count];
    }
    let probes = !target.is_clustered() && state.old_rows > 0;
    // A replica may not have fetched every part yet, so its count proves nothing.
    let deletes = state.old_rows > 0 || target.storage().is_replicated();
    let mut tasks = Vec::from_iter(probes.then(|| in_place::probe(attempt, false)));
    tasks.push(announce);
    tasks.extend(
        deletes.then(|| task(format!("Delete, then insert: {MEANWHILE}."), Action::DeleteEverywhere)),
    );
    tasks.extend([task("", Action::NoteDeleted), task("", Action::Change(publication.insert())), count]);
    tasks
}

/// Shards do not have our staging table. One that we reach ourselves checks instead that our
/// statement `sign_of_life` still runs there.
pub fn delete(publication: &Publication, sign_of_life: Option<&str>) -> String {
    let alive = |id: &str| {
        let id = quote::text(id);
        format!(
            "SELECT throwIf(count() = 0, 'this run has gone') FROM system.processes WHERE query_id = {id}"
        )
    };
    let (table, guard) = match (&publication.target.shards, sign_of_life) {
        (None, _) => (publication.target.name.sql(), Some(publication.guard())),
        (Some(shards), Some(id)) => (shards.local.sql(), Some(alive(id))),
        (Some(shards), None) => {
            (format!("{} ON CLUSTER {}", shards.local.sql(), quote::name(&shards.cluster)), None)
        }
    };
    let guard = guard.map(|guard| format!("\n    AND ({guard}) = 0")).unwrap_or_default();
    format!("ALTER TABLE {table} DELETE WHERE {}{guard}", publication.marked(&publication.scope))
}

/// Inserts those of staging's rows that the target lacks.
pub fn insert_missing(publication: &Publication) -> String {
    let (columns, target) = (publication.target.carried_names(), publication.target.name.sql());
    format!("{} EXCEPT SELECT {columns} FROM {target} WHERE {}", publication.insert(), publication.scope)
}
