//! clickferry: exact, verified copies from MySQL to ClickHouse.

mod cancel;
mod cli;
mod clickhouse;
mod console;
mod iceberg;
mod mysql;
mod parallel;
mod plan;
mod problem;
mod report;
mod retry;
mod row;
mod run;
mod secret;
mod version;

use std::process::ExitCode;

use clap::Parser;

// The MySQL driver allocates for every row.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let arguments = cli::args::Arguments::parse();
    let result = cancel::listen().and_then(|()| cli::run(&arguments));
    if cancel::signalled() {
        console::log("interrupted");
        return ExitCode::from(cancel::EXIT_CODE);
    }
    ExitCode::from(result.unwrap_or_else(|error| {
        console::error(&error);
        cli::Exit::Failed
    }) as u8)
}
