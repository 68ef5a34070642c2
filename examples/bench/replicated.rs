//! A small tenant's refresh in a Replicated table of all contacts, until both replicas have it.

use std::process::Command;

use anyhow::{Result, ensure};
use clickferry_sandbox::{ClickHouse, Cluster, READER, READER_PASSWORD};

use crate::Bench;
use crate::contenders::{BY_HAND, command};
use crate::measure::{Contender, Sample, measure, measure_command, race};
use crate::report::{Goal, Table};
use crate::shapes::{CONTACTS, SMALL_TENANT, Scope};

const COPY: &str = "`copy`";

pub fn small_tenant(bench: &Bench) -> Result<Table> {
    let (scope, cluster, table) =
        (Scope::seed(bench, CONTACTS, None)?, Cluster::start(1), format!("replicated.{}", CONTACTS.name));
    let (ours, other) = (&cluster.nodes[0], &cluster.nodes[1]);
    let number = |node: &ClickHouse, sql: &str| node.query(sql).parse::<f64>();
    let copy = |arguments: &[&str]| {
        let mut line = command(&scope, arguments);
        line.env("CLICKFERRY_CLICKHOUSE_URL", ours.url("replicated"));
        measure_command(bench, line)
    };
    ours.query("CREATE DATABASE replicated ON CLUSTER one");
    ours.query(
        &include_str!("sql/contacts.clickhouse.sql")
            .replace("OR REPLACE TABLE {table}", &format!("TABLE {table} ON CLUSTER one"))
            .replace("= MergeTree", "= ReplicatedMergeTree"),
    );
    copy(&["copy"])?;
    let sums = format!("SELECT count(), sum(cityHash64(id, email, stage)) FROM {table}");
    let expected = ours.query(&sums);
    let fetched =
        || number(other, "SELECT sum(value) FROM system.events WHERE event = 'ReadWriteBufferFromHTTPBytes'");
    let table_bytes = number(
        ours,
        &format!("SELECT total_bytes FROM system.tables WHERE database || '.' || name = '{table}'"),
    )?;
    other.query(&format!("SYSTEM SYNC REPLICA {table}"));
    ensure!(fetched()? > table_bytes / 2.0, "fetches do not show in the replica's counter");

    let by_hand = || {
        ours.query(&format!(
            "ALTER TABLE {table} DELETE WHERE org_id = '{SMALL_TENANT}' SETTINGS mutations_sync = 2"
        ));
        ours.query(&format!(
            "INSERT INTO {table} SETTINGS deduplicate_insert = 'disable' SELECT {} FROM mysql('{}', '{name}', '{name}', '{READER}', '{READER_PASSWORD}')
             WHERE org_id = {SMALL_TENANT}",
            CONTACTS.select_list,
            bench.servers.mysql.address(),
            name = CONTACTS.name
        ));
        other.query(&format!("SYSTEM SYNC REPLICA {table} LIGHTWEIGHT"));
        Ok(())
    };
    let most_fetched = std::cell::Cell::new(0.0_f64);
    let checked = |run: &dyn Fn() -> Result<Sample>| {
        ours.query(&format!("OPTIMIZE TABLE {table} FINAL SETTINGS alter_sync = 2"));
        // That merge has rewritten the table on both replicas, which is no contender's work.
        Command::new("sync").status()?;
        let sample = run()?;
        ensure!([ours, other].iter().all(|node| node.query(&sums) == expected), "a replica has other rows");
        Ok(sample)
    };
    let refresh = || {
        let before = fetched()?;
        let sample = copy(&["copy", &format!("--tenant={SMALL_TENANT}")])?;
        most_fetched.set(most_fetched.get().max(fetched()? - before));
        Ok(sample)
    };
    let field = vec![
        Contender::new(BY_HAND, || checked(&|| measure(bench, by_hand))),
        Contender::new(COPY, || checked(&refresh)),
    ];
    let outcomes = race(bench, field, || Ok(()))?;
    let share = number(ours, &format!("SELECT countIf(org_id = '{SMALL_TENANT}') / count() FROM {table}"))?;
    let goals = [
        Goal::Faster(COPY, 3.0, BY_HAND),
        Goal::Figure(
            "what the other replica fetched, as a multiple of the tenant's share of the table's bytes",
            most_fetched.get() / (share * table_bytes),
            3.0,
        ),
    ];
    Ok(Table::new("Refresh of a small tenant on two replicas, whose CPU time is not shown", outcomes)
        .against(BY_HAND)
        .with_goals(goals))
}
