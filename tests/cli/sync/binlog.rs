//! Following the binlog, as servers of each kind and setting write it.

use clickferry_sandbox::{ClickHouse, Mysql, Pair, Sandbox};
use mysql::prelude::Queryable;

use super::{EVERY_CHANGE, Syncer, fill_items};
use crate::contacts::{assert_tenant_matches, contacts, fingerprint};
use crate::support::{Cli, ROUTES, assert_no_staging, clickhouse_tables, database, wait_until};

#[test]
fn every_kind_of_change_reaches_a_target_that_is_no_mirror() {
    for route in ROUTES {
        let pair = contacts(300);
        let others = fingerprint(&pair, "org_id IS NULL OR org_id != '42'");
        let sync = Syncer::of_contacts(&pair, &format!("--route {route}"));
        sync.copies("first run");
        sync.applies(0);
        pair.mysql(
            "UPDATE contacts SET revenue = NULL, overwritten = NULL WHERE id = 1;
             UPDATE contacts SET revenue = 1.5 WHERE id = 5;
             DELETE FROM contacts WHERE id IN (2, 9);
             UPDATE contacts SET id = 1004 WHERE id = 4;
             UPDATE contacts SET org_id = 420 WHERE id = 7;
             UPDATE contacts SET org_id = 42 WHERE id = 3",
        );
        sync.applies(7);
        assert_tenant_matches(&pair, 42);
        // They have the same ids as the rows that were replaced.
        assert_eq!(fingerprint(&pair, "org_id IS NULL OR org_id != '42'"), others);
        sync.applies(0);
        assert_no_staging(&pair);

        pair.mysql("UPDATE contacts SET visits = 300 WHERE id = 1; DELETE FROM contacts WHERE id = 5");
        let before = fingerprint(&pair, "1");
        sync.run().refused().says("300").says("id = 1").says("Nothing was changed");
        assert_eq!(fingerprint(&pair, "1"), before);
        pair.mysql("UPDATE contacts SET visits = 3 WHERE id = 1");
        sync.applies(2);
    }
}

#[test]
fn tables_and_tenants_share_one_pass_from_their_own_positions() {
    let pair = database();
    fill_items(&pair, 100);
    pair.mysql("CREATE TABLE copies LIKE items; INSERT INTO copies SELECT * FROM items");
    Syncer::new(&pair, "--table items --tenant 1", "").started();
    pair.mysql("UPDATE items SET amount = 0 WHERE id IN (20, 21)");
    let sync = Syncer::new(&pair, "--all --tenant 1 --tenant 2", "--format json");
    let changed = || {
        let report = sync.exact().json();
        let scope = |scope: &serde_json::Value| {
            format!("{} {} {} {}", scope["table"], scope["tenant"], scope["action"], scope["changed"])
        };
        let mut scopes: Vec<String> = report["tables"].as_array().unwrap().iter().map(scope).collect();
        scopes.sort();
        scopes.join("; ").replace('"', "")
    };
    assert_eq!(
        changed(),
        "copies 1 full-copy 50; copies 2 full-copy 50; items 1 applied 1; items 2 full-copy 50"
    );
    pair.mysql(EVERY_CHANGE);
    assert_eq!(changed(), "copies 1 unchanged 0; copies 2 unchanged 0; items 1 applied 9; items 2 applied 3");
}

#[test]
fn rows_cross_the_where_in_both_directions() {
    let pair = database();
    fill_items(&pair, 100);
    let cli = Cli::new(&pair).config("[tables.items]\nwhere = \"status <> 'new'\"");
    let sync = Syncer::with(cli, "--table items", "").expecting_items("status <> 'new'", "items").started();
    pair.mysql("UPDATE items SET status = IF(id = 1, 'new', 'paid') WHERE id IN (1, 3)");
    sync.applies(2);
    assert_eq!(pair.clickhouse("SELECT groupArray(id) FROM items WHERE id IN (1, 3)"), "[3]");
}

#[test]
fn new_rows_alone_need_no_delete() {
    for flags in ["", super::BY_VERSION] {
        let pair = database();
        pair.mysql(
            "CREATE TABLE t (id INT PRIMARY KEY, updated_at INT); INSERT INTO t VALUES (1, NULL), (2, NULL)",
        );
        let sync = Syncer::new(&pair, "--table t", flags).started();
        pair.mysql("INSERT INTO t VALUES (3, 1)");
        sync.applies(1);
        assert_eq!(
            pair.clickhouse("SELECT count() FROM system.mutations WHERE database = currentDatabase()"),
            "0"
        );
    }
}

