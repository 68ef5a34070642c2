//! Ordinary things in a production database, which must neither stop a job nor mislead.

use clickferry_sandbox::{Mysql, Pair, Sandbox};

use crate::support::{Cli, clickhouse_tables, database};

#[test]
fn a_created_column_holds_its_own_default() {
    let mariadb = Mysql::builder().version("mariadb").start();
    let pairs = [database(), database(), Pair::new(&mariadb, &Sandbox::shared().clickhouse)];
    for (pair, cli) in pairs.iter().zip([Cli::new, Cli::one_tunnel, Cli::new]) {
        pair.mysql(
            "SET sql_mode = '';
             CREATE TABLE t (id INT PRIMARY KEY, at DATETIME NOT NULL DEFAULT '0000-00-00 00:00:00',
               stamp TIMESTAMP(3) NOT NULL DEFAULT 0, never DATE NOT NULL DEFAULT '9999-12-31',
               vague DATE NOT NULL DEFAULT '2020-00-00', made DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP);
             INSERT INTO t VALUES (1, NOW(), NOW(), CURDATE(), CURDATE(), NOW())",
        );
        let cli = cli(pair);
        cli.run("sync --create --table t").ok();
        pair.mysql(
            "SET sql_mode = ''; ALTER TABLE t ADD day DATE NOT NULL DEFAULT 0; UPDATE t SET day = CURDATE()",
        );
        cli.run("sync --table t --add-columns").ok();
        pair.mysql("SET sql_mode = ''; INSERT INTO t (id) VALUES (2)");
        cli.run("sync --table t").ok();
        assert_eq!(
            pair.clickhouse(
                "SELECT at, stamp, never, vague, toTypeName(made) LIKE 'Null%', day FROM t WHERE id = 2"
            ),
            "\\N\t\\N\t9999-12-31 00:00:00\t2020-00-00\t0\t\\N"
        );
    }
}

#[test]
fn the_working_tables_of_a_schema_change_are_skipped_and_named() {
    let pair = database();
    let working =
        ["_ledgers_gho", "_ledgers_ghc", "_ledgers_20270102030405_del", "_ledgers_new", "__ledgers_old"];
    for table in working.iter().chain(&["ledgers", "ledgers_old", "_brand_new"]) {
        pair.mysql(&format!("CREATE TABLE {table} (id INT PRIMARY KEY); INSERT INTO {table} VALUES (1)"));
    }
    let cli = Cli::new(&pair);
    for line in ["copy --all", "sync --all", "verify --all", "diff --all"] {
        let outcome = cli.run(line);
        working.iter().for_each(|table| assert!(outcome.ok().stderr.contains(table), "{outcome}"));
    }
    assert_eq!(clickhouse_tables(&pair), ["_brand_new", "_clickferry_ledger", "ledgers", "ledgers_old"]);
    cli.run("copy --table _ledgers_new").ok();
    assert_eq!(pair.clickhouse("SELECT id FROM _ledgers_new"), "1");
}

#[test]
fn names_ignore_letter_case_where_mysql_does() {
    // MySQL 8 takes this setting only when its data folder is made.
    let mysql = Mysql::builder().version("5.7").arg("--lower-case-table-names=1").start();
    let pair = Pair::new(&mysql, &Sandbox::shared().clickhouse);
    pair.mysql("CREATE TABLE Invoices (id INT PRIMARY KEY, n INT, secret INT); INSERT INTO INVOICES VALUES (1, NULL, 7)");
    let config = "[tables.INVOICES]\nignore = ['secret']";
    for cli in [Cli::new(&pair), Cli::one_tunnel(&pair)].map(|cli| cli.config(config)) {
        for line in
            ["copy --table Invoices --table invoices", "copy", "sync --table InVoices", "verify --all"]
        {
            cli.run(&format!("{line} --null-as Invoices.n=5")).ok();
        }
        assert_eq!(pair.clickhouse("SELECT * FROM invoices"), "1\t5");
    }
    let cli = Cli::new(&pair).config(config);
    cli.run("status --table Invoices --max-age 1h").ok();
    cli.run("diff --table Invoices --accept").ok().says("1 accepted");
    cli.run("diff").ok();
    Cli::new(&pair)
        .config(&format!("{config}\n[tables.Invoices]"))
        .run("copy")
        .refused()
        .says("two sections");
    assert_eq!(clickhouse_tables(&pair), ["_clickferry_ledger", "invoices"]);
}

#[test]
fn a_tenant_that_neither_side_has_is_said_not_to_be_found() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY, org_id VARCHAR(9)); INSERT INTO t VALUES (1, 'acme')");
    let cli = Cli::new(&pair).flag("--table").flag("t");
    for command in ["copy --create", "copy --dry-run", "sync", "verify", "verify --checksum"] {
        cli.run(&format!("{command} --tenant typo")).ok().says("no such tenant").never_says("; counts match");
        cli.run(&format!("{command} --tenant acme")).ok().never_says("no such tenant");
    }
    for (tenant, found) in [("typo", false), ("acme", true)] {
        for command in ["copy", "sync", "verify"] {
            let report = cli.run(&format!("{command} --tenant {tenant} --format json")).json();
            assert_eq!(report["tables"][0]["tenant_found"], found, "{command}");
        }
    }
}

#[test]
fn an_expression_that_mysql_does_not_accept_is_named_by_its_key() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY)");
    for (setting, key) in [("where = 'id >'", "where"), ("columns.n = { from = 'di' }", "columns.n.from")] {
        let cli = Cli::new(&pair).config(&format!("[tables.t]\n{setting}"));
        cli.run("copy --create").refused().says(&format!("does not accept {key} = "));
    }
    assert!(clickhouse_tables(&pair).is_empty());
}
