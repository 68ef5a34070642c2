//! The INSERT that fills staging. The routes differ only in where its rows come from.

use super::cast::Wire;
use super::cast::wire::{SHOWN_BYTES, Transport};
use super::columns::ColumnPlan;
use super::refusal;
use super::table::TablePlan;
use crate::problem::Problem;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{DELETED_COLUMN, TableName};
use crate::schema::clickhouse::types::Base;
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::SourceColumn;
use crate::schema::mysql::types::Kind;
use crate::source::mysql::gateway::{Mount, Path};
use crate::source::mysql::server::MysqlServer;
use crate::target::native::Field;

/// Starts the text that a refused row puts into ClickHouse's error.
const REFUSED: &str = "clickferry-refused:";

#[derive(Debug, Clone)]
pub struct Load {
    pub transport: Transport,
    /// The plan's columns, then any key columns that are read only to name a refused row.
    inputs: Vec<(SourceColumn, Wire)>,
    /// Which inputs make the key.
    key: Vec<usize>,
    targets: Vec<String>,
    values: Vec<String>,
    /// For each column that can refuse a row: its index and the condition.
    refusals: Vec<(usize, String)>,
    table: String,
    server: MysqlServer,
}

/// The statements that load one key range.
pub struct RangeLoad {
    /// The temporary table that the insert reads.
    pub mount: Option<Mount>,
    pub insert: String,
    /// What we read ourselves, on the stream route.
    pub select: Option<String>,
}

impl Load {
    /// `version` fills the target's `_sync_version`, if it has one.
    pub fn new(plan: &TablePlan, transport: Transport, version: u64, server: &MysqlServer) -> Self {
        let mut inputs: Vec<_> =
            plan.columns.iter().map(|column| (column.source.clone(), column.rule.wire)).collect();
        let refusals: Vec<_> =
            plan.columns.iter().filter_map(|column| Some((column.index, column.refused()?))).collect();
        let mut key = Vec::new();
        for column in plan.source().key_columns().into_iter().filter(|_| !refusals.is_empty()) {
            key.push(inputs.iter().position(|(input, _)| input.sql == column.sql).unwrap_or_else(|| {
                inputs.push((column.clone(), column.kind.integer().map_or(Wire::Text, Wire::Integer)));
                inputs.len() - 1
            }));
        }
        // Taking text apart into a value and a NULL flag, and putting it together again, copies it.
        let value = |column: &ColumnPlan| match column.is_nullable_text() {
            true => format!("t{}", column.index),
            false => column.value(),
        };
        let mut filled: Vec<(&str, String)> =
            plan.columns.iter().map(|column| (column.target.name.as_str(), value(column))).collect();
        if let Some(column) = plan.version_column() {
            let is_time = matches!(column.kind.base, Base::DateTime { .. });
            filled.push((
                &column.name,
                if is_time { format!("toDateTime({version})") } else { version.to_string() },
            ));
        }
        if plan.target.column(DELETED_COLUMN).is_some_and(|column| column.is_stored())
            && filled.iter().all(|(name, _)| *name != DELETED_COLUMN)
        {
            filled.push((DELETED_COLUMN, "0".into()));
        }
        let (targets, values) = filled.into_iter().map(|(name, value)| (quote::name(name), value)).unzip();
        Self {
            transport,
            inputs,
            key,
            targets,
            values,
            refusals,
            table: plan.source().for_reading(),
            server: server.clone(),
        }
    }

    /// The columns of the Native blocks on the stream route.
    pub fn fields(&self) -> Vec<Field> {
        let field = |(index, (column, wire)): (usize, &(SourceColumn, Wire))| Field {
            name: format!("c{index}"),
            kind: wire.native(),
            nullable: column.nullable,
        };
        self.inputs.iter().enumerate().map(field).collect()
    }

    /// `hint` tells MySQL which index to read by. `pace` is the most rows a second.
    pub fn range(
        &self,
        plan: &TablePlan,
        into: &TableName,
        rows: &Condition,
        hint: &str,
        path: &Path,
        pace: Option<u64>,
    ) -> RangeLoad {
        let source = plan.source();
        let exports =
            self.inputs.iter().map(|(column, wire)| wire.export(column, self.transport, &self.server));
        let select = Select::new(exports, format!("FROM {}{hint}{}", self.table, rows.mysql())).sql();
        let insert = |from: &str| self.insert(into, from, pace);
        match self.transport {
            Transport::Statement => RangeLoad {
                mount: None,
                insert: insert(&path.function(&source.database, &select)),
                select: None,
            },
            Transport::Mounted => {
                let mount = path.mount(source);
                let from = self.mounted(&mount.name, rows);
                RangeLoad { mount: Some(mount), insert: insert(&from), select: None }
            }
            Transport::Binary => {
                let fields: Vec<String> = self
                    .fields()
                    .iter()
                    .map(|field| format!("{} {}", field.name, field.type_name()))
                    .collect();
                let from = format!("input({})", quote::text(&fields.join(", ")));
                RangeLoad {
                    mount: None,
                    insert: format!("{}\nFORMAT Native", self.insert(into, &from, None)),
                    select: Some(select),
                }
            }
        }
    }