#[test]
fn a_dry_run_shows_the_round_and_writes_nothing() {
    let pair = database();
    fill_items(&pair, 100);
    let sync = Syncer::new(&pair, "--table items --tenant 1", "");
    let dry_run = |flags: &str| sync.cli.run(&format!("{} --dry-run {flags}", sync.line()));
    dry_run("").ok().says("full copy, because this is the first run").says("INSERT INTO");
    assert!(clickhouse_tables(&pair).is_empty());
    sync.copies("first run");
    dry_run("").ok().says("nothing changed").never_says("INSERT INTO");
    pair.mysql(EVERY_CHANGE);
    let ledger = pair.clickhouse("SELECT count() FROM _clickferry_ledger");
    dry_run("").ok().says("9 rows changed").says("EXCHANGE TABLES").says("900008");
    assert_eq!(dry_run("--format json").ok().json()["tables"][0]["changed"], 9);
    assert_eq!(pair.clickhouse("SELECT count() FROM _clickferry_ledger"), ledger);
    sync.applies(9);
}

#[test]
fn short_images_patches_and_compressed_transactions_are_read() {
    let pair = database();
    for setting in [
        "binlog_row_image = MINIMAL",
        "binlog_row_image = NOBLOB",
        "binlog_row_value_options = PARTIAL_JSON",
        "binlog_transaction_compression = ON",
        "binlog_rows_query_log_events = ON",
    ] {
        pair.mysql("DROP TABLE IF EXISTS items");
        fill_items(&pair, 100);
        // Each adds a hidden column to the row images.
        pair.mysql(
            "ALTER TABLE items ADD INDEX ((amount + 1)), ADD INDEX ((CAST(props->'$.n' AS UNSIGNED ARRAY)))",
        );
        let sync = Syncer::new(&pair, "--table items --tenant 1", "").started();
        pair.mysql(&format!("SET {setting}; {EVERY_CHANGE}"));
        // Without the tenant in the image, the other tenant's deleted row is looked for too.
        sync.applies(if setting.ends_with("MINIMAL") { 10 } else { 9 });
    }
}

#[test]
fn other_servers_are_followed_too() {
    let clickhouse = &Sandbox::shared().clickhouse;
    let older = ClickHouse::builder().version("24.8").start();
    for (version, clickhouse) in [("5.7", clickhouse), ("mariadb", clickhouse), ("8.0", &older)] {
        let pair = Pair::new(&Mysql::builder().version(version).time_zone("+00:00").start(), clickhouse);
        fill_items(&pair, 100);
        let sync = Syncer::new(&pair, "--table items --tenant 1", "").started();
        pair.mysql(&format!("FLUSH BINARY LOGS; {EVERY_CHANGE}; FLUSH BINARY LOGS"));
        sync.applies(9);
        sync.applies(0);
        pair.mysql("TRUNCATE items; INSERT INTO items (id, org_id, status) VALUES (1, 1, 'new')");
        sync.copies("TRUNCATE");
    }
}

#[test]
fn a_transaction_that_is_open_during_a_round_arrives_with_the_next() {
    let pair = database();
    fill_items(&pair, 100);
    let sync = Syncer::new(&pair, "--table items", "").started();
    pair.mysql("UPDATE items SET amount = 1000 WHERE id = 1");
    let mut session = pair.mysql_connection();
    session.query_drop("BEGIN; UPDATE items SET amount = 2000 WHERE id IN (1, 2)").unwrap();
    sync.applies(1);
    session.query_drop("COMMIT").unwrap();
    sync.applies(2);
}

/// With no replica to answer, a semi-synchronous source logs a transaction and holds its commit.
#[test]
fn a_change_that_is_logged_but_not_yet_visible_is_not_passed() {
    let mysql =
        Mysql::builder().arg("--performance-schema=ON").arg("--plugin-load=semisync_source.so").start();
    let pair = Pair::new(&mysql, &Sandbox::shared().clickhouse);
    fill_items(&pair, 100);
    let sync = Syncer::new(&pair, "--table items", "");
    let while_held = |amount: u32, work: &dyn Fn()| {
        mysql.execute(
            "SET GLOBAL rpl_semi_sync_source_timeout = 600000, GLOBAL rpl_semi_sync_source_enabled = ON",
        );
        std::thread::scope(|scope| {
            scope.spawn(|| pair.mysql(&format!("UPDATE items SET amount = {amount} WHERE id = 1")));
            let waiting =
                "SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE STATE LIKE '%semi-sync%'";
            wait_until("the commit is held", || mysql.value(waiting) != "0");
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            mysql.execute("SET GLOBAL rpl_semi_sync_source_enabled = OFF");
            outcome.unwrap();
        });
    };
    let first = std::sync::Mutex::new(None);
    while_held(1000, &|| {
        *first.lock().unwrap() = Some(sync.cli.spawn(&sync.line()));
        let asked = "SELECT COUNT(*) FROM performance_schema.events_statements_summary_by_digest
                     WHERE DIGEST_TEXT LIKE 'SHOW GLOBAL STATUS%' AND COUNT_STAR > 3";
        wait_until("the first run waits for the commit", || mysql.value(asked) != "0");
    });
    first.into_inner().unwrap().unwrap().wait().ok();
    assert_eq!(pair.clickhouse("SELECT amount FROM items WHERE id = 1"), "1000");
    while_held(2000, &|| {
        sync.run().ok().never_says("full copy");
        assert_eq!(pair.clickhouse("SELECT amount FROM items WHERE id = 1"), "1000");
    });
    sync.applies(1);
}
