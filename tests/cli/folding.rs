//! Engines that fold rows: either no row of MySQL is lost in them, or the copy is refused.

use clickferry_sandbox::Pair;

use crate::rows::Comparison;
use crate::support::{Cli, assert_no_staging, database};

const COLUMNS: &str = "id Int32, org_id Int32, name Nullable(String), n Int8";
const SAME_NAMES: &str = "(1, 1, 'a', 1), (2, 1, 'a', 2), (3, 1, 'a', 3)";
const OTHER_NAMES: &str = "(1, 1, 'a', 1), (2, 1, 'a', 2), (3, 1, 'b', 3)";

/// `t` on both servers. `changed` is a column's definition, which replaces the usual one or is added.
fn tables(changed: &str, engine: &str, rows: &str) -> Pair {
    let pair = source(rows);
    let name = |definition: &str| definition.split(' ').next().unwrap().to_owned();
    let mut columns: Vec<_> = COLUMNS.split(", ").filter(|column| name(column) != name(changed)).collect();
    columns.extend(Some(changed).filter(|changed| !changed.is_empty()));
    let create = format!("CREATE TABLE t ({}) ENGINE = {engine}", columns.join(", "));
    // Newer servers want to be told that plain columns beside aggregated ones are meant.
    if pair.try_clickhouse(&create).is_err() {
        pair.clickhouse(&format!("{create} SETTINGS allow_dimensions_outside_sorting_key = 1"));
    }
    pair
}

fn source(rows: &str) -> Pair {
    let pair = database();
    pair.mysql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, org_id INT NOT NULL, name VARCHAR(9), n TINYINT NOT NULL);
         INSERT INTO t VALUES {rows}"
    ));
    pair
}

/// A changed column, an engine, MySQL's rows, and what the refusal says.
const HARMFUL: &[(&str, &str, &str, &str)] = &[
    ("", "AggregatingMergeTree ORDER BY org_id", SAME_NAMES, "merge 3 rows of MySQL at (1)"),
    (
        "n SimpleAggregateFunction(max, Int8)",
        "AggregatingMergeTree ORDER BY org_id",
        OTHER_NAMES,
        "values of name",
    ),
    (
        "n SimpleAggregateFunction(anyLast, Int8)",
        "AggregatingMergeTree ORDER BY org_id",
        SAME_NAMES,
        "merge 3 rows",
    ),
    ("", "SummingMergeTree ORDER BY org_id", OTHER_NAMES, "values of name"),
    ("", "SummingMergeTree(n) ORDER BY org_id", "(1, 1, 'a', 1), (2, 1, NULL, 1)", "values of name"),
    ("", "SummingMergeTree(id) ORDER BY org_id", SAME_NAMES, "merge 3 rows"),
    ("", "SummingMergeTree PARTITION BY n > 0 ORDER BY org_id", SAME_NAMES, "merge 3 rows"),
    (
        "",
        "SummingMergeTree ORDER BY (org_id, id)",
        "(1, 1, 'a', 1), (2, 1, 'b', 0)",
        "drop 1 row of MySQL at (1,2)",
    ),
    ("", "SummingMergeTree(n) ORDER BY org_id", "(1, 1, 'a', 5), (2, 1, 'a', -5)", "drop 2 rows"),
    ("", "SummingMergeTree(n) ORDER BY org_id", "(1, 1, 'a', 100), (2, 1, 'a', 28)", "overflow Int8"),
    ("n Bool", "SummingMergeTree(n) ORDER BY org_id", "(1, 1, 'a', 1), (2, 1, 'a', 1)", "overflow Bool"),
    (
        "n Decimal(3, 1)",
        "SummingMergeTree(n) ORDER BY org_id",
        "(1, 1, 'a', -99), (2, 1, 'a', -1)",
        "overflow",
    ),
    (
        "n SimpleAggregateFunction(sumWithOverflow, UInt8)",
        "AggregatingMergeTree ORDER BY org_id",
        "(1, 1, 'a', 127), (2, 1, 'a', 127), (3, 1, 'a', 2)",
        "overflow UInt8",
    ),
    ("", "CoalescingMergeTree ORDER BY org_id", SAME_NAMES, "merge 3 rows"),
    ("", "CollapsingMergeTree(n) ORDER BY org_id", "(1, 1, 'a', 1), (2, 1, 'b', 1)", "no other row cancels"),
    (
        "",
        "CollapsingMergeTree(n) ORDER BY org_id",
        "(1, 1, 'a', -1), (2, 1, 'b', -1)",
        "no other row cancels",
    ),
    ("sign Int8 DEFAULT -1", "CollapsingMergeTree(sign) ORDER BY id", SAME_NAMES, "sign would be -1"),
    ("", "ReplacingMergeTree PARTITION BY id ORDER BY org_id", SAME_NAMES, "merge 3 rows"),
    ("", "ReplacingMergeTree ORDER BY tuple()", SAME_NAMES, "merge 3 rows"),
    (
        "",
        "ReplacingMergeTree ORDER BY name SETTINGS allow_nullable_key = 1",
        "(1, 1, NULL, 1), (2, 1, NULL, 2)",
        "merge 2 rows of MySQL at (NULL)",
    ),
    ("n UInt8", "ReplacingMergeTree(id, n) ORDER BY id", "(1, 1, 'a', 0), (2, 1, 'b', 1)", "n would be 1"),
    ("n UInt8", "ReplacingMergeTree(id, n) ORDER BY id", "(1, 1, 'a', 0), (2, 1, 'b', 2)", "n would be 2"),
];

