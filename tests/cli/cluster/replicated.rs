//! A Replicated target whose replicas are all well.

use clickferry_sandbox::Cluster;

use super::{BY_DELETE, BY_MONTH, COPY_ALL, Database, REPLICATED, SWAP, Site, shared};
use crate::safety::gate::Moment;
use crate::safety::grants::documented;
use crate::safety::orders::{COLUMNS, COPY_TENANT, INSERT_INTO_TARGET, LOAD, TENANT};
use crate::support::{CLICKHOUSE_URL, ROUTES, wait_until};

const STRANGER: &str = "INSERT INTO orders SETTINGS async_insert = 0 VALUES (1, 9, 0, '2024-01-01')";
const STRANGERS: &str = "SELECT count() FROM orders WHERE org_id = 9";

#[test]
fn readers_of_both_replicas_see_the_old_rows_and_then_the_new() {
    let by_tenant = "ReplicatedMergeTree PARTITION BY org_id ORDER BY id";
    for (database, engine) in
        [(Database::Atomic, REPLICATED), (Database::Replicated, REPLICATED), (Database::Atomic, by_tenant)]
    {
        let site = Site::replicated(shared(), database, engine);
        site.stays_whole(400, || {
            let lines =
                [COPY_TENANT, COPY_ALL, "sync --table orders --tenant 1", "sync --table orders --tenant 1"];
            for (turn, line) in lines.into_iter().enumerate() {
                site.change_tenant();
                let run = site.through(turn % 2).run(&format!("{line} --route {}", ROUTES[turn % 2]));
                run.ok().never_says(BY_DELETE).never_says("note:");
                // Exit 0 means that the other replica has the rows too.
                (0..2).for_each(|node| assert_eq!(site.rows_on(node, "TRUE"), site.source("TRUE"), "{run}"));
                assert!(turn < 3 || !run.mentions("full copy"), "{run}");
            }
        });
        site.assert_no_working_tables();
    }
}

#[test]
fn unchanged_rows_and_partitions_that_come_and_go_arrive() {
    let site = Site::replicated(shared(), Database::Atomic, BY_MONTH);
    let changes = [
        "DO 0",
        "DO 0",
        "UPDATE orders SET day = '2025-06-01' WHERE id = 3",
        "UPDATE orders SET day = '2025-07-01' WHERE id = 3",
        "DELETE FROM orders WHERE id = 3",
    ];
    for change in changes {
        site.mysql(change);
        site.through(0).run(COPY_TENANT).ok().never_says(BY_DELETE);
        site.assert_exact();
    }
    site.mysql(&format!("DELETE FROM orders WHERE {TENANT}"));
    site.through(1).run(&format!("{COPY_TENANT} --allow-shrink")).ok().never_says(BY_DELETE);
    site.assert_exact();
}

#[test]
fn folding_engines_ttls_projections_and_block_numbers_are_swapped_too() {
    let engines = [
        "ReplicatedReplacingMergeTree(version) ORDER BY (org_id, id)",
        "ReplicatedMergeTree ORDER BY (org_id, id) TTL day + INTERVAL 50 YEAR",
        "ReplicatedMergeTree ORDER BY (org_id, id) SETTINGS enable_block_number_column = 1, enable_block_offset_column = 1",
    ];
    for engine in engines {
        let site = Site::replicated(shared(), Database::Atomic, engine);
        if engine.contains("TTL") {
            site.clickhouse("ALTER TABLE orders ADD PROJECTION by_day (SELECT day, count() GROUP BY day) SETTINGS alter_sync = 2");
        }
        for _ in 0..2 {
            site.change_tenant();
            site.through(0).run(COPY_TENANT).ok().never_says(BY_DELETE);
            site.assert_exact();
            site.clickhouse("OPTIMIZE TABLE orders FINAL");
        }
        if engine.contains("block") {
            // A patch finds its row by these numbers, so no two rows may have come to share them.
            assert_eq!(
                site.clickhouse("SELECT count() - uniqExact(_block_number, _block_offset) FROM orders"),
                "0"
            );
            site.mysql("UPDATE orders SET version = 77 WHERE id = 1");
            site.clickhouse(
                "UPDATE orders SET version = 77 WHERE id = 1 SETTINGS enable_lightweight_update = 1",
            );
            site.change_tenant();
            site.through(0).run(COPY_TENANT).ok();
            site.assert_exact();
        }
    }
}

