//! Runs the binary as a user would, and looks at what it did.
//!
//! ```ignore
//! let pair = database();
//! Cli::new(&pair).run("copy --table orders").ok().says("orders");
//! ```

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use clickferry_sandbox::{Pair, READER_PASSWORD, Sandbox};
use tempfile::{NamedTempFile, TempDir};

/// The values of `--route` that name one route.
pub const ROUTES: [&str; 2] = ["server", "stream"];
pub const MYSQL_URL: &str = "CLICKFERRY_MYSQL_URL";
pub const CLICKHOUSE_URL: &str = "CLICKFERRY_CLICKHOUSE_URL";
/// Below the sandbox's ports, and needing no listener: a connection to it is refused.
pub const CLOSED_PORT: u16 = 1;
/// Only there so that a hang fails its test; no test measures time with it.
const PATIENCE: Duration = Duration::from_secs(180);

/// A new database on the servers that all tests share. Other tests' databases may hold tables of
/// the same names, so a copy that is to create its target needs `--create`.
pub fn database() -> Pair {
    Sandbox::shared().database()
}

/// The binary, with an empty environment and a temporary folder as both home and working folder.
pub struct Cli {
    /// The database that it was made for, if any.
    pub pair: Option<Pair>,
    folder: TempDir,
    variables: BTreeMap<String, String>,
    flags: Vec<String>,
    secrets: Vec<String>,
}

impl Cli {
    /// With the two URL variables pointing at the pair.
    pub fn new(pair: &Pair) -> Self {
        Self { pair: Some(pair.clone()), ..Self::unconfigured() }
            .env(MYSQL_URL, pair.mysql_url())
            .env(CLICKHOUSE_URL, pair.clickhouse_url())
    }

    /// As through one tunnel: only ClickHouse can reach MySQL.
    pub fn one_tunnel(pair: &Pair) -> Self {
        Self::new(pair)
            .env(MYSQL_URL, pair.mysql_url_at(CLOSED_PORT))
            .flag("--mysql-from-clickhouse")
            .flag(pair.mysql_server().address())
    }

    pub fn unconfigured() -> Self {
        Self {
            pair: None,
            folder: TempDir::new().unwrap(),
            variables: BTreeMap::new(),
            flags: Vec::new(),
            secrets: vec![READER_PASSWORD.into()],
        }
    }

    pub fn env(mut self, name: &str, value: impl Into<String>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    pub fn without_env(mut self, name: &str) -> Self {
        self.variables.remove(name);
        self
    }

    /// One argument to append to every run.
    pub fn flag(mut self, argument: impl Into<String>) -> Self {
        self.flags.push(argument.into());
        self
    }

    /// Another text, besides the reader's password, that no output may hold.
    pub fn secret(mut self, secret: &str) -> Self {
        self.secrets.push(secret.into());
        self
    }

    /// Writes `clickferry.toml`.
    pub fn config(self, toml: &str) -> Self {
        self.file("clickferry.toml", toml)
    }

    pub fn file(self, name: &str, text: &str) -> Self {
        fs::write(self.path(name), text).unwrap();
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs a command line, split at white space.
    pub fn run(&self, line: &str) -> Outcome {
        self.spawn(line).wait()
    }

    /// For arguments that hold white space.
    pub fn run_args(&self, arguments: &[&str]) -> Outcome {
        self.spawn_args(arguments).wait()
    }

    pub fn spawn(&self, line: &str) -> Running {
        self.spawn_args(&line.split_whitespace().collect::<Vec<_>>())
    }

    pub fn spawn_args(&self, arguments: &[&str]) -> Running {
        let mut command = Command::new(env!("CARGO_BIN_EXE_clickferry"));
        self.start(command.args(arguments).args(&self.flags), arguments.join(" "))
    }

    /// Starts a shell command that has `clickferry` on its PATH, as a terminal would: in a process
    /// group of its own.
    pub fn shell(&self, line: &str) -> Running {
        let folder = Path::new(env!("CARGO_BIN_EXE_clickferry")).parent().unwrap();
        let script = format!("PATH=$0:$PATH\n{line}");
        self.start(Command::new("sh").args(["-c", &script]).arg(folder).process_group(0), line.into())
    }

    fn start(&self, command: &mut Command, line: String) -> Running {
        // Files, not pipes: they can be read at any moment, and never fill up.
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let child = command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("HOME", self.folder.path())
            .envs(&self.variables)
            .current_dir(self.folder.path())
            .stdin(Stdio::null())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap())
            .spawn()
            .unwrap();
        Running { child, stdout, stderr, line, secrets: self.secrets.clone() }
    }
}

/// A run in progress, killed when dropped.
pub struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    line: String,
    secrets: Vec<String>,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What the run has printed on stderr so far.
    pub fn stderr(&self) -> String {
        read(self.stderr.path())
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for the end, and checks that no password and no panic was printed.
    pub fn wait(mut self) -> Outcome {
        let deadline = Instant::now() + PATIENCE;
        while !self.has_ended() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        let status = self.child.try_wait().unwrap();
        let outcome = Outcome {
            line: self.line.clone(),
            code: status.and_then(|status| status.code()),
            stdout: read(self.stdout.path()),
            stderr: read(self.stderr.path()),
        };
        assert!(status.is_some(), "still running\n{outcome}");
        for forbidden in self.secrets.iter().map(String::as_str) {
            outcome.never_says(forbidden);
        }
        outcome.never_says("panicked at");
        outcome
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()
}

/// A finished run. A failed assertion prints all of it.
pub struct Outcome {
    line: String,
    /// `None` when a signal ended the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert!(self.code == Some(code), "expected exit {code}\n{self}");
        self
    }

    #[track_caller]
    pub fn ok(&self) -> &Self {
        self.exits(0)
    }

    /// Exit 2, with a cause and a hint.
    #[track_caller]
    pub fn refused(&self) -> &Self {
        self.exits(2).says("error:").says("hint:")
    }

    /// Whether either stream holds the text.
    pub fn mentions(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.mentions(text), "expected {text:?}\n{self}");
        self
    }

