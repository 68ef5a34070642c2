//! Checksums of a source that is being written to.

use super::{Accounts, TENANTS, WAYS, Writer, select_only};
use crate::support::{Cli, database};

#[test]
fn checksums_pass_on_a_changing_source() {
    let accounts = Accounts::new();
    for (cli, command, how) in WAYS {
        let run = || cli(&accounts).run(&format!("{command} {TENANTS} --checksum"));
        let outcome = accounts.while_writing("", &Writer::ALL, run);
        accounts.assert_invariant(outcome.ok().says(how).never_says("reading again"));
    }
}

#[test]
fn verify_tells_changed_rows_from_wrong_ones() {
    const VERIFY: &str = "verify --table accounts --checksum";
    let accounts = Accounts::on(database(), 2000, "InnoDB");
    let cli = Cli::new(&accounts);
    cli.run("copy --table accounts --create").ok();
    accounts.mysql("UPDATE accounts SET balance = 0 WHERE code <= 30; DELETE FROM accounts WHERE code = 31");
    cli.run(VERIFY).exits(1).says("31 rows changed in MySQL since the copy, and all others match");

    accounts
        .clickhouse("ALTER TABLE accounts UPDATE balance = 7 WHERE code = 1500 SETTINGS mutations_sync = 1");
    cli.run(VERIFY)
        .exits(1)
        .says("these others are wrong:\n  id = 3000: differs in balance")
        .never_says("id = 2:");
    let report = &cli.run(&format!("{VERIFY} --tenant 1 --format json")).exits(1).json()["tables"][0];
    assert_eq!(
        (report["changed_since_copy"].as_u64(), report["has_wrong_rows"].as_bool()),
        (Some(15), Some(true))
    );

    for blind in [select_only(&accounts), Cli::one_tunnel(&accounts)] {
        blind.run(VERIFY).exits(1).says("cannot tell rows that have changed since the copy from wrong ones");
    }
    cli.run("copy --table accounts").ok();
    let outcome = accounts.while_writing("", &Writer::ALL, || cli.run(VERIFY));
    outcome.exits(1).says("and all others match");
}
