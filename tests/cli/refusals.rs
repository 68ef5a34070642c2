//! Copies that would probably destroy something wanted, and the flag that allows each.

use crate::contacts::{COPY, assert_tenant_matches, contacts, fingerprint};
use crate::support::{Cli, MYSQL_URL, assert_no_staging, clickhouse_tables, database};

#[test]
fn a_source_with_under_half_the_rows_needs_allow_shrink() {
    let pair = contacts(1200);
    let cli = Cli::new(&pair);
    cli.run(COPY).ok();
    pair.mysql("DELETE FROM contacts WHERE id > 600");
    cli.run(COPY).ok();

    for kept in [240, 0] {
        let before = fingerprint(&pair, "1");
        pair.mysql(&format!("DELETE FROM contacts WHERE id > {kept}"));
        let refusal = cli.run(COPY);
        assert_eq!(fingerprint(&pair, "1"), before);
        assert_no_staging(&pair);
        match kept {
            0 => Cli::new(&pair)
                .config(&format!("[tables.contacts]\n{}", refusal.hinted("set ", " for it")))
                .run(COPY),
            _ => cli.run(&format!("{COPY} {}", refusal.hinted_flag())),
        }
        .ok();
        assert_tenant_matches(&pair, 42);
    }
}

#[test]
fn a_small_scope_may_shrink_or_empty_unless_its_table_says_otherwise() {
    let pair = contacts(5);
    let cli = Cli::new(&pair);
    cli.run(COPY).ok();
    for kept in [1, 0] {
        pair.mysql(&format!("DELETE FROM contacts WHERE id > {kept}"));
        let before = fingerprint(&pair, "1");
        Cli::new(&pair).config("tables.contacts.allow_shrink = 0").run(COPY).refused().says("--allow-shrink");
        assert_eq!(fingerprint(&pair, "1"), before);
        cli.run(COPY).ok();
        assert_eq!(pair.clickhouse("SELECT countIf(org_id = '42') FROM contacts"), kept.to_string());
    }
}

#[test]
fn a_whole_table_copy_over_rows_of_others_needs_replace() {
    let pair = contacts(30);
    let cli = Cli::new(&pair);
    let flag = cli.run("copy --table contacts").hinted_flag();
    assert_eq!(pair.clickhouse("SELECT count() FROM contacts"), "5");
    cli.run(&format!("copy --table contacts {flag}")).ok();
    cli.run("copy --table contacts").ok();
    assert_eq!(pair.clickhouse("SELECT count() FROM contacts"), "30");

    pair.clickhouse("INSERT INTO contacts (id, org_id) VALUES (99, 'theirs')");
    cli.run("copy --table contacts").refused().says("--replace");
    assert_eq!(pair.clickhouse("SELECT count() FROM contacts"), "31");
    cli.run(COPY).ok();
    assert_eq!(pair.clickhouse("SELECT count() FROM contacts"), "31");
}

#[test]
fn a_whole_table_copy_over_our_own_tenant_copies_needs_no_flag() {
    let pair = contacts(30);
    pair.clickhouse("TRUNCATE TABLE contacts");
    let cli = Cli::new(&pair);
    cli.run(&format!("{COPY} --tenant 420")).ok();
    cli.run("copy --table contacts").ok();
    assert_eq!(pair.clickhouse("SELECT count() FROM contacts"), "30");
}

#[test]
fn rows_from_a_database_of_another_name_need_replace() {
    let (pair, other) = (contacts(30), contacts(33));
    Cli::new(&pair).run(COPY).ok();
    let from_other = Cli::new(&pair).env(MYSQL_URL, other.mysql_url());
    for line in [COPY, "copy --table contacts"] {
        from_other.run(line).refused().says("--replace");
    }
    from_other.run(COPY).says(pair.name()).says(other.name());
    assert_tenant_matches(&pair, 42);

    from_other.run("copy --table contacts --tenant 420").ok();
    from_other.run(&format!("{COPY} --replace")).ok();
    from_other.run(COPY).ok();
    let rows = pair.clickhouse("SELECT countIf(org_id = '42') FROM contacts");
    assert_eq!(rows, "22");
}

