//! A run reads the server that its URL names, and only that one.

use clickferry_sandbox::{ClickHouse, Mysql, MysqlBuilder, Pair, Proxy, Sandbox};

use super::{Balancer, orders_on};
use crate::safety::cluster::{CLUSTER, sharded_orders};
use crate::safety::gate::Moment;
use crate::safety::orders::{COPY_TENANT, Orders, TENANT, signal};
use crate::support::{CLOSED_PORT, Cli, MYSQL_URL, ROUTES, wait_until};

const PATH_VARIABLE: &str = "CLICKFERRY_MYSQL_FROM_CLICKHOUSE";
/// Another port on which nothing listens.
const OTHER_CLOSED_PORT: u16 = 2;

#[test]
fn the_path_to_one_server_never_stands_in_for_another() {
    let orders = Orders::new();
    let address = orders.mysql_server().address();
    let (own, other) = (orders.mysql_url_at(CLOSED_PORT), orders.mysql_url_at(OTHER_CLOSED_PORT));
    let path_alone = format!("[mysql]\naddress_from_clickhouse = '{address}'");
    let config = format!("{path_alone}\nurl = '{own}'");
    let bare = || Cli::new(&orders).without_env(MYSQL_URL);
    let with_other = format!("{COPY_TENANT} --mysql {other}");
    let setups = [
        bare().config(&config),
        bare().config(&path_alone).env(MYSQL_URL, &own),
        bare().env(MYSQL_URL, &own).env(PATH_VARIABLE, &address),
        bare().config(&format!("mysql.url = '{own}'")).env(PATH_VARIABLE, &address),
        bare().config(&format!("mysql.url = '{other}'")).env(MYSQL_URL, &own).env(PATH_VARIABLE, &address),
    ];
    for cli in &setups {
        orders.keeps(|| {
            cli.run(&with_other).refused().says("127.0.0.1:2").says("--mysql-from-clickhouse");
        });
        for copy in [COPY_TENANT.into(), format!("{with_other} --mysql-from-clickhouse {address}")] {
            orders.refreshes(TENANT, || {
                cli.run(&copy).ok();
            });
            orders.change_source();
        }
    }
    orders.keeps(|| {
        bare().config(&config).env(MYSQL_URL, &other).run(COPY_TENANT).refused();
        let collection = format!("[mysql]\nurl = '{own}'\nnamed_collection = 'replica'");
        bare().config(&collection).run(&with_other).refused().says("does not stand in");
        bare().config(&config).run(&format!("{COPY_TENANT} --mysql=")).refused().says("MySQL URL");
    });

    // A server that we reach ourselves can be compared with the one at the end of the path.
    let cli = Cli::new(&orders).config(&config);
    orders.refreshes(TENANT, || {
        cli.run(COPY_TENANT).ok().says("server route");
    });
    cli.run("init --force").ok();
    let written = std::fs::read_to_string(cli.path("clickferry.toml")).unwrap();
    assert!(!written.contains("\naddress_from_clickhouse"), "{written}");
}

#[test]
fn the_shards_of_one_cluster_lose_no_rows_to_a_copy_into_another() {
    let [configured, other] = [(); 2].map(|()| ClickHouse::start_cluster::<2>(CLUSTER));
    let (orders, config) = sharded_orders(&Sandbox::shared().mysql, &configured);
    let name = orders.name();
    for shard in &other {
        shard.query(&format!("CREATE DATABASE {name}"));
        shard.query(&orders.clickhouse("SHOW CREATE TABLE orders_local FORMAT TSVRaw"));
    }
    other[0].query(&orders.clickhouse("SHOW CREATE TABLE orders FORMAT TSVRaw"));
    other[0].query(&format!("INSERT INTO {name}.orders_local VALUES (3, 1, 1, '2024-01-01')"));
    let cli = Cli::new(&orders).config(&config);
    orders.keeps(|| {
        let copy = cli.run(&format!("{COPY_TENANT} --clickhouse {}", other[0].url(name)));
        copy.ok().says("shard_urls is not used");
        assert_eq!(other[0].query(&format!("SELECT count() FROM {name}.orders")), "400");
    });
    orders.refreshes(TENANT, || {
        cli.run(COPY_TENANT).ok();
    });
}

/// A source, and a replica of it that is an hour behind from now on.
fn with_lagging_replica(version: &str) -> (Orders, Mysql) {
    // This build of 5.7 does not find the texts of its errors by itself.
    let texts = (version == "5.7").then_some("--lc-messages-dir=share/mysql");
    let builder = || texts.into_iter().fold(Mysql::builder().version(version), MysqlBuilder::arg);
    let source = builder().start();
    let orders = orders_on(&source);
    let replica = builder().start_replica_of(&source);
    replica.stop_replication();
    replica.execute(match version {
        "8.4" => "CHANGE REPLICATION SOURCE TO SOURCE_DELAY = 3600",
        _ => "CHANGE MASTER TO MASTER_DELAY = 3600",
    });
    replica.start_replication();
    (orders, replica)
}

