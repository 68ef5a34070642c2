//! What to tell the operator about a value that stopped a copy, and the way out.

use chrono::NaiveDate;

use super::cast::wire;
use super::columns::ColumnPlan;
use super::create::{self, Needs};
use super::drift;
use super::table::TablePlan;
use crate::problem::Problem;
use crate::schema::clickhouse::table::{Filling, TargetColumn};
use crate::schema::clickhouse::types::Base;
use crate::schema::mysql::types::Kind;

/// `printed` is the value in its wire form, or `None` for NULL. `key` reads ` (id = 7)`.
pub fn explain(plan: &TablePlan, column: &ColumnPlan, printed: Option<&[u8]>, key: &str) -> Problem {
    let (source, target, form) = (&column.source, &column.target, column.rule.wire);
    let refuse = |value: &str, why: &str, hint: String| {
        Problem::new(format!("{}.{}: {value}{key} {why}", plan.source().name, target.name), hint)
    };
    if let Some(bytes) = printed.and_then(|printed| wire::unexported(source, printed)) {
        let cast = toml::Value::from(format!("CAST({} AS BINARY)", source.sql));
        let hint = format!("copy its bytes with from = {cast} in the config");
        return match source.kind.kind {
            Kind::Geometry => refuse("a geometry", "has a text longer than max_allowed_packet", hint),
            _ => refuse(
                &format!("x'{}'", hex::encode_upper(bytes)),
                "holds a character that Unicode lacks",
                hint,
            ),
        };
    }
    if let Some(earlier) = printed.and_then(|printed| wire::ambiguous(form, printed)) {
        return refuse(
            &form.display(earlier),
            "may be an hour later: MySQL passes it through a local time that daylight saving repeats",
            "read the base table's own column, not a view's or an expression; or give MySQL a time zone without daylight saving".into(),
        );
    }
    let value = printed.map_or_else(|| "NULL".into(), |printed| form.display(printed));
    let is_zero_date = source.kind.is_calendar() && !value.contains(|c| ('1'..='9').contains(&c));
    let (wider, other_way) = match printed.is_none() || is_zero_date {
        true => (Some(create::nullable(target)), format!("pass --null-as {}=VALUE", target.name)),
        false => (holding(column, &value), lossy_ways(plan, column)),
    };
    let retype = wider.map(|kind| retyping(plan, target, &kind));
    refuse(&value, &format!("does not fit {}", target.kind), retype.unwrap_or_default() + &other_way)
}

/// How to give the column another type, as the start of a hint that goes on with other ways out.
pub fn retyping(plan: &TablePlan, column: &TargetColumn, kind: &str) -> String {
    if plan.creates || plan.added.contains(column) {
        format!("set type = \"{kind}\" for the column in the config; or ")
    } else if drift::is_in_key(&plan.target, column) && !matches!(column.kind.base, Base::Enum(_)) {
        format!("{}; or ", drift::REBUILD)
    } else {
        format!("{}; or ", drift::modify(&plan.target.name, column, kind))
    }
}

/// The `lossy` modes that mean something for the column, each with the values that it lets through.
fn lossy_ways(plan: &TablePlan, column: &ColumnPlan) -> String {
    let (kind, target) = (&column.source.kind, &column.target);
    let is_number = matches!(kind.kind, Kind::Decimal { .. } | Kind::Float | Kind::Double);
    let changed = match target.kind.base {
        Base::String | Base::FixedString(_) | Base::Enum(_) => "",
        Base::Float32 | Base::Float64 if kind.integer().is_some() => r#"round it with lossy = "round"; or "#,
        _ if kind.integer().is_some() => r#"clamp it with lossy = "clamp"; or "#,
        _ if is_number || kind.is_calendar() => {
            r#"set lossy = "round" if it is only too precise, or lossy = "clamp" if it is only out of range; or "#
        }
        _ => "",
    };
    let options = plan.inspected.options.column(&column.source.name);
    let takes_null = target.kind.nullable
        || matches!(target.filling, Filling::Default(_))
        || options.is_some_and(|options| options.null_as.is_some());
    let null_as = if takes_null { "" } else { " and a null_as" };
    format!(r#"{changed}treat it as NULL with lossy = "null"{null_as} for the column in the config"#)
}

/// A type for the column that holds the value shown.
fn holding(column: &ColumnPlan, shown: &str) -> Option<String> {
    let (source, target) = (&column.source, &column.target);
    let date = shown.get(1..11).filter(|date| date.parse::<NaiveDate>().is_ok() && !date.starts_with("0000"));
    let needs = Needs {
        text: source.kind.is_calendar() && date.is_none(),
        far_dates: date.is_some_and(|date| !("1900".."2300").contains(&date)),
        null: false,
    };
    // Where the usual type is the one that just failed, only text is left.
    let candidates = [needs, Needs { text: true, ..needs }].into_iter();
    candidates
        .filter_map(|needs| create::widened(source, target, needs))
        .find(|kind| *kind != target.kind.text)
}
