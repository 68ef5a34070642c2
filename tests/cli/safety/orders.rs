//! One table of three tenants on both servers, and a way to tell whether their rows agree.

use std::ops::Deref;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use clickferry_sandbox::Pair;

use super::gate::Gate;
use crate::support::{
    CLICKHOUSE_URL, Cli, ROUTES, Running, assert_no_staging, database, numbers, wait_until,
};

pub const ROWS_PER_TENANT: u64 = 400;
pub const COLUMNS: &str = "id Int64, org_id Int32, version Int32, day Date";
pub const SHARED_PARTS: &str = "ENGINE = MergeTree ORDER BY (org_id, id)";
pub const EVERYTHING: &str = "TRUE";
pub const TENANT: &str = "org_id = 1";
pub const COPY_TENANT: &str = "copy --table orders --tenant 1";
/// About three ranges of two seconds each.
pub const SLOW_COPY: &str = "copy --table orders --tenant 1 --jobs 1 --max-rows-per-second 60";
/// Only in a statement that loads a key range, on either route.
pub const LOAD: &str = "`id:raw`";
pub const INSERT_INTO_TARGET: &str = "`.`orders` (`id`";

/// The ways to publish, each with a target and a command that lead to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Exchange,
    ReplacePartition,
    Swap,
    InPlace,
    DeleteThenInsert,
}

impl Step {
    pub const ALL: [Self; 5] =
        [Self::Exchange, Self::ReplacePartition, Self::Swap, Self::InPlace, Self::DeleteThenInsert];

    pub fn command(self) -> &'static str {
        match self {
            Self::Exchange => "copy --table orders --replace",
            Self::ReplacePartition | Self::Swap | Self::InPlace => COPY_TENANT,
            Self::DeleteThenInsert => "copy --table orders --tenant 1 --views fire",
        }
    }

    pub fn scope(self) -> &'static str {
        if self == Self::Exchange { EVERYTHING } else { TENANT }
    }

    /// Only in the first statement that changes the target.
    pub fn statement(self) -> &'static str {
        match self {
            Self::Exchange | Self::Swap => "EXCHANGE TABLES",
            Self::ReplacePartition => "REPLACE PARTITION",
            Self::InPlace => "the columns changed during the copy",
            Self::DeleteThenInsert => "DELETE WHERE `org_id`",
        }
    }
}

/// MySQL holds version 2 of every row at first, and ClickHouse version 1.
pub struct Orders(Pair);

impl Deref for Orders {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        &self.0
    }
}

impl Orders {
    /// On the shared servers, with tenants that share parts.
    pub fn new() -> Self {
        Self::with_target(database(), SHARED_PARTS)
    }

    pub fn for_step(pair: Pair, step: Step) -> Self {
        let orders = Self::with_target(
            pair,
            match step {
                Step::ReplacePartition => "ENGINE = MergeTree PARTITION BY org_id ORDER BY id",
                // Block numbers rule a swap out.
                Step::InPlace => {
                    "ENGINE = MergeTree PARTITION BY toYYYYMM(day) ORDER BY (org_id, id) SETTINGS enable_block_number_column = 1"
                }
                _ => "ENGINE = MergeTree PARTITION BY toYYYYMM(day) ORDER BY (org_id, id)",
            },
        );
        if step == Step::DeleteThenInsert {
            orders.clickhouse(
                "CREATE MATERIALIZED VIEW feed ENGINE = MergeTree ORDER BY id
                 AS SELECT id, version FROM orders",
            );
        }
        orders
    }

    pub fn with_target(pair: Pair, engine: &str) -> Self {
        let orders = Self::without_target(pair);
        orders.clickhouse(&format!("CREATE TABLE orders ({COLUMNS}) {engine}"));
        orders.insert_old_rows();
        orders
    }

