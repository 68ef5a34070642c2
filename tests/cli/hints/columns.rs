//! Hints about a value that does not fit its column, and about columns that no rule casts.

use clickferry_sandbox::{Mysql, Pair, Sandbox};

use super::Step::{ClickHouse, Config, Flag, Read, Says, Setting, Statement};
use super::{COPY, Case, follow_all, hint, phrase, rows_of};
use crate::support::{Cli, ROUTES, database};

const V: &str = "columns.v.";
const TOO_BIG: [&str; 2] = ["id INT PRIMARY KEY, v INT NOT NULL", "(1, 300)"];

#[test]
fn a_value_that_does_not_fit() {
    follow_all(&[
        Case {
            source: TOO_BIG,
            target: "(id Int32, v UInt8) ORDER BY id",
            cause: "300 (id = 1) does not fit",
            ways: &[
                (&[Statement("ALTER")], "1 300"),
                (&[Setting(V, "lossy = \"clamp\"")], "1 255"),
                (&[Says("and a null_as"), Config("columns.v = { lossy = 'null', null_as = 7 }")], "1 7"),
            ],
            ..COPY
        },
        Case {
            source: TOO_BIG,
            target: "(id Int32, v UInt8 DEFAULT 9) ORDER BY (id, v)",
            cause: "does not fit",
            ways: &[
                (&[Flag("--recreate", "")], "1 300"),
                (&[Setting(V, "lossy = \"clamp\"")], "1 255"),
                (&[Setting(V, "lossy = \"null\"")], "1 9"),
            ],
            ..COPY
        },
        // A column that this run would add has no ALTER.
        Case {
            source: TOO_BIG,
            target: "(id Int32) ORDER BY id",
            config: "columns.v.type = 'Nullable(UInt8)'",
            line: "copy --table t --add-columns",
            cause: "does not fit",
            ways: &[
                (&[Config(""), Setting(V, "type =")], "1 300"),
                (&[Setting(V, "lossy = \"clamp\"")], "1 255"),
                (&[Setting(V, "lossy = \"null\"")], "1 NULL"),
            ],
        },
        Case {
            source: ["id INT PRIMARY KEY, v DECIMAL(6, 2)", "(1, 1.25)"],
            config: "columns.v.type = 'Nullable(Decimal(3, 1))'",
            cause: "1.25",
            ways: &[
                (&[Config(""), Setting(V, "type =")], "1 1.25"),
                (&[Says("only too precise"), Setting(V, "lossy = \"round\"")], "1 1.3"),
                (&[Setting(V, "lossy = \"null\"")], "1 NULL"),
            ],
            ..COPY
        },
        Case {
            source: ["id INT PRIMARY KEY, v DATE", "(1, '1962-01-24')"],
            target: "(id Int32, v Nullable(Date)) ORDER BY id",
            cause: "1962-01-24",
            ways: &[
                (&[Statement("ALTER")], "1 1962-01-24"),
                (&[Says("only out of range"), Setting(V, "lossy = \"clamp\"")], "1 1970-01-01"),
                (&[Setting(V, "lossy = \"null\"")], "1 NULL"),
            ],
            ..COPY
        },
        Case {
            source: ["id INT PRIMARY KEY, v INT", "(1, 16777217)"],
            target: "(id Int32, v Nullable(Float32)) ORDER BY id",
            cause: "does not fit",
            ways: &[
                (&[Statement("ALTER")], "1 16777217"),
                (&[Setting(V, "lossy = \"round\"")], "1 16777216"),
                (&[Setting(V, "lossy = \"null\"")], "1 NULL"),
            ],
            ..COPY
        },
        Case {
            source: ["id INT PRIMARY KEY, v TEXT", "(1, '007')"],
            target: "(id Int32, v Nullable(Int32)) ORDER BY id",
            cause: "007",
            ways: &[(&[Statement("ALTER")], "1 007"), (&[Setting(V, "lossy =")], "1 NULL")],
            ..COPY
        },
    ]);
}

