//! Which columns the config masks, and the refusals that keep their values out of ClickHouse.

use super::cast::masked::is_hashable;
use super::options::TableOptions;
use super::table::{Inspected, TablePlan};
use super::{create, refusal, rules};
use crate::mask::{KEY_VARIABLE, Mask, MaskKey};
use crate::problem::{Problem, nearest_hint};
use crate::schema::mysql::table::{SourceColumn, SourceTable, System, same_name};

/// Adds each masked column to the `expressions`, where it takes the place of MySQL's own.
pub fn apply(
    table: &mut SourceTable,
    options: &TableOptions,
    expressions: &mut Vec<SourceColumn>,
) -> Result<(), Problem> {
    for (name, mask) in options.columns.iter().filter_map(|(name, column)| Some((name, column.mask?))) {
        let column = masked(table, name, mask, expressions)?;
        // The bounds of key ranges would show its values, in a dry run and in the comments of working tables.
        let holds_it = |names: &[String]| names.iter().any(|other| same_name(other, name));
        table.indexes.iter_mut().for_each(|index| index.partial |= holds_it(&index.columns));
        expressions.push(column);
    }
    Ok(())
}

fn masked(
    table: &SourceTable,
    name: &str,
    mask: Mask,
    expressions: &[SourceColumn],
) -> Result<SourceColumn, Problem> {
    let refuse = |why: &str, hint: &str| Err(Problem::new(format!("{}.{name} {why}", table.name), hint));
    if expressions.iter().any(|other| same_name(&other.name, name)) {
        return refuse("has a `mask`, and a `from` or another mask too", "keep one of them in the config");
    }
    let Some(column) = table.column(name) else {
        return Err(Problem::new(
            format!("{} has no column `{name}` to mask in {}", table.name, table.system()),
            nearest_hint(name, table.columns.iter().map(|column| column.name.as_str())),
        ));
    };
    if let Some(other) = expressions.iter().find(|other| rules::reveals(other, name)) {
        let why = format!("is masked, and the `from` of {} would copy it in clear", other.name);
        return refuse(&why, "take that `from` out of the config");
    }
    const OTHERWISE: &str = "use mask = \"null\", or add it to `ignore`";
    match mask {
        Mask::Hash if table.system == System::Iceberg => {
            refuse("cannot be hashed: ClickHouse reads an Iceberg table itself, and gets no key", OTHERWISE)
        }
        Mask::Hash if !is_hashable(&column.kind.kind) => {
            refuse(&format!("is {}, whose equal values may not hash alike", column.kind), OTHERWISE)
        }
        Mask::Null if table.key_columns().contains(&column) => refuse(
            "is part of the key, so it cannot be NULL in every row",
            "use mask = \"hash\", or add it to `ignore`",
        ),
        _ => Ok(SourceColumn {
            mask: Some(mask),
            nullable: column.nullable || mask == Mask::Null,
            declared: Default::default(),
            ..column.clone()
        }),
    }
}

/// The key, if any of these tables needs one.
pub fn require_key(tables: &[Inspected]) -> Result<Option<&MaskKey>, Problem> {
    let hashed = tables
        .iter()
        .find_map(|table| Some((table, table.offered().into_iter().find(|column| column.is_hashed())?)));
    let Some((table, column)) = hashed else { return Ok(None) };
    table.options.mask_key.as_ref().map(Some).ok_or_else(|| {
        Problem::new(
            format!(
                "{}.{} has mask = \"hash\", and {KEY_VARIABLE} holds no key",
                table.source.name, column.name
            ),
            "set it to the key of the earlier copies; for a first copy, make one with `openssl rand -hex 32`, and keep it",
        )
    })
}

/// Fails where a column is to be NULL in every row, and the target has nothing to store for that.
pub fn require_nulls_fit(plan: &TablePlan) -> Result<(), Problem> {
    let mut nulled = plan.columns.iter().filter(|column| column.source.mask == Some(Mask::Null));
    let Some(column) = nulled.find(|column| column.refused().is_some()) else { return Ok(()) };
    let (table, target) = (&plan.source().name, &column.target);
    Err(Problem::new(
        format!("{table}.{} has mask = \"null\", but {} holds no NULL", target.name, target.kind),
        refusal::retyping(plan, target, &create::nullable(target))
            + "give the column a null_as in the config",
    ))
}
