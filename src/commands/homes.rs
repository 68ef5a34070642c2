//! Where each tenant lives. A *home* is one MySQL database on one server, with the run's tenants that are in it.
//!
//! Most runs have one. With a database for each tenant, or with shards, a command visits one after another,
//! and a home that fails does so alone.

use std::collections::HashMap;

use anyhow::Result;

use super::connect::{Settings, SourceAddress};
use super::tenants;
use crate::cancel::{self, Interrupted};
use crate::plan::copy::Failed;
use crate::plan::job::Selection;
use crate::problem::{Problem, problem};
use crate::source::Source;
use crate::source::mysql::catalog;
use crate::source::mysql::endpoint::MysqlEndpoint;
use crate::target::Target;
use crate::target::connection::Connection;
use crate::{console, parallel};

const TENANT: &str = "{tenant}";
/// Every user may use it, so it serves to ask a server for its other databases.
pub const ANY_DATABASE: &str = "information_schema";
const MYSQLS_OWN: [&str; 4] = [ANY_DATABASE, "mysql", "performance_schema", "sys"];

/// How the tenants are spread, if they are not all in the URL's database.
#[derive(Debug, Clone, Default)]
pub struct Spread {
    pub databases: Option<DatabaseNames>,
    pub shards: Vec<MysqlEndpoint>,
}

/// What stands before and after the tenant in the name of its database.
#[derive(Debug, Clone)]
pub struct DatabaseNames(String, String);

impl DatabaseNames {
    pub fn parse(pattern: &str) -> Result<Self> {
        match pattern.trim().split_once(TENANT).filter(|(_, after)| !after.contains(TENANT)) {
            Some((before, after)) => Ok(Self(before.into(), after.into())),
            None => Err(problem(
                format!("the databases `{pattern}` must hold {TENANT} exactly once"),
                format!("write them as 'shop_{TENANT}'"),
            )),
        }
    }

    fn of(&self, tenant: &str) -> String {
        format!("{}{tenant}{}", self.0, self.1)
    }

    fn tenant_of(&self, database: &str) -> Option<String> {
        let tenant = database.strip_prefix(&self.0)?.strip_suffix(&self.1)?;
        (!tenant.is_empty() && !MYSQLS_OWN.contains(&database)).then(|| tenant.into())
    }
}

/// A home, with both ends open.
pub struct Visit<'a> {
    pub source: &'a dyn Source,
    pub target: &'a Target,
    /// With the home's tenants.
    pub selection: Selection,
    /// Of all homes, at the first visit.
    pub vanished: Vec<String>,
    /// The database and its server, where there are several homes.
    pub name: Option<String>,
}

/// Does `work` at each home. Also gives a connection to ClickHouse.
pub fn visit<T>(
    settings: &Settings,
    selection: &Selection,
    work: impl Fn(Visit) -> Result<Vec<T>>,
    failed: impl Fn(Failed) -> T,
) -> Result<(Vec<T>, Connection)> {
    match (&settings.source, &settings.spread) {
        (SourceAddress::Mysql(endpoint), Spread { databases, shards })
            if databases.is_some() || !shards.is_empty() =>
        {
            let servers = if shards.is_empty() { std::slice::from_ref(endpoint) } else { shards };
            visit_several(settings, servers, selection, work, failed)
        }
        _ => {
            let ((source, target), mut selection, mut vanished) =
                (settings.open()?, selection.clone(), Vec::new());
            if selection.all_tenants {
                selection.tenants = tenants::in_source(&*source, &target, &selection)?;
                vanished = tenants::vanished(&*source, &target, &selection, &selection.tenants)?;
                let purged = tenants::purged(&target, &selection.tenants)?;
                selection.tenants.retain(|tenant| !purged.contains(tenant));
            }
            Ok((
                work(Visit { source: &*source, target: &target, selection, vanished, name: None })?,
                target.clickhouse,
            ))
        }
    }
}

struct Home {
    endpoint: MysqlEndpoint,
    tenants: Vec<String>,
}

fn name_of(endpoint: &MysqlEndpoint) -> String {
    match &*endpoint.database {
        ANY_DATABASE => endpoint.address(),
        database => format!("{database} at {}", endpoint.address()),
    }
}

