//! Being kind to MySQL: a rate limit, pauses while it struggles, and no copies of a stale replica.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::plan::job::Limits;
use crate::problem::problem;
use crate::source::Source;
use crate::source::mysql::replica::Replication;
use crate::{cancel, console};

pub fn check_replication(replication: Replication, limits: &Limits) -> Result<()> {
    let refuse_lag = |why: &str, way_out: &str| {
        Err(problem(
            format!("--max-lag needs the replica's lag, and {why}"),
            format!("{way_out}leave out --max-lag"),
        ))
    };
    match (replication, limits.lag) {
        (Replication::Stopped, _) if !limits.allow_stale => {
            return Err(problem(
                "MySQL is a replica whose replication has stopped, or is cut off from its cluster, so its rows may be stale",
                "start replication, or pass --allow-stale to copy the rows as they are",
            ));
        }
        (Replication::Untimed { why }, Some(_)) => return refuse_lag(why, ""),
        (Replication::Hidden, Some(_)) => {
            return refuse_lag(
                "the grants hide it",
                "connect to MySQL directly as a user with REPLICATION CLIENT, or ",
            );
        }
        (Replication::HiddenGroup, Some(_)) => {
            return refuse_lag(
                "the grants hide it",
                "grant the MySQL user SELECT ON performance_schema.*, or ",
            );
        }
        (Replication::NoReplica, Some(_)) => {
            console::note("--max-lag has no effect, since MySQL shows no replication")
        }
        (Replication::Hidden, None) => console::note(
            "the MySQL user's grants do not show whether this is a replica, or its lag (that takes REPLICATION CLIENT, or REPLICA MONITOR on MariaDB)",
        ),
        (Replication::HiddenGroup, None) => console::note(
            "the MySQL user's grants do not show whether this member is in its group, or its lag (that takes SELECT on performance_schema)",
        ),
        _ => {}
    }
    Ok(())
}

pub struct Throttle<'a> {
    source: &'a dyn Source,
    limits: &'a Limits,
    /// When the rows read so far will have been paid for.
    due: Mutex<Instant>,
}

impl<'a> Throttle<'a> {
    pub fn new(source: &'a dyn Source, limits: &'a Limits) -> Self {
        Self { source, limits, due: Mutex::new(Instant::now()) }
    }

    /// Accounts for rows whose reading began at `started`, and waits until the rate allows more.
    pub fn pace(&self, rows: u64, started: Instant) -> Result<()> {
        let Some(rate) = self.limits.rows_per_second else { return Ok(()) };
        let due = {
            let mut due = self.due.lock().unwrap();
            *due = started.max(*due) + Duration::from_secs_f64(rows as f64 / rate as f64);
            *due
        };
        cancel::sleep(due.saturating_duration_since(Instant::now()))
    }

    /// Waits, before a range, while MySQL is over a limit.
    pub fn await_calm(&self) -> Result<()> {
        let mut told = None::<Instant>;
        while let Some(strain) = self.strain()? {
            if told.is_none_or(|told| told.elapsed() > Duration::from_secs(30)) {
                console::note(&format!("pausing: {strain}"));
                told = Some(Instant::now());
            }
            cancel::sleep(Duration::from_millis(500))?;
        }
        Ok(())
    }

    fn strain(&self) -> Result<Option<String>> {
        if let Some(limit) = self.limits.lag {
            let replication = self.source.replication()?;
            check_replication(replication, &Limits { lag: None, ..self.limits.clone() })?;
            if let Some(lag) = replication.lag().filter(|&lag| lag > limit.as_secs()) {
                return Ok(Some(format!(
                    "the replica's lag is {lag} s, over --max-lag {}",
                    humantime::format_duration(limit)
                )));
            }
        }
        let Some(limit) = self.limits.threads_running else { return Ok(None) };
        // Our own question is one of them.
        let threads = self.source.threads_running()?.saturating_sub(1);
        Ok((threads > limit)
            .then(|| format!("MySQL has {threads} threads running, over --max-threads-running {limit}")))
    }
}
