//! Seeded faults at random statements of a copy into a cluster, while readers watch every node.
//!
//! `CLICKFERRY_FAULTS` is their number, and `CLICKFERRY_FAULT_SEED` the seed. Every 36 faults in a
//! row meet each fault with each target once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use clickferry_sandbox::Cluster;
use fastrand::Rng;

use super::{BY_MONTH, Database, REPLICATED, Site};
use crate::safety::faults::setting;
use crate::safety::gate::{Gate, Moment};
use crate::safety::orders::{COPY_TENANT, repeating, signal};
use crate::support::{Cli, Outcome, ROUTES, Running, wait_until};

const ANY_REQUEST: &str = " HTTP/1.1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillClickferry,
    /// The statement in flight reaches its server only after a rerun through another.
    KillClickferryAndDeliverLate,
    Interrupt,
    CutOneConnection,
    KillAnotherReplica,
    KillOurServer,
    StopFetches,
    FreezeKeeper,
    RunThroughAnotherNode,
}

/// Nine, which shares no factor with the four targets.
const FAULTS: [Fault; 9] = [
    Fault::KillClickferry,
    Fault::KillAnotherReplica,
    Fault::StopFetches,
    Fault::RunThroughAnotherNode,
    Fault::KillClickferryAndDeliverLate,
    Fault::FreezeKeeper,
    Fault::Interrupt,
    Fault::CutOneConnection,
    Fault::KillOurServer,
];

struct Rig<'a> {
    cluster: &'a Cluster,
    site: Site,
    name: &'static str,
    /// Tenant 1's rows on each node, unless another writer rules the swap out.
    whole: Option<u64>,
    gate: Gate,
    cli: Cli,
    /// How many requests an undisturbed run sends through the gate.
    requests: usize,
}

impl<'a> Rig<'a> {
    fn new(cluster: &'a Cluster, name: &'static str, site: Site, whole: Option<u64>) -> Self {
        let (gate, cli) = site.gated_through(0);
        let others: Vec<String> = site.nodes[2..].iter().map(|node| node.url(site.name())).collect();
        let cli = cli.config(&format!("[clickhouse]\nshard_urls = {others:?}"));
        whole.is_none().then(|| site.on(0, "INSERT INTO orders VALUES (0, 9, 0, '2024-01-01')"));
        cli.run(COPY_TENANT).ok();
        Self { cluster, requests: gate.count(ANY_REQUEST), site, name, whole, gate, cli }
    }

