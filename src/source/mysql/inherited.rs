//! The settings that a MySQL session inherits, from global variables and from `init_connect`.
//!
//! Our own connections reset every one that could change a result. On ClickHouse's connections we
//! cannot run SET, so hints reset some, and each of the others is a [`Limit`] on what they may read.
//! docs/servers.md lists them all.

use std::time::{SystemTime, UNIX_EPOCH};

use super::variables::Variables;
use crate::problem::Problem;

/// The modes on which the operator's own `where` and `from` may rely. Our SQL is right under each.
const KEPT_MODES: [&str; 12] = [
    "ALLOW_INVALID_DATES",
    "ANSI_QUOTES",
    "HIGH_NOT_PRECEDENCE",
    "IGNORE_SPACE",
    "NO_BACKSLASH_ESCAPES",
    "NO_UNSIGNED_SUBTRACTION",
    "NO_ZERO_DATE",
    "NO_ZERO_IN_DATE",
    "PIPES_AS_CONCAT",
    "REAL_AS_FLOAT",
    "TIME_ROUND_FRACTIONAL",
    "TIME_TRUNCATE_FRACTIONAL",
];
/// The modes that change what a SELECT of ours returns. The rest concern only writes and errors.
const HARMFUL_MODES: [&str; 3] = ["PAD_CHAR_TO_FULL_LENGTH", "EMPTY_STRING_IS_NULL", "ORACLE"];
/// It does nothing to a SELECT, and keeps the list of modes from being empty, which a hint cannot be.
const IDLE_MODE: &str = "NO_ENGINE_SUBSTITUTION";
/// MySQL's default for `max_sort_length`. Texts that agree in so many bytes may sort as equal.
const SORT_LENGTH: u64 = 1024;

/// The statements that reset a connection of our own. Only MySQL reads the comments that start
/// with `!`, and only MariaDB those that start with `M!`, each from the version that follows.
pub fn reset_sql() -> String {
    let kept = KEPT_MODES.map(|mode| format!("IF(FIND_IN_SET('{mode}', @@sql_mode), '{mode}', NULL)"));
    format!(
        "ROLLBACK AND NO CHAIN NO RELEASE;
         SET NAMES utf8mb4, sql_mode = CONCAT_WS(',', '{IDLE_MODE}', {kept}),
           autocommit = 1, completion_type = 'NO_CHAIN', sql_select_limit = {no_limit}, sql_big_selects = 1,
           sql_auto_is_null = 0, sql_buffer_result = 0, sql_quote_show_create = 1, net_write_timeout = 600,
           max_sort_length = CAST(GREATEST(@@max_sort_length, {SORT_LENGTH}) AS UNSIGNED)
           /*!50708 , max_execution_time = 0, timestamp = DEFAULT */ /*!80014 , use_secondary_engine = OFF */
           /*M!100101 , max_statement_time = 0 */ /*M!100304 , system_versioning_asof = DEFAULT */;
         /*M!100307 EXECUTE IMMEDIATE IF(@@secure_timestamp = 'NO', 'SET timestamp = DEFAULT', 'DO 0') */
           /*!50708 DO 0 */;
         SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        kept = kept.join(", "),
        no_limit = u64::MAX,
    )
}

/// The hints that reset what they can for one statement. Only MySQL 8 and later reads them. Two
/// of them build on the session's values, and are left out while those are not known.
pub fn hints(session: Option<&Variables>) -> String {
    let fixed = format!(
        "SET_VAR(sql_select_limit={}) SET_VAR(max_execution_time=0) SET_VAR(sql_big_selects=1) \
         SET_VAR(sql_auto_is_null=0) SET_VAR(timestamp=0)",
        u64::MAX
    );
    let Some(session) = session else { return format!("/*+ {fixed} */") };
    let modes = [&[IDLE_MODE], &kept_modes(session)[..]].concat().join(",");
    let sort_length = match sorts_by_too_little(session) {
        true => format!(" SET_VAR(max_sort_length={SORT_LENGTH})"),
        false => String::new(),
    };
    format!("/*+ {fixed}\n    SET_VAR(sql_mode='{modes}'){sort_length} */")
}

