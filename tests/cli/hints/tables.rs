//! Hints about which tables, tenants and columns a command takes.

use super::Step::{ClickHouse, Config, Flag, Line, Mysql, Read, Says};
use super::{COPY, Case, follow_all, hint, phrase, rows_of};
use crate::safety::orders::{COPY_TENANT, Orders, TENANT as TENANT_ROWS};
use crate::support::{CLICKHOUSE_URL, Cli, database};

const TENANT: Case = Case { line: "copy --table t --create --tenant 1", ..COPY };
const SOURCE: [&str; 2] = ["id INT PRIMARY KEY, org_id INT", "(1, 1), (2, NULL)"];

#[test]
fn a_tenant_column_that_is_missing_or_unfit() {
    const BY_SHOP: &[(&[super::Step], &str)] =
        &[(&[Flag("--tenant-column", " shop"), Read("(SELECT id FROM t)")], "2")];
    follow_all(&[
        Case { source: ["id INT, shop INT", "(1, 2), (2, 1)"], cause: "neither", ways: BY_SHOP, ..TENANT },
        Case {
            source: ["id INT, org_id FLOAT, shop INT", "(1, 1, 2), (2, 2, 1)"],
            cause: "cannot be a tenant column",
            ways: BY_SHOP,
            ..TENANT
        },
        Case {
            source: ["id INT, org_id INT, tenant_id INT", "(1, 1, 2), (2, 2, 1)"],
            cause: "both org_id and tenant_id",
            ways: &[(&[Flag("--tenant-column", " tenant_id")], "2 2 1")],
            ..TENANT
        },
        Case {
            source: SOURCE,
            target: "(id Int32) ORDER BY id",
            config: "ignore = ['org_id']",
            cause: "takes no org_id",
            ways: &[(
                &[Says("do not ignore it"), Config(""), ClickHouse("ALTER TABLE t ADD COLUMN org_id Int32")],
                "1 1",
            )],
            ..TENANT
        },
        Case {
            source: SOURCE,
            target: "(id Int32, org_id Int32) ORDER BY id",
            config: "columns.org_id.null_as = 1",
            cause: "turn other rows into tenant",
            ways: &[
                (&[Says("take `lossy` or `null_as` off"), Config("")], "1 1"),
                (&[Says("copy the whole table"), Line("copy --table t")], "1 1, 2 1"),
            ],
            ..TENANT
        },
        Case {
            source: ["id INT PRIMARY KEY, org_id VARCHAR(9)", "(1, 'a')"],
            target: "(id Int32, org_id Int32) ORDER BY id",
            line: "copy --table t --tenant a",
            cause: "is no value of",
            ways: &[(&[Says("a String"), ClickHouse("ALTER TABLE t MODIFY COLUMN org_id String")], "1 a")],
            ..COPY
        },
        Case {
            source: ["id INT PRIMARY KEY, org_id VARCHAR(9)", "(1, 'a'), (2, 'A')"],
            line: "copy --table t --create --tenant a",
            cause: "collation",
            ways: &[
                (&[Says("one spelling"), Mysql("UPDATE t SET org_id = 'a'")], "1 a, 2 a"),
                (
                    &[
                        Says("binary collation"),
                        Mysql("ALTER TABLE t MODIFY org_id VARCHAR(9) COLLATE utf8mb4_bin"),
                    ],
                    "1 a",
                ),
            ],
            ..COPY
        },
    ]);
}

