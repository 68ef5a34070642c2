//! clickferry: exact, verified copies from MySQL to ClickHouse. docs/architecture.md is the map.

mod batch;
mod cancel;
mod cli;
mod commands;
mod console;
mod execute;
mod mask;
mod parallel;
mod plan;
mod problem;
mod publish;
mod report;
mod retry;
mod row;
mod schema;
mod secret;
mod source;
mod stored;
mod target;
mod tls;
mod tunnel;
mod version;

use std::ops::ControlFlow;
use std::process::ExitCode;

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    console::open();
    let result = cancel::listen().and_then(|()| match cli::command_line::parse()? {
        ControlFlow::Continue(arguments) => cli::run(&arguments),
        ControlFlow::Break(exit) => Ok(exit),
    });
    if cancel::signalled() {
        match result.as_ref().map_err(|error| error.downcast_ref::<&str>()) {
            Err(Some(state)) => console::log(&format!("interrupted. {state}")),
            _ => console::log("interrupted"),
        }
        return ExitCode::from(cancel::EXIT_CODE);
    }
    let report = |error| {
        console::error(&error);
        cli::Exit::Failed
    };
    let exit = result.unwrap_or_else(report);
    ExitCode::from(console::lost_results().map_or(exit, report) as u8)
}
