//! When MySQL turns a login away, the message has the true cause, and its hint works.

use clickferry_sandbox::{Mysql, READER_PASSWORD};
use mysql::prelude::Queryable;

use super::{copies, orders_on};
use crate::safety::gate::{Gate, Moment};
use crate::safety::orders::{COPY_TENANT, Orders, TENANT};
use crate::support::{CLOSED_PORT, Cli, MYSQL_URL, Outcome, ROUTES};

fn as_user(orders: &Orders, user: &str) -> Cli {
    Cli::new(orders).env(MYSQL_URL, orders.mysql_url().replace("reader:", &format!("{user}:")))
}

fn create(mysql: &Mysql, user: &str, method: &str, rest: &str) {
    mysql.execute(&format!(
        "CREATE USER {user} IDENTIFIED {method} BY '{READER_PASSWORD}' {rest};
         GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}"
    ));
}

/// The ALTER USER of a hint, with its blanks filled in.
fn hinted_change(refusal: &Outcome, user: &str) -> String {
    let rest = refusal.stderr.split_once("ALTER USER ...").unwrap_or_else(|| panic!("{refusal}")).1;
    format!("ALTER USER {user} {}", rest.replace("...", READER_PASSWORD))
}

#[test]
fn an_account_or_a_server_that_requires_tls_gets_it_on_loopback_too() {
    let mysql = Mysql::start();
    let orders = orders_on(&mysql);
    create(&mysql, "secure", "", "REQUIRE SSL");
    for route in ROUTES {
        let cli = as_user(&orders, "secure").flag("--route").flag(route);
        for _ in 0..2 {
            orders.mysql("UPDATE orders SET version = version + 1 WHERE id < 20");
            orders.refreshes(TENANT, || {
                cli.run("sync --table orders --tenant 1").ok();
            });
        }
    }
    let without_tls = |user| as_user(&orders, user).config("mysql.tls = false").run(COPY_TENANT);
    without_tls("secure").refused().says("requires TLS").says("tls = false");
    create(&mysql, "certified", "", "REQUIRE X509");
    as_user(&orders, "certified").run(COPY_TENANT).refused().says("client certificate");

    let mut root = mysql.connect(None);
    orders.change_source();
    orders.refreshes(TENANT, || {
        root.query_drop("SET GLOBAL require_secure_transport = ON").unwrap();
        without_tls("reader").refused().says("requires TLS").says("tls = false");
        orders.cli("stream").run(COPY_TENANT).ok();
        root.query_drop("SET GLOBAL require_secure_transport = OFF").unwrap();
    });
}

#[test]
fn an_account_that_cannot_log_in_is_told_why() {
    for version in ["8.4", "mariadb"] {
        let mysql = Mysql::builder().version(version).start();
        let orders = orders_on(&mysql);
        let mut accounts =
            vec![("aged", "", "PASSWORD EXPIRE", "expired"), ("shut", "", "ACCOUNT LOCK", "locked")];
        if version == "8.4" {
            accounts.push(("dated", "WITH sha256_password", "", "sha256_password"));
        }
        for (user, method, rest, cause) in accounts {
            create(&mysql, user, method, rest);
            let cli = as_user(&orders, user);
            let refusal = cli.run(COPY_TENANT);
            refusal.refused().says(cause).never_says("tunnel");
            if method.is_empty() {
                let url = orders.mysql_url_at(CLOSED_PORT).replace("reader:", &format!("{user}:"));
                Cli::one_tunnel(&orders)
                    .env(MYSQL_URL, url)
                    .run(COPY_TENANT)
                    .refused()
                    .says(cause)
                    .never_says("tunnel");
            }
            mysql.execute(&hinted_change(&refusal, user));
            copies(&orders, &cli);
        }

        create(&mysql, "rationed", "", "WITH MAX_USER_CONNECTIONS 1");
        let url = orders.mysql_url().replace("reader:", "rationed:") + "?prefer_socket=false";
        let _only_connection = mysql::Conn::new(url.as_str()).unwrap();
        as_user(&orders, "rationed")
            .run(COPY_TENANT)
            .refused()
            .says("max_user_connections")
            .never_says("tunnel");

        mysql.execute("SET GLOBAL init_connect = 'CALL missing.hook()'");
        Cli::new(&orders).run(COPY_TENANT).refused().says("init_connect");
    }
}

#[test]
fn a_host_that_may_not_connect_is_told_so() {
    let mysql = Mysql::start();
    let orders = orders_on(&mysql);
    let mut root = mysql.connect(None);
    orders.refreshes(TENANT, || {
        root.query_drop("UPDATE mysql.user SET Host = '192.0.2.1'; FLUSH PRIVILEGES").unwrap();
        let refusal = Cli::new(&orders).run(COPY_TENANT);
        refusal.refused().says("not allowed to connect").says("CREATE USER").never_says("tunnel");
        root.query_drop(format!(
            "UPDATE mysql.user SET Host = 'localhost' WHERE User <> 'reader'; FLUSH PRIVILEGES;
             CREATE USER reader@localhost IDENTIFIED BY '{READER_PASSWORD}'; GRANT SELECT ON *.* TO reader@localhost"
        ))
        .unwrap();
        Cli::new(&orders).run(COPY_TENANT).ok();
    });
}

#[test]
fn mariadb_s_ed25519_logs_in() {
    let mysql = Mysql::builder().version("mariadb").start();
    let orders = orders_on(&mysql);
    mysql.execute(&format!(
        "INSTALL SONAME 'auth_ed25519'; ALTER USER reader IDENTIFIED VIA ed25519 USING PASSWORD('{READER_PASSWORD}')"
    ));
    copies(&orders, &Cli::new(&orders));

    // The driver spoils one such login in 256, so a refused one is tried once more.
    let set = |password: &str| {
        mysql.execute(&format!("ALTER USER reader IDENTIFIED VIA ed25519 USING PASSWORD('{password}')"))
    };
    let gate = Gate::start(mysql.port());
    let cli =
        Cli::new(&orders).env(MYSQL_URL, format!("{}?ssl-mode=DISABLED", orders.mysql_url_at(gate.port())));
    set("another");
    gate.stop_later(Moment::Before, "reader\0", 1);
    let run = gate.caught(cli.spawn("verify --table orders --tenant 1"));
    set(READER_PASSWORD);
    gate.release();
    run.wait().ok();
}
