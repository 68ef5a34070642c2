//! The refusals: ways in which a copy would lose something, each with the way past it.

use std::collections::BTreeSet;

use indicatif::HumanBytes;

use super::copy::CopyPlan;
use super::create::might_create;
use super::options::Allowed;
use super::rules::Rules;
use super::scope::Scope;
use super::table::TablePlan;
use crate::console::{number, rows};
use crate::mask::KEY_VARIABLE;
use crate::problem::Problem;
use crate::publish::removal;
use crate::schema::clickhouse::table::{ClickhouseServer, Filling, TargetColumn};
use crate::schema::clickhouse::{quote, syntax};
use crate::schema::mysql::table::{SourceColumn, System};
use crate::target::state::TargetState;

/// Functions whose value differs from one insert to the next.
const VOLATILE: [&str; 10] =
    ["now", "today", "yesterday", "rand", "generate", "current", "utc", "hostname", "queryid", "rownumber"];

/// A scope may lose so many rows without a refusal, however few are left.
const SMALL_LOSS: u64 = 50;

/// What the servers hold for one scope before the copy.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    /// The rows that the copy would replace.
    pub old_rows: u64,
    /// Of the whole table's rows, the most that our earlier runs left there.
    pub own_rows: u64,
    /// The rows whose removal the binlog accounts for.
    pub logged_removals: u64,
    /// The other sources from which we copied rows that are still in the scope.
    pub origins: Vec<Origin>,
    /// The rules of the copies that this one follows.
    pub earlier_rules: Vec<Rules>,
    /// The fingerprints of the keys with which the table's tenants were hashed.
    pub mask_keys: BTreeSet<String>,
    /// Columns that MySQL does not fill, each with how many rows of the scope hold a value in it.
    pub written_columns: Vec<(String, u64)>,
    /// How a copy of the whole table has put rows of no tenant, or of another, under this one.
    pub strangers: Option<Strangers>,
    /// Whether a policy guards the target that would not guard a table in the work database.
    pub escapes_row_policy: bool,
    /// Whether a policy hides some of the target's rows from our own user.
    pub partly_hidden: bool,
    /// Whether this run finished a first load that an earlier one began, firing the views.
    pub finished_first_load: bool,
}

/// A source other than this run's, and the rows that came from it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Origin {
    pub server: String,
    pub database: String,
    pub table: String,
    /// ClickHouse conditions, any of which finds such a row.
    pub scopes: Vec<String>,
}

#[derive(Debug, Clone, Copy)]
pub enum Strangers {
    /// So many rows have no tenant in MySQL.
    Nulls(u64),
    Lossy,
    /// So many rows of a child were stored before it had a tenant column.
    Unassigned(u64),
}

pub fn is_volatile(default: &str) -> bool {
    syntax::words(default).iter().any(|word| {
        VOLATILE.iter().any(|name| word.to_lowercase().starts_with(name))
            && default.contains(&format!("{word}("))
    })
}

/// A DEFAULT that is the same in every row.
pub fn is_constant(plan: &TablePlan, default: &str) -> bool {
    !is_volatile(default) && !plan.target.columns.iter().any(|column| syntax::mentions(default, &column.name))
}

/// The columns whose written values a refresh would reset, each with the condition for "written".
pub fn resettable<'p>(plan: &'p TablePlan, earlier: &[Rules]) -> Vec<(&'p TargetColumn, String)> {
    let is_filled =
        |column: &TargetColumn| plan.columns.iter().any(|filled| filled.target.name == column.name);
    let existing = plan.inspected.existing.iter().flat_map(|table| &table.columns);
    let written = |column: &TargetColumn| {
        let kind = quote::text(&column.kind.text);
        let untouched = match &column.filling {
            Filling::Plain => format!("defaultValueOfTypeName({kind})"),
            Filling::Default(default) if is_constant(plan, default) => format!("CAST({default}, {kind})"),
            // What a source has filled is no DEFAULT, whatever that is by now.
            Filling::Default(_) if earlier.iter().any(|rules| rules.fills(&column.name)) => {
                return Some("1".into());
            }
            _ => return None,
        };
        Some(format!("toString(tuple({})) != toString(tuple({untouched}))", quote::name(&column.name)))
    };
    existing
        .filter(|column| !is_filled(column) && !column.name.starts_with("_sync_"))
        .filter_map(|column| Some((column, written(column)?)))
        .collect()
}

