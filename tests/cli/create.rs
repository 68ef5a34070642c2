//! Tables that clickferry creates, rebuilds or widens.

use clickferry_sandbox::{Mysql, Pair, Sandbox};

use crate::support::{Cli, ROUTES, assert_no_staging, clickhouse_tables, database};

fn orders() -> Pair {
    let pair = database();
    pair.mysql(
        "CREATE TABLE orders (
           id BIGINT UNSIGNED PRIMARY KEY COMMENT 'it''s the key', org_id INT NOT NULL,
           state ENUM('new', 'paid') NOT NULL, paid TINYINT(1), total DECIMAL(10,2) NOT NULL,
           placed DATETIME(3) NOT NULL) COMMENT 'What was sold';
         INSERT INTO orders VALUES (1, 7, 'new', NULL, 1.5, '2024-01-01'),
           (2, 7, 'paid', 1, 2.5, '2024-02-01'), (3, 8, 'paid', 1, 300, '2024-02-02')",
    );
    pair
}

fn columns(pair: &Pair) -> String {
    pair.clickhouse(
        "SELECT name || ' ' || type FROM system.columns
         WHERE database = currentDatabase() AND table = 'orders' ORDER BY position FORMAT TSVRaw",
    )
}

fn table(pair: &Pair, fields: &str) -> String {
    pair.clickhouse(&format!(
        "SELECT {fields} FROM system.tables WHERE database = currentDatabase() AND name = 'orders'"
    ))
}

#[test]
fn a_new_table_has_native_types_comments_and_the_tenant_first() {
    let pair = orders();
    let cli = Cli::new(&pair);
    cli.run("copy --table orders --tenant 7 --create").ok();
    assert_eq!(
        columns(&pair),
        "id UInt64\norg_id Int32\nstate LowCardinality(String)\npaid Nullable(Int8)\n\
         total Decimal(10, 2)\nplaced DateTime64(3, 'UTC')"
    );
    let definition = table(&pair, "engine, sorting_key, comment");
    assert_eq!(definition, "MergeTree\torg_id, id\tWhat was sold");
    let described = pair.clickhouse("DESCRIBE orders FORMAT TSVRaw");
    assert!(described.contains("it's the key"), "{described}");
    cli.run("diff --table orders").ok();
}

#[test]
fn a_nullable_tenant_column_can_lead_the_sorting_key() {
    let pair = orders();
    pair.mysql("ALTER TABLE orders MODIFY org_id INT; UPDATE orders SET org_id = NULL WHERE id = 3");
    let cli = Cli::new(&pair);
    cli.run("copy --table orders --create").ok();
    cli.run("copy --table orders --tenant 7").ok();
    let tenants = pair.clickhouse("SELECT org_id FROM orders ORDER BY id");
    assert_eq!(tenants, "7\n7\n\\N");
}

#[test]
fn the_config_sets_engine_keys_and_types() {
    let pair = orders();
    let cli = Cli::new(&pair).config(
        "[tables.orders]
         engine = 'ReplacingMergeTree(placed)'
         order_by = '(state, id)'
         partition_by = 'toYYYYMM(placed)'
         columns.paid = { type = 'Bool' }
         columns.org_id = { type = 'LowCardinality(String)' }",
    );
    cli.run("copy --create --checksum").ok();
    assert_eq!(
        table(&pair, "engine, sorting_key, partition_key"),
        "ReplacingMergeTree\tstate, id\ttoYYYYMM(placed)"
    );
    let rows = pair.clickhouse("SELECT org_id = '7', paid FROM orders ORDER BY id");
    assert_eq!(rows, "1\tfalse\n1\ttrue\n0\ttrue");
}

#[test]
fn a_failed_first_load_leaves_no_table() {
    let pair = orders();
    for (setting, cause) in [
        ("columns.total = { type = 'Decimal(4,2)' }", "orders.total: '300.00'"),
        ("columns.total = { type = 'Decimol' }", "Decimol"),
        ("order_by = 'no_such_column'", "no_such_column"),
    ] {
        let cli = Cli::new(&pair).config(&format!("[tables.orders]\n{setting}"));
        cli.run("copy --create").refused().says(cause);
        assert!(!clickhouse_tables(&pair).contains(&"orders".into()));
        assert_no_staging(&pair);
    }
}

#[test]
fn a_table_created_for_one_tenant_holds_the_dates_of_the_next() {
    let pair = database();
    pair.mysql(
        "CREATE TABLE t (id INT PRIMARY KEY, org_id INT NOT NULL, expires DATE NOT NULL);
         INSERT INTO t VALUES (1, 7, '2024-01-01'), (2, 8, '9999-12-31')",
    );
    let copy = "copy --table t --create --tenant 7 --tenant 8 --checksum";
    Cli::new(&pair).run(copy).ok();
    let days = pair.clickhouse("SELECT left(toString(expires), 10) FROM t ORDER BY id");
    assert_eq!(days, "2024-01-01\n9999-12-31");
}

#[test]
fn versioned_gives_a_replacing_table() {
    let pair = orders();
    let cli = Cli::new(&pair);
    cli.run("copy --table orders --versioned --create").ok();
    let engine = table(&pair, "engine_full");
    assert!(engine.starts_with("ReplacingMergeTree(_sync_version"), "{engine}");
    cli.run("copy --table orders --tenant 7").ok();
    let live = "SELECT count() FROM orders FINAL WHERE _sync_version > 0 AND NOT _sync_is_deleted";
    assert_eq!(pair.clickhouse(live), "3");
    cli.run("diff --table orders").ok();
    cli.run("verify --table orders --checksum").ok();
}

