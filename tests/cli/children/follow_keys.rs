//! `--follow-keys` and `init` find in the foreign keys what the config would say.

use std::fs;

use super::{ALL, assert_joined, assert_same, shop};
use crate::support::{Cli, clickhouse_tables};

#[test]
fn foreign_keys_give_the_same_rows_as_the_config_that_init_writes() {
    let pair = shop();
    let cli = Cli::new(&pair);
    assert_joined(&pair, &["orgs"], "org_id = 1", &cli.run("copy --create --table orgs --tenant 1"));
    let copied = cli.run("copy --create --all --follow-keys --tenant 1");
    assert_joined(&pair, &ALL, "org_id = 1", &copied);
    assert_same(&pair, "SELECT id FROM products", "SELECT id FROM products", &copied);
    assert!(copied.says("migrations").stdout.trim_end().ends_with("; 1 table left out"), "{copied}");

    cli.run("init").ok();
    let config = fs::read_to_string(cli.path("clickferry.toml")).unwrap();
    for keys in [
        "[tables.items]\nparent = \"orders\"\nvia = \"order_id\"\n",
        "[tables.orgs]\ntenant_column = \"id\"\n",
        "[tables.products]\n# Guess: ",
    ] {
        assert!(config.contains(keys), "{keys}\n{config}");
    }
    let copied = cli.run("copy --all --tenant 2 --format json");
    assert_joined(&pair, &ALL, "org_id IN (1, 2)", &copied);
    assert_eq!(copied.json()["left_out"], serde_json::json!(["migrations"]));

    cli.run("init --force --table items").ok().says("with 3 tables");
    cli.run("verify --tenant 2").ok();
}

#[test]
fn paths_that_disagree_and_cycles_ask_for_a_parent() {
    let pair = shop();
    pair.mysql(
        "CREATE TABLE refunds (id INT PRIMARY KEY, order_id INT, customer_id INT NOT NULL,
           FOREIGN KEY (order_id) REFERENCES orders (id), FOREIGN KEY (customer_id) REFERENCES customers (id));
         INSERT INTO refunds VALUES (1, 2, 3), (2, NULL, 3), (3, 2, 1)",
    );
    let (cli, refunds) = (Cli::new(&pair), "copy --create --follow-keys --table refunds --tenant 1");
    cli.run(refunds).refused().says("disagree").says("set `parent` under [tables.refunds]");
    assert_eq!(clickhouse_tables(&pair), [""; 0]);
    pair.mysql("DELETE FROM refunds WHERE id = 3");
    cli.run(refunds).ok();
    assert_eq!(pair.clickhouse("SELECT id, org_id FROM refunds ORDER BY id"), "1\t1\n2\t1");

    pair.mysql("ALTER TABLE orders ADD last_item INT, ADD FOREIGN KEY (last_item) REFERENCES items (id)");
    let items = "copy --create --follow-keys --table items --tenant 1";
    cli.run(items).refused().says("items → orders → items form a cycle").says("[tables.orders]");
    cli.run("init --config draft.toml").ok();
    let draft = fs::read_to_string(cli.path("draft.toml")).unwrap();
    assert!(
        draft.contains("# Guess: refunds has several paths") && draft.contains("form a cycle"),
        "{draft}"
    );
    assert_joined(
        &pair,
        &["items"],
        "org_id = 1",
        &cli.run("copy --create --config draft.toml --table items --tenant 1"),
    );
    assert_joined(
        &pair,
        &["items"],
        "org_id = 1",
        &cli.config("tables.orders.parent = 'customers'").run(items),
    );
}
