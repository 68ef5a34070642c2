//! Reading a server's variables and counters.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::direct::results;
use super::reader::{Link, Reader, Scan};
use super::server::MysqlServer;
use super::{cluster, identity, inherited};
use crate::problem::is_lost;
use crate::schema::mysql::select::Condition;

/// Variables by their names in lower case.
#[derive(Debug, Clone, Default)]
pub struct Variables(pub HashMap<String, String>);

impl Variables {
    /// The value, which is empty for a variable that the server lacks.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }
}

/// The first question on a link. It is asked once: a server that is down should be reported soon.
/// It reads the session's values, since `init_connect` can set them in ways that no text shows.
pub fn server(link: &Link) -> Result<MysqlServer> {
    let general =
        ["version", "system_time_zone", "lower_case_table_names", "innodb_version", "innodb_read_only"];
    let names =
        [&general[..], &identity::VARIABLES, &inherited::VARIABLES, &inherited::MEANING, &cluster::VARIABLES]
            .concat();
    let session = Variables(read(link, "session_variables", "SESSION VARIABLES", &names)?);
    // Vitess shows a `sql_select_limit` of its own, which is 0 where there is none.
    let is_vitess = matches!(link, Link::Direct(direct) if direct.is_vitess());
    if !(is_vitess && session.get("sql_select_limit") == "0") {
        inherited::require_whole_results(&session)?;
    }
    let get = |name: &str| session.get(name);
    let mut server = MysqlServer {
        version: session.0.get("version").context("MySQL did not tell its version")?.clone(),
        name: format!("{}:{}", get("hostname"), get("port")),
        identity: identity::VARIABLES.map(get).join(" "),
        time_zone: match get("time_zone") {
            "SYSTEM" => get("system_time_zone"),
            zone => zone,
        }
        .into(),
        ignores_case: !["", "0"].contains(&get("lower_case_table_names")),
        limits: if is_vitess { inherited::limits(&session, false) } else { Vec::new() },
        is_vitess,
        session,
    };
    if let Link::Gateway(gateway) = link {
        server.limits = inherited::limits(&server.session, gateway.takes_statements() && server.is_mysql_8());
    }
    Ok(server)
}

/// Those of the named variables that this server has.
pub fn global_variables(link: &Link, names: &[&str]) -> Result<HashMap<String, String>> {
    read(link, "global_variables", "GLOBAL VARIABLES", names)
}

pub fn global_status(link: &Link, names: &[&str]) -> Result<HashMap<String, String>> {
    read(link, "global_status", "GLOBAL STATUS", names)
}

/// We ask with SHOW, which ClickHouse cannot pass on. It reads the table that holds the same.
fn read(link: &Link, table: &'static str, shown: &str, names: &[&str]) -> Result<HashMap<String, String>> {
    // MariaDB keeps these in information_schema, in upper case.
    let names: Vec<String> = names.iter().flat_map(|name| [name.to_string(), name.to_uppercase()]).collect();
    let condition = Condition::one_of("VARIABLE_NAME", &names);
    let rows = match link {
        Link::Direct(direct) => {
            let sql = format!("SHOW {shown}{}", condition.mysql());
            direct.run(move |conn| results(conn, &sql))?.concat()
        }
        Link::Gateway(_) => {
            let reader = Reader {
                link: link.clone(),
                server: MysqlServer::default(),
                database: "information_schema".into(),
            };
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