#[test]
fn versioned_needs_a_key_or_rows_would_merge() {
    let pair = database();
    pair.mysql("CREATE TABLE log (line INT); INSERT INTO log VALUES (1), (1)");
    let copy = Cli::new(&pair).run("copy --table log --versioned --create");
    copy.refused().says("key");
}

#[test]
fn a_table_left_by_a_home_made_sync_script_loads() {
    for route in ROUTES {
        let pair = orders();
        pair.clickhouse(
            "CREATE TABLE orders (id UInt64, org_id Int32, total Decimal(10,2),
               _sync_version UInt64, _sync_is_deleted UInt8)
             ENGINE = ReplacingMergeTree(_sync_version) ORDER BY id",
        );
        pair.clickhouse("SYSTEM STOP MERGES orders");
        for rows in [
            "(1, 7, 0, 1, 0), (2, 7, 0, 1, 0), (3, 8, 0, 1, 0), (4, 8, 0, 1, 0)",
            "(1, 7, 0, 18446744073709551615, 1), (3, 8, 300, 2, 0), (4, 8, 0, 2, 1)",
        ] {
            pair.clickhouse(&format!("INSERT INTO orders VALUES {rows}"));
        }
        let cli = Cli::new(&pair);
        cli.run("verify --table orders --tenant 8 --checksum").ok();
        pair.clickhouse("SYSTEM START MERGES orders");
        let copy = format!("copy --table orders --tenant 7 --route {route}");
        cli.run(&copy).ok();
        let live = "SELECT id, total FROM orders FINAL WHERE NOT _sync_is_deleted ORDER BY id";
        assert_eq!(pair.clickhouse(live), "1\t1.5\n2\t2.5\n3\t300");
        cli.run("verify --table orders --checksum").ok();
    }
}

#[test]
fn recreate_follows_the_current_schema_and_swaps_only_when_verified() {
    let pair = orders();
    Cli::new(&pair).run("copy --table orders --create").ok();
    let before = columns(&pair);
    pair.mysql("ALTER TABLE orders DROP state, DROP placed, MODIFY paid BIGINT, ADD note TEXT");

    let failing = Cli::new(&pair).config("tables.orders.columns.total.type = 'UInt8'");
    failing.run("copy --recreate").refused().says("total");
    assert_eq!(columns(&pair), before);

    let cli = Cli::new(&pair);
    cli.run("copy --table orders --recreate --tenant 7").exits(2);
    cli.run("copy --table orders --recreate").ok().says("no column placed");
    assert_eq!(
        columns(&pair),
        "id UInt64\norg_id Int32\npaid Nullable(Int64)\ntotal Decimal(10, 2)\nnote Nullable(String)"
    );
    cli.run("verify --table orders --checksum").ok();
    assert_no_staging(&pair);
}

#[test]
fn add_columns_brings_new_mysql_columns_but_not_ignored_ones() {
    let pair = orders();
    Cli::new(&pair).run("copy --table orders --create").ok();
    let before = columns(&pair);
    pair.mysql("ALTER TABLE orders ADD due DATE NOT NULL DEFAULT '9999-12-31', ADD secret TEXT");
    let cli = Cli::new(&pair).config("tables.orders.ignore = ['secret']");
    cli.run("copy").ok().says("due");
    assert_eq!(columns(&pair), before);

    cli.run("copy --add-columns --checksum").ok();
    assert_eq!(columns(&pair), before + "\ndue DateTime64(0, 'UTC')");
    let due = pair.clickhouse("SELECT DISTINCT due FROM orders");
    assert_eq!(due, "9999-12-31 00:00:00");
    cli.run("diff").ok();
}

#[test]
fn dates_are_looked_at_only_once_one_does_not_fit_the_usual_type() {
    // The shared server's list of statements fills up.
    let pair = Pair::new(&Mysql::start(), &Sandbox::shared().clickhouse);
    // A table that seems small is looked at first, and from the usual 20 pages the estimate can be off by half.
    pair.mysql(&format!(
        "CREATE TABLE days (id INT PRIMARY KEY, org_id INT, day DATE NOT NULL) STATS_SAMPLE_PAGES = 10000;
         INSERT INTO days SELECT n, n % 2, '2024-01-01' FROM {}; ANALYZE TABLE days",
        crate::support::numbers(60_000)
    ));
    let looks = || {
        pair.mysql_value(
            "SELECT IFNULL(SUM(COUNT_STAR), 0) > 0 FROM performance_schema.events_statements_summary_by_digest
             WHERE SCHEMA_NAME = DATABASE() AND DIGEST_TEXT LIKE 'SELECT %DAYOFMONTH%'",
        )
    };
    for (change, kind, looked) in [("'2024-02-02'", "Date32", "0"), ("'0000-00-00'", "Nullable(Date32)", "1")]
    {
        pair.mysql(&format!("SET sql_mode = ''; UPDATE days SET day = {change} WHERE id = 59999"));
        Cli::new(&pair).run("copy --table days --create --tenant 0 --tenant 1").ok().never_says("--resume");
        assert_eq!(
            pair.clickhouse("SELECT count(), any(toTypeName(day)) FROM days"),
            format!("60000\t{kind}")
        );
        assert_eq!(looks(), looked);
        crate::support::assert_no_staging(&pair);
        pair.clickhouse("DROP TABLE days");
    }
}
