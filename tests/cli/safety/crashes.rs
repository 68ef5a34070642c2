//! Signals and kill -9.

use std::io::Write;
use std::net::TcpStream;
use std::process::{Command, Stdio};

use mysql::prelude::Queryable;

use super::gate::Moment;
use super::orders::{
    COPY_TENANT, EVERYTHING, INSERT_INTO_TARGET, LOAD, Orders, SLOW_COPY, Step, TENANT, on_both_routes,
    signal, signal_process,
};
use crate::support::{
    CLICKHOUSE_URL, MYSQL_URL, Running, assert_no_staging, clickhouse_tables, database, wait_until,
};

fn mysql_statements(orders: &Orders) -> String {
    orders.mysql_value(
        "SELECT COUNT(*) FROM information_schema.processlist
         WHERE db = DATABASE() AND user = 'reader' AND info IS NOT NULL",
    )
}

fn clickhouse_statements(orders: &Orders) -> String {
    orders.clickhouse(&format!(
        "SELECT count() FROM system.processes
         WHERE query_id LIKE 'clickferry-%' AND query LIKE '%{}%'",
        orders.name()
    ))
}

/// Returns once a load of the run waits inside MySQL, for a lock that the session holds.
fn block_a_load(orders: &Orders, route: &str) -> (mysql::Conn, impl Sized, Running) {
    let (gate, cli) = orders.gated(route);
    gate.stop(Moment::After, "CREATE TABLE");
    let run = gate.caught(cli.spawn(COPY_TENANT));
    let mut session = orders.mysql_connection();
    session.query_drop("LOCK TABLES orders WRITE").unwrap();
    gate.release();
    wait_until("the load waits", || mysql_statements(orders) != "0");
    (session, (gate, cli), run)
}

#[test]
fn a_signal_cancels_the_work_on_both_servers() {
    on_both_routes(|route| {
        for number in [libc::SIGINT, libc::SIGTERM] {
            let orders = Orders::new();
            orders.keeps(|| {
                let (_session, _link, run) = block_a_load(&orders, route);
                signal(&run, number);
                run.wait().exits(130);
                wait_until("both servers are idle", || {
                    mysql_statements(&orders) == "0" && clickhouse_statements(&orders) == "0"
                });
            });
        }
    });
}

#[test]
fn a_signal_never_leaves_a_publish_half_done() {
    for step in Step::ALL {
        let orders = Orders::for_step(database(), step);
        let (gate, cli) = orders.gated("server");
        orders.refreshes(step.scope(), || {
            gate.stop(Moment::After, step.statement());
            let run = gate.caught(cli.spawn(step.command()));
            signal(&run, libc::SIGINT);
            gate.release();
            let outcome = run.wait();
            assert!(matches!(outcome.code, Some(0 | 130)), "{outcome}");
        });
    }
}

#[test]
fn a_rerun_at_once_succeeds_while_the_dead_runs_statement_is_still_running() {
    let orders = Orders::new();
    orders.refreshes(TENANT, || {
        let (session, _link, run) = block_a_load(&orders, "server");
        drop(run);
        let rerun = orders.cli("server").spawn(COPY_TENANT);
        drop(session);
        rerun.wait().ok();
    });
}

#[test]
fn a_kill_around_the_publish_leaves_old_or_new_rows_and_the_rerun_copies_afresh() {
    std::thread::scope(|scope| {
        for step in Step::ALL {
            scope.spawn(move || {
                let orders = Orders::for_step(database(), step);
                let (gate, cli) = orders.gated("server");
                for moment in [Moment::Before, Moment::After] {
                    orders.change_source();
                    orders.refreshes(step.scope(), || {
                        let old = orders.target(step.scope());
                        gate.stop(moment, step.statement());
                        drop(gate.caught(cli.spawn(step.command())));
                        gate.cut();
                        match (moment, step) {
                            (Moment::Before, _) => assert_eq!(orders.target(step.scope()), old),
                            (_, Step::DeleteThenInsert) => {}
                            _ => {
                                assert_eq!(orders.target(step.scope()), orders.source(step.scope()))
                            }
                        }
                        orders.change_source();
                        cli.run(step.command()).ok();
                    });
                }
            });
        }
    });
}

