//! Real MySQL and ClickHouse servers for tests, the demo and the benchmark.
//!
//! Servers are installed on first use, listen on loopback only, and vanish with their handles or
//! with the process, however it ends. This is test code: a failure is a panic that says what to do.
//!
//! ```no_run
//! let pair = clickferry_sandbox::Sandbox::shared().database();
//! pair.mysql("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
//! assert_eq!(pair.mysql_value("SELECT COUNT(*) FROM t"), "1");
//! ```
//!
//! | Variable | Meaning |
//! |---|---|
//! | `CLICKFERRY_SANDBOX_CACHE` | Where servers are installed; `~/.cache/clickferry-sandbox` by default |
//! | `CLICKFERRY_SANDBOX_MYSQL` | The default MySQL version, one of [`MYSQL_VERSIONS`] |
//! | `CLICKFERRY_SANDBOX_CLICKHOUSE` | The default ClickHouse version, one of [`CLICKHOUSE_VERSIONS`] |

mod binary;
mod cache;
mod clickhouse;
mod iceberg;
mod mysql;
mod nginx;
mod pair;
mod port;
mod process;
mod proxy;
mod s3;
mod ssh;
mod zones;
mod zookeeper;

pub use crate::binary::release_binary;
pub use crate::cache::{cache_folder, python_with};
pub use crate::clickhouse::{CLICKHOUSE_VERSIONS, ClickHouse, ClickHouseBuilder, Cluster};
pub use crate::iceberg::write_iceberg_table;
pub use crate::mysql::{
    MYSQL_VERSIONS, Mysql, MysqlBuilder, READER, READER_PASSWORD, Rows, galera_provider, mariadb_test_plugins,
};
pub use crate::nginx::Nginx;
pub use crate::pair::{Pair, Sandbox};
pub use crate::port::Port;
pub use crate::proxy::Proxy;
pub use crate::s3::{S3, S3_ACCESS_KEY, S3_SECRET};
pub use crate::ssh::Bastion;
pub use crate::zookeeper::ZooKeeper;
