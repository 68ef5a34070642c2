//! Hints about what the ClickHouse user may see and do.

use clickferry_sandbox::{ClickHouse, Pair, Sandbox};

use super::{define_loader, fixes, grant_loader, hint, phrase};
use crate::safety::orders::{COPY_TENANT, Orders, SHARED_PARTS, TENANT};
use crate::support::{CLICKHOUSE_URL, Cli};

fn orders_on(clickhouse: &ClickHouse) -> (Orders, Cli) {
    let orders = Orders::with_target(Pair::new(&Sandbox::shared().mysql, clickhouse), SHARED_PARTS);
    let cli = Cli::new(&orders).env(CLICKHOUSE_URL, orders.clickhouse_url().replace("default@", "loader@"));
    (orders, cli)
}

#[track_caller]
fn copies(orders: &Orders, cli: &Cli, flags: &str) -> String {
    let mut printed = String::new();
    orders.change_source();
    orders.refreshes(TENANT, || printed = cli.run(&format!("{COPY_TENANT} {flags}")).ok().to_string());
    printed
}

#[test]
fn a_row_policy_that_hides_rows_from_the_loader() {
    let clickhouse = ClickHouse::start();
    let (orders, cli) = orders_on(&clickhouse);
    let (cli, database) = (cli.config("clickhouse.work_database = 'default'"), orders.name());
    let filter = |condition: &str| {
        let table = format!("<orders><filter>{condition}</filter></orders>");
        define_loader(
            &clickhouse,
            &format!("<databases><{database}>{table}</{database}><default/></databases>"),
        );
    };
    filter("org_id = 2");
    let refusal = cli.run(COPY_TENANT);
    let statement = hint(refusal.refused().says("a row policy hides rows")).replace("<this user>", "loader");
    if let Err(error) = clickhouse.try_query("default", &statement) {
        // The embedded server reads the statement, and has nowhere to keep it. XML can say the same.
        let policy = format!("{database}.orders` because there is no writeable access storage");
        assert!(error.contains(&policy), "{statement}: {error}");
        filter(&refusal.hinted("USING ", " TO "));
    }
    copies(&orders, &cli, "");
}

#[test]
fn a_read_only_user_can_look_and_another_can_copy() {
    let user = |name: &str, value: u8| {
        format!(
            "<profiles><{name}><readonly>{value}</readonly></{name}></profiles>
             <users><{name}><password/><profile>{name}</profile></{name}></users>"
        )
    };
    let clickhouse = ClickHouse::builder().users_xml(user("loader", 1)).users_xml(user("writer", 0)).start();
    let (orders, cli) = orders_on(&clickhouse);
    orders.keeps(|| {
        let refusal = cli.run(COPY_TENANT);
        refusal.refused().says("has readonly = 0; `diff`, `verify` and `--dry-run` work with this one");
        only_looks(&cli);
    });
    copies(&orders, &cli.env(CLICKHOUSE_URL, orders.clickhouse_url().replace("default@", "writer@")), "");
}

#[test]
fn a_proxy_that_hides_statements_is_good_for_looking() {
    let (orders, _) = orders_on(&ClickHouse::builder().version("24.8").bare_front().start());
    let cli = Cli::new(&orders);
    orders.keeps(|| {
        cli.run(COPY_TENANT).refused().says("`diff`, `verify` and `--dry-run` work through this one");
        only_looks(&cli);
    });
}

/// The tables agree in their counts, and differ in their versions and in the type of a column.
fn only_looks(cli: &Cli) {
    cli.run("diff --table orders").exits(1).says("Date does not hold every date");
    cli.run("verify --table orders --tenant 1").ok();
    cli.run("verify --table orders --tenant 1 --checksum").exits(1).says("differs in version");
    cli.run(&format!("{COPY_TENANT} --dry-run")).ok().says("INSERT INTO");
}

#[test]
fn doctor_s_grants_open_the_server_route_and_the_swap() {
    let clickhouse = ClickHouse::start();
    let (orders, cli) = orders_on(&clickhouse);
    let mut grants = vec![format!("ALL ON {}.*", orders.name())];
    let mut add = |fixes: Vec<String>| {
        let printed = fixes.iter().filter(|fix| fix.contains("GRANT ") && fix.contains(" TO loader"));
        grants.extend(printed.map(|fix| phrase(fix, "GRANT ")[6..].replace(" TO loader", "")));
        grant_loader(&clickhouse, &grants.iter().map(String::as_str).collect::<Vec<_>>());
    };
    add(Vec::new());

    let refusal = cli.run(&format!("{COPY_TENANT} --route server"));
    let hint = hint(refusal.refused().says("does not let `loader` read MySQL"));
    assert!(hint.contains("`clickferry doctor` prints the GRANT"), "{refusal}");
    let printed = copies(&orders, &cli, phrase(hint, "--route"));
    assert!(printed.contains("a grant that the swap needs (`clickferry doctor` prints it)"), "{printed}");

    let table = "--table orders --tenant 1";
    add([fixes(&cli, table, "server route"), fixes(&cli, table, "grants")].concat());
    let uuid = || {
        orders.clickhouse(
            "SELECT uuid FROM system.tables WHERE database = currentDatabase() AND name = 'orders'",
        )
    };
    let before = uuid();
    copies(&orders, &cli, "--route server");
    assert_ne!(uuid(), before, "the table was not swapped");
}
