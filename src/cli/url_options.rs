//! The options after the `?` of a URL, as the common drivers spell them. No message here repeats
//! a value, since it may be a password.

use anyhow::Result;
use percent_encoding::percent_decode_str;

use crate::problem::problem;
use crate::source::mysql::endpoint::Tls;
use crate::tls::TlsFiles;

#[derive(Default)]
pub struct Options {
    pub user: Option<String>,
    pub password: Option<String>,
    pub database: Option<String>,
    pub tls_files: TlsFiles,
    pub tls: Option<Tls>,
}

/// What an option stands for.
enum Meaning {
    User,
    Password,
    Database,
    CaFile,
    CertFile,
    KeyFile,
    Charset,
    /// A value of `ssl-mode`, or a yes or no.
    TlsMode,
    /// A yes or no, with what each of the two asks of TLS.
    TlsSwitch {
        yes: Option<Tls>,
        no: Option<Tls>,
    },
    /// It tunes another driver, and has no bearing on which rows are read or how they travel.
    Harmless,
}

/// Options that concern only another driver's pools, caches, logs and types.
const HARMLESS: &str = "allowmultiqueries allownativepasswords allowpublickeyretrieval application_name \
    autocommit autoreconnect cacheprepstmts client_name collation compress compress_algorithm compression \
    connection_limit connectioncollation connectiontimezone createdatabaseifnotexist datestrings decompress \
    interpolateparams loc maxallowedpacket multiplestatements multistatements parsetime pool pool_recycle \
    pool_size prepstmtcachesize prepstmtcachesqllimit reconnect rewritebatchedstatements servertimezone \
    supportbignumbers tcpkeepalive timezone tinyint1isbit usecompression usecursorfetch \
    usejdbccomplianttimezoneshift uselegacydatetimecode useserverprepstmts useunicode zerodatetimebehavior";

/// Drivers differ in case and in what joins the words: `ssl-mode`, `ssl_mode`, `sslMode`.
fn plain(word: &str) -> String {
    word.to_lowercase().replace(['-', '_'], "")
}

fn meaning(name: &str) -> Option<Meaning> {
    let switch = |yes, no| Meaning::TlsSwitch { yes, no };
    Some(match plain(name).as_str() {
        "user" | "username" => Meaning::User,
        "password" | "passwd" => Meaning::Password,
        "database" | "db" | "dbname" => Meaning::Database,
        "sslca" | "sslrootcert" | "serversslcert" | "cacert" | "cacerts" => Meaning::CaFile,
        "sslcert" | "clientcert" => Meaning::CertFile,
        "sslkey" | "clientkey" | "clientcertkey" => Meaning::KeyFile,
        "charset" | "characterencoding" | "charactersetresults" | "encoding" => Meaning::Charset,
        "sslmode" | "ssl" | "tls" | "secure" | "sslaccept" | "protocol" => Meaning::TlsMode,
        "usessl" => switch(Some(Tls::Required), Some(Tls::Disabled)),
        "requiressl" => switch(Some(Tls::Required), None),
        "verifyservercertificate" | "sslverifycert" => switch(Some(Tls::VerifyCa), None),
        "sslverifyidentity" => switch(Some(Tls::VerifyIdentity), None),
        "ssldisabled" => switch(Some(Tls::Disabled), None),
        "skipverify" => switch(Some(Tls::Required), None),
        "verify" => switch(None, Some(Tls::Required)),
        name if name.ends_with("timeout") || HARMLESS.split(' ').any(|known| plain(known) == name) => {
            Meaning::Harmless
        }
        _ => return None,
    })
}

fn yes_or_no(value: &str) -> Option<bool> {
    match plain(value).as_str() {
        "" | "true" | "1" | "yes" | "on" => Some(true),
        "false" | "0" | "no" | "off" => Some(false),
        _ => None,
    }
}

const SSL_MODES: [(&str, Tls); 5] = [
    ("DISABLED", Tls::Disabled),
    ("PREFERRED", Tls::Preferred),
    ("REQUIRED", Tls::Required),
    ("VERIFY_CA", Tls::VerifyCa),
    ("VERIFY_IDENTITY", Tls::VerifyIdentity),
];

/// MySQL's own word for it.
pub fn ssl_mode(tls: Tls) -> Option<&'static str> {
    SSL_MODES.iter().find(|(_, mode)| *mode == tls).map(|(word, _)| *word)
}

/// A bare yes means verified TLS, as `tls = true` in the config does.
fn tls_mode(value: &str) -> Option<Tls> {
    Some(match plain(value).as_str() {
        "disabled" | "disable" | "http" => Tls::Disabled,
        "preferred" | "prefer" => Tls::Preferred,
        "required" | "require" | "trust" | "skipverify" | "acceptinvalidcerts" => Tls::Required,
        "verifyca" => Tls::VerifyCa,
        "verifyidentity" | "verifyfull" | "strict" | "https" | r#"{"rejectunauthorized":true}"# => {
            Tls::VerifyIdentity
        }
        _ if yes_or_no(value)? => Tls::VerifyIdentity,
        _ => Tls::Disabled,
    })
}

