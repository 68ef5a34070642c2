//! `sync` round after round, on a table under continuous writes.

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clickferry_sandbox::Pair;
use mysql::prelude::Queryable;

use crate::Bench;
use crate::measure::{Outcome, Sample, measure, measure_command};
use crate::report::{Goal, Table};

const ROWS: u64 = 100_000;
/// A round starts once the writer has made this many changes since the last.
const CHANGES_PER_ROUND: u64 = 900;
const REPORTS: usize = 100;
const EVERY_TENTH: [&str; 7] =
    ["round 1", "round 10", "round 20", "round 30", "round 40", "round 50", "round 60"];

struct Orders<'a> {
    bench: &'a Bench,
    pair: Pair,
    rows: u64,
    written: AtomicU64,
}

impl<'a> Orders<'a> {
    fn seed(bench: &'a Bench) -> Self {
        let (servers, rows) = (&bench.servers, ROWS * bench.percent / 100);
        servers.mysql.execute(include_str!("sql/setup.mysql.sql"));
        servers.mysql.execute("DROP DATABASE IF EXISTS live");
        let pair = servers.database_named("live");
        pair.mysql(&include_str!("sql/orders.mysql.sql").replace("{rows}", &rows.to_string()));
        Self { bench, pair, rows, written: AtomicU64::new(0) }
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.bench.clickferry);
        command.args(line.split_whitespace()).args(["--table", "orders"]);
        command.env("CLICKFERRY_MYSQL_URL", self.pair.mysql_url());
        command.env("CLICKFERRY_CLICKHOUSE_URL", self.pair.clickhouse_url());
        command
    }

    fn run(&self, line: &str) -> Result<Sample> {
        measure_command(self.bench, self.command(line))
    }

    /// About a thousand changes a second: updates, inserts, deletes and new keys.
    fn while_writing<T>(&self, work: impl FnOnce() -> T) -> T {
        let done = AtomicBool::new(false);
        let write = || {
            let mut session = self.pair.mysql_connection();
            while !done.load(Ordering::Relaxed) {
                let n = self.written.fetch_add(10, Ordering::Relaxed);
                let id = |step: u64| 1 + (n + step) * 7919 % (self.rows - 1);
                let updated: Vec<String> = (3..10).map(|step| id(step).to_string()).collect();
                let (updated, new) = (updated.join(", "), self.rows + n);
                let statements = format!(
                    "BEGIN; UPDATE orders SET status = 'paid', total = total + 1 WHERE id IN ({updated});
                     INSERT INTO orders (id, status, total) VALUES ({new}, 'new', 1);
                     DELETE FROM orders WHERE id = {}; UPDATE orders SET id = {new} + 1 WHERE id = {}; COMMIT",
                    id(1),
                    id(2)
                );
                session.query_drop(statements).expect("MySQL takes the writes");
                thread::sleep(Duration::from_millis(8));
            }
        };
        thread::scope(|scope| {
            scope.spawn(write);
            let result = work();
            done.store(true, Ordering::Relaxed);
            result
        })
    }

    fn await_changes(&self) {
        let goal = self.written.load(Ordering::Relaxed) + CHANGES_PER_ROUND * self.bench.percent / 100;
        while self.written.load(Ordering::Relaxed) < goal {
            thread::sleep(Duration::from_millis(10));
        }
    }
}

fn outcome(name: &str, sample: Sample) -> Outcome {
    Outcome { name: name.into(), median: Ok(sample), peer: false }
}

/// Reports must stay as fast as after the first round, which is the full copy.
pub fn reports(bench: &Bench, versioned: bool) -> Result<Table> {
    let orders = Orders::seed(bench);
    let (sync, rows) = match versioned {
        true => ("sync --create --versioned", "orders FINAL WHERE _sync_is_deleted = 0"),
        false => ("sync --create", "orders"),
    };
    let report = format!("SELECT status, count(), sum(total) FROM {rows} GROUP BY status");
    let reports = || {
        (0..REPORTS).for_each(|_| drop(orders.pair.clickhouse(&report)));
        Ok(())
    };
    let mut outcomes = Vec::new();
    orders.while_writing(|| {
        (1..=60).try_for_each(|round| {
            orders.await_changes();
            orders.run(sync)?;
            if let Some(name) = EVERY_TENTH.iter().find(|name| **name == format!("round {round}")) {
                outcomes.push(outcome(name, measure(bench, reports)?));
            }
            anyhow::Ok(())
        })
    })?;
    orders.run(sync)?;
    orders.run("verify --checksum")?;
    let engine = if versioned { "a versioned table, with FINAL" } else { "a MergeTree" };
    let goals: Vec<Goal> =
        EVERY_TENTH[1..].iter().map(|name| Goal::AtMostTimes(name, 2.0, EVERY_TENTH[0])).collect();
    Ok(Table::new(
        format!("{REPORTS} counts and sums by status on {engine}, over 60 rounds of `sync`"),
        outcomes,
    )
    .with_goals(goals))
}

