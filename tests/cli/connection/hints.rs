//! The hints about settings, routes and tunnels do what they say.

use clickferry_sandbox::{Pair, READER_PASSWORD, Sandbox};

use super::copies;
use crate::safety::orders::{COPY_TENANT, Orders};
use crate::servers::OLDEST;
use crate::support::{CLICKHOUSE_URL, CLOSED_PORT, Cli, MYSQL_URL};

#[test]
fn a_password_with_reserved_characters_works_in_both_hinted_ways() {
    const PASSWORD: &str = "a@b#c/d?e%f";
    let orders = Orders::new();
    let user = format!("user_{}", orders.name());
    orders.mysql(&format!("CREATE USER {user} IDENTIFIED BY '{PASSWORD}'; GRANT SELECT ON * TO {user}"));
    let with = |password: &str| {
        let url =
            orders.mysql_url().replace(&format!("reader:{READER_PASSWORD}"), &format!("{user}{password}"));
        Cli::new(&orders).env(MYSQL_URL, url).secret(PASSWORD)
    };
    let refusal = with(&format!(":{PASSWORD}")).run(COPY_TENANT);
    refusal.refused().says("%40, %23, %2F, %3F, %25").says("CLICKFERRY_MYSQL_PASSWORD");
    copies(&orders, &with(":a%40b%23c%2Fd%3Fe%25f"));
    copies(&orders, &with("").env("CLICKFERRY_MYSQL_PASSWORD", PASSWORD));
}

#[test]
fn the_hints_about_routes_lead_to_a_copy() {
    let orders = Orders::new();
    let one_tunnel = Cli::one_tunnel(&orders);
    one_tunnel.run(&format!("{COPY_TENANT} --route stream")).refused().says("leave out --route stream");
    one_tunnel.run(&format!("{COPY_TENANT} --consistent")).refused().says("leave out --consistent");
    copies(&orders, &one_tunnel);

    orders.cli("server").flag("--consistent").run(COPY_TENANT).refused().says("use --route stream");
    copies(&orders, &orders.cli("stream").flag("--consistent"));

    let from = |route, address: &str| orders.cli(route).flag(format!("--mysql-from-clickhouse={address}"));
    let closed = format!("127.0.0.1:{CLOSED_PORT}");
    from("server", &closed)
        .run(COPY_TENANT)
        .refused()
        .says("--mysql-from-clickhouse HOST:PORT")
        .says("--route stream");
    from("server", "mysql://127.0.0.1").run(COPY_TENANT).refused().says("with no scheme");
    copies(&orders, &from("server", &orders.mysql_server().address()));
    copies(&orders, &from("stream", &closed));
}

#[test]
fn what_an_old_clickhouse_cannot_pass_on_works_over_a_direct_connection() {
    let pair = Pair::new(&Sandbox::shared().mysql, &OLDEST);
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    let (config, copy) = ("tables.t.where = 'id > 1'", "copy --create");
    Cli::one_tunnel(&pair).config(config).run(copy).refused().says("upgrade ClickHouse");
    let direct = Cli::new(&pair).config(config);
    direct.run(&format!("{copy} --route server")).refused().says("leave out --route server");
    direct.run(copy).ok();
    assert_eq!(pair.clickhouse("SELECT id FROM t"), "2");
}

#[test]
fn the_hints_about_missing_settings_lead_to_a_copy() {
    let orders = Orders::new();
    let bare = || Cli::new(&orders).without_env(CLICKHOUSE_URL);
    bare().run(COPY_TENANT).refused().says("--clickhouse").says("url under [clickhouse]");
    copies(&orders, &bare().flag(format!("--clickhouse={}", orders.clickhouse_url())));
    copies(&orders, &bare().config(&format!("[clickhouse]\nurl = '{}'", orders.clickhouse_url())));

    let cli = Cli::new(&orders);
    cli.run("verify --tenant 1").refused().says("--all");
    cli.run("verify --tenant 1 --all --format markdown").refused().says("--format json");
    assert_eq!(cli.run("verify --tenant 1 --all --format json").ok().json()["tables"][0]["table"], "orders");

    let work = Cli::new(&orders).config(&format!("clickhouse.work_database = 'work_{}'", orders.name()));
    let checked = work.run("doctor");
    let fix = checked.refused().stdout.lines().find_map(|line| Some(&line[line.find("CREATE DATABASE")?..]));
    orders.clickhouse(fix.unwrap());
    copies(&orders, &work);
    orders.clickhouse(&format!("DROP DATABASE work_{}", orders.name()));
}
