//! Tables that take their tenant from a parent, the tenants' own table, and shared tables.

mod follow_keys;
mod refusals;
mod sync;
mod together;

use std::time::Duration;

use clickferry_sandbox::Pair;

use crate::rows::Comparison;
use crate::safety::orders::repeating;
use crate::support::{Cli, Outcome, ROUTES, database, numbers};

const CONFIG: &str = r#"
[tables.orgs]
[tables.customers]
[tables.orders]
parent = "customers"
via = "customer_id"
[tables.items]
parent = "orders"
via = "order_id"
[tables.products]
shared = true
"#;

/// Three levels under `orgs`. Customer n is of tenant 1 + n % 3. Order 60 has no customer, and item
/// 999 is of an order that does not exist. `migrations` has nothing to do with tenants.
fn shop() -> Pair {
    let pair = database();
    pair.mysql(&format!(
        "CREATE TABLE orgs (id INT PRIMARY KEY);
         CREATE TABLE products (id INT PRIMARY KEY);
         CREATE TABLE migrations (id INT PRIMARY KEY);
         CREATE TABLE customers (id INT PRIMARY KEY, org_id INT NOT NULL, name TEXT,
           FOREIGN KEY (org_id) REFERENCES orgs (id));
         CREATE TABLE orders (id INT PRIMARY KEY, customer_id INT,
           FOREIGN KEY (customer_id) REFERENCES customers (id) ON DELETE CASCADE);
         CREATE TABLE items (id INT PRIMARY KEY, order_id INT NOT NULL, product_id INT NOT NULL, version INT NOT NULL,
           FOREIGN KEY (order_id) REFERENCES orders (id) ON DELETE CASCADE,
           FOREIGN KEY (product_id) REFERENCES products (id));
         INSERT INTO orgs VALUES (1), (2), (3);
         INSERT INTO products VALUES (1), (2);
         INSERT INTO customers SELECT n, 1 + n % 3, 'a' FROM {};
         INSERT INTO orders SELECT n, IF(n = 60, NULL, 1 + n % 12) FROM {};
         INSERT INTO items SELECT n, 1 + n % 60, 1 + n % 2, 1 FROM {};
         SET foreign_key_checks = 0;
         INSERT INTO items VALUES (999, 777, 1, 1);
         SET foreign_key_checks = 1",
        numbers(12),
        numbers(60),
        numbers(180)
    ));
    pair
}

/// Each table, its columns in ClickHouse, and the same in MySQL with the tenant as `org_id`.
const JOINS: [[&str; 3]; 4] = [
    ["orgs", "id", "SELECT id, id AS org_id FROM orgs"],
    ["customers", "id, org_id", "SELECT id, org_id FROM customers"],
    ["orders", "id, org_id", "SELECT o.id, org_id FROM orders o LEFT JOIN customers c ON c.id = customer_id"],
    [
        "items",
        "id, order_id, org_id",
        "SELECT i.id, order_id, org_id FROM items i LEFT JOIN orders o ON o.id = order_id
         LEFT JOIN customers c ON c.id = customer_id",
    ],
];

/// The tables must hold exactly the rows that meet the condition, each under its tenant.
#[track_caller]
fn assert_joined(pair: &Pair, tables: &[&str], condition: &str, after: &Outcome) {
    after.ok();
    for table in tables {
        let [_, columns, join] = JOINS.iter().find(|[name, ..]| name == table).unwrap();
        let source = format!("SELECT {columns} FROM ({join}) AS joined WHERE {condition}");
        assert_same(pair, &source, &format!("SELECT {columns} FROM {table}"), after);
    }
}

#[track_caller]
fn assert_same(pair: &Pair, mysql: &str, clickhouse: &str, after: &Outcome) {
    if let Some(difference) = Comparison::new(mysql, clickhouse).difference(pair) {
        panic!("{difference}\nafter\n{after}");
    }
}

const ALL: [&str; 4] = ["orgs", "customers", "orders", "items"];

#[test]
fn each_row_arrives_once_under_its_tenant_on_both_routes() {
    let pair = shop();
    let cli = Cli::new(&pair).config(CONFIG);
    cli.run("copy --create --tenant 1 --dry-run").ok().says("IN (SELECT `id` FROM");
    for route in ROUTES {
        let copied = cli.run(&format!("copy --create --tenant 1 --tenant 2 --checksum --route {route}"));
        assert_joined(&pair, &ALL, "org_id IN (1, 2)", &copied);
        assert_same(&pair, "SELECT id FROM products", "SELECT id FROM products", &copied);
        copied.says("9 of 9 copied");
        pair.mysql("UPDATE customers SET org_id = 3 - org_id WHERE id = 3");
    }
    cli.run("verify --tenant 1 --table items").exits(1);
    pair.mysql("UPDATE customers SET org_id = 2 WHERE id = 3");
    for line in ["verify --checksum", "diff", "status --max-age 1h"] {
        cli.run(&format!("{line} --tenant 1 --tenant 2")).ok();
    }
    cli.run("doctor --tenant 1").ok().says("4 of 5, none without an index");
}

