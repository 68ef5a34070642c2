//! Reading both schemas of the selected tables.

use anyhow::Result;

use super::parents;
use crate::console;
use crate::plan::job::Selection;
use crate::plan::masks;
use crate::plan::options::TableOptions;
use crate::plan::table::Inspected;
use crate::problem::{nearest_hint, problem, server_code};
use crate::schema::clickhouse::table::TargetTable;
use crate::schema::mysql::quote;
use crate::schema::mysql::table::{SourceColumn, SourceTable, same_name};
use crate::schema::mysql::types::SourceType;
use crate::source::Source;
use crate::target::Target;
use crate::target::catalog::Catalog;

/// Both sides of every selected table, for commands that only read.
pub fn tables(source: &dyn Source, target: &Target, selection: &Selection) -> Result<Vec<Inspected>> {
    resolved_tables(source, target, &parents::resolve(source, selection)?)
}

/// The same, for a selection that has been through [`parents::resolve`].
pub fn resolved_tables(
    source: &dyn Source,
    target: &Target,
    selection: &Selection,
) -> Result<Vec<Inspected>> {
    let sources = source.tables(selection)?;
    let name = |table: &SourceTable| target.table_for(&table.name, &selection.options(&table.name));
    let catalog = target.catalog(&sources.iter().map(name).collect::<Vec<_>>())?;
    pair(source, target, selection, sources, &catalog).map(|(tables, _)| tables)
}

/// Sets each source beside its target. Under `--all --tenant`, tables without tenants are left out,
/// and their names come second.
pub fn pair(
    from: &dyn Source,
    target: &Target,
    selection: &Selection,
    sources: Vec<SourceTable>,
    catalog: &Catalog,
) -> Result<(Vec<Inspected>, Vec<String>)> {
    let (mut tables, mut left_out) = (Vec::new(), Vec::new());
    for mut source in sources.into_iter().filter(|source| selection.is_taken_here(&source.name)) {
        let options = selection.options(&source.name);
        let target_name = target.table_for(&source.name, &options);
        if let Some(own) = selection
            .database_tenant
            .as_ref()
            .filter(|_| !options.shared)
            .and(options.tenant_column.as_ref())
            .and_then(|name| source.column(name))
        {
            return Err(problem(
                format!(
                    "{} has a column `{}` of its own, which cannot also take the tenant of its database",
                    source.name, own.name
                ),
                "name another, for ClickHouse alone, with --tenant-column or tenant_column",
            ));
        }
        if let Some(condition) = options.condition.as_ref().filter(|_| from.direct().is_some()) {
            describe(from, &source, "where", condition)?;
        }
        let mut expressions = expressions(from, &source, &options)?;
        masks::apply(&mut source, &options, &mut expressions)?;
        expressions.extend(selection.inherited(&source.name));
        tables.push(Inspected {
            expressions,
            replicas: None,
            existing: catalog.table(&target_name).cloned(),
            namesakes: catalog
                .namesakes(&target_name)
                .iter()
                .filter(|table| may_be_its_copy(table, &source))
                .map(|table| (table.name.clone(), table.total_rows))
                .collect(),
            source,
            options,
            target_name,
        });
    }
    apply_null_as(selection, &mut tables)?;
    // A table that was named and has no tenant column may be the tenants' own, which goes by its key.
    let lacks_tenant = |table: &Inspected| {
        !selection.tenants_of(&table.source.name).is_empty() && matches!(table.tenant_column(), Ok(None))
    };
    if let Some(mysql) = from.mysql().filter(|_| selection.tables.is_some() && !selection.may_have_parents())
        && tables.iter().any(lacks_tenant)
    {
        let found = parents::find(mysql, selection.clone())?;
        for table in &mut tables {
            table.options.tenant_column = found.options(&table.source.name).tenant_column;
        }
    }
    if selection.tables.is_none() && !selection.tenants.is_empty() {
        let configured =
            |table: &Inspected| selection.tenant_column.is_none() && table.options.tenant_column.is_some();
        let (kept, skipped): (Vec<_>, Vec<_>) = tables.into_iter().partition(|table| {
            table.options.shared || configured(table) || !matches!(table.tenant_column(), Ok(None))
        });
        match &skipped[..] {
            [] => {}
            [first, ..] if kept.is_empty() => return Err(first.no_tenant_column().into()),
            _ => {
                left_out.extend(skipped.iter().map(|table| table.source.name.clone()));
                console::note(&format!("skipped, for want of a tenant column: {}", left_out.join(", ")));
            }
        }
        tables = kept;
    }
    Ok((tables, left_out))
}

/// Most of its columns are the source's, and it has half of those. Unread columns rule nothing out.
fn may_be_its_copy(table: &TargetTable, source: &SourceTable) -> bool {
    let own = table.columns.iter().filter(|column| column.is_stored() && !column.name.starts_with("_sync_"));
    let (all, shared) =
        (own.clone().count(), own.filter(|column| source.column(&column.name).is_some()).count());
    table.columns.is_empty() || (3 * shared > 2 * all && 2 * shared >= source.columns.len())
}

fn apply_null_as(selection: &Selection, tables: &mut [Inspected]) -> Result<()> {
    for (name, value) in &selection.null_as {
        let mut used = false;
        for table in tables.iter_mut() {
            let bare = match name.split_at_checked(table.source.name.len()) {
                Some((start, rest)) if same_name(start, &table.source.name) => {
                    rest.strip_prefix('.').unwrap_or(name)
                }
                _ => name,
            };
            let Some(column) = table
                .offered()
                .iter()
                .find(|column| same_name(&column.name, bare))
                .map(|column| column.name.clone())
            else {
                continue;
            };
            let key =
                table.options.columns.keys().find(|key| same_name(key, &column)).cloned().unwrap_or(column);
            table.options.columns.entry(key).or_default().null_as = Some(value.clone());
            used = true;
        }
        if !used {
            let known =
                tables.iter().flat_map(|table| &table.source.columns).map(|column| column.name.as_str());
            return Err(problem(
                format!("--null-as: no selected table has a column `{name}`"),
                nearest_hint(name, known),
            ));
        }
    }
    Ok(())
}

/// The config's `from` settings as columns. A bare column name keeps that column's exact type.
pub fn expressions(
    origin: &dyn Source,
    source: &SourceTable,
    options: &TableOptions,
) -> Result<Vec<SourceColumn>> {
    let column = |(name, from): (&String, &String)| {
        let bare =
            from.trim().strip_prefix('`').and_then(|rest| rest.strip_suffix('`')).unwrap_or(from.trim());
        if let Some(column) = source.column(bare) {
            return Ok(SourceColumn { name: name.clone(), ..column.clone() });
        }
        let sql = quote::expression(from);
        let kind = describe(origin, source, &format!("columns.{name}.from"), from)?;
        Ok(SourceColumn {
            name: name.clone(),
            sql,
            kind,
            nullable: true,
            comment: String::new(),
            mask: None,
            declared: Default::default(),
            inherited: None,
        })
    };
    options
        .columns
        .iter()
        .filter_map(|(name, options)| Some((name, options.from.as_ref()?)))
        .map(column)
        .collect()
}

/// The type of the expression that the config has under `key`.
fn describe(origin: &dyn Source, source: &SourceTable, key: &str, expression: &str) -> Result<SourceType> {
    match origin.describe(source, expression) {
        Err(error) if server_code(&error).is_some() => Err(problem(
            format!("{}: MySQL does not accept {key} = \"{expression}\": {error:#}", source.name),
            "correct that expression in the config",
        )),
        other => other,
    }
}
