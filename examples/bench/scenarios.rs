//! What is raced against what, and the goal of each race.

use anyhow::{Result, ensure};

use crate::Bench;
use crate::contenders::{self, APITAP, BY_HAND, PEER, TABLE_SCAN, clickferry};
use crate::measure::{Contender, measure, race};
use crate::report::{Goal, Table};
use crate::shapes::{CONTACTS, LARGE, LARGE_TENANT, SMALL_TENANT, Scope, Shape, TENTH_OF_CONTACTS, TINY};

const SERVER: &str = "server route";
const STREAM: &str = "stream route";
const STREAM_MEMORY: Goal = Goal::PeakMib(STREAM, 150.0);

/// Those that read the contacts come first, while that table is in MySQL's cache.
pub fn names() -> Vec<&'static str> {
    let on_contacts =
        ["contacts", "created", "busy", "small_tenant", "latency", "tenfold", "checks", "idle", "sync"];
    let refreshes =
        ["refresh_small", "refresh_many", "refresh_large", "refresh_wear", "replicated", "scaling"];
    let of_sync = ["rounds", "rounds_wear", "rounds_versioned", "freshness", "sync_memory"];
    let others = LARGE.iter().chain([&TINY]).map(|shape| shape.name);
    on_contacts
        .into_iter()
        .chain(refreshes)
        .chain(others)
        .chain(of_sync)
        .chain(["tenants", "databases", "iceberg", "diff"])
        .collect()
}

pub fn run(bench: &Bench, name: &str) -> Result<Table> {
    eprintln!("{name}");
    match name {
        "contacts" => contacts(bench),
        "busy" => crate::busy::contacts(bench),
        "small_tenant" => small_tenant(bench),
        "tenfold" => tenfold(bench),
        "checks" => checks(bench),
        "sync" => sync(bench),
        "refresh_small" => crate::refresh::small_tenant(bench),
        "refresh_many" => crate::refresh::many_tenants(bench),
        "refresh_large" => crate::refresh::large_tenant(bench),
        "refresh_wear" => crate::refresh::wear(bench),
        "replicated" => crate::replicated::small_tenant(bench),
        "tenants" => crate::tenants::tables(bench),
        "databases" => crate::tenants::databases(bench),
        "scaling" => crate::refresh::scaling(bench),
        "rounds_wear" => crate::rounds::wear(bench),
        "rounds" => crate::rounds::reports(bench, false),
        "rounds_versioned" => crate::rounds::reports(bench, true),
        "freshness" => crate::rounds::freshness(bench),
        "sync_memory" => crate::rounds::memory(bench),
        "created" => created(bench),
        "idle" => idle(bench),
        "tiny" => tiny(bench),
        "latency" => crate::tunnel::latency(bench),
        "iceberg" => crate::lake::iceberg(bench),
        "diff" => diff(bench),
        _ => {
            let shape = LARGE.into_iter().find(|shape| shape.name == name);
            let goals =
                vec![Goal::Faster(SERVER, 1.3, BY_HAND), Goal::Faster(STREAM, 1.7, BY_HAND), STREAM_MEMORY];
            whole_tables(bench, shape.expect("one of names()"), goals)
        }
    }
}

/// Reads the scope once, so that the first contender does not pay for a cold cache.
pub fn warm(scope: &Scope) -> Result<u64> {
    crate::floor::read_and_discard(scope, &crate::floor::plan(scope)?)?;
    scope.source_rows()
}

fn everyone(scope: &Scope, title: String, peer_rounds: u32, goals: Vec<Goal>) -> Result<Table> {
    let rows = warm(scope)?;
    let mut field = vec![
        contenders::by_hand(scope, rows),
        contenders::floor(scope, rows)?,
        contenders::copy(SERVER, scope, rows, "server"),
        contenders::copy(STREAM, scope, rows, "stream"),
    ];
    field.extend(contenders::peers(scope, rows, peer_rounds));
    let outcomes = race(scope.bench, field, || Ok(()))?;
    Ok(Table::new(title, outcomes).of_rows(rows).against(BY_HAND).with_goals(goals))
}

fn contacts(bench: &Bench) -> Result<Table> {
    let scope = Scope::seed(bench, CONTACTS, Some(LARGE_TENANT))?;
    let goals = vec![
        Goal::Faster(SERVER, 2.0, BY_HAND),
        Goal::Faster(STREAM, 2.4, BY_HAND),
        Goal::Faster(STREAM, 1.0, PEER),
        STREAM_MEMORY,
    ];
    everyone(&scope, "Contacts, the large tenant".into(), bench.runs, goals)
}

fn whole_tables(bench: &Bench, shape: Shape, goals: Vec<Goal>) -> Result<Table> {
    let scope = Scope::seed(bench, shape, None)?;
    // No goal here depends on a peer, so one round of them is worth the minutes saved.
    everyone(&scope, shape.title.into(), 1, goals)
}

