//! An exchange of the target for a table of ours, and the statements that carry over what others
//! wrote to the old table at the last moment.
//!
//! An INSERT that began before the exchange lands in the old table, after it. So does a mutation that
//! arrives just before. Whatever they were, their effect is the difference between the old table and
//! the base, which is its clone from before. The base's comment holds all that a later run needs.

use serde::{Deserialize, Serialize};

use super::{Action, Attempt, Publication, Task, task};
use crate::plan::hazards::is_volatile;
use crate::plan::ttl;
use crate::plan::work_tables::{
    BASE, WorkTablePrefix, alter, attach_all, create_as, drop_tables, plain_engine, unmerged_engine,
};
use crate::schema::clickhouse::table::{ClickhouseServer, Filling, TableName, TargetColumn, TargetTable};
use crate::schema::clickhouse::{quote, syntax};
use crate::target::mutations::MUTATION_MARK;
use crate::target::state::Footprint;

pub const EDIT: &str = "edit";
/// The table under the shadow's name, once no late statement can find it.
pub const OLD: &str = "old";
/// The old table's last state, on an engine that merges nothing.
pub const FROZEN: &str = "frozen";
/// For each hash of a row: how many more such rows the old table has than the base.
pub const DIFFERENCE: &str = "difference";
/// The rows that are yet to be moved into the target.
pub const LATE: &str = "late";

/// This is stored, in the comment of a base.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    /// The name and uuid of the table that is to become the target.
    pub shadow: String,
    pub uuid: String,
    /// The target when it was cloned. `None` if it was not, so that nothing is carried over.
    pub before: Option<Footprint>,
    pub scope: String,
}

#[derive(Debug, Clone)]
pub struct Handover {
    pub target: TargetTable,
    pub prefix: WorkTablePrefix,
    /// Ends the roles of its tables.
    pub number: String,
    pub record: Record,
}

/// Why a table's own merges could pass for someone's writes, if they could.
pub fn unlike_its_clone(target: &TargetTable) -> Option<&'static str> {
    let ttls = syntax::words(&target.definition).iter().filter(|word| **word == "TTL").count();
    if target.engine.folds() && !target.engine.replaces() {
        return Some("its engine combines rows, among which a late insert could not be found");
    }
    (ttl::groups(&target.engine) || ttls > usize::from(target.engine.ttl.is_some()))
        .then_some("its TTL changes rows, which could not be told from a late write")
}

impl Handover {
    pub fn new(attempt: &Attempt, shadow: &TableName, uuid: String, before: Option<Footprint>) -> Self {
        let Publication { target, prefix, scope, .. } = &attempt.publication;
        let record = Record { shadow: shadow.table.clone(), uuid, before, scope: scope.clone() };
        Self { target: target.clone(), prefix: prefix.clone(), number: attempt.number.to_string(), record }
    }

    pub fn table(&self, role: &str) -> TableName {
        self.prefix.name(&format!("{role}{}", self.number))
    }

    pub fn shadow(&self) -> TableName {
        TableName::new(&self.prefix.database, &self.record.shadow)
    }

    pub fn clone_target(&self, attempt: &Attempt) -> Vec<String> {
        let (target, base) = (&self.target, self.table(BASE));
        let record = serde_json::to_string(&self.record).unwrap_or_default().replacen(
            ",\"before\"",
            ",\n  \"before\"",
            1,
        );
        let create = create_as(&base.sql(), &target.name, Some(&unmerged_engine(target)), &record);
        let link = attach_all(&target.name, &attempt.state.partition_ids(), &attempt.server);
        [create].into_iter().chain(alter(&base, link)).collect()
    }

    pub fn exchange(&self) -> Task {
        let exchange = format!("EXCHANGE TABLES {} AND {}", self.target.name.sql(), self.shadow().sql());
        task("Publish: readers see the old rows, then the new.", Action::Change(exchange))
    }

    pub fn retire(&self) -> Task {
        task(
            "Wait for the old table's last user, carry over anything that was written to it since the clone, and drop it.",
            Action::Retire,
        )
    }

    /// A table cannot be attached again while any statement still uses it.
    pub fn detach_and_attach(table: &TableName) -> [String; 2] {
        [
            format!("DETACH TABLE IF EXISTS {}", table.sql()),
            format!("ATTACH TABLE IF NOT EXISTS {}", table.sql()),
        ]
    }

    /// The base goes first, since it says that there is something to carry over. Without SYNC, the
    /// server would keep these tables and their parts for minutes.
    pub fn drop(&self, others: impl IntoIterator<Item = TableName>, server: &ClickhouseServer) -> String {
        let tables: Vec<TableName> = [self.table(BASE), self.table(EDIT)].into_iter().chain(others).collect();
        drop_tables(&tables) + if server.drops_at_once { " SYNC" } else { "" }
    }

