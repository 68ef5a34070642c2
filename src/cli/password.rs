//! Where a password comes from, when it is not in the URL.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use ini::{Ini, ParseOption};

use super::config::{read_limited, read_text};
use crate::problem::problem;
use crate::secret::Password;

/// The password keys of one section of the config.
pub struct Sources<'a> {
    pub section: &'static str,
    /// The variable that is read without being configured.
    pub variable: &'static str,
    pub env: Option<&'a str>,
    pub file: Option<PathBuf>,
    pub command: Option<&'a [String]>,
}

impl Sources<'_> {
    pub fn read(&self, in_url: Option<String>) -> Result<Option<Password>> {
        let section = self.section;
        if let Some(password) = in_url.or_else(|| std::env::var(self.variable).ok()) {
            return Ok(Some(Password::new(password)));
        }
        let one_line = |text: String| text.trim_end_matches(['\r', '\n']).to_owned();
        let password = match (self.env, &self.file, self.command) {
            (None, None, None) => return Ok(None),
            (Some(name), None, None) => {
                let unset = |_| {
                    problem(
                        format!(
                            "the variable that password_env under [{section}] names is not set{}",
                            shown(name)
                        ),
                        "export it, or choose another password setting",
                    )
                };
                Password::new(std::env::var(name).map_err(unset)?)
            }
            (None, Some(path), None) => Password::new(one_line(read_text(path)?)),
            (None, None, Some(command)) => {
                let command = command.to_vec();
                Password::renewable(move || output_of(section, &command).map(one_line))?
            }
            _ => {
                return Err(problem(
                    format!(
                        "[{section}] has more than one of password_env, password_file and password_command"
                    ),
                    "keep one",
                ));
            }
        };
        Ok(Some(password))
    }
}

/// The name, unless it looks like a password that was put there by mistake.
fn shown(name: &str) -> String {
    let is_name = name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
    if is_name { format!(": {name}") } else { String::new() }
}

fn output_of(section: &str, command: &[String]) -> Result<String> {
    let failed = |why: String| {
        problem(
            format!("password_command under [{section}] failed: {why}"),
            "it must be a program and its arguments, and print the password alone",
        )
    };
    let (program, arguments) = command.split_first().ok_or_else(|| failed("it is empty".into()))?;
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| failed(error.to_string()))?;
    let output = read_limited(child.stdout.take().context("the command has no output")?);
    if output.is_err() {
        child.kill().ok();
    }
    let status = child.wait()?;
    let output = output.map_err(|error| failed(format!("its output is no password, as {error}")))?;
    if status.success() { Ok(output) } else { Err(failed(status.to_string())) }
}

/// `user` and `password` from `[client]` in `~/.my.cnf`.
pub fn my_cnf() -> Result<(Option<String>, Option<String>)> {
    let Some(path) = std::env::home_dir().map(|home| home.join(".my.cnf")).filter(|path| path.exists())
    else {
        return Ok((None, None));
    };
    // MySQL's files also hold options without a value, and directives, which are no INI.
    let text = read_text(&path)?;
    let lines: Vec<&str> = text
        .lines()
        .map(without_comment)
        .map(str::trim)
        .filter(|line| line.starts_with('[') || line.contains('='))
        .collect();
    let ini = Ini::load_from_str_opt(
        &lines.join("\n"),
        ParseOption { enabled_escape: false, ..ParseOption::default() },
    )
    .map_err(|error| {
        problem(
            format!("cannot read {}: a section or quote is not closed", path.display()),
            format!("correct its option number {}", error.line),
        )
    })?;
    let client = || {
        ini.iter()
            .filter(|(section, _)| section.is_some_and(|name| name.eq_ignore_ascii_case("client")))
            .flat_map(|(_, options)| options.iter())
    };
    let get = |key: &str| {
        client()
            .rfind(|(name, _)| name.eq_ignore_ascii_case(key))
            .map(|(_, value)| value.replace(r"\\", r"\"))
    };
    Ok((get("user"), get("password")))
}

/// As in MySQL's own clients, a `#` outside quotes ends the line.
fn without_comment(line: &str) -> &str {
    let mut quote = None;
    let ends = |c: char| {
        quote = match quote {
            None if matches!(c, '"' | '\'') => Some(c),
            open => open.filter(|&open| open != c),
        };
        c == '#' && quote.is_none()
    };
    line.split(ends).next().unwrap_or(line)
}
