//! What a run has done to its targets so far, so that a refusal says "Nothing was changed" only when that is true.

use std::sync::Mutex;

use crate::problem::{hint_of, problem};
use crate::schema::clickhouse::table::TableName;

struct Change {
    target: TableName,
    /// `None` for a change of the whole table.
    tenant: Option<String>,
    what: String,
}

#[derive(Default)]
pub struct Changes(Mutex<Vec<Change>>);

impl Changes {
    /// `what` goes on from "this run", as in `created the table`.
    pub fn note(&self, target: &TableName, tenant: Option<&str>, what: impl Into<String>) {
        let change = Change { target: target.clone(), tenant: tenant.map(Into::into), what: what.into() };
        self.0.lock().unwrap().push(change);
    }

    /// The error of a step that has changed nothing itself, with what the steps before it did.
    pub fn refusal(&self, target: &TableName, tenant: Option<&str>, error: &anyhow::Error) -> anyhow::Error {
        let changes = self.0.lock().unwrap();
        let concerns = |change: &&Change| {
            change.target == *target && change.tenant.as_deref().zip(tenant).is_none_or(|(a, b)| a == b)
        };
        let mut done: Vec<&str> =
            changes.iter().filter(concerns).map(|change| change.what.as_str()).collect();
        done.dedup();
        let state = match done.is_empty() {
            true => "Nothing was changed.".into(),
            false => format!("Before that, this run {}.", done.join(" and ")),
        };
        problem(format!("{error:#}. {state}"), hint_of(error))
    }
}
