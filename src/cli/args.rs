//! The command line.

use std::num::{NonZeroU8, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};
use humantime::DurationError;

use super::overrides::OverrideFlags;
use crate::plan::options::Route;
use crate::report::Format;
use crate::target::connection::Connection;
use crate::tls::TlsFiles;

/// Exact, verified copies of a tenant or whole tables from MySQL to ClickHouse
#[derive(Debug, Parser)]
#[command(
    name = "clickferry",
    version,
    disable_help_flag = true,
    after_help = "\
Example:
  export CLICKFERRY_MYSQL_URL=mysql://reader:secret@127.0.0.1:3306/app
  export CLICKFERRY_CLICKHOUSE_URL=http://default@127.0.0.1:8123/default
  clickferry copy --tenant 42 --table contacts

Exit codes: 0 fine, 1 a check found something, 2 error or refusal, 130 interrupted."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Replace a tenant's rows, or whole tables, in ClickHouse with MySQL's
    #[command(after_help = "Example:\n  clickferry copy --tenant 42 --table contacts")]
    Copy(CopyFlags),
    /// Apply what changed in MySQL since the last run; the first run is a full copy
    #[command(after_help = "Example:\n  clickferry sync --tenant 42 --table contacts --every 1m")]
    Sync(SyncFlags),
    /// Compare counts, or content, on both servers
    #[command(after_help = "Example:\n  clickferry verify --tenant 42 --table contacts --checksum")]
    Verify(VerifyFlags),
    /// Compare schemas and show each column's cast; exits 1 on drift
    #[command(after_help = "Example:\n  clickferry diff --all --format github")]
    Diff(DiffFlags),
    /// Remove a tenant from ClickHouse, physically; exits 1 if a table may still hold it
    #[command(
        after_help = "Example:\n  clickferry purge --tenant 42 --dry-run",
        mut_arg("table", |arg| arg.help("A table, by its name on either server; repeatable [default: all]")),
        mut_arg("all", |arg| arg.help("Every table of the ClickHouse database")),
        mut_arg("tenant", |arg| arg.help("The tenant to remove; repeatable")),
        mut_arg("all_tenants", |arg| arg.hide(true)),
        mut_arg("null_as", |arg| arg.hide(true))
    )]
    Purge(PurgeFlags),
    /// Show what was copied and when, and the copies that are running
    #[command(
        after_help = "Examples:\n  clickferry status\n  clickferry status --table contacts --history\n  \
                      clickferry status --tenant 42 --table contacts --max-age 1h",
        mut_arg("table", |arg| arg.help("A table, by its name on either server; repeatable [default: all]")),
        mut_arg("all", |arg| arg.help("Every table that was copied")),
        mut_arg("null_as", |arg| arg.hide(true))
    )]
    Status(StatusFlags),
    /// List the databases on either server that hold a table, with sizes
    #[command(
        after_help = "Examples:\n  clickferry find contacts --tenant 42\n  clickferry find 'order*'",
        mut_arg("table", |arg| arg.help("The same as NAME")),
        mut_arg("all", |arg| arg.help("Every table of both servers")),
        mut_arg("tenant", |arg| arg.help("Count this tenant's rows in each table; repeatable")),
        mut_arg("null_as", |arg| arg.hide(true))
    )]
    Find(FindFlags),
    /// Check connections, grants, versions, routes and disk, and print each fix
    #[command(
        after_help = "Examples:\n  clickferry doctor\n  clickferry doctor --tenant 42 --table contacts"
    )]
    Doctor(ScopeFlags),
    /// Write a commented clickferry.toml from the live servers
    #[command(
        after_help = "Example:\n  clickferry init --table contacts --table orders",
        mut_arg("table", |arg| arg.help("A MySQL table or view; repeatable [default: every base table]")),
        mut_arg("tenant", |arg| arg.help("Leave out the tables that have no tenant column"))
    )]
    Init(InitFlags),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  clickferry completions bash > clickferry.bash")]
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, or write one for each command
    #[command(after_help = "Example:\n  clickferry man --dir man1")]
    Man {
        /// Write every page into this folder
        #[arg(long, value_name = "FOLDER")]
        dir: Option<PathBuf>,
    },
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Servers and output")]
pub struct Global {
    /// mysql://USER:PASSWORD@HOST:PORT/DATABASE
    #[arg(long, global = true, value_name = "URL", env = "CLICKFERRY_MYSQL_URL", hide_env_values = true)]
    pub mysql: Option<String>,
    /// http(s)://USER:PASSWORD@HOST:PORT/DATABASE
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "CLICKFERRY_CLICKHOUSE_URL",
        hide_env_values = true
    )]
    pub clickhouse: Option<String>,
    /// One MySQL database for each tenant, such as 'shop_{tenant}'
    #[arg(long, global = true, value_name = "PATTERN", conflicts_with = "iceberg")]
    pub databases: Option<String>,
    /// MySQL's address as ClickHouse sees it
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT",
        env = "CLICKFERRY_MYSQL_FROM_CLICKHOUSE",
        hide_env_values = true
    )]
    pub mysql_from_clickhouse: Option<String>,
    /// Read an Iceberg table in place of MySQL: a folder, an S3 URL, or DATABASE.TABLE of a catalog
    #[arg(long, global = true, value_name = "LOCATION")]
    pub iceberg: Option<String>,
    /// Use TLS to MySQL, and trust this CA
    #[arg(long, global = true, value_name = "FILE")]
    pub mysql_ca: Option<PathBuf>,
    /// Use TLS to MySQL, and present this client certificate
    #[arg(long, global = true, value_name = "FILE")]
    pub mysql_cert: Option<PathBuf>,
    /// The key of --mysql-cert, if that file does not hold it
    #[arg(long, global = true, value_name = "FILE")]
    pub mysql_key: Option<PathBuf>,
    /// Trust this CA for an https ClickHouse URL
    #[arg(long, global = true, value_name = "FILE")]
    pub clickhouse_ca: Option<PathBuf>,
    /// Create a missing table on this ClickHouse cluster, where several would do
    #[arg(long, global = true, value_name = "NAME")]
    pub cluster: Option<String>,
    /// Present this client certificate to an https ClickHouse URL
    #[arg(long, global = true, value_name = "FILE")]
    pub clickhouse_cert: Option<PathBuf>,
    /// The key of --clickhouse-cert, if that file does not hold it
    #[arg(long, global = true, value_name = "FILE")]
    pub clickhouse_key: Option<PathBuf>,
    /// Start no tunnel, since the ports are open already
    #[arg(long, global = true)]
    pub no_tunnel: bool,
    /// The config file [default: ./clickferry.toml, if there is one]
    #[arg(long, global = true, value_name = "PATH")]
    pub config: Option<PathBuf>,
    /// The form of the results; markdown is for status and find
    #[arg(long, global = true, value_enum, default_value_t = Format::Text)]
    pub format: Format,
    /// Leave only errors on stderr
    #[arg(long, short, global = true)]
    pub quiet: bool,
    /// Key ranges or tables to read at once [default: by ClickHouse's cores, from 2 to 8]
    #[arg(long, short, global = true, value_name = "N", value_parser = jobs)]
    pub jobs: Option<NonZeroU8>,
    /// Whether ClickHouse fetches the rows (server) or they pass through clickferry (stream)
    #[arg(long, global = true, value_enum, default_value_t = RouteFlag::Auto)]
    pub route: RouteFlag,
    /// Print help
    #[arg(long, short, global = true, action = ArgAction::HelpShort)]
    help: Option<bool>,
    #[arg(skip)]
    pub typed: Typed,
}

