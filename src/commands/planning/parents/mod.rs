//! Finding the tenant of the tables that have no tenant column: by the config's `parent`, or by foreign keys.

mod link;
mod paths;

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;

use super::inspect;
use crate::plan::job::{Belonging, KeyFollowing, Selection};
use crate::plan::table::tenant_column;
use crate::problem::{Problem, problem};
use crate::schema::mysql::table::{SourceColumn, SourceTable, same_name};
use crate::source::Source;
use crate::source::mysql::foreign_keys::{self, ForeignKey};
use crate::source::mysql::{Mysql, catalog};

/// The selection as the source spells it, with how each of its tables belongs to tenants.
pub fn resolve(source: &dyn Source, selection: &Selection) -> Result<Selection> {
    let selection = source.resolve(selection)?;
    let has_parent = |name: &String| selection.options(name).parent.is_some();
    let follows_keys = selection.key_following != KeyFollowing::Off;
    let Some(mysql) = source.mysql() else {
        return match follows_keys || selection.tables.iter().flatten().any(has_parent) {
            true => Err(problem(
                "an Iceberg table is read alone, so it cannot take its tenant from a parent",
                "leave out --follow-keys and the config's `parent`, or copy it from MySQL",
            )),
            false => Ok(selection),
        };
    };
    if !selection.may_have_parents() {
        return Ok(selection);
    }
    find(mysql, selection)
}

/// Reads the whole database's catalog, and fills in the selection's `belongings` and `guesses`.
pub fn find(mysql: &Mysql, mut selection: Selection) -> Result<Selection> {
    // An earlier finding would pass for a setting.
    selection.belongings.clear();
    let follows_keys = selection.key_following != KeyFollowing::Off;
    let tables = catalog::tables(&mysql.reader, None)?;
    let tables = &tables.into_iter().map(|table| (table.name.clone(), table)).collect();
    let keys = &foreign_keys::all(&mysql.reader)?;
    let schema = Schema { mysql, selection: &selection, tables, keys };
    let (with_tenants, needed) = schema.reach();
    let mut finder =
        Finder { schema, with_tenants, found: HashMap::new(), open: Vec::new(), guesses: BTreeMap::new() };
    let mut belongings = BTreeMap::new();
    let is_selected = |table: &&SourceTable| {
        selection.tables.as_ref().map_or(!table.is_view, |names| names.contains(&table.name))
    };
    for table in tables.values().filter(is_selected) {
        let options = selection.options(&table.name);
        if options.shared || (options.parent.is_none() && schema.names_its_tenant(table)) {
            continue;
        }
        let belonging = match finder.tenant_of(table)? {
            Some(column) => Belonging::Column(column.into()),
            None if follows_keys && needed.contains(table.name.as_str()) => Belonging::Shared,
            None => continue,
        };
        belongings.insert(table.name.clone(), belonging);
    }
    let guesses = finder.guesses;
    Ok(Selection { belongings, guesses, ..selection })
}

/// The whole database, since a parent need not be selected.
#[derive(Clone, Copy)]
struct Schema<'a> {
    mysql: &'a Mysql,
    selection: &'a Selection,
    tables: &'a BTreeMap<String, SourceTable>,
    keys: &'a [ForeignKey],
}

impl<'a> Schema<'a> {
    fn table(&self, name: &str) -> Option<&'a SourceTable> {
        let loosely = || self.tables.values().find(|table| same_name(&table.name, name));
        self.tables.get(name).or_else(|| self.mysql.place().ignores_case.then(loosely)?)
    }

    fn keys_of(&self, table: &SourceTable) -> impl Iterator<Item = &'a ForeignKey> {
        self.keys.iter().filter(|foreign| foreign.table == table.name)
    }

    /// The name of the table's own tenant column, or of the `from` that stands for it.
    fn own_name(&self, table: &SourceTable) -> Result<Option<String>, Problem> {
        let options = self.selection.options(&table.name);
        let is_filled = |name: &str| options.column(name).is_some_and(|column| column.from.is_some());
        let find = |name: &str| (is_filled(name) || table.column(name).is_some()).then(|| name.to_owned());
        tenant_column(&table.name, options.tenant_column.as_deref(), find)
    }

    /// Whether it has a tenant column, or the config says that it has.
    fn names_its_tenant(&self, table: &SourceTable) -> bool {
        let is_configured = self.selection.tenant_column.is_none()
            && self.selection.options(&table.name).tenant_column.is_some();
        is_configured || !matches!(self.own_name(table), Ok(None))
    }

    fn own_column(&self, table: &SourceTable) -> Result<Option<SourceColumn>> {
        let Some(name) = self.own_name(table)? else { return Ok(None) };
        let mut options = self.selection.options(&table.name);
        options.columns.retain(|column, _| same_name(column, &name));
        Ok(inspect::expressions(self.mysql, table, &options)?.pop().or(table.column(&name).cloned()))
    }

    /// If this is the tenants' own table: its key, to which another table's tenant column refers.
    fn key_of_tenants(&self, table: &'a SourceTable) -> Option<&'a SourceColumn> {
        let is_tenant = |child: &str, via: &[String]| {
            let own = self.table(child).and_then(|child| self.own_name(child).ok()?);
            matches!((own, via), (Some(own), [via]) if same_name(&own, via))
        };
        let declared = (self.keys.iter())
            .find(|foreign| foreign.parent == table.name && is_tenant(&foreign.table, &foreign.via));
        let is_configured = self.selection.configured.iter().any(|(child, options)| {
            options.parent.as_ref() == Some(&table.name) && is_tenant(child, &options.via)
        });
        match (declared, &table.key_columns()[..]) {
            (Some(foreign), _) => table.column(&foreign.key[0]),
            (None, [key]) if is_configured => Some(key),
            _ => None,
        }
    }

    /// The tables from which foreign keys lead to a tenant, and the others to which those refer.
    fn reach(&self) -> (HashSet<&'a str>, HashSet<&'a str>) {
        let is_shared = |name: &str| self.selection.options(name).shared;
        let has_tenant = |table: &&'a SourceTable| {
            !is_shared(&table.name)
                && (self.selection.options(&table.name).parent.is_some()
                    || self.names_its_tenant(table)
                    || self.key_of_tenants(table).is_some())
        };
        let spread = |mut tables: HashSet<&'a str>, steps: Vec<(&'a str, &'a str)>| {
            while let Some((_, to)) =
                steps.iter().find(|(from, to)| tables.contains(from) && !tables.contains(to))
            {
                tables.insert(to);
            }
            tables
        };
        let upwards = || self.keys.iter().map(|foreign| (foreign.table.as_str(), foreign.parent.as_str()));
        let with_tenants = spread(
            self.tables.values().filter(has_tenant).map(|table| table.name.as_str()).collect(),
            upwards().filter(|(child, _)| !is_shared(child)).map(|(child, parent)| (parent, child)).collect(),
        );
        let needed = &spread(with_tenants.clone(), upwards().collect()) - &with_tenants;
        (with_tenants, needed)
    }
}

