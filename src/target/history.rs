//! What the ledger's newest rows say of each table and tenant.

use std::collections::{BTreeSet, HashMap};

use super::ledger::{Entry, Outcome, PURGE};
use crate::plan::rules::Rules;
use crate::schema::clickhouse::table::TableName;

#[derive(Debug, Clone, Default)]
pub struct History {
    /// Newest first.
    pub entries: Vec<Entry>,
    tables: HashMap<TableName, Places>,
}

/// Where a table's rows are among the entries: all of them, and those of each scope.
#[derive(Debug, Clone, Default)]
struct Places {
    all: Vec<usize>,
    whole: Vec<usize>,
    tenants: HashMap<String, Vec<usize>>,
}

impl History {
    pub fn new(entries: Vec<Entry>) -> Self {
        let mut tables = HashMap::<TableName, Places>::new();
        for (at, entry) in entries.iter().enumerate() {
            let places = tables.entry(entry.target()).or_default();
            places.all.push(at);
            entry
                .tenant
                .as_ref()
                .map_or(&mut places.whole, |tenant| places.tenants.entry(tenant.clone()).or_default())
                .push(at);
        }
        Self { entries, tables }
    }

    pub fn of_table(&self, target: &TableName) -> impl Iterator<Item = &Entry> + use<'_> {
        self.tables.get(target).into_iter().flat_map(|places| &places.all).map(|&at| &self.entries[at])
    }

    pub fn of_scope(
        &self,
        target: &TableName,
        tenant: Option<&str>,
    ) -> impl Iterator<Item = &Entry> + use<'_> {
        let places = self
            .tables
            .get(target)
            .and_then(|places| tenant.map_or(Some(&places.whole), |tenant| places.tenants.get(tenant)));
        places.into_iter().flatten().map(|&at| &self.entries[at])
    }

    pub fn last(&self, target: &TableName, tenant: Option<&str>, result: Outcome) -> Option<&Entry> {
        self.of_scope(target, tenant).find(|entry| entry.result == result)
    }

    /// Whether the copy's rows may be in the table now: it is the last of its scope that finished, or
    /// a later one that died while publishing. A finished whole-table copy ends all before it.
    fn stands(&self, entry: &Entry) -> bool {
        let target = entry.target();
        let finished = |tenant| self.last(&target, tenant, Outcome::Ok).map_or(0, |entry| entry.at_micros);
        matches!(entry.result, Outcome::Ok | Outcome::Publishing)
            && entry.at_micros >= finished(None).max(finished(entry.tenant.as_deref()))
    }

    fn standing(&self, target: &TableName, tenant: Option<&str>) -> Option<&Entry> {
        self.of_scope(target, tenant).find(|entry| self.stands(entry))
    }

    /// The most rows that our copies can have left in the table.
    pub fn own_rows(&self, target: &TableName) -> u64 {
        let mut added = HashMap::new();
        for entry in self.of_table(target).filter(|entry| self.stands(entry)) {
            let rows = i128::from(entry.rows) - i128::from(entry.inherited);
            let rows = if entry.result == Outcome::Ok { rows } else { rows.max(0) };
            added.entry(&entry.tenant).and_modify(|most: &mut i128| *most = rows.max(*most)).or_insert(rows);
        }
        added.values().sum::<i128>().try_into().unwrap_or(0)
    }

    /// For a tenant's next entry: how many of `old_rows` the last whole-table copy accounts for.
    pub fn inherited(&self, target: &TableName, tenant: &str, old_rows: u64) -> u64 {
        let own = self.standing(target, Some(tenant)).map(|entry| entry.inherited);
        own.or(self.standing(target, None).map(|_| old_rows)).unwrap_or(0)
    }

    /// The finished copies that the rows of a scope are from.
    pub fn fillers(&self, target: &TableName, tenant: Option<&str>) -> Vec<&Entry> {
        let fills = |entry: &&Entry| entry.result == Outcome::Ok && self.stands(entry);
        match tenant {
            Some(_) => self
                .of_scope(target, tenant)
                .chain(self.of_scope(target, None))
                .find(fills)
                .into_iter()
                .collect(),
            None => self.of_table(target).filter(fills).collect(),
        }
    }

    /// The rules that a copy of the scope follows on: its own; or else the table's latest; or else
    /// those under which the source last went into another table.
    pub fn rules(&self, target: &TableName, tenant: Option<&str>, source_table: &str) -> Vec<Rules> {
        let mut entries = self.fillers(target, tenant);
        if entries.is_empty() {
            let has_source =
                |entry: &&Entry| entry.result == Outcome::Ok && entry.source_table == source_table;
            let latest = self.of_table(target).find(|entry| self.stands(entry));
            entries.extend(latest.or_else(|| self.entries.iter().find(has_source)));
        }
        let mut rules: Vec<Rules> = entries.iter().filter_map(|entry| Some(entry.saved()?.rules)).collect();
        rules.dedup();
        rules
    }

    /// The tenants whose last good run in this table was a purge.
    pub fn purged(&self, target: &TableName) -> impl Iterator<Item = &str> {
        let is_last = |entry: &&Entry| {
            self.last(target, entry.tenant.as_deref(), Outcome::Ok)
                .is_some_and(|last| last.at_micros == entry.at_micros)
        };
        let purges: Vec<&Entry> =
            self.of_table(target).filter(|entry| entry.command == PURGE).filter(is_last).collect();
        purges.into_iter().filter_map(|entry| entry.tenant.as_deref())
    }

    /// The fingerprints of the keys with which copies of single tenants hashed rows that are in the table now.
    pub fn mask_keys(&self, target: &TableName) -> BTreeSet<String> {
        let holds_rows = |entry: &&Entry| entry.tenant.is_some() && entry.rows > 0 && self.stands(entry);
        let copies = self.of_table(target).filter(holds_rows).filter_map(Entry::saved);
        copies.filter_map(|saved| saved.rules.mask_key().map(Into::into)).collect()
    }

    /// Whether the scope's last copy was a first load that died while publishing.
    pub fn died_in_first_load(&self, target: &TableName, tenant: Option<&str>) -> bool {
        self.standing(target, tenant)
            .is_some_and(|entry| entry.result == Outcome::Publishing && entry.replaced == 0)
    }
}
