//! Runs the commands that the README and the runbooks show, and loads every config in the repository.
//!
//! In `sh` and `console` blocks, each line that starts with `clickferry` is run, and must exit 0.
//!
//! | In the page | Meaning |
//! |---|---|
//! | `# ... exits 1` after a command | Its exit code |
//! | `# ... runs until ...` after a command | Only its flags are checked |
//! | `<!-- parse only -->` before a block | The same for the block |
//! | `<!-- config -->` before a `toml` block | It becomes clickferry.toml |
//! | `<!-- mysql: SQL -->`, `<!-- clickhouse: SQL -->` | Sets the scene |

use std::fs;
use std::path::{Path, PathBuf};

use clickferry_sandbox::{ClickHouse, Pair, READER_PASSWORD, Sandbox};

use crate::support::{Cli, numbers};

const TABLES: &str = "
CREATE TABLE contacts (
  id BIGINT PRIMARY KEY, org_id BIGINT NOT NULL, email VARCHAR(190) NOT NULL,
  stage ENUM('lead', 'trial', 'customer') NOT NULL, is_marketing TINYINT(1), score INT,
  updated_at TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6), INDEX (org_id));
CREATE TABLE orders (
  id BIGINT PRIMARY KEY, org_id BIGINT NOT NULL, contact_id BIGINT NOT NULL, quantity INT NOT NULL,
  total DECIMAL(12, 2) NOT NULL,
  updated_at TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6), INDEX (org_id));
INSERT INTO contacts (id, org_id, email, stage, is_marketing, score)
  SELECT n, IF(n % 4, 42, 7), CONCAT('user', n, '@example.com'), 1 + n % 3, NULLIF(n % 3, 2), NULLIF(n % 9, 0) FROM {numbers};
INSERT INTO orders (id, org_id, contact_id, quantity, total)
  SELECT n, IF(n % 4, 42, 7), n, 1 + n % 5, n * 1.25 FROM {numbers}";

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

enum Step {
    Mysql(String),
    Clickhouse(String),
    Config { text: String, is_used: bool },
    Command { line: String, is_run: bool },
}

fn steps(page: &Path) -> Vec<Step> {
    let text = fs::read_to_string(page).unwrap().replace("\\\n", "");
    let (mut steps, mut mark, mut lines) = (Vec::new(), "", text.lines().map(str::trim));
    while let Some(line) = lines.next() {
        if let Some(comment) = line.strip_prefix("<!-- ").and_then(|rest| rest.strip_suffix(" -->")) {
            match comment.split_once(": ") {
                Some(("mysql", sql)) => steps.push(Step::Mysql(sql.into())),
                Some(("clickhouse", sql)) => steps.push(Step::Clickhouse(sql.into())),
                _ => mark = comment,
            }
        } else if let Some(language) = line.strip_prefix("```") {
            let block: Vec<&str> = lines.by_ref().take_while(|line| *line != "```").collect();
            let commands = block.iter().filter_map(|line| match language {
                "sh" => Some(line.trim_start_matches("$ ")),
                "console" => line.strip_prefix("$ "),
                _ => None,
            });
            steps.extend(commands.filter(|line| line.starts_with("clickferry ")).map(|line| Step::Command {
                line: line.into(),
                is_run: mark != "parse only" && !line.contains("runs until"),
            }));
            if language == "toml" {
                steps.push(Step::Config { text: block.join("\n"), is_used: mark == "config" });
            }
            mark = "";
        }
    }
    steps
}

/// The config is read first, and the URL given here is refused before any tunnel or server is tried.
#[track_caller]
fn assert_loads(config: &str) {
    Cli::unconfigured()
        .config(config)
        .run("status --clickhouse ftp://")
        .refused()
        .says("does not start with http");
}

/// With `--help` after them, the flags are parsed and nothing is run.
fn assert_parses(line: &str) {
    let parse = format!("clickferry() {{ command clickferry \"$@\" --help; }}\n{line}");
    Cli::unconfigured().shell(&parse).wait().ok();
}

#[test]
fn the_readme_and_the_runbooks_work_as_written() {
    // A server of its own, where no other database has tables of these names.
    let clickhouse = ClickHouse::start();
    for page in [files(".", "md"), files("runbooks", "md")].concat() {
        println!("{}", page.display());
        let pair = Pair::new(&Sandbox::shared().mysql, &clickhouse);
        pair.mysql(&TABLES.replace("{numbers}", &numbers(200)));
        let mut cli = Cli::new(&pair)
            .env("MYSQL_PASSWORD", READER_PASSWORD)
            .env("CLICKHOUSE_PASSWORD", "")
            .env("CLICKFERRY_MASK_KEY", "k".repeat(32));
        let mut commands = 0;
        for step in steps(&page) {
            match step {
                Step::Mysql(sql) => pair.mysql(&sql),
                Step::Clickhouse(sql) => drop(pair.clickhouse(&sql)),
                Step::Config { text, is_used: true } => cli = cli.config(&text),
                Step::Config { text, .. } => assert_loads(&text),
                Step::Command { line, is_run: false } => assert_parses(&line),
                Step::Command { line, .. } => {
                    let comment = line.split_once(" # ").map_or("", |(_, comment)| comment);
                    let code = [1, 2].into_iter().find(|code| comment.contains(&format!("exits {code}")));
                    cli.shell(&line).wait().exits(code.unwrap_or(0));
                    commands += 1;
                }
            }
        }
        assert!(commands > 0 || !page.parent().unwrap().ends_with("runbooks"), "no command was run");
    }
}

#[test]
fn the_commands_and_configs_in_the_docs_are_valid() {
    for step in files("docs", "md").iter().flat_map(|page| steps(page)) {
        match step {
            Step::Config { text, .. } => assert_loads(&text),
            Step::Command { line, .. } => assert_parses(&line),
            Step::Mysql(_) | Step::Clickhouse(_) => {}
        }
    }
}

#[test]
fn the_example_configs_load() {
    let examples = files("examples", "toml");
    assert!(!examples.is_empty());
    examples.iter().for_each(|path| assert_loads(&fs::read_to_string(path).unwrap()));
}
