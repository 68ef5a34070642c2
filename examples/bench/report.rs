//! Results as Markdown.

use crate::Bench;
use crate::contenders::PEERS;
use crate::measure::{Outcome, Sample};

/// Each names the contender that it is about first, and what that is compared with last.
pub enum Goal {
    Faster(&'static str, f64, &'static str),
    AtMostTimes(&'static str, f64, &'static str),
    PeakMib(&'static str, f64),
    /// Seconds.
    Within(&'static str, f64),
    /// What was measured beside the times, its value, and the most that it may be.
    Figure(&'static str, f64, f64),
}

pub struct Table {
    title: String,
    outcomes: Vec<Outcome>,
    rows: Option<u64>,
    baseline: Option<&'static str>,
    goals: Vec<Goal>,
}

pub fn print_method(bench: &Bench) {
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
    println!(
        "MySQL {}, ClickHouse {} and the client share {} cores ({}). Times are medians of {} \
         interleaved rounds, in seconds; memory is the highest of them.",
        bench.servers.mysql.value("SELECT VERSION()"),
        bench.servers.clickhouse.query("SELECT version()"),
        std::thread::available_parallelism().map_or(1, usize::from),
        model.unwrap_or(std::env::consts::ARCH),
        bench.runs,
    );
    if bench.python.is_some() {
        println!("The peers are `{PEERS}`. They run in every round on the contacts and once elsewhere.");
    }
    if bench.percent < 100 {
        println!("The shapes are at {}% of the size that the goals are for.", bench.percent);
    }
}

impl Table {
    pub fn new(title: impl Into<String>, outcomes: Vec<Outcome>) -> Self {
        Self { title: title.into(), outcomes, rows: None, baseline: None, goals: Vec::new() }
    }

    pub fn of_rows(self, rows: u64) -> Self {
        Self { rows: Some(rows), ..self }
    }

    pub fn against(self, baseline: &'static str) -> Self {
        Self { baseline: Some(baseline), ..self }
    }

    pub fn with_goals(self, goals: impl Into<Vec<Goal>>) -> Self {
        Self { goals: goals.into(), ..self }
    }

    pub fn has_failure(&self) -> bool {
        (self.outcomes.iter()).any(|outcome| outcome.median.is_err() && !outcome.peer)
    }

    pub fn print(&self) {
        let rows = self.rows.map(|rows| format!(": {} rows", with_commas(rows)));
        println!("\n### {}{}\n", self.title, rows.unwrap_or_default());
        let headings: Vec<String> = self.columns(None).map(|(heading, _)| heading).collect();
        println!("| | {} |", headings.join(" | "));
        println!("|---|{}", "--:|".repeat(headings.len()));
        for outcome in &self.outcomes {
            let columns = self.columns(outcome.median.as_ref().ok());
            let cells: Vec<String> = columns.map(|(_, cell)| cell.unwrap_or_default()).collect();
            let failed = if outcome.median.is_err() { " (failed)" } else { "" };
            println!("| {}{failed} | {} |", outcome.name, cells.join(" | "));
        }
        let verdicts: Vec<String> = self.goals.iter().filter_map(|goal| self.judge(goal)).collect();
        if !verdicts.is_empty() {
            println!("\n{}", verdicts.join("\n"));
        }
    }

    /// The heading of each column that this table has, and the sample's cell under it.
    fn columns(&self, sample: Option<&Sample>) -> impl Iterator<Item = (String, Option<String>)> {
        let seconds = |heading: &str, figure: fn(&Sample) -> f64| {
            Some((heading.into(), sample.map(|sample| format!("{:.2}", figure(sample)))))
        };
        let rate = self.rows.map(|rows| {
            let cell = sample.map(|sample| with_commas((rows as f64 / sample.wall) as u64));
            ("Rows/s".into(), cell)
        });
        let speed = self.baseline.map(|baseline| {
            let both = sample.zip(self.median(baseline));
            let cell = both.map(|(own, other)| format!("{:.2}x", other.wall / own.wall));
            (format!("Against {baseline}"), cell)
        });
        let peak = sample.and_then(|sample| sample.peak_mib).map(|peak| format!("{peak:.0}"));
        [
            seconds("Time", |sample| sample.wall),
            rate,
            speed,
            seconds("MySQL CPU", |sample| sample.mysql_cpu),
            seconds("ClickHouse CPU", |sample| sample.clickhouse_cpu),
            seconds("Client CPU", |sample| sample.client_cpu),
            Some(("Client MiB".into(), peak)),
        ]
        .into_iter()
        .flatten()
    }

    /// Nothing, when a contender that the goal needs did not finish.
    fn judge(&self, goal: &Goal) -> Option<String> {
        let (met, text) = match *goal {
            Goal::Faster(name, factor, other) => {
                let ratio = self.median(other)?.wall / self.median(name)?.wall;
                (ratio >= factor, format!("{name}, at least {factor}x as fast as {other}: {ratio:.2}x"))
            }
            Goal::AtMostTimes(name, factor, other) => {
                let ratio = self.median(name)?.wall / self.median(other)?.wall;
                (ratio <= factor, format!("{name}, at most {factor}x the time of {other}: {ratio:.2}x"))
            }
            Goal::Within(name, limit) => {
                let wall = self.median(name)?.wall;
                (wall <= limit, format!("{name}, within {limit} s: {wall:.2} s"))
            }
            Goal::Figure(name, value, limit) => {
                (value <= limit, format!("{name}, at most {limit}: {value:.2}"))
            }
            Goal::PeakMib(name, limit) => {
                let peak = self.median(name)?.peak_mib?;
                (peak <= limit, format!("{name}, at most {limit} MiB: {peak:.0} MiB"))
            }
        };
        Some(format!("- Goal {}: {text}", if met { "met" } else { "**missed**" }))
    }

    fn median(&self, name: &str) -> Option<&Sample> {
        let outcome = self.outcomes.iter().find(|outcome| outcome.name == name)?;
        outcome.median.as_ref().ok()
    }
}

fn with_commas(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", with_commas(number / 1000), number % 1000),
    }
}
