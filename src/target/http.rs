//! The HTTP client under the driver, and what its failures mean.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use clickhouse::error::Error;
use clickhouse::{Client, Compression};
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::sign::SingleCertAndKey;
use rustls::{CertificateError, ClientConfig, RootCertStore};
use tokio::runtime::{Builder, Runtime};
use url::Url;

use crate::problem::{Lost, Problem, ProblemKind, Rejected};
use crate::secret::{Password, scrub};
use crate::tls::any_host::AnyHost;
use crate::tls::{self, TlsFiles};

pub static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().expect("threads"));

#[derive(Debug, Clone)]
pub struct ClickhouseEndpoint {
    /// Scheme, host and port alone.
    pub url: Url,
    pub user: String,
    pub password: Password,
    pub database: String,
    pub tls_files: TlsFiles,
    /// Whether a certificate from our own CA will do, whichever host it names.
    pub accepts_any_host: bool,
}

impl ClickhouseEndpoint {
    pub fn address(&self) -> &str {
        self.url.authority()
    }

    /// ClickHouse takes either a password or a certificate as the login. `default` often has neither.
    fn logs_in_by_certificate(&self) -> bool {
        let has_certificate = self.url.scheme() == "https" && self.tls_files.cert.is_some();
        has_certificate && self.password.expose().is_empty() && self.user != "default"
    }
}

pub fn client(endpoint: &ClickhouseEndpoint) -> Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(Duration::from_secs(30)));
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    let connector = hyper_rustls::HttpsConnectorBuilder::new()
        .with_tls_config(tls_config(endpoint)?)
        .https_or_http()
        .enable_http1()
        .wrap_connector(tcp);
    // Older servers close a connection that idles for three seconds.
    let http = legacy::Client::builder(TokioExecutor::new())
        .pool_idle_timeout(Duration::from_secs(2))
        .build(connector);
    let mut client = Client::with_http_client(http);
    if endpoint.logs_in_by_certificate() {
        client = client.with_header("X-ClickHouse-SSL-Certificate-Auth", "on");
    }
    Ok(client
        .with_url(endpoint.url.as_str())
        .with_user(&endpoint.user)
        .with_password(endpoint.password.expose())
        .with_compression(Compression::None)
        .with_product_info("clickferry", env!("CARGO_PKG_VERSION")))
}

fn tls_config(endpoint: &ClickhouseEndpoint) -> Result<ClientConfig> {
    let own = endpoint.tls_files.ca.as_deref().map(tls::certificates).transpose()?;
    let builder =
        ClientConfig::builder_with_provider(tls::provider().into()).with_safe_default_protocol_versions()?;
    let builder = match own {
        Some(own) if endpoint.accepts_any_host => {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyHost::new(own)))
        }
        own => {
            let mut roots = RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.into() };
            roots.add_parsable_certificates(own.into_iter().flatten());
            builder.with_root_certificates(roots)
        }
    };
    Ok(match endpoint.tls_files.client_certificate()? {
        Some(ours) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(ours))),
        None => builder.with_no_client_auth(),
    })
}

/// Server codes for a connection that broke: ours to ClickHouse, or its own to a shard or to Keeper.
/// A table is read-only (242) for as long as Keeper is away.
const BROKEN_CONNECTION: [u32; 8] = [32, 33, 209, 210, 242, 279, 319, 999];
const TOO_MANY_QUERIES: u32 = 202;
/// How ClickHouse words a connection to MySQL that broke.
const BROKEN_MYSQL: [&str; 9] = [
    "mysqlxx::ConnectionLost",
    "Lost connection to",
    "erver has gone away",
    "Server shutdown in progress",
    "Can't connect to",
    "Connection was killed",
    "Too many connections",
    "max_user_connections",
    "TLS/SSL error",
];

pub fn classify(error: Error) -> anyhow::Error {
    let reply = match error {
        Error::BadResponse(reply) => reply,
        Error::Network(_) | Error::TimedOut => {
            let error = anyhow!(error);
            let why = error.root_cause().to_string();
            if let Some(problem) = tls::failure_in(&*error).and_then(certificate_problem) {
                return problem.into();
            }
            return Lost(format!("the connection to ClickHouse failed: {why}")).into();
        }
        other => return anyhow!("ClickHouse: {}", scrub(&other.to_string())),
    };
    let coded = reply.split_once("Code: ").and_then(|(_, rest)| {
        let (code, message) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        Some((code.parse::<u32>().ok()?, message))
    });
    let Some((code, message)) = coded else {
        let start: String = scrub(&reply).chars().take(200).collect();
        return Lost(format!("the answer did not come from ClickHouse's HTTP interface: {start}")).into();
    };
    let message = message.trim_start_matches(['.', ',', ' ']).trim_start_matches("DB::Exception: ");
    let message = &*scrub(message);
    let cut = [": while executing", ": In scope ", " In scope ", " (version "];
    let message = cut.iter().fold(message, |text, tail| text.split(tail).next().unwrap_or(text));
    let message = message.split_whitespace().collect::<Vec<_>>().join(" ");
    if BROKEN_CONNECTION.contains(&code) || BROKEN_MYSQL.iter().any(|words| message.contains(words)) {
        return Lost(format!("ClickHouse lost a connection: {message}")).into();
    }
    if code == TOO_MANY_QUERIES {
        return Lost(format!("ClickHouse is busy: {message}")).into();
    }
    Rejected { server: "ClickHouse", code, message }.into()
}

fn certificate_problem(failure: &rustls::Error) -> Option<Problem> {
    let way_out = match failure {
        rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. }) => {
            "; ?ssl-mode=VERIFY_CA in the URL checks your own CA alone"
        }
        rustls::Error::InvalidCertificate(_) => "",
        _ if tls::is_about_our_certificate(failure) => {
            let cause =
                format!("it wants a client certificate (--clickhouse-cert) that it trusts: {failure}");
            return Some(Problem::new(cause, "give one from a CA that the server knows"));
        }
        _ => return None,
    };
    let problem = Problem::new(format!("{failure}{way_out}"), "check ClickHouse's certificate");
    Some(problem.of_kind(ProblemKind::Certificate))
}
