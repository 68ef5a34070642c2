//! How a child table's rows get their tenant from the rows of a parent.

use std::sync::Arc;

use super::quote;
use super::select::Condition;
use super::table::{SourceColumn, SourceTable};

/// A child's row belongs to the tenant of the parent's row whose `key` equals its `via`. The key is
/// unique, so there is one such row or none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Link {
    pub via: Vec<SourceColumn>,
    pub parent: SourceTable,
    pub key: Vec<SourceColumn>,
    /// The parent's tenant column, which the parent may have inherited in turn.
    pub tenant: SourceColumn,
}

impl Link {
    /// The child's tenant as a column. It is NULL in a row that has no parent.
    pub fn into_column(self, child: &SourceTable, name: &str) -> SourceColumn {
        let equal =
            |(key, via): (&SourceColumn, &SourceColumn)| format!("{} = {}.{}", key.sql, child.sql(), via.sql);
        let joined = self.key.iter().zip(&self.via).map(equal).collect::<Vec<_>>().join(" AND ");
        SourceColumn {
            name: name.into(),
            sql: format!("(SELECT {} FROM {} WHERE {joined})", self.tenant.sql, self.parent.for_reading()),
            kind: self.tenant.kind.clone(),
            nullable: true,
            comment: String::new(),
            mask: None,
            declared: Default::default(),
            inherited: Some(Arc::new(self)),
        }
    }

    /// The children of these rows of the parent. MySQL runs it as a join, by both tables' indexes.
    pub fn children_of(&self, parents: &Condition) -> Condition {
        let (via, key, parent) = (list(&self.via), list(&self.key), self.parent.for_reading());
        Condition::new(format!("({via}) IN (SELECT {key} FROM {parent}{})", parents.mysql()), None)
    }

    /// The last link, whose parent has a tenant column of its own.
    pub fn root(&self) -> &Self {
        self.tenant.links().last().unwrap_or(self)
    }
}

/// The columns' quoted names, with commas.
pub fn list(columns: &[SourceColumn]) -> String {
    columns.iter().map(|column| quote::name(&column.name)).collect::<Vec<_>>().join(", ")
}