#[test]
fn rows_that_a_dead_run_swapped_in_count_as_ours() {
    let orders = Orders::without_target(database());
    let (gate, cli) = orders.gated("server");
    for (swap, id) in [("RENAME TABLE", 5000), ("EXCHANGE TABLES", 5001)] {
        orders.mysql(&format!("INSERT INTO orders VALUES ({id}, 1, 2, '2024-01-01')"));
        gate.stop(Moment::After, swap);
        drop(gate.caught(cli.spawn("copy --table orders --create")));
        gate.cut();
        orders.change_source();
        orders.refreshes(EVERYTHING, || {
            cli.run("copy --table orders --create").ok();
        });
    }
}

#[test]
fn a_dead_runs_statement_that_arrives_after_the_rerun_changes_nothing() {
    for step in Step::ALL {
        let orders = Orders::for_step(database(), step);
        let (gate, cli) = orders.gated("server");
        orders.refreshes(step.scope(), || {
            gate.stop(Moment::Before, step.statement());
            drop(gate.caught(cli.spawn(step.command())));
            orders.change_source();
            cli.run(step.command()).ok();
            gate.deliver();
        });
    }
}

#[test]
fn so_it_is_if_the_dead_runs_turn_outlasts_its_lock() {
    let step = Step::DeleteThenInsert;
    let orders = Orders::for_step(database(), step);
    let (gate, cli) = orders.gated("server");
    orders.refreshes(TENANT, || {
        gate.stop(Moment::Before, step.statement());
        let run = gate.caught(cli.spawn(step.command()));
        let held = orders.clickhouse(
            "SELECT query_id, extract(query, '-- claim .*') FROM system.processes
             WHERE current_database = currentDatabase() AND query_id LIKE '%-hold-%' AND query LIKE '%is_turn\":true%' FORMAT TSVRaw",
        );
        let (id, claim) = held.split_once('\t').unwrap();
        // The same hold once more, on a connection that the kill does not close.
        let hold = format!("SELECT sleep(2)\n{claim}");
        let mut link = TcpStream::connect(("127.0.0.1", orders.clickhouse_server().port())).unwrap();
        write!(link, "POST /?query_id={id}0 HTTP/1.0\r\nContent-Length: {}\r\n\r\n{hold}", hold.len()).unwrap();
        let shown = format!("SELECT count() FROM system.processes WHERE query_id = '{id}0'");
        wait_until("it is held twice", || orders.clickhouse(&shown) == "1");
        drop(run);
        cli.run(step.command()).ok();
        gate.deliver();
    });
}

#[test]
fn a_short_tenant_is_repaired_even_if_the_fresh_copy_is_then_refused() {
    let step = Step::DeleteThenInsert;
    let orders = Orders::for_step(database(), step);
    let (gate, cli) = orders.gated("server");
    let verified = orders.source(TENANT);
    gate.stop(Moment::After, step.statement());
    drop(gate.caught(cli.spawn(step.command())));
    gate.cut();
    assert_eq!(orders.target(TENANT), "0 rows, hash 0");

    orders.mysql("DELETE FROM orders WHERE org_id = 1");
    orders.clickhouse(THEIR_ROWS);
    cli.run(step.command())
        .refused()
        .says("--allow-shrink")
        .says("took up")
        .never_says("Nothing was changed");
    assert_eq!(orders.target(&format!("{TENANT} AND id < 5000")), verified);
    assert_eq!(orders.clickhouse("SELECT count() FROM orders WHERE id >= 5000"), "3");
    assert_no_staging(&orders);
}

const THEIR_ROWS: &str = "INSERT INTO orders SELECT 5000 + number, 1, 9, '2024-01-01' FROM numbers(3)";

#[test]
fn a_rerun_that_says_nothing_was_changed_has_changed_nothing() {
    for step in [Step::ReplacePartition, Step::Swap, Step::InPlace, Step::DeleteThenInsert] {
        let last = if step == Step::DeleteThenInsert { INSERT_INTO_TARGET } else { step.statement() };
        for (moment, statement) in [(Moment::Before, step.statement()), (Moment::After, last)] {
            let orders = Orders::for_step(database(), step);
            orders.mysql("DELETE FROM orders WHERE id < 30");
            let (gate, cli) = orders.gated("server");
            gate.stop(moment, statement);
            drop(gate.caught(cli.spawn(step.command())));
            gate.cut();
            orders.clickhouse(THEIR_ROWS);
            orders.mysql("DELETE FROM orders WHERE org_id = 1");
            orders.keeps(|| {
                cli.run(step.command()).refused().says("Nothing was changed");
            });
        }
    }
}

