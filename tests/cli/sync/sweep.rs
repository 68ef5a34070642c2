//! A large scope is counted a part at a time, and a change that was not logged is found all the same.

use super::Syncer;
use crate::support::{database, numbers};

#[test]
fn an_unlogged_delete_beside_logged_changes_is_found_within_an_hour() {
    for key in ["INT", "VARCHAR(9)"] {
        let pair = database();
        pair.mysql(&format!(
            "SET sql_log_bin = 0; CREATE TABLE t (id {key} PRIMARY KEY, n INT); INSERT INTO t SELECT n, 0 FROM {}",
            numbers(260_000)
        ));
        let sync = Syncer::new(&pair, "--table t", "").started();
        pair.mysql("SET sql_log_bin = 0; DELETE FROM t WHERE id = '200000'");
        let round = |minutes_later: u32| {
            pair.mysql("UPDATE t SET n = n + 1 WHERE id = '7'");
            pair.clickhouse(&format!(
                "ALTER TABLE _clickferry_ledger UPDATE position = replaceRegexpOne(position, '\"at\":[0-9]+',
                   concat('\"at\":', toString(JSONExtractInt(position, 'sweep', 'at') - {minutes_later} * 60000)))
                 WHERE 1 SETTINGS mutations_sync = 1"
            ));
            sync.run()
        };
        for minutes_later in [0, 20, 20] {
            round(minutes_later).ok().says("1 row changed").says("that were due");
        }
        round(20).ok().says("full copy, because the counts differ");
        assert_eq!(pair.clickhouse("SELECT count(), sum(n) FROM t"), "259999\t4");
    }
}
