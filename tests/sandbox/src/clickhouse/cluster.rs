//! ClickHouse servers that replicate. The embedded build does so by `hosts/replication.rs`.

use super::{ClickHouse, ClickHouseBuilder};
use crate::port::Port;
use crate::zookeeper::{SESSION_MILLIS, ZooKeeper};

/// Shards of two replicas each: nodes 0 and 1 are the first, 2 and 3 the second.
///
/// `remote_servers` has the cluster `one`, which is the first shard, and with two shards also `two`,
/// which is both. Each node has the macros `shard` and `replica`.
pub struct Cluster {
    pub nodes: Vec<ClickHouse>,
    pub keeper: ZooKeeper,
}

impl Cluster {
    pub fn start(shards: usize) -> Self {
        Self::start_with(&["one", "two"][..shards], |node| node)
    }

    /// With a shard for each of the `names`, which are those of the clusters.
    pub fn start_with(names: &[&str], configure: impl Fn(ClickHouseBuilder) -> ClickHouseBuilder) -> Self {
        let keeper = ZooKeeper::start();
        let node = |_| ClickHouseBuilder {
            version: None,
            fetch_port: Some(Port::reserve()),
            ..ClickHouse::builder()
        };
        let nodes: Vec<ClickHouseBuilder> = (0..2 * names.len()).map(node).collect();
        let shard = |replicas: &[ClickHouseBuilder]| {
            let replica = |node: &ClickHouseBuilder| {
                format!("<replica><host>127.0.0.1</host><port>{}</port></replica>", node.tcp_port())
            };
            let replicas: String = replicas.iter().map(replica).collect();
            format!("<shard><internal_replication>true</internal_replication>{replicas}</shard>")
        };
        let shards: Vec<String> = nodes.chunks(2).map(shard).collect();
        let cluster = |(name, size): (&str, usize)| format!("<{name}>{}</{name}>", shards[..size].concat());
        let clusters: String = names.iter().copied().zip(1..).map(cluster).collect();
        let join = |(at, node): (usize, ClickHouseBuilder)| {
            configure(node.config_xml(format!(
                "<zookeeper><node><host>127.0.0.1</host><port>{}</port></node>
                   <session_timeout_ms>{SESSION_MILLIS}</session_timeout_ms></zookeeper>
                 <distributed_ddl><path>/clickhouse/task_queue/ddl</path></distributed_ddl>
                 <macros><shard>s{}</shard><replica>r{at}</replica></macros>
                 <remote_servers>{clusters}</remote_servers>",
                keeper.port(),
                at / 2
            )))
        };
        let nodes = std::thread::scope(|scope| {
            let starting: Vec<_> =
                nodes.into_iter().enumerate().map(join).map(|node| scope.spawn(|| node.start())).collect();
            starting
                .into_iter()
                .map(|node| node.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        Self { nodes, keeper }
    }
}
