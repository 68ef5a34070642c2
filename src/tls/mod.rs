//! The files that TLS to either server takes: a CA to trust, and a certificate of our own.

pub mod any_host;

use std::path::{Path, PathBuf};

use anyhow::Result;
use rustls::AlertDescription;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use crate::problem::problem;

#[derive(Debug, Clone, Default)]
pub struct TlsFiles {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    /// Without it, the key is in the certificate's file.
    pub key: Option<PathBuf>,
}

impl TlsFiles {
    pub fn new(ca: &Option<PathBuf>, cert: &Option<PathBuf>, key: &Option<PathBuf>) -> Self {
        Self { ca: ca.clone(), cert: cert.clone(), key: key.clone() }
    }

    /// These files, and the other's where these have none.
    pub fn or(self, other: Self) -> Self {
        Self { ca: self.ca.or(other.ca), cert: self.cert.or(other.cert), key: self.key.or(other.key) }
    }

    pub fn map(self, change: impl Fn(&Path) -> PathBuf) -> Self {
        let [ca, cert, key] = [self.ca, self.cert, self.key].map(|path| path.as_deref().map(&change));
        Self { ca, cert, key }
    }

    /// The files that are set, each with its key in the config.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let all = [("ca_file", &self.ca), ("cert_file", &self.cert), ("key_file", &self.key)];
        all.into_iter().filter_map(|(name, path)| Some((name, path.as_deref()?)))
    }

    /// The files of our certificate and of its key.
    pub fn client_paths(&self) -> Option<(&PathBuf, &PathBuf)> {
        self.cert.as_ref().map(|cert| (cert, self.key.as_ref().unwrap_or(cert)))
    }

    /// Our certificate with its key, checked to belong together.
    pub fn client_certificate(&self) -> Result<Option<CertifiedKey>> {
        if self.key.is_some() && self.cert.is_none() {
            return Err(problem(
                "a client key is set without its certificate",
                "give that with --mysql-cert or --clickhouse-cert, or as cert_file in the config",
            ));
        }
        let Some((cert, key)) = self.client_paths() else { return Ok(None) };
        // The parser's own report can quote a line of the key.
        let private = PrivateKeyDer::from_pem_file(key).map_err(|_| {
            problem(
                format!("{} holds no private key that can be read", key.display()),
                "give a PEM key without a passphrase with --mysql-key or --clickhouse-key, or as key_file in the config",
            )
        })?;
        CertifiedKey::from_der(certificates(cert)?, private, &provider()).map(Some).map_err(|error| {
            problem(
                format!(
                    "cannot use the certificate in {} with the key in {}: {error}",
                    cert.display(),
                    key.display()
                ),
                "give an X.509 version 3 certificate, and the key that it was made for",
            )
        })
    }
}

/// At least one.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path).into_iter().flatten().flatten().collect();
    if found.is_empty() {
        return Err(problem(
            format!("{} holds no certificate", path.display()),
            "give a file of PEM certificates",
        ));
    }
    Ok(found)
}

#[allow(deprecated, reason = "the MySQL driver shares this provider, and it builds without CMake")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The TLS library's error comes wrapped in I/O errors, which do not give it as their source.
pub fn failure_in<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    match error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()) {
        Some(inner) => failure_in(inner),
        None => error.downcast_ref().or_else(|| failure_in(error.source()?)),
    }
}

/// Whether the server has turned down our certificate, or the lack of one.
pub fn is_about_our_certificate(failure: &rustls::Error) -> bool {
    use AlertDescription::*;
    matches!(
        failure,
        rustls::Error::AlertReceived(
            CertificateRequired
                | BadCertificate
                | UnsupportedCertificate
                | CertificateRevoked
                | CertificateExpired
                | CertificateUnknown
                | UnknownCA
                | DecryptError
        )
    )
}
