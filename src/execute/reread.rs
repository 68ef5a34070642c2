//! The source's side of a checksum where no statement reaches MySQL: ClickHouse reads the rows
//! again, casts them as a load would, and hashes them as it does the target's.

use anyhow::Result;

use crate::commands::connect::Session;
use crate::plan::cast::wire::Transport;
use crate::plan::checksum::Checksum;
use crate::plan::insert::Load;
use crate::plan::route;
use crate::plan::table::TablePlan;
use crate::row::Row;
use crate::schema::mysql::select::Condition;

/// Answers `SELECT columns FROM <rows, as the target should hold them> WHERE 1<rest>`.
pub fn ask(
    session: &Session,
    plan: &TablePlan,
    rows: &Condition,
    columns: &str,
    rest: &str,
) -> Result<Vec<Row>> {
    route::require_mountable(plan, rows, session.servers())?;
    let load = Load::new(plan, Transport::Mounted, 0, &session.reader.server);
    // Naming takes a second step, since a column may be called like one of the load's own values.
    let (values, names): (Vec<String>, Vec<String>) = (Checksum::as_stored(plan).into_iter().enumerate())
        .map(|(at, (name, value))| {
            (format!("{value} AS _clickferry_{at}"), format!("_clickferry_{at} AS {name}"))
        })
        .unzip();
    let sql = |mount: &str| {
        let stored = load.select(&values, &load.mounted(mount, rows), None);
        format!("SELECT {columns} FROM (SELECT {} FROM ({stored})) WHERE 1{rest}", names.join(", "))
    };
    let answer = session.reader.with_mounted(plan.source(), sql);
    answer.map_err(|error| load.refusal(plan, &format!("{error:#}")).map_or(error, Into::into))
}
