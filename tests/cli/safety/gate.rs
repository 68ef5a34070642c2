//! A TCP proxy that stops one chosen statement, so that a fault hits an exact moment of a run.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

use crate::support::{Running, wait_until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// The server has not seen the statement.
    Before,
    /// The server has answered, and the client has not heard.
    After,
}

pub struct Gate {
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    trap: Option<Trap>,
    /// The connection whose next answer is to be held.
    awaited: Option<Arc<Link>>,
    held: Option<Arc<Link>>,
    /// How many more deletes are to be made void.
    deletes_to_void: usize,
    /// A text in requests, and one of the same length to take its place.
    rewritten: Option<[&'static str; 2]>,
    sent: Vec<String>,
    closed: bool,
}

struct Trap {
    moment: Moment,
    text: String,
    skip: usize,
}

struct Link {
    client: TcpStream,
    server: TcpStream,
}

impl Gate {
    /// Forwards a new port to the given loopback port.
    pub fn start(target: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let gate = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = Arc::clone(&gate.shared);
        thread::spawn(move || {
            let clients = listener.incoming().flatten();
            for client in clients.take_while(|_| !shared.state().closed) {
                let shared = Arc::clone(&shared);
                thread::spawn(move || shared.serve(client, target));
            }
        });
        gate
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Will stop the next statement that holds the text.
    pub fn stop(&self, moment: Moment, text: &str) {
        self.stop_later(moment, text, 0);
    }

    /// Lets `skip` such statements pass first.
    pub fn stop_later(&self, moment: Moment, text: &str, skip: usize) {
        let text = text.into();
        self.shared.state().trap = Some(Trap { moment, text, skip });
    }

    /// Makes the next deletes of the lowest tenant match no row. The server then reports them as done with every
    /// row in place, as it does a delete that another mutation has overtaken.
    pub fn void_deletes(&self, count: usize) {
        self.shared.state().deletes_to_void = count;
    }

    pub fn rewrite(&self, text: &'static str, into: &'static str) {
        self.shared.state().rewritten = Some([text, into]);
    }

    pub fn deletes_to_void(&self) -> usize {
        self.shared.state().deletes_to_void
    }

    /// Waits for the statement. False if the run ended without it.
    pub fn catches(&self, run: &mut Running) -> bool {
        let holding = || self.shared.state().held.is_some();
        wait_until("the gate stops the run", || holding() || run.has_ended());
        // A lock is answered only after its run has ended. That answer must not pass for a catch of the next run.
        let mut state = self.shared.state();
        (state.trap, state.awaited) = (None, None);
        state.held.is_some()
    }

    /// The run, stopped at the statement.
    #[track_caller]
    pub fn caught(&self, mut run: Running) -> Running {
        assert!(self.catches(&mut run), "never stopped\n{}", run.wait());
        run
    }

    pub fn release(&self) {
        self.shared.state().held = None;
        self.shared.released.notify_all();
    }

    /// Releases the held statement, and will stop the next that holds the text.
    pub fn release_until(&self, moment: Moment, text: &str) {
        self.stop(moment, text);
        self.release();
    }

    /// Releases a statement whose sender has gone, and waits until the server is done with it.
    pub fn deliver(&self) {
        let link = self.shared.state().held.as_ref().map(Arc::downgrade);
        self.release();
        wait_until("the server has answered", || link.iter().all(|link| link.strong_count() == 0));
    }

    /// Closes the held connection instead.
    pub fn cut(&self) {
        if let Some(link) = &self.shared.state().held {
            link.close();
        }
        self.release();
    }

    /// How many statements with the text have arrived.
    pub fn count(&self, text: &str) -> usize {
        let sent = &self.shared.state().sent;
        sent.iter().filter(|chunk| chunk.contains(text)).count()
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.cut();
        self.shared.state().closed = true;
        // Only a connection wakes a thread that is blocked in accept.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn serve(&self, client: TcpStream, target: u16) -> io::Result<()> {
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, target))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Link { client, server });
        thread::scope(|scope| {
            scope.spawn(|| {
                forward(&link.server, &link.client, |_| {
                    let mut state = self.state();
                    if state.awaited.take_if(|awaited| Arc::ptr_eq(awaited, &link)).is_some() {
                        self.hold(state, &link);
                    }
                });
            });
            forward(&link.client, &link.server, |chunk| match self.trip(chunk) {
                Some(Moment::Before) => self.hold(self.state(), &link),
                Some(Moment::After) => self.state().awaited = Some(Arc::clone(&link)),
                None => {}
            });
        });
        Ok(())
    }

    fn trip(&self, chunk: &mut [u8]) -> Option<Moment> {
        self.void_delete(chunk);
        if let Some([text, into]) = self.state().rewritten
            && let Some(start) = chunk.windows(text.len()).position(|window| window == text.as_bytes())
        {
            chunk[start..start + text.len()].copy_from_slice(into.as_bytes());
        }
        // A statement with data travels in the URL.
        let text = percent_encoding::percent_decode(chunk).decode_utf8_lossy();
        let text = text.replace('+', " ");
        let mut state = self.state();
        let matches = (state.trap.as_ref()).is_some_and(|trap| text.contains(&trap.text));
        state.sent.push(text);
        let trap = state.trap.as_mut().filter(|_| matches)?;
        if trap.skip > 0 {
            trap.skip -= 1;
            return None;
        }
        state.trap.take().map(|trap| trap.moment)
    }

    fn void_delete(&self, chunk: &mut [u8]) {
        const TENANT: &[u8] = b" `org_id` =";
        let find = |text: &[u8]| chunk.windows(text.len()).position(|window| window == text);
        let mut state = self.state();
        if let Some(start) = find(b"DELETE ")
            .or(find(b"UPDATE _row_exists"))
            .and(find(TENANT))
            .filter(|_| state.deletes_to_void > 0)
        {
            state.deletes_to_void -= 1;
            chunk[start + TENANT.len() - 1] = b'<';
        }
    }

    fn hold(&self, mut state: MutexGuard<'_, State>, link: &Arc<Link>) {
        state.held = Some(Arc::clone(link));
        let is_held = |state: &mut State| (state.held.iter()).any(|held| Arc::ptr_eq(held, link));
        drop(self.released.wait_while(state, is_held));
    }
}

impl Link {
    fn close(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}

fn forward(mut from: &TcpStream, mut to: &TcpStream, inspect: impl Fn(&mut [u8])) {
    let mut buffer = vec![0; 64 * 1024];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        inspect(&mut buffer[..length]);
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}
