//! What happens when the evidence for a moment fails, or is from an earlier run.

use clickferry_sandbox::{Mysql, Pair, Sandbox};
use mysql::prelude::Queryable;

use super::{Accounts, ROWS, TENANTS, Writer, select_only};
use crate::safety::gate::{Gate, Moment};
use crate::safety::orders::{LOAD, signal};
use crate::support::{CLICKHOUSE_URL, Cli, Outcome, Running, assert_no_staging, database};

/// One range after the other, so that a test can act between them.
const IN_TURN: &str = "copy --table accounts --create --max-rows-per-second 13000";
/// From the first range to the last.
const TRANSFER: &str = "UPDATE accounts SET balance = balance + IF(code = 1, -5, 5) WHERE code IN (1, 54000)";

fn stopped_after_a_range(pair: &Pair, cli: Cli) -> (Gate, Cli, Running) {
    let gate = Gate::start(pair.clickhouse_server().port());
    let cli = cli.env(CLICKHOUSE_URL, pair.clickhouse_url_at(gate.port()));
    gate.stop(Moment::After, "RENAME TABLE");
    let run = gate.caught(cli.spawn(IN_TURN));
    (gate, cli, run)
}

fn between_ranges(accounts: &Accounts, cli: Cli, change: impl FnOnce()) -> Outcome {
    let (gate, _cli, run) = stopped_after_a_range(accounts, cli);
    change();
    gate.release();
    run.wait()
}

#[test]
fn a_quiet_table_is_read_side_by_side_and_the_ledger_has_its_moment() {
    let accounts = Accounts::new();
    accounts.await_quiet();
    for (cli, has_position) in [(Cli::new(&accounts), true), (select_only(&accounts), false)] {
        assert!(cli.run(&format!("copy {TENANTS} --dry-run")).ok().mentions("Load range 1 of 2"));
        let moment = &cli.run(&format!("copy {TENANTS} --format json")).ok().json()["tables"][0]["moment"];
        assert_eq!(
            (moment["method"].as_str(), moment["binlog"].is_string()),
            (Some("unchanged"), has_position)
        );
        let stored = accounts.clickhouse(
            "SELECT argMax(JSONExtractRaw(position, 'moment'), at) FROM _clickferry_ledger FORMAT TSVRaw",
        );
        assert_eq!(&serde_json::from_str::<serde_json::Value>(&stored).unwrap(), moment);
        accounts.assert_mirrored();
    }
}

#[test]
fn a_change_that_only_the_tables_times_show_starts_one_read() {
    for (cli, setup) in [(select_only as fn(&Pair) -> Cli, "DO 0"), (Cli::new, "SET sql_log_bin = 0")] {
        let accounts = Accounts::new();
        accounts.await_quiet();
        let change = || accounts.mysql(&format!("{setup}; {TRANSFER}"));
        between_ranges(&accounts, cli(&accounts), change)
            .ok()
            .says("reading again")
            .says("read in one statement");
        accounts.assert_mirrored();
        assert_no_staging(&accounts);
    }
}

#[test]
fn so_does_a_steady_writer_that_bypasses_the_binlog() {
    let accounts = Accounts::new();
    let copy = || Cli::new(&accounts).run(&format!("copy {TENANTS}"));
    accounts.assert_invariant(
        accounts.while_writing("SET sql_log_bin = 0", &[Writer::Transfers], copy).ok().says("reading again"),
    );
}

#[test]
fn so_do_a_cascade_and_an_xa_transaction_from_before_the_start() {
    let accounts = Accounts::new();
    accounts.mysql(
        "CREATE TABLE orgs (id INT PRIMARY KEY); INSERT INTO orgs VALUES (1), (2);
         SET foreign_key_checks = 0; ALTER TABLE accounts ADD FOREIGN KEY (org_id) REFERENCES orgs (id) ON UPDATE CASCADE",
    );
    between_ranges(&accounts, Cli::new(&accounts), || accounts.mysql("UPDATE orgs SET id = 3 WHERE id = 2"))
        .ok();
    accounts.assert_mirrored();

    let (mut session, id) = (accounts.mysql_connection(), accounts.name());
    session.query_drop(format!("XA START '{id}'; {TRANSFER}; XA END '{id}'; XA PREPARE '{id}'")).unwrap();
    accounts.await_quiet();
    let commit = || session.query_drop(format!("XA COMMIT '{id}'")).unwrap();
    between_ranges(&accounts, Cli::new(&accounts), commit).ok().says("reading again");
    accounts.assert_mirrored();
}

