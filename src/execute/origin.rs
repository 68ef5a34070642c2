//! Telling another shard from another replica of the same data, by the rows.

use anyhow::Result;

use super::failure::RefusedTenants;
use crate::plan::columns::ColumnPlan;
use crate::plan::copy::CopyPlan;
use crate::plan::hazards::{self, Origin, Overlap};
use crate::plan::table::TablePlan;
use crate::plan::work_tables::fingerprint;
use crate::schema::clickhouse::quote;
use crate::source::SourcePlace;
use crate::target::connection::Connection;
use crate::target::ledger::Entry;

/// Of more rows than this, an even sample is compared.
const SAMPLE: u64 = 1_000_000;

/// The sources of those of `copies` that did not read what this run reads.
pub fn others(place: &SourcePlace, plan: &TablePlan, copies: &[&Entry]) -> Vec<Origin> {
    let source = plan.source();
    let is_ours = |entry: &Entry| {
        let same_server = match entry.saved().filter(|saved| !saved.server.is_empty()) {
            Some(saved) => saved.server == fingerprint(&place.identity),
            None => entry.source_server == place.server,
        };
        entry.source_database == source.database
            && (place.is_snapshot || (same_server && entry.source_table == source.name))
    };
    let mut origins: Vec<Origin> = Vec::new();
    for entry in copies.iter().filter(|entry| entry.rows > 0 && !is_ours(entry)) {
        let (server, database, table) = (&entry.source_server, &entry.source_database, &entry.source_table);
        match origins
            .iter_mut()
            .find(|known| (&known.server, &known.database, &known.table) == (server, database, table))
        {
            Some(known) => known.scopes.push(entry.scope.clone()),
            None => origins.push(Origin {
                server: server.clone(),
                database: database.clone(),
                table: table.clone(),
                scopes: vec![entry.scope.clone()],
            }),
        }
    }
    origins
}

/// Fails if the `loaded` rows, a table expression, would replace rows that other data has filled.
pub fn check(clickhouse: &Connection, plan: &CopyPlan, loaded: &str) -> Result<()> {
    let table = &plan.table;
    let Some(old) = &table.inspected.existing else {
        return Ok(());
    };
    let is_comparable = |column: &&ColumnPlan| {
        let (name, mut earlier) =
            (&column.target.name, plan.shares.iter().flat_map(|share| &share.facts.earlier_rules));
        old.column(name).is_some_and(|stored| stored.is_stored())
            && earlier.all(|rules| rules.fills(name) || rules.copied.is_empty())
    };
    let hash = |columns: &[&ColumnPlan]| {
        let names: Vec<String> = columns.iter().map(|column| quote::name(&column.target.name)).collect();
        format!("cityHash64(toString(tuple({})))", names.join(", "))
    };
    let all: Vec<&ColumnPlan> = table.columns.iter().filter(is_comparable).collect();
    let key =
        table.source().key_columns().into_iter().map(|column| table.carrying(column).filter(is_comparable));
    let key = key.collect::<Option<Vec<_>>>().filter(|key| !key.is_empty());
    let (row, key) = (hash(&all), hash(key.as_ref().unwrap_or(&all)));
    let sampled = format!("{key} % {} = 0", plan.old_rows().div_ceil(SAMPLE));
    let among_new =
        |hash: &str| format!("countIf({hash} GLOBAL IN (SELECT {hash} FROM {loaded} WHERE {sampled}))");
    let overlaps = |scopes: &[String]| -> Result<Vec<Overlap>> {
        let rows = old.live(&format!("{} AND ({}) AND {sampled}", plan.scope.target, scopes.join(" OR ")));
        let rows = clickhouse.rows(
            &plan.scope.per_tenant(&format!("count(), {}, {}", among_new(&key), among_new(&row)), &rows),
        )?;
        let (old, same_key, unchanged) =
            (plan.scope.counts(&rows, 1)?, plan.scope.counts(&rows, 2)?, plan.scope.counts(&rows, 3)?);
        Ok((0..old.len())
            .map(|at| Overlap { old: old[at], same_key: same_key[at], unchanged: unchanged[at] })
            .collect())
    };
    // All of a tenant's rows are from one origin, so one look serves all tenants.
    let of_tenants = plan.scope.tenant().map(|_| overlaps(&["1".into()])).transpose()?;
    let mut verdicts = Vec::new();
    for (at, share) in plan.shares.iter().enumerate() {
        for origin in &share.facts.origins {
            let overlap = of_tenants
                .as_ref()
                .map_or_else(|| Ok::<_, anyhow::Error>(overlaps(&origin.scopes)?[0]), |all| Ok(all[at]))?;
            verdicts.push((share, hazards::other_data(table, origin, overlap)));
        }
    }
    RefusedTenants::among(verdicts)
}
