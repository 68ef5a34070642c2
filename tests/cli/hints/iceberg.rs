//! Hints about an Iceberg source: its place, its key, its grants and its columns.

use std::fs;
use std::path::Path;

use clickferry_sandbox::{ClickHouse, S3, S3_ACCESS_KEY, S3_SECRET, write_iceberg_table};
use tempfile::TempDir;

use super::{grant_loader, hint};
use crate::support::{CLICKHOUSE_URL, Cli};

const COPY: &str = "copy --table orders";
const KEY_VARIABLES: [&str; 2] = ["CLICKFERRY_S3_ACCESS_KEY_ID", "CLICKFERRY_S3_SECRET_ACCESS_KEY"];

fn reading(clickhouse: &ClickHouse, user: &str, place: &str) -> Cli {
    let url = clickhouse.url("default").replace("default@", &format!("{user}@"));
    Cli::unconfigured().env(CLICKHOUSE_URL, url).secret(S3_SECRET).flag(format!("--iceberg={place}"))
}

/// The command line must copy the rows of the table in the folder, after its one commit.
#[track_caller]
fn copies(clickhouse: &ClickHouse, table: &Path, cli: &Cli) {
    cli.run(COPY).ok();
    let expected = fs::read_to_string(table.join("expected/2.tsv")).unwrap();
    let mut ids: Vec<i64> =
        expected.lines().map(|row| row.split('\t').next().unwrap().parse().unwrap()).collect();
    ids.sort_unstable();
    assert_eq!(
        clickhouse.query("SELECT arraySort(groupArray(id)) FROM orders"),
        format!("{ids:?}").replace(' ', "")
    );
    clickhouse.query("DROP TABLE orders");
    clickhouse.query("DROP TABLE _clickferry_ledger");
}

#[test]
fn an_iceberg_table_takes_one_name_and_no_expression_of_mysql() {
    let clickhouse = ClickHouse::start();
    let lake = clickhouse.user_files().join("lake/orders");
    write_iceberg_table(&lake, 20, 1, 2);
    let run = |config: &str, line: &str| {
        let cli = Cli::unconfigured().env(CLICKHOUSE_URL, clickhouse.url("default")).config(config);
        cli.flag("--iceberg").flag(lake.to_str().unwrap()).run(line)
    };
    let expected = std::fs::read_to_string(lake.join("expected/2.tsv")).unwrap().lines().count().to_string();
    let copies = |config: &str, line: &str| {
        run(config, line).ok();
        assert_eq!(clickhouse.query("SELECT count() FROM orders"), expected);
        clickhouse.query("DROP TABLE orders");
    };
    assert_eq!(hint(run("", "copy --all").refused()), "pass --table NAME once");
    clickhouse.query(&format!("CREATE TABLE mounted ENGINE = IcebergLocal('{}')", lake.display()));
    let by_name = Cli::unconfigured().env(CLICKHOUSE_URL, clickhouse.url("default"));
    let mistyped = by_name.run("copy --table orders --iceberg default.munted");
    let listing = hint(mistyped.refused()).strip_suffix(" lists the names").unwrap();
    assert_eq!(clickhouse.query(listing), "mounted");
    let filtered = "tables.orders.where = 'id > 3'";
    run(filtered, "copy --table orders").refused().says("leave them out").says("another name with `target`");
    copies("", "copy --table orders");
    copies(&format!("{filtered}\ntables.lake.target = 'orders'"), "copy --table lake");
}

