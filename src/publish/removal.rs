//! Taking rows out of a table: by a mask, which is quick, or by a rewrite, which spares readers the mask.

use crate::schema::clickhouse::syntax;
use crate::schema::clickhouse::table::{ClickhouseServer, TargetTable};

/// Up to this size a rewrite costs no more than a mask.
const SMALL_ROWS: u64 = 200_000;
const SMALL_BYTES: u64 = 8 << 20;

/// A mask would leave projections stale, and older servers fail at it if a column is computed from an EPHEMERAL one.
pub fn can_mask(target: &TargetTable, server: &ClickhouseServer) -> bool {
    !syntax::words(&target.definition).contains(&"PROJECTION")
        && (server.at_least(26, 7) || !target.has_ephemeral())
}

/// Whether so many rows and bytes are too many to rewrite at once.
pub fn is_large(rows: u64, bytes: u64) -> bool {
    rows > SMALL_ROWS || bytes > SMALL_BYTES
}

/// The start of an ALTER command.
pub fn verb(masks: bool) -> &'static str {
    if masks { "UPDATE _row_exists = 0" } else { "DELETE" }
}
