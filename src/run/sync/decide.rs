//! The one decision of each scope: nothing changed, apply these keys, or copy afresh because of this.

use std::collections::HashMap;

use anyhow::Result;

use super::follow::{self, Tail};
use super::{SyncJob, record};
use crate::clickhouse::schema::TableName;
use crate::mysql::binlog::watch::{Seen, Watch};
use crate::mysql::binlog::{Binlog, Gap};
use crate::mysql::replica::Replication;
use crate::mysql::schema::SourceColumn;
use crate::parallel;
use crate::plan::copy::CopyPlan;
use crate::plan::options::Route;
use crate::plan::sync::keys::Identity;
use crate::plan::sync::patch::{Patch, Setting};
use crate::plan::sync::saved::{Mark, Saved, Tick};
use crate::plan::sync::versions::Comparison;
use crate::problem::{Problem, nearest_hint, problem};
use crate::run::ledger::{History, unix_seconds};
use crate::run::planning::Planned;
use crate::run::session::Session;

#[derive(Debug, Clone)]
pub enum Decision {
    Unchanged,
    Apply(Box<Patch>),
    /// The keys are known only once the versions are compared.
    Compare(Box<Comparison>, Tick),
    Copy(Gap),
}

/// What tells the next round of changes, and so which mark this one saves.
pub enum Trail {
    /// Nothing does: every round is a full copy.
    None,
    Binlog(Binlog, Box<Tail>),
    Versions(Box<Comparison>),
    /// The source is an Iceberg table.
    Snapshot,
}

impl Trail {
    pub fn name(&self) -> Option<String> {
        match self {
            Self::None => None,
            Self::Snapshot => Some("the snapshot".into()),
            Self::Binlog(..) => Some("the binlog".into()),
            Self::Versions(comparison) => Some(comparison.column().name.clone()),
        }
    }
}

pub struct Course {
    pub decision: Decision,
    pub trail: Trail,
    /// The last round's position, if it still holds.
    pub saved: Option<Saved>,
}

impl Course {
    fn always_copy(why: Gap) -> Self {
        Self { decision: Decision::Copy(why), trail: Trail::None, saved: None }
    }
}

/// A scope before the one pass over the binlog.
enum Pending {
    Decided(Course),
    /// The error says why the watch has no position to start from.
    Watching {
        identity: Identity,
        watch: Box<Watch>,
        saved: Result<Saved, Gap>,
    },
}

pub struct Decider<'a> {
    pub session: &'a Session,
    pub job: &'a SyncJob,
    pub history: &'a History,
    pub replication: Replication,
}

const OTHER_WAY: &str = "the last round found its changes another way";

