//! Each hint that names a flag, a key of the config or a statement is followed, and must do what it says.

mod access;
mod binlog;
mod columns;
mod engines;
mod iceberg;
mod servers;
mod tables;

use clickferry_sandbox::{ClickHouse, Pair};

use crate::support::{Cli, Outcome, assert_no_staging, database};

/// A refusal, and each way out that its hint offers. The table is `t` on both servers.
#[derive(Clone, Copy)]
struct Case {
    /// MySQL's columns, and its rows.
    source: [&'static str; 2],
    /// What follows `CREATE TABLE t` in ClickHouse, and further statements after semicolons.
    target: &'static str,
    /// The config's section for the table.
    config: &'static str,
    line: &'static str,
    cause: &'static str,
    /// The steps of each way, and the rows that they lead to: fields apart by spaces, and rows by commas.
    ways: &'static [(&'static [Step], &'static str)],
}

const COPY: Case =
    Case { source: ["", ""], target: "", config: "", line: "copy --table t --create", cause: "", ways: &[] };

enum Step {
    /// Runs the hint's statement that starts with these words.
    Statement(&'static str),
    /// Adds the hint's setting that starts with these words to the config, after the prefix.
    Setting(&'static str, &'static str),
    /// Adds a flag that the hint names to the command, with a value where the hint leaves that open.
    Flag(&'static str, &'static str),
    /// The hint says these words, and the next steps do that.
    Says(&'static str),
    Config(&'static str),
    Line(&'static str),
    Mysql(&'static str),
    ClickHouse(&'static str),
    /// Where the rows are expected, if not in `t`.
    Read(&'static str),
}

fn follow_all(cases: &[Case]) {
    for case in cases {
        for (steps, rows) in case.ways {
            case.follow(steps, rows);
        }
    }
}

impl Case {
    fn follow(&self, steps: &[Step], expected: &str) {
        let (pair, [columns, rows]) = (database(), self.source);
        pair.mysql(&format!("SET sql_mode = ''; CREATE TABLE t ({columns}); INSERT INTO t VALUES {rows}"));
        if !self.target.is_empty() {
            in_clickhouse(&pair, &format!("CREATE TABLE t {}", self.target));
        }
        let run =
            |config: &str, line: &str| Cli::new(&pair).config(&format!("[tables.t]\n{config}")).run(line);
        let refusal = run(self.config, self.line);
        let hint = hint(refusal.refused().says(self.cause));
        assert!(hint.split("; or ").count() <= self.ways.len(), "a way is not followed\n{refusal}");

        let (mut config, mut line, mut table) = (self.config.to_owned(), self.line.to_owned(), "t");
        for step in steps {
            match *step {
                Step::Statement(start) => in_clickhouse(&pair, phrase(hint, start)),
                Step::Setting(prefix, start) => config += &format!("\n{prefix}{}", phrase(hint, start)),
                Step::Flag(flag, value) => line += &format!(" {}{value}", &phrase(hint, flag)[..flag.len()]),
                Step::Says(words) => {
                    assert!(hint.contains(words), "expected {words:?} in the hint\n{refusal}")
                }
                Step::Config(other) => config = other.into(),
                Step::Line(other) => line = other.into(),
                Step::Mysql(sql) => pair.mysql(sql),
                Step::ClickHouse(sql) => in_clickhouse(&pair, sql),
                Step::Read(other) => table = other,
            }
        }
        let outcome = run(&config, &line);
        assert!(outcome.code == Some(0), "{outcome}\nwith the config\n{config}\nafter\n{refusal}");
        assert_eq!(rows_of(&pair, table), expected, "after\n{refusal}");
        assert_no_staging(&pair);
    }
}

fn in_clickhouse(pair: &Pair, statements: &str) {
    for statement in statements.split(';') {
        pair.clickhouse(statement);
    }
}

/// Defines the user `loader` anew. The sandbox's ClickHouse keeps users, grants and policies in XML only.
fn define_loader(clickhouse: &ClickHouse, elements: &str) {
    let folder = clickhouse.user_files().join("users.d");
    let user = format!("<loader><password/><profile>default</profile>{elements}</loader>");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("loader.xml"), format!("<clickhouse><users>{user}</users></clickhouse>"))
        .unwrap();
    clickhouse.restart();
}

/// Gives `loader` what it takes to publish in the database `default`, and these grants.
fn grant_loader(clickhouse: &ClickHouse, grants: &[&str]) {
    const PUBLISHING: [&str; 5] = [
        "ALL ON default.*",
        "TABLE ENGINE ON MergeTree",
        "SELECT ON system.processes",
        "SELECT ON system.mutations",
        "SELECT ON system.disks",
    ];
    let grants: String =
        PUBLISHING.iter().chain(grants).map(|grant| format!("<query>GRANT {grant}</query>")).collect();
    define_loader(clickhouse, &format!("<grants>{grants}</grants>"));
}

/// The fixes that `doctor` prints for one of its checks.
#[track_caller]
fn fixes(cli: &Cli, flags: &str, name: &str) -> Vec<String> {
    let report = cli.run(&format!("doctor --format json {flags}")).json();
    let named = report["checks"].as_array().unwrap().iter().filter(|check| check["check"] == name);
    let named: Vec<_> = named.collect();
    assert!(!named.is_empty(), "no check {name:?} in {report:#}");
    let all = named.iter().flat_map(|check| check["fixes"].as_array().unwrap());
    all.map(|fix| fix.as_str().unwrap().into()).collect()
}

/// The rows that are left once the table has merged.
fn rows_of(pair: &Pair, table: &str) -> String {
    let _ = pair.try_clickhouse(&format!("OPTIMIZE TABLE {table} FINAL"));
    let rows = pair.clickhouse(&format!("SELECT * EXCEPT '^_sync' FROM {table} ORDER BY ALL"));
    rows.replace('\t', " ").replace('\n', ", ").replace("\\N", "NULL")
}

#[track_caller]
fn hint(outcome: &Outcome) -> &str {
    let hint = outcome.stderr.lines().find_map(|line| line.trim_start().strip_prefix("hint: "));
    hint.unwrap_or_else(|| panic!("no hint\n{outcome}"))
}

/// The statement or setting in a hint that starts with these words.
#[track_caller]
fn phrase<'a>(hint: &'a str, start: &str) -> &'a str {
    let rest = &hint[hint.find(start).unwrap_or_else(|| panic!("expected {start:?} in: {hint}"))..];
    let ends = [";", " in the config", " for the ", " if it "].map(|end| rest.find(end));
    &rest[..ends.into_iter().flatten().min().unwrap_or(rest.len())]
}
