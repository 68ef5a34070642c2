//! What happens on an ordinary night is a round, and neither a refusal nor a full copy.

use clickferry_sandbox::{Mysql, READER_PASSWORD};
use mysql::prelude::Queryable;

use super::fallbacks::items_on;
use super::{BY_VERSION, EVERY_CHANGE, Syncer, fill_items};
use crate::safety::orders::signal;
use crate::support::{Cli, MYSQL_URL, database, wait_until};

#[test]
fn logged_deletes_are_applied_however_few_rows_are_left() {
    for (rows, kept) in [(1, 0), (500, 0), (3000, 5)] {
        let pair = database();
        fill_items(&pair, rows);
        let sync = Syncer::new(&pair, "--table items", "").started();
        pair.mysql(&format!("DELETE FROM items WHERE id > {kept}"));
        sync.exact();
    }
}

#[test]
fn a_large_loss_that_nothing_accounts_for_is_still_refused() {
    for (flags, loss) in [
        ("", "TRUNCATE items"),
        ("", "DELETE FROM items WHERE id = 1; SET sql_log_bin = 0; DELETE FROM items"),
        (BY_VERSION, "DELETE FROM items"),
    ] {
        let pair = database();
        fill_items(&pair, 500);
        let sync = Syncer::new(&pair, "--table items", flags).started();
        pair.mysql(loss);
        let refusal = sync.run();
        let left = pair.clickhouse("SELECT count() FROM items");
        assert_eq!(left == "500", refusal.mentions("Nothing was changed"), "{refusal}");
        assert!(["499", "500"].contains(&left.as_str()), "{refusal}");
        Syncer::new(&pair, "--table items", &format!("{flags} {}", refusal.hinted_flag())).exact();
    }
}

#[test]
fn a_sync_goes_on_from_a_copy() {
    for (copy, scope, flags, changed) in [
        ("--table items --tenant 1", "--table items --tenant 1", "", 9),
        ("--all --consistent", "--table items", "", 10),
        ("--table items", "--table items --tenant 2", "", 3),
        ("--table items --tenant 1 --tenant 2", "--table items --tenant 1", BY_VERSION, 9),
    ] {
        let pair = database();
        fill_items(&pair, 100);
        Cli::new(&pair).run(&format!("copy --create {copy}")).ok();
        pair.mysql(EVERY_CHANGE);
        Syncer::new(&pair, scope, flags).applies(changed);
    }
}

#[test]
fn also_where_a_commit_was_logged_before_the_copy_and_became_visible_after_it() {
    let pair = items_on(Mysql::builder().version("mariadb"));
    let sync = Syncer::new(&pair, "--table items --tenant 1", "");
    // It waits for a replica that does not exist.
    pair.mysql(
        "SET GLOBAL rpl_semi_sync_master_wait_point = 'AFTER_SYNC', GLOBAL rpl_semi_sync_master_timeout = 600000,
           GLOBAL rpl_semi_sync_master_enabled = 1",
    );
    std::thread::scope(|scope| {
        scope.spawn(|| pair.mysql("UPDATE items SET amount = -1 WHERE id = 4"));
        let waiting = "SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE STATE LIKE '%semi-sync%'";
        crate::support::wait_until("the commit waits", || pair.mysql_value(waiting) != "0");
        let copied = sync.cli.run("copy --create --table items --tenant 1");
        pair.mysql("SET GLOBAL rpl_semi_sync_master_enabled = 0");
        copied.ok();
    });
    assert_eq!(pair.clickhouse("SELECT amount FROM items WHERE id = 4"), "4");
    sync.copies("may have been committed after the position");
}

#[test]
fn a_parents_delete_is_a_round_whichever_tenant_it_reaches() {
    let pair = database();
    pair.mysql(
        "CREATE TABLE orgs (id INT PRIMARY KEY); INSERT INTO orgs VALUES (1), (2), (3);
         CREATE TABLE orders (id INT PRIMARY KEY, org INT, FOREIGN KEY (org) REFERENCES orgs (id) ON DELETE CASCADE);
         INSERT INTO orders VALUES (10, 1), (11, 1), (20, 2), (21, 2), (30, 3);
         CREATE TABLE items (id DOUBLE PRIMARY KEY, org_id INT, parent INT, n INT,
           FOREIGN KEY (parent) REFERENCES orders (id) ON DELETE CASCADE);
         INSERT INTO items SELECT id, org, id, 0 FROM orders; INSERT INTO items VALUES (99, 1, 21, 0)",
    );
    let sync = Syncer::new(&pair, "--table items --tenant 1", "").started();
    for (change, keys) in [
        ("DELETE FROM orders WHERE id = 20", 0),
        ("DELETE FROM orgs WHERE id = 3; UPDATE items SET n = 1 WHERE id = 10", 1),
        // A row of ours refers to another tenant's order.
        ("DELETE FROM orders WHERE id = 21; INSERT INTO items VALUES (12, 1, 10, 0)", 2),
        ("DELETE FROM orgs WHERE id = 1", 3),
    ] {
        pair.mysql(change);
        sync.applies(keys);
    }
}

