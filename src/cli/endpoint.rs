//! Reading the two URLs, in the forms that other tools write them too. No message here repeats
//! one, since it may hold a password.

use anyhow::Result;
use percent_encoding::percent_decode_str;
use url::Url;

use super::url_options::{self, Options};
use crate::problem::problem;
use crate::source::mysql::endpoint::Tls;
use crate::tls::TlsFiles;

/// A URL's parts, decoded.
pub struct Parsed {
    /// Scheme, host and port alone. The scheme is `mysql`, `http` or `https`.
    pub base: Url,
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Option<String>,
    pub database: Option<String>,
    pub tls: Option<Tls>,
    pub tls_files: TlsFiles,
}

impl Parsed {
    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn is_same_server(&self, other: &Self) -> bool {
        let is_local = |host: &str| ["localhost", "127.0.0.1", "[::1]"].contains(&&*host.to_lowercase());
        let same_host =
            self.host.eq_ignore_ascii_case(&other.host) || (is_local(&self.host) && is_local(&other.host));
        same_host && self.port == other.port
    }
}

/// Our own scheme and the port, from the URL's scheme, its port and what its options ask of TLS.
type ChooseProtocol = fn(&str, Option<u16>, Option<Tls>) -> Result<(&'static str, u16)>;

pub struct Kind {
    pub server: &'static str,
    /// Without any `jdbc:` before them, or a driver's name after a `+`.
    schemes: &'static [&'static str],
    pub example: &'static str,
    pub url_variable: &'static str,
    pub password_variable: &'static str,
    protocol: ChooseProtocol,
}

pub const MYSQL: Kind = Kind {
    server: "MySQL",
    schemes: &["mysql", "mysql2", "mariadb", "trilogy"],
    example: "mysql://USER:PASSWORD@HOST:3306/DATABASE",
    url_variable: "CLICKFERRY_MYSQL_URL",
    password_variable: "CLICKFERRY_MYSQL_PASSWORD",
    protocol: mysql_protocol,
};

pub const CLICKHOUSE: Kind = Kind {
    server: "ClickHouse",
    schemes: &["http", "https", "clickhouse", "clickhouses", "clickhousedb", "ch", "tcp"],
    example: "http://USER:PASSWORD@HOST:8123/DATABASE",
    url_variable: "CLICKFERRY_CLICKHOUSE_URL",
    password_variable: "CLICKFERRY_CLICKHOUSE_PASSWORD",
    protocol: clickhouse_protocol,
};

impl Kind {
    pub fn parse(&self, text: &str) -> Result<Parsed> {
        let invalid = |why: &str| {
            problem(format!("the {} URL {why}", self.server), format!("write it as {}", self.example))
        };
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let scheme = scheme.to_lowercase();
        let scheme = scheme.trim_start_matches("jdbc:");
        if !self.schemes.iter().any(|&known| scheme.split(['+', ':']).next() == Some(known)) {
            return Err(invalid(&format!("does not start with {}://", self.schemes[0])));
        }
        // A ? before an @ is part of a password, unless an option that we know follows it.
        let (rest, query) = rest
            .split_once('?')
            .filter(|(_, query)| !query.contains('@') || url_options::starts_with_option(query))
            .unwrap_or((rest, ""));
        if rest.rsplit_once('@').is_some_and(|(credentials, _)| needs_escaping(credentials))
            || query.contains('#')
        {
            return Err(problem(
                format!("the user or password in the {} URL holds an unescaped @, #, /, ? or %", self.server),
                format!(
                    "percent-encode them (%40, %23, %2F, %3F, %25), or leave the password out and put it in {}",
                    self.password_variable
                ),
            ));
        }
        if rest
            .rsplit('@')
            .next()
            .and_then(|place| place.split('/').next())
            .is_some_and(|hosts| hosts.contains(','))
        {
            return Err(invalid("names several hosts"));
        }
        // Under a scheme that it does not know, the parser keeps a port that equals a default one.
        let url = Url::parse(&format!("any://{rest}"))
            .map_err(|error| invalid(&format!("is not valid: {error}")))?;
        if url.fragment().is_some() {
            return Err(invalid("has text after a #"));
        }
        let host = url.host_str().filter(|host| !host.is_empty()).ok_or_else(|| invalid("names no host"))?;
        let options = Options::parse(self.server, query)?;
        let (scheme, port) = (self.protocol)(scheme, url.port(), options.tls)?;
        let base = Url::parse(&format!("{scheme}://{host}:{port}"))
            .map_err(|error| invalid(&format!("is not valid: {error}")))?;

        let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let filled = |part: &str| Some(decode(part)).filter(|part| !part.is_empty());
        let only =
            |name: &str, in_place: Option<String>, as_option: Option<String>| match (in_place, as_option) {
                (Some(one), Some(other)) if one != other => {
                    Err(invalid(&format!("has another {name} in its options")))
                }
                (one, other) => Ok(one.or(other)),
            };
        Ok(Parsed {
            base,
            host: host.into(),
            port,
            user: only("user", filled(url.username()), options.user)?.unwrap_or_default(),
            password: only("password", url.password().map(decode), options.password)?,
            database: only("database", filled(url.path().trim_matches('/')), options.database)?,
            tls: options.tls,
            tls_files: options.tls_files,
        })
    }

