//! The checks of `doctor`. Each only reads, and one that fails stops only those that need it.

mod cluster;
mod grants;
mod source;
mod tables;

use anyhow::Result;
use indicatif::HumanBytes;
use serde::Serialize;

use crate::commands::connect::Settings;
use crate::plan::job::CopyJob;
use crate::plan::options::Route;
use crate::problem::{Problem, ProblemKind, hint_of, is_lost, kind_of};
use crate::schema::clickhouse::quote;
use crate::source::mysql::Mysql;
use crate::source::mysql::connect::{directly, not_connected};
use crate::source::mysql::endpoint::MysqlEndpoint;
use crate::source::mysql::login_refusal::mysql_code;
use crate::target::connection::Connection;
use crate::target::http::ClickhouseEndpoint;
use crate::target::settings::Need;
use crate::target::{Layout, Target, new_run_id};

/// MySQL's codes for a table, and for a column, that the user may not read.
const SELECT_DENIED: [u32; 2] = [1142, 1143];

pub struct Setup {
    pub mysql: Result<MysqlEndpoint>,
    pub clickhouse: Result<ClickhouseEndpoint>,
    /// Present when both of the above are.
    pub settings: Option<Settings>,
    pub layout: Layout,
    pub job: CopyJob,
    /// Whether a scope was named, whose copies are then planned.
    pub plans: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// A copy works, but is slower or less guarded than it could be.
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Check {
    #[serde(rename = "check")]
    pub name: &'static str,
    #[serde(rename = "result")]
    pub level: Level,
    pub detail: String,
    pub fixes: Vec<String>,
    pub table: Option<String>,
    pub column: Option<String>,
    /// Whether a missing SELECT in MySQL could be the cause.
    #[serde(skip)]
    is_hidden: bool,
}

impl Check {
    fn new(name: &'static str, level: Level, detail: impl Into<String>) -> Self {
        Self {
            name,
            level,
            detail: detail.into(),
            fixes: Vec::new(),
            table: None,
            column: None,
            is_hidden: false,
        }
    }

    fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self::new(name, Level::Ok, detail)
    }

    fn of(name: &'static str, level: Level, error: &anyhow::Error) -> Self {
        // Only a Problem's hint is a fix: the others' is to run doctor.
        let fix = (kind_of(error).is_some() || is_lost(error)).then(|| hint_of(error));
        let is_hidden = kind_of(error) == Some(ProblemKind::NotShown)
            || mysql_code(error).is_some_and(|code| SELECT_DENIED.contains(&code));
        Self { is_hidden, fixes: fix.into_iter().collect(), ..Self::new(name, level, format!("{error:#}")) }
    }

    fn failed(name: &'static str, error: &anyhow::Error) -> Self {
        Self::of(name, Level::Failed, error)
    }

    fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fixes.push(fix.into());
        self
    }

    fn about(self, table: &str) -> Self {
        Self { table: Some(table.into()), ..self }
    }
}

pub fn examine(setup: &Setup) -> Vec<Check> {
    let mut checks = Vec::new();
    let endpoint = setup.clickhouse.as_ref().map_err(|error| Check::failed("clickhouse", error));
    let connected = endpoint.and_then(|endpoint| {
        Target::open(endpoint, &setup.layout).map_err(|error| Check::failed("clickhouse", &error))
    });
    let target = connected.map_err(|check| checks.push(check)).ok();
    let clickhouse = target.as_ref().map(|target| &target.clickhouse);
    if let Some(target @ Target { clickhouse, work_database, .. }) = &target {
        checks.push(version(clickhouse));
        checks.extend(clickhouse.require(Need::Writing).err().map(|error| Check::failed("profile", &error)));
        checks.extend(grants::of_server(clickhouse, work_database, setup.plans));
        checks.extend(work_database_exists(clickhouse, &target.ledger.table.database));
        checks.extend(cluster::examine(target));
        checks.extend(disk(clickhouse));
    }
    match (&setup.mysql, setup.settings.as_ref().filter(|_| clickhouse.is_some())) {
        (Err(error), _) => checks.push(Check::failed("mysql", error)),
        (Ok(endpoint), None) => match directly(endpoint).map_err(|error| not_connected(endpoint, &error)) {
            Ok(reader) => checks.extend(source::examine(&reader, endpoint)),
            Err(why) => checks.push(source::not_connected(endpoint, &why.into())),
        },
        (Ok(endpoint), Some(settings)) => match settings.open_mysql() {
            Ok((mysql, target)) => {
                checks.extend(source::examine(&mysql.reader, endpoint));
                checks.extend(routes(&mysql, setup.job.route));
                checks.push(zones(&mysql, &target.clickhouse));
                checks.extend(settings.layout.shard_urls.iter().map(shard));
                checks.extend(tables::examine(&mysql, &target, setup));
            }
            Err(error) => {
                let mut check = source::not_connected(endpoint, &error);
                if endpoint.has_path_from_clickhouse() {
                    check
                        .fixes
                        .extend(clickhouse.iter().flat_map(|server| grants::for_mysql(server, endpoint)));
                }
                checks.push(check);
            }
        },
    }
    checks
}

