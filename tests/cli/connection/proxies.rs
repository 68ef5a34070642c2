//! MySQL behind a proxy that speaks its protocol, and under a limit on connections.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use clickferry_sandbox::READER_PASSWORD;
use mysql::prelude::Queryable;

use crate::safety::orders::{COPY_TENANT, LOAD, Orders, TENANT, signal};
use crate::support::{Cli, MYSQL_URL, wait_until};

/// Forwards to a real server, and lets the test edit the payload of each packet on its way.
struct Forwarder {
    port: u16,
    /// For each connection, all that the client has sent.
    sent: Arc<Mutex<Vec<String>>>,
}

impl Forwarder {
    fn start(
        orders: &Orders,
        edit_greeting: impl Fn(&mut Vec<u8>) + Copy + Send + 'static,
        edit_request: fn(&mut Vec<u8>),
    ) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), orders.mysql_server().port());
        let forwarder = Self { port: listener.local_addr().unwrap().port(), sent: Arc::default() };
        let sent = forwarder.sent.clone();
        thread::spawn(move || -> io::Result<()> {
            for (number, client) in listener.incoming().enumerate() {
                let (client, server) = (client?, TcpStream::connect(("127.0.0.1", target))?);
                let (to_client, from_server, sent) = (client.try_clone()?, server.try_clone()?, sent.clone());
                sent.lock().unwrap().push(String::new());
                thread::spawn(move || {
                    let _ = pass_packet(&from_server, &to_client, edit_greeting);
                    (io::copy(&mut &from_server, &mut &to_client), to_client.shutdown(Shutdown::Both))
                });
                thread::spawn(move || {
                    let record = |request: &mut Vec<u8>| {
                        sent.lock().unwrap()[number] += &String::from_utf8_lossy(request);
                        edit_request(request);
                    };
                    while pass_packet(&client, &server, record).is_ok() {}
                    server.shutdown(Shutdown::Both)
                });
            }
            Ok(())
        });
        forwarder
    }

    fn sent(&self) -> Vec<String> {
        self.sent.lock().unwrap().clone()
    }
}

/// A packet is three bytes of length, a sequence number and the payload.
fn pass_packet(mut from: &TcpStream, mut to: &TcpStream, edit: impl Fn(&mut Vec<u8>)) -> io::Result<()> {
    let mut header = [0; 4];
    from.read_exact(&mut header)?;
    let mut payload = vec![0; u32::from_le_bytes(header) as usize & 0xff_ffff];
    from.read_exact(&mut payload)?;
    edit(&mut payload);
    to.set_nodelay(true)?;
    to.write_all(&[&payload.len().to_le_bytes()[..3], &header[3..], &payload].concat())
}

/// As ProxySQL does, it greets with an id that is not the server's for that connection.
fn renumbering(orders: &Orders, id: u32) -> Forwarder {
    let renumber = move |greeting: &mut Vec<u8>| {
        let after_version = greeting.iter().position(|&byte| byte == 0).unwrap() + 1;
        greeting[after_version..][..4].copy_from_slice(&id.to_le_bytes());
    };
    Forwarder::start(orders, renumber, |_| {})
}

/// A user of the shared server that is this test's alone, and its URL at a port.
fn own_user(orders: &Orders, limit: &str) -> impl Fn(u16) -> String {
    let user = orders.name();
    orders.mysql(&format!(
        "CREATE USER {user} IDENTIFIED BY '{READER_PASSWORD}' {limit}; GRANT SELECT ON *.* TO {user}"
    ));
    move |port| orders.mysql_url_at(port).replace("reader:", &format!("{user}:"))
}

/// Reading the tenant's rows will wait for as long as the returned session lives.
fn hold_reads(orders: &Orders) -> (mysql::Conn, String) {
    let (mut session, name) = (orders.mysql_connection(), orders.name());
    session.query_drop(format!("DO GET_LOCK('{name}', 0)")).unwrap();
    let slow = format!("version + IF(id = 3, 0 * GET_LOCK('{name}', 600) * RELEASE_LOCK('{name}'), 0)");
    (session, format!("tables.orders.columns.version.from = \"{slow}\""))
}

