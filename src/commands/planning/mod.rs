//! From a job to a plan for each of its scopes. Every plan is made before any row moves.

pub mod expiry;
pub mod facts;
pub mod inspect;
pub mod probe;

use std::sync::Arc;
use std::thread;

use anyhow::Result;

use crate::commands::connect::Session;
use crate::execute::throttle;
use crate::parallel::{self, finish};
use crate::plan::cast::wire::Transport;
use crate::plan::copy::{CopyPlan, Reading};
use crate::plan::hazards;
use crate::plan::insert::Load;
use crate::plan::job::CopyJob;
use crate::plan::options::Route;
use crate::plan::route::{self, Choice, Reach};
use crate::plan::scope::Scope;
use crate::plan::table::{Inspected, TablePlan};
use crate::plan::work_tables::Stem;
use crate::problem::{Problem, hint_of, problem};
use crate::publish::Step;
use crate::schema::clickhouse::table::TableName;
use crate::schema::mysql::select::Condition;
use crate::source::mysql::reading::{self, Split};
use crate::source::mysql::replica::{self, Replication};
use crate::source::mysql::selection;
use crate::target::ledger::{History, unix_seconds};
use crate::target::lock::Claimed;
use crate::target::mutations;
use crate::target::survey::Survey;
use crate::{cancel, console};

/// A scope with its plan, or with the reason why it has none.
pub struct Planned {
    pub table: String,
    pub target: TableName,
    pub tenant: Option<String>,
    pub plan: Result<CopyPlan>,
}

pub struct Plans {
    /// Largest first.
    pub scopes: Vec<Planned>,
    pub replication: Replication,
    pub history: History,
}

/// ClickHouse's side of things, and the scopes that cannot be copied now.
pub struct Ground {
    pub survey: Survey,
    pub blocked: Vec<(Claimed, Problem)>,
}

/// `prepare` surveys ClickHouse, after whatever must come first: a real run locks and repairs.
pub fn plan(
    session: &Session,
    job: &CopyJob,
    prepare: impl FnOnce(&[Claimed]) -> Result<Ground>,
) -> Result<Plans> {
    let _busy = console::busy("planning");
    let job = &CopyJob { selection: selection::resolve(session, &job.selection)?, ..job.clone() };
    let selection = &job.selection;
    let (sources, ground, reach, replication) = thread::scope(|scope| -> Result<_> {
        let reach = scope.spawn(|| session.reach(job.route != Some(Route::Stream) && !job.consistent));
        let replication = scope.spawn(|| match session.snapshot {
            Some(_) => Ok(Replication::NoReplica),
            None => replica::replication(&session.reader),
        });
        let sources = scope.spawn(|| selection::sources(session, selection));
        let (sources, ground) = match &selection.tables {
            Some(names) => {
                let ground = claims(session, job, names).and_then(|claims| prepare(&claims));
                (finish(sources)?, ground?)
            }
            None => {
                let sources = finish(sources)?;
                let names: Vec<String> = sources.iter().map(|table| table.name.clone()).collect();
                (sources, prepare(&claims(session, job, &names)?)?)
            }
        };
        Ok((sources, ground, finish(reach), finish(replication)?))
    })?;
    cancel::check()?;
    throttle::check_replication(replication, &job.limits)?;
    if !ground.survey.sees_policies() {
        console::note(
            "the ClickHouse user lacks SHOW ROW POLICIES, so row policies on the target were not checked",
        );
    }
    let inspected = inspect::pair(session, selection, sources, &ground.survey.catalog)?;
    let tables =
        parallel::map(&inspected, job.jobs, |table| plan_table(session, job, &ground.survey, &reach, table));
    let wanted: Vec<_> = inspected
        .iter()
        .zip(&tables)
        .flat_map(|table| selection.scopes().into_iter().map(move |tenant| (table, tenant)))
        .collect();
    let mut scopes = parallel::map(&wanted, job.jobs, |&((inspected, table), tenant)| {
        let blocked = ground
            .blocked
            .iter()
            .find(|(scope, _)| scope.target == inspected.target_name && scope.tenant.as_deref() == tenant);
        let plan = match (blocked, table) {
            (Some((_, why)), _) => Err(why.clone().into()),
            (None, Err(error)) => Err(problem(format!("{error:#}"), hint_of(error))),
            (None, Ok((table, route))) => plan_scope(session, job, &ground.survey, table, route, tenant),
        };
        Planned {
            table: inspected.source.name.clone(),
            target: inspected.target_name.clone(),
            tenant: tenant.map(Into::into),
            plan,
        }
    });
    cancel::check()?;
    scopes.sort_by_key(|scope| {
        std::cmp::Reverse(scope.plan.as_ref().map_or(u64::MAX, |plan| plan.reading.estimated_bytes))
    });
    Ok(Plans { scopes, replication, history: ground.survey.history })
}

