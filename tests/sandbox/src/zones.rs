//! Time zones that do not depend on the machine.
//!
//! MySQL's own tool takes no daylight saving from zone files in the slim format, which conda-forge
//! and some distributions ship. The zone tables are therefore written from a bundled database.

use std::sync::LazyLock;

use jiff::Timestamp;
use jiff::tz::TimeZoneDatabase;

/// Both have daylight saving, and they change on different days.
pub(crate) const MYSQL_ZONE: &str = "America/New_York";
pub(crate) const CLICKHOUSE_ZONE: &str = "Europe/Berlin";

/// Noon UTC on a day in winter and one in summer, and what the clocks of a zone show then.
const CLOCKS: [(&str, &str, &str); 4] = [
    ("2024-01-15 12:00:00", MYSQL_ZONE, "07"),
    ("2024-07-15 12:00:00", MYSQL_ZONE, "08"),
    ("2024-01-15 12:00:00", CLICKHOUSE_ZONE, "13"),
    ("2024-07-15 12:00:00", CLICKHOUSE_ZONE, "14"),
];

/// Panics unless a server knows daylight saving. `convert` writes the SQL that turns a time in UTC
/// into the text of a zone's time, and `ask` returns the value of an expression.
pub(crate) fn assert_offsets(server: &str, convert: fn(&str, &str) -> String, ask: impl Fn(&str) -> String) {
    let times = CLOCKS.map(|(noon, zone, _)| convert(noon, zone));
    let expected = CLOCKS.map(|(noon, _, hour)| noon.replace(" 12", &format!(" {hour}")));
    assert_eq!(
        ask(&format!("concat({})", times.join(", ', ', "))),
        expected.join(", "),
        "{server} has wrong offsets for {MYSQL_ZONE} or {CLICKHOUSE_ZONE}; if it keeps its data in a folder, delete that"
    );
}

/// The statements that fill MySQL's zone tables, for the years that 32 bits reach.
pub(crate) static MYSQL_TABLES: LazyLock<String> = LazyLock::new(mysql_tables);

fn mysql_tables() -> String {
    let [start, end] = [i32::MIN, i32::MAX].map(|second| Timestamp::from_second(second.into()).unwrap());
    let (database, mut sql) = (TimeZoneDatabase::bundled(), String::from("BEGIN;"));
    for (id, name) in (1..).zip(database.available()) {
        let zone = database.get(name.as_str()).expect("a zone of the bundled database");
        let changes = zone.following(start).map(|change| change.timestamp()).take_while(|at| *at < end);
        let (mut kinds, mut transitions) = (Vec::new(), Vec::new());
        for at in [start].into_iter().chain(changes) {
            let info = zone.to_offset_info(at);
            let kind =
                format!("{}, {}, '{}'", info.offset().seconds(), info.dst().is_dst(), info.abbreviation());
            let index = kinds.iter().position(|known| *known == kind).unwrap_or_else(|| {
                kinds.push(kind);
                kinds.len() - 1
            });
            transitions.push(format!("({id}, {}, {index})", at.as_second()));
        }
        let kinds: Vec<_> =
            (0..).zip(kinds).map(|(index, kind)| format!("({id}, {index}, {kind})")).collect();
        sql += &format!(
            "INSERT INTO time_zone VALUES ({id}, 'N'); INSERT INTO time_zone_name VALUES ('{name}', {id});
             INSERT INTO time_zone_transition_type VALUES {}; INSERT INTO time_zone_transition VALUES {};",
            kinds.join(", "),
            transitions.join(", ")
        );
    }
    sql + "COMMIT"
}