#[test]
fn rows_that_the_engine_would_lose_are_refused() {
    let mut wrong = Vec::new();
    for (changed, engine, rows, says) in HARMFUL {
        let pair = tables(changed, engine, rows);
        for line in ["copy --table t", "copy --table t --tenant 1"] {
            let outcome = Cli::new(&pair).run(line);
            if !outcome.mentions(says) {
                wrong.push(format!("{changed} {engine}: expected {says:?}\n{outcome}"));
                break;
            }
            outcome.refused().says("Nothing was changed");
            assert_eq!(pair.clickhouse("SELECT count() FROM t"), "0");
            assert_no_staging(&pair);
        }
    }
    assert!(wrong.is_empty(), "{} of {} cases\n{}", wrong.len(), HARMFUL.len(), wrong.join("\n"));
}

#[test]
fn rows_that_the_engine_combines_without_loss_are_copied() {
    let totals = "SELECT org_id, name, SUM(n) FROM t GROUP BY org_id, name HAVING SUM(n) != 0";
    let every_row = "SELECT org_id, name, n FROM t";
    let zero_sum = "(1, 1, 'a', 5), (2, 1, 'a', -5), (3, 1, 'b', 1)";
    for (changed, engine, rows, expected) in [
        ("n SimpleAggregateFunction(sum, Int64)", "AggregatingMergeTree ORDER BY org_id", SAME_NAMES, totals),
        ("", "AggregatingMergeTree ORDER BY (org_id, id)", OTHER_NAMES, every_row),
        ("", "SummingMergeTree ORDER BY org_id", SAME_NAMES, totals),
        ("n Float32", "SummingMergeTree((n)) ORDER BY org_id", SAME_NAMES, totals),
        ("n Decimal(3, 1)", "SummingMergeTree(n) ORDER BY org_id", "(1, 1, 'a', 98), (2, 1, 'a', 1)", totals),
        ("name String", "SummingMergeTree(n) ORDER BY (org_id, name)", zero_sum, totals),
        ("n Nullable(Int8)", "SummingMergeTree ORDER BY (org_id, id)", "(1, 1, 'a', 0)", every_row),
        ("", "CoalescingMergeTree ORDER BY (org_id, n)", OTHER_NAMES, every_row),
        (
            "",
            "CollapsingMergeTree(n) ORDER BY org_id",
            "(1, 1, 'a', 1), (2, 1, 'a', -1), (3, 1, 'b', 1)",
            totals,
        ),
        (
            "",
            "VersionedCollapsingMergeTree(n, id) ORDER BY org_id",
            "(1, 1, 'a', 1), (2, 1, 'b', 1)",
            every_row,
        ),
        ("n UInt8", "ReplacingMergeTree(id, n) ORDER BY id", "(1, 1, 'a', 0)", every_row),
    ] {
        let pair = tables(changed, engine, rows);
        for line in ["copy --table t", "copy --table t --tenant 1"] {
            Cli::new(&pair).run(line).ok();
            pair.clickhouse("OPTIMIZE TABLE t FINAL");
            let difference =
                Comparison::new(expected, "SELECT org_id, name, n FROM t FINAL").difference(&pair);
            assert_eq!(difference, None, "{engine}");
        }
    }
}