fn version(clickhouse: &Connection) -> Check {
    let (endpoint, server) = (&clickhouse.endpoint, &clickhouse.server);
    let detail = format!(
        "{} at {}, user {}, database {}",
        server.version,
        endpoint.address(),
        endpoint.user,
        endpoint.database
    );
    match server.at_least(24, 8) {
        true => Check::ok("clickhouse", detail),
        false => {
            Check::new("clickhouse", Level::Warning, detail).fix("upgrade: 24.8 is the oldest version tested")
        }
    }
}

fn work_database_exists(clickhouse: &Connection, database: &str) -> Option<Check> {
    let known = clickhouse.count(&format!("system.databases WHERE name = {}", quote::text(database)));
    known.is_ok_and(|count| count == 0).then(|| {
        Check::new(
            "work database",
            Level::Failed,
            format!("ClickHouse shows this user no database `{database}`"),
        )
        .fix(format!("CREATE DATABASE IF NOT EXISTS {};", quote::name(database)))
    })
}

/// The fullest disk. Whether a given copy fits is part of its plan. A missing grant is reported with the grants.
fn disk(clickhouse: &Connection) -> Option<Check> {
    let sql = "SELECT unreserved_space, total_space, name FROM system.disks WHERE NOT is_read_only \
               ORDER BY unreserved_space / greatest(total_space, 1) LIMIT 1";
    let row = clickhouse.row(sql).ok()?;
    let (free, total): (u64, u64) = (row.optional(0)?, row.optional(1)?);
    let detail = format!("{} free of {} on `{}`", HumanBytes(free), HumanBytes(total), row.text(2));
    Some(match free <= total / 20 {
        true => Check::new("disk", Level::Warning, detail)
            .fix("free some: staging needs room beside the old rows"),
        false => Check::ok("disk", detail),
    })
}

/// One route is enough, unless `--route` asks for the other.
fn routes(mysql: &Mysql, asked: Option<Route>) -> [Check; 2] {
    let reach = mysql.reach(true);
    let is_only_way = |route| asked == Some(route) || (route == Route::Server && mysql.not_direct.is_some());
    let check = |route: Route, name, reach: Result<(), Problem>, detail: String| match reach {
        Ok(()) => Check::ok(name, detail),
        Err(why) => {
            Check::of(name, if is_only_way(route) { Level::Failed } else { Level::Warning }, &why.into())
        }
    };
    let place = mysql.gateway.path.place();
    let same = if mysql.not_direct.is_none() { "the same MySQL" } else { "MySQL" };
    let mut server = check(
        Route::Server,
        "server route",
        reach.server.map(drop),
        format!("ClickHouse reaches {same} at {place}"),
    );
    if server.level != Level::Ok {
        server.fixes.extend(grants::for_mysql(&mysql.gateway.clickhouse, &mysql.endpoint));
    }
    let mut stream =
        check(Route::Stream, "stream route", reach.stream, "clickferry reaches both servers".into());
    if stream.level != Level::Ok {
        stream.fixes =
            vec!["open a tunnel to MySQL too, if you need this route, --consistent or the binlog".into()];
    }
    [server, stream]
}

fn zones(mysql: &Mysql, clickhouse: &Connection) -> Check {
    let (mysql, clickhouse) = (&mysql.reader.server, &clickhouse.server);
    let detail = format!("MySQL {}, ClickHouse {}", mysql.time_zone, clickhouse.time_zone);
    if clickhouse.has_mysql_query() || mysql.is_utc() {
        return Check::ok("time zones", detail);
    }
    Check::new("time zones", Level::Warning, format!("{detail}: TIMESTAMP columns need the stream route"))
        .fix("run MySQL in UTC, or upgrade ClickHouse to 26.7")
}

fn shard(endpoint: &ClickhouseEndpoint) -> Check {
    match Connection::open(endpoint, &new_run_id()) {
        Ok(shard) => Check::ok("shard", format!("{} at {}", shard.server.version, endpoint.address())),
        Err(error) => Check::failed("shard", &error),
    }
}
