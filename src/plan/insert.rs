//! The INSERT that fills staging. The routes differ only in where its rows come from.

use anyhow::Context as _;

use super::cast::Wire;
use super::cast::wire::{SHOWN_BYTES, Transport};
use super::checksum::BothDialects;
use super::columns::{Alias, ColumnPlan};
use super::refusal;
use super::table::TablePlan;
use crate::mask::MaskKey;
use crate::problem::{Problem, ProblemKind};
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{DELETED_COLUMN, TableName};
use crate::schema::clickhouse::types::Base;
use crate::schema::mysql::select::Condition;
use crate::schema::mysql::table::{Dialect, SourceColumn, SourceTable};
use crate::schema::mysql::types::Kind;
use crate::schema::wrapped;
use crate::source::Access;
use crate::source::mysql::gateway::Mount;
use crate::target::native::Field;

/// Starts the text that a refused row puts into ClickHouse's error.
const REFUSED: &str = "clickferry-refused:";
/// What a statement that checks itself fails with.
const CUT_SHORT: &str = "other rows arrived than MySQL counts in the same statement";
const OTHER_HASH: &str = "the checksum of a loaded row differs from that of MySQL";

#[derive(Debug, Clone)]
pub struct Insert {
    pub transport: Transport,
    /// The plan's columns, then any key columns that are read only to name a refused row.
    inputs: Vec<Input>,
    /// Which inputs make the key.
    key: Vec<usize>,
    targets: Vec<String>,
    values: Vec<String>,
    /// For each column that can refuse a row: its index and the condition.
    refusals: Vec<(usize, String)>,
    /// Whether it keeps a refused row of each tenant, where a load would stop at the first.
    lists_refusals: bool,
    /// Whether MySQL sends its count of the rows with each, and what else: a row's hash, as each server computes it.
    is_counted: bool,
    row_hash: Option<BothDialects>,
    dialect: Dialect,
    mask_key: Option<MaskKey>,
}

#[derive(Debug, Clone)]
struct Input {
    column: SourceColumn,
    wire: Wire,
    alias: Alias,
}

/// The statements that load one key range.
pub struct RangeLoad {
    /// The temporary table that the insert reads.
    pub mount: Option<Mount>,
    pub insert: String,
    /// What we read ourselves, on the stream route.
    pub select: Option<String>,
}

impl Insert {
    /// `version` fills the target's `_sync_version`, if it has one.
    pub fn new(plan: &TablePlan, transport: Transport, version: u64, dialect: Dialect) -> Self {
        let input = |column: &ColumnPlan| Input {
            column: column.source.clone(),
            wire: column.rule.wire,
            alias: column.alias.clone(),
        };
        let mut inputs: Vec<Input> = plan.columns.iter().map(input).collect();
        let refusals: Vec<_> =
            plan.columns.iter().filter_map(|column| Some((column.index, column.refused()?))).collect();
        let mut key = Vec::new();
        for column in plan.source().key_columns().into_iter().filter(|_| !refusals.is_empty()) {
            let loaded = inputs.iter().position(|input| input.column.sql == column.sql);
            // A masked column names a row by its hash, or not at all.
            if loaded.is_none() && plan.is_masked(column) {
                continue;
            }
            key.push(loaded.unwrap_or_else(|| {
                let wire = column.kind.integer().map_or(Wire::Text, Wire::Integer);
                inputs.push(Input { column: column.clone(), wire, alias: Alias::new(inputs.len(), None) });
                inputs.len() - 1
            }));
        }
        // Taking text apart into a value and a NULL flag, and putting it together again, copies it.
        let value = |column: &ColumnPlan| match column.is_nullable_text() {
            true => column.alias.text(),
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
            lists_refusals: false,
            is_counted: false,
            row_hash: None,
            dialect,
            mask_key: plan.inspected.options.mask_key.clone(),
        }
    }

    /// An insert that fails unless its last row is the last that MySQL counts. Only in the same
    /// statement is that count of the same moment.
    pub fn counted(self) -> Self {
        Self { is_counted: true, ..self }
    }

    /// For the same reason, one that compares each row with its hash from MySQL.
    pub fn hashed(self, row_hash: BothDialects) -> Self {
        Self { row_hash: Some(row_hash), ..self }
    }

    pub fn checks_itself(&self) -> bool {
        self.is_counted
    }

    /// An insert of the same rows that keeps only, for each `tenant`, the text of its first refusal.
    pub fn of_refusals(&self, tenant: String) -> Self {
        let (targets, values) = (vec!["tenant".into(), "refusal".into()], vec![tenant, self.refusal_text()]);
        Self { targets, values, lists_refusals: true, is_counted: false, row_hash: None, ..self.clone() }
    }