#[test]
fn values_written_into_a_clickhouse_only_column_need_replace() {
    for column in ["label String", "label String DEFAULT 'none'"] {
        let pair = contacts(30);
        pair.clickhouse(&format!("ALTER TABLE contacts ADD COLUMN {column}"));
        let label = |tenant: &str| {
            pair.clickhouse(&format!(
                "ALTER TABLE contacts UPDATE label = 'vip' WHERE org_id = '{tenant}' AND id < 3
                 SETTINGS mutations_sync = 2"
            ));
        };
        let labelled = || pair.clickhouse("SELECT countIf(label = 'vip') FROM contacts");
        let cli = Cli::new(&pair);
        cli.run(COPY).ok();
        label("other");
        cli.run(COPY).ok();

        label("42");
        cli.run(COPY).refused().says("label").says("--replace");
        assert_eq!(labelled(), "3");
        cli.run(&format!("{COPY} --replace")).ok();
        assert_eq!(labelled(), "1");
    }
}

#[test]
fn a_missing_target_with_a_namesake_elsewhere_needs_create() {
    let (pair, elsewhere) = (database(), database());
    pair.mysql("CREATE TABLE namesake (id INT PRIMARY KEY); INSERT INTO namesake VALUES (1)");
    elsewhere.clickhouse("CREATE TABLE namesake ORDER BY id AS SELECT 7 AS id");
    let cli = Cli::new(&pair);
    let copy = cli.run("copy --table namesake");
    copy.refused().says(elsewhere.name()).says("--create");
    assert!(!clickhouse_tables(&pair).contains(&"namesake".into()));
    cli.run("copy --table namesake --create").ok();

    pair.clickhouse("TRUNCATE TABLE namesake");
    cli.run("copy --table namesake").ok().says(elsewhere.name());
    assert_eq!(pair.clickhouse("SELECT id FROM namesake"), "1");

    pair.clickhouse("DROP TABLE namesake");
    elsewhere.clickhouse("TRUNCATE TABLE namesake");
    cli.run("copy --table namesake").ok();
}

#[test]
fn a_namesake_with_other_columns_is_no_obstacle() {
    let (pair, elsewhere) = (database(), database());
    pair.mysql("CREATE TABLE homonym (id INT PRIMARY KEY, org_id INT, name TEXT, at DATE); INSERT INTO homonym (id) VALUES (1)");
    for (columns, is_its_copy) in [
        ("1 AS id, 'x' AS message, 2 AS level", false),
        ("1 AS id, 2 AS org_id, 'x' AS message", false),
        ("1 AS id", false),
        ("1 AS ID, 2 AS org_id, 'x' AS name, 3 AS _sync_version", true),
    ] {
        elsewhere
            .clickhouse(&format!("CREATE OR REPLACE TABLE homonym ORDER BY tuple() AS SELECT {columns}"));
        pair.clickhouse("DROP TABLE IF EXISTS homonym");
        Cli::new(&pair).run("copy --table homonym").exits(if is_its_copy { 2 } else { 0 });
        assert_eq!(pair.try_clickhouse("SELECT id FROM homonym").is_ok_and(|id| id == "1"), !is_its_copy);
    }
}

#[test]
fn an_expression_over_a_character_that_unicode_lacks_is_refused_as_its_column_is() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(9) CHARSET cp1250); INSERT INTO t VALUES (1, x'E8'), (2, x'81')");
    let config = "[tables.t]\ncolumns.v.from = 'TRIM(v)'";
    for cli in [Cli::new(&pair).flag("--route=stream"), Cli::one_tunnel(&pair)] {
        cli.config(config).run("copy --create --checksum").refused().says("id = 2");
    }
    pair.mysql("DELETE FROM t WHERE id = 2");
    Cli::new(&pair).config(config).run("copy --create --checksum").ok();
    assert_eq!(pair.clickhouse("SELECT v FROM t"), "č");
}
