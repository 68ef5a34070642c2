//! Plans, and what is printed of them, for a table that no server holds.
//! After a change, review the new text with `cargo insta review`, or accept it with `INSTA_UPDATE=always`.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use super::copy::outcome;
use super::dry_run::Script;
use crate::commands::copy::{Copied, Preview};
use crate::execute::publishing::Published;
use crate::plan::cast::Servers;
use crate::plan::cast::wire::Transport;
use crate::plan::copy::{CopyPlan, Share};
use crate::plan::hazards::Facts;
use crate::plan::loading::Reading;
use crate::plan::moment::{Method, Moment};
use crate::plan::options::{Allowed, Route, TableOptions};
use crate::plan::route::{self, Choice};
use crate::plan::scope::{Scope, Tenant};
use crate::plan::table::{Inspected, TablePlan};
use crate::publish::delete_insert::Reach;
use crate::publish::{Attempt, Publication, Way};
use crate::schema::clickhouse::table::{
    ClickhouseServer, Engine, Filling, TableName, TargetColumn, TargetTable,
};
use crate::schema::clickhouse::types::TargetType;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::table::{Dialect, Index, SourceColumn, SourceTable, System};
use crate::schema::mysql::types::SourceType;
use crate::source::{Access, SourcePlace};
use crate::target::replicas::{Replica, Replication, Writes};
use crate::target::state::{Footprint, Partition, TargetState};

const MONTHLY: &str = "MergeTree PARTITION BY toYYYYMM(day) ORDER BY id";
const UUID: &str = "11111111-2222-4333-8444-555555555555";
/// Each column's name, its type in MySQL, and its type in ClickHouse.
const COLUMNS: [[&str; 3]; 4] = [
    ["id", "bigint", "Int64"],
    ["org_id", "int", "String"],
    ["day", "date", "Date"],
    ["total", "decimal(10,2)", "Decimal(10, 2)"],
];
const DIALECT: Dialect = Dialect { is_utc: true, has_axis_order: true };

fn server() -> ClickhouseServer {
    ClickhouseServer {
        version: "26.7.1".into(),
        time_zone: "UTC".into(),
        wide_dates: false,
        drops_at_once: true,
        threads: 2,
        ..ClickhouseServer::default()
    }
}

fn source() -> SourceTable {
    let column = |[name, kind, _]: [&str; 3]| SourceColumn {
        name: name.into(),
        sql: quote::name(name),
        kind: SourceType::parse(kind, None),
        nullable: false,
        comment: String::new(),
        mask: None,
        declared: Default::default(),
        inherited: None,
    };
    SourceTable {
        database: "shop".into(),
        name: "orders".into(),
        is_view: false,
        system: System::Mysql,
        engine: "InnoDB".into(),
        comment: String::new(),
        estimated_rows: 1000,
        estimated_bytes: 100_000,
        columns: COLUMNS.map(column).into(),
        indexes: vec![Index {
            name: "PRIMARY".into(),
            unique: true,
            columns: vec!["id".into()],
            partial: false,
        }],
        lossy_indexes: Vec::new(),
    }
}

fn target(engine: &str) -> TargetTable {
    let column = |[name, _, kind]: [&str; 3]| TargetColumn {
        name: name.into(),
        kind: TargetType::parse(kind),
        filling: Filling::Plain,
        comment: String::new(),
    };
    TargetTable {
        name: TableName::new("analytics", "orders"),
        uuid: UUID.into(),
        engine: Engine::parse(engine),
        comment: String::new(),
        columns: COLUMNS.map(column).into(),
        definition: String::new(),
        total_rows: Some(3_000_000),
        total_bytes: 30_000_000,
        views: Vec::new(),
        shards: None,
    }
}

/// Into a table of this engine, or into one that is to be created.
fn plan(engine: Option<&str>, tenants: &[&str], route: Route) -> CopyPlan {
    let inspected = Inspected {
        source: source(),
        expressions: Vec::new(),
        options: TableOptions::default(),
        target_name: TableName::new("analytics", "orders"),
        existing: engine.map(target),
        replicas: None,
        namesakes: Vec::new(),
    };
    let (allowed, servers) =
        (Allowed { create: true, ..Allowed::default() }, Servers { source: DIALECT, clickhouse: &server() });
    let table = TablePlan::new(inspected, &allowed, &Default::default(), servers).unwrap();
    let scope = Scope::of(&table, tenants.iter().map(|value| Tenant::new(&table, value).unwrap()).collect());
    let share = |tenant| Share {
        scope: Scope::new(&table, tenant).unwrap(),
        facts: Facts { old_rows: engine.map_or(0, |_| 900), ..Facts::default() },
    };
    let transport = if route == Route::Server { Transport::Statement } else { Transport::Binary };
    let place = SourcePlace {
        server: "db:3306".into(),
        identity: String::new(),
        is_snapshot: false,
        is_direct: true,
        ignores_case: false,
        dialect: DIALECT,
        access: Access::Mysql(Default::default()),
    };
    CopyPlan {
        shares: tenants
            .iter()
            .copied()
            .map(Some)
            .chain(tenants.is_empty().then_some(None))
            .map(share)
            .collect(),
        way: Way::choose(&table, &scope, None).unwrap(),
        route: Choice { route, transport, why: "asked for".into() },
        place: Arc::new(place),
        reading: Reading { ranges: vec![Condition::everything()], ..Reading::default() },
        method: Method::Unchanged,
        attempt: 0,
        has_guessed_types: false,
        constants: Vec::new(),
        version: 1,
        job: Arc::default(),
        work_database: "analytics".into(),
        run: "0123456789ab".into(),
        table: Arc::new(table),
        scope,
    }
}

