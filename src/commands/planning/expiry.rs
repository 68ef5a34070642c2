//! Comparing with a target whose TTL removes rows that MySQL still has.

use anyhow::Result;

use crate::plan::scope::Scope;
use crate::plan::table::TablePlan;
use crate::plan::ttl;
use crate::schema::clickhouse::types::Base;
use crate::schema::clickhouse::{quote, syntax};
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::types::Kind;
use crate::target::connection::Connection;

/// Functions that move a moment by less than a day.
const CONVERSIONS: [&str; 5] = ["toDate", "toDate32", "toDateTime", "toDateTime64", "toStartOfDay"];

/// Narrows the scope to rows that the target's TTL has not reached, for rules of the usual form
/// `column + INTERVAL`. Says what it did.
pub fn leave_out(clickhouse: &Connection, plan: &TablePlan, scope: &mut Scope) -> Result<Option<String>> {
    let mut note = None;
    for expiry in ttl::expiries(plan.target.storage()) {
        let (start, interval) =
            syntax::split_once(expiry.expires, " + ").unwrap_or((expiry.expires, "toIntervalSecond(0)"));
        let (function, arguments) = syntax::call(start);
        let (unit, length) = syntax::call(interval);
        // Under any other rule, rows that are sure to stay would be left out too.
        let is_usual = expiry.condition.is_none()
            && (arguments.is_empty() || CONVERSIONS.contains(&function))
            && unit.starts_with("toInterval")
            && matches!(length[..], [length] if length.parse::<u32>().is_ok());
        let column = plan
            .filling(arguments.first().unwrap_or(&start))
            .filter(|column| is_usual && column.source.kind.is_calendar() && column.source.mask.is_none());
        let Some(column) = column else {
            return Ok(Some(format!("rows past the TTL {} count as missing", expiry.expires)));
        };
        let (zone, by_day) = match &column.target.kind.base {
            Base::DateTime { zone, .. } => (zone.clone(), !["toDateTime", start].contains(&function)),
            _ => (None, true),
        };
        let zone = quote::text(zone.as_ref().unwrap_or(&clickhouse.server.time_zone));
        let soon = format!("now({zone}) - {interval} + 600");
        let cutoff = if by_day { format!("toStartOfDay({soon}) + toIntervalDay(1)") } else { soon };
        let row = clickhouse.row(&format!("SELECT toString({cutoff}), toUnixTimestamp({cutoff})"))?;
        let (source, wall) = (&column.source.sql, row.text(0));
        let mysql = match column.source.kind.kind {
            Kind::Timestamp { .. } => format!("UNIX_TIMESTAMP({source}) >= {}", row.text(1)),
            _ => format!("{source} >= '{wall}'"),
        };
        scope.source = scope.source.and(&Condition::new(mysql, None));
        scope.target += &format!(
            " AND toDateTime64({}, 6, {zone}) >= toDateTime64({}, 6, {zone})",
            quote::name(&column.target.name),
            row.text(1)
        );
        note = Some(format!(
            "rows with {} before {wall} are left out: the TTL removes them",
            column.target.name
        ));
    }
    Ok(note)
}
