//! `verify` compares counts, and with `--checksum` content.

use clickferry_sandbox::Pair;

use crate::contacts::{COPY, VERIFY, contacts};
use crate::support::{Cli, assert_no_staging, clickhouse_tables, database, numbers};

/// A copied table `t`.
fn copied(columns: &str, rows: &str) -> (Pair, Cli) {
    let pair = database();
    pair.mysql(&format!("CREATE TABLE t ({columns}); INSERT INTO t {rows}"));
    let cli = Cli::new(&pair).flag("--table=t");
    cli.run("copy --create").ok();
    cli.run("verify --checksum").ok();
    (pair, cli)
}

#[test]
fn a_table_that_adds_rows_up_is_counted_by_its_keys() {
    let pair = database();
    pair.mysql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, kind INT NOT NULL, n INT NOT NULL); INSERT INTO t SELECT n, n % 7, 1 FROM {}",
        numbers(100)
    ));
    pair.clickhouse(
        "CREATE TABLE t (id Int32, kind Int32, n Int32) ENGINE = SummingMergeTree(n) ORDER BY kind",
    );
    let cli = Cli::new(&pair).flag("--table=t");
    cli.run("copy").ok();
    pair.clickhouse("OPTIMIZE TABLE t FINAL");
    assert_eq!(pair.clickhouse("SELECT count(), sum(n) FROM t"), "7\t100");
    cli.run("verify").ok().says("distinct keys");
    cli.run("verify --checksum").refused().says("copy --checksum");
    pair.mysql("INSERT INTO t VALUES (101, 8, 1)");
    cli.run("verify").exits(1);
}

#[test]
fn plain_verify_compares_counts_only_and_writes_nothing() {
    let pair = contacts(3000);
    let cli = Cli::new(&pair);
    cli.run(VERIFY).exits(1).says("2,000");
    assert_eq!(clickhouse_tables(&pair), ["contacts"]);
    cli.run(COPY).ok();
    pair.mysql("UPDATE contacts SET email = 'changed' WHERE id = 1");
    cli.run(VERIFY).ok();
    pair.mysql("DELETE FROM contacts WHERE id = 1");
    cli.run(VERIFY).exits(1).says("1,999").says("2,000");
}

#[test]
fn a_missing_target_is_a_mismatch() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    Cli::new(&pair).run("verify --table t --checksum").exits(1);
}

#[test]
fn a_checksum_allows_for_casts_and_names_the_keys_and_columns_that_differ() {
    let pair = contacts(30_000);
    let cli = Cli::new(&pair).flag("--checksum");
    cli.run(COPY).ok();
    pair.mysql("UPDATE contacts SET email = 'another tenant' WHERE id = 3");
    cli.run(VERIFY).ok();

    pair.mysql(
        "UPDATE contacts SET revenue = revenue + 0.01 WHERE id = 17171;
         UPDATE contacts SET id = 40004 WHERE id = 29998",
    );
    let verify = cli.run(VERIFY);
    verify.exits(1).says("id = 17171").says("revenue");
    verify.says("id = 29998").says("id = 40004").never_says("email");
    let json = cli.run(&format!("{VERIFY} --format json")).exits(1).json();
    assert!(json.to_string().contains("17171"), "{json}");
    let github = cli.run(&format!("{VERIFY} --format github"));
    github.exits(1).says("::error");
}