#[test]
fn an_address_that_also_leads_to_a_lagging_replica_gives_the_rows_of_one_server() {
    for version in ["8.4", "5.7", "mariadb"] {
        let (orders, replica) = with_lagging_replica(version);
        let (fresh, stale) = (orders.mysql_server().port(), replica.port());
        let balancer = Balancer::start(&[fresh]);
        let url = orders.mysql_url_at(balancer.port);
        let [server, stream] = ROUTES.map(|route| orders.cli(route).env(MYSQL_URL, &url));
        let one_tunnel = (Cli::new(&orders).env(MYSQL_URL, orders.mysql_url_at(CLOSED_PORT)))
            .env(PATH_VARIABLE, format!("127.0.0.1:{}", balancer.port));
        for cli in [server, stream, one_tunnel] {
            for command in ["copy --checksum", "sync", "sync", "sync"] {
                orders.mysql("UPDATE orders SET version = version + 1 WHERE id < 20");
                // The first connections decide which server is the run's.
                balancer.lead_to(&[fresh, fresh, fresh, fresh, stale, stale, fresh, stale, stale]);
                orders.refreshes(TENANT, || {
                    cli.run(&format!("{command} --table orders --tenant 1")).ok();
                });
            }
        }
    }
}

#[test]
fn rounds_that_begin_on_either_server_leave_no_stale_row_behind() {
    let (orders, replica) = with_lagging_replica("8.4");
    let (fresh, stale) = (orders.mysql_server().port(), replica.port());
    let balancer = Balancer::start(&[fresh]);
    let versions = format!("SELECT SUM(version) FROM {}.orders WHERE org_id = 1", orders.name());
    for route in ROUTES {
        let cli = orders.cli(route).env(MYSQL_URL, orders.mysql_url_at(balancer.port));
        for first in [orders.mysql_server(), orders.mysql_server(), &replica, orders.mysql_server()] {
            orders.mysql("UPDATE orders SET version = version + 1 WHERE id < 20");
            balancer.lead_to(&if first.port() == fresh { [fresh, stale] } else { [stale, fresh] });
            cli.run("sync --table orders --tenant 1").ok();
            assert_eq!(orders.clickhouse(&versions), first.value(&versions), "{route}");
        }
    }
}

#[test]
fn a_failover_in_the_middle_of_a_run_is_refused() {
    let (orders, replica) = with_lagging_replica("8.4");
    orders.change_source();
    let balancer = Balancer::start(&[]);
    let tunnel = Proxy::start(balancer.port);
    for route in ROUTES {
        let (gate, cli) = orders.gated(route);
        let cli = cli.env(MYSQL_URL, orders.mysql_url_at(tunnel.port()));
        balancer.lead_to(&[orders.mysql_server().port()]);
        orders.keeps(|| {
            gate.stop(Moment::After, "CREATE TABLE");
            let run = gate.caught(cli.spawn(COPY_TENANT));
            balancer.lead_to(&[replica.port()]);
            tunnel.cut();
            gate.release();
            run.wait().refused().says("no longer leads to the MySQL server on which this run began");
        });
        let lagging = replica.value(&format!("SELECT MAX(version) FROM {}.orders", orders.name()));
        cli.run(COPY_TENANT).ok();
        assert_eq!(orders.clickhouse("SELECT DISTINCT version FROM orders WHERE org_id = 1"), lagging);
    }
}

#[test]
fn kill_never_goes_to_another_server() {
    let (orders, replica) = with_lagging_replica("8.4");
    let source = orders.mysql_server();
    let balancer = Balancer::start(&[source.port()]);
    let cli = (orders.cli("stream").env(MYSQL_URL, orders.mysql_url_at(balancer.port)))
        .config("tables.orders.columns.version.from = 'version + SLEEP(100)'");
    let sleepers =
        || source.value("SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE STATE = 'User sleep'");
    let run = cli.spawn(COPY_TENANT);
    wait_until("MySQL works on the load", || sleepers() != "0");
    balancer.lead_to(&[replica.port(), source.port()]);
    signal(&run, libc::SIGINT);
    run.wait().exits(130);
    let kills = "SELECT COUNT_STAR FROM performance_schema.events_statements_summary_global_by_event_name
                 WHERE EVENT_NAME = 'statement/sql/kill'";
    assert_eq!(replica.value(kills), "0");
    assert_ne!(source.value(kills), "0");
}

#[test]
fn the_guard_leaves_mysql_its_index_and_its_key_range() {
    for version in ["8.4", "5.7", "mariadb"] {
        let mysql = Mysql::builder().version(version).start();
        let pair = Pair::new(&mysql, &Sandbox::shared().clickhouse);
        pair.mysql(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, org_id INT NOT NULL, v INT, KEY (org_id));
             INSERT INTO t SELECT n, n % 100, n FROM {}; ANALYZE TABLE t",
            crate::support::numbers(20_000)
        ));
        let cli = Cli::new(&pair).flag("--route=server");
        let script =
            cli.run("copy --table t --tenant 7 --create --max-rows-per-second 40 --dry-run --format json");
        let document = script.ok().json();
        let statements = document["tables"][0]["statements"].as_array().unwrap().iter();
        let loads: Vec<&str> = statements
            .filter_map(|statement| statement["sql"].as_str()?.split("query($mysql$").nth(1))
            .collect();
        assert!(loads.len() > 1, "{script}");
        for load in loads {
            let select = load.split("$mysql$").next().unwrap();
            assert!(select.contains("EXP(710"), "{select}");
            let plan = pair.mysql_rows(&format!("EXPLAIN SELECT * FROM ({select}) AS wrapped"));
            let fields: Vec<_> =
                plan.concat().into_iter().flatten().map(|field| String::from_utf8(field).unwrap()).collect();
            let has = |word: &str| fields.iter().any(|field| field == word);
            assert!(plan.len() == 1 && has("org_id") && has("range"), "{version}: {fields:?}");
        }
    }
}
