//! Bad input gets exit 2 with the cause and a hint, and the target stays as it was.

use clickferry_sandbox::{Proxy, READER_PASSWORD};

use crate::contacts::{COPY, contacts, fingerprint};
use crate::support::{CLICKHOUSE_URL, CLOSED_PORT, Cli, MYSQL_URL, assert_no_staging, database, wait_until};

#[test]
fn unknown_names_and_impossible_tenants() {
    let pair = contacts(30);
    pair.mysql(
        "CREATE TABLE plain (id INT PRIMARY KEY);
         CREATE TABLE both_columns (id INT PRIMARY KEY, org_id INT, tenant_id INT)",
    );
    let before = fingerprint(&pair, "1");
    let cli = Cli::new(&pair);
    for (line, cause) in [
        ("copy --table contcts", "contacts"),
        ("diff --table contcts", "contcts"),
        ("verify --table contcts", "contcts"),
        ("copy", "--table"),
        ("copy --table contacts --tenant 42 --tenant-column orgid", "orgid"),
        ("copy --table contacts --tenant 42 --null-as segmnt=0", "segmnt"),
        ("copy --table contacts --tenant 42abc", "42abc"),
        ("copy --table contacts --tenant 042", "042"),
        ("copy --table contacts --tenant 4.2", "4.2"),
        ("copy --table contacts --tenant=", "org_id"),
        ("copy --table contacts --tenant 9223372036854775808", "9223372036854775808"),
        ("verify --table contacts --tenant 42abc", "42abc"),
        ("copy --table plain --tenant 42", "--tenant-column"),
        ("copy --table both_columns --tenant 42", "--tenant-column"),
        ("copy --table contacts --config missing.toml", "missing.toml"),
    ] {
        cli.run(line).refused().says(cause);
    }
    for line in [
        "copy --table contacts --tenant 42 --jobs 0",
        "copy --table contacts --tenant 42 --route fast",
        "copy --table contacts --tenant 42 --null-as segment",
        "copy --table contacts --all",
    ] {
        cli.run(line).exits(2);
    }
    assert_eq!(fingerprint(&pair, "1"), before);
    assert_no_staging(&pair);
}

#[test]
fn a_tenant_needs_its_column_in_the_target() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY, org_id INT); INSERT INTO t VALUES (1, 300)");
    for column in ["other Int32", "org_id UInt8"] {
        pair.clickhouse(&format!("CREATE OR REPLACE TABLE t (id Int32, {column}) ORDER BY id"));
        // 300 wraps to 44.
        pair.clickhouse("INSERT INTO t VALUES (2, 44)");
        let copy = Cli::new(&pair).run("copy --table t --tenant 300");
        copy.refused().says("org_id");
        assert_eq!(pair.clickhouse("SELECT * FROM t"), "2\t44");
    }
}

#[test]
fn a_bad_config() {
    let pair = contacts(30);
    let before = fingerprint(&pair, "1");
    for (setting, causes) in [
        ("tenant_colum = 'org_id'", &["tenant_colum", "tenant_column", "2"][..]),
        ("target = 'unclosed", &["clickferry.toml", "2"]),
        ("target =\u{a0}'contacts'", &["line 2", "U+00A0"]),
        ("ignore = ['raw_paylod']", &["raw_paylod", "raw_payload"]),
        ("columns.revenu = { null_as = 0 }", &["revenu", "revenue"]),
        ("columns.visits = { lossy = 'wrap' }", &["wrap", "clamp"]),
        ("columns.email = { from = 'LOWER(emial)' }", &["emial"]),
        ("where = ' '", &["tables.contacts.where is empty"]),
        ("where = 'deleted IS NULL'", &["deleted"]),
        ("where = '1) OR (1'", &["line 2", "brackets"]),
    ] {
        let cli = Cli::new(&pair).config(&format!("[tables.contacts]\n{setting}\n"));
        let copy = cli.run(COPY);
        for cause in causes {
            copy.refused().says(cause);
        }
    }
    assert_eq!(fingerprint(&pair, "1"), before);
    assert_no_staging(&pair);
}

#[test]
fn a_wrong_url() {
    const WRONG: &str = "Wrong-Horse-Battery";
    let pair = contacts(30);
    let (mysql, clickhouse) = (pair.mysql_url(), pair.clickhouse_url());
    for (variable, url, cause) in [
        (MYSQL_URL, mysql.replace(READER_PASSWORD, WRONG), "password"),
        (MYSQL_URL, format!("{mysql}_none"), "_none"),
        (MYSQL_URL, mysql.replace("mysql:", "postgres:"), "mysql://"),
        (MYSQL_URL, mysql.replace("127.0.0.1", "[oops"), "URL"),
        (MYSQL_URL, pair.mysql_url_at(CLOSED_PORT), "127.0.0.1:1"),
        (CLICKHOUSE_URL, clickhouse.replace('@', &format!(":{WRONG}@")), "password"),
        (CLICKHOUSE_URL, format!("{clickhouse}_none"), "_none"),
        (CLICKHOUSE_URL, pair.clickhouse_url_at(CLOSED_PORT), "127.0.0.1:1"),
    ] {
        let cli = Cli::new(&pair).env(variable, url).secret(WRONG);
        cli.run(COPY).refused().says(cause);
        cli.run("diff --table contacts").refused().says(cause);
    }
    for variable in [MYSQL_URL, CLICKHOUSE_URL] {
        let cli = Cli::new(&pair).without_env(variable);
        cli.run(COPY).refused().says(variable);
    }
    assert_eq!(pair.clickhouse("SELECT count() FROM contacts"), "5");
}

