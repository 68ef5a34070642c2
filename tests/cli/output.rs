//! Results that cannot be written are an error, and never stop a copy midway.

use std::fs;

use crate::safety::orders::{COPY_TENANT, Orders, TENANT};
use crate::support::{Cli, Outcome};

/// Runs a command whose stdout is a pipe that nobody reads any more.
fn into_closed_pipe(cli: &Cli, command: &str) -> Outcome {
    cli.shell(&format!("rm -f pipe; mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; clickferry {command} >&4")).wait()
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_gives_exit_2_for_every_command_and_format() {
    let orders = Orders::new();
    let cli = Cli::new(&orders);
    let fails = |command: &str| {
        cli.shell(&format!("clickferry {command} > /dev/full")).wait().refused().says("No space left");
    };
    orders.refreshes(TENANT, || fails(&format!("{COPY_TENANT} --format json")));
    for command in
        ["copy", "copy --dry-run", "sync", "verify", "diff", "status", "find", "doctor", "init --force"]
    {
        for format in ["text", "json", "github"] {
            fails(&format!("{command} --table orders --tenant 1 --format {format} --quiet"));
        }
    }
    for command in ["status --format markdown", "--help", "copy -h", "--version", "completions bash", "man"] {
        fails(command);
    }
    cli.shell("clickferry man 1< /dev/null").wait().refused().says("cannot write");
}

#[test]
fn a_closed_pipe_is_an_error_only_for_a_program_s_format() {
    let orders = Orders::new();
    let cli = Cli::new(&orders);
    into_closed_pipe(&cli, "verify --table orders --checksum").exits(1);
    into_closed_pipe(&cli, "--help").ok();
    orders.refreshes(TENANT, || {
        into_closed_pipe(&cli, COPY_TENANT).ok();
    });
    orders.change_source();
    orders.refreshes(TENANT, || {
        into_closed_pipe(&cli, &format!("{COPY_TENANT} --format json")).refused().says("Broken pipe");
    });
}

#[test]
fn rounds_end_when_nobody_reads_their_json() {
    let orders = Orders::new();
    let cli = Cli::new(&orders);
    let line = "{ timeout 60 clickferry sync --table orders --tenant 1 --every 1s --format json; echo $? > code; } | head -1";
    orders.refreshes(TENANT, || assert_eq!(cli.shell(line).wait().json()["round"], 1));
    assert_eq!(fs::read_to_string(cli.path("code")).unwrap(), "2\n");
}
