//! One pass over the binlog, for any number of scopes, up to some position.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use mysql::binlog::events::{Event, EventData, FormatDescriptionEvent, RowsEventData, TableMapEvent};
use mysql::binlog::{EventFlags, EventType};
use mysql::prelude::Queryable;
use mysql::{BinlogDumpFlags, BinlogRequest};

use super::image::{Image, Layout};
use super::statement::Statement;
use super::table::Parent;
use super::value::little_endian;
use super::watch::{MOST_BYTES, Seen, TOO_MANY_BYTES, Watch};
use super::{Binlog, Position};
use crate::cancel::{self, Interrupted};
use crate::problem::is_lost;
use crate::retry;
use crate::source::mysql::direct::classify;

/// MariaDB's annotations, checkpoints, transaction ids and start of encryption.
const MARIADB_NOTES: std::ops::RangeInclusive<u8> = 160..=164;
pub(super) const MARIADB_TRANSACTION: u8 = 162;
const MARIADB_COMPRESSED_ROWS: std::ops::RangeInclusive<u8> = 166..=171;

pub(super) const FIRST_EVENT: u64 = 4;
const TOO_LARGE: &str = "a binlog file is larger than 4 GiB";

/// A file's place in the list, and an offset in that file.
type Place = (usize, u64);

/// How to keep the binlog for longer. Amazon RDS is known by the name that it gives its files.
fn retention_fix(file: &str) -> &'static str {
    match file.starts_with("mysql-bin-changelog.") {
        true => {
            "RDS purges it at once by default: CALL mysql.rds_set_configuration('binlog retention hours', 24)"
        }
        false => "binlog_expire_logs_seconds says how long it is kept",
    }
}

impl Binlog {
    /// What each watch sees from its position on, up to `until`.
    pub fn scan(&self, watches: Vec<Watch>, until: &Position) -> Result<Vec<Seen>> {
        if watches.iter().all(|watch| watch.from == *until) {
            return Ok(watches.iter().map(Watch::start).collect());
        }
        match retry::when_lost(|| self.pass(watches.clone(), until)) {
            Err(error) if !is_lost(&error) && !error.is::<Interrupted>() => {
                let gap = format!("the binlog cannot be read from the saved position ({error:#})");
                Ok(watches.iter().map(|_| Seen { gap: Some(gap.clone()), ..Seen::default() }).collect())
            }
            other => other,
        }
    }

    /// Hands `read` the events that a request asks for, up to the log's end. `preparation` adds
    /// to a SET before it, on MariaDB.
    pub(super) fn dump<T: Send + 'static>(
        &self,
        preparation: String,
        request: BinlogRequest<'static>,
        read: impl FnOnce(&mut dyn Iterator<Item = Result<Event>>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let is_mariadb = self.is_mariadb;
        let mut task = self.direct.use_up(move |mut conn, outlet| {
            // Else MariaDB rewrites its events for an old replica, and fails at those of XA.
            if is_mariadb {
                conn.query_drop(format!("SET @mariadb_slave_capability = 4{preparation}"))
                    .map_err(classify)?;
            }
            let request = request.with_flags(BinlogDumpFlags::BINLOG_DUMP_NON_BLOCK);
            let stream = conn.get_binlog_stream(request);
            let mut heard = Instant::now();
            let result = read(&mut stream.map_err(classify)?.map(|event| {
                if heard.elapsed() > cancel::TICK {
                    outlet.send(None)?;
                    heard = Instant::now();
                }
                event.map_err(classify)
            }));
            outlet.send(Some(result?))
        });
        let mut result = None;
        while let Some(message) = task.next()? {
            result = message;
        }
        result.context("MySQL sent no binlog")
    }

    pub(super) fn file_begun(&self, file: &str) -> Result<u32> {
        retry::when_lost(|| {
            self.dump(String::new(), request(file, FIRST_EVENT)?, |events| {
                let mut starts = events.filter(|event| event.as_ref().map_or(true, starts_file));
                Ok(starts.next().context("MySQL sent no binlog")??.header().timestamp())
            })
        })
    }

