//! The ledger knows which source and which column rules filled a scope, and no run undoes either unasked.

use clickferry_sandbox::{ClickHouse, Mysql, Pair, Sandbox};

use crate::rows::Comparison;
use crate::support::{CLICKHOUSE_URL, Cli, MYSQL_URL, assert_no_staging, database, numbers};

const COPY: &str = "copy --create --table users";
const MASKED: &str = "[tables.users]\ncolumns.email = { from = 'SHA2(email, 256)' }";

fn create_users(pair: &Pair) {
    pair.mysql("CREATE TABLE users (id INT PRIMARY KEY, org_id INT, email VARCHAR(80))");
}

/// Rows of tenants 1 and 2, or of two later ones.
fn fill_users(pair: &Pair, first_id: u64, first_tenant: u64, domain: &str) {
    pair.mysql(&format!(
        "DELETE FROM users; INSERT INTO users SELECT {first_id} + n - 1, {first_tenant} + n % 2, CONCAT(n, '@{domain}') FROM {}",
        numbers(40)
    ));
}

fn users() -> Pair {
    let pair = database();
    create_users(&pair);
    fill_users(&pair, 1, 1, "a.example");
    pair
}

fn held(pair: &Pair) -> String {
    pair.clickhouse("SELECT * FROM users ORDER BY ALL")
}

/// How many addresses any table holds in clear.
fn in_clear(pair: &Pair) -> u64 {
    let count = |table: &String| {
        let sql = format!("SELECT countIf(toString(tuple(*)) ILIKE '%@a.example%') FROM {table}");
        pair.clickhouse(&sql).parse::<u64>().unwrap()
    };
    crate::support::clickhouse_tables(pair).iter().map(count).sum()
}

#[test]
fn another_shard_does_not_replace_the_first_ones_rows() {
    let (first, mysql) = (users(), Mysql::start());
    let second = Pair::named(&mysql, &ClickHouse::start(), first.name());
    create_users(&second);
    let (from_first, from_second) = (Cli::new(&first), Cli::new(&first).env(MYSQL_URL, second.mysql_url()));
    from_first.run(COPY).ok();
    let before = held(&first);
    // Other keys; the same keys with other rows; and rows that both shards were seeded with.
    for (first_id, first_tenant, domain) in
        [(1001, 3, "b.example"), (1, 3, "a.example"), (1, 1, "b.example"), (17, 1, "")]
    {
        fill_users(&second, first_id, first_tenant, domain);
        if domain.is_empty() {
            second.mysql("UPDATE users SET email = CONCAT(id, '@a.example')");
        }
        for line in [
            COPY,
            "sync --table users",
            "copy --table users --allow-shrink --replace-foreign-rows --replace-values",
        ] {
            from_second.run(line).refused().says("other data").says("Nothing was changed");
            assert_eq!(held(&first), before);
        }
    }
    assert_no_staging(&first);

    // Shards share a table by tenant, and then neither is the whole of it.
    second.mysql("DELETE FROM users; INSERT INTO users VALUES (5000, 9, 'x')");
    from_second.run("copy --table users --tenant 1").refused().says("other data");
    from_second.run("copy --table users --tenant 9").ok();
    let flag = from_first.run(COPY).says("other data").hinted_flag();
    assert_eq!(first.clickhouse("SELECT count() FROM users"), "41");
    from_first.run(&format!("{COPY} {flag}")).ok();
    assert_eq!(held(&first), before);
}

#[test]
fn nor_does_another_table() {
    let pair = users();
    pair.mysql("CREATE TABLE staff LIKE users; INSERT INTO staff SELECT id, org_id, 'x' FROM users");
    Cli::new(&pair).run(COPY).ok();
    let cli = Cli::new(&pair).config("tables.staff.target = 'users'");
    cli.run("copy").refused().says("other data");
    assert_eq!(in_clear(&pair), 40);
    cli.run("copy --replace").ok();
    assert_eq!(in_clear(&pair), 0);
}