/// Everything that can be refused before a row is read.
pub fn check(plan: &TablePlan, scope: &Scope, facts: &Facts, allowed: &Allowed) -> Result<(), Problem> {
    elsewhere(plan, allowed)?;
    row_policy(plan, facts)?;
    hidden_rows(plan, scope, facts)?;
    other_mask_key(plan, facts, allowed)?;
    unmasked(plan, facts, allowed)?;
    strangers(plan, scope, facts)?;
    foreign_rows(plan, scope, facts.old_rows, facts.own_rows, allowed)?;
    other_database(plan, facts, allowed)?;
    written_values(plan, facts, allowed)?;
    if facts.finished_first_load { Ok(()) } else { views(plan, facts, allowed) }
}

fn refuse_if(hazard: bool, cause: String, hint: impl Into<String>) -> Result<(), Problem> {
    if hazard { Err(Problem::new(cause, hint)) } else { Ok(()) }
}

pub fn spellings(scope: &Scope, others: &[String]) -> Result<(), Problem> {
    let Some(tenant) = scope.tenant() else { return Ok(()) };
    refuse_if(
        !others.is_empty(),
        format!(
            "MySQL's collation takes {} for the tenant {}, and ClickHouse does not",
            quote::list(others),
            quote::text(&tenant.value)
        ),
        format!("give those rows one spelling in MySQL, or give {} a binary collation", tenant.column.name),
    )
}

fn elsewhere(plan: &TablePlan, allowed: &Allowed) -> Result<(), Problem> {
    let holding = plan.inspected.namesakes.iter().filter(|(_, rows)| *rows != Some(0));
    let holding: Vec<String> = holding
        .map(|(name, held)| {
            format!("{name}{}", held.map(|held| format!(" ({})", rows(held))).unwrap_or_default())
        })
        .collect();
    refuse_if(
        plan.inspected.existing.is_none() && !holding.is_empty() && !allowed.create,
        format!("ClickHouse has no {}, but it has {}", plan.target.name, holding.join(" and ")),
        "name that database in the ClickHouse URL, or pass --create for a new table here",
    )
}

fn row_policy(plan: &TablePlan, facts: &Facts) -> Result<(), Problem> {
    refuse_if(
        facts.escapes_row_policy,
        format!("{} has a row policy, which a staging table beside it would escape", plan.target.name),
        "set work_database under [clickhouse] in the config to a database that its readers cannot see",
    )
}

/// A copy could neither count what it replaces nor check what it leaves. A tenant that shows is
/// taken to show whole.
fn hidden_rows(plan: &TablePlan, scope: &Scope, facts: &Facts) -> Result<(), Problem> {
    let name = &plan.target.name;
    refuse_if(
        facts.partly_hidden && (scope.tenants.is_empty() || facts.old_rows == 0),
        format!("a row policy hides rows of {name} from this ClickHouse user"),
        format!("CREATE ROW POLICY loader_sees_all ON {} USING 1 TO <this user>", name.sql()),
    )
}

pub fn foreign_rows(
    plan: &TablePlan,
    scope: &Scope,
    old_rows: u64,
    own_rows: u64,
    allowed: &Allowed,
) -> Result<(), Problem> {
    refuse_if(
        scope.tenants.is_empty() && old_rows > own_rows && !allowed.foreign_rows,
        format!(
            "{} holds {}, and earlier copies left {} there",
            plan.target.name,
            rows(old_rows),
            number(own_rows)
        ),
        "pass --replace-foreign-rows to replace them all, or --tenant to replace one tenant's",
    )
}

/// Hashes by two keys do not join.
fn other_mask_key(plan: &TablePlan, facts: &Facts, allowed: &Allowed) -> Result<(), Problem> {
    let Some(key) = plan.mask_key() else { return Ok(()) };
    let own = facts.earlier_rules.iter().filter_map(Rules::mask_key);
    let mut earlier = own.chain(facts.mask_keys.iter().map(String::as_str));
    refuse_if(
        earlier.any(|other| other != key.fingerprint()) && !allowed.unmask,
        format!(
            "an earlier copy of {} hashed with another key than that in {KEY_VARIABLE}",
            plan.source().name
        ),
        "set the earlier key; or, to change it, copy every tenant of every hashed table anew, and pass --allow-unmask",
    )
}

/// A run that does not know of a mask must not undo it.
fn unmasked(plan: &TablePlan, facts: &Facts, allowed: &Allowed) -> Result<(), Problem> {
    let exposed: BTreeSet<&str> =
        facts.earlier_rules.iter().flat_map(|rules| rules.exposed_by(plan)).collect();
    refuse_if(
        !exposed.is_empty() && !allowed.unmask,
        format!(
            "an earlier copy of {} masked or ignored `{}`, and this run's config does not do so in the same way",
            plan.source().name,
            Vec::from_iter(exposed).join("`, `")
        ),
        "run it with that copy's config (--config PATH); or, if the change is meant, pass --allow-unmask once",
    )
}

