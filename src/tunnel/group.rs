//! A command and all that it starts, none of which outlives us.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::secret::scrub;

/// Leaves a watcher in the group, which ends the group when our end of its input closes. The
/// kernel closes it however we end, kill -9 included. While the watcher lives, the group's id
/// cannot pass to anyone else.
const LAUNCHER: &str = r#"exec 3<&0
(trap '' TERM; cat <&3; kill -TERM 0; sleep 2; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-"#;

/// How long the group has to close its sessions after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);
const LINES_KEPT: usize = 4;

pub struct Group {
    child: Child,
    said: Arc<Mutex<VecDeque<String>>>,
    /// Ends when every process of the command has closed its output, and so has ended.
    listener: JoinHandle<()>,
}

impl Group {
    pub fn start(command: &[String]) -> io::Result<Self> {
        let (output, writer) = io::pipe()?;
        let mut launcher = Command::new("/bin/sh");
        launcher.args(["-c", LAUNCHER, "tunnel"]).args(command);
        launcher.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        // Without our terminal, Ctrl-C does not reach it, and a prompt fails instead of hanging.
        // SAFETY: setsid may be called between fork and exec.
        unsafe {
            launcher.pre_exec(|| if libc::setsid() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) })
        };
        let child = launcher.spawn()?;
        let said = Arc::new(Mutex::new(VecDeque::new()));
        let kept = said.clone();
        let listener = thread::spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                let line: String = scrub(String::from_utf8_lossy(&line).trim()).chars().take(300).collect();
                let mut kept = kept.lock().unwrap();
                kept.extend(Some(line).filter(|line| !line.is_empty()));
                if kept.len() > LINES_KEPT {
                    kept.pop_front();
                }
            }
        });
        Ok(Self { child, said, listener })
    }

    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Stops the group, and gives its last lines as the end of a sentence.
    pub fn last_words(self) -> String {
        let said = self.said.clone();
        drop(self);
        let lines = Vec::from(said.lock().unwrap().clone());
        if lines.is_empty() { String::new() } else { format!("; it said: {}", lines.join(" / ")) }
    }

    fn signal(&self, signal: libc::c_int) {
        // SAFETY: a plain system call, and the group is ours.
        unsafe { libc::killpg(self.child.id() as libc::pid_t, signal) };
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(libc::SIGTERM);
        let asked = Instant::now();
        while !(self.listener.is_finished() && self.ended().is_some()) && asked.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(5));
        }
        self.signal(libc::SIGKILL);
        self.child.wait().ok();
    }
}
