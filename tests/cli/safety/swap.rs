//! Clone and swap: what readers see, when it gives way to publishing in place, and what it leaves.

use std::collections::BTreeSet;
use std::time::Duration;

use clickferry_sandbox::{ClickHouse, Pair, Sandbox};

use super::gate::Moment;
use super::orders::{
    COLUMNS, COPY_TENANT, EVERYTHING, LOAD, Orders, SHARED_PARTS, Step, TENANT, repeating, signal,
};
use crate::support::{Cli, assert_no_staging, database, wait_until};

const SYNC_TENANT: &str = "sync --table orders --tenant 1";
const LEDGER: &str = "_clickferry_ledger` (`run`";

/// So many rows of tenant 9 that a mask is cheaper than a rewrite.
fn enlarge(orders: &Orders) {
    orders.clickhouse("INSERT INTO orders SELECT 10000 + number, 9, 1, toDate('2024-01-01') + number % 80 FROM numbers(250000)");
    orders.clickhouse("OPTIMIZE TABLE orders FINAL");
}

#[test]
fn a_polling_reader_sees_only_states_that_mysql_had() {
    let (created, monthly) = (Orders::without_target(database()), Orders::for_step(database(), Step::Swap));
    enlarge(&monthly);
    for orders in [created, monthly] {
        let cli = Cli::new(&orders).flag("--create");
        cli.run("copy --table orders --tenant 1 --tenant 2").ok();
        let (mut seen, mut states) = (BTreeSet::new(), BTreeSet::new());
        let figures = "SELECT concat(count(*), ' ', sum(version)) FROM orders WHERE org_id < 3";
        let read = |_| seen.extend([orders.clickhouse(figures)]);
        states.insert(orders.mysql_value(figures));
        repeating(Duration::ZERO, read, || {
            for (n, command) in (1..).zip(["copy", "sync", "sync", "copy", "sync", "sync"]) {
                orders.mysql(&format!(
                    "UPDATE orders SET version = version + {n}, day = day + INTERVAL 20 DAY WHERE id % 5 = {n} % 5;
                     DELETE FROM orders WHERE id % 97 = {n}; INSERT INTO orders VALUES (2000 + {n}, 1, 1, '2025-0{n}-01')"
                ));
                states.insert(orders.mysql_value(figures));
                cli.run(&format!("{command} --table orders --tenant 1 --tenant 2"))
                    .ok()
                    .never_says("in place")
                    .never_says("full copy");
            }
        });
        assert!(seen.len() > 1 && seen.is_subset(&states), "{seen:?} against {states:?}");
        assert_eq!(orders.target("org_id < 3"), orders.source("org_id < 3"));
        assert_no_staging(&orders);
    }
}

#[test]
fn only_the_partitions_of_the_scope_are_touched_and_no_system_statement_names_the_target() {
    for step in [Step::Swap, Step::InPlace] {
        let orders = Orders::for_step(database(), step);
        enlarge(&orders);
        let cli = Cli::new(&orders);
        cli.run(SYNC_TENANT).ok();
        orders.clickhouse("OPTIMIZE TABLE orders FINAL");
        let parts = |partition: &str| {
            orders.clickhouse(&format!(
                "SELECT groupArray(hash_of_all_files), max(has_lightweight_delete) FROM (SELECT * FROM system.parts
                 WHERE database = currentDatabase() AND table = 'orders' AND active AND partition {partition} ORDER BY partition)"
            ))
        };
        let others = parts("!= '202401'");
        orders.mysql("UPDATE orders SET version = 9 WHERE id = 3");
        orders.refreshes(TENANT, || {
            cli.run(SYNC_TENANT).ok();
        });
        assert_eq!(parts("!= '202401'"), others, "{step:?}");
        orders.clickhouse("SYSTEM FLUSH LOGS");
        let sent = "SELECT count() FROM system.query_log WHERE current_database = currentDatabase()
                    AND query_id LIKE 'clickferry-%' AND query LIKE 'SYSTEM%' AND query NOT LIKE '%_edit%'";
        assert_eq!(orders.clickhouse(sent), "0");
    }
}

