//! `--tenants-from` and `--all-tenants`.

use crate::safety::orders::{EVERYTHING, Orders};
use crate::support::{Cli, database};

#[test]
fn a_list_is_read_as_people_save_it() {
    let orders = Orders::new();
    let (cli, text) = (Cli::new(&orders), "\u{feff}1\r\n\r\n  3 \r\n1\r\n");
    let utf_16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf_16, b"1\r3"] {
        std::fs::write(cli.path("list"), bytes).unwrap();
        orders.change_source();
        orders.refreshes("org_id != 2", || _ = cli.run("copy --table orders --tenants-from list").ok());
    }
    orders.change_source();
    let piped = "echo 2 | clickferry copy --table orders --tenants-from - --tenant 3";
    orders.refreshes("org_id != 1", || _ = cli.shell(piped).wait().ok());
}

#[test]
fn a_list_that_is_empty_or_no_list_changes_nothing() {
    let orders = Orders::new();
    orders.keeps(|| {
        for (text, cause) in
            [(" \r\n\n", "lists no tenant"), ("1\n2\tacme\n", "line 2"), ("1,2", "'1,2' is no value")]
        {
            Cli::new(&orders)
                .file("list", text)
                .run("copy --table orders --replace --tenants-from list")
                .refused()
                .says(cause);
        }
        Cli::new(&orders)
            .run("copy --table orders --replace --tenants-from -")
            .refused()
            .says("stdin lists no tenant");
        Cli::new(&orders)
            .run("copy --table orders --tenants-from absent")
            .refused()
            .says("cannot read absent");
        Cli::new(&orders).run("copy --table orders --all-tenants --tenant 1").exits(2);
    });
}

#[test]
fn all_tenants_are_copied_and_one_that_has_vanished_is_reported_and_kept() {
    let orders = Orders::new();
    orders.mysql("CREATE TABLE notes (id INT PRIMARY KEY, org_id INT); INSERT INTO notes VALUES (1, 1), (2, 4), (3, NULL); CREATE TABLE plans (id INT)");
    let cli = Cli::new(&orders);
    orders.refreshes(EVERYTHING, || {
        _ = cli.run("copy --all --all-tenants --create").ok().says("org_id is NULL").never_says("vanished")
    });
    assert_eq!(
        orders.clickhouse("SELECT groupArray(org_id) FROM (SELECT * FROM notes ORDER BY id)"),
        "[1,4]"
    );
    cli.run("verify --all --all-tenants").ok();

    orders.mysql("DELETE FROM orders WHERE org_id = 2");
    for (cli, command) in [(&cli, "copy"), (&cli, "sync"), (&Cli::one_tunnel(&orders), "copy")] {
        orders.change_source();
        let line = format!("{command} --all --all-tenants --allow-shrink");
        orders.refreshes("org_id != 2", || {
            _ = cli.run(&line).ok().says("vanished from MySQL, and keep their rows in ClickHouse: 2.")
        });
    }
    cli.run("verify --all --all-tenants").exits(1).says("orders, tenant 2: MISMATCH");

    orders.mysql("DELETE FROM orders");
    orders.keeps(|| {
        _ = cli.run("copy --table orders --all-tenants --replace --allow-shrink").refused().says("no tenant")
    });
}

#[test]
fn tenants_of_any_type_are_found() {
    for (kind, values) in [
        ("VARCHAR(9) CHARACTER SET latin1", "('é'), ('o''k'), ('')"),
        ("BINARY(16)", "(UNHEX(MD5(1))), (UNHEX(MD5(2))), (UNHEX(MD5(3)))"),
        ("BIGINT UNSIGNED", "(0), (7), (18446744073709551615)"),
    ] {
        let pair = database();
        pair.mysql(&format!(
            "CREATE TABLE t (id SERIAL, tenant_id {kind} NOT NULL); INSERT INTO t (tenant_id) VALUES {values}"
        ));
        for _ in 0..2 {
            Cli::new(&pair)
                .run("copy --table t --all-tenants --create")
                .ok()
                .says("3 of 3 copied")
                .never_says("vanished");
            assert_eq!(pair.clickhouse("SELECT count(), uniqExact(tenant_id) FROM t"), "3\t3");
        }
    }
}
