//! The swap of a Replicated table. Its name must keep its path in Keeper, so tables are not exchanged. Instead
//! the partitions that hold the scope are put together anew in a *shadow*, and replace those of the target.
//!
//! A replacement keeps no old table from which a late write could be carried over. So this way is only for a table
//! whose rows are all ours, the statement itself checks that nobody has written, and block numbers are checked after it.

use std::collections::BTreeSet;

use super::{Action, Attempt, Publication, Task, in_place, prepare, removal, swap, task};
use crate::plan::work_tables::{SHARED, alter, attach, attach_all, create_as, drop_tables, unmerged_engine};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName};

/// Why the old rows must be deleted and the new inserted, if they must.
pub fn obstacle(Attempt { publication, state, server, swap_failed, .. }: &Attempt) -> Option<String> {
    // A dry run has not created the table.
    let is_unlisted = server.is_cloud || (publication.recreates && !publication.preparation.is_empty());
    let seen = state
        .replication
        .as_ref()
        .filter(|seen| seen.writes.is_some() && (seen.ours.is_some() || is_unlisted));
    let Some((seen, footprint)) = seen.zip(state.footprint.as_ref()) else {
        return Some(swap::LACKS_A_GRANT.into());
    };
    let found = [
        (
            !seen.holds_only_ours,
            "the table has rows that clickferry did not put there, whose writer a swap could rob of an insert",
        ),
        (footprint.unfinished > 0, "someone else is mutating it"),
    ];
    swap_failed.clone().or(found.into_iter().find_map(|(holds, why)| holds.then(|| why.into())))
}

/// The partitions that get new contents.
fn rebuilt(Attempt { publication, state, .. }: &Attempt) -> Vec<String> {
    let all = BTreeSet::from_iter(publication.partitions.iter().chain(&state.affected));
    all.into_iter().filter(|id| state.emptied.binary_search(id).is_err()).cloned().collect()
}

/// The cluster on which the shadow is made, if its partitions are too large to be fetched whole. Each replica then
/// links and masks its own parts, and fetches only the new rows. The flag says whether it has several shards.
pub fn shared_on(attempt: &Attempt) -> Option<&(String, bool)> {
    let (ids, target) = (rebuilt(attempt), &attempt.publication.target);
    let rows: u64 = attempt
        .state
        .partitions
        .iter()
        .filter(|partition| ids.binary_search(&partition.id).is_ok())
        .map(|partition| partition.rows)
        .sum();
    let is_large = removal::is_large(rows, rows * target.row_bytes());
    attempt.state.replication.as_ref()?.cluster.as_ref().filter(|_| attempt.may_share && is_large)
}

pub fn shadow(attempt: &Attempt) -> TableName {
    let role = if shared_on(attempt).is_some() { SHARED } else { "shadow" };
    attempt.publication.prefix.name(&format!("{role}{}", attempt.number))
}

/// The first statement drops our own server's, after which no late replacement finds it.
pub fn drop_shadow(attempt: &Attempt) -> Vec<String> {
    let (shadow, cluster) = (shadow(attempt), shared_on(attempt));
    let here =
        drop_tables([&shadow]) + if attempt.server.drops_at_once || cluster.is_some() { " SYNC" } else { "" };
    [here].into_iter().chain(cluster.map(|(cluster, _)| drop_shared(&shadow, cluster))).collect()
}

pub fn drop_shared(shadow: &TableName, cluster: &str) -> String {
    format!("DROP TABLE IF EXISTS {} ON CLUSTER {} SYNC", shadow.sql(), quote::name(cluster))
}

/// Unlike an ATTACH, this never passes over a part for being like an earlier one.
fn replace<'a>(ids: impl IntoIterator<Item = &'a String>, from: &TableName) -> Vec<String> {
    ids.into_iter()
        .map(|id| format!("REPLACE PARTITION ID {} FROM {}", quote::text(id), from.sql()))
        .collect()
}

fn create_shadow(attempt: &Attempt, shadow: &TableName) -> Action {
    let (target, engine) = (&attempt.publication.target, unmerged_engine(&attempt.publication.target));
    let Some((cluster, has_shards)) = shared_on(attempt) else {
        return Action::Prepare(vec![vec![create_as(&shadow.sql(), &target.name, Some(&engine), "")]]);
    };
    let path = if *has_shards { "/clickferry/shadows/{uuid}/{shard}" } else { "/clickferry/shadows/{uuid}" };
    let named = format!("{} ON CLUSTER {}", shadow.sql(), quote::name(cluster));
    // The work database that we make ourselves is only on the servers that runs have gone through.
    let database = shadow.database.starts_with(OWN_PREFIX).then(|| {
        format!(
            "CREATE DATABASE IF NOT EXISTS {} ON CLUSTER {} ENGINE = Atomic",
            quote::name(&shadow.database),
            quote::name(cluster)
        )
    });
    let table = create_as(&named, &target.name, Some(&engine.replicated(&[path, "{server_uuid}"])), cluster);
    Action::Share(database.into_iter().chain([table]).collect())
}

