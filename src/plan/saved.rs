//! What a run leaves for the next: which source and rules filled a scope, and where `sync` goes on
//! from. It is stored as JSON in the ledger's `position` column.
//!
//! Every later release must read what this one stores. So a mark that changes its shape takes a new
//! `kind`, and no text here is derived from `Debug`.

use serde::{Deserialize, Serialize};

use super::copy::CopyPlan;
use super::moment::Moment;
use super::rules::Rules;
use super::sync::sweep::Sweep;
use super::table::TablePlan;
use super::work_tables::fingerprint;
use crate::mask::Mask;
use crate::source::mysql::binlog::Bookmark;
use crate::stored::known;

pub const FORMAT: u32 = 2;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind")]
pub enum Mark {
    #[serde(rename = "binlog-2")]
    Binlog(Bookmark),
    #[serde(rename = "version-2")]
    Version(Unsettled),
}

/// The versions that an open transaction may yet give to a row which has one of them already.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unsettled {
    pub column: String,
    /// The lowest of them: an integer, or a date's microseconds.
    pub floor: String,
    /// The highest version there was at `since`, in milliseconds since 1970. It will be the next floor.
    pub top: String,
    pub since: u64,
}

impl Unsettled {
    /// What leaves unsettled all that either does.
    pub fn covering(self, other: Self) -> Self {
        let lower = |a: String, b: String| if a.parse::<i128>().ok() < b.parse().ok() { a } else { b };
        Self {
            floor: lower(self.floor, other.floor),
            top: lower(self.top, other.top),
            since: self.since.max(other.since),
            ..self
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Saved {
    /// Format 1, which 0.1.0 wrote, has no such field and no `rules`, and reads as 0.
    pub format: u32,
    /// A fingerprint of the source server, or of the Iceberg snapshot.
    pub server: String,
    /// See [`plan_fingerprint`].
    pub plan: String,
    /// Only its [`lineage`] counts.
    pub target_uuid: String,
    /// While a scope is being published: the scope in the names of its working tables.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub staging: String,
    #[serde(deserialize_with = "known")]
    pub rules: Rules,
    #[serde(deserialize_with = "known")]
    pub mark: Option<Mark>,
    #[serde(deserialize_with = "known", skip_serializing_if = "Option::is_none")]
    pub moment: Option<Moment>,
    /// `None` where the run has counted all rows.
    #[serde(deserialize_with = "known", skip_serializing_if = "Option::is_none")]
    pub sweep: Option<Sweep>,
}

impl Saved {
    pub fn new(plan: &CopyPlan) -> Self {
        let mut earlier: Vec<Rules> = Vec::new();
        for rules in plan.shares.iter().flat_map(|share| &share.facts.earlier_rules) {
            earlier.extend((!earlier.contains(rules)).then(|| rules.clone()));
        }
        Self {
            format: FORMAT,
            server: fingerprint(&plan.place.identity),
            plan: plan_fingerprint(&plan.table),
            target_uuid: plan.table.target.uuid.clone(),
            rules: Rules::of(&plan.table, &earlier),
            ..Self::default()
        }
    }

    pub fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// Changes with anything that would give an unchanged row in MySQL another row in ClickHouse. It is
/// the same for all tenants of a table.
pub fn plan_fingerprint(table: &TablePlan) -> String {
    let source = table.source();
    let stored = source.columns.iter().map(|column| {
        let charset = column.kind.charset.as_deref().unwrap_or_default();
        format!("{} {} {} {charset}", column.declared.position, column.sql, column.kind)
    });
    let copied = table.columns.iter().map(|column| {
        let (target, lossy) = (&column.target, column.lossy.map_or("exact", |lossy| lossy.name()));
        let substitutes: Vec<String> = column.substitutes().filter_map(|other| other.label()).collect();
        let mask = match column.source.mask {
            Some(Mask::Hash) => table.mask_key().map_or("hash", |key| key.fingerprint()),
            Some(Mask::Null) => "null",
            None => "",
        };
        format!(
            "{}{mask} {} {} {lossy} {}",
            column.source.sql,
            target.name,
            target.kind.inner,
            substitutes.join(",")
        )
    });
    let key = source.key_columns().into_iter().map(|column| column.sql.clone());
    let rows = [source.sql(), table.inspected.condition().mysql()];
    fingerprint(&stored.chain(copied).chain(key).chain(rows).collect::<Vec<_>>().join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Saved {
        serde_json::from_str(text).unwrap()
    }

    /// These texts are in users' ledgers. Add to them; never change one.
    #[test]
    fn format_1_opens_with_its_source_and_without_its_mark() {
        for mark in [
            r#"{"kind":"binlog-1","file":"binlog.000007","offset":1543,"file_begun":1798884000}"#,
            r#"{"kind":"version-1","column":"updated_at","top":"1798884000000000","since":1798884001000,"passed":true}"#,
            r#"{"kind":"iceberg-1"}"#,
        ] {
            let saved = read(&format!(r#"{{"mark":{mark},"server":"a","plan":"b","target_uuid":"c"}}"#));
            assert_eq!((saved.format, saved.server.as_str(), saved.mark), (0, "a", None));
        }
    }

    #[test]
    fn format_2_is_written_as_it_is_read() {
        let rules = r#"{"copied":["id"],"derived":["email"],"withheld":{"email":["0123456789ab"],"ssn":[]},"null_becomes":{"id":"0"},"altered":["id"]}"#;
        for mark in [
            r#"{"kind":"binlog-2","file":"binlog.000007","offset":1543,"file_begun":1798884000,"stamp":{"created":1,"updated":null,"seen":3},"unrelated_xa":["x'31',x'',1"],"awaited":true}"#,
            r#"{"kind":"version-2","column":"updated_at","floor":"5","top":"7","since":1798884001000}"#,
            "null",
        ] {
            let stored = format!(
                r#"{{"format":2,"server":"a","plan":"b","target_uuid":"c","rules":{rules},"mark":{mark}}}"#
            );
            assert_eq!(serde_json::to_string(&read(&stored)).unwrap(), stored);
        }
    }

    #[test]
    fn what_a_later_release_adds_hides_nothing_that_is_known() {
        let saved =
            read(r#"{"format":9,"new":[1],"rules":{"withheld":{"a":[]},"new":1},"mark":{"kind":"gtid-1"}}"#);
        assert!(saved.rules.withheld.contains_key("a") && saved.mark.is_none());
    }
}
