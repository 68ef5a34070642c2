//! Vitess, and PlanetScale on it: one address that speaks for the MySQL servers of many shards.

use crate::problem::Problem;

/// Without `olap`, a result may have only so many rows. It stands in for the usual reset of a
/// session, which Vitess cannot parse.
pub const SET_UP: &str = "SET NAMES utf8mb4; SET workload = 'olap'";

pub fn is_version(version: &str) -> bool {
    let version = version.to_lowercase();
    version.contains("vitess") || version.contains("planetscale")
}

pub fn no_snapshots() -> Problem {
    Problem::new(
        "Vitess has no snapshot across its shards, so the rows would not be of one moment",
        "pass --no-snapshot, or connect to the MySQL server of one shard",
    )
}

pub fn no_server_route() -> Problem {
    Problem::new(
        "ClickHouse cannot set workload = olap, without which Vitess limits the rows of a result",
        "use --route stream",
    )
}
