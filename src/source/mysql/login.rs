//! Logging in to MySQL, with TLS or without.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Result;
use mysql::{Conn, DriverError, Error, Opts, OptsBuilder, SslOpts};

use super::direct::classify;
use super::endpoint::{MysqlEndpoint, Tls};
use crate::console;
use crate::problem::Rejected;

/// MySQL also answers so when the account requires TLS and the connection has none.
pub const PASSWORD_REFUSED: u32 = 1045;
/// The answer to a connection without TLS under `require_secure_transport`.
pub const TLS_REQUIRED: u32 = 3159;
/// The codes under which MySQL's own clients report a failed TLS handshake and a login method
/// that they lack.
pub const TLS_FAILED: u32 = 2026;
pub const UNKNOWN_METHOD: u32 = 2059;

const CONNECT_PATIENCE: Duration = Duration::from_secs(5);

/// Until a login has worked the password may be wrong, and more tries could lock the account.
const FIRST_TRIES: usize = 2;
const LATER_TRIES: usize = 4;

pub struct Login {
    tls: Tls,
    encrypted: Opts,
    plain: Opts,
    /// What the first login found to work. The later ones neither search nor settle for less.
    is_encrypted: OnceLock<bool>,
}

impl Login {
    pub fn new(endpoint: &MysqlEndpoint, database: Option<&str>) -> Self {
        let tls = endpoint.tls();
        let plain = OptsBuilder::new()
            .ip_or_hostname(Some(&endpoint.host))
            .tcp_port(endpoint.port)
            .user(Some(&endpoint.user))
            .pass(Some(endpoint.password.expose()))
            .db_name(database)
            // Otherwise a tunnel on localhost can turn into the socket of a local server.
            .prefer_socket(false)
            .max_allowed_packet(Some(1 << 30))
            .tcp_connect_timeout(Some(CONNECT_PATIENCE))
            .tcp_keepalive_time_ms(Some(30_000))
            .stmt_cache_size(Some(4));
        let checks = SslOpts::default()
            .with_root_cert_path(endpoint.ca_file.clone())
            .with_danger_accept_invalid_certs(tls < Tls::VerifyCa)
            .with_danger_skip_domain_validation(tls < Tls::VerifyIdentity);
        let encrypted = plain.clone().ssl_opts(checks).into();
        Self { tls, encrypted, plain: plain.into(), is_encrypted: OnceLock::new() }
    }

    pub fn open(&self) -> Result<Conn> {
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
        let conn = Conn::new(if is_encrypted { &self.encrypted } else { &self.plain }.clone())?;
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

/// Why TLS could not be set up, if that is what the error is about.
fn tls_failure(error: &Error) -> Option<String> {
    let of_rustls =
        |error: &std::io::Error| Some(error.get_ref()?.downcast_ref::<rustls::Error>()?.to_string());
    match error {
        Error::DriverError(DriverError::TlsNotSupported) => Some("the server offers no TLS".into()),
        Error::TlsError(error) => Some(error.to_string()),
        Error::IoError(error) => of_rustls(error),
        Error::CodecError(error) => of_rustls(std::error::Error::source(error)?.downcast_ref()?),
        _ => None,
    }
}

fn classify_login(error: Error) -> anyhow::Error {
    let rejected = |code, message: &str| Rejected { server: "MySQL", code, message: message.into() }.into();
    if let Some(why) = tls_failure(&error) {
        return rejected(TLS_FAILED, &why);
    }
    match error {
        Error::DriverError(DriverError::UnknownAuthPlugin(method)) => rejected(UNKNOWN_METHOD, &method),
        Error::DriverError(DriverError::CleartextPluginDisabled) => {
            rejected(UNKNOWN_METHOD, "mysql_clear_password")
        }
        Error::DriverError(DriverError::OldMysqlPasswordDisabled) => {
            rejected(UNKNOWN_METHOD, "mysql_old_password")
        }
        other => classify(other),
    }
}
