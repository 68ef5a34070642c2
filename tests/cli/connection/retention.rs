//! A binlog that is purged between two rounds.

use clickferry_sandbox::Mysql;

use super::orders_on;
use crate::safety::orders::TENANT;
use crate::support::{Cli, wait_until};

#[test]
fn with_the_file_names_of_rds_the_full_copy_names_its_setting() {
    const SYNC: &str = "sync --table orders --tenant 1";
    let orders = orders_on(&Mysql::builder().version("mariadb").arg("--log-bin=mysql-bin-changelog").start());
    let cli = Cli::new(&orders);
    cli.run(SYNC).ok();
    orders.change_source();
    orders.mysql("FLUSH BINARY LOGS");
    let newest = orders.mysql_value("SHOW MASTER STATUS");
    wait_until("the file is purged", || {
        orders.mysql(&format!("PURGE BINARY LOGS TO '{newest}'"));
        orders.mysql_rows("SHOW BINARY LOGS").len() == 1
    });
    orders.refreshes(TENANT, || {
        cli.run(SYNC).ok().says("full copy").says("'binlog retention hours'");
    });
}
