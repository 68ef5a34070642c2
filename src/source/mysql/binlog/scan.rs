//! One pass over the binlog, for any number of scopes, up to where it ends now.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result};
use mysql::binlog::events::{Event, EventData, FormatDescriptionEvent, RowsEventData, TableMapEvent};
use mysql::binlog::{EventFlags, EventType};
use mysql::prelude::Queryable;
use mysql::{BinlogDumpFlags, BinlogRequest};

use super::image::{Image, Layout};
use super::statement::Statement;
use super::table::Parent;
use super::value::little_endian;
use super::watch::{Seen, Watch};
use super::{Binlog, Position, Reason};
use crate::cancel::{self, Interrupted};
use crate::problem::{is_lost, server_code};
use crate::retry;
use crate::source::mysql::direct::classify;

/// The keys of all scopes together take no more memory than this.
const MOST_BYTES: usize = 48 << 20;
/// How many of the last events may be of unfinished commits, where commits keep no order.
const UNORDERED_COMMITS: usize = 200;
const ACCESS_DENIED: [u32; 2] = [1045, 1227];
/// MariaDB's annotations, checkpoints, transaction ids and start of encryption.
const MARIADB_NOTES: std::ops::RangeInclusive<u8> = 160..=164;
const MARIADB_TRANSACTION: u8 = 162;
const MARIADB_COMPRESSED_ROWS: std::ops::RangeInclusive<u8> = 166..=171;

pub struct Scanned {
    /// One for each watch.
    pub seen: Vec<Seen>,
    /// How far the pass came, or why there was none.
    pub end: Result<Position, Reason>,
}

/// A file's place in the list, and an offset in that file.
type Place = (usize, u64);

impl Binlog {
    pub fn scan(&self, watches: Vec<Watch>) -> Result<Scanned> {
        let unreadable = |error: &anyhow::Error| !is_lost(error) && !error.is::<Interrupted>();
        let error = match retry::when_lost(|| self.pass(watches.clone())) {
            Err(error) if unreadable(&error) => error,
            other => return other,
        };
        let gap = match server_code(&error) {
            Some(code) if ACCESS_DENIED.contains(&code) => {
                "the MySQL user lacks REPLICATION SLAVE, which the binlog needs".into()
            }
            _ => format!("the binlog cannot be read from the saved position ({error:#})"),
        };
        let end = if watches.is_empty() { Err(gap.clone()) } else { self.scan(Vec::new())?.end };
        let seen = watches.iter().map(|_| Seen { gap: Some(gap.clone()), ..Seen::default() });
        Ok(Scanned { seen: seen.collect(), end })
    }

    fn pass(&self, watches: Vec<Watch>) -> Result<Scanned> {
        let (files, binlog) = (self.files()?, self.clone());
        let end = (files.len().saturating_sub(1), files.last().context("MySQL lists no binlog file")?.1);
        let mut task = self.direct.start(move |conn, outlet| {
            let mut pass = Pass::new(&binlog, watches, &files);
            let start = pass.open().map(|(from, ..)| *from).min().unwrap_or(end);
            let offset = u32::try_from(start.1).ok().filter(|_| u32::try_from(end.1).is_ok());
            // No replica has the server id 0, so none is thrown off.
            let request = BinlogRequest::new(0)
                .with_filename(files[start.0].0.as_bytes())
                .with_pos(offset.context("a binlog file is larger than 4 GiB")?)
                .with_flags(BinlogDumpFlags::BINLOG_DUMP_NON_BLOCK);
            // Else MariaDB rewrites its events for an old replica, and fails at those of XA.
            conn.query_drop("SET @mariadb_slave_capability = 4").map_err(classify)?;
            // The stream uses its connection up, and the pool gets another.
            let stream = std::mem::replace(conn, binlog.direct.connect()?).get_binlog_stream(request);
            let (mut file_begun, mut heard) = (None, Instant::now());
            pass.at = start;
            for event in stream.map_err(classify)? {
                let event = event.map_err(classify)?;
                // Each file starts with one, which is also sent first wherever the stream starts.
                if event.header().event_type() == Ok(EventType::FORMAT_DESCRIPTION_EVENT) {
                    if file_begun.replace(event.header().timestamp()).is_some() {
                        pass.at = (pass.at.0 + 1, 0);
                    }
                    pass.enter_file(event.header().timestamp());
                }
                pass.take(&event)?;
                if !event.header().flags().contains(EventFlags::LOG_EVENT_ARTIFICIAL_F) {
                    pass.at.1 = pass.at.1.max(event.header().log_pos().into());
                }
                if file_begun.is_some() && pass.at >= end {
                    break;
                }
                if heard.elapsed() > cancel::TICK {
                    outlet.send(None)?;
                    heard = Instant::now();
                }
            }
            let (file, file_begun) = files.get(pass.at.0).zip(file_begun).context("MySQL sent no binlog")?;
            let end = Ok(Position { file: file.0.clone(), offset: pass.at.1, file_begun });
            outlet.send(Some(Scanned { seen: pass.scopes.into_iter().map(|(.., seen)| seen).collect(), end }))
        });
        let mut scanned = None;
        while let Some(message) = task.next()? {
            scanned = message;
        }
        scanned.context("MySQL sent no binlog")
    }
}

/// A table that the coming row events may refer to.
struct Mapped {
    database: String,
    table: String,
    layout: Option<Layout>,
}

struct Pass<'a> {
    binlog: &'a Binlog,
    scopes: Vec<(Place, Watch, Seen)>,
    /// Where the next event starts.
    at: Place,
    /// Only the tables that some scope cares about.
    mapped: HashMap<u64, Mapped>,
}

impl<'a> Pass<'a> {
    fn new(binlog: &'a Binlog, watches: Vec<Watch>, files: &[(String, u64)]) -> Self {
        let scope = |watch: Watch| {
            let (from, mut seen) = (&watch.from, Seen::default());
            seen.xa.open = watch.unrelated_xa.iter().map(|id| (id.clone(), false)).collect();
            let file = files.iter().position(|(name, size)| *name == from.file && *size >= from.offset);
            if file.is_none() {
                seen.give_up(format!("the saved position {from} was purged from the binlog"));
            }
            ((file.unwrap_or(0), from.offset), watch, seen)
        };
        Self { binlog, scopes: watches.into_iter().map(scope).collect(), at: (0, 0), mapped: HashMap::new() }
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
        let (database, table, ignores_case) =
            (map.database_name(), map.table_name(), self.binlog.ignores_case);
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
        let kept_events = if self.binlog.ordered_commits { 1 } else { UNORDERED_COMMITS };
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
            if (&watch.database, &watch.table) == (database, table) {
                (seen.has_rows, bytes) = (true, bytes - seen.bytes);
                watching.push((&*watch, seen, None));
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
                        watching.iter_mut().for_each(|(watch, seen, last)| {
                            *last = watch.note(seen, layout, before, after).or(last.take())
                        })
                    })
                });
                read.is_none().then(|| {
                    format!("the binlog holds rows of {table} in a format that clickferry cannot read")
                })
            }
        };
        for (_, seen, last) in watching {
            seen.latest.extend(last);
            seen.latest.drain(..seen.latest.len().saturating_sub(kept_events));
            failure.iter().for_each(|failure| seen.give_up(failure));
            if bytes + seen.bytes > MOST_BYTES {
                seen.drop_keys("too many rows changed to keep their keys in memory");
            }
            bytes += seen.bytes;
        }
    }
}
