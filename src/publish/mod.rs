//! How verified staging takes the place of the old rows. Each way has a file, and none does I/O.

pub mod delete_insert;
pub mod handover;
pub mod in_place;
pub mod partitions;
pub mod removal;
pub mod swap;
pub mod swap_partitions;
pub mod versions;
pub mod whole_table;

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use self::handover::Handover;
use crate::plan::options::Views;
use crate::plan::program::Statement;
use crate::plan::scope::Scope;
use crate::plan::table::TablePlan;
use crate::plan::work_tables::{STAGING, WorkTablePrefix, attach};
use crate::problem::Problem;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{ClickhouseServer, TableName, TargetTable};
use crate::target::mutations::MUTATION_MARK;
use crate::target::state::TargetState;

/// Joins two statements. They run one after the other if the request has one thread.
pub const JOINED: &str = "PARALLEL WITH";
pub const WRITTEN: &str = "someone else is writing to the table";
pub const FIRE_OR_DETACH: &str = "use --views fire, or detach the views meanwhile";

/// The ledger stores these names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Way {
    Rename,
    Exchange,
    ReplacePartition,
    Swap,
    /// The swap of a Replicated table.
    SwapPartitions,
    /// In place, where there is no old row.
    Attach,
    #[serde(rename = "delete-attach")]
    InPlace,
    DeleteInsert,
    Versions,
}

impl Way {
    /// The way for a copy. Where that is a swap, the target's state has the last word.
    /// Where each shard publishes its own rows, it is their way.
    pub fn choose(plan: &TablePlan, scope: &Scope, views: Option<Views>) -> Result<Self, Problem> {
        let (target, old) = (&plan.target, plan.inspected.existing.as_ref());
        let feeds_views = old.is_some_and(|old| !old.views.is_empty());
        let refuse = |cause: &str, hint: &str| Err(Problem::new(format!("{} {cause}", target.name), hint));
        let is_unsafe = |table: &&TargetTable| !table.engine.is_merge_tree() && table.shards.is_none();
        if let Some(other) = [Some(target), old].into_iter().flatten().find(is_unsafe) {
            return refuse(
                &format!("has the engine {}, whose rows cannot be replaced safely", other.engine.name),
                "copy into a MergeTree table, or a Distributed table over them; `target` in the config names another table",
            );
        }
        let recreated = old.filter(|_| plan.creates);
        if recreated.is_some() && scope.tenant().is_some() {
            return refuse(
                "would lose every other tenant to --recreate",
                "recreate it without --tenant, or use --add-columns",
            );
        }
        let alter_everywhere = |table: &TargetTable| {
            let places = match &table.shards {
                Some(shards) => format!("for {} on every shard, then for this table", shards.local.sql()),
                None => "on one replica of every shard".into(),
            };
            format!("`clickferry diff` prints each ALTER; run it {places}")
        };
        if let Some(old) = recreated.filter(|old| old.is_clustered() || target.is_clustered()) {
            return refuse(
                "lives on several servers, and --recreate swaps a table on one",
                &alter_everywhere(old),
            );
        }
        if target.shards.is_some() && !plan.added.is_empty() {
            return refuse(
                "is Distributed, and --add-columns would not reach its shards",
                &alter_everywhere(target),
            );
        }
        let stored = target.on_each_shard().unwrap_or(target);
        if feeds_views && views == Some(Views::Skip) && stored.shards.is_some() {
            return refuse(
                "lives on several servers, so rows reach it by INSERT, which always fires views",
                FIRE_OR_DETACH,
            );
        }
        if feeds_views && plan.creates && views != Some(Views::Skip) {
            return refuse(
                "feeds materialized views, which --recreate would leave as they are",
                "pass --views skip, then rebuild the views",
            );
        }
        Ok(match scope.tenant() {
            _ if stored.shards.is_some() || (feeds_views && views != Some(Views::Skip)) => Self::DeleteInsert,
            None if target.is_clustered() => Self::ReplacePartition,
            None if old.is_none() => Self::Rename,
            None => Self::Exchange,
            Some(tenant) if partitions::suits(stored, tenant) => Self::ReplacePartition,
            Some(_) => Self::for_any_rows(target),
        })
    }

