//! MySQL at a private address. The address exists only in a network namespace that each run makes
//! for itself, and leads through a Unix socket to the sandbox's server on loopback.
#![cfg(target_os = "linux")]

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use clickferry_sandbox::Mysql;

use super::orders_on;
use crate::safety::orders::{COPY_TENANT, Orders, TENANT};
use crate::safety::tls::Identity;
use crate::support::{CLICKHOUSE_URL, Cli, MYSQL_URL, Outcome};

const PRIVATE: &str = "10.11.12.13";
/// Every statement that reads the table holds this.
const TELLTALE: &[u8] = b"`orders`";

/// Passes bytes on, and notes whether the telltale is among them.
struct Tap(TcpStream, Arc<AtomicBool>);

impl io::Write for Tap {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.fetch_or(bytes.windows(TELLTALE.len()).any(|window| window == TELLTALE), Ordering::Relaxed);
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Leads a Unix socket to a loopback port. The result turns true once the telltale passes in clear.
fn relay(socket: &Path, port: u16) -> Arc<AtomicBool> {
    let (listener, seen) = (UnixListener::bind(socket).unwrap(), Arc::new(AtomicBool::new(false)));
    let result = Arc::clone(&seen);
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            server.set_nodelay(true).unwrap();
            let (mut from, mut tap) =
                (client.try_clone().unwrap(), Tap(server.try_clone().unwrap(), Arc::clone(&seen)));
            thread::spawn(move || (io::copy(&mut from, &mut tap), tap.0.shutdown(Shutdown::Write)));
            thread::spawn(move || (io::copy(&mut server, &mut client), client.shutdown(Shutdown::Write)));
        }
    });
    result
}

/// Copies the tenant from the private address, and tells whether the link to MySQL could be read.
/// ClickHouse is outside the namespace, and so is always given MySQL's loopback address.
fn copy(orders: &Orders, flags: &str) -> (Outcome, bool) {
    let cli = Cli::unconfigured()
        .env(MYSQL_URL, orders.mysql_url_at(3306).replace("127.0.0.1", PRIVATE))
        .env(CLICKHOUSE_URL, orders.clickhouse_url_at(8123))
        .env("CLICKFERRY_MYSQL_FROM_CLICKHOUSE", orders.mysql_server().address())
        .file("relay.py", include_str!("private_relay.py"));
    let in_clear = relay(&cli.path("mysql"), orders.mysql_server().port());
    relay(&cli.path("clickhouse"), orders.clickhouse_server().port());
    let line = format!(
        "PATH=$PATH:/usr/sbin:/sbin unshare --user --map-root-user --net sh -c 'ip link set lo up && ip address add {PRIVATE} dev lo && \
         python3 relay.py {PRIVATE}:3306=mysql 127.0.0.1:8123=clickhouse -- clickferry {COPY_TENANT} {flags}'"
    );
    let mut outcome = None;
    orders.change_source();
    orders.refreshes(TENANT, || {
        outcome.insert(cli.shell(&line).wait()).ok();
    });
    (outcome.unwrap(), in_clear.load(Ordering::Relaxed))
}

#[test]
fn rows_are_encrypted_whenever_mysql_offers_it() {
    let files = Cli::unconfigured();
    let mariadb = Identity::new("elsewhere.invalid").served_by(Mysql::builder().version("mariadb"), &files);
    for mysql in [Mysql::builder(), mariadb] {
        let orders = orders_on(&mysql.start());
        for (flags, route) in [("--route stream", "stream route"), ("", "server route")] {
            let (copied, in_clear) = copy(&orders, flags);
            copied.says(route);
            assert!(!in_clear, "{copied}");
        }
    }
}

#[test]
fn a_server_that_offers_no_tls_is_read_without() {
    let orders = orders_on(&Mysql::builder().version("mariadb").arg("--skip-ssl").start());
    assert!(copy(&orders, "--route stream").1);
}

#[test]
fn a_server_whose_tls_is_too_old_is_read_without_and_a_note_says_so() {
    let generated = Mysql::start();
    let folder = generated.value("SELECT @@datadir");
    // MySQL 5.7 reads only RSA keys, and only in their older format.
    let convert = format!("cd {folder} && openssl rsa -traditional -in server-key.pem -out old-key.pem");
    Cli::unconfigured()
        .shell(&format!("PATH=$PATH:{}/bin; {convert}", generated.value("SELECT @@basedir")))
        .wait()
        .ok();
    let old = (Mysql::builder().version("5.7").arg("--tls-version=TLSv1.1"))
        .arg(format!("--ssl-cert={folder}server-cert.pem"))
        .arg(format!("--ssl-key={folder}old-key.pem"))
        .start();
    assert_eq!(old.value("SELECT @@have_ssl"), "YES", "{}", old.log());
    let (copied, in_clear) = copy(&orders_on(&old), "--route stream");
    copied.says("not encrypted");
    assert!(in_clear);
}
