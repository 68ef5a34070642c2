//! `purge`: nothing of the tenant is left, or the receipt says where some may be.

use clickferry_sandbox::Pair;

use crate::safety::gate::Moment;
use crate::safety::orders::{COPY_TENANT, LOAD, Orders, TENANT};
use crate::support::{Cli, MYSQL_URL, assert_no_staging, clickhouse_tables, database};

const PURGE: &str = "purge --tenant 1";

/// The rows of all tables, masked ones included, that have the text in any column.
fn rows_with(pair: &Pair, text: &str) -> u64 {
    let count = |table: String| {
        let sql = format!(
            "SELECT countIf(position(toString(tuple(*)), '{text}') > 0) FROM `{table}` SETTINGS apply_deleted_mask = 0"
        );
        pair.clickhouse(&sql).parse::<u64>().unwrap()
    };
    clickhouse_tables(pair).into_iter().map(count).sum()
}

fn people() -> Pair {
    let pair = database();
    pair.mysql(
        "CREATE TABLE people (id INT PRIMARY KEY, org_id INT NOT NULL, email VARCHAR(40) NOT NULL);
         INSERT INTO people VALUES (1, 1, 'a@gone'), (2, 1, 'b@gone'), (3, 1, 'c@gone'), (4, 2, 'd@stays')",
    );
    pair
}

#[test]
fn rows_masks_versions_rollups_working_tables_and_errors_all_go() {
    let pair = people();
    pair.mysql("CREATE TABLE versions LIKE people; INSERT INTO versions SELECT * FROM people; CREATE TABLE short LIKE people; INSERT INTO short SELECT * FROM people");
    pair.clickhouse("CREATE TABLE people (id Int32, org_id String, email String) ORDER BY id SETTINGS min_bytes_for_wide_part = 0");
    pair.clickhouse("CREATE TABLE short (id Int32, org_id Int32, email Int8) ORDER BY id");
    pair.clickhouse("CREATE MATERIALIZED VIEW mails ENGINE = ReplacingMergeTree ORDER BY (org_id, email) AS SELECT org_id, email FROM people");
    let cli = Cli::new(&pair);
    cli.run("copy --table people --all-tenants").ok();
    cli.run("copy --table short --tenant 1").refused().says("@gone");
    let sync = "sync --table versions --versioned --create --all-tenants";
    cli.run(sync).ok();
    pair.mysql("DELETE FROM versions WHERE id = 1");
    cli.run(sync).ok();
    assert_eq!(
        pair.clickhouse("SELECT id, org_id, email FROM versions WHERE _sync_is_deleted"),
        "1\t1\t",
        "a tombstone holds more than its key"
    );
    // A part in which all of the tenant's rows are masked.
    pair.clickhouse("DELETE FROM people WHERE org_id = '1'");
    let gate = crate::safety::gate::Gate::start(pair.clickhouse_server().port());
    let dying = Cli::new(&pair).env(crate::support::CLICKHOUSE_URL, pair.clickhouse_url_at(gate.port()));
    pair.mysql("CREATE TABLE never LIKE people; INSERT INTO never SELECT * FROM people");
    gate.stop(Moment::Before, "RENAME TABLE");
    drop(gate.caught(dying.spawn("copy --table never --create")));
    gate.cut();

    let (cli, before, others) =
        (cli.without_env(MYSQL_URL), rows_with(&pair, "@gone"), rows_with(&pair, "@stays"));
    cli.run(&format!("{PURGE} --dry-run")).ok().says("would be removed").says("would be dropped");
    assert_eq!(rows_with(&pair, "@gone"), before);
    let receipt = cli.run(&format!("{PURGE} --format json")).ok().json();
    let of_people = receipt["tables"].as_array().unwrap().iter().find(|line| line["table"] == "people");
    assert_eq!(of_people.unwrap()["rows"], 3, "{receipt}");
    // One row of the other tenant was in the dead run's staging.
    assert_eq!([rows_with(&pair, "@gone"), rows_with(&pair, "@stays")], [0, others - 1]);
    assert_eq!(pair.clickhouse("SELECT count() FROM versions WHERE org_id = 1"), "0");
    assert_no_staging(&pair);
    cli.run(PURGE).ok().says("tenant 1: 0 rows removed; every table is accounted for");
    cli.run("status --table people --max-age 1h").ok().says("purged");
}

