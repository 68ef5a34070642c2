//! The grants that a copy needs in ClickHouse. docs/security.md lists the same.

use super::{Check, Level};
use crate::plan::copy::CopyPlan;
use crate::problem::server_code;
use crate::publish::{Way, in_place, whole_table};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName};
use crate::source::mysql::endpoint::MysqlEndpoint;
use crate::target::connection::{ACCESS_DENIED, Connection};

const NAME: &str = "grants";
const SWAP: &str = "a swap needs; without one, readers can see old and new rows together";
const ON_WORKING_TABLES: [&str; 5] = ["SELECT", "INSERT", "ALTER DELETE", "CREATE TABLE", "DROP TABLE"];

const SYSTEM_TABLES: [(&str, Level, &str); 8] = [
    ("processes", Level::Failed, "keeps two runs apart"),
    ("mutations", Level::Failed, "shows when a delete has ended"),
    ("disks", Level::Warning, "shows whether staging fits"),
    ("row_policies", Level::Warning, "shows whether staging would escape a row policy"),
    ("parts", Level::Warning, SWAP),
    ("detached_parts", Level::Warning, SWAP),
    ("merge_tree_settings", Level::Warning, SWAP),
    ("merges", Level::Warning, "tells stopped merges from a long one"),
];

fn lacking<'a>(clickhouse: &Connection, privileges: &[&'a str], object: &str) -> Option<Vec<&'a str>> {
    if clickhouse.holds(&privileges.join(", "), object)? {
        return Some(Vec::new());
    }
    Some(privileges.iter().copied().filter(|one| clickhouse.holds(one, object) == Some(false)).collect())
}

pub fn is_denied(clickhouse: &Connection, sql: &str) -> bool {
    clickhouse.rows(sql).is_err_and(|error| server_code(&error) == Some(ACCESS_DENIED))
}

/// A plain name reads better without its quotes.
fn name(name: &str) -> String {
    let is_plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_plain { name.into() } else { quote::name(name) }
}

pub fn grant(clickhouse: &Connection, privileges: &str, object: &str) -> String {
    format!("GRANT {privileges} ON {object} TO {};", name(&clickhouse.endpoint.user))
}

/// What every copy needs. Without `plans` for certain tables, the whole database stands for them.
pub fn of_server(clickhouse: &Connection, work_database: &str, plans: bool) -> Vec<Check> {
    let missing = |level, what: String, privileges: &str, object: &str| {
        Check::new(NAME, level, format!("no {what}")).fix(grant(clickhouse, privileges, object))
    };
    let (all, everything) = (ON_WORKING_TABLES.join(", "), |database: &str| format!("{}.*", name(database)));
    let absent = |role: &str| TableName::new(work_database, format!("{OWN_PREFIX}absent_{role}")).sql();
    let (mut checks, object) = (Vec::new(), everything(work_database));
    let asked = lacking(clickhouse, &ON_WORKING_TABLES, &absent("a"));
    // A rename takes all but ALTER DELETE, and is checked before the table is looked for.
    let lacks = asked.as_ref().map(|lacks| lacks.join(", ")).unwrap_or_else(|| {
        let denied = is_denied(clickhouse, &format!("RENAME TABLE {} TO {}", absent("a"), absent("b")));
        if denied { format!("full set of {all}") } else { String::new() }
    });
    if !lacks.is_empty() {
        checks.push(missing(
            Level::Failed,
            format!("{lacks} for staging tables in {work_database}"),
            &all,
            &object,
        ));
    }
    let database = &clickhouse.endpoint.database;
    if !plans && (lacks.is_empty() || database != work_database) {
        let object = everything(database);
        let lacks = lacking(clickhouse, &ON_WORKING_TABLES, &object).filter(|lacks| !lacks.is_empty());
        checks.extend(lacks.map(|lacks| {
            let what = format!("{} on all of {database}; --table checks single tables", lacks.join(", "));
            missing(Level::Warning, what, &all, &object)
        }));
    }
    if clickhouse.holds("TABLE ENGINE", "MergeTree") == Some(false) {
        checks.push(missing(
            Level::Failed,
            "right to create MergeTree tables".into(),
            "TABLE ENGINE",
            "MergeTree",
        ));
    }
    for (table, level, purpose) in SYSTEM_TABLES {
        let table = format!("system.{table}");
        if is_denied(clickhouse, &format!("SELECT * FROM {table} LIMIT 0")) {
            let (privilege, object) = match table.as_str() {
                "system.row_policies" => ("SHOW ROW POLICIES", "*.*"),
                table => ("SELECT", table),
            };
            checks.push(missing(level, format!("access to {table}, which {purpose}"), privilege, object));
        }
    }
    if asked.is_none() && lacks.is_empty() {
        let detail =
            "this version has no CHECK GRANT, so ALTER DELETE and grants on single tables were not checked";
        checks.push(Check::new(NAME, Level::Warning, detail).fix(grant(
            clickhouse,
            &all,
            &everything(database),
        )));
    }
    if checks.is_empty() {
        checks.push(Check::ok(
            NAME,
            format!("{} has all that staging and the lock need", clickhouse.endpoint.user),
        ));
    }
    checks
}