#[test]
fn a_checksum_sees_the_smallest_change() {
    let (pair, cli) = copied(
        "id INT PRIMARY KEY, a VARCHAR(9), b VARCHAR(9), d DOUBLE, f FLOAT, m DECIMAL(40,20),
         at DATETIME(6), ts TIMESTAMP(6) NULL, bytes VARBINARY(9), j JSON, g POINT",
        "VALUES (1, 'ab', 'c', 0.1, 16777216, 1, '2024-01-01', '2024-11-03 05:30:00', 'a', '[1]', POINT(1, 2)),
           (2, '', NULL, 0, 0, 0, NULL, NULL, '', NULL, NULL)",
    );
    pair.mysql("CREATE TABLE original AS SELECT * FROM t");
    for (change, column) in [
        ("a = 'a', b = 'bc' WHERE id = 1", "a, b"),
        ("a = 'AB' WHERE id = 1", "a"),
        ("a = 'ab ' WHERE id = 1", "a"),
        ("a = IF(id = 1, '', 'ab')", "a"),
        ("a = NULL WHERE id = 2", "a"),
        ("b = 'N' WHERE id = 2", "b"),
        ("d = 0.10000000000000002 WHERE id = 1", "d"),
        ("f = 16777218 WHERE id = 1", "f"),
        ("m = 1.00000000000000000001 WHERE id = 1", "m"),
        ("at = at + INTERVAL 1 MICROSECOND", "at"),
        ("ts = ts + INTERVAL 1 HOUR", "ts"),
        ("bytes = x'6100' WHERE id = 1", "bytes"),
        ("j = '[2]' WHERE id = 1", "j"),
        ("g = POINT(2, 1) WHERE id = 1", "g"),
    ] {
        pair.mysql(&format!("DELETE FROM t; INSERT INTO t SELECT * FROM original; UPDATE t SET {change}"));
        let verify = cli.run("verify --checksum");
        assert!(
            verify.code == Some(1) && verify.mentions(&format!("differs in {column}\n")),
            "{change}\n{verify}"
        );
    }
}

#[test]
fn a_checksum_sees_what_a_plain_insert_would_have_changed() {
    let pair = database();
    let cli = Cli::new(&pair);
    for (index, (source, value, target, stored)) in [
        ("INT", "300", "UInt8", "44"),
        ("INT", "NULL", "Int32", "0"),
        ("TINYINT(1)", "5", "Bool", "true"),
        ("BIGINT", "9007199254740993", "Float64", "9007199254740992"),
        ("DECIMAL(10,3)", "1.239", "Decimal(10,2)", "1.23"),
        ("DECIMAL(10,2)", "1.23", "Decimal(10,4)", "1.2301"),
        ("DECIMAL(10,2)", "1.23", "Float64", "1.2300000000000002"),
        ("DOUBLE", "0.1", "Float32", "0.1"),
        ("DOUBLE", "1.9", "Int32", "1"),
        ("DATE", "'9999-12-31'", "Date", "'2149-06-06'"),
        ("DATE", "'2024-01-01'", "DateTime('UTC')", "'2024-01-01 00:00:01'"),
        ("DATETIME(6)", "'2024-01-01 00:00:00.5'", "DateTime", "'2024-01-01 00:00:00'"),
        ("TIMESTAMP NULL", "'2024-01-01 12:00:00'", "DateTime", "'2024-01-01 12:00:00'"),
        ("VARCHAR(9)", "'007'", "Int32", "7"),
        ("VARCHAR(9)", "'abc'", "Nullable(Int32)", "NULL"),
    ]
    .into_iter()
    .enumerate()
    {
        pair.mysql(&format!(
            "CREATE TABLE t{index} (id INT PRIMARY KEY, v {source}); INSERT INTO t{index} VALUES (1, {value})"
        ));
        pair.clickhouse(&format!("CREATE TABLE t{index} (id Int32, v {target}) ORDER BY id"));
        pair.clickhouse(&format!("INSERT INTO t{index} VALUES (1, {stored})"));
        cli.run(&format!("verify --table t{index} --checksum")).exits(1);
    }
}

#[test]
fn a_mismatch_is_narrowed_down_under_a_composite_text_key() {
    let (pair, cli) = copied(
        "shop VARCHAR(9) COLLATE utf8mb4_general_ci, code INT, amount INT, PRIMARY KEY (shop, code)",
        &format!("SELECT ELT(1 + n % 3, 'a', 'B', 'é'), n, n FROM {}", numbers(9000)),
    );
    pair.mysql("UPDATE t SET amount = 0 WHERE code = 4445");
    let verify = cli.run("verify --checksum");
    verify.exits(1).says("é").says("code = 4445").says("amount");
}