impl Decider<'_> {
    /// A course for each scope that has a plan.
    pub fn decide(&self, scopes: &[Planned]) -> Result<Vec<Option<Result<Course>>>> {
        let plans: Vec<&CopyPlan> = scopes.iter().filter_map(|scope| scope.plan.as_ref().ok()).collect();
        let (binlog, uuids) = parallel::both(
            || Binlog::open(&self.session.reader, self.replication),
            || record::target_uuids(self.session, &plans),
        );
        let (binlog, uuids) = (binlog?, uuids?);
        let pending = parallel::map(&plans, self.job.copy.jobs, |plan| self.prepare(plan, &binlog, &uuids));
        let watching = || {
            pending.iter().filter_map(|pending| match pending {
                Ok(Pending::Watching { watch, saved, .. }) => Some((watch, saved)),
                _ => None,
            })
        };
        let watches =
            watching().filter(|(_, saved)| saved.is_ok()).map(|(watch, _)| (**watch).clone()).collect();
        let binlog = binlog.ok().filter(|_| watching().next().is_some());
        let mut scanned = binlog
            .map(|binlog| binlog.scan(watches).map(|scanned| (binlog, scanned.end, scanned.seen.into_iter())))
            .transpose()?;
        let mut courses = plans.iter().zip(pending).map(|(plan, pending)| match (pending?, &mut scanned) {
            (Pending::Decided(course), _) => Ok(course),
            (Pending::Watching { .. }, Some((_, Err(gap), _))) => Ok(Course::always_copy(gap.clone())),
            (Pending::Watching { identity, watch, saved }, Some((binlog, Ok(end), seen))) => {
                let seen = match &saved {
                    Ok(_) => seen.next().unwrap_or_default(),
                    Err(gap) => Seen { gap: Some(gap.clone()), ..Seen::default() },
                };
                let (decision, tail) =
                    self.by_binlog(plan, &identity, Watch { from: end.clone(), ..*watch }, seen)?;
                Ok(Course {
                    decision,
                    trail: Trail::Binlog(binlog.clone(), Box::new(tail)),
                    saved: saved.ok(),
                })
            }
            (Pending::Watching { .. }, None) => unreachable!("a watch needs a binlog"),
        });
        Ok(scopes.iter().map(|scope| scope.plan.as_ref().ok().and_then(|_| courses.next())).collect())
    }

    fn prepare(
        &self,
        plan: &CopyPlan,
        binlog: &Result<Binlog, Problem>,
        uuids: &HashMap<TableName, String>,
    ) -> Result<Pending> {
        let always_copy = |why: Gap| Ok(Pending::Decided(Course::always_copy(why)));
        let saved = record::saved(plan, self.history, uuids.get(&plan.table.target.name));
        if self.session.snapshot.is_some() {
            let decision =
                saved.as_ref().map_or_else(|why| Decision::Copy(why.clone()), |_| Decision::Unchanged);
            return Ok(Pending::Decided(Course { decision, trail: Trail::Snapshot, saved: saved.ok() }));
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
            (Some(version), _) => match Comparison::new(plan, &identity, version, self.session.servers()) {
                Ok(comparison) => Ok(Pending::Decided(by_version(Box::new(comparison), saved))),
                Err(why) => always_copy(why),
            },
            (None, Err(unusable)) => always_copy(format!("{}; {}", unusable.cause, unusable.hint)),
            (None, Ok(binlog)) => {
                let mut watch = match follow::watch(binlog, plan, &identity)? {
                    Ok(watch) => Box::new(watch),
                    Err(why) => return always_copy(why),
                };
                let saved = saved.and_then(|saved| match &saved.mark {
                    Mark::Binlog(position) => {
                        watch.from = position.clone();
                        Ok(saved)
                    }
                    _ => Err(OTHER_WAY.into()),
                });
                Ok(Pending::Watching { identity, watch, saved })
            }
        }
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

    fn by_binlog(
        &self,
        plan: &CopyPlan,
        identity: &Identity,
        watch: Watch,
        seen: Seen,
    ) -> Result<(Decision, Tail)> {
        let reader = &self.session.reader;
        let tail = Tail { watch, last_rows: follow::rows_of(reader, plan, identity, seen.latest.into())? };
        let decision = match seen.gap {
            Some(why) => Decision::Copy(why),
            None if seen.keys.is_empty() => Decision::Unchanged,
            None => {
                let keys = follow::exported(reader, identity, seen.keys.into_iter().collect())?;
                Patch::new(plan, identity, &keys, &identity.rows(&keys), setting(self.session, self.job))
                    .map_or_else(Decision::Copy, |mut patch| {
                        patch.replaces = seen.replaces;
                        Decision::Apply(Box::new(patch))
                    })
            }
        };
        Ok((decision, tail))
    }
}

fn by_version(comparison: Box<Comparison>, saved: Result<Saved, Gap>) -> Course {
    let decision = match saved.as_ref().map(|saved| &saved.mark) {
        Ok(Mark::Version(tick)) if tick.column == comparison.column().name => {
            Decision::Compare(comparison.clone(), tick.clone())
        }
        Ok(_) => Decision::Copy(OTHER_WAY.into()),
        Err(why) => Decision::Copy(why.clone()),
    };
    Course { decision, trail: Trail::Versions(comparison), saved: saved.ok() }
}

pub fn setting<'a>(session: &'a Session, job: &SyncJob) -> Setting<'a> {
    let may_stream = session.reader.direct().is_some() && job.copy.route != Some(Route::Server);
    Setting { servers: session.servers(), may_stream, now: unix_seconds() }
}