    /// The variable's URL, also where a flag overrides it.
    pub fn url_in_variable(&self) -> Option<String> {
        std::env::var(self.url_variable).ok().filter(|url| !url.trim().is_empty())
    }

    /// The address in `url`, unless that is the server of `used`. A URL that cannot be read is not.
    pub fn other_server(&self, url: Option<&str>, used: &Parsed) -> Option<String> {
        match self.parse(url?) {
            Ok(url) => (!url.is_same_server(used)).then(|| url.address()),
            Err(_) => Some("a URL that is not valid".into()),
        }
    }
}

fn mysql_protocol(scheme: &str, port: Option<u16>, _: Option<Tls>) -> Result<(&'static str, u16)> {
    if scheme.ends_with("+srv") {
        return Err(problem(
            "the MySQL URL asks for a DNS SRV lookup (+srv), which can lead to several servers",
            format!("name one server, as in {}", MYSQL.example),
        ));
    }
    Ok(("mysql", port.unwrap_or(3306)))
}

/// Other tools use `clickhouse://` both for HTTP and for the native protocol, so the port decides.
fn clickhouse_protocol(scheme: &str, port: Option<u16>, tls: Option<Tls>) -> Result<(&'static str, u16)> {
    let is_http = ["http", "https"].contains(&scheme);
    if let Some(native @ (9000 | 9440)) = port.filter(|_| !is_http && !scheme.contains("http")) {
        let (scheme, port) = if native == 9000 { ("http", 8123) } else { ("https", 8443) };
        return Err(problem(
            format!(
                "the ClickHouse URL names port {native}, which is for the native protocol, and clickferry uses HTTP"
            ),
            format!(
                "use the HTTP port, which is usually {port}: {scheme}://USER:PASSWORD@HOST:{port}/DATABASE"
            ),
        ));
    }
    let by_scheme = match scheme.rsplit(['+', ':']).next() {
        Some("https" | "clickhouses") => Some(true),
        Some("http") if is_http => Some(false),
        _ => None,
    };
    let by_options = match tls {
        None => None,
        Some(Tls::Disabled) => Some(false),
        Some(Tls::VerifyCa | Tls::VerifyIdentity) => Some(true),
        Some(_) => {
            return Err(problem(
                "the options of the ClickHouse URL ask for TLS that is optional or not verified",
                "use https://, which is always verified, and give a CA of your own with --clickhouse-ca; \
                 if the certificate names no host, add ?ssl-mode=VERIFY_CA",
            ));
        }
    };
    if by_scheme.zip(by_options).is_some_and(|(one, other)| one != other) {
        return Err(problem(
            "the scheme of the ClickHouse URL and its `secure` or `ssl` option disagree about TLS",
            "leave the option out, and start the URL with https:// or http://",
        ));
    }
    Ok(match by_scheme.or(by_options).unwrap_or(matches!(port, Some(443 | 8443))) {
        true => ("https", port.unwrap_or(if is_http { 443 } else { 8443 })),
        false => ("http", port.unwrap_or(if is_http { 80 } else { 8123 })),
    })
}

