//! Targets on a ClickHouse with several disks.

use clickferry_sandbox::{ClickHouse, Pair, Sandbox};

use crate::safety::orders::{COPY_TENANT, EVERYTHING, Orders, TENANT};
use crate::support::Cli;

const OWN_DISKS: &str = "<custom_local_disks_base_directory>/</custom_local_disks_base_directory>";

/// The target defines a disk of its own, in the server's folder.
fn on_inline_disk(clickhouse: &ClickHouse, engine: &str) -> Orders {
    let pair = Pair::new(&Sandbox::shared().mysql, clickhouse);
    let path = clickhouse.user_files().join(pair.name());
    std::fs::create_dir(&path).unwrap();
    let engine =
        format!("ENGINE = {engine} SETTINGS disk = disk(type = local, path = '{}/')", path.display());
    Orders::with_target(pair, &engine)
}

#[test]
fn a_target_with_an_inline_disk_is_refreshed_and_stays_on_it() {
    let clickhouse = ClickHouse::builder().config_xml(OWN_DISKS).start();
    for (engine, copy, scope) in [
        ("MergeTree ORDER BY id", COPY_TENANT, TENANT),
        ("MergeTree ORDER BY id", "copy --table orders --replace", EVERYTHING),
        ("MergeTree PARTITION BY org_id ORDER BY id", COPY_TENANT, TENANT),
        ("ReplacingMergeTree ORDER BY id", COPY_TENANT, TENANT),
    ] {
        let orders = on_inline_disk(&clickhouse, engine);
        orders.refreshes(scope, || {
            Cli::new(&orders).run(copy).ok();
        });
        let elsewhere = "SELECT count() FROM system.parts
                         WHERE database = currentDatabase() AND table = 'orders' AND disk_name = 'default'";
        assert_eq!(orders.clickhouse(elsewhere), "0", "{engine}");
    }
}

#[test]
fn room_is_looked_for_on_the_table_s_own_disk_and_for_what_a_delete_rewrites() {
    let clickhouse = ClickHouse::builder().config_xml(OWN_DISKS).start();
    let roomy = on_inline_disk(&clickhouse, "MergeTree ORDER BY id");
    let [crowded, new] =
        [(); 2].map(|()| Orders::without_target(Pair::new(&Sandbox::shared().mysql, &clickhouse)));
    crowded.clickhouse(
        "CREATE TABLE orders ENGINE = MergeTree ORDER BY id AS
         SELECT toInt64(cityHash64(number)) AS id, toInt32(multiIf(number < 400, 2, number % 3 = 0, 1, 3)) AS org_id,
           toInt32(rand()) AS version, toDate('2024-01-01') AS day
         FROM numbers(300000)",
    );
    let full = "<clickhouse><storage_configuration><disks><default>
                  <keep_free_space_bytes>1000000000000000000</keep_free_space_bytes>
                </default></disks></storage_configuration></clickhouse>";
    std::fs::write(clickhouse.user_files().join("config.d/full.xml"), full).unwrap();
    clickhouse.restart();

    crowded.keeps(|| {
        let needed_mib = |tenant: u8| -> f64 {
            let refusal =
                Cli::new(&crowded).run(&format!("copy --table orders --tenant {tenant} --allow-shrink"));
            let (_, amount) =
                refusal.refused().says("--skip-disk-check").stderr.split_once("needs about ").unwrap();
            amount.split_once(" MiB").unwrap().0.parse().unwrap()
        };
        // A few rows are masked. Without a third of its rows, the table is written anew.
        assert!(needed_mib(2) == 1.0 && needed_mib(1) > 2.0);
    });
    Cli::new(&new).run(&format!("{COPY_TENANT} --create")).refused().says("--skip-disk-check");
    Cli::new(&roomy).run(&format!("{COPY_TENANT} --dry-run")).ok();
    Cli::new(&roomy).run("doctor").says("on `default`").says("free some");
}
