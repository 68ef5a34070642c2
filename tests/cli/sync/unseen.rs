//! Changes that the binlog misleads about, or that neither it nor a version shows.

use clickferry_sandbox::{Mysql, Pair, READER_PASSWORD, Sandbox};
use mysql::prelude::Queryable;

use super::fallbacks::{items_on, recovers};
use super::{BY_VERSION, Syncer, fill_items};
use crate::support::{Cli, MYSQL_URL, database, numbers};

const ITEMS: &str = "--table items";

#[test]
fn columns_that_the_user_cannot_see_do_not_shift_the_logged_ones() {
    let mariadb = Mysql::builder().version("mariadb").start();
    for pair in [database(), Pair::new(&mariadb, &Sandbox::shared().clickhouse)] {
        let user = format!("narrow_{}", pair.name());
        pair.mysql(&format!(
            "CREATE TABLE t (secret INT, id INT PRIMARY KEY, salary INT, org_id INT, v INT, note TEXT);
             INSERT INTO t VALUES (2, 1, 7, 42, 1, ''), (1, 2, 42, 7, 1, ''), (9, 3, 7, 42, 1, '');
             CREATE USER {user} IDENTIFIED BY '{READER_PASSWORD}';
             GRANT SELECT (id, org_id, v), SHOW VIEW ON t TO {user};
             GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}"
        ));
        let cli = Cli::new(&pair).env(MYSQL_URL, pair.mysql_url().replace("reader", &user));
        let sync = Syncer::with(cli, "--table t --tenant 42", "").started();
        pair.mysql("UPDATE t SET v = 0");
        sync.applies(2);
    }
}

#[test]
fn nor_does_a_generated_key_that_the_catalog_hides() {
    let mysql = Mysql::builder()
        .arg("--sql-generate-invisible-primary-key=ON")
        .arg("--show-gipk-in-create-table-and-information-schema=OFF")
        .start();
    let pair = Pair::new(&mysql, &Sandbox::shared().clickhouse);
    pair.mysql(
        "CREATE TABLE t (k BIGINT UNSIGNED NOT NULL UNIQUE, v INT); INSERT INTO t VALUES (2, 0), (1, 0)",
    );
    let sync = Syncer::new(&pair, "--table t", "").started();
    pair.mysql("UPDATE t SET v = 1 WHERE k = 2");
    sync.applies(1);
}

#[test]
fn a_logged_row_of_another_shape_than_the_catalogs_is_not_read() {
    let pair = database();
    fill_items(&pair, 100);
    let sync = Syncer::new(&pair, ITEMS, "").started();
    pair.mysql(
        "SET sql_log_bin = 0; ALTER TABLE items ADD extra BIGINT NOT NULL DEFAULT 1 FIRST; SET sql_log_bin = 1;
         UPDATE items SET amount = -1 WHERE id = 2; SET sql_log_bin = 0; ALTER TABLE items DROP extra",
    );
    recovers(&pair, &sync, "do not have the catalog's column");
}

/// Changes behind the binlog's back stand for any misreading, and keep the counts equal.
#[test]
fn a_logged_key_must_find_its_row_on_both_sides() {
    let pair = database();
    fill_items(&pair, 100);
    pair.clickhouse("CREATE TABLE items (id Int64, amount Nullable(Int32)) ORDER BY tuple()");
    let sync = Syncer::new(&pair, ITEMS, "").started();
    pair.mysql(
        "UPDATE items SET amount = -1 WHERE id = 2;
         SET sql_log_bin = 0; UPDATE items SET id = 902 WHERE id = 2; DELETE FROM items WHERE id = 3",
    );
    recovers(&pair, &sync, "1 of the binlog's keys found no row in MySQL");
    pair.clickhouse("ALTER TABLE items UPDATE id = 904 WHERE id = 4 SETTINGS mutations_sync = 1");
    pair.mysql(
        "UPDATE items SET amount = -1 WHERE id = 4;
         SET sql_log_bin = 0; INSERT INTO items (id, org_id, status) VALUES (905, 1, 'new')",
    );
    recovers(&pair, &sync, "1 of the binlog's keys found no row in ClickHouse");
}

#[test]
fn a_statement_in_another_database_can_reach_the_table() {
    let pair = items_on(Mysql::builder());
    let items = format!("{}.items", pair.name());
    pair.mysql(&format!(
        "CREATE DATABASE other; USE other; CREATE TABLE log (n INT);
         CREATE TRIGGER fan AFTER INSERT ON log FOR EACH ROW UPDATE {items} SET amount = NEW.n WHERE id = 2;
         CREATE VIEW window_on AS SELECT id, amount FROM {items};
         CREATE FUNCTION bump(n INT) RETURNS INT DETERMINISTIC BEGIN UPDATE {items} SET amount = n WHERE id = 2; RETURN n; END;
         CREATE TABLE mysql.heartbeat (at INT)"
    ));
    let sync = Syncer::new(&pair, ITEMS, "").started();
    let as_statement =
        |sql: &str| pair.mysql_server().execute(&format!("SET binlog_format = STATEMENT; {sql}"));
    for statement in [
        "USE other; INSERT INTO log VALUES (-1)",
        "UPDATE other.window_on SET amount = -2 WHERE id = 2",
        "DO other.bump(-3)",
        "INSERT INTO mysql.heartbeat VALUES (other.bump(-4))",
    ] {
        as_statement(&format!(
            "{statement}; SET binlog_format = ROW; UPDATE {items} SET amount = amount + 1 WHERE id = 3"
        ));
        recovers(&pair, &sync, "statement format");
    }
    as_statement("INSERT INTO mysql.heartbeat VALUES (1)");
    sync.applies(0);
}

