//! Seeded faults at random statements of a copy, while others write to both servers.
//!
//! `CLICKFERRY_FAULTS` is their number, and `CLICKFERRY_FAULT_SEED` the seed. Every 63 faults in a
//! row meet each fault with each target once, and every 126 with each route too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use clickferry_sandbox::{ClickHouse, Mysql, Pair, Proxy};
use fastrand::Rng;

use super::cluster::{CLUSTER, sharded_orders};
use super::gate::{Gate, Moment};
use super::orders::{LOAD, Orders, SHARED_PARTS, Step, repeating, signal};
use crate::support::{
    CLICKHOUSE_URL, Cli, MYSQL_URL, Outcome, ROUTES, Running, assert_no_staging, database, wait_until,
};

/// In the first line of each HTTP request.
const ANY_REQUEST: &str = " HTTP/1.1";
/// So many of a run's last requests hold all of publishing.
const PUBLISHING_REQUESTS: usize = 26;
/// The rows that no writer touches during a round.
const STEADY: &str = "id <= 1200";
/// MySQL's writer adds rows of tenant 1 from here, below a last row, so inside the key ranges.
const ADDED: u64 = 10_000;
const LAST: u64 = 999_999;
/// ClickHouse's writer adds rows of a tenant that MySQL does not have.
const STRANGER: u32 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillClickferry,
    /// The statement in flight reaches the server only after the rerun.
    KillClickferryAndDeliverLate,
    Interrupt,
    KillMysql,
    KillClickhouse,
    CutOneConnection,
    CutAllConnections,
    Stall,
    ThreeRuns,
}

/// Nine, which shares no factor with the two routes or the seven targets.
const FAULTS: [Fault; 9] = [
    Fault::KillClickferry,
    Fault::KillClickferryAndDeliverLate,
    Fault::Interrupt,
    Fault::KillMysql,
    Fault::KillClickhouse,
    Fault::CutOneConnection,
    Fault::CutAllConnections,
    Fault::Stall,
    Fault::ThreeRuns,
];

/// One target, and tunnels to both servers that can be made to fail.
struct Rig {
    orders: Orders,
    step: Step,
    config: String,
    gate: Gate,
    tunnels: [Proxy; 2],
    /// How many requests an undisturbed run sends to ClickHouse.
    requests: usize,
    /// Whether someone else inserts into the target meanwhile.
    has_writer: bool,
    /// The request at which a run is stopped, unless that is left to chance.
    stops_at: Option<usize>,
}

impl Rig {
    fn new(orders: Orders, step: Step, config: String) -> Self {
        orders.mysql(&format!("INSERT INTO orders VALUES ({LAST}, 1, 0, '2024-01-01')"));
        let gate = Gate::start(orders.clickhouse_server().port());
        let tunnels = [orders.mysql_server().port(), gate.port()].map(Proxy::start);
        // The first shard is the server behind the tunnel, so its delete meets the faults too.
        let config = config.replace(&orders.clickhouse_url(), &orders.clickhouse_url_at(tunnels[1].port()));
        // A whole-table copy is meant to remove what others wrote.
        let mut rig = Self {
            orders,
            step,
            config,
            gate,
            tunnels,
            requests: 0,
            stops_at: None,
            has_writer: step != Step::Exchange,
        };
        rig.cli("server").run(step.command()).ok();
        let with_setup = rig.gate.count(ANY_REQUEST);
        rig.cli("server").run(step.command()).ok();
        rig.requests = rig.gate.count(ANY_REQUEST) - with_setup;
        rig
    }

    fn cli(&self, route: &str) -> Cli {
        (self.orders.cli(route).config(&self.config).flag("--create"))
            .env(MYSQL_URL, self.orders.mysql_url_at(self.tunnels[0].port()))
            .env(CLICKHOUSE_URL, self.orders.clickhouse_url_at(self.tunnels[1].port()))
    }

    fn is_missing(&self) -> bool {
        self.orders.clickhouse("EXISTS TABLE orders") == "0"
    }

    /// Starts a copy and stops it at a random statement, most often one near the publish.
    fn start_and_stop(&self, fault: Fault, cli: &Cli, random: &mut Rng) -> Option<Running> {
        let moment = [Moment::Before, Moment::After][random.usize(..2)];
        let by_chance = match random.u8(..6) {
            0 => (LOAD, 0),
            // Later on, MySQL has little left to do.
            1..=3 if fault == Fault::KillMysql => (LOAD, 0),
            1 | 2 if self.is_missing() => ("RENAME TABLE", 0),
            1 | 2 => (self.step.statement(), 0),
            3 | 4 => (ANY_REQUEST, self.requests - random.usize(1..=PUBLISHING_REQUESTS.min(self.requests))),
            _ => (ANY_REQUEST, random.usize(..self.requests)),
        };
        let (text, skip) = self.stops_at.map_or(by_chance, |request| (ANY_REQUEST, request));
        // The limit splits the scope into two key ranges.
        let rate = if self.step == Step::Exchange { 280 } else { 95 };
        let limit =
            (random.u8(..5) == 0 && self.stops_at.is_none()).then(|| format!("--max-rows-per-second {rate}"));
        eprintln!("  {moment:?} {text:?}, skipping {skip}; {limit:?}");
        self.gate.stop_later(moment, text, skip);
        let mut run = cli.spawn(&format!("{} {}", self.step.command(), limit.unwrap_or_default()));
        if self.gate.catches(&mut run) {
            return Some(run);
        }
        run.wait().ok();
        None
    }

