//! Parsing the command line, with its errors in the form of all others.

use std::ops::ControlFlow;

use anstream::{AutoStream, ColorChoice};
use anyhow::Result;
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};

use super::Exit;
use super::args::{Arguments, Typed};
use crate::console;
use crate::problem::problem;
use crate::secret::HIDDEN;

/// Breaks if help or the version was asked for, which it then prints.
pub fn parse() -> Result<ControlFlow<Exit, Arguments>> {
    let matches = match Arguments::command().try_get_matches() {
        Ok(matches) => matches,
        Err(error) => return answer(&error).map(ControlFlow::Break),
    };
    let mut arguments = Arguments::from_arg_matches(&matches)?;
    let is_typed = |id| matches.value_source(id) == Some(ValueSource::CommandLine);
    arguments.global.typed = Typed {
        mysql: is_typed("mysql"),
        clickhouse: is_typed("clickhouse"),
        mysql_from_clickhouse: is_typed("mysql_from_clickhouse"),
    };
    Ok(ControlFlow::Continue(arguments))
}

fn answer(error: &clap::Error) -> Result<Exit> {
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => {
            let is_plain = AutoStream::choice(&std::io::stdout()) == ColorChoice::Never;
            let text = if is_plain { error.render().to_string() } else { error.render().ansi().to_string() };
            console::result(text.trim_end());
            Ok(Exit::Fine)
        }
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.print().ok();
            Ok(Exit::Failed)
        }
        _ => Err(problem(cause(error), hint(error))),
    }
}

/// The first paragraph of clap's report, on one line. A URL in the wrong place may hold a password.
fn cause(error: &clap::Error) -> String {
    let report = error.render().to_string();
    let first = report.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    let first = first.split_whitespace().collect::<Vec<_>>().join(" ");
    let quoted = [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand];
    let words = quoted.into_iter().filter_map(|kind| Some(error.get(kind)?.to_string()));
    words.filter(|word| word.contains("://")).fold(first, |cause, url| cause.replace(&url, HIDDEN))
}

fn hint(error: &clap::Error) -> String {
    let context = |kind| error.get(kind).map(ToString::to_string);
    let suggested =
        [ContextKind::SuggestedArg, ContextKind::SuggestedSubcommand, ContextKind::SuggestedValue];
    if let Some(nearest) = suggested.into_iter().find_map(context) {
        return format!("did you mean `{nearest}`?");
    }
    let argument = context(ContextKind::InvalidArg).unwrap_or_default();
    let flag = argument.split(' ').next().unwrap_or_default();
    match error.kind() {
        ErrorKind::InvalidValue
            if context(ContextKind::InvalidValue).is_some_and(|value| value.is_empty()) =>
        {
            format!(
                "a variable after {flag} may be empty; if the value starts with a dash, write {flag}=VALUE"
            )
        }
        ErrorKind::UnknownArgument if flag.starts_with('-') => {
            "--help lists the flags; a value that starts with a dash goes after =, as in --tenant=-x".into()
        }
        _ => "--help lists the commands, and each command's flags and values".into(),
    }
}