#[test]
fn masked_rows_do_not_pile_up() {
    for step in [Step::Swap, Step::InPlace] {
        let orders = Orders::for_step(database(), step);
        enlarge(&orders);
        let cli = Cli::new(&orders).flag("--allow-shrink");
        let stored = || orders.clickhouse("SELECT count() FROM orders SETTINGS apply_deleted_mask = 0");
        cli.run(COPY_TENANT).ok();
        assert_ne!(stored(), "251200", "a small tenant is only masked");
        cli.run("copy --table orders --tenant 9").ok();
        assert_eq!(orders.target(TENANT), orders.source(TENANT));
        assert_eq!(stored(), "1200", "{step:?}");
    }
}

#[test]
fn their_unfinished_rewrite_is_waited_for_and_refuses_nothing() {
    let orders = Orders::for_step(database(), Step::Swap);
    orders.clickhouse("DELETE FROM orders WHERE org_id = 2");
    let (gate, cli) = orders.gated("server");
    orders.refreshes(TENANT, || {
        orders.clickhouse("SYSTEM STOP MERGES orders");
        orders.clickhouse("ALTER TABLE orders APPLY DELETED MASK IN PARTITION ID '202401'");
        gate.stop(Moment::After, LOAD);
        let run = gate.caught(cli.spawn(COPY_TENANT));
        gate.release();
        wait_until("it has waited", || gate.count("parts_to_do") > 3);
        orders.clickhouse("SYSTEM START MERGES orders");
        run.wait().ok().never_says("in place");
    });
}

#[test]
fn a_write_since_the_clone_makes_it_publish_in_place_and_say_so() {
    for write in [
        "INSERT INTO orders VALUES (5000, 9, 1, '2024-01-01')",
        "ALTER TABLE orders UPDATE version = 5 WHERE org_id = 2",
    ] {
        let orders = Orders::for_step(database(), Step::Swap);
        let (gate, cli) = orders.gated("server");
        gate.stop(Moment::Before, LEDGER);
        let run = gate.caught(cli.spawn(COPY_TENANT));
        orders.clickhouse(write);
        let others = orders.target("org_id != 1");
        gate.release();
        run.wait().ok().says("in place, because someone else is writing").says("old and new rows together");
        assert_eq!((orders.target("org_id != 1"), gate.count("EXCHANGE TABLES")), (others, 0));
        assert_eq!(orders.target(TENANT), orders.source(TENANT));
        assert_no_staging(&orders);
    }
}

#[test]
fn detached_parts_are_kept() {
    let orders = Orders::for_step(database(), Step::Swap);
    orders.clickhouse("INSERT INTO orders VALUES (5000, 9, 1, '2020-01-01')");
    orders.clickhouse("ALTER TABLE orders DETACH PARTITION 202001");
    orders.refreshes(TENANT, || {
        Cli::new(&orders).run(COPY_TENANT).ok().says("detached parts");
    });
    orders.clickhouse("ALTER TABLE orders ATTACH PARTITION 202001");
    assert_eq!(orders.clickhouse("SELECT count() FROM orders WHERE org_id = 9"), "1");
}

#[test]
fn runs_on_different_tenants_take_turns_and_keep_each_others_rows_and_positions() {
    let orders = Orders::for_step(database(), Step::Swap);
    let cli = Cli::new(&orders);
    for round in 0..4 {
        orders.mysql("UPDATE orders SET version = version + 1 WHERE id < 200");
        for run in [1, 2, 3].map(|tenant| cli.spawn(&format!("sync --table orders --tenant {tenant}"))) {
            let outcome = run.wait();
            assert_eq!(
                outcome.ok().never_says("in place").never_says("carrying").mentions("full copy"),
                round == 0,
                "{outcome}"
            );
        }
        assert_eq!(orders.target(EVERYTHING), orders.source(EVERYTHING));
    }
    assert_no_staging(&orders);
}

#[test]
fn what_depends_on_the_table_follows_its_name() {
    let orders = Orders::new();
    orders.clickhouse(&format!("CREATE TABLE inbox ({COLUMNS}) ENGINE = Null"));
    orders.clickhouse("CREATE MATERIALIZED VIEW filler TO orders AS SELECT * FROM inbox");
    orders.clickhouse("CREATE DICTIONARY versions (id Int64, version Int32) PRIMARY KEY id SOURCE(CLICKHOUSE(TABLE orders)) LAYOUT(COMPLEX_KEY_DIRECT())");
    orders.refreshes(TENANT, || {
        Cli::new(&orders).run(COPY_TENANT).ok().never_says("in place");
    });
    orders.clickhouse("INSERT INTO inbox VALUES (5000, 9, 7, '2024-01-01')");
    assert_eq!(
        orders.clickhouse(
            "SELECT dictGet(versions, 'version', toInt64(3)), dictGet(versions, 'version', toInt64(5000))"
        ),
        "2\t7"
    );
}