impl Global {
    pub fn mysql_tls_files(&self) -> TlsFiles {
        TlsFiles::new(&self.mysql_ca, &self.mysql_cert, &self.mysql_key)
    }

    pub fn clickhouse_tls_files(&self) -> TlsFiles {
        TlsFiles::new(&self.clickhouse_ca, &self.clickhouse_cert, &self.clickhouse_key)
    }

    /// One reader for each core, and four at least where they mostly wait for the network. More than
    /// eight would be a burden on MySQL, whose size we cannot see.
    pub fn jobs(&self, clickhouse: &Connection) -> usize {
        let fewest = if clickhouse.is_far() { 4 } else { 2 };
        self.jobs.map_or(clickhouse.server.threads.clamp(fewest, 8), |jobs| jobs.get().into())
    }
}

/// Which settings came as flags, of those that can also come from a variable.
#[derive(Debug, Default)]
pub struct Typed {
    pub mysql: bool,
    pub clickhouse: bool,
    pub mysql_from_clickhouse: bool,
}

fn jobs(text: &str) -> Result<NonZeroU8, String> {
    text.parse().map_err(|_| format!("it must be a whole number from 1 to {}", u8::MAX))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum RouteFlag {
    Auto,
    Server,
    Stream,
}

impl RouteFlag {
    pub fn asked(self) -> Option<Route> {
        match self {
            Self::Auto => None,
            Self::Server => Some(Route::Server),
            Self::Stream => Some(Route::Stream),
        }
    }
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Scope")]
pub struct ScopeFlags {
    /// A MySQL table or view; repeatable [default: the tables in the config]
    #[arg(long, value_name = "TABLE")]
    pub table: Vec<String>,
    /// Every base table of the MySQL database
    #[arg(long, conflicts_with = "table")]
    pub all: bool,
    /// Only this tenant's rows; repeatable
    #[arg(long, value_name = "TENANT", allow_negative_numbers = true)]
    pub tenant: Vec<String>,
    /// The same for each line of this file, or of stdin for -
    #[arg(long, value_name = "FILE")]
    pub tenants_from: Option<PathBuf>,
    /// Every tenant that MySQL has rows of, apart from purged ones
    #[arg(long, conflicts_with_all = ["tenant", "tenants_from"])]
    pub all_tenants: bool,
    /// The column that holds the tenant [default: org_id or tenant_id]
    #[arg(long, value_name = "COLUMN")]
    pub tenant_column: Option<String>,
    /// Find each table's way to its tenant through foreign keys
    #[arg(long)]
    pub follow_keys: bool,
    /// What a NULL becomes in this column; repeatable
    #[arg(long, value_name = "COLUMN=VALUE", value_parser = assignment)]
    pub null_as: Vec<(String, String)>,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(column, value)| (column.trim().into(), value.into()))
        .ok_or("write it as COLUMN=VALUE, such as score=0")
}

#[derive(Debug, Args)]
pub struct CopyFlags {
    /// Print the SQL that a real run would send, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Publish only if the content checksums match too
    #[arg(long)]
    pub checksum: bool,
    /// Read all tables at the same moment (stream route, one reader)
    #[arg(long, conflicts_with_all = ["resume", "no_snapshot"])]
    pub consistent: bool,
    /// Read key ranges side by side, though they are then of different moments
    #[arg(long)]
    pub no_snapshot: bool,
    /// Reuse the finished key ranges of a copy that failed
    #[arg(long)]
    pub resume: bool,
    #[command(flatten)]
    pub scope: ScopeFlags,
    #[command(flatten)]
    pub shape: ShapeFlags,
    #[command(flatten)]
    pub overrides: OverrideFlags,
    #[command(flatten)]
    pub limits: LimitFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "The target's shape")]