    /// The swap that suits the table.
    pub fn for_any_rows(target: &TargetTable) -> Self {
        if target.on_each_shard().unwrap_or(target).engine.is_replicated() {
            Self::SwapPartitions
        } else {
            Self::Swap
        }
    }

    /// Whether it takes the old rows out of a clone of the target.
    pub fn clones(self) -> bool {
        matches!(self, Self::Swap | Self::SwapPartitions)
    }

    /// Whether staging itself becomes the target, and so has its exact definition.
    pub fn replaces_table(self) -> bool {
        matches!(self, Self::Rename | Self::Exchange)
    }

    /// Whether a run that dies in it can leave the scope neither old nor new.
    pub fn can_be_half_done(self) -> bool {
        matches!(
            self,
            Self::ReplacePartition | Self::SwapPartitions | Self::Attach | Self::InPlace | Self::DeleteInsert
        )
    }

    /// What a user cannot publish without, on a target that exists.
    pub fn grants(self) -> &'static [&'static str] {
        match self {
            Self::Rename => &["SELECT", "INSERT", "CREATE TABLE"],
            Self::Exchange => &whole_table::GRANTS,
            _ => &in_place::GRANTS,
        }
    }
}

/// All that publishing needs. A later run can rebuild it from the ledger, to repair.
#[derive(Debug, Clone)]
pub struct Publication {
    pub way: Way,
    pub target: TargetTable,
    pub prefix: WorkTablePrefix,
    pub staging: TableName,
    /// The rows to replace, as a condition.
    pub scope: String,
    /// What staging holds, once it is loaded.
    pub rows: u64,
    /// Sorted.
    pub partitions: Vec<String>,
    /// Creates the target, or adds its new columns.
    pub preparation: Vec<String>,
    /// Whether the target gets another definition, so that nothing of the old table is to be kept.
    pub recreates: bool,
    /// For [`Way::Versions`]: the version of tombstones, and whether rows must go in by INSERT.
    pub version: u64,
    pub inserts: bool,
}

impl Publication {
    pub fn new(way: Way, target: &TargetTable, prefix: WorkTablePrefix, scope: &str) -> Self {
        Self {
            way,
            target: target.clone(),
            staging: prefix.name(STAGING),
            prefix,
            scope: scope.into(),
            rows: 0,
            partitions: Vec::new(),
            preparation: Vec::new(),
            recreates: false,
            version: 0,
            inserts: false,
        }
    }

    /// Fails unless staging is there, and whole.
    pub fn guard(&self) -> String {
        let check = format!("throwIf(count() != {}, 'staging is not as it was verified')", self.rows);
        format!("SELECT {check} FROM {}", self.staging.sql())
    }

    /// A condition with marks by which `system.mutations` shows whose mutation it is, and of which try.
    pub fn marked(&self, condition: &str) -> String {
        let (scope, staging) = (self.prefix.label(MUTATION_MARK), quote::text(&self.staging.table));
        format!("{condition}\n    AND ignore('{scope}', {staging}) = 0")
    }

    /// A command that changes nothing, and fails if staging is gone or its structure is not the target's.
    fn structure_check(&self) -> Vec<String> {
        attach(&self.staging, &["none".into()])
    }

    /// Inserts staging's rows into the target.
    pub fn insert(&self) -> String {
        self.target.carry(&self.target.name, &self.target.carried_names(), &self.staging.sql())
    }
}

/// One try at publishing, with all that its statements depend on.
#[derive(Clone)]
pub struct Attempt {
    pub publication: Publication,
    pub state: TargetState,
    pub server: Arc<ClickhouseServer>,
    /// From 0. Each try has working tables of its own.
    pub number: usize,
    /// Why an earlier try gave the swap up.
    pub swap_failed: Option<String>,
    /// False once the server has denied a mask to this user.
    pub may_mask: bool,
    /// Whether no old row is left, so that any row in the scope is staging's.
    pub is_deleted: bool,
    /// False once a shadow on all replicas has failed.
    pub may_share: bool,
    /// How a delete reaches the shards of a Distributed table.
    pub reach: delete_insert::Reach,
    /// A query that fails once this run has gone.
    pub sign_of_life: String,
}

