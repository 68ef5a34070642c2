//! One column's way into the target: its cast, and what stands in for NULLs and zero dates.

use super::cast::{self, Lossy, Pair, Rule, Servers, Wire, wire};
use super::options::ColumnOptions;
use crate::problem::Problem;
use crate::schema::clickhouse::quote;
use crate::schema::clickhouse::table::{Filling, TargetColumn};
use crate::schema::clickhouse::types::Base;
use crate::schema::mysql::table::SourceColumn;
use crate::source::mysql::rows::NO_DATE;

/// What the target gets in place of a missing value.
#[derive(Debug, Clone)]
pub enum Substitute {
    Null,
    /// The target column's own DEFAULT.
    Default(String),
    Constant {
        text: String,
        rule: Rule,
    },
    Refuse,
}

impl Substitute {
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refuse)
    }

    /// How a report names it, unless it is plain NULL or a refusal.
    pub fn label(&self) -> Option<String> {
        match self {
            Self::Default(default) => Some(format!("DEFAULT {default}")),
            Self::Constant { text, .. } if text.parse::<f64>().is_ok() => Some(text.clone()),
            Self::Constant { text, .. } => Some(quote::text(text)),
            Self::Null | Self::Refuse => None,
        }
    }
}

/// What a column is called inside a load.
#[derive(Debug, Clone)]
pub struct Alias(String);

impl Alias {
    /// Its own name where both servers take that anywhere, and else its number.
    pub fn new(index: usize, name: Option<&str>) -> Self {
        let is_plain = |name: &&str| {
            name.len() <= 48
                && name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        Self(name.filter(is_plain).map_or(format!("column:{index}"), Into::into))
    }

    /// The unquoted name of the column as it arrives from the source.
    pub fn raw(&self) -> String {
        format!("{}:raw", self.0)
    }

    /// Its decoded value, which is never NULL.
    pub fn value(&self) -> String {
        format!("`{}`", self.0)
    }

    pub fn is_null(&self) -> String {
        format!("`{}:null`", self.0)
    }

    /// Both of those as nullable text.
    pub fn text(&self) -> String {
        format!("`{}:text`", self.0)
    }
}

#[derive(Debug, Clone)]
pub struct ColumnPlan {
    /// Its place among the columns of a load.
    pub index: usize,
    pub alias: Alias,
    pub source: SourceColumn,
    pub target: TargetColumn,
    pub rule: Rule,
    pub lossy: Option<Lossy>,
    /// `None` where the source cannot hold one.
    pub on_null: Option<Substitute>,
    pub on_zero_date: Option<Substitute>,
    /// For `lossy = "null"`.
    on_misfit: Option<Substitute>,
}

impl ColumnPlan {
    /// `Ok(None)` when the two types have no rule.
    pub fn new(
        (index, alias): (usize, Alias),
        source: &SourceColumn,
        target: &TargetColumn,
        options: &ColumnOptions,
        servers: Servers,
    ) -> Result<Option<Self>, Problem> {
        let v = alias.value();
        let pair = Pair { source, target: &target.kind, lossy: options.lossy, servers };
        let Some(rule) = cast::rule(&pair, &v) else { return Ok(None) };
        let constant = |text: &str| {
            let rule =
                cast::constant(text, &target.kind, servers).ok_or_else(|| bad_constant(target, text))?;
            Ok(Substitute::Constant { text: text.into(), rule })
        };
        let missing = match &options.null_as {
            Some(text) => constant(text)?,
            None if target.kind.nullable => Substitute::Null,
            None => Substitute::Refuse,
        };
        let on_null = match (&missing, &target.filling) {
            (Substitute::Refuse, Filling::Default(default)) => Substitute::Default(default.clone()),
            (Substitute::Refuse, _) if source.kind.is_flag() && !source.is_hashed() => {
                constant("0").unwrap_or(Substitute::Refuse)
            }
            _ => missing.clone(),
        };
        let on_misfit =
            (options.lossy == Some(Lossy::Null) && !rule.guards.is_empty()).then(|| match &on_null {
                Substitute::Default(_) => on_null.clone(),
                _ => missing.clone(),
            });
        if on_misfit.as_ref().is_some_and(Substitute::is_refusal) {
            return Err(Problem::new(
                format!("column {} has lossy = \"null\", but {} holds no NULL", target.name, target.kind),
                "make the column Nullable, or give it a null_as too",
            ));
        }
        Ok(Some(Self {
            index,
            alias,
            source: source.clone(),
            target: target.clone(),
            rule,
            lossy: options.lossy.filter(|_| source.mask.is_none()),
            on_null: source.nullable.then_some(on_null),
            on_zero_date: (source.kind.is_calendar() && source.mask.is_none()).then_some(missing),
            on_misfit,
        }))
    }

