//! Which tables a purge covers, and how a tenant's rows are told from the others in each.

use anyhow::Result;

use super::Line;
use crate::mask::KEY_PREFIX;
use crate::plan::job::Selection;
use crate::plan::options::TableOptions;
use crate::plan::rules::Rules;
use crate::plan::scope;
use crate::plan::table::tenant_column;
use crate::problem::{nearest_hint, problem};
use crate::schema::clickhouse::table::{OWN_PREFIX, TableName, TargetColumn, TargetTable};
use crate::schema::clickhouse::{quote, syntax};
use crate::schema::mysql::table::same_name;
use crate::target::Target;
use crate::target::survey::Survey;

/// Engines that store nothing themselves. The table of a materialized view is listed apart from it.
const WITHOUT_ROWS: [&str; 4] = ["View", "MaterializedView", "Null", "Merge"];

/// A table from which the tenants can be removed.
pub struct Holding {
    pub table: TargetTable,
    pub column: String,
    /// Each tenant that the column can hold, with the condition for its rows.
    pub tenants: Vec<(String, String)>,
}

impl Holding {
    pub fn condition(&self) -> String {
        let all: Vec<&str> = self.tenants.iter().map(|(_, condition)| &**condition).chain(["0"]).collect();
        format!("({})", all.join(" OR "))
    }

    /// The table that has the rows on each server.
    pub fn stored(&self) -> &TableName {
        self.table.shards.as_ref().map_or(&self.table.name, |shards| &shards.local)
    }
}

pub fn in_scope(target: &Target, selection: &Selection) -> Result<Vec<TableName>> {
    let database = &target.clickhouse.endpoint.database;
    let listed = target.clickhouse.rows(&format!(
        "SELECT name FROM system.tables WHERE database = {} AND NOT startsWith(name, '{OWN_PREFIX}') ORDER BY name",
        quote::text(database)
    ))?;
    let all: Vec<TableName> = listed.iter().map(|row| TableName::new(database, row.text(0))).collect();
    let find = |name: &String| {
        let meant = target.table_for(name, &selection.options(name));
        let hint = || nearest_hint(name, all.iter().map(|table| &*table.table));
        all.contains(&meant)
            .then(|| meant.clone())
            .ok_or_else(|| problem(format!("ClickHouse has no table {meant}"), hint()))
    };
    match &selection.tables {
        Some(names) => names.iter().map(find).collect(),
        None if all.is_empty() => Err(problem(
            format!("ClickHouse's database {database} has no tables"),
            "check the database in the ClickHouse URL",
        )),
        None => Ok(all),
    }
}

/// The tables to remove rows from, and a line for each that cannot be accounted for.
pub fn examine(
    survey: &Survey,
    names: &[TableName],
    selection: &Selection,
) -> Result<(Vec<Holding>, Vec<Line>)> {
    let tables: Vec<&TargetTable> = names.iter().filter_map(|name| survey.catalog.table(name)).collect();
    let is_reached_through_another = |table: &TargetTable| {
        tables.iter().any(|other| other.shards.as_ref().is_some_and(|shards| shards.local == table.name))
    };
    let (mut holdings, mut lines) = (Vec::new(), Vec::new());
    for table in &tables {
        let engine = &table.engine;
        if WITHOUT_ROWS.contains(&&*engine.name) || is_reached_through_another(table) {
            continue;
        }
        let can_delete = engine.is_merge_tree() || engine.name == "Memory" || table.shards.is_some();
        let unaccounted = match column_of(survey, table, selection) {
            _ if !can_delete => format!("rows cannot be deleted from the engine {}", engine.name),
            _ if survey.partly_hidden.contains(&table.name) => "a row policy hides some of its rows from this user".into(),
            Ok(Some(column)) if is_masked(survey, table, column) => format!("its tenant column {} was masked, so the tenant's rows cannot be found", column.name),
            Ok(Some(column)) => {
                let tenants = selection.tenants.iter().filter_map(|tenant| Some((tenant.clone(), condition(column, tenant)?))).collect();
                holdings.push(Holding { table: (*table).clone(), column: column.name.clone(), tenants });
                continue;
            }
            _ if table.total_rows == Some(0) && !table.is_clustered() => continue,
            Ok(None) if sections(selection, table).any(|options| options.shared) => continue,
            Ok(None) => "it has no tenant column; name one as tenant_column in the config, or set shared = true if it holds nothing of any tenant".into(),
            Err(why) => why,
        };
        lines.push(Line {
            table: table.name.table.clone(),
            unaccounted: Some(unaccounted),
            ..Line::default()
        });
    }
    let fits = |tenant: &&String| {
        holdings.iter().any(|holding| holding.tenants.iter().any(|(held, _)| held == *tenant))
    };
    if let (Some(unfit), Some(first)) =
        (selection.tenants.iter().find(|tenant| !fits(tenant)), holdings.first())
    {
        return Err(problem(
            format!(
                "tenant '{unfit}' is no value of {}.{}, or of any other table's tenant column",
                first.table.name, first.column
            ),
            "check the tenant: a number has no leading zeros or spaces",
        ));
    }
    Ok((holdings, lines))
}

