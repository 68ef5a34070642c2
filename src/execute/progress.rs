//! Rows, rate and time left: a bar on a terminal, and an occasional line elsewhere.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressState, ProgressStyle};

use crate::console::{self, number};
use crate::schema::clickhouse::quote;
use crate::target::connection::{Connection, query_prefix};

const REDRAW: Duration = Duration::from_millis(400);
const LINE_EVERY: Duration = Duration::from_secs(5);
/// Labels the query ids of loads on the server route.
pub const SERVER_LOAD: &str = "load";

#[derive(Default)]
pub struct Progress {
    expected: AtomicI64,
    loaded: AtomicI64,
}

impl Progress {
    /// Changes the rows to come, as estimates give way to counts.
    pub fn expect(&self, change: i64) {
        self.expected.fetch_add(change, Ordering::Relaxed);
    }

    /// Negative for rows that will be loaded again.
    pub fn advance(&self, rows: i64) {
        self.loaded.fetch_add(rows, Ordering::Relaxed);
    }

    /// Shows progress while `work` runs.
    pub fn shown<T>(&self, clickhouse: &Connection, run: &str, work: impl FnOnce() -> T) -> T {
        if console::is_quiet() {
            return work();
        }
        let (stop, stopped) = mpsc::channel::<()>();
        thread::scope(|scope| {
            scope.spawn(move || self.draw(clickhouse, run, &stopped));
            let result = work();
            drop(stop);
            result
        })
    }

    fn draw(&self, clickhouse: &Connection, run: &str, stopped: &mpsc::Receiver<()>) {
        let on_terminal = std::io::stderr().is_terminal();
        let bar = if on_terminal {
            console::show_bar(ProgressBar::new(0).with_style(style()))
        } else {
            ProgressBar::hidden()
        };
        let started = Instant::now();
        // Rows on the server route never pass through us, so only the server knows of them.
        let prefix = quote::text(&format!("{}{SERVER_LOAD}-", query_prefix(run)));
        let in_flight =
            format!("SELECT sum(read_rows) FROM system.processes WHERE startsWith(query_id, {prefix})");
        while stopped.recv_timeout(if on_terminal { REDRAW } else { LINE_EVERY })
            == Err(mpsc::RecvTimeoutError::Timeout)
        {
            let loaded = self.loaded.load(Ordering::Relaxed).max(0) as u64;
            let rows =
                clickhouse.request(&in_flight).within(Duration::from_secs(1)).rows().unwrap_or_default();
            let position =
                (loaded + rows.first().and_then(|row| row.optional(0)).unwrap_or(0)).max(bar.position());
            let total = (self.expected.load(Ordering::Relaxed).max(0) as u64).max(position);
            bar.set_length(total);
            bar.set_position(position);
            if !on_terminal && total > 0 {
                let rate = position as f64 / started.elapsed().as_secs_f64();
                let left = Duration::try_from_secs_f64((total - position) as f64 / rate)
                    .map(|left| format!(", {} left", HumanDuration(left)));
                console::log(&format!(
                    "{} of about {} rows, {} rows/s{}",
                    number(position),
                    number(total),
                    number(rate as u64),
                    left.unwrap_or_default()
                ));
            }
        }
        bar.finish_and_clear();
    }
}

fn style() -> ProgressStyle {
    let rate = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        out.write_str(&number(state.per_sec() as u64)).unwrap_or(())
    };
    ProgressStyle::with_template("{wide_bar} {human_pos} of {human_len} rows, {rate} rows/s, {eta} left")
        .unwrap_or_else(|_| ProgressStyle::default_bar())
        .with_key("rate", rate)
}