#[test]
fn a_table_that_cannot_be_accounted_for_is_named_and_the_others_are_purged() {
    let orders = Orders::new();
    for table in [
        "addresses (person Int32, street String) ORDER BY person AS SELECT 1, 'x'",
        "logged (org_id Int32) ENGINE = Log AS SELECT 1",
        "parked (org_id Int32) ORDER BY org_id AS SELECT 1",
        "stopped (org_id Int32) ORDER BY org_id AS SELECT 1",
        "customers (customer Int32) ORDER BY customer AS SELECT 1",
        "unused (x Int8) ORDER BY x",
    ] {
        orders.clickhouse(&format!("CREATE TABLE {table}"));
    }
    orders.clickhouse("ALTER TABLE parked DETACH PARTITION tuple()");
    orders.clickhouse("SYSTEM STOP MERGES stopped");
    let others = orders.target("org_id != 1");
    let receipt = Cli::new(&orders).config("tables.customers.tenant_column = 'customer'").run(PURGE);
    receipt.exits(1).says("tables not accounted for: 4").never_says("unused");
    for reason in [
        "addresses: it has no tenant column",
        "logged: rows cannot be deleted",
        "parked: it has detached parts",
        "stopped: ClickHouse runs no mutation",
    ] {
        receipt.says(reason);
    }
    orders.clickhouse("SYSTEM START MERGES stopped");
    assert_eq!(orders.target("TRUE"), others);
    assert_eq!(orders.clickhouse("SELECT count() FROM customers"), "0");
    Cli::new(&orders).run(&format!("{PURGE} --table orders --table stopped")).ok();
}

#[test]
fn only_a_copy_that_names_the_tenant_brings_it_back() {
    let orders = Orders::new();
    let (cli, masked) = (
        Cli::new(&orders),
        Cli::new(&orders).config("tables.orders.columns.day.from = \"DATE('2000-01-01')\""),
    );
    masked.run("copy --table orders --replace").ok();
    cli.run(PURGE).ok();
    let held = || orders.clickhouse(&format!("SELECT count() FROM orders WHERE {TENANT}"));
    for command in ["copy", "sync"] {
        masked.run(&format!("{command} --all-tenants")).ok().says("left out, as purged: 1.");
        masked.run(command).refused().says("tenant 1 was purged").says("--all-tenants");
        assert_eq!(held(), "0");
    }
    masked.run("verify --all-tenants").ok();
    cli.run(COPY_TENANT).refused().says("--allow-unmask");
    masked.run(COPY_TENANT).ok().says("is being copied again");
    assert_eq!(held(), "400");

    // Once MySQL has lost the tenant too, the whole table is still all ours.
    cli.run(PURGE).ok();
    orders.mysql(&format!("DELETE FROM orders WHERE {TENANT}"));
    masked.run("copy").ok();
}

#[test]
fn bad_input_and_a_running_copy_leave_every_row() {
    let orders = Orders::new();
    let cli = Cli::new(&orders);
    orders.keeps(|| {
        for (flags, cause) in [
            ("", "needs the tenants"),
            ("--all-tenants", "needs the tenants"),
            ("--tenant 01", "'01' is no value"),
            ("--tenant 1 --table order", "did you mean `orders`"),
        ] {
            cli.run(&format!("purge {flags}")).refused().says(cause);
        }
        cli.run_args(&["purge", "--tenant", "1 OR 1"]).refused();
    });
    let (gate, gated) = orders.gated("server");
    gate.stop(Moment::Before, LOAD);
    let copy = gate.caught(gated.spawn(COPY_TENANT));
    cli.run(PURGE).refused().says(&copy.pid().to_string());
    cli.run("purge --tenant 2").ok();
    gate.release();
    copy.wait().ok();
    assert_eq!(orders.clickhouse("SELECT groupUniqArray(org_id) FROM orders WHERE org_id < 3"), "[1]");
}

#[test]
fn text_and_binary_tenants_go_without_their_neighbours() {
    let pair = database();
    pair.mysql(
        "CREATE TABLE names (id SERIAL, tenant_id VARBINARY(20) NOT NULL); INSERT INTO names (tenant_id) VALUES ('o''k'), ('O''K'), ('A');
         CREATE TABLE ids (id SERIAL, tenant_id BINARY(16) NOT NULL); INSERT INTO ids (tenant_id) VALUES (UNHEX(MD5(1))), (UNHEX(MD5(2)))",
    );
    let cli = Cli::new(&pair);
    cli.run("copy --all --create").ok();
    cli.run("purge --tenant o'k --tenant 0x41 --tenant c4ca4238-a0b9-2382-0dcc-509a6f75849b")
        .ok()
        .says("2 rows removed");
    assert_eq!(
        pair.clickhouse(
            "SELECT (SELECT arraySort(groupArray(id)) FROM names), (SELECT groupArray(id) FROM ids)"
        ),
        "[2,3]\t[2]"
    );
}

#[test]
fn a_masked_tenant_column_is_not_taken_for_one_without_the_tenant() {
    let cli = Cli::new(&people())
        .config("tables.people.columns.org_id.mask = 'hash'")
        .env("CLICKFERRY_MASK_KEY", "k".repeat(16));
    cli.run("copy --create").ok();
    cli.run(PURGE).exits(1).says("people: its tenant column org_id was masked");
}