/// A step of publishing, with what it is for.
pub struct Task {
    pub purpose: String,
    pub action: Action,
}

pub enum Action {
    /// Lists of statements that leave the target's rows alone. The lists run side by side.
    Prepare(Vec<Vec<String>>),
    /// Statements that create a table on all nodes of a cluster.
    Share(Vec<String>),
    /// A mutation of one of our own tables, which is waited for.
    Edit(TableName, String),
    /// A query that gives 1 if the shadow holds what it should.
    Verify(String),
    /// Waits until merges have thinned out the target's parts.
    AwaitMerges,
    /// A mutation of the target that changes no row, and is given up if it does not run.
    Probe(String),
    /// Writes `publishing` to the ledger.
    Announce,
    /// Gives the swap up if the target has changed since it was observed.
    ConfirmUnwritten,
    /// The same for a Replicated table, by a query that gives 1 if it has not.
    ConfirmNoWrite(String),
    /// A statement that changes the target. It names a working table, so that it cannot act late.
    Change(String),
    /// From here on no old row is left.
    NoteDeleted,
    /// Waits for the mutation that the last change has queued.
    AwaitDelete,
    /// Deletes the scope wherever its rows are, and returns once a count shows that.
    DeleteEverywhere,
    /// Compares the scope's count with staging's.
    Count,
    /// A mutation that leaves the rows as readers see them. It is not waited for, and a refusal is only noted.
    Tidy(String),
    /// Drops the parts that a rewrite has left empty in a shadow. In the target they would take block numbers, and vanish.
    DropEmptyParts,
    /// Gives the other replicas a moment to have all of a shared shadow.
    AwaitShadows,
    /// Fails if a write was replaced along with the old rows of these partitions, by so many commands.
    CheckBlocks(Vec<String>, u64),
    /// Gives the other replicas a moment to show the new rows, and names those that do not.
    AwaitReplicas,
    /// Counts as [`Action::Count`] does. Meanwhile waits for the other replicas, and then drops the shadow of
    /// [`Way::SwapPartitions`].
    CountAndDropShadow,
    /// Waits for the old table's last writer, carries over what came late, and drops it.
    Retire,
}

pub fn task(purpose: impl Into<String>, action: Action) -> Task {
    Task { purpose: purpose.into(), action }
}

pub fn prepare(purpose: &str, statements: impl IntoIterator<Item = String>) -> Task {
    task(purpose, Action::Prepare(vec![statements.into_iter().collect()]))
}

impl Attempt {
    /// The way that this try takes. Where that is a worse one for want of a swap, also the reason.
    pub fn way(&self) -> (Way, Option<String>) {
        let is_one_step = self.server.attaches_all_at_once() || self.publication.partitions.len() < 2;
        match (self.publication.way, swap::obstacle(self)) {
            (Way::Swap, _) if self.state.affected.is_empty() && is_one_step => (Way::Attach, None),
            (Way::Swap, Some(why)) => (Way::InPlace, Some(why)),
            (Way::SwapPartitions, _) => match swap_partitions::obstacle(self) {
                Some(why) => (Way::DeleteInsert, Some(why)),
                None => (Way::SwapPartitions, None),
            },
            (way, _) => (way, None),
        }
    }

    pub fn tasks(&self) -> Vec<Task> {
        let mut tasks = match self.way().0 {
            Way::Rename | Way::Exchange => whole_table::tasks(self),
            Way::ReplacePartition => partitions::tasks(self),
            Way::Swap => swap::tasks(self),
            Way::Attach | Way::InPlace => in_place::tasks(self),
            Way::DeleteInsert => delete_insert::tasks(self),
            Way::Versions => versions::tasks(self),
            Way::SwapPartitions => return swap_partitions::tasks(self),
        };
        tasks.extend(self.state.replication.iter().map(|_| task("", Action::AwaitReplicas)));
        tasks
    }

