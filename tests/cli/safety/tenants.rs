//! A tenant is text, compared bytewise, wherever it goes: load, delete, lock, ledger and repair.

use clickferry_sandbox::Pair;

use super::gate::{Gate, Moment};
use super::orders::on_both_routes;
use crate::support::{CLICKHOUSE_URL, Cli, assert_no_staging, database};

const TENANTS: [&str; 12] = [
    "42",
    "42abc",
    "042",
    "o'brien",
    "back\\slash\\",
    "what?",
    "{p}",
    "{p:String}",
    "a\tb\nc",
    "*/ -- %_",
    "Zoë 🚢",
    "' OR ''='",
];

/// One row per tenant: version 2 in MySQL, and version 1 in ClickHouse.
fn notes(tenants: &[&str], collation: &str, partitioning: &str) -> Pair {
    let pair = database();
    pair.mysql(&format!(
        "CREATE TABLE notes (id INT PRIMARY KEY, org_id VARCHAR(40) COLLATE {collation} NOT NULL,
           version INT NOT NULL, KEY (org_id))"
    ));
    pair.clickhouse(&format!(
        "CREATE TABLE notes (id Int32, org_id String, version Int32)
         ENGINE = MergeTree {partitioning} ORDER BY id"
    ));
    let rows = |version| {
        let rows = tenants.iter().enumerate();
        let rows = rows.map(|(id, tenant)| format!("({id}, x'{}', {version})", hex::encode(tenant)));
        format!("INSERT INTO notes VALUES {}", rows.collect::<Vec<_>>().join(", "))
    };
    pair.mysql(&rows(2));
    pair.clickhouse(&rows(1));
    pair
}

fn versions(pair: &Pair) -> String {
    pair.clickhouse("SELECT version FROM notes ORDER BY id").replace('\n', "")
}

#[test]
fn each_tenant_replaces_its_own_row_and_no_other() {
    on_both_routes(|route| {
        let partitioning = if route == "server" { "" } else { "PARTITION BY org_id" };
        let pair = notes(&TENANTS, "utf8mb4_bin", partitioning);
        let cli = Cli::new(&pair).flag("--route").flag(route);
        for (index, tenant) in TENANTS.iter().enumerate() {
            cli.run_args(&["copy", "--table", "notes", "--tenant", tenant]).ok();
            let expected = "2".repeat(index + 1) + &"1".repeat(TENANTS.len() - index - 1);
            assert_eq!(versions(&pair), expected, "after {tenant:?}");
        }
        assert_no_staging(&pair);
    });
}

#[test]
fn an_awkward_tenant_is_locked_and_repaired_like_any_other() {
    let tenant = "o'b\\n?{p}\t*/\"";
    let pair = notes(&[tenant, "o"], "utf8mb4_bin", "");
    let gate = Gate::start(pair.clickhouse_server().port());
    let cli = Cli::new(&pair).env(CLICKHOUSE_URL, pair.clickhouse_url_at(gate.port()));
    let copy = ["copy", "--table", "notes", "--tenant", tenant];
    gate.stop(Moment::Before, "EXCHANGE TABLES");
    let holder = gate.caught(cli.spawn_args(&copy));
    cli.run_args(&copy).refused().says(&holder.pid().to_string());
    drop(holder);
    gate.cut();
    cli.run_args(&copy).ok();
    assert_eq!(versions(&pair), "21");
    assert_no_staging(&pair);
}

#[test]
fn spellings_that_only_mysql_takes_for_one_tenant_are_refused_and_listed() {
    on_both_routes(|route| {
        let pair = notes(&["acme", "ACME", "other"], "utf8mb4_general_ci", "");
        let cli = Cli::new(&pair).flag("--route").flag(route);
        cli.run("copy --table notes --tenant acme").refused().says("ACME");
        cli.run("copy --table notes --tenant other").ok();
        assert_eq!(versions(&pair), "112");
    });
}

#[test]
fn a_tenant_that_the_columns_character_set_lacks_is_refused_by_name() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY, org_id VARCHAR(9) CHARACTER SET latin1)");
    for cli in [Cli::new(&pair), Cli::one_tunnel(&pair)] {
        cli.run("copy --table t --create --tenant 日本").refused().says("whose character set is latin1");
    }
}