    /// The columns of the Native blocks on the stream route.
    pub fn fields(&self) -> Vec<Field> {
        let field = |input: &Input| Field {
            name: input.alias.raw(),
            kind: input.wire.native(),
            nullable: input.column.nullable,
        };
        self.inputs.iter().map(field).collect()
    }

    /// The places of the fields that the stream route hashes, each with the key.
    pub fn hashed_fields(&self) -> anyhow::Result<Vec<(usize, MaskKey)>> {
        let hashed = self.inputs.iter().enumerate().filter(|(_, input)| input.column.is_hashed());
        hashed
            .map(|(at, _)| Ok((at, self.mask_key.clone().context("there is no key to hash with")?)))
            .collect()
    }

    /// `hint` tells MySQL which index to read by. `pace` is the most rows a second.
    pub fn range(
        &self,
        source: &SourceTable,
        into: &TableName,
        rows: &Condition,
        hint: &str,
        access: &Access,
        pace: Option<u64>,
    ) -> RangeLoad {
        let export = |Input { column, wire, alias }: &Input| {
            format!("{} AS `{}`", wire.export(column, self.transport, self.dialect), alias.raw())
        };
        let from = source.for_reading();
        let count =
            self.is_counted.then(|| format!("(SELECT COUNT(*) FROM {from}{}) AS _count", rows.mysql()));
        let hash = self.row_hash.as_ref().map(|hash| format!("{} AS _hash", hash.mysql));
        let exports = wrapped(self.inputs.iter().map(export).chain(count).chain(hash), "      ");
        let select = format!("SELECT {exports}\n    FROM {from}{hint}{}", rows.mysql_lines());
        let insert = |from: &str, pace| {
            let select = self.select(&self.values, from, pace);
            format!("INSERT INTO {}\n  ({})\n{select}", into.sql(), wrapped(&self.targets, "  "))
        };
        match (self.transport, access) {
            (Transport::Statement, Access::Mysql(path)) => {
                let mut from = path.function(&source.database, &select);
                if self.is_counted {
                    // This frame holds one row only at the last, and keeps no earlier row in memory.
                    from += &format!(
                        "\n  WINDOW _next AS (ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING)\n  \
                         QUALIFY throwIf(count() OVER _next = 1 AND row_number() OVER _next != _count, '{CUT_SHORT}') = 0"
                    );
                }
                RangeLoad { mount: None, insert: insert(&from, pace), select: None }
            }
            (Transport::Binary, _) => {
                let typed = |field: Field| format!("`{}` {}", field.name, field.type_name());
                let structure =
                    quote::heredoc("columns", &wrapped(self.fields().into_iter().map(typed), "    "));
                let insert = format!("{}\nFORMAT Native", insert(&format!("input({structure})"), None));
                RangeLoad { mount: None, insert, select: Some(select) }
            }
            _ => {
                let mount = access.mount(source);
                RangeLoad {
                    insert: insert(&self.mounted(&mount.name, rows), pace),
                    mount: Some(mount),
                    select: None,
                }
            }
        }
    }

    /// The inputs, read from the temporary table `mount`.
    pub fn mounted(&self, mount: &str, rows: &Condition) -> String {
        let named = |Input { column, alias, .. }: &Input| match column.mask {
            Some(_) => format!("materialize(NULL::Nullable(String)) AS `{}`", alias.raw()),
            None => format!("s.{} AS `{}`", quote::name(&column.name), alias.raw()),
        };
        // A filter that cannot be said in ClickHouse has ruled this transport out.
        let filter = rows.clickhouse().unwrap_or_else(|| " WHERE throwIf(1)".into());
        format!(
            "(SELECT {}\n    FROM (SELECT * FROM {mount}{filter}) AS s)",
            wrapped(self.inputs.iter().map(named), "    ")
        )
    }

