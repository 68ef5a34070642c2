//! Hints about the target's engine, and about what else hangs on the target.

use super::Step::{ClickHouse, Config, Flag, Line, Mysql, Read, Says, Setting, Statement};
use super::{COPY, Case, follow_all};

const SOURCE: [&str; 2] =
    ["id INT PRIMARY KEY, org_id INT NOT NULL, n TINYINT NOT NULL", "(1, 1, 100), (2, 1, 99)"];
const BOTH_ROWS: &str = "1 1 100, 2 1 99";

#[test]
fn an_engine_that_would_merge_rows() {
    follow_all(&[
        Case {
            source: SOURCE,
            target: "(id Int32, org_id Int32, n Int8) ENGINE = AggregatingMergeTree ORDER BY org_id",
            line: "copy --table t --tenant 1 --create",
            cause: "would merge 2 rows",
            ways: &[
                (&[Setting("", "target ="), Read("t_rows")], BOTH_ROWS),
                (&[Says("without --tenant"), Line("copy --table t"), Flag("--recreate", "")], BOTH_ROWS),
            ],
            ..COPY
        },
        Case {
            source: SOURCE,
            config: "engine = 'ReplacingMergeTree'\norder_by = 'org_id'",
            cause: "would merge 2 rows",
            ways: &[(&[Config("order_by = 'org_id'"), Setting("", "engine =")], BOTH_ROWS)],
            ..COPY
        },
        Case {
            source: SOURCE,
            target: "(id Int32, org_id Int32, n Int8, _sync_version UInt64)
                     ENGINE = ReplacingMergeTree(_sync_version) ORDER BY org_id",
            config: "order_by = 'org_id'",
            cause: "would merge 2 rows",
            ways: &[(&[Setting("", "engine ="), Flag("--recreate", "")], BOTH_ROWS)],
            ..COPY
        },
        Case {
            source: ["n INT NOT NULL", "(1), (2)"],
            line: "copy --table t --create --versioned",
            cause: "no primary key",
            ways: &[
                (&[Says("order_by"), Config("order_by = 'n'")], "1, 2"),
                (&[Says("leave out --versioned"), Line("copy --table t --create")], "1, 2"),
            ],
            ..COPY
        },
        Case {
            source: SOURCE,
            target: "(id Int32, org_id Int32, n Int8) ENGINE = ReplacingMergeTree ORDER BY id;
                     INSERT INTO t VALUES (2, 7, 0)",
            line: "copy --table t --tenant 1",
            cause: "would merge tenant 1 with tenant 7 at (2)",
            ways: &[
                (
                    &[
                        Says("put org_id into the table's ORDER BY"),
                        ClickHouse(
                            "CREATE TABLE u ENGINE = ReplacingMergeTree ORDER BY (org_id, id) AS SELECT * FROM t;
                             EXCHANGE TABLES t AND u",
                        ),
                    ],
                    "1 1 100, 2 1 99, 2 7 0",
                ),
                (
                    &[
                        Says("refresh the other tenant first"),
                        Mysql("INSERT INTO t VALUES (3, 7, 0)"),
                        Line("copy --table t --tenant 7 --tenant 1 --jobs 1"),
                    ],
                    "1 1 100, 2 1 99, 3 7 0",
                ),
            ],
            ..COPY
        },
    ]);
}

#[test]
fn a_sum_a_sign_or_a_flag_that_the_engine_would_misread() {
    follow_all(&[
        Case {
            source: SOURCE,
            target: "(org_id Int32, n Int8) ENGINE = SummingMergeTree(n) ORDER BY org_id",
            cause: "overflow",
            ways: &[(&[Statement("ALTER")], "1 199")],
            ..COPY
        },
        Case {
            source: SOURCE,
            target: "(org_id Int32, n SimpleAggregateFunction(sumWithOverflow, Int8))
                     ENGINE = AggregatingMergeTree ORDER BY org_id",
            cause: "overflow",
            ways: &[(&[Statement("ALTER")], "1 199")],
            ..COPY
        },
        Case {
            source: SOURCE,
            config: "engine = 'SummingMergeTree'\norder_by = 'org_id'\nignore = ['id']",
            cause: "overflow",
            ways: &[(&[Setting("", "columns.n =")], "1 199")],
            ..COPY
        },
        Case {
            source: SOURCE,
            target: "(id Int32, sign Int8) ENGINE = CollapsingMergeTree(sign) ORDER BY id",
            cause: "sign would be 0",
            ways: &[(&[Setting("", "columns.sign =")], "1 1, 2 1")],
            ..COPY
        },
        Case {
            source: SOURCE,
            target: "(id Int32, n Int8) ENGINE = CollapsingMergeTree(n) ORDER BY id",
            cause: "only 1 or -1",
            ways: &[(&[Setting("", "columns.n =")], "1 1, 2 1")],
            ..COPY
        },
        Case {
            source: ["id INT PRIMARY KEY, gone BOOL NOT NULL", "(1, 0), (2, 1)"],
            target: "(id Int32, gone UInt8) ENGINE = ReplacingMergeTree(id, gone) ORDER BY id",
            cause: "gone would be 1",
            ways: &[(&[Setting("", "columns.gone =")], "1 0, 2 0"), (&[Setting("", "where =")], "1 0")],
            ..COPY
        },
    ]);
}

#[test]
fn a_target_that_cannot_be_published_into() {
    follow_all(&[
        Case {
            source: SOURCE,
            target: "(id Int32) ENGINE = Log",
            cause: "has the engine Log",
            ways: &[(&[Says("`target`"), Config("target = 'other'"), Read("other")], BOTH_ROWS)],
            ..COPY
        },
        Case {
            source: SOURCE,
            target: "(id Int32, org_id Int32) ORDER BY id",
            line: "copy --table t --tenant 1 --recreate",
            cause: "would lose every other tenant",
            ways: &[
                (&[Says("without --tenant"), Line("copy --table t --recreate")], BOTH_ROWS),
                (&[Line("copy --table t --tenant 1"), Flag("--add-columns", "")], BOTH_ROWS),
            ],
            ..COPY
        },
        Case {
            source: SOURCE,
            target: "(id Int32) ORDER BY id; CREATE MATERIALIZED VIEW feed ORDER BY id AS SELECT id FROM t",
            line: "copy --table t --recreate",
            cause: "feeds materialized views",
            ways: &[(
                &[Flag("--views skip", ""), Read("(SELECT *, (SELECT count() FROM feed) FROM t)")],
                "1 1 100 0, 2 1 99 0",
            )],
            ..COPY
        },
    ]);
}