    /// A change of a Replicated table, which does not run unless this run still lives and `condition` holds.
    /// An ALTER of partitions takes no condition. So an INSERT of no row, whose own is tested first, goes
    /// with it in one request.
    fn only_if(&self, condition: Option<&str>, change: String) -> String {
        let Publication { target, staging, .. } = &self.publication;
        let Some(column) = target.carried().find(|column| column.is_stored()) else { return change };
        if !(target.engine.is_replicated() && self.server.joins_statements()) {
            return change;
        }
        let (staging, column) = (staging.sql(), quote::name(&column.name));
        let condition = condition
            .map(|holds| format!("\n  + (SELECT throwIf(NOT ({holds}), '{WRITTEN}'))"))
            .unwrap_or_default();
        format!(
            "INSERT INTO {staging} ({column})\n  SELECT {column} FROM {staging}\n  WHERE ({}){condition} > 0\n{JOINED}\n{change}",
            self.sign_of_life
        )
    }

    /// The exchange of tables that this try makes, if it makes one.
    pub fn handover(&self) -> Option<Handover> {
        match self.way().0 {
            Way::Rename | Way::Exchange => Some(whole_table::handover(self)),
            Way::Swap => Some(swap::handover(self)),
            _ => None,
        }
    }

    /// An ATTACH or a swap breaks off the table's merges. Were that to go on, parts would pile up.
    fn await_merges(&self) -> Option<Task> {
        self.state
            .is_crowded()
            .then(|| task("Let merges thin out the table's many parts.", Action::AwaitMerges))
    }

    /// Whether old rows can be masked.
    pub fn masks(&self) -> bool {
        self.may_mask && removal::can_mask(&self.publication.target, &self.server)
    }

    /// Whether they can, and their partitions are too large to rewrite at once. Smaller ones that are
    /// masked in place are left to the table's own merges.
    fn masks_large_partitions(&self) -> bool {
        self.masks() && self.has_large_partitions()
    }

    fn has_large_partitions(&self) -> bool {
        let (target, rows) = (&self.publication.target, self.state.stored_rows);
        removal::is_large(rows, rows * target.row_bytes())
    }

    /// For a dry run. The branch that a swap falls back on is marked as conditional.
    pub fn statements(&self) -> Vec<Statement> {
        let Publication { preparation, target, .. } = &self.publication;
        let mut all = Statement::list(preparation.clone());
        for Task { purpose, action } in self.tasks() {
            let falls_back = matches!(action, Action::ConfirmUnwritten);
            all.extend(Statement::group(&purpose, self.sql(action)));
            if falls_back {
                let in_place = Self { swap_failed: Some(String::new()), ..self.clone() };
                let changes =
                    in_place.tasks().into_iter().filter(|task| matches!(task.action, Action::Change(_)));
                let statements = Statement::list(changes.take(1).flat_map(|task| in_place.sql(task.action)));
                all.extend(
                    statements.into_iter().map(|statement| Statement { conditional: true, ..statement }),
                );
            }
        }
        if let Some(first) = all.first_mut().filter(|_| !preparation.is_empty()) {
            first.comment = format!("Make {} ready for the rows.", target.name);
        }
        all
    }

    fn sql(&self, action: Action) -> Vec<String> {
        match action {
            Action::Prepare(lists) => lists.concat(),
            Action::Edit(_, sql) | Action::Probe(sql) | Action::Change(sql) | Action::Tidy(sql) => vec![sql],
            Action::Share(statements) => statements,
            Action::DeleteEverywhere => vec![delete_insert::delete(self)],
            Action::CountAndDropShadow => swap_partitions::drop_shadow(self),
            Action::Retire => {
                self.handover().map(|handover| handover.retirement(&self.server)).unwrap_or_default()
            }
            _ => Vec::new(),
        }
    }
}
