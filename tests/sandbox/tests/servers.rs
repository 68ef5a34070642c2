//! The sandbox keeps the promises that other tests rely on.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use clickferry_sandbox::{ClickHouse, Mysql, Pair, Proxy, READER, READER_PASSWORD, Sandbox};
use mysql::prelude::Queryable;

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(20), "never: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn connect(url: &str) -> mysql::Result<mysql::Conn> {
    mysql::Conn::new(format!("{url}?prefer_socket=false").as_str())
}

#[test]
fn clickhouse_reads_mysql_and_neither_is_in_utc() {
    let pair = Sandbox::shared().database();
    pair.mysql("CREATE TABLE t (s TEXT); INSERT INTO t VALUES ('Zoë 🚢')");
    let (address, name) = (pair.mysql_server().address(), pair.name());
    let source = format!("mysql('{address}', '{name}', 't', '{READER}', '{READER_PASSWORD}')");
    assert_eq!(pair.clickhouse(&format!("SELECT s FROM {source}")), "Zoë 🚢");
    assert_eq!(pair.mysql_value("SELECT @@global.time_zone"), "America/New_York");
    assert_eq!(pair.mysql_value("SELECT @@log_bin"), "1");
    assert_eq!(pair.clickhouse("SELECT timezone()"), "Europe/Berlin");
    assert_eq!(pair.clickhouse("SELECT getSetting('mutations_sync')"), "0");
    assert!(connect(&pair.mysql_url()).unwrap().query_drop("DELETE FROM t").is_err());
}

#[test]
fn mysql_and_clickhouse_agree_on_other_zones_and_years_too() {
    let pair = Sandbox::shared().database();
    for zone in ["Europe/London", "Australia/Lord_Howe", "Asia/Kathmandu", "US/Pacific", "UTC"] {
        for time in
            ["1975-01-15 12:00:00", "2006-03-20 12:00:00", "2024-07-15 12:00:00", "2037-07-15 12:00:00"]
        {
            assert_eq!(
                pair.mysql_value(&format!("SELECT CONVERT_TZ('{time}', '+00:00', '{zone}')")),
                pair.clickhouse(&format!("SELECT toString(toDateTime('{time}', 'UTC'), '{zone}')")),
                "{time} in {zone}"
            );
        }
    }
}

#[test]
fn errors_are_not_swallowed() {
    let pair = Sandbox::shared().database();
    assert!(pair.try_mysql("DO 1; SELECT 1; DO 2; SELECT nothing").is_err());
    assert!(pair.try_mysql("DO 1; SELECT nothing").is_err());
    assert!(pair.try_clickhouse("SELECT nothing").unwrap_err().contains("Code: 47"));
}

#[test]
fn data_survives_a_kill() {
    let sandbox = Sandbox::start();
    let pair = sandbox.database();
    pair.mysql("CREATE TABLE t (id INT); INSERT INTO t VALUES (7)");
    pair.clickhouse("CREATE TABLE t ENGINE = MergeTree ORDER BY id AS SELECT 7 AS id");
    sandbox.mysql.kill();
    sandbox.clickhouse.kill();
    assert!(pair.try_mysql("DO 1").is_err() && pair.try_clickhouse("SELECT 1").is_err());
    sandbox.mysql.restart();
    sandbox.clickhouse.restart();
    assert_eq!(pair.mysql_value("SELECT id FROM t"), "7");
    assert_eq!(pair.clickhouse("SELECT id FROM t"), "7");
}

#[test]
fn a_replica_follows_its_source() {
    let source = Mysql::start();
    source.execute("CREATE DATABASE d; CREATE TABLE d.t (id INT); INSERT INTO d.t VALUES (1)");
    let replica = Mysql::builder().start_replica_of(&source);
    replica.stop_replication();
    source.execute("INSERT INTO d.t VALUES (2)");
    assert_eq!(replica.value("SELECT SUM(id) FROM d.t"), "1");
    replica.start_replication();
    replica.catch_up_with(&source);
    assert_eq!(replica.value("SELECT SUM(id) FROM d.t"), "3");
}