fn strangers(plan: &TablePlan, scope: &Scope, facts: &Facts) -> Result<(), Problem> {
    let (Some(tenant), Some(strangers)) = (scope.tenant(), facts.strangers) else { return Ok(()) };
    let (table, column) = (&plan.source().name, &tenant.column.name);
    let (those, way_out) = match strangers {
        Strangers::Nulls(count) => {
            (format!("the {} whose {column} is NULL", rows(count)), "; or give those rows a tenant in MySQL")
        }
        Strangers::Unassigned(count) => {
            let cause = format!(
                "{} holds {} from before it had {column}, and a tenant's copy would add its share of them again",
                plan.target.name,
                rows(count)
            );
            return Err(Problem::new(cause, super::scope::FILL_TENANT_COLUMN));
        }
        Strangers::Lossy => (format!("any row whose {column} did not fit"), ""),
    };
    Err(Problem::new(
        format!(
            "a copy of the whole of {table} may have stored {those} under tenant '{}', whose refresh would delete them",
            tenant.value
        ),
        format!("copy the whole table, without --tenant{way_out}"),
    ))
}

/// A server or table of another name may hold the same data, which only the rows can tell. So may a shared
/// table in another tenant's database.
fn other_database(plan: &TablePlan, facts: &Facts, allowed: &Allowed) -> Result<(), Problem> {
    let database = &plan.source().database;
    let other = facts.origins.iter().find(|origin| origin.database != *database);
    refuse_if(
        other.is_some() && facts.old_rows > 0 && !allowed.other_source && !plan.inspected.options.shared,
        format!(
            "these rows of {} were copied from the source `{}`, not `{database}`",
            plan.target.name,
            other.map_or("", |origin| &origin.database)
        ),
        OTHER_SOURCE_HINT,
    )
}

const OTHER_SOURCE_HINT: &str = "check the source's URL; or pass --replace-source to replace those rows";

/// How the rows from an [`Origin`] compare with the new ones.
#[derive(Debug, Clone, Copy)]
pub struct Overlap {
    pub old: u64,
    /// Those whose key is among the new rows, and those that are there in every column.
    pub same_key: u64,
    pub unchanged: u64,
}

/// Another replica has most rows as they were. Another shard has other keys, or other rows under them.
pub fn other_data(plan: &TablePlan, origin: &Origin, overlap: Overlap) -> Result<(), Problem> {
    let Overlap { old, same_key, unchanged } = overlap;
    refuse_if(
        unchanged * 2 < old || old - same_key > (old / 4).max(u64::from(old > 2)),
        format!(
            "{} was copied from {}.{} on {}, and this source has other data: only {} of those {} are in it unchanged",
            plan.target.name,
            origin.database,
            origin.table,
            origin.server,
            number(unchanged),
            rows(old)
        ),
        OTHER_SOURCE_HINT,
    )
}

fn written_values(plan: &TablePlan, facts: &Facts, allowed: &Allowed) -> Result<(), Problem> {
    let Some((name, _)) =
        facts.written_columns.first().filter(|_| !allowed.erased_values && !allowed.recreate)
    else {
        return Ok(());
    };
    let system = plan.source().system();
    let was = |filled: fn(&Rules) -> &Vec<String>, name: &String| {
        facts.earlier_rules.iter().any(|rules| filled(rules).contains(name))
    };
    let is_ignored =
        |name: &str| plan.source().column(name).is_some() && plan.inspected.options.ignores(name);
    let loss = |(name, count): &(String, u64)| {
        let cause = match () {
            () if is_ignored(name) => format!("The config ignores the column `{name}`"),
            () if was(|rules| &rules.derived, name) => {
                format!("The config no longer fills the column `{name}`")
            }
            () if was(|rules| &rules.copied, name) => format!("{system} no longer has the column `{name}`"),
            () => format!("{system} has no column `{name}`"),
        };
        format!(
            "{cause}. A refresh would erase its {} value{}",
            number(*count),
            if *count == 1 { "" } else { "s" }
        )
    };
    let keep = match renamed_to(plan, name) {
        _ if is_ignored(name) => "take it out of `ignore`; or ".into(),
        _ if was(|rules| &rules.derived, name) => {
            "run it with the earlier copy's config (--config PATH); or ".into()
        }
        Some(new) => format!(
            "if it is `{new}` now, set columns.{} = {{ from = {} }} in the config; or ",
            toml_edit::Key::new(name),
            toml::Value::from(new)
        ),
        None => String::new(),
    };
    Err(Problem::new(
        facts.written_columns.iter().map(loss).collect::<Vec<_>>().join(". "),
        format!("{keep}pass --replace-values to erase them"),
    ))
}

