//! An Iceberg table as the source: one snapshot, with its equality deletes applied.

use std::fs;
use std::path::PathBuf;

use clickferry_sandbox::{ClickHouse, S3, S3_ACCESS_KEY, S3_SECRET, write_iceberg_table};

use crate::support::{CLICKHOUSE_URL, Cli};

/// The base rows, and eleven commits, so that `v12` must sort after `v9`.
const NEWEST: u32 = 12;
const EXPECTED: &str = "id Int64, tenant_id Int32, status Nullable(String), amount Nullable(Decimal(12, 2)), \
    big Nullable(Decimal(20, 0)), ratio Nullable(Float64), raw Nullable(String), paid Nullable(UInt8), \
    due Nullable(Date32), updated_at Nullable(String), born_at Nullable(String)";

struct Lake {
    clickhouse: ClickHouse,
    table: PathBuf,
}

impl Lake {
    fn new() -> Self {
        let clickhouse = ClickHouse::start();
        let table = clickhouse.user_files().join("lake/orders");
        write_iceberg_table(&table, 200, NEWEST - 1, 30);
        Self { clickhouse, table }
    }

    /// No MySQL URL is set.
    fn cli(&self, location: &str) -> Cli {
        Cli::unconfigured()
            .env(CLICKHOUSE_URL, self.clickhouse.url("default"))
            .flag("--iceberg")
            .flag(location)
    }

    fn local(&self) -> Cli {
        self.cli(self.table.to_str().unwrap())
    }

    /// Makes `version` the table's newest commit.
    fn show(&self, version: u32) {
        for each in 1..=NEWEST {
            let shown = self.table.join(format!("metadata/v{each}.metadata.json"));
            let hidden = self.table.join(format!("expected/v{each}"));
            let _ = if each <= version { fs::rename(hidden, shown) } else { fs::rename(shown, hidden) };
        }
    }

    #[track_caller]
    fn assert_holds(&self, table: &str, version: u32, condition: &str) {
        let rest = "amount, big, reinterpretAsUInt64(ratio), paid, due";
        let expected = self.clickhouse.query(&format!(
            "SELECT id, tenant_id, status, {rest}, raw, updated_at, born_at
             FROM file('{}/expected/{version}.tsv', TSV, '{EXPECTED}') WHERE {condition} ORDER BY id
             SETTINGS precise_float_parsing = 1",
            self.table.display()
        ));
        let found = self.clickhouse.query(&format!(
            "SELECT id, tenant_id, status, {rest}, lower(hex(raw)), toString(updated_at), toString(born_at, 'UTC')
             FROM {table} WHERE {condition} ORDER BY id"
        ));
        assert!(expected.lines().count() > 5);
        assert_eq!(found, expected);
    }
}

#[test]
fn a_snapshot_arrives_exactly_and_sync_follows_it() {
    let lake = Lake::new();
    let cli = lake.local();
    lake.show(3);
    cli.run("copy --table orders --dry-run").ok().says("icebergLocal").says("iceberg_snapshot_id = 1003");
    cli.run("copy --table orders --checksum").ok().says("(Iceberg)");
    lake.assert_holds("orders", 3, "1");
    assert_eq!(
        lake.clickhouse.query("SELECT sorting_key FROM system.tables WHERE name = 'orders'"),
        "tenant_id, id"
    );
    cli.run("diff --table orders").ok();

    lake.show(NEWEST);
    cli.run("verify --table orders --checksum").exits(1).says("differs in").never_says("MySQL");
    cli.run("copy --table orders --tenant 3").ok();
    lake.assert_holds("orders", NEWEST, "tenant_id = 3");
    lake.assert_holds("orders", 3, "tenant_id != 3");

    let uuid = || lake.clickhouse.query("SELECT uuid FROM system.tables WHERE name = 'orders'");
    lake.show(9);
    cli.run("sync --table orders").ok();
    lake.assert_holds("orders", 9, "1");
    let loaded = uuid();
    cli.run("sync --table orders").ok();
    assert_eq!(uuid(), loaded, "an unchanged snapshot is not loaded again");
    lake.show(NEWEST);
    cli.run("sync --table orders").ok();
    lake.assert_holds("orders", NEWEST, "1");
    cli.run("verify --table orders --checksum").ok();

    lake.clickhouse.query(&format!("CREATE TABLE mounted ENGINE = IcebergLocal('{}')", lake.table.display()));
    lake.cli("default.mounted").run("copy --table by_name").ok();
    lake.assert_holds("by_name", NEWEST, "1");
}

#[test]
fn casts_guard_an_existing_target_and_bad_input_changes_nothing() {
    let lake = Lake::new();
    let cli = lake.local();
    for (column, kind) in [
        ("amount", "UInt8"),
        ("big", "Int64"),
        ("born_at", "DateTime('UTC')"),
        ("due", "Date"),
        ("ratio", "Float32"),
    ] {
        lake.clickhouse.query(&format!(
            "CREATE OR REPLACE TABLE narrow (id Int64, tenant_id String, {column} Nullable({kind})) ENGINE = MergeTree ORDER BY id"
        ));
        lake.clickhouse.query("INSERT INTO narrow (id, tenant_id) VALUES (0, '3')");
        cli.run("copy --table narrow --tenant 3").refused().says(&format!("narrow.{column}")).says("(id = ");
        assert_eq!(lake.clickhouse.query("SELECT groupArray(id) FROM narrow"), "[0]");
    }
    cli.run("copy --table orders --route stream").refused().says("only ClickHouse");
    cli.run("copy --all").refused().says("--table");
    cli.run("copy --table orders --tenant 3x").refused().says("no value");
    lake.cli(lake.clickhouse.user_files().join("lake").to_str().unwrap())
        .run("copy --table orders")
        .refused()
        .says("metadata");
    lake.cli("default.narrow").run("copy --table orders").refused().says("no Iceberg table");
    lake.local().config("[tables.orders]\nwhere = 'id > 1'").run("copy").refused().says("where");
    let masked =
        |mask: &str| lake.local().config(&format!("[tables.masked]\ncolumns.status.mask = '{mask}'"));
    masked("hash").env("CLICKFERRY_MASK_KEY", "Wombat-key").run("copy").refused().says("cannot be hashed");
    masked("null").run("copy --checksum").ok();
    assert_eq!(lake.clickhouse.query("SELECT count() > 0, count(status) FROM masked"), "1\t0");
    assert_eq!(lake.clickhouse.query("EXISTS orders"), "0");
}

#[test]
fn a_table_on_s3_is_read_with_a_secret_that_stays_hidden() {
    let lake = Lake::new();
    let s3 = S3::serve(lake.clickhouse.user_files());
    let cli = |secret: &str| {
        let keyed = lake.cli(&s3.url("lake/orders")).env("CLICKFERRY_S3_ACCESS_KEY_ID", S3_ACCESS_KEY);
        keyed.env("CLICKFERRY_S3_SECRET_ACCESS_KEY", secret).secret(secret)
    };
    cli("Wombat-wrong-secret").run("copy --table orders").refused();
    cli(S3_SECRET).run("copy --table orders --dry-run").ok();
    cli(S3_SECRET).run("copy --table orders").ok();
    lake.assert_holds("orders", NEWEST, "1");
    lake.clickhouse.query("SYSTEM FLUSH LOGS");
    let log = lake.clickhouse.query("SELECT query, exception, Settings FROM system.query_log");
    assert!(log.contains("icebergS3") && !log.contains(S3_SECRET));
}
