//! Publishing into a Distributed table: each shard publishes its own rows, side by side.
//!
//! All get ready first, and none changes its table until all are. So a refusal leaves all the old rows,
//! and the changes follow one another within moments.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex};

use anyhow::{Result, anyhow};

use super::books::Books;
use super::failure::{Changes, Left};
use super::publishing::{Published, Publisher};
use super::recover::{self, Leftover};
use crate::plan::sharding::{self, PART};
use crate::plan::work_tables::{
    BASE, STAGING, WorkTablePrefix, alter, attach_all, create_as, drop_tables, fingerprint, plain_engine,
};
use crate::problem::is_lost;
use crate::publish::{Publication, Way};
use crate::target::Target;
use crate::target::lock::Lock;
use crate::target::shards::Shard;
use crate::target::state::contents_of;
use crate::{cancel, parallel, retry};

/// The publication into one shard's local table, before its rows are counted.
pub fn on_shard(whole: &Publication, shard: &Shard) -> Publication {
    // A shared shadow is on all nodes, so each shard's must have a name of its own.
    let of_shard = WorkTablePrefix {
        run: shard.run.run.clone(),
        ..whole.prefix.apart(&format!("shard {}", shard.number))
    };
    let prefix = WorkTablePrefix { table: fingerprint(&shard.table.name.sql()), ..of_shard };
    Publication { target: shard.table.clone(), staging: prefix.name(STAGING), prefix, ..whole.clone() }
}

/// Where the shards wait for each other.
struct Start {
    state: Mutex<Readiness>,
    changed: Condvar,
}

struct Readiness {
    awaited: usize,
    is_called_off: bool,
}

impl Start {
    /// The last to arrive runs `signal`.
    fn wait(&self, signal: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if state.awaited == 1 && !state.is_called_off {
            signal()?;
        }
        state.awaited = state.awaited.saturating_sub(1);
        self.changed.notify_all();
        let state =
            self.changed.wait_while(state, |state| state.awaited > 0 && !state.is_called_off).unwrap();
        if state.is_called_off { Err(anyhow!(CalledOff)) } else { Ok(()) }
    }

    fn call_off(&self) {
        let mut state = self.state.lock().unwrap();
        state.is_called_off |= state.awaited > 0;
        self.changed.notify_all();
    }
}

#[derive(Debug)]
struct CalledOff;

impl std::fmt::Display for CalledOff {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another shard is not ready")
    }
}

pub fn publish(run: &Target, changes: &Changes, whole: &Publication, books: Books) -> Result<Published> {
    let shards = run.staging_shards(&whole.target);
    let publishing: Vec<&Shard> = shards.iter().filter(|shard| shard.publishes).collect();
    let start = Start {
        state: Mutex::new(Readiness { awaited: publishing.len(), is_called_off: false }),
        changed: Condvar::new(),
    };
    let results = parallel::map(&publishing, publishing.len(), |shard| {
        // A shard that tries again does not arrive again.
        let has_started = AtomicBool::new(false);
        let announce = |way: Way| match has_started.load(Ordering::Relaxed) {
            true => Ok(()),
            false => {
                start.wait(|| (books.announce)(way)).inspect(|()| has_started.store(true, Ordering::Relaxed))
            }
        };
        let mut books = books;
        books.announce = &announce;
        publish_on(run, changes, whole, shard, books).inspect_err(|_| start.call_off())
    });
    let left = if start.state.lock().unwrap().is_called_off { Left::OldRows } else { Left::Doubt };
    let (published, failed): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    if let Some(error) =
        failed.into_iter().filter_map(Result::err).min_by_key(|error| error.is::<CalledOff>())
    {
        return Err(left.after(error));
    }
    let worst = published.into_iter().flatten().max_by_key(|published| published.in_place_because.is_some());
    Ok(Published {
        uuid: whole.target.uuid.clone(),
        ..worst.ok_or_else(|| anyhow!("{} has no shard", whole.target.name))?
    })
}

fn publish_on(
    run: &Target,
    changes: &Changes,
    whole: &Publication,
    shard: &Shard,
    books: Books,
) -> Result<Published> {
    let (server, local, part) =
        (&shard.run.clickhouse, on_shard(whole, shard), sharding::part_of(&whole.staging));
    let _turn = Lock::turn(&shard.run, &shard.table.name)?;
    clear_dead_runs(run, changes, whole, shard)?;
    let (rows, partitions) = contents_of(server, &part)?;
    let local = Publication { rows, partitions, ..local };
    // The publisher renames its staging, and adds to it. The part must stay as it is, for a repair.
    let (staging, drop) = (local.staging.clone(), drop_tables([&local.staging]));
    let create = create_as(&staging.sql(), &shard.table.name, Some(&plain_engine(&shard.table)), "");
    let link = alter(&staging, attach_all(&part, &local.partitions, &server.server));
    let statements: Vec<String> = [drop.clone(), create].into_iter().chain(link).collect();
    let published = retry::when_lost(|| server.send_each(&statements))
        .and_then(|()| Publisher::new(&shard.run, changes, local, books)?.publish());
    if !published.as_ref().is_err_and(is_lost) {
        cancel::shielded(|| server.execute(&drop))?;
    }
    published
}

/// Recovery looks only at the server in the URL. Dropping a dead run's tables also keeps its late statements from acting.
fn clear_dead_runs(run: &Target, changes: &Changes, whole: &Publication, shard: &Shard) -> Result<()> {
    let local = fingerprint(&shard.table.name.sql());
    let mut dead = recover::working_tables(&shard.run)?;
    dead.retain(|table| {
        [&local, &whole.prefix.table].contains(&&table.prefix.table) && table.prefix.run != run.run
    });
    recover::keep_dead(run, &mut dead)?;
    recover::keep_dead(&shard.run, &mut dead)?;
    if dead.iter().any(|table| table.role.starts_with(BASE)) {
        recover::handovers(&shard.run, changes, &shard.table.name)?;
    }
    // The staging of other tenants may yet be needed for their repair.
    let is_needed = |table: &Leftover| {
        let is_part = table.role == format!("{PART}{STAGING}")
            || (table.prefix.table != local && !table.role.starts_with(PART));
        is_part
            && table.age <= recover::KEPT_FOR_OTHERS
            && (table.prefix == whole.prefix || !whole.prefix.covers(&table.prefix))
    };
    dead.retain(|table| !is_needed(table));
    recover::drop_leftovers(&shard.run.clickhouse, &Vec::from_iter(&dead))
}
