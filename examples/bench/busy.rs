//! A copy of a table that is being written to.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use clickferry_sandbox::{READER, READER_PASSWORD};
use mysql::prelude::Queryable;

use crate::Bench;
use crate::contenders::{self, BY_HAND, loader};
use crate::measure::{Sample, measure, measure_command, race};
use crate::report::{Goal, Table};
use crate::shapes::{CONTACTS, LARGE_TENANT, Scope};

const WRITES_PER_SECOND: u32 = 200;
const SELECT_ONLY: &str = "select_only";
/// For each route: quiet, busy, and busy for a user who may not read the binlog.
const NAMES: [[&str; 4]; 2] = [
    ["server", "server route, quiet", "server route", "server route, only SELECT"],
    ["stream", "stream route, quiet", "stream route", "stream route, only SELECT"],
];

fn while_writing(scope: &Scope, work: impl FnOnce() -> Result<Sample>) -> Result<Sample> {
    let (mut session, is_done) =
        (scope.bench.servers.mysql.connect(Some(scope.shape.name)), &AtomicBool::new(false));
    let last: u64 = session.query_first("SELECT MAX(id) FROM contacts")?.unwrap_or(1);
    let mut write = move || {
        let id = fastrand::u64(1..=last);
        session.query_drop(format!(
            "UPDATE contacts SET score = -IFNULL(score, 1), updated_at = updated_at WHERE id = {id}"
        ))
    };
    (0..10).try_for_each(|_| write())?;
    std::thread::scope(|threads| {
        let writer = threads.spawn(move || {
            let started = Instant::now();
            (1..).take_while(|_| !is_done.load(Ordering::Relaxed)).try_for_each(|n| {
                std::thread::sleep(
                    (Duration::from_secs(1) * n / WRITES_PER_SECOND).saturating_sub(started.elapsed()),
                );
                write()
            })
        });
        let sample = work();
        is_done.store(true, Ordering::Relaxed);
        writer.join().expect("the writer panicked")?;
        sample
    })
}

pub fn contacts(bench: &Bench) -> Result<Table> {
    let scope = &Scope::seed(bench, CONTACTS, Some(LARGE_TENANT))?;
    let (mysql, rows) = (&bench.servers.mysql, crate::scenarios::warm(scope)?);
    mysql.execute(&format!(
        "CREATE USER IF NOT EXISTS {SELECT_ONLY} IDENTIFIED BY '{READER_PASSWORD}'; GRANT SELECT ON *.* TO {SELECT_ONLY}"
    ));
    let copy = move |route: &str, user: &str| {
        let mut command = contenders::command(scope, &["copy", "--route", route]);
        command.env("CLICKFERRY_MYSQL_URL", mysql.url(scope.shape.name).replacen(READER, user, 1));
        measure_command(bench, command)
    };
    let by_hand = || while_writing(scope, || measure(bench, || contenders::insert_by_hand(scope)));
    let (mut field, mut goals) = (vec![loader(BY_HAND, scope, rows, by_hand)], Vec::new());
    for [route, quiet, busy, blind] in NAMES {
        let rested = move || {
            std::thread::sleep(Duration::from_secs(2));
            copy(route, READER)
        };
        field.extend([
            loader(quiet, scope, rows, rested),
            loader(busy, scope, rows, move || while_writing(scope, || copy(route, READER))),
            loader(blind, scope, rows, move || while_writing(scope, || copy(route, SELECT_ONLY))),
        ]);
        goals.extend([Goal::AtMostTimes(busy, 1.2, quiet), Goal::Faster(blind, 1.0, BY_HAND)]);
    }
    let title = format!("The large tenant under {WRITES_PER_SECOND} writes a second");
    Ok(Table::new(title, race(bench, field, || Ok(()))?).of_rows(rows).against(BY_HAND).with_goals(goals))
}