#[test]
fn xa_transactions_are_followed() {
    for version in ["8.4", "mariadb"] {
        let pair = items_on(Mysql::builder().version(version));
        pair.mysql("CREATE TABLE elsewhere (n INT)");
        let prepared = |id: &str, change: &str| {
            let mut session = pair.mysql_connection();
            session
                .query_drop(format!("XA START '{id}'; {change}; XA END '{id}'; XA PREPARE '{id}'"))
                .unwrap();
            let id = id.to_owned();
            move |end: &str| session.query_drop(format!("XA {end} '{id}'")).unwrap()
        };
        let [mut early, mut early_ours] =
            [("a", "INSERT INTO elsewhere VALUES (1)"), ("b", "DELETE FROM items WHERE id = 8")]
                .map(|(id, change)| prepared(id, change));
        let sync = Syncer::new(&pair, "--table items --tenant 1", "").started();
        let compares_content =
            || sync.cli.run(&format!("{} --dry-run", sync.line())).ok().mentions("checksum");
        early("COMMIT");
        assert!(compares_content());
        sync.applies(0);
        early_ours("COMMIT");
        sync.copies("differ");

        let mut straddling = prepared("c", "UPDATE items SET amount = -1 WHERE id = 1");
        prepared("d", "INSERT INTO elsewhere VALUES (2)")("COMMIT");
        sync.applies(0);
        straddling("COMMIT");
        assert!(!compares_content());
        sync.applies(0);

        for (end, id) in [("COMMIT", 500), ("ROLLBACK", 502)] {
            let mut ours =
                prepared("e", &format!("INSERT INTO items (id, org_id, status) VALUES ({id}, 1, 'new')"));
            sync.exact().never_says("full copy");
            ours(end);
            sync.applies(1);
        }
        pair.mysql(
            "XA START 'f'; UPDATE items SET amount = -1 WHERE id = 2; XA END 'f'; XA COMMIT 'f' ONE PHASE",
        );
        sync.applies(1);
        sync.applies(0);
    }
}

#[test]
fn ddl_that_only_holds_the_tables_name_or_keeps_its_rows_is_no_gap() {
    let pair = database();
    pair.mysql("CREATE TABLE user (id INT PRIMARY KEY, n INT); INSERT INTO user VALUES (1, 0); CREATE TABLE o (id INT)");
    let sync = Syncer::new(&pair, "--table user", "").started();
    for statement in [
        "ALTER TABLE o ADD user INT".into(),
        "ALTER TABLE o ADD FOREIGN KEY (user) REFERENCES user (id)".into(),
        format!("CREATE USER gone_{0}; DROP USER gone_{0}", pair.name()),
        "DO SLEEP(1); CREATE INDEX by_n ON user (n); OPTIMIZE TABLE user".into(),
    ] {
        pair.mysql(&format!("{statement}; UPDATE user SET n = n + 1"));
        sync.applies(1);
    }
}

#[test]
fn a_column_that_is_left_behind_is_named() {
    let pair = database();
    fill_items(&pair, 10);
    let sync = Syncer::new(&pair, "--table items", "");
    let run = sync.cli.spawn(&format!("{} --every 200ms", sync.line()));
    wait_until("the first round", || run.stderr().contains("round 1:"));
    pair.mysql("ALTER TABLE items ADD nickname VARCHAR(9) DEFAULT 'x'");
    wait_until("a round after the DDL", || {
        run.stderr().rsplit_once("DDL").is_some_and(|(_, rest)| rest.contains("round"))
    });
    signal(&run, libc::SIGTERM);
    assert_eq!(run.wait().says("--add-columns").stderr.matches("skipped nickname").count(), 1);
    sync.run().ok().says("nickname");
    assert_eq!(
        sync.cli.run(&format!("{} --format json", sync.line())).json()["tables"][0]["skipped"][0],
        "nickname"
    );
    Syncer::new(&pair, "--table items", "--add-columns").exact();
    assert_eq!(pair.clickhouse("SELECT countIf(nickname = 'x') FROM items"), "10");
}

#[test]
fn doctor_prints_the_grant_without_which_a_table_is_copied_in_full() {
    let pair = database();
    let user = format!("child_{}", pair.name());
    pair.mysql(&format!(
        "CREATE TABLE parent (id INT PRIMARY KEY); INSERT INTO parent VALUES (1);
         CREATE TABLE child (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES parent (id) ON DELETE CASCADE);
         CREATE TABLE partly (id INT PRIMARY KEY, secret INT); INSERT INTO child VALUES (1);
         CREATE USER {user} IDENTIFIED BY '{READER_PASSWORD}'; GRANT SELECT ON child TO {user};
         GRANT SELECT (id) ON partly TO {user}; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}"
    ));
    let cli = Cli::new(&pair).env(MYSQL_URL, pair.mysql_url().replace("reader", &user));
    let sync = Syncer::with(cli, "--table child --table partly", "");
    sync.copies("may not see the foreign keys of parent");
    let report = sync.cli.run("doctor --table child --table partly");
    report.ok().never_says("can follow it");
    let grants: Vec<&str> =
        report.stdout.lines().filter_map(|line| line.split_once("fix:  ")).map(|(_, fix)| fix).collect();
    assert_eq!(grants.len(), 2, "{report}");
    grants.iter().for_each(|grant| pair.mysql(grant));
    sync.cli.run("doctor").ok().says("`sync` can follow it");
    sync.exact();
    pair.mysql("DELETE FROM parent; INSERT INTO partly VALUES (1, 1)");
    sync.applies(1);
    assert_eq!(pair.clickhouse("SELECT * FROM partly"), "1");
}
