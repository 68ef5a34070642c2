//! Keeping a run on one server, when its address leads to several.
//!
//! A load balancer or a failover can send any new connection to another server, whose rows may be
//! older. So each connection of ours, and each statement that ClickHouse sends, proves where it is.

use crate::problem::{Problem, Rejected};
use crate::schema::mysql::quote;

/// Together they differ between any two servers, also when one was cloned from the other.
pub const VARIABLES: [&str; 5] = ["hostname", "port", "datadir", "server_id", "server_uuid"];
/// The same variables as one text. MariaDB has no `server_uuid`, and skips the comment.
pub const SQL: &str =
    "CONCAT_WS(' ', @@hostname, @@port, @@datadir, @@server_id /*!50700 , @@server_uuid */)";
/// How many connections are opened, one after another, in search of the run's server.
pub const TRIES: usize = 20;

/// A condition that is true on the server of this identity, and overflows on any other. It is a
/// constant, so MySQL works it out once, before it reads a row or even if there is none.
pub fn guard(identity: &str) -> String {
    format!("EXP(710 * ({SQL}\n      <> {}))", quote::text(identity.trim_end()))
}

/// Whether ClickHouse's error is that overflow. MySQL quotes the expression that overflowed, and
/// ClickHouse then adds the whole statement, which holds the guard whatever went wrong.
pub fn guard_failed(error: &anyhow::Error) -> bool {
    let from_mysql =
        error.downcast_ref::<Rejected>().and_then(|error| error.message.split(" while executing").next());
    from_mysql.is_some_and(|said| said.contains("= 1690") && said.contains("710 * (concat_ws("))
}

pub fn leads_elsewhere(address: &str) -> Problem {
    Problem::new(
        format!("{address} no longer leads to the MySQL server on which this run began, or to others too"),
        "use the address of one server, not of a load balancer; after a failover, run the same command again",
    )
}
