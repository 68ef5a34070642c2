//! What another writer does to the target between our last look and the exchange is never lost.

use clickferry_sandbox::Sandbox;

use super::gate::{Gate, Moment};
use super::orders::{COPY_TENANT, EVERYTHING, Orders, SHARED_PARTS, Step, TENANT};
use crate::support::{Cli, Running, assert_no_staging, clickhouse_tables, database, wait_until};

const EXCHANGE: &str = "EXCHANGE TABLES";
const OTHERS: &str = "org_id != 1";
/// One row twice, and a twin of a row that is there already.
const INSERT: &str = "INSERT INTO orders VALUES (5000, 9, 1, '2024-01-01'), (5000, 9, 1, '2024-01-01'), (1, 2, 1, '2024-01-02')";
const WRITES: [&str; 6] = [
    INSERT,
    "ALTER TABLE orders UPDATE version = version + 10 WHERE id < 100",
    "ALTER TABLE orders DELETE WHERE id % 7 = 0 SETTINGS mutations_sync = 1",
    "DELETE FROM orders WHERE org_id = 2",
    "ALTER TABLE orders DROP PARTITION 202402",
    "INSERT INTO orders VALUES (5001, 9, 1, '2030-01-01')",
];

/// Starts a run, and makes the writes just before its exchange. Gives what the other tenants' rows then are.
fn overtaken(
    orders: &Orders,
    gate: &Gate,
    run: impl FnOnce() -> Running,
    writes: &[&str],
) -> (Running, String) {
    gate.stop(Moment::Before, EXCHANGE);
    let run = gate.caught(run());
    writes.iter().for_each(|write| drop(orders.clickhouse(write)));
    (run, orders.target(OTHERS))
}

#[track_caller]
fn assert_kept(orders: &Orders, others: &str, what: &str) {
    assert_eq!(orders.target(OTHERS), others, "{what}");
    assert_eq!(orders.target(TENANT), orders.source(TENANT), "{what}");
    assert_no_staging(orders);
}

#[test]
fn each_kind_of_write_is_carried_over() {
    let merged = [INSERT, "OPTIMIZE TABLE orders FINAL"];
    for writes in WRITES.chunks(1).chain([&WRITES[..], &merged]) {
        let orders = Orders::for_step(database(), Step::Swap);
        let (gate, cli) = orders.gated("server");
        let (run, others) = overtaken(&orders, &gate, || cli.spawn(COPY_TENANT), writes);
        gate.release();
        run.wait().ok().says("carrying over");
        assert_kept(&orders, &others, writes[0]);
    }
}

#[test]
fn so_it_is_in_a_round_and_in_a_copy_of_the_whole_table() {
    let orders = Orders::for_step(database(), Step::Swap);
    let (gate, cli) = orders.gated("server");
    let sync = "sync --table orders --tenant 1";
    cli.run(sync).ok();
    orders.mysql("UPDATE orders SET version = 7 WHERE id < 30");
    let writes = [INSERT, "ALTER TABLE orders UPDATE version = 5 WHERE id < 60 AND org_id = 3"];
    let (run, others) = overtaken(&orders, &gate, || cli.spawn(sync), &writes);
    gate.release();
    run.wait().ok().never_says("full copy");
    assert_kept(&orders, &others, "a round");

    let (run, _) = overtaken(&orders, &gate, || cli.spawn(Step::Exchange.command()), &[WRITES[5]]);
    gate.release();
    run.wait().ok();
    orders.mysql(WRITES[5]);
    assert_eq!(orders.target(EVERYTHING), orders.source(EVERYTHING));
}

#[test]
fn an_insert_that_began_before_the_exchange_is_waited_for() {
    let own = Sandbox::start();
    // The default database of the embedded server shows no uuids, and waits for nobody.
    for pair in [database(), own.database_named("default")] {
        let orders = Orders::with_target(pair, SHARED_PARTS);
        let slow = "INSERT INTO orders SELECT 5000 + number + sleep(3), 9, 1, '2024-01-01' FROM numbers(5)";
        let (gate, cli) = orders.gated("server");
        gate.stop(Moment::Before, EXCHANGE);
        let run = gate.caught(cli.spawn(COPY_TENANT));
        std::thread::scope(|threads| {
            threads.spawn(|| orders.clickhouse(slow));
            let running = "SELECT count() FROM system.processes WHERE current_database = currentDatabase() AND query LIKE 'INSERT%sleep%'";
            wait_until("the insert has begun", || orders.clickhouse(running) == "1");
            gate.release();
            run.wait().ok();
        });
        assert_eq!(orders.clickhouse("SELECT count(), countIf(org_id = 9) FROM orders"), "1205\t5");
        assert_eq!(orders.target(TENANT), orders.source(TENANT));
        assert_no_staging(&orders);
    }
}

