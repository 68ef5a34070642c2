//! An Iceberg table as a source. ClickHouse reads it; we choose the snapshot and the casts.

pub mod location;
pub mod relation;
pub mod snapshot;

use std::sync::Arc;

use anyhow::Result;

use self::location::Location;
use self::snapshot::Snapshot;
use crate::plan::cast::wire::Transport;
use crate::plan::insert::RangeLoad;
use crate::plan::job::{CopyJob, Selection};
use crate::plan::loading::Reading;
use crate::plan::options::Route;
use crate::plan::route::Choice;
use crate::plan::scope::Scope;
use crate::problem::{Problem, problem};
use crate::retry;
use crate::row::Row;
use crate::schema::mysql::select::{Condition, Select};
use crate::schema::mysql::table::{Dialect, SourceTable};
use crate::schema::mysql::types::SourceType;
use crate::source::mysql::reading::Split;
use crate::source::{Access, Mounted, Router, Source, SourcePlace};
use crate::target::connection::{Connection, Request};

pub struct Iceberg {
    snapshot: Snapshot,
    place: Arc<SourcePlace>,
}

impl Iceberg {
    pub fn open(clickhouse: &Connection, location: &Location) -> Result<Self> {
        let snapshot = Snapshot::current(clickhouse, location)?;
        let server =
            snapshot.id.map_or("Iceberg, before any snapshot".into(), |id| format!("Iceberg snapshot {id}"));
        let place = SourcePlace {
            identity: format!("{} {server}", snapshot.table_uuid),
            server,
            is_snapshot: true,
            is_direct: false,
            ignores_case: false,
            dialect: Dialect { is_utc: true, has_axis_order: false },
            access: Access::Table(snapshot.mount()),
        };
        Ok(Self { snapshot, place: place.into() })
    }

    fn request(&self, sql: &str) -> Request<'_> {
        let sql = self.snapshot.mount().around(sql.into()).concat();
        self.snapshot.clickhouse.request(sql).password(&self.snapshot.location.secret)
    }
}

impl Source for Iceberg {
    fn place(&self) -> &Arc<SourcePlace> {
        &self.place
    }

    fn tables(&self, selection: &Selection) -> Result<Vec<SourceTable>> {
        let Some([name]) = selection.tables.as_deref() else {
            return Err(problem("--iceberg is one table, and needs one name", "pass --table NAME once"));
        };
        let options = selection.options(name);
        if options.condition.is_some() || options.columns.values().any(|column| column.from.is_some()) {
            return Err(no_expressions(name));
        }
        Ok(vec![self.snapshot.table(name)])
    }

    fn describe(&self, table: &SourceTable, _expression: &str) -> Result<SourceType> {
        Err(no_expressions(&table.name))
    }

    fn router(&self, job: &CopyJob) -> Router<'_> {
        let choice = match job.route {
            Some(Route::Stream) => {
                Err(Problem::new("only ClickHouse can read an Iceberg table", "leave out --route stream"))
            }
            _ => Ok(Choice {
                route: Route::Server,
                transport: Transport::Mounted,
                why: "ClickHouse reads one snapshot".into(),
            }),
        };
        Box::new(move |_| choice.clone())
    }

    /// ClickHouse reads the files side by side itself.
    fn split(&self, _table: &SourceTable, _scope: &Scope, _split: Split) -> Result<Reading> {
        Ok(Reading { ranges: vec![Condition::everything()], ..Reading::default() })
    }

    fn ask(&self, _table: &SourceTable, _in_mysql: &Select, mounted: Mounted) -> Result<Vec<Row>> {
        let sql = mounted(&self.snapshot.mount().name)?;
        retry::when_lost(|| self.request(&sql).rows())
    }

    fn insert(&self, load: &RangeLoad, adjust: &dyn Fn(Request) -> Request) -> Result<()> {
        adjust(self.request(&load.insert)).rows().map(drop)
    }
}

fn no_expressions(table: &str) -> anyhow::Error {
    problem(
        format!("the config gives {table} a `where` or a `from`, which are MySQL expressions"),
        "leave them out for an Iceberg source, or copy it under another name with `target`",
    )
}
