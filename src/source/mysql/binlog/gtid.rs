//! GTIDs name a transaction alike on a server and its replicas, so a position can be found again after a failover.

use anyhow::{Result, ensure};
use mysql::binlog::EventType;

use super::scan::{FIRST_EVENT, MARIADB_TRANSACTION, request};
use super::{Binlog, Bookmark, Position};
use crate::retry;
use crate::row::single;
use crate::schema::mysql::quote;

impl Binlog {
    /// Empty where the server gives out none.
    pub(super) fn logged_gtids(&self) -> Result<String> {
        self.gtids(if self.is_mariadb { "@@gtid_binlog_pos" } else { "@@global.gtid_executed" })
    }

    /// All that a read can have seen so far. MySQL lists a transaction as executed only after it is visible.
    pub fn visible_gtids(&self) -> Result<String> {
        if self.is_mariadb {
            return self.logged_gtids();
        }
        let all = self.gtids("CONCAT_WS(',', NULLIF(@@global.gtid_owned, ''), @@global.gtid_executed)")?;
        let without_thread =
            |after_mark: &str| after_mark.trim_start_matches(|c: char| c.is_ascii_digit()).to_owned();
        let mut parts = all.split('#');
        Ok(parts.next().map(String::from).into_iter().chain(parts.map(without_thread)).collect())
    }

    fn gtids(&self, variable: &str) -> Result<String> {
        if !self.has_gtids {
            return Ok(String::new());
        }
        Ok(single(self.direct.batch(&[format!("SELECT {variable}")])?.concat())?.text(0).replace('\n', ""))
    }

    /// Where a bookmark of another server is in this one's binlog. `end` is from before this call.
    pub fn locate(&self, bookmark: &Bookmark, end: &Position) -> Result<Position> {
        retry::when_lost(|| {
            ensure!(self.has_gtids, "it has no GTIDs");
            ensure!(self.holds(&bookmark.gtids_read)?, "it lacks transactions that were copied");
            match self.first_after(&bookmark.gtids)? {
                Some((file, offset)) if end.is_after(&file, offset) => {
                    Ok(Position { file_begun: self.file_begun(&file)?, file, offset })
                }
                _ => Ok(end.clone()),
            }
        })
    }

    fn holds(&self, gtids: &str) -> Result<bool> {
        if !self.is_mariadb {
            return Ok(self
                .gtids(&format!("GTID_SUBSET({}, @@global.gtid_executed)", quote::text(gtids)))?
                == "1");
        }
        // MariaDB refuses a GTID that it lacks, unless it lacks that GTID's whole domain.
        let (own, domain) = (self.logged_gtids()?, |gtid: &str| gtid.split('-').next().map(String::from));
        let has_domain = |gtid: &str| own.split(',').any(|own| domain(own) == domain(gtid));
        Ok(gtids.split(',').all(has_domain) && self.first_after(gtids).map(|_| true)?)
    }

    /// The file and offset of the first transaction that is not among these.
    fn first_after(&self, gtids: &str) -> Result<Option<(String, u64)>> {
        let (mut request, mut preparation) = (request("", FIRST_EVENT)?, String::new());
        if self.is_mariadb {
            preparation =
                format!(", @slave_gtid_strict_mode = 1, @slave_connect_state = {}", quote::text(gtids));
        } else {
            let sets = gtids.split(',').map(str::parse).collect::<Result<Vec<_>, _>>()?;
            request = request.with_use_gtid(true).with_sids(sets);
        }
        let files: Vec<String> = self.files()?.into_iter().map(|(name, _)| name).collect();
        self.dump(preparation, request, move |events| {
            let mut file = String::new();
            for event in events {
                let event = event?;
                let (header, kind) = (event.header(), event.header().event_type());
                if kind == Ok(EventType::ROTATE_EVENT) {
                    // The name follows an offset, and in a stream's first event a checksum may cling to it.
                    let name = event.data().get(8..).unwrap_or_default();
                    file = files
                        .iter()
                        .rev()
                        .find(|file| name.starts_with(file.as_bytes()))
                        .cloned()
                        .unwrap_or_default();
                } else if matches!(kind, Ok(EventType::GTID_EVENT | EventType::GTID_TAGGED_LOG_EVENT))
                    || header.event_type_raw() == MARIADB_TRANSACTION
                {
                    ensure!(!file.is_empty(), "its binlog has moved on to a new file just now");
                    return Ok(Some((file, (header.log_pos() - header.event_size()).into())));
                }
            }
            Ok(None)
        })
    }
}
