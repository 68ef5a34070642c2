//! Choosing how MySQL reads a scope: by which index, and in how many key ranges.

use anyhow::Result;

use super::keys::Key;
use super::ranges::{Splitter, weigh};
use super::reader::Reader;
use crate::plan::loading::Reading;
use crate::plan::scope::{self, Scope};
use crate::schema::mysql::link::Link;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::table::{Index, SourceTable};

/// A lookup through the tenant index costs about as much as scanning this many rows.
const SCANS_PER_LOOKUP: u64 = 5;
/// A range is worth its statements from this size on, and is split again beyond the larger one.
const SMALLEST_RANGE: Size = Size { rows: 25_000, bytes: 8 << 20 };
const LARGEST_RANGE: Size = Size { rows: 2_000_000, bytes: 512 << 20 };
/// Each reader holds a whole row in memory, so rows of this size have one reader.
const HUGE_ROW: u64 = 8 << 20;
const MOST_RANGES: u64 = 256;
/// Where rows are counted rather than estimated, counting stops no sooner than here.
const SMALLEST_CAP: u64 = 100_000;

struct Size {
    rows: u64,
    bytes: u64,
}

impl Size {
    fn holds(&self, unit: &Self) -> u64 {
        (self.rows / unit.rows).max(self.bytes / unit.bytes)
    }
}

/// How finely to split.
#[derive(Debug, Clone, Copy)]
pub enum Split {
    Never,
    /// For so many readers side by side, each range taking about two seconds under a rate limit.
    For {
        jobs: usize,
        rows_per_second: Option<u64>,
    },
}

impl Split {
    fn ranges(self, size: &Size) -> usize {
        let Self::For { jobs, rows_per_second } = self else { return 1 };
        if size.bytes / size.rows.max(1) >= HUGE_ROW {
            return 1;
        }
        let jobs = jobs as u64;
        let for_speed =
            size.holds(&SMALLEST_RANGE).min((size.holds(&LARGEST_RANGE) + 1).next_multiple_of(jobs));
        let for_pauses = rows_per_second.map_or(0, |rate| size.rows / rate.saturating_mul(2));
        for_speed.max(for_pauses).clamp(1, MOST_RANGES) as usize
    }
}

pub fn choose(reader: &Reader, table: &SourceTable, scope: &Scope, split: Split) -> Result<Reading> {
    let (tenant, filter) = (scope.tenant(), scope::filter(&scope.tenants));
    if let Some(link) = tenant.and_then(|tenant| tenant.column.inherited.as_ref()) {
        return through_parents(reader, table, scope, link.root());
    }
    let indexed = tenant.and_then(|tenant| {
        let column = table.columns.iter().find(|column| column.sql == tenant.column.sql)?;
        Some((table.index_on(&column.name)?, &filter))
    });
    let (table_rows, tenant_rows) = estimate(reader, table, indexed)?;
    let by_tenant_index =
        indexed.filter(|_| tenant_rows.is_some_and(|rows| rows * SCANS_PER_LOOKUP < table_rows));
    // Any other read goes through the whole table, or the part of it that the tenant leads.
    let rows = by_tenant_index.and(tenant_rows).unwrap_or(table_rows);
    let bytes_of = |rows: u64| (table.estimated_bytes as f64 * rows as f64 / table_rows.max(1) as f64) as u64;
    let size = Size { rows, bytes: bytes_of(rows) };
    let key = table.key();
    let hint = match (by_tenant_index, key) {
        // The operator's condition may have a better index than any that we know of.
        _ if table.is_view || scope.source.clickhouse().is_none() => String::new(),
        (Some((index, _)), _) => index.hint(),
        (None, Some(key)) => key.hint(),
        (None, None) => " USE INDEX ()".into(),
    };
    let mut ranges = vec![Condition::everything()];
    let (wanted, is_one) = (split.ranges(&size), scope.tenants.len() == 1);
    if wanted > 1 && by_tenant_index.is_some() && !is_one {
        ranges = scope.tenants.chunks(scope.tenants.len().div_ceil(wanted)).map(scope::filter).collect();
    } else if let (2.., Some(key)) = (wanted, Key::of(table)) {
        let in_key_order = indexed.filter(|(index, _)| is_one && lists_in_key_order(index, table));
        // Ranges of the key would each go through all of the tenant's index entries.
        if in_key_order.is_some() || by_tenant_index.is_none() {
            let (index, within) = in_key_order
                .map_or((key.index, Condition::everything()), |(index, filter)| {
                    (&index.name, filter.clone())
                });
            ranges = Splitter { reader, table, key, index, within, estimated_rows: rows }.split(wanted)?;
        }
    }
    let known = tenant.is_none() || tenant_rows.is_some();
    let rows = tenant_rows.unwrap_or(rows);
    Ok(Reading { hint, ranges, estimated_rows: known.then_some(rows), estimated_bytes: bytes_of(rows) })
}

/// MySQL joins from the tenants' parents down to their children. Key ranges would each repeat that join.
/// The tenants are taken to have the same share of the child as of the `root`.
fn through_parents(reader: &Reader, table: &SourceTable, scope: &Scope, root: &Link) -> Result<Reading> {
    let values: Vec<&[u8]> = scope.tenants.iter().map(|tenant| &tenant.bytes[..]).collect();
    let filter = scope::holding(&root.tenant, &values);
    let index = root.parent.index_on(&root.tenant.name).filter(|_| !root.tenant.is_expression());
    let (all, own) = estimate(reader, &root.parent, index.map(|index| (index, &filter)))?;
    let share_of = |whole: u64| (whole as f64 * own.unwrap_or(all) as f64 / all.max(1) as f64) as u64;
    Ok(Reading {
        hint: String::new(),
        ranges: vec![Condition::everything()],
        estimated_rows: own.map(|_| share_of(table.estimated_rows)),
        estimated_bytes: share_of(table.estimated_bytes),
    })
}

/// The table's rows and, if an index tells, the tenant's.
fn estimate(
    reader: &Reader,
    table: &SourceTable,
    indexed: Option<(&Index, &Condition)>,
) -> Result<(u64, Option<u64>)> {
    if table.is_view || reader.tables_only().is_some() {
        return Ok((table.estimated_rows, None));
    }
    let cap = (table.estimated_rows / SCANS_PER_LOOKUP + 1).max(SMALLEST_CAP);
    // A count that stops early tells nothing new of a table that is known to be larger.
    let is_known = reader.direct().is_none() && table.estimated_rows > SMALLEST_CAP;
    let tenant = indexed.map(|(index, filter)| (Some(index.name.as_str()), filter.clone()));
    let portions: Vec<_> =
        tenant.into_iter().chain((!is_known).then(|| (None, Condition::everything()))).collect();
    let weights = if portions.is_empty() { Vec::new() } else { weigh(reader, table, &portions, cap)? };
    let table_rows = weights.iter().fold(table.estimated_rows, |most, &rows| most.max(rows));
    let capped = |rows: u64| reader.direct().is_none() && rows == cap;
    Ok((table_rows, indexed.and(weights.first()).map(|&rows| if capped(rows) { table_rows } else { rows })))
}

/// Whether the index lists one tenant's rows in key order. InnoDB ends every index with the primary key.
fn lists_in_key_order(index: &Index, table: &SourceTable) -> bool {
    table.key().is_some_and(|key| {
        let extended = key.name == "PRIMARY" && !index.unique && key.columns.starts_with(&index.columns[1..]);
        key == index || (!index.partial && (extended || index.columns[1..].starts_with(&key.columns)))
    })
}
