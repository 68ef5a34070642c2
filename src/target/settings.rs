//! The settings that every statement runs under, whatever the user's profile says.

use Need::{Reading, Wanted, Writing};

use crate::row::Row;

/// What happens when the server does not let us change a setting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// It could cut a result short in silence: nothing runs.
    Reading,
    /// It could change or drop inserted rows: nothing is written.
    Writing,
    /// At worst a statement fails aloud: the server's value stays.
    Wanted,
}

pub const PINNED: &[(&str, &str, Need)] = &[
    ("limit", "0", Reading),
    ("offset", "0", Reading),
    ("timeout_overflow_mode", "throw", Reading),
    ("timeout_overflow_mode_leaf", "throw", Reading),
    ("read_overflow_mode", "throw", Reading),
    ("read_overflow_mode_leaf", "throw", Reading),
    ("result_overflow_mode", "throw", Reading),
    ("group_by_overflow_mode", "throw", Reading),
    ("sort_overflow_mode", "throw", Reading),
    ("set_overflow_mode", "throw", Reading),
    ("distinct_overflow_mode", "throw", Reading),
    ("transfer_overflow_mode", "throw", Reading),
    ("additional_result_filter", "", Reading),
    ("additional_table_filters", "{}", Reading),
    ("format_tsv_null_representation", "\\N", Reading),
    ("output_format_tsv_crlf_end_of_line", "0", Reading),
    ("skip_unavailable_shards", "0", Reading),
    ("use_query_cache", "0", Reading),
    ("apply_deleted_mask", "1", Reading),
    ("final", "0", Writing),
    ("precise_float_parsing", "1", Writing),
    ("external_table_functions_use_nulls", "1", Writing),
    // These end a block from MySQL, not the read, and cost time.
    ("external_storage_max_read_rows", "0", Wanted),
    ("external_storage_max_read_bytes", "0", Wanted),
    // Guards keep every other NULL away from a column that is not nullable.
    ("insert_null_as_default", "1", Writing),
    ("cast_string_to_date_time_mode", "basic", Writing),
    ("date_time_output_format", "simple", Writing),
    ("output_format_decimal_trailing_zeros", "0", Writing),
    ("cast_keep_nullable", "0", Writing),
    ("data_type_default_nullable", "0", Writing),
    ("optimize_on_insert", "0", Writing),
    ("async_insert", "0", Writing),
    ("distributed_foreground_insert", "1", Writing),
    ("materialized_views_ignore_errors", "0", Writing),
    // With any other value, a wait that is cut would skip the ATTACH behind a queued DELETE.
    ("mutations_sync", "0", Writing),
    ("mutations_execute_subqueries_on_initiator", "1", Writing),
    // The subquery in a delete by key reads no table.
    ("allow_nondeterministic_mutations", "1", Wanted),
    ("optimize_move_to_prewhere_if_final", "1", Wanted),
    ("ignore_drop_queries_probability", "0", Wanted),
    // Each insert also carries a fresh token, which is enough where these two are locked.
    ("insert_deduplicate", "0", Wanted),
    ("deduplicate_insert", "disable", Wanted),
    ("session_timezone", "", Wanted),
    ("max_execution_time", "0", Wanted),
    ("max_estimated_execution_time", "0", Wanted),
    ("min_execution_speed", "0", Wanted),
    ("max_rows_to_read", "0", Wanted),
    ("max_bytes_to_read", "0", Wanted),
    ("max_rows_to_read_leaf", "0", Wanted),
    ("max_result_rows", "0", Wanted),
    ("max_result_bytes", "0", Wanted),
    ("max_rows_to_group_by", "0", Wanted),
    ("max_rows_to_sort", "0", Wanted),
    ("max_rows_in_set", "0", Wanted),
    ("max_rows_in_distinct", "0", Wanted),
    ("max_partitions_per_insert_block", "0", Wanted),
    ("max_table_size_to_drop", "0", Wanted),
    ("max_partition_size_to_drop", "0", Wanted),
    ("max_ast_elements", "5000000", Wanted),
    ("max_expanded_ast_elements", "50000000", Wanted),
    ("max_partitions_to_read", "-1", Wanted),
    ("allow_experimental_parallel_reading_from_replicas", "0", Wanted),
    ("force_primary_key", "0", Wanted),
    ("force_index_by_date", "0", Wanted),
    ("external_table_strict_query", "0", Wanted),
    ("external_storage_rw_timeout_sec", "3600", Wanted),
    ("send_progress_in_http_headers", "0", Wanted),
    ("empty_result_for_aggregation_by_empty_set", "0", Wanted),
    ("aggregate_functions_null_for_empty", "0", Wanted),
    ("output_format_json_quote_64bit_integers", "0", Wanted),
    ("output_format_json_escape_forward_slashes", "0", Wanted),
    ("allow_suspicious_low_cardinality_types", "1", Wanted),
    ("allow_suspicious_fixed_string_types", "1", Wanted),
    ("allow_suspicious_codecs", "1", Wanted),
    ("enable_time_time64_type", "1", Wanted),
    ("database_atomic_wait_for_drop_and_detach_synchronously", "0", Wanted),
    ("check_table_dependencies", "0", Wanted),
    ("show_table_uuid_in_table_create_query_if_not_nil", "0", Wanted),
    ("enable_positional_arguments", "1", Wanted),
    ("join_use_nulls", "0", Wanted),
    // Counts on a replica must see what was just written through another.
    ("select_sequential_consistency", "1", Wanted),
    ("fallback_to_stale_replicas_for_distributed_queries", "0", Wanted),
    // Reads of a Distributed table then go to the replicas that its inserts went to.
    ("load_balancing", "in_order", Wanted),
    // A query may compare two working tables that are spread over the shards.
    ("distributed_product_mode", "global", Wanted),
    // Nothing waits for a replica that is down.
    ("distributed_ddl_output_mode", "throw_only_active", Wanted),
    ("alter_sync", "1", Wanted),
    // A run's claim is read back from the text of its running statement.
    ("log_queries_cut_to_length", "0", Wanted),
];

