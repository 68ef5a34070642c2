//! An INSERT whose rows we send ourselves.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use clickhouse::Compression;
use clickhouse::insert_formatted::InsertFormatted;

use super::connection::{Connection, Request};
use super::http::classify;

/// Proxies limit the length of a URL, so a longer statement goes ahead of the rows in the body.
const LONGEST_IN_URL: usize = 4_000;
/// A relay that reads statements may not tell where one ends in a body. This fits 64 KiB, encoded.
const LONGEST_IN_RELAYED_URL: usize = 20_000;
/// The server reads on through merges and slow disks; a longer pause means a dead link.
const SEND_PATIENCE: Duration = Duration::from_secs(60);

/// Dropping it breaks the request off.
pub struct Upload<'a> {
    connection: &'a Connection,
    id: String,
    insert: InsertFormatted,
}

impl<'a> Request<'a> {
    pub fn upload(self, compress: bool) -> Result<Upload<'a>> {
        let compression = if compress { Compression::Lz4 } else { Compression::None };
        let longest = if self.connection.relay.is_some() { LONGEST_IN_RELAYED_URL } else { LONGEST_IN_URL };
        let in_url = self.sql.len() <= longest;
        let insert = self
            .prepared()
            .with_compression(compression)
            .insert_formatted_with(if in_url { &self.sql } else { "" })
            .with_timeouts(Some(SEND_PATIENCE), None);
        let mut upload = Upload { connection: self.connection, id: self.id, insert };
        if !in_url {
            upload.send(format!("{}\n", self.sql).into())?;
        }
        Ok(upload)
    }
}

impl Upload<'_> {
    /// Blocks while the server is behind.
    pub fn send(&mut self, data: Bytes) -> Result<()> {
        let sent = async { self.insert.send(data).await.map_err(classify) };
        self.connection.wait(&self.id, None, sent)
    }

    pub fn finish(self) -> Result<()> {
        self.connection.wait(&self.id, None, async { self.insert.end().await.map_err(classify) })
    }
}
