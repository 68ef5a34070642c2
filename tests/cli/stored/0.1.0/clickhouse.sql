CREATE TABLE released._clickferry_ledger
(
    `at` DateTime64(6, 'UTC') DEFAULT now64(6),
    `run` String,
    `command` LowCardinality(String),
    `who` String,
    `result` LowCardinality(String),
    `target_database` String,
    `target_table` String,
    `tenant` Nullable(String),
    `tenant_column` String,
    `scope` String,
    `source_server` String,
    `source_database` String,
    `source_table` String,
    `route` LowCardinality(String),
    `step` Nullable(String),
    `rows` UInt64,
    `replaced` UInt64,
    `inherited` UInt64,
    `seconds` Float64,
    `replica_lag` Nullable(UInt64),
    `error` String,
    `position` String
)
ENGINE = MergeTree
ORDER BY (target_database, target_table, at)
SETTINGS index_granularity = 8192
COMMENT 'What clickferry copied, and when';
INSERT INTO released._clickferry_ledger VALUES
('2027-01-02 17:24:39.850207','edc79011ea','copy','cron@jobs (pid 7670)','publishing','released','plans',NULL,'','1','primary:3306','released','plans','server','rename',2,0,0,0,NULL,'',''),
('2027-01-02 17:24:39.861011','edc79011ea','copy','cron@jobs (pid 7670)','ok','released','plans',NULL,'','1','primary:3306','released','plans','server','rename',2,0,0,0.04713441,NULL,'',''),
('2027-01-02 17:24:39.995312','53e47b2d68','sync','cron@jobs (pid 7716)','publishing','released','sales',NULL,'','1','primary:3306','released','orders','server','rename',2,0,0,0,NULL,'',''),
('2027-01-02 17:24:40.006510','53e47b2d68','sync','cron@jobs (pid 7716)','ok','released','sales',NULL,'','1','primary:3306','released','orders','server','rename',2,0,0,0.051460571,NULL,'',''),
('2027-01-02 17:24:40.018339','53e47b2d68','sync','cron@jobs (pid 7716)','ok','released','sales',NULL,'','1','primary:3306','released','orders','server',NULL,2,0,0,0.064353669,NULL,'','{"mark":{"kind":"version-1","column":"updated_at","top":"1793577600000000","since":1798910679952,"passed":false},"server":"9184e6b2689f","plan":"22785819dedf","target_uuid":"9f1de6dc-647d-4ed9-8af1-d71a26208e2d"}'),
('2027-01-02 17:24:40.192647','c02935c9be','sync','cron@jobs (pid 7751)','publishing','released','contacts','42','org_id','`org_id` = toInt32(\'42\')','primary:3306','released','contacts','server','delete-attach',2,0,0,0,NULL,'',''),
('2027-01-02 17:24:40.223354','c02935c9be','sync','cron@jobs (pid 7751)','ok','released','contacts','42','org_id','`org_id` = toInt32(\'42\')','primary:3306','released','contacts','server','delete-attach',2,0,0,0.082499112,NULL,'',''),
('2027-01-02 17:24:40.234886','c02935c9be','sync','cron@jobs (pid 7751)','ok','released','contacts','42','org_id','`org_id` = toInt32(\'42\')','primary:3306','released','contacts','server',NULL,2,0,0,0.096482195,NULL,'','{"mark":{"kind":"binlog-1","file":"binlog.000001","offset":2172,"file_begun":1798910679},"server":"9184e6b2689f","plan":"89af6a989ac1","target_uuid":"173507c4-2b0f-448d-9ebc-f8a26364cec3"}'),
('2027-01-02 17:24:40.388079','2914422666','sync','cron@jobs (pid 7789)','ok','released','contacts','42','org_id','`org_id` = toInt32(\'42\')','primary:3306','released','contacts','server',NULL,2,2,0,0.001861343,NULL,'','{"mark":{"kind":"binlog-1","file":"binlog.000001","offset":2172,"file_begun":1798910679},"server":"9184e6b2689f","plan":"89af6a989ac1","target_uuid":"173507c4-2b0f-448d-9ebc-f8a26364cec3"}'),
('2027-01-02 17:24:40.522469','7a71cbcb77','copy','cron@jobs (pid 7821)','failed','released','contacts','7','org_id','`org_id` = toInt32(\'7\')','primary:3306','released','contacts','server','delete-attach',0,0,0,0.034457209,NULL,'contacts.visits: 300 (id = 1) does not fit UInt8','');
CREATE TABLE released.contacts
(
    `id` Int32,
    `org_id` Int32,
    `email` String,
    `visits` UInt8
)
ENGINE = MergeTree
ORDER BY (org_id, id)
SETTINGS index_granularity = 8192;
INSERT INTO released.contacts VALUES
(2,42,'e8f39b3e1382367d6d41ab34dc270d4e7533f978c9e9a775dfe2185b2f96b96c',0),
(3,42,'50b313b4b64bd2a2ab9305ad1965147e85239555815da6857bf532010c74b0d6',3);
CREATE TABLE released.plans
(
    `id` Int32,
    `name` String
)
ENGINE = MergeTree
ORDER BY (id)
SETTINGS index_granularity = 8192;
INSERT INTO released.plans VALUES
(1,'free'),
(2,'team');
CREATE TABLE released.sales
(
    `id` Int32,
    `total` Decimal(8, 2),
    `updated_at` DateTime64(0, 'UTC')
)
ENGINE = MergeTree
ORDER BY (id)
SETTINGS index_granularity = 8192;
INSERT INTO released.sales VALUES
(1,9.5,'2026-11-01 00:00:00'),
(2,20,'2026-11-02 00:00:00');
