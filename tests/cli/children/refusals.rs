//! A way to a tenant that is wrong, or not the only one, is refused before anything is written.

use super::shop;
use crate::support::{Cli, clickhouse_tables};

#[test]
fn a_wrong_parent_is_refused_with_its_cause() {
    let pair = shop();
    pair.mysql(
        "CREATE TABLE tags (code VARCHAR(9) COLLATE utf8mb4_bin PRIMARY KEY, kind INT, org_id INT);
         CREATE TABLE notes (id INT PRIMARY KEY, code VARCHAR(9) COLLATE utf8mb4_general_ci, kind INT)",
    );
    for (config, cause) in [
        ("items = { parent = 'order', via = 'order_id' }", "did you mean `orders`"),
        ("orders = { parent = 'customers', via = 'custmer_id' }", "did you mean `customer_id`"),
        ("items = { parent = 'orders' }", "orders, the parent of items, has no tenant"),
        ("items = { via = 'order_id' }", "and no `parent`"),
        ("items = { parent = 'orders', via = 1 }", "a list of names"),
        ("items = { parent = 'orders', shared = true }", "both `parent` and `shared`"),
        ("items.parent = 'orders'\norders = { parent = 'items', via = 'id' }", "items → orders → items"),
        ("notes = { parent = 'tags' }", "0 foreign keys to tags, and no `via`"),
        ("notes = { parent = 'tags', via = ['code', 'kind'] }", "its key is (`code`)"),
        ("notes = { parent = 'tags', via = 'kind', parent_key = 'kind' }", "is not unique"),
        ("notes = { parent = 'tags', via = 'kind' }", ", and code is varchar(9)"),
        ("notes = { parent = 'tags', via = 'code' }", "has the collation utf8mb4_general_ci"),
        ("tags = { parent = 'customers', via = 'kind' }", "tags has a column `org_id`"),
    ] {
        let cli = Cli::new(&pair).config(&format!("[tables]\n{config}"));
        cli.run("copy --create --tenant 1").refused().says(cause);
    }
    assert_eq!(clickhouse_tables(&pair), [""; 0]);
}