fn created(bench: &Bench) -> Result<Table> {
    let scope = &Scope::seed(bench, CONTACTS, None)?;
    let rows = warm(scope)?;
    let copy = |name, route| {
        contenders::creator(name, scope, rows, move || {
            clickferry(scope, &["copy", "--create", "--route", route])
        })
    };
    let mut field = vec![contenders::floor(scope, rows)?, copy(SERVER, "server"), copy(STREAM, "stream")];
    field.extend(contenders::apitap(scope, rows));
    let table =
        Table::new("All contacts, into a table that the tool creates", race(bench, field, || Ok(()))?);
    Ok(table
        .of_rows(rows)
        .against(APITAP)
        .with_goals([Goal::Faster(SERVER, 1.0, APITAP), Goal::Faster(STREAM, 1.25, APITAP)]))
}

fn tiny(bench: &Bench) -> Result<Table> {
    const COPY: &str = "`copy --all`";
    let scope = &Scope::seed(bench, TINY, None)?;
    let rows = scope.source_rows()?;
    scope.create_empty_target()?;
    clickferry(scope, &["copy"])?;
    let checked = |sample| scope.expect_target_rows(rows).map(|()| sample);
    let by_hand =
        || scope.in_clickhouse("TRUNCATE TABLE {table}").and_then(|()| contenders::insert_by_hand(scope));
    let field = vec![
        Contender::new(BY_HAND, || checked(measure(bench, by_hand)?)),
        Contender::new(COPY, || checked(clickferry(scope, &["copy"])?)),
    ];
    let outcomes = race(bench, field, || Ok(()))?;
    scope.drop_target()?;
    let table = Table::new(format!("A refresh of {} tiny tables", scope.tables.len()), outcomes);
    Ok(table.against(BY_HAND).with_goals([Goal::Faster(COPY, 2.0, BY_HAND)]))
}

/// Rounds with nothing to do.
fn idle(bench: &Bench) -> Result<Table> {
    const NAMES: [&str; 3] = ["one count", "a round, a tenth", "a round"];
    let scopes = [
        Scope::seed(bench, TENTH_OF_CONTACTS, Some(LARGE_TENANT))?,
        Scope::seed(bench, CONTACTS, Some(LARGE_TENANT))?,
    ];
    for scope in &scopes {
        scope.create_empty_target()?;
        clickferry(scope, &["sync"])?;
    }
    let field = vec![
        Contender::new(NAMES[0], || measure(bench, || scopes[1].source_rows().map(drop))),
        Contender::new(NAMES[1], || clickferry(&scopes[0], &["sync"])),
        Contender::new(NAMES[2], || clickferry(&scopes[1], &["sync"])),
    ];
    let outcomes = race(bench, field, || Ok(()))?;
    scopes.iter().try_for_each(Scope::drop_target)?;
    let goals = [Goal::AtMostTimes(NAMES[2], 0.4, NAMES[0]), Goal::AtMostTimes(NAMES[2], 1.3, NAMES[1])];
    Ok(Table::new("A round with nothing to do in the large tenant", outcomes).with_goals(goals))
}

fn small_tenant(bench: &Bench) -> Result<Table> {
    let scope = Scope::seed(bench, CONTACTS, Some(SMALL_TENANT))?;
    warm(&Scope { tenant: None, ..scope.clone() })?;
    let rows = scope.source_rows()?;
    let field = vec![
        contenders::table_scan(&scope),
        contenders::by_hand(&scope, rows),
        contenders::copy(SERVER, &scope, rows, "server"),
        contenders::copy(STREAM, &scope, rows, "stream"),
    ];
    let goals = [SERVER, STREAM].map(|route| Goal::Faster(route, 2.0, TABLE_SCAN));
    let table = Table::new("Contacts, a small tenant", race(bench, field, || Ok(()))?);
    Ok(table.of_rows(rows).against(TABLE_SCAN).with_goals(goals))
}

fn tenfold(bench: &Bench) -> Result<Table> {
    let small = Scope::seed(bench, TENTH_OF_CONTACTS, Some(LARGE_TENANT))?;
    let large = Scope::seed(bench, CONTACTS, Some(LARGE_TENANT))?;
    let (few, many) = (warm(&small)?, warm(&large)?);
    let (server_tenth, stream_tenth) = ("server route, a tenth", "stream route, a tenth");
    let field = vec![
        contenders::copy(server_tenth, &small, few, "server"),
        contenders::copy(SERVER, &large, many, "server"),
        contenders::copy(stream_tenth, &small, few, "stream"),
        contenders::copy(STREAM, &large, many, "stream"),
    ];
    let table = Table::new("Ten times the contacts", race(bench, field, || Ok(()))?);
    Ok(table.with_goals([
        Goal::AtMostTimes(SERVER, 11.0, server_tenth),
        Goal::AtMostTimes(STREAM, 11.0, stream_tenth),
        Goal::PeakMib(stream_tenth, 150.0),
        STREAM_MEMORY,
    ]))
}

