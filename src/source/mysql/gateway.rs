//! MySQL as ClickHouse reaches it: through `mysql()`, or before 26.7 through a temporary table.

use std::time::Duration;

use anyhow::Result;

use super::endpoint::MysqlEndpoint;
use super::server::MysqlServer;
use super::{identity, inherited};
use crate::cancel;
use crate::problem::server_code;
use crate::row::Row;
use crate::schema::clickhouse::quote;
use crate::schema::mysql::table::SourceTable;
use crate::schema::mysql::types::Kind;
use crate::secret::Password;
use crate::target::connection::{Connection, PASSWORD_PARAMETER, Request};

const SESSION_IS_LOCKED: u32 = 373;

/// A source that ClickHouse reads as a table: integers as such, and all else as exact text.
#[derive(Debug, Clone)]
pub struct Mount {
    /// What to put after FROM.
    pub name: String,
    kind: MountKind,
}

#[derive(Debug, Clone)]
enum MountKind {
    /// A MySQL table as a temporary table of one HTTP session, so that no password is stored.
    Temporary {
        create: String,
    },
    Subquery {
        settings: String,
    },
}

impl Mount {
    /// A subquery that is right only in a statement with these `settings`.
    pub fn subquery(sql: String, settings: String) -> Self {
        Self { name: sql, kind: MountKind::Subquery { settings } }
    }

    /// The statements that run `sql` over this source.
    pub fn around(&self, sql: String) -> Vec<String> {
        match &self.kind {
            MountKind::Temporary { create } => {
                vec![create.clone(), sql, format!("DROP TEMPORARY TABLE IF EXISTS {}", self.name)]
            }
            MountKind::Subquery { settings } => vec![format!("{sql}\nSETTINGS {settings}")],
        }
    }
}

/// Whether ClickHouse would put escapes into the name of a mounted table or column, where MySQL takes none.
pub fn is_misquoted(name: &str) -> bool {
    name.contains(|c: char| c == '\\' || c.is_ascii_control())
}

/// A ClickHouse condition that a mounted column holds one of some values.
///
/// ClickHouse passes a plain comparison on to MySQL with its own escapes, which MySQL misreads (a
/// form feed always, all under NO_BACKSLASH_ESCAPES) and then finds no row. Such values are
/// compared in a form that stays in ClickHouse.
pub fn holds_one_of<V: AsRef<[u8]>>(column: &str, values: &[V]) -> String {
    let (name, values) = (quote::name(column), values.iter().map(AsRef::as_ref));
    if values.clone().flatten().any(|byte| b"\0\x08\t\n\x0c\r\\'".contains(byte)) {
        return format!("hex({name}) IN ({})", quote::list(values.map(hex::encode_upper)));
    }
    format!("{name} IN ({})", values.map(quote::bytes).collect::<Vec<_>>().join(", "))
}

/// The SQL that points ClickHouse at MySQL. It holds no password, only a place for one.
#[derive(Debug, Clone, Default)]
pub struct Path {
    address: String,
    user: String,
    named_collection: Option<String>,
    /// Goes into each statement, so that a run's reads can be found in MySQL and ended.
    mark: String,
    /// Both go around each statement: the hints of [`inherited`], and the guard of [`identity`].
    hints: String,
    guard: Option<String>,
}

impl Path {
    pub fn new(endpoint: &MysqlEndpoint, mark: &str) -> Self {
        Self {
            mark: mark.into(),
            hints: inherited::hints(None),
            guard: None,
            address: endpoint.address_from_clickhouse.clone().unwrap_or_else(|| endpoint.address()),
            user: endpoint.user.clone(),
            named_collection: endpoint.named_collection.clone(),
        }
    }

    /// Where it leads, in the words of the settings.
    pub fn place(&self) -> &str {
        self.named_collection.as_ref().unwrap_or(&self.address)
    }

    /// The table function that runs `select` in MySQL.
    pub fn function(&self, database: &str, select: &str) -> String {
        let guard = self.guard.as_ref().map(|guard| format!("\n    WHERE {guard}")).unwrap_or_default();
        let select = format!(
            "\n    SELECT {} * FROM (\n    {select}) AS source{guard} /* {} */",
            self.hints, self.mark
        );
        let select = quote::heredoc("mysql", &select);
        format!("mysql({})", self.arguments(database, ("query", &select), &format!("query({select})")))
    }

    pub fn mount(&self, table: &SourceTable) -> Mount {
        let columns = table.columns.iter().map(|column| {
            let kind = match (&column.kind.kind, column.kind.integer()) {
                (Kind::Bit(_), _) => "UInt64".into(),
                (_, Some(integer)) => integer.to_string(),
                (_, None) => "String".into(),
            };
            (column.name.as_str(), kind)
        });
        self.mount_columns(&table.database, &table.name, columns)
    }

