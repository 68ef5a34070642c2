//! Each way in which the binlog can fail to tell the whole story ends in a full copy that says why.

use clickferry_sandbox::{Mysql, MysqlBuilder, Pair, READER_PASSWORD, Sandbox};

use super::{EVERY_CHANGE, Syncer, fill_items};
use crate::support::{Cli, MYSQL_URL, database};

const ITEMS: &str = "--table items";

pub(super) fn items_on(server: MysqlBuilder) -> Pair {
    let pair = Pair::new(&server.start(), &Sandbox::shared().clickhouse);
    fill_items(&pair, 100);
    pair
}

/// After each fallback, the binlog is followed again.
pub(super) fn recovers(pair: &Pair, sync: &Syncer, because: &str) {
    sync.copies(because);
    pair.mysql("UPDATE items SET amount = IFNULL(amount, 0) + 1 WHERE id = 1");
    sync.applies(1);
}

#[test]
fn statements_that_change_rows_without_logging_them() {
    // A change in statement format would disturb other tests on the shared server.
    let pair = items_on(Mysql::builder());
    let sync = Syncer::new(&pair, ITEMS, "").started();
    pair.mysql("CREATE TABLE items_old AS SELECT * FROM items; ANALYZE TABLE items; ALTER TABLE items_old ADD PRIMARY KEY (id)");
    sync.applies(0);
    for (statements, because) in [
        ("TRUNCATE items; INSERT INTO items SELECT * FROM items_old WHERE id < 90", "TRUNCATE"),
        (
            "ALTER TABLE items MODIFY amount BIGINT, ALGORITHM = COPY; ALTER TABLE items MODIFY amount INT",
            "ALTER",
        ),
        ("ALTER TABLE items ADD COLUMN extra INT FIRST; UPDATE items SET amount = 1", "DDL"),
        ("RENAME TABLE items TO items_new, items_old TO items", "DDL"),
        ("SET binlog_format = STATEMENT; UPDATE items SET amount = 2", "statement format"),
        ("SET sql_log_bin = 0; DELETE FROM items WHERE id = 5", "the counts differ"),
    ] {
        pair.mysql(statements);
        recovers(&pair, &sync, because);
    }
}

#[test]
fn a_position_that_is_gone_or_of_another_server() {
    let pair = items_on(Mysql::builder());
    let sync = Syncer::new(&pair, ITEMS, "").started();
    pair.mysql(&format!("{EVERY_CHANGE}; FLUSH BINARY LOGS"));
    let newest = pair.mysql_value("SHOW BINARY LOG STATUS");
    crate::support::wait_until("the file is purged", || {
        pair.mysql(&format!("PURGE BINARY LOGS TO '{newest}'"));
        pair.mysql_rows("SHOW BINARY LOGS").len() == 1
    });
    recovers(&pair, &sync, "purged");
    for _ in 0..2 {
        // The second time, the new file has the old one's name, and outgrows it.
        pair.mysql(
            "DO SLEEP(1); RESET BINARY LOGS AND GTIDS; UPDATE items SET amount = IFNULL(amount, 0) + 1",
        );
        pair.mysql(
            &"UPDATE items SET amount = amount + 1 WHERE id < 9;"
                .repeat(if newest == pair.mysql_value("SHOW BINARY LOG STATUS") { 0 } else { 9 }),
        );
        recovers(&pair, &sync, "purged");
    }

    pair.mysql("UPDATE items SET amount = 0 WHERE id = 3");
    pair.mysql_server().restart();
    sync.applies(1);

    let other = pair.with_source(&Sandbox::shared().mysql);
    fill_items(&other, 100);
    Syncer::new(&other, ITEMS, "--replace-source").copies("another server");
}

#[test]
fn servers_whose_binlog_leaves_changes_out() {
    for (option, because) in [
        ("--skip-log-bin", "binlog is off"),
        ("--binlog-format=MIXED", "binlog_format is MIXED"),
        ("--binlog-do-db=elsewhere", "filter"),
    ] {
        let pair = items_on(Mysql::builder().arg(option));
        let sync = Syncer::new(&pair, ITEMS, "").started();
        pair.mysql(EVERY_CHANGE);
        sync.copies(because);
    }
}