fn needs_escaping(credentials: &str) -> bool {
    let is_escape =
        |rest: &str| rest.get(..2).is_some_and(|digits| digits.chars().all(|c| c.is_ascii_hexdigit()));
    credentials.contains(['@', '#', '/', '?', '\\'])
        || !credentials.split('%').skip(1).all(is_escape)
        || percent_decode_str(credentials).decode_utf8().is_err()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(kind: &Kind, url: &str) -> String {
        kind.parse(url).err().unwrap_or_else(|| panic!("{url} was accepted")).to_string()
    }

    #[test]
    fn the_scheme_the_port_and_the_options_choose_between_http_and_https() {
        for (url, base) in [
            ("http://h", "http://h/"),
            ("https://h", "https://h/"),
            ("http://h:9000", "http://h:9000/"),
            ("clickhouse://h", "http://h:8123/"),
            ("clickhouse://h:80", "http://h/"),
            ("clickhouse://h:8443", "https://h:8443/"),
            ("clickhouse://h?secure", "https://h:8443/"),
            ("clickhouses://h", "https://h:8443/"),
            ("clickhouse+http://h:1/db?protocol=https", "https://h:1/"),
            ("clickhousedb+connect://h:1", "http://h:1/"),
            ("jdbc:ch:https://h:1", "https://h:1/"),
            ("JDBC:ClickHouse://h:1/db?ssl=true&sslmode=strict", "https://h:1/"),
        ] {
            assert_eq!(CLICKHOUSE.parse(url).unwrap().base.as_str(), base, "{url}");
        }
    }

    #[test]
    fn credentials_can_be_options() {
        let url = MYSQL.parse("jdbc:mysql://h/app?user=me@corp&password=a+b%26c@d").unwrap();
        assert_eq!((url.user.as_str(), url.password.as_deref()), ("me@corp", Some("a+b&c@d")));
        assert_eq!(url.address(), "h:3306");
    }

    #[test]
    fn what_is_ambiguous_is_named_without_its_value() {
        for (kind, url, cause) in [
            (&MYSQL, "mysql://u:SECRET@h/app?password=SECRET2", "another password"),
            (&MYSQL, "mysql://u:a?SECRET=b@h/app", "unescaped"),
            (&MYSQL, "mysql://u@h/app?password=a#SECRET", "unescaped"),
            (&MYSQL, "mysql://u@h/app?password=a&SECRET", "without a value"),
            (&MYSQL, "jdbc:mysql://a:1,b:2/app", "several hosts"),
            (&MYSQL, "mysql+srv://u@h/app", "SRV"),
            (&CLICKHOUSE, "clickhouse://u:SECRET@h:9440", "9440"),
            (&CLICKHOUSE, "http://h?secure=true", "disagree"),
            (&CLICKHOUSE, "https://h?skip_verify=true", "not verified"),
        ] {
            let said = refusal(kind, url);
            assert!(said.contains(cause) && !said.contains("SECRET"), "{url}: {said}");
        }
    }

    #[test]
    fn a_server_is_its_host_and_port() {
        let used = MYSQL.parse("mysql://a@localhost/one").unwrap();
        assert_eq!(MYSQL.other_server(Some("mariadb://b@127.0.0.1:3306/two"), &used), None);
        assert_eq!(
            MYSQL.other_server(Some("mysql://a@127.0.0.2/one"), &used).as_deref(),
            Some("127.0.0.2:3306")
        );
        assert!(MYSQL.other_server(Some("mysql://a@localhost:3307/one"), &used).is_some());
    }
}
