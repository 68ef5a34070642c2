//! The checks of MySQL alone.

use super::{Check, Level};
use crate::execute::throttle::check_replication;
use crate::plan::job::Limits;
use crate::problem::{ProblemKind, hint_of, kind_of};
use crate::schema::mysql::quote;
use crate::schema::mysql::select::Select;
use crate::source::mysql::binlog;
use crate::source::mysql::endpoint::MysqlEndpoint;
use crate::source::mysql::reader::Reader;
use crate::source::mysql::replica::{self, Replication};

pub fn examine(reader: &Reader, endpoint: &MysqlEndpoint) -> Vec<Check> {
    let way = if reader.direct().is_some() {
        format!("at {}", endpoint.address())
    } else {
        "through ClickHouse".into()
    };
    let detail =
        format!("{} {way}, user {}, database {}", reader.server.version, endpoint.user, reader.database);
    vec![Check::ok("mysql", detail), replication(reader, endpoint), binlog(reader, endpoint)]
}

/// Every command can do without.
fn binlog(reader: &Reader, endpoint: &MysqlEndpoint) -> Check {
    match binlog::check(reader) {
        Ok(_) => Check::ok("binlog", "it holds rows, and this user may read it"),
        Err(error) => {
            let detail = format!("{error:#}, so `sync` makes full copies, and a busy table has one reader");
            let fix = match kind_of(&error) {
                Some(ProblemKind::BinlogGrant) => {
                    format!("{} TO {};", binlog::GRANT, account(Some(reader), endpoint))
                }
                _ => hint_of(&error),
            };
            Check::new("binlog", Level::Warning, detail).fix(fix)
        }
    }
}

/// The account that MySQL matched, with its host, where MySQL can be asked.
pub fn account(reader: Option<&Reader>, endpoint: &MysqlEndpoint) -> String {
    let rows = reader.and_then(|reader| reader.select(&Select::new(["CURRENT_USER()"], "FROM DUAL")).ok());
    let current = rows.and_then(|rows| Some(rows.first()?.text(0))).unwrap_or_default();
    let (user, host) = current.rsplit_once('@').unwrap_or((&endpoint.user, "%"));
    format!("{}@{}", quote::name(user), quote::name(host))
}

/// MySQL does not tell a missing database or table from one that the user may not read.
pub fn with_select_grant(check: Check, reader: Option<&Reader>, endpoint: &MysqlEndpoint) -> Check {
    if !check.is_hidden {
        return check;
    }
    let (database, account) = (quote::name(&endpoint.database), account(reader, endpoint));
    check.fix(format!("if it exists: GRANT SELECT ON {database}.* TO {account};"))
}

pub fn not_connected(endpoint: &MysqlEndpoint, error: &anyhow::Error) -> Check {
    with_select_grant(Check::failed("mysql", error), None, endpoint)
}

fn replication(reader: &Reader, endpoint: &MysqlEndpoint) -> Check {
    const NAME: &str = "replication";
    let state = replica::replication(reader);
    match state.and_then(|state| check_replication(state, &Limits::default()).map(|()| state)) {
        Err(error) => Check::failed(NAME, &error),
        Ok(Replication::NoReplica) => Check::ok(NAME, "MySQL is no replica"),
        Ok(Replication::Running { lag }) => Check::ok(NAME, format!("a replica, {lag} s behind")),
        Ok(Replication::Untimed { .. }) => Check::ok(NAME, "a replica that is running"),
        Ok(hidden) => {
            let needed = match reader.direct().filter(|_| hidden == Replication::Hidden) {
                Some(_) if reader.server.is_mariadb() => "REPLICA MONITOR ON *.*",
                Some(_) => "REPLICATION CLIENT ON *.*",
                None => "SELECT ON performance_schema.*",
            };
            Check::new(
                NAME,
                Level::Warning,
                "the grants do not show whether this is a replica, or a stale one",
            )
            .fix(format!("GRANT {needed} TO {};", account(Some(reader), endpoint)))
        }
    }
}
