//! How changes go into each kind of target, and what is refused as in `copy`.

use clickferry_sandbox::{ClickHouse, Pair, Sandbox};

use super::{BY_VERSION, EVERY_CHANGE, Syncer, fill_items};
use crate::safety::cluster::{CLUSTER, sharded_orders};
use crate::safety::orders::TENANT;
use crate::servers::OLDEST;
use crate::support::{Cli, database, numbers};

const COLUMNS: &str =
    "id Int64, org_id Int32, status String, amount Nullable(Int32), updated_at DateTime64(6, 'UTC')";
const VERSIONED: &str = ", _sync_version UInt64, _sync_is_deleted UInt8";
const TENANTS: &str = "--table items --tenant 1 --tenant 2";

fn items(more_columns: &str, engine: &str) -> Pair {
    let pair = database();
    fill_items(&pair, 100);
    pair.clickhouse(&format!("CREATE TABLE items ({COLUMNS}{more_columns}) ENGINE = {engine}"));
    pair
}

fn mutations(pair: &Pair) -> String {
    pair.clickhouse(
        "SELECT count() FROM system.mutations WHERE database = currentDatabase() AND table = 'items'",
    )
}

#[test]
fn a_versioned_table_gets_versions_and_tombstones_and_no_delete() {
    for (engine, scope, flags) in [
        ("ReplacingMergeTree(_sync_version) ORDER BY (org_id, id)", TENANTS, ""),
        ("ReplacingMergeTree(_sync_version) ORDER BY (org_id, id)", "--table items", BY_VERSION),
        ("ReplacingMergeTree(_sync_version, _sync_is_deleted) ORDER BY (status, id)", "--table items", ""),
        ("ReplacingMergeTree(_sync_version) PARTITION BY status ORDER BY id", "--table items", ""),
    ] {
        let pair = items(VERSIONED, engine);
        let sync = Syncer::new(&pair, scope, flags).started();
        let before = mutations(&pair);
        pair.mysql(EVERY_CHANGE);
        sync.exact().never_says("full copy");
        assert_eq!(
            pair.clickhouse("SELECT argMax(_sync_is_deleted, _sync_version) FROM items WHERE id = 6"),
            "1"
        );
        pair.mysql("INSERT INTO items (id, org_id, status) VALUES (6, 1, 'new'); UPDATE items SET status = 'sent' WHERE id = 2");
        pair.clickhouse("OPTIMIZE TABLE items FINAL");
        sync.exact().never_says("full copy");
        assert_eq!(mutations(&pair), before, "{engine}");
        // An ATTACH would break off the table's merges, and is only worth that where it makes several partitions arrive at once.
        pair.mysql("UPDATE items SET amount = 0 WHERE id = 2");
        let script = sync.cli.run(&format!("{} --dry-run", sync.line()));
        assert_eq!(script.ok().mentions("ATTACH"), engine.contains("PARTITION BY"), "{script}");
    }
}

#[test]
fn other_tables_have_their_rows_deleted_and_added() {
    for (more_columns, engine) in [
        ("", "MergeTree PARTITION BY status ORDER BY updated_at"),
        ("", "MergeTree PARTITION BY org_id ORDER BY id"),
        (", PROJECTION sums (SELECT status, sum(amount) GROUP BY status)", "MergeTree ORDER BY id"),
        ("", "ReplacingMergeTree(updated_at) ORDER BY (org_id, id)"),
    ] {
        let pair = items(more_columns, engine);
        let sync = Syncer::new(&pair, TENANTS, "").started();
        pair.mysql(EVERY_CHANGE);
        sync.exact().says("tenant 1: 9 rows changed").says("tenant 2: 3 rows changed");
        let sums = pair
            .clickhouse("SELECT sum(total) FROM (SELECT sum(amount) AS total FROM items GROUP BY status)");
        assert_eq!(sums, pair.mysql_value("SELECT SUM(amount) FROM items"), "{engine}");
    }
}