    fn pass(&self, watches: Vec<Watch>, until: &Position) -> Result<Vec<Seen>> {
        let (files, ignores_case) = (self.files()?, self.ignores_case);
        let last = files.iter().position(|(name, _)| *name == until.file).context("its end was purged")?;
        let (mut pass, end) = (Pass::new(ignores_case, watches, &files), (last, until.offset));
        pass.at = pass.open().map(|(from, ..)| *from).min().unwrap_or(end).min(end);
        ensure!(u32::try_from(end.1).is_ok(), TOO_LARGE);
        self.dump(String::new(), request(&files[pass.at.0].0, pass.at.1)?, move |events| {
            let mut has_begun = false;
            for event in events {
                let event = event?;
                if starts_file(&event) {
                    if std::mem::replace(&mut has_begun, true) {
                        pass.at = (pass.at.0 + 1, 0);
                    }
                    pass.enter_file(event.header().timestamp());
                }
                pass.take(&event)?;
                if !event.header().flags().contains(EventFlags::LOG_EVENT_ARTIFICIAL_F) {
                    pass.at.1 = pass.at.1.max(event.header().log_pos().into());
                }
                if has_begun && pass.at >= end {
                    return Ok(pass.scopes.into_iter().map(|(.., seen)| seen).collect());
                }
            }
            bail!("it ends too early")
        })
    }
}

/// No replica has the server id 0, so none is thrown off.
pub(super) fn request(file: &str, offset: u64) -> Result<BinlogRequest<'static>> {
    let offset = u32::try_from(offset).ok().context(TOO_LARGE)?;
    Ok(BinlogRequest::new(0).with_filename(file.as_bytes().to_vec()).with_pos(offset))
}

/// Such an event is also sent first, wherever a stream starts.
fn starts_file(event: &Event) -> bool {
    event.header().event_type() == Ok(EventType::FORMAT_DESCRIPTION_EVENT)
}

/// A table that the coming row events may refer to.
struct Mapped {
    database: String,
    table: String,
    layout: Option<Layout>,
}

struct Pass {
    ignores_case: bool,
    scopes: Vec<(Place, Watch, Seen)>,
    /// Where the next event starts.
    at: Place,
    /// Only the tables that some scope cares about.
    mapped: HashMap<u64, Mapped>,
}

impl Pass {
    fn new(ignores_case: bool, watches: Vec<Watch>, files: &[(String, u64)]) -> Self {
        let scope = |watch: Watch| {
            let (from, mut seen) = (&watch.from, watch.start());
            let file = files.iter().position(|(name, size)| *name == from.file && *size >= from.offset);
            if file.is_none() {
                let fix = retention_fix(&from.file);
                seen.give_up(format!("the saved position {from} was purged from the binlog ({fix})"));
            }
            ((file.unwrap_or(0), from.offset), watch, seen)
        };
        Self {
            ignores_case,
            scopes: watches.into_iter().map(scope).collect(),
            at: (0, 0),
            mapped: HashMap::new(),
        }
    }

    fn open(&mut self) -> impl Iterator<Item = &mut (Place, Watch, Seen)> {
        self.scopes.iter_mut().filter(|(.., seen)| seen.gap.is_none())
    }

    /// The open scopes that the next event is new to.
    fn reached(&mut self) -> impl Iterator<Item = (&Watch, &mut Seen)> {
        let at = self.at;
        self.open().filter(move |(from, ..)| *from <= at).map(|(_, watch, seen)| (&*watch, seen))
    }

    fn give_up(&mut self, gap: &str) {
        self.reached().for_each(|(_, seen)| seen.give_up(gap));
    }

    fn begin_transaction(&mut self) {
        self.reached().for_each(|(_, seen)| seen.xa.is_touching = false);
    }

    fn enter_file(&mut self, begun: u32) {
        let file = self.at.0;
        self.mapped.clear();
        for (.., seen) in
            self.open().filter(|(from, watch, _)| from.0 == file && watch.from.file_begun != begun)
        {
            seen.give_up("the binlog was reset, which purged the saved position");
        }
    }

