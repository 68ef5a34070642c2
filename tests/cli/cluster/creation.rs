//! A missing table on a cluster.

use super::{COPY_ALL, Database, Site, shared};
use crate::safety::orders::{COLUMNS, COPY_TENANT, SHARED_PARTS, TENANT};
use crate::support::Cli;

const ENGINES: &str =
    "SELECT name, engine FROM system.tables WHERE database = currentDatabase() ORDER BY name";
const BOTH_REPLICATED: &str = "_clickferry_ledger\tReplicatedMergeTree\norders\tReplicatedMergeTree";

#[test]
fn it_is_created_replicated_on_every_node() {
    for database in [Database::Atomic, Database::Replicated] {
        for (line, scope) in [(COPY_TENANT, TENANT), ("copy --table orders", "TRUE")] {
            let site = Site::without_target(&shared()[..2], database);
            for node in [0, 1] {
                site.change_source();
                site.through(node).run(&format!("{line} --create")).ok().never_says("note:");
                (0..2).for_each(|node| assert_eq!(site.rows_on(node, "TRUE"), site.source(scope)));
            }
            (0..2).for_each(|node| assert_eq!(site.on(node, ENGINES), BOTH_REPLICATED));
        }
    }
}

#[test]
fn where_several_clusters_would_do_it_asks_for_one() {
    let site = Site::without_target(shared(), Database::Atomic);
    site.through(0).run(COPY_ALL).refused().says("two, one").says("--cluster");
    site.through(0).run(&format!("{COPY_ALL} --cluster three")).refused().says("choose from: two, one");
    assert_eq!(site.on(0, ENGINES), "");
    site.through(0).run(&format!("{COPY_ALL} --cluster one --dry-run")).ok().says("ON CLUSTER `one`");
    site.through(0)
        .run(&format!("{COPY_TENANT} --create --cluster one --dry-run"))
        .ok()
        .says("REPLACE PARTITION")
        .never_says("Delete, then");
    site.through(0).config("[clickhouse]\ncluster = 'two'").run(COPY_ALL).ok();
    site.assert_exact();
    site.change_source();
    site.through(3).run(COPY_ALL).ok();
    site.assert_exact();
}

#[test]
fn a_database_of_one_node_gets_a_plain_table_and_the_output_says_so() {
    let site = Site::without_target(&shared()[..1], Database::Atomic);
    Cli::new(&site).run(COPY_ALL).ok().says("on this server alone");
    assert_eq!(site.on(0, ENGINES), "_clickferry_ledger\tMergeTree\norders\tMergeTree");
}

#[test]
fn a_plain_table_in_a_replicated_database_is_refused_and_the_hint_mends_it() {
    let site = Site::without_target(&shared()[..2], Database::Replicated);
    site.create(&format!("orders ({COLUMNS}) {SHARED_PARTS}"));
    site.clickhouse(&format!("DROP TABLE {}", site.through(0).run(COPY_ALL).hinted("DROP TABLE ", ";")));
    site.through(0).run(COPY_ALL).ok();
    site.assert_exact();
}
