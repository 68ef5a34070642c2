//! Flags and config, validated once into a job; then one file per command.

pub mod args;
pub mod command_line;
mod config;
mod copy;
mod diff;
mod doctor;
mod endpoint;
mod find;
mod init;
mod manual;
mod overrides;
mod password;
mod purge;
mod settings;
mod status;
mod sync;
mod tenant_list;
mod tunnel;
mod url_options;
mod verify;

use anyhow::Result;

use self::args::{Arguments, Command};
use self::config::Config;
use crate::console;
use crate::problem::problem;
use crate::report::Format;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Fine = 0,
    /// A check found something.
    Found = 1,
    Failed = 2,
}

pub fn run(arguments: &Arguments) -> Result<Exit> {
    let global = &arguments.global;
    console::set_quiet(global.quiet);
    console::set_read_by_program(global.format != Format::Text);
    if global.format == Format::Markdown
        && !matches!(arguments.command, Command::Status(_) | Command::Find(_))
    {
        return Err(problem("only status and find print Markdown", "use --format text or --format json"));
    }
    if global.iceberg.is_some()
        && matches!(arguments.command, Command::Find(_) | Command::Doctor(_) | Command::Init(_))
    {
        return Err(problem(
            "find, doctor and init look at MySQL, and take no --iceberg",
            "`copy --iceberg --dry-run` shows whether a copy would work",
        ));
    }
    let _tunnels = tunnel::CloseAll;
    let config = || Config::load(global.config.as_deref());
    match &arguments.command {
        Command::Copy(flags) => copy::run(global, &config()?, flags),
        Command::Sync(flags) => sync::run(global, &config()?, flags),
        Command::Verify(flags) => verify::run(global, &config()?, flags),
        Command::Diff(flags) => diff::run(global, &config()?, flags),
        Command::Purge(flags) => purge::run(global, &config()?, flags),
        Command::Status(flags) => status::run(global, &config()?, flags),
        Command::Find(flags) => find::run(global, &config()?, flags),
        Command::Doctor(scope) => doctor::run(global, &config()?, scope),
        Command::Init(flags) => init::run(global, flags),
        Command::Completions { shell } => manual::completions(*shell),
        Command::Man { dir } => manual::man(dir.as_deref()),
    }
}