#[test]
fn another_replica_of_the_same_data_goes_ahead() {
    let pair = Pair::new(&Mysql::start(), &Sandbox::shared().clickhouse);
    create_users(&pair);
    fill_users(&pair, 1, 1, "a.example");
    let replica = Mysql::builder().start_replica_of(pair.mysql_server());
    let urls = [pair.mysql_url(), pair.mysql_url_at(replica.port())];
    Cli::new(&pair).run(COPY).ok();
    for (round, line) in [COPY, "copy --table users --tenant 1", "sync --table users"].into_iter().enumerate()
    {
        pair.mysql(&format!(
            "UPDATE users SET email = CONCAT(email, '.') WHERE id % 8 = 0;
             DELETE FROM users WHERE org_id = 1 LIMIT 2; INSERT INTO users VALUES (100 + {round}, 1, 'new')"
        ));
        replica.catch_up_with(pair.mysql_server());
        Cli::new(&pair).env(MYSQL_URL, &urls[(round + 1) % 2]).run(line).ok();
        assert_eq!(Comparison::of_table(&pair, "users", &[]).difference(&pair), None);
    }
}

#[test]
fn a_run_without_the_mask_is_refused_until_that_is_confirmed() {
    let pair = users();
    let masked = Cli::new(&pair).config(MASKED).file("other.toml", "");
    masked.run(&format!("{COPY} --tenant 1")).ok();
    for (config, line) in [
        ("", "copy --table users --tenant 1"),
        ("", "copy --table users --tenant 2"),
        ("", "sync --table users --tenant 1"),
        ("", "copy --table users --replace --allow-shrink"),
        ("", "copy --table users --recreate"),
        ("tables.users.columns.email.from = 'LOWER(email)'", COPY),
        ("tables.users.columns.email.from = \"CONCAT(email, '')\"", COPY),
        (&format!("{MASKED}\ncolumns.contact.from = 'email'"), "copy --table users --add-columns"),
    ] {
        Cli::new(&pair).config(config).run(line).refused().says("`email`").says("Nothing was changed");
        assert_eq!(in_clear(&pair), 0, "{line}");
    }
    let bare = Cli::new(&pair);
    pair.clickhouse("DROP TABLE users");
    let refusal = bare.run(COPY);
    refusal.says("--config PATH");
    bare.run(&format!("{COPY} --config {}", masked.path("clickferry.toml").display())).ok();
    assert_eq!(in_clear(&pair), 0);
    bare.run(&format!("{COPY} {}", refusal.hinted_flag())).ok();
    bare.run(COPY).ok();
    assert_eq!(in_clear(&pair), 40);
}

#[test]
fn so_is_one_that_has_lost_an_ignore_a_target_or_its_ledger() {
    for (config, forgetful) in [
        ("tables.users.ignore = ['EMAIL']".into(), "copy --table users --add-columns"),
        (format!("{MASKED}\ntarget = 'people'"), COPY),
        (format!("clickhouse.work_database = 'WORK'\n{MASKED}"), "copy --table users --tenant 1"),
    ] {
        let (pair, work) = (users(), database());
        Cli::new(&pair).config(&config.replace("WORK", work.name())).run(COPY).ok();
        if config.contains("ignore") {
            // The target lacks the column, so this is harmless, and must not make the ledger forget.
            Cli::new(&pair).run(COPY).ok();
        }
        Cli::new(&pair).run(forgetful).refused().says("--allow-unmask");
        assert_eq!(in_clear(&pair), 0, "{config}");
    }
}

#[test]
fn a_mask_under_a_mistyped_name_is_pointed_out() {
    let pair = users();
    for (config, meant) in [
        (MASKED.replace("columns.email", "columns.emial"), "email"),
        (MASKED.replace("columns.email", "columns.E_mail"), "email"),
        ("tables.users.columns.emails.from = \"'hidden'\"".into(), "email"),
        (MASKED.replace("users", "usres"), "users"),
        ("tables.Users.ignore = ['email']".into(), "users"),
    ] {
        let refusal = Cli::new(&pair).config(&config).run(COPY);
        assert_eq!(refusal.hinted("did you mean `", "`"), meant);
        assert_eq!(in_clear(&pair), 0);
        let confirmed = match meant {
            "email" if config.starts_with('[') => {
                format!("{config}\n{}", refusal.hinted("add ", " to the config"))
            }
            "email" => continue,
            _ => format!("{config}\n{}", refusal.hinted("add an empty ", "\n")),
        };
        let elsewhere = database();
        Cli::new(&pair).env(CLICKHOUSE_URL, elsewhere.clickhouse_url()).config(&confirmed).run(COPY).ok();
        assert_eq!(in_clear(&elsewhere), 40);
    }
    Cli::new(&pair)
        .config("tables.users.columns.mail.from = 'LOWER(email)'")
        .run(COPY)
        .ok()
        .says("beside `email`");
    assert_eq!(pair.clickhouse("SELECT countIf(mail = email) FROM users"), "40");
}