    /// What is sent after the exchange if nothing came late.
    pub fn retirement(&self, server: &ClickhouseServer) -> Vec<String> {
        Self::detach_and_attach(&self.shadow())
            .into_iter()
            .chain([self.drop([self.shadow()], server)])
            .collect()
    }

    /// Leaves out columns whose value can differ from one read to the next.
    fn row_hash(&self) -> String {
        let is_steady = |column: &&TargetColumn| match &column.filling {
            Filling::Default(default) => !is_volatile(default),
            filling => *filling == Filling::Plain,
        };
        let names = self.target.columns.iter().filter(is_steady).map(|column| quote::name(&column.name));
        format!("sipHash128(toString(tuple({})))", names.collect::<Vec<_>>().join(", "))
    }

    fn outside_scope(&self) -> String {
        format!("NOT ifNull({}, 0)", self.record.scope)
    }

    /// Compares the parts that only the frozen table has with those that only the base has. The
    /// scope's old rows are replaced whatever happened to them, and so is what a mutation made of them.
    pub fn find_difference(
        &self,
        frozen_parts: &[String],
        base_parts: &[String],
        was_mutated: bool,
    ) -> String {
        let (hash, outside) = (self.row_hash(), self.outside_scope());
        let side = |role: &str, parts: &[String], sign: i8| {
            let parts = quote::list(parts.iter().map(String::as_str).chain([""]));
            format!(
                "SELECT {hash} AS _hash, {outside} AS _outside, {sign} AS _sign FROM {} WHERE _part IN ({parts})",
                self.table(role).sql()
            )
        };
        format!(
            "CREATE OR REPLACE TABLE {} ENGINE = MergeTree ORDER BY tuple() AS SELECT _hash, sum(_sign) AS _more \
             FROM ({} UNION ALL {}) GROUP BY _hash HAVING _more != 0 AND (max(_outside) OR (_more > 0 AND NOT {was_mutated}))",
            self.table(DIFFERENCE).sql(),
            side(FROZEN, frozen_parts, 1),
            side(BASE, base_parts, -1)
        )
    }

    /// The rows that have the hash of one that the old table has lost.
    fn lost_rows(&self) -> String {
        format!("{} IN (SELECT _hash FROM {} WHERE _more < 0)", self.row_hash(), self.table(DIFFERENCE).sql())
    }

    /// How many rows the old table has gained, and how many it has lost.
    pub fn count_difference(&self) -> String {
        format!(
            "SELECT sumIf(_more, _more > 0), -sumIf(_more, _more < 0) FROM {}",
            self.table(DIFFERENCE).sql()
        )
    }

    pub fn lost_in_target(&self) -> String {
        format!("{} WHERE {}", self.target.name.sql(), self.lost_rows())
    }

    /// Collects the rows that the old table has gained. With `keeps_twins`, also the target's rows that
    /// only look like lost ones: the delete takes all rows of a hash.
    pub fn collect(&self, into: &TableName, frozen_parts: &[String], keeps_twins: bool) -> Vec<String> {
        let (target, hash, difference) = (&self.target, self.row_hash(), self.table(DIFFERENCE).sql());
        let columns = target.carried_names();
        let numbered = |from: String, kept: &str| {
            let rows = format!(
                "(SELECT {columns}, {hash} AS _hash, row_number() OVER (PARTITION BY _hash) AS _number FROM {from}) AS found \
                 INNER JOIN {difference} AS difference USING (_hash) WHERE {kept}"
            );
            target.carry(into, &columns, &rows)
        };
        let gained = format!(
            "{} WHERE _part IN ({}) AND {hash} IN (SELECT _hash FROM {difference} WHERE _more > 0)",
            self.table(FROZEN).sql(),
            quote::list(frozen_parts.iter().map(String::as_str).chain([""]))
        );
        let create = create_as(&into.sql(), &target.name, Some(&plain_engine(target)), "");
        let twins = keeps_twins.then(|| numbered(self.lost_in_target(), "_number > -_more"));
        [create, numbered(gained, "_number <= _more")].into_iter().chain(twins).collect()
    }

    pub fn delete_lost(&self) -> String {
        let mark = self.prefix.label(MUTATION_MARK);
        format!(
            "ALTER TABLE {} DELETE WHERE {} AND ignore('{mark}') = 0",
            self.target.name.sql(),
            self.lost_rows()
        )
    }

    /// A move takes the rows out of their table, so that repeating it does no harm.
    pub fn move_late(&self, partition: &str) -> String {
        let (late, target) = (self.table(LATE).sql(), self.target.name.sql());
        format!("ALTER TABLE {late} MOVE PARTITION ID {} TO TABLE {target}", quote::text(partition))
    }
}
