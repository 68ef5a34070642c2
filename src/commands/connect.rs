//! The open connections of one run.

use anyhow::Result;

use crate::plan::cast::Servers;
use crate::plan::job::{Settings, Source};
use crate::plan::route::Reach;
use crate::problem::Problem;
use crate::schema::clickhouse::table::TableName;
use crate::source::iceberg::snapshot::Snapshot;
use crate::source::mysql::connect;
use crate::source::mysql::gateway::Gateway;
use crate::source::mysql::reader::{Link, Reader};
use crate::source::mysql::server::MysqlServer;
use crate::target::connection::Connection;
use crate::{cancel, parallel};

pub struct Session {
    /// Names this run in working tables, query ids and the ledger.
    pub run: String,
    /// `user@host (pid 123)`
    pub who: String,
    pub settings: Settings,
    pub clickhouse: Connection,
    pub reader: Reader,
    pub gateway: Gateway,
    /// Why we have no connection of our own to MySQL, if we have none.
    pub not_direct: Option<Problem>,
    /// Set when the source is an Iceberg table, which `reader` and `gateway` then read.
    pub snapshot: Option<Snapshot>,
}

pub fn new_run_id() -> String {
    format!("{:010x}", fastrand::u64(..1 << 40))
}

/// A snapshot is read as a mounted table is, and stands where a server would in the ledger.
fn reader_of(snapshot: &Snapshot) -> Reader {
    let name =
        snapshot.id.map_or("Iceberg, before any snapshot".into(), |id| format!("Iceberg snapshot {id}"));
    let identity = format!("{} {name}", snapshot.table_uuid);
    let server = MysqlServer { name, identity, time_zone: "UTC".into(), ..MysqlServer::default() };
    Reader {
        link: Link::Gateway(Box::new(snapshot.gateway())),
        server,
        database: snapshot.location.place.to_string(),
    }
}

impl Session {
    pub fn open(settings: &Settings) -> Result<Self> {
        let run = new_run_id();
        let open = || Connection::open(&settings.clickhouse, &run);
        let (clickhouse, gateway, reader, not_direct, snapshot) = match &settings.source {
            Source::Mysql(endpoint) => {
                let (direct, clickhouse) = parallel::both(|| connect::directly(endpoint), open);
                cancel::check()?;
                let clickhouse = clickhouse?;
                let gateway = Gateway::new(&clickhouse, endpoint);
                let (reader, not_direct) = connect::either(endpoint, direct, &gateway)?;
                (clickhouse, gateway.only_to(&reader.server), reader, not_direct, None)
            }
            Source::Iceberg(location) => {
                let clickhouse = open()?;
                let snapshot = Snapshot::current(&clickhouse, location)?;
                (clickhouse, snapshot.gateway(), reader_of(&snapshot), None, Some(snapshot))
            }
        };
        let host = whoami::hostname().unwrap_or_default();
        Ok(Self {
            run,
            who: format!("{}@{host} (pid {})", whoami::username().unwrap_or_default(), std::process::id()),
            settings: settings.clone(),
            clickhouse,
            reader,
            snapshot,
            gateway,
            not_direct,
        })
    }

    pub fn servers(&self) -> Servers<'_> {
        Servers { mysql: &self.reader.server, clickhouse: &self.clickhouse.server }
    }

    pub fn work_database(&self) -> &str {
        self.settings.work_database.as_deref().unwrap_or(&self.settings.clickhouse.database)
    }

    /// Where a MySQL table goes.
    pub fn target_of(&self, table: &str, configured: Option<&str>) -> TableName {
        TableName::new(&self.settings.clickhouse.database, configured.unwrap_or(table))
    }

    /// Which routes are open. ClickHouse is sent to MySQL only if `try_server`.
    pub fn reach(&self, try_server: bool) -> Reach {
        let stream = self.not_direct.as_ref().map_or(Ok(()), |why| {
            Err(Problem::new(
                format!("the stream route needs a direct connection: {}", why.cause),
                "make MySQL reachable from here, as through a second tunnel, or leave out --route stream",
            ))
        });
        let from_clickhouse = match (&self.settings.source, &self.not_direct) {
            (Source::Iceberg(_), _) | (_, Some(_)) => Ok(self.reader.server.clone()),
            (Source::Mysql(endpoint), None) if try_server => {
                // This gateway has no guard, so that it can tell which server it finds.
                let gateway = Gateway::new(&self.clickhouse, endpoint);
                connect::same_from_clickhouse(endpoint, &gateway, &self.reader.server)
            }
            _ => Err(Problem::new("the server route was not tried", "leave out --route stream")),
        };
        let server = from_clickhouse.and_then(|server| server.require_exact_rows().map(|()| server.limits));
        Reach { server, stream }
    }
}