pub struct ShapeFlags {
    /// Create a ReplacingMergeTree with _sync_version and _sync_is_deleted
    #[arg(long)]
    pub versioned: bool,
    /// Rebuild the table from MySQL's schema, and swap it in once verified
    #[arg(long)]
    pub recreate: bool,
    /// Add the columns that only MySQL has
    #[arg(long)]
    pub add_columns: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Load on MySQL")]
pub struct LimitFlags {
    /// Read no faster than this, over all jobs
    #[arg(long, value_name = "N")]
    pub max_rows_per_second: Option<NonZeroU64>,
    /// Pause between key ranges while the replica lags by more, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub max_lag: Option<Duration>,
    /// Pause between key ranges while MySQL has more threads running
    #[arg(long, value_name = "N")]
    pub max_threads_running: Option<NonZeroU64>,
}

/// `90s`, `1h 30m`; a bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(36_525 * 24 * 3600);
    match text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text)) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) | Err(DurationError::NumberOverflow) => Err("it must be at most 100 years".into()),
        Err(error) => Err(error.to_string()),
    }
}

/// Without a pause, rounds that have nothing to do would keep both servers busy.
fn period(text: &str) -> Result<Duration, String> {
    const SHORTEST: Duration = Duration::from_millis(10);
    let period = duration(text)?;
    if period < SHORTEST { Err(format!("it must be at least {SHORTEST:?}")) } else { Ok(period) }
}

#[derive(Debug, Args)]
#[command(mut_arg("checksum", |flag| flag.help("End each round by comparing content, not only counts")))]
pub struct SyncFlags {
    /// Start a round this often until stopped, such as 1m
    #[arg(long, value_name = "DURATION", value_parser = period, conflicts_with_all = ["dry_run", "recreate"])]
    pub every: Option<Duration>,
    /// Find changes by comparing keys and this column, without the binlog
    #[arg(long, value_name = "COLUMN")]
    pub version_column: Option<String>,
    #[command(flatten)]
    pub copy: CopyFlags,
}

#[derive(Debug, Args)]
pub struct VerifyFlags {
    /// Compare content, and show the first rows that differ
    #[arg(long)]
    pub checksum: bool,
    #[command(flatten)]
    pub scope: ScopeFlags,
}

#[derive(Debug, Args)]
pub struct DiffFlags {
    /// Record today's differences in the config, so that only new ones are drift
    #[arg(long)]
    pub accept: bool,
    #[command(flatten)]
    pub scope: ScopeFlags,
}

#[derive(Debug, Args)]
pub struct PurgeFlags {
    /// Show what would go, and remove nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub scope: ScopeFlags,
}

#[derive(Debug, Args)]
pub struct StatusFlags {
    /// Exit 1 unless each scope has a good copy newer than this, such as 1h
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub max_age: Option<Duration>,
    /// List every run, newest first
    #[arg(long, value_name = "TABLE")]
    pub history: Option<Option<String>>,
    #[command(flatten)]
    pub scope: ScopeFlags,
}

#[derive(Debug, Args)]
pub struct FindFlags {
    /// TABLE or DATABASE.TABLE; * and % stand for any text, and ? for one character
    #[arg(required_unless_present_any = ["table", "all"])]
    pub name: Vec<String>,
    #[command(flatten)]
    pub scope: ScopeFlags,
}

#[derive(Debug, Args)]
pub struct InitFlags {
    /// Overwrite the config, keeping only its connection settings
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub scope: ScopeFlags,
}
