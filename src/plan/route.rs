//! Choosing between the server route and the stream route.

use super::cast::wire::Transport;
use super::cast::{Lossy, Servers, Wire};
use super::columns::ColumnPlan;
use super::options::Route;
use super::table::TablePlan;
use crate::problem::Problem;
use crate::schema::mysql::select::Condition;
use crate::source::mysql::gateway::is_misquoted;
use crate::source::mysql::inherited::Limit;

/// For each route, why it cannot be taken at all.
#[derive(Debug, Clone)]
pub struct Reach {
    /// An open server route comes with the limits that could still stop a long read.
    pub server: Result<Vec<Limit>, Problem>,
    pub stream: Result<(), Problem>,
}

#[derive(Debug, Clone)]
pub struct Choice {
    pub route: Route,
    pub transport: Transport,
    pub why: String,
}

impl Choice {
    pub fn stream(why: impl Into<String>) -> Self {
        Self { route: Route::Stream, transport: Transport::Binary, why: why.into() }
    }
}

pub fn choose(
    plan: &TablePlan,
    asked: Option<Route>,
    consistent: bool,
    reach: &Reach,
    servers: Servers,
) -> Result<Choice, Problem> {
    let server = match (plan.columns.iter().find(|column| column.source.is_hashed()), consistent) {
        (Some(column), _) => Err(Problem::new(
            format!("{}.{} is hashed inside clickferry", plan.source().name, column.source.name),
            "connect to MySQL directly and leave out --route server; mask = \"null\" works on any route",
        )),
        (None, true) => Err(Problem::new(
            "--consistent needs a snapshot of our own",
            "connect to MySQL directly and use --route stream, or leave out --consistent",
        )),
        (None, false) => (reach.server.clone()).and_then(|limits| {
            exact_on_server(plan, servers, &limits, asked.is_none() && reach.stream.is_ok())
        }),
    };
    let on_server = |transport, why: &str| Choice { route: Route::Server, transport, why: why.into() };
    let on_stream = |why: String| reach.stream.clone().map(|()| Choice::stream(why));
    match (asked, server) {
        (Some(Route::Stream), _) => on_stream("as asked".into()),
        (Some(Route::Server), server) => Ok(on_server(server?, "as asked")),
        (None, Ok(transport)) => Ok(on_server(transport, "ClickHouse reaches the same MySQL")),
        (None, Err(blocked)) => on_stream(blocked.cause.clone())
            .map_err(|also| Problem::new(format!("{}, and {}", blocked.cause, also.cause), blocked.hint)),
    }
}

fn needs_direct(cause: String) -> Problem {
    Problem::new(
        cause,
        "connect to MySQL directly and leave out --route server, or upgrade ClickHouse to 26.7",
    )
}

fn exact_on_server(
    plan: &TablePlan,
    servers: Servers,
    limits: &[Limit],
    has_choice: bool,
) -> Result<Transport, Problem> {
    // These limits fail aloud, so they are worth a try where there is no other way.
    if let Some(limit) = limits.first().filter(|_| has_choice) {
        return Err(limit.problem.clone());
    }
    if servers.clickhouse.has_mysql_query() {
        return Ok(Transport::Statement);
    }
    if servers.clickhouse.is_cloud {
        let version = &servers.clickhouse.version;
        return Err(needs_direct(format!(
            "ClickHouse {version} reads MySQL through a temporary table, which only one of this service's replicas would have"
        )));
    }
    // Such a date is refused, never changed, so this too is worth a try.
    let clamps_dates =
        |column: &&ColumnPlan| column.lossy == Some(Lossy::Clamp) && column.rule.wire == Wire::Clock;
    if let Some(column) =
        plan.columns.iter().find(clamps_dates).filter(|_| has_choice && !servers.clickhouse.wide_dates)
    {
        let (table, version) = (&plan.source().name, &servers.clickhouse.version);
        let name = &column.source.name;
        return Err(needs_direct(format!(
            "{table}.{name}: ClickHouse {version} parses no date beyond 2299 to clamp it"
        )));
    }
    require_mountable(plan, &plan.inspected.condition(), servers).map(|()| Transport::Mounted)
}

/// Fails unless a MySQL-engine table delivers these `rows` exactly.
pub fn require_mountable(plan: &TablePlan, rows: &Condition, servers: Servers) -> Result<(), Problem> {
    let (table, version) = (&plan.source().name, &servers.clickhouse.version);
    if is_misquoted(table) || is_misquoted(&plan.source().database) {
        let name = table.escape_debug();
        return Err(needs_direct(format!("ClickHouse {version} cannot quote the name of {name} for MySQL")));
    }
    if let Some(index) = plan.source().lossy_indexes.first() {
        return Err(needs_direct(format!(
            "ClickHouse {version} cannot keep MySQL from reading {table} by the multi-valued index {index}, which lacks rows"
        )));
    }
    let lost = |column: &ColumnPlan| {
        let why = column.rule.wire.lost_when_mounted(&column.source, servers.source)?;
        Some(format!("{table}.{}: ClickHouse {version} cannot read it exactly, as {why}", column.source.name))
    };
    let unsaid = || {
        let cause =
            format!("ClickHouse {version} cannot pass a `where` or other expression on {table} to MySQL");
        rows.clickhouse().is_none().then_some(cause)
    };
    plan.columns.iter().find_map(lost).or_else(unsaid).map_or(Ok(()), |cause| Err(needs_direct(cause)))
}