fn kept_modes(session: &Variables) -> Vec<&'static str> {
    KEPT_MODES.into_iter().filter(|&kept| modes(session).any(|mode| mode == kept)).collect()
}

fn modes(session: &Variables) -> impl Iterator<Item = &str> {
    session.get("sql_mode").split(',')
}

fn sorts_by_too_little(session: &Variables) -> bool {
    session.get("max_sort_length").parse().is_ok_and(|bytes: u64| bytes < SORT_LENGTH)
}

/// A setting that stays in force on ClickHouse's connections to MySQL, and harms a read.
#[derive(Debug, Clone)]
pub struct Limit {
    /// Such a limit ends a read with an error if it is reached. It never changes a result.
    pub fails_aloud: bool,
    pub problem: Problem,
}

impl Limit {
    /// `reset` is the assignment that undoes a global setting.
    fn new(setting: &str, effect: &str, reset: Option<&str>) -> Self {
        let undo = match reset {
            Some(reset) => format!("run `SET GLOBAL {reset}`, and take it out of any init_connect"),
            None => "take it out of init_connect".into(),
        };
        let problem = Problem::new(
            format!("ClickHouse's connections to MySQL inherit {setting}, which {effect}"),
            format!("connect to MySQL directly and use --route stream; or {undo}"),
        );
        Self { fails_aloud: false, problem }
    }

    fn loud(setting: &str, reset: &str) -> Self {
        Self { fails_aloud: true, ..Self::new(setting, "would stop a long read", Some(reset)) }
    }
}

/// The variables that this module looks at.
pub const VARIABLES: [&str; 13] = [
    "autocommit",
    "last_insert_id",
    "max_execution_time",
    "max_sort_length",
    "max_statement_time",
    "sql_auto_is_null",
    "sql_big_selects",
    "sql_mode",
    "sql_select_limit",
    "system_versioning_asof",
    "timestamp",
    "transaction_isolation",
    "tx_isolation",
];

/// Fails if the session shortens every result. That goes for the list of its variables too, so a
/// list without the limit proves that there is one.
pub fn require_whole_results(session: &Variables) -> Result<(), Problem> {
    if session.get("sql_select_limit") == u64::MAX.to_string() {
        return Ok(());
    }
    Err(Limit::new("a sql_select_limit", "would cut results short", Some("sql_select_limit = DEFAULT"))
        .problem)
}

/// The limits of a session. Its variables were read under the fixed [`hints`], and so already show
/// what those lift; `takes_hints` tells whether the other two will work as well.
pub fn limits(session: &Variables, takes_hints: bool) -> Vec<Limit> {
    let mut limits = Vec::new();
    let mut add =
        |setting: &str, effect, reset: Option<&str>| limits.push(Limit::new(setting, effect, reset));
    let isolation = if session.get("transaction_isolation").is_empty() {
        "tx_isolation"
    } else {
        "transaction_isolation"
    };
    let (level, usual_level) = (session.get(isolation), format!("{isolation} = 'REPEATABLE-READ'"));
    if level == "READ-UNCOMMITTED" {
        add(&format!("{isolation} = {level}"), "shows rows that may be rolled back", Some(&usual_level));
    }
    if level == "SERIALIZABLE" && session.get("autocommit") == "OFF" {
        add(&format!("{isolation} = {level} without autocommit"), "locks every row read", Some(&usual_level));
    }
    if let Some(mode) = modes(session).find(|mode| HARMFUL_MODES.contains(mode) && !takes_hints) {
        let others: Vec<&str> = modes(session).filter(|mode| !HARMFUL_MODES.contains(mode)).collect();
        let reset = format!("sql_mode = '{}'", others.join(","));
        add(&format!("the sql_mode {mode}"), "changes texts as they are read", Some(&reset));
    }
    if sorts_by_too_little(session) && !takes_hints {
        add("a low max_sort_length", "takes different texts for equal", Some("max_sort_length = DEFAULT"));
    }
    if session.get("sql_auto_is_null") == "ON" && session.get("last_insert_id") != "0" {
        add("sql_auto_is_null", "makes IS NULL match a row that is not NULL", Some("sql_auto_is_null = 0"));
    }
    if !["", "DEFAULT"].contains(&session.get("system_versioning_asof")) {
        add(
            "system_versioning_asof",
            "shows the rows of an earlier time",
            Some("system_versioning_asof = DEFAULT"),
        );
    }
    if is_stopped_clock(session.get("timestamp")) {
        add("a fixed timestamp", "makes NOW() wrong", None);
    }
    for name in ["max_execution_time", "max_statement_time"] {
        if session.get(name).parse().is_ok_and(|limit: f64| limit > 0.0) {
            limits.push(Limit::loud(name, &format!("{name} = 0")));
        }
    }
    if session.get("sql_big_selects") == "OFF" {
        limits.push(Limit::loud("max_join_size", "max_join_size = DEFAULT"));
    }
    limits
}

