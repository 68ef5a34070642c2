//! Making sure that a read sees what the binlog holds. MySQL logs a transaction first, and
//! commits it afterwards. Waiting for that takes no lock and no further grant.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Binlog, Position};
use crate::cancel;
use crate::row::single;

/// A commit takes longer only where it waits for a replica, or for a disk in trouble.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(2);

/// The transactions that are between the log and their commit. On a replica, also those being applied.
struct Committing {
    /// Each as `number#thread`.
    with_gtid: Vec<String>,
    anonymous: u64,
}

impl Binlog {
    /// Whether all that was logged up to `end`, which has just been looked up, has become visible.
    pub(super) fn await_commits(&self, end: &Position) -> Result<bool> {
        if self.is_mariadb {
            return self.poll(|| self.has_committed_up_to(end));
        }
        let (mut awaited, mut last) = (None::<Committing>, 0_u64);
        self.poll(|| {
            let now = self.committing()?;
            let (ended, anonymous) = (last.saturating_sub(now.anonymous), now.anonymous);
            let left = match awaited.take() {
                None => now,
                Some(mut left) => {
                    left.with_gtid.retain(|owned| now.with_gtid.contains(owned));
                    // A busy server always has some. Where commits keep their order, ours end first.
                    let most =
                        if self.ordered_commits { left.anonymous.saturating_sub(ended) } else { u64::MAX };
                    Committing { anonymous: most.min(anonymous), ..left }
                }
            };
            last = anonymous;
            let left = awaited.insert(left);
            Ok(left.with_gtid.is_empty() && left.anonymous == 0)
        })
    }

    fn poll(&self, mut is_done: impl FnMut() -> Result<bool>) -> Result<bool> {
        let deadline = Instant::now() + PATIENCE + Duration::from_micros(self.commit_delay_micros);
        while !is_done()? {
            if Instant::now() > deadline {
                return Ok(false);
            }
            cancel::sleep(POLL)?;
        }
        Ok(true)
    }

    fn committing(&self) -> Result<Committing> {
        let questions =
            ["SELECT @@global.gtid_owned", "SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'"];
        let [owned, anonymous] =
            <[_; 2]>::try_from(self.direct.batch(&questions.map(Into::into))?).unwrap_or_default();
        let owned = single(owned)?.text(0);
        let with_gtid = owned.split([',', ':']).filter(|part| part.contains('#')).map(Into::into).collect();
        Ok(Committing { with_gtid, anonymous: single(anonymous)?.number(1)? })
    }

    /// MariaDB tells the very position of a snapshot.
    fn has_committed_up_to(&self, end: &Position) -> Result<bool> {
        let sql = "START TRANSACTION WITH CONSISTENT SNAPSHOT; SHOW STATUS LIKE 'Binlog_snapshot_%'; COMMIT";
        let [file, offset] = &self.direct.batch(&[sql.into()])?.concat()[..] else { return Ok(false) };
        Ok(!end.is_after(&file.text(1), offset.number(1)?))
    }
}
