//! ClickHouse can report a delete as done that never ran. New rows must not stay beside the old ones.

use clickferry_sandbox::{ClickHouse, Pair, Sandbox};

use super::cluster::{CLUSTER, sharded_orders};
use super::gate::{Gate, Moment};
use super::orders::{COPY_TENANT, EVERYTHING, Orders, SHARED_PARTS, Step, TENANT};
use crate::support::{Cli, database, wait_until};

const SYNC_TENANT: &str = "sync --table orders --tenant 1";
const PENDING: &str = "FROM system.mutations WHERE database = currentDatabase() AND NOT is_done";

#[test]
fn a_round_does_not_trust_a_delete_that_left_its_rows() {
    for step in [Step::Swap, Step::InPlace] {
        let orders = Orders::for_step(database(), step);
        // A swap would otherwise copy the few other rows, and delete none.
        orders.clickhouse("ALTER TABLE orders ADD COLUMN twice Int32 MATERIALIZED 2 * version");
        let (gate, cli) = orders.gated("server");
        cli.run(SYNC_TENANT).ok();
        orders.mysql("UPDATE orders SET version = 9 WHERE id < 20");
        orders.refreshes(TENANT, || {
            gate.void_deletes(1);
            cli.run(SYNC_TENANT).ok().says("6 rows changed").never_says("full copy");
        });
        assert_eq!(gate.deletes_to_void(), 0, "no delete was made void");
    }
}

#[test]
fn nor_does_a_copy_into_a_table_with_views() {
    for (views, fed) in [("fire", "400"), ("skip", "0")] {
        let orders = Orders::for_step(database(), Step::DeleteThenInsert);
        let (gate, cli) = orders.gated("server");
        orders.refreshes(TENANT, || {
            gate.void_deletes(1);
            cli.run(&format!("{COPY_TENANT} --views {views}")).ok();
        });
        assert_eq!(orders.clickhouse("SELECT count() FROM feed"), fed);
    }
}

#[test]
fn nothing_is_inserted_while_no_delete_works() {
    let shards = ClickHouse::start_cluster::<2>(CLUSTER);
    let (sharded, config) = sharded_orders(&Sandbox::shared().mysql, &shards);
    sharded
        .clickhouse("CREATE MATERIALIZED VIEW feed ENGINE = MergeTree ORDER BY id AS SELECT id FROM orders");
    for (orders, config) in
        [(Orders::for_step(database(), Step::DeleteThenInsert), String::new()), (sharded, config)]
    {
        let (gate, cli) = orders.gated("server");
        let second = Gate::start(shards[1].port());
        let config = config
            .replace(&shards[0].url(orders.name()), &orders.clickhouse_url_at(gate.port()))
            .replace(&shards[1].url(orders.name()), &orders.clickhouse_url_at(second.port()));
        let (cli, old) = (cli.config(&config), orders.target(EVERYTHING));
        let void = |count| [&gate, &second].map(|gate| gate.void_deletes(count));
        orders.refreshes(TENANT, || {
            void(usize::MAX);
            cli.run(Step::DeleteThenInsert.command()).refused().says("still has 400 rows");
            assert_eq!(orders.target(EVERYTHING), old);
            void(0);
            cli.run(Step::DeleteThenInsert.command()).ok();
        });
    }
}

#[test]
fn old_rows_that_a_merge_has_added_to_the_new_ones_are_noticed() {
    for is_killed in [true, false] {
        let orders =
            Orders::with_target(database(), "ENGINE = SummingMergeTree(version) ORDER BY (org_id, id)");
        let (gate, cli) = orders.gated("server");
        orders.refreshes(TENANT, || {
            gate.void_deletes(usize::from(!is_killed));
            gate.stop(Moment::Before, "_clickferry_ledger` (`run`");
            let run = gate.caught(cli.spawn(COPY_TENANT));
            if is_killed {
                orders.clickhouse("SYSTEM STOP MERGES orders");
            }
            gate.release_until(Moment::After, Step::InPlace.statement());
            let run = gate.caught(run);
            orders.clickhouse(&match is_killed {
                true => format!("KILL MUTATION WHERE database = '{}'", orders.name()),
                false => "ALTER TABLE orders DELETE WHERE id = 0 SETTINGS mutations_sync = 1".into(),
            });
            orders.clickhouse("SYSTEM START MERGES orders");
            orders.clickhouse("OPTIMIZE TABLE orders FINAL");
            assert_eq!(orders.clickhouse("SELECT count(), max(version) FROM orders"), "1200\t3");
            gate.release();
            run.wait().ok().says("publishing again");
        });
    }
}