    /// Returns how the run ended, unless it was killed.
    fn inject(&self, fault: Fault, run: Running, cli: &Cli, random: &mut Rng) -> Option<Outcome> {
        let (mysql, clickhouse) = (self.orders.mysql_server(), self.orders.clickhouse_server());
        // So that the fault falls inside the statement, or one just after it.
        let mut go_on_briefly = || {
            self.gate.release();
            std::thread::sleep(Duration::from_micros(random.u64(..15_000)));
        };
        match fault {
            Fault::KillClickferry => {
                go_on_briefly();
                return None;
            }
            Fault::KillClickferryAndDeliverLate => return None,
            Fault::Interrupt => {
                go_on_briefly();
                signal(&run, libc::SIGINT);
            }
            Fault::KillMysql => {
                go_on_briefly();
                mysql.restart();
            }
            Fault::KillClickhouse => {
                go_on_briefly();
                clickhouse.kill();
                // Without the run, only the rerun can repair what the server left half done.
                let run = random.bool().then_some(run);
                clickhouse.restart();
                // A Distributed table reads through the native port, which opens after HTTP.
                // It is asked by a query: a connection that just hangs up can end the embedded server's listener.
                let native = format!(
                    "SELECT 1 FROM remote('127.0.0.1:{}', system.one) SETTINGS prefer_localhost_replica = 0",
                    clickhouse.tcp_port()
                );
                wait_until("the native port opens", || clickhouse.try_query("default", &native).is_ok());
                return run.map(Running::wait);
            }
            Fault::CutOneConnection => self.gate.cut(),
            Fault::CutAllConnections => {
                go_on_briefly();
                self.tunnels.iter().for_each(Proxy::cut);
            }
            Fault::Stall => {
                self.tunnels.iter().for_each(Proxy::stall);
                self.gate.release();
                std::thread::sleep(Duration::from_millis(random.u64(200..1500)));
                self.tunnels.iter().for_each(Proxy::resume);
            }
            Fault::ThreeRuns => {
                let rivals = [(); 2].map(|()| cli.spawn(self.step.command()));
                std::thread::sleep(Duration::from_millis(random.u64(..400)));
                self.gate.release();
                let outcomes = rivals.map(Running::wait);
                let first = run.wait();
                let all = || outcomes.iter().chain([&first]);
                all().for_each(|outcome| assert!(matches!(outcome.code, Some(0 | 2)), "{outcome}"));
                assert!(all().any(|outcome| outcome.code == Some(0)), "nobody won\n{first}");
                return Some(first);
            }
        }
        Some(run.wait())
    }

    /// One fault, the state that it leaves, and the rerun. `None` if the run never got that far.
    fn round(&self, fault: Fault, route: &str, random: &mut Rng) -> Option<&'static str> {
        let (orders, cli) = (&self.orders, self.cli(route));
        let scope = format!("{} AND {STEADY}", self.step.scope());
        let outside = format!("NOT ({}) AND org_id != {STRANGER}", self.step.scope());
        orders.mysql(&format!("DELETE FROM orders WHERE id BETWEEN {ADDED} AND {LAST} - 1"));
        orders.change_source();
        let others = orders.target(&outside);
        // A first copy publishes by renaming.
        if self.step == Step::Exchange && random.u8(..3) == 0 {
            orders.clickhouse("DROP TABLE orders");
        }
        let held = || (!self.is_missing()).then(|| orders.target(&scope));
        let (old, new) = (held(), Some(orders.source(&scope)));

        let run = self.start_and_stop(fault, &cli, random)?;
        let outcome = self.inject(fault, run, &cli, random);
        let report = outcome.as_ref().map(ToString::to_string).unwrap_or_default();
        let code = outcome.map(|outcome| outcome.code);
        assert!(matches!(code, None | Some(Some(0 | 2 | 130))), "{report}");
        let busy = "SELECT count() FROM system.processes
                    WHERE query_id LIKE 'clickferry-%' AND query_kind != 'Select'";
        wait_until("the last statement ends", || orders.clickhouse(busy) == "0");
        let state = match held() {
            rows if rows == new => "new",
            rows if rows == old => "old",
            _ => "short",
        };
        assert!(code != Some(Some(0)) || state == "new", "success, yet {state}\n{report}");
        let is_whole = self.step == Step::Exchange || !self.has_writer;
        let may_be_short =
            self.step == Step::DeleteThenInsert || (fault == Fault::KillClickhouse && !is_whole);
        assert!(state != "short" || may_be_short, "neither old nor new\n{report}");
        let doubled = "SELECT count() - uniqExact(org_id, id) FROM orders";
        assert!(self.is_missing() || orders.clickhouse(doubled) == "0", "doubled rows\n{report}");

