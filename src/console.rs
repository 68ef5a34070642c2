//! The terminal: results on stdout, everything else on stderr.
//!
//! A write that fails never stops a copy midway. Results that were lost are reported at the end.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::problem::{hint_of, problem};

static QUIET: AtomicBool = AtomicBool::new(false);
static SAID: Mutex<Option<HashSet<String>>> = Mutex::new(None);
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static ON_TERMINAL: AtomicBool = AtomicBool::new(false);
static READ_BY_PROGRAM: AtomicBool = AtomicBool::new(false);
static FIRST_FAILED_WRITE: OnceLock<io::Error> = OnceLock::new();

/// Looks at where results go. A terminal that has vanished can no longer be told from a file.
pub fn open() {
    ON_TERMINAL.store(io::stdout().is_terminal(), Ordering::Relaxed);
}

/// A program needs all of the results, while a person may well stop reading, as with `| head`.
pub fn set_read_by_program(is_program: bool) {
    READ_BY_PROGRAM.store(is_program, Ordering::Relaxed);
}

pub fn set_quiet(quiet: bool) {
    QUIET.store(quiet, Ordering::Relaxed);
}

pub fn is_quiet() -> bool {
    QUIET.load(Ordering::Relaxed)
}

/// Shows a bar that other output steps around.
pub fn show_bar(bar: ProgressBar) -> ProgressBar {
    BARS.add(bar)
}

/// On a terminal, says what is being waited for until the result is dropped.
pub fn busy(doing: impl Into<String>) -> Option<ProgressBar> {
    let style = ProgressStyle::with_template("{spinner} {msg}, {elapsed}").ok()?;
    let spinner = ProgressBar::hidden().with_style(style).with_message(doing.into());
    let shown = (!is_quiet() && !BARS.is_hidden())
        .then(|| show_bar(spinner.with_finish(ProgressFinish::AndClear)))?;
    shown.enable_steady_tick(Duration::from_millis(200));
    Some(shown)
}

pub fn result(text: &str) {
    // The standard library's own stdout hides the error of a descriptor that is not open for writing.
    let write = || {
        let stdout = io::stdout().lock();
        File::from(stdout.as_fd().try_clone_to_owned()?).write_all(format!("{text}\n").as_bytes())
    };
    if let Err(error) = BARS.suspend(write) {
        FIRST_FAILED_WRITE.get_or_init(|| error);
    }
}

/// The error to end with, if results that somebody needs could not be written.
pub fn lost_results() -> Option<anyhow::Error> {
    let error = FIRST_FAILED_WRITE.get()?;
    let reader_left = error.kind() == ErrorKind::BrokenPipe || ON_TERMINAL.load(Ordering::Relaxed);
    (READ_BY_PROGRAM.load(Ordering::Relaxed) || !reader_left).then(|| {
        problem(
            format!("cannot write the results to stdout: {error}"),
            "check the disk, or the program that reads them; the work that they report was not undone",
        )
    })
}

pub fn log(text: &str) {
    if !is_quiet() {
        to_stderr(text);
    }
}

/// For a command that repeats its work, and would repeat its notes.
pub fn say_notes_once() {
    SAID.lock().unwrap().get_or_insert_default();
}

pub fn note(text: &str) {
    if SAID.lock().unwrap().as_mut().is_some_and(|said| !said.insert(text.into())) {
        return;
    }
    let style = AnsiColor::Yellow.on_default();
    log(&format!("{style}note:{style:#} {text}"));
}

/// For what must be said even under `--quiet`, and is no error.
pub fn warn(text: &str) {
    to_stderr(text);
}

pub fn error(error: &anyhow::Error) {
    let (red, bold) = (AnsiColor::Red.on_default().bold(), Style::new().bold());
    let hint = hint_of(error);
    to_stderr(&format!("{red}error:{red:#} {error:#}\n  {bold}hint:{bold:#} {hint}"));
}

fn to_stderr(text: &str) {
    BARS.suspend(|| writeln!(anstream::stderr(), "{text}")).ok();
}

/// `2,795,326`
pub fn number(value: u64) -> String {
    HumanCount(value).to_string()
}

/// `1 row`, `2,795,326 rows`
pub fn rows(count: u64) -> String {
    format!("{} row{}", number(count), if count == 1 { "" } else { "s" })
}
