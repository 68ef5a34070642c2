//! A port-forward that is started, awaited, restarted and stopped for the operator.
//!
//! Runs with the same tunnel command share it. Whichever holds its lock file keeps it up, and
//! another takes over when that one ends. Anything else on the port could be another server.

mod group;

use std::fs::{self, File, TryLockError};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use self::group::Group;
use crate::plan::work_tables::fingerprint;
use crate::problem::{is_lost, problem};
use crate::source::mysql::direct::Direct;
use crate::source::mysql::endpoint::MysqlEndpoint;
use crate::target::http::{self, ClickhouseEndpoint, RUNTIME};
use crate::{cancel, console};

/// How long the tunnel of a run that was just killed may still hold the port.
const LINGERING: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// The server at the far end.
#[derive(Clone, Copy)]
pub enum Server<'a> {
    Mysql(&'a MysqlEndpoint),
    Clickhouse(&'a ClickhouseEndpoint),
}

impl Server<'_> {
    fn name(self) -> &'static str {
        match self {
            Self::Mysql(_) => "MySQL",
            Self::Clickhouse(_) => "ClickHouse",
        }
    }

    fn address(self) -> String {
        match self {
            Self::Mysql(endpoint) => endpoint.address(),
            Self::Clickhouse(ClickhouseEndpoint { url, .. }) => {
                format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0))
            }
        }
    }

    fn port_is_open(self) -> bool {
        let mut sockets = self.address().to_socket_addrs().into_iter().flatten();
        sockets.any(|socket| TcpStream::connect_timeout(&socket, Duration::from_secs(1)).is_ok())
    }

    /// A forward accepts before it works, so only the server's own word counts, a refusal too.
    fn answers(self) -> bool {
        let asked = match self {
            Self::Mysql(endpoint) => Direct::new(endpoint, None).run(|_| Ok(())),
            Self::Clickhouse(endpoint) => http::client(endpoint).and_then(|client| {
                let ask = async {
                    tokio::time::timeout(LONGEST_PAUSE, client.query_raw("SELECT 1").execute()).await
                };
                RUNTIME
                    .block_on(ask)
                    .unwrap_or(Err(clickhouse::error::Error::TimedOut))
                    .map_err(http::classify)
            }),
        };
        asked.err().is_none_or(|error| !is_lost(&error))
    }
}

/// Dropping it stops the tunnel.
pub struct Tunnel(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Tunnel {
    /// Returns once the server answers through it.
    pub fn open(command: &[String], server: Server, timeout: Duration) -> Result<Self> {
        let mut keeper =
            Keeper { group: None, lock: lock_file(command), command: command.into(), server: server.name() };
        keeper.bring_up(server, timeout)?;
        let (stop, stopped) = mpsc::channel();
        Ok(Self(Some((stop, thread::spawn(move || keeper.keep(&stopped))))))
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        if let Some((stop, keeper)) = self.0.take() {
            drop(stop);
            keeper.join().ok();
        }
    }
}

/// `None` where there is no home to keep it in: the tunnel is then not shared.
fn lock_file(command: &[String]) -> Option<File> {
    let folder = std::env::home_dir()?.join(".cache/clickferry");
    fs::create_dir_all(&folder).ok()?;
    File::create(folder.join(format!("tunnel-{}.lock", fingerprint(&command.join("\0"))))).ok()
}

struct Keeper {
    /// Dropped before the lock, so that the next holder finds the port free.
    group: Option<Group>,
    lock: Option<File>,
    command: Vec<String>,
    server: &'static str,
}

impl Keeper {
    fn is_ours_to_run(&self) -> bool {
        !matches!(self.lock.as_ref().map(File::try_lock), Some(Err(TryLockError::WouldBlock)))
    }

    fn bring_up(&mut self, server: Server, timeout: Duration) -> Result<()> {
        let (started, address) = (Instant::now(), server.address());
        let tunnel = format!("the tunnel to {} ({})", self.server, self.command[0]);
        loop {
            if self.group.is_none() && self.is_ours_to_run() {
                await_free_port(server)?;
                console::log(&format!("starting {tunnel}"));
                self.group =
                    Some(Group::start(&self.command).with_context(|| format!("cannot start {tunnel}"))?);
            }
            let answers = server.answers();
            cancel::check()?;
            let (failure, hint) = match self.group.as_mut().and_then(Group::ended) {
                Some(status) if status.success() => (
                    "ended at once".into(),
                    "the command must stay in the foreground: for ssh, use -N and no -f",
                ),
                Some(status) => (
                    format!("failed ({status})"),
                    "run that command by hand; it must work without a prompt, so log in or add the key first",
                ),
                None if answers => return Ok(()),
                None if started.elapsed() < timeout => {
                    cancel::sleep((started.elapsed() / 10).clamp(cancel::TICK, Duration::from_secs(1)))?;
                    continue;
                }
                None if server.port_is_open() => (
                    format!("opened {address}, but {} did not answer there within {timeout:?}", self.server),
                    "check the host and port at the tunnel's far end; tunnel_timeout in the config waits longer",
                ),
                None => (
                    format!("did not open {address} within {timeout:?}"),
                    "its local port must be the URL's; tunnel_timeout in the config waits longer",
                ),
            };
            let said = self.group.take().map(Group::last_words).unwrap_or_default();
            return Err(problem(format!("{tunnel} {failure}{said}"), hint));
        }
    }

    /// Goes on after Ctrl-C, since cancelling and clearing up need the tunnel.
    fn keep(mut self, stop: &Receiver<()>) {
        let goes_on = |pause| stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
        let (mut pause, mut started) = (FIRST_PAUSE, Instant::now());
        while goes_on(cancel::TICK) {
            if let Some(status) = self.group.as_mut().and_then(Group::ended) {
                let said = self.group.take().map(Group::last_words).unwrap_or_default();
                console::note(&format!(
                    "restarting the tunnel to {}, which ended ({status}){said}",
                    self.server
                ));
                pause = if started.elapsed() > 10 * LONGEST_PAUSE {
                    FIRST_PAUSE
                } else {
                    LONGEST_PAUSE.min(2 * pause)
                };
                if !goes_on(pause) {
                    return;
                }
            }
            if self.group.is_none() && self.is_ours_to_run() {
                (self.group, started) = (Group::start(&self.command).ok(), Instant::now());
            }
        }
    }
}

fn await_free_port(server: Server) -> Result<()> {
    let started = Instant::now();
    while server.port_is_open() {
        if started.elapsed() > LINGERING {
            return Err(problem(
                format!(
                    "{} is already in use, so the tunnel to {} cannot open it",
                    server.address(),
                    server.name()
                ),
                "stop what listens there, or choose another port in both the URL and the tunnel; \
                 if it is your own forward to the same server, pass --no-tunnel",
            ));
        }
        cancel::sleep(LINGERING / 6)?;
    }
    Ok(())
}
