//! Which of the source's tables the flags and the config mean.

use anyhow::Result;

use super::catalog;
use super::connect::unknown_database;
use super::reader::Reader;
use crate::console;
use crate::plan::job::Selection;
use crate::problem::{Problem, ProblemKind, is_near, nearest_hint, problem};
use crate::schema::mysql::table::{SourceTable, same_name};

/// How online schema change tools end the names of their working tables: gh-ost,
/// pt-online-schema-change and Spirit.
const WORKING_ENDINGS: [&str; 7] = ["_gho", "_ghc", "_ghk", "_del", "_new", "_old", "_chkpnt"];
const LONGEST_NAME: usize = 64;

/// The selection with its tables spelled as the catalog does. Fails where a section of the config
/// that holds columns back has a mistyped name, and so would not apply.
pub fn resolve(reader: &Reader, selection: &Selection) -> Result<Selection> {
    let mut resolved = selection.clone();
    let has_near_section = |table: &String| near_sections(selection, table).next().is_some();
    if !(reader.server.ignores_case || selection.tables.iter().flatten().any(has_near_section)) {
        return Ok(resolved);
    }
    let known = catalog::table_names(reader)?;
    if reader.server.ignores_case {
        let spelled =
            |name: &String| known.iter().find(|known| same_name(known, name)).unwrap_or(name).clone();
        resolved.configured.clear();
        for (name, options) in &selection.configured {
            if resolved.configured.insert(spelled(name), options.clone()).is_some() {
                return Err(problem(
                    format!(
                        "the config has two sections for {}, since this MySQL ignores letter case",
                        spelled(name)
                    ),
                    "make one of them",
                ));
            }
        }
        if let Some(tables) = &mut resolved.tables {
            let mut seen = std::collections::HashSet::new();
            *tables = tables.iter().map(spelled).filter(|name| seen.insert(name.clone())).collect();
        }
    }
    for table in resolved.tables.iter().flatten().filter(|table| known.contains(table)) {
        if let Some(section) = near_sections(&resolved, table).find(|section| !known.contains(section)) {
            return Err(problem(
                format!(
                    "the config has rules for `{section}`, which MySQL does not have, and none for {table}"
                ),
                format!(
                    "did you mean `{table}`? If not, add an empty [tables.{}]",
                    toml_edit::Key::new(table)
                ),
            ));
        }
    }
    Ok(resolved)
}

/// For a table without a section: those of nearly its name that hold rows or columns back.
fn near_sections<'s>(selection: &'s Selection, table: &'s str) -> impl Iterator<Item = &'s String> {
    let sections = selection.configured.iter().filter(move |(name, options)| {
        let has_rules =
            !options.ignore.is_empty() || !options.columns.is_empty() || options.condition.is_some();
        has_rules && is_near(name, table) && !selection.configured.contains_key(table)
    });
    sections.map(|(name, _)| name)
}

/// The selected tables as MySQL has them. An unknown name stops the whole run.
pub fn sources(reader: &Reader, selection: &Selection) -> Result<Vec<SourceTable>> {
    let found = catalog::tables(reader, selection.tables.as_deref())?;
    let named = selection.tables.clone().unwrap_or_else(|| selection.configured.keys().cloned().collect());
    let missing = named.iter().find(|name| !found.iter().any(|table| table.name == **name));
    if missing.is_some() || found.is_empty() {
        let databases = catalog::databases(reader)?;
        if !databases.contains(&reader.database) {
            return Err(unknown_database(&reader.database, &databases).into());
        }
        let known = catalog::tables(reader, None)?;
        let unknown = match missing {
            Some(name) => Problem::new(
                format!(
                    "MySQL's database `{}` has no table `{name}` that this user may read",
                    reader.database
                ),
                nearest_hint(name, known.iter().map(|table| table.name.as_str())),
            ),
            None => Problem::new(
                format!("MySQL's database `{}` has no tables", reader.database),
                "check the database in the MySQL URL",
            ),
        };
        return Err(unknown.of_kind(ProblemKind::NotShown).into());
    }
    if let Some(names) = &selection.tables {
        return Ok(found.into_iter().filter(|table| names.contains(&table.name)).collect());
    }
    let names: Vec<String> = found.iter().map(|table| table.name.clone()).collect();
    let (working, wanted): (Vec<_>, Vec<_>) = (found.into_iter().filter(|table| !table.is_view))
        .partition(|table| !named.contains(&table.name) && is_working_table(&table.name, &names));
    if !working.is_empty() {
        let names: Vec<&str> = working.iter().map(|table| table.name.as_str()).collect();
        console::note(&format!(
            "skipped, as working tables of an online schema change: {}",
            names.join(", ")
        ));
    }
    Ok(wanted)
}

/// Whether `name` is what a tool calls its scratch copy of one of the `tables`.
fn is_working_table(name: &str, tables: &[String]) -> bool {
    let without_time = |stem: &'_ str| -> String {
        match stem.rsplit_once('_') {
            Some((table, time)) if time.len() == 14 && time.bytes().all(|c| c.is_ascii_digit()) => {
                table.into()
            }
            _ => stem.into(),
        }
    };
    let stems = WORKING_ENDINGS.iter().filter_map(|ending| name.strip_suffix(ending));
    let mut stems = stems.flat_map(|stem| [stem.into(), without_time(stem)]);
    // A tool adds further underscores while a name is taken, and cuts a long name short.
    let is_of = |stem: &str, table: &str| {
        let (stem, table) = (stem.trim_start_matches('_'), table.trim_start_matches('_'));
        stem == table || (name.len() == LONGEST_NAME && table.starts_with(stem))
    };
    name.starts_with('_') && stems.any(|stem| tables.iter().any(|table| table != name && is_of(&stem, table)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_working_table_is_named_after_a_table_that_exists() {
        let tables = ["orders", "order_items", &"x".repeat(62)].map(String::from);
        let long = format!("_{}_gho", "x".repeat(59));
        for name in ["_orders_gho", "_order_items_ghc", "_orders_20270102030405_del", "__orders_new", &long] {
            assert!(is_working_table(name, &tables), "{name}");
        }
        for name in ["orders_old", "_brand_new", "_orders", "_order_new", "_orders_2027_del"] {
            assert!(!is_working_table(name, &tables), "{name}");
        }
    }
}
