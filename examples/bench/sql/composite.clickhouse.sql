CREATE OR REPLACE TABLE {table} (
  shelf  Int16,
  id     String,
  weight Nullable(Float32),
  day    Date32,
  body   Nullable(String)
) ENGINE = MergeTree ORDER BY (shelf, id)
