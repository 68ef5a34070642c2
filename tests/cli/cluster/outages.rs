//! Replicas that are down, behind or stalled, and Keeper that is away.

use std::time::Duration;

use clickferry_sandbox::Cluster;

use super::{BY_DELETE, COPY_ALL, Database, REPLICATED, SWAP, Site, shared, side_by_side};
use crate::safety::gate::Moment;
use crate::safety::orders::{COPY_TENANT, TENANT};
use crate::support::wait_until;

#[test]
fn a_run_finishes_or_keeps_the_old_rows_and_says_why() {
    side_by_side(&[
        ("nodes down", &with_nodes_down),
        ("merges stopped", &with_merges_stopped_on_the_other_replica),
        ("behind", &through_a_replica_that_is_behind),
        ("frozen", &with_a_replica_that_hangs),
        ("Keeper away", &with_keeper_away),
    ]);
}

fn with_nodes_down() {
    let only_replicated = "<profiles><default><database_replicated_allow_only_replicated_engine>1\
        </database_replicated_allow_only_replicated_engine></default></profiles>";
    let nodes = Cluster::start_with(&["one", "two"], |node| node.users_xml(only_replicated));
    let (nodes, _keeper) = (nodes.nodes, nodes.keeper);
    let sharded = Site::sharded(&nodes, Database::Atomic, REPLICATED, "id");
    let [atomic, replicated] = [Database::Atomic, Database::Replicated]
        .map(|database| Site::replicated(&nodes, database, REPLICATED));
    let (atomic, empty) = (atomic.enlarged(), Site::without_target(&nodes[..2], Database::Replicated));
    let queued = || nodes[0].query("SELECT uniqExact(entry) FROM system.distributed_ddl_queue");
    let before = queued();

    [1, 2].into_iter().for_each(|node| nodes[node].kill());
    for site in [&atomic, &replicated] {
        site.stays_whole(400, || _ = site.through(0).run(COPY_TENANT).ok().never_says(BY_DELETE));
        site.assert_exact_on([0]);
    }
    sharded.through(0).run(COPY_TENANT).ok().never_says(BY_DELETE);
    sharded.assert_placed([0, 3]);
    sharded.through(0).run("doctor").ok().says(&format!("Down: 127.0.0.1:{}", nodes[1].tcp_port()));
    for site in [&replicated, &sharded] {
        site.through(0).run("purge --tenant 8").exits(1).says("could not be asked");
    }
    empty.through(0).run(COPY_ALL).refused().says("does not answer");

    nodes[3].kill();
    sharded.change_tenant();
    let old = || sharded.on(0, "SELECT count(), sum(version) FROM orders_local");
    let kept = old();
    sharded.through(0).run(COPY_TENANT).refused().says("shard 2").says("Nothing was changed");
    assert_eq!(old(), kept);
    assert_eq!(queued(), before, "a statement was left in the cluster's queue");

    nodes[1..].iter().for_each(|node| node.restart());
    atomic.assert_exact();
    replicated.assert_exact();
    // The ledger has outlived the node that its rows were written through.
    replicated.on(1, "SYSTEM SYNC REPLICA _clickferry_ledger");
    sharded.through(0).run(COPY_TENANT).ok();
    sharded.assert_placed(0..4);
    nodes[0].kill();
    replicated.change_source();
    replicated.through(1).run(COPY_ALL).ok();
    replicated.assert_exact_on([1]);
}

fn with_merges_stopped_on_the_other_replica() {
    let site = Site::replicated(shared(), Database::Atomic, REPLICATED);
    site.on(1, "SYSTEM STOP MERGES orders");
    site.stays_whole(400, || _ = site.through(0).run(COPY_TENANT).ok());
    site.assert_exact();

    // With another writer it would take a delete, which that replica would not run.
    site.on(0, "INSERT INTO orders VALUES (1, 9, 0, '2024-01-01')");
    let old = site.rows_on(0, TENANT);
    site.change_tenant();
    let refusal = site.through(0).run(COPY_TENANT);
    refusal.says(&site.nodes[1].tcp_port().to_string()).says("Nothing was changed");
    assert_eq!([0, 1].map(|node| site.rows_on(node, TENANT)), [&*old, &*old]);
    site.on(1, &format!("SYSTEM START MERGES {}", refusal.hinted("SYSTEM START MERGES ", ";")));
    site.through(0).run(COPY_TENANT).ok().says(BY_DELETE);
    site.assert_exact();
}

fn through_a_replica_that_is_behind() {
    let site = Site::replicated(shared(), Database::Atomic, REPLICATED);
    site.on(1, "SYSTEM STOP FETCHES orders");
    let old = site.rows_on(1, TENANT);
    site.stays_whole(400, || {
        _ = site.through(0).run(COPY_TENANT).ok().says("the replica r1").says("is behind")
    });
    assert_eq!(site.rows_on(1, TENANT), old);
    site.through(0).run("doctor").ok().says("the replica r1").says("is behind");
    site.through(1).run(COPY_TENANT).refused().says("waiting").says("is behind").says("Nothing was changed");
    site.on(1, "SYSTEM START FETCHES orders");
    site.assert_exact();
}

fn with_a_replica_that_hangs() {
    let cluster = Cluster::start(1);
    let site = Site::replicated(&cluster.nodes, Database::Atomic, REPLICATED);
    cluster.nodes[1].freeze(true);
    let run = site.through(0).run(COPY_TENANT);
    cluster.nodes[1].freeze(false);
    run.ok().never_says(BY_DELETE).says("the replica r1").says("is down");
    site.assert_exact();
}

fn with_keeper_away() {
    let cluster = Cluster::start(1);
    let site = Site::replicated(&cluster.nodes, Database::Atomic, REPLICATED);
    let (gate, cli) = site.gated_through(0);
    site.stays_whole(400, || {
        gate.stop(Moment::Before, SWAP);
        let run = gate.caught(cli.spawn(COPY_TENANT));
        cluster.keeper.freeze(true);
        wait_until("the table is read-only", || {
            site.on(0, "SELECT is_readonly FROM system.replicas WHERE table = 'orders'") == "1"
        });
        gate.release();
        std::thread::sleep(Duration::from_secs(2));
        cluster.keeper.freeze(false);
        run.wait().ok().never_says(BY_DELETE);
    });
    site.assert_exact();
    site.assert_no_working_tables();
}