    pub fn without_target(pair: Pair) -> Self {
        pair.mysql(&format!(
            "CREATE TABLE orders (id BIGINT PRIMARY KEY, org_id INT NOT NULL,
               version INT NOT NULL, day DATE NOT NULL, KEY (org_id));
             INSERT INTO orders SELECT n, 1 + n % 3, 2, '2024-01-01' + INTERVAL n % 80 DAY FROM {}",
            numbers(3 * ROWS_PER_TENANT)
        ));
        Self(pair)
    }

    pub fn insert_old_rows(&self) {
        self.clickhouse(&format!(
            "INSERT INTO orders (id, org_id, version, day)
             SELECT number, 1 + number % 3, 1, toDate('2024-01-01') + number % 80
             FROM numbers(1, {}) SETTINGS distributed_foreground_insert = 1",
            3 * ROWS_PER_TENANT
        ));
    }

    /// Makes every row in ClickHouse an old one.
    pub fn change_source(&self) {
        self.mysql("UPDATE orders SET version = version + 1");
    }

    pub fn cli(&self, route: &str) -> Cli {
        Cli::new(self).flag("--route").flag(route)
    }

    /// A gate in front of ClickHouse, and a command line that goes through it.
    pub fn gated(&self, route: &str) -> (Gate, Cli) {
        let gate = Gate::start(self.clickhouse_server().port());
        let url = self.clickhouse_url_at(gate.port());
        (gate, self.cli(route).env(CLICKHOUSE_URL, url))
    }

    /// The count and a hash of the rows that meet a condition.
    pub fn source(&self, condition: &str) -> String {
        self.mysql_value(&digest("orders", condition))
    }

    /// Like [`source`](Self::source), once the deletes that ClickHouse has accepted are done.
    pub fn target(&self, condition: &str) -> String {
        self.target_in("orders", condition)
    }

    pub fn target_in(&self, table: &str, condition: &str) -> String {
        let pending = "SELECT count() FROM system.mutations
                       WHERE database = currentDatabase() AND NOT is_done";
        wait_until("mutations end", || self.clickhouse(pending) == "0");
        self.clickhouse(&digest(table, condition))
    }

    /// The action must make the scope equal to MySQL's, touch nothing else and leave no staging.
    #[track_caller]
    pub fn refreshes(&self, scope: &str, action: impl FnOnce()) {
        let outside = format!("NOT ({scope})");
        let others = self.target(&outside);
        assert_ne!(self.target(scope), self.source(scope), "nothing to do");
        action();
        assert_eq!(self.target(scope), self.source(scope), "the scope differs");
        assert_eq!(self.target(&outside), others, "other tenants changed");
        assert_no_staging(self);
    }

    /// The action must leave every row as it was, and no staging.
    #[track_caller]
    pub fn keeps(&self, action: impl FnOnce()) {
        let old = self.target(EVERYTHING);
        action();
        assert_eq!(self.target(EVERYTHING), old, "the target changed");
        assert_no_staging(self);
    }
}

/// The same text is valid, and gives the same result, on both servers.
pub fn digest(table: &str, condition: &str) -> String {
    format!(
        "SELECT concat(count(*), ' rows, hash ',
                coalesce(sum(CRC32(concat(id, ',', org_id, ',', version, ',', day))), 0))
         FROM {table} WHERE {condition}"
    )
}

/// Runs a test for both routes side by side, since most of these tests mostly wait.
pub fn on_both_routes(test: impl Fn(&'static str) + Sync) {
    std::thread::scope(|scope| {
        for route in ROUTES {
            let (test, thread) = (&test, std::thread::Builder::new().name(route.into()));
            thread.spawn_scoped(scope, move || test(route)).unwrap();
        }
    });
}

/// Calls `write(1)`, `write(2)` and so on, in another thread, for as long as the action takes.
pub fn repeating<T>(pause: Duration, write: impl FnMut(u64) + Send, action: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let (_until_dropped, stop) = mpsc::channel::<()>();
        let goes_on = move |_: &u64| stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
        scope.spawn(move || (1..).take_while(goes_on).for_each(write));
        action()
    })
}

pub fn signal(run: &Running, signal: libc::c_int) {
    signal_process(run.pid(), signal);
}

pub fn signal_process(child: u32, signal: libc::c_int) {
    // SAFETY: a plain system call, aimed at a child of this process.
    unsafe { libc::kill(child as libc::pid_t, signal) };
}
