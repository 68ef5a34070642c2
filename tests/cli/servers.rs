//! What is particular to the oldest and the other servers. matrix.rs runs all of them.

use std::sync::LazyLock;

use clickferry_sandbox::{ClickHouse, Mysql, Pair, READER_PASSWORD, Sandbox};

use crate::contacts::{COPY, VERIFY, assert_tenant_matches, fill_contacts, fingerprint};
use crate::support::{Cli, ROUTES, assert_no_staging};

pub static OLDEST: LazyLock<ClickHouse> = LazyLock::new(|| ClickHouse::builder().version("24.8").start());
static IN_UTC: LazyLock<Mysql> = LazyLock::new(|| Mysql::builder().time_zone("+00:00").start());

fn oldest() -> Pair {
    Pair::new(&IN_UTC, &OLDEST)
}

/// A first load and a refresh of one tenant in several key ranges, then a created table and its swap.
pub fn refresh(pair: &Pair, cli: &Cli, route: &str) {
    fill_contacts(pair, 300);
    let others = fingerprint(pair, "ifNull(org_id, '') != '42'");
    cli.run("diff --table contacts").exits(1).says("raw_payload");
    cli.run(&format!("{COPY} --route {route}")).ok();
    assert_tenant_matches(pair, 42);

    pair.mysql("DELETE FROM contacts WHERE id % 10 = 0; UPDATE contacts SET visits = 7 WHERE id = 172");
    cli.run(VERIFY).exits(1);
    let paced = format!("{COPY} --route {route} --max-rows-per-second 40");
    assert!(
        cli.run(&format!("{paced} --dry-run --no-snapshot")).ok().stdout.contains("`id` >= "),
        "one key range"
    );
    cli.run(&paced).ok();
    assert_tenant_matches(pair, 42);
    assert_eq!(fingerprint(pair, "ifNull(org_id, '') != '42'"), others);
    cli.run(&format!("{VERIFY} --checksum")).ok();
    pair.mysql("UPDATE contacts SET visits = 8 WHERE id = 172");
    cli.run(&format!("{VERIFY} --checksum")).exits(1).says("id = 172: differs in visits");

    pair.clickhouse("DROP TABLE contacts");
    for _ in 0..2 {
        cli.run(&format!("copy --table contacts --create --checksum --route {route}")).ok();
        assert_eq!(pair.clickhouse("SELECT count() FROM contacts"), "270");
    }
    cli.run("diff --table contacts").ok();
    assert_no_staging(pair);
}

#[test]
fn the_oldest_clickhouse_copies_through_one_tunnel() {
    let pair = oldest();
    refresh(&pair, &Cli::one_tunnel(&pair), "server");
    assert!(!OLDEST.log().contains(READER_PASSWORD));
}

#[test]
fn what_the_oldest_clickhouse_would_change_takes_the_stream_route() {
    let pair = Pair::new(&Sandbox::shared().mysql, &OLDEST);
    pair.mysql(
        "CREATE TABLE floats (v FLOAT); INSERT INTO floats VALUES (16777216);
         CREATE TABLE instants (v TIMESTAMP NULL); INSERT INTO instants VALUES ('2024-11-03 06:30:00')",
    );
    for (table, value) in [("floats", "16777216"), ("instants", "2024-11-03 06:30:00")] {
        let (copy, column) = (format!("copy --create --table {table}"), format!("{table}.v: "));
        Cli::new(&pair).run(&format!("{copy} --route server")).refused().says(&column);
        Cli::one_tunnel(&pair).run(&copy).refused().says(&column);
        Cli::new(&pair).run(&copy).ok().says("stream route");
        assert_eq!(pair.clickhouse(&format!("SELECT v FROM {table}")), value);
    }
}

#[test]
fn a_tenant_that_the_oldest_clickhouse_would_misquote_keeps_its_rows() {
    let pair = oldest();
    pair.mysql(
        "CREATE TABLE odd (id INT PRIMARY KEY, org_id BINARY(2) NOT NULL);
         INSERT INTO odd VALUES (1, x'410C'), (2, x'4166'), (3, x'FF80'), (4, x'5C27')",
    );
    for (tenant, id) in [("410C", "1"), ("FF80", "3"), ("5C27", "4")] {
        Cli::one_tunnel(&pair).run(&format!("copy --create --table odd --tenant 0x{tenant}")).ok();
        assert_eq!(pair.clickhouse(&format!("SELECT id FROM odd WHERE hex(org_id) = '{tenant}'")), id);
    }
}

#[test]
fn other_spellings_of_a_tenant_are_refused_through_the_oldest_clickhouse() {
    let pair = oldest();
    pair.mysql(
        "CREATE TABLE t (org_id VARCHAR(9) NOT NULL, KEY (org_id));
         INSERT INTO t VALUES ('acme'), ('ACME'), ('acmes'), ('solo'), ('solos')",
    );
    let cli = Cli::one_tunnel(&pair);
    cli.run("copy --create --table t --tenant acme").refused().says("ACME").never_says("acmes");
    cli.run("copy --create --table t --tenant solo").ok();
    assert_eq!(pair.clickhouse("SELECT * FROM t"), "solo");
}

