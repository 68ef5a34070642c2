//! `sync` follows what happens to a child's parents.

use super::{CONFIG, assert_joined, shop};
use crate::support::Cli;

const CHANGES: [&str; 4] = [
    "UPDATE customers SET org_id = 2 WHERE id = 3; UPDATE customers SET org_id = 3 WHERE id = 4",
    "DELETE FROM customers WHERE id = 6; UPDATE orders SET customer_id = 1 WHERE id IN (8, 60)",
    "INSERT INTO orders VALUES (777, 9); INSERT INTO items VALUES (501, 777, 1, 1)",
    "UPDATE items SET order_id = 8, version = 2 WHERE id IN (1, 2, 3); INSERT INTO items VALUES (500, 8, 1, 1)",
];

fn follows_every_change(flags: &str, condition: &str) {
    let pair = shop();
    let (cli, line) = (Cli::new(&pair).config(CONFIG), format!("sync --create --table items {flags}"));
    cli.run(&line).ok().says("full copy");
    for change in CHANGES {
        pair.mysql(change);
        assert_joined(&pair, &["items"], condition, cli.run(&line).never_says("full copy"));
    }
}

#[test]
fn tenants_follow_moves_cascades_and_adoptions_without_a_full_copy() {
    follows_every_change("--tenant 1 --tenant 2", "org_id IN (1, 2)");
}

#[test]
fn a_whole_table_follows_them_too() {
    follows_every_change("", "TRUE");
}

#[test]
fn a_version_column_follows_them_too() {
    follows_every_change("--tenant 2 --version-column version", "org_id = 2");
}

#[test]
fn new_parents_cost_only_their_children_unless_they_adopt_an_orphan() {
    let pair = shop();
    pair.mysql("SET foreign_key_checks = 0; INSERT INTO orders VALUES (777, 88); SET foreign_key_checks = 1");
    let (cli, line) = (Cli::new(&pair).config(CONFIG), "sync --create --table items --format json");
    cli.run(line).ok();
    pair.mysql(
        "INSERT INTO customers VALUES (50, 1, 'a'); UPDATE customers SET name = 'b';
         INSERT INTO orders VALUES (70, 50); INSERT INTO items VALUES (500, 70, 1, 1)",
    );
    let round = cli.run(line);
    assert_joined(&pair, &["items"], "TRUE", &round);
    assert_eq!(round.json()["tables"][0]["moment"]["method"], "caught-up", "{round}");
    // Item 999 gets a grandparent, and no count changes.
    pair.mysql("INSERT INTO customers VALUES (88, 2, 'a')");
    cli.run("verify --table items --checksum").exits(1).says("a new parent has given a tenant");
    assert_joined(&pair, &["items"], "TRUE", &cli.run(line));
}

#[test]
fn a_parent_without_snapshots_makes_a_full_copy() {
    let pair = crate::support::database();
    pair.mysql(
        "CREATE TABLE lists (id INT PRIMARY KEY, org_id INT) ENGINE = MyISAM;
         CREATE TABLE tasks (id INT PRIMARY KEY, list_id INT);
         INSERT INTO lists VALUES (1, 1), (2, 2); INSERT INTO tasks VALUES (10, 1), (20, 2)",
    );
    let cli = Cli::new(&pair).config("tables.tasks = { parent = 'lists', via = 'list_id' }");
    cli.run("sync --create --tenant 1").ok().says("its parent lists is a MyISAM table");
    assert_eq!(pair.clickhouse("SELECT id, org_id FROM tasks"), "10\t1");
    cli.run("copy --tenant 1 --consistent").refused().says("lists cannot be read at the moment");
}
