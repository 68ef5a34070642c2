//! `sync`: after any round the scope is exact, by few keys where it can be, and else by a full copy.

mod binlog;
mod crashes;
mod fallbacks;
mod keys;
mod ordinary;
mod rounds;
mod sweep;
mod targets;
mod unseen;
mod versions;

use clickferry_sandbox::Pair;

use crate::rows::Comparison;
use crate::support::{Cli, Outcome, numbers};

const BY_VERSION: &str = "--version-column updated_at";

/// Row n of `items` belongs to tenant 1 + n % 2.
fn fill_items(pair: &Pair, rows: u64) {
    pair.mysql(&format!(
        "CREATE TABLE items (
           id BIGINT PRIMARY KEY, org_id INT NOT NULL, status VARCHAR(10) NOT NULL, amount INT, props JSON,
           updated_at TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6),
           KEY (org_id));
         INSERT INTO items SELECT n, 1 + n % 2, ELT(1 + n % 3, 'new', 'paid', 'sent'), NULLIF(n % 50, 0),
           JSON_OBJECT('n', n, 'text', REPEAT('x', 40)), '2025-01-01' + INTERVAL 2 * n SECOND
         FROM {}",
        numbers(rows)
    ));
}

/// One change of every kind: nine keys of tenant 1, and three of tenant 2.
const EVERY_CHANGE: &str = "
    UPDATE items SET status = 'void' WHERE id = 2;
    UPDATE items SET amount = NULL WHERE id = 4;
    UPDATE items SET amount = 7, props = JSON_SET(props, '$.n', 0) WHERE id = 50;
    DELETE FROM items WHERE id IN (6, 7);
    UPDATE items SET id = 900008 WHERE id = 8;
    UPDATE items SET org_id = 2 WHERE id = 10;
    UPDATE items SET org_id = 1 WHERE id = 11;
    INSERT INTO items (id, org_id, status) VALUES (900000, 1, 'new')";

/// Runs of `sync` on one scope, each followed by a comparison of the rows on both servers.
struct Syncer {
    cli: Cli,
    /// If empty, the scope's tables and tenants must be the same on both servers.
    expected: Vec<Comparison>,
    scope: String,
    flags: String,
}

impl Syncer {
    fn new(pair: &Pair, scope: &str, flags: &str) -> Self {
        Self::with(Cli::new(pair), scope, flags)
    }

    fn with(cli: Cli, scope: &str, flags: &str) -> Self {
        Self { cli, expected: Vec::new(), scope: scope.into(), flags: flags.into() }
    }

    /// For a target that is no mirror: two statements that must return the same rows.
    fn expecting(mut self, mysql: &str, clickhouse: &str) -> Self {
        self.expected.push(Comparison::new(mysql, clickhouse));
        self
    }

    /// The rows of `items` that meet a condition must be all that `target` returns.
    fn expecting_items(self, condition: &str, target: &str) -> Self {
        let columns = "id, org_id, status, amount, updated_at";
        self.expecting(
            &format!("SELECT {columns} FROM items WHERE {condition}"),
            &format!("SELECT {columns} FROM {target}"),
        )
    }

    /// For tenant 42 of [`contacts`](crate::contacts::contacts), whose target has no NULL in `overwritten`.
    fn of_contacts(pair: &Pair, flags: &str) -> Self {
        let columns = "id, segment, email, stage, ifNull(overwritten, 0), visits, updated_at";
        Self::new(pair, "--table contacts --tenant 42", flags).expecting(
            &format!("SELECT {columns}, revenue FROM contacts WHERE org_id = 42"),
            &format!("SELECT {columns}, toDecimalString(revenue, 2) FROM contacts WHERE org_id = '42'"),
        )
    }

    fn line(&self) -> String {
        // Other tests have tables of the same names.
        format!("sync --create {} {}", self.scope, self.flags)
    }

    fn run(&self) -> Outcome {
        self.cli.run(&self.line())
    }

    #[track_caller]
    fn exact(&self) -> Outcome {
        let outcome = self.run();
        outcome.ok();
        let pair = self.cli.pair.as_ref().expect("a command line that was made for a database");
        let expected = if self.expected.is_empty() { &self.mirrors(pair) } else { &self.expected };
        if let Some(difference) = expected.iter().find_map(|comparison| comparison.difference(pair)) {
            panic!("{difference}\nafter\n{outcome}");
        }
        outcome
    }

    /// Without `--table`, that is every table but the working tables of other tools.
    fn mirrors(&self, pair: &Pair) -> Vec<Comparison> {
        let words: Vec<&str> = self.scope.split_whitespace().collect();
        let values = |flag: &str| -> Vec<&str> {
            words.windows(2).filter(|two| two[0] == flag).map(|two| two[1]).collect()
        };
        let (mut tables, all) = (values("--table"), pair.mysql_rows("SHOW TABLES"));
        if tables.is_empty() {
            let names = all.iter().map(|row| str::from_utf8(row[0].as_ref().unwrap()).unwrap());
            tables.extend(names.filter(|name| !name.starts_with('_')));
        }
        assert!(!tables.is_empty(), "there is no table to compare");
        tables.iter().map(|table| Comparison::of_table(pair, table, &values("--tenant"))).collect()
    }

    /// The first run.
    #[track_caller]
    fn started(self) -> Self {
        self.run().ok().says("full copy");
        self
    }

    #[track_caller]
    fn applies(&self, keys: u64) {
        let changed = format!(": {keys} row{} changed", if keys == 1 { "" } else { "s" });
        self.exact().says(&changed).never_says("full copy");
    }

    #[track_caller]
    fn copies(&self, because: &str) {
        self.exact().says("full copy, because").says(because);
    }
}

#[test]
#[should_panic(expected = "the servers differ")]
fn a_round_that_leaves_a_wrong_value_is_not_exact() {
    let pair = crate::support::database();
    fill_items(&pair, 10);
    let sync = Syncer::new(&pair, "--table items --tenant 1", "").started();
    pair.clickhouse("ALTER TABLE items UPDATE amount = 0 WHERE id = 2 SETTINGS mutations_sync = 1");
    pair.mysql("UPDATE items SET amount = 0 WHERE id = 4");
    sync.exact();
}