/// Of two deletes that reach the server together, it loses about one in ten.
#[test]
fn the_deletes_of_several_tenants_and_runs_are_queued_one_at_a_time() {
    let orders = Orders::for_step(database(), Step::InPlace);
    orders.mysql("UPDATE orders SET org_id = id % 6");
    orders.clickhouse("TRUNCATE TABLE orders");
    let cli = Cli::new(&orders);
    for round in 0..6 {
        orders.change_source();
        let tenants = ["--tenant 0 --tenant 1 --tenant 2", "--tenant 3 --tenant 4 --tenant 5"];
        for run in tenants.map(|tenants| cli.spawn(&format!("sync --table orders --jobs 3 {tenants}"))) {
            let outcome = run.wait();
            assert_eq!(
                outcome.ok().never_says("publishing again").mentions("full copy"),
                round == 0,
                "{outcome}"
            );
        }
        assert_eq!(orders.target(EVERYTHING), orders.source(EVERYTHING));
    }
    orders.clickhouse("SYSTEM FLUSH LOGS");
    let ids = "SELECT count(), uniqExact(query_id) FROM system.query_log WHERE type = 'QueryFinish'
               AND current_database = currentDatabase() AND match(query, '^ALTER.*throwIf')";
    assert_eq!(
        orders.clickhouse(ids),
        "10\t1",
        "one delete for each run of the later rounds, all under one id"
    );
}

#[test]
fn a_mutation_that_was_broken_off_has_not_failed() {
    let orders = Orders::new();
    let (gate, cli) = orders.gated("server");
    orders.refreshes(TENANT, || {
        orders.clickhouse(
            "ALTER TABLE orders DELETE WHERE ignore('clickferry-other') + sleepEachRow(0.002) + id = 3",
        );
        let running = "SELECT count() FROM system.merges WHERE database = currentDatabase()";
        wait_until("another run's delete is under way", || orders.clickhouse(running) == "1");
        orders.clickhouse("SYSTEM STOP MERGES orders");
        wait_until("it is broken off", || orders.clickhouse(running) == "0");
        let reason =
            || orders.clickhouse(&format!("SELECT concat('reason: ', latest_fail_reason) {PENDING}"));
        wait_until("the server records why", || reason() != "reason: ");
        assert!(reason().contains("Code: 236"), "{}", reason());
        let mut run = cli.spawn(COPY_TENANT);
        wait_until("our run waits for it", || gate.count("AS failure") > 1 || run.has_ended());
        orders.clickhouse(&format!(
            "KILL MUTATION WHERE database = '{}' AND command LIKE '%sleep%'",
            orders.name()
        ));
        orders.clickhouse("SYSTEM START MERGES orders");
        run.wait().ok();
    });
}

#[test]
fn a_profile_may_force_a_delete_to_wait_on_the_server() {
    let locked = "<profiles><default><lightweight_deletes_sync>2</lightweight_deletes_sync><constraints>
                    <lightweight_deletes_sync><readonly/></lightweight_deletes_sync>
                  </constraints></default></profiles>";
    let clickhouse = ClickHouse::builder().users_xml(locked).start();
    let orders = Orders::with_target(Pair::new(&Sandbox::shared().mysql, &clickhouse), SHARED_PARTS);
    let (cli, sync) = (Cli::new(&orders), format!("{SYNC_TENANT} --tenant 2"));
    cli.run(&sync).ok();
    orders.mysql("UPDATE orders SET version = 9 WHERE id < 20");
    orders.refreshes("org_id < 3", || {
        cli.run(&sync).ok().never_says("full copy");
    });
}
