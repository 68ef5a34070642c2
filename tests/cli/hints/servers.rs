//! Hints about the state of a server: mutations, disks, shards, grants and the binlog.

use clickferry_sandbox::{ClickHouse, Mysql, Pair, READER, Sandbox};

use super::{hint, phrase};
use crate::safety::cluster::{CLUSTER, sharded_orders};
use crate::safety::orders::{COPY_TENANT, EVERYTHING, Orders, SHARED_PARTS, TENANT};
use crate::support::Cli;

#[test]
fn a_broken_mutation_is_ended_by_the_printed_statement() {
    let orders = Orders::new();
    let cli = Cli::new(&orders);
    orders.refreshes(TENANT, || {
        orders.clickhouse("ALTER TABLE orders UPDATE version = throwIf(id > 0) WHERE 1");
        orders.clickhouse(phrase(hint(cli.run(COPY_TENANT).refused()), "KILL MUTATION"));
        cli.run(COPY_TENANT).ok();
    });
}

#[test]
fn an_estimate_of_disk_that_is_too_high_can_be_skipped() {
    const COPY_WHOLE: &str = "copy --table orders";
    let orders = Orders::new();
    // MySQL's statistics claim 60 TB. Without a key, the table is still read in one range.
    orders.mysql(
        "ALTER TABLE orders DROP PRIMARY KEY, DROP KEY org_id, STATS_AUTO_RECALC = 0;
         UPDATE mysql.innodb_table_stats SET n_rows = 1200, clustered_index_size = 4000000000
         WHERE database_name = DATABASE(); FLUSH TABLES orders",
    );
    let cli = Cli::new(&orders);
    orders.clickhouse("TRUNCATE TABLE orders");
    orders.refreshes(EVERYTHING, || {
        assert!(hint(cli.run(COPY_WHOLE).refused()).contains("--skip-disk-check"));
        cli.run(&format!("{COPY_WHOLE} --skip-disk-check")).ok();
    });
}

#[test]
fn a_distributed_target_is_changed_on_its_shards_and_always_fires_its_views() {
    let shards = ClickHouse::start_cluster::<2>(CLUSTER);
    let (orders, config) = sharded_orders(&Sandbox::shared().mysql, &shards);
    let cli = Cli::new(&orders).config(&config);
    for (change, line) in [
        ("MODIFY version BIGINT NOT NULL", "copy --table orders --recreate"),
        ("ADD extra INT NOT NULL DEFAULT 5", "copy --table orders --tenant 1 --add-columns"),
    ] {
        orders
            .mysql(&format!("ALTER TABLE orders {change}; UPDATE orders SET version = version + 3000000000"));
        let refusal = cli.run(line);
        let local =
            refusal.hinted("`clickferry diff` prints each ALTER; run it for ", " on every shard, then");
        let report = cli.run("diff --table orders --format json").exits(1).json();
        for drift in report["tables"][0]["drift"].as_array().unwrap() {
            let alter = drift["fix"].as_str().unwrap_or_else(|| panic!("no fix in {report:#}"));
            for shard in &shards {
                shard.query(&alter.replace(&format!("`{}`.`orders`", orders.name()), &local));
            }
            orders.clickhouse(alter);
        }
        cli.run("diff --table orders").ok();
        orders.refreshes(TENANT, || {
            cli.run(COPY_TENANT).ok();
        });
    }
    assert_eq!(orders.clickhouse("SELECT sum(extra) FROM orders"), "2000");

    orders.clickhouse("CREATE MATERIALIZED VIEW feed ORDER BY id AS SELECT id FROM orders");
    let refusal = cli.run(&format!("{COPY_TENANT} --views skip"));
    assert_eq!(hint(refusal.refused()), "use --views fire, or detach the views meanwhile");
    for (meanwhile, views) in
        [(["SELECT 1"; 2], "fire"), (["DETACH TABLE feed", "ATTACH TABLE feed"], "skip")]
    {
        orders.change_source();
        orders.clickhouse(meanwhile[0]);
        orders.refreshes(TENANT, || {
            cli.run(&format!("{COPY_TENANT} --views {views}")).ok();
        });
        orders.clickhouse(meanwhile[1]);
        assert_eq!(orders.clickhouse("SELECT count() FROM feed"), "400", "{views}");
    }
}

#[test]
fn doctor_s_fixes_for_a_work_database_and_a_binlog_and_the_ways_past_an_unseen_lag() {
    let mysql = Mysql::builder().arg("--binlog-format=MIXED").start();
    let orders = Orders::with_target(Pair::new(&mysql, &Sandbox::shared().clickhouse), SHARED_PARTS);
    let work = format!("{}_work", orders.name());
    let cli = Cli::new(&orders).config(&format!("[clickhouse]\nwork_database = '{work}'"));
    let report = cli.run("doctor --format json").refused().json();
    let fixes =
        report["checks"].as_array().unwrap().iter().flat_map(|check| check["fixes"].as_array().unwrap());
    let fixes = fixes.map(|fix| fix.as_str().unwrap()).collect::<Vec<_>>().join("; ");
    orders.clickhouse(phrase(&fixes, "CREATE DATABASE"));
    let (setting, flag) = phrase(&fixes, "set binlog_format").split_once(", or use ").unwrap();
    let follows_changes = |flags: &str| {
        let sync = format!("sync --table orders --tenant 1 {flags}");
        cli.run(&sync).ok();
        orders.mysql("UPDATE orders SET version = version + 1 WHERE id = 3");
        orders.refreshes(TENANT, || {
            cli.run(&sync).ok().never_says("full copy");
        });
    };
    follows_changes(&format!("{flag} version"));
    mysql.execute(&setting.replace("set ", "SET GLOBAL "));
    follows_changes("");

    for leaves_it_out in [true, false] {
        orders.change_source();
        mysql.execute(&format!("REVOKE REPLICATION CLIENT, REPLICATION SLAVE ON *.* FROM {READER}"));
        let lagging = format!("{COPY_TENANT} --max-lag 5s");
        cli.run(&lagging).refused().says("with REPLICATION CLIENT, or leave out --max-lag");
        orders.refreshes(TENANT, || {
            if !leaves_it_out {
                mysql.execute(&format!("GRANT REPLICATION CLIENT ON *.* TO {READER}"));
            }
            cli.run(if leaves_it_out { COPY_TENANT } else { &lagging }).ok();
        });
    }
    orders.clickhouse(&format!("DROP DATABASE {work}"));
}
