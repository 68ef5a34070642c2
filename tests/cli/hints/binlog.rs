//! `doctor`'s fixes for a binlog that `sync` cannot follow.

use clickferry_sandbox::{Mysql, Pair, READER, Sandbox};
use tempfile::TempDir;

use super::{fixes, phrase};
use crate::safety::orders::{Orders, SHARED_PARTS, TENANT};
use crate::support::{Cli, MYSQL_URL};

/// Whether a second round brings a change over without a full copy. Either way it must be exact.
fn follows(orders: &Orders, source: &Mysql, replica: &Mysql, flags: &str) -> bool {
    let cli = Cli::new(orders).env(MYSQL_URL, orders.mysql_url_at(replica.port()));
    let sync = format!("sync --table orders --tenant 1 {flags}");
    cli.run(&sync).ok();
    orders.mysql("UPDATE orders SET version = version + 1 WHERE id = 3");
    replica.catch_up_with(source);
    let mut by_keys = false;
    orders.refreshes(TENANT, || by_keys = !cli.run(&sync).ok().mentions("full copy"));
    by_keys
}

/// One replica has every fault, and loses them one by one.
#[test]
fn each_fix_removes_its_obstacle_and_the_last_lets_sync_follow() {
    let builder = || Mysql::builder().version("8.4");
    let (source, folder) = (builder().start(), TempDir::new().unwrap());
    let orders = Orders::with_target(Pair::new(&source, &Sandbox::shared().clickhouse), SHARED_PARTS);
    let faults: [(&str, &[&str]); 3] = [
        ("turn on log_bin", &["--skip-log-bin"]),
        ("remove binlog-do-db and binlog-ignore-db", &["--binlog-do-db=one", "--binlog-ignore-db=other"]),
        ("turn on log_replica_updates", &["--log-replica-updates=OFF"]),
    ];
    let with = |faults: &[(&str, &[&str])]| {
        let options = faults.iter().flat_map(|(_, options)| *options);
        options.fold(builder().data_folder(folder.path().join("data")), |mysql, option| mysql.arg(*option))
    };
    let fixes_of = |replica: &Mysql| {
        fixes(&Cli::new(&orders).env(MYSQL_URL, orders.mysql_url_at(replica.port())), "", "binlog").concat()
    };

    let mut replica = with(&faults).start_replica_of(&source);
    for (index, (words, _)) in faults.iter().enumerate() {
        let fix = fixes_of(&replica);
        assert!(fix.starts_with(words), "expected {words:?} in: {fix}");
        assert!(follows(&orders, &source, &replica, &format!("{} version", phrase(&fix, "--"))), "{fix}");
        drop(replica);
        replica = with(&faults[index + 1..]).start();
    }
    assert_eq!(fixes_of(&replica), "");
    assert!(follows(&orders, &source, &replica, ""));

    replica.execute(&format!("REVOKE REPLICATION CLIENT, REPLICATION SLAVE ON *.* FROM {READER}"));
    assert!(!follows(&orders, &source, &replica, ""));
    replica.execute(phrase(&fixes_of(&replica), "GRANT"));
    assert!(follows(&orders, &source, &replica, ""));
}
