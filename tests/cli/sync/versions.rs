//! `--version-column`.

use super::{BY_VERSION, EVERY_CHANGE, Syncer, fill_items};
use crate::contacts::{assert_tenant_matches, contacts, fingerprint};
use crate::support::{Cli, assert_no_staging, database, numbers};

#[test]
fn every_kind_of_change_is_found_on_both_routes_and_through_one_tunnel() {
    for way in ["--route server", "--route stream", ""] {
        let pair = database();
        fill_items(&pair, 100);
        let cli = if way.is_empty() { Cli::one_tunnel(&pair) } else { Cli::new(&pair) };
        let sync =
            Syncer::with(cli.config("[tables.items]\nversion_column = 'updated_at'"), "--tenant 1", way)
                .started();
        sync.applies(0);
        pair.mysql(&format!("SET sql_log_bin = 0; {EVERY_CHANGE}"));
        sync.cli.run(&format!("{} --dry-run", sync.line())).ok().says("would be compared");
        sync.applies(9);
        sync.applies(0);
        assert_no_staging(&pair);
    }
}

#[test]
fn an_index_that_holds_the_versions_is_read_in_place_of_the_rows() {
    let pair = database();
    fill_items(&pair, 100);
    pair.mysql("ALTER TABLE items ADD KEY changed (updated_at), ADD KEY by_org (org_id, updated_at)");
    let syncers = [
        ("whole", "", "", "TRUE", "changed"),
        ("tenant", "", "--tenant 1", "org_id = 1", "by_org"),
        ("filtered", "where = 'amount > 3'", "", "amount > 3", ""),
    ]
    .map(|(target, filter, scope, rows, index)| {
        let cli = Cli::new(&pair).config(&format!("[tables.items]\ntarget = '{target}'\n{filter}"));
        (Syncer::with(cli, scope, BY_VERSION).expecting_items(rows, target).started(), index)
    });
    pair.mysql(EVERY_CHANGE);
    for (sync, index) in syncers {
        let script = sync.cli.run(&format!("{} --dry-run", sync.line()));
        let hinted = script.ok().stdout.split_once("FORCE INDEX (`").map(|(_, rest)| rest.split('`').next());
        assert_eq!(hinted.flatten().unwrap_or_default(), index);
        sync.exact().never_says("full copy").never_says(": 0 rows");
    }
}

#[test]
fn a_gone_row_is_deleted_in_its_tenant_alone() {
    let pair = contacts(300);
    let sync = Syncer::of_contacts(&pair, BY_VERSION).started();
    let others = fingerprint(&pair, "org_id IS NULL OR org_id != '42'");
    pair.mysql("DELETE FROM contacts WHERE id IN (1, 2); UPDATE contacts SET visits = 0, updated_at = '2001-01-01' WHERE id = 4");
    sync.applies(3);
    assert_tenant_matches(&pair, 42);
    assert_eq!(fingerprint(&pair, "org_id IS NULL OR org_id != '42'"), others);
}

#[test]
fn a_second_update_within_one_tick_is_not_lost() {
    for (kind, old, tick, future) in [
        ("DATETIME", "'2025-01-01'", "'2025-06-01 12:00:00'", "'2200-01-01'"),
        ("TIMESTAMP NULL", "NULL", "'2025-06-01 12:00:00'", "'2038-01-01'"),
        ("DATE", "'2025-01-01'", "'2025-06-01'", "'2200-01-01'"),
        ("INT", "1", "1748779200", "2"),
    ] {
        let pair = database();
        pair.mysql(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, n INT, updated_at {kind});
             INSERT INTO t VALUES (1, 0, {old}), (2, 0, {tick}), (3, 0, {future})"
        ));
        let sync = Syncer::new(&pair, "--table t", BY_VERSION).started();
        for change in
            ["n = 1 WHERE id = 2", &format!("n = 2, updated_at = {tick} WHERE id = 1"), "n = 3 WHERE id = 1"]
        {
            pair.mysql(&format!("UPDATE t SET {change}"));
            sync.exact().never_says("full copy").never_says(": 0 rows");
        }
    }
}

#[test]
fn rows_that_were_loaded_in_one_tick_are_not_read_for_ever() {
    let pair = database();
    pair.mysql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, updated_at DATETIME NOT NULL); INSERT INTO t SELECT n, NOW() FROM {}; ANALYZE TABLE t",
        numbers(5000)
    ));
    let sync = Syncer::new(&pair, "--table t", BY_VERSION).started();
    pair.mysql("DELETE FROM t WHERE id = 1");
    sync.applies(1);
    pair.mysql("UPDATE t SET updated_at = '2001-01-01'");
    sync.copies("a reload is cheaper");
}

#[test]
fn a_column_that_cannot_be_a_version_is_refused() {
    let pair = database();
    fill_items(&pair, 10);
    let cli = Cli::new(&pair);
    cli.run("sync --create --table items --version-column updated").refused().says("updated_at");
    cli.run("sync --create --table items --version-column status").refused().says("varchar");
    Syncer::new(&pair, "--table items", "").started();
    pair.mysql("CREATE TABLE plain (id INT PRIMARY KEY)");
    let sync = Syncer::new(&pair, "--all", BY_VERSION);
    sync.copies("first run");
    sync.exact().says("items: 0 rows changed, by updated_at").says("plain: 0 rows changed, by the binlog");
    Syncer::new(&pair, "--table items", "").copies("another way");
}
