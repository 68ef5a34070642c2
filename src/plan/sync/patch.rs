//! Replacing the rows of some keys. Doing it twice leaves the same rows as doing it once.

use super::keys::{Identity, sorts_by};
use crate::plan::cast::Servers;
use crate::plan::cast::wire::Transport;
use crate::plan::copy::{CopyPlan, Reading, Statement};
use crate::plan::insert::Load;
use crate::plan::options::Route;
use crate::plan::route::Choice;
use crate::plan::work_tables::{STAGING, attach_commands, drop_tables};
use crate::publish::{Publication, Step, waking_comment};
use crate::schema::clickhouse::table::{
    ClickhouseServer, DELETED_COLUMN, TableName, TargetTable, VERSION_COLUMN,
};
use crate::schema::clickhouse::{quote, syntax};
use crate::schema::mysql::table::Index;
use crate::source::mysql::binlog::Gap;
use crate::source::mysql::changed::{self, RowKey};

/// A replicated table keeps each delete in Keeper, whose nodes hold a megabyte.
const LONGEST_REPLICATED_DELETE: usize = 700_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// Higher versions, and tombstones for the rows that are gone.
    Versions,
    /// A lightweight DELETE, then the new rows.
    Lightweight,
    /// The step by which a copy publishes a tenant.
    AsCopy,
}

#[derive(Debug, Clone)]
pub struct Patch {
    /// The scope's plan, with a range for each batch of keys.
    pub plan: CopyPlan,
    /// The rows to replace, as a ClickHouse condition.
    pub rows: String,
    pub method: Method,
    /// The keys that are read again.
    pub read: u64,
    /// The keys that are known to have changed, gone ones included.
    pub changed: u64,
    /// Whether some of them are known to have old rows.
    pub replaces: bool,
    /// Tombstones get this, and rows the next.
    version: u64,
}

/// What a patch depends on, beside the plan and the keys.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub servers: Servers<'a>,
    pub may_stream: bool,
    pub now: u64,
}

impl Patch {
    /// `in_target` finds the target's rows of `keys`, and of any others that are gone.
    pub fn new(
        plan: &CopyPlan,
        identity: &Identity,
        keys: &[RowKey],
        in_target: &str,
        setting: Setting,
    ) -> Result<Self, Gap> {
        let (table, target, mut route) = (&plan.table, &plan.table.target, plan.route.clone());
        let ranges = changed::batches(&identity.sources(), keys, setting.servers.mysql)
            .ok_or("a changed row has a key that no literal stands for, such as a zero date")?;
        if route.transport == Transport::Mounted && ranges.iter().any(|range| range.clickhouse().is_none()) {
            let why = format!(
                "ClickHouse {} cannot pass these keys on to MySQL",
                setting.servers.clickhouse.version
            );
            if !setting.may_stream {
                return Err(why);
            }
            route = Choice { route: Route::Stream, transport: Transport::Binary, why };
        }
        if target.storage().is_replicated() && in_target.len() > LONGEST_REPLICATED_DELETE {
            return Err("too many rows changed for one delete on a replicated table".into());
        }
        let version = (plan.facts.highest_version + 1).max(setting.now);
        let hint = table.source().key().map(Index::hint);
        let step = if plan.step == Step::DeleteInsert { Step::DeleteInsert } else { Step::DeleteAttach };
        let method = match step {
            _ if takes_tombstones(plan) => Method::Versions,
            Step::DeleteAttach if deletes_lightly(target, setting.servers.clickhouse) => Method::Lightweight,
            _ => Method::AsCopy,
        };
        Ok(Self {
            plan: CopyPlan {
                reading: Reading { hint: hint.unwrap_or_default(), ranges, ..plan.reading.clone() },
                load: Load::new(table, route.transport, version + 1, setting.servers.mysql),
                route,
                step,
                ..plan.clone()
            },
            rows: format!("{} AND {in_target}", plan.scope.target),
            method,
            read: keys.len() as u64,
            changed: keys.len() as u64,
            replaces: false,
            version,
        })
    }

    /// Each try has a table of its own: a failed statement may live on.
    pub fn staging(&self, attempt: usize) -> TableName {
        self.plan.working(&format!("{STAGING}keys{attempt}"))
    }