fn visit_several<T>(
    settings: &Settings,
    servers: &[MysqlEndpoint],
    selection: &Selection,
    work: impl Fn(Visit) -> Result<Vec<T>>,
    failed: impl Fn(Failed) -> T,
) -> Result<(Vec<T>, Connection)> {
    let target = settings.target()?;
    let (mut homes, failures, all) = find(settings, servers, selection)?;
    // With a server unheard, any tenant may be there.
    let mut reports_vanished =
        selection.tenants.is_empty() && failures.iter().all(|failure| !failure.tenants.is_empty());
    if selection.tenants.is_empty() && (failures.is_empty() || !homes.is_empty()) {
        let purged = tenants::purged(&target, &all)?;
        homes.iter_mut().for_each(|home| home.tenants.retain(|tenant| !purged.contains(tenant)));
    }
    let mut results: Vec<T> = failures.into_iter().map(&failed).collect();
    for (number, Home { endpoint, tenants }) in
        homes.into_iter().filter(|home| !home.tenants.is_empty()).enumerate()
    {
        let database_tenant = settings.spread.databases.as_ref().map(|_| tenants[0].clone());
        let selection = Selection { tenants, database_tenant, home: Some(number), ..selection.clone() };
        let (name, tenants) = (name_of(&endpoint), selection.tenants.clone());
        let visited = settings.at(&endpoint).open().and_then(|(source, target)| {
            let vanished = if reports_vanished {
                tenants::vanished(&*source, &target, &selection, &all)?
            } else {
                Vec::new()
            };
            reports_vanished = false;
            work(Visit { source: &*source, target: &target, selection, vanished, name: Some(name.clone()) })
        });
        match visited {
            Err(error) if error.is::<Interrupted>() && results.is_empty() => return Err(error),
            Err(error) => results.push(failed(Failed { table: name, tenants, error })),
            Ok(done) => results.extend(done),
        }
        if cancel::signalled() {
            break;
        }
    }
    Ok((results, target.clickhouse))
}

/// The homes; the servers and tenants that are refused; and all tenants that were found.
fn find(
    settings: &Settings,
    servers: &[MysqlEndpoint],
    selection: &Selection,
) -> Result<(Vec<Home>, Vec<Failed>, Vec<String>)> {
    let (named, databases) = (&selection.tenants, settings.spread.databases.as_ref());
    let tenants_of = |server: &MysqlEndpoint| -> Result<Vec<String>> {
        let (mysql, target) = settings.at(server).open_mysql()?;
        let Some(names) = databases else { return tenants::in_source(&mysql, &target, selection) };
        let all =
            catalog::databases(&mysql.reader)?.into_iter().filter_map(|database| names.tenant_of(&database));
        Ok(tenants::sorted(all.filter(|tenant| named.is_empty() || named.contains(tenant)).collect()))
    };
    let (mut answers, mut unheard) = (Vec::new(), Vec::new());
    for (server, tenants) in servers.iter().zip(parallel::map(servers, servers.len(), tenants_of)) {
        match tenants {
            Ok(tenants) => answers.push((server, tenants)),
            Err(error) => unheard.push(Failed { table: name_of(server), tenants: Vec::new(), error }),
        }
    }
    cancel::check()?;
    let mut places = HashMap::<String, Vec<String>>::new();
    for (server, tenant) in
        answers.iter().flat_map(|(server, tenants)| tenants.iter().map(move |tenant| (server, tenant)))
    {
        places.entry(tenant.clone()).or_default().push(name_of(server));
    }
    let (all, mut failures) = (tenants::sorted(places.keys().cloned().collect()), Vec::new());
    let refuse = |tenant: &String, why: Problem| Failed {
        table: "MySQL".into(),
        tenants: vec![tenant.clone()],
        error: why.into(),
    };
    for tenant in all.iter().filter(|tenant| places[*tenant].len() > 1) {
        let cause =
            format!("it is on several shards: {}. Nothing was changed.", places[tenant].join(" and "));
        failures.push(refuse(
            tenant,
            Problem::new(cause, "finish its move, or copy it from the right one with --mysql"),
        ));
    }
    let absent: Vec<&String> = named.iter().filter(|tenant| !places.contains_key(*tenant)).collect();
    if !named.is_empty() && absent.is_empty() {
        unheard
            .drain(..)
            .for_each(|server| console::warn(&format!("{} was not asked: {:#}", server.table, server.error)));
    }
    for tenant in absent {
        let place = databases.map_or("rows of it".into(), |names| format!("a database {}", names.of(tenant)));
        let why = Problem::new(
            format!("no MySQL server that answers shows this user {place}. Nothing was changed."),
            "check the tenant and the grants; if it is gone for good, `clickferry purge` removes it from ClickHouse",
        );
        failures.push(refuse(tenant, why));
    }
    let mut homes = Vec::new();
    for (server, mut tenants) in answers {
        tenants.retain(|tenant| places[tenant].len() == 1);
        match databases {
            Some(names) => homes.extend(tenants.into_iter().map(|tenant| Home {
                endpoint: MysqlEndpoint { database: names.of(&tenant), ..server.clone() },
                tenants: vec![tenant],
            })),
            None => homes.push(Home { endpoint: server.clone(), tenants }),
        }
    }
    Ok((homes, unheard.into_iter().chain(failures).collect(), all))
}
