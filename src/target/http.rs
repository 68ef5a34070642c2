//! The HTTP client under the driver, and what its failures mean.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clickhouse::error::Error;
use clickhouse::{Client, Compression};
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::runtime::{Builder, Runtime};
use url::Url;

use crate::problem::{Lost, Problem, ProblemKind, Rejected, problem};
use crate::secret::{Password, scrub};

pub static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().expect("threads"));

#[derive(Debug, Clone)]
pub struct ClickhouseEndpoint {
    /// Scheme, host and port alone.
    pub url: Url,
    pub user: String,
    pub password: Password,
    pub database: String,
    pub ca_file: Option<PathBuf>,
}

impl ClickhouseEndpoint {
    pub fn address(&self) -> &str {
        self.url.authority()
    }
}

pub fn client(endpoint: &ClickhouseEndpoint) -> Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(Duration::from_secs(30)));
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    #[allow(deprecated, reason = "the MySQL driver shares this provider, and it builds without CMake")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = rustls::ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots(endpoint.ca_file.as_deref())?)
        .with_no_client_auth();
    let connector = hyper_rustls::HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .enable_http1()
        .wrap_connector(tcp);
    // Older servers close a connection that idles for three seconds.
    let http = legacy::Client::builder(TokioExecutor::new())
        .pool_idle_timeout(Duration::from_secs(2))
        .build(connector);
    Ok(Client::with_http_client(http)
        .with_url(endpoint.url.as_str())
        .with_user(&endpoint.user)
        .with_password(endpoint.password.expose())
        .with_compression(Compression::None)
        .with_product_info("clickferry", env!("CARGO_PKG_VERSION")))
}

fn roots(ca_file: Option<&Path>) -> Result<rustls::RootCertStore> {
    let mut roots = rustls::RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.into() };
    if let Some(path) = ca_file {
        let unusable = |why: String| {
            problem(
                format!("cannot use {} as a CA: {why}", path.display()),
                "give a file of PEM certificates",
            )
        };
        let certificates =
            CertificateDer::pem_file_iter(path).map_err(|error| unusable(error.to_string()))?;
        if roots.add_parsable_certificates(certificates.flatten()).0 == 0 {
            return Err(unusable("it holds no certificate".into()));
        }
    }
    Ok(roots)
}

/// Server codes for a connection that broke: ours to ClickHouse, or its own to a shard or to Keeper.
const BROKEN_CONNECTION: [u32; 7] = [32, 33, 209, 210, 279, 319, 999];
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
            if error.chain().any(is_untrusted) {
                return Problem::new(why, "check ClickHouse's certificate")
                    .of_kind(ProblemKind::Certificate)
                    .into();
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

/// The TLS library's error comes wrapped in I/O errors, which do not give it as their source.
fn is_untrusted(error: &(dyn std::error::Error + 'static)) -> bool {
    match error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()) {
        Some(inner) => is_untrusted(inner),
        None => matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_))),
    }
}
