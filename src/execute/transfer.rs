//! The two ways to run the INSERT of one key range.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};

use super::load::Loader;
use super::progress::SERVER_LOAD;
use crate::plan::insert::RangeLoad;
use crate::plan::loading::Loading;
use crate::source::Source;
use crate::source::mysql::direct::Polled;
use crate::source::mysql::endpoint::is_loopback;
use crate::source::mysql::rows;
use crate::target::connection::{Request, query_prefix};
use crate::target::upload::Upload;

/// ClickHouse gives up on an upload that is silent for 30 seconds, so ours ends before that and
/// starts anew with the next block.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// The rows and bytes of a part. ClickHouse holds several times those bytes in memory, for each range.
const SMALL_PART: (u64, u64) = (1 << 18, 32 << 20);
const PART: (u64, u64) = (1 << 20, 64 << 20);
const BLOCK_BYTES: u64 = 8 << 20;
pub const STREAM_LOAD: &str = "stream";

pub struct Transfer<'a> {
    pub loader: &'a Loader<'a>,
    pub source: &'a dyn Source,
    pub plan: &'a Loading,
    /// Fails once the rows are no longer wanted.
    pub wanted: &'a (dyn Fn() -> Result<()> + Sync),
}

impl Transfer<'_> {
    /// Runs one load. `shown` counts the rows that it has added to the progress bar.
    pub fn run(&self, load: &RangeLoad, shown: &mut u64) -> Result<()> {
        let result = match &load.select {
            Some(select) => self.stream(select, &load.insert, shown),
            None => self.on_server(load),
        };
        result.map_err(|error| {
            self.plan.insert.refusal(&self.plan.table, &format!("{error:#}")).map_or(error, Into::into)
        })
    }

    /// Cancels this scope's loads on the server.
    pub fn stop(&self) {
        for kind in [SERVER_LOAD, STREAM_LOAD] {
            let prefix = query_prefix(&self.plan.prefix.run);
            self.loader.clickhouse.kill(&format!("{prefix}{}-", self.plan.prefix.label(kind)));
        }
    }

    fn labelled<'r>(&self, request: Request<'r>, kind: &str) -> Request<'r> {
        let id = self.loader.clickhouse.query_id(&self.plan.prefix.label(kind));
        let request = request.setting("insert_deduplication_token", &id).id(id);
        let part = if self.plan.writes_small_parts() { SMALL_PART } else { PART };
        request.parts_of(part, if self.plan.table.source().may_have_wide_rows() { BLOCK_BYTES } else { 0 })
    }

    fn on_server(&self, load: &RangeLoad) -> Result<()> {
        self.source.insert(load, &|request| {
            let request = self.labelled(request, SERVER_LOAD).followed_up();
            match self.block_rows() {
                Some(rows) => request.setting("max_block_size", rows).setting("max_threads", 1),
                None => request,
            }
        })
    }

    /// Under a rate limit a block is a tenth of a second of rows, so that the rate is even.
    fn block_rows(&self) -> Option<u64> {
        self.plan.pace.map(|rate| (rate / 10).clamp(1, 50_000))
    }

    fn stream(&self, select: &str, insert: &str, shown: &mut u64) -> Result<()> {
        let Loader { clickhouse, progress, throttle, .. } = self.loader;
        let (select, fields, block_rows) =
            (select.to_owned(), self.plan.insert.fields(), self.block_rows().unwrap_or(u64::MAX));
        let direct = self.source.direct().context("the stream route needs a direct connection to MySQL")?;
        let hashed = self.plan.insert.hashed_fields()?;
        let mut task = direct.start(move |conn, outlet| {
            rows::read(conn, &select, &fields, &hashed, block_rows, |batch| outlet.send(batch))
        });
        // Through a tunnel the host is local and the server is not.
        let compress =
            !is_loopback(clickhouse.endpoint.url.host_str().unwrap_or_default()) || clickhouse.is_far();
        let (mut upload, mut heard) = (None::<Upload>, Instant::now());
        loop {
            (self.wanted)()?;
            match task.poll()? {
                Polled::Item(batch) if batch.rows == 0 => {}
                Polled::Item(batch) => {
                    let open = match upload.take() {
                        Some(open) => open,
                        None => self.labelled(clickhouse.request(insert), STREAM_LOAD).upload(compress)?,
                    };
                    let upload = upload.insert(open);
                    batch.block.into_iter().try_for_each(|bytes| upload.send(bytes))?;
                    progress.advance(batch.rows as i64);
                    *shown += batch.rows;
                    throttle.pace(batch.rows, heard)?;
                    heard = Instant::now();
                }
                Polled::Waiting if heard.elapsed() < LONGEST_SILENCE => {}
                Polled::Waiting => upload.take().map_or(Ok(()), Upload::finish)?,
                Polled::Finished => break,
            }
        }
        // In a snapshot, the next range is read while ClickHouse writes this one.
        drop(task);
        upload.map_or(Ok(()), Upload::finish)
    }
}