/// The config's sections that fill this table.
fn sections<'s>(selection: &'s Selection, table: &TargetTable) -> impl Iterator<Item = &'s TableOptions> {
    let filling = selection.configured.iter();
    filling
        .filter(|(name, options)| *options.target.as_ref().unwrap_or(name) == table.name.table)
        .map(|(_, options)| options)
}

/// Whether a copy hashed the column or left it empty. Only one of the whole table can.
fn is_masked(survey: &Survey, table: &TargetTable, column: &TargetColumn) -> bool {
    let whole = survey.history.fillers(&table.name, None).into_iter().filter(|entry| entry.tenant.is_none());
    let hides_it = |rules: &Rules| {
        let ways = rules.withheld.iter().find(|(name, _)| same_name(name, &column.name));
        ways.is_some_and(|(_, ways)| ways.is_empty() || ways.iter().any(|way| way.starts_with(KEY_PREFIX)))
    };
    whole.filter_map(|entry| entry.saved()).any(|saved| hides_it(&saved.rules))
}

/// The column by which copies have told its tenants apart; or else the one that the config or the flags name, or the usual one.
fn column_of<'t>(
    survey: &Survey,
    table: &'t TargetTable,
    selection: &Selection,
) -> Result<Option<&'t TargetColumn>, String> {
    let find = |name: &str| {
        table.column(name).or_else(|| table.columns.iter().find(|column| same_name(&column.name, name)))
    };
    let of_tenants = survey.history.of_table(&table.name).filter(|entry| entry.tenant.is_some());
    let recorded =
        of_tenants.filter_map(|entry| Some(syntax::unquote(syntax::split_once(&entry.scope, " ")?.0)));
    let configured = sections(selection, table).filter_map(|options| options.tenant_column.clone());
    match recorded.chain(configured).chain(selection.tenant_column.clone()).find_map(|name| find(&name)) {
        Some(column) => Ok(Some(column)),
        None => tenant_column(&table.name.table, None, find)
            .map_err(|both| format!("{}; {}", both.cause, both.hint)),
    }
}

/// `None` if the column cannot hold the tenant. Without MySQL it is not known whether sixteen bytes that are written
/// as a UUID or in hex were stored as that text or as bytes, so both are meant.
fn condition(column: &TargetColumn, tenant: &str) -> Option<String> {
    const FEWEST_BYTES: usize = 8;
    let digits = tenant
        .strip_prefix("0x")
        .map(str::to_owned)
        .or_else(|| (tenant.len() == 36).then(|| tenant.replace('-', "")));
    let binary =
        digits.and_then(|digits| hex::decode(digits).ok()).filter(|bytes| bytes.len() >= FEWEST_BYTES);
    let spellings =
        [(tenant.as_bytes().to_vec(), false)].into_iter().chain(binary.map(|bytes| (bytes, true)));
    let equals = |(bytes, is_binary): (Vec<u8>, bool)| {
        Some(format!(
            "{} = {}",
            quote::name(&column.name),
            scope::literal(&column.kind.base, &bytes, is_binary)?
        ))
    };
    spellings.filter_map(equals).reduce(|one, other| format!("{one} OR {other}"))
}
