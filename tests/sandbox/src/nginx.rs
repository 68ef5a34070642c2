//! nginx, as a load balancer or a proxy before ClickHouse's HTTP port.

use std::net::TcpStream;
use std::process::Command;

use crate::cache::debian_packages;
use crate::port::Port;
use crate::process::{Process, write};

pub struct Nginx {
    _process: Process,
    port: Port,
}

impl Nginx {
    /// Sends each request to the next of these loopback ports, and gives up on one that is silent for `idle_seconds`.
    pub fn start(targets: &[u16], idle_seconds: u64) -> Self {
        let (process, port) = (Process::new(), Port::reserve());
        let servers: String =
            targets.iter().map(|port| format!("server 127.0.0.1:{port} max_fails=0;")).collect();
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"));
        let config = format!(
            "daemon off; master_process off; pid pid; events {{}}
             http {{ access_log off; {} upstream targets {{ {servers} }}
               server {{ listen 127.0.0.1:{}; client_max_body_size 0; large_client_header_buffers 4 1m;
                 location / {{ proxy_pass http://targets; proxy_http_version 1.1; proxy_request_buffering off;
                   proxy_next_upstream off; proxy_read_timeout {idle_seconds}s; }} }} }}",
            folders.concat(),
            port.number
        );
        write(&process.folder().join("nginx.conf"), &config);
        let nginx = debian_packages("nginx", "nginx").join("usr/sbin/nginx");
        process.spawn(
            Command::new(nginx).args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(process.folder()),
        );
        process.wait_until_ready("nginx", || TcpStream::connect(("127.0.0.1", port.number)).is_ok());
        Self { _process: process, port }
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }
}