    /// Returns how the run ended, unless it was killed. All servers are well again by then.
    fn inject(&self, fault: Fault, run: Running, random: &mut Rng) -> Option<Outcome> {
        let (site, pause) = (&self.site, Duration::from_micros(random.u64(..15_000)));
        let go_on_briefly = || {
            self.gate.release();
            std::thread::sleep(pause);
        };
        let other = random.usize(1..site.nodes.len());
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
            Fault::CutOneConnection => self.gate.cut(),
            Fault::KillAnotherReplica | Fault::KillOurServer => {
                go_on_briefly();
                let node = &site.nodes[if fault == Fault::KillOurServer { 0 } else { other }];
                node.kill();
                std::thread::sleep(Duration::from_millis(random.u64(..1500)));
                node.restart();
            }
            Fault::StopFetches => {
                site.on(other, "SYSTEM STOP FETCHES");
                self.gate.release();
                std::thread::sleep(Duration::from_millis(random.u64(200..4000)));
                site.on(other, "SYSTEM START FETCHES");
            }
            Fault::FreezeKeeper => {
                go_on_briefly();
                self.cluster.keeper.freeze(true);
                // Sessions expire after six seconds.
                std::thread::sleep(Duration::from_millis(random.u64(200..8000)));
                self.cluster.keeper.freeze(false);
            }
            Fault::RunThroughAnotherNode => {
                let cli = site.through(other);
                let rivals = [COPY_TENANT, "copy --table orders --tenant 2"].map(|line| cli.spawn(line));
                std::thread::sleep(Duration::from_millis(random.u64(..400)));
                self.gate.release();
                let ([same, another], first) = (rivals.map(Running::wait), run.wait());
                another.ok();
                assert!(
                    matches!((same.code, first.code), (Some(0), Some(0 | 2)) | (Some(2), Some(0))),
                    "{same}\n{first}"
                );
                return Some(first);
            }
        }
        Some(run.wait())
    }

    /// One fault and the rerun. Gives the exit code of the first run, or `None` if that never got so far.
    fn round(&self, fault: Fault, route: &str, random: &mut Rng) -> Option<String> {
        let site = &self.site;
        site.mysql("UPDATE orders SET version = version + 1 WHERE org_id = 1");
        let moment = [Moment::Before, Moment::After][random.usize(..2)];
        // Most often in the second half, which is the publishing.
        let skip = self.requests - random.usize(1..=self.requests / random.clone().usize(1..=3));
        eprintln!("  {moment:?} request {skip}");
        self.gate.stop_later(moment, ANY_REQUEST, skip);
        let mut run = self.cli.spawn(&format!("{COPY_TENANT} --route {route}"));
        if !self.gate.catches(&mut run) {
            run.wait().ok();
            return None;
        }
        let outcome = self.inject(fault, run, random);
        let (report, code) = (
            outcome.as_ref().map(ToString::to_string).unwrap_or_default(),
            outcome.map(|outcome| outcome.code),
        );
        assert!(matches!(code, None | Some(Some(0 | 2 | 130))), "{report}");
        eprintln!("{report}");
        let cut_off = "SELECT count() FROM system.replicas WHERE is_readonly OR is_session_expired";
        wait_until("all replicas have a session", || {
            (0..site.nodes.len()).all(|node| site.on(node, cut_off) == "0")
        });
        if code == Some(Some(0)) {
            site.assert_exact();
        }

        site.change_tenant();
        let node =
            if fault == Fault::KillClickferryAndDeliverLate { 1 } else { random.usize(..site.nodes.len()) };
        let rerun = site.through(node).run(COPY_TENANT);
        eprintln!("{}", rerun.ok());
        self.gate.deliver();
        site.assert_exact();
        (site.nodes.len() > 2).then(|| site.assert_placed(0..4));
        Some(code.flatten().map_or("killed".into(), |code| format!("exit {code}")))
    }

    /// Runs a round among readers, or beside another writer. Also gives how many of its inserts were confirmed.
    fn watched_round(&self, fault: Fault, route: &str, random: &mut Rng) -> (Option<String>, usize) {
        let (site, mut ended, mut confirmed) = (&self.site, None, BTreeSet::new());
        if let Some(rows) = self.whole {
            site.stays_whole(rows, || ended = self.round(fault, route, random));
            return (ended, 0);
        }
        let first: u64 = site.on(0, "SELECT max(id) + 100 FROM orders WHERE org_id = 9").parse().unwrap();
        let write = |n: u64| {
            let insert = format!(
                "INSERT INTO orders SETTINGS async_insert = 0 VALUES ({first} + {n}, 9, 0, '2024-01-01')"
            );
            // Errors are expected while a server is down.
            confirmed.extend(site.nodes[n as usize % 2].try_query(site.name(), &insert).map(|_| first + n));
        };
        ended = repeating(Duration::from_millis(150), write, || self.round(fault, route, random));
        site.assert_exact();
        for node in 0..2 {
            let held: Vec<u64> = site
                .on(node, "SELECT id FROM orders WHERE org_id = 9")
                .lines()
                .map(|id| id.parse().unwrap())
                .collect();
            let distinct = BTreeSet::from_iter(held.iter().copied());
            assert!(
                confirmed.is_subset(&distinct) && distinct.len() == held.len(),
                "another writer's rows were lost or doubled"
            );
        }
        (ended, confirmed.len())
    }
}

#[test]
fn no_fault_loses_or_doubles_a_row_on_any_replica() {
    let (count, seed) = (setting("CLICKFERRY_FAULTS", 4), setting("CLICKFERRY_FAULT_SEED", 1));
    let (mut random, started, cluster) = (Rng::with_seed(seed as u64), Instant::now(), Cluster::start(2));
    let nodes = &cluster.nodes;
    let rigs = [
        Rig::new(
            &cluster,
            "large",
            Site::replicated(nodes, Database::Atomic, REPLICATED).enlarged(),
            Some(400),
        ),
        Rig::new(
            &cluster,
            "Distributed",
            Site::sharded(nodes, Database::Atomic, REPLICATED, "id"),
            Some(200),
        ),
        Rig::new(
            &cluster,
            "in a Replicated database",
            Site::replicated(nodes, Database::Replicated, REPLICATED),
            Some(400),
        ),
        Rig::new(&cluster, "with another writer", Site::replicated(nodes, Database::Atomic, BY_MONTH), None),
    ];
    let (mut tally, mut inserts) = (BTreeMap::<_, BTreeMap<_, usize>>::new(), 0);
    for index in 0..count {
        let (fault, route, rig) = (FAULTS[index % 9], ROUTES[random.usize(..2)], &rigs[index % 4]);
        eprintln!("fault {index} of seed {seed}: {fault:?}, {route} route, {}", rig.name);
        let ended = loop {
            let (ended, confirmed) = rig.watched_round(fault, route, &mut random);
            inserts += confirmed;
            if let Some(ended) = ended {
                break ended;
            }
        };
        *tally.entry(fault).or_default().entry(ended).or_default() += 1;
    }
    for Rig { site, .. } in &rigs {
        (0..site.nodes.len()).for_each(|node| _ = site.through(node).run(COPY_TENANT).ok());
        site.assert_no_working_tables();
    }
    let stuck = "SELECT count() FROM system.distributed_ddl_queue WHERE status != 'Finished'";
    wait_until("the cluster's queue is empty", || nodes[0].query(stuck) == "0");
    println!("{count} faults in {:.0?}; all {inserts} inserts of another writer survived", started.elapsed());
    tally.iter().for_each(|(fault, ends)| println!("{fault:?}: {ends:?}"));
}
