//! Client certificates, certificates that name no host, and the logins that need verified TLS.

use std::fs;
use std::sync::Arc;

use clickferry_sandbox::{Mysql, READER_PASSWORD, mariadb_test_plugins};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use super::{copies, orders_on};
use crate::safety::gate::{Gate, Moment};
use crate::safety::orders::{COPY_TENANT, Orders, TENANT};
use crate::support::{CLICKHOUSE_URL, Cli, MYSQL_URL};

/// `NAME.pem` and `NAME.key` for the authority `ca`, for `server` and `client` from it, and for a
/// `stranger` from another. Only `server` can name a host.
struct Files(TempDir);

impl Files {
    fn new(hosts: &[&str]) -> Self {
        let files = Self(TempDir::new().unwrap());
        let named = |name: &str, hosts: &[&str]| {
            let mut params =
                CertificateParams::new(Vec::from_iter(hosts.iter().map(ToString::to_string))).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            params
        };
        let save = |name: &str, certificate: String, key: &KeyPair| {
            fs::write(files.path(&format!("{name}.pem")), certificate).unwrap();
            fs::write(files.path(&format!("{name}.key")), key.serialize_pem()).unwrap();
        };
        let [ours, other] = ["ca", "other-ca"].map(|name| {
            let mut params = named(name, &[]);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
            save(name, authority.pem(), authority.key());
            authority
        });
        for (name, hosts, authority) in
            [("server", hosts, &ours), ("client", &[], &ours), ("stranger", &[], &other)]
        {
            let key = KeyPair::generate().unwrap();
            let mut params = named(name, hosts);
            // With no extension at all, OpenSSL takes a certificate for malformed.
            params.is_ca = IsCa::ExplicitNoCa;
            save(name, params.signed_by(&key, authority).unwrap().pem(), &key);
        }
        files
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Serves TLS under this name before a plain port, to clients with a certificate from `ca`.
    /// The sandbox's ClickHouse has no HTTPS of its own.
    #[allow(deprecated, reason = "only the provider that the product uses is built")]
    fn front(&self, runtime: &Runtime, name: &str, target: u16) -> u16 {
        let certificate =
            |name: &str| CertificateDer::from_pem_file(self.path(&format!("{name}.pem"))).unwrap();
        let key = PrivateKeyDer::from_pem_file(self.path(&format!("{name}.key"))).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate("ca")).unwrap();
        let clients = WebPkiClientVerifier::builder(roots.into()).build().unwrap();
        let config = ServerConfig::builder().with_client_cert_verifier(clients);
        let acceptor =
            TlsAcceptor::from(Arc::new(config.with_single_cert(vec![certificate(name)], key).unwrap()));
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                client.set_nodelay(true).unwrap();
                let session = acceptor.accept(client).into_fallible();
                tokio::spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
                    match session.await {
                        Ok(mut client) => {
                            tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
                        }
                        // To close with bytes unread would reset the connection, and could lose the refusal.
                        Err((_, mut client)) => {
                            tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop)
                        }
                    }
                });
            }
        });
        port
    }

    /// Puts them all into the working folder.
    fn given_to(&self, cli: Cli) -> Cli {
        for file in fs::read_dir(&self.0).unwrap().flatten() {
            fs::copy(file.path(), cli.path(file.file_name().to_str().unwrap())).unwrap();
        }
        cli
    }
}

/// What `init` writes from these settings must be enough for a copy.
fn init_keeps(orders: &Orders, cli: &Cli) {
    cli.run("init").ok();
    let written = fs::read_to_string(cli.path("clickferry.toml")).unwrap();
    copies(orders, &Cli::unconfigured().config(&written).env("CLICKFERRY_MYSQL_PASSWORD", READER_PASSWORD));
}

#[test]
fn mysql_gets_a_client_certificate() {
    // MySQL generates these files. Its own certificate names no host.
    let mysql = Mysql::builder().version("8.4").start();
    let (orders, files) = (orders_on(&mysql), Files::new(&[]));
    let data = mysql.value("SELECT @@datadir");
    let (cert, key) = (format!("{data}client-cert.pem"), format!("{data}client-key.pem"));
    mysql.execute("ALTER USER reader REQUIRE X509");
    let cli = |options: &str| files.given_to(Cli::new(&orders)).env(MYSQL_URL, orders.mysql_url() + options);

    let by_flags = cli("").flag(format!("--mysql-cert={cert}")).flag(format!("--mysql-key={key}"));
    copies(&orders, &by_flags);
    by_flags.run(&format!("{COPY_TENANT} --route server")).refused().says("verified TLS");
    init_keeps(&orders, &by_flags);
    copies(&orders, &cli(&format!("?ssl-mode=VERIFY_CA&ssl-ca={data}ca.pem&ssl-cert={cert}&ssl-key={key}")));
    let both = [&cert, &key].map(|path| fs::read_to_string(path).unwrap().replace('\0', "")).concat();
    copies(&orders, &cli("").file("both.pem", &both).config("mysql.cert_file = 'both.pem'"));

    orders.change_source();
    orders.keeps(|| {
        let through_clickhouse = format!("--mysql-from-clickhouse {}", mysql.address());
        for (flags, cause) in [
            ("", "--mysql-cert"),
            ("--mysql-cert none.pem", "none.pem"),
            ("--mysql-key client.key", "without its certificate"),
            ("--mysql-cert client.pem", "no private key"),
            ("--mysql-cert client.key", "no certificate"),
            ("--mysql-cert client.pem --mysql-key stranger.key", "the key that it was made for"),
            (
                &format!("--mysql-cert stranger.pem --mysql-key stranger.key {through_clickhouse}"),
                "client certificate",
            ),
        ] {
            cli("").run(&format!("{COPY_TENANT} {flags}")).refused().says(cause);
        }
    });

    // Where the settings vouch for ClickHouse's link, it is used, and the output says what that gives up.
    mysql.execute("ALTER USER reader REQUIRE NONE");
    orders.refreshes(TENANT, || {
        let vouched = by_flags.run(&format!("{COPY_TENANT} --mysql-from-clickhouse {}", mysql.address()));
        vouched.ok().says("server route").says("TLS settings do not cover");
    });
}