#[test]
fn the_other_replica_of_a_large_table_fetches_only_the_tenant() {
    for database in [Database::Atomic, Database::Replicated] {
        let site = Site::replicated(
            shared(),
            database,
            &format!("{REPLICATED} SETTINGS min_bytes_for_wide_part = 0"),
        )
        .enlarged();
        let files = |node: usize| {
            let largest = "SELECT path FROM system.parts WHERE database = currentDatabase() AND table = 'orders' AND active ORDER BY rows DESC LIMIT 1";
            let files = std::fs::read_dir(site.on(node, largest))
                .unwrap()
                .map(|file| file.unwrap().metadata().unwrap());
            files.max_by_key(|file| file.len()).map(|file| std::os::unix::fs::MetadataExt::ino(&file))
        };
        site.clickhouse("OPTIMIZE TABLE orders FINAL SETTINGS alter_sync = 2");
        // Keeps the files, so that a fetched one cannot get their numbers.
        site.on(1, "ALTER TABLE orders FREEZE");
        let before = files(1);
        // The second time, the new part is just like the last.
        site.stays_whole(400, || {
            (0..2).for_each(|_| _ = site.through(0).run(COPY_TENANT).ok().never_says("note:"))
        });
        site.assert_exact();
        assert_eq!(files(1), before, "the large part was fetched");
        for _ in 0..2 {
            site.through(1).run("copy --table orders --tenant 3").ok().never_says(BY_DELETE);
        }
        site.assert_exact();
        site.assert_no_working_tables();
    }
}

#[test]
fn a_write_at_any_moment_survives_and_rules_the_swap_out() {
    for (moment, text) in [(Moment::Before, LOAD), (Moment::After, "_shadow0` AS"), (Moment::Before, SWAP)] {
        let site = Site::replicated(shared(), Database::Atomic, REPLICATED);
        let (gate, cli) = site.gated_through(0);
        gate.stop(moment, text);
        let run = gate.caught(cli.spawn(COPY_TENANT));
        // Our replica does not even have the row when the run goes on.
        site.on(0, "SYSTEM STOP FETCHES orders");
        site.on(1, STRANGER);
        gate.release();
        std::thread::sleep(std::time::Duration::from_millis(300));
        site.on(0, "SYSTEM START FETCHES orders");
        run.wait().ok().says(BY_DELETE).says("rows that clickferry did not put there");
        site.assert_exact();
        assert_eq!([0, 1].map(|node| site.on(node, STRANGERS)), ["1", "1"]);
        site.assert_no_working_tables();
    }

    let site = Site::replicated(shared(), Database::Replicated, REPLICATED);
    let (gate, cli) = site.gated_through(0);
    gate.stop(Moment::Before, SWAP);
    let run = gate.caught(cli.spawn(COPY_TENANT));
    site.mysql("DELETE FROM orders WHERE org_id = 2");
    site.on(1, "ALTER TABLE orders DELETE WHERE org_id = 2 SETTINGS mutations_sync = 2");
    gate.release();
    run.wait().ok();
    site.assert_exact();
}

/// The statement's own check is made void, as if the insert had come just after it.
#[test]
fn a_write_in_the_very_instant_of_the_swap_is_reported() {
    let site = Site::replicated(shared(), Database::Atomic, REPLICATED);
    let (gate, cli) = site.gated_through(0);
    gate.rewrite("(SELECT throwIf(NOT (", "(SELECT  ignore(NOT (");
    gate.stop(Moment::Before, SWAP);
    let run = gate.caught(cli.spawn(COPY_TENANT));
    site.on(1, STRANGER);
    gate.release();
    run.wait().refused().says("in the instant of its swap").says("The new rows are in place");
    site.assert_exact();
}

#[test]
fn runs_through_different_nodes_see_each_other() {
    for database in [Database::Atomic, Database::Replicated] {
        let site = Site::replicated(shared(), database, REPLICATED);
        site.change_source();
        let (gate, cli) = site.gated_through(0);
        gate.stop(Moment::After, LOAD);
        let first = gate.caught(cli.spawn(COPY_TENANT));
        site.through(1).run(COPY_TENANT).refused().says(&first.pid().to_string());
        site.through(1).run("status").ok().says(&first.pid().to_string());
        site.through(1).run("copy --table orders --tenant 2").ok();

        // Publishing is by turns.
        gate.release_until(Moment::Before, SWAP);
        let first = gate.caught(first);
        let mut second = site.through(1).spawn("copy --table orders --tenant 3");
        let staged = "SELECT count() FROM system.tables WHERE endsWith(database, currentDatabase()) AND endsWith(name, '_staging') AND total_rows = 400";
        wait_until("the second run has loaded", || site.on(1, staged) == "1");
        assert!(!second.has_ended());
        gate.release();
        [first, second].into_iter().for_each(|run| _ = run.wait().ok().never_says(BY_DELETE));
        site.assert_exact();
        site.assert_no_working_tables();
    }
}

