//! Choosing among a table's foreign keys the one that leads to its tenant.

use anyhow::Result;

use super::Finder;
use crate::plan::scope;
use crate::problem::Problem;
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::{SourceColumn, SourceTable};
use crate::schema::mysql::types::Kind;
use crate::source::mysql::foreign_keys::ForeignKey;

/// One foreign key, and the tenant column that it gives.
struct Path<'a> {
    foreign: &'a ForeignKey,
    tenant: SourceColumn,
}

impl Path<'_> {
    fn name(&self) -> String {
        format!("{} (via {})", self.foreign.parent, self.foreign.via.join(", "))
    }

    /// Whether a NULL on the way can leave a row without a tenant.
    fn is_optional(&self) -> bool {
        let own = self.tenant.inherited.as_ref().map_or(&self.tenant, |link| &link.root().tenant);
        own.nullable || self.tenant.links().flat_map(|link| &link.via).any(|via| via.nullable)
    }

    /// The tenant's bytes in MySQL.
    fn bytes(&self) -> String {
        match self.tenant.kind.kind {
            Kind::Binary { .. } => self.tenant.sql.clone(),
            _ => scope::bytewise(&self.tenant),
        }
    }
}

impl<'a> Finder<'a> {
    /// Takes the shortest of the paths that every row has. No other may give a row another tenant.
    pub(super) fn through_foreign_keys(&mut self, table: &'a SourceTable) -> Result<Option<SourceColumn>> {
        let (schema, name, mut paths) = (self.schema, &table.name, Vec::new());
        for foreign in schema.keys_of(table).filter(|foreign| foreign.parent != *name) {
            let parent = schema.table(&foreign.parent);
            let Some(parent) = parent.filter(|parent| self.with_tenants.contains(parent.name.as_str()))
            else {
                continue;
            };
            let Some(tenant) = self.tenant_of(parent)? else { continue };
            match schema.inherit(table, parent, foreign, tenant) {
                Ok(tenant) => paths.push(Path { foreign, tenant }),
                Err(error) if self.is_guessing() => self.doubt(name, error.downcast::<Problem>()?.cause)?,
                Err(error) => return Err(error),
            }
        }
        paths.sort_by_key(|path| (path.is_optional(), path.tenant.links().count()));
        let Some((chosen, others)) = paths.split_first() else { return Ok(None) };
        // A row without that parent may be meant to have the tenant of the row that it refers to.
        if chosen.is_optional() && schema.keys_of(table).any(|foreign| foreign.parent == *name) {
            self.cycle(&[name])?;
        }
        let all = paths.iter().map(Path::name).collect::<Vec<_>>().join(", ");
        if self.is_guessing() && !others.is_empty() {
            self.doubt(name, format!("{name} has several paths to a tenant: {all}"))?;
        } else if self.disagree(table, chosen, others)? {
            self.doubt(name, format!("the paths from {name} to its tenant disagree on some rows: {all}"))?;
        }
        Ok(Some(chosen.tenant.clone()))
    }

    /// Looks at the rows that any path gives to the run's tenants, by that path's indexes.
    fn disagree(&self, table: &SourceTable, chosen: &Path, others: &[Path]) -> Result<bool> {
        let tenants = self.schema.selection.tenants_of(&table.name);
        let rows_by = |path: &Path| {
            let values: Vec<Vec<u8>> = tenants
                .iter()
                .filter_map(|tenant| scope::bytes(&table.name, &path.tenant, tenant).ok())
                .collect();
            let values: Vec<&[u8]> = values.iter().map(Vec::as_slice).collect();
            (!values.is_empty()).then(|| scope::holding(&path.tenant, &values))
        };
        for other in others {
            let (ours, theirs) = (chosen.bytes(), other.bytes());
            let differs = Condition::new(format!("{theirs} IS NOT NULL AND NOT ({theirs} <=> {ours})"), None);
            let whole = tenants.is_empty().then(Condition::everything);
            for rows in [whole, rows_by(chosen), rows_by(other)].into_iter().flatten() {
                let rest = format!("FROM {}{} LIMIT 1", table.for_reading(), rows.and(&differs).mysql());
                if !self.schema.mysql.reader.select(&Select::new(["1"], rest))?.is_empty() {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