    /// The inputs, read from the temporary table `mount`.
    pub fn mounted(&self, mount: &str, rows: &Condition) -> String {
        let named = self.inputs.iter().enumerate();
        let named = named.map(|(index, (column, _))| format!("s.{} AS c{index}", quote::name(&column.name)));
        // A filter that cannot be said in ClickHouse has ruled this transport out.
        let filter = rows.clickhouse().unwrap_or_else(|| " WHERE throwIf(1)".into());
        format!("(SELECT {} FROM (SELECT * FROM {mount}{filter}) AS s)", named.collect::<Vec<_>>().join(", "))
    }

    fn insert(&self, into: &TableName, from: &str, pace: Option<u64>) -> String {
        let select = self.select(&self.values, from, pace);
        format!("INSERT INTO {} ({})\n{select}", into.sql(), self.targets.join(", "))
    }

    /// Selects `values` over the decoded inputs, and fails on a refused row.
    pub fn select(&self, values: &[String], from: &str, pace: Option<u64>) -> String {
        let decoded = self.inputs.iter().enumerate().map(|(index, (column, wire))| {
            let (c, (kind, harmless)) = (format!("c{index}"), wire.arrives_as(self.transport));
            let present = match (column.nullable, &column.kind.kind) {
                // Unlike assumeNotNull, this fails on a NULL that the catalog did not announce.
                (false, _) if self.transport == Transport::Binary => c.clone(),
                (false, _) => format!("CAST({c}, '{kind}')"),
                // Parsers of numbers and dates throw, or slow down, on the empty text under a NULL.
                (true, Kind::Decimal { .. } | Kind::Float | Kind::Double) if kind == "String" => {
                    format!("ifNull({c}, {harmless})")
                }
                (true, _) if kind == "String" && *wire != Wire::Text => format!("ifNull({c}, '2000-01-01')"),
                (true, _) => format!("CAST(assumeNotNull({c}), '{kind}')"),
            };
            let null = if column.nullable { format!(", isNull({c}) AS n{index}") } else { String::new() };
            let whole = format!("t{index}");
            let whole = if values.contains(&whole) {
                format!(", CAST({c}, 'Nullable(String)') AS {whole}")
            } else {
                String::new()
            };
            format!("{} AS v{index}{null}{whole}", wire.decode(&present, self.transport))
        });
        let pause = pace.map(|rows| format!("sleepEachRow({:.6}) = 0", 1.0 / rows as f64));
        let conditions: Vec<String> = self.guard().into_iter().chain(pause).collect();
        format!(
            "SELECT\n  {}\nFROM (\n  SELECT\n    {}\n  FROM {from}\n){}{}",
            values.join(",\n  "),
            decoded.collect::<Vec<_>>().join(",\n    "),
            if conditions.is_empty() { "" } else { "\nWHERE " },
            conditions.join("\n  AND "),
        )
    }

    /// `throwIf` takes only a constant message. A failed parse quotes its input, so a refused row
    /// is named by parsing a text that holds its column, value and key.
    fn guard(&self) -> Option<String> {
        let shown = |index: usize| {
            let value = format!("hex(left(toString(v{index}), {SHOWN_BYTES}))");
            if self.inputs[index].0.nullable { format!("if(n{index}, 'NULL', {value})") } else { value }
        };
        let any = self
            .refusals
            .iter()
            .map(|(_, refused)| refused.clone())
            .reduce(|a, b| format!("{a}\n  OR {b}"))?;
        let which: String = self
            .refusals
            .iter()
            .map(|(index, refused)| format!("\n    {refused}, concat('{index}:', {}),", shown(*index)))
            .collect();
        let key: String = self.key.iter().map(|&index| format!(", ':', {}", shown(index))).collect();
        Some(format!(
            "toUInt8(if({any},\n  concat('{REFUSED}', multiIf({which}\n    ''){key}, ';'), '0')) = 0"
        ))
    }

    /// The refusal that a server's error message carries, if it carries one.
    pub fn refusal(&self, plan: &TablePlan, message: &str) -> Option<Problem> {
        let mut fields = message.split_once(REFUSED)?.1.split_once(';')?.0.split(':');
        let column = plan.columns.get(fields.next()?.parse::<usize>().ok()?)?;
        let show = |field: &str, wire: Wire| {
            hex::decode(field).map_or_else(|_| "NULL".into(), |bytes| wire.display(&bytes))
        };
        let value = hex::decode(fields.next()?).ok();
        let key = self.key.iter().zip(fields).map(|(&index, field)| {
            format!("{} = {}", self.inputs[index].0.name, show(field, self.inputs[index].1))
        });
        let key = key.reduce(|a, b| format!("{a}, {b}")).map(|key| format!(" ({key})")).unwrap_or_default();
        Some(refusal::explain(plan, column, value.as_deref(), &key))
    }
}
