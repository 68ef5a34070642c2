//! ZooKeeper, through which ClickHouse's replicas agree.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use crate::cache::{conda_environment, debian_packages, on_path};
use crate::port::Port;
use crate::process::{Process, write};

/// How long a silent server keeps its session.
pub(crate) const SESSION_MILLIS: u64 = 6000;

/// The server, and the libraries without which it does not start.
const PACKAGES: &str =
    "libzookeeper-java libslf4j-java libdropwizard-metrics-java libsnappy-java libcommons-io-java";
const JARS: [&str; 6] =
    ["zookeeper", "zookeeper-jute", "slf4j-api", "metrics-core", "snappy-java", "commons-io"];

pub struct ZooKeeper {
    process: Process,
    port: Port,
}

impl ZooKeeper {
    /// Runs Debian's build, on the `java` from PATH or else on conda-forge's.
    pub(crate) fn start() -> Self {
        let java =
            on_path(&["java"]).unwrap_or_else(|| conda_environment("java", &["openjdk"]).join("bin/java"));
        let folder = debian_packages("zookeeper", PACKAGES).join("usr/share/java");
        let jars = JARS.map(|jar| format!("{}/{jar}.jar", folder.display()));
        let (process, port) = (Process::new(), Port::reserve());
        let config = format!(
            "dataDir=data\nclientPort={}\nclientPortAddress=127.0.0.1\ntickTime=500\nmaxSessionTimeout={SESSION_MILLIS}\n\
             admin.enableServer=false\nforceSync=no\nmaxClientCnxns=0\npreAllocSize=1024\n",
            port.number
        );
        write(&process.folder().join("zoo.cfg"), &config);
        process.spawn(
            Command::new(java)
                .args([
                    "-Xmx300m",
                    "-XX:TieredStopAtLevel=1",
                    "-XX:+UseSerialGC",
                    "-XX:-UsePerfData",
                    "-cp",
                    &jars.join(":"),
                ])
                .args(["org.apache.zookeeper.server.ZooKeeperServerMain", "./zoo.cfg"]),
        );
        // Its port opens before it serves.
        let report = || {
            let mut stream = TcpStream::connect(("127.0.0.1", port.number))?;
            stream.set_read_timeout(Some(Duration::from_millis(200)))?;
            stream.write_all(b"srvr").and_then(|()| std::io::read_to_string(stream))
        };
        process.wait_until_ready("ZooKeeper", || report().is_ok_and(|report| report.contains("standalone")));
        Self { process, port }
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.number
    }

    /// Stops the process where it is, or lets it go on.
    pub fn freeze(&self, is_frozen: bool) {
        self.process.freeze(is_frozen);
    }
}
