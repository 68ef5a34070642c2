//! Members of Group Replication and of Galera as the source.

use clickferry_sandbox::{Mysql, Port, galera_provider};
use mysql::prelude::Queryable;

use super::{copies, orders_on};
use crate::safety::orders::{COPY_TENANT, TENANT};
use crate::support::{CLOSED_PORT, Cli, MYSQL_URL, wait_until};

/// The members talk over their ordinary ports. The first one founds the group.
fn join(member: &Mysql, first: &Mysql) {
    member.execute(&format!(
        "SET GLOBAL group_replication_group_name = '7c1d5a52-3f0b-4c59-9a57-0d6f1e2b8c44',
           GLOBAL group_replication_communication_stack = 'MYSQL',
           GLOBAL group_replication_local_address = '{}', GLOBAL group_replication_group_seeds = '{}',
           GLOBAL group_replication_bootstrap_group = {};
         START GROUP_REPLICATION USER = 'root'",
        member.address(),
        first.address(),
        member.port() == first.port()
    ));
    let state = "SELECT MEMBER_STATE FROM performance_schema.replication_group_members WHERE MEMBER_ID = @@server_uuid";
    wait_until("the member is online", || member.value(state) == "ONLINE");
}

#[test]
fn a_member_of_a_group_that_is_healthy_lagging_or_out() {
    let [primary, secondary] = [(); 2].map(|()| {
        let options = "--gtid-mode=ON --enforce-gtid-consistency --plugin-load-add=group_replication.so --report-host=127.0.0.1";
        options.split(' ').fold(Mysql::builder().version("8.4"), |mysql, option| mysql.arg(option)).start()
    });
    join(&primary, &primary);
    join(&secondary, &primary);
    let orders = orders_on(&primary);
    let await_secondary = || {
        let done = primary.value("SELECT @@gtid_executed");
        secondary.execute(&format!("DO WAIT_FOR_EXECUTED_GTID_SET('{done}')"));
    };
    let direct = Cli::new(&orders).env(MYSQL_URL, orders.mysql_url_at(secondary.port()));
    let one_tunnel = (Cli::new(&orders).env(MYSQL_URL, orders.mysql_url_at(CLOSED_PORT)))
        .flag(format!("--mysql-from-clickhouse={}", secondary.address()));
    let limited = format!("{COPY_TENANT} --max-lag 1s");
    orders.mysql("CREATE TABLE other (id INT PRIMARY KEY)");

    // A lock on the secondary holds its applier up, with a transaction that is said to be old.
    for (id, cli) in [&one_tunnel, &direct].into_iter().enumerate() {
        orders.change_source();
        await_secondary();
        let mut session = secondary.connect(Some(orders.name()));
        session.query_drop("LOCK TABLES other READ").unwrap();
        orders.mysql(&format!(
            "SET original_commit_timestamp = (UNIX_TIMESTAMP() - 100) * 1000000; INSERT INTO other VALUES ({id})"
        ));
        let held = "SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE STATE LIKE '%metadata lock'";
        wait_until("the applier is held", || secondary.value(held) != "0");
        orders.refreshes(TENANT, || {
            let mut run = cli.spawn(&limited);
            wait_until("the copy pauses", || run.stderr().contains("pausing") || run.has_ended());
            drop(session);
            run.wait().ok().says("pausing: the replica's lag");
        });
    }

    orders.mysql(&format!("REVOKE SELECT ON *.* FROM reader; GRANT SELECT ON {}.* TO reader", orders.name()));
    await_secondary();
    let grant = direct.run(&limited).hinted("user ", ", or");
    orders.mysql(&format!("GRANT {grant} TO reader"));
    await_secondary();
    direct.run(&limited).ok();

    secondary.execute("STOP GROUP_REPLICATION");
    orders.change_source();
    orders.keeps(|| {
        for cli in [&direct, &one_tunnel] {
            cli.run(COPY_TENANT).refused().says("--allow-stale");
        }
    });
}

#[test]
fn a_node_of_galera_has_no_lag_in_seconds_and_may_be_cut_off() {
    let port = Port::reserve();
    let mysql = (Mysql::builder().version("mariadb"))
        .arg(format!("--wsrep-provider={}", galera_provider().display()))
        .arg(format!(
            "--wsrep-provider-options=gmcast.listen_addr=tcp://127.0.0.1:{};gcache.size=4M",
            port.number
        ))
        .arg("--wsrep-on")
        .arg("--wsrep-cluster-address=gcomm://")
        .arg("--wsrep-node-address=127.0.0.1")
        .arg("--wsrep-dirty-reads")
        .start();
    let orders = orders_on(&mysql);
    mysql.execute("GRANT REPLICA MONITOR ON *.* TO reader");
    let cli = Cli::new(&orders);
    copies(&orders, &cli);
    // The other nodes' writes would be missing from this one's binlog.
    cli.run("doctor").says("log_slave_updates");

    orders.change_source();
    orders.keeps(|| {
        cli.run(&format!("{COPY_TENANT} --max-lag 5s")).refused().says("Galera");
        mysql.execute("SET GLOBAL wsrep_cluster_address = ''");
        cli.run(COPY_TENANT).refused().says("--allow-stale");
    });
}
