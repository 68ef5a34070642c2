//! Keeping two runs off one scope, and letting runs take turns at publishing into one table.
//!
//! A run holds a slow SELECT open on ClickHouse, whose text lists its scopes. It announces itself
//! so, then looks for others, and goes ahead only if it sees no rival. The server ends the SELECT
//! when its client dies, so a lock needs no clearing up and no timeout. In a cluster it looks on all nodes.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use super::Target;
use super::connection::{Connection, query_prefix};
use super::http::RUNTIME;
use super::mutations::Wait;
use crate::cancel;
use crate::plan::work_tables::fingerprint;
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
    /// Empty for the whole table.
    pub tenants: BTreeSet<String>,
    /// Set when it is not one of the default columns.
    pub tenant_column: Option<String>,
}

impl Claimed {
    /// The part of this scope that lies in the other too.
    fn overlap(&self, other: &Self) -> Option<Self> {
        if self.target != other.target {
            return None;
        }
        if self.tenants.is_empty() || other.tenants.is_empty() || self.tenant_column != other.tenant_column {
            return Some(self.clone());
        }
        let tenants = &self.tenants & &other.tenants;
        (!tenants.is_empty()).then(|| Self { tenants, ..self.clone() })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub run: String,
    pub who: String,
    pub scopes: Vec<Claimed>,
    /// Whether it is for the turn to publish into its one table. That rivals only other turns.
    pub is_turn: bool,
}

impl Claim {
    fn label(&self) -> String {
        match self.scopes.first().filter(|_| self.is_turn) {
            Some(scope) => format!("hold-{}", fingerprint(&scope.target.sql())),
            None => "hold-scopes".into(),
        }
    }

    /// Each part of this claim that another run holds, with that run.
    fn rivals<'a>(&self, holders: &'a [Holder]) -> Vec<(Claimed, &'a Claim)> {
        let others = holders.iter().map(|holder| &holder.claim);
        let others = others.filter(|other| other.run != self.run && other.is_turn == self.is_turn);
        let held = others.flat_map(|other| other.scopes.iter().map(move |held| (held, other)));
        held.flat_map(|(held, other)| {
            self.scopes.iter().filter_map(move |scope| Some((scope.overlap(held)?, other)))
        })
        .collect()
    }

    fn give_up(&mut self, taken: &Claimed) -> bool {
        let Some(at) = self.scopes.iter().position(|scope| scope.overlap(taken).is_some()) else {
            return false;
        };
        self.scopes[at].tenants.retain(|tenant| !taken.tenants.contains(tenant));
        if self.scopes[at].tenants.is_empty() {
            self.scopes.remove(at);
        }
        true
    }
}

#[derive(Debug, Clone)]
pub struct Holder {
    pub claim: Claim,
    /// Since the hold was last renewed.
    seconds: f64,
}

/// Every run that is alive on this server or its neighbours, the longest hold first. A table of another
/// server that only has the name of ours is left out of its claim.
pub fn holders(clickhouse: &Connection) -> Result<Vec<Holder>> {
    let rows = clickhouse.rows(&format!(
        "SELECT query, elapsed, server FROM {} WHERE match(query_id, '^clickferry-[0-9a-f]+-hold-') \
         AND NOT is_cancelled ORDER BY elapsed DESC",
        clickhouse.processes()?
    ))?;
    let topology = clickhouse.neighbours()?;
    let holder = |row: &Row| {
        let mut claim: Claim = serde_json::from_str(row.get(0)?.split_once(MARK)?.1).ok()?;
        claim
            .scopes
            .retain(|scope| topology.iter().all(|topology| topology.shares(&scope.target, &row.text(2))));
        Some(Holder { claim, seconds: row.optional(1)? })
    };
    Ok(rows.iter().filter_map(holder).collect())
}

/// Dropping it closes the connection, which ends the statement.
pub struct Hold {
    task: JoinHandle<Result<Vec<Row>>>,
}

impl Hold {
    fn start(clickhouse: &Connection, claim: &Claim) -> Result<Self> {
        let sql = format!(
            "SELECT count() FROM numbers({}) WHERE sleepEachRow(0.05) = 0{MARK}{}",
            LEASE_SECONDS * 20,
            serde_json::to_string(claim)?
        );
        let id = clickhouse.query_id(&claim.label());
        let request = clickhouse.request(sql).id(id).setting("max_block_size", 1).setting("readonly", 2);
        Ok(Self { task: request.setting("cancel_http_readonly_queries_on_client_close", 1).spawn() })
    }

    /// A hold on no scope, by which another server can tell that we are still there.
    pub fn sign_of_life(server: &Connection, run: &str) -> Result<Self> {
        Ok(Self::announce(
            server,
            &Claim { run: run.into(), who: String::new(), scopes: Vec::new(), is_turn: false },
        )?
        .0)
    }