#[test]
fn a_table_that_is_refilled_behind_the_binlogs_back_is_copied_again() {
    let pair = database();
    let create = |name: &str| format!("CREATE TABLE {name} (id INT PRIMARY KEY, v INT NOT NULL)");
    let fill = |name: &str, rows, v| format!("INSERT INTO {name} SELECT n, {v} FROM {}", numbers(rows));
    // The catalog's times are whole seconds. Each pause lets one of them tell.
    for (rows, pause, refill, because) in [
        (60_000, 1, format!("DROP TABLE t; {}; {}", create("t"), fill("t", 60_000, 2)), "created anew"),
        (60_000, 3, "UPDATE t SET v = 2 WHERE id = 9".into(), "the table has changed"),
        (100, 0, format!("DROP TABLE t; {}; {}", create("t"), fill("t", 100, 2)), "binlog"),
        (100, 0, format!("TRUNCATE t; {}", fill("t", 100, 2)), "binlog"),
        (
            100,
            0,
            format!("{}; {}; RENAME TABLE t TO old, new TO t", create("new"), fill("new", 100, 2)),
            "binlog",
        ),
    ] {
        pair.mysql(&format!("DROP TABLE IF EXISTS t; {}; {}", create("t"), fill("t", rows, 1)));
        pair.clickhouse("DROP TABLE IF EXISTS t");
        let sync = Syncer::new(&pair, "--table t", "").started();
        pair.mysql(&format!("DO SLEEP({pause}); SET sql_log_bin = 0; {refill}"));
        sync.copies(because);
    }
}

#[test]
fn a_cascade_moves_no_version_and_arrives_all_the_same() {
    for (way, target) in [("", "Nullable(Int32)"), ("one tunnel", "Int32 DEFAULT -1")] {
        let pair = database();
        pair.mysql(
            "CREATE TABLE owners (id INT PRIMARY KEY); INSERT INTO owners VALUES (1), (2), (3), (4);
             CREATE TABLE t (id INT PRIMARY KEY, owner INT, twice INT AS (2 * owner) VIRTUAL, updated_at DATETIME,
               KEY (updated_at), FOREIGN KEY (owner) REFERENCES owners (id) ON DELETE SET NULL ON UPDATE CASCADE);
             INSERT INTO t (id, owner, updated_at) SELECT id, id, '2020-01-01' + INTERVAL id YEAR FROM owners",
        );
        pair.clickhouse(&format!(
            "CREATE TABLE t (id Int32, owner {target}, twice Nullable(Int64), updated_at DateTime) ORDER BY id"
        ));
        let cli = if way.is_empty() { Cli::new(&pair) } else { Cli::one_tunnel(&pair) };
        let rows = "SELECT id, ifNull(owner, -1), twice FROM t";
        let sync = Syncer::with(cli, "--table t", BY_VERSION).expecting(rows, rows).started();
        for change in ["DELETE FROM owners WHERE id = 1", "UPDATE owners SET id = 20 WHERE id = 2"] {
            pair.mysql(change);
            sync.applies(1);
            sync.applies(0);
        }
    }
}

#[test]
fn a_second_update_in_one_tick_that_commits_rounds_later_arrives() {
    for (kind, tick, later) in [
        ("DATETIME", "'2025-06-01 12:00:00'", "'2025-06-01 12:00:30'"),
        ("TIMESTAMP(3) NULL", "'2025-06-01 12:00:00.001'", "'2025-09-01'"),
        ("DATE", "'2025-06-01'", "'2025-06-02'"),
        ("BIGINT", "1748779200000", "1748779230000"),
    ] {
        let pair = database();
        pair.mysql(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, n INT, updated_at {kind}); INSERT INTO t VALUES (1, 0, {tick}), (2, 0, {tick})"
        ));
        let sync = Syncer::new(&pair, "--table t", BY_VERSION).started();
        let mut session = pair.mysql_connection();
        session.query_drop("BEGIN; UPDATE t SET n = 1 WHERE id = 1").unwrap();
        pair.mysql(&format!("UPDATE t SET n = 1, updated_at = {later} WHERE id = 2"));
        sync.applies(1);
        sync.applies(0);
        session.query_drop("COMMIT").unwrap();
        sync.applies(1);
    }
}

#[test]
fn so_does_one_among_more_recent_rows_than_are_read_by_key() {
    let pair = database();
    pair.mysql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, updated_at DATETIME); INSERT INTO t SELECT n, 0, NOW() FROM {}; ANALYZE TABLE t",
        numbers(5000)
    ));
    let sync = Syncer::new(&pair, "--table t", BY_VERSION).started();
    sync.applies(0);
    pair.mysql("UPDATE t SET n = 1 WHERE id = 77");
    sync.applies(1);
}