/// A table of three months that nobody else writes to. The scope's old rows are in two of them.
fn quiet() -> TargetState {
    let months = ["202401", "202402", "202403"].map(String::from);
    let partition =
        |id| Partition { id, rows: 1_000_000, has_masks: false, small_parts: 0, largest: (0, String::new()) };
    TargetState {
        target_uuid: UUID.into(),
        is_atomic: true,
        may_swap: true,
        footprint: Some(Footprint {
            uuid: UUID.into(),
            definition: "1".into(),
            block: 3,
            mutation: 0,
            unfinished: 0,
        }),
        affected: months[1..].into(),
        partitions: months.map(partition).into(),
        old_rows: 900,
        stored_rows: 2_000_000,
        ..TargetState::default()
    }
}

fn dry_run(plan: CopyPlan, state: TargetState) -> String {
    let (program, rows) = (plan.program(), vec![1000; plan.shares.len()]);
    let publication = program.publication().unwrap().clone();
    let attempt = Attempt {
        publication: Publication {
            rows: rows.iter().sum(),
            partitions: state.affected.clone(),
            ..publication
        },
        state,
        server: Arc::new(server()),
        number: 0,
        swap_failed: None,
        may_mask: true,
        is_deleted: false,
        may_share: true,
        reach: Reach::OnCluster,
        sign_of_life: "<this run holds its lock>".into(),
    };
    let statements = program.statements(Some(&attempt), &server());
    Script::of_copy(Preview { plan, rows, statements }).text()
}

#[test]
fn a_new_table() {
    insta::assert_snapshot!(dry_run(plan(None, &[], Route::Server), TargetState::default()));
}

#[test]
fn a_whole_table() {
    insta::assert_snapshot!(dry_run(plan(Some(MONTHLY), &[], Route::Stream), quiet()));
}

#[test]
fn two_tenants_by_swap() {
    insta::assert_snapshot!(dry_run(plan(Some(MONTHLY), &["42", "7"], Route::Server), quiet()));
}

#[test]
fn a_tenant_in_place() {
    let state = TargetState { may_swap: false, ..quiet() };
    insta::assert_snapshot!(dry_run(plan(Some(MONTHLY), &["42"], Route::Stream), state));
}

#[test]
fn a_tenant_that_is_a_partition() {
    let (engine, state) =
        ("MergeTree PARTITION BY org_id ORDER BY id", TargetState { affected: vec!["a1".into()], ..quiet() });
    insta::assert_snapshot!(dry_run(plan(Some(engine), &["42"], Route::Stream), state));
}

fn replicated(holds_only_ours: bool) -> String {
    let engine = "ReplicatedMergeTree('/tables/orders', '{replica}') PARTITION BY toYYYYMM(day) ORDER BY id";
    let replication = Replication {
        ours: Some(Replica::default()),
        writes: Some(Writes { digest: "7".into(), ..Writes::default() }),
        holds_only_ours,
        cluster: Some(("main".into(), false)),
    };
    dry_run(
        plan(Some(engine), &["42"], Route::Stream),
        TargetState { replication: Some(replication), ..quiet() },
    )
}

#[test]
fn a_replicated_table() {
    insta::assert_snapshot!(replicated(true));
}

#[test]
fn a_replicated_table_with_another_writer() {
    insta::assert_snapshot!(replicated(false));
}

#[test]
fn the_result_of_a_publish_in_place() {
    let why = Some("someone else is writing to the table".into());
    let copied = Copied {
        plan: plan(Some(MONTHLY), &["42", "7"], Route::Server),
        rows: vec![1200, 34],
        elapsed: Duration::from_millis(1500),
        moment: Some(Moment::new(Method::Statement, UNIX_EPOCH, None)),
        counted_apart: None,
        checksummed: None,
        published: Some(Published { way: Way::InPlace, in_place_because: why, uuid: UUID.into() }),
    };
    insta::assert_snapshot!(outcome(&copied).join("\n"));
}

#[test]
fn an_old_cloud_service_is_not_sent_to_mysql_through_a_temporary_table() {
    let (table, old) = (
        plan(Some(MONTHLY), &["42"], Route::Stream).table,
        ClickhouseServer { version: "25.8".into(), ..server() },
    );
    let route = |is_cloud| {
        let servers = Servers { source: DIALECT, clickhouse: &ClickhouseServer { is_cloud, ..old.clone() } };
        route::choose(&table, None, false, &route::Reach { server: Ok(Vec::new()), stream: Ok(()) }, servers)
            .unwrap()
            .route
    };
    assert_eq!([false, true].map(route), [Route::Server, Route::Stream]);
}