pub fn wear(bench: &Bench) -> Result<Table> {
    let orders = Orders::seed(bench);
    let round = |line: &str| {
        let output = orders.command(line).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    };
    orders.while_writing(|| (0..300).try_for_each(|_| round("sync --create")))?;
    round("sync")?;
    orders.pair.clickhouse("RENAME TABLE orders TO worn");
    round("copy --create")?;
    let sums = |table: &str| {
        orders.pair.clickhouse(&format!("SELECT count(), sum(cityHash64(id, status, total)) FROM {table}"))
    };
    ensure!(sums("worn") == sums("orders"), "the rounds have left other rows than a copy");
    let report = "SELECT status, count(), sum(total) FROM {table} GROUP BY status";
    crate::refresh::against_fresh(
        bench,
        "300 rounds of `sync`",
        [("live", "worn"), ("live", "orders")],
        report,
    )
}

/// From a commit in MySQL until a query in ClickHouse shows it.
pub fn freshness(bench: &Bench) -> Result<Table> {
    const CHANGES: u64 = 15;
    const PATIENCE: Duration = Duration::from_secs(60);
    let (orders, slowest) = (Orders::seed(bench), "slowest of 15 changes");
    orders.run("sync --create")?;
    let mut follower = orders.command("sync --every 2s --quiet").stdout(Stdio::null()).spawn()?;
    let change = |n: u64| {
        // So that the changes fall on every part of the period.
        thread::sleep(Duration::from_millis(n * 2000 / CHANGES));
        measure(bench, || {
            let started = Instant::now();
            orders.pair.mysql(&format!("UPDATE orders SET note = '{n}' WHERE id = 0"));
            while orders.pair.clickhouse("SELECT note FROM orders WHERE id = 0") != n.to_string() {
                ensure!(started.elapsed() < PATIENCE, "the change never arrived");
                thread::sleep(Duration::from_millis(25));
            }
            Ok(())
        })
    };
    let samples: Result<Vec<Sample>> = orders.while_writing(|| (0..CHANGES).map(change).collect());
    follower.kill()?;
    follower.wait()?;
    let mut samples = samples?;
    samples.sort_by(|a, b| a.wall.total_cmp(&b.wall));
    let outcomes =
        vec![outcome("median", samples[samples.len() / 2]), outcome(slowest, samples[samples.len() - 1])];
    Ok(Table::new("Until a change is visible, under `sync --every 2s`", outcomes)
        .with_goals([Goal::Within(slowest, 5.0)]))
}

/// With few keys the changes are applied, and with many the key set is given up for a full copy.
pub fn memory(bench: &Bench) -> Result<Table> {
    let (few, many) = ("on a fifth of the rows", "on half a million keys");
    let orders = Orders::seed(bench);
    let (rows, mut outcomes) = (orders.rows, Vec::new());
    let updates = format!("UPDATE orders SET total = total + 1 WHERE id < {rows} / 5;").repeat(50);
    let passing = |n: u64| {
        format!(
            "INSERT INTO orders (id, status, total) SELECT id + {n} * {rows}, status, total FROM orders WHERE id < {rows} / 2;
             DELETE FROM orders WHERE id >= {rows};"
        )
    };
    orders.run("sync --create")?;
    for (name, changes) in [(few, updates), (many, (1..=10).map(passing).collect())] {
        orders.pair.mysql(&changes);
        outcomes.push(outcome(name, orders.run("sync")?));
        orders.run("verify --checksum")?;
    }
    let goals = [few, many].map(|name| Goal::PeakMib(name, 150.0));
    Ok(Table::new("`sync` over a binlog of a million changes", outcomes).with_goals(goals))
}