/// `system.settings` shows these as 0 whatever the profile says, so they go with every request.
pub const ALWAYS_LIFTED: [&str; 2] = ["limit", "offset"];

/// The limits that can spoil the very question by which we learn the settings.
pub const LIFTED_TO_GREET: [&str; 6] = [
    "use_query_cache",
    "max_execution_time",
    "max_rows_to_read",
    "max_bytes_to_read",
    "max_result_rows",
    "max_result_bytes",
];

/// Settings that only make a load quicker, or smaller in memory. They are sent where the profile puts no bounds on them.
pub const TUNED: [&str; 3] =
    ["min_insert_block_size_rows", "min_insert_block_size_bytes", "external_storage_max_read_bytes"];

pub struct Pins {
    /// Every pinned setting that this server has and lets us hold.
    pub held: Vec<(&'static str, String)>,
    /// Those of them that differ from the user's profile, and so go with each request.
    pub sent: Vec<(&'static str, String)>,
    /// Settings that are locked at a harmful value, with that value.
    pub locked: Vec<(&'static str, String, Need)>,
    pub read_only: bool,
    /// Whether all of [`TUNED`] may be set freely.
    pub tunable: bool,
}

impl Pins {
    /// `current` holds rows of `system.settings`: name, value, readonly, max, min.
    pub fn choose(current: &[Row]) -> Self {
        let find = |name: &str| current.iter().find(|row| row.get(0) == Some(name));
        let level = find("readonly").and_then(|row| row.optional::<u8>(1)).unwrap_or(0);
        let is_free = |row: &Row| row.get(2) == Some("0") && row.get(3).is_none() && row.get(4).is_none();
        let tunable = TUNED.iter().all(|name| find(name).is_some_and(is_free));
        let mut pins = Self { held: vec![], sent: vec![], locked: vec![], read_only: level > 0, tunable };
        for &(name, wanted, need) in PINNED {
            let Some(row) = find(name) else { continue };
            // Zero means "no limit", which a constraint with a maximum does not allow.
            let ceiling = row.get(3).filter(|max| need == Wanted && exceeds(wanted, max));
            let value = ceiling.unwrap_or(wanted).to_owned();
            if row.text(1) != value {
                if level == 1 || row.get(2) == Some("1") {
                    pins.locked.push((name, row.text(1), need));
                    continue;
                }
                pins.sent.push((name, value.clone()));
            }
            pins.held.push((name, value));
        }
        pins
    }
}

fn exceeds(wanted: &str, max: &str) -> bool {
    wanted == "0" || wanted.parse::<f64>().ok() > max.parse().ok()
}