    /// Selects `values` over the decoded inputs, and fails on a refused row.
    pub fn select(&self, values: &[String], from: &str, pace: Option<u64>) -> String {
        let decoded = self.inputs.iter().flat_map(|Input { column, wire, alias }| {
            let (raw, (kind, harmless)) = (format!("`{}`", alias.raw()), wire.arrives_as(self.transport));
            let present = match (column.nullable, &column.kind.kind) {
                // Unlike assumeNotNull, this fails on a NULL that the catalog did not announce.
                (false, _) if self.transport == Transport::Binary => raw.clone(),
                (false, _) => format!("{raw}::{kind}"),
                // Parsers of numbers and dates throw, or slow down, on the empty text under a NULL.
                (true, Kind::Decimal { .. } | Kind::Float | Kind::Double) if kind == "String" => {
                    format!("ifNull({raw}, {harmless})")
                }
                (true, _) if kind == "String" && *wire != Wire::Text => {
                    format!("ifNull({raw}, '2000-01-01')")
                }
                (true, _) => format!("assumeNotNull({raw})::{kind}"),
            };
            let value = format!("{} AS {}", wire.decode(&present, self.transport), alias.value());
            let is_null = column.nullable.then(|| format!("isNull({raw}) AS {}", alias.is_null()));
            let is_text = values.contains(&alias.text());
            let is_unused = is_text
                && self.row_hash.is_none()
                && self.refusals.iter().all(|(at, _)| self.inputs[*at].alias.raw() != alias.raw());
            let text = is_text.then(|| format!("{raw}::Nullable(String) AS {}", alias.text()));
            [Some(value), is_null].into_iter().flatten().filter(move |_| !is_unused).chain(text)
        });
        let pause = pace.map(|rows| format!("sleepEachRow({:.6}) = 0", 1.0 / rows as f64));
        let hash = self.row_hash.as_ref().map(|hash| {
            let refused: String =
                self.refusals.iter().map(|(_, refused)| format!("{refused}, 0, ")).collect();
            format!(
                "throwIf(multiIf({refused}_hash IS NULL, 1, _hash != {}), '{OTHER_HASH}') = 0",
                hash.clickhouse
            )
        });
        let conditions: Vec<String> = pause.into_iter().chain(self.guard()).chain(hash).collect();
        format!(
            "SELECT {}\nFROM (\n  SELECT {}\n  FROM {from}\n){}{}",
            wrapped(values, "  "),
            wrapped(decoded.chain(self.row_hash.as_ref().map(|_| "_hash".into())), "    "),
            if conditions.is_empty() { "" } else { "\nWHERE " },
            conditions.join("\n  AND "),
        )
    }

    /// `throwIf` takes only a constant message. A failed parse quotes its input, so a refused row
    /// is named by parsing a text that holds its column, value and key.
    fn guard(&self) -> Option<String> {
        let any = self
            .refusals
            .iter()
            .map(|(_, refused)| refused.clone())
            .reduce(|a, b| format!("{a}\n  OR {b}"))?;
        Some(match self.lists_refusals {
            true => format!("({any})\nLIMIT 1 BY {}", self.values[0]),
            false => format!("toUInt8(if({any},\n  {}, '0')) = 0", self.refusal_text()),
        })
    }

    fn refusal_text(&self) -> String {
        let shown = |index: usize| {
            let Input { column, alias, .. } = &self.inputs[index];
            let value = format!("hex(left(toString({}), {SHOWN_BYTES}))", alias.value());
            if column.nullable { format!("if({}, 'NULL', {value})", alias.is_null()) } else { value }
        };
        let case = |(index, refused): &(usize, String)| {
            wrapped([refused.clone(), format!("concat('{index}:', {})", shown(*index))], "      ")
        };
        let cases: String = self.refusals.iter().map(|refusal| format!("\n    {},", case(refusal))).collect();
        let key: String = self.key.iter().map(|&index| format!(", ':', {}", shown(index))).collect();
        format!("concat('{REFUSED}', multiIf({cases}\n    ''){key}, ';')")
    }

    /// The refusal that a text from the server carries, if it carries one.
    pub fn refusal(&self, plan: &TablePlan, message: &str) -> Option<Problem> {
        let failed =
            [CUT_SHORT, OTHER_HASH].into_iter().find(|check| message.contains(&format!(": {check}")));
        if let Some(check) = failed {
            return Some(Problem::new(check, super::loading::UNEXPLAINED).of_kind(ProblemKind::Unequal));
        }
        let mut fields = message.split_once(REFUSED)?.1.split_once(';')?.0.split(':');
        let column = plan.columns.get(fields.next()?.parse::<usize>().ok()?)?;
        let value = hex::decode(fields.next()?).ok();
        let key = self.key.iter().zip(fields).map(|(&index, field)| {
            let Input { column, wire, .. } = &self.inputs[index];
            format!(
                "{} = {}",
                column.name,
                hex::decode(field).map_or("NULL".into(), |bytes| wire.display(&bytes))
            )
        });
        let key = key.reduce(|a, b| format!("{a}, {b}")).map(|key| format!(" ({key})")).unwrap_or_default();
        Some(refusal::explain(plan, column, value.as_deref(), &key).of_kind(ProblemKind::Value))
    }
}
