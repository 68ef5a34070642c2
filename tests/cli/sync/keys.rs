//! Keys of every type find their rows on both sides, by the binlog and by version.

use super::{BY_VERSION, Syncer};
use crate::support::{ROUTES, database};

/// A key's type in MySQL, its type in ClickHouse if we are not to choose, and four values.
const KEYS: &[(&str, &str, &str)] = &[
    ("BIGINT UNSIGNED", "", "18446744073709551615|9223372036854775808|0|1"),
    ("MEDIUMINT", "String", "-8388608|8388607|-1|0"),
    ("INT(5) UNSIGNED ZEROFILL", "Nullable(Int64)", "4294967295|7|0|1"),
    ("BIT(12)", "", "4095|256|0|1"),
    ("YEAR", "", "0|2155|1901|2000"),
    ("DECIMAL(30,11)", "", "-1234567890123456789.00000000001|0.5|-0.00000000001|1000000000"),
    ("DECIMAL(4,2)", "String", "-0.5|10|0|99.99"),
    ("DOUBLE", "", "0.1|-1.7976931348623157e308|5e-324|1.14"),
    ("FLOAT", "", "0.1|16777216|1.2345678|-3"),
    ("DATE", "", "'1962-01-24'|'2024-02-29'|'2200-12-31'|'1970-01-01'"),
    (
        "DATETIME(3)",
        "DateTime64(3, 'Asia/Tokyo')",
        "'2024-12-31 23:59:59.999'|'1969-07-20 20:17:00'|'2024-01-01 00:00:00.001'|'2024-01-01'",
    ),
    ("DATETIME", "String", "'2024-12-31 23:59:59'|'1000-01-01'|'9999-12-31'|'2024-01-01'"),
    // The first two are one wall clock in New York.
    ("TIMESTAMP(6)", "", "'2024-11-03 06:30:00.5'|'2024-11-03 05:30:00.5'|'2038-01-19'|'1970-01-02'"),
    ("TIME(1)", "", "'-00:00:00.1'|'-838:59:59'|'100:01:02.5'|'-01:00:00.9'"),
    ("VARCHAR(80)", "", r"'it''s; a,b \\ $mysql$'|'😀 {password:String}'|''|'zoë'"),
    ("CHAR(70) COLLATE utf8mb4_bin", "LowCardinality(String)", "'a'|'A'|'ä'|'a\\0'"),
    ("VARCHAR(9) CHARSET latin1 COLLATE latin1_german2_ci", "", "'€ü'|'é'|'ß'|'z'"),
    ("CHAR(4) CHARSET utf16", "", "'😀'|'é'|'ab'|'z'"),
    ("VARCHAR(9) CHARSET gbk", "", "'中文'|'文'|'a'|'z'"),
    ("CHAR(36) CHARSET ascii", "UUID", "UUID()|UUID()|UUID()|UUID()"),
    ("BINARY(16)", "UUID", "x'00ff'|x'ff00000000000000000000000000ff00'|x'20'|x''"),
    ("VARBINARY(300)", "", "x'00ff00'|x''|x'00ff'|x'3b2c'"),
    ("ENUM('2', '1', 'it''s', 'd')", "", "'1'|'it''s'|'2'|'d'"),
    ("SET('a', 'b', 'c')", "String", "'a,c'|''|'b'|'a'"),
];

/// How each server must print a key for the two texts to be equal, where `k` alone will not do.
fn printed(source: &str, target: &str) -> (&'static str, &'static str) {
    match (source.split('(').next().unwrap(), target) {
        ("INT" | "BIT" | "YEAR", _) => ("k + 0", "k"),
        ("DECIMAL", "") => ("k", "toDecimalString(k, 11)"),
        // MySQL prints six digits of a FLOAT.
        ("FLOAT", _) => ("k + 0e0", "toFloat64(k)"),
        ("TIMESTAMP", _) => ("k", "toTimeZone(k, 'UTC')"),
        ("BINARY", _) => ("BIN_TO_UUID(k)", "k"),
        _ => ("k", "k"),
    }
}

fn check(flags: &str, composite: bool) {
    let pair = database();
    for (index, (source, target, values)) in KEYS.iter().enumerate() {
        let rows: Vec<String> = values.split('|').zip(1..).map(|(key, n)| format!("({key}, {n})")).collect();
        pair.mysql(&format!(
            "CREATE TABLE t{index} (part INT NOT NULL DEFAULT 1, k {source} NOT NULL, n INT NOT NULL,
               updated_at INT NOT NULL DEFAULT 0, PRIMARY KEY ({}k));
             INSERT INTO t{index} (k, n) VALUES {};
             UPDATE t{index} SET updated_at = n",
            if composite { "part, " } else { "" },
            rows.join(", ")
        ));
        if !target.is_empty() {
            pair.clickhouse(&format!(
                "CREATE TABLE t{index} (part Int32, k {target}, n Int32, updated_at Int32) ENGINE = MergeTree ORDER BY n"
            ));
        }
    }
    let mut sync = Syncer::new(&pair, "--all", flags).started();
    for (index, (source, target, _)) in KEYS.iter().enumerate() {
        let select = |key: &str| format!("SELECT part, {key}, n, updated_at FROM t{index}");
        let (in_mysql, in_clickhouse) = printed(source, target);
        sync = sync.expecting(&select(in_mysql), &select(in_clickhouse));
    }
    let change = |index| {
        format!(
            "UPDATE t{index} SET n = n + 10, updated_at = 9 WHERE n IN (1, 3, 4); DELETE FROM t{index} WHERE n IN (2, 14);"
        )
    };
    pair.mysql(&(0..KEYS.len()).map(change).collect::<String>());
    let outcome = sync.exact();
    outcome.never_says("full copy");
    assert_eq!(outcome.stdout.matches(": 4 rows changed").count(), KEYS.len(), "{outcome}");
}

#[test]
fn a_key_of_any_type_is_read_from_the_binlog() {
    check("--route server", false);
}

#[test]
fn so_is_a_composite_key() {
    check("--route stream", true);
}

#[test]
fn a_key_of_any_type_is_compared_by_version() {
    check(BY_VERSION, false);
}

#[test]
fn thousands_of_keys_that_change_only_their_case_are_each_read_once() {
    for route in ROUTES {
        let pair = database();
        pair.mysql(&format!(
            "CREATE TABLE t (k VARCHAR(99) PRIMARY KEY, org_id VARCHAR(9) NOT NULL);
             INSERT INTO t SELECT CONCAT('key-', SHA2(n, 256)), 'acme' FROM {}",
            crate::support::numbers(900)
        ));
        let sync = Syncer::new(&pair, "--table t --tenant acme", &format!("--route {route}")).started();
        pair.mysql("UPDATE t SET k = UPPER(k)");
        sync.exact().says("1,800 rows changed").never_says("full copy");
    }
}

#[test]
fn a_key_that_the_target_cannot_hold_deletes_no_other_row() {
    let pair = database();
    pair.mysql("CREATE TABLE t (a INT, b INT, PRIMARY KEY (a, b)); INSERT INTO t VALUES (1, 44), (1, 45)");
    pair.clickhouse("CREATE TABLE t (a Int32, b UInt8) ENGINE = MergeTree ORDER BY a");
    let sync = Syncer::new(&pair, "--table t", "").started();
    pair.mysql("INSERT INTO t VALUES (1, 300), (2, 1); DELETE FROM t WHERE b = 300");
    sync.applies(2);
}
