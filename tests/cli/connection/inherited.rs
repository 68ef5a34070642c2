//! Settings that a MySQL session inherits, from global variables and from `init_connect`.

use clickferry_sandbox::{ClickHouse, Mysql, Pair, READER_PASSWORD, Sandbox};
use mysql::prelude::Queryable;

use super::{hinted_statement, orders_on};
use crate::safety::orders::{COPY_TENANT, Orders, SHARED_PARTS, TENANT};
use crate::support::{Cli, MYSQL_URL};

const VERSIONS: [&str; 3] = ["8.4", "5.7", "mariadb"];

/// Has every session of the reader run these statements first, in a way that `init_connect` does not show.
fn on_connect(mysql: &Mysql, statements: &str) {
    mysql.execute(&format!(
        "CREATE DATABASE IF NOT EXISTS hooks; DROP PROCEDURE IF EXISTS hooks.run;
         CREATE PROCEDURE hooks.run() BEGIN {statements}; END;
         GRANT EXECUTE ON hooks.* TO reader; SET GLOBAL init_connect = 'CALL hooks.run()'"
    ));
}

/// The two ways in which ClickHouse is made to read MySQL.
fn through_clickhouse(pair: &Pair) -> [Cli; 2] {
    [Cli::new(pair).flag("--route=server"), Cli::one_tunnel(pair)]
}

fn while_uncommitted(orders: &Orders, action: impl FnOnce()) {
    let mut writer = orders.mysql_connection();
    writer.query_drop("BEGIN; UPDATE orders SET version = 99").unwrap();
    action();
    writer.query_drop("ROLLBACK").unwrap();
}

#[test]
fn rows_that_are_rolled_back_are_never_copied() {
    for version in VERSIONS {
        let mysql = Mysql::builder().version(version).start();
        let orders = orders_on(&mysql);
        let copy = format!("{COPY_TENANT} --checksum");
        let verify = "verify --table orders --tenant 1 --checksum";
        mysql.execute("SET GLOBAL TRANSACTION ISOLATION LEVEL READ UNCOMMITTED");
        for route in ["auto", "stream"] {
            orders.change_source();
            orders.refreshes(TENANT, || {
                while_uncommitted(&orders, || {
                    orders.cli(route).run(&copy).ok().says("stream route");
                    orders.cli(route).run(verify).ok();
                });
            });
        }
        orders.cli("auto").run(&format!("{copy} --dry-run")).ok().says("READ-UNCOMMITTED");

        orders.change_source();
        let [server, one_tunnel] = through_clickhouse(&orders);
        orders.keeps(|| {
            server.run(&copy).refused().says("READ-UNCOMMITTED").says("--route stream");
            for command in [&copy, verify, "sync --table orders", "doctor"] {
                one_tunnel.run(command).refused().says("READ-UNCOMMITTED");
            }
            one_tunnel.run("diff --table orders").exits(1).says("Date32");
        });
        mysql.execute(&hinted_statement(&one_tunnel.run(&copy)));
        orders.refreshes(TENANT, || {
            while_uncommitted(&orders, || {
                one_tunnel.run(&copy).ok();
            })
        });

        on_connect(&mysql, "SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED");
        orders.change_source();
        orders.keeps(|| {
            server.run(&copy).refused().says("init_connect");
        });
        orders.refreshes(TENANT, || {
            while_uncommitted(&orders, || {
                orders.cli("auto").run(&copy).ok();
            })
        });
    }
}

#[test]
fn a_char_key_is_not_padded() {
    for version in VERSIONS {
        let mysql = Mysql::builder().version(version).start();
        let pair = Pair::new(&mysql, &Sandbox::shared().clickhouse);
        pair.mysql("CREATE TABLE t (k CHAR(6) PRIMARY KEY, v INT NOT NULL); INSERT INTO t VALUES ('ab', 0)");
        mysql.execute("SET GLOBAL sql_mode = CONCAT(@@sql_mode, ',PAD_CHAR_TO_FULL_LENGTH')");
        let follows = |cli: &Cli| {
            pair.clickhouse("DROP TABLE IF EXISTS t");
            for _ in 0..2 {
                pair.mysql("UPDATE t SET v = v + 1");
                cli.run("sync --table t --create --checksum").ok();
                assert_eq!(
                    pair.clickhouse("SELECT k, v FROM t"),
                    format!("ab\t{}", pair.mysql_value("SELECT v FROM t"))
                );
            }
        };
        follows(&Cli::new(&pair));
        follows(&Cli::new(&pair).flag("--route=stream"));
        let clis = through_clickhouse(&pair);
        if version != "8.4" {
            let refusals = clis.each_ref().map(|cli| cli.run("copy --table t"));
            refusals.iter().for_each(|copy| {
                copy.refused().says("PAD_CHAR_TO_FULL_LENGTH");
            });
            mysql.execute(&hinted_statement(&refusals[0]));
        }
        clis.iter().for_each(follows);
    }
}

