//! Targets as they are found in production: partitions, merging engines, TTL, views, policies.

use clickferry_sandbox::{ClickHouse, Pair, Sandbox};

use super::gate::Moment;
use super::orders::{COLUMNS, COPY_TENANT, EVERYTHING, Orders, SHARED_PARTS, Step, TENANT, on_both_routes};
use crate::support::{CLICKHOUSE_URL, Cli, assert_no_staging, database, wait_until};

const COPY_WHOLE: &str = "copy --table orders --replace";

fn definition(orders: &Orders) -> String {
    orders.clickhouse("SHOW CREATE TABLE orders")
}

#[test]
fn every_layout_is_refreshed_and_keeps_its_definition() {
    let layouts = [
        ("MergeTree PARTITION BY org_id ORDER BY id", "REPLACE PARTITION"),
        ("MergeTree PARTITION BY toYYYYMM(day) ORDER BY id", "EXCHANGE TABLES"),
        ("MergeTree PARTITION BY (org_id, toYYYYMM(day)) ORDER BY id", "EXCHANGE TABLES"),
        ("MergeTree PARTITION BY org_id % 2 ORDER BY id", "EXCHANGE TABLES"),
        ("MergeTree PARTITION BY org_id % 16 ORDER BY id", "EXCHANGE TABLES"),
        ("ReplacingMergeTree(version) ORDER BY (org_id, id)", "EXCHANGE TABLES"),
        ("SummingMergeTree(version) ORDER BY (org_id, id)", "in place, because its engine"),
        (
            "MergeTree ORDER BY id TTL day + INTERVAL 100 YEAR SETTINGS index_granularity = 64 COMMENT 'ours'",
            "EXCHANGE TABLES",
        ),
        (
            "MergeTree PRIMARY KEY org_id ORDER BY (org_id, cityHash64(id))
             TTL day + INTERVAL 100 YEAR
             SETTINGS index_granularity = 64, enable_block_number_column = 1 COMMENT 'ours'",
            "in place, because its rows carry block numbers",
        ),
    ];
    for (engine, statement) in layouts {
        let orders = Orders::with_target(database(), &format!("ENGINE = {engine}"));
        // Tenant 17 shares `org_id % 16` with tenant 1, and the tenant's last month is gone.
        orders.clickhouse("INSERT INTO orders VALUES (5000, 17, 1, '2024-01-01')");
        orders.mysql("DELETE FROM orders WHERE day >= '2024-03-01'");
        let (before, cli) = (definition(&orders), Cli::new(&orders));
        cli.run(&format!("{COPY_TENANT} --dry-run")).ok().says(statement);
        for (copy, scope) in [(COPY_TENANT, TENANT), (COPY_WHOLE, EVERYTHING)] {
            orders.refreshes(scope, || {
                cli.run(copy).ok();
            });
        }
        assert_eq!(definition(&orders), before);
    }
}

#[test]
fn a_tenant_that_is_gone_is_removed_only_on_request() {
    for step in Step::ALL {
        let orders = Orders::for_step(database(), step);
        orders.mysql(&format!("DELETE FROM orders WHERE {}", step.scope()));
        let cli = Cli::new(&orders);
        orders.keeps(|| {
            cli.run(step.command()).refused().says("--allow-shrink");
        });
        orders.refreshes(step.scope(), || {
            cli.run(&format!("{} --allow-shrink", step.command())).ok();
        });
    }
}

#[test]
fn projections_indexes_and_computed_columns_hold_the_new_rows() {
    on_both_routes(|route| {
        let orders = Orders::without_target(database());
        orders.clickhouse(&format!(
            "CREATE TABLE orders ({COLUMNS}, twice Int64 MATERIALIZED version * 2,
               next Int64 ALIAS version + 1, INDEX versions version TYPE minmax,
               PROJECTION totals (SELECT org_id, sum(version) GROUP BY org_id)) {SHARED_PARTS}"
        ));
        orders.insert_old_rows();
        orders.refreshes(TENANT, || {
            orders.cli(route).run(COPY_TENANT).ok();
        });
        let totals = "SELECT org_id, sum(version) FROM orders GROUP BY org_id ORDER BY org_id
                      SETTINGS force_optimize_projection = 1";
        assert_eq!(orders.clickhouse(totals), "1\t800\n2\t400\n3\t400");
        let computed = "SELECT sum(twice), sum(next) FROM orders WHERE version = 2";
        assert_eq!(orders.clickhouse(computed), "1600\t1200");
    });
}

#[test]
fn a_row_that_breaks_a_constraint_is_refused_before_anything_is_deleted() {
    for step in Step::ALL {
        let orders = Orders::for_step(database(), step);
        orders.clickhouse("ALTER TABLE orders ADD CONSTRAINT sane CHECK version < 100");
        orders.mysql("UPDATE orders SET version = 100 WHERE id = 600");
        orders.keeps(|| {
            Cli::new(&orders).run(step.command()).refused().says("sane");
        });
    }
}

