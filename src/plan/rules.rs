//! The column rules under which a scope was filled. The ledger keeps them, so that a later run
//! notices what a forgotten config would change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::columns::{ColumnPlan, Substitute};
use super::table::TablePlan;
use super::work_tables::fingerprint;
use crate::mask::{KEY_PREFIX, Mask};
use crate::schema::clickhouse::syntax;
use crate::schema::mysql::table::{SourceColumn, same_name};
use crate::source::mysql::binlog::statement::names;

/// Functions that leave a value readable.
const TRANSPARENT: [&str; 8] = ["", "lower", "upper", "lcase", "ucase", "trim", "ltrim", "rtrim"];

/// This is stored: fields may be added, and none may change its meaning.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    /// The target's columns that MySQL's columns of the same names filled.
    pub copied: Vec<String>,
    /// Those that a `from` filled.
    pub derived: Vec<String>,
    /// MySQL's columns that the config masked or ignored. Each has the fingerprints of the
    /// expressions that read it, since an expression may hold a salt; or that of the key which hashed it.
    pub withheld: BTreeMap<String, Vec<String>>,
    /// For target columns that got something in place of NULL: that, as a ClickHouse expression.
    pub null_becomes: BTreeMap<String, String>,
    /// The target's columns in which `lossy` let one value become another.
    pub altered: Vec<String>,
}

/// Whether a column, or an expression, reads the MySQL column of that name.
pub fn reads(column: &SourceColumn, name: &str) -> bool {
    column.inherited.is_none() && names(&column.sql.to_lowercase(), name)
}

/// Whether it hands that column's values on for anyone to read.
pub fn reveals(column: &SourceColumn, name: &str) -> bool {
    column.mask.is_none() && is_of(column, name)
}

/// Whether it is that column, but for letter case and spaces.
fn is_of(column: &SourceColumn, name: &str) -> bool {
    let mut sql = column.sql.as_str();
    while !sql.starts_with('`') {
        match syntax::call(sql) {
            (function, arguments)
                if arguments.len() == 1 && TRANSPARENT.contains(&function.to_lowercase().as_str()) =>
            {
                sql = arguments[0]
            }
            _ => break,
        }
    }
    same_name(sql, name) || same_name(sql, &crate::schema::mysql::quote::name(name))
}

fn readers<'p>(plan: &'p TablePlan, name: &'p str) -> impl Iterator<Item = &'p SourceColumn> {
    let reads_it = move |column: &&SourceColumn| match column.sql.starts_with('`') {
        true => is_of(column, name) && column.mask != Some(Mask::Null),
        false => reads(column, name),
    };
    plan.columns.iter().map(|column| &column.source).filter(reads_it)
}

/// How the ledger knows one way to read a withheld column.
fn way_of_reading(plan: &TablePlan, reader: &SourceColumn) -> String {
    let key = plan.mask_key().filter(|_| reader.is_hashed());
    key.map_or_else(|| fingerprint(&reader.sql), |key| key.fingerprint().into())
}

impl Rules {
    /// What `earlier` rules withheld stays so for as long as the plan does not reveal it.
    pub fn of(plan: &TablePlan, earlier: &[Self]) -> Self {
        let (inspected, source) = (&plan.inspected, plan.source());
        let is_hidden = |name: &&String| {
            inspected.options.ignores(name)
                || inspected.expressions.iter().any(|other| same_name(&other.name, name))
        };
        let hidden = source.columns.iter().map(|column| &column.name).filter(is_hidden);
        let withheld = hidden
            .chain(earlier.iter().flat_map(|rules| rules.withheld.keys()))
            .filter(|name| !readers(plan, name).any(|reader| reveals(reader, name)))
            .map(|name| {
                (name.clone(), readers(plan, name).map(|reader| way_of_reading(plan, reader)).collect())
            });
        let those = |is_so: fn(&ColumnPlan) -> bool| {
            plan.columns
                .iter()
                .filter(|column| is_so(column))
                .map(|column| column.target.name.clone())
                .collect()
        };
        let stand_in = |column: &ColumnPlan| {
            let sql = match column.on_null.as_ref()? {
                Substitute::Default(default) => default,
                Substitute::Constant { rule, .. } => &rule.value,
                Substitute::Null | Substitute::Refuse => return None,
            };
            Some((column.target.name.clone(), sql.clone()))
        };
        Self {
            copied: those(|column| !column.source.is_expression()),
            derived: those(|column| column.source.is_expression()),
            withheld: withheld.collect(),
            null_becomes: plan.columns.iter().filter_map(stand_in).collect(),
            altered: those(ColumnPlan::alters_values),
        }
    }

    /// The fingerprint of the key, if a column was hashed.
    pub fn mask_key(&self) -> Option<&str> {
        self.withheld.values().flatten().map(String::as_str).find(|way| way.starts_with(KEY_PREFIX))
    }

    pub fn fills(&self, target_column: &str) -> bool {
        self.copied.iter().chain(&self.derived).any(|name| name == target_column)
    }

    /// The withheld columns that the plan would read in a way that these rules did not.
    pub fn exposed_by<'r>(&'r self, plan: &'r TablePlan) -> impl Iterator<Item = &'r str> {
        let is_exposed = |(name, known): &(&String, &Vec<String>)| {
            readers(plan, name).any(|reader| !known.contains(&way_of_reading(plan, reader)))
        };
        self.withheld.iter().filter(is_exposed).map(|(name, _)| name.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::mysql::types::SourceType;

    #[test]
    fn only_a_change_of_case_or_spaces_leaves_a_value_readable() {
        for (sql, readable) in [
            ("`email`", true),
            ("(LOWER(email))", true),
            ("(trim( Upper(`EMAIL`) ))", true),
            ("(SHA2(email, 256))", false),
            ("(LOWER(MD5(email)))", false),
            ("(LOWER(email) = UPPER(email))", false),
            ("`email (old)`", false),
        ] {
            let column = SourceColumn {
                name: "out".into(),
                sql: sql.into(),
                kind: SourceType::parse("text", None),
                nullable: true,
                comment: String::new(),
                mask: None,
                declared: Default::default(),
                inherited: None,
            };
            assert_eq!(reveals(&column, "email"), readable, "{sql}");
        }
    }
}
