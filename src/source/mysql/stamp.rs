//! The catalog's times of a table, which also move for a change that the binlog does not hold.

use std::collections::HashMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::binlog::Reason;
use super::catalog;
use super::direct::Direct;
use super::server::MysqlServer;
use crate::row::Row;
use crate::schema::mysql::table::SourceTable;

/// A transaction that was logged just before a look can set the table's time this many seconds after it.
const COMMIT_SECONDS: u64 = 2;

/// All in seconds since 1970, by MySQL's clock.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub created: Option<u64>,
    /// MySQL forgets it at a restart.
    pub updated: Option<u64>,
    pub seen: u64,
}

/// Whether a table has changed without the binlog.
#[derive(Debug, PartialEq, Eq)]
pub enum Unlogged {
    NoSign,
    /// Times are whole seconds, and cannot tell a change from one just before or after the last look.
    Maybe,
    Surely(Reason),
}

/// Whether every commit moves the table's time. MariaDB's InnoDB was not shown to, and a server that
/// only reads another's pages, as Aurora's readers do, sees no commit.
pub fn tells_of_changes(server: &MysqlServer, table: &SourceTable) -> bool {
    let is_own_innodb = server.version.split('-').next()
        == server.session.get("innodb_version").split('-').next()
        && server.session.get("innodb_read_only") == "OFF";
    let tells =
        table.engine == "MyISAM" || (table.engine == "InnoDB" && is_own_innodb && !server.is_mariadb());
    // Vitess shows the times of one shard.
    tells && !server.is_vitess
}

impl Stamp {
    /// Whether the table's last change was at least so many whole seconds before the look.
    pub fn is_older_than(&self, seconds: u64) -> bool {
        self.updated.is_none_or(|updated| updated + seconds <= self.seen)
    }

    /// Whether the table looks as if nobody is writing to it.
    pub fn is_quiet(&self) -> bool {
        self.is_older_than(COMMIT_SECONDS)
    }

    pub fn has_times_of(&self, other: &Self) -> bool {
        (self.created, self.updated) == (other.created, other.updated)
    }

    /// `has_rows` and `has_rebuild` say what the binlog holds for the table since `earlier`.
    pub fn since(&self, earlier: &Self, has_rows: bool, has_rebuild: bool) -> Unlogged {
        let updated = self.updated.filter(|_| self.updated != earlier.updated);
        if has_rebuild {
            Unlogged::NoSign
        } else if self.created != earlier.created {
            Unlogged::Surely("the table was created anew, and the binlog does not hold that".into())
        } else if has_rows {
            Unlogged::NoSign
        } else if updated > Some(earlier.seen + COMMIT_SECONDS) {
            Unlogged::Surely("the table has changed, and the binlog does not hold that".into())
        } else if updated.is_some() || earlier.created.max(earlier.updated) >= Some(earlier.seen) {
            Unlogged::Maybe
        } else {
            Unlogged::NoSign
        }
    }
}

/// By table. Take them before the binlog's end, so that it holds every change that they show.
pub fn take(direct: &Direct, database: &str, tables: Option<&[String]>) -> Result<HashMap<String, Stamp>> {
    let named = catalog::naming(database, tables);
    // MySQL 8 otherwise answers from a cache that can be a day old. UTC repeats no hour.
    let sql = format!(
            "SET @zone = @@time_zone, time_zone = '+00:00' /*!80003 , information_schema_stats_expiry = 0 */;
             SELECT TABLE_NAME, UNIX_TIMESTAMP(CREATE_TIME) DIV 1, UNIX_TIMESTAMP(UPDATE_TIME) DIV 1, UNIX_TIMESTAMP()
             FROM information_schema.TABLES{};
             SET time_zone = @zone /*!80003 , information_schema_stats_expiry = DEFAULT */",
            named.mysql()
        );
    let stamp = |row: &Row| {
        Ok((row.text(0), Stamp { created: row.optional(1), updated: row.optional(2), seen: row.number(3)? }))
    };
    direct.batch(&[sql])?.concat().iter().map(stamp).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_binlog_does_not_explain_is_a_sign() {
        let stamp = |created, updated, seen| Stamp { created: Some(created), updated, seen };
        let earlier = stamp(10, Some(50), 100);
        let is_sure = |unlogged| matches!(unlogged, Unlogged::Surely(_));
        assert!(is_sure(stamp(150, Some(150), 200).since(&earlier, true, false)));
        assert!(is_sure(stamp(10, Some(150), 200).since(&earlier, false, false)));
        for (now, has_rows, has_rebuild) in [
            (stamp(10, Some(50), 200), false, false),
            (stamp(10, None, 200), false, false),
            (stamp(10, Some(150), 200), true, false),
            (stamp(150, None, 200), false, true),
        ] {
            assert_eq!(now.since(&earlier, has_rows, has_rebuild), Unlogged::NoSign, "{now:?}");
        }
        assert_eq!(stamp(10, Some(101), 200).since(&earlier, false, false), Unlogged::Maybe);
        let just_written = stamp(10, Some(100), 100);
        assert_eq!(stamp(10, Some(100), 200).since(&just_written, false, false), Unlogged::Maybe);
    }
}
