//! Which rows a table's TTL may remove at any moment, so that counts can leave them out.

use crate::schema::clickhouse::syntax::{items, split_once};
use crate::schema::clickhouse::table::Engine;

/// A rule that removes or folds rows once `expires` has passed, where `condition` holds.
pub struct Expiry<'a> {
    pub expires: &'a str,
    pub condition: Option<&'a str>,
}

pub fn expiries(engine: &Engine) -> Vec<Expiry<'_>> {
    let Some(ttl) = engine.ttl.as_deref() else { return Vec::new() };
    // The lists of a GROUP BY rule hold commas too, and such a rule comes last.
    let (ttl, _) = split_once(ttl, " GROUP BY ").unwrap_or((ttl, ""));
    let moves =
        |rule: &&str| [" TO ", " RECOMPRESS "].iter().any(|action| split_once(rule, action).is_some());
    let expiry = |rule| {
        let (expires, condition) = split_once(rule, " WHERE ")
            .map_or((rule, None), |(expires, condition)| (expires, Some(condition)));
        Expiry { expires: expires.trim_end_matches(" DELETE"), condition }
    };
    items(ttl).into_iter().filter(|rule| !moves(rule)).map(expiry).collect()
}

/// Whether a rule folds expired rows into one, in which no key finds them any more.
pub fn groups(engine: &Engine) -> bool {
    engine.ttl.as_deref().is_some_and(|ttl| split_once(ttl, " GROUP BY ").is_some())
}

/// True for rows that are sure to stay until `moment`, in seconds since 1970.
pub fn lasting(engine: &Engine, moment: u64) -> String {
    let lasts = |expiry: &Expiry| {
        format!(
            "NOT ifNull(({}) <= toDateTime({moment}) AND ({}), 0)",
            expiry.expires,
            expiry.condition.unwrap_or("1")
        )
    };
    expiries(engine).iter().map(lasts).reduce(|a, b| format!("{a} AND {b}")).unwrap_or_else(|| "1".into())
}
