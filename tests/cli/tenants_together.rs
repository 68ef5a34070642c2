//! The tenants of a run are one scope, and yet a tenant that is refused fails alone.

use crate::safety::orders::{COLUMNS, EVERYTHING, LOAD, Orders, Step, on_both_routes};
use crate::support::{Cli, assert_no_staging, database};

const ALL_THREE: &str = "--table orders --tenant 1 --tenant 2 --tenant 3";

#[test]
fn they_are_read_once_and_published_once() {
    on_both_routes(|route| {
        for step in [Step::ReplacePartition, Step::Swap, Step::InPlace] {
            let orders = Orders::for_step(database(), step);
            let cli = orders.cli(route);
            orders.refreshes("org_id != 2", || {
                let run = cli.run("copy --table orders --tenant 3 --tenant 1 --tenant 77 --format json");
                let report = run.ok().json();
                let rows = report["tables"].as_array().unwrap().iter().map(|tenant| tenant["rows"].as_u64());
                assert_eq!(rows.collect::<Vec<_>>(), [Some(400), Some(400), Some(0)], "{run}");
            });
            orders.clickhouse("SYSTEM FLUSH LOGS");
            let sent = |text: &str| {
                orders.clickhouse(&format!(
                    "SELECT count() FROM system.query_log WHERE current_database = currentDatabase() AND type = 'QueryStart'
                     AND query_id LIKE 'clickferry-%' AND position(query, '{text}')"
                ))
            };
            assert_eq!([sent(LOAD), sent(step.statement())], ["1", "1"], "{step:?}");
        }
    });
}

#[test]
fn one_that_is_refused_keeps_its_rows_and_the_others_are_copied() {
    let causes = [
        ("UPDATE orders SET day = '1950-01-01' WHERE id = 4", "", "day"),
        ("DELETE FROM orders WHERE org_id = 2", "", "--allow-shrink"),
        (
            "UPDATE orders SET version = -1 WHERE id = 4",
            ", CONSTRAINT positive CHECK version > 0",
            "positive",
        ),
    ];
    on_both_routes(|route| {
        for (change, constraint, cause) in causes {
            let orders = Orders::without_target(database());
            orders.clickhouse(&format!("CREATE TABLE orders ({COLUMNS}{constraint}) ORDER BY id"));
            orders.insert_old_rows();
            orders.mysql(change);
            orders.refreshes("org_id != 2", || {
                orders.cli(route).run(&format!("copy {ALL_THREE}")).exits(2).says("tenant 2").says(cause);
            });
        }
    });
}

#[test]
fn a_round_follows_rows_from_one_of_them_to_another_and_a_refused_one_catches_up() {
    for how in ["", "--version-column version"] {
        let orders = Orders::for_step(database(), Step::Swap);
        let (cli, sync) = (Cli::new(&orders), format!("sync {ALL_THREE} {how}"));
        cli.run(&sync).ok();
        orders.mysql("UPDATE orders SET org_id = 1 + org_id % 3, version = 3 WHERE id < 50; DELETE FROM orders WHERE id > 1190");
        orders.refreshes(EVERYTHING, || {
            cli.run(&sync).ok().never_says("full copy");
        });

        orders.mysql("UPDATE orders SET version = 4, day = IF(id = 100, '1950-01-01', day) WHERE id BETWEEN 90 AND 110");
        orders.refreshes("org_id != 2", || {
            cli.run(&sync).exits(2).says("tenant 2");
        });
        orders.mysql("UPDATE orders SET version = 5, day = '2024-01-01' WHERE id IN (100, 300)");
        cli.run(&sync).ok();
        assert_eq!(orders.target(EVERYTHING), orders.source(EVERYTHING), "{how}");
        assert_no_staging(&orders);
    }
}

#[test]
fn text_ids_are_told_apart_as_each_alone_would_be() {
    on_both_routes(|route| {
        let pair = database();
        pair.mysql(
            "CREATE TABLE t (id INT PRIMARY KEY, org_id VARCHAR(20) NOT NULL, KEY (org_id));
             INSERT INTO t VALUES (1, 'acme'), (2, 'o''brien'), (3, 'Zürich'), (4, 'other'), (5, 'acme')",
        );
        pair.clickhouse("CREATE TABLE t (id Int32, org_id LowCardinality(String)) ORDER BY id");
        pair.clickhouse("INSERT INTO t VALUES (7, 'acme'), (8, 'other')");
        Cli::new(&pair)
            .run(&format!("copy --table t --tenant acme --tenant o'brien --tenant Zürich --route {route}"))
            .ok();
        assert_eq!(pair.clickhouse("SELECT arraySort(groupArray(id)) FROM t"), "[1,2,3,5,8]");
    });
}