/// Of MySQL's columns that the target lacks, the likeliest to be `name` under a new name.
fn renamed_to<'p>(plan: &'p TablePlan, name: &str) -> Option<&'p str> {
    let old = plan.target.column(name).filter(|_| plan.source().system == System::Mysql)?;
    let added = plan.added.iter().filter_map(|column| plan.source().column(&column.name));
    let likeness = |new: &&SourceColumn| {
        (might_create(new, &old.kind), std::cmp::Reverse(strsim::levenshtein(name, &new.name)))
    };
    plan.left_behind.iter().chain(added).max_by_key(likeness).map(|new| new.name.as_str())
}

pub fn views(plan: &TablePlan, facts: &Facts, allowed: &Allowed) -> Result<(), Problem> {
    let views: Vec<String> =
        plan.inspected.existing.iter().flat_map(|table| &table.views).map(ToString::to_string).collect();
    refuse_if(
        !views.is_empty() && facts.old_rows > 0 && allowed.views.is_none(),
        format!(
            "{} feeds the materialized view {}, which a refresh would double or leave stale",
            plan.target.name,
            views.join(", ")
        ),
        "pass --views fire to send every row to the views again, or --views skip to leave the views as they are",
    )
}

/// The other tenants' rows that a swap would write anew, as far as that can be told before the load.
pub fn rewritten_rows(copy: &CopyPlan, server: &ClickhouseServer) -> u64 {
    let (target, old_rows) = (&copy.table.target, copy.shares.iter().map(|share| share.facts.old_rows).sum());
    let stored_rows = target.total_rows.unwrap_or(0);
    let rewrites = match removal::can_mask(target, server) {
        true => TargetState { stored_rows, old_rows, ..TargetState::default() }.masks_would_pile_up(),
        false => old_rows > 0 && target.engine.partition_by.is_none(),
    };
    if copy.way.clones() && rewrites { stored_rows.saturating_sub(old_rows) } else { 0 }
}

/// Staging and rewritten rows need room beside the old rows. Without rows in the target to go by,
/// they are taken to need a quarter of MySQL's bytes.
pub fn disk(copy: &CopyPlan, rewritten_rows: u64, free_bytes: Option<u64>) -> Result<(), Problem> {
    let (plan, allowed) = (&copy.table, &copy.job.allowed);
    const SMALLEST: u64 = 1 << 20;
    let per_row = plan
        .inspected
        .existing
        .as_ref()
        .filter(|table| table.total_rows > Some(10_000))
        .and_then(|table| table.total_bytes.checked_div(table.total_rows?));
    let needed = per_row
        .map_or(copy.reading.estimated_bytes / 4, |bytes| {
            bytes.saturating_mul(copy.estimated_rows() + rewritten_rows)
        })
        .max(SMALLEST);
    let free = free_bytes.unwrap_or(u64::MAX);
    refuse_if(
        free < needed && !allowed.low_disk,
        format!(
            "a copy into {} needs about {} of disk, and ClickHouse has {} free for that table",
            plan.target.name,
            HumanBytes(needed),
            HumanBytes(free)
        ),
        "free some disk, or pass --skip-disk-check if that estimate is too high",
    )
}

/// Refuses a loss that is large, over half of the rows, and not accounted for.
pub fn shrink(plan: &TablePlan, facts: &Facts, source_rows: u64, allowed: &Allowed) -> Result<(), Problem> {
    let expected = facts.old_rows.saturating_sub(facts.logged_removals);
    let (lost, small) = (expected.saturating_sub(source_rows), plan.inspected.options.allow_shrink);
    refuse_if(
        lost > source_rows && lost > small.unwrap_or(SMALL_LOSS) && !allowed.shrink,
        format!(
            "{} has {} to replace {} in {}",
            plan.source().system(),
            rows(source_rows),
            number(facts.old_rows),
            plan.target.name
        ),
        "check the source and the tenant; if the rows are really gone, pass --allow-shrink; \
         or, if this table often empties, set allow_shrink = true for it in the config",
    )
}