#[test]
fn a_checksum_sees_doubled_rows_and_needs_no_key() {
    let (pair, cli) = copied("n INT", "VALUES (1), (1), (3), (3)");
    pair.mysql("UPDATE t SET n = 2");
    cli.run("verify").ok();
    cli.run("verify --checksum").exits(1);

    let (pair, cli) = copied("id INT PRIMARY KEY", "VALUES (1), (2)");
    pair.clickhouse("INSERT INTO t VALUES (2)");
    cli.run("verify --checksum").exits(1).says("id = 2");
}

#[test]
fn copy_with_checksum_publishes_nothing_that_differs() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY, v TEXT); INSERT INTO t VALUES (1, 'a')");
    pair.clickhouse("CREATE TABLE t (id Int32, v String) ORDER BY id");
    Cli::new(&pair).run("copy --table t").ok();
    // Every read gives other content and the same count.
    let cli = Cli::new(&pair).config("tables.t.columns.v.from = 'UUID()'");
    cli.run("copy --checksum").refused().says("checksum");
    assert_eq!(pair.clickhouse("SELECT v FROM t"), "a");
    assert_no_staging(&pair);
}

#[test]
fn a_checksum_follows_lossy_columns_and_names_those_it_cannot() {
    let pair = database();
    pair.mysql(
        "CREATE TABLE t (id INT PRIMARY KEY, rounded DECIMAL(6,3), clamped INT, nulled INT, at DATETIME(6), f DOUBLE);
         INSERT INTO t VALUES (1, 1.235, 300, 300, '2024-01-01 00:00:00.6', 0.1)",
    );
    pair.clickhouse(
        "CREATE TABLE t (id Int32, rounded Decimal(6,2), clamped UInt8, nulled Nullable(UInt8), at DateTime,
           f Float32) ORDER BY id",
    );
    let cli = Cli::new(&pair).config(
        "[tables.t.columns]
         rounded.lossy = 'round'
         clamped.lossy = 'clamp'
         nulled.lossy = 'null'
         at.lossy = 'round'
         f.lossy = 'round'",
    );
    cli.run("copy --checksum").ok();
    pair.mysql("UPDATE t SET rounded = 1.244, clamped = 256, nulled = -1, at = '2024-01-01 00:00:01.4'");
    cli.run("verify --checksum").ok().says("leaves out f\n");
    pair.mysql("UPDATE t SET rounded = 1.245, clamped = 254, nulled = 0, at = '2024-01-01 00:00:01.5'");
    cli.run("verify --checksum").exits(1).says("differs in rounded, clamped, nulled, at\n");
}

#[test]
fn changes_that_a_plain_crc_or_a_wrapped_integer_would_hide() {
    let pair = database();
    // Each value of `packet` ends with its own CRC, and so has the same CRC as any other such.
    let packet = |text: &str| format!("CONCAT('{text}', REVERSE(UNHEX(LPAD(HEX(CRC32('{text}')), 8, '0'))))");
    pair.mysql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT, big BIGINT, packet BLOB, x DOUBLE);
         INSERT INTO t VALUES (1, 10, 20, 5, {}, 0), (2, 11, 21, 5, '', 2)",
        packet("one")
    ));
    let cli = Cli::new(&pair);
    let other_packet = format!("packet = {}", packet("two"));
    for change in [
        "a = 21 - a",
        "a = a + 1, b = b - 1",
        "a = a + 10, b = b - 10",
        "big = big + 4294967296",
        "x = 2 - x",
        &other_packet,
    ] {
        cli.run("copy --table t --create --checksum").ok();
        let rows = if change == other_packet { "id = 1" } else { "TRUE" };
        pair.mysql(&format!("UPDATE t SET {change} WHERE {rows}"));
        cli.run("verify --table t --checksum").exits(1).says("id = 1: differs in");
    }
}
