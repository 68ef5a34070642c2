//! What stands before ClickHouse: a load balancer, a proxy that drops idle connections, a service that sleeps.

use std::time::Duration;

use clickferry_sandbox::{Nginx, Proxy};

use super::{Database, REPLICATED, Site, shared, side_by_side};
use crate::safety::orders::{COPY_TENANT, Orders, Step, TENANT};
use crate::support::{CLICKHOUSE_URL, Cli, database, numbers};

#[test]
fn a_balancer_that_spreads_requests_is_refused_before_any_write_and_a_proxy_to_one_replica_works() {
    let site = Site::replicated(shared(), Database::Atomic, REPLICATED);
    let behind = |nginx: &Nginx| Cli::new(&site).env(CLICKHOUSE_URL, site.clickhouse_url_at(nginx.port()));
    let state = || {
        [0, 1]
            .map(|node| site.on(node, "SELECT count() FROM _clickferry_ledger") + &site.rows_on(node, "TRUE"))
    };
    site.on(1, "SYSTEM SYNC REPLICA _clickferry_ledger");
    let (balancer, before) = (Nginx::start(&[site.nodes[0].port(), site.nodes[1].port()], 60), state());
    for line in [COPY_TENANT, COPY_TENANT, "sync --table orders", "doctor"] {
        behind(&balancer).run(line).refused().says("is a load balancer");
    }
    assert_eq!(state(), before);
    site.assert_no_working_tables();
    behind(&balancer).run("status").ok().says("orders");

    behind(&Nginx::start(&[site.nodes[1].port()], 60)).run(COPY_TENANT).ok();
    site.assert_exact();
}

#[test]
fn slow_statements_and_a_slow_first_answer_are_waited_for() {
    side_by_side(&[
        ("load", &a_load_outlasts_the_proxy),
        ("insert", &an_insert_outlasts_the_proxy),
        ("waking", &a_service_wakes),
    ]);
}

fn behind_an_impatient_proxy(orders: &Orders) -> (Nginx, Cli) {
    let nginx = Nginx::start(&[orders.clickhouse_server().port()], 2);
    let cli = orders.cli("server").env(CLICKHOUSE_URL, orders.clickhouse_url_at(nginx.port()));
    (nginx, cli)
}

fn a_load_outlasts_the_proxy() {
    let orders = Orders::new();
    orders.clickhouse("ALTER TABLE orders ADD CONSTRAINT slow CHECK sleepEachRow(0.007) = 0");
    let (_nginx, cli) = behind_an_impatient_proxy(&orders);
    orders.refreshes(TENANT, || _ = cli.run(COPY_TENANT).ok().says("the statement succeeded"));
}

fn an_insert_outlasts_the_proxy() {
    let orders = Orders::new();
    orders.clickhouse("CREATE MATERIALIZED VIEW feed ENGINE = MergeTree ORDER BY id AS SELECT id FROM orders WHERE sleep(3) = 0");
    let (_nginx, cli) = behind_an_impatient_proxy(&orders);
    orders.refreshes(TENANT, || {
        _ = cli.run(Step::DeleteThenInsert.command()).ok().says("the statement succeeded")
    });
    assert_eq!(orders.clickhouse("SELECT count() FROM feed"), "400");
}

fn a_service_wakes() {
    let orders = Orders::new();
    let proxy = Proxy::start(orders.clickhouse_server().port());
    let cli = Cli::new(&orders).env(CLICKHOUSE_URL, orders.clickhouse_url_at(proxy.port()));
    orders.refreshes(TENANT, || {
        proxy.stall();
        let run = cli.spawn(COPY_TENANT);
        std::thread::sleep(Duration::from_secs(17));
        proxy.resume();
        run.wait().ok().says("takes a while to wake");
    });
}

#[test]
fn a_large_run_leaves_no_dropped_table_on_the_disk() {
    let pair = database();
    pair.mysql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, org_id INT, filler TEXT); INSERT INTO t SELECT n, 1, REPEAT('x', 3000) FROM {}; ANALYZE TABLE t",
        numbers(9000)
    ));
    for line in [
        "copy --table t --create",
        "copy --table t",
        "copy --table t --tenant 1",
        "copy --table t --recreate",
    ] {
        Cli::new(&pair).run(line).ok();
        assert_eq!(
            pair.clickhouse("SELECT table FROM system.dropped_tables WHERE database = currentDatabase()"),
            "",
            "{line}"
        );
    }
}
