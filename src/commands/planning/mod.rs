//! From a job to a plan for each of its tables. Every plan is made before any row moves.

pub mod expiry;
pub mod facts;
pub mod inspect;
pub mod method;
pub mod parents;
pub mod probe;
pub mod servers;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::thread;

use anyhow::Result;

use crate::commands::connect::servers;
use crate::execute::{checksum, throttle};
use crate::mask::MaskKey;
use crate::parallel::{self, finish};
use crate::plan::copy::{CopyPlan, Failed, Share};
use crate::plan::hazards::{self, Facts};
use crate::plan::job::{CopyJob, Selection};
use crate::plan::loading::Reading;
use crate::plan::masks;
use crate::plan::moment::Method;
use crate::plan::route::Choice;
use crate::plan::scope::Scope;
use crate::plan::table::{Inspected, TENANT_COLUMNS, TablePlan};
use crate::problem::{Problem, problem};
use crate::publish::Way;
use crate::schema::clickhouse::table::TableName;
use crate::source::mysql::reading::Split;
use crate::source::mysql::replica::Replication;
use crate::source::mysql::witness::Witness;
use crate::source::{Router, Source};
use crate::target::history::History;
use crate::target::lock::Claimed;
use crate::target::survey::Survey;
use crate::target::{Target, mutations};
use crate::{cancel, console};

/// From so many tiny tables on, a run treats them in bulk.
pub const MANY_TABLES: usize = 16;

pub struct Plans {
    /// Largest first.
    pub plans: Vec<CopyPlan>,
    /// Each with its target.
    pub refused: Vec<(TableName, Failed)>,
    /// The tables that belong to no tenant, and are not shared.
    pub left_out: Vec<String>,
    pub replication: Replication,
    pub history: History,
}

/// ClickHouse's side of things, and the scopes that cannot be copied now.
pub struct Surveyed {
    pub survey: Survey,
    pub blocked: Vec<(Claimed, Problem)>,
}

/// What the plans are for. A round of `sync` seldom reads a whole scope, and plans that only if it must.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Copy,
    Sync,
}

pub fn survey(target: &Target, scopes: &[Claimed]) -> Result<Survey> {
    Survey::take(target, &scopes.iter().map(|scope| scope.target.clone()).collect::<Vec<_>>())
}

/// The plans alone. Nothing is locked or written.
pub fn preview(
    source: &dyn Source,
    witness: Option<&Witness>,
    target: &Target,
    job: &CopyJob,
    purpose: Purpose,
) -> Result<Plans> {
    plan(source, witness, target, &CopyJob { is_dry_run: true, ..job.clone() }, purpose, |scopes| {
        Ok(Surveyed { survey: survey(target, scopes)?, blocked: Vec::new() })
    })
}

/// `prepare` surveys ClickHouse, after whatever must come first: a real run locks and repairs.
pub fn plan(
    source: &dyn Source,
    witness: Option<&Witness>,
    target: &Target,
    job: &CopyJob,
    purpose: Purpose,
    prepare: impl FnOnce(&[Claimed]) -> Result<Surveyed>,
) -> Result<Plans> {
    let _busy = console::busy("planning");
    // Whoever needs this look first hears of its failure.
    let look = || witness.map(|witness| witness.start(false).ok());
    parallel::both(look, || plan_tables(source, witness, target, job, purpose, prepare)).1
}

