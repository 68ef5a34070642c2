//! Refreshes inside a full target, and what many of them leave behind.

use std::ops::Range;
use std::process::Command;

use anyhow::{Result, ensure};
use clickferry_sandbox::{Pair, READER, READER_PASSWORD};

use crate::Bench;
use crate::contenders::{BY_HAND, clickferry, command};
use crate::measure::{Contender, Sample, measure, measure_command, race};
use crate::report::{Goal, Table};
use crate::shapes::{CONTACTS, LARGE_TENANT, SMALL_TENANT, Scope};

const COPY: &str = "`copy`";
const STREAMED: &str = "`copy --route stream`";
const SMALL_TENANTS: Range<u32> = SMALL_TENANT..SMALL_TENANT + 200;
const FRESH: &str = "a fresh copy";

fn with_tenants(mut command: Command, tenants: Range<u32>) -> Command {
    command.args(tenants.map(|tenant| format!("--tenant={tenant}")));
    command
}

/// All contacts, merged, in the table `filled`. Each run starts from a clone of it.
fn filled(bench: &Bench) -> Result<Scope<'_>> {
    let scope = Scope::seed(bench, CONTACTS, None)?;
    if scope.in_clickhouse("DESCRIBE filled").is_err() {
        scope.create_empty_target()?;
        clickferry(&scope, &["copy"])?;
        scope.in_clickhouse("OPTIMIZE TABLE {table} FINAL")?;
        scope.in_clickhouse("RENAME TABLE {table} TO filled")?;
    }
    Ok(scope)
}

fn refill(scope: &Scope) -> Result<()> {
    scope.create_empty_target()?;
    scope.in_clickhouse("ALTER TABLE {table} ATTACH PARTITION tuple() FROM filled")
}

fn expect_all_contacts(scope: &Scope) -> Result<()> {
    let sums = |table: &str| format!("(SELECT (count(), sum(cityHash64(id, email, stage))) FROM {table})");
    scope.in_clickhouse(&format!("SELECT throwIf({} != {})", sums("{table}"), sums("filled")))
}

pub fn small_tenant(bench: &Bench) -> Result<Table> {
    against_hand(bench, "a small tenant", SMALL_TENANT..SMALL_TENANT + 1, 5.0)
}

pub fn many_tenants(bench: &Bench) -> Result<Table> {
    against_hand(bench, "200 tenants", SMALL_TENANTS, 2.0)
}

pub fn large_tenant(bench: &Bench) -> Result<Table> {
    against_hand(bench, "the large tenant", LARGE_TENANT..LARGE_TENANT + 1, 2.0)
}

fn against_hand(bench: &Bench, title: &str, tenants: Range<u32>, goal: f64) -> Result<Table> {
    let scope = &filled(bench)?;
    let list =
        |quote: &str| tenants.clone().map(|id| format!("{quote}{id}{quote}")).collect::<Vec<_>>().join(", ");
    let by_hand = || {
        let delete = format!(
            "ALTER TABLE {{table}} DELETE WHERE org_id IN ({}) SETTINGS mutations_sync = 1",
            list("'")
        );
        scope.in_clickhouse(&delete)?;
        scope.in_clickhouse(&format!(
            "INSERT INTO {{table}} SELECT {} FROM mysql('{}', '{}', '{{table}}', '{READER}', '{READER_PASSWORD}')
             WHERE org_id IN ({})",
            CONTACTS.select_list,
            bench.servers.mysql.address(),
            CONTACTS.name,
            list("")
        ))
    };
    let copy = |arguments| measure_command(bench, with_tenants(command(scope, arguments), tenants.clone()));
    let checked = |run: &dyn Fn() -> Result<Sample>| {
        let sample = refill(scope).and_then(|()| run())?;
        expect_all_contacts(scope).map(|()| sample)
    };
    let field = vec![
        Contender::new(BY_HAND, || checked(&|| measure(bench, by_hand))),
        Contender::new(COPY, || checked(&|| copy(&["copy"]))),
        Contender::new(STREAMED, || checked(&|| copy(&["copy", "--route", "stream"]))),
    ];
    let table = Table::new(format!("Refresh of {title}, among all contacts"), race(bench, field, || Ok(()))?);
    scope.drop_target()?;
    Ok(table.against(BY_HAND).with_goals([Goal::Faster(COPY, goal, BY_HAND)]))
}

/// A table of 40,000 rows, copied once.
struct Spread<'a> {
    bench: &'a Bench,
    pair: Pair,
    tenants: u32,
}