    /// Starts a hold, and returns once the server shows it, with all that it shows.
    fn announce(clickhouse: &Connection, claim: &Claim) -> Result<(Self, Vec<Holder>)> {
        // Read beforehand, so that it does not count against the wait for the hold.
        clickhouse.neighbours()?;
        crate::retry::when_lost(|| {
            let (mut hold, started) = (Self::start(clickhouse, claim)?, Instant::now());
            loop {
                let holders = holders(clickhouse)?;
                if holders
                    .iter()
                    .any(|holder| holder.claim == *claim && holder.seconds <= started.elapsed().as_secs_f64())
                {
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

fn held_by(holder: &Claim, scope: &Claimed) -> Problem {
    Problem::new(
        format!("{} is being copied by {}, run {}", scope.target, holder.who, holder.run),
        "wait for that run to end; `clickferry status` shows its progress",
    )
}

impl Lock {
    /// Takes those of the scopes that no other run holds.
    pub fn scopes(target: &Target, scopes: &[Claimed]) -> Result<Self> {
        Self::acquire(target, scopes.into(), false)
    }

    /// Waits until no other run is publishing into the table.
    pub fn turn(target: &Target, table: &TableName) -> Result<Self> {
        Self::acquire(
            target,
            vec![Claimed { target: table.clone(), tenants: BTreeSet::new(), tenant_column: None }],
            true,
        )
    }

    fn acquire(target: &Target, scopes: Vec<Claimed>, is_turn: bool) -> Result<Self> {
        let clickhouse = &target.clickhouse;
        let mut claim = Claim { run: target.run.clone(), who: target.who.clone(), scopes, is_turn };
        let (started, mut looks, mut denied, mut wait) = (Instant::now(), 0, Vec::new(), Wait::new());
        let (hold, mut seen) = Hold::announce(clickhouse, &claim)?;
        let mut hold = Some(hold);
        let hold = loop {
            let rivals = claim.rivals(&seen);
            if let Some((scope, rival)) =
                rivals.first().filter(|_| is_turn || started.elapsed() < GRACE || looks < FEWEST_LOOKS)
            {
                looks += 1;
                // Of two that see each other, the later steps back, so that one of them wins.
                let is_contender =
                    |other: &&Claim| **other == claim || rivals.iter().any(|(_, rival)| rival == other);
                let first = seen.iter().map(|holder| &holder.claim).find(is_contender);
                hold = hold.filter(|hold| first == Some(&claim) && !hold.task.is_finished());
                wait.pause(|| {
                    format!("waiting for {}, run {}, to publish into {}", rival.who, rival.run, scope.target)
                })?;
                seen = holders(clickhouse)?;
                continue;
            }
            if let Some(hold) = hold.take().filter(|_| rivals.is_empty()) {
                break hold;
            }
            let rivals: Vec<_> =
                rivals.into_iter().map(|(scope, rival)| (held_by(rival, &scope), scope)).collect();
            denied.extend(
                rivals.into_iter().filter(|(_, scope)| claim.give_up(scope)).map(|(why, scope)| (scope, why)),
            );
            let announced = Hold::announce(clickhouse, &claim)?;
            (hold, seen) = (Some(announced.0), announced.1);
        };
        let (stop, stopped) = mpsc::channel();
        let lapsed = Arc::new(AtomicBool::new(false));
        let keeper = (clickhouse.clone(), claim.clone(), lapsed.clone());
        let keeper = thread::spawn(move || keep(&keeper.0, &keeper.1, hold, &keeper.2, &stopped));
        Ok(Self { clickhouse: clickhouse.clone(), claim, lapsed, keeper: Some((stop, keeper)), denied })
    }

    pub fn held(&self) -> &[Claimed] {
        &self.claim.scopes
    }

    /// Fails if another run took some of these rows while our hold was down.
    pub fn confirm(&self, target: &TableName, tenants: &[String]) -> Result<()> {
        if !self.lapsed.load(Ordering::Relaxed) {
            return Ok(());
        }
        let (_hold, holders) = Hold::announce(&self.clickhouse, &self.claim)?;
        let concerns = |(taken, _): &(Claimed, &Claim)| {
            taken.target == *target
                && (tenants.is_empty() || tenants.iter().any(|tenant| taken.tenants.contains(tenant)))
        };
        self.claim
            .rivals(&holders)
            .into_iter()
            .find(concerns)
            .map_or(Ok(()), |(taken, rival)| Err(held_by(rival, &taken).into()))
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
        self.clickhouse.kill(&format!("{}{}-", query_prefix(&self.claim.run), self.claim.label()));
    }
}
