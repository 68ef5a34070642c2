//! The commented config that `init` writes.

use std::collections::BTreeMap;
use std::path::Path;

use indicatif::HumanBytes;
use serde_json::json;
use toml::{Table, Value};
use toml_edit::Key;

use super::{Format, inert, print_json, print_text};
use crate::console::rows;
use crate::plan::cast::Servers;
use crate::plan::create::Probed;
use crate::plan::drift::{self, DriftKind};
use crate::plan::options::Allowed;
use crate::plan::table::{Inspected, TablePlan};
use crate::schema::mysql::link::Link;
use crate::schema::mysql::table::SourceColumn;
use crate::source::mysql::server::MysqlServer;

/// Keys worth knowing of, each with an example and what it is for.
type Offer = (&'static str, &'static str, &'static str);

const MYSQL_OFFERS: [Offer; 3] = [
    (
        "password_env",
        r#""MYSQL_PASSWORD""#,
        "The variable that holds the password; or password_file, password_command.",
    ),
    (
        "address_from_clickhouse",
        r#""replica.internal:3306""#,
        "MySQL as ClickHouse reaches it. With this, one tunnel to ClickHouse is enough.",
    ),
    (
        "tunnel",
        r#"["ssh", "-N", "-L", "13306:replica.internal:3306", "bastion"]"#,
        "A port-forward to the URL's port: started, awaited and stopped for you.",
    ),
];

const CLICKHOUSE_OFFERS: [Offer; 3] = [
    ("password_env", r#""CLICKHOUSE_PASSWORD""#, "The variable that holds the password."),
    (
        "work_database",
        r#""clickferry""#,
        "Where staging tables and the ledger live, if not beside the targets.",
    ),
    (
        "tunnel",
        r#"["ssh", "-N", "-L", "18123:clickhouse.internal:8123", "bastion"]"#,
        "A port-forward, as above.",
    ),
];

const TABLES_HELP: &str = r#"# Without --table or --all, commands take the tables below. A table's section may also have:
#   target = "contacts"                        its name in ClickHouse
#   where = "deleted_at IS NULL"               a MySQL condition; narrows what is read
#   ignore = ["raw_payload"]                   columns to leave out
#   columns.score = { null_as = 0 }            what a NULL becomes
#   columns.mail = { from = "LOWER(email)" }   a MySQL expression"#;

pub struct Draft<'a> {
    pub source: &'a MysqlServer,
    pub servers: Servers<'a>,
    pub mysql: Table,
    pub clickhouse: Table,
    pub tables: Vec<Inspected>,
    /// By table: why its way to a tenant is in doubt.
    pub guesses: BTreeMap<String, String>,
}

/// Names come from the servers, and must not end the comment.
fn comment(text: &str) -> String {
    format!("# {}", inert(Format::Text, text))
}

fn tenant_column(table: &Inspected) -> Option<&str> {
    table.tenant_column().ok()?.map(|column| column.name.as_str())
}

fn parent_keys(link: &Link) -> String {
    let names = |columns: &[SourceColumn]| match columns {
        [only] => Value::from(only.name.as_str()),
        _ => columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().into(),
    };
    let keys = format!("parent = {}\nvia = {}", Value::from(link.parent.name.as_str()), names(&link.via));
    match link.parent.key_columns().into_iter().eq(&link.key) {
        true => keys,
        false => format!("{keys}\nparent_key = {}", names(&link.key)),
    }
}

impl Draft<'_> {
    pub fn to_toml(&self) -> String {
        let (mysql, clickhouse) = (self.source, self.servers.clickhouse);
        let mut parts = vec![
            comment("Flags and CLICKFERRY_* variables beat this file. `clickferry doctor` checks it."),
            section("mysql", &mysql.version, &mysql.time_zone, &self.mysql, &MYSQL_OFFERS),
            section(
                "clickhouse",
                &clickhouse.version,
                &clickhouse.time_zone,
                &self.clickhouse,
                &CLICKHOUSE_OFFERS,
            ),
            TABLES_HELP.into(),
        ];
        parts.extend(self.tables.iter().map(|table| self.table(table).join("\n")));
        parts.join("\n\n") + "\n"
    }

    fn table(&self, table: &Inspected) -> Vec<String> {
        let (source, target) = (&table.source, &table.target_name);
        let state = match &table.existing {
            Some(existing) => format!("is a {}", existing.engine.name),
            None => "does not exist yet".into(),
        };
        let size = format!("About {}, {}", rows(source.estimated_rows), HumanBytes(source.estimated_bytes));
        let mut lines = vec![comment(&format!("{size}. In ClickHouse, {target} {state}."))];
        lines
            .extend(table.namesakes.iter().map(|(name, _)| comment(&format!("ClickHouse also has {name}."))));
        lines.push(format!("[tables.{}]", Key::new(&source.name)));
        lines.extend(
            self.guesses.get(&source.name).map(|why| comment(&format!("Guess: {why}. Check its `parent`."))),
        );
        lines.push(match (tenant_column(table), table.tenant_column()) {
            _ if table.options.shared => format!(
                "{}\nshared = true",
                comment("Guess: tenants' rows refer to it, so a copy of any tenant takes all of its rows.")
            ),
            (Some(name), _) => table
                .links()
                .next()
                .map_or_else(|| format!("tenant_column = {}", Value::from(name)), parent_keys),
            (None, Err(both)) => comment(&format!(r#"tenant_column = "org_id"   # choose: {both}"#)),
            (None, Ok(_)) => {
                comment("No tenant column was found: it is copied whole, and `--all --tenant X` skips it.")
            }
        });
        for (column, options) in &table.options.columns {
            let value = options.null_as.as_deref().map(Value::from);
            lines
                .extend(value.map(|value| format!("columns.{} = {{ null_as = {value} }}", Key::new(column))));
        }
        let plan = TablePlan::new(table.clone(), &Allowed::default(), &Probed::new(), self.servers);
        for drift in plan.iter().filter(|plan| !plan.creates).flat_map(drift::find) {
            lines.push(comment(&format!("Drift: {}", drift.fingerprint())));
            if let (DriftKind::Null, Some(column)) = (drift.kind, &drift.column) {
                lines.push(comment(&format!(r#"columns.{} = {{ null_as = "VALUE" }}"#, Key::new(column))));
            }
        }
        lines
    }
}

fn section(name: &str, version: &str, zone: &str, keys: &Table, offers: &[Offer]) -> String {
    let mut lines = vec![comment(&format!("Version {version}, time zone {zone}")), format!("[{name}]")];
    let mut plain: Vec<_> =
        keys.iter().filter(|(key, _)| !offers.iter().any(|offer| offer.0 == *key)).collect();
    plain.sort_by_key(|(key, _)| *key != "url");
    lines.extend(plain.iter().map(|(key, value)| format!("{key} = {value}")));
    for (key, example, purpose) in offers {
        lines.push(comment(purpose));
        lines.push(keys.get(*key).map_or(format!("# {key} = {example}"), |value| format!("{key} = {value}")));
    }
    lines.join("\n")
}

pub fn print(format: Format, path: &Path, draft: &Draft) {
    if format == Format::Json {
        let table = |table: &Inspected| {
            json!({
                "table": table.source.name,
                "target": table.target_name.to_string(),
                "tenant_column": tenant_column(table),
            })
        };
        let tables: Vec<_> = draft.tables.iter().map(table).collect();
        return print_json(&json!({ "path": path.to_string_lossy(), "tables": tables }));
    }
    let count = draft.tables.len();
    let tables = if count == 1 { "table" } else { "tables" };
    print_text(
        format,
        &format!("wrote {} with {count} {tables}; `clickferry doctor` checks it", path.display()),
    );
}