#[test]
fn a_tenants_refresh_keeps_rows_that_only_a_stand_in_put_under_it() {
    for (column, config, stranger) in [
        ("Int32 DEFAULT 1", "", "NULL"),
        ("String DEFAULT toString(id % 2)", "", "NULL"),
        ("Int32", "tables.users.columns.org_id.null_as = 1", "NULL"),
        ("UInt8 DEFAULT 1", "tables.users.columns.org_id.lossy = 'null'", "300"),
    ] {
        let pair = users();
        pair.mysql(&format!("INSERT INTO users VALUES (99, {stranger}, 'x')"));
        pair.clickhouse(&format!("CREATE TABLE users (id Int32, org_id {column}, email String) ORDER BY id"));
        let whole = Cli::new(&pair).config(config);
        whole.run(COPY).ok();
        let (before, cli) = (held(&pair), Cli::new(&pair));
        for command in ["copy", "sync"] {
            cli.run(&format!("{command} --table users --tenant 1")).refused().says("without --tenant");
            assert_eq!(held(&pair), before);
        }
        whole.run(COPY).ok();
        assert_eq!(held(&pair), before);
        if column.starts_with("Int32") {
            cli.run("copy --table users --tenant 2").ok();
            pair.mysql("UPDATE users SET org_id = 1 WHERE org_id IS NULL");
            cli.run("copy --table users --tenant 1").ok();
            assert_eq!(held(&pair), before);
        }
    }
}

#[test]
fn a_column_that_mysql_has_lost_is_named_and_each_way_out_does_what_it_says() {
    let emails = |pair: &Pair| pair.clickhouse("SELECT countIf(email != '') FROM users");
    let pair = users();
    let cli = Cli::new(&pair);
    cli.run(COPY).ok();
    let ignoring = Cli::new(&pair).config("tables.users.ignore = ['email']");
    ignoring
        .run(COPY)
        .refused()
        .says("The config ignores the column `email`")
        .says("take it out of `ignore`");
    cli.run(COPY).ok();

    pair.mysql("ALTER TABLE users RENAME COLUMN email TO address, ADD age INT");
    let refusal = cli.run(COPY);
    refusal.says("MySQL no longer has the column `email`. A refresh would erase its 40 values");
    cli.run("diff --table users").exits(1).says("fill it with `from`").never_says("give it a DEFAULT");
    let renamed =
        Cli::new(&pair).config(&format!("[tables.users]\n{}", refusal.hinted("set ", " in the config")));
    pair.mysql("UPDATE users SET address = NULL WHERE id = 1");
    renamed.run(COPY).ok();
    assert_eq!(emails(&pair), "39");
    cli.run(COPY).refused().says("The config no longer fills the column `email`").says("--config");

    // No DEFAULT keeps the values, so none lifts the guard.
    pair.mysql("ALTER TABLE users DROP address, DROP age");
    for default in ["'none'", "toString(id)", "toString(now())"] {
        pair.clickhouse(&format!("ALTER TABLE users MODIFY COLUMN email DEFAULT {default}"));
        cli.run(COPY).refused().says("would erase");
    }
    pair.clickhouse("ALTER TABLE users MODIFY COLUMN email REMOVE DEFAULT");
    assert_eq!(emails(&pair), "39");
    cli.run("diff --table users --accept").ok();
    cli.run("diff --table users").ok();
    let flag = cli.run(COPY).hinted_flag();
    pair.clickhouse("INSERT INTO users (id) VALUES (900)");
    cli.run(&format!("{COPY} {flag}")).refused().says("--replace-foreign-rows");
    cli.run(&format!("{COPY} {flag} --replace-foreign-rows")).ok();
    assert_eq!(emails(&pair), "0");
    cli.run(COPY).ok();
}