/// What publishing into the target needs.
pub fn of_plan(clickhouse: &Connection, plan: &CopyPlan) -> Option<Check> {
    let target = &plan.table.target;
    let creates = (plan.table.creates && !plan.way.replaces_table()).then_some("CREATE TABLE");
    let privileges = &plan.way.grants().iter().copied().chain(creates).collect::<Vec<_>>();
    let object = format!("{}.{}", name(&target.name.database), name(&target.name.table));
    let lacks = lacking(clickhouse, privileges, &object)?.join(", ");
    let mut fixes: Vec<String> =
        (!lacks.is_empty()).then(|| grant(clickhouse, &lacks, &object)).into_iter().collect();
    let engine = &target.engine.name;
    let creates_engine = engine != "MergeTree" && (plan.way.replaces_table() || plan.table.creates);
    if creates_engine && clickhouse.holds("TABLE ENGINE", engine) == Some(false) {
        fixes.push(grant(clickhouse, "TABLE ENGINE", engine));
    }
    let check = Check::new(NAME, Level::Failed, format!("it cannot be published into {}", target.name));
    (!fixes.is_empty()).then_some(Check { fixes, ..check })
}

/// Without these on the target, a tenant is published in place.
pub fn for_a_swap(clickhouse: &Connection, plan: &CopyPlan) -> Option<Check> {
    let target = &plan.table.target.name;
    let object = format!("{}.{}", name(&target.database), name(&target.table));
    let lacks = lacking(clickhouse, &whole_table::GRANTS, &object)
        .filter(|lacks| plan.way == Way::Swap && !lacks.is_empty())?;
    let detail = format!("without a swap, {}", in_place::MEANWHILE);
    Some(Check::new(NAME, Level::Warning, detail).fix(grant(clickhouse, &lacks.join(", "), &object)))
}

/// The grants that ClickHouse lacks, or may lack, to read MySQL.
pub fn for_mysql(clickhouse: &Connection, endpoint: &MysqlEndpoint) -> Vec<String> {
    let has_read = clickhouse.holds("READ", "MYSQL").is_some();
    let mut needed = vec![if has_read { ("READ", "MYSQL".to_owned()) } else { ("MYSQL", "*.*".to_owned()) }];
    if !clickhouse.server.has_mysql_query() {
        needed.extend([("CREATE ARBITRARY TEMPORARY TABLE", "*.*".into()), ("TABLE ENGINE", "MySQL".into())]);
    }
    needed.extend(endpoint.named_collection.iter().map(|collection| ("NAMED COLLECTION", name(collection))));
    needed.retain(|(privilege, object)| clickhouse.holds(privilege, object) != Some(true));
    needed.iter().map(|(privilege, object)| grant(clickhouse, privilege, object)).collect()
}