    pub fn publication<'a>(
        &'a self,
        staging: &'a TableName,
        rows: u64,
        partitions: &'a [String],
    ) -> Publication<'a> {
        let plan = &self.plan;
        Publication {
            step: plan.step,
            target: &plan.table.target,
            stem: &plan.stem,
            staging,
            scope: &self.rows,
            rows,
            partitions,
        }
    }

    /// Adds a tombstone for each old row that no new row will merge with. It is made from the old
    /// row, so it also reaches one whose sort key or partition has changed.
    pub fn add_tombstones(&self, staging: &TableName) -> String {
        let target = &self.plan.table.target;
        let values = target.carried().map(|column| match column.name.as_str() {
            VERSION_COLUMN => format!("CAST({}, {})", self.version, quote::text(&column.kind.text)),
            DELETED_COLUMN => "1".into(),
            name => quote::name(name),
        });
        // As text, since IN matches no NULL.
        let key = format!("toString(tuple({}))", target.engine.folding_key().join(", "));
        let gone =
            target.live(&format!("{} AND {key} NOT IN (SELECT {key} FROM {})", self.rows, staging.sql()));
        target.carry(staging, &values.collect::<Vec<_>>().join(", "), &gone)
    }

    /// The dry run's statements.
    pub fn script(&self, server: &ClickhouseServer, shard_by_shard: bool) -> Vec<Statement> {
        let (plan, staging) = (&self.plan, self.staging(0));
        let mut script =
            Statement::list("Make a staging table.", "clickhouse", plan.create_piece(&staging, ""));
        script.extend((0..plan.reading.ranges.len()).flat_map(|batch| plan.load_script(batch, &staging)));
        let partitions = ["<each partition id in staging>".to_owned()];
        let publication = self.publication(&staging, self.read, &partitions);
        let (comment, statements) = match (self.method, plan.step) {
            (Method::Versions, _) => (
                "Add the new versions, with tombstones",
                vec![self.add_tombstones(&staging), add(&publication, server)],
            ),
            (Method::Lightweight, _) => (
                "Delete the old rows and add the new; readers miss these rows meanwhile",
                vec![delete_lightly(&publication), add(&publication, server)],
            ),
            (Method::AsCopy, Step::DeleteAttach) => {
                (plan.step.meanwhile(), vec![publication.delete_and_attach(server)])
            }
            (Method::AsCopy, _) => (
                plan.step.meanwhile(),
                vec![
                    publication.delete(shard_by_shard.then_some("<a query of this run>")),
                    publication.insert(),
                ],
            ),
        };
        let waking =
            if self.method == Method::Versions { String::new() } else { waking_comment(publication.target) };
        script.extend(Statement::list(&format!("{comment}.{waking}"), "clickhouse", statements));
        script.extend(Statement::list(
            "Count both sides, save the position, and clear up.",
            "clickhouse",
            vec![drop_tables([&staging])],
        ));
        script
    }
}

/// Older servers fail on a lightweight delete if a column is computed from an EPHEMERAL one.
fn deletes_lightly(target: &TargetTable, server: &ClickhouseServer) -> bool {
    !syntax::words(&target.definition).contains(&"PROJECTION")
        && (server.at_least(26, 7) || !target.has_ephemeral())
}

/// A tombstone must merge with its row, and with no other tenant's or shard's.
fn takes_tombstones(plan: &CopyPlan) -> bool {
    let (table, target) = (&plan.table, &plan.table.target);
    target.engine.replaces()
        && target
            .engine
            .local()
            .arguments
            .first()
            .is_some_and(|version| syntax::unquote(version) == VERSION_COLUMN)
        && table.version_column().is_some()
        && target.column(DELETED_COLUMN).is_some_and(|column| column.is_stored())
        && table.columns.iter().all(|column| column.target.name != DELETED_COLUMN)
        && plan.scope.tenant.as_ref().is_none_or(|tenant| sorts_by(&target.engine, &tenant.target_column))
}

/// The guard keeps a delete that arrives late from touching the rows of a later try.
pub fn delete_lightly(publication: &Publication) -> String {
    format!(
        "DELETE FROM {} WHERE {} AND ({}) = 0",
        publication.target.name.sql(),
        publication.marked_scope(),
        publication.guard()
    )
}

/// Puts staging's rows beside the target's. An ATTACH breaks off the table's merges, and in every round
/// would let no long merge finish, so it is only for keeping the rows from views.
pub fn add(publication: &Publication, server: &ClickhouseServer) -> String {
    if publication.step == Step::DeleteInsert || publication.target.views.is_empty() {
        return publication.insert();
    }
    let commands = attach_commands(publication.staging, publication.partitions, server);
    format!("ALTER TABLE {} {}", publication.target.name.sql(), commands.join(", "))
}
