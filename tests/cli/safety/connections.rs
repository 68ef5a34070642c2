//! Connections that are cut or stall, as tunnels do.

use clickferry_sandbox::Proxy;

use super::gate::{Gate, Moment};
use super::orders::{COPY_TENANT, INSERT_INTO_TARGET, LOAD, Orders, Step, TENANT, on_both_routes};
use crate::support::{CLICKHOUSE_URL, Cli, MYSQL_URL, ROUTES, database};

#[test]
fn a_load_whose_request_or_reply_is_lost_is_retried_and_doubles_nothing() {
    on_both_routes(|route| {
        for moment in [Moment::Before, Moment::After] {
            let orders = Orders::new();
            let (gate, cli) = orders.gated(route);
            orders.refreshes(TENANT, || {
                gate.stop(moment, LOAD);
                let run = gate.caught(cli.spawn(COPY_TENANT));
                gate.cut();
                run.wait().ok();
            });
        }
    });
}

#[test]
fn only_the_range_that_was_cut_is_loaded_again() {
    let orders = Orders::new();
    let (gate, cli) = orders.gated("server");
    let copy = format!("{COPY_TENANT} --jobs 1 --max-rows-per-second 65");
    let planned = cli.run(&format!("{copy} --dry-run --format json"));
    let ranges = planned.ok().stdout.matches("FROM mysql(").count();
    assert!(ranges > 1, "{planned}");
    orders.refreshes(TENANT, || {
        gate.stop_later(Moment::After, LOAD, 1);
        let run = gate.caught(cli.spawn(&copy));
        gate.cut();
        run.wait().ok();
    });
    assert_eq!(gate.count(LOAD), ranges + 1);
}

#[test]
fn a_mysql_connection_cut_in_the_middle_of_the_rows_is_retried() {
    on_both_routes(|route| {
        let orders = Orders::new();
        let proxy = Proxy::start(orders.mysql_server().port());
        let (gate, cli) = orders.gated(route);
        let cli = cli.env(MYSQL_URL, orders.mysql_url_at(proxy.port()));
        orders.refreshes(Step::Exchange.scope(), || {
            gate.stop(Moment::After, "CREATE TABLE");
            let run = gate.caught(cli.spawn(Step::Exchange.command()));
            proxy.cut_after(10_000);
            gate.release();
            run.wait().ok().says("trying again");
        });
    });
}

#[test]
fn a_publish_whose_request_or_reply_is_lost_happens_exactly_once() {
    for step in Step::ALL {
        let orders = Orders::for_step(database(), step);
        let (gate, cli) = orders.gated("server");
        for moment in [Moment::Before, Moment::After] {
            orders.change_source();
            orders.refreshes(step.scope(), || {
                gate.stop(moment, step.statement());
                let run = gate.caught(cli.spawn(step.command()));
                gate.cut();
                run.wait().ok();
            });
        }
    }
}

#[test]
fn a_run_that_loses_every_connection_takes_its_lock_again() {
    on_both_routes(|route| {
        let orders = Orders::new();
        let (gate, cli) = orders.gated(route);
        let tunnel = Proxy::start(gate.port());
        let cli = cli.env(CLICKHOUSE_URL, orders.clickhouse_url_at(tunnel.port()));
        orders.refreshes(TENANT, || {
            gate.stop(Moment::Before, LOAD);
            let run = gate.caught(cli.spawn(COPY_TENANT));
            tunnel.cut();
            gate.cut();
            run.wait().ok();
        });
    });
}

#[test]
fn a_connection_that_stalls_for_ever_is_given_up_and_its_late_statement_doubles_nothing() {
    let stall = |orders: &Orders, (gate, cli): (Gate, Cli), moment, statement, step: Step| {
        orders.refreshes(step.scope(), || {
            gate.stop(moment, statement);
            gate.caught(cli.spawn(step.command())).wait().ok().says("fell silent");
            gate.deliver();
        });
    };
    // Side by side, since each waits for the same timeout.
    std::thread::scope(|scope| {
        let loads = ROUTES.map(|route| (route, LOAD, Step::InPlace));
        let publishes = Step::ALL.map(|step| ("server", step.statement(), step));
        for (route, statement, step) in loads.into_iter().chain(publishes) {
            scope.spawn(move || {
                let orders = Orders::for_step(database(), step);
                stall(&orders, orders.gated(route), Moment::Before, statement, step);
            });
        }
        let orders = Orders::new();
        let gate = Gate::start(orders.mysql_server().port());
        let cli = orders.cli("stream").env(MYSQL_URL, orders.mysql_url_at(gate.port()));
        stall(&orders, (gate, cli), Moment::After, "`version` AS `version:raw`", Step::InPlace);
    });
}

#[test]
fn a_first_load_that_is_cut_or_killed_feeds_its_views_once() {
    for (moment, killed) in [(Moment::Before, false), (Moment::After, false), (Moment::After, true)] {
        let orders = Orders::for_step(database(), Step::DeleteThenInsert);
        orders.clickhouse("TRUNCATE TABLE orders");
        let (gate, cli) = orders.gated("server");
        orders.refreshes(TENANT, || {
            gate.stop(moment, INSERT_INTO_TARGET);
            let run = Some(gate.caught(cli.spawn(COPY_TENANT))).filter(|_| !killed);
            gate.cut();
            run.unwrap_or_else(|| cli.spawn(COPY_TENANT)).wait().ok();
        });
        assert_eq!(orders.clickhouse("SELECT count() FROM feed"), "400");
    }
}