#[test]
fn what_init_connect_sets_is_lifted_or_else_refused() {
    let config = "[tables.orders]\nwhere = \"day < CURDATE() AND CONCAT('', 'é') = _utf8mb4 x'C3A9'\"";
    for version in VERSIONS {
        let mysql = Mysql::builder().version(version).start();
        let orders = orders_on(&mysql);
        let has_hints = version == "8.4";
        // Each with the name under which ClickHouse's connections are refused, unless they are exact.
        let cases = [
            ("SET NAMES latin1, autocommit = 0, completion_type = 'RELEASE'; START TRANSACTION", None),
            ("SET sql_select_limit = 0", Some("sql_select_limit").filter(|_| !has_hints)),
            ("SET timestamp = 1000", Some("timestamp").filter(|_| !has_hints)),
            ("SET max_sort_length = 64", Some("max_sort_length").filter(|_| !has_hints)),
            (
                "SET sql_auto_is_null = 1; DO LAST_INSERT_ID(3)",
                Some("sql_auto_is_null").filter(|_| !has_hints),
            ),
            (
                "SET autocommit = 0; SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE",
                Some("SERIALIZABLE"),
            ),
        ];
        for (statements, refusal) in cases {
            mysql.execute(&format!("SET GLOBAL init_connect = \"{statements}\""));
            let exact = |cli: Cli, flags: &str| {
                orders.change_source();
                orders.refreshes(TENANT, || {
                    cli.config(config).run(&format!("{COPY_TENANT} {flags}")).ok();
                });
            };
            exact(orders.cli("auto"), "");
            exact(orders.cli("stream"), "--consistent --checksum");
            match refusal {
                Some(name) => orders.keeps(|| {
                    Cli::one_tunnel(&orders).run(COPY_TENANT).refused().says(name);
                }),
                None => exact(Cli::one_tunnel(&orders), ""),
            }
        }

        // This limit fails aloud, so the automatic route only has to avoid it.
        on_connect(&mysql, "SET max_join_size = 1");
        orders.change_source();
        let route = if has_hints { "server route" } else { "stream route" };
        orders.refreshes(TENANT, || {
            orders.cli("auto").run(COPY_TENANT).ok().says(route);
        });
    }
}

#[test]
fn the_modes_and_the_history_of_mariadb_change_no_row() {
    let mysql = Mysql::builder().version("mariadb").arg("--secure-timestamp=SUPER").start();
    let pair = Pair::new(&mysql, &Sandbox::shared().clickhouse);
    pair.mysql(
        "CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(9)) WITH SYSTEM VERSIONING;
         SET timestamp = 1000000; INSERT INTO t VALUES (1, 'old'), (2, NULL);
         SET timestamp = DEFAULT; UPDATE t SET v = '' WHERE id = 1",
    );
    let config = "[tables.t]\nwhere = \"v = '' OR v IS NULL\"\ncolumns.v.from = \"CONCAT(v, '!')\"";
    for (setting, name) in [
        ("system_versioning_asof = '2000-01-01 00:00:00'", "system_versioning_asof"),
        ("sql_mode = 'EMPTY_STRING_IS_NULL'", "EMPTY_STRING_IS_NULL"),
        ("sql_mode = 'ORACLE'", "ORACLE"),
    ] {
        mysql.execute(&format!("SET GLOBAL {setting}"));
        let exact = |cli: Cli| {
            pair.clickhouse("DROP TABLE IF EXISTS t");
            cli.config(config).run("copy --create --checksum").ok();
            assert_eq!(pair.clickhouse("SELECT * FROM t ORDER BY id"), "1\t!\n2\t\\N", "{setting}");
        };
        exact(Cli::new(&pair));
        let refusal = Cli::one_tunnel(&pair).run("copy --table t");
        mysql.execute(&hinted_statement(refusal.says(name)));
        exact(Cli::one_tunnel(&pair));
    }
}

#[test]
fn the_operator_s_sql_keeps_the_modes_and_the_zone_of_the_server() {
    let mysql = Mysql::start();
    let orders = orders_on(&mysql);
    mysql.execute(
        "SET GLOBAL init_connect = \"SET time_zone = '+03:00', sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES,\
         HIGH_NOT_PRECEDENCE,NO_UNSIGNED_SUBTRACTION,ALLOW_INVALID_DATES,TIME_TRUNCATE_FRACTIONAL'\"",
    );
    let config = r#"tables.orders.where = """"org_id" || 'x' = '1x' AND LENGTH('\\n') = 2 AND HOUR(FROM_UNIXTIME(0)) = 3""""#;
    let [server, one_tunnel] = through_clickhouse(&orders);
    for cli in [server, one_tunnel, orders.cli("stream")].map(|cli| cli.config(config)) {
        for command in ["copy", "sync", "sync"] {
            orders.mysql("UPDATE orders SET version = version + 1 WHERE id < 20");
            orders.refreshes(TENANT, || {
                cli.run(&format!("{command} --tenant 1 --checksum")).ok();
            });
        }
    }
}

#[test]
fn the_session_of_a_named_collection_is_checked_on_its_own() {
    let mysql = Mysql::start();
    let collection = format!(
        "<named_collections><replica><host>127.0.0.1</host><port>{}</port><user>reader</user>
         <password>{READER_PASSWORD}</password><database>mysql</database></replica></named_collections>",
        mysql.port()
    );
    let clickhouse = ClickHouse::builder().config_xml(collection).start();
    let orders = Orders::with_target(Pair::new(&mysql, &clickhouse), SHARED_PARTS);
    let cli = |route| orders.cli(route).config("mysql.named_collection = 'replica'");
    // An administrator's session skips init_connect.
    let as_root =
        |route| cli(route).env(MYSQL_URL, format!("mysql://root@{}/{}", mysql.address(), orders.name()));
    for (statement, name) in [
        ("SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED", "READ-UNCOMMITTED"),
        ("SET time_zone = '+03:00'", "another time_zone"),
    ] {
        on_connect(&mysql, statement);
        orders.keeps(|| {
            as_root("server").run(COPY_TENANT).refused().says(name);
        });
        orders.refreshes(TENANT, || {
            as_root("auto").run(COPY_TENANT).ok().says("stream route");
        });
        orders.change_source();
    }
    orders.refreshes(TENANT, || {
        cli("server").run(COPY_TENANT).ok();
    });
}