fn plan_tables(
    source: &dyn Source,
    witness: Option<&Witness>,
    target: &Target,
    job: &CopyJob,
    purpose: Purpose,
    prepare: impl FnOnce(&[Claimed]) -> Result<Surveyed>,
) -> Result<Plans> {
    let job = &Arc::new(CopyJob { selection: parents::resolve(source, &job.selection)?, ..job.clone() });
    let selection = &job.selection;
    let (sources, surveyed, router, replication) = thread::scope(|scope| -> Result<_> {
        let router = scope.spawn(|| source.router(job));
        let replication = scope.spawn(|| source.replication());
        let sources = scope.spawn(|| source.tables(selection));
        let (sources, surveyed) = match &selection.tables {
            Some(names) => {
                let surveyed = claims(target, selection, names).and_then(|claims| prepare(&claims));
                (finish(sources)?, surveyed?)
            }
            None => {
                let sources = finish(sources)?;
                let names: Vec<String> = sources.iter().map(|table| table.name.clone()).collect();
                (sources, prepare(&claims(target, selection, &names)?)?)
            }
        };
        Ok((sources, surveyed, finish(router), finish(replication)?))
    })?;
    cancel::check()?;
    throttle::check_replication(replication, &job.limits)?;
    if !surveyed.survey.sees_policies() {
        console::note(
            "the ClickHouse user lacks SHOW ROW POLICIES, so row policies on the target were not checked",
        );
    }
    let (tables, left_out) = inspect::pair(source, target, selection, sources, &surveyed.survey.catalog)?;
    if masks::require_key(&tables)?.is_some_and(MaskKey::is_short) {
        console::note("the mask key is short, and whoever guesses it can test values against the hashes");
    }
    let has_many_tiny = tables.iter().filter(|table| table.source.is_tiny()).count() >= MANY_TABLES;
    let planner = Planner {
        has_many_tiny,
        source,
        witness,
        target,
        job,
        purpose,
        surveyed: &surveyed,
        router: &router,
    };
    let (mut plans, mut refused) = (Vec::new(), Vec::new());
    for (table, (plan, failed)) in
        tables.iter().zip(parallel::map(&tables, job.jobs, |table| planner.plan(table)))
    {
        plans.extend(plan);
        refused.extend(failed.into_iter().map(|failed| (table.target_name.clone(), failed)));
    }
    cancel::check()?;
    plans.sort_by_key(|plan| std::cmp::Reverse(plan.reading.estimated_bytes));
    Ok(Plans { plans, refused, left_out, replication, history: surveyed.survey.history })
}

fn claims(target: &Target, selection: &Selection, tables: &[String]) -> Result<Vec<Claimed>> {
    let mut seen = HashSet::new();
    let claim = |table: &String| {
        let options = selection.options(table);
        let target = target.table_for(table, &options);
        if !seen.insert(target.clone()) {
            return Err(problem(
                format!(
                    "{table} and another table both go into {target}, and each would replace the other's rows"
                ),
                "give each table a `target` of its own",
            ));
        }
        let column = options.tenant_column.map(|name| name.to_lowercase());
        let tenant_column = column.filter(|name| !TENANT_COLUMNS.contains(&name.as_str()));
        Ok(Claimed { target, tenants: selection.tenants_of(table).iter().cloned().collect(), tenant_column })
    };
    tables.iter().map(claim).collect()
}

/// The shares of one table that are still in the running, and those that have been refused.
struct Sifting {
    open: Vec<Option<String>>,
    refused: Vec<(Option<String>, Problem)>,
}

impl Sifting {
    /// Takes a verdict for each open share, and gives what the good ones hold.
    fn sift<T>(&mut self, verdicts: impl IntoIterator<Item = Result<T, Problem>>) -> Vec<T> {
        let mut kept = Vec::new();
        for (tenant, verdict) in std::mem::take(&mut self.open).into_iter().zip(verdicts) {
            match verdict {
                Ok(good) => {
                    kept.push(good);
                    self.open.push(tenant);
                }
                Err(problem) => self.refused.push((tenant, problem)),
            }
        }
        kept
    }
}

struct Planner<'a> {
    source: &'a dyn Source,
    target: &'a Target,
    job: &'a Arc<CopyJob>,
    witness: Option<&'a Witness>,
    purpose: Purpose,
    has_many_tiny: bool,
    surveyed: &'a Surveyed,
    router: &'a Router<'a>,
}

