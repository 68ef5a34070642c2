//! The ways to move a scope's rows. Each checks its own result, outside the measured time.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use clickferry_sandbox::{READER, READER_PASSWORD};
use serde_json::json;

use crate::floor;
use crate::measure::{Contender, Sample, measure, measure_command};
use crate::shapes::{Key, Scope};

pub const PEERS: &str = "quickhouse==0.21.0 apitap==0.63.0";

pub const BY_HAND: &str = "by hand";
pub const PEER: &str = "quickhouse";
pub const APITAP: &str = "apitap";
pub const TABLE_SCAN: &str = "one table scan";

/// A contender that loads an empty target, which must then hold `rows`.
pub fn loader<'a>(
    name: &str,
    scope: &'a Scope,
    rows: u64,
    load: impl Fn() -> Result<Sample> + 'a,
) -> Contender<'a> {
    Contender::new(name, move || {
        scope.create_empty_target()?;
        let sample = load().and_then(|sample| scope.expect_target_rows(rows).map(|()| sample));
        scope.drop_target()?;
        sample
    })
}

pub fn by_hand<'a>(scope: &'a Scope, rows: u64) -> Contender<'a> {
    loader(BY_HAND, scope, rows, || measure(scope.bench, || insert_by_hand(scope)))
}

/// The statement that an operator writes today.
pub fn insert_by_hand(scope: &Scope) -> Result<()> {
    let (address, shape) = (scope.bench.servers.mysql.address(), scope.shape);
    let filter = scope.tenant.map(|_| format!("WHERE {}", scope.condition()));
    scope.in_clickhouse(&format!(
        "INSERT INTO {{table}} SELECT {}
         FROM mysql('{address}', '{}', '{{table}}', '{READER}', '{READER_PASSWORD}') {}",
        shape.select_list,
        shape.name,
        filter.unwrap_or_default()
    ))
}

pub fn floor<'a>(scope: &'a Scope, rows: u64) -> Result<Contender<'a>> {
    let plan = floor::plan(scope)?;
    Ok(Contender::new("floor", move || {
        measure(scope.bench, || {
            let sent = floor::read_and_discard(scope, &plan)?;
            ensure!(sent == rows, "MySQL sent {sent} rows, not {rows}");
            Ok(())
        })
    }))
}

pub fn table_scan<'a>(scope: &'a Scope) -> Contender<'a> {
    let scan = format!("SELECT COUNT(*) FROM {{table}} IGNORE INDEX (org) WHERE {}", scope.condition());
    Contender::new(TABLE_SCAN, move || measure(scope.bench, || scope.in_mysql(&scan)))
}

pub fn copy<'a>(name: &str, scope: &'a Scope, rows: u64, route: &'a str) -> Contender<'a> {
    loader(name, scope, rows, move || clickferry(scope, &["copy", "--route", route]))
}

/// Runs the binary on the scope, with default flags apart from `arguments`.
pub fn clickferry(scope: &Scope, arguments: &[&str]) -> Result<Sample> {
    measure_command(scope.bench, command(scope, arguments))
}

pub fn command(scope: &Scope, arguments: &[&str]) -> Command {
    let servers = &scope.bench.servers;
    let mut command = Command::new(&scope.bench.clickferry);
    command
        .args(arguments)
        .env("CLICKFERRY_MYSQL_URL", servers.mysql.url(scope.shape.name))
        .env("CLICKFERRY_CLICKHOUSE_URL", servers.clickhouse.url(&scope.target_database));
    if scope.shape.many_tables {
        command.arg("--all");
    } else {
        command.args(["--table", &scope.tables[0]]);
    }
    if let Some(tenant) = scope.tenant {
        command.args(["--tenant", &tenant.to_string()]);
    }
    command
}

/// quickhouse with its defaults and tuned, or nothing when peers are left out.
pub fn peers<'a>(scope: &'a Scope, rows: u64, rounds: u32) -> Vec<Contender<'a>> {
    let Some(python) = &scope.bench.python else {
        return Vec::new();
    };
    let peer = |(name, tuned)| {
        let job = quickhouse_job(scope, tuned);
        loader(name, scope, rows, move || run_peer(scope, python, &job)).peer(rounds)
    };
    [(PEER, false), ("quickhouse, tuned", true)].map(peer).into()
}

fn run_peer(scope: &Scope, python: &Path, job: &str) -> Result<Sample> {
    let mut command = Command::new(python);
    command.args(["-c", include_str!("peer.py"), job]);
    measure_command(scope.bench, command)
}

/// A contender that creates the table itself.
pub fn creator<'a>(
    name: &str,
    scope: &'a Scope,
    rows: u64,
    load: impl Fn() -> Result<Sample> + 'a,
) -> Contender<'a> {
    loader(name, scope, rows, move || scope.drop_target().and_then(|()| load()))
}

/// With its defaults. It copies only whole tables, and creates them.
pub fn apitap<'a>(scope: &'a Scope, rows: u64) -> Option<Contender<'a>> {
    let (python, servers) = (scope.bench.python.as_ref()?, &scope.bench.servers);
    let job = json!({
        "peer": APITAP,
        "mysql": servers.mysql.url(scope.shape.name),
        "clickhouse": format!("clickhouse://default@127.0.0.1:{}/{}", servers.clickhouse.port(), scope.target_database),
        "table": scope.tables[0],
    });
    Some(creator(APITAP, scope, rows, move || run_peer(scope, python, &job.to_string())).peer(u32::MAX))
}

/// Tuned means no compression on loopback, and parallel ranges of the primary key.
fn quickhouse_job(scope: &Scope, tuned: bool) -> String {
    let table = |table: &String| {
        let mut job = json!({ "dest_table": table });
        let by_ranges = tuned && scope.shape.key == Key::Integer && scope.favours_primary_key();
        if scope.tenant.is_none() {
            job["source_table"] = json!(table);
        } else {
            let hint = if by_ranges { "FORCE INDEX (PRIMARY)" } else { "" };
            let query = format!("SELECT * FROM {table} {hint} WHERE {}", scope.condition());
            job["source_query"] = json!(query);
            if by_ranges {
                job["partition_source_expr"] = json!("id");
            }
        }
        if scope.shape.key != Key::None {
            job["key"] = json!(["id"]);
        }
        job
    };
    let servers = &scope.bench.servers;
    let mut clickhouse = json!({
        "url": format!("http://127.0.0.1:{}", servers.clickhouse.port()),
        "database": scope.target_database,
    });
    if tuned {
        clickhouse["compression"] = json!("none");
    }
    json!({
        "peer": PEER,
        "mysql": format!("{}?prefer_socket=false", servers.mysql.url(scope.shape.name)),
        "clickhouse": clickhouse,
        "tables": scope.tables.iter().map(table).collect::<Vec<_>>(),
    })
    .to_string()
}
