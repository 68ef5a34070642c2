//! Runs of many tenants: over many tables, and with a database each.

use std::process::Command;

use anyhow::{Result, ensure};
use clickferry_sandbox::{Pair, READER, READER_PASSWORD};

use crate::Bench;
use crate::contenders::BY_HAND;
use crate::measure::{Contender, Sample, measure, measure_command, race};
use crate::report::{Goal, Table};

const TENANTS: u64 = 200;

fn database(bench: &Bench) -> Pair {
    bench.servers.mysql.execute(include_str!("sql/setup.mysql.sql"));
    bench.servers.database_named(&format!("tenants_{}", fastrand::u32(..)))
}

fn seed(pair: &Pair, table: &str, rows: u64) {
    pair.mysql(&format!(
        "CREATE TABLE {table} (id INT PRIMARY KEY, org_id INT NOT NULL, note VARCHAR(40) NOT NULL,
           total DECIMAL(10, 2) NOT NULL, KEY (org_id));
         INSERT INTO {table} SELECT n, n % {TENANTS}, MD5(n), n / 7 FROM bench.numbers WHERE n < {rows};
         ANALYZE TABLE {table}"
    ));
}

fn copy(bench: &Bench, pair: &Pair, flags: &[&str]) -> Result<Sample> {
    let mut line = Command::new(&bench.clickferry);
    line.args(["copy", "--all", "--create"]).args(flags);
    line.env("CLICKFERRY_MYSQL_URL", pair.mysql_url())
        .env("CLICKFERRY_CLICKHOUSE_URL", pair.clickhouse_url());
    measure_command(bench, line)
}

fn expect_rows(pair: &Pair, tables: &str, rows: u64, sample: Sample) -> Result<Sample> {
    let found = pair.clickhouse(&format!("SELECT count() FROM merge('^{tables}$')"));
    ensure!(found == rows.to_string(), "ClickHouse has {found} rows for {rows}");
    Ok(sample)
}

pub fn tables(bench: &Bench) -> Result<Table> {
    const WHOLE: &str = "`copy --all`";
    const BY_TENANT: &str = "`copy --all --all-tenants`";
    let (pair, tables, rows) = (&database(bench), 20, 500 * bench.percent);
    (0..tables).for_each(|table| seed(pair, &format!("t{table}"), rows));
    copy(bench, pair, &[])?;
    let contender = |name, flags: &'static [&str]| {
        Contender::new(name, move || expect_rows(pair, "t[0-9]+", tables * rows, copy(bench, pair, flags)?))
    };
    let outcomes =
        race(bench, vec![contender(WHOLE, &[]), contender(BY_TENANT, &["--all-tenants"])], || Ok(()))?;
    pair.mysql(&format!("DROP DATABASE {}", pair.name()));
    Ok(Table::new(format!("Refresh of {TENANTS} tenants in {tables} tables of {rows} rows"), outcomes)
        .against(WHOLE)
        .with_goals([Goal::AtMostTimes(BY_TENANT, 1.5, WHOLE)]))
}

pub fn databases(bench: &Bench) -> Result<Table> {
    const COPY: &str = "`copy --databases`";
    let (pair, rows) = (&database(bench), 50 * bench.percent);
    let home = |tenant: &str| format!("{}_of_{tenant}", pair.name());
    let homes: Vec<(u64, String)> = (0..TENANTS).map(|tenant| (tenant, home(&tenant.to_string()))).collect();
    for (_, home) in &homes {
        pair.mysql(&format!("CREATE DATABASE {home}"));
        seed(pair, &format!("{home}.t"), rows);
    }
    let ours = || copy(bench, pair, &["--databases", &home("{tenant}")]);
    ours()?;
    pair.clickhouse("CREATE TABLE by_hand AS t");
    pair.clickhouse("INSERT INTO by_hand SELECT * FROM t");
    let by_hand = || {
        for (tenant, home) in &homes {
            pair.clickhouse(&format!(
                "ALTER TABLE by_hand DELETE WHERE tenant = '{tenant}' SETTINGS mutations_sync = 1"
            ));
            pair.clickhouse(&format!(
                "INSERT INTO by_hand (tenant, id, org_id, note, total)
                 SELECT '{tenant}', id, org_id, note, total FROM mysql('{}', '{home}', 't', '{READER}', '{READER_PASSWORD}')",
                bench.servers.mysql.address()
            ));
        }
        Ok(())
    };
    let field = vec![
        Contender::new(BY_HAND, || expect_rows(pair, "by_hand", TENANTS * rows, measure(bench, by_hand)?)),
        Contender::new(COPY, || expect_rows(pair, "t", TENANTS * rows, ours()?)),
    ];
    let outcomes = race(bench, field, || Ok(()))?;
    homes.iter().for_each(|(_, home)| pair.mysql(&format!("DROP DATABASE {home}")));
    Ok(Table::new(format!("Refresh of {TENANTS} databases, each with a table of {rows} rows"), outcomes)
        .against(BY_HAND)
        .with_goals([Goal::Faster(COPY, 2.0, BY_HAND)]))
}
