//! Reaching MySQL: directly, through ClickHouse, or both; and saying why not.

use std::time::Duration;

use anyhow::Result;

use super::direct::Direct;
use super::endpoint::{MysqlEndpoint, is_loopback};
use super::gateway::Gateway;
use super::login::{CERTIFICATE_REFUSED, METHOD_UNSAFE, PASSWORD_REFUSED, TLS_FAILED};
use super::reader::{Link, Reader};
use super::server::MysqlServer;
use super::{catalog, identity, inherited, login_refusal, variables, vitess};
use crate::console;
use crate::problem::{Problem, ProblemKind, is_lost, nearest_hint, server_code};
use crate::target::connection::ACCESS_DENIED;

const DATABASE_DENIED: u32 = 1044;
const UNKNOWN_DATABASE: u32 = 1049;

/// How long ClickHouse may take to reach MySQL: when it is the only way, and when it is a choice.
const ONLY_WAY_PATIENCE: Duration = Duration::from_secs(7);
const CHOICE_PATIENCE: Duration = Duration::from_secs(4);

/// A reader on a connection of our own.
pub fn directly(endpoint: &MysqlEndpoint) -> Result<Reader> {
    let link = Link::Direct(Direct::new(endpoint, Some(&endpoint.database)));
    reader(variables::server(&link)?, link, &endpoint.database)
}

/// Where MySQL takes a database's name in any letter case, the reader gets the catalog's spelling.
fn reader(server: MysqlServer, link: Link, database: &str) -> Result<Reader> {
    let mut reader = Reader { server, link, database: database.into() };
    if reader.server.ignores_case {
        let is_meant = |name: &String| name.to_lowercase() == database.to_lowercase();
        reader.database = catalog::databases(&reader)?.into_iter().find(is_meant).unwrap_or(reader.database);
    }
    Ok(reader)
}

/// The direct reader; or failing that one through ClickHouse, with the reason.
pub fn either(
    endpoint: &MysqlEndpoint,
    direct: Result<Reader>,
    gateway: &Gateway,
) -> Result<(Reader, Option<Problem>)> {
    let error = match direct {
        Ok(reader) => return Ok((reader, None)),
        Err(error) => error,
    };
    let why = not_connected(endpoint, &error);
    let server = through_clickhouse(gateway, endpoint, &error, &why)?;
    console::note(&format!("{}; reading MySQL through ClickHouse", why.cause));
    note_if_unprotected(endpoint, gateway);
    let link = Link::Gateway(Box::new(gateway.only_to(&server)));
    Ok((reader(server, link, &endpoint.database)?, Some(why)))
}

/// MySQL as ClickHouse finds it. Fails unless that is the very server that we reach.
pub fn same_from_clickhouse(
    endpoint: &MysqlEndpoint,
    gateway: &Gateway,
    reader: &Reader,
) -> Result<MysqlServer, Problem> {
    let ours = &reader.server;
    if ours.is_vitess {
        return Err(vitess::no_server_route());
    }
    if reader.direct().is_some_and(Direct::sends_password) && endpoint.named_collection.is_none() {
        return Err(Problem::new(
            "this MySQL account takes the password itself, which ClickHouse would send over a link that is not verified",
            "use --route stream, or a named_collection with another account",
        ));
    }
    let hint = "give MySQL's address as ClickHouse sees it with --mysql-from-clickhouse HOST:PORT, or use --route stream";
    if !endpoint.has_path_from_clickhouse() && endpoint.requires_tls() {
        return Err(Problem::new(
            "ClickHouse's own connection to MySQL would not be verified TLS, as ours is",
            hint,
        ));
    }
    let link = Link::Gateway(Box::new(gateway.within(CHOICE_PATIENCE)));
    let ask = || variables::server(&link).map_err(|error| no_gateway(gateway, &error, hint));
    // An address that leads to other servers as well will do only where statements carry a guard.
    let tries = if gateway.takes_statements() { identity::TRIES } else { 1 };
    let mut there = ask()?;
    for _ in 1..tries {
        if there.identity == ours.identity {
            break;
        }
        there = ask()?;
    }
    if there.identity != ours.identity {
        let (place, ours) = (gateway.path.place(), &ours.name);
        return Err(Problem::new(
            format!("at {place} ClickHouse reaches another MySQL ({}, not {ours})", there.name),
            hint,
        ));
    }
    inherited::require_same_meaning(&ours.session, &there.session)?;
    note_if_unprotected(endpoint, gateway);
    Ok(there)
}

