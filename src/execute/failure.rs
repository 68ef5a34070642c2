//! Which tenants a failure is about, and what it has left in the target.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Mutex;

use anyhow::Result;

use crate::cancel::{self, Interrupted};
use crate::plan::copy::{CopyPlan, Failed, Share};
use crate::problem::{Problem, ProblemKind, hint_of, kind_of, problem, server_code};
use crate::schema::clickhouse::table::TableName;

/// Some tenants of a scope are refused, each for its own reason. The others may be fine.
#[derive(Debug)]
pub struct RefusedTenants(pub Vec<(Option<String>, Problem)>);

impl RefusedTenants {
    /// Fails if any share has a problem.
    pub fn among<'s>(verdicts: impl IntoIterator<Item = (&'s Share, Result<(), Problem>)>) -> Result<()> {
        let refused = |(share, verdict): (&Share, Result<(), Problem>)| {
            Some((share.tenant().map(Into::into), verdict.err()?))
        };
        let refused: Vec<_> = verdicts.into_iter().filter_map(refused).collect();
        if refused.is_empty() { Ok(()) } else { Err(Self(refused).into()) }
    }
}

impl fmt::Display for RefusedTenants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().take(1).try_for_each(|(_, problem)| problem.fmt(f))
    }
}

impl std::error::Error for RefusedTenants {}

/// Makes `attempt` on the plan's shares together, and again without those that turn out to be at fault.
pub fn isolating<T>(
    plan: CopyPlan,
    attempt: impl Fn(&CopyPlan) -> Result<T>,
) -> (Vec<T>, Vec<(CopyPlan, anyhow::Error)>) {
    let (mut open, mut done, mut failed) = (vec![plan], Vec::new(), Vec::new());
    while let Some(plan) = open.pop() {
        let error = match cancel::check().and_then(|()| attempt(&plan)) {
            Ok(result) => {
                done.push(result);
                continue;
            }
            Err(error) => error,
        };
        if let Some(RefusedTenants(refused)) = error.downcast_ref() {
            let refused: HashMap<Option<&str>, &Problem> =
                refused.iter().map(|(tenant, why)| (tenant.as_deref(), why)).collect();
            let alone = |share: &Share| {
                Some((plan.with_shares(vec![share.clone()]), (*refused.get(&share.tenant())?).clone().into()))
            };
            failed.extend(plan.shares.iter().filter_map(alone));
            open.extend(plan.only(|share| !refused.contains_key(&share.tenant())));
        } else if plan.shares.len() > 1 && is_about_rows(&error) {
            open.extend(
                plan.shares
                    .chunks(plan.shares.len().div_ceil(2))
                    .rev()
                    .map(|half| plan.with_shares(half.into())),
            );
        } else {
            failed.push((plan, error));
        }
    }
    (done, failed)
}

fn is_about_rows(error: &anyhow::Error) -> bool {
    const VIOLATED_CONSTRAINT: u32 = 469;
    matches!(kind_of(error), Some(ProblemKind::Rows | ProblemKind::Value | ProblemKind::Unequal))
        || server_code(error) == Some(VIOLATED_CONSTRAINT)
}

/// What a failure leaves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Left {
    OldRows,
    /// The old rows, and finished ranges for `--resume`.
    Ranges {
        finished: usize,
        all: usize,
    },
    NewRows,
    /// The new rows, and the old table, which may hold another writer's last rows.
    OldTable,
    /// Old and new rows together, until the server has finished its mutation.
    BothForNow,
    Doubt,
}

impl fmt::Display for Left {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OldRows | Self::Ranges { .. } => "Nothing was changed",
            Self::NewRows => "The new rows are in place",
            Self::OldTable => {
                "The new rows are in place. The old table is kept, and the next run carries over anything that others wrote to it at the last moment"
            }
            Self::BothForNow => "The new rows are in place, and the old ones show beside them until ClickHouse has finished its mutation",
            Self::Doubt => "The rows may be old, new or incomplete. Their verified staging is kept, and the next run repairs them",
        })
    }
}

#[derive(Debug)]
struct Stopped(Left, String);

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

impl Left {
    /// Attaches this state to an error, which stays what it was.
    pub fn after(self, error: anyhow::Error) -> anyhow::Error {
        let cause = cause_of(&error);
        error.context(Stopped(self, cause))
    }

    pub fn of(error: &anyhow::Error) -> Self {
        error.downcast_ref::<Stopped>().map_or(Self::OldRows, |stopped| stopped.0)
    }
}

pub fn cause_of(error: &anyhow::Error) -> String {
    error.downcast_ref::<Stopped>().map_or_else(|| format!("{error:#}"), |stopped| stopped.1.clone())
}

/// What a run has done to its targets so far, so that it says "Nothing was changed" only when that is true.
#[derive(Default)]
pub struct Changes(Mutex<Vec<(TableName, HashSet<String>, String)>>);

impl Changes {
    /// `what` goes on from "this run", as in `created the table`. Without `tenants` it concerns them all.
    pub fn note(&self, target: &TableName, tenants: &[String], what: impl Into<String>) {
        self.0.lock().unwrap().push((target.clone(), tenants.iter().cloned().collect(), what.into()));
    }

    /// Words a failure, with the state that it leaves.
    pub fn explain(&self, target: &TableName, failed: Failed) -> Failed {
        let (changes, Failed { tenants, error, .. }) = (self.0.lock().unwrap(), &failed);
        let concerns = |(table, changed, _): &&(TableName, HashSet<String>, String)| {
            table == target
                && (changed.is_empty()
                    || tenants.is_empty()
                    || tenants.iter().any(|tenant| changed.contains(tenant)))
        };
        let mut done: Vec<&str> = changes.iter().filter(concerns).map(|(.., what)| what.as_str()).collect();
        done.dedup();
        let (left, mut cause, mut hint) = (Left::of(error), cause_of(error), hint_of(error));
        let state = match left {
            Left::OldRows | Left::Ranges { .. } if !done.is_empty() => {
                format!("Before that, this run {}", done.join(" and "))
            }
            _ => left.to_string(),
        };
        let offer = match left {
            Left::Ranges { finished, all } => {
                format!("; add --resume to reuse the {finished} of {all} ranges that are finished")
            }
            _ => String::new(),
        };
        if error.is::<Interrupted>() {
            let error = anyhow::Error::new(Interrupted).context(format!("{state}{offer}."));
            return Failed { error, ..failed };
        }
        if matches!(left, Left::OldTable | Left::BothForNow | Left::Doubt) {
            cause = format!("failed while publishing: {cause}");
        }
        hint += &offer;
        Failed { error: problem(format!("{cause}. {state}."), hint), ..failed }
    }
}
