//! URLs as other tools write them.

use std::fs;

use clickferry_sandbox::{Mysql, READER_PASSWORD};

use super::{copies, orders_on};
use crate::safety::orders::{COPY_TENANT, Orders};
use crate::safety::tls::Identity;
use crate::support::{CLICKHOUSE_URL, CLOSED_PORT, Cli, MYSQL_URL};

#[test]
fn the_urls_of_other_tools_are_read_as_meant() {
    let orders = Orders::new();
    let (name, mysql) = (orders.name(), orders.mysql_server().address());
    let clickhouse = format!("127.0.0.1:{}", orders.clickhouse_server().port());
    let login = format!("reader:{READER_PASSWORD}@{mysql}");
    for (source, target) in [
        (
            format!("mysql+pymysql://{login}/{name}?charset=utf8mb4"),
            format!("clickhouse://default@{clickhouse}/{name}"),
        ),
        (
            format!("mysql2://{login}/{name}?encoding=utf8&pool=5"),
            format!("clickhouse+http://default:@{clickhouse}/{name}"),
        ),
        (
            format!("mariadb+mariadbconnector://{login}?database={name}"),
            format!("http://{clickhouse}/?database={name}&user=default"),
        ),
        (
            format!(
                "jdbc:mysql://{mysql}/{name}?user=reader&password={READER_PASSWORD}&useSSL=false&serverTimezone=UTC"
            ),
            format!("jdbc:clickhouse://{clickhouse}/{name}?ssl=false&socket_timeout=300000"),
        ),
        (
            format!("jdbc:mariadb://{login}/{name}?sslMode=trust"),
            format!("jdbc:ch:http://{clickhouse}/{name}"),
        ),
    ] {
        let cli = Cli::unconfigured().env(MYSQL_URL, source).env(CLICKHOUSE_URL, target);
        copies(&orders, &cli);
        cli.run("init").ok();
        let written = fs::read_to_string(cli.path("clickferry.toml")).unwrap();
        assert!(!written.contains(READER_PASSWORD), "{written}");
        copies(
            &orders,
            &Cli::unconfigured().config(&written).env("CLICKFERRY_MYSQL_PASSWORD", READER_PASSWORD),
        );
    }
}

#[test]
fn clickhouse_s_ways_to_ask_for_tls_get_verified_https() {
    let (orders, identity) = (Orders::new(), Identity::new("127.0.0.1"));
    let place = format!("127.0.0.1:{}/{}", identity.front(orders.clickhouse_server().port()), orders.name());
    let cli = |url: String| Cli::new(&orders).env(CLICKHOUSE_URL, url).file("ca.pem", &identity.authority);
    let untrusted = cli(format!("clickhouses://{place}"));
    untrusted.run(COPY_TENANT).refused().says("--clickhouse-ca");
    copies(&orders, &untrusted.flag("--clickhouse-ca=ca.pem"));
    copies(&orders, &cli(format!("clickhouse://{place}?secure=true&ca_cert=ca.pem")));
    cli(format!("https://{place}?skip_verify=true")).run(COPY_TENANT).refused().says("--clickhouse-ca");
}

#[test]
fn what_cannot_be_read_as_meant_is_named() {
    let orders = Orders::new();
    let mysql = orders.mysql_url();
    orders.keeps(|| {
        for (variable, url, cause) in [
            (MYSQL_URL, format!("{mysql}?charset=latin1"), "`charset`"),
            (MYSQL_URL, format!("{mysql}?ssl-mode={READER_PASSWORD}"), "VERIFY_IDENTITY"),
            (MYSQL_URL, format!("{mysql}?pasword={READER_PASSWORD}"), "`pasword`"),
            (CLICKHOUSE_URL, "clickhouse://default@127.0.0.1:9000/default".into(), "8123"),
            (CLICKHOUSE_URL, "clickhouses://default@127.0.0.1:9440/default".into(), "8443"),
        ] {
            Cli::new(&orders).env(variable, url).run(COPY_TENANT).refused().says(cause);
        }
    });
}