/// The settings have vouched for ClickHouse's link, perhaps before they came to ask for TLS.
fn note_if_unprotected(endpoint: &MysqlEndpoint, gateway: &Gateway) {
    if endpoint.requires_tls() {
        console::note(&format!(
            "clickferry's TLS settings do not cover ClickHouse's own connection to MySQL ({}); --route stream does without it",
            gateway.path.place()
        ));
    }
}

/// MySQL as ClickHouse finds it, where our own failure to connect leaves that a safe thing to ask.
fn through_clickhouse(
    gateway: &Gateway,
    endpoint: &MysqlEndpoint,
    error: &anyhow::Error,
    why: &Problem,
) -> Result<MysqlServer, Problem> {
    // Without a connection of our own, nothing could prove that the path leads to the URL's server.
    if let Some(other) = &endpoint.path_is_for {
        let (cause, place) = (&why.cause, gateway.path.place());
        let cause = format!("{cause}; {place} is ClickHouse's way to {other}, and does not stand in for it");
        return Err(Problem::new(cause, &why.hint));
    }
    // A loopback address means another machine to ClickHouse, and there is nothing to compare with.
    let same_address_works = is_lost(error) && !is_loopback(&endpoint.host) && !endpoint.requires_tls();
    let told = endpoint.has_path_from_clickhouse()
        && !matches!(
            server_code(error),
            Some(TLS_FAILED | CERTIFICATE_REFUSED | METHOD_UNSAFE | UNKNOWN_DATABASE)
        );
    if !same_address_works && !told {
        return Err(why.clone());
    }
    variables::server(&Link::Gateway(Box::new(gateway.within(ONLY_WAY_PATIENCE)))).map_err(|error| {
        let there = no_gateway(gateway, &error, &why.hint);
        Problem::new(format!("{}, and {}", why.cause, there.cause), there.hint)
    })
}

/// `hint` is the way out if ClickHouse did not get as far as MySQL.
fn no_gateway(gateway: &Gateway, error: &anyhow::Error, hint: &str) -> Problem {
    let (place, said) = (gateway.path.place(), format!("{error:#}"));
    if let Some(problem) = error.downcast_ref::<Problem>() {
        return problem.clone();
    }
    if server_code(error) == Some(ACCESS_DENIED) {
        let user = &gateway.clickhouse.endpoint.user;
        return Problem::new(
            format!("ClickHouse does not let `{user}` read MySQL: {said}"),
            "`clickferry doctor` prints the GRANT; or use --route stream",
        );
    }
    // Older versions of ClickHouse leave MySQL's code out.
    let denied = said.contains("Access denied").then_some((PASSWORD_REFUSED, ""));
    match login_refusal::of_clickhouse(&said).or(denied) {
        Some((PASSWORD_REFUSED, _)) => Problem::new(
            format!("MySQL at {place} refused the user or password from ClickHouse's host"),
            "check the user and password, and that the account is for ClickHouse's host too",
        ),
        Some((code, message)) => {
            login_refusal::explain(&format!("MySQL at {place} refused ClickHouse's login"), code, message)
        }
        None => Problem::new(
            format!(
                "ClickHouse cannot reach MySQL at {place} ({})",
                said.chars().take(240).collect::<String>()
            ),
            hint,
        ),
    }
}

pub fn not_connected(endpoint: &MysqlEndpoint, error: &anyhow::Error) -> Problem {
    if let Some(problem) = error.downcast_ref::<Problem>() {
        return problem.clone();
    }
    match login_refusal::of_ours(error) {
        Some((UNKNOWN_DATABASE | DATABASE_DENIED, _)) => {
            let reader = Reader {
                link: Link::Direct(Direct::new(endpoint, None)),
                server: MysqlServer::default(),
                database: String::new(),
            };
            unknown_database(&endpoint.database, &catalog::databases(&reader).unwrap_or_default())
        }
        Some((code, message)) => login_refusal::explain_ours(endpoint, code, message),
        None => Problem::new(
            format!("cannot reach MySQL at {}: {}", endpoint.address(), error.root_cause()),
            "check the host, the port and any tunnel; if only ClickHouse can reach MySQL, give the address that it uses with --mysql-from-clickhouse",
        ),
    }
}

pub fn unknown_database(database: &str, known: &[String]) -> Problem {
    Problem::new(
        format!("MySQL has no database `{database}` that this user may read"),
        nearest_hint(database, known.iter().map(String::as_str)),
    )
    .of_kind(ProblemKind::NotShown)
}
