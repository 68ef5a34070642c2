//! Children beside the other ways to say which rows: all tenants, homes, masks and `purge`.

use super::{ALL, CONFIG, assert_joined, assert_same, shop};
use crate::support::{Cli, database};

#[test]
fn all_tenants_arrive_with_their_children_and_a_purge_takes_those_too() {
    let pair = shop();
    let cli = Cli::new(&pair).config(CONFIG);
    assert_joined(&pair, &ALL, "org_id IS NOT NULL", &cli.run("copy --create --all-tenants"));

    Cli::new(&pair).run("purge --tenant 2 --dry-run").exits(1).says("shared = true");
    let purged = cli.run("purge --tenant 2");
    assert_joined(&pair, &ALL, "org_id IN (1, 3)", &purged);
    assert_same(&pair, "SELECT id FROM products", "SELECT id FROM products", &purged);
    assert_joined(&pair, &ALL, "org_id IN (1, 3)", &cli.run("copy --all-tenants"));
    assert_joined(&pair, &ALL, "org_id IN (1, 3)", &cli.run("sync --all-tenants --table items"));
}

#[test]
fn a_tenants_own_database_needs_no_parents_and_a_shared_table_comes_once() {
    let pair = database();
    let prefix = format!("{}_shop_", pair.name());
    for tenant in [1, 2] {
        pair.mysql(&format!(
            "CREATE DATABASE {prefix}{tenant}; USE {prefix}{tenant};
             CREATE TABLE products (id INT PRIMARY KEY); INSERT INTO products VALUES (5);
             CREATE TABLE orders (id INT PRIMARY KEY); INSERT INTO orders VALUES (1);
             CREATE TABLE items (id INT PRIMARY KEY, order_id INT); INSERT INTO items VALUES ({tenant}, 1)"
        ));
    }
    let cli = Cli::new(&pair).config(&format!(
        "mysql.databases = '{prefix}{{tenant}}'
         tables.items = {{ parent = 'orders', via = 'order_id' }}
         tables.products.shared = true"
    ));
    cli.run("copy --all --create").ok().says("5 of 5 copied");
    for line in ["copy --all --tenant 2", "sync --all", "verify --all --checksum", "copy --table products"] {
        cli.run(line).ok();
        assert_eq!(pair.clickhouse("SELECT tenant, id FROM items ORDER BY id"), "1\t1\n2\t2");
        assert_eq!(pair.clickhouse("SELECT * FROM products"), "5");
    }
    pair.mysql(&format!("UPDATE {prefix}2.products SET id = 6"));
    cli.run("copy --table products --tenant 2").refused().says("this source has other data");
    assert_eq!(pair.clickhouse("SELECT * FROM products"), "5");
}

#[test]
fn a_masked_link_still_finds_the_tenant_and_a_masked_tenant_is_not_passed_on() {
    let pair = shop();
    let masking = |config: String| Cli::new(&pair).config(&config).env("CLICKFERRY_MASK_KEY", "k".repeat(32));
    let cli = masking(CONFIG.replace("[tables.orders]", "columns.org_id.mask = 'hash'\n[tables.orders]"));
    cli.run("copy --create").refused().says("customers.org_id is masked");

    let cli = masking(CONFIG.replace("[tables.items]", "columns.customer_id.mask = 'hash'\n[tables.items]"));
    for line in ["copy --create --checksum", "copy", "sync"] {
        assert_joined(&pair, &ALL, "org_id = 1", &cli.run(&format!("{line} --tenant 1")));
        assert_eq!(pair.clickhouse("SELECT DISTINCT length(customer_id) FROM orders"), "64");
    }
}
