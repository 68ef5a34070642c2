//! Reaching MySQL: which server, as whom, how securely, and with which inherited settings.

mod certificates;
mod clusters;
mod disks;
mod hints;
mod inherited;
mod logins;
mod one_server;
mod private_network;
mod proxies;
mod retention;
mod urls;

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use clickferry_sandbox::{Mysql, Pair, Sandbox};

use crate::safety::orders::{COPY_TENANT, Orders, SHARED_PARTS, TENANT};
use crate::support::{Cli, Outcome};

fn orders_on(mysql: &Mysql) -> Orders {
    Orders::with_target(Pair::new(mysql, &Sandbox::shared().clickhouse), SHARED_PARTS)
}

/// The command line must bring a change of the tenant's rows to ClickHouse.
#[track_caller]
fn copies(orders: &Orders, cli: &Cli) {
    orders.change_source();
    orders.refreshes(TENANT, || {
        cli.run(COPY_TENANT).ok();
    });
}

/// The first statement that a refusal's hint sets between backticks.
#[track_caller]
fn hinted_statement(refusal: &Outcome) -> String {
    let hint = refusal.refused().stderr.split("hint:").nth(1).unwrap();
    hint.split('`').nth(1).unwrap_or_else(|| panic!("the hint names no statement\n{refusal}")).into()
}

/// One loopback port that hands each new connection to the next of some others.
struct Balancer {
    port: u16,
    targets: Arc<Mutex<Vec<u16>>>,
}

impl Balancer {
    fn start(targets: &[u16]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let balancer = Self {
            port: listener.local_addr().unwrap().port(),
            targets: Arc::new(Mutex::new(targets.into())),
        };
        let targets = Arc::clone(&balancer.targets);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut targets = targets.lock().unwrap();
                let Ok(server) = TcpStream::connect(("127.0.0.1", targets[0])) else { return };
                targets.rotate_left(1);
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
                }
            }
        });
        balancer
    }

    /// The next connection goes to the first of these.
    fn lead_to(&self, targets: &[u16]) {
        *self.targets.lock().unwrap() = targets.into();
    }
}