pub fn starts_with_option(query: &str) -> bool {
    query.split_once('=').is_some_and(|(name, _)| meaning(name).is_some())
}

impl Options {
    /// A `+` stays what it is: in a password it is far more likely than a space.
    pub fn parse(server: &str, query: &str) -> Result<Self> {
        let (mut options, mut asked) = (Self::default(), Vec::new());
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let value = percent_decode_str(value).decode_utf8_lossy().into_owned();
            let unclear = |hint: &str| {
                problem(format!("the {server} URL has a value of `{name}` that is not clear"), hint)
            };
            match meaning(name).ok_or_else(|| unknown(server, option))? {
                Meaning::User => options.user = Some(value),
                Meaning::Password => options.password = Some(value),
                Meaning::Database => options.database = Some(value),
                Meaning::CaFile => options.tls_files.ca = Some(value.into()),
                Meaning::CertFile => options.tls_files.cert = Some(value.into()),
                Meaning::KeyFile => options.tls_files.key = Some(value.into()),
                Meaning::Charset if plain(&value).starts_with("utf8") => {}
                Meaning::Charset => {
                    return Err(unclear(
                        "leave it out: text is read in each column's own character set, and arrives as UTF-8",
                    ));
                }
                Meaning::TlsMode => {
                    let modes = SSL_MODES.map(|(word, _)| word).join(", ");
                    let unclear = || unclear(&format!("write ssl-mode= and one of {modes}"));
                    asked.push((tls_mode(&value).ok_or_else(unclear)?, name));
                }
                Meaning::TlsSwitch { yes, no } => {
                    let is_yes = yes_or_no(&value).ok_or_else(|| unclear("write true or false"))?;
                    asked.extend(if is_yes { yes } else { no }.map(|tls| (tls, name)));
                }
                Meaning::Harmless => {}
            }
        }
        asked.sort();
        if let [(Tls::Disabled, off), .., (most, on)] = asked[..]
            && most != Tls::Disabled
        {
            return Err(problem(
                format!("in the {server} URL, `{off}` turns TLS off and `{on}` turns it on"),
                "keep one of them",
            ));
        }
        Ok(Self { tls: asked.last().map(|(tls, _)| *tls), ..options })
    }
}

/// Text without a `=` may be the end of a password that holds a `&`, and is not shown.
fn unknown(server: &str, option: &str) -> anyhow::Error {
    let which = match option.split_once('=') {
        Some((name, _)) => format!("the option `{name}`"),
        None => "an option without a value".into(),
    };
    problem(
        format!("the {server} URL has {which}, which clickferry does not know"),
        "leave it out; docs/servers.md lists the options, and an & in a password is written %26",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_driver_s_words_for_tls_are_understood() {
        for (query, expected) in [
            ("charset=utf8mb4&parseTime=true&connectTimeout=5", None),
            ("sslMode=DISABLED", Some(Tls::Disabled)),
            ("useSSL=false&verifyServerCertificate=false", Some(Tls::Disabled)),
            ("tls=preferred", Some(Tls::Preferred)),
            ("ssl_mode=required", Some(Tls::Required)),
            ("useSSL=true&requireSSL=true", Some(Tls::Required)),
            ("tls=skip-verify", Some(Tls::Required)),
            ("useSSL=true&verifyServerCertificate=true", Some(Tls::VerifyCa)),
            ("sslmode=verify-full", Some(Tls::VerifyIdentity)),
            ("ssl=true", Some(Tls::VerifyIdentity)),
            ("ssl=%7B%22rejectUnauthorized%22:true%7D", Some(Tls::VerifyIdentity)),
        ] {
            assert_eq!(Options::parse("MySQL", query).unwrap().tls, expected, "{query}");
        }
        for (word, mode) in SSL_MODES {
            assert_eq!((tls_mode(word), ssl_mode(mode)), (Some(mode), Some(word)));
        }
    }

    #[test]
    fn an_option_that_could_change_the_meaning_is_named() {
        for (query, name) in [
            ("charset=latin1", "`charset`"),
            ("ssl-mode=maybe", "`ssl-mode`"),
            ("ssl-crl=revoked.pem", "`ssl-crl`"),
            ("sessionVariables=sql_mode=ANSI", "`sessionVariables`"),
            ("unix_socket=/tmp/mysql.sock", "`unix_socket`"),
            ("useSSL=false&sslMode=REQUIRED", "`useSSL` turns TLS off"),
        ] {
            let said = Options::parse("MySQL", query).err().expect(query).to_string();
            assert!(said.contains(name), "{said}");
        }
    }
}
