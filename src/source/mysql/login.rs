//! Logging in to MySQL, with TLS or without.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use mysql::{ClientIdentity, Conn, DriverError, Error, OptsBuilder, SslOpts};

use super::direct::classify;
use super::endpoint::{MysqlEndpoint, Tls};
use crate::problem::{Rejected, server_code};
use crate::secret::Password;
use crate::{console, tls};

/// MySQL also answers so when the account requires TLS and the connection has none.
pub const PASSWORD_REFUSED: u32 = 1045;
/// The answer to a connection without TLS under `require_secure_transport`.
pub const TLS_REQUIRED: u32 = 3159;
/// The codes under which MySQL's own clients report a failed TLS handshake and a login method
/// that they lack.
pub const TLS_FAILED: u32 = 2026;
pub const UNKNOWN_METHOD: u32 = 2059;
/// Two more codes from the clients' range: for a method that we will not use on this link, and for
/// a client certificate that the server turned down.
pub const METHOD_UNSAFE: u32 = 2061;
pub const CERTIFICATE_REFUSED: u32 = 2999;

const CLEAR_METHOD: &str = "mysql_clear_password";
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);

/// Until a login has worked the password may be wrong, and more tries could lock the account.
const FIRST_TRIES: usize = 2;
const LATER_TRIES: usize = 4;

pub struct Login {
    tls: Tls,
    options: OptsBuilder,
    checks: SslOpts,
    password: Mutex<Password>,
    sends_password: AtomicBool,
    /// What the first login found to work. The later ones neither search nor settle for less.
    is_encrypted: OnceLock<bool>,
}

impl Login {
    pub fn new(endpoint: &MysqlEndpoint, database: Option<&str>) -> Self {
        let tls = endpoint.tls();
        let options = OptsBuilder::new()
            .ip_or_hostname(Some(&endpoint.host))
            .tcp_port(endpoint.port)
            .user(Some(&endpoint.user))
            .db_name(database)
            // Otherwise a tunnel on localhost can turn into the socket of a local server.
            .prefer_socket(false)
            .max_allowed_packet(Some(1 << 30))
            .tcp_connect_timeout(Some(CONNECT_PATIENCE))
            .tcp_keepalive_time_ms(Some(30_000))
            .stmt_cache_size(Some(4));
        let files = &endpoint.tls_files;
        let checks = SslOpts::default()
            .with_root_cert_path(files.ca.clone())
            .with_client_identity(
                files.client_paths().map(|(cert, key)| ClientIdentity::new(cert.clone(), key.clone())),
            )
            .with_danger_accept_invalid_certs(tls < Tls::VerifyCa)
            .with_danger_skip_domain_validation(tls < Tls::VerifyIdentity);
        let password = endpoint.password.clone().into();
        Self { tls, options, checks, password, sends_password: false.into(), is_encrypted: OnceLock::new() }
    }

    /// Whether the account takes the password itself, as under PAM or with a cloud's token, in
    /// place of a proof of it.
    pub fn sends_password(&self) -> bool {
        self.sends_password.load(Ordering::Relaxed)
    }

    /// A password that has worked and is now refused may have expired, and is fetched anew.
    pub fn open(&self) -> Result<Conn> {
        let (has_worked, tried) = (self.is_encrypted.get().is_some(), self.password());
        let refusal = match self.open_with_password() {
            Err(error) if has_worked && server_code(&error) == Some(PASSWORD_REFUSED) => error,
            other => return other,
        };
        let mut password = self.password.lock().unwrap();
        // Another connection may have fetched it meanwhile.
        if password.expose() == tried.expose() {
            *password = password.renewed()?;
        }
        let is_new = password.expose() != tried.expose();
        drop(password);
        if is_new { self.open_with_password() } else { Err(refusal) }
    }

    fn password(&self) -> Password {
        self.password.lock().unwrap().clone()
    }

    fn open_with_password(&self) -> Result<Conn> {
        let opened = match (self.is_encrypted.get(), self.tls) {
            (Some(&is_encrypted), _) => with_tries(LATER_TRIES, || self.open_with(is_encrypted)),
            (None, Tls::Disabled) => with_tries(FIRST_TRIES, || self.open_with(false)),
            (None, Tls::OnDemand) => self.encrypted_on_demand(),
            (None, Tls::Preferred) => with_tries(FIRST_TRIES, || self.encrypted_if_offered()),
            (None, Tls::Required | Tls::VerifyCa | Tls::VerifyIdentity) => {
                with_tries(FIRST_TRIES, || self.open_with(true))
            }
        };
        opened.map_err(classify_login)
    }

