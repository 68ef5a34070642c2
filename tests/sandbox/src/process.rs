//! A temporary folder and one child process, neither of which outlives this process.

use std::fs;
use std::io::{PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Remembers the last pid on its input, and cleans up when the input closes. The kernel closes it
/// however we end, which destructors (statics, SIGKILL) and PR_SET_PDEATHSIG (tied to the spawning
/// thread) do not cover. A dying server can still create files, hence the retries.
const WATCHDOG: &str = r#"
while read -r line; do pid=$line; done
[ -n "$pid" ] && kill -9 "-$pid" && sleep 0.2
for attempt in 1 2 3 4 5; do rm -rf "$1" && break; sleep 1; done
"#;

/// The child reports its own pid, so there is no moment at which it runs unknown to the watchdog.
const LAUNCHER: &str = r#"echo $$; exec "$@" >>log 2>&1"#;

const START_TIMEOUT: Duration = Duration::from_secs(180);

pub(crate) struct Process {
    folder: PathBuf,
    child: Mutex<Option<Child>>,
    watchdog: Child,
    to_watchdog: Option<PipeWriter>,
}

impl Process {
    pub(crate) fn new() -> Self {
        let folder = tempfile::Builder::new()
            .prefix("clickferry-")
            .tempdir()
            .expect("cannot create a temporary folder")
            .keep();
        let (input, to_watchdog) = std::io::pipe().expect("cannot create a pipe");
        let watchdog = Command::new("sh")
            .args(["-c", WATCHDOG, "clickferry-watchdog"])
            .arg(&folder)
            .stdin(input)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Ctrl-C and test runners signal our whole group, and the watchdog must survive that.
            .process_group(0)
            .spawn()
            .expect("cannot start sh");
        Self { folder, child: Mutex::new(None), watchdog, to_watchdog: Some(to_watchdog) }
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Starts the command's program in the folder, with an input that stays open.
    pub(crate) fn spawn(&self, command: &Command) {
        self.kill();
        let child = Command::new("sh")
            .args(["-c", LAUNCHER, "sh"])
            .arg(command.get_program())
            .args(command.get_args())
            .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .current_dir(&self.folder)
            .stdin(Stdio::piped())
            .stdout(self.pipe().try_clone().expect("cannot copy a pipe"))
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("cannot start sh");
        *self.child() = Some(child);
    }

    /// Runs the command to its end and returns what it printed.
    pub(crate) fn run(&self, command: &Command) -> String {
        self.spawn(command);
        let status = self.child().as_mut().map(Child::wait);
        self.forget();
        let succeeded = matches!(status, Some(Ok(status)) if status.success());
        assert!(succeeded, "{command:?} failed:\n{}", self.log());
        self.log()
    }

    pub(crate) fn wait_until_ready(&self, server: &str, ready: impl Fn() -> bool) {
        let started = Instant::now();
        while !ready() {
            let exit = self.child().as_mut().and_then(|child| child.try_wait().ok()?);
            if let Some(status) = exit {
                self.forget();
                panic!("{server} stopped while starting ({status}):\n{}", self.log());
            }
            assert!(
                started.elapsed() < START_TIMEOUT,
                "{server} did not answer within {START_TIMEOUT:?}:\n{}",
                self.log()
            );
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child().as_ref().expect("the server is not running").id()
    }

    pub(crate) fn kill(&self) {
        self.end_with(libc::SIGKILL);
    }

    pub(crate) fn terminate(&self) {
        self.end_with(libc::SIGTERM);
    }

    pub(crate) fn freeze(&self, is_frozen: bool) {
        // SAFETY: the child is not reaped yet, so the group with its id is still its own.
        unsafe {
            libc::killpg(self.pid() as libc::pid_t, if is_frozen { libc::SIGSTOP } else { libc::SIGCONT })
        };
    }

    pub(crate) fn log(&self) -> String {
        let log = fs::read(self.folder.join("log")).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }

    fn end_with(&self, signal: libc::c_int) {
        if let Some(child) = self.child().as_mut() {
            // SAFETY: the child is not reaped yet, so the group with its id is still its own.
            unsafe { libc::killpg(child.id() as libc::pid_t, signal) };
            let _ = child.wait();
        }
        self.forget();
    }

    /// A reaped child's pid can be reused, so nobody may signal it any more.
    fn forget(&self) {
        *self.child() = None;
        let _ = writeln!(self.pipe());
    }

    fn child(&self) -> MutexGuard<'_, Option<Child>> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pipe(&self) -> &PipeWriter {
        self.to_watchdog.as_ref().expect("open until drop")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A server that has crashed shows to a test only as a connection that fails.
        let ended = self.child().as_mut().and_then(|child| child.try_wait().ok()?);
        if let Some(status) = ended {
            self.forget();
            eprintln!("a server had ended by itself ({status}):\n{}", self.log());
        }
        self.kill();
        self.to_watchdog = None;
        let _ = self.watchdog.wait();
    }
}

/// Runs a command to its end in a folder of its own, and returns what it printed.
pub(crate) fn run(command: &Command) -> String {
    Process::new().run(command)
}

/// Copies a folder to a path that does not exist yet.
pub(crate) fn copy_folder(from: &Path, to: &Path) {
    run(Command::new("cp").arg("-R").args([from, to]));
}

pub(crate) fn write(path: &Path, content: &str) {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, content))
        .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
}