pub fn tasks(attempt: &Attempt) -> Vec<Task> {
    let Attempt { publication, state, server, .. } = attempt;
    let (target, shadow, rebuilt) = (&publication.target.name, shadow(attempt), rebuilt(attempt));
    let (Some(writes), false) = (
        state.replication.as_ref().and_then(|seen| seen.writes.as_ref()),
        rebuilt.is_empty() && state.emptied.is_empty(),
    ) else {
        return vec![task("", Action::Announce)];
    };
    let held = rebuilt
        .iter()
        .filter(|id| state.partitions.iter().any(|partition| partition.id == **id && partition.rows > 0));
    let (edited, spared): (Vec<_>, Vec<_>) = held.partition(|id| state.affected.binary_search(id).is_ok());
    let is_shared = shared_on(attempt).is_some();
    let is_replicated = is_shared || server.is_cloud;

    let mut tasks = Vec::from_iter(attempt.await_merges());
    tasks.push(task(
        "Clone the partitions that change. Their parts are linked, and no data is copied.",
        create_shadow(attempt, &shadow),
    ));
    if let Some(link) = alter(&shadow, replace(edited, target)) {
        // A Replicated table lists a mutation only after a moment, so the statement itself waits for it.
        let waits = if is_replicated { "\n  SETTINGS mutations_sync = 1" } else { "" };
        let edit = format!("ALTER TABLE {}\n  {}{waits}", shadow.sql(), swap::edit_command(attempt));
        tasks.extend([prepare("", [link]), task(swap::TAKE_OUT, Action::Edit(shadow.clone(), edit))]);
        tasks.extend((!attempt.masks_large_partitions()).then(|| task("", Action::DropEmptyParts)));
    }
    tasks.extend([
        prepare(
            "Add the new rows, and count.",
            alter(&shadow, replace(spared, target)).into_iter().chain(add_staging(
                attempt,
                &shadow,
                is_replicated,
            )),
        ),
        task("", Action::Verify(verification(attempt, &shadow, &rebuilt))),
    ]);
    tasks.extend(is_shared.then(|| task("", Action::AwaitShadows)));

    // A DROP names no shadow, so where there is nothing else, a command that does must keep it from acting late.
    let replaced =
        if rebuilt.is_empty() { attach(&shadow, &["none".into()]) } else { replace(&rebuilt, &shadow) };
    let dropped = state.emptied.iter().map(|id| format!("DROP PARTITION ID {}", quote::text(id)));
    let commands: Vec<String> = replaced.into_iter().chain(dropped).collect();
    let (count, unwritten) = (commands.len() as u64, writes.are_all(target));
    let change = attempt.only_if(Some(&unwritten), alter(target, commands).unwrap_or_default());
    tasks.extend([
        task("", Action::Announce),
        task("", Action::ConfirmNoWrite(format!("SELECT {unwritten}"))),
        task(
            "Publish: on each replica, readers see a partition's old rows, then its new ones.\nIf someone else has written to the target by now, delete and insert instead.",
            Action::Change(change),
        ),
        task("", Action::CheckBlocks(rebuilt, count)),
        task("", Action::CountAndDropShadow),
    ]);
    tasks.extend(in_place::tidy(attempt));
    tasks
}

/// A Replicated shadow passes over a part that is like one it was given before, as that of an unchanged tenant is.
/// So the rows are copied, unless they are many and no count has shown such a loss yet.
fn add_staging(
    Attempt { publication, server, number, .. }: &Attempt,
    shadow: &TableName,
    is_replicated: bool,
) -> Option<String> {
    let Publication { target, staging, partitions, rows, .. } = publication;
    match is_replicated && (*number > 0 || !removal::is_large(*rows, rows * target.row_bytes())) {
        true => Some(target.carry(shadow, &target.carried_names(), &staging.sql())),
        false => alter(shadow, attach_all(staging, partitions, server)),
    }
}

fn verification(attempt: &Attempt, shadow: &TableName, rebuilt: &[String]) -> String {
    let Publication { target, scope, rows, .. } = &attempt.publication;
    let ids = quote::list(rebuilt.iter().chain(&attempt.state.emptied));
    let (all, before) = (
        format!("SELECT count() FROM {}", shadow.sql()),
        format!("SELECT count() FROM {} WHERE _partition_id IN ({ids})", target.name.sql()),
    );
    match target.may_shrink() {
        // The target's merges may have removed rows since the clone.
        true => format!(
            "SELECT ({all} WHERE {scope}) = {rows} AND ({all}) + ({before} AND {scope}) >= ({before}) + {rows}"
        ),
        false => format!("SELECT ({all}) + {} = ({before}) + {rows}", attempt.state.old_rows),
    }
}
