//! The one decision of each scope: nothing changed, apply these keys, or copy afresh because of this.

use anyhow::Result;

use super::SyncJob;
use super::follow::{self, Tail};
use super::record::{self, Last};
use crate::commands::bookmarks::SMALL_SCOPE;
use crate::commands::connect::Session;
use crate::commands::planning::Planned;
use crate::parallel;
use crate::plan::copy::CopyPlan;
use crate::plan::options::Route;
use crate::plan::saved::Mark;
use crate::plan::sync::comparison::Comparison;
use crate::plan::sync::keys::Identity;
use crate::plan::sync::patch::{Patch, Setting};
use crate::problem::{Problem, nearest_hint, problem};
use crate::schema::mysql::table::SourceColumn;
use crate::source::mysql::binlog::stamp::{Stamp, Unlogged};
use crate::source::mysql::binlog::watch::Watch;
use crate::source::mysql::binlog::{Binlog, Bookmark, Gap};
use crate::source::mysql::catalog;
use crate::source::mysql::changed::RowKey;
use crate::source::mysql::replica::Replication;
use crate::target::ledger::{History, unix_seconds};

#[derive(Debug, Clone)]
pub enum Decision {
    Unchanged,
    Apply(Box<Patch>),
    /// The keys are known only once the two sides are compared, apart from these of the binlog.
    Compare(Box<Comparison>, Vec<RowKey>),
    Copy(Gap),
}

/// What tells the next round of changes, and so which mark this one saves.
pub enum Trail {
    /// Nothing does: every round is a full copy.
    None,
    Binlog(Box<Tail>),
    /// With the column's name.
    Versions(String),
    /// The source is an Iceberg table.
    Snapshot,
}

impl Trail {
    pub fn name(&self) -> Option<String> {
        match self {
            Self::None => None,
            Self::Snapshot => Some("the snapshot".into()),
            Self::Binlog(..) => Some("the binlog".into()),
            Self::Versions(column) => Some(column.clone()),
        }
    }
}

/// A reason to compare content, although the binlog shows nothing amiss.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Doubt {
    /// The table's times leave room for a change that was not logged.
    Unlogged,
    /// A transaction was logged before the last position, and may have been committed after it.
    LateCommit,
}

pub struct Course {
    /// The scope's plan, with what the binlog adds to its facts.
    pub plan: CopyPlan,
    pub decision: Decision,
    pub trail: Trail,
    /// The run that this round goes on from, if what it left still holds.
    pub last: Option<Last>,
    pub doubt: Option<Doubt>,
}

impl Course {
    /// A full copy unless there is a `last` run to go on from.
    fn new(plan: &CopyPlan, trail: Trail, last: Result<Last, Gap>, decision: Decision) -> Self {
        let decision = last.as_ref().map_or_else(|why| Decision::Copy(why.clone()), |_| decision);
        Self { plan: plan.clone(), decision, trail, last: last.ok(), doubt: None }
    }

    fn always_copy(plan: &CopyPlan, why: Gap) -> Self {
        Self::new(plan, Trail::None, Err(why), Decision::Unchanged)
    }
}

/// A scope before the one pass over the binlog.
enum Pending {
    Decided(Box<Course>),
    Watching(Box<Watching>),
}

struct Watching {
    identity: Identity,
    watch: Watch,
    /// The error says why the watch has no position to start from.
    start: Result<(Last, Bookmark), Gap>,
}

pub struct Decider<'a> {
    pub session: &'a Session,
    pub job: &'a SyncJob,
    pub history: &'a History,
    pub replication: Replication,
}

