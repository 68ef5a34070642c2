//! `clickferry status`

use anyhow::Result;

use super::args::{Global, StatusFlags};
use super::config::Config;
use super::{Exit, settings};
use crate::commands::status::{self, Question};
use crate::plan::job::Selection;
use crate::report;
use crate::target::Target;

pub fn run(global: &Global, config: &Config, flags: &StatusFlags) -> Result<Exit> {
    let named = [&flags.scope.table[..], flags.history.clone().flatten().as_slice()].concat();
    let selection = Selection {
        tables: Some(settings::distinct(&named)).filter(|named| !named.is_empty()),
        ..settings::selection_or_all(&flags.scope, config)?
    };
    let target = Target::open(&settings::clickhouse(global, config)?, &settings::layout(global, config))?;
    let question = Question { selection, max_age: flags.max_age, history: flags.history.is_some() };
    let status = status::read(&target, &question)?;
    report::status::print(global.format, &status);
    Ok(if status.ok { Exit::Fine } else { Exit::Found })
}
