//! Finds or installs a MySQL or MariaDB server.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cache::{conda_environment, debian_packages, on_path};
use crate::process::run;

/// The versions that [`MysqlBuilder::version`](crate::MysqlBuilder::version) accepts.
pub const MYSQL_VERSIONS: [&str; 5] = ["5.7", "8.0", "8.4", "9", "mariadb"];

pub(super) struct Installation {
    server: PathBuf,
    /// What `--version` prints.
    pub(super) banner: String,
}

impl Installation {
    pub(super) fn find(version: Option<&str>) -> Self {
        let server = match version {
            None => on_path(&["mysqld", "mariadbd"]).unwrap_or_else(|| server_from_conda("8.4")),
            Some("5.7") => from_conda("5.7", "mysql=5.7"),
            Some(version @ ("8.0" | "8.4" | "9")) => server_from_conda(version),
            Some("mariadb") => on_path(&["mariadbd"]).unwrap_or_else(mariadb_from_apt),
            Some(other) => panic!("no MySQL version {other:?}; choose from {MYSQL_VERSIONS:?}"),
        };
        let mut installation =
            Self { server: server.canonicalize().unwrap_or(server), banner: String::new() };
        installation.banner = run(installation.command(&installation.server).arg("--version"));
        installation
    }

    pub(super) fn is_mariadb(&self) -> bool {
        self.banner.contains("MariaDB")
    }

    /// The server on a data folder, with the options that every use of it shares.
    pub(super) fn server(&self, data: &Path) -> Command {
        self.on_data(&self.server, data)
    }

    /// The command that fills a new data folder, leaving root without a password.
    pub(super) fn initializer(&self, data: &Path) -> Command {
        if self.is_mariadb() {
            let mut command = self.on_data(&self.prefix().join("bin/mariadb-install-db"), data);
            command.args(["--auth-root-authentication-method=normal", "--skip-test-db"]);
            command
        } else {
            let mut command = self.server(data);
            command.arg("--initialize-insecure");
            command
        }
    }

    fn on_data(&self, program: &Path, data: &Path) -> Command {
        let mut command = self.command(program);
        command
            .arg("--no-defaults")
            .arg(format!("--basedir={}", self.prefix().display()))
            .arg(format!("--datadir={}", data.display()))
            // The conda-forge builds default to utf8mb3.
            .arg("--character-set-server=utf8mb4")
            // Commits reach the kernel, which is enough to survive a killed process.
            .args(["--innodb-flush-log-at-trx-commit=2", "--sync-binlog=0"])
            .args(["--innodb-flush-method=nosync", "--innodb-doublewrite=0"])
            // Many servers at once would exhaust the kernel's asynchronous I/O slots.
            .arg("--innodb-use-native-aio=0")
            // Small logs make the data folder quick to copy.
            .args(["--loose-innodb-redo-log-capacity=32M", "--loose-innodb-log-file-size=16M"]);
        // SAFETY: geteuid has no preconditions.
        if unsafe { libc::geteuid() } == 0 {
            command.arg("--user=root");
        }
        command
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        let unpacked = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        let libraries = self.prefix().join(unpacked);
        if self.prefix() != Path::new("/usr") && libraries.is_dir() {
            command.env("LD_LIBRARY_PATH", libraries);
        }
        command
    }

    fn prefix(&self) -> &Path {
        self.server.ancestors().nth(2).expect("PREFIX/bin/mysqld")
    }
}

fn server_from_conda(version: &str) -> PathBuf {
    from_conda(version, &format!("mysql-server={version}"))
}

fn from_conda(version: &str, package: &str) -> PathBuf {
    conda_environment(&format!("mysql-{version}"), &[package]).join("bin/mysqld")
}

/// conda-forge has no MariaDB server.
fn mariadb_from_apt() -> PathBuf {
    let packages = "mariadb-server-core mariadb-server mariadb-client-core mariadb-client liburing2 libnuma1";
    debian_packages("mariadb", packages).join("usr/sbin/mariadbd")
}

/// A `--plugin-dir` for MariaDB with its test plugins, one of which takes a password in clear.
pub fn mariadb_test_plugins() -> PathBuf {
    debian_packages("mariadb-test", "mariadb-test").join("usr/lib/mysql/plugin")
}

/// The library for MariaDB's `--wsrep-provider`.
pub fn galera_provider() -> PathBuf {
    debian_packages("galera", "galera-4").join("usr/lib/galera/libgalera_smm.so")
}
