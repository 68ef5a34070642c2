//! Finds or installs a ClickHouse engine, and knows how to make each kind serve HTTP.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cache::{fingerprint, installer, on_path, once, python_with};
use crate::process::{run, write};

/// The versions that [`ClickHouseBuilder::version`](crate::ClickHouseBuilder::version) accepts.
/// All but 26.7 run behind `hosts/http_front.py`, which has one user and no native port.
pub const CLICKHOUSE_VERSIONS: [&str; 5] = ["24.8", "25.8", "26.3", "26.7", "26.12"];

const OLDEST_USABLE_YEAR: u32 = 24;
const LIBCHDB_VERSION: &str = "26.7.3-stable.1";
const HOST_SOURCE: &str = include_str!("../../hosts/libchdb_host.rs");
const REPLICATION_SOURCE: &str = include_str!("../../hosts/replication.rs");
const FRONT_SOURCE: &str = include_str!("../../hosts/http_front.py");

/// libchdb exits after its last query, so that one reads an input which never ends.
const SERVE: &str = "SYSTEM START LISTEN HTTP; SYSTEM START LISTEN TCP;
    SELECT count() FROM file('/dev/stdin', LineAsString)
    SETTINGS storage_file_read_method = 'read' FORMAT Null";

pub(super) enum Engine {
    /// A `clickhouse` binary.
    Server(PathBuf),
    /// The embedded build, whose command line can open ClickHouse's own listeners.
    Library { host: PathBuf, library: PathBuf },
    /// An embedded build that cannot listen, in a Python that has it.
    Front(PathBuf),
}

impl Engine {
    pub(super) fn find(version: Option<&str>) -> Self {
        match version {
            None => (on_path(&["clickhouse"]).filter(|binary| is_recent(binary)))
                .map_or_else(library, Self::Server),
            Some("24.8") => Self::Front(python_with("chdb==3.1.2")),
            Some("25.8") => Self::Front(python_with("chdb==3.7.2")),
            Some("26.3") => Self::Front(python_with("chdb-core==26.3.0")),
            Some("26.7") => library(),
            Some("26.12") => Self::Front(python_with("chdb-core==26.12.0")),
            Some(other) => {
                panic!("no ClickHouse version {other:?}; choose from {CLICKHOUSE_VERSIONS:?}")
            }
        }
    }

    /// What a node's config needs so that other replicas can fetch its parts.
    pub(super) fn fetch_listener(&self, spare_port: u16) -> String {
        match self {
            Self::Server(_) => format!(
                "<interserver_http_host>127.0.0.1</interserver_http_host><interserver_http_port>{spare_port}</interserver_http_port>"
            ),
            // A server would size these pools at its start.
            _ => "<listen_host>127.0.0.1</listen_host><listen_host>127.0.0.2</listen_host>
                  <background_pool_size>16</background_pool_size><background_fetches_pool_size>8</background_fetches_pool_size>
                  <background_common_pool_size>8</background_common_pool_size><background_schedule_pool_size>64</background_schedule_pool_size>
                  <background_distributed_schedule_pool_size>4</background_distributed_schedule_pool_size>"
                .into(),
        }
    }

    /// The command that serves `folder/config.xml`.
    pub(super) fn command(&self, folder: &Path, http_port: u16, tcp_port: u16) -> Command {
        let config = format!("--config-file={}/config.xml", folder.display());
        match self {
            Self::Server(binary) => {
                let mut command = Command::new(binary);
                // Its own watchdog would fork, and the pid would not be the server's.
                command.env("CLICKHOUSE_WATCHDOG_ENABLE", "0").args(["server", &config]);
                command
            }
            Self::Library { host, library } => {
                let mut command = Command::new(host);
                command
                    .arg(library)
                    .args([&config, "--log-level=warning"])
                    .arg(format!("--path={}/data", folder.display()))
                    .arg(format!("--http_port={http_port}"))
                    .arg(format!("--tcp_port={tcp_port}"))
                    .arg(format!("--query={SERVE}"));
                command
            }
            Self::Front(python) => {
                let front = folder.join("http_front.py");
                write(&front, FRONT_SOURCE);
                let mut command = Command::new(python);
                command.args([&front, folder]).arg(http_port.to_string());
                command
            }
        }
    }
}

/// Distributions still ship releases that lack most of what the tests need.
fn is_recent(binary: &Path) -> bool {
    let output = Command::new(binary).args(["server", "--version"]).output();
    output.is_ok_and(|output| {
        String::from_utf8_lossy(&output.stdout)
            .split_whitespace()
            .find_map(|word| word.split('.').next()?.parse::<u32>().ok())
            .is_some_and(|year| year >= OLDEST_USABLE_YEAR)
    })
}

fn library() -> Engine {
    let package = match (std::env::consts::OS, std::env::consts::ARCH) {
        ("linux", "x86_64") => "@chdb/lib-linux-x64-gnu",
        ("linux", "aarch64") => "@chdb/lib-linux-arm64-gnu",
        _ => panic!("the sandbox installs ClickHouse on Linux only: put clickhouse on PATH"),
    };
    let packages = once("clickhouse-26.7", |folder| {
        run(Command::new(installer(&["npm"], "ClickHouse, unless clickhouse is on PATH"))
            .args(["install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix"])
            .arg(folder)
            .arg(format!("{package}@{LIBCHDB_VERSION}")));
    });
    let host = once(&format!("libchdb-host-{}", fingerprint([HOST_SOURCE, REPLICATION_SOURCE])), |folder| {
        let source = folder.join("libchdb_host.rs");
        write(&source, HOST_SOURCE);
        write(&folder.join("replication.rs"), REPLICATION_SOURCE);
        run(Command::new(installer(&["rustc"], "ClickHouse's host program"))
            .args(["--edition", "2024", "--out-dir"])
            .args([folder, &source]));
    });
    Engine::Library {
        host: host.join("libchdb_host"),
        library: packages.join("node_modules").join(package).join("libchdb.so"),
    }
}