/// A running clock has microseconds, and our own clock may be off, so neither sign counts alone.
fn is_stopped_clock(timestamp: &str) -> bool {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    timestamp.parse().is_ok_and(|seconds: f64| seconds.fract() == 0.0 && (seconds - now).abs() > 60.0)
}

/// The settings that stay the server's, since they say what the operator's own SQL and views mean.
/// All sessions of a run must agree on them. They need not, when the sessions are of different users.
pub const MEANING: [&str; 6] = [
    "time_zone",
    "div_precision_increment",
    "group_concat_max_len",
    "default_week_format",
    "lc_time_names",
    "block_encryption_mode",
];

/// Fails unless SQL means the same in our session and in ClickHouse's.
pub fn require_same_meaning(ours: &Variables, theirs: &Variables) -> Result<(), Problem> {
    let other_mode = (kept_modes(ours) != kept_modes(theirs)).then_some("sql_mode");
    let Some(name) = MEANING.into_iter().find(|name| ours.get(name) != theirs.get(name)).or(other_mode)
    else {
        return Ok(());
    };
    Err(Problem::new(
        format!("ClickHouse's connections to MySQL inherit another {name} than ours do"),
        "use --route stream, or log in to MySQL as the user that ClickHouse logs in as",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn session(variables: &[(&str, &str)]) -> Variables {
        Variables(variables.iter().map(|&(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn the_hints_keep_only_the_modes_that_the_operator_may_rely_on() {
        let session = session(&[("sql_mode", "PIPES_AS_CONCAT,PAD_CHAR_TO_FULL_LENGTH,NO_ZERO_DATE")]);
        let expected = "SET_VAR(sql_mode='NO_ENGINE_SUBSTITUTION,NO_ZERO_DATE,PIPES_AS_CONCAT')";
        assert!(hints(Some(&session)).contains(expected));
        assert_eq!((limits(&session, true).len(), limits(&session, false).len()), (0, 1));
    }

    #[test]
    fn settings_that_harm_only_together_are_no_limit_alone() {
        for (first, harmless, harmful) in [
            (("tx_isolation", "SERIALIZABLE"), ("autocommit", "ON"), ("autocommit", "OFF")),
            (("sql_auto_is_null", "ON"), ("last_insert_id", "0"), ("last_insert_id", "7")),
        ] {
            assert!(limits(&session(&[first, harmless]), false).is_empty());
            assert_eq!(limits(&session(&[first, harmful]), false).len(), 1);
        }
    }

    #[test]
    fn a_clock_that_is_only_wrong_is_not_stopped() {
        assert!(is_stopped_clock("1000.000000"));
        assert!(!is_stopped_clock("1000.482913"));
    }
}
