//! Key ranges cover every row once, stay balanced on awkward keys, and cost no scan to find.

use clickferry_sandbox::{Mysql, Pair, Sandbox};

use crate::servers::OLDEST;
use crate::support::{Cli, ROUTES, database, numbers};

const ROWS: u64 = 120_000;
const JOBS: u64 = 4;

/// Name, key columns, and their values for row `n`.
const KEYS: [(&str, &str, &str); 9] = [
    ("sparse", "a BIGINT UNSIGNED", "IF(n = 1, 18446744073709551615, n + (n > 100000) * 1000000000000)"),
    ("skewed", "a BIGINT", "IF(n > 3000, n, -n * n * n * n)"),
    ("uuid_text", "a CHAR(36) CHARSET ascii", "BIN_TO_UUID(UNHEX(LEFT(SHA2(n, 256), 32)))"),
    ("uuid_bytes", "a BINARY(16)", "UNHEX(LEFT(SHA2(n, 256), 32))"),
    ("prefixed", "a VARCHAR(40)", "CONCAT(IF(n % 50, 'customer''s/', 'Ärger\\\\'), n)"),
    ("cased", "a VARCHAR(20) COLLATE utf8mb4_bin", "CONCAT(ELT(1 + n % 4, 'a', 'B', 'é', '😀'), n)"),
    ("cyrillic", "a VARCHAR(20)", "CONCAT(CHAR(1072 + n % 32 USING ucs2), CONVERT(n USING ucs2))"),
    ("composite", "a INT, b VARCHAR(12)", "IF(n < 200, n, 7), CONCAT('k', n)"),
    ("dated", "a DATETIME(3), b INT", "'2020-01-01' + INTERVAL n DIV 3 * IF(n < 99, 86400, 1) SECOND, n"),
];

fn seed(pair: &Pair, (name, columns, values): (&str, &str, &str)) {
    let key = if columns.contains(", b ") { "a, b" } else { "a" };
    pair.mysql(&format!(
        "CREATE TABLE {name} ({columns}, n INT NOT NULL, PRIMARY KEY ({key}));
         INSERT INTO {name} SELECT {values}, n FROM {} ORDER BY 1; ANALYZE TABLE {name}",
        numbers(ROWS)
    ));
}

/// From `FROM` on, each statement by which a dry run says that MySQL is read.
fn reads(cli: &Cli, scope: &str) -> Vec<String> {
    let plan = cli.run(&format!("copy {scope} --create --dry-run --format json --jobs {JOBS}")).ok().json();
    let statements = plan["tables"][0]["statements"].as_array().unwrap().iter();
    let selects = statements.filter_map(|statement| statement["sql"].as_str()?.split("$mysql$").nth(1));
    selects
        .map(|select| {
            format!("`{}", select.rsplit_once("FROM `").unwrap().1.split(") AS source").next().unwrap())
        })
        .collect()
}

fn rows_of(pair: &Pair, reads: &[String]) -> Vec<u64> {
    reads
        .iter()
        .map(|from| pair.mysql_value(&format!("SELECT COUNT(*) FROM {from}")).parse().unwrap())
        .collect()
}

#[test]
fn awkward_keys_split_evenly_and_lose_no_row() {
    let pair = database();
    for key @ (name, ..) in KEYS {
        seed(&pair, key);
        for (link, cli) in
            [("direct", Cli::new(&pair)), ("one tunnel", Cli::one_tunnel(&pair).flag("--no-snapshot"))]
        {
            let rows = rows_of(&pair, &reads(&cli, &format!("--table {name}")));
            assert_eq!(rows.iter().sum::<u64>(), ROWS, "{name}, {link}: {rows:?}");
            assert!(rows.iter().all(|&rows| rows <= 2 * ROWS / JOBS), "{name}, {link}: {rows:?}");
        }
    }
    let cli = Cli::new(&pair);
    for route in ROUTES {
        cli.run(&format!("copy --table prefixed --table dated --create --route {route}")).ok();
        for table in ["prefixed", "dated"] {
            assert_eq!(
                pair.clickhouse(&format!("SELECT count(), uniqExact(n) FROM {table}")),
                format!("{ROWS}\t{ROWS}")
            );
        }
    }
}

