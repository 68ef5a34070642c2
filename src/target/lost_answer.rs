//! Finding out how a statement has ended whose answer did not arrive.
//!
//! A proxy drops a connection that is idle for long, while the statement runs on. Repeating it would only meet the same end.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::connection::Connection;
use super::http::classify;
use super::mutations::Wait;
use crate::cancel::Interrupted;
use crate::console;
use crate::schema::clickhouse::quote;

/// A statement that was cut off sooner is simply repeated.
const WORTH_ASKING: Duration = Duration::from_millis(900);
/// The server writes its log every 7.5 seconds, unless it is told to.
const LOG_WRITTEN: Duration = Duration::from_secs(10);

/// The statement's own result, or else the error with which its answer was `lost` after `waited`.
pub fn follow_up(
    clickhouse: &Connection,
    id: &str,
    token: &str,
    waited: Duration,
    lost: anyhow::Error,
) -> Result<()> {
    match (waited > WORTH_ASKING).then(|| logged_error(clickhouse, id, token)) {
        Some(Ok(Some(error))) if error.is_empty() => {
            console::note(&format!("{lost:#}; the server's log shows that the statement succeeded"));
            Ok(())
        }
        Some(Ok(Some(error))) => Err(classify(clickhouse::error::Error::BadResponse(error))),
        Some(Err(error)) if error.is::<Interrupted>() => Err(error),
        _ => Err(lost),
    }
}

/// Waits for the statement's end. Gives an empty text for a success, and `None` if the log does not tell.
fn logged_error(clickhouse: &Connection, id: &str, token: &str) -> Result<Option<String>> {
    // Each question is asked once: with the server gone, the caller's own retries take over.
    let ask = |sql: &str| clickhouse.request(sql).within(Duration::from_secs(5)).rows();
    let (ours, mut wait) = (format!("query_id = {}", quote::text(id)), Wait::new());
    let logged = format!(
        "SELECT exception FROM {} WHERE event_date >= yesterday() AND {ours} AND log_comment = '{token}' AND type != 'QueryStart'",
        clickhouse.own("query_log")
    );
    // A user who may not read the log need not wait for it.
    ask("SYSTEM FLUSH LOGS").ok();
    ask(&logged)?;
    while !ask(&format!("SELECT 1 FROM {} WHERE {ours}", clickhouse.own("processes")))?.is_empty() {
        wait.pause(|| "the connection was lost; waiting for the statement, which still runs".into())?;
    }
    let (ended, is_flushed) = (Instant::now(), ask("SYSTEM FLUSH LOGS").is_ok());
    loop {
        let found = ask(&logged)?.pop();
        if found.is_some() || is_flushed || ended.elapsed() > LOG_WRITTEN {
            return Ok(found.map(|row| row.text(0)));
        }
        wait.pause(|| "the connection was lost; waiting for the server's log".into())?;
    }
}