#[test]
fn rows_past_their_ttl_do_not_fail_the_copy() {
    for (copy, scope) in [(COPY_TENANT, TENANT), (COPY_WHOLE, EVERYTHING)] {
        let orders = Orders::without_target(database());
        orders.mysql("UPDATE orders SET day = '2100-01-01' WHERE id % 2 = 0");
        orders.clickhouse(&format!(
            "CREATE TABLE orders ({COLUMNS}) {SHARED_PARTS} TTL day + INTERVAL 1 DAY
             SETTINGS merge_with_ttl_timeout = 0"
        ));
        for _ in 0..2 {
            Cli::new(&orders).run(copy).ok().says("TTL");
            let alive = orders.source(&format!("{scope} AND id % 2 = 0"));
            // No OPTIMIZE: the parts must know their own expiry.
            wait_until("the old rows expire", || orders.target(EVERYTHING) == alive);
        }
        assert_no_staging(&orders);
    }
}

#[test]
fn a_replacing_key_that_would_merge_distinct_rows_is_refused() {
    let orders = Orders::with_target(database(), "ENGINE = ReplacingMergeTree ORDER BY (org_id, day)");
    for copy in [COPY_TENANT, COPY_WHOLE] {
        orders.keeps(|| {
            Cli::new(&orders).run(copy).refused().says("ReplacingMergeTree");
        });
    }
}

#[test]
fn a_merging_key_that_two_tenants_share_is_refused() {
    for engine in ["ReplacingMergeTree", "SummingMergeTree(version)"] {
        let orders = Orders::with_target(database(), &format!("ENGINE = {engine} ORDER BY id"));
        orders.refreshes(TENANT, || {
            Cli::new(&orders).run(COPY_TENANT).ok();
        });
        orders.clickhouse("INSERT INTO orders VALUES (5000, 9, 1, '2024-01-01')");
        orders.mysql("INSERT INTO orders VALUES (5000, 1, 1, '2024-01-01')");
        orders.keeps(|| {
            Cli::new(&orders).run(COPY_TENANT).refused().says("tenant");
        });
    }
}

#[test]
fn a_summing_target_may_add_rows_up() {
    let engine = "ENGINE = SummingMergeTree(version) ORDER BY (org_id, day)";
    let orders = Orders::with_target(database(), engine);
    for _ in 0..2 {
        Cli::new(&orders).run(COPY_TENANT).ok();
        let sums = "SELECT org_id, sum(version) FROM orders GROUP BY org_id ORDER BY org_id";
        assert_eq!(orders.clickhouse(sums), "1\t800\n2\t400\n3\t400");
    }
}

#[test]
fn a_collapsing_target_takes_its_sign_from_a_default() {
    for engine in ["CollapsingMergeTree(sign)", "VersionedCollapsingMergeTree(sign, version)"] {
        let orders = Orders::without_target(database());
        orders.clickhouse(&format!(
            "CREATE TABLE orders ({COLUMNS}, sign Int8 DEFAULT 1) ENGINE = {engine} ORDER BY (org_id, id)"
        ));
        orders.insert_old_rows();
        orders.refreshes(TENANT, || {
            Cli::new(&orders).run(COPY_TENANT).ok();
        });
        assert_eq!(orders.target_in("orders FINAL", TENANT), orders.source(TENANT));
    }
}

#[test]
fn a_sign_that_a_collapsing_target_cannot_merge_is_refused() {
    let orders = Orders::without_target(database());
    orders.clickhouse(&format!(
        "CREATE TABLE orders ({COLUMNS}, sign Int8) ENGINE = CollapsingMergeTree(sign) ORDER BY (org_id, id)"
    ));
    orders.keeps(|| {
        Cli::new(&orders).run(COPY_TENANT).refused().says("sign");
    });
}

#[test]
fn a_first_load_fires_views_and_a_refresh_must_choose() {
    let orders = Orders::for_step(database(), Step::DeleteThenInsert);
    orders.clickhouse("TRUNCATE TABLE orders");
    let (cli, fed) = (Cli::new(&orders), || orders.clickhouse("SELECT count() FROM feed"));
    cli.run(COPY_TENANT).ok();
    assert_eq!(fed(), "400");
    orders.change_source();
    orders.keeps(|| {
        cli.run(COPY_TENANT).refused().says("feed").says("--views");
    });
    for (choice, rows) in [("skip", "400"), ("fire", "800")] {
        orders.change_source();
        orders.refreshes(TENANT, || {
            cli.run(&format!("{COPY_TENANT} --views {choice}")).ok();
        });
        assert_eq!(fed(), rows);
    }
}