impl Planner<'_> {
    fn plan(&self, table: &Inspected) -> (Option<CopyPlan>, Vec<Failed>) {
        let open = self
            .job
            .selection
            .scopes(&table.source.name)
            .into_iter()
            .map(|tenant| tenant.map(Into::into))
            .collect();
        let (name, mut shares) = (&table.source.name, Sifting { open, refused: Vec::new() });
        let plan = cancel::check().and_then(|()| self.plan_shares(table, &mut shares));
        let (mut failed, tenants) =
            (Failed::grouped(name, shares.refused), shares.open.into_iter().flatten().collect());
        let plan = plan.map_err(|error| failed.push(Failed { table: name.clone(), tenants, error }));
        (plan.ok().flatten(), failed)
    }

    fn plan_shares(&self, inspected: &Inspected, shares: &mut Sifting) -> Result<Option<CopyPlan>> {
        let (source, target, job, Surveyed { survey, blocked }) =
            (self.source, self.target, self.job, self.surveyed);
        let unless_blocked = |tenant: &Option<String>| {
            let covers = |scope: &Claimed| {
                scope.tenants.is_empty()
                    || tenant.as_ref().is_some_and(|tenant| scope.tenants.contains(tenant))
            };
            let found =
                blocked.iter().find(|(scope, _)| scope.target == inspected.target_name && covers(scope));
            found.map_or(Ok(()), |(_, why)| Err(why.clone()))
        };
        if shares.sift(shares.open.iter().map(unless_blocked).collect::<Vec<_>>()).is_empty() {
            return Ok(None);
        }
        let has_guessed_types = !job.is_dry_run && probe::can_wait(job, inspected);
        let (table, route) =
            self.plan_table(&self::servers::settle(target, inspected)?, has_guessed_types)?;
        let mut seen = HashMap::new();
        let scope_of = |tenant: &Option<String>| {
            let scope = Scope::new(&table, tenant.as_deref())?;
            match scope.tenant().and_then(|tenant| {
                Some((&tenant.value, seen.insert(tenant.stored.clone(), tenant.value.clone())?))
            }) {
                Some((value, other)) => Err(Problem::new(
                    format!("tenant '{value}' is tenant '{other}' in another spelling"),
                    "name it once",
                )),
                None => Ok(scope),
            }
        };
        let scopes = shares.sift(shares.open.iter().map(scope_of).collect::<Vec<_>>());
        let scope = Scope::of(&table, scopes.iter().flat_map(|scope| scope.tenants.clone()).collect());
        let Some(way) = scopes.first().map(|_| Way::choose(&table, &scope, job.allowed.views)).transpose()?
        else {
            return Ok(None);
        };
        if job.selection.home.is_some() && !job.allowed.erased_values {
            facts::check_drift(survey, &table)?;
        }
        facts::check_purged(source, survey, &table, &scope)?;
        let (facts, spellings) = parallel::both(
            || {
                Ok::<_, anyhow::Error>((
                    facts::of_shares(source, target, survey, &table, &scope)?,
                    facts::next_version(&target.clickhouse, &table)?,
                ))
            },
            || source.other_spellings(table.source(), &scope.tenants),
        );
        let ((facts, version), spellings) = (facts?, spellings?.into_iter().chain([Ok(Vec::new())]));
        let share = |((scope, facts), spellings): ((Scope, Facts), Result<Vec<String>, Problem>)| {
            hazards::spellings(&scope, &spellings?)?;
            hazards::check(&table, &scope, &facts, &job.allowed).map(|()| Share { scope, facts })
        };
        let shares = shares.sift(scopes.into_iter().zip(facts).zip(spellings).map(share));
        if shares.is_empty() {
            return Ok(None);
        }
        let plan = CopyPlan {
            scope: Scope::of(&table, shares.iter().flat_map(|share| share.scope.tenants.clone()).collect()),
            table: table.clone(),
            place: source.place().clone(),
            reading: Reading::default(),
            method: Method::Still,
            attempt: 0,
            has_guessed_types,
            constants: if job.checksum {
                checksum::constants(&target.clickhouse, &table)?
            } else {
                Vec::new()
            },
            job: job.clone(),
            work_database: target.work_database.clone(),
            run: target.run.clone(),
            shares,
            route,
            way,
            version,
        };
        let plan = match self.purpose {
            Purpose::Copy => method::for_copying(source, self.witness, plan)?,
            Purpose::Sync => CopyPlan { reading: method::reading(source, &plan, Split::Never)?, ..plan },
        };
        let rewritten = match self.purpose {
            Purpose::Copy => hazards::rewritten_rows(&plan, &target.clickhouse.server),
            Purpose::Sync => 0,
        };
        // Each shard is taken to have as much room as our server.
        let shards = target.staging_shards(&table.target).iter().map(|shard| shard.number).max().unwrap_or(1);
        hazards::disk(
            &plan,
            rewritten,
            survey.free_bytes(&table.target, table.creates).map(|free| free * shards),
        )?;
        Ok(Some(plan))
    }

    fn plan_table(&self, table: &Inspected, guesses: bool) -> Result<(Arc<TablePlan>, Choice)> {
        let (clickhouse, servers) = (&self.target.clickhouse, servers(self.source, self.target));
        let probed =
            if guesses { Default::default() } else { probe::probe(self.source, servers, self.job, table)? };
        let plan = TablePlan::new(table.clone(), &self.job.allowed, &probed, servers)?;
        plan.require_rules()?;
        facts::check_constants(clickhouse, &plan)?;
        if self.surveyed.survey.mutating.contains(&plan.target.name.table) {
            mutations::await_foreign_mutations(clickhouse, &plan.target.name)?;
        }
        let mut route = (self.router)(&plan)?;
        if self.has_many_tiny
            && table.source.is_tiny()
            && self.job.route.is_none()
            && self.source.place().is_direct
        {
            route = Choice::stream("opening mysql() would cost more than these few rows");
        }
        Ok((Arc::new(plan), route))
    }
}
