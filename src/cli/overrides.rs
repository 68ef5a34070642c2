//! The flags that get past a refusal.

use clap::Args;

use crate::plan::options::Views;

#[derive(Debug, Args)]
#[command(next_help_heading = "Ways past a refusal")]
pub struct OverrideFlags {
    /// Go on although MySQL has lost over half of the rows to replace
    #[arg(long)]
    pub allow_shrink: bool,
    /// Replace a whole table although it holds rows that no copy put there
    #[arg(long)]
    pub replace_foreign_rows: bool,
    /// Replace rows that were copied from another database, or from a server with other data
    #[arg(long)]
    pub replace_source: bool,
    /// Erase the values of columns that MySQL does not fill
    #[arg(long)]
    pub replace_values: bool,
    /// All three: replace rows or values that did not come from this source
    #[arg(long)]
    pub replace: bool,
    /// Write a column that the config of an earlier copy masked or ignored, or hash it with another key
    #[arg(long)]
    pub allow_unmask: bool,
    /// Create the table although another database has one of that name
    #[arg(long)]
    pub create: bool,
    /// What a refresh does about materialized views that the table feeds
    #[arg(long, value_enum)]
    pub views: Option<Views>,
    /// Copy from a replica whose replication has stopped
    #[arg(long)]
    pub allow_stale: bool,
    /// Go on although ClickHouse seems short of disk
    #[arg(long)]
    pub skip_disk_check: bool,
}
