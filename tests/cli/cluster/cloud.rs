//! Two ordinary replicas with `cloud_mode` on. They share no working tables, as Cloud's do, so each run keeps to one.

use clickferry_sandbox::Cluster;

use super::{BY_DELETE, COPY_ALL, Database, REPLICATED, Site};
use crate::safety::gate::Moment;
use crate::safety::grants::documented;
use crate::safety::orders::{COLUMNS, COPY_TENANT, LOAD};
use crate::support::CLICKHOUSE_URL;

#[test]
fn a_run_swaps_and_looks_at_all_replicas_or_is_refused() {
    let grants = documented("loader", "*");
    let cluster = Cluster::start_with(&["default"], |node| {
        node.users_xml("<profiles><default><cloud_mode>1</cloud_mode></default></profiles>").user(
            "local",
            "",
            &Vec::from_iter(grants.iter().map(String::as_str)),
        )
    });
    let site = Site::without_target(&cluster.nodes, Database::Atomic);
    site.clickhouse(&format!("CREATE TABLE orders ON CLUSTER default ({COLUMNS}) ENGINE = {REPLICATED}"));
    site.through(0).run(COPY_ALL).ok();
    site.change_tenant();
    site.through(0).run("doctor").ok().says("ClickHouse Cloud");
    let url = format!("http://local@127.0.0.1:{}/{}", site.nodes[0].port(), site.name());
    site.through(0).env(CLICKHOUSE_URL, url).run(COPY_TENANT).refused().says("GRANT READ ON REMOTE");

    let (gate, cli) = site.gated_through(0);
    gate.stop(Moment::Before, LOAD);
    let holder = gate.caught(cli.spawn(COPY_TENANT));
    site.through(1).run(COPY_TENANT).refused().says(&holder.pid().to_string());
    gate.release();
    holder.wait().ok().never_says(BY_DELETE);
    site.assert_exact();
    assert!(gate.count("KILL QUERY ON CLUSTER default") > 0);
}
