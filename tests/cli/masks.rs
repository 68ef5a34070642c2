//! `mask`: ClickHouse gets a keyed hash or NULL, and neither the value nor the key shows anywhere.

use clickferry_sandbox::{ClickHouse, Mysql, Pair};
use ring::hmac;

use crate::support::{Cli, clickhouse_tables, database, numbers};

const VARIABLE: &str = "CLICKFERRY_MASK_KEY";
const KEY: &str = "Quokka-4f1c9a07d2e8b635";
/// Every masked value holds this.
const CLEAR: &str = "@private.example";
const USERS: &str = "[tables.users]\ncolumns.email.mask = 'hash'\ncolumns.phone.mask = 'null'\n";

fn hash(text: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, KEY.as_bytes()), text.as_bytes()))
}

fn masking(pair: &Pair, config: &str) -> Cli {
    Cli::new(pair).config(config).env(VARIABLE, KEY).secret(KEY).secret(CLEAR)
}

fn users() -> Pair {
    let pair = database();
    pair.mysql(&format!(
        "CREATE TABLE users (id INT PRIMARY KEY, org_id INT NOT NULL, email VARCHAR(80), phone VARCHAR(80) NOT NULL,
           updated_at TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6));
         INSERT INTO users SELECT n, 1 + n % 3, CONCAT(NULLIF(n, 4), '{CLEAR}'), '555{CLEAR}', '2025-01-01' FROM {}",
        numbers(9)
    ));
    pair
}

/// The rows of `users` that meet a condition are MySQL's, masked.
#[track_caller]
fn assert_masked(pair: &Pair, condition: &str) {
    let text = |field: &Option<Vec<u8>>| field.clone().map(|bytes| String::from_utf8(bytes).unwrap());
    let rows = pair.mysql_rows(&format!("SELECT id, email FROM users WHERE {condition} ORDER BY id"));
    let expected = rows.iter().map(|row| {
        format!(
            "{}\t{}\t\\N",
            text(&row[0]).unwrap(),
            text(&row[1]).map_or("\\N".into(), |email| hash(&email))
        )
    });
    let found = pair.clickhouse(&format!("SELECT id, email, phone FROM users WHERE {condition} ORDER BY id"));
    assert_eq!(found, expected.collect::<Vec<_>>().join("\n"));
}

#[test]
fn equal_values_of_other_types_have_one_hash() {
    let pair = database();
    pair.mysql(
        "CREATE TABLE a (id INT(6) ZEROFILL, name VARCHAR(9) CHARSET latin1, price DECIMAL(6, 2), at DATETIME,
           kind ENUM('x'), body LONGTEXT, absent DATE);
         CREATE TABLE b (id BIGINT, name TEXT CHARSET utf8mb4, price DECIMAL(12, 4), at TIMESTAMP(6) NULL,
           kind CHAR(3) CHARSET cp1251, body LONGBLOB, absent BIT(3));
         INSERT INTO a VALUES (420, 'Zoë', 10.5, '2025-01-10 00:00:00', 'x', REPEAT('y', 5000000), NULL);
         INSERT INTO b SELECT * FROM a",
    );
    let columns = ["id", "name", "price", "at", "kind", "body", "absent"];
    let masks = columns.map(|name| format!("columns.{name}.mask = 'hash'\n")).concat();
    let config = format!("[tables.a]\n{masks}[tables.b]\n{masks}columns.id.type = 'FixedString(64)'");
    masking(&pair, &config).env(VARIABLE, format!("{KEY}\n")).run("copy --create").ok();
    let expected = ["420", "Zoë", "10.5", "2025-01-10 00:00:00", "x", &"y".repeat(5_000_000)].map(hash);
    for table in ["a", "b"] {
        assert_eq!(pair.clickhouse(&format!("SELECT * FROM {table}")), expected.join("\t") + "\t\\N");
    }
}

