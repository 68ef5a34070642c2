//! The state of a member of Group Replication or Galera, which no status of a replica shows.

use anyhow::Result;

use super::reader::{Reader, Scan};
use super::replica::{Replication, or_if_rejected};
use super::variables;
use crate::retry;
use crate::row::{Row, single};
use crate::schema::mysql::select::{Condition, Select};

/// The variables that tell a member from a server on its own.
pub const VARIABLES: [&str; 3] = ["group_replication_group_name", "wsrep_on", "wsrep_provider"];

pub fn membership(reader: &Reader) -> Result<Replication> {
    if reader.server.is_galera() {
        return galera(reader);
    }
    if reader.server.session.get("group_replication_group_name").is_empty() {
        return Ok(Replication::NoReplica);
    }
    or_if_rejected(group(reader), Replication::HiddenGroup)
}

fn galera(reader: &Reader) -> Result<Replication> {
    let status = retry::when_lost(|| variables::global_status(&reader.link, &["wsrep_ready"]))?;
    Ok(match status.get("wsrep_ready").map(String::as_str) {
        Some("ON") => Replication::Untimed { why: "Galera does not measure it in seconds" },
        _ => Replication::Stopped,
    })
}

fn group(reader: &Reader) -> Result<Replication> {
    let members = Scan {
        database: "performance_schema",
        table: "replication_group_members",
        columns: vec!["MEMBER_ID", "MEMBER_STATE"],
        condition: Condition::everything(),
    };
    let members = reader.scan_all(&[members])?.concat();
    let is_us = |member: &Row| member.text(0) == reader.server.session.get("server_uuid");
    let is_online = members.iter().any(|member| is_us(member) && member.text(1) == "ONLINE");
    // A member that is cut off from the majority still calls itself online.
    let unreachable = members.iter().filter(|member| member.text(1) == "UNREACHABLE").count();
    if !is_online || 2 * unreachable >= members.len() {
        return Ok(Replication::Stopped);
    }
    if !reader.server.is_mysql_8() || reader.tables_only().is_some() {
        let why = "in a group that takes MySQL 8, and a direct connection or ClickHouse 26.7";
        return Ok(Replication::Untimed { why });
    }
    // The age of the oldest transaction that is being applied. SYSDATE runs on in a snapshot.
    let lag = Select::new(
        [
            "GREATEST(0, IFNULL(MAX(TIMESTAMPDIFF(SECOND, APPLYING_TRANSACTION_ORIGINAL_COMMIT_TIMESTAMP, SYSDATE(6))), 0))",
        ],
        "FROM performance_schema.replication_applier_status_by_worker \
         WHERE CHANNEL_NAME = 'group_replication_applier' AND APPLYING_TRANSACTION <> ''",
    );
    Ok(Replication::Running { lag: single(reader.select(&lag)?)?.number(0)? })
}