#[test]
fn a_replica_is_followed_only_if_it_logs_its_updates() {
    let pair = items_on(Mysql::builder());
    for logs in ["OFF", "ON"] {
        let replica = Mysql::builder()
            .arg(format!("--log-replica-updates={logs}"))
            .start_replica_of(pair.mysql_server());
        let sync = Syncer::with(Cli::new(&pair).env(MYSQL_URL, pair.mysql_url_at(replica.port())), ITEMS, "")
            .started();
        pair.mysql("UPDATE items SET amount = amount + 1 WHERE id = 1");
        replica.catch_up_with(pair.mysql_server());
        match logs {
            "ON" => sync.applies(1),
            _ => sync.copies("does not log the updates"),
        }
    }
}

#[test]
fn a_user_or_a_tunnel_that_does_not_reach_the_binlog() {
    let pair = database();
    fill_items(&pair, 100);
    Syncer::with(Cli::one_tunnel(&pair), ITEMS, "").started().copies("direct connection");
    let user = format!("plain_{}", pair.name());
    pair.mysql(&format!(
        "CREATE USER {user} IDENTIFIED BY '{READER_PASSWORD}'; GRANT SELECT ON {}.* TO {user}",
        pair.name()
    ));
    let cli = Cli::new(&pair).env(MYSQL_URL, pair.mysql_url().replace("reader", &user));
    let sync = Syncer::with(cli, ITEMS, "--route stream");
    for grant in ["REPLICATION CLIENT", "REPLICATION SLAVE"] {
        sync.copies(&format!("lacks {grant}"));
        pair.mysql(&format!("GRANT {grant} ON *.* TO {user}"));
    }
    recovers(&pair, &sync, "no position");
}

#[test]
fn cascades_are_followed_whether_or_not_the_server_logs_them() {
    for version in ["8.4", "9"] {
        let pair = items_on(Mysql::builder().version(version));
        pair.mysql(
            "CREATE TABLE owners (id INT PRIMARY KEY, name TEXT); INSERT INTO owners VALUES (1, ''), (2, '');
             CREATE TABLE `the ``groups` (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES owners (id) ON DELETE CASCADE);
             INSERT INTO `the ``groups` VALUES (1), (2);
             UPDATE items SET amount = IF(id = 2, 2, 1);
             ALTER TABLE items ADD FOREIGN KEY (amount) REFERENCES `the ``groups` (id) ON DELETE SET NULL",
        );
        let sync = Syncer::new(&pair, ITEMS, "").started();
        pair.mysql("UPDATE owners SET name = 'renamed'; DELETE FROM items WHERE id = 9");
        sync.applies(1);
        pair.mysql("DELETE FROM owners WHERE id = 2");
        sync.applies(1);
    }
}

#[test]
fn an_update_of_a_parent_cascades_only_from_the_column_that_is_referred_to() {
    let pair = database();
    fill_items(&pair, 100);
    pair.mysql(
        "CREATE TABLE owners (name TEXT, id INT PRIMARY KEY, `the) code` INT UNIQUE);
         INSERT INTO owners VALUES ('', 1, 1), ('', 2, 2); UPDATE items SET amount = IF(id = 2, 2, 1);
         ALTER TABLE items ADD FOREIGN KEY (amount) REFERENCES owners (`the) code`) ON UPDATE CASCADE",
    );
    let sync = Syncer::new(&pair, ITEMS, "").started();
    for image in ["FULL", "MINIMAL"] {
        let update =
            |set: &str| pair.mysql(&format!("SET binlog_row_image = {image}; UPDATE owners SET {set}"));
        update("name = CONCAT(name, 'x'), id = id + 10");
        sync.cli.run(&format!("{} --dry-run", sync.line())).ok().says("nothing changed");
        sync.applies(0);
        update("`the) code` = `the) code` + 10");
        sync.applies(100);
    }
    // Where the code stands now, the event has the name, which did not change.
    pair.mysql(
        "UPDATE owners SET `the) code` = `the) code` + 10; ALTER TABLE owners MODIFY `the) code` INT FIRST",
    );
    sync.applies(100);
}

