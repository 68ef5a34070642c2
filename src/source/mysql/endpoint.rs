//! Where MySQL is, from here and from ClickHouse.

use std::net::{IpAddr, ToSocketAddrs};

use crate::secret::Password;
use crate::tls::TlsFiles;

/// How much is asked of TLS, from least to most. All but `OnDemand` are values of MySQL's `ssl-mode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tls {
    Disabled,
    /// Only if MySQL refuses a login without it.
    OnDemand,
    /// Whenever MySQL offers it, with any certificate.
    Preferred,
    /// Always, with any certificate.
    Required,
    /// With a certificate from a trusted authority, for any host.
    VerifyCa,
    /// With a certificate from a trusted authority, for this host.
    VerifyIdentity,
}

#[derive(Debug, Clone)]
pub struct MysqlEndpoint {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Password,
    pub database: String,
    /// What the settings ask for. Without it, the kind of address decides.
    pub asked_tls: Option<Tls>,
    pub tls_files: TlsFiles,
    pub address_from_clickhouse: Option<String>,
    pub named_collection: Option<String>,
    /// The `host:port` for which those two were written, if that is not this endpoint's.
    pub path_is_for: Option<String>,
}

impl MysqlEndpoint {
    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// Whether the settings say how ClickHouse reaches MySQL, so that we need not guess.
    pub fn has_path_from_clickhouse(&self) -> bool {
        self.address_from_clickhouse.is_some() || self.named_collection.is_some()
    }

    pub fn tls(&self) -> Tls {
        let tls = match (self.asked_tls, &self.tls_files.ca) {
            (Some(Tls::Disabled), _) => return Tls::Disabled,
            (Some(asked), Some(_)) => asked.max(Tls::VerifyCa),
            (None, Some(_)) => Tls::VerifyIdentity,
            // Anybody can get a certificate for some host from a public authority.
            (Some(Tls::VerifyCa), None) => Tls::VerifyIdentity,
            (Some(asked), None) => asked,
            (None, None) => self.tls_for_address(),
        };
        if self.tls_files.cert.is_some() { tls.max(Tls::Required) } else { tls }
    }

    /// Whether no row may travel in clear, which rules out a link that we cannot look at.
    pub fn requires_tls(&self) -> bool {
        self.tls() >= Tls::Required
    }

    fn tls_for_address(&self) -> Tls {
        let public = |address: IpAddr| match address {
            IpAddr::V4(v4) => !(v4.is_loopback() || v4.is_private() || v4.is_link_local()),
            IpAddr::V6(v6) => !(v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local()),
        };
        let for_one = |address: IpAddr| match address {
            _ if public(address) => Tls::VerifyIdentity,
            _ if address.is_loopback() => Tls::OnDemand,
            _ => Tls::Preferred,
        };
        let resolved = self.address().to_socket_addrs().into_iter().flatten();
        resolved.map(|socket| for_one(socket.ip())).max().unwrap_or(Tls::Preferred)
    }
}

/// Whether a host, as a URL writes it, means "this machine".
pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tls(host: &str, asked_tls: Option<Tls>, ca_file: Option<&str>) -> Tls {
        let endpoint = MysqlEndpoint {
            host: host.into(),
            port: 3306,
            user: String::new(),
            password: Password::default(),
            database: String::new(),
            asked_tls,
            tls_files: TlsFiles { ca: ca_file.map(Into::into), ..TlsFiles::default() },
            address_from_clickhouse: None,
            named_collection: None,
            path_is_for: None,
        };
        endpoint.tls()
    }

    #[test]
    fn the_kind_of_address_decides_unless_the_settings_do() {
        for (hosts, expected) in [
            (&["127.0.0.1", "[::1]"][..], Tls::OnDemand),
            (&["10.1.2.3", "172.16.0.1", "192.168.0.1", "[fd00::1]"], Tls::Preferred),
            (&["192.0.2.1", "[2001:db8::1]"], Tls::VerifyIdentity),
        ] {
            for host in hosts {
                assert_eq!(tls(host, None, None), expected, "{host}");
                assert_eq!(tls(host, Some(Tls::Required), None), Tls::Required, "{host}");
            }
        }
    }

    #[test]
    fn a_given_authority_is_always_checked() {
        assert_eq!(tls("10.1.2.3", None, Some("ca.pem")), Tls::VerifyIdentity);
        assert_eq!(tls("10.1.2.3", Some(Tls::Preferred), Some("ca.pem")), Tls::VerifyCa);
        assert_eq!(tls("10.1.2.3", Some(Tls::VerifyCa), None), Tls::VerifyIdentity);
    }
}
