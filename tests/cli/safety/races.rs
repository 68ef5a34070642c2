//! Several runs, and other writers, on one table.

use clickferry_sandbox::Proxy;

use super::gate::Moment;
use super::orders::{COPY_TENANT, EVERYTHING, LOAD, Orders, Step, TENANT, signal};
use crate::support::{CLICKHOUSE_URL, Cli, database};

const COPY_WHOLE: &str = "copy --table orders --replace";

#[test]
fn the_second_run_on_a_scope_is_refused_and_names_the_holder() {
    let overlapping = [
        (COPY_TENANT, COPY_TENANT, TENANT),
        (COPY_TENANT, COPY_WHOLE, TENANT),
        (COPY_WHOLE, COPY_TENANT, EVERYTHING),
        // Another column divides the rows in another way.
        (COPY_TENANT, "copy --table orders --tenant-column version --tenant 2", TENANT),
    ];
    std::thread::scope(|threads| {
        for (first, second, scope) in overlapping {
            threads.spawn(move || {
                let orders = Orders::new();
                let (gate, cli) = orders.gated("server");
                orders.refreshes(scope, || {
                    gate.stop(Moment::Before, LOAD);
                    let holder = gate.caught(cli.spawn(first));
                    let refusal = Cli::new(&orders).run(second);
                    refusal.refused().says(&holder.pid().to_string());
                    gate.release();
                    holder.wait().ok();
                });
            });
        }
    });
}

#[test]
fn of_runs_that_start_together_exactly_one_wins() {
    let orders = Orders::new();
    orders.refreshes(TENANT, || {
        let links = [(); 4].map(|()| orders.gated("server"));
        let mut runs: Vec<_> = (links.iter())
            .map(|(gate, cli)| {
                gate.stop(Moment::Before, LOAD);
                cli.spawn(COPY_TENANT)
            })
            .collect();
        let loading = (links.iter().zip(&mut runs)).map(|((gate, _), run)| gate.catches(run));
        assert_eq!(loading.filter(|&loading| loading).count(), 1);
        links.iter().for_each(|(gate, _)| gate.release());
        let mut codes: Vec<_> = runs.into_iter().map(|run| run.wait().code).collect();
        codes.sort();
        assert_eq!(codes, [0, 2, 2, 2].map(Some));
    });
}

#[test]
fn other_tenants_and_other_writers_go_on_during_a_refresh() {
    for step in [Step::ReplacePartition, Step::Swap, Step::InPlace, Step::DeleteThenInsert] {
        let orders = Orders::for_step(database(), step);
        let (gate, cli) = orders.gated("server");
        orders.refreshes("org_id IN (1, 2, 9)", || {
            gate.stop(Moment::After, LOAD);
            let first = gate.caught(cli.spawn(step.command()));
            let second = step.command().replace("--tenant 1", "--tenant 2");
            Cli::new(&orders).run(&second).ok();
            gate.release_until(Moment::Before, step.statement());
            let first = gate.caught(first);
            let insert = "INSERT INTO orders VALUES (5000, 9, 1, '2024-01-01')";
            orders.mysql(insert);
            orders.clickhouse(insert);
            gate.release();
            first.wait().ok();
        });
    }
}

#[test]
fn two_first_copies_of_different_tenants_share_the_new_table() {
    let orders = Orders::without_target(database());
    let (gate, cli) = orders.gated("server");
    gate.stop(Moment::Before, LOAD);
    let first = gate.caught(cli.spawn(&format!("{COPY_TENANT} --create")));
    (Cli::new(&orders).run("copy --table orders --tenant 2 --create")).ok();
    gate.release();
    first.wait().ok();
    assert_eq!(orders.target(EVERYTHING), orders.source("org_id < 3"));
}

#[test]
fn rows_written_during_a_whole_table_copy_stop_the_swap() {
    let orders = Orders::new();
    let (gate, cli) = orders.gated("server");
    cli.run(COPY_WHOLE).ok();
    gate.stop(Moment::Before, LOAD);
    let run = gate.caught(cli.spawn("copy --table orders"));
    orders.clickhouse("INSERT INTO orders VALUES (5000, 9, 1, '2024-01-01')");
    orders.keeps(|| {
        gate.release();
        run.wait().refused().says("--replace");
    });
}

#[test]
fn a_run_that_lost_its_lock_does_not_publish_over_the_next_run() {
    let step = Step::InPlace;
    let orders = Orders::for_step(database(), step);
    let (gate, cli) = orders.gated("server");
    let tunnel = Proxy::start(gate.port());
    let url = orders.clickhouse_url_at(tunnel.port());
    let cli = cli.env(CLICKHOUSE_URL, url);
    orders.refreshes(TENANT, || {
        gate.stop(Moment::After, LOAD);
        let first = gate.caught(cli.spawn(COPY_TENANT));
        signal(&first, libc::SIGSTOP);
        gate.release();
        tunnel.cut();
        orders.change_source();
        Cli::new(&orders).run(COPY_TENANT).ok();
        signal(&first, libc::SIGCONT);
        let outcome = first.wait();
        assert!(matches!(outcome.code, Some(0 | 2)), "{outcome}");
    });
}
