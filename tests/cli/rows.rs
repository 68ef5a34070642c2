//! Compares the rows of both servers as text, without any help from the product.

use clickferry_sandbox::Pair;

/// A row's fields as bytes. `None` is NULL.
type Row = Vec<Option<Vec<u8>>>;

/// Two statements, one for each server, that must return the same rows in any order.
#[derive(Clone)]
pub struct Comparison {
    mysql: String,
    clickhouse: String,
    /// The fields that hold a fraction, which the servers pad with different numbers of zeros.
    fractions: Vec<usize>,
}

impl Comparison {
    pub fn new(mysql: &str, clickhouse: &str) -> Self {
        Self { mysql: mysql.into(), clickhouse: clickhouse.into(), fractions: Vec::new() }
    }

    /// The columns that a table stores on both servers, in the rows of these values of `org_id`,
    /// or in all rows if there are none. The target is read as its users would read it.
    pub fn of_table(pair: &Pair, table: &str, tenants: &[&str]) -> Self {
        let stored = pair.clickhouse(&format!(
            "SELECT name FROM system.columns WHERE database = currentDatabase() AND table = '{table}'
             AND default_kind IN ('', 'DEFAULT') FORMAT TSVRaw"
        ));
        let is_stored = |name: &str| stored.lines().any(|column| column == name);
        let columns = pair.mysql_rows(&format!(
            "SELECT COLUMN_NAME, DATA_TYPE FROM information_schema.COLUMNS
             WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = '{table}' ORDER BY ORDINAL_POSITION"
        ));
        let (mut in_mysql, mut in_clickhouse, mut fractions) = (Vec::new(), Vec::new(), Vec::new());
        for column in &columns {
            let [name, kind] = [0, 1].map(|field| str::from_utf8(column[field].as_ref().unwrap()).unwrap());
            if !is_stored(name) {
                continue;
            }
            if ["decimal", "datetime", "timestamp", "time"].contains(&kind) {
                fractions.push(in_mysql.len());
            }
            in_mysql.push(format!("`{name}`"));
            // The test's session in MySQL is in UTC.
            in_clickhouse.push(match kind {
                "timestamp" => format!("toTimeZone(`{name}`, 'UTC')"),
                _ => format!("`{name}`"),
            });
        }
        assert!(!in_mysql.is_empty(), "the servers share no column of a table `{table}`");

        let scope = |column: &str| match tenants {
            [] => "TRUE".into(),
            _ => format!("{column} IN ('{}')", tenants.join("', '")),
        };
        let engine = pair.clickhouse(&format!(
            "SELECT engine FROM system.tables WHERE database = currentDatabase() AND name = '{table}'"
        ));
        let live = match (engine.ends_with("ReplacingMergeTree"), is_stored("_sync_is_deleted")) {
            (true, true) => "FINAL WHERE NOT _sync_is_deleted AND",
            (true, false) => "FINAL WHERE",
            (false, _) => "WHERE",
        };
        Self {
            mysql: format!("SELECT {} FROM `{table}` WHERE {}", in_mysql.join(", "), scope("org_id")),
            clickhouse: format!(
                "SELECT {} FROM `{table}` {live} {}",
                in_clickhouse.join(", "),
                scope("toString(org_id)")
            ),
            fractions,
        }
    }

    /// The first difference, if there is one.
    pub fn difference(&self, pair: &Pair) -> Option<String> {
        // As hex, any bytes survive the trip.
        let text =
            pair.clickhouse(&format!("SELECT 'row', * APPLY toString APPLY hex FROM ({})", self.clickhouse));
        let row = |line: &str| line.split('\t').skip(1).map(|field| hex::decode(field).ok()).collect();
        let source = self.sorted(pair.mysql_rows(&self.mysql));
        let target = self.sorted(text.lines().map(row).collect());
        let at = (0..source.len().max(target.len())).find(|&at| source.get(at) != target.get(at))?;
        let [source_row, target_row] = [&source, &target].map(|rows| rows.get(at).map(printed));
        Some(format!(
            "the servers differ, first in row {at} of the sorted rows\n\
             MySQL, {} rows: {source_row:?}\n  {}\nClickHouse, {} rows: {target_row:?}\n  {}",
            source.len(),
            self.mysql,
            target.len(),
            self.clickhouse
        ))
    }

    fn sorted(&self, mut rows: Vec<Row>) -> Vec<Row> {
        for row in &mut rows {
            for &index in &self.fractions {
                if let Some(field) = row[index].as_mut().filter(|field| field.contains(&b'.')) {
                    while field.pop_if(|last| *last == b'0').is_some() {}
                    field.pop_if(|last| *last == b'.');
                }
            }
        }
        rows.sort();
        rows
    }
}

fn printed(row: &Row) -> String {
    let field = |field: &Option<Vec<u8>>| {
        field.as_ref().map_or("NULL".into(), |text| text.escape_ascii().to_string())
    };
    row.iter().map(field).collect::<Vec<_>>().join(" | ")
}

#[test]
fn a_comparison_finds_each_kind_of_difference() {
    let pair = crate::support::database();
    pair.mysql(
        "CREATE TABLE t (org_id INT, name TEXT, price DECIMAL(6,2), at TIMESTAMP(3) NULL);
         INSERT INTO t VALUES (1, '1.0', 10, '2024-07-01 12:00:00.5'), (1, NULL, 0.5, NULL), (2, '', 1, NULL)",
    );
    let differs = |rows: &str| {
        pair.clickhouse(
            "CREATE OR REPLACE TABLE t (org_id Int32, name Nullable(String), price Decimal(9,4),
               at Nullable(DateTime64(6, 'Asia/Tokyo'))) ORDER BY org_id",
        );
        pair.clickhouse(&format!("INSERT INTO t VALUES {rows}"));
        Comparison::of_table(&pair, "t", &["1"]).difference(&pair).is_some()
    };
    let last = "(1, NULL, 0.5, NULL)";
    let same = format!("(1, '1.0', 10, '2024-07-01 21:00:00.5'), {last}");
    assert!(!differs(&same));
    for (right, wrong) in [
        ("'1.0'", "'1'"),
        (" 10,", " 1,"),
        ("21:00", "12:00"),
        ("00.5", "00.500001"),
        ("(1, NULL", "(1, ''"),
        (last, &last.replace("(1", "(2")),
        (last, &format!("{last}, {last}")),
    ] {
        assert!(differs(&same.replace(right, wrong)), "{wrong}");
    }
}