#[test]
fn a_folder_or_a_table_that_cannot_be_read() {
    let clickhouse = ClickHouse::start();
    let table = clickhouse.user_files().join("lake/orders");
    write_iceberg_table(&table, 20, 1, 2);
    let at = |user, folder: &Path| reading(&clickhouse, user, folder.to_str().unwrap());
    let cli = at("default", &table);

    at("default", table.parent().unwrap()).run(COPY).refused().says("give the table's own folder");
    assert_eq!(hint(cli.run(&format!("{COPY} --route stream")).refused()), "leave out --route stream");
    cli.run("doctor").refused().says("`copy --iceberg --dry-run` shows whether a copy would work");
    cli.run(&format!("{COPY} --dry-run")).ok();
    assert_eq!(clickhouse.query("EXISTS orders"), "0");
    copies(&clickhouse, &table, &cli);

    clickhouse.query("CREATE DATABASE lake");
    clickhouse.query(&format!("CREATE TABLE lake.mounted ENGINE = IcebergLocal('{}')", table.display()));
    let (by_folder, by_name) = (at("loader", &table), reading(&clickhouse, "loader", "lake.mounted"));
    grant_loader(&clickhouse, &["SHOW TABLES ON lake.*"]);
    by_folder.run(&format!("{COPY} --dry-run")).refused();
    let file = format!("{} ON *.*", by_folder.run(COPY).hinted("the user needs the ", " grant"));
    let history = format!("SELECT ON {}", by_name.run(COPY).hinted("may read the table and ", "\n"));
    let mut grants = vec![file.as_str(), "SELECT ON lake.mounted", &history];
    grant_loader(&clickhouse, &grants);
    copies(&clickhouse, &table, &by_folder);

    let listing = by_name.run(COPY).says("shows no snapshot").hinted("GRANT ", " to the ClickHouse user");
    grants.push(&listing);
    grant_loader(&clickhouse, &grants);
    copies(&clickhouse, &table, &by_name);
}

#[test]
fn a_key_or_a_grant_for_s3() {
    let root = TempDir::new().unwrap();
    let table = root.path().join("lake/orders");
    write_iceberg_table(&table, 20, 1, 2);
    let s3 = S3::serve(root.path());
    let url = s3.url("lake/orders");
    // The server has a key of its own, and looks for no other.
    let own_key = format!(
        "<s3><use_environment_credentials>false</use_environment_credentials><lake><endpoint>{}</endpoint>
         <use_environment_credentials>false</use_environment_credentials>
         <access_key_id>{S3_ACCESS_KEY}</access_key_id><secret_access_key>{S3_SECRET}</secret_access_key></lake></s3>",
        s3.url("lake/")
    );
    let clickhouse = ClickHouse::builder().config_xml(own_key).start();
    let keyed = |user, key: &[&str]| {
        let variables = KEY_VARIABLES.iter().zip(key);
        variables.fold(reading(&clickhouse, user, &url), |cli, (name, value)| cli.env(name, *value))
    };
    let (names, key) = (KEY_VARIABLES.join(" and "), [S3_ACCESS_KEY, S3_SECRET]);

    let in_url = url.replace("://", &format!("://{}@", key.join(":")));
    assert_eq!(
        hint(reading(&clickhouse, "default", &in_url).run(COPY).refused()),
        format!("put the key in {names}")
    );
    keyed("default", &[S3_ACCESS_KEY, "Wombat-wrong-secret"]).run(COPY).refused().says(&names);
    keyed("default", &key[..1]).run(COPY).refused().says("set both, or neither");
    copies(&clickhouse, &table, &keyed("default", &key));
    copies(&clickhouse, &table, &keyed("default", &[]));

    grant_loader(&clickhouse, &[]);
    let sources = keyed("loader", &key).run(COPY).hinted("the user's ", " grant");
    grant_loader(&clickhouse, &[&format!("{sources} ON *.*")]);
    copies(&clickhouse, &table, &keyed("loader", &key));
}

/// An Iceberg source takes no `from`, so no hint may offer one.
#[test]
fn a_column_that_no_rule_casts() {
    let clickhouse = ClickHouse::start();
    let table = clickhouse.user_files().join("lake/orders");
    clickhouse.query(&format!(
        "CREATE TABLE written (id Int32, tags Array(Int32)) ENGINE = IcebergLocal('{}/')",
        table.display()
    ));
    clickhouse.query("INSERT INTO written SETTINGS allow_insert_into_iceberg = 1 VALUES (1, [2, 3])");
    let cli = || reading(&clickhouse, "default", table.to_str().unwrap());
    for (target, cause, rows) in [("", "does not know", "1"), ("tags String", "no rule casts", "1\t")] {
        if !target.is_empty() {
            clickhouse.query(&format!("CREATE OR REPLACE TABLE orders (id Int32, {target}) ORDER BY id"));
        }
        assert_eq!(hint(cli().run(COPY).refused().says(cause)), "add it to `ignore` in the config");
        cli().config("tables.orders.ignore = ['tags']").run(COPY).ok();
        assert_eq!(clickhouse.query("SELECT * FROM orders"), rows);
        clickhouse.query("DROP TABLE _clickferry_ledger");
    }
}