#[test]
fn the_tenants_share_chooses_the_index_and_no_scan_finds_the_ranges() {
    // A server of its own, so that its counters count this test's reads alone.
    let pair = Pair::new(&Mysql::start(), &Sandbox::shared().clickhouse);
    pair.mysql(&format!(
        "CREATE TABLE events (id INT PRIMARY KEY, org_id INT NOT NULL, note CHAR(60), KEY org (org_id)) STATS_SAMPLE_PAGES = 10000;
         INSERT INTO events SELECT n, IF(n > 20000, 42, n % 20), 'x' FROM {}; ANALYZE TABLE events",
        numbers(ROWS)
    ));
    let cli = Cli::new(&pair);
    let small = reads(&cli, "--table events --tenant 7");
    assert!(matches!(&small[..], [only] if only.contains("FORCE INDEX (`org`)")), "{small:?}");

    let rows_read = || -> u64 {
        let status = "SELECT SUM(VARIABLE_VALUE) FROM performance_schema.global_status WHERE VARIABLE_NAME LIKE 'Handler_read%'";
        pair.mysql_value(status).parse().unwrap()
    };
    let before = rows_read();
    let large = reads(&cli, "--table events --tenant 42");
    // The dry run also counts the tenant, once.
    assert!(rows_read() - before < 100_000 + ROWS / 10);
    assert!(
        large.len() > 1 && large.iter().all(|read| read.contains("FORCE INDEX (`PRIMARY`)")),
        "{large:?}"
    );
    let rows = rows_of(&pair, &large);
    assert_eq!(rows.iter().sum::<u64>(), 100_000);
    assert!(rows.iter().all(|&rows| rows * large.len() as u64 <= 150_000), "{rows:?}");
}

#[test]
fn an_index_that_mysql_may_not_use_is_not_named() {
    let mariadb = Pair::new(&Mysql::builder().version("mariadb").start(), &Sandbox::shared().clickhouse);
    for (pair, engine, hide) in [
        (database(), "InnoDB", "ALTER INDEX org INVISIBLE"),
        (database(), "MyISAM", "DISABLE KEYS"),
        (mariadb, "InnoDB", "ALTER INDEX org IGNORED"),
    ] {
        pair.mysql(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, org_id INT, n INT, KEY org (org_id)) ENGINE = {engine};
             INSERT INTO t SELECT n, n % 50, n FROM {}; ALTER TABLE t {hide}",
            numbers(1000)
        ));
        for cli in [Cli::new(&pair), Cli::one_tunnel(&pair)] {
            cli.run("copy --table t --tenant 7 --create --dry-run").ok().never_says("(`org`)");
            cli.run("copy --table t --tenant 7 --create").ok();
            assert_eq!(pair.clickhouse("SELECT count(), min(n) FROM t"), "20\t7");
        }
    }
}

#[test]
fn rows_that_a_multi_valued_index_lacks_are_copied_and_counted() {
    let older = Pair::new(&Sandbox::shared().mysql, &OLDEST);
    for (pair, routes) in [(database(), &ROUTES[..]), (older, &["auto"])] {
        pair.mysql(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, org_id INT, tags JSON, KEY k (org_id, (CAST(tags AS UNSIGNED ARRAY))));
             INSERT INTO t SELECT n, n % 50, ELT(1 + n % 3, '[]', '[1, 2]', '[4]') FROM {}; ANALYZE TABLE t",
            numbers(3000)
        ));
        for config in ["", "[tables.t]\nwhere = 'id > 0'"] {
            let cli = Cli::new(&pair).config(config);
            for route in routes {
                cli.run(&format!("copy --table t --tenant 7 --create --route {route}"))
                    .ok()
                    .says("counts match");
                assert_eq!(pair.clickhouse("SELECT count(), countIf(tags = '[]') FROM t"), "60\t20");
            }
            cli.run("verify --table t --tenant 7").ok();
            cli.run("verify --table t --tenant 7 --checksum").ok();
        }
    }
}

#[test]
fn the_stream_route_compresses_for_a_distant_server() {
    let pair = database();
    pair.mysql(&format!(
        "CREATE TABLE pages (id INT PRIMARY KEY, body TEXT); INSERT INTO pages SELECT n, REPEAT('lorem ipsum ', 200) FROM {}",
        numbers(2_000)
    ));
    let proxy = clickferry_sandbox::Proxy::start(pair.clickhouse_server().port());
    proxy.set_latency(std::time::Duration::from_millis(25));
    let cli = Cli::new(&pair).env(crate::support::CLICKHOUSE_URL, pair.clickhouse_url_at(proxy.port()));
    cli.run("copy --table pages --create --route stream --checksum").ok();
    assert_eq!(pair.clickhouse("SELECT sum(length(body)) FROM pages"), "4800000");
    assert!(proxy.bytes_forwarded() < 1_000_000, "{} bytes", proxy.bytes_forwarded());
}