    fn take(&mut self, event: &Event) -> Result<()> {
        use EventType::*;
        let header = event.header();
        match header.event_type() {
            Ok(GTID_EVENT | ANONYMOUS_GTID_EVENT | GTID_TAGGED_LOG_EVENT) => self.begin_transaction(),
            // The first byte says that it is committed in one phase, so that no XA COMMIT follows.
            Ok(XA_PREPARE_LOG_EVENT) if event.data().first() == Some(&1) => {
                self.reached().for_each(|(_, seen)| drop(seen.xa.open.pop()))
            }
            Ok(XA_PREPARE_LOG_EVENT | PREVIOUS_GTIDS_EVENT) => {}
            Ok(XID_EVENT | ROTATE_EVENT | FORMAT_DESCRIPTION_EVENT | ROWS_QUERY_EVENT) => {}
            Ok(_) => match event.read_data()? {
                Some(EventData::TableMapEvent(map)) => self.map(&map),
                Some(EventData::RowsEvent(rows)) => self.rows(&rows),
                Some(EventData::QueryEvent(query)) => self.statement(&query.schema(), &query.query()),
                Some(EventData::ExecuteLoadQueryEvent(load)) => self.statement(&load.schema(), &load.query()),
                Some(EventData::IncidentEvent(_)) => {
                    self.give_up("the server logged that changes were lost from its binlog")
                }
                Some(EventData::TransactionPayloadEvent(payload)) => {
                    let mut footer = event.fde().footer();
                    footer.set_checksum_enabled(false);
                    let format: FormatDescriptionEvent = event.fde().clone().with_footer(footer);
                    let mut inner = payload.decompressed()?;
                    while inner.has_data_left()? {
                        self.take(&Event::read(&format, &mut inner)?)?;
                    }
                }
                _ => {}
            },
            Err(_) if header.event_type_raw() == MARIADB_TRANSACTION => self.begin_transaction(),
            Err(_) if header.flags().contains(EventFlags::LOG_EVENT_IGNORABLE_F) => {}
            Err(_) if MARIADB_NOTES.contains(&header.event_type_raw()) => {}
            Err(_)
                if MARIADB_COMPRESSED_ROWS.contains(&header.event_type_raw())
                    && event
                        .data()
                        .get(..6)
                        .is_some_and(|id| !self.mapped.contains_key(&little_endian(id))) => {}
            Err(_) => self.give_up("the binlog holds compressed or unknown events"),
        }
        Ok(())
    }

    fn statement(&mut self, database: &str, text: &str) {
        let statement = Statement::new(database, text);
        if !statement.is_harmless() {
            self.reached().for_each(|(watch, seen)| watch.note_statement(seen, &statement));
        }
    }

    fn map(&mut self, map: &TableMapEvent) {
        let (database, table, ignores_case) = (map.database_name(), map.table_name(), self.ignores_case);
        let same = |a: &str, b: &str| a == b || (ignores_case && a.to_lowercase() == b.to_lowercase());
        let mut tables = self.scopes.iter().flat_map(|(_, watch, _)| watch.tables());
        match tables.find(|known| same(known.1, &table) && same(known.0, &database)) {
            Some((database, table)) => {
                let mapped =
                    Mapped { database: database.clone(), table: table.clone(), layout: Layout::of(map) };
                self.mapped.insert(map.table_id(), mapped)
            }
            None => self.mapped.remove(&map.table_id()),
        };
    }

    fn rows(&mut self, event: &RowsEventData) {
        let Some(Mapped { database, table, layout }) = self.mapped.get(&event.table_id()) else { return };
        let mut bytes: usize = self.scopes.iter().map(|(.., seen)| seen.bytes).sum();
        let mut watching = Vec::new();
        for (_, watch, seen) in
            self.scopes.iter_mut().filter(|(from, _, seen)| *from <= self.at && seen.gap.is_none())
        {
            let mut parents =
                watch.parents.iter().filter(|parent| (&parent.database, &parent.table) == (database, table));
            let cascades = |parent: &Parent| {
                let mut found = false;
                let visit = |before: &Image, after: &Image| found |= parent.cascades(before, after);
                layout.as_ref().and_then(|layout| layout.rows(event, visit)).is_none() || found
            };
            if event.columns_before_image().is_some()
                && !(seen.cascades && seen.xa.is_touching)
                && parents.any(cascades)
            {
                (seen.cascades, seen.xa.is_touching) = (true, true);
            }
            if event.columns_before_image().is_none() && watch.database == *database {
                watch.note_parents(seen, table, (layout.as_ref(), event), &mut bytes);
            }
            if (&watch.database, &watch.table) == (database, table) {
                (seen.has_rows, bytes) = (true, bytes - seen.bytes);
                watching.push((&*watch, seen));
            }
        }
        // All watches of a table have the same columns, so the rows are taken apart once.
        let Some((first, ..)) = watching.first() else { return };
        let failure = match layout.as_ref().map(|layout| (layout, layout.misfit(&first.columns))) {
            Some((_, Some(column))) => Some(format!(
                "the binlog's rows of {table} do not have the catalog's column {}, as after DDL",
                column.name
            )),
            found => {
                let read = found.and_then(|(layout, _)| {
                    layout.rows(event, |before, after| {
                        watching.iter_mut().for_each(|(watch, seen)| watch.note(seen, layout, before, after))
                    })
                });
                read.is_none().then(|| {
                    format!("the binlog holds rows of {table} in a format that clickferry cannot read")
                })
            }
        };
        for (_, seen) in watching {
            failure.iter().for_each(|failure| seen.give_up(failure));
            if bytes + seen.bytes > MOST_BYTES {
                seen.drop_keys(TOO_MANY_BYTES);
            }
            bytes += seen.bytes;
        }
    }
}