#[test]
fn sync_and_verify_keep_to_the_masks() {
    let pair = users();
    let cli = masking(&pair, USERS);
    cli.run("copy --create --checksum").ok().says("stream route").says("the checksum leaves out email\n");
    assert_masked(&pair, "1");
    let change = |id: u32| pair.mysql(&format!("UPDATE users SET email = 'new{CLEAR}' WHERE id = {id}"));
    change(4);
    cli.run("sync").ok().says("1 row changed, by the binlog");
    assert_masked(&pair, "1");
    change(5);
    cli.run("sync --version-column updated_at").ok().says("changed, by updated_at");
    assert_masked(&pair, "1");

    pair.clickhouse("ALTER TABLE users UPDATE phone = '555' WHERE id = 2 SETTINGS mutations_sync = 1");
    cli.run("verify --checksum").exits(1).says("id = 2: differs in phone").says("leaves out email");
    cli.without_env(VARIABLE).run("diff").ok().says("values to hashes");
}

#[test]
fn a_masked_key_and_the_mask_key_reach_no_log() {
    let (mysql, clickhouse) = (Mysql::start(), ClickHouse::start());
    let pair = Pair::new(&mysql, &clickhouse);
    pair.mysql(&format!(
        "CREATE TABLE logins (email VARCHAR(80) PRIMARY KEY, tries INT NOT NULL);
         INSERT INTO logins SELECT CONCAT(n, '{CLEAR}'), 1 FROM {};
         ANALYZE TABLE logins; SET GLOBAL log_output = 'TABLE', GLOBAL general_log = 1",
        numbers(3000)
    ));
    let cli = masking(&pair, "[tables.logins]\ncolumns.email.mask = 'hash'\ncolumns.tries.type = 'Int8'");
    // The bounds of ranges are values of the key.
    let in_ranges = "copy --table logins --dry-run --route stream --max-rows-per-second 300";
    Cli::new(&pair).run(in_ranges).ok().says("Load the others");
    cli.run(in_ranges).ok().says("Load range 1 of 1.");
    cli.run("copy").ok();
    let set_tries =
        |tries: u32| pair.mysql(&format!("UPDATE logins SET tries = {tries} WHERE email LIKE '7@%'"));
    let seventh = hash(&format!("7{CLEAR}"));
    set_tries(300);
    cli.run("copy").refused().says(&format!("300 (email = '{seventh}')"));
    cli.run("verify --checksum").exits(1).says("tries = 300: only in MySQL");
    set_tries(2);
    cli.run("sync").ok().says("full copy").says("email is masked");
    assert_eq!(pair.clickhouse("SELECT email FROM logins WHERE tries = 2"), seventh);

    pair.clickhouse("SYSTEM FLUSH LOGS");
    let tables = ["system.query_log", "_clickferry_ledger", "logins"];
    let in_clickhouse = tables.map(|table| pair.clickhouse(&format!("SELECT * FROM {table} FORMAT TSVRaw")));
    let in_clickhouse = in_clickhouse.concat() + &clickhouse.log();
    let in_mysql = pair.mysql_rows("SELECT argument FROM mysql.general_log").into_iter().flatten().flatten();
    let in_mysql = String::from_utf8_lossy(&in_mysql.flatten().collect::<Vec<u8>>()).into_owned();
    for (log, secret) in [(&in_clickhouse, CLEAR), (&in_clickhouse, KEY), (&in_mysql, KEY)] {
        assert!(log.contains("`email`"), "the statements were not logged");
        for form in [secret.into(), hex::encode(secret), hex::encode_upper(secret)] {
            assert!(!log.contains(&form), "{secret} was logged as {form}");
        }
    }
}

#[test]
fn no_run_unmasks_or_mixes_keys_unasked() {
    let pair = users();
    let (cli, other) = (masking(&pair, USERS), masking(&pair, USERS).env(VARIABLE, "another"));
    other.run("copy --create --tenant 1 --tenant 2").ok().says("the mask key is short");
    let before = pair.clickhouse("SELECT * FROM users ORDER BY id");
    Cli::new(&pair).run("copy --table users --tenant 1").refused().says("masked or ignored `email`, `phone`");
    let flag = cli.run("copy --tenant 3").says("another key").hinted_flag();
    assert_eq!(pair.clickhouse("SELECT * FROM users ORDER BY id"), before);

    cli.run(&format!("sync --tenant 1 {flag}")).ok().says("full copy");
    assert_masked(&pair, "org_id = 1");
    // Tenant 2 still has the other key's hashes.
    cli.run("copy --tenant 1").refused().says("another key");
    cli.run(&format!("copy --tenant 2 {flag}")).ok();
    cli.run("copy --tenant 3").ok();
    assert_masked(&pair, "1");
}