    /// Whether values of the source's type can be refused for not fitting.
    pub fn is_narrow(&self) -> bool {
        self.rule.narrow && self.on_misfit.is_none()
    }

    /// Whether distinct source values always stay distinct.
    pub fn keeps_values(&self) -> bool {
        self.lossy.is_none() && self.substitutes().all(|substitute| substitute.label().is_none())
    }

    /// Whether `lossy` lets a value arrive as another, and not only as NULL.
    pub fn alters_values(&self) -> bool {
        matches!(self.lossy, Some(Lossy::Round | Lossy::Clamp))
            || self.on_misfit.as_ref().is_some_and(|substitute| substitute.label().is_some())
    }

    /// Whether the config lets a row with another value, or none, arrive holding this one.
    pub fn may_turn_others_into(&self, value: &str) -> bool {
        let is_value = |substitute: &Substitute| matches!(substitute, Substitute::Constant { text, .. } if text == value);
        matches!(self.lossy, Some(Lossy::Round | Lossy::Clamp))
            || matches!(self.on_misfit, Some(Substitute::Default(_)))
            || self.substitutes().any(is_value)
    }

    /// Everything that can take the place of a value.
    pub fn substitutes(&self) -> impl Iterator<Item = &Substitute> {
        [&self.on_null, &self.on_zero_date, &self.on_misfit].into_iter().flatten()
    }

    /// The conditions under which a row has no value to cast, each with what happens then.
    fn exceptions(&self) -> Vec<(String, &Substitute)> {
        let v = self.alias.value();
        let zero = match self.rule.wire {
            Wire::Text => format!("{v} = '{}'", wire::zero_text(&self.source)),
            _ => format!("{v} = {NO_DATE}"),
        };
        let misfit = format!("NOT ({})", self.rule.guards.join(" AND "));
        [(self.alias.is_null(), &self.on_null), (zero, &self.on_zero_date), (misfit, &self.on_misfit)]
            .into_iter()
            .filter_map(|(condition, substitute)| Some((condition, substitute.as_ref()?)))
            .collect()
    }

    /// Whether the column is text that arrives as it is, NULLs included.
    pub fn is_nullable_text(&self) -> bool {
        self.rule.wire == Wire::Text
            && self.value() == format!("if({}, NULL, {})", self.alias.is_null(), self.alias.value())
    }

    /// What the INSERT selects for this column.
    pub fn value(&self) -> String {
        let can_be_null = !matches!(self.target.kind.base, Base::Array(_) | Base::Json);
        self.exceptions().iter().rev().fold(self.rule.value.clone(), |value, (condition, substitute)| {
            let instead = match substitute {
                Substitute::Refuse => return value,
                Substitute::Constant { rule, .. } => rule.value.clone(),
                Substitute::Default(default) if !can_be_null => {
                    format!("CAST({default}, {})", quote::text(&self.target.kind.text))
                }
                // ClickHouse puts the DEFAULT in place of a NULL, and knows the other columns by name.
                Substitute::Null | Substitute::Default(_) => "NULL".into(),
            };
            format!("if({condition}, {instead}, {value})")
        })
    }

    /// True for a row that must stop the copy. `None` where no row can.
    pub fn refused(&self) -> Option<String> {
        let guards = (!self.rule.guards.is_empty() && self.on_misfit.is_none())
            .then(|| format!("NOT ({})", self.rule.guards.join(" AND ")));
        self.exceptions().iter().rev().fold(guards, |refused, (condition, substitute)| {
            match (substitute.is_refusal(), refused) {
                (true, Some(refused)) => Some(format!("({condition} OR {refused})")),
                (true, None) => Some(format!("({condition})")),
                (false, refused) => refused.map(|refused| format!("(NOT ({condition}) AND {refused})")),
            }
        })
    }

    /// The operator's constants, each with the condition under which it fits the target.
    pub fn constants(&self) -> impl Iterator<Item = (Problem, String)> {
        self.substitutes().filter_map(|substitute| match substitute {
            Substitute::Constant { text, rule } if !rule.guards.is_empty() && !self.is_flag_zero(text) => {
                Some((bad_constant(&self.target, text), rule.guards.join(" AND ")))
            }
            _ => None,
        })
    }

    /// Our own zero for a flag needs no checking where the target counts.
    fn is_flag_zero(&self, text: &str) -> bool {
        text == "0" && matches!(self.target.kind.base, Base::Integer(_) | Base::Bool)
    }
}

fn bad_constant(target: &TargetColumn, text: &str) -> Problem {
    Problem::new(
        format!("null_as for column {}: {} is no value of {}", target.name, quote::text(text), target.kind),
        "give a value that the ClickHouse column holds unchanged",
    )
}
