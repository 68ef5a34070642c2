//! Whatever is written meanwhile, the rows that are published are those of one moment of MySQL.

mod checks;
mod failover;
mod history;
mod proofs;

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use clickferry_sandbox::{Pair, READER, READER_PASSWORD};
use mysql::prelude::Queryable;

use crate::rows::Comparison;
use crate::safety::orders::repeating;
use crate::support::{Cli, MYSQL_URL, database, numbers};

/// Enough for two key ranges.
const ROWS: u64 = 54_000;
const TENANTS: &str = "--table accounts --create --tenant 1 --tenant 2";

/// Each keeps the count and the sum of tenants 1 and 2 together.
#[derive(Debug, Clone, Copy)]
enum Writer {
    Transfers,
    Replaces,
    KeyUpdates,
    TenantMoves,
}

impl Writer {
    const ALL: [Self; 4] = [Self::Transfers, Self::Replaces, Self::KeyUpdates, Self::TenantMoves];

    fn statement(self, rows: u64, random: &mut fastrand::Rng) -> String {
        let (a, b) = (random.u64(1..=rows / 2), random.u64(rows / 2 + 1..=rows));
        let either = if random.bool() { a } else { b };
        match self {
            Self::Transfers => format!(
                "BEGIN; UPDATE accounts SET balance = balance - {a} WHERE code = {a};
                 UPDATE accounts SET balance = balance + {a} WHERE code = {b}; COMMIT"
            ),
            Self::Replaces => format!(
                "REPLACE INTO accounts (org_id, code, balance) SELECT org_id, code, balance FROM accounts WHERE code = {either}"
            ),
            Self::KeyUpdates => format!(
                "UPDATE IGNORE accounts SET id = {} WHERE code = {either}",
                2 * random.u64(..rows) + 1
            ),
            Self::TenantMoves => format!("UPDATE accounts SET org_id = 3 - org_id WHERE code = {either}"),
        }
    }
}

struct Accounts {
    pair: Pair,
    rows: u64,
    /// Each spell of writing has its own, or it would set the keys that the last one had set, and change nothing.
    seed: AtomicU64,
}

impl Deref for Accounts {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        &self.pair
    }
}

impl Accounts {
    fn new() -> Self {
        Self::on(database(), ROWS, "InnoDB")
    }

    fn on(pair: Pair, rows: u64, engine: &str) -> Self {
        pair.mysql(&format!(
            "CREATE TABLE accounts (id BIGINT AUTO_INCREMENT PRIMARY KEY, org_id INT NOT NULL, code INT NOT NULL UNIQUE,
               balance BIGINT NOT NULL, updated_at TIMESTAMP(6) NOT NULL DEFAULT NOW(6) ON UPDATE NOW(6)) ENGINE = {engine};
             INSERT INTO accounts SELECT 2 * n, 1 + n % 2, n, 100, '2025-01-01' + INTERVAL n MINUTE FROM {} ORDER BY n;
             ANALYZE TABLE accounts",
            numbers(rows)
        ));
        Self { pair, rows, seed: AtomicU64::new(7) }
    }

    /// Runs the action while the writers take turns. `setup` starts their session.
    fn while_writing<T>(&self, setup: &str, writers: &[Writer], action: impl FnOnce() -> T) -> T {
        let mut random = fastrand::Rng::with_seed(self.seed.fetch_add(1, Ordering::Relaxed));
        let mut session = self.mysql_connection();
        session.query_drop(format!("DO 0; {setup}")).unwrap();
        let mut write = move |n: u64| {
            let statement = writers[n as usize % writers.len()].statement(self.rows, &mut random);
            session.query_drop(statement).unwrap()
        };
        write(0);
        repeating(Duration::from_millis(5), write, action)
    }

    #[track_caller]
    fn assert_invariant(&self, after: &dyn std::fmt::Display) {
        let found = self.clickhouse("SELECT count(), uniqExact(code), sum(balance) FROM accounts");
        assert_eq!(found, format!("{0}\t{0}\t{1}", self.rows, 100 * self.rows), "after\n{after}");
    }

    #[track_caller]
    fn assert_mirrored(&self) {
        assert_eq!(Comparison::of_table(self, "accounts", &[]).difference(self), None);
    }

    fn await_quiet(&self) {
        self.mysql("DO SLEEP(2.1)");
    }
}

/// For a user who may not read the binlog.
fn select_only(pair: &Pair) -> Cli {
    let user = format!("select_{}", pair.name());
    pair.mysql(&format!(
        "CREATE USER IF NOT EXISTS {user} IDENTIFIED BY '{READER_PASSWORD}'; GRANT SELECT ON {}.* TO {user}",
        pair.name()
    ));
    Cli::new(pair).env(MYSQL_URL, pair.mysql_url().replacen(READER, &user, 1))
}

/// How the binary reaches the servers, its command, and how it must have had its moment.
type Way = (fn(&Pair) -> Cli, &'static str, &'static str);

const WAYS: [Way; 8] = [
    (Cli::new, "copy --route server", "read again in a snapshot"),
    (Cli::new, "copy --route stream", "read again in a snapshot"),
    (Cli::new, "sync", "changed, by the binlog"),
    (select_only, "copy --route server", "read in one statement"),
    (select_only, "copy --route stream", "read in one snapshot"),
    (select_only, "sync --version-column updated_at", "changed, by updated_at"),
    (Cli::one_tunnel, "copy", "read in one statement"),
    (Cli::one_tunnel, "sync --version-column updated_at", "moment"),
];

/// `CLICKFERRY_MOMENTS=20` makes that many runs under each writer alone, on a larger table.
#[test]
fn every_run_keeps_the_count_and_the_sum() {
    let (runs, rows, mixes): (u32, _, Vec<&[Writer]>) = match std::env::var("CLICKFERRY_MOMENTS") {
        Ok(runs) => (runs.parse().unwrap(), 200_000, Writer::ALL.chunks(1).collect()),
        Err(_) => (1, ROWS, vec![&Writer::ALL]),
    };
    for writers in mixes {
        let accounts = Accounts::on(database(), rows, "InnoDB");
        for (cli, command, how) in WAYS {
            let cli = cli(&accounts);
            accounts.while_writing("", writers, || {
                for _ in 0..runs {
                    let outcome = cli.run(&format!("{command} {TENANTS}"));
                    accounts.assert_invariant(outcome.ok().says(how));
                }
            });
            println!("{writers:?}: {runs} exact runs of `{command}`, {how}");
        }
    }
}

/// `CLICKFERRY_SANDBOX_MYSQL` and `CLICKFERRY_SANDBOX_CLICKHOUSE` choose other servers for the rest.
#[test]
fn so_it_does_on_mariadb_and_the_oldest_clickhouse() {
    let mysql = clickferry_sandbox::Mysql::builder().version("mariadb").time_zone("+00:00").start();
    let accounts = Accounts::on(Pair::new(&mysql, &crate::servers::OLDEST), ROWS, "InnoDB");
    let ways: [Way; 5] = [WAYS[0], WAYS[2], (select_only, "copy", "read in one snapshot"), WAYS[5], WAYS[6]];
    for (cli, command, how) in ways {
        let outcome =
            accounts.while_writing("", &Writer::ALL, || cli(&accounts).run(&format!("{command} {TENANTS}")));
        accounts.assert_invariant(outcome.ok().says(how));
    }
}
