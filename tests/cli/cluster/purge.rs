//! `purge` on every replica and shard.

use super::{Database, REPLICATED, Site, shared};
use crate::safety::gate::Moment;
use crate::safety::orders::{COPY_TENANT, TENANT};

#[test]
fn the_tenant_goes_from_every_node_and_so_do_working_tables() {
    let sites = [
        Site::replicated(shared(), Database::Replicated, REPLICATED),
        Site::replicated(shared(), Database::Atomic, REPLICATED),
        Site::sharded(shared(), Database::Atomic, REPLICATED, "id"),
    ];
    for site in sites {
        let is_atomic = site.database == Database::Atomic;
        // A run through another node has died with the tenant in its staging.
        let (gate, cli) = site.gated_through(usize::from(is_atomic));
        gate.stop(Moment::After, crate::safety::orders::LOAD);
        drop(gate.caught(cli.spawn(COPY_TENANT)));
        gate.cut();
        site.through(0).run("purge --tenant 1").ok().says("400 rows removed");
        let left =
            format!("SELECT count() FROM {} WHERE {TENANT} SETTINGS apply_deleted_mask = 0", site.stored);
        (0..site.nodes.len()).for_each(|node| assert_eq!(site.on(node, &left), "0"));
        site.assert_no_working_tables();
        site.mysql(&format!("DELETE FROM orders WHERE {TENANT}"));
        site.through(1).run("copy --table orders --tenant 2").ok().never_says(super::BY_DELETE);
        site.assert_exact();
    }
}
