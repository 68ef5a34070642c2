//! Checking that a link gives each row of a child at most one parent.

use std::mem::discriminant;

use anyhow::Result;

use super::{Schema, section};
use crate::problem::{nearest_hint, problem};
use crate::schema::mysql::link::{Link, list};
use crate::schema::mysql::table::{Index, SourceColumn, SourceTable, same_name};
use crate::schema::mysql::types::Kind;
use crate::source::mysql::foreign_keys::{ForeignKey, collation};

impl<'a> Schema<'a> {
    /// What the config leaves out comes from the foreign key, or else from the parent's primary key.
    pub(super) fn configured_key(
        &self,
        table: &SourceTable,
        parent: &str,
    ) -> Result<(&'a SourceTable, ForeignKey)> {
        let (name, options) = (&table.name, self.selection.options(&table.name));
        let parent = self.table(parent).ok_or_else(|| {
            problem(
                format!("the parent of {name}, `{parent}`, is no table that this MySQL user may read"),
                nearest_hint(parent, self.tables.keys().map(String::as_str)),
            )
        })?;
        let referred = |foreign: &ForeignKey, via: &String| {
            Some(foreign.key[foreign.via.iter().position(|own| same_name(own, via))?].clone())
        };
        let declared: Vec<&ForeignKey> =
            self.keys_of(table).filter(|foreign| foreign.parent == parent.name).collect();
        let via = match (&options.via[..], &declared[..]) {
            ([], [only]) => only.via.clone(),
            ([], _) => {
                return Err(problem(
                    format!("{name} has {} foreign keys to {}, and no `via`", declared.len(), parent.name),
                    format!("set `via` under {} to the column that refers to {}", section(name), parent.name),
                ));
            }
            (via, _) => via.into(),
        };
        let key = Some(options.parent_key)
            .filter(|key| !key.is_empty())
            .or_else(|| {
                declared.iter().find_map(|foreign| via.iter().map(|via| referred(foreign, via)).collect())
            })
            .or_else(|| Some(parent.key()?.columns.clone()))
            .unwrap_or_default();
        Ok((parent, ForeignKey { table: name.clone(), parent: parent.name.clone(), via, key }))
    }

    /// The child's tenant column, given its parent's.
    pub(super) fn inherit(
        &self,
        child: &SourceTable,
        parent: &SourceTable,
        foreign: &ForeignKey,
        tenant: SourceColumn,
    ) -> Result<SourceColumn> {
        let (via, key) = (columns(child, &foreign.via)?, columns(parent, &foreign.key)?);
        let link = Link { via, parent: parent.clone(), key, tenant };
        // A child that refers to the tenant column itself holds its tenant, and needs no join.
        let held = link.key.iter().position(|key| key.sql == link.tenant.sql);
        if let Some(at) = held.filter(|_| link.via.len() == link.key.len()) {
            return Ok(link.via[at].clone());
        }
        self.check(child, &link)?;
        if self
            .selection
            .options(&parent.name)
            .column(&link.tenant.name)
            .is_some_and(|own| own.mask.is_some())
        {
            return Err(problem(
                format!(
                    "{}.{} is masked, and {} would gain it in clear",
                    parent.name, link.tenant.name, child.name
                ),
                format!(
                    "take the mask off, or set `shared = true` and no `parent` under {}",
                    section(&child.name)
                ),
            ));
        }
        let options = self.selection.configured.get(&child.name).cloned().unwrap_or_default();
        let name = options.tenant_column.clone().unwrap_or_else(|| link.tenant.name.clone());
        if child.column(&name).is_some() || options.column(&name).is_some_and(|column| column.from.is_some())
        {
            return Err(problem(
                format!(
                    "{} has a column `{name}`, so the tenant from {} cannot take that name",
                    child.name, parent.name
                ),
                format!(
                    "set `tenant_column` under {} to a new name; or, if `{name}` holds the tenant, take `parent` out",
                    section(&child.name)
                ),
            ));
        }
        Ok(link.into_column(child, &name))
    }

    fn check(&self, child: &SourceTable, Link { via, parent, key, .. }: &Link) -> Result<()> {
        let refuse = |fault: String, hint: &str| {
            let cause =
                format!("{} cannot find its parent in {} by {}: {fault}", child.name, parent.name, list(via));
            Err(problem(cause, hint))
        };
        let other_columns = format!(
            "under {}, set `parent_key` to the columns of a unique key of {}, and `via` to those that refer to them",
            section(&child.name),
            parent.name
        );
        let is_in_key = |name: &String| key.iter().any(|column| same_name(&column.name, name));
        let is_within_key = |index: &Index| index.unique && index.columns.iter().all(is_in_key);
        if key.is_empty() {
            return refuse("that has no primary key".into(), &other_columns);
        }
        if via.len() != key.len() {
            return refuse(format!("its key is ({})", list(key)), &other_columns);
        }
        if !parent.indexes.iter().any(is_within_key) {
            return refuse(
                format!("{} is not unique there, so a row could have two tenants", list(key)),
                &other_columns,
            );
        }
        // MySQL would convert one side, and two keys that differ could then both match.
        for (via, key) in via.iter().zip(key) {
            if discriminant(&via.kind.kind) != discriminant(&key.kind.kind) {
                return refuse(
                    format!("{} is {}, and {} is {}", via.name, via.kind, key.name, key.kind),
                    &other_columns,
                );
            }
            if via.kind.kind == Kind::Text {
                let reader = &self.mysql.reader;
                let (own, wanted) = (collation(reader, child, via)?, collation(reader, parent, key)?);
                if own != wanted {
                    return refuse(
                        format!("{} has the collation {own}, and {} has {wanted}", via.name, key.name),
                        "give both one collation in MySQL, as a foreign key would need",
                    );
                }
            }
        }
        Ok(())
    }
}

fn columns(table: &SourceTable, names: &[String]) -> Result<Vec<SourceColumn>> {
    let column = |name: &String| {
        table.column(name).cloned().ok_or_else(|| {
            problem(
                format!("{} has no column `{name}` in MySQL", table.name),
                nearest_hint(name, table.columns.iter().map(|column| column.name.as_str())),
            )
        })
    };
    names.iter().map(column).collect()
}