#[test]
fn an_existing_target_is_refused_until_it_can_hold_the_masks() {
    let pair = users();
    pair.clickhouse(
        "CREATE TABLE users (id Int32, email Nullable(Int64), phone String) ENGINE = MergeTree ORDER BY id",
    );
    let cli = masking(&pair, USERS);
    cli.run("diff").exits(1).says("no rule casts a hash").says("holds no NULL");
    for cause in ["no rule casts a hash", "has mask = \"null\""] {
        let fix = cli.run("copy").says(cause).hinted("ALTER", "; or");
        pair.clickhouse(&format!("ALTER{fix}"));
    }
    pair.clickhouse("ALTER TABLE users DROP COLUMN email");
    cli.run("copy --add-columns").ok();
    assert_masked(&pair, "1");
}

#[test]
fn a_null_mask_needs_no_key_and_works_through_one_tunnel() {
    let pair = users();
    pair.clickhouse(
        "CREATE TABLE users (id Int32, org_id Int32, email Nullable(UUID), phone String, updated_at DateTime DEFAULT 7)
         ENGINE = MergeTree ORDER BY id",
    );
    let config = "[tables.users.columns]\nemail.mask = 'null'\nphone = { mask = 'null', null_as = '-' }\nupdated_at.mask = 'null'";
    Cli::one_tunnel(&pair).config(config).secret(CLEAR).run("copy --checksum").ok().never_says("leaves out");
    let held = "SELECT email, phone, toUInt32(updated_at), count() FROM users GROUP BY ALL";
    assert_eq!(pair.clickhouse(held), "\\N\t-\t7\t9");
}

#[test]
fn a_new_mask_says_which_values_it_leaves_in_clear() {
    let pair = users();
    Cli::new(&pair).run("copy --create --table users").ok();
    let cli = masking(&pair, "[tables.users]\ncolumns.email.mask = 'null'");
    cli.run("sync --tenant 1").ok().says("full copy").says("other tenants keep email in clear");
    assert_eq!(pair.clickhouse("SELECT DISTINCT org_id FROM users WHERE email != '' ORDER BY 1"), "2\n3");
}

#[test]
fn a_mask_that_cannot_be_kept_is_refused() {
    let pair = users();
    pair.mysql("ALTER TABLE users ADD score FLOAT");
    for key in ["", " \n"] {
        masking(&pair, USERS).env(VARIABLE, key).run("copy --create").refused().says(VARIABLE);
    }
    masking(&pair, USERS).without_env(VARIABLE).run("doctor").refused().says(VARIABLE);
    masking(&pair, USERS).run("copy --create --route server").refused().says("hashed inside clickferry");
    Cli::one_tunnel(&pair).config(USERS).env(VARIABLE, KEY).run("copy --create").refused().says("directly");
    for (columns, cause) in [
        ("emial.mask = 'hash'", "did you mean `email`?"),
        ("email.mask = 'hsah'", "did you mean `hash`?"),
        ("email = { mask = 'hash', from = 'LOWER(email)' }", "and a `from`"),
        ("email.mask = 'hash'\nmail.from = 'LOWER(email)'", "would copy it in clear"),
        ("score.mask = 'hash'", "may not hash alike"),
        ("id.mask = 'null'", "part of the key"),
        ("org_id.mask = 'hash'", "cannot be the tenant column"),
    ] {
        let config = format!("[tables.users.columns]\n{columns}");
        masking(&pair, &config).run("copy --create --tenant 1").refused().says(cause);
    }
    assert!(!clickhouse_tables(&pair).contains(&"users".into()));
}
