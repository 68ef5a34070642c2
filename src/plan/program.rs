//! A program: the steps of one copy or one round. `execute` runs it, and a dry run prints it.

use serde::Serialize;

use super::copy::CopyPlan;
use super::loading::Loading;
use crate::publish::{Attempt, Publication};
use crate::schema::clickhouse::table::ClickhouseServer;

pub struct Program {
    pub plan: CopyPlan,
    pub steps: Vec<Step>,
}

pub enum Step {
    Load(Box<Loading>),
    Check(Check),
    /// Waits until no other run is publishing into the table.
    TakeTurn,
    /// What it sends depends on the target's state just then; see [`Publication::tasks`].
    Publish(Box<Publication>),
}

/// What must hold of the loaded rows before the target is touched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Shrink,
    Origin,
    Folding,
    /// For a first load that a repair has just finished, and that the views must not get twice.
    Views,
    Schemas,
}

impl Check {
    fn claim(self) -> &'static str {
        match self {
            Self::Shrink => "no large loss is unexplained",
            Self::Origin => "the old rows are of the same data",
            Self::Folding => "the engine would lose no row",
            Self::Views => "the views have these very rows",
            Self::Schemas => "neither schema has changed",
        }
    }
}

/// One statement of a dry run.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Statement {
    pub comment: String,
    pub server: &'static str,
    /// Empty for a step that only reads or waits.
    pub sql: String,
    /// Whether it is sent only on the branch that the comment names.
    pub conditional: bool,
    /// Whether it differs from an earlier one only in its key range.
    #[serde(skip)]
    pub is_repeat: bool,
}

impl Statement {
    pub fn new(sql: String) -> Self {
        Self { server: "clickhouse", sql, ..Self::default() }
    }

    pub fn in_mysql(sql: String) -> Self {
        Self { server: "mysql", sql, ..Self::default() }
    }

    pub fn about(self, comment: impl Into<String>) -> Self {
        Self { comment: comment.into(), ..self }
    }

    pub fn list(statements: impl IntoIterator<Item = String>) -> Vec<Self> {
        statements.into_iter().map(Self::new).collect()
    }

    /// Statements under one comment, which stands alone if there are none.
    pub fn group(comment: &str, statements: impl IntoIterator<Item = String>) -> Vec<Self> {
        let mut statements = statements.into_iter();
        let first = Self::new(statements.next().unwrap_or_default()).about(comment);
        [vec![first], Self::list(statements)].concat()
    }
}

impl Program {
    /// Loads, checks and publishes. `checks` are those beyond the ones that every publish has.
    pub fn publishing(
        plan: &CopyPlan,
        loading: Loading,
        mut checks: Vec<Check>,
        publication: Publication,
    ) -> Self {
        checks.extend(plan.table.target.storage().folds().then_some(Check::Folding));
        let mut steps = vec![Step::Load(Box::new(loading))];
        steps.extend(checks.into_iter().map(Step::Check));
        // The lock on a whole table has kept all other runs out already, unless the table was missing, and its servers unknown.
        steps.extend(
            (plan.scope.tenant().is_some() || plan.table.target.is_clustered()).then_some(Step::TakeTurn),
        );
        steps.extend([Step::Check(Check::Schemas), Step::Publish(Box::new(publication))]);
        Self { plan: plan.clone(), steps }
    }

    /// Only loads, for the command to look at the rows.
    pub fn loading(plan: &CopyPlan, loading: Loading) -> Self {
        Self { plan: plan.clone(), steps: vec![Step::Load(Box::new(loading))] }
    }

    pub fn publication(&self) -> Option<&Publication> {
        self.steps.iter().find_map(|step| match step {
            Step::Publish(publication) => Some(&**publication),
            _ => None,
        })
    }

    /// All that the program sends if nothing goes wrong, given the `attempt` that it would make at publishing.
    pub fn statements(&self, attempt: Option<&Attempt>, server: &ClickhouseServer) -> Vec<Statement> {
        let (mut statements, mut clearing) = (Vec::new(), None);
        for step in &self.steps {
            match step {
                Step::Load(loading) => {
                    let partitions = attempt.map_or(&[][..], |attempt| &attempt.publication.partitions);
                    let (load, clear) = loading.statements(partitions, server);
                    statements.extend(load);
                    clearing = Some(clear.about("Write the ledger, and clear up."));
                }
                Step::Check(check) => {
                    statements.extend(Statement::group(&format!("Check that {}.", check.claim()), []))
                }
                Step::TakeTurn => statements
                    .extend(Statement::group("Wait until no other run publishes into this table.", [])),
                Step::Publish(publication) => {
                    let sharded = publication.target.on_each_shard().map(|_| {
                        Statement::group("Each shard links its part into a staging table of its own, and publishes that side by side\nwith the others. None changes its table until all are ready. This is the first shard:", [])
                    });
                    statements.extend(
                        sharded
                            .into_iter()
                            .flatten()
                            .chain(attempt.into_iter().flat_map(Attempt::statements)),
                    )
                }
            }
        }
        statements.extend(clearing);
        statements
    }
}
