//! Keeping two runs off one scope.
//!
//! A run holds a slow SELECT open on ClickHouse, whose text lists its scopes. It announces itself
//! so, then looks for others, and goes ahead only if it sees no rival. The server ends the SELECT
//! when its client dies, so a lock needs no clearing up and no timeout.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use super::connection::{Connection, query_prefix};
use super::http::RUNTIME;
use crate::cancel;
use crate::problem::{Lost, Problem};
use crate::row::Row;
use crate::schema::clickhouse::table::TableName;

/// A hold ends by itself, for a client that vanished without closing its connection.
const LEASE_SECONDS: u64 = 45;
const RENEWAL: Duration = Duration::from_secs(15);
/// How long to wait for a rival to go. A dead one's hold outlives it by a moment.
const GRACE: Duration = Duration::from_millis(1200);
/// On a slow link, the rival needs a few round trips to step back.
const FEWEST_LOOKS: u32 = 5;
const MARK: &str = "\n-- claim ";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claimed {
    pub target: TableName,
    pub tenant: Option<String>,
    /// Set when it is not one of the default columns.
    pub tenant_column: Option<String>,
}

impl Claimed {
    fn overlaps(&self, other: &Self) -> bool {
        let apart = self.tenant.is_some()
            && other.tenant.is_some()
            && self.tenant != other.tenant
            && self.tenant_column == other.tenant_column;
        self.target == other.target && !apart
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Claim {
    pub run: String,
    pub who: String,
    pub scopes: Vec<Claimed>,
}

#[derive(Debug, Clone)]
pub struct Holder {
    pub claim: Claim,
    /// Since the hold was last renewed.
    seconds: f64,
}

/// Every run that is alive on this server, the longest hold first.
pub fn holders(clickhouse: &Connection) -> Result<Vec<Holder>> {
    let rows = clickhouse.rows(&format!(
        "SELECT query, elapsed FROM {} WHERE match(query_id, '^clickferry-[0-9a-f]+-hold-') \
         AND NOT is_cancelled ORDER BY elapsed DESC",
        clickhouse.processes()
    ))?;
    let holder = |row: &Row| {
        Some(Holder {
            claim: serde_json::from_str(row.get(0)?.split_once(MARK)?.1).ok()?,
            seconds: row.optional(1)?,
        })
    };
    Ok(rows.iter().filter_map(holder).collect())
}

/// Dropping it closes the connection, which ends the statement.
pub struct Hold {
    pub id: String,
    task: JoinHandle<Result<Vec<Row>>>,
}

impl Hold {
    fn start(clickhouse: &Connection, claim: &Claim) -> Result<Self> {
        let sql = format!(
            "SELECT count() FROM numbers({}) WHERE sleepEachRow(0.05) = 0{MARK}{}",
            LEASE_SECONDS * 20,
            serde_json::to_string(claim)?
        );
        let id = clickhouse.query_id("hold");
        let request = clickhouse.request(sql).id(&id).setting("max_block_size", 1).setting("readonly", 2);
        Ok(Self { id, task: request.setting("cancel_http_readonly_queries_on_client_close", 1).spawn() })
    }

    /// A hold on no scope, by which another server can tell that we are still there.
    pub fn sign_of_life(server: &Connection, run: &str) -> Result<Self> {
        Ok(Self::announce(server, &Claim { run: run.into(), who: String::new(), scopes: Vec::new() })?.0)
    }

    /// Starts a hold, and returns once the server shows it, with all that it shows.
    fn announce(clickhouse: &Connection, claim: &Claim) -> Result<(Self, Vec<Holder>)> {
        crate::retry::when_lost(|| {
            let (mut hold, started) = (Self::start(clickhouse, claim)?, Instant::now());
            loop {
                let holders = holders(clickhouse)?;
                if holders.iter().any(|holder| {
                    holder.claim.run == claim.run
                        && holder.claim.scopes == claim.scopes
                        && holder.seconds <= started.elapsed().as_secs_f64()
                }) {
                    return Ok((hold, holders));
                }
                if hold.task.is_finished() {
                    RUNTIME.block_on(&mut hold.task)??;
                }
                if hold.task.is_finished() || started.elapsed() > Duration::from_secs(10) {
                    return Err(Lost("ClickHouse does not show this run's lock".into()).into());
                }
                cancel::sleep(Duration::from_millis(1))?;
            }
        })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct Lock {
    clickhouse: Connection,
    claim: Claim,
    /// Whether the hold was ever down, so that another run may have come in.
    lapsed: Arc<AtomicBool>,
    /// Dropping this stops the keeper.
    keeper: Option<(mpsc::Sender<()>, thread::JoinHandle<()>)>,
    /// The scopes that others hold, each with the refusal that names its holder.
    pub denied: Vec<(Claimed, Problem)>,
}

fn rival<'a>(holders: &'a [Holder], run: &str, scope: &Claimed) -> Option<&'a Holder> {
    holders
        .iter()
        .find(|holder| holder.claim.run != run && holder.claim.scopes.iter().any(|held| held.overlaps(scope)))
}

fn held_by(holder: &Holder, scope: &Claimed) -> Problem {
    Problem::new(
        format!("{} is being copied by {}, run {}", scope.target, holder.claim.who, holder.claim.run),
        "wait for that run to end; `clickferry status` shows its progress",
    )
}

impl Lock {
    pub fn acquire(clickhouse: &Connection, mut claim: Claim) -> Result<Self> {
        // Where a statement cannot see even itself, a hold would be seen by no one.
        if clickhouse.relay.is_some_and(|relay| !relay.shows_statements) {
            crate::console::note(
                "this ClickHouse does not list running statements, so runs cannot be kept apart: start no other on these tables meanwhile",
            );
            let (clickhouse, lapsed) = (clickhouse.clone(), Arc::default());
            return Ok(Self { clickhouse, claim, lapsed, keeper: None, denied: Vec::new() });
        }
        let (started, mut looks, mut denied) = (Instant::now(), 0, Vec::new());
        let (hold, mut seen) = Hold::announce(clickhouse, &claim)?;
        let mut hold = Some(hold);
        let hold = loop {
            let rivals: Vec<(Claimed, &Holder)> = claim
                .scopes
                .iter()
                .filter_map(|scope| Some((scope.clone(), rival(&seen, &claim.run, scope)?)))
                .collect();
            if !rivals.is_empty() && (started.elapsed() < GRACE || looks < FEWEST_LOOKS) {
                looks += 1;
                // Of two that see each other, the later steps back, so that one of them wins.
                let first = seen.iter().find(|holder| {
                    holder.claim.run == claim.run
                        || rivals.iter().any(|(_, rival)| rival.claim.run == holder.claim.run)
                });
                hold = hold.filter(|_| first.is_some_and(|holder| holder.claim.run == claim.run));
                cancel::sleep(Duration::from_millis(25))?;
                seen = holders(clickhouse)?;
                continue;
            }
            if let Some(hold) = hold.take().filter(|_| rivals.is_empty()) {
                break hold;
            }
            claim.scopes.retain(|scope| !rivals.iter().any(|(taken, _)| taken == scope));
            denied.extend(rivals.iter().map(|(scope, holder)| (scope.clone(), held_by(holder, scope))));
            let announced = Hold::announce(clickhouse, &claim)?;
            (hold, seen) = (Some(announced.0), announced.1);
        };
        let (stop, stopped) = mpsc::channel();
        let lapsed = Arc::new(AtomicBool::new(false));
        let keeper = (clickhouse.clone(), claim.clone(), lapsed.clone());
        let keeper = thread::spawn(move || keep(&keeper.0, &keeper.1, hold, &keeper.2, &stopped));
        Ok(Self { clickhouse: clickhouse.clone(), claim, lapsed, keeper: Some((stop, keeper)), denied })
    }

    pub fn scopes(&self) -> &[Claimed] {
        &self.claim.scopes
    }

    /// Fails if another run took the scope while our hold was down.
    pub fn confirm(&self, target: &TableName, tenant: Option<&str>) -> Result<()> {
        if !self.lapsed.load(Ordering::Relaxed) {
            return Ok(());
        }
        let (_hold, holders) = Hold::announce(&self.clickhouse, &self.claim)?;
        let ours = self
            .claim
            .scopes
            .iter()
            .filter(|scope| scope.target == *target && scope.tenant.as_deref() == tenant);
        match ours.filter_map(|scope| Some(held_by(rival(&holders, &self.claim.run, scope)?, scope))).next() {
            Some(taken) => Err(taken.into()),
            None => Ok(()),
        }
    }
}

/// Renews the hold before its lease ends, and at once if its connection drops.
fn keep(clickhouse: &Connection, claim: &Claim, hold: Hold, lapsed: &AtomicBool, stop: &mpsc::Receiver<()>) {
    let (mut holds, mut renewed) = (vec![hold], Instant::now());
    while stop.recv_timeout(2 * cancel::TICK) == Err(mpsc::RecvTimeoutError::Timeout) {
        holds.retain(|hold| !hold.task.is_finished());
        if holds.is_empty() || renewed.elapsed() > 2 * RENEWAL {
            lapsed.store(true, Ordering::Relaxed);
        }
        if holds.is_empty() || renewed.elapsed() > RENEWAL {
            holds.drain(..holds.len().saturating_sub(1));
            holds.extend(Hold::start(clickhouse, claim));
            renewed = Instant::now();
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some((stop, keeper)) = self.keeper.take() {
            drop(stop);
            keeper.join().ok();
        }
        // The server would notice the closed connection only after a moment.
        self.clickhouse.kill(&format!("{}hold-", query_prefix(&self.claim.run)));
    }
}
