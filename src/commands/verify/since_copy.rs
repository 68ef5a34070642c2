//! Telling the rows that have changed since they were copied from those that are wrong.

use anyhow::Result;

use crate::execute::checksum::{self, ChecksumQuery, Difference};
use crate::execute::follow::{self, Follower, Keys};
use crate::plan::checksum::Checksum;
use crate::plan::loading::Reading;
use crate::plan::saved::{Mark, plan_fingerprint};
use crate::plan::scope::Scope;
use crate::plan::sync::FullCopy;
use crate::plan::table::TablePlan;
use crate::plan::work_tables::fingerprint;
use crate::source::Source;
use crate::source::mysql::binlog::{Binlog, Bookmark};
use crate::source::mysql::witness::Witness;
use crate::target::Target;
use crate::target::ledger::{Entry, Outcome};

/// Their hashes must fit into one statement, which MySQL 5.7 limits to 4 MiB.
const MOST_KEYS: usize = 150_000;

pub struct SinceCopy {
    /// How many keys the binlog shows changing.
    pub changed: u64,
    /// The first of the other rows that differ. `None` if their checksums match.
    pub wrong: Option<Vec<Difference>>,
}

/// Fails with [`FullCopy`], which says why, where the binlog cannot tell.
pub fn examine(
    witness: &Witness,
    target: &Target,
    (plan, constants): (&TablePlan, &[Vec<u8>]),
    scope: &Scope,
    reading: &Reading,
) -> Result<SinceCopy> {
    let cannot = |why: &str| Err(FullCopy::because(why).into());
    let binlog = witness.binlog()?.map_err(|why| FullCopy(why.cause))?;
    let (follower, name) = (Follower::new(&binlog, plan)?, &plan.target.name);
    if Checksum::new(plan, constants).key.is_empty() {
        return cannot("the checksum leaves out the key");
    }
    let tenant = scope.tenant().map(|tenant| tenant.value.as_str());
    let history = || target.ledger.latest(std::slice::from_ref(name));
    let before = history()?;
    let Some(oldest) = before.fillers(name, tenant).into_iter().min_by_key(|entry| entry.at_micros) else {
        return cannot("the ledger holds no copy of these rows");
    };
    let mut followed = follower.follow(scope, &position(witness, &binlog, plan, oldest)?, MOST_KEYS);
    let snapshot = witness.snapshot(false)?;
    follow::to_the_end(&binlog, [&mut followed])?;
    match followed.gap() {
        Some(gap) => return cannot(gap),
        None if followed.seen.cascades => {
            return cannot("a foreign key may have changed rows, which the binlog does not hold");
        }
        None if followed.seen.xa.committed_unseen => {
            return cannot("an XA transaction from before the copy was committed since");
        }
        None => {}
    }
    let (mysql, identity, clickhouse) = (&witness.mysql, &follower.identity, &target.clickhouse);
    let keys = Keys { mysql, table: plan, identity, shares: vec![&followed] };
    if keys.may_miss_adopted(&snapshot.source, scope)? {
        return cannot("a new parent has given a tenant to rows that had none");
    }
    let keys = keys.all()?;
    let rest = checksum::without_keys(clickhouse, plan, constants, scope, (identity, &keys))?;
    let (query, rows) = (
        ChecksumQuery::new(&snapshot.source, clickhouse, plan, &rest.source, constants),
        plan.target.live(&rest.target),
    );
    let (source, found) = query.compare(reading, &rows, 1)?;
    let wrong = (source != found).then(|| query.differences(&rows)).transpose()?;
    if wrong.is_some() {
        let is_later =
            |entry: &&Entry| entry.at_micros > before.entries.first().map_or(0, |newest| newest.at_micros);
        let concerns =
            |entry: &Entry| tenant.is_none() || entry.tenant.is_none() || entry.tenant.as_deref() == tenant;
        let changes = |entry: &Entry| entry.result == Outcome::Publishing || entry.step.is_some();
        if history()?.of_table(name).filter(is_later).any(|entry| concerns(entry) && changes(entry)) {
            return cannot("another run has replaced some of these rows meanwhile");
        }
        if !plan.source().has_snapshots() && !keys.is_empty() {
            return cannot("the table is being written to, and its engine has no snapshots");
        }
    }
    Ok(SinceCopy { changed: keys.len() as u64, wrong })
}

/// Where this server's binlog stood when the `copy` read its rows.
fn position(witness: &Witness, binlog: &Binlog, plan: &TablePlan, copy: &Entry) -> Result<Bookmark> {
    let saved = copy.saved().unwrap_or_default();
    let why = match saved.mark {
        Some(Mark::Binlog(_)) if saved.plan != plan_fingerprint(plan) => {
            "the columns, their casts or the `where` have changed"
        }
        Some(Mark::Binlog(bookmark)) if bookmark.awaited => {
            if saved.server == fingerprint(&witness.mysql.place().identity) {
                return Ok(bookmark);
            }
            match (!bookmark.gtids.is_empty()).then(|| binlog.locate(&bookmark, &binlog.end()?)) {
                Some(Ok(position)) => return Ok(Bookmark { position, ..bookmark }),
                _ => "they were copied from another server",
            }
        }
        _ => "the last copy of these rows saved no position",
    };
    Err(FullCopy::because(why).into())
}
