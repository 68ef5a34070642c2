//! `--dry-run` prints the SQL of a real run, and writes nothing.

use clickferry_sandbox::Pair;
use regex_lite::Regex;

use crate::contacts::{COPY, contacts, fingerprint};
use crate::safety::orders::{Orders, Step};
use crate::support::{Cli, ROUTES, clickhouse_tables, database};

/// The statements of a script whose comments stand on lines of their own.
fn statements(script: &str) -> Vec<String> {
    let code: Vec<_> = (script.lines()).filter(|line| !line.trim_start().starts_with("--")).collect();
    let code = code.join("\n") + "\n";
    let statements = code.split(";\n").map(str::trim);
    let statements = statements.filter(|statement| !statement.is_empty());
    statements.map(String::from).collect()
}

#[test]
fn it_writes_nothing_and_prints_valid_sql() {
    let pair = contacts(30);
    Cli::new(&pair).run(COPY).ok();
    pair.clickhouse("DROP TABLE _clickferry_ledger");
    pair.mysql("CREATE TABLE fresh (id INT PRIMARY KEY, born DATE)");
    let before = fingerprint(&pair, "1");
    for route in ROUTES {
        for (command, expected) in [
            (COPY, "EXCHANGE TABLES"),
            ("copy --table contacts --replace", "EXCHANGE TABLES"),
            ("copy --table fresh --create", "Date32"),
        ] {
            let run = Cli::new(&pair).run(&format!("{command} --dry-run --route {route}"));
            run.ok().says("INSERT INTO").says(expected);
            run.says(if route == "server" { "mysql(" } else { "input(" });
            for statement in statements(&run.stdout) {
                let parsed =
                    pair.try_clickhouse(&format!("SELECT formatQuery(unhex('{}'))", hex::encode(&statement)));
                assert!(parsed.is_ok(), "{parsed:?}\n{statement}");
            }
        }
    }
    assert_eq!(clickhouse_tables(&pair), ["contacts"]);
    assert_eq!(fingerprint(&pair, "1"), before);
}

#[test]
fn it_refuses_what_a_real_run_would() {
    let pair = contacts(30);
    let run = Cli::new(&pair).run("copy --table contacts --dry-run");
    run.exits(2).says("--replace");
}

#[test]
fn it_changes_no_schema() {
    let pair = database();
    pair.mysql("CREATE TABLE t (id INT PRIMARY KEY, added INT)");
    pair.clickhouse("CREATE TABLE t (id Int32) ORDER BY id");
    let before = pair.clickhouse("SHOW CREATE TABLE t");
    for flag in ["--add-columns", "--recreate"] {
        let run = Cli::new(&pair).run(&format!("copy --table t --dry-run {flag}"));
        run.ok().says("added");
        assert_eq!(pair.clickhouse("SHOW CREATE TABLE t"), before);
    }
}

#[test]
fn a_person_can_review_it() {
    // Enough rows for several key ranges.
    let pair = contacts(90_000);
    Cli::new(&pair).run(COPY).ok();
    for route in ROUTES {
        let run = Cli::new(&pair).run(&format!("{COPY} --dry-run --route {route}"));
        run.ok().says("EXCHANGE TABLES");
        assert!(run.stdout.lines().count() <= 120, "{} lines\n{run}", run.stdout.lines().count());
        assert!(run.stdout.lines().all(|line| line.chars().count() <= 200), "{run}");
    }
}

/// Without what differs from run to run: the run's id, the uuids that it makes up, and spacing.
fn steady(pair: &Pair, sql: &str) -> String {
    let sql = sql.replace("{password:String}", "'[HIDDEN]'");
    let sql = pair
        .clickhouse(&format!("SELECT formatQuerySingleLine(unhex('{}')) FORMAT TSVRaw", hex::encode(sql)));
    let varying = Regex::new("[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{10,}").unwrap();
    // Staging has no uuid until it is made.
    varying.replace_all(&sql, "?").replace(r#""uuid":"""#, r#""uuid":"?""#)
}

#[test]
fn it_prints_what_the_query_log_shows_of_the_real_run() {
    let ways = Step::ALL.map(|step| (Some(step), step.command()));
    let first_loads =
        [(None, "copy --table orders --create"), (None, "copy --table orders --tenant 1 --create")];
    for (index, (step, command)) in ways.into_iter().chain(first_loads).enumerate() {
        let orders = step
            .map_or_else(|| Orders::without_target(database()), |step| Orders::for_step(database(), step));
        let cli = orders.cli(ROUTES[index % 2]);
        let plan = cli.run(&format!("{command} --dry-run --format json")).ok().json();
        let printed = plan["tables"][0]["statements"].as_array().unwrap().iter();
        let printed = printed
            .filter(|statement| statement["server"] == "clickhouse" && statement["conditional"] == false);
        let printed: Vec<String> =
            printed.map(|statement| steady(&orders, statement["sql"].as_str().unwrap())).collect();

        cli.run(command).ok();
        orders.clickhouse("SYSTEM FLUSH LOGS");
        // All that writes, apart from the ledger and the locks.
        let logged = orders.clickhouse(
            "SELECT hex(query) FROM system.query_log
             WHERE current_database = currentDatabase() AND query_id LIKE 'clickferry-%' AND type = 'QueryFinish'
               AND query_kind NOT IN ('Select', 'Describe', 'Check', 'Show', 'Explain', 'Exists', 'System', 'KillQuery')
               AND query NOT LIKE '%_clickferry_ledger%' ORDER BY query_start_time_microseconds",
        );
        let text = |line| String::from_utf8(hex::decode(line).unwrap()).unwrap();
        let logged: Vec<String> = logged.lines().map(|line| steady(&orders, &text(line))).collect();
        // Tables are created side by side, so those statements have no order.
        let arranged = |statements: &[String]| {
            let (mut created, others): (Vec<_>, Vec<_>) =
                statements.iter().cloned().partition(|sql| sql.starts_with("CREATE"));
            created.sort();
            [created, others].concat().join("\n")
        };
        assert!(
            arranged(&printed) == arranged(&logged),
            "{step:?}\n{}\n\n{}",
            arranged(&printed),
            arranged(&logged)
        );
    }
}