/// How many of the user's statements have been held for so many seconds.
fn held_reads(orders: &Orders, seconds: u32) -> String {
    orders.mysql_value(&format!(
        "SELECT COUNT(*) FROM information_schema.PROCESSLIST
         WHERE USER = '{}' AND STATE = 'User lock' AND TIME >= {seconds}",
        orders.name()
    ))
}

/// The read is held until the run has twice had reason to ask after it.
fn outlasts_a_long_statement(orders: &Orders, cli: Cli, line: &str) {
    let (session, config) = hold_reads(orders);
    let cli = cli.config(&config);
    orders.refreshes(TENANT, || {
        let mut run = cli.spawn(line);
        wait_until("the read is long", || {
            held_reads(orders, 12) != "0" || run.has_ended() || run.stderr().contains("silent")
        });
        drop(session);
        // A login may be tried again, as MySQL frees the place of a closed connection only after a moment.
        run.wait().ok().never_says("silent");
    });
}

#[test]
fn a_long_statement_is_waited_for_behind_a_proxy_and_at_the_limit_of_connections() {
    thread::scope(|scope| {
        scope.spawn(|| {
            let orders = Orders::new();
            let url = own_user(&orders, "")(renumbering(&orders, u32::MAX - 9).port);
            outlasts_a_long_statement(&orders, orders.cli("stream").env(MYSQL_URL, url), COPY_TENANT);
        });
        // The rate makes several ranges, which take turns on the one connection.
        let orders = Orders::new();
        let url = own_user(&orders, "WITH MAX_USER_CONNECTIONS 1")(orders.mysql_server().port());
        let line = format!("{COPY_TENANT} --no-snapshot --jobs 3 --max-rows-per-second 150");
        outlasts_a_long_statement(&orders, orders.cli("stream").env(MYSQL_URL, url), &line);
    });
}

#[test]
fn an_interrupted_run_kills_no_other_client_behind_a_proxy() {
    let orders = Orders::new();
    let url = own_user(&orders, "");
    let own_url = url(orders.mysql_server().port()) + "?prefer_socket=false";
    let mut other_client = mysql::Conn::new(own_url.as_str()).unwrap();
    let proxy = renumbering(&orders, other_client.connection_id());
    let (_session, config) = hold_reads(&orders);
    for route in ["stream", "server"] {
        let cli = orders.cli(route).env(MYSQL_URL, url(proxy.port)).config(&config);
        // The forwarder cannot read TLS, which ClickHouse would use.
        let cli = cli.flag(format!("--mysql-from-clickhouse={}", orders.mysql_server().address()));
        orders.keeps(|| {
            let run = cli.spawn(COPY_TENANT);
            wait_until("the read is held", || held_reads(&orders, 0) != "0");
            signal(&run, libc::SIGINT);
            run.wait().exits(130);
        });
        other_client.ping().expect("the other client's connection is alive");
        assert!(!proxy.sent().concat().contains("KILL"));
        if route == "stream" {
            wait_until("MySQL ends the read", || held_reads(&orders, 0) == "0");
        }
    }
}

/// Only as far as MySQL can stand in: it gives Vitess's version, and takes its setting.
#[test]
fn vitess_is_read_as_an_olap_workload_and_never_taken_for_one_moment() {
    const OLAP: &str = "SET workload = 'olap'";
    let orders = Orders::new();
    let vitess = Forwarder::start(
        &orders,
        |_| {},
        |request| {
            if let Ok(text) = std::str::from_utf8(request) {
                *request =
                    text.replace("SELECT @@version", "SELECT '8.0.40-Vitess'").replace(OLAP, "DO 0").into();
            }
        },
    );
    let cli = Cli::new(&orders).env(MYSQL_URL, orders.mysql_url_at(vitess.port));
    let flag = cli.run(COPY_TENANT).says("Vitess").hinted_flag();
    cli.run(&format!("{COPY_TENANT} {flag} --route server")).refused().says("workload = olap");
    orders.refreshes(TENANT, || {
        cli.run(&format!("{COPY_TENANT} {flag}")).ok().says("stream route");
    });
    let readers = Vec::from_iter(
        vitess.sent().into_iter().filter_map(|sent| Some(sent.split_once(LOAD)?.0.to_owned())),
    );
    assert!(!readers.is_empty() && readers.iter().all(|before| before.contains(OLAP)), "{readers:?}");
}
