//! `doctor`

use clickferry_sandbox::{ClickHouse, Pair, Sandbox};
use serde_json::Value;

use crate::support::{CLICKHOUSE_URL, CLOSED_PORT, Cli, MYSQL_URL, clickhouse_tables, database};

fn seed(pair: &Pair) {
    pair.mysql(
        "CREATE TABLE patient (id INT PRIMARY KEY, org_id INT); INSERT INTO patient VALUES (1, 42), (2, 7)",
    );
    pair.clickhouse("CREATE TABLE patient (id Int32, org_id Nullable(Int32)) ORDER BY id");
}

fn check<'a>(document: &'a Value, name: &str) -> &'a Value {
    let found = document["checks"].as_array().unwrap().iter().find(|check| check["check"] == name);
    found.unwrap_or_else(|| panic!("no check of {name} in {document:#}"))
}

fn grants(document: &Value) -> Vec<&str> {
    let fixes =
        document["checks"].as_array().unwrap().iter().flat_map(|check| check["fixes"].as_array().unwrap());
    fixes.filter_map(|fix| Some(fix.as_str()?.split_once("GRANT ")?.1.trim_end_matches(';'))).collect()
}

#[test]
fn a_sound_setup_passes_and_nothing_is_written() {
    let pair = database();
    let cli = Cli::new(&pair);
    cli.run("doctor").ok();
    seed(&pair);
    let report = cli.run("doctor --table patient --tenant 42 --format json").ok().json();
    let index = check(&report, "tenant index");
    assert_eq!([&index["result"], &index["table"], &index["column"]], ["warning", "patient", "org_id"]);
    pair.mysql(index["fixes"][0].as_str().unwrap());
    let report = cli.run("doctor --table patient --tenant 42 --format json").ok().json();
    for name in
        ["clickhouse", "grants", "mysql", "binlog", "server route", "stream route", "tenant index", "plan"]
    {
        assert_eq!(check(&report, name)["result"], "ok", "{report:#}");
    }
    Cli::one_tunnel(&pair).run("doctor --table patient").ok().says("through ClickHouse");
    Cli::one_tunnel(&pair).run("doctor --route stream").refused().says("stream route");
    assert_eq!(clickhouse_tables(&pair), ["patient"]);
}

#[test]
fn it_goes_on_after_a_failed_check() {
    let pair = database();
    seed(&pair);
    let result = |cli: Cli, names: [&str; 2]| {
        let report = cli.run("doctor --format json").refused().json();
        names.map(|name| check(&report, name)["result"].clone())
    };
    let (no_mysql, no_clickhouse) = (pair.mysql_url_at(CLOSED_PORT), pair.clickhouse_url_at(CLOSED_PORT));
    let cli = || Cli::new(&pair);
    assert_eq!(result(cli().env(MYSQL_URL, &no_mysql), ["mysql", "grants"]), ["failed", "ok"]);
    assert_eq!(result(cli().without_env(MYSQL_URL), ["mysql", "grants"]), ["failed", "ok"]);
    assert_eq!(result(cli().env(CLICKHOUSE_URL, &no_clickhouse), ["clickhouse", "mysql"]), ["failed", "ok"]);
    let neither = cli().env(MYSQL_URL, no_mysql).env(CLICKHOUSE_URL, no_clickhouse);
    assert_eq!(result(neither, ["clickhouse", "mysql"]), ["failed", "failed"]);

    cli().run("doctor --table patinet").refused().says("did you mean `patient`");
    cli().run("doctor --table patient --tenant-column orgid").refused().says("did you mean `org_id`");
    cli().config("[clickhouse]\nwork_database = 'absent'").run("doctor").refused().says("CREATE DATABASE");
    let astray = "--mysql-from-clickhouse 127.0.0.1:1";
    cli().run(&format!("doctor {astray}")).ok().says("ClickHouse cannot reach MySQL");
    cli().run(&format!("doctor {astray} --route server")).refused();
}

#[test]
fn it_agrees_with_copy_on_refusals() {
    let pair = database();
    seed(&pair);
    pair.clickhouse("INSERT INTO patient SELECT 100 + number, 42 FROM numbers(90)");
    let cli = Cli::new(&pair);
    for command in ["doctor", "copy"] {
        cli.run(&format!("{command} --table patient --tenant 42")).refused().says("--allow-shrink");
        cli.run(&format!("{command} --table patient --tenant 7")).ok();
    }
    cli.run("doctor --table patient").ok().says("--replace");
}

#[test]
fn the_printed_grants_are_the_documented_ones_and_make_a_copy_work() {
    const LOOK: &str = "SHOW DATABASES ON clinic.*";
    let start = |grants: &[&str]| ClickHouse::builder().user("loader", "", grants).start();
    let mysql = &Sandbox::shared().mysql;
    mysql.execute("CREATE USER novice IDENTIFIED BY 'first-day'");
    let cli = |pair: &Pair| {
        Cli::unconfigured()
            .secret("first-day")
            .env(MYSQL_URL, format!("mysql://novice:first-day@{}/clinic", mysql.address()))
            .env(CLICKHOUSE_URL, pair.clickhouse_url().replace("default@", "loader@"))
    };
    let doctor = "doctor --table patient --tenant 42 --format json";

    let pair = Pair::named(mysql, &start(&[LOOK]), "clinic");
    seed(&pair);
    let is_for_mysql = |grant: &&str| grant.contains("novice");
    let mut needed = Vec::new();
    // What the MySQL user lacks beyond SELECT shows once it can connect.
    for _ in 0..2 {
        let report = cli(&pair).run(doctor).refused().json();
        let (in_mysql, in_clickhouse): (Vec<_>, Vec<_>) = grants(&report).into_iter().partition(is_for_mysql);
        assert!(!in_mysql.is_empty(), "{report:#}");
        in_mysql.iter().for_each(|grant| mysql.execute(&format!("GRANT {grant}")));
        needed = in_clickhouse.iter().map(|grant| grant.replace(" TO loader", "")).collect();
    }
    drop(pair);
    needed.retain(|grant| !grant.ends_with("clinic.patient"));
    let documented =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/security.md")).unwrap();
    for grant in &needed {
        let line = format!("GRANT {} TO loader;", grant.replace("clinic", "app"));
        assert!(documented.contains(&line), "docs/security.md lacks {line}");
    }

    let pair = Pair::named(mysql, &start(&needed.iter().map(String::as_str).collect::<Vec<_>>()), "clinic");
    seed(&pair);
    assert_eq!(grants(&cli(&pair).run(doctor).ok().json()), [""; 0]);
    for scope in ["--tenant 42 --route server", "--route stream"] {
        cli(&pair).run(&format!("copy --table patient {scope}")).ok();
    }
}
