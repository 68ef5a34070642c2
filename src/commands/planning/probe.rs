//! Looking at a source's values to choose the types of new columns. That is a second scan, so a copy first
//! tries the usual types, whose guards stop any value that needs another.

use anyhow::Result;

use crate::commands::connect::servers;
use crate::execute::checksum;
use crate::parallel;
use crate::plan::cast::{Servers, date_range};
use crate::plan::copy::CopyPlan;
use crate::plan::create::{Needs, Probed, needs_probe};
use crate::plan::job::CopyJob;
use crate::plan::scope::{Scope, Tenant};
use crate::plan::table::{Inspected, TablePlan};
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::SourceColumn;
use crate::schema::mysql::types::Kind;
use crate::source::Source;
use crate::source::mysql::reading::Split;
use crate::target::Target;

/// Up to this size a table is probed whole, so that its new target suits later tenants too.
/// In a larger one, a small tenant's first copy must not cost a scan of everyone's rows.
const PROBED_WHOLE: u64 = 50_000;

/// Whether a load into the usual types would meet, and refuse, every value that a probe would find.
pub fn can_wait(job: &CopyJob, table: &Inspected) -> bool {
    let mut probed = table.to_create(&job.allowed);
    probed.retain(|column| needs_probe(column, &table.options));
    let reads_all =
        job.selection.tenants_of(&table.source.name).is_empty() || table.source.estimated_rows > PROBED_WHOLE;
    let is_configured = |column: &&SourceColumn| table.options.column(&column.name).is_some();
    // The ranges that `--resume` brings may be of other types.
    !probed.is_empty() && reads_all && !probed.iter().any(is_configured) && !job.resume
}

/// The same plan, with the types that the values need.
pub fn settle(source: &dyn Source, target: &Target, plan: &CopyPlan) -> Result<CopyPlan> {
    let (servers, inspected) = (servers(source, target), &plan.table.inspected);
    let probed = probe(source, servers, &plan.job, inspected)?;
    let table = TablePlan::new(inspected.clone(), &plan.job.allowed, &probed, servers)?;
    let constants =
        if plan.job.checksum { checksum::constants(&target.clickhouse, &table)? } else { Vec::new() };
    Ok(CopyPlan {
        table: table.into(),
        constants,
        has_guessed_types: false,
        attempt: plan.job.tries_at_a_moment(),
        ..plan.clone()
    })
}

pub fn probe(source: &dyn Source, servers: Servers, job: &CopyJob, table: &Inspected) -> Result<Probed> {
    let mut columns = table.to_create(&job.allowed);
    columns.retain(|column| needs_probe(column, &table.options));
    let mut probed = Probed::new();
    if columns.is_empty() {
        return Ok(probed);
    }
    let _busy = crate::console::busy(format!("reading {} to choose its types", table.source.name));
    // The usual types tell which rows are meant. What is wrong with this plan is wrong with the real one.
    let usual = TablePlan::new(table.clone(), &job.allowed, &probed, servers)?;
    let asked = job
        .selection
        .tenants_of(&table.source.name)
        .iter()
        .filter(|_| table.source.estimated_rows > PROBED_WHOLE);
    let tenants: Vec<Tenant> = asked.clone().filter_map(|tenant| Tenant::new(&usual, tenant).ok()).collect();
    if tenants.is_empty() && asked.count() > 0 {
        return Ok(probed);
    }
    let scope = Scope::of(&usual, tenants);
    let tests: Vec<String> =
        columns.iter().map(|column| format!("BIT_OR({})", oddities(servers, column))).collect();
    let mounted = columns.iter().copied().map(mounted_oddities).collect::<Vec<_>>().join(", ");
    let reading =
        source.split(&table.source, &scope, Split::For { jobs: job.jobs, rows_per_second: None })?;
    let read = |range: &Condition| {
        let rows = scope.source.and(range);
        let from = format!("FROM {}{}{}", table.source.for_reading(), reading.hint, rows.mysql());
        source.aggregate(&table.source, &Select::new(&tests, from), &mounted, &rows)
    };
    for row in parallel::map(&reading.ranges, job.jobs, read) {
        let row = row?;
        for (index, column) in columns.iter().enumerate() {
            let (bits, needs) = (row.number::<u64>(index)?, probed.entry(column.name.clone()).or_default());
            *needs = needs.and(Needs { null: bits & 1 != 0, far_dates: bits & 2 != 0, text: bits & 4 != 0 });
        }
    }
    Ok(probed)
}

/// Bits for one value: 1 a zero date, 2 beyond Date32, 4 only text holds it. The first test is
/// quick and passes most dates. The rest are read as numbers, since MySQL's date functions and
/// comparisons fail on the very values that we look for.
fn oddities(servers: Servers, column: &SourceColumn) -> String {
    let v = &column.sql;
    let day = match column.kind.kind {
        Kind::Vector => return format!("4 * ISNULL({v})"),
        Kind::Timestamp { .. } => return format!("UNIX_TIMESTAMP({v}) = 0"),
        Kind::Date => format!("({v} + 0)"),
        _ => format!("(({v} + 0) DIV 1000000)"),
    };
    let (first, last) = date_range(servers.clickhouse);
    let (year, month, date) =
        (format!("({day} DIV 10000)"), format!("({day} DIV 100 % 100)"), format!("({day} % 100)"));
    let leap = format!("({year} % 4 = 0 AND ({year} % 100 <> 0 OR {year} % 400 = 0))");
    let length = format!("ELT({month} + 1, 0, 31, 28 + {leap}, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)");
    format!(
        "CASE WHEN DAYOFMONTH({v}) BETWEEN 1 AND 28 AND MONTH({v}) > 0 AND YEAR({v}) BETWEEN 1900 AND 2299 THEN 0 \
         WHEN ISNULL({v} + 0) THEN 0 WHEN {v} + 0 = 0 THEN 1 \
         WHEN {day} NOT BETWEEN {first} AND {last} OR {date} NOT BETWEEN 1 AND {length} + 0 THEN 4 \
         WHEN {day} NOT BETWEEN 19000101 AND 22991231 THEN 2 ELSE 0 END"
    )
}

/// The bits of [`oddities`] over a whole column, for a ClickHouse that gets MySQL's text alone.
fn mounted_oddities(column: &SourceColumn) -> String {
    let name = crate::schema::clickhouse::quote::name(&column.name);
    let text = format!("ifNull({name}, '2000-01-01')");
    let bits = match column.kind.kind {
        Kind::Vector => format!("4 * isNull({name})"),
        _ => format!(
            "multiIf(NOT match({text}, '[1-9]'), 1, NOT startsWith(toString(toDateTime64OrZero({text}, 6, 'UTC')), {text}), 4, \
             left({text}, 4) NOT BETWEEN '1900' AND '2299', 2, 0)"
        ),
    };
    format!("groupBitOr(toUInt8({bits}))")
}
