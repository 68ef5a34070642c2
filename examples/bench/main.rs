//! Times clickferry against the alternatives, on real servers: `cargo run --release --example bench`.
//!
//! Prints Markdown on stdout and progress on stderr. Needs Linux, for the servers' CPU time.

mod busy;
mod contenders;
mod floor;
mod lake;
mod measure;
mod refresh;
mod replicated;
mod report;
mod rounds;
mod scenarios;
mod shapes;
mod tenants;
mod tunnel;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use clickferry_sandbox::{ClickHouse, Mysql, Sandbox, python_with, release_binary};

/// Times clickferry against the statement by hand, MySQL's floor and the peers.
#[derive(Parser)]
struct Options {
    /// Run only this scenario (repeatable)
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(scenarios::names()))]
    only: Vec<String>,

    /// Rounds to take the median of
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,

    /// Leave quickhouse and apitap out
    #[arg(long)]
    no_peers: bool,

    /// Keep MySQL's data (about 5 GB) in this folder, so that the next run need not seed it
    #[arg(long, value_name = "FOLDER")]
    data: Option<PathBuf>,

    /// Shrink every shape to this percentage, for a quick trial
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..=100))]
    percent: u64,
}

/// What every scenario runs on.
struct Bench {
    servers: Sandbox,
    clickferry: PathBuf,
    /// An interpreter that has the peers, unless peers are left out.
    python: Option<PathBuf>,
    runs: u32,
    percent: u64,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let bench = Bench {
        clickferry: release_binary(),
        python: (!options.no_peers).then(|| python_with(contenders::PEERS)),
        servers: start_servers(options.data)?,
        runs: options.runs,
        percent: options.percent,
    };

    report::print_method(&bench);
    let mut wrong = Vec::new();
    for name in scenarios::names() {
        if options.only.is_empty() || options.only.iter().any(|only| only == name) {
            let table = scenarios::run(&bench, name)?;
            table.print();
            if table.has_failure() {
                wrong.push(name);
            }
        }
    }
    ensure!(wrong.is_empty(), "runs failed in: {}", wrong.join(", "));
    Ok(())
}

fn start_servers(data: Option<PathBuf>) -> Result<Sandbox> {
    let mut mysql = Mysql::builder()
        // Every shape is read from memory, so that no contender warms the cache for the next.
        .arg("--innodb-buffer-pool-size=3G")
        .arg("--innodb-buffer-pool-load-at-startup=OFF")
        .arg("--loose-innodb-redo-log-capacity=1G");
    if let Some(folder) = data {
        std::fs::create_dir_all(&folder)?;
        mysql = mysql.data_folder(folder.join("mysql"));
    }
    Ok(Sandbox { mysql: mysql.start(), clickhouse: ClickHouse::start() })
}