/// Walks from children up to their parents, and visits each table once.
struct Finder<'a> {
    schema: Schema<'a>,
    with_tenants: HashSet<&'a str>,
    found: HashMap<&'a str, Option<SourceColumn>>,
    /// The tables that wait for the tenant of the one after them.
    open: Vec<&'a str>,
    guesses: BTreeMap<String, String>,
}

impl<'a> Finder<'a> {
    fn tenant_of(&mut self, table: &'a SourceTable) -> Result<Option<SourceColumn>> {
        if let Some(known) = self.found.get(table.name.as_str()) {
            return Ok(known.clone());
        }
        if let Some(start) = self.open.iter().position(|name| *name == table.name) {
            let tables = self.open[start..].to_vec();
            return self.cycle(&tables).map(|()| None);
        }
        let (schema, options) = (self.schema, self.schema.selection.options(&table.name));
        self.open.push(&table.name);
        let column = match &options.parent {
            _ if options.shared => None,
            Some(parent) => Some(self.through_configured(table, parent)?),
            // The draft asks for a choice between that table's two tenant columns.
            None if self.is_guessing() && schema.own_name(table).is_err() => None,
            None if schema.names_its_tenant(table) => schema.own_column(table)?,
            None => match schema.key_of_tenants(table) {
                Some(key) => Some(key.clone()),
                None if schema.selection.key_following == KeyFollowing::Off => None,
                None => self.through_foreign_keys(table)?,
            },
        };
        self.open.pop();
        self.found.insert(&table.name, column.clone());
        Ok(column)
    }

    fn through_configured(&mut self, table: &'a SourceTable, parent: &str) -> Result<SourceColumn> {
        let (parent, foreign) = self.schema.configured_key(table, parent)?;
        let tenant = self.tenant_of(parent)?.ok_or_else(|| {
            problem(
                format!("{}, the parent of {}, has no tenant", parent.name, table.name),
                format!(
                    "give {} a `tenant_column` or a `parent` of its own, and no `shared`",
                    section(&parent.name)
                ),
            )
        })?;
        self.schema.inherit(table, parent, &foreign, tenant)
    }

    fn cycle(&mut self, tables: &[&str]) -> Result<()> {
        let round = format!("{} → {}", tables.join(" → "), tables[0]);
        let is_undecided = |name: &&&str| self.schema.selection.options(name).parent.is_none();
        // The last is the one whose key leads back.
        match tables.iter().rfind(is_undecided) {
            Some(table) => self.doubt(table, format!("the foreign keys {round} form a cycle")),
            None => Err(problem(
                format!("the config's parents form a cycle: {round}"),
                "give one of them a `parent` that leads to a table with a tenant column",
            )),
        }
    }

    fn is_guessing(&self) -> bool {
        self.schema.selection.key_following == KeyFollowing::Guessing
    }

    /// A run stops here. `init` goes on, and marks what it writes.
    fn doubt(&mut self, table: &str, cause: String) -> Result<()> {
        if !self.is_guessing() {
            let hint = format!("say whose tenant its rows take: set `parent` under {}", section(table));
            return Err(problem(cause, hint));
        }
        self.guesses.insert(table.into(), cause);
        Ok(())
    }
}

fn section(table: &str) -> String {
    format!("[tables.{}]", toml_edit::Key::new(table))
}