#[test]
fn clickhouse_gets_a_client_certificate_and_is_verified_by_its_authority_alone() {
    let (orders, files, runtime) = (Orders::new(), Files::new(&[]), Runtime::new().unwrap());
    let presenting = |name: &str, options: &str| {
        let port = files.front(&runtime, name, orders.clickhouse_server().port());
        let url = format!("https://default@127.0.0.1:{port}/{}?{options}", orders.name());
        files.given_to(Cli::new(&orders)).env(CLICKHOUSE_URL, url)
    };
    let cli = |options: &str| presenting("server", options);
    let (trust, ours) = ("ssl-mode=VERIFY_CA&ssl-ca=ca.pem", "ssl-cert=client.pem&ssl-key=client.key");
    let by_flags = cli(trust).flag("--clickhouse-cert=client.pem").flag("--clickhouse-key=client.key");
    init_keeps(&orders, &by_flags);
    let self_signed = presenting("ca", &format!("{trust}&{ours}"));
    copies(&orders, &self_signed);

    orders.change_source();
    orders.keeps(|| {
        for (options, cause) in [
            (format!("ssl-ca=ca.pem&{ours}"), "?ssl-mode=VERIFY_CA"),
            (format!("ssl-mode=VERIFY_CA&ssl-ca=other-ca.pem&{ours}"), "cannot trust"),
            (format!("ssl-mode=VERIFY_CA&{ours}"), "cannot trust"),
            (trust.into(), "--clickhouse-cert"),
            (format!("{trust}&ssl-cert=stranger.pem&ssl-key=stranger.key"), "--clickhouse-cert"),
        ] {
            cli(&options).run(COPY_TENANT).refused().says(cause);
        }
        presenting("other-ca", &format!("{trust}&{ours}")).run(COPY_TENANT).refused().says("cannot trust");
        by_flags.env(CLICKHOUSE_URL, orders.clickhouse_url()).run(COPY_TENANT).refused().says("https://");
    });
}

/// MariaDB's test plugin asks for the password as RDS and Azure ask for a token.
#[test]
fn a_token_goes_only_to_a_verified_host_and_is_renewed() {
    const TOKENS: [&str; 2] = ["first-token-2f9c1d7a", "second-token-8b3e5a04"];
    let files = Files::new(&["127.0.0.1"]);
    let mysql = (Mysql::builder().version("mariadb"))
        .arg("--plugin-maturity=unknown")
        .arg(format!("--plugin-dir={}", mariadb_test_plugins().display()))
        .arg(format!("--ssl-cert={}", files.path("server.pem")))
        .arg(format!("--ssl-key={}", files.path("server.key")))
        .start();
    let orders = orders_on(&mysql);
    mysql.execute("INSTALL PLUGIN cleartext_plugin_server SONAME 'auth_test_plugin'");
    let issue = |token: &str| {
        mysql.execute(&format!("ALTER USER reader IDENTIFIED VIA cleartext_plugin_server USING '{token}'"));
        fs::write(files.path("token"), token).unwrap();
    };
    issue(TOKENS[0]);
    let gate = Gate::start(orders.clickhouse_server().port());
    let cli = Cli::new(&orders).env(CLICKHOUSE_URL, orders.clickhouse_url_at(gate.port()));
    let url = format!("mysql://reader@{}/{}", mysql.address(), orders.name());
    let mut cli = (files.given_to(cli).secret(TOKENS[0]).secret(TOKENS[1]))
        .config(&format!("mysql.password_command = ['cat', '{}']", files.path("token")))
        .flag(format!("--mysql-from-clickhouse={}", mysql.address()));

    for unverified in ["", "?ssl-mode=REQUIRED", "?ssl-mode=VERIFY_CA&ssl-ca=ca.pem"] {
        cli = cli.env(MYSQL_URL, format!("{url}{unverified}"));
        orders.keeps(|| {
            cli.run(COPY_TENANT).refused().says("only to a verified host").never_says("through ClickHouse");
        });
    }
    let cli = cli.env(MYSQL_URL, format!("{url}?ssl-mode=VERIFY_IDENTITY&ssl-ca=ca.pem"));
    cli.run(&format!("{COPY_TENANT} --route server")).refused().says("not verified");
    orders.refreshes(TENANT, || {
        gate.stop(Moment::After, "CREATE TABLE");
        let run = gate.caught(cli.spawn(COPY_TENANT));
        issue(TOKENS[1]);
        mysql.execute("KILL USER reader");
        gate.release();
        run.wait().ok().says("stream route");
    });
}