        // What the failed run had staged is out of date from here on.
        orders.change_source();
        let written = orders.mysql_value(&format!("SELECT MAX(id) FROM orders WHERE id < {LAST}"));
        let rerun = cli.run(self.step.command());
        rerun.ok();
        self.gate.deliver();
        let settled = format!("{} AND (id <= {written} OR id = {LAST})", self.step.scope());
        assert_eq!(orders.target(&settled), orders.source(&settled), "lost rows\n{report}\n{rerun}");
        assert_eq!(orders.clickhouse(doubled), "0", "doubled rows\n{report}\n{rerun}");
        assert_eq!(orders.target(&outside), others, "foreign rows\n{report}\n{rerun}");
        // A late CREATE TABLE is the next run's to clear.
        if fault == Fault::KillClickferryAndDeliverLate {
            cli.run(self.step.command()).ok();
        }
        assert_no_staging(orders);
        Some(state)
    }

    /// Runs the action among writers. Returns how many inserts ClickHouse confirmed, having
    /// checked that it still holds them all.
    fn among_writers<T>(&self, action: impl FnOnce() -> T) -> (T, usize) {
        let (orders, mut confirmed) = (&self.orders, BTreeSet::new());
        let strangers = format!("FROM orders WHERE org_id = {STRANGER}");
        let first: u64 = orders.clickhouse(&format!("SELECT max(id) {strangers}")).parse().unwrap();
        // Errors are expected while a server is down.
        let write = |n| {
            let insert = format!("INSERT INTO orders VALUES ({ADDED} + {n}, 1, 0, '2024-01-01')");
            let _ = orders.try_mysql(&insert);
            let insert = format!(
                "INSERT INTO orders SETTINGS async_insert = 0, distributed_foreground_insert = 1
                 VALUES ({first} + {n}, {STRANGER}, 0, '2024-01-01')"
            );
            if self.has_writer && orders.try_clickhouse(&insert).is_ok() {
                confirmed.insert(first + n);
            }
        };
        let result = repeating(Duration::from_millis(100), write, action);
        let held = orders.clickhouse(&format!("SELECT id {strangers}"));
        let held: BTreeSet<u64> = held.lines().map(|id| id.parse().unwrap()).collect();
        assert!(confirmed.is_subset(&held), "another writer's rows were lost");
        (result, confirmed.len())
    }
}

#[test]
fn a_kill_at_each_request_of_a_swap_loses_nothing() {
    std::thread::scope(|threads| {
        for has_writer in [false, true] {
            threads.spawn(move || {
                let orders = Orders::with_target(database(), SHARED_PARTS);
                let mut rig = Rig { has_writer, ..Rig::new(orders, Step::Swap, String::new()) };
                for request in rig.requests - PUBLISHING_REQUESTS..rig.requests {
                    rig.stops_at = Some(request);
                    let fault = [Fault::KillClickferry, Fault::KillClickferryAndDeliverLate][request % 2];
                    rig.among_writers(|| rig.round(fault, "server", &mut Rng::with_seed(request as u64)));
                }
            });
        }
    });
}

pub fn setting(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |number| number.parse().expect(variable))
}

#[test]
fn no_fault_loses_doubles_or_mixes_rows() {
    let (count, seed) = (setting("CLICKFERRY_FAULTS", 10), setting("CLICKFERRY_FAULT_SEED", 1));
    let (mut random, started) = (Rng::with_seed(seed as u64), Instant::now());
    let (mysql, shards) = (Mysql::start(), ClickHouse::start_cluster::<2>(CLUSTER));
    let plain = |step| Rig::new(Orders::for_step(Pair::new(&mysql, &shards[0]), step), step, String::new());
    let mut rigs = Vec::from(Step::ALL.map(plain));
    let (sharded, config) = sharded_orders(&mysql, &shards);
    rigs.push(Rig::new(sharded, Step::Swap, config));
    rigs.push(Rig { has_writer: false, ..plain(Step::Swap) });

    let (mut tally, mut inserts) = (BTreeMap::<_, BTreeMap<_, usize>>::new(), 0);
    for index in 0..count {
        let (fault, route, rig) = (FAULTS[index % 9], ROUTES[index % 2], &rigs[index % 7]);
        eprintln!("fault {index} of seed {seed}: {fault:?}, {route} route, {:?}", rig.step);
        let state = loop {
            let (state, confirmed) = rig.among_writers(|| rig.round(fault, route, &mut random));
            inserts += confirmed;
            if let Some(state) = state {
                break state;
            }
        };
        let state = if state == "short" { format!("short ({:?})", rig.step) } else { state.into() };
        *tally.entry(fault).or_default().entry(state).or_default() += 1;
    }
    println!("{count} faults in {:.0?}; all {inserts} inserts of another writer survived", started.elapsed());
    let split: usize = rigs.iter().map(|rig| rig.gate.count("_range1try0`\n  (`id`")).sum();
    println!("{split} runs reached a second key range");
    for (fault, states) in tally {
        println!("{fault:?}: before the rerun, the scope was {states:?}");
    }
}