#[test]
fn a_table_without_snapshots_is_refused_if_it_changes() {
    let accounts = Accounts::on(database(), ROWS, "MyISAM");
    for flag in ["", "--consistent"] {
        accounts.mysql("UPDATE accounts SET updated_at = NOW(6) WHERE code = 1");
        Cli::new(&accounts).run(&format!("copy --table accounts --create {flag}")).ok().says("unchanged");
    }
    let refusal = between_ranges(&accounts, Cli::new(&accounts), || accounts.mysql(TRANSFER));
    refusal.refused().says("MyISAM, has no snapshots").says("Nothing was changed");
    assert_eq!(accounts.clickhouse("SELECT min(balance), max(balance) FROM accounts"), "100\t100");
    let anyway = || Cli::new(&accounts).run(&format!("copy --table accounts {}", refusal.hinted_flag()));
    accounts.while_writing("", &[Writer::TenantMoves], anyway).ok().says("may be stale, missing or doubled");
    accounts.assert_invariant(&"--no-snapshot");

    // A round is refused too, if it is written to between the look at the binlog and the read.
    let gate = Gate::start(accounts.clickhouse_server().port());
    let cli = Cli::new(&accounts).env(CLICKHOUSE_URL, accounts.clickhouse_url_at(gate.port()));
    accounts.mysql(TRANSFER);
    gate.stop(Moment::Before, LOAD);
    let run = gate.caught(cli.spawn("sync --table accounts"));
    accounts.mysql(TRANSFER);
    gate.release();
    run.wait().refused().says("has no snapshots");
    cli.run("sync --table accounts").ok().says("by the binlog");
    accounts.assert_mirrored();
}

#[test]
fn no_snapshot_keeps_the_ranges_through_one_tunnel_and_says_what_it_gave_up() {
    let accounts = Accounts::new();
    let (cli, copy) = (Cli::one_tunnel(&accounts), format!("copy {TENANTS}"));
    cli.run(&format!("{copy} --dry-run")).ok().says("Load range 1 of 1");
    cli.run(&format!("{copy} --no-snapshot --dry-run")).ok().says("Load range 1 of 2");
    for cli in [cli, select_only(&accounts).flag("--route=stream")] {
        let run = || cli.run(&format!("{copy} --no-snapshot"));
        accounts.while_writing("", &Writer::ALL, run).ok().says("none, by --no-snapshot");
    }
    Cli::new(&accounts)
        .run(&format!("{copy} --no-snapshot --consistent"))
        .exits(2)
        .says("cannot be used with");
}

#[test]
fn resume_is_exact_or_starts_afresh() {
    let ways: [super::Way; 3] = [
        (Cli::new, TRANSFER, "resuming with 1 of 2"),
        (select_only, "DO 0", "resuming with 1 of 2"),
        (select_only, TRANSFER, "copying afresh"),
    ];
    for (cli, change, said) in ways {
        let accounts = Accounts::new();
        accounts.await_quiet();
        let (gate, cli, run) = stopped_after_a_range(&accounts, cli(&accounts));
        signal(&run, libc::SIGKILL);
        run.wait();
        gate.release();
        accounts.mysql(change);
        let loads = gate.count(LOAD);
        cli.run("copy --table accounts --create --resume").ok().says(said);
        assert!(
            said == "copying afresh" || gate.count(LOAD) - loads <= 2,
            "the finished range was read again"
        );
        accounts.assert_mirrored();
        assert_no_staging(&accounts);
    }
}

#[test]
fn no_write_waits_for_a_copy_or_a_round() {
    let accounts = Accounts::new();
    let (cli, mut open) = (Cli::new(&accounts), accounts.mysql_connection());
    let impatient = "SET innodb_lock_wait_timeout = 1, lock_wait_timeout = 1";
    for command in ["copy", "sync", "copy --consistent"] {
        // Nor does a run wait for a row that is locked.
        open.query_drop(format!("{TRANSFER}; BEGIN; {TRANSFER}")).unwrap();
        let gate = Gate::start(accounts.clickhouse_server().port());
        gate.stop(Moment::After, LOAD);
        let run =
            gate.caught(cli.spawn(&format!(
                "{command} {TENANTS} --clickhouse {}",
                accounts.clickhouse_url_at(gate.port())
            )));
        accounts.mysql(&format!(
            "{impatient}; UPDATE accounts SET org_id = 3 - org_id WHERE id BETWEEN 10 AND 500"
        ));
        gate.release();
        accounts.assert_invariant(run.wait().ok());
        open.query_drop("ROLLBACK").unwrap();
    }
}

#[test]
fn a_replica_and_a_server_that_reads_committed_rows_give_one_moment_too() {
    let builder =
        || Mysql::builder().arg("--transaction-isolation=READ-COMMITTED").arg("--log-slave-updates");
    let primary = builder().start();
    let accounts = Accounts::on(Pair::new(&primary, &Sandbox::shared().clickhouse), ROWS, "InnoDB");
    drop(select_only(&accounts));
    let replica = builder().start_replica_of(&primary);
    let read = accounts.with_source(&replica);
    let ways = [super::WAYS[0], super::WAYS[2], super::WAYS[3], super::WAYS[4]];
    accounts.while_writing("", &Writer::ALL, || {
        for (cli, command, how) in ways {
            replica.catch_up_with(&primary);
            accounts.assert_invariant(cli(&read).run(&format!("{command} {TENANTS}")).ok().says(how));
        }
    });
}