#[test]
fn a_name_that_the_oldest_clickhouse_would_misquote_takes_the_stream_route() {
    let pair = oldest();
    pair.mysql(
        "CREATE TABLE `a\nb` (v INT); INSERT INTO `a\nb` VALUES (1);
         CREATE TABLE t (`a\tb` INT); INSERT INTO t VALUES (2)",
    );
    Cli::new(&pair).run("copy --create --all").ok().never_says("server route");
    assert_eq!(pair.clickhouse("SELECT * FROM `a\\nb`, t"), "1\t2");
}

#[test]
fn a_table_created_through_the_oldest_clickhouse_holds_odd_dates() {
    let pair = oldest();
    pair.mysql(
        "SET sql_mode = 'ALLOW_INVALID_DATES';
         CREATE TABLE dates (usual DATE NOT NULL, zero DATETIME NOT NULL, far DATE, unreal DATE);
         INSERT INTO dates VALUES ('1962-01-24', 0, '9999-12-31', '2021-02-31')",
    );
    Cli::one_tunnel(&pair).run("copy --create --table dates").ok();
    assert_eq!(
        pair.clickhouse("SELECT toTypeName(usual), * FROM dates"),
        "Date32\t1962-01-24\t\\N\t9999-12-31\t2021-02-31"
    );
}

#[test]
fn a_relay_that_hides_statements_and_drops_parameters_is_good_for_reading_only() {
    let pair = Pair::new(&IN_UTC, &ClickHouse::builder().version("24.8").bare_front().start());
    fill_contacts(&pair, 30);
    Cli::new(&pair).run(COPY).refused().says("hides our statements");
    assert_eq!(pair.clickhouse("SELECT count() FROM contacts WHERE org_id = '42'"), "0");
    Cli::one_tunnel(&pair).run(VERIFY).exits(1);
    assert!(!pair.clickhouse_server().log().contains(READER_PASSWORD));
}

#[test]
fn a_row_limit_that_clickhouse_cannot_lift_shortens_nothing() {
    let pair = Pair::new(&Mysql::builder().time_zone("+00:00").start(), &OLDEST);
    fill_contacts(&pair, 90);
    pair.mysql("SET GLOBAL sql_select_limit = 20");
    for command in [COPY, VERIFY] {
        Cli::one_tunnel(&pair).run(command).refused().says("sql_select_limit");
    }
    Cli::new(&pair).run(COPY).ok().says("stream route");
    assert_eq!(pair.clickhouse("SELECT count() FROM contacts WHERE org_id = '42'"), "60");

    pair.mysql("SET GLOBAL sql_select_limit = DEFAULT, GLOBAL init_connect = 'SET time_zone = \"+03:00\"'");
    Cli::one_tunnel(&pair).run(COPY).refused().says("contacts.updated_at: ");
}

#[test]
fn mariadb_s_own_types_arrive_as_their_like() {
    let pair = Pair::new(&Mysql::builder().version("mariadb").start(), &Sandbox::shared().clickhouse);
    pair.mysql(
        r#"CREATE TABLE own (id INT PRIMARY KEY, org_id UUID NOT NULL, v4 INET4, v6 INET6, doc JSON);
           INSERT INTO own VALUES
             (1, '123e4567-e89b-12d3-a456-426614174000', '192.0.2.1', '2001:db8::1', '{"b":1.0,  "a":"é"}'),
             (2, '123e4567-e89b-12d3-a456-426614174000', NULL, '::ffff:192.0.2.1', NULL),
             (3, '00000000-0000-0000-0000-000000000000', '0.0.0.0', NULL, '[]')"#,
    );
    for route in ROUTES {
        pair.clickhouse("DROP TABLE IF EXISTS own");
        let copy = "copy --create --checksum --table own --tenant 123e4567-e89b-12d3-a456-426614174000";
        Cli::new(&pair).run(&format!("{copy} --route {route}")).ok();
        assert_eq!(
            pair.clickhouse("SELECT toTypeName((org_id, v4, v6)), org_id FROM own LIMIT 1"),
            "Tuple(UUID, Nullable(IPv4), Nullable(IPv6))\t123e4567-e89b-12d3-a456-426614174000"
        );
        assert_eq!(
            pair.clickhouse("SELECT v4, v6, doc FROM own ORDER BY id"),
            "192.0.2.1\t2001:db8::1\t{\"b\":1.0,  \"a\":\"é\"}\n\\N\t::ffff:192.0.2.1\t\\N"
        );
    }
}

#[test]
fn a_vector_of_mysql_9_becomes_an_array() {
    let pair = Pair::new(&Mysql::builder().version("9").start(), &Sandbox::shared().clickhouse);
    pair.mysql(
        "CREATE TABLE vectors (id INT PRIMARY KEY, v VECTOR(3) NOT NULL, maybe VECTOR(1));
         INSERT INTO vectors VALUES (1, TO_VECTOR('[1.2345678, -1e-30, 0]'), TO_VECTOR('[1]')), (2, TO_VECTOR('[2]'), NULL)",
    );
    for route in ROUTES {
        pair.clickhouse("DROP TABLE IF EXISTS vectors");
        Cli::new(&pair).run(&format!("copy --create --checksum --table vectors --route {route}")).ok();
        assert_eq!(
            pair.clickhouse("SELECT v, hex(maybe) FROM vectors ORDER BY id"),
            "[1.2345678,-1e-30,0]\t0000803F\n[2]\t\\N"
        );
    }
}
