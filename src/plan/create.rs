//! The tables and columns that we create: the best native type that holds every value present.

use std::collections::HashMap;

use chrono::NaiveDate;

use super::options::TableOptions;
use crate::problem::Problem;
use crate::schema::clickhouse::table::{
    DELETED_COLUMN, Engine, Filling, TableName, TargetColumn, TargetTable, VERSION_COLUMN,
};
use crate::schema::clickhouse::types::{Base, TargetType};
use crate::schema::clickhouse::{quote, syntax};
use crate::schema::mysql::table::{SourceColumn, SourceTable, System};
use crate::schema::mysql::types::Kind;

/// What a column's values need beyond the usual type for it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Needs {
    /// A zero date, which becomes NULL.
    pub null: bool,
    /// A day beyond Date32.
    pub far_dates: bool,
    /// A value that only text holds: a date that ClickHouse's calendar lacks, or a NULL vector.
    pub text: bool,
}

impl Needs {
    /// Any later row may take the column's default. `days` are the first and last that ClickHouse knows.
    fn of_default(column: &SourceColumn, days: (u32, u32)) -> Self {
        let is_literal = |default: &&str| default.starts_with(|c: char| c.is_ascii_digit());
        let default = column.declared.default.as_deref().filter(|_| column.kind.is_calendar());
        let Some(default) = default.filter(is_literal) else { return Self::default() };
        let day = default.get(..10).and_then(|day| day.parse::<NaiveDate>().ok());
        match day.and_then(|day| day.format("%Y%m%d").to_string().parse::<u32>().ok()) {
            _ if !default.contains(|c| ('1'..='9').contains(&c)) => Self { null: true, ..Self::default() },
            Some(day) if (days.0..=days.1).contains(&day) => {
                Self { far_dates: !(19000101..=22991231).contains(&day), ..Self::default() }
            }
            _ => Self { text: true, ..Self::default() },
        }
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            null: self.null || other.null,
            far_dates: self.far_dates || other.far_dates,
            text: self.text || other.text,
        }
    }
}

/// How a new table comes to be on every node.
#[derive(Debug, Clone, Default)]
pub struct Replicas {
    /// With a space before it. Empty in a Replicated database.
    pub on_cluster: String,
    /// The engine's path and replica name, unless the server's defaults will do.
    pub keeper: &'static [&'static str],
}

/// By the name of the source column.
pub type Probed = HashMap<String, Needs>;

/// The type that we create for a column. `None` for a MySQL type that we do not know.
pub fn created_type(column: &SourceColumn, needs: Needs) -> Option<TargetType> {
    let nullable = column.nullable || needs.null;
    let base = match &column.kind.kind {
        _ if column.is_hashed() => "String".into(),
        // No array is NULL.
        Kind::Vector | Kind::Unknown if column.mask.is_some() => "String".into(),
        Kind::Unknown => return None,
        _ if needs.text => "String".into(),
        Kind::Integer(_) | Kind::Bit(_) | Kind::Year => column.kind.integer()?.to_string(),
        Kind::Decimal { precision, scale } => format!("Decimal({precision}, {scale})"),
        Kind::Float => "Float32".into(),
        Kind::Double => "Float64".into(),
        Kind::Date if needs.far_dates => "DateTime64(0, 'UTC')".into(),
        Kind::Date => "Date32".into(),
        Kind::DateTime { digits } | Kind::Timestamp { digits } => format!("DateTime64({digits}, 'UTC')"),
        Kind::Enum(_) if nullable => return Some(TargetType::parse("LowCardinality(Nullable(String))")),
        Kind::Enum(_) => "LowCardinality(String)".into(),
        Kind::Vector => return Some(TargetType::parse("Array(Float32)")),
        Kind::Uuid => "UUID".into(),
        Kind::Inet4 => "IPv4".into(),
        Kind::Inet6 => "IPv6".into(),
        Kind::Time { .. } | Kind::Text | Kind::Set | Kind::Json | Kind::Binary { .. } | Kind::Geometry => {
            "String".into()
        }
    };
    Some(TargetType::parse(&if nullable { format!("Nullable({base})") } else { base }))
}

/// Whether some values of the column would have made us choose this type.
pub fn might_create(column: &SourceColumn, target: &TargetType) -> bool {
    let same = |created: TargetType| created.base == target.base;
    [false, true]
        .into_iter()
        .any(|far_dates| created_type(column, Needs { far_dates, ..Needs::default() }).is_some_and(same))
}

/// Whether the type that we create for the column depends on its values.
pub fn needs_probe(column: &SourceColumn, options: &TableOptions) -> bool {
    let chosen = options.column(&column.name).is_some_and(|options| options.created_type.is_some());
    !chosen
        && column.mask.is_none()
        && (column.kind.is_calendar() || (column.kind.kind == Kind::Vector && column.nullable))
}

/// The one way past a column of an Iceberg table, which takes no `from`.
pub const ONLY_IGNORE: &str = "add it to `ignore` in the config";

