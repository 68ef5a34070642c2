//! Reaching MySQL: directly, through ClickHouse, or both; and saying why not.

use std::time::Duration;

use anyhow::Result;

use crate::clickhouse::connection::ACCESS_DENIED;
use crate::console;
use crate::mysql::direct::{Direct, TLS_FAILED};
use crate::mysql::endpoint::{MysqlEndpoint, is_loopback};
use crate::mysql::gateway::Gateway;
use crate::mysql::reader::{Link, Reader};
use crate::mysql::server::MysqlServer;
use crate::mysql::{catalog, variables};
use crate::problem::{Problem, is_lost, nearest_hint, server_code};

/// How long ClickHouse may take to reach MySQL: when it is the only way, and when it is a choice.
const ONLY_WAY_PATIENCE: Duration = Duration::from_secs(7);
const CHOICE_PATIENCE: Duration = Duration::from_secs(4);

/// A reader on a connection of our own.
pub fn directly(endpoint: &MysqlEndpoint) -> Result<Reader> {
    let link = Link::Direct(Direct::new(endpoint).in_database(&endpoint.database));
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
    let link = Link::Gateway(Box::new(gateway.clone()));
    Ok((reader(server, link, &endpoint.database)?, Some(why)))
}

/// Fails unless ClickHouse reaches the very server that we do.
pub fn same_from_clickhouse(
    endpoint: &MysqlEndpoint,
    gateway: &Gateway,
    ours: &MysqlServer,
) -> Result<(), Problem> {
    let hint = "give MySQL's address as ClickHouse sees it with --mysql-from-clickhouse HOST:PORT, or use --route stream";
    if !endpoint.has_path_from_clickhouse() && endpoint.uses_tls() {
        return Err(Problem::new(
            "ClickHouse's own connection to MySQL would not be verified TLS, as ours is",
            hint,
        ));
    }
    let there = variables::server(&Link::Gateway(Box::new(gateway.within(CHOICE_PATIENCE))))
        .map_err(|error| no_gateway(gateway, &error, hint))?;
    if there.identity != ours.identity {
        let (address, ours) = (&gateway.path.address, &ours.name);
        return Err(Problem::new(
            format!("at {address} ClickHouse reaches another MySQL ({}, not {ours})", there.name),
            hint,
        ));
    }
    Ok(())
}

/// MySQL as ClickHouse finds it, where our own failure to connect leaves that a safe thing to ask.
fn through_clickhouse(
    gateway: &Gateway,
    endpoint: &MysqlEndpoint,
    error: &anyhow::Error,
    why: &Problem,
) -> Result<MysqlServer, Problem> {
    // A loopback address means another machine to ClickHouse, and there is nothing to compare with.
    let same_address_works = is_lost(error) && !is_loopback(&endpoint.host) && !endpoint.uses_tls();
    let told = endpoint.has_path_from_clickhouse()
        && !matches!(server_code(error), Some(TLS_FAILED | UNKNOWN_DATABASE));
    if !same_address_works && !told {
        return Err(why.clone());
    }
    variables::server(&Link::Gateway(Box::new(gateway.within(ONLY_WAY_PATIENCE)))).map_err(|error| {
        let there = no_gateway(gateway, &error, &why.hint);
        Problem::new(format!("{}, and {}", why.cause, there.cause), there.hint)
    })
}

fn no_gateway(gateway: &Gateway, error: &anyhow::Error, hint: &str) -> Problem {
    let (address, said) = (&gateway.path.address, format!("{error:#}"));
    if server_code(error) == Some(ACCESS_DENIED) {
        let user = &gateway.clickhouse.endpoint.user;
        return Problem::new(
            format!("ClickHouse does not let `{user}` read MySQL: {said}"),
            "`clickferry doctor` prints the GRANT; or use --route stream",
        );
    }
    if said.contains("Access denied") {
        return Problem::new(
            format!("MySQL at {address} refused the user or password from ClickHouse's host"),
            hint,
        );
    }
    Problem::new(
        format!(
            "ClickHouse cannot reach MySQL at {address} ({})",
            said.chars().take(240).collect::<String>()
        ),
        hint,
    )
}

const DATABASE_DENIED: u32 = 1044;
const PASSWORD_REFUSED: u32 = 1045;
const UNKNOWN_DATABASE: u32 = 1049;
const TLS_REQUIRED: u32 = 3159;

pub fn not_connected(endpoint: &MysqlEndpoint, error: &anyhow::Error) -> Problem {
    let (address, user, database) = (endpoint.address(), &endpoint.user, &endpoint.database);
    match server_code(error) {
        Some(PASSWORD_REFUSED) => Problem::new(
            format!("MySQL at {address} refused the password of user `{user}`"),
            "check the user and password in the MySQL URL, or in the [mysql] password settings",
        ),
        Some(UNKNOWN_DATABASE | DATABASE_DENIED) => {
            let reader = Reader {
                link: Link::Direct(Direct::new(endpoint)),
                server: MysqlServer::default(),
                database: String::new(),
            };
            unknown_database(database, &catalog::databases(&reader).unwrap_or_default())
        }
        Some(TLS_REQUIRED) => Problem::new(
            format!("MySQL at {address} requires TLS"),
            "give its CA with --mysql-ca, or set tls = true under [mysql]",
        ),
        Some(TLS_FAILED) => Problem::new(
            format!("cannot trust MySQL at {address}: {error:#}"),
            "give the CA that signed its certificate with --mysql-ca and use the host name on the certificate, or set tls = false under [mysql]",
        ),
        _ => Problem::new(
            format!(
                "cannot reach MySQL at {address}: {}",
                error.to_string().trim_start_matches("the connection to MySQL failed: ")
            ),
            "check the host, the port and any tunnel; if only ClickHouse can reach MySQL, give the address that it uses with --mysql-from-clickhouse",
        ),
    }
}

pub fn unknown_database(database: &str, known: &[String]) -> Problem {
    Problem::new(
        format!("MySQL has no database `{database}` that this user may read"),
        nearest_hint(database, known.iter().map(String::as_str)),
    )
}
