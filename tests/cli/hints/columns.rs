//! Hints about a value that does not fit its column, and about columns that no rule casts.

use super::Step::{ClickHouse, Config, Flag, Read, Says, Setting, Statement};
use super::{COPY, Case, follow_all};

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
        // The name needs its quotes in the expression.
        Case {
            source: ["id INT PRIMARY KEY, `key` TEXT CHARSET cp1250", "(1, x'81')"],
            cause: "Unicode lacks",
            ways: &[(&[Setting("columns.key.", "from ="), Read("(SELECT id, hex(key) FROM t)")], "1 81")],
            ..COPY
        },
    ]);
}
