//! The results of `find`.

use indicatif::HumanBytes;
use serde_json::json;

use super::{Format, listing, print_json, print_text};
use crate::commands::find::Found;
use crate::console::number;

pub fn print(format: Format, found: &[Found], tenants: &[String]) {
    if format == Format::Json {
        return print_json(&json!({ "tables": found }));
    }
    let count = |rows: Option<u64>| rows.map_or("-".into(), number);
    let row = |table: &Found| {
        let about = if table.rows_estimated { "about " } else { "" };
        let mut cells = vec![
            table.server.clone(),
            table.database.clone(),
            table.table.clone(),
            table.kind.clone(),
            format!("{about}{}", count(table.rows)),
            table.rows.map_or("-".into(), |_| HumanBytes(table.bytes).to_string()),
        ];
        cells.extend(table.tenants.iter().map(|tenant| count(tenant.rows)));
        cells.push(if table.in_url { "← the URL's database" } else { "" }.into());
        cells
    };
    let titles: Vec<String> = tenants.iter().map(|tenant| format!("tenant {tenant}")).collect();
    let mut header = vec!["server", "database", "table", "kind", "rows", "size"];
    header.extend(titles.iter().map(String::as_str));
    let numeric: Vec<usize> = (4..header.len()).collect();
    header.push("");
    print_text(format, &listing(format, &header, found.iter().map(row).collect(), &numeric));
}