    pub fn mount_columns<'a>(
        &self,
        database: &str,
        table: &str,
        columns: impl Iterator<Item = (&'a str, String)>,
    ) -> Mount {
        let columns: Vec<String> =
            columns.map(|(name, kind)| format!("{} Nullable({kind})", quote::name(name))).collect();
        let table = quote::text(table);
        let arguments = self.arguments(database, ("table", &table), &table);
        // An embedded engine can have a single session for all its clients.
        let name = format!("_clickferry_source_{:012x}", fastrand::u64(..1 << 48));
        let create =
            format!("CREATE TEMPORARY TABLE {name} ({}) ENGINE = MySQL({arguments})", columns.join(", "));
        Mount { name, kind: MountKind::Temporary { create } }
    }

    fn arguments(&self, database: &str, (key, named): (&str, &str), positional: &str) -> String {
        let database = quote::text(database);
        match &self.named_collection {
            Some(collection) => {
                format!("{}, database = {database}, {key} = {named}", quote::name(collection))
            }
            None => {
                let (address, user) = (quote::text(&self.address), quote::text(&self.user));
                format!("{address}, {database}, {positional}, {user}, {PASSWORD_PARAMETER}")
            }
        }
    }
}

#[derive(Clone)]
pub struct Gateway {
    pub clickhouse: Connection,
    pub path: Path,
    password: Password,
    deadline: Option<Duration>,
}

impl Gateway {
    pub fn new(clickhouse: &Connection, endpoint: &MysqlEndpoint) -> Self {
        Self {
            clickhouse: clickhouse.clone(),
            path: Path::new(endpoint, &clickhouse.prefix),
            password: endpoint.password.clone(),
            deadline: None,
        }
    }

    /// The same gateway, with statements that are made for this server and fail on any other.
    pub fn only_to(&self, server: &MysqlServer) -> Self {
        let hints = if server.is_mysql_8() { inherited::hints(Some(&server.session)) } else { String::new() };
        let path = Path { hints, guard: Some(identity::guard(&server.identity)), ..self.path.clone() };
        Self { path, ..self.clone() }
    }

    /// The same gateway, giving up on statements that take longer than `deadline`.
    pub fn within(&self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    pub fn takes_statements(&self) -> bool {
        self.clickhouse.server.has_mysql_query()
    }

    /// A request for `sql`, which may read MySQL through [`Path::function`].
    fn request(&self, sql: &str) -> Request<'_> {
        self.bounded(self.clickhouse.request(sql).password(&self.password))
    }

    fn bounded<'r>(&self, request: Request<'r>) -> Request<'r> {
        match self.deadline {
            Some(deadline) => request.within(deadline),
            None => request,
        }
    }

    /// Runs `sql` once, with `mount` in place if it reads one. `adjust` completes its request.
    pub fn run(
        &self,
        mount: Option<&Mount>,
        sql: &str,
        adjust: impl Fn(Request) -> Request,
    ) -> Result<Vec<Row>> {
        let statements = mount.map_or_else(|| vec![sql.into()], |mount| mount.around(sql.into()));
        let (Some(mount), [create, sql, drop]) = (mount, &statements[..]) else {
            return self.on_our_server(|| adjust(self.request(&statements[0])).rows());
        };
        let in_session = |request| Request::setting(request, "session_id", &mount.name);
        in_session(self.request(create)).rows()?;
        let mut tries = 0;
        let rows = loop {
            match adjust(in_session(self.bounded(self.clickhouse.request(sql)))).rows() {
                // The server answers a moment before it lets the session go. Nothing has run.
                Err(error) if server_code(&error) == Some(SESSION_IS_LOCKED) && tries < 100 => tries += 1,
                other => break other,
            }
            cancel::sleep(cancel::TICK)?;
        };
        // If this fails, the table ends with its session, a minute later.
        in_session(self.clickhouse.request(drop)).within(Duration::from_secs(2)).rows().ok();
        rows
    }

    /// Sends a statement again while it lands on another server, where it fails before its first row.
    fn on_our_server(&self, send: impl Fn() -> Result<Vec<Row>>) -> Result<Vec<Row>> {
        let mut answers = (0..identity::TRIES).map(|_| send());
        let answer = answers.find(|answer| !answer.as_ref().is_err_and(identity::guard_failed));
        answer.unwrap_or_else(|| Err(identity::leads_elsewhere(self.path.place()).into()))
    }

    /// Runs a SELECT in MySQL, once.
    pub fn select(&self, database: &str, select: &str) -> Result<Vec<Row>> {
        self.run(None, &format!("SELECT * FROM {}", self.path.function(database, select)), |request| request)
    }
}
