//! What a release stored opens in every later one.
//!
//! `0.1.0/` holds a config and a dump of ClickHouse, ledger included, as that release left them after
//! `init`, `copy --table plans`, `sync` of `orders` and of tenant 42's `contacts`, a failed copy of
//! tenant 7, and `diff --accept`. Only the host's names were changed. Never edit these files.

use clickferry_sandbox::{Pair, READER_PASSWORD, Sandbox};

use crate::rows::Comparison;
use crate::support::{Cli, database};

const CONTACTS: &str =
    "SELECT id, org_id, SHA2(email, 256), IFNULL(visits, 0) FROM contacts WHERE org_id = 42";

fn as_0_1_0_left_it() -> (Pair, Cli) {
    // Servers of its own, as the ledger names the database.
    let pair = Sandbox::start().database_named("released");
    pair.mysql(include_str!("0.1.0/mysql.sql"));
    for statement in include_str!("0.1.0/clickhouse.sql").split_terminator(";\n") {
        pair.clickhouse(statement);
    }
    let cli = Cli::new(&pair)
        .config(include_str!("0.1.0/clickferry.toml"))
        .env("CLICKFERRY_MYSQL_PASSWORD", READER_PASSWORD);
    (pair, cli)
}

#[track_caller]
fn assert_same(pair: &Pair, mysql: &str, clickhouse: &str) {
    assert_eq!(Comparison::new(mysql, clickhouse).difference(pair), None);
}

#[test]
fn the_ledger_config_and_positions_of_0_1_0_open() {
    let (pair, cli) = as_0_1_0_left_it();

    cli.run("status").says("contacts").says("orders").says("plans").says("300 (id = 1) does not fit UInt8");
    let history = cli.run("status --history --format json");
    for run in ["edc79011ea", "53e47b2d68", "c02935c9be", "2914422666", "7a71cbcb77"] {
        history.says(run);
    }
    cli.run("diff").ok();

    // Updates that 0.1.0 could have missed: no position is before them.
    pair.mysql(
        "SET sql_log_bin = 0; UPDATE contacts SET visits = 9 WHERE id = 3;
         UPDATE orders SET total = 1 WHERE id = 1; SET sql_log_bin = 1",
    );
    for (scope, mysql, clickhouse) in [
        ("--table contacts --tenant 42", CONTACTS, "SELECT * FROM contacts"),
        (
            "--table orders",
            "SELECT id, total, updated_at FROM orders",
            "SELECT id, toDecimalString(total, 2), updated_at FROM sales",
        ),
    ] {
        let line = format!("sync {scope}");
        cli.run(&line).ok().says("full copy, because").says("0.1.0, which could miss updates");
        assert_same(&pair, mysql, clickhouse);
        cli.run(&line).ok().never_says("full copy");
        assert_same(&pair, mysql, clickhouse);
    }

    // The ledger still vouches for the rows that 0.1.0 copied.
    pair.mysql("INSERT INTO plans VALUES (3, 'firm')");
    cli.run("copy --table plans").ok();
    assert_same(&pair, "SELECT * FROM plans", "SELECT * FROM plans");
}

#[test]
fn values_that_a_later_release_may_store_break_no_reader() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), (2, 2)");
    let cli = Cli::new(&pair);
    cli.run("sync --create --table t").ok();
    pair.clickhouse("ALTER TABLE _clickferry_ledger ADD COLUMN later String DEFAULT 'x'");
    for changed in [
        "'postponed' AS result",
        "'teleport' AS step",
        "'mirror' AS command, 'carrier' AS route",
        "nan AS seconds",
        r#"'{"format":9,"mark":{"kind":"binlog-9"},"rules":[1],"more":1}' AS position"#,
        "'no JSON' AS position",
    ] {
        pair.clickhouse(&format!(
            "INSERT INTO _clickferry_ledger SELECT * REPLACE (now64(6) AS at, {changed})
             FROM (SELECT * FROM _clickferry_ledger WHERE result = 'ok' ORDER BY at DESC LIMIT 1)"
        ));
        pair.mysql("UPDATE t SET v = v + 1");
        for line in ["status", "status --history --format json", "copy --table t --dry-run", "sync --table t"]
        {
            cli.run(line).ok();
        }
        assert_same(&pair, "SELECT * FROM t", "SELECT * FROM t");
    }
}
