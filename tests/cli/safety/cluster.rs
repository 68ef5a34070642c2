//! A Distributed target over two real servers.

use clickferry_sandbox::{ClickHouse, Mysql, Pair, Sandbox};

use super::gate::{Gate, Moment};
use super::orders::{COLUMNS, COPY_TENANT, EVERYTHING, Orders, SHARED_PARTS, Step, TENANT};
use crate::support::{Cli, ROUTES};

pub const CLUSTER: &str = "both";

/// `orders` spreads over `orders_local` on both shards. Returns the config that names them.
pub fn sharded_orders(mysql: &Mysql, shards: &[ClickHouse; 2]) -> (Orders, String) {
    let orders = Orders::without_target(Pair::new(mysql, &shards[0]));
    let name = orders.name();
    shards[1].query(&format!("CREATE DATABASE {name}"));
    for shard in shards {
        shard.query(&format!("CREATE TABLE {name}.orders_local ({COLUMNS}) {SHARED_PARTS}"));
    }
    orders.clickhouse(&format!(
        "CREATE TABLE orders AS orders_local ENGINE = Distributed({CLUSTER}, {name}, orders_local, id)"
    ));
    orders.insert_old_rows();
    let urls = shards.each_ref().map(|shard| shard.url(name));
    (orders, format!("[clickhouse]\nshard_urls = {urls:?}"))
}

#[test]
fn a_distributed_target_is_replaced_on_every_shard() {
    let shards = ClickHouse::start_cluster::<2>(CLUSTER);
    let (orders, config) = sharded_orders(&Sandbox::shared().mysql, &shards);
    for route in ROUTES {
        let cli = orders.cli(route).config(&config);
        for (copy, scope) in [(COPY_TENANT, TENANT), ("copy --table orders --replace", EVERYTHING)] {
            orders.change_source();
            orders.refreshes(scope, || {
                cli.run(copy).ok();
            });
        }
    }
    let odd = format!("SELECT count(), sum(id % 2) FROM {}.orders_local", orders.name());
    assert_eq!(shards[1].query(&odd), "600\t600");

    orders.change_source();
    orders.refreshes(TENANT, || _ = Cli::new(&orders).run(COPY_TENANT).ok().never_says("by delete"));

    // Through a tunnel the shards cannot be reached, and ON CLUSTER needs Keeper, which these servers lack.
    orders.change_source();
    let (_tunnel, cli) = orders.gated("server");
    cli.run(&format!("{COPY_TENANT} --dry-run")).ok().says("ON CLUSTER");
    orders.keeps(|| {
        cli.run(COPY_TENANT).refused().says("shard_urls");
    });

    // A list that misses a shard would leave that shard's old rows beside the new.
    let first = shards[0].url(orders.name());
    for urls in [vec![&first], vec![&first, &first]] {
        let cli = Cli::new(&orders).config(&format!("[clickhouse]\nshard_urls = {urls:?}"));
        orders.keeps(|| {
            cli.run(COPY_TENANT).refused().says("shard_urls");
        });
    }

    let (gate, cli) = orders.gated("server");
    let cli = cli.config(&config);
    let retype = |kind| {
        let local = format!("{}.orders_local", orders.name());
        shards[1].query(&format!("ALTER TABLE {local} MODIFY COLUMN version {kind}"));
    };
    orders.keeps(|| {
        retype("Int8");
        cli.run(COPY_TENANT).refused().says("version Int32");
        retype("Int32");
    });

    orders.refreshes(TENANT, || {
        gate.stop(Moment::Before, Step::Swap.statement());
        let run = gate.caught(cli.spawn(COPY_TENANT));
        shards[1].kill();
        gate.release();
        run.wait().refused();
        shards[1].restart();
        cli.run(COPY_TENANT).ok();
    });
}

#[test]
fn a_dead_runs_swap_that_reaches_a_shard_after_the_rerun_changes_nothing() {
    let shards = ClickHouse::start_cluster::<2>(CLUSTER);
    let (orders, config) = sharded_orders(&Sandbox::shared().mysql, &shards);
    let gate = Gate::start(shards[1].port());
    let config = config.replace(&shards[1].url(orders.name()), &orders.clickhouse_url_at(gate.port()));
    let cli = Cli::new(&orders).config(&config);
    orders.refreshes(TENANT, || {
        gate.stop(Moment::Before, Step::Swap.statement());
        drop(gate.caught(cli.spawn(COPY_TENANT)));
        cli.run(COPY_TENANT).ok().says("repairing");
        gate.deliver();
    });
}
