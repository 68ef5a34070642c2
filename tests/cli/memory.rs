//! Wide rows, which neither our memory nor ClickHouse's may follow.

use clickferry_sandbox::{ClickHouse, Pair, Sandbox};

use crate::support::{Cli, ROUTES, database, numbers};

#[test]
fn clickhouse_holds_a_few_wide_rows_at_a_time() {
    const LIMIT: u64 = 250 << 20;
    let profile =
        format!("<profiles><default><max_memory_usage>{LIMIT}</max_memory_usage></default></profiles>");
    let pair = Pair::new(&Sandbox::shared().mysql, &ClickHouse::builder().users_xml(profile).start());
    pair.mysql(&format!(
        "SET sql_log_bin = 0; CREATE TABLE pages (body MEDIUMTEXT); INSERT INTO pages SELECT REPEAT(SHA2(n, 256), 3072) FROM {}",
        numbers(1500)
    ));
    for route in ROUTES {
        Cli::new(&pair).run(&format!("copy --table pages --create --route {route}")).ok();
        assert_eq!(
            pair.clickhouse(
                "SELECT count(), uniqExact(left(body, 64)) FROM pages SETTINGS max_block_size = 50"
            ),
            "1500\t1500"
        );
    }
}

#[test]
fn values_that_are_sent_from_where_they_are_arrive_whole_among_small_ones() {
    let pair = database();
    pair.mysql(
        "CREATE TABLE files (id INT PRIMARY KEY, a LONGBLOB, n INT, b LONGTEXT NOT NULL);
         INSERT INTO files VALUES (1, 'x', 1, ''), (2, REPEAT('ab', 4500000), 2, REPEAT('é', 2097152)), (3, NULL, NULL, 'y'),
           (4, '', 4, REPEAT('z', 4194305))",
    );
    Cli::new(&pair).run("copy --table files --create --route stream --checksum").ok();
    let rows = "SELECT sum(CRC32(concat(id, coalesce(a, '-'), coalesce(n, 0), b))) FROM files";
    assert_eq!(pair.clickhouse(rows), pair.mysql_value(rows));
}