/// `days` are the first and last that the server knows, as `YYYYMMDD`.
pub fn column(
    source: &SourceColumn,
    system: System,
    options: &TableOptions,
    probed: &Probed,
    days: (u32, u32),
) -> Result<TargetColumn, Problem> {
    let options = options.column(&source.name);
    let mut needs =
        probed.get(&source.name).copied().unwrap_or_default().and(Needs::of_default(source, days));
    // With a null_as, no NULL arrives.
    let substituted = options.is_some_and(|options| options.null_as.is_some());
    needs.null &= !substituted;
    let arriving = SourceColumn { nullable: source.nullable && !substituted, ..source.clone() };
    let chosen = options.and_then(|options| options.created_type.as_deref()).map(TargetType::parse);
    let kind = chosen.or_else(|| created_type(&arriving, needs)).ok_or_else(|| {
        let cast = toml::Value::from(format!("CAST({} AS CHAR)", source.sql));
        Problem::new(
            format!("column {} has the type {}, which clickferry does not know", source.name, source.kind),
            match system {
                System::Mysql => {
                    format!("add it to `ignore`, or set from = {cast} for the column in the config")
                }
                System::Iceberg => ONLY_IGNORE.into(),
            },
        )
    })?;
    Ok(TargetColumn {
        name: source.name.clone(),
        kind,
        filling: Filling::Plain,
        comment: source.comment.clone(),
    })
}

/// A new table for `columns`, sorted by tenant and then by the source's key.
pub fn table(
    name: &TableName,
    source: &SourceTable,
    mut columns: Vec<TargetColumn>,
    tenant: Option<&str>,
    options: &TableOptions,
) -> Result<TargetTable, Problem> {
    let has = |name: &&str| columns.iter().any(|column| column.name == *name);
    let key: Vec<&str> = source.key_columns().iter().map(|column| column.name.as_str()).collect();
    let identifies = !key.is_empty() && key.iter().all(has);
    if options.versioned && !identifies && options.order_by.is_none() {
        return Err(Problem::new(
            format!(
                "{} has no primary key among the copied columns, so versions of a row cannot be told apart",
                source.name
            ),
            "set order_by in the config to columns that identify a row, or leave out --versioned",
        ));
    }
    let sorted =
        tenant.into_iter().chain(key.iter().copied().filter(|&name| Some(name) != tenant)).filter(has);
    let sorted: Vec<String> = sorted.map(quote::name).collect();
    let default_engine =
        if options.versioned { format!("ReplacingMergeTree({VERSION_COLUMN})") } else { "MergeTree".into() };
    let mut engine = Engine::parse(options.engine.as_ref().unwrap_or(&default_engine));
    let by_key = if sorted.is_empty() { "tuple()".into() } else { format!("({})", sorted.join(", ")) };
    engine.order_by = options.order_by.clone().or(engine.order_by).or(Some(by_key));
    engine.partition_by = options.partition_by.clone().or(engine.partition_by);
    let keys = engine.folding_key().join(", ");
    if columns.iter().any(|column| column.kind.nullable && syntax::mentions(&keys, &column.name)) {
        engine.settings.push("allow_nullable_key = 1".into());
    }
    if options.versioned {
        columns.retain(|column| ![VERSION_COLUMN, DELETED_COLUMN].contains(&column.name.as_str()));
        for (name, kind) in [(VERSION_COLUMN, "UInt64"), (DELETED_COLUMN, "UInt8")] {
            let filling = Filling::Default("0".into());
            columns.push(TargetColumn {
                name: name.into(),
                kind: TargetType::parse(kind),
                filling,
                comment: String::new(),
            });
        }
    }
    Ok(TargetTable {
        name: name.clone(),
        uuid: String::new(),
        engine,
        comment: source.comment.clone(),
        columns,
        definition: String::new(),
        total_rows: Some(0),
        total_bytes: 0,
        views: Vec::new(),
        shards: None,
    })
}

/// The type to give an existing column so that it holds the source's values.
pub fn widened(source: &SourceColumn, target: &TargetColumn, needs: Needs) -> Option<String> {
    let wanted = match &target.kind.base {
        // New labels go at the end, which rewrites no data.
        Base::Enum(known) if !source.is_hashed() && !source.kind.labels_beyond(known).is_empty() => {
            let items = syntax::call(&target.kind.inner).1;
            let number = |item: &&str| syntax::split_once(item, "=")?.1.parse::<i32>().ok();
            let next = items.iter().filter_map(number).max().unwrap_or(0) + 1;
            let new = source.kind.labels_beyond(known).into_iter().zip(next..);
            let new: Vec<String> =
                new.map(|(label, number)| format!("{} = {number}", quote::text(label))).collect();
            let bits =
                if target.kind.inner.starts_with("Enum8") && next + new.len() as i32 <= 128 { 8 } else { 16 };
            let labels = format!("Enum{bits}({}, {})", items.join(", "), new.join(", "));
            return Some(if target.kind.nullable { format!("Nullable({labels})") } else { labels });
        }
        _ => created_type(&SourceColumn { nullable: target.kind.nullable, ..source.clone() }, needs)?,
    };
    Some(wanted.text)
}

/// The column's present type, holding NULL too.
pub fn nullable(target: &TargetColumn) -> String {
    match &target.kind.base {
        Base::Array(_) => "Nullable(String)".into(),
        _ if target.kind.text.starts_with("LowCardinality") => {
            format!("LowCardinality(Nullable({}))", target.kind.inner)
        }
        _ => format!("Nullable({})", target.kind.inner),
    }
}