#[test]
fn a_server_that_accepts_and_says_nothing() {
    let pair = contacts(30);
    let mysql = Proxy::start(pair.mysql_server().port());
    let clickhouse = Proxy::start(pair.clickhouse_server().port());
    mysql.stall();
    clickhouse.stall();
    let clis = [
        Cli::new(&pair).env(MYSQL_URL, pair.mysql_url_at(mysql.port())),
        Cli::new(&pair).env(CLICKHOUSE_URL, pair.clickhouse_url_at(clickhouse.port())),
    ];
    let runs = clis.each_ref().map(|cli| cli.spawn(COPY));
    for (run, proxy) in runs.into_iter().zip([&mysql, &clickhouse]) {
        run.wait().refused().says(&proxy.address());
    }
    assert_eq!(pair.clickhouse("SELECT count() FROM contacts"), "5");
}

#[test]
fn a_flag_is_never_taken_for_a_value() {
    let pair = database();
    pair.mysql(
        "CREATE TABLE t (id INT PRIMARY KEY, org_id VARCHAR(9) NOT NULL);
         INSERT INTO t VALUES (1, '--dry-run'), (2, '-x'), (3, '-5')",
    );
    let cli = Cli::new(&pair);
    let copy = |flags: &str| cli.run(&format!("copy --table t --create {flags}"));
    for flag in
        ["--tenant", "--table", "--tenant-column", "--null-as", "--config", "--mysql", "--iceberg", "--jobs"]
    {
        for next in ["--dry-run", "-q", ""] {
            copy(&format!("{flag} {next}")).refused().says(&format!("{flag}=VALUE"));
        }
    }
    copy("--tenant -x").refused().says("--tenant=-x");
    copy("--tenant --dryrun").refused().says("`--dry-run`");
    copy(&pair.mysql_url()).refused().says("unexpected argument");
    assert_eq!(pair.clickhouse("SHOW TABLES"), "");

    copy("--tenant=-x --tenant -5").ok();
    assert_eq!(pair.clickhouse("SELECT org_id FROM t ORDER BY id"), "-x\n-5");
}

#[test]
fn an_absurd_number_is_refused_with_its_limit() {
    let cli = Cli::unconfigured();
    for (line, limit) in [
        ("sync --every 0s", "at least 10ms"),
        ("sync --every 0", "at least 10ms"),
        ("sync --every 1ns", "at least 10ms"),
        ("sync --every 18446744073709551615", "at most 100 years"),
        ("sync --every 99999999999999999999h", "at most 100 years"),
        ("copy --max-lag 1000years", "at most 100 years"),
        ("status --max-age 1000years", "at most 100 years"),
        ("copy --jobs 10000", "from 1 to 255"),
        ("copy --jobs 0", "from 1 to 255"),
    ] {
        cli.run(line).refused().says(limit);
    }
}

#[test]
fn an_absurd_file_is_refused_with_its_limit() {
    let pair = contacts(30);
    let cli = || Cli::new(&pair).env(MYSQL_URL, pair.mysql_url().replace(&format!(":{READER_PASSWORD}"), ""));
    cli().config(&"# A comment.\n".repeat(4_000_000)).run(COPY).refused().says("8 MB");
    for endless in [
        "mysql.password_file = '/dev/zero'",
        "mysql.password_command = ['yes']",
        "mysql.ca_file = '/dev/zero'",
    ] {
        cli().config(endless).run(COPY).refused().says("8 MB");
    }
    for flag in ["--config", "--clickhouse-ca"] {
        cli().run(&format!("{COPY} {flag} /dev/zero")).refused().says("8 MB");
    }

    let nested = format!("{}Int8{}", "Array(".repeat(50_000), ")".repeat(50_000));
    for key in ["columns.visits.type", "columns.visits.from", "where", "engine", "order_by", "partition_by"] {
        let cli = Cli::new(&pair).config(&format!("tables.contacts.{key} = '{nested}'"));
        cli.run(COPY).refused().says(key).says("more than 100 deep");
    }
    let lists = format!("tables.contacts.ignore = {}{}", "[".repeat(50_000), "]".repeat(50_000));
    Cli::new(&pair).config(&lists).run(COPY).refused().says("line 1");
    assert_eq!(pair.clickhouse("SELECT count() FROM contacts"), "5");
}

#[test]
fn one_table_that_is_refused_does_not_end_the_rounds_of_the_others() {
    let pair = database();
    pair.mysql(
        "CREATE TABLE good (id INT PRIMARY KEY); CREATE TABLE bad (id INT PRIMARY KEY);
         INSERT INTO good VALUES (1); INSERT INTO bad VALUES (300)",
    );
    pair.clickhouse("CREATE TABLE good (id Int32) ORDER BY id");
    pair.clickhouse("CREATE TABLE bad (id Int8) ORDER BY id");
    let cli = Cli::new(&pair);
    cli.run("sync --table bad --every 100ms").refused().says("300");

    let mut run = cli.spawn("sync --all --every 100ms");
    wait_until("the first round ends", || run.stderr().contains("round 1:"));
    pair.mysql("INSERT INTO good VALUES (2)");
    wait_until("a later round brings the row", || {
        assert!(!run.has_ended(), "{}", run.stderr());
        pair.clickhouse("SELECT count() FROM good") == "2"
    });
    assert!(run.stderr().contains("bad: FAILED"), "{}", run.stderr());
}
