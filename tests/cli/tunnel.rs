//! `tunnel = [...]`, with a real ssh port-forward.

use std::fs;
use std::net::{TcpListener, TcpStream};

use clickferry_sandbox::{Bastion, Pair, Proxy};
use serde_json::json;

use crate::support::{
    CLICKHOUSE_URL, CLOSED_PORT, Cli, MYSQL_URL, Running, assert_no_staging, database, numbers, wait_until,
};

/// Takes several seconds over the table of [`seeded`].
const SLOW_COPY: &str = "copy --table tunnelled --create --max-rows-per-second 200";

fn seeded() -> Pair {
    let pair = database();
    pair.mysql(&format!(
        "CREATE TABLE tunnelled (id INT PRIMARY KEY, org_id INT);
         INSERT INTO tunnelled SELECT n, IF(n % 4, 42, 7) FROM {}",
        numbers(800)
    ));
    pair
}

/// As with `aws ssm`, the forward is a child of the command. Each start adds its pid to a file.
fn wrapped(bastion: &Bastion) -> serde_json::Value {
    let shell = ["sh", "-c", r#""$@" & echo $! >> pids; wait $!"#, "sh"].map(String::from);
    json!([&shell[..], &bastion.forward()].concat())
}

fn forwards(cli: &Cli) -> Vec<i32> {
    fs::read_to_string(cli.path("pids")).unwrap_or_default().lines().map(|pid| pid.parse().unwrap()).collect()
}

fn is_open(bastion: &Bastion) -> bool {
    TcpStream::connect(("127.0.0.1", bastion.local_port())).is_ok()
}

/// Both servers are out of reach, but for a tunnel to ClickHouse.
fn behind(pair: &Pair, bastion: &Bastion) -> Cli {
    Cli::unconfigured().config(&format!(
        "[mysql]\nurl = '{}'\naddress_from_clickhouse = '{}'\n[clickhouse]\nurl = '{}'\ntunnel = {}",
        pair.mysql_url_at(CLOSED_PORT),
        pair.mysql_server().address(),
        pair.clickhouse_url_at(bastion.local_port()),
        wrapped(bastion)
    ))
}

fn to_clickhouse(pair: &Pair) -> Bastion {
    Bastion::start(pair.clickhouse_server().port())
}

fn loading(pair: &Pair, mut copy: Running) -> Running {
    let working =
        "SELECT count() FROM system.tables WHERE database = currentDatabase() AND name LIKE '%clickferry%'";
    wait_until("the load has begun", || copy.has_ended() || pair.clickhouse(working) != "0");
    copy
}

fn signal(pid: i32, signal: i32) {
    // SAFETY: a plain system call, at a process that this test started.
    assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
}

#[test]
fn every_command_works_through_one_tunnel_and_closes_it() {
    let pair = seeded();
    let bastion = to_clickhouse(&pair);
    let cli = behind(&pair, &bastion);
    for (line, expected) in [
        ("doctor", "a copy would work"),
        (&format!("find {}.tunnelled --tenant 42", pair.name()), "600"),
        ("copy --table tunnelled --tenant 42 --create", "600 rows"),
        ("status", "600"),
        ("init --force", "wrote"),
    ] {
        cli.run(line).ok().says(expected);
        assert!(!is_open(&bastion), "{line} left the tunnel open");
    }
    // What init wrote still has the tunnel.
    cli.env("CLICKFERRY_MYSQL_PASSWORD", clickferry_sandbox::READER_PASSWORD).run("verify --tenant 42").ok();
}

#[test]
fn a_tunnel_that_dies_during_a_copy_is_restarted() {
    let pair = seeded();
    let bastion = Bastion::start(pair.mysql_server().port());
    let cli = Cli::new(&pair)
        .env(MYSQL_URL, pair.mysql_url_at(bastion.local_port()))
        .config(&format!("[mysql]\ntunnel = {}", wrapped(&bastion)));
    let copy = loading(&pair, cli.spawn(&format!("{SLOW_COPY} --route stream")));
    signal(forwards(&cli)[0], libc::SIGKILL);
    copy.wait().ok().says("restarting the tunnel to MySQL");
    assert_eq!(forwards(&cli).len(), 2);
    assert_eq!(pair.clickhouse("SELECT count(), uniqExact(id) FROM tunnelled"), "800\t800");
    assert!(!is_open(&bastion));
}

#[test]
fn ctrl_c_leaves_the_tunnel_up_until_staging_is_cleared() {
    let pair = seeded();
    let bastion = to_clickhouse(&pair);
    let cli = behind(&pair, &bastion);
    let copy = loading(&pair, cli.shell(&format!("exec clickferry {SLOW_COPY}")));
    // A terminal signals the whole foreground group.
    signal(-(copy.pid() as i32), libc::SIGINT);
    copy.wait().exits(130).never_says("restarting");
    assert_no_staging(&pair);
    assert_eq!(pair.clickhouse("SELECT result FROM _clickferry_ledger"), "interrupted");
    assert!(!is_open(&bastion));
}

#[test]
fn kill_9_takes_the_tunnel_with_it() {
    let pair = seeded();
    let bastion = to_clickhouse(&pair);
    let cli = behind(&pair, &bastion);
    let copy = loading(&pair, cli.spawn(SLOW_COPY));
    assert!(is_open(&bastion));
    drop(copy);
    wait_until("the tunnel has closed", || !is_open(&bastion));
}

#[test]
fn a_second_run_shares_the_tunnel_and_takes_it_over() {
    let pair = seeded();
    let bastion = to_clickhouse(&pair);
    let cli = behind(&pair, &bastion);
    pair.mysql(
        "CREATE TABLE tunnelled_too LIKE tunnelled; INSERT INTO tunnelled_too SELECT * FROM tunnelled",
    );
    let first = loading(&pair, cli.spawn("copy --table tunnelled_too --create --max-rows-per-second 10"));
    let second = cli.spawn(SLOW_COPY);
    wait_until("both copies run", || {
        cli.run("status --format json").ok().json()["running"].as_array().unwrap().len() == 2
    });
    assert_eq!(forwards(&cli).len(), 1);
    signal(first.pid() as i32, libc::SIGINT);
    first.wait().exits(130);
    second.wait().ok().says("800 rows");
    assert_eq!(forwards(&cli).len(), 2);
    assert!(!is_open(&bastion));
}

#[test]
fn a_forward_that_accepts_before_it_works_is_awaited() {
    let pair = database();
    let far_end = Proxy::start(pair.clickhouse_server().port());
    far_end.refuse();
    let bastion = Bastion::start(far_end.port());
    let cli = behind(&pair, &bastion);
    let mut status = cli.spawn("status");
    wait_until("the forward accepts", || is_open(&bastion) || status.has_ended());
    far_end.accept();
    status.wait().ok();

    far_end.refuse();
    let config = fs::read_to_string(cli.path("clickferry.toml")).unwrap() + "\ntunnel_timeout = '4s'";
    cli.config(&config).run("status").refused().says("did not answer").says("connect failed");
    assert!(!is_open(&bastion));
}

#[test]
fn a_command_that_cannot_work_is_explained() {
    let pair = database();
    for (keys, expected) in [
        ("tunnel = []", "names no program"),
        ("tunnel = ['no-such-program']", "not found"),
        ("tunnel = ['sh', '-c', 'echo token expired >&2; exit 3']", "token expired"),
        ("tunnel = ['true']", "stay in the foreground"),
        ("tunnel = ['sleep', '60']\ntunnel_timeout = '200ms'", "did not open 127.0.0.1:1"),
        ("tunnel = ['sleep', '60']\ntunnel_timeout = 'soon'", "tunnel_timeout"),
    ] {
        let cli = Cli::new(&pair).env(CLICKHOUSE_URL, pair.clickhouse_url_at(CLOSED_PORT));
        cli.config(&format!("[clickhouse]\n{keys}")).run("status").refused().says(expected);
    }
}

#[test]
fn a_port_that_something_else_holds_is_not_trusted() {
    let pair = database();
    let config = |url: &str| format!("[clickhouse]\nurl = '{url}'\ntunnel = ['touch', 'started']");
    let cli = Cli::unconfigured().config(&config(&pair.clickhouse_url()));
    cli.run("status").refused().says("already in use").says("--no-tunnel");
    cli.run("status --no-tunnel").ok();

    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let cli = cli.config(&config(&pair.clickhouse_url_at(other.local_addr().unwrap().port())));
    cli.run(&format!("status --clickhouse {}", pair.clickhouse_url())).ok().says("not started");
    assert!(!cli.path("started").exists());
}

#[test]
fn a_longer_tunnel_timeout_waits_for_a_slow_tunnel() {
    let pair = database();
    let bastion = to_clickhouse(&pair);
    let cli = behind(&pair, &bastion);
    let config =
        fs::read_to_string(cli.path("clickferry.toml")).unwrap().replace(r#"\"$@"#, r#"sleep 2; \"$@"#);
    let cli = cli.config(&format!("{config}\ntunnel_timeout = '200ms'"));
    cli.run("status").refused().says("tunnel_timeout in the config waits longer");
    cli.config(&format!("{config}\ntunnel_timeout = '60s'")).run("status").ok();
}