#[test]
fn stopped_merges_are_found_before_the_target_changes() {
    // A server of its own, on which nothing else merges.
    let clickhouse = ClickHouse::start();
    for step in [Step::InPlace, Step::DeleteThenInsert] {
        let orders = Orders::for_step(Pair::new(&Sandbox::shared().mysql, &clickhouse), step);
        let cli = Cli::new(&orders);
        orders.clickhouse("SYSTEM STOP MERGES orders");
        let mut start = String::new();
        orders.keeps(|| {
            start = cli
                .run(step.command())
                .says("merges are stopped")
                .says("Nothing was changed")
                .hinted("as with ", ";")
        });
        orders.clickhouse(&start);
        orders.refreshes(TENANT, || {
            cli.run(step.command()).ok();
        });
    }
}

#[test]
fn so_is_a_disk_that_is_too_full_for_the_delete() {
    let folder = tempfile::tempdir().unwrap();
    let disks = format!(
        "<storage_configuration><disks><full><path>{}/</path>
           <keep_free_space_bytes>1000000000000000000</keep_free_space_bytes></full></disks>
         <policies><two><volumes><a><disk>default</disk></a><b><disk>full</disk></b></volumes></two></policies>
         </storage_configuration>",
        folder.path().display()
    );
    let clickhouse = ClickHouse::builder().config_xml(disks).start();
    let orders = Orders::without_target(Pair::new(&Sandbox::shared().mysql, &clickhouse));
    orders.clickhouse(&format!(
        "CREATE TABLE orders ({COLUMNS}) {SHARED_PARTS} SETTINGS storage_policy = 'two'"
    ));
    orders.clickhouse("INSERT INTO orders SELECT cityHash64(number), 1 + number % 3, rand(), '2024-01-01' FROM numbers(300000)");
    // The server puts no part on a full disk, so this one is carried there.
    orders.clickhouse("ALTER TABLE orders DETACH PART 'all_1_1_0'");
    let paths = orders
        .clickhouse("SELECT arrayJoin(data_paths) FROM system.tables WHERE database = currentDatabase()");
    let paths: Vec<String> = paths.lines().map(|path| format!("{path}detached/all_1_1_0")).collect();
    std::fs::rename(&paths[0], &paths[1]).unwrap();
    orders.clickhouse("ALTER TABLE orders ATTACH PART 'all_1_1_0'");

    let cli = Cli::new(&orders).flag("--allow-shrink");
    orders.keeps(|| {
        cli.run(COPY_TENANT).refused().says("on the disk `full`").says("Nothing was changed");
    });
    orders.clickhouse("ALTER TABLE orders MOVE PARTITION tuple() TO DISK 'default'");
    orders.refreshes(TENANT, || {
        cli.run(COPY_TENANT).ok();
    });
}

#[test]
fn ctrl_c_says_what_it_leaves() {
    let orders = Orders::for_step(database(), Step::Swap);
    let (gate, cli) = orders.gated("server");
    for statement in [LOAD, "AND NOT ifNull("] {
        orders.keeps(|| {
            gate.stop(Moment::After, statement);
            let run = gate.caught(cli.spawn(COPY_TENANT));
            signal(&run, libc::SIGINT);
            gate.release();
            run.wait().exits(130).says("orders, tenant 1: interrupted. Nothing was changed.");
        });
    }

    let orders = Orders::for_step(database(), Step::InPlace);
    let (gate, cli) = orders.gated("server");
    gate.stop(Moment::Before, LEDGER);
    let run = gate.caught(cli.spawn(COPY_TENANT));
    orders.clickhouse("SYSTEM STOP MERGES orders");
    gate.release();
    wait_until("both are in view", || orders.clickhouse("SELECT count() FROM orders") == "1600");
    signal(&run, libc::SIGINT);
    run.wait().exits(130).says("the old ones show beside them until");
    orders.clickhouse("SYSTEM START MERGES orders");
    assert_eq!(orders.target(TENANT), orders.source(TENANT));
}