    fn open_with(&self, is_encrypted: bool) -> mysql::Result<Conn> {
        let sends_password = self.sends_password();
        let options = (self.options.clone())
            .pass(Some(self.password().expose()))
            .ssl_opts(is_encrypted.then(|| self.checks.clone()))
            .enable_cleartext_plugin(sends_password);
        let conn = match Conn::new(options) {
            // `VerifyCa` is not enough: the driver always trusts the public authorities too.
            Err(error) if wants_password(&error) && !sends_password && self.tls == Tls::VerifyIdentity => {
                self.sends_password.store(true, Ordering::Relaxed);
                return self.open_with(is_encrypted);
            }
            other => other?,
        };
        self.is_encrypted.get_or_init(|| is_encrypted);
        Ok(conn)
    }

    fn encrypted_on_demand(&self) -> mysql::Result<Conn> {
        match self.open_with(false) {
            Err(Error::MySqlError(refusal))
                if [PASSWORD_REFUSED, TLS_REQUIRED].contains(&refusal.code.into()) =>
            {
                // Either way, that makes two tries.
                match self.open_with(true) {
                    Err(error) if tls_failure(&error).is_some() => self.open_with(false),
                    second => second,
                }
            }
            other => other,
        }
    }

    fn encrypted_if_offered(&self) -> mysql::Result<Conn> {
        let error = match self.open_with(true) {
            Err(Error::DriverError(DriverError::TlsNotSupported)) => return self.open_with(false),
            Err(error) => error,
            opened => return opened,
        };
        let Some(why) = tls_failure(&error) else { return Err(error) };
        let conn = self.open_with(false)?;
        console::note(&format!(
            "the connection to MySQL is not encrypted, since its TLS does not work with ours, which needs version 1.2 ({why})"
        ));
        Ok(conn)
    }
}

/// The driver drops a zero at the end of the server's challenge. Under MariaDB's ed25519 that byte is
/// random, so one login in 256 is refused although its password is right.
fn with_tries(tries: usize, open: impl Fn() -> mysql::Result<Conn>) -> mysql::Result<Conn> {
    match open() {
        Err(Error::MySqlError(refusal)) if u32::from(refusal.code) == PASSWORD_REFUSED && tries > 1 => {
            with_tries(tries - 1, open)
        }
        other => other,
    }
}

/// Whether the server has asked for the password itself, and the driver was not allowed to send it.
fn wants_password(error: &Error) -> bool {
    match error {
        Error::DriverError(DriverError::UnknownAuthPlugin(method)) => method == CLEAR_METHOD,
        _ => matches!(error, Error::DriverError(DriverError::CleartextPluginDisabled)),
    }
}

/// Why TLS could not be set up, if that is what the error is about.
fn tls_failure(error: &Error) -> Option<String> {
    match error {
        Error::DriverError(DriverError::TlsNotSupported) => Some("the server offers no TLS".into()),
        Error::TlsError(error) => Some(error.to_string()),
        _ => handshake_failure(error).map(ToString::to_string),
    }
}

fn handshake_failure(error: &Error) -> Option<&rustls::Error> {
    match error {
        Error::IoError(error) => tls::failure_in(error),
        Error::CodecError(error) => tls::failure_in(error),
        _ => None,
    }
}

fn classify_login(error: Error) -> anyhow::Error {
    let rejected = |code, message: &str| Rejected { server: "MySQL", code, message: message.into() }.into();
    if let Some(why) = tls_failure(&error) {
        let is_ours = handshake_failure(&error).is_some_and(tls::is_about_our_certificate);
        return rejected(if is_ours { CERTIFICATE_REFUSED } else { TLS_FAILED }, &why);
    }
    match error {
        _ if wants_password(&error) => rejected(METHOD_UNSAFE, CLEAR_METHOD),
        Error::DriverError(DriverError::UnknownAuthPlugin(method)) => rejected(UNKNOWN_METHOD, &method),
        Error::DriverError(DriverError::OldMysqlPasswordDisabled) => {
            rejected(UNKNOWN_METHOD, "mysql_old_password")
        }
        other => classify(other),
    }
}