impl<'a> Spread<'a> {
    fn new(bench: &'a Bench, tenants: u32, partitions: u32) -> Result<Self> {
        bench.servers.mysql.execute(include_str!("sql/setup.mysql.sql"));
        let name = format!("spread_{tenants}_{partitions}_{}", fastrand::u32(..));
        let pair = bench.servers.database_named(&name);
        pair.mysql(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, org_id INT NOT NULL, day DATE NOT NULL, n INT NOT NULL, KEY (org_id));
             INSERT INTO t SELECT n, n % {tenants}, '2020-01-01' + INTERVAL n % {partitions} DAY, 0 FROM bench.numbers WHERE n < 40000"
        ));
        pair.clickhouse(
            "CREATE TABLE t (id Int32, org_id Int32, day Date, n Int32) PARTITION BY day ORDER BY id",
        );
        let spread = Self { bench, pair, tenants };
        spread.run("copy").map(|_| spread)
    }

    fn run(&self, command: &str) -> Result<Sample> {
        let mut line = Command::new(&self.bench.clickferry);
        line.args([command, "--table", "t"]);
        line.env("CLICKFERRY_MYSQL_URL", self.pair.mysql_url())
            .env("CLICKFERRY_CLICKHOUSE_URL", self.pair.clickhouse_url());
        measure_command(self.bench, with_tenants(line, 0..self.tenants))
    }

    fn with_ledger_rows(self, rows: u32) -> Self {
        let ledger = "_clickferry_ledger";
        self.pair.clickhouse(&format!(
            "INSERT INTO {ledger} SELECT first.* FROM (SELECT * FROM {ledger} WHERE result = 'ok' LIMIT 1) AS first, numbers({rows}) AS copies"
        ));
        self
    }

    /// Changes the rows that meet the condition, and runs the command.
    fn contender(&self, name: &str, command: &'static str, condition: &'static str) -> Contender<'_> {
        Contender::new(name, move || {
            self.pair.mysql(&format!("UPDATE t SET n = n + 1 WHERE {condition}"));
            let (sample, sums) = (self.run(command)?, "SELECT concat(count(*), ' ', sum(n)) FROM t");
            ensure!(self.pair.mysql_value(sums) == self.pair.clickhouse(sums), "the sums differ");
            Ok(sample)
        })
    }
}

pub fn scaling(bench: &Bench) -> Result<Table> {
    let pairs = [
        ["200 tenants", "2,000 tenants"],
        ["150 partitions", "1,500 partitions"],
        ["`sync` of a row, 150 partitions", "`sync` of a row, 1,500 partitions"],
        ["100,000 ledger rows", "1,000,000 ledger rows"],
    ];
    let tenants = [Spread::new(bench, 200, 1)?, Spread::new(bench, 2000, 1)?];
    let partitions = [Spread::new(bench, 1, 150)?, Spread::new(bench, 1, 1500)?];
    let ledgers = [
        Spread::new(bench, 1, 1)?.with_ledger_rows(100_000),
        Spread::new(bench, 1, 1)?.with_ledger_rows(1_000_000),
    ];
    let work = [
        (&tenants, "copy", "TRUE"),
        (&partitions, "copy", "TRUE"),
        (&partitions, "sync", "id = 7"),
        (&ledgers, "copy", "TRUE"),
    ];
    let field = pairs.iter().zip(work).flat_map(|(names, (tables, command, changed))| {
        names.iter().zip(tables).map(move |(name, table)| table.contender(name, command, changed))
    });
    let outcomes = race(bench, field.collect(), || Ok(()))?;
    let goals = pairs.map(|[few, many]| Goal::AtMostTimes(many, 11.0, few));
    let goals: Vec<Goal> = goals.into_iter().chain([Goal::Within(pairs[0][1], 10.0)]).collect();
    Ok(Table::new("Refresh of 40,000 rows, with ten times as many of one thing", outcomes).with_goals(goals))
}

/// Compares a much refreshed table with one that was copied once, from the same rows.
pub fn against_fresh(
    bench: &Bench,
    title: &str,
    [worn, fresh]: [(&str, &str); 2],
    report: &str,
) -> Result<Table> {
    const WORN: &str = "the table";
    let clickhouse = &bench.servers.clickhouse;
    let reports = |name, (database, table): (&str, &str)| {
        let sql = report.replace("{table}", &format!("{database}.{table}"));
        let run = move || {
            (0..20).for_each(|_| drop(clickhouse.query(&sql)));
            Ok(())
        };
        Contender::new(name, move || measure(bench, &run))
    };
    let outcomes = race(bench, vec![reports(FRESH, fresh), reports(WORN, worn)], || Ok(()))?;
    let parts = |(database, table): (&str, &str), figure: &str| {
        let sql = format!(
            "SELECT {figure} FROM system.parts WHERE database = '{database}' AND table = '{table}' AND active"
        );
        clickhouse.query(&sql).parse::<f64>()
    };
    let disk = parts(worn, "sum(bytes_on_disk)")? / parts(fresh, "sum(bytes_on_disk)")?;
    let goals = [
        Goal::AtMostTimes(WORN, 1.5, FRESH),
        Goal::Figure("its bytes, as a multiple of a fresh copy's", disk, 1.5),
        Goal::Figure("its parts, which would be over 100 without merges", parts(worn, "count()")?, 40.0),
    ];
    Ok(Table::new(format!("20 reports after {title}"), outcomes).with_goals(goals))
}

pub fn wear(bench: &Bench) -> Result<Table> {
    let scope = filled(bench)?;
    refill(&scope)?;
    for tenant in SMALL_TENANTS.take(100) {
        let status = with_tenants(command(&scope, &["copy", "--quiet"]), tenant..tenant + 1).output()?;
        ensure!(status.status.success(), "{}", String::from_utf8_lossy(&status.stderr));
    }
    expect_all_contacts(&scope)?;
    let tables = [(CONTACTS.name, CONTACTS.name), (CONTACTS.name, "filled")];
    let report = "SELECT stage, count(), sum(revenue) FROM {table} GROUP BY stage";
    let table = against_fresh(bench, "100 refreshes of single tenants", tables, report);
    scope.drop_target().and(table)
}
