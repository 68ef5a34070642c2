//! Tenants with a database each, and tenants on several servers.

use clickferry_sandbox::{Mysql, Pair, Sandbox};

use crate::support::{CLOSED_PORT, Cli, MYSQL_URL, ROUTES, database};

/// Tenants 1, 2 and `o'k`, each with a row whose id is 1.
fn shops() -> (Pair, String) {
    let pair = database();
    let prefix = format!("{}_shop_", pair.name());
    for (tenant, total) in [("1", 10), ("2", 20), ("o'k", 30)] {
        pair.mysql(&format!(
            "CREATE DATABASE `{prefix}{tenant}`; USE `{prefix}{tenant}`;
             CREATE TABLE sales (id INT PRIMARY KEY, total INT NOT NULL); INSERT INTO sales VALUES (1, {total})"
        ));
    }
    (pair, prefix)
}

fn sales(pair: &Pair, column: &str) -> String {
    pair.clickhouse(&format!("SELECT arrayStringConcat(arraySort(groupArray(concat({column}, ':', total))), ' ') FROM sales FORMAT TSVRaw"))
}

#[test]
fn each_database_is_one_tenant_of_one_table() {
    for route in ROUTES {
        let (pair, prefix) = shops();
        let without_database = pair.mysql_url().replace(&format!("/{}", pair.name()), "");
        let cli = Cli::new(&pair)
            .env(MYSQL_URL, without_database)
            .flag(format!("--databases={prefix}{{tenant}}"))
            .flag(format!("--route={route}"));
        cli.run("copy --all --create --tenant 2").ok();
        assert_eq!(sales(&pair, "tenant"), "2:20");
        cli.run("copy --all --dry-run").ok().says("shop_1");
        cli.run("copy --all").ok().says("3 of 3 copied");
        assert_eq!(sales(&pair, "tenant"), "1:10 2:20 o'k:30");
        cli.run("verify --all --checksum").ok();
        cli.run("diff --all").ok().says(&format!("sales of {prefix}2 at"));
        cli.run("status").ok().says(&format!("{prefix}1 at"));

        pair.mysql(&format!(
            "UPDATE {prefix}1.sales SET total = 11; INSERT INTO {prefix}2.sales VALUES (2, 22)"
        ));
        cli.run("verify --all --checksum").exits(1);
        cli.run("sync --all").ok().never_says("full copy");
        assert_eq!(sales(&pair, "tenant"), "1:11 2:20 2:22 o'k:30");
    }
}

#[test]
fn a_database_that_has_drifted_or_vanished_fails_alone_and_keeps_its_rows() {
    let (pair, prefix) = shops();
    let config = format!("mysql.databases = '{prefix}{{tenant}}'\ntables.sales.tenant_column = 'shop'");
    let cli = Cli::new(&pair).config(&config);
    cli.run("copy --create").ok();
    pair.mysql(&format!(
        "ALTER TABLE {prefix}1.sales DROP total; UPDATE {prefix}2.sales SET total = 21; DROP DATABASE `{prefix}o'k`;
         CREATE DATABASE {prefix}3; CREATE TABLE {prefix}3.sales AS SELECT 1 AS id; CREATE DATABASE {prefix}4"
    ));
    cli.run("copy")
        .refused()
        .says("1 of 4 copied")
        .says(&format!("{prefix}3.sales has no column total"))
        .says("vanished from MySQL");
    cli.run("copy --tenant o'k").refused().says("shows this user a database");
    assert_eq!(sales(&pair, "shop"), "1:10 2:21 o'k:30");
    cli.run("diff --tenant 1 --tenant 2").exits(1).says("1 of 2 tables have drift");

    cli.run("purge --tenant 2").ok();
    cli.run("copy").says("left out, as purged: 2.");
    assert_eq!(sales(&pair, "shop"), "1:10 o'k:30");
    cli.run("copy --tenant 2 --tenant-column total").refused().says("a column `total` of its own");
    cli.run("copy --databases shop").refused().says("exactly once");
}

#[test]
fn each_tenant_is_read_on_its_own_shard() {
    let (first, other) = (database(), Mysql::start());
    let second = first.with_source(&other);
    for (shard, rows) in [(&first, "(1, 1, 10), (2, 2, 20)"), (&second, "(1, 3, 30)")] {
        shard.mysql(&format!("CREATE TABLE sales (id INT PRIMARY KEY, org_id INT NOT NULL, total INT NOT NULL); INSERT INTO sales VALUES {rows}"));
    }
    let on = |ports: &[u16]| {
        let urls = Vec::from_iter(ports.iter().map(|port| first.mysql_url_at(*port)));
        Cli::new(&first)
            .without_env(MYSQL_URL)
            .config(&format!("mysql.shard_urls = {urls:?}\n[tables.sales]"))
    };
    let (ours, theirs) = (Sandbox::shared().mysql.port(), other.port());
    let cli = on(&[ours, theirs]);
    cli.run("copy --create --tenant 3").ok();
    assert_eq!(sales(&first, "org_id"), "3:30");
    cli.run("copy --all-tenants").ok();
    [&first, &second].iter().for_each(|shard| shard.mysql("UPDATE sales SET total = total + 1"));
    cli.run("sync").ok().never_says("full copy");
    assert_eq!(sales(&first, "org_id"), "1:11 2:21 3:31");
    cli.run("verify --checksum").ok().says("3 of 3 match");
    cli.run("status").ok().says(&format!(":{ours}")).says(&format!(":{theirs}"));
    cli.run(&format!("find {}.sales --tenant 3", first.name()))
        .ok()
        .says(&format!("MySQL 127.0.0.1:{theirs}"));

    [&first, &second].iter().for_each(|shard| shard.mysql("UPDATE sales SET total = total + 1"));
    let one_down = on(&[ours, CLOSED_PORT]);
    one_down.run("copy").refused().says("2 of 3 copied").never_says("vanished");
    one_down.run("copy --tenant 3").refused().says("no MySQL server that answers");
    one_down.run("copy --tenant 1").ok().says("was not asked");
    assert_eq!(sales(&first, "org_id"), "1:12 2:22 3:31");

    // A move: for a while the tenant is on both.
    second.mysql("INSERT INTO sales VALUES (2, 2, 22)");
    first.mysql("UPDATE sales SET total = 99 WHERE org_id = 2");
    cli.run("copy").refused().says("tenant 2: it is on several shards");
    assert_eq!(sales(&first, "org_id"), "1:12 2:22 3:32");
    first.mysql("DELETE FROM sales WHERE org_id = 2");
    cli.run("sync").ok();
    assert_eq!(sales(&first, "org_id"), "1:12 2:22 3:32");
}
