//! The hints about settings, routes and tunnels do what they say.

use clickferry_sandbox::{Mysql, MysqlBuilder, Pair, READER, READER_PASSWORD, Sandbox};
use mysql::prelude::Queryable;

use super::{copies, orders_on};
use crate::safety::orders::{COPY_TENANT, Orders, TENANT};
use crate::safety::tls::Identity;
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

/// The sandbox's ports are not the usual ones, so its own stand in for those of the hint.
#[test]
fn a_native_port_gives_way_to_the_hinted_url() {
    let (orders, identity) = (Orders::new(), Identity::new("127.0.0.1"));
    let (server, name) = (orders.clickhouse_server(), orders.name());
    let at = |url: &str| Cli::new(&orders).env(CLICKHOUSE_URL, url).file("ca.pem", &identity.authority);
    for (native, usual, ours) in [(9000, 8123, server.port()), (9440, 8443, identity.front(server.port()))] {
        let refusal = at(&format!("clickhouse://default@127.0.0.1:{native}/{name}")).run(COPY_TENANT);
        let url = (refusal.hinted(&format!("usually {usual}: "), "\n"))
            .replace("USER:PASSWORD", "default:")
            .replace(&format!("HOST:{usual}"), &format!("127.0.0.1:{ours}"))
            .replace("DATABASE", name);
        copies(&orders, &if native == 9440 { at(&url).flag("--clickhouse-ca=ca.pem") } else { at(&url) });
    }
    at(&orders.clickhouse_url_at(server.tcp_port())).run(COPY_TENANT).refused().says("the HTTP port");
}

#[test]
fn a_server_whose_tls_is_too_old_is_reached_in_clear_or_after_it_offers_1_2() {
    let new = orders_on(&Mysql::builder().version("8.4").arg("--tls-version=TLSv1.2").start());
    // This build has no newer TLS than 1.1. It takes the certificate that 8.4 made, with the key in an older form.
    let data = new.mysql_value("SELECT @@datadir");
    let convert = format!("openssl rsa -traditional -in {data}server-key.pem -out {data}old-key.pem");
    Cli::unconfigured().shell(&convert).wait().ok();
    let files = [("ca", "ca"), ("cert", "server-cert"), ("key", "old-key")]
        .map(|(option, name)| format!("--ssl-{option}={data}{name}.pem"));
    let old = orders_on(&files.into_iter().fold(Mysql::builder().version("5.7"), MysqlBuilder::arg).start());
    assert_eq!(old.mysql_value("SELECT @@have_ssl"), "YES", "{}", old.mysql_server().log());
    let cli = |orders: &Orders, options: &str| {
        orders.cli("stream").env(MYSQL_URL, format!("{}{options}", orders.mysql_url()))
    };
    let only_by_tls = |orders: &Orders, action: &dyn Fn()| {
        let mut root = orders.mysql_connection();
        root.query_drop("SET GLOBAL require_secure_transport = ON").unwrap();
        action();
        root.query_drop("SET GLOBAL require_secure_transport = OFF").unwrap();
    };

    let refusal = cli(&old, "?ssl-mode=REQUIRED").run(COPY_TENANT);
    let option = refusal.says("offer TLS 1.2").hinted("in clear with ", " in the URL");
    copies(&old, &cli(&old, &format!("?{option}")));
    only_by_tls(&old, &|| {
        cli(&old, "").run(COPY_TENANT).refused().says("requires TLS").says("offer TLS 1.2");
    });

    for options in ["?ssl-mode=REQUIRED", ""] {
        new.change_source();
        new.refreshes(TENANT, || {
            only_by_tls(&new, &|| {
                cli(&new, options).run(COPY_TENANT).ok();
            });
        });
    }
}

#[test]
fn an_init_connect_that_fails_or_harms_is_mended_as_hinted() {
    let mysql = Mysql::start();
    let orders = orders_on(&mysql);
    let clis = [Cli::new(&orders), Cli::one_tunnel(&orders)];
    mysql.execute("CREATE DATABASE hooks; CREATE PROCEDURE hooks.run() DO 1");
    for (statement, fix) in [
        ("CALL hooks.run()", format!("GRANT EXECUTE ON hooks.* TO {READER}")),
        ("CALL hooks.rnu()", "SET GLOBAL init_connect = 'CALL hooks.run()'".into()),
    ] {
        mysql.execute(&format!("SET GLOBAL init_connect = '{statement}'"));
        for cli in &clis {
            cli.run(COPY_TENANT)
                .refused()
                .says("correct MySQL's init_connect, or grant this user what it needs");
        }
        mysql.execute(&fix);
        clis.iter().for_each(|cli| copies(&orders, cli));
    }

    mysql.execute("SET GLOBAL init_connect = 'SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED'");
    clis[1].run(COPY_TENANT).refused().says("use --route stream").says("init_connect");
    copies(&orders, &orders.cli("stream"));
    mysql.execute("SET GLOBAL init_connect = ''");
    copies(&orders, &clis[1]);
}