impl Decider<'_> {
    /// A course for each scope that has a plan.
    pub fn decide(&self, scopes: &[Planned]) -> Result<Vec<Option<Result<Course>>>> {
        let reader = &self.session.reader;
        let plans: Vec<&CopyPlan> = scopes.iter().filter_map(|scope| scope.plan.as_ref().ok()).collect();
        let binlog = Binlog::open(reader, self.replication)?;
        let mut tables: Vec<String> = plans.iter().map(|plan| plan.table.source().name.clone()).collect();
        tables.sort_unstable();
        tables.dedup();
        let usable = binlog.as_ref().ok().filter(|_| !tables.is_empty());
        let (stamps, pending) = parallel::both(
            || usable.map(|binlog| binlog.stamps(&reader.database, Some(&tables))).transpose(),
            || parallel::map(&plans, self.job.copy.jobs, |plan| self.prepare(plan, &binlog)),
        );
        let stamps = stamps?.unwrap_or_default();
        let watching = || {
            pending.iter().filter_map(|pending| match pending {
                Ok(Pending::Watching(watching)) => Some(watching),
                _ => None,
            })
        };
        let watches =
            watching().filter(|scope| scope.start.is_ok()).map(|scope| scope.watch.clone()).collect();
        let mut scanned = (usable.filter(|_| watching().next().is_some()))
            .map(|binlog| binlog.scan(watches).map(|scanned| (binlog, scanned.end, scanned.seen.into_iter())))
            .transpose()?;
        let mut courses = plans.iter().zip(pending).map(|(plan, pending)| match (pending?, &mut scanned) {
            (Pending::Decided(course), _) => Ok(*course),
            (Pending::Watching(_), Some((_, Err(gap), _))) => Ok(Course::always_copy(plan, gap.clone())),
            (Pending::Watching(scope), Some((binlog, Ok(end), seen))) => {
                let Watching { identity, watch, start } = *scope;
                let seen = start.as_ref().ok().and_then(|_| seen.next()).unwrap_or_default();
                let watch = Watch { from: end.clone(), unrelated_xa: seen.xa.unrelated(), ..watch };
                let stamp: Stamp = stamps.get(&watch.table).copied().unwrap_or_default();
                self.by_binlog(plan, Tail { binlog: binlog.clone(), identity, watch, seen, stamp }, start)
            }
            (Pending::Watching(_), None) => unreachable!("a watch needs a binlog"),
        });
        Ok(scopes.iter().map(|scope| scope.plan.as_ref().ok().and_then(|_| courses.next())).collect())
    }

    fn prepare(&self, plan: &CopyPlan, binlog: &Result<Binlog, Problem>) -> Result<Pending> {
        let decided = |course| Ok(Pending::Decided(Box::new(course)));
        let always_copy = |why: Gap| decided(Course::always_copy(plan, why));
        let last = record::last(plan, self.history);
        if self.session.snapshot.is_some() {
            return decided(Course::new(plan, Trail::Snapshot, last, Decision::Unchanged));
        }
        let version = self.version_column(plan)?;
        let identity = match Identity::of(&plan.table)
            .and_then(|identity| follow::reads_only_its_row(plan).map(|()| identity))
        {
            Ok(identity) => identity,
            Err(why) => return always_copy(why),
        };
        match (version, binlog) {
            (Some(_), _) if self.session.reader.tables_only().is_some() => {
                always_copy("comparing versions through one tunnel takes ClickHouse 26.7".into())
            }
            (Some(version), _) => match self.comparison(plan, &identity, Some(version), Vec::new())? {
                Decision::Copy(why) => always_copy(why),
                compare => decided(Course::new(plan, Trail::Versions(version.name.clone()), last, compare)),
            },
            (None, Err(unusable)) => always_copy(format!("{}; {}", unusable.cause, unusable.hint)),
            (None, Ok(binlog)) => {
                let mut watch = match follow::watch(binlog, plan, &identity)? {
                    Ok(watch) => watch,
                    Err(why) => return always_copy(why),
                };
                let start = last.and_then(|last| match last.saved.mark.clone() {
                    Some(Mark::Binlog(bookmark)) => {
                        (watch.from, watch.unrelated_xa) =
                            (bookmark.position.clone(), bookmark.unrelated_xa.clone());
                        Ok((last, bookmark))
                    }
                    Some(Mark::Version(_)) => Err("the last round found its changes another way".into()),
                    None => Err("the last copy of these rows saved no position".into()),
                });
                Ok(Pending::Watching(Box::new(Watching { identity, watch, start })))
            }
        }
    }

    fn comparison(
        &self,
        plan: &CopyPlan,
        identity: &Identity,
        version: Option<&SourceColumn>,
        logged: Vec<RowKey>,
    ) -> Result<Decision> {
        let cascaded = catalog::cascaded_columns(&self.session.reader, plan.table.source())?;
        let comparison = Comparison::new(plan, identity, version, &cascaded, self.session.servers());
        Ok(comparison
            .map_or_else(Decision::Copy, |comparison| Decision::Compare(Box::new(comparison), logged)))
    }

    /// Under `--all`, a table without the flag's column goes by the binlog.
    fn version_column<'p>(&self, plan: &'p CopyPlan) -> Result<Option<&'p SourceColumn>> {
        let (table, source) = (&plan.table.inspected, plan.table.source());
        let has = |name: &&String| self.job.copy.selection.tables.is_some() || source.column(name).is_some();
        let Some(name) =
            self.job.version_column.as_ref().filter(has).or(table.options.version_column.as_ref())
        else {
            return Ok(None);
        };
        match source.column(name) {
            Some(column) if column.kind.is_calendar() || column.kind.integer().is_some() => Ok(Some(column)),
            Some(column) => Err(problem(
                format!("{}.{name} is {}, which cannot be a version column", source.name, column.kind),
                "choose an integer, DATETIME or TIMESTAMP column that every update changes",
            )),
            None => Err(problem(
                format!("{} has no version column `{name}` in MySQL", source.name),
                nearest_hint(name, source.columns.iter().map(|column| column.name.as_str())),
            )),
        }
    }

    fn by_binlog(&self, plan: &CopyPlan, tail: Tail, start: Result<(Last, Bookmark), Gap>) -> Result<Course> {
        let (last, bookmark) = match start {
            Ok(start) => start,
            Err(why) => {
                return Ok(Course::new(plan, Trail::Binlog(Box::new(tail)), Err(why), Decision::Unchanged));
            }
        };
        let (Tail { identity, seen, stamp, .. }, mut plan) = (&tail, plan.clone());
        plan.facts.logged_removals = if seen.cascades { u64::MAX } else { seen.removals };
        let unlogged = stamp.since(&bookmark.stamp, seen.has_rows || seen.cascades, seen.has_rebuild);
        let keys = || follow::exported(&self.session.reader, identity, seen.keys.keys().cloned().collect());
        let decision = match (seen.gap.as_ref().or(seen.overflow.as_ref()), &unlogged) {
            (Some(why), _) | (None, Unlogged::Surely(why)) => Decision::Copy(why.clone()),
            // The binlog does not hold the rows that a cascade changes.
            _ if seen.cascades => self.comparison(&plan, identity, None, keys()?)?,
            _ if seen.keys.is_empty() => Decision::Unchanged,
            _ => {
                let keys = keys()?;
                match Patch::new(
                    &plan,
                    identity,
                    &keys,
                    &identity.rows(&keys),
                    setting(self.session, self.job),
                ) {
                    Ok(mut patch) => {
                        patch.replaces = seen.replaces;
                        Decision::Apply(Box::new(patch))
                    }
                    Err(why) => Decision::Copy(why),
                }
            }
        };
        let doubt = match unlogged {
            _ if seen.xa.committed_unseen || !bookmark.awaited => Some(Doubt::LateCommit),
            Unlogged::Maybe if plan.facts.old_rows <= SMALL_SCOPE => Some(Doubt::Unlogged),
            _ => None,
        };
        Ok(Course { plan, decision, trail: Trail::Binlog(Box::new(tail)), last: Some(last), doubt })
    }
}

pub fn setting<'a>(session: &'a Session, job: &SyncJob) -> Setting<'a> {
    let may_stream = session.reader.direct().is_some() && job.copy.route != Some(Route::Server);
    Setting { servers: session.servers(), may_stream, now: unix_seconds() }
}