#[test]
fn a_copy_of_another_tenant_clears_an_unfinished_load() {
    let orders = Orders::new();
    let (gate, cli) = orders.gated("server");
    gate.stop(Moment::Before, LOAD);
    drop(gate.caught(cli.spawn(COPY_TENANT)));
    gate.cut();
    assert!(clickhouse_tables(&orders).len() > 1, "nothing was left");
    orders.refreshes("org_id = 2", || {
        cli.run("copy --table orders --tenant 2").ok();
    });
}

#[test]
fn resume_reuses_finished_ranges_and_a_plain_rerun_does_not() {
    on_both_routes(|route| {
        let orders = Orders::new();
        let (gate, cli) = orders.gated(route);
        let die_in_the_second_range = || {
            gate.stop_later(Moment::Before, LOAD, 1);
            drop(gate.caught(cli.spawn(SLOW_COPY)));
            gate.cut();
        };
        orders.refreshes(TENANT, || {
            die_in_the_second_range();
            orders.mysql("UPDATE orders SET version = 3 WHERE id % 100 = 0");
            cli.run(&format!("{COPY_TENANT} --resume")).ok().says("s old").says("4 rows from the binlog");
        });
        orders.change_source();
        orders.refreshes(TENANT, || {
            die_in_the_second_range();
            orders.change_source();
            cli.run(COPY_TENANT).ok();
        });
    });
}

#[test]
fn a_long_copy_that_fails_offers_resume() {
    let orders = Orders::new();
    orders.mysql("UPDATE orders SET day = '1900-01-01' WHERE id = 1200");
    let cli = orders.cli("stream");
    orders.refreshes(TENANT, || {
        cli.run(&format!("{COPY_TENANT} --max-rows-per-second 48")).refused().says("--resume");
        orders.mysql("UPDATE orders SET day = '2000-01-01' WHERE id = 1200");
        cli.run(&format!("{COPY_TENANT} --resume")).ok().says("resuming with");
    });
}

#[test]
fn resume_starts_over_when_the_plan_has_changed() {
    let orders = Orders::new();
    let (gate, cli) = orders.gated("server");
    gate.stop_later(Moment::Before, LOAD, 1);
    drop(gate.caught(cli.spawn(SLOW_COPY)));
    gate.cut();
    let cli = cli.config("[tables.orders]\ncolumns.version = { from = \"version + 5\" }");
    cli.run(&format!("{COPY_TENANT} --resume")).ok();
    let versions = "SELECT version, count() FROM orders WHERE org_id = 1 GROUP BY version";
    assert_eq!(orders.clickhouse(versions), "7\t400");
    assert_no_staging(&orders);
}

/// No known input gives such ranges, so they are written into the label that `--resume` reads.
#[test]
fn ranges_that_overlap_or_leave_a_gap_do_not_pass_for_a_live_source() {
    for shift in ["+ 30", "- 30"] {
        let orders = Orders::new();
        let (gate, cli) = orders.gated("server");
        orders.keeps(|| {
            gate.stop_later(Moment::Before, LOAD, 1);
            drop(gate.caught(cli.spawn(SLOW_COPY)));
            gate.cut();
            let finished = "FROM system.tables WHERE database = currentDatabase() AND name LIKE '%done%'";
            let alter = orders.clickhouse(&format!(
                "SELECT concat('ALTER TABLE ', name, ' MODIFY COMMENT $$',
                   replaceAll(comment, '>= ', '>= 0 {shift} + '), '$$') {finished} FORMAT TSVRaw"
            ));
            orders.clickhouse(&alter);
            orders
                .cli("server")
                .run(&format!("{COPY_TENANT} --resume"))
                .refused()
                .says("where MySQL counts 400");
        });
    }
}

#[test]
fn a_copy_under_nohup_outlives_its_terminal() {
    let orders = Orders::new();
    let (gate, cli) = orders.gated("stream");
    orders.refreshes(EVERYTHING, || {
        gate.stop(Moment::Before, LOAD);
        let mut run = Command::new("nohup")
            .arg(env!("CARGO_BIN_EXE_clickferry"))
            .args(Step::Exchange.command().split(' '))
            .env(MYSQL_URL, orders.mysql_url())
            .env(CLICKHOUSE_URL, orders.clickhouse_url_at(gate.port()))
            .current_dir(cli.path(""))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        wait_until("the load starts", || gate.count(LOAD) > 0);
        drop((run.stdout.take(), run.stderr.take()));
        signal_process(run.id(), libc::SIGHUP);
        gate.release();
        assert_eq!(run.wait().unwrap().code(), Some(0));
    });
}
