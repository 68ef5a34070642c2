//! TLS to both servers, with a certificate authority of our own.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use clickferry_sandbox::{Mysql, MysqlBuilder, Pair, Sandbox};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::orders::{COPY_TENANT, Orders, SHARED_PARTS, TENANT};
use crate::support::{CLICKHOUSE_URL, Cli, MYSQL_URL, ROUTES};

/// A new authority, and a certificate from it for one name.
pub struct Identity {
    pub authority: String,
    certificate: rcgen::Certificate,
    key: KeyPair,
}

impl Identity {
    pub fn new(name: &str) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "clickferry tests");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let server = CertificateParams::new([name.to_owned()]).unwrap();
        Self { authority: authority.pem(), certificate: server.signed_by(&key, &authority).unwrap(), key }
    }

    /// Has MySQL present this certificate, from files in the folder of `cli`.
    pub fn served_by(&self, mysql: MysqlBuilder, cli: &Cli) -> MysqlBuilder {
        let files = [
            ("ca", self.authority.clone()),
            ("cert", self.certificate.pem()),
            ("key", self.key.serialize_pem()),
        ];
        files.into_iter().fold(mysql, |mysql, (name, text)| {
            let path = cli.path(&format!("{name}.pem"));
            std::fs::write(&path, text).unwrap();
            mysql.arg(format!("--ssl-{name}={}", path.display()))
        })
    }

    /// Serves TLS on a new port, in front of a plain one.
    pub fn front(&self, target: u16) -> u16 {
        let key = self.key.serialize_der().try_into().unwrap();
        #[allow(deprecated, reason = "the provider that the product uses")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![self.certificate.der().clone()], key);
        let config = Arc::new(config.unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let session = ServerConnection::new(Arc::clone(&config)).unwrap();
                std::thread::spawn(move || relay(StreamOwned::new(session, client), target));
            }
        });
        port
    }
}

/// A TLS session cannot be split between two threads, so one thread polls both directions.
fn relay(mut client: StreamOwned<ServerConnection, TcpStream>, target: u16) -> io::Result<()> {
    fn pass(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
        match io::copy(from, to) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            _ => Err(ErrorKind::ConnectionAborted.into()),
        }
    }
    let mut server = TcpStream::connect(("127.0.0.1", target))?;
    for socket in [&client.sock, &server] {
        socket.set_read_timeout(Some(Duration::from_millis(2)))?;
    }
    loop {
        pass(&mut client, &mut server)?;
        pass(&mut server, &mut client)?;
    }
}

#[test]
fn clickhouse_is_verified_against_the_given_authority() {
    let orders = Orders::new();
    let (ours, misnamed) = (Identity::new("127.0.0.1"), Identity::new("elsewhere.invalid"));
    let through = |identity: &Identity, route| {
        let port = identity.front(orders.clickhouse_server().port());
        (orders.cli(route))
            .env(CLICKHOUSE_URL, orders.clickhouse_url_at(port).replace("http:", "https:"))
            .file("ours.pem", &ours.authority)
            .file("misnamed.pem", &misnamed.authority)
    };
    orders.keeps(|| {
        let cli = through(&ours, "auto");
        cli.run(COPY_TENANT).refused().says("--clickhouse-ca");
        let with_other = format!("{COPY_TENANT} --clickhouse-ca misnamed.pem");
        cli.run(&with_other).refused().says("certificate");
        through(&misnamed, "auto").run(&with_other).refused().says("certificate");
        (cli.run(&format!("{COPY_TENANT} --clickhouse-ca none.pem"))).refused().says("none.pem");
    });
    for route in ROUTES {
        orders.change_source();
        orders.refreshes(TENANT, || {
            through(&ours, route).config("[clickhouse]\nca_file = 'ours.pem'").run(COPY_TENANT).ok();
        });
    }
}

#[test]
fn mysql_is_verified_against_the_given_authority() {
    let identity = Identity::new("127.0.0.1");
    let cli = Cli::unconfigured()
        .file("ours.pem", &identity.authority)
        .file("other.pem", &Identity::new("127.0.0.1").authority);
    let mysql = identity.served_by(Mysql::builder(), &cli).start();
    mysql.execute("CREATE USER secure REQUIRE SSL; GRANT SELECT ON *.* TO secure");
    let orders = Orders::with_target(Pair::new(&mysql, &Sandbox::shared().clickhouse), SHARED_PARTS);
    let url = format!("mysql://secure@{}/{}", mysql.address(), orders.name());
    let cli = cli.env(MYSQL_URL, &url).env(CLICKHOUSE_URL, orders.clickhouse_url());
    orders.refreshes(TENANT, || {
        cli.run(&format!("{COPY_TENANT} --mysql-ca ours.pem")).ok().says("stream");
    });

    // A certificate that fails must not send the copy round the check, through ClickHouse.
    orders.change_source();
    orders.keeps(|| {
        let cli = cli.env(MYSQL_URL, orders.mysql_url());
        (cli.run(&format!("{COPY_TENANT} --mysql-ca other.pem"))).refused().says("certificate");
        (cli.run(&format!("{COPY_TENANT} --mysql-ca none.pem"))).refused().says("none.pem");
        let cli = cli.config("[mysql]\ntls = true");
        cli.run(COPY_TENANT).refused().says("--mysql-ca");
        let cli = cli.env(MYSQL_URL, orders.mysql_url().replace("127.0.0.1", "localhost"));
        (cli.run(&format!("{COPY_TENANT} --mysql-ca ours.pem"))).refused().says("certificate");
    });
}
