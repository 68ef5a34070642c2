//! Rows that MySQL's collation takes for a tenant's, and ClickHouse would not.

use anyhow::Result;

use super::login_refusal::mysql_code;
use super::reader::Reader;
use crate::plan::scope::{Tenant, bytewise};
use crate::problem::Problem;
use crate::schema::clickhouse;
use crate::schema::mysql::quote;
use crate::schema::mysql::select::Select;
use crate::schema::mysql::table::{SourceColumn, SourceTable};
use crate::schema::mysql::types::Kind;

/// Collations that do not mix, and text that cannot be converted.
const UNSPELLABLE: [u32; 4] = [1267, 1270, 1271, 3854];
const SHOWN: usize = 10;

/// For each tenant, its other spellings. The tenants themselves are nobody's other spelling.
pub fn find(
    reader: &Reader,
    table: &SourceTable,
    tenants: &[Tenant],
) -> Result<Vec<Result<Vec<String>, Problem>>> {
    let mut found = vec![Vec::new(); tenants.len()];
    let Some(column) =
        tenants.first().map(|tenant| &tenant.column).filter(|column| column.kind.kind == Kind::Text)
    else {
        return Ok(found.into_iter().map(Ok).collect());
    };
    let root = column.inherited.as_ref().map(|link| link.root());
    let (table, column) = root.map_or((table, column), |root| (&root.parent, &root.tenant));
    let rows = match reader.tables_only() {
        Some(_) => reader.with_mounted(table, &|mount| Ok(over_mounted(mount, column, tenants))),
        None => reader.select(&in_mysql(table, column, tenants)),
    };
    let rows = match (rows, tenants) {
        (Err(error), [only]) if is_unspellable(&error) => {
            let (name, charset) = (&column.name, column.kind.charset.as_deref().unwrap_or_default());
            let cause = format!(
                "tenant '{}' is no value of {}.{name}, whose character set is {charset}",
                only.value, table.name
            );
            return Ok(vec![Err(Problem::new(cause, "check the tenant's spelling"))]);
        }
        (Err(error), _) if is_unspellable(&error) => {
            let (first, second) = tenants.split_at(tenants.len() / 2);
            return Ok([find(reader, table, first)?, find(reader, table, second)?].concat());
        }
        (rows, _) => rows?,
    };
    for row in rows {
        let spellings = &mut found[row.number::<usize>(1)? - 1];
        spellings.extend(
            (spellings.len() < SHOWN)
                .then_some(String::from_utf8_lossy(&hex::decode(row.text(0))?).into_owned()),
        );
    }
    Ok(found.into_iter().map(Ok).collect())
}

fn is_unspellable(error: &anyhow::Error) -> bool {
    mysql_code(error).is_some_and(|code| UNSPELLABLE.contains(&code))
}

/// Each other spelling in hex, and the place of its tenant in the list, from 1.
fn in_mysql(table: &SourceTable, column: &SourceColumn, tenants: &[Tenant]) -> Select {
    let listed = |literal: fn(&Tenant) -> String| tenants.iter().map(literal).collect::<Vec<_>>().join(", ");
    let (texts, bytes) =
        (listed(|tenant| quote::text(&tenant.value)), listed(|tenant| quote::bytes(&tenant.bytes)));
    let (sql, exact) = (&column.sql, bytewise(column));
    let rest = format!(
        "FROM {} WHERE {sql} IN ({texts}) AND {exact} NOT IN ({bytes}) GROUP BY 1",
        table.for_reading()
    );
    Select::new([format!("HEX({exact})"), format!("MIN(FIELD({sql}, {texts}))")], rest)
}

/// The collation is out of ClickHouse's reach, so this looks for letter case and trailing spaces.
fn over_mounted(mount: &str, column: &SourceColumn, tenants: &[Tenant]) -> String {
    let (name, list) = (
        clickhouse::quote::name(&column.name),
        clickhouse::quote::list(tenants.iter().map(|tenant| &tenant.value)),
    );
    // One tenant's spellings lie in one range of the index, by MySQL's order and by ClickHouse's.
    let near = match tenants {
        [Tenant { value, .. }] if value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) => {
            format!(" WHERE {name} >= '{}' AND {name} <= '{}z'", value.to_uppercase(), value.to_lowercase())
        }
        _ => String::new(),
    };
    format!(
        "SELECT hex(_spelling), indexOf(arrayMap(x -> lowerUTF8(trimRight(x)), [{list}]), lowerUTF8(trimRight(_spelling))) AS _place \
         FROM (SELECT arrayJoin(groupUniqArray({name})) AS _spelling FROM {mount}{near}) WHERE _place > 0 AND NOT has([{list}], _spelling)"
    )
}