#[test]
fn a_table_that_is_not_the_one_meant() {
    follow_all(&[
        Case {
            source: SOURCE,
            target: "(other Int32) ORDER BY other",
            cause: "share no column",
            ways: &[(&[Says("`target`"), Config("target = 'u'"), Read("u")], "1 1, 2 NULL")],
            ..COPY
        },
        Case {
            source: ["id INT PRIMARY KEY, name TEXT, changed INT", "(1, 'a', 5)"],
            line: "sync --table t --create --version-column name",
            cause: "cannot be a version column",
            ways: &[(
                &[Says("an integer"), Line("sync --table t --create --version-column changed")],
                "1 a 5",
            )],
            ..COPY
        },
        Case {
            source: ["id INT PRIMARY KEY, n INT", "(1, 5)"],
            target: "(id Int32, n Int32) ENGINE = SummingMergeTree ORDER BY id",
            line: "verify --table t --checksum",
            cause: "folds rows together",
            ways: &[(&[Says("`copy --checksum`"), Line("copy --table t --checksum")], "1 5")],
            ..COPY
        },
    ]);
}

#[test]
fn two_tables_with_one_target() {
    let pair = database();
    pair.mysql("CREATE TABLE t AS SELECT 1 AS id; CREATE TABLE u AS SELECT 2 AS id");
    let copy = |target: &str| {
        Cli::new(&pair).config(&format!("[tables.t]\n[tables.u]\ntarget = '{target}'")).run("copy --create")
    };
    assert!(hint(copy("t").refused()).contains("a `target` of its own"));
    copy("own").ok();
    assert_eq!([rows_of(&pair, "t"), rows_of(&pair, "own")], ["1", "2"]);
}

#[test]
fn the_statement_that_diff_prints_for_a_missing_table() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY, day DATE); INSERT INTO t VALUES (1, '1962-01-24')");
    let cli = Cli::new(&pair);
    let report = cli.run("diff --table t --format json").exits(1).json();
    pair.clickhouse(
        report["tables"][0]["drift"][0]["fix"].as_str().unwrap_or_else(|| panic!("no fix in {report:#}")),
    );
    cli.run("diff --table t").ok();
    cli.run("copy --table t").ok();
    assert_eq!(rows_of(&pair, "t"), "1 1962-01-24");
}

#[test]
fn a_tenant_column_that_changes_on_its_way() {
    let orders = Orders::new();
    let altering = Cli::new(&orders).config("tables.orders.columns.org_id.from = 'org_id + (RAND() < 0.5)'");
    orders.keeps(|| {
        let refusal = altering.run(&format!("{COPY_TENANT} --allow-shrink --route stream"));
        refusal.refused().says("would not belong to the tenant");
        assert!(hint(&refusal).contains("an expression that alters it"), "{refusal}");
    });
    orders.refreshes(TENANT_ROWS, || {
        Cli::new(&orders).config("tables.orders.columns.org_id.from = 'org_id + 0'").run(COPY_TENANT).ok();
    });
}

#[test]
fn a_namesake_in_another_database_is_reached_by_the_url() {
    let (pair, elsewhere) = (database(), database());
    pair.mysql("CREATE TABLE astray (id INT PRIMARY KEY); INSERT INTO astray VALUES (1)");
    elsewhere.clickhouse("CREATE TABLE astray ORDER BY id AS SELECT toInt32(7) AS id");
    let refusal = Cli::new(&pair).run("copy --table astray");
    assert!(hint(refusal.refused().says(elsewhere.name())).contains("that database in the ClickHouse URL"));
    Cli::new(&pair).env(CLICKHOUSE_URL, elsewhere.clickhouse_url()).run("copy --table astray --replace").ok();
    assert_eq!([rows_of(&elsewhere, "astray"), pair.clickhouse("EXISTS astray")], ["1", "0"]);
}

#[test]
fn a_tenant_that_starts_with_a_dash() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY, org_id TEXT); INSERT INTO t VALUES (1, '-x'), (2, 'x')");
    let cli = Cli::new(&pair);
    let refusal = cli.run("copy --table t --create --tenant -x");
    let flag = phrase(hint(refusal.refused()), "--tenant=").replace("VALUE", "-x");
    cli.run(&format!("copy --table t --create {flag}")).ok();
    assert_eq!(rows_of(&pair, "t"), "1 -x");
}
