//! Which moment of the source some rows are of, and how it was had.

use super::detail;
use crate::console::rows;
use crate::plan::moment::{Method, Moment};

pub fn line(Moment { time, method, binlog, gtids, is_later, read_again }: &Moment) -> String {
    let how = match method {
        Method::NoSnapshot => {
            let given_up = format!(
                "none, by --no-snapshot: rows that changed from {time} on may be stale, missing or doubled"
            );
            return detail("moment", &given_up);
        }
        Method::CaughtUp => format!("{} from the binlog read again in a snapshot", rows(*read_again)),
        Method::Unchanged => "unchanged as it was read".into(),
        Method::Statement => "read in one statement".into(),
        Method::Snapshot | Method::Still | Method::ByKey => "read in one snapshot".into(),
    };
    let gtids = gtids.as_ref().map(|gtids| format!(" (GTIDs {gtids})")).unwrap_or_default();
    let place = binlog
        .as_ref()
        .map(|binlog| format!(", at{} {binlog}{gtids}", if *is_later { " or after" } else { "" }));
    detail("moment", &format!("{time}{}; {how}", place.unwrap_or_default()))
}