#[test]
fn a_broken_mutation_of_someone_else_is_refused_before_it_can_hold_up_our_delete() {
    let orders = Orders::new();
    orders.clickhouse("ALTER TABLE orders UPDATE version = throwIf(id > 0) WHERE 1");
    let outcome = Cli::new(&orders).run(COPY_TENANT);
    outcome.refused().says("KILL MUTATION");
    assert_eq!(orders.clickhouse("SELECT count(), max(version) FROM orders"), "1200\t1");
    assert_no_staging(&orders);
}

#[test]
fn a_schema_change_just_ahead_of_the_delete_stops_it() {
    let orders = Orders::for_step(database(), Step::InPlace);
    let (gate, cli) = orders.gated("server");
    orders.keeps(|| {
        gate.stop(Moment::Before, Step::InPlace.statement());
        let run = gate.caught(cli.spawn(COPY_TENANT));
        orders.clickhouse("ALTER TABLE orders ADD COLUMN added UInt8");
        gate.release();
        run.wait().refused().says("columns changed").says("Nothing was changed");
    });
}

#[test]
fn an_insert_that_fails_behind_its_delete_keeps_staging_for_the_rerun() {
    let step = Step::DeleteThenInsert;
    let orders = Orders::for_step(database(), step);
    orders.clickhouse(
        "CREATE MATERIALIZED VIEW broken ENGINE = Null AS SELECT throwIf(id > 0) AS x FROM orders",
    );
    let cli = Cli::new(&orders);
    orders.refreshes(TENANT, || {
        cli.run(step.command()).refused().says("staging is kept").never_says("Nothing was changed");
        orders.clickhouse("DROP TABLE broken");
        cli.run(step.command()).ok();
    });
}

#[test]
fn rows_that_we_did_not_put_there_need_replace() {
    let orders = Orders::new();
    let cli = Cli::new(&orders);
    orders.keeps(|| {
        cli.run("copy --table orders").refused().says("--replace");
    });
    cli.run(COPY_WHOLE).ok();
    cli.run("copy --table orders").ok();

    let other = Orders::without_target(database());
    let from_other = Cli::new(&other).env(CLICKHOUSE_URL, orders.clickhouse_url());
    other.change_source();
    orders.keeps(|| {
        from_other.run(COPY_TENANT).refused().says(orders.name()).says("--replace");
    });

    orders.clickhouse("ALTER TABLE orders ADD COLUMN note String");
    cli.run(COPY_TENANT).ok();
    orders.clickhouse("ALTER TABLE orders UPDATE note = 'by hand' WHERE id = 3");
    orders.keeps(|| {
        cli.run(COPY_TENANT).refused().says("note").says("--replace");
    });
    cli.run("copy --table orders --tenant 2").ok();
}

#[test]
fn a_row_policy_needs_a_work_database() {
    let clickhouse = ClickHouse::builder()
        .users_xml(
            "<users><viewer><password/><profile>default</profile>
               <databases><guarded><orders><filter>org_id = 2</filter></orders></guarded></databases>
             </viewer></users>",
        )
        .start();
    let pair = Pair::named(&Sandbox::shared().mysql, &clickhouse, "guarded");
    let orders = Orders::with_target(pair, SHARED_PARTS);
    orders.keeps(|| {
        Cli::new(&orders).run(COPY_TENANT).refused().says("work_database");
    });
    clickhouse.query("CREATE DATABASE work");
    let cli = Cli::new(&orders).config("[clickhouse]\nwork_database = \"work\"");
    for (copy, scope) in [(COPY_TENANT, TENANT), (COPY_WHOLE, EVERYTHING)] {
        orders.refreshes(scope, || {
            cli.run(copy).ok();
        });
    }
    // A user who cannot see all rows can neither count nor check what a copy replaces.
    let filtered = orders.clickhouse_url().replace("default@", "viewer@");
    orders.change_source();
    orders.keeps(|| {
        cli.env(CLICKHOUSE_URL, filtered).run(COPY_TENANT).refused().says("row polic");
    });
}

#[test]
fn a_full_disk_is_refused_before_the_load() {
    let reserved = "<storage_configuration><disks><default>
                      <keep_free_space_bytes>1000000000000000000</keep_free_space_bytes>
                    </default></disks></storage_configuration>";
    let clickhouse = ClickHouse::builder().config_xml(reserved).start();
    let orders = Orders::without_target(Pair::new(&Sandbox::shared().mysql, &clickhouse));
    orders.clickhouse(&format!("CREATE TABLE orders ({COLUMNS}) {SHARED_PARTS}"));
    orders.keeps(|| {
        Cli::new(&orders).run(COPY_TENANT).refused().says("--skip-disk-check");
    });
}
