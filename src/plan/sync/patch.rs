//! The program that replaces the rows of some keys. Running it twice leaves the same rows as running it once.

use anyhow::Result;

use super::FullCopy;
use super::keys::Identity;
use crate::plan::copy::CopyPlan;
use crate::plan::insert::Insert;
use crate::plan::loading::{Loading, Reading};
use crate::plan::moment::Method;
use crate::plan::program::Program;
use crate::publish::{Publication, Way, versions};
use crate::schema::mysql::table::Index;
use crate::source::mysql::changed::{self, RowKey};

/// A replicated table keeps each delete in Keeper, whose nodes hold a megabyte.
const LONGEST_REPLICATED_DELETE: usize = 700_000;

/// Reads the scope's rows of these keys.
pub fn loading(
    plan: &CopyPlan,
    identity: &Identity,
    keys: &[RowKey],
    purpose: &str,
) -> Result<Loading, FullCopy> {
    let ranges = changed::batches(&identity.sources(), keys, plan.place.dialect).ok_or_else(|| {
        FullCopy::because("a changed row has a key that no literal stands for, such as a zero date")
    })?;
    let hint = plan.table.source().key().map(Index::hint).unwrap_or_default();
    // Tombstones get the plan's version, and rows the next.
    let insert = Insert::new(&plan.table, plan.route.transport, plan.version + 1, plan.place.dialect);
    Ok(plan.loading(
        plan.prefix().apart(purpose),
        Reading { hint, ranges, ..Reading::default() },
        insert,
        Method::ByKey,
    ))
}

/// `in_target` finds the target's rows of the loaded keys, and of any others that are gone.
pub fn program(plan: &CopyPlan, loading: Loading, in_target: &str) -> Result<Program, FullCopy> {
    let target = &plan.table.target;
    if target.storage().is_replicated() && in_target.len() > LONGEST_REPLICATED_DELETE {
        return Err(FullCopy::because("too many rows changed for one delete on a replicated table"));
    }
    let way = match plan.way {
        _ if versions::suits(&plan.table, &plan.scope) => Way::Versions,
        Way::DeleteInsert => Way::DeleteInsert,
        _ => Way::for_any_rows(target),
    };
    let publication = Publication {
        version: plan.version,
        inserts: plan.way == Way::DeleteInsert,
        ..Publication::new(
            way,
            target,
            loading.prefix.clone(),
            &format!("{} AND {in_target}", plan.scope.target),
        )
    };
    Ok(Program::publishing(plan, loading, Vec::new(), publication))
}
