//! An initialised data folder, made once per installation, that every new server starts from.

use std::fs;
use std::path::PathBuf;

use super::install::Installation;
use super::{READER, READER_PASSWORD, client, listen};
use crate::cache::{fingerprint, once};
use crate::port::Port;
use crate::process::{Process, copy_folder};
use crate::zones;

pub(super) fn data_folder(installation: &Installation) -> PathBuf {
    let accounts = format!(
        "CREATE USER {READER} IDENTIFIED BY '{READER_PASSWORD}';
         GRANT SELECT, SHOW VIEW, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {READER}"
    );
    let setup = [&accounts, &*zones::MYSQL_TABLES];
    let name = format!("mysql-data-{}", fingerprint((&installation.banner, &setup)));
    once(&name, |template| {
        let (process, port) = (Process::new(), Port::reserve());
        let data = process.folder().join("data");
        process.run(&installation.initializer(&data));

        let mut server = installation.server(&data);
        // An empty binlog lets a replica, which has all this already, read it from the start.
        server.arg("--skip-log-bin");
        listen(&mut server, &process, &port);
        process.spawn(&server);
        process.wait_until_ready("MySQL", || client::connect(port.number, None).is_ok());
        for sql in setup {
            client::query(port.number, Some("mysql"), sql)
                .unwrap_or_else(|error| panic!("cannot set MySQL up: {error}"));
        }
        process.terminate();

        // It holds the server's UUID, and each copy must get its own.
        let _ = fs::remove_file(data.join("auto.cnf"));
        copy_folder(&data, template);
    })
}
