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
mod stored;
mod version;

use std::ops::ControlFlow;
use std::process::ExitCode;

// The MySQL driver allocates for every row.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    console::open();
    let result = cancel::listen().and_then(|()| match cli::command_line::parse()? {
        ControlFlow::Continue(arguments) => cli::run(&arguments),
        ControlFlow::Break(exit) => Ok(exit),
    });
    if cancel::signalled() {
        console::log("interrupted");
        return ExitCode::from(cancel::EXIT_CODE);
    }
    let report = |error| {
        console::error(&error);
        cli::Exit::Failed
    };
    let exit = result.unwrap_or_else(report);
    ExitCode::from(console::lost_results().map_or(exit, report) as u8)
}