#[test]
fn tables_whose_rows_no_key_finds() {
    let pair = database();
    pair.mysql(
        "CREATE TABLE keyless (id INT, UNIQUE (id)); CREATE VIEW a_view AS SELECT * FROM keyless;
         CREATE TABLE ignored (id INT PRIMARY KEY, n INT); CREATE TABLE recent (id INT PRIMARY KEY);
         CREATE TABLE in_memory (id INT PRIMARY KEY) ENGINE = MEMORY; CREATE TABLE dated (id DATE PRIMARY KEY)",
    );
    pair.clickhouse("CREATE TABLE dated (id Nullable(Date)) ENGINE = MergeTree ORDER BY tuple()");
    let config = "[tables.ignored]\nignore = ['id']\n[tables.recent]\nwhere = 'id < YEAR(NOW())'";
    for (table, because) in [
        ("keyless", "no primary key"),
        ("a_view", "is a view"),
        ("ignored", "id is not copied"),
        ("recent", "uses now"),
        ("in_memory", "MEMORY"),
        ("dated", "zero date"),
    ] {
        let mut sync =
            Syncer::with(Cli::new(&pair).config(config), &format!("--table {table}"), "").started();
        if table == "dated" {
            sync = sync.expecting("SELECT IF(YEAR(id) = 0, NULL, id) FROM dated", "SELECT id FROM dated");
        }
        pair.mysql(&format!("SET sql_mode = ''; INSERT IGNORE INTO {table} (id) VALUES (0)"));
        sync.copies(because);
    }
}

#[test]
fn so_many_changes_that_a_reload_is_cheaper() {
    let pair = database();
    fill_items(&pair, 5000);
    let sync = Syncer::new(&pair, "--table items --tenant 2", "").started();
    pair.mysql("UPDATE items SET amount = -1 WHERE org_id = 1");
    sync.applies(0);
    pair.mysql("UPDATE items SET amount = -1 WHERE org_id = 2");
    recovers(&pair, &sync, "a reload is cheaper");
}

#[test]
fn a_target_or_a_plan_that_is_not_the_last_rounds() {
    let pair = database();
    fill_items(&pair, 100);
    let sync = Syncer::new(&pair, "--table items --tenant 2", "").started();
    pair.clickhouse("TRUNCATE TABLE items");
    recovers(&pair, &sync, "counts differ");
    pair.clickhouse("CREATE TABLE twin AS items");
    pair.clickhouse("INSERT INTO twin SELECT * REPLACE (0 AS amount) FROM items");
    pair.clickhouse("EXCHANGE TABLES twin AND items");
    recovers(&pair, &sync, "not the table that the last round filled");
    pair.clickhouse("DROP TABLE items");
    recovers(&pair, &sync, "not the table that the last round filled");
    sync.cli.run("copy --table items --tenant 1").ok();
    sync.applies(0);
    let whole = Syncer::new(&pair, ITEMS, "").started();
    sync.cli.run("copy --table items --tenant 1").ok();
    recovers(&pair, &whole, "another run");
    for (setting, values) in [
        ("where = 'id <> 3'", "status, amount"),
        ("columns.status = { from = 'UPPER(status)' }", "UPPER(status), amount"),
        ("columns.amount = { null_as = 0 }", "status, IFNULL(amount, 0)"),
    ] {
        let rows = if setting.starts_with("where") { "id <> 3" } else { "TRUE" };
        let cli = Cli::new(&pair).config(&format!("[tables.items]\n{setting}"));
        let sync = Syncer::with(cli, &sync.scope, "").expecting(
            &format!("SELECT id, updated_at, {values} FROM items WHERE org_id = 2 AND {rows}"),
            "SELECT id, updated_at, status, amount FROM items WHERE org_id = 2",
        );
        recovers(&pair, &sync, "in the config");
    }
}

#[test]
fn a_checksum_finds_what_equal_counts_hide() {
    let pair = database();
    fill_items(&pair, 100);
    let sync = Syncer::new(&pair, ITEMS, "--checksum").started();
    pair.mysql("SET sql_log_bin = 0; UPDATE items SET amount = -1 WHERE id = 9");
    recovers(&pair, &sync, "checksums differ");
}
