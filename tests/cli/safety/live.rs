//! A source, or a schema, that changes during the copy.

use std::time::Duration;

use clickferry_sandbox::Pair;
use mysql::prelude::Queryable;

use super::gate::Moment;
use super::orders::{
    COPY_TENANT, EVERYTHING, LOAD, Orders, SLOW_COPY, Step, TENANT, on_both_routes, repeating,
};
use crate::support::{assert_no_staging, database};

/// Sends `statement(1)`, `statement(2)` and so on to MySQL for as long as the action takes.
fn while_writing<T>(pair: &Pair, statement: fn(u64) -> String, action: impl FnOnce() -> T) -> T {
    let mut session = pair.mysql_connection();
    let write = |n| session.query_drop(statement(n)).unwrap();
    repeating(Duration::from_millis(2), write, action)
}

#[test]
fn a_copy_finishes_while_rows_are_added_inside_and_above_its_ranges() {
    on_both_routes(|route| {
        let snapshot = (route == "stream").then_some("--checksum --consistent");
        for flags in [""].into_iter().chain(snapshot) {
            let orders = Orders::new();
            orders.mysql("INSERT INTO orders VALUES (1000000, 1, 2, '2024-01-01')");
            orders.refreshes("org_id = 1 AND id <= 1200", || {
                let insert = |n| {
                    let rest = "1, 2, '2024-01-01'";
                    format!("INSERT INTO orders VALUES (2000 + {n}, {rest}), (1000000 + {n}, {rest})")
                };
                let copy = || orders.cli(route).run(&format!("{COPY_TENANT} {flags}"));
                while_writing(&orders, insert, copy).ok();
                let doubled = "SELECT count() - uniqExact(id) FROM orders";
                assert_eq!(orders.clickhouse(doubled), "0");
                orders.clickhouse("ALTER TABLE orders DELETE WHERE id > 1200");
            });
        }
    });
}

#[test]
fn rows_that_go_before_the_load_fail_nothing() {
    let orders = Orders::new();
    let (gate, cli) = orders.gated("server");
    orders.refreshes(TENANT, || {
        gate.stop(Moment::Before, LOAD);
        let run = gate.caught(cli.spawn(COPY_TENANT));
        orders.mysql("DELETE FROM orders WHERE id BETWEEN 100 AND 130");
        gate.release();
        run.wait().ok();
    });
}

#[test]
fn rows_that_go_between_the_count_and_the_load_of_their_range_fail_nothing() {
    let orders = Orders::new();
    let (gate, cli) = orders.gated("server");
    orders.refreshes(TENANT, || {
        gate.stop_later(Moment::Before, LOAD, 1);
        let run = gate.caught(cli.spawn(SLOW_COPY));
        orders.mysql("DELETE FROM orders WHERE id BETWEEN 1101 AND 1130");
        gate.release();
        run.wait().ok().says("10 rows from the binlog read again");
    });
}

#[test]
fn a_source_that_is_emptied_during_the_copy_is_refused() {
    on_both_routes(|route| {
        let orders = Orders::new();
        let (gate, cli) = orders.gated(route);
        orders.keeps(|| {
            gate.stop(Moment::After, "CREATE TABLE");
            let run = gate.caught(cli.spawn(SLOW_COPY));
            orders.mysql("DELETE FROM orders");
            gate.release();
            run.wait().refused().says("--allow-shrink");
        });
    });
}

#[test]
fn consistent_reads_one_snapshot_across_ranges() {
    let orders = Orders::new();
    // Each statement moves one unit from the first row to the last, so only a snapshot keeps the sum.
    let transfer = |_| "UPDATE orders SET version = version + IF(id = 1, -1, 1) WHERE id IN (1, 1200)".into();
    let copy = "copy --table orders --replace --consistent --max-rows-per-second 300";
    while_writing(&orders, transfer, || orders.cli("auto").run(copy)).ok().says("stream");
    let totals = "SELECT count(), sum(version), max(version) > 2 FROM orders";
    assert_eq!(orders.clickhouse(totals), "1200\t2400\t1");
    (orders.cli("server").run(copy)).refused().says("--consistent");
}

#[test]
fn a_change_of_mysqls_schema_in_the_middle_is_a_clean_failure() {
    on_both_routes(|route| {
        for change in [
            "ALTER TABLE orders DROP COLUMN day",
            "ALTER TABLE orders MODIFY version BIGINT NOT NULL; UPDATE orders SET version = 1 << 40",
            "ALTER TABLE orders MODIFY version DECIMAL(9, 2); UPDATE orders SET version = 2.5",
            "DROP TABLE orders",
        ] {
            let orders = Orders::new();
            let (gate, cli) = orders.gated(route);
            orders.keeps(|| {
                gate.stop(Moment::After, "CREATE TABLE");
                let run = gate.caught(cli.spawn(COPY_TENANT));
                orders.mysql(change);
                gate.release();
                run.wait().refused();
            });
        }
    });
}

#[test]
fn a_change_of_the_targets_schema_in_the_middle_is_neither_undone_nor_costs_rows() {
    for step in [Step::Exchange, Step::ReplacePartition, Step::Swap, Step::InPlace] {
        let orders = Orders::for_step(database(), step);
        let (gate, cli) = orders.gated("server");
        let old = orders.target(EVERYTHING);
        gate.stop(Moment::After, LOAD);
        let run = gate.caught(cli.spawn(step.command()));
        orders.clickhouse("ALTER TABLE orders ADD COLUMN added UInt8 DEFAULT id % 2");
        gate.release();
        run.wait().refused();
        assert_eq!(orders.target(EVERYTHING), old);
        assert_no_staging(&orders);
        orders.refreshes(step.scope(), || {
            cli.run(step.command()).ok();
        });
        assert_eq!(orders.clickhouse("SELECT sum(added) FROM orders"), "600");
    }
}