#[test]
fn a_whole_copy_fills_the_tenant_column_of_a_target_that_lacked_it() {
    let pair = shop();
    Cli::new(&pair).run("copy --create --table items").ok();
    let cli = Cli::one_tunnel(&pair).config(CONFIG).flag("--table=items");
    cli.run("diff").exits(1).says("org_id");
    cli.run("copy --tenant 1").refused().says("copy the whole table once, with --add-columns");
    cli.run("copy --tenant 1 --add-columns").refused().says("181 rows from before it had org_id");
    pair.clickhouse("ALTER TABLE items ADD COLUMN org_id Nullable(Int32)");
    cli.run("copy --tenant 1").refused().says("181 rows from before it had org_id");
    pair.clickhouse("ALTER TABLE items DROP COLUMN org_id");

    assert_joined(&pair, &["items"], "TRUE", &cli.run("copy --add-columns"));
    assert_eq!(pair.clickhouse("SELECT count() FROM items WHERE org_id IS NULL"), "4");
    assert_joined(&pair, &["items"], "TRUE", &cli.run("copy --tenant 1"));
}

#[test]
fn composite_and_text_keys_match_as_mysql_joins_them() {
    let pair = database();
    pair.mysql(
        "CREATE TABLE boxes (id INT PRIMARY KEY, site INT, code VARCHAR(9), tenant_id VARCHAR(9), UNIQUE (site, code));
         CREATE TABLE `box parts` (id INT PRIMARY KEY, site INT, `box code` VARCHAR(9));
         INSERT INTO boxes VALUES (1, 1, 'a', 'acme'), (2, 2, 'a', 'o''hara'), (3, 1, 'b', 'other');
         INSERT INTO `box parts` VALUES (1, 1, 'a'), (2, 1, 'A'), (3, 2, 'A'), (4, 1, 'b'), (5, NULL, 'a')",
    );
    let cli = Cli::new(&pair).config(
        r#"tables."box parts" = { parent = "boxes", via = ["site", "box code"], parent_key = ["site", "code"] }"#,
    );
    for route in ROUTES {
        cli.run(&format!("copy --create --checksum --tenant acme --tenant o'hara --route {route}")).ok();
        let found = pair.clickhouse("SELECT id, tenant_id FROM `box parts` ORDER BY id FORMAT TSVRaw");
        assert_eq!(found, "1\tacme\n2\tacme\n3\to'hara");
    }
    cli.run("doctor").ok().says("ADD INDEX (`site`, `box code`)");
    cli.run("copy --tenant ACME").refused().says("collation takes 'acme'");
}

#[test]
fn a_child_is_one_moment_while_its_parents_move() {
    let pair = shop();
    // Enough for several key ranges, each with rows of every customer.
    pair.mysql(&format!("INSERT INTO items SELECT 1000 + n, 1 + n % 59, 1, 1 FROM {}", numbers(54_000)));
    pair.mysql("ANALYZE TABLE items");
    let cli = Cli::new(&pair).config(CONFIG);
    let rotate = |_| pair.mysql("UPDATE customers SET org_id = 1 + org_id % 3");
    for flags in ["--route stream", "--route server --tenant 1 --tenant 2 --tenant 3"] {
        let line = format!("copy --create --table items --jobs 4 {flags}");
        repeating(Duration::from_millis(10), rotate, || cli.run(&line)).ok();
        // At any one moment, all customers have been rotated equally often.
        let found = pair.clickhouse(
            "SELECT count(), uniqExact(id), uniqExact((org_id + 3 - (1 + order_id % 12) % 3) % 3) FROM items",
        );
        assert_eq!(found, "54181\t54181\t1", "{flags}");
    }
    // A scan would read every item, and the indexes lead to this order's three.
    pair.mysql(
        "INSERT INTO orgs VALUES (4); INSERT INTO customers VALUES (99, 4, 'a');
         UPDATE orders SET customer_id = 99 WHERE id = 60",
    );
    let reads = || -> u64 {
        let of_items = "performance_schema.table_io_waits_summary_by_table WHERE OBJECT_SCHEMA = DATABASE() AND OBJECT_NAME = 'items'";
        pair.mysql_value(&format!("SELECT COUNT_FETCH FROM {of_items}")).parse().unwrap()
    };
    let before = reads();
    cli.run("copy --table items --tenant 4").ok().says("3 rows");
    assert!((3..100).contains(&(reads() - before)), "{} rows were read", reads() - before);
}