fn command<'a>(scope: &'a Scope, arguments: &'a [&str]) -> Contender<'a> {
    Contender::new(format!("`{}`", arguments.join(" ")), || clickferry(scope, arguments))
}

fn checks(bench: &Bench) -> Result<Table> {
    let scope = Scope::seed(bench, CONTACTS, Some(LARGE_TENANT))?;
    scope.create_empty_target()?;
    clickferry(&scope, &["copy"])?;
    const CRC: &str = "one CRC32 by hand";
    let crc = format!(
        "SELECT BIT_XOR(CRC32(CONCAT_WS(',', id, org_id, segment, email, first_name, company, stage, overwritten,
           is_marketing, score, revenue, props, created_at, updated_at))) FROM {{table}} WHERE {}",
        scope.condition()
    );
    let field = vec![
        Contender::new(CRC, || measure(bench, || scope.in_mysql(&crc))),
        command(&scope, &["verify"]),
        command(&scope, &["verify", "--checksum"]),
        command(&scope, &["copy", "--dry-run"]),
    ];
    let outcomes = race(bench, field, || Ok(()))?;
    scope.drop_target()?;
    Ok(Table::new("Checks on the large tenant", outcomes).with_goals([Goal::Faster(
        "`verify --checksum`",
        1.5,
        CRC,
    )]))
}

fn diff(bench: &Bench) -> Result<Table> {
    let scope = Scope::seed(bench, TINY, None)?;
    scope.create_empty_target()?;
    let diff = Contender::new("`diff --all`", || clickferry(&scope, &["diff"]));
    let outcomes = race(bench, vec![diff], || Ok(()))?;
    scope.drop_target()?;
    Ok(Table::new(format!("Schemas of {} tables", scope.tables.len()), outcomes))
}

/// Each contender keeps a target of its own, and in each round all catch up with one change.
fn sync(bench: &Bench) -> Result<Table> {
    const BY_BINLOG: &[&str] = &["sync"];
    const BY_VERSION: &[&str] = &["sync", "--version-column", "updated_at"];
    let source = Scope::seed(bench, CONTACTS, Some(LARGE_TENANT))?;
    let change = || source.in_mysql(include_str!("sql/change.mysql.sql"));
    let restore = || source.in_mysql(include_str!("sql/restore.mysql.sql"));
    let targets = ["sync_by_hand", "sync_by_binlog", "sync_by_version"]
        .map(|database| Scope { target_database: database.into(), ..source.clone() });
    targets.iter().try_for_each(Scope::create_empty_target)?;
    let [by_hand, by_binlog, by_version] = &targets;
    source.in_mysql(include_str!("sql/originals.mysql.sql"))?;
    contenders::insert_by_hand(by_hand)?;

    let checked = |scope: &Scope, sample| expect_same_sums(scope).map(|()| sample);
    let reload = || {
        let delete = format!("DELETE FROM {{table}} WHERE org_id = '{LARGE_TENANT}'");
        by_hand.in_clickhouse(&delete)?;
        contenders::insert_by_hand(by_hand)
    };
    let (binlog, version) = ("`sync`", "`sync --version-column`");
    let baseline = "delete and reinsert by hand";
    let field = vec![
        Contender::new(binlog, || checked(by_binlog, clickferry(by_binlog, BY_BINLOG)?)),
        Contender::new(version, || checked(by_version, clickferry(by_version, BY_VERSION)?)),
        Contender::new(baseline, || checked(by_hand, measure(bench, reload)?)),
    ];
    let outcomes = race(bench, field, || {
        restore()?;
        clickferry(by_binlog, BY_BINLOG)?;
        clickferry(by_version, BY_VERSION)?;
        change()
    });
    restore()?;
    targets.iter().try_for_each(Scope::drop_target)?;

    let table = Table::new("15,032 scattered changes in the large tenant", outcomes?);
    Ok(table
        .against(baseline)
        .with_goals([Goal::Faster(binlog, 20.0, baseline), Goal::Faster(version, 4.0, baseline)]))
}

/// Most of the changes leave the count as it was, so a count alone would prove little.
fn expect_same_sums(scope: &Scope) -> Result<()> {
    let (servers, table) = (&scope.bench.servers, &scope.tables[0]);
    let source = servers.mysql.value(&format!(
        "SELECT CONCAT_WS('\t', COUNT(*), SUM(id), COUNT(company), ROUND(SUM(revenue) * 100))
         FROM {}.{table} FORCE INDEX (PRIMARY) WHERE {}",
        scope.shape.name,
        scope.condition()
    ));
    let target = servers.clickhouse.query(&format!(
        "SELECT count(), sum(id), count(company), toInt64(sum(revenue) * 100) FROM {}.{table}",
        scope.target_database
    ));
    ensure!(source == target, "MySQL sums to {source:?}, ClickHouse to {target:?}");
    Ok(())
}
