//! After a failover, `sync` finds its position again by GTIDs.

use clickferry_sandbox::{Mysql, Pair, Sandbox};

use super::{Accounts, TENANTS, Writer};
use crate::support::Cli;

fn fails_over(version: &str, options: &[&str]) {
    let builder =
        || options.iter().fold(Mysql::builder().version(version), |builder, option| builder.arg(*option));
    let primary = builder().start();
    let old = Accounts::on(Pair::new(&primary, &Sandbox::shared().clickhouse), 2000, "InnoDB");
    let [promoted, behind] = [(); 2].map(|()| builder().start_replica_of(&primary));
    let sync = |pair: &Pair| Cli::new(pair).run(&format!("sync {TENANTS}"));
    let write =
        |accounts: &Accounts| accounts.while_writing("", &Writer::ALL, || accounts.mysql("DO SLEEP(0.1)"));
    let promote = |replica: &Mysql| {
        replica.stop_replication();
        replica.execute(if version == "mariadb" { "RESET SLAVE ALL" } else { "RESET REPLICA ALL" });
        Accounts { pair: old.with_source(replica), rows: old.rows, seed: 1_000.into() }
    };
    // Its files and offsets are then nothing like the primary's.
    promoted.execute("FLUSH LOCAL BINARY LOGS; FLUSH LOCAL BINARY LOGS");
    let stale = promote(&behind);
    sync(&old).ok().says("full copy").says("GTIDs");
    write(&old);
    sync(&old).ok().says("by the binlog");
    write(&old);
    promoted.catch_up_with(&primary);
    primary.kill();

    let new = promote(&promoted);
    write(&new);
    Cli::new(&new).run("verify --checksum --table accounts --tenant 1").exits(1).says("all others match");
    for _ in 0..2 {
        sync(&new).ok().says("by the binlog").never_says("full copy");
        new.assert_mirrored();
        write(&new);
    }
    // The target has changes that this server never got.
    sync(&stale).ok().says("full copy, because the position is of another server");
    stale.assert_mirrored();
}

#[test]
fn a_promoted_mysql_replica_goes_on_with_a_round() {
    fails_over("8.4", &["--gtid-mode=ON", "--enforce-gtid-consistency=ON"]);
}

#[test]
fn so_does_one_of_mariadb() {
    fails_over("mariadb", &["--log-slave-updates"]);
}