#[test]
fn a_missing_value() {
    follow_all(&[
        Case {
            source: ["id INT PRIMARY KEY, v DATE NOT NULL", "(1, '0000-00-00')"],
            target: "(id Int32, v Date) ORDER BY id",
            cause: "0000-00-00",
            ways: &[
                (&[Statement("ALTER")], "1 NULL"),
                (&[Flag("--null-as v=", "2000-01-01")], "1 2000-01-01"),
            ],
            ..COPY
        },
        Case {
            source: TOO_BIG,
            target: "(id Int32, v UInt8) ORDER BY id",
            config: "columns.v.lossy = 'null'",
            cause: "holds no NULL",
            ways: &[
                (&[Says("Nullable"), ClickHouse("ALTER TABLE t MODIFY COLUMN v Nullable(UInt8)")], "1 NULL"),
                (&[Says("null_as"), Config("columns.v = { lossy = 'null', null_as = 7 }")], "1 7"),
            ],
            ..COPY
        },
    ]);
}

#[test]
fn a_column_that_cannot_be_cast() {
    follow_all(&[
        Case {
            source: ["id INT PRIMARY KEY, v DATE NOT NULL", "(1, '2024-02-29')"],
            target: "(id Int32, v Int32) ORDER BY id",
            cause: "no rule casts",
            ways: &[
                (&[Statement("ALTER")], "1 2024-02-29"),
                (&[Says("`from`"), Config("columns.v.from = 'YEAR(v)'")], "1 2024"),
                (&[Says("`ignore`"), Config("ignore = ['v']")], "1 0"),
            ],
            ..COPY
        },
        // The name holds a quote of the config's own kind.
        Case {
            source: ["id INT PRIMARY KEY, `a\"b` TEXT CHARSET cp1250", "(1, x'81')"],
            cause: "Unicode lacks",
            ways: &[(
                &[Setting("columns.'a\"b'.", "from ="), Read("(SELECT id, hex(`a\"b`) FROM t)")],
                "1 81",
            )],
            ..COPY
        },
        // The name needs its quotes in the expression.
        Case {
            source: ["id INT PRIMARY KEY, `key` TEXT CHARSET cp1250", "(1, x'81')"],
            cause: "Unicode lacks",
            ways: &[(&[Setting("columns.key.", "from ="), Read("(SELECT id, hex(key) FROM t)")], "1 81")],
            ..COPY
        },
    ]);
}

/// Through ClickHouse, a bare NULL has no type. Here it is a mask, which the hint must not take off.
#[test]
fn a_type_that_is_not_known() {
    const MASK: &str = "columns.key.from = 'NULL'";
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY, `key` TEXT); INSERT INTO t VALUES (1, 'private')");
    let copy =
        |config: &str| Cli::one_tunnel(&pair).config(&format!("[tables.t]\n{config}")).run("copy --create");
    let refusal = copy(MASK);
    let hint = hint(refusal.refused().says("which clickferry does not know").says("add it to `ignore`"));
    for (config, rows) in [
        (format!("columns.key.{}", phrase(hint, "from =")), "1 NULL"),
        (format!("{MASK}\nignore = ['key']"), "1"),
    ] {
        copy(&config).ok();
        assert_eq!(rows_of(&pair, "t"), rows, "after\n{refusal}");
        pair.clickhouse("DROP TABLE t");
        pair.clickhouse("DROP TABLE _clickferry_ledger");
    }
}

#[test]
fn a_geometry_whose_text_is_too_long() {
    let pair = Pair::new(&Mysql::start(), &Sandbox::shared().clickhouse);
    // 48 KB as bytes, and over 100 KB as text.
    let points: Vec<String> = (1..=3000).map(|n| format!("{n}.123456789012 {n}.987654321098")).collect();
    pair.mysql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, v GEOMETRY);
         INSERT INTO t VALUES (1, ST_GeomFromText('LINESTRING({})'));
         SET GLOBAL max_allowed_packet = 65536",
        points.join(",")
    ));
    let bytes = pair.mysql_value("SELECT UPPER(SHA2(v, 256)) FROM t");
    for route in ROUTES {
        let copy = format!("copy --table t --create --route {route}");
        let refusal = Cli::new(&pair).run(&copy);
        let setting = phrase(hint(refusal.refused().says("longer than max_allowed_packet")), "from =");
        Cli::new(&pair).config(&format!("tables.t.columns.v.{setting}")).run(&copy).ok();
        assert_eq!(pair.clickhouse("SELECT hex(SHA256(v)) FROM t"), bytes, "{route} route");
        pair.clickhouse("DROP TABLE t");
        pair.clickhouse("DROP TABLE _clickferry_ledger");
    }
}
