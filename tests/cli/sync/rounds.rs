//! Many rounds: under continuous writes, and by `--every`.

use std::time::Duration;

use clickferry_sandbox::{Pair, Sandbox};
use mysql::prelude::Queryable;

use super::{BY_VERSION, Syncer, fill_items};
use crate::safety::orders::{repeating, signal};
use crate::support::{database, wait_until};

fn under_writes(flags: &str, rounds: u32) -> Pair {
    const ROWS: u64 = 20_000;
    let pair = database();
    fill_items(&pair, ROWS);
    let (sync, mut session) =
        (Syncer::new(&pair, "--table items --tenant 1", flags), pair.mysql_connection());
    let write = move |n: u64| {
        let id = n * 7919 % ROWS;
        let statement = match n % 6 {
            0 => format!("DELETE FROM items WHERE id = {id}"),
            1 => format!("INSERT INTO items (id, org_id, status) VALUES ({ROWS} + {n}, 1, 'new')"),
            2 => format!("UPDATE items SET org_id = 3 - org_id WHERE id = {id}"),
            3 => format!("UPDATE items SET id = -{n} WHERE id = {id}"),
            _ => format!("UPDATE items SET amount = IF(amount IS NULL, {n}, NULL) WHERE id IN ({id}, 2)"),
        };
        session.query_drop(statement).unwrap();
    };
    repeating(Duration::from_millis(10), write, || {
        sync.run().ok();
        for _ in 1..rounds {
            sync.run().ok().never_says("full copy");
        }
    });
    sync.exact().never_says("full copy");
    pair
}

#[test]
fn sixty_rounds_under_writes_end_exact_and_leave_a_short_ledger() {
    let pair = under_writes("", 60);
    let count = || pair.clickhouse("SELECT count() FROM _clickferry_ledger").parse::<u32>().unwrap();
    wait_until("the rows of early rounds are gone", || count() < 60);
}

#[test]
fn so_do_rounds_by_version_into_a_versioned_table() {
    under_writes(&format!("{BY_VERSION} --versioned"), 8);
}

#[test]
fn pruning_keeps_each_scopes_position_and_the_rows_of_other_tables() {
    let pair = database();
    fill_items(&pair, 100);
    pair.mysql("CREATE TABLE other (id INT PRIMARY KEY)");
    let [both, other] = ["--table items --tenant 1 --tenant 2", "--table other"]
        .map(|scope| Syncer::new(&pair, scope, "").started());
    pair.clickhouse(
        "INSERT INTO _clickferry_ledger SELECT ledger.* REPLACE (at - toIntervalSecond(number + 1) AS at)
         FROM _clickferry_ledger AS ledger, numbers(150) AS earlier",
    );
    let count = |table: &str| {
        pair.clickhouse(&format!("SELECT count() FROM _clickferry_ledger WHERE target_table = '{table}'"))
    };
    let others = count("other");
    Syncer::new(&pair, "--table items --tenant 1", "").applies(0);
    wait_until("the early rows are gone", || count("items") == "5");
    assert_eq!(count("other"), others);
    both.applies(0);
    other.applies(0);
}

#[test]
fn every_outlives_restarts_of_both_servers_and_holds_no_lock_between_rounds() {
    let servers = Sandbox::start();
    let pair = servers.database();
    fill_items(&pair, 100);
    let sync = Syncer::new(&pair, "--table items", "");
    let run = sync.cli.spawn("sync --table items --every 300ms");
    wait_until("the second round", || run.stderr().contains("round 2:"));
    for (amount, restart) in
        [(1000, &(|| servers.mysql.restart()) as &dyn Fn()), (2000, &|| servers.clickhouse.restart())]
    {
        restart();
        pair.mysql(&format!("UPDATE items SET amount = {amount} WHERE id = 1"));
        wait_until("the change arrives", || {
            pair.clickhouse("SELECT max(amount) FROM items") == amount.to_string()
        });
    }
    signal(&run, libc::SIGTERM);
    let outcome = run.wait();
    outcome.exits(130).says("round 1: 100 rows changed in").says(": 1 row changed in").says(", lag ");
    assert_eq!(outcome.stderr.matches("full copy").count(), 1, "{outcome}");

    let sleeping = sync.cli.spawn("sync --table items --every 1h");
    wait_until("its round is over", || sleeping.stderr().contains("round 1:"));
    sync.applies(0);
    sync.cli.run("sync --table itmes --every 1s").refused().says("items");
}
