//! kill -9, or a dropped connection, at each statement of a round.

use super::{BY_VERSION, Syncer, fill_items};
use crate::safety::gate::{Gate, Moment};
use crate::safety::orders::LOAD;
use crate::support::{CLICKHOUSE_URL, Cli, assert_no_staging, database};

const LEDGER: &str = "_clickferry_ledger` (`run`";
/// Each statement that writes, with how many like it come first.
const PHASES: [(&str, usize); 11] = [
    ("CREATE TABLE", 0),
    (LOAD, 0),
    (LEDGER, 0),
    ("EXCHANGE TABLES", 0),
    ("DETACH TABLE", 0),
    ("_base0` AS", 0),
    ("AND NOT ifNull(", 0),
    ("_shadow0`\n  ATTACH", 0),
    ("ATTACH TABLE", 0),
    ("DROP TABLE", 0),
    (LEDGER, 1),
];

fn at_each_phase(
    flags: &str,
    phases: &[(&str, usize)],
    fault: impl Fn(&Gate, crate::support::Running, &Syncer),
) {
    let pair = database();
    fill_items(&pair, 200);
    let gate = Gate::start(pair.clickhouse_server().port());
    let cli = Cli::new(&pair).env(CLICKHOUSE_URL, pair.clickhouse_url_at(gate.port()));
    let sync = Syncer::with(cli, "--table items", flags).started();
    let faults = phases.iter().flat_map(|phase| [(phase, Moment::Before), (phase, Moment::After)]);
    for (n, (&(statement, skip), moment)) in (1..).zip(faults) {
        // The table grows, which a rerun must not take for someone else's rows.
        pair.mysql(&format!(
            "UPDATE items SET amount = {n} WHERE id > 190; DELETE FROM items WHERE id = {n};
             INSERT INTO items (id, org_id, status) VALUES (1000 + {n}, 1, 'new'), (2000 + {n}, 2, 'new')"
        ));
        gate.stop_later(moment, statement, skip);
        fault(&gate, gate.caught(sync.cli.spawn(&sync.line())), &sync);
        sync.exact().never_says("full copy");
    }
    // A late CREATE TABLE is the next run's to clear.
    sync.applies(0);
    assert_no_staging(&pair);
}

/// The dead run's statement reaches the server only after the rerun.
fn killed(gate: &Gate, run: crate::support::Running, sync: &Syncer) {
    drop(run);
    sync.run().ok().never_says("full copy");
    gate.deliver();
}

#[test]
fn a_kill_in_any_phase_loses_no_change() {
    at_each_phase("", &PHASES, killed);
}

#[test]
fn nor_by_version_column() {
    at_each_phase(BY_VERSION, &PHASES[2..5], killed);
}

#[test]
fn nor_on_a_versioned_table() {
    at_each_phase("--versioned", &[("NOT IN (SELECT toString(tuple(", 0), ("`.`items` (`id`", 0)], killed);
}

#[test]
fn a_dropped_connection_is_made_up_for_in_the_same_round() {
    at_each_phase("", &[PHASES[1], PHASES[3], PHASES[4]], |gate, run, sync| {
        gate.cut();
        run.wait().ok().never_says("full copy");
        sync.applies(0);
    });
}

#[test]
fn changes_during_the_first_copy_arrive_with_the_next_round() {
    for flags in ["", BY_VERSION] {
        let pair = database();
        fill_items(&pair, 100);
        let gate = Gate::start(pair.clickhouse_server().port());
        let cli = Cli::new(&pair).env(CLICKHOUSE_URL, pair.clickhouse_url_at(gate.port()));
        let sync = Syncer::with(cli, "--table items", flags);
        gate.stop(Moment::Before, "RENAME TABLE");
        let run = gate.caught(sync.cli.spawn(&sync.line()));
        pair.mysql("UPDATE items SET amount = 0 WHERE id = 1");
        gate.release();
        run.wait().ok();
        sync.applies(1);
    }
}