#[test]
fn a_run_that_dies_anywhere_after_the_exchange_leaves_it_to_the_next() {
    let statements = [
        EXCHANGE,
        "DETACH TABLE",
        "ATTACH TABLE",
        "_frozen0`\n  ATTACH",
        "CREATE OR REPLACE",
        "row_number()",
        "TO `db",
        "DELETE WHERE sipHash128",
        "MOVE PARTITION",
        " SYNC",
    ];
    std::thread::scope(|threads| {
        for moment in [Moment::Before, Moment::After] {
            threads.spawn(move || {
                for statement in statements {
                    let orders = Orders::for_step(database(), Step::Swap);
                    let (gate, cli) = orders.gated("server");
                    let (run, others) =
                        overtaken(&orders, &gate, || cli.spawn(COPY_TENANT), &[INSERT, WRITES[1], WRITES[5]]);
                    if statement != EXCHANGE {
                        gate.release_until(moment, statement);
                    } else if moment == Moment::After {
                        gate.release_until(Moment::Before, "DETACH TABLE");
                    }
                    drop(gate.caught(run));
                    // The old table goes on merging while nobody looks after it.
                    for old in clickhouse_tables(&orders).iter().filter(|name| name.ends_with("shadow0")) {
                        orders.clickhouse(&format!("OPTIMIZE TABLE {old} FINAL"));
                    }
                    Cli::new(&orders).run(COPY_TENANT).ok();
                    gate.deliver();
                    Cli::new(&orders).run(COPY_TENANT).ok();
                    assert_kept(&orders, &others, &format!("{moment:?} {statement}"));
                }
            });
        }
    });
}

#[test]
fn a_run_on_another_tenant_carries_over_too_and_keeps_what_was_written_since() {
    let orders = Orders::for_step(database(), Step::Swap);
    let (gate, cli) = orders.gated("server");
    let (run, _) =
        overtaken(&orders, &gate, || cli.spawn(COPY_TENANT), &[INSERT, "DELETE FROM orders WHERE id = 4"]);
    gate.release_until(Moment::Before, "DETACH TABLE");
    drop(gate.caught(run));
    gate.cut();
    orders.clickhouse("INSERT INTO orders VALUES (5000, 9, 1, '2024-01-01'), (4, 2, 1, '2024-01-05')");
    cli.run("copy --table orders --tenant 3").ok();
    assert_eq!(
        orders.clickhouse("SELECT countIf(id = 5000), countIf(id = 4), countIf(id = 1) FROM orders"),
        "3\t1\t2"
    );
    assert_no_staging(&orders);
}

#[test]
fn a_late_alter_stays_and_the_swap_is_undone() {
    for step in [Step::Swap, Step::Exchange] {
        let orders = Orders::for_step(database(), step);
        let (gate, cli) = orders.gated("server");
        orders.keeps(|| {
            let (run, _) = overtaken(
                &orders,
                &gate,
                || cli.spawn(step.command()),
                &["ALTER TABLE orders ADD COLUMN added UInt8"],
            );
            gate.release();
            run.wait().refused().says("changed in ClickHouse").says("Nothing was changed");
        });
        orders.refreshes(step.scope(), || {
            cli.run(step.command()).ok();
        });
        assert_eq!(orders.clickhouse("SELECT max(added) FROM orders"), "0");
    }
}

#[test]
fn two_changes_of_one_row_are_left_to_the_operator_whose_way_out_works() {
    let orders = Orders::for_step(database(), Step::Swap);
    let (gate, cli) = orders.gated("server");
    let bump = "ALTER TABLE orders UPDATE version = version + 1 WHERE id = 1 SETTINGS mutations_sync = 1";
    let (run, _) = overtaken(&orders, &gate, || cli.spawn(COPY_TENANT), &[bump]);
    gate.release_until(Moment::Before, "DETACH TABLE");
    let run = gate.caught(run);
    orders.clickhouse(bump);
    gate.release();
    run.wait().refused().says("changed again since").says("The new rows are in place");
    let drop = cli.run(COPY_TENANT).hinted("then run ", ", and");
    orders.clickhouse(bump);
    orders.clickhouse(&drop);
    cli.run(COPY_TENANT).ok();
    assert_eq!(orders.clickhouse("SELECT groupArray(version) FROM orders WHERE id = 1"), "[3]");
    assert_no_staging(&orders);
}