#[test]
fn a_rollup_may_count_rows_or_take_its_values_from_an_ephemeral_column() {
    for (columns, engine, total, expected) in [
        ("total UInt64 DEFAULT 1", "SummingMergeTree", "total", "3"),
        (
            "n Int8 EPHEMERAL, total AggregateFunction(sum, Int8) DEFAULT initializeAggregation('sumState', n)",
            "AggregatingMergeTree",
            "finalizeAggregation(total)",
            "6",
        ),
    ] {
        let pair = source(OTHER_NAMES);
        pair.clickhouse(&format!(
            "CREATE TABLE t (org_id Int32, {columns}) ENGINE = {engine} ORDER BY org_id"
        ));
        Cli::new(&pair).run("copy --table t").ok();
        assert_eq!(pair.clickhouse(&format!("SELECT {total} FROM t FINAL")), expected);
    }
}

#[test]
fn keys_that_differ_in_mysql_may_be_equal_once_cast() {
    let uuids = "('aaaaaaaa-0000-0000-0000-000000000000'), ('AAAAAAAA-0000-0000-0000-000000000000')";
    for (source, target, rows) in [
        ("CHAR(36) COLLATE utf8mb4_bin PRIMARY KEY", "UUID", uuids),
        ("VARCHAR(9) PRIMARY KEY", "Decimal(9, 2)", "('1.5'), ('1.50')"),
        (
            "VARBINARY(30) PRIMARY KEY",
            "DateTime64(3)",
            "('2024-01-01 00:00:00.5'), ('2024-01-01 00:00:00.50')",
        ),
        ("DOUBLE", "Float64", "(0e0), (-0e0)"),
    ] {
        let pair = database();
        pair.mysql(&format!("CREATE TABLE t (k {source}); INSERT INTO t VALUES {rows}"));
        pair.clickhouse(&format!("CREATE TABLE t (k {target}) ENGINE = ReplacingMergeTree ORDER BY k"));
        Cli::new(&pair).run("copy --table t").refused().says("merge 2 rows");
        assert_eq!(pair.clickhouse("SELECT count() FROM t"), "0");
    }
}

#[test]
fn a_table_that_we_would_create_with_such_an_engine_is_not_created() {
    let pair = source(OTHER_NAMES);
    let cli = Cli::new(&pair).config("[tables.t]\nengine = 'AggregatingMergeTree'\norder_by = 'org_id'");
    for line in ["copy --create", "copy --create --tenant 1", "sync --create"] {
        cli.run(line).refused().says("merge 3 rows");
        assert_eq!(pair.clickhouse("EXISTS t"), "0");
    }
}

#[test]
fn a_round_refuses_a_change_that_the_engine_would_lose() {
    for (changed, engine, change, says) in [
        ("", "SummingMergeTree ORDER BY (org_id, id)", "n = 0", "drop 1 row"),
        ("deleted UInt8 DEFAULT n = 9", "ReplacingMergeTree(id, deleted) ORDER BY id", "n = 9", "would be 1"),
    ] {
        let pair = tables(changed, engine, OTHER_NAMES);
        let cli = Cli::new(&pair);
        cli.run("sync --table t").ok();
        pair.mysql(&format!("UPDATE t SET {change} WHERE id = 2"));
        cli.run("sync --table t").refused().says(says);
        assert_eq!(pair.clickhouse("SELECT count(), sum(n) FROM t FINAL"), "3\t6");
    }
}