    #[track_caller]
    pub fn never_says(&self, text: &str) -> &Self {
        assert!(!self.mentions(text), "did not expect {text:?}\n{self}");
        self
    }

    /// What the refusal's hint has between two texts.
    #[track_caller]
    pub fn hinted(&self, before: &str, after: &str) -> String {
        let hint = self.refused().stderr.split_once("hint:").map_or("", |(_, hint)| hint);
        let found = hint.split_once(before).and_then(|(_, rest)| rest.split_once(after));
        found.unwrap_or_else(|| panic!("the hint has no {before:?}...{after:?}\n{self}")).0.into()
    }

    /// The flag that the refusal's hint says to pass.
    #[track_caller]
    pub fn hinted_flag(&self) -> String {
        let (_, rest) =
            self.refused().stderr.split_once("pass --").unwrap_or_else(|| panic!("no flag\n{self}"));
        format!("--{}", rest.split(|c: char| c != '-' && !c.is_ascii_lowercase()).next().unwrap())
    }

    /// Stdout, which must be one JSON document.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(document) => document,
            Err(error) => panic!("stdout is not one JSON document: {error}\n{self}"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "$ clickferry {:.500}\nexit: {:?}\n--- stdout\n{:.8000}--- stderr\n{:.8000}",
            self.line, self.code, self.stdout, self.stderr
        )
    }
}

/// Polls until the condition holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A MySQL derived table with one column `n`, from 1 to `count`, that every version accepts.
pub fn numbers(count: u64) -> String {
    let digit: Vec<_> = (0..10).map(|digit| format!("SELECT {digit} d")).collect();
    let digit = digit.join(" UNION ALL ");
    let (mut terms, mut tables) = (String::from("1"), Vec::new());
    for place in 0..=(count.max(2) - 1).ilog10() {
        terms += &format!(" + {} * d{place}.d", 10_u64.pow(place));
        tables.push(format!("({digit}) d{place}"));
    }
    let tables = tables.join(", ");
    format!("(SELECT {terms} AS n FROM {tables} WHERE {terms} <= {count}) numbers")
}

/// The names of the tables in the pair's ClickHouse database, sorted.
pub fn clickhouse_tables(pair: &Pair) -> Vec<String> {
    let names = pair.clickhouse(
        "SELECT name FROM system.tables WHERE database = currentDatabase()
         ORDER BY name FORMAT TSVRaw",
    );
    names.lines().map(String::from).collect()
}

/// Of our own tables, only the ledger may outlive a run.
#[track_caller]
pub fn assert_no_staging(pair: &Pair) {
    let mut left = clickhouse_tables(pair);
    left.retain(|name| name.starts_with("_clickferry_") && name != "_clickferry_ledger");
    assert!(left.is_empty(), "staging was left behind: {left:?}");
}
