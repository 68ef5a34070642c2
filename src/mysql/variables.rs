//! Reading a server's variables and counters.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::direct::results;
use super::reader::{Link, Reader, Scan};
use super::select::Condition;
use super::server::MysqlServer;
use crate::problem::is_lost;

const VARIABLES: [&str; 13] = [
    "lower_case_table_names",
    "version",
    "hostname",
    "port",
    "datadir",
    "server_id",
    "server_uuid",
    "time_zone",
    "system_time_zone",
    "sql_select_limit",
    "max_execution_time",
    "max_statement_time",
    "init_connect",
];

/// The first question on a link. It is asked once: a server that is down should be reported soon.
pub fn server(link: &Link) -> Result<MysqlServer> {
    let variables = global_variables(link, &VARIABLES)?;
    let get = |name: &str| variables.get(name).map_or("", String::as_str);
    // It runs on every connection of an ordinary user, and overrides the global value.
    let is_set_on_connect = |name: &str| get("init_connect").to_lowercase().contains(name);
    let is_set = |name: &&str| match *name {
        _ if is_set_on_connect(name) => true,
        "sql_select_limit" => get(name) != u64::MAX.to_string(),
        _ => get(name).parse::<f64>().is_ok_and(|limit| limit > 0.0),
    };
    Ok(MysqlServer {
        version: variables.get("version").context("MySQL did not tell its version")?.clone(),
        name: format!("{}:{}", get("hostname"), get("port")),
        identity: ["hostname", "port", "datadir", "server_id", "server_uuid"].map(get).join(" "),
        time_zone: match get("time_zone") {
            _ if is_set_on_connect("time_zone") => "set by init_connect",
            "SYSTEM" => get("system_time_zone"),
            zone => zone,
        }
        .into(),
        ignores_case: !["", "0"].contains(&get("lower_case_table_names")),
        limits: ["sql_select_limit", "max_execution_time", "max_statement_time"]
            .into_iter()
            .filter(is_set)
            .collect(),
    })
}

/// Those of the named variables that this server has.
pub fn global_variables(link: &Link, names: &[&str]) -> Result<HashMap<String, String>> {
    globals(link, "global_variables", "VARIABLES", names)
}

pub fn global_status(link: &Link, names: &[&str]) -> Result<HashMap<String, String>> {
    globals(link, "global_status", "STATUS", names)
}

fn globals(link: &Link, table: &'static str, shown: &str, names: &[&str]) -> Result<HashMap<String, String>> {
    // MariaDB keeps these in information_schema, in upper case.
    let names: Vec<String> = names.iter().flat_map(|name| [name.to_string(), name.to_uppercase()]).collect();
    let condition = Condition::one_of("VARIABLE_NAME", &names);
    let rows = match link {
        Link::Direct(direct) => {
            let sql = format!("SHOW GLOBAL {shown}{}", condition.mysql());
            direct.run(move |conn| results(conn, &sql))?.concat()
        }
        Link::Gateway(_) => {
            // Servers that do not know the hints of MySQL 8 take them for a comment.
            let server = MysqlServer { version: "8".into(), ..MysqlServer::default() };
            let reader = Reader { link: link.clone(), server, database: "information_schema".into() };
            let scan = |database| {
                let columns = vec!["VARIABLE_NAME", "VARIABLE_VALUE"];
                reader.scan_once(&Scan { database, table, columns, condition: condition.clone() })
            };
            match scan("performance_schema") {
                Err(error) if !is_lost(&error) => scan("information_schema").map_err(|_| error)?,
                other => other?,
            }
        }
    };
    Ok(rows.iter().map(|row| (row.text(0).to_lowercase(), row.text(1))).collect())
}