#[test]
fn a_distributed_table_spans_two_servers() {
    let shards = ClickHouse::start_cluster::<2>("both");
    for shard in &shards {
        shard.query("CREATE TABLE part (id Int32) ENGINE = MergeTree ORDER BY id");
    }
    shards[0].query("CREATE TABLE whole AS part ENGINE = Distributed(both, default, part, id)");
    shards[0].query("INSERT INTO whole SETTINGS distributed_foreground_insert = 1 VALUES (1), (2)");
    assert_eq!(shards[1].query("SELECT id FROM part"), "1");
    assert_eq!(shards[0].query("SELECT sum(id) FROM whole"), "3");
}

#[test]
fn users_profiles_and_row_policies_apply() {
    let clickhouse = ClickHouse::builder()
        .version("26.7")
        .user("loader", "pw", &["SELECT ON app.t"])
        .users_xml("<profiles><default><max_threads>7</max_threads></default></profiles>")
        .users_xml(
            "<users><loader><databases><app><t><filter>id = 1</filter></t></app></databases>
             </loader></users>",
        )
        .start();
    let pair = Pair::named(&Sandbox::shared().mysql, &clickhouse, "app");
    pair.clickhouse("CREATE TABLE t ENGINE = Memory AS SELECT number AS id FROM numbers(3)");
    let as_loader = |sql: &str| {
        let url = format!("http://127.0.0.1:{}/?user=loader&password=pw", clickhouse.port());
        ureq::post(url).config().proxy(None).build().send(sql)?.into_body().read_to_string()
    };
    assert_eq!(as_loader("SELECT id FROM app.t").unwrap(), "1\n");
    assert!(as_loader("DROP TABLE app.t").is_err());
    assert_eq!(pair.clickhouse("SELECT getSetting('max_threads')"), "7");
    pair.clickhouse("SYSTEM FLUSH LOGS");
    assert_eq!(pair.clickhouse("SELECT count() > 0 FROM system.query_log"), "1");
}

#[test]
fn the_proxy_delays_stalls_cuts_and_refuses() {
    let pair = Sandbox::shared().database();
    let proxy = Proxy::start(pair.mysql_server().port());
    let url = pair.mysql_url_at(proxy.port());
    let mut connection = connect(&url).unwrap();

    proxy.set_latency(Duration::from_millis(50));
    let started = Instant::now();
    connection.ping().unwrap();
    assert!(started.elapsed() >= Duration::from_millis(100));
    proxy.set_latency(Duration::ZERO);

    proxy.stall();
    std::thread::scope(|scope| {
        let ping = scope.spawn(|| connection.ping());
        std::thread::sleep(Duration::from_millis(200));
        assert!(!ping.is_finished());
        proxy.resume();
        ping.join().unwrap().unwrap();
    });

    proxy.cut();
    assert!(connection.ping().is_err());
    proxy.refuse();
    assert!(TcpStream::connect(proxy.address()).is_err());
    proxy.accept();
    let mut connection = connect(&url).unwrap();
    proxy.cut_after(100_000);
    assert!(connection.query::<String, _>("SELECT REPEAT(1, 1000000)").is_err());
    connect(&url).unwrap();
}

#[test]
#[ignore = "the child process of nothing_outlives_a_killed_test"]
fn hold_servers_until_input_ends() {
    let sandbox = Sandbox::shared();
    println!("\npids {} {}", sandbox.mysql.pid(), sandbox.clickhouse.pid());
    std::io::stdin().lines().count();
}

#[test]
fn nothing_outlives_a_killed_test() {
    let folder = tempfile::tempdir().unwrap();
    let mut test = Command::new(std::env::current_exe().unwrap())
        .args(["hold_servers_until_input_ends", "--ignored", "--nocapture"])
        .env("TMPDIR", folder.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let pids = BufReader::new(test.stdout.take().unwrap())
        .lines()
        .find_map(|line| Some(line.ok()?.strip_prefix("pids ")?.to_owned()));
    test.kill().unwrap();
    test.wait().unwrap();
    for pid in pids.expect("the servers started").split(' ') {
        // Unlike its /proc entry, a process's exe link goes before anybody reaps it.
        let program = Path::new("/proc").join(pid).join("exe");
        eventually("the server ends", || program.read_link().is_err());
    }
    eventually("the folders go", || folder.path().read_dir().unwrap().count() == 0);
}
