//! A Distributed target over two shards of two replicas.

use super::{BY_DELETE, BY_MONTH, COPY_ALL, Database, REPLICATED, SWAP, Site, shared};
use crate::safety::gate::{Gate, Moment};
use crate::safety::orders::{COLUMNS, COPY_TENANT, TENANT, digest};
use crate::support::ROUTES;

impl Site {
    /// Each node must hold the rows that the key `id` gives its shard, and no others.
    #[track_caller]
    pub(super) fn assert_placed(&self, nodes: impl IntoIterator<Item = usize> + Clone) {
        self.assert_exact_on(nodes.clone());
        for node in nodes {
            let expected = self.source(&format!("id % 2 = {}", node / 2));
            assert_eq!(self.on(node, &digest("orders_local", "org_id <= 3")), expected, "on node {node}");
        }
    }

    /// A gate before the second shard's first replica, and the config that leads through it.
    fn gated_shard(&self) -> (Gate, String) {
        let gate = Gate::start(self.nodes[2].port());
        let config = format!("[clickhouse]\nshard_urls = [{:?}]", self.clickhouse_url_at(gate.port()));
        (gate, config)
    }
}

#[test]
fn each_shard_publishes_its_own_rows_once_and_no_reader_misses_any() {
    let site = Site::sharded(shared(), Database::Atomic, REPLICATED, "id");
    site.stays_whole(200, || {
        let split = "copy --table orders --tenant 1 --max-rows-per-second 95 --checksum";
        let lines = [
            COPY_TENANT,
            COPY_ALL,
            split,
            "sync --table orders --tenant 1",
            "sync --table orders --tenant 1",
        ];
        for (turn, line) in lines.into_iter().enumerate() {
            site.change_tenant();
            let run = site.through(turn % 4).run(&format!("{line} --route {}", ROUTES[turn % 2]));
            run.ok().never_says(BY_DELETE).never_says("note:");
            assert!(turn < 4 || !run.mentions("full copy"), "{run}");
            site.assert_placed(0..4);
        }
    });
    site.assert_no_working_tables();
    site.through(0)
        .run(&format!("{COPY_TENANT} --dry-run"))
        .ok()
        .says("ENGINE = Distributed")
        .says("REPLACE PARTITION");
}

#[test]
fn no_server_stages_more_than_its_share_and_none_publishes_before_all_are_ready() {
    let site = Site::sharded(shared(), Database::Atomic, BY_MONTH, "id");
    let ((gate, config), old) = (site.gated_shard(), site.rows_on(0, TENANT));
    let cli = site.through(0).config(&config);
    gate.stop(Moment::Before, "_shadow0` AS");
    let run = gate.caught(cli.spawn(COPY_TENANT));
    let staged = "SELECT max(total_rows) FROM system.tables WHERE database = currentDatabase() AND endsWith(name, 'staging')";
    assert_eq!([0, 1, 2, 3].map(|node| site.on(node, staged)), ["200", "\\N", "200", "\\N"]);
    site.on(2, "ALTER TABLE orders_local ADD COLUMN later Int8 SETTINGS alter_sync = 2");
    gate.release();
    run.wait().refused().says("Nothing was changed");
    assert_eq!(site.rows_on(0, TENANT), old);
    site.assert_no_working_tables();
}

#[test]
fn a_run_that_dies_between_two_shards_is_finished_by_the_next() {
    let site = Site::sharded(shared(), Database::Atomic, REPLICATED, "id");
    let (gate, config) = site.gated_shard();
    let cli = site.through(0).config(&config);
    gate.stop(Moment::Before, SWAP);
    let run = gate.caught(cli.spawn(COPY_TENANT));
    let versions = format!("SELECT uniqExact(version) FROM orders WHERE {TENANT}");
    crate::support::wait_until("the first shard has published", || site.on(0, &versions) == "2");
    drop(run);
    cli.run("copy --table orders --tenant 2").ok().says("repairing");
    gate.deliver();
    site.assert_placed(0..4);
    cli.run(COPY_TENANT).ok();
    site.assert_no_working_tables();
}

#[test]
fn a_replica_that_lacks_the_old_rows_does_not_keep_them() {
    for stalled in [2, 3] {
        let site = Site::sharded(shared(), Database::Atomic, REPLICATED, "id");
        site.on(stalled, "SYSTEM STOP FETCHES orders_local");
        site.through(5 - stalled).run(COPY_TENANT).ok();
        site.change_tenant();
        site.through(0).run(COPY_TENANT).ok().says("is behind");
        site.on(stalled, "SYSTEM START FETCHES orders_local");
        site.assert_placed(0..4);
    }
}

#[test]
fn shards_that_cannot_be_reached_are_refreshed_on_cluster_and_the_output_says_so() {
    let site = Site::sharded(shared(), Database::Atomic, REPLICATED, "id");
    let (gate, cli) = site.gated_through(1);
    for turn in 1..=3 {
        site.change_tenant();
        cli.run(COPY_TENANT).ok().says("shard_urls").says(BY_DELETE).never_says("publishing again");
        assert_eq!(gate.count("DELETE WHERE `org_id`"), turn);
        site.assert_placed(0..4);
    }
}

#[test]
fn a_replicated_database_of_several_shards_takes_rows_only_through_a_distributed_table() {
    let site = Site::sharded(shared(), Database::Replicated, REPLICATED, "id");
    site.through(2).run(COPY_TENANT).ok().says(BY_DELETE);
    site.assert_placed(0..4);
    let direct = site.through(0).config("[tables.orders]\ntarget = 'orders_local'");
    direct.run(COPY_TENANT).refused().says("several shards").says("Distributed");
    site.assert_placed(0..4);
}

#[test]
fn a_view_of_the_distributed_table_gets_the_rows() {
    let site = Site::without_target(shared(), Database::Atomic);
    site.create(&format!("orders_local ({COLUMNS}) ENGINE = {REPLICATED}"));
    site.create(&format!(
        "orders AS orders_local ENGINE = Distributed(two, {}, orders_local, id)",
        site.name()
    ));
    site.clickhouse("CREATE MATERIALIZED VIEW feed ENGINE = MergeTree ORDER BY id AS SELECT id FROM orders");
    site.through(0).run(COPY_TENANT).ok().says("a view reads the Distributed table");
    assert_eq!(
        [site.rows_on(0, "TRUE"), site.clickhouse("SELECT count() FROM feed")],
        [site.source(TENANT), "400".into()]
    );
}