/// How many of the reader's logins during the action were in clear, and how many encrypted.
fn logins(mysql: &Mysql, action: impl FnOnce()) -> (String, String) {
    mysql.execute("TRUNCATE mysql.general_log; SET GLOBAL log_output = 'TABLE', GLOBAL general_log = ON");
    action();
    let count = |link| {
        mysql.value(&format!(
            "SELECT COUNT(*) FROM mysql.general_log WHERE command_type = 'Connect' AND argument LIKE 'reader@%{link}'"
        ))
    };
    (count("TCP/IP"), count("SSL/TLS"))
}

#[test]
fn each_ssl_mode_is_honoured_and_init_keeps_it() {
    // This server has the certificate that MySQL generates, which names no host.
    let mysql = Mysql::start();
    let orders = orders_on(&mysql);
    let authority = fs::read_to_string(mysql.value("SELECT CONCAT(@@datadir, 'ca.pem')")).unwrap();
    let stranger = Identity::new("127.0.0.1").authority;
    let cli = |options: &str| {
        let url = format!("{}?{options}", orders.mysql_url());
        orders.cli("stream").env(MYSQL_URL, url).file("ca.pem", &authority).file("other.pem", &stranger)
    };
    for (options, is_encrypted) in [
        ("ssl-mode=DISABLED", false),
        ("ssl_mode=preferred", true),
        ("ssl-mode=REQUIRED", true),
        ("sslMode=VERIFY_CA&ssl-ca=ca.pem", true),
    ] {
        let given = cli(options);
        given.run("init").ok();
        let written = fs::read_to_string(given.path("clickferry.toml")).unwrap();
        let configured = orders
            .cli("stream")
            .without_env(MYSQL_URL)
            .config(&written)
            .env("CLICKFERRY_MYSQL_PASSWORD", READER_PASSWORD);
        for cli in [&given, &configured] {
            let (clear, encrypted) = logins(&mysql, || copies(&orders, cli));
            assert_eq!((clear == "0", encrypted != "0"), (is_encrypted, is_encrypted), "{options}");
        }
    }
    for options in [
        "ssl-mode=VERIFY_IDENTITY&ssl-ca=ca.pem",
        "ssl-mode=VERIFY_CA&ssl-ca=other.pem",
        "ssl-mode=VERIFY_CA",
        "ssl=true",
    ] {
        cli(options)
            .run(COPY_TENANT)
            .refused()
            .says("certificate")
            .says("--mysql-ca")
            .says("?ssl-mode=VERIFY_CA");
    }
    copies(&orders, &cli("ssl-mode=VERIFY_CA").flag("--mysql-ca=ca.pem"));
    cli("ssl-mode=REQUIRED").config("mysql.tls = true").run(COPY_TENANT).refused().says("certificate");

    // TLS that is required rules out ClickHouse's own link, unless the settings vouch for it.
    let required = Cli::new(&orders).env(MYSQL_URL, format!("{}?ssl-mode=REQUIRED", orders.mysql_url()));
    required.run(COPY_TENANT).ok().says("stream route");
    required.run(&format!("{COPY_TENANT} --route server")).refused().says("--mysql-from-clickhouse");
    required
        .run(&format!("{COPY_TENANT} --mysql-from-clickhouse {}", mysql.address()))
        .ok()
        .says("server route");
}

#[test]
fn a_server_without_tls_is_refused_where_tls_is_required() {
    let orders = orders_on(&Mysql::builder().version("mariadb").arg("--skip-ssl").start());
    let cli =
        |mode: &str| Cli::new(&orders).env(MYSQL_URL, format!("{}?ssl-mode={mode}", orders.mysql_url()));
    orders.keeps(|| {
        cli("REQUIRED").run(COPY_TENANT).refused().says("no TLS").says("ssl-mode=PREFERRED");
    });
    copies(&orders, &cli("PREFERRED"));
}

#[test]
fn the_database_may_be_in_any_letter_case_where_mysql_allows_that() {
    let orders = orders_on(&Mysql::builder().version("mariadb").arg("--lower-case-table-names=1").start());
    let shouted = |url: String| url.replace(orders.name(), &orders.name().to_uppercase());
    let one_tunnel = Cli::one_tunnel(&orders).env(MYSQL_URL, shouted(orders.mysql_url_at(CLOSED_PORT)));
    for cli in [Cli::new(&orders).env(MYSQL_URL, shouted(orders.mysql_url())), one_tunnel] {
        copies(&orders, &cli);
        cli.run(COPY_TENANT).ok().says(&format!("{} (MySQL)", orders.name()));
    }
}