#[test]
fn rows_that_a_ttl_has_removed_start_no_full_copy_and_lost_rows_do() {
    let pair = items("", "MergeTree ORDER BY id TTL toDateTime(updated_at) + INTERVAL 30 DAY");
    pair.mysql("UPDATE items SET updated_at = NOW() - INTERVAL IF(id <= 60, 1, 40) DAY");
    let lasting = "updated_at > now() - INTERVAL 30 DAY";
    let sync = Syncer::new(&pair, "--table items", "--checksum")
        .expecting_items(lasting, &format!("items WHERE {lasting}"))
        .started();
    pair.clickhouse("OPTIMIZE TABLE items FINAL");
    assert_eq!(pair.clickhouse("SELECT count() FROM items"), "60");
    sync.applies(0);
    pair.mysql("UPDATE items SET amount = 0 WHERE id IN (1, 99); UPDATE items SET updated_at = '2020-01-01' WHERE id = 2");
    sync.applies(3);
    pair.clickhouse("OPTIMIZE TABLE items FINAL");
    assert_eq!(
        pair.clickhouse("SELECT count(), min(id), max(id), countIf(id = 2) FROM items"),
        "60\t1\t99\t0"
    );

    pair.clickhouse("DELETE FROM items WHERE id = 3");
    sync.cli.run("verify --table items").exits(1).says("the TTL removes them");
    sync.copies("the counts differ");
}

#[test]
fn a_ttl_hides_no_lost_row_that_it_would_have_kept() {
    for rule in
        ["addYears(day, 50)", "day + INTERVAL 30 DAY WHERE status = 'void'", "day + toIntervalDay(9000 + id)"]
    {
        let pair = database();
        pair.mysql(&format!(
            "CREATE TABLE items (id INT PRIMARY KEY, status CHAR(4) NOT NULL, day DATE NOT NULL);
             INSERT INTO items SELECT n, 'new', '2025-01-01' FROM {}",
            numbers(100)
        ));
        pair.clickhouse(&format!(
            "CREATE TABLE items (id Int32, status String, day Date) ORDER BY id TTL {rule}"
        ));
        let sync = Syncer::new(&pair, "--table items", "").started();
        pair.clickhouse("DELETE FROM items WHERE id = 3");
        sync.cli.run("verify --table items").exits(1);
        sync.copies("the counts differ");
        assert_eq!(pair.clickhouse("SELECT count() FROM items"), "100", "{rule}");
    }
}

#[test]
fn rows_that_a_ttl_has_added_up_are_not_added_again() {
    let ttl = "TTL toDateTime(updated_at) + INTERVAL 30 DAY GROUP BY org_id SET amount = sum(amount)";
    let pair = items("", &format!("MergeTree ORDER BY (org_id, id) {ttl}"));
    let sync = Syncer::new(&pair, "--table items", "").started();
    pair.clickhouse("OPTIMIZE TABLE items FINAL");
    pair.mysql("UPDATE items SET amount = 1000, updated_at = updated_at WHERE id = 7");
    sync.run().ok().says("full copy");
    assert_eq!(
        pair.clickhouse("SELECT sum(amount) FROM items"),
        pair.mysql_value("SELECT SUM(amount) FROM items")
    );
}

#[test]
fn a_column_computed_from_an_ephemeral_one_keeps_its_value() {
    let columns =
        COLUMNS.replace("status String", "status String EPHEMERAL, loud String MATERIALIZED upper(status)");
    for (pair, more_columns, engine, flags) in [
        (database(), "", "MergeTree ORDER BY id", ""),
        (Pair::new(&Sandbox::shared().mysql, &OLDEST), "", "MergeTree ORDER BY id", ""),
        (database(), "", "MergeTree ORDER BY id", "--views fire"),
        (database(), VERSIONED, "ReplacingMergeTree(_sync_version) ORDER BY (loud, id)", ""),
    ] {
        fill_items(&pair, 100);
        pair.clickhouse(&format!("CREATE TABLE items ({columns}{more_columns}) ENGINE = {engine}"));
        if !flags.is_empty() {
            pair.clickhouse(
                "CREATE MATERIALIZED VIEW feed ENGINE = MergeTree ORDER BY id AS SELECT id FROM items",
            );
        }
        let sync = Syncer::new(&pair, "--table items", flags).started();
        pair.mysql(EVERY_CHANGE);
        sync.exact().never_says("full copy");
        let live = if more_columns.is_empty() { "" } else { "FINAL WHERE NOT _sync_is_deleted" };
        assert_eq!(
            pair.clickhouse(&format!("SELECT sum(id * CRC32(loud)) FROM items {live}")),
            pair.mysql_value("SELECT SUM(id * CRC32(UPPER(status))) FROM items"),
            "{engine} {flags}"
        );
    }
}

