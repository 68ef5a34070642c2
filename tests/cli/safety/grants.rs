//! The grants of docs/security.md are read from that page, and are all that these users have.

use clickferry_sandbox::{ClickHouse, Pair, Sandbox};

use super::gate::{Gate, Moment};
use super::orders::{Orders, Step, on_both_routes};
use crate::support::{CLICKHOUSE_URL, Cli, MYSQL_URL};

const PAGE: &str = include_str!("../../../docs/security.md");

/// What the page grants to a user, with `database` in place of the page's own.
pub fn documented(user: &str, database: &str) -> Vec<String> {
    let grants: Vec<_> = (PAGE.lines())
        .filter_map(|line| line.strip_prefix("GRANT ")?.split_once(&format!(" TO {user};")))
        .map(|(grant, _)| grant.replace("app.", &format!("{database}.")))
        .collect();
    assert!(!grants.is_empty(), "docs/security.md grants {user} nothing");
    grants
}

#[test]
fn the_documented_grants_suffice_for_every_step_and_its_repair() {
    let name = |step: Step, route: &str| format!("least_{step:?}_{route}").to_lowercase();
    let mut clickhouse = ClickHouse::builder().config_xml(
        "<access_control_improvements>
           <table_engines_require_grant>true</table_engines_require_grant>
           <select_from_system_db_requires_grant>true</select_from_system_db_requires_grant>
         </access_control_improvements>",
    );
    for step in Step::ALL {
        for route in crate::support::ROUTES {
            let grants = documented("loader", &name(step, route));
            let grants: Vec<_> = grants.iter().map(String::as_str).collect();
            clickhouse = clickhouse.user(&name(step, route), "", &grants);
        }
    }
    let (mysql, clickhouse) = (&Sandbox::shared().mysql, clickhouse.start());
    on_both_routes(|route| {
        for step in Step::ALL {
            let name = name(step, route);
            let orders = Orders::for_step(Pair::named(mysql, &clickhouse, &name), step);
            mysql.execute(&format!("CREATE USER {name}"));
            for grant in documented("reader", &name) {
                mysql.execute(&format!("GRANT {grant} TO {name}"));
            }
            let gate = Gate::start(clickhouse.port());
            let cli = (orders.cli(route))
                .env(MYSQL_URL, format!("mysql://{name}@{}/{name}", mysql.address()))
                .env(CLICKHOUSE_URL, format!("http://{name}@127.0.0.1:{}/{name}", gate.port()));
            orders.refreshes(step.scope(), || {
                gate.stop(Moment::Before, step.statement());
                drop(gate.caught(cli.spawn(step.command())));
                gate.cut();
                cli.run(&format!("{} --checksum", step.command())).ok().never_says("note:");
            });
            orders.mysql("CREATE TABLE fresh (id INT PRIMARY KEY); INSERT INTO fresh VALUES (1)");
            for line in ["copy --table fresh --create", "verify --table fresh", "diff --table fresh"] {
                cli.run(line).ok();
            }
        }
    });
}

#[test]
fn the_grants_of_0_1_0_publish_in_place_and_doctor_prints_what_a_swap_needs() {
    let of_a_swap = ["parts", "detached_parts", "merge_tree_settings", "merges"]
        .map(|table| format!("SELECT ON system.{table}"));
    let all = documented("loader", "app");
    let earlier: Vec<&str> =
        all.iter().filter(|grant| !of_a_swap.contains(grant)).map(String::as_str).collect();
    let in_work = documented("loader", "work");
    let mut narrow: Vec<&str> = in_work.iter().map(String::as_str).collect();
    narrow.push("SELECT, INSERT, ALTER DELETE ON app.orders");
    let clickhouse = ClickHouse::builder().user("earlier", "", &earlier).user("narrow", "", &narrow).start();
    clickhouse.query("CREATE DATABASE work");
    let orders = Orders::for_step(Pair::named(&Sandbox::shared().mysql, &clickhouse, "app"), Step::Swap);
    let cli =
        |user: &str| Cli::new(&orders).env(CLICKHOUSE_URL, orders.clickhouse_url().replace("default@", user));
    for (cli, lacking) in [
        (cli("earlier@"), "GRANT SELECT ON system.parts TO earlier;"),
        (
            cli("narrow@").config("[clickhouse]\nwork_database = 'work'"),
            "GRANT CREATE TABLE, DROP TABLE ON app.orders TO narrow;",
        ),
    ] {
        cli.run("doctor --table orders --tenant 1").ok().says(lacking);
        for command in ["copy", "sync"] {
            orders.change_source();
            orders.refreshes(Step::Swap.scope(), || {
                cli.run(&format!("{command} --table orders --tenant 1"))
                    .ok()
                    .says("in place, because the ClickHouse user lacks");
            });
        }
    }
    orders.refreshes(Step::Exchange.scope(), || {
        cli("earlier@").run(Step::Exchange.command()).ok();
    });
}
