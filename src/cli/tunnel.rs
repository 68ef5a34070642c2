//! The config's `tunnel` keys. A tunnel stays up until the command ends.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;

use super::args::{Global, duration};
use super::config::Config;
use super::endpoint::{CLICKHOUSE, Kind, MYSQL};
use crate::console;
use crate::problem::problem;
use crate::source::mysql::endpoint::MysqlEndpoint;
use crate::target::http::ClickhouseEndpoint;
use crate::tunnel::{Server, Tunnel};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

/// By server. A command that connects again, as each round of `sync` does, finds its tunnel here.
static OPEN: Mutex<BTreeMap<&str, Tunnel>> = Mutex::new(BTreeMap::new());

/// Stops every tunnel when dropped.
pub struct CloseAll;

impl Drop for CloseAll {
    fn drop(&mut self) {
        OPEN.lock().map(|mut open| open.clear()).ok();
    }
}

struct Section<'a> {
    kind: &'a Kind,
    url: &'a Option<String>,
    tunnel: &'a Option<Vec<String>>,
    timeout: &'a Option<String>,
}

pub fn to_mysql(global: &Global, config: &Config, endpoint: &MysqlEndpoint) -> Result<()> {
    let keys = &config.mysql;
    let section =
        Section { kind: &MYSQL, url: &keys.url, tunnel: &keys.tunnel, timeout: &keys.tunnel_timeout };
    section.open(global, global.mysql.as_deref(), Server::Mysql(endpoint))
}

pub fn to_clickhouse(global: &Global, config: &Config, endpoint: &ClickhouseEndpoint) -> Result<()> {
    let keys = &config.clickhouse;
    let section =
        Section { kind: &CLICKHOUSE, url: &keys.url, tunnel: &keys.tunnel, timeout: &keys.tunnel_timeout };
    section.open(global, global.clickhouse.as_deref(), Server::Clickhouse(endpoint))
}

impl Section<'_> {
    fn open(&self, global: &Global, given_url: Option<&str>, server: Server) -> Result<()> {
        let Some(command) = self.tunnel.as_ref().filter(|_| !global.no_tunnel) else { return Ok(()) };
        if OPEN.lock().unwrap().contains_key(self.kind.server) {
            return Ok(());
        }
        let name = self.kind.server.to_lowercase();
        if command.first().is_none_or(|program| program.is_empty()) {
            return Err(problem(
                format!("tunnel under [{name}] names no program"),
                r#"write it as ["ssh", "-N", "-L", "PORT:HOST:PORT", "BASTION"]"#,
            ));
        }
        let timeout = self.timeout.as_deref().map_or(Ok(DEFAULT_TIMEOUT), duration).map_err(|error| {
            problem(format!("tunnel_timeout under [{name}]: {error}"), r#"write it as "60s""#)
        })?;
        let port = |url: Option<&str>| Some(self.kind.parse(url?).ok()?.port);
        if port(given_url).zip(port(self.url.as_deref())).is_some_and(|(given, own)| given != own) {
            console::note(&format!(
                "the {} URL given is not the config's, so its tunnel is not started",
                self.kind.server
            ));
            return Ok(());
        }
        let tunnel = Tunnel::open(command, server, timeout)?;
        OPEN.lock().unwrap().insert(self.kind.server, tunnel);
        Ok(())
    }
}