fn claims(session: &Session, job: &CopyJob, tables: &[String]) -> Result<Vec<Claimed>> {
    let targets = inspect::targets(session, &job.selection, tables);
    if let Some((at, target)) =
        targets.iter().enumerate().find(|(at, target)| targets[..*at].contains(target))
    {
        return Err(problem(
            format!(
                "{} and another table both go into {target}, and each would replace the other's rows",
                tables[at]
            ),
            "give each table a `target` of its own",
        ));
    }
    let scopes = tables.iter().zip(targets).flat_map(|(table, target)| {
        let column = job.selection.options(table).tenant_column.map(|name| name.to_lowercase());
        let tenant_column =
            column.filter(|name| !crate::plan::table::TENANT_COLUMNS.contains(&name.as_str()));
        job.selection.scopes().into_iter().map(move |tenant| Claimed {
            target: target.clone(),
            tenant: tenant.map(Into::into),
            tenant_column: tenant_column.clone(),
        })
    });
    Ok(scopes.collect())
}

fn plan_table(
    session: &Session,
    job: &CopyJob,
    survey: &Survey,
    reach: &Reach,
    table: &Inspected,
) -> Result<(Arc<TablePlan>, Choice)> {
    let probed = probe::probe(session, job, table)?;
    let plan = TablePlan::new(table.clone(), &job.allowed, &probed, session.servers())?;
    plan.require_rules()?;
    facts::check_constants(session, &plan)?;
    if survey.mutating.contains(&plan.target.name.table) {
        mutations::await_foreign_mutations(&session.clickhouse, &plan.target.name)?;
    }
    let route = route::choose(&plan, job.route, job.consistent, reach, session.servers())?;
    Ok((Arc::new(plan), route))
}

/// How MySQL is to read the whole scope.
pub fn reading(
    session: &Session,
    job: &CopyJob,
    table: &TablePlan,
    scope: &Scope,
    route: &Choice,
) -> Result<Reading> {
    let split = match job.splits {
        true => Split::For { jobs: job.jobs, rows_per_second: job.limits.rows_per_second },
        false => Split::Never,
    };
    let mut reading = reading::choose(&session.reader, table.source(), scope, split)?;
    if route.transport == Transport::Mounted
        && reading.ranges.iter().any(|range| range.clickhouse().is_none())
    {
        reading.ranges = vec![Condition::everything()];
    }
    Ok(reading)
}

fn plan_scope(
    session: &Session,
    job: &CopyJob,
    survey: &Survey,
    table: &Arc<TablePlan>,
    route: &Choice,
    tenant: Option<&str>,
) -> Result<CopyPlan> {
    let scope = Scope::new(table, tenant)?;
    let step = Step::choose(table, &scope, job.allowed.views)?;
    let (facts, source) = parallel::both(
        || facts::of_target(session, survey, table, &scope),
        || -> Result<_> {
            Ok((
                facts::other_spellings(session, table, &scope)?,
                reading(session, job, table, &scope, route)?,
            ))
        },
    );
    let (mut facts, (other_spellings, reading)) = (facts?, source?);
    facts.other_spellings = other_spellings;
    (facts.estimated_rows, facts.estimated_bytes) =
        reading.estimated_rows.map_or((facts.old_rows, 0), |rows| (rows, reading.estimated_bytes));
    hazards::check(table, &scope, &facts, &job.allowed)?;
    // Above every version there is, and above what a script that counts in seconds last wrote.
    let version = facts.highest_version.saturating_add(1).max(unix_seconds());
    Ok(CopyPlan {
        table: table.clone(),
        route: route.clone(),
        source_identity: session.reader.server.identity.clone(),
        path: session.gateway.path.clone(),
        load: Load::new(table, route.transport, version, &session.reader.server),
        pace: job.limits.rows_per_second.map(|rate| (rate / job.jobs as u64).max(1)),
        stem: Stem::new(&table.target.name, tenant, &session.run),
        work_database: session.work_database().into(),
        scope,
        facts,
        reading,
        step,
    })
}
