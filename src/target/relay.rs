//! What survives when something between us and ClickHouse rewrites requests: an HTTP proxy, or a
//! front over an embedded engine. ClickHouse's own port is never asked these questions.

use anyhow::Result;

use super::connection::{Connection, PASSWORD_PARAMETER, Request};
use crate::problem::{is_lost, problem};
use crate::schema::clickhouse::quote;

#[derive(Debug, Clone, Copy)]
pub struct Relay {
    /// Whether a parameter sent beside a statement reaches it.
    pub passes_parameters: bool,
    /// Whether `system.processes` lists a statement under the id that we gave it.
    pub shows_statements: bool,
}

impl Relay {
    pub fn examine(connection: &Connection) -> Result<Self> {
        let setting = "SELECT value FROM system.settings WHERE name = 'precise_float_parsing'";
        if !answers_one(connection.request(setting))? && connection.pins("precise_float_parsing") {
            return Err(problem(
                format!(
                    "the proxy at {} drops the settings of a request, without which values would change in silence",
                    connection.endpoint.address()
                ),
                "use ClickHouse's own HTTP port, or let the proxy pass URL parameters on",
            ));
        }
        let parameter = connection.request(format!("SELECT {PASSWORD_PARAMETER}"));
        let id = connection.query_id("ask");
        let itself = format!("SELECT count() FROM system.processes WHERE query_id = {}", quote::text(&id));
        Ok(Self {
            passes_parameters: answers_one(parameter.setting("param_password", 1)).unwrap_or(false),
            shows_statements: answers_one(connection.request(itself).id(id))?,
        })
    }
}

fn answers_one(request: Request) -> Result<bool> {
    match request.rows() {
        Ok(rows) => Ok(rows.first().is_some_and(|row| row.get(0) == Some("1"))),
        Err(error) if is_lost(&error) || error.is::<crate::cancel::Interrupted>() => Err(error),
        Err(_) => Ok(false),
    }
}