#[test]
fn a_sort_key_that_is_not_the_rows_identity_takes_no_tombstone() {
    let pair = items(VERSIONED, "ReplacingMergeTree(_sync_version) ORDER BY (org_id, updated_at)");
    Syncer::new(&pair, "--table items", "").started().copies("id is not in the ORDER BY");

    // A tombstone of tenant 1 would hide the row of another tenant that gets this id.
    let pair = items(VERSIONED, "ReplacingMergeTree(_sync_version) ORDER BY id");
    let sync = Syncer::new(&pair, "--table items --tenant 1", "").started();
    pair.mysql("DELETE FROM items WHERE id = 2");
    sync.applies(1);
    assert_eq!(pair.clickhouse("SELECT count() FROM items WHERE id = 2"), "0");
}

#[test]
fn hazards_are_refused_as_in_a_copy() {
    let pair = items(", note String", "MergeTree ORDER BY id");
    let sync = Syncer::new(&pair, "--table items --tenant 1", "").started();
    let with = |flags: &str| Syncer::new(&pair, &sync.scope, flags);
    pair.clickhouse("ALTER TABLE items UPDATE note = 'by hand' WHERE id = 2 SETTINGS mutations_sync = 1");
    pair.mysql("UPDATE items SET amount = 0 WHERE id = 2");
    sync.run().refused().says("note").says("--replace");
    with("--replace").applies(1);

    pair.clickhouse("CREATE MATERIALIZED VIEW feed ENGINE = MergeTree ORDER BY id AS SELECT id FROM items");
    for (id, views) in [(4, "skip"), (6, "fire")] {
        pair.mysql(&format!("UPDATE items SET amount = 0 WHERE id = {id}"));
        sync.run().refused().says("--views");
        with(&format!("--views {views}")).applies(1);
    }
    assert_eq!(pair.clickhouse("SELECT groupArray(id) FROM feed"), "[6]");

    pair.mysql("DELETE FROM items WHERE id > 20");
    with("--views skip").applies(40);
}

#[test]
fn a_distributed_target_is_patched_on_every_shard() {
    let shards = ClickHouse::start_cluster::<2>(CLUSTER);
    let (orders, config) = sharded_orders(&Sandbox::shared().mysql, &shards);
    for flags in ["--version-column version", ""] {
        let sync =
            Syncer::with(Cli::new(&orders).config(&config), "--table orders --tenant 1", flags).started();
        orders.mysql("UPDATE orders SET version = version + 1 WHERE id < 30; DELETE FROM orders WHERE org_id = 1 LIMIT 2");
        orders.refreshes(TENANT, || {
            sync.run().ok().never_says("full copy");
        });
    }
}

#[test]
fn a_user_with_the_grants_of_a_copy_can_sync() {
    let grants =
        ["SELECT, INSERT, ALTER DELETE, CREATE TABLE, DROP TABLE ON *.*", "TABLE ENGINE ON MergeTree"];
    let clickhouse = ClickHouse::builder().user("loader", "Loader-pass-81", &grants).start();
    let pair = Pair::new(&Sandbox::shared().mysql, &clickhouse);
    fill_items(&pair, 100);
    let url = pair.clickhouse_url().replace("default@", "loader:Loader-pass-81@");
    let cli = Cli::new(&pair).env(crate::support::CLICKHOUSE_URL, url);
    let sync = Syncer::with(cli, "--table items --tenant 1", "--route stream").started();
    pair.mysql(EVERY_CHANGE);
    sync.applies(9);
}