#[test]
fn nothing_of_a_dead_run_undoes_a_later_one_through_another_node() {
    for (has_writer, statement) in
        [(false, SWAP), (true, "DELETE WHERE `org_id`"), (true, INSERT_INTO_TARGET)]
    {
        let site = Site::replicated(shared(), Database::Atomic, REPLICATED);
        has_writer.then(|| site.on(0, STRANGER));
        let (gate, cli) = site.gated_through(0);
        gate.stop(Moment::Before, statement);
        drop(gate.caught(cli.spawn(COPY_TENANT)));
        site.mysql("DELETE FROM orders WHERE id = 3");
        site.change_tenant();
        site.through(1).run(COPY_TENANT).ok();
        gate.deliver();
        site.assert_exact();
        site.through(0).run("copy --table orders --tenant 2").ok().never_says("repairing");
        site.assert_exact();
    }
}

#[test]
fn views_are_fired_or_skipped_as_asked() {
    let site = Site::replicated(shared(), Database::Atomic, REPLICATED);
    site.clickhouse("CREATE MATERIALIZED VIEW feed ENGINE = MergeTree ORDER BY id AS SELECT id FROM orders");
    site.through(0).run(&format!("{COPY_TENANT} --views skip")).ok().never_says(BY_DELETE);
    site.assert_exact();
    assert_eq!(site.clickhouse("SELECT count() FROM feed"), "0");
    site.on(1, STRANGER);
    site.change_tenant();
    site.through(0)
        .run(&format!("{COPY_TENANT} --views skip"))
        .refused()
        .says("--views fire")
        .says("Nothing was changed");
    site.through(0).run(&format!("{COPY_TENANT} --views fire")).ok().says(BY_DELETE);
    site.assert_exact();
    assert_eq!(site.clickhouse("SELECT count() FROM feed"), "400");
}

#[test]
fn the_grants_for_one_server_still_work_and_those_for_a_cluster_bring_the_swap() {
    let strict = "<access_control_improvements><select_from_system_db_requires_grant>true</select_from_system_db_requires_grant>
        <on_cluster_queries_require_cluster_grant>true</on_cluster_queries_require_cluster_grant></access_control_improvements>";
    let grants = |users: &[&str]| Vec::from_iter(users.iter().flat_map(|user| documented(user, "*")));
    let (least, all) = (grants(&["loader"]), grants(&["loader", "cluster_loader"]));
    let few = [least.clone(), vec!["TABLE ENGINE ON ReplicatedMergeTree".into()]].concat();
    let cluster = Cluster::start_with(&["one"], |node| {
        let [least, few, all] =
            [&least, &few, &all].map(|grants| Vec::from_iter(grants.iter().map(String::as_str)));
        node.config_xml(strict).user("least", "", &least).user("few", "", &few).user("all", "", &all)
    });
    let site = Site::without_target(&cluster.nodes, Database::Atomic);
    site.create(&format!("orders ({COLUMNS}) ENGINE = {REPLICATED}"));
    let url = |user: &str, port: u16| format!("http://{user}@127.0.0.1:{port}/{}", site.name());
    let as_user =
        |user: &str, node: usize| site.through(node).env(CLICKHOUSE_URL, url(user, site.nodes[node].port()));
    as_user("least", 0).run(COPY_ALL).ok().says("send all through one");
    as_user("few", 0).run("doctor").ok().says("GRANT REMOTE").says("GRANT CLUSTER");

    // They cannot see each other, and take turns through Keeper.
    site.change_tenant();
    let (gate, cli) = site.gated_through(0);
    gate.stop(Moment::Before, SWAP);
    let cli = cli.env(CLICKHOUSE_URL, url("few", gate.port()));
    let first = gate.caught(cli.spawn(COPY_TENANT));
    let rival = as_user("few", 1);
    let second = rival.spawn(COPY_TENANT);
    let refused = "SELECT count() FROM system.errors WHERE code = 253";
    wait_until("the second run asks for its turn", || site.on(1, refused) == "1");
    gate.release();
    [first, second].into_iter().for_each(|run| _ = run.wait().ok());
    site.assert_exact();
    site.assert_no_working_tables();

    site.enlarge();
    as_user("all", 1)
        .run("doctor")
        .ok()
        .never_says("GRANT REMOTE")
        .never_says("GRANT CLUSTER")
        .never_says("ON system.");
    site.stays_whole(400, || {
        _ = as_user("all", 1).run(COPY_TENANT).ok().never_says(BY_DELETE).never_says("note:")
    });
    site.assert_exact();
}
