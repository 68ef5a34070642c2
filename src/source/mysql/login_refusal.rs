//! Why MySQL turned a login away, ours or ClickHouse's, and the way out.

use crate::problem::{Problem, Rejected};
use crate::source::mysql::endpoint::{MysqlEndpoint, Tls};
use crate::source::mysql::login::{
    CERTIFICATE_REFUSED, METHOD_UNSAFE, PASSWORD_REFUSED, TLS_FAILED, TLS_REQUIRED, UNKNOWN_METHOD,
};

const PASSWORD_EXPIRED: [u32; 2] = [1820, 1862];
/// By an administrator or after failed logins, in MySQL and in MariaDB.
const ACCOUNT_LOCKED: [u32; 3] = [3118, 3955, 4151];
const HOST_NOT_ALLOWED: u32 = 1130;
/// The account's login method is not loaded, is too old, or works only on the server's own socket.
const METHOD_UNUSABLE: [u32; 3] = [1524, 1251, 1698];
/// The server's limit, and two kinds of limit on one account.
const TOO_MANY_CONNECTIONS: [u32; 3] = [1040, 1203, 1226];
const INIT_CONNECT_FAILED: u32 = 1184;

/// The code and the words with which MySQL refused a connection of ours, if it answered at all.
pub fn of_ours(error: &anyhow::Error) -> Option<(u32, &str)> {
    let lasting = error.downcast_ref::<Rejected>().map(|error| (error.code, error.message.as_str()));
    let passing =
        error.downcast_ref::<mysql::MySqlError>().map(|error| (error.code.into(), error.message.as_str()));
    lasting.or(passing)
}

pub fn is_for_too_many(error: &anyhow::Error) -> bool {
    of_ours(error).is_some_and(|(code, _)| TOO_MANY_CONNECTIONS.contains(&code))
}

/// As [`of_ours`], out of ClickHouse's report. MySQL refuses either the connection or its first statement:
/// `ERROR 1862 : mysqlxx::ConnectionFailed: Your password ...`, `= 1820, mysqlxx::BadQuery: You must ...`
pub fn of_clickhouse(report: &str) -> Option<(u32, &str)> {
    const CLIENT_CODES: std::ops::Range<u32> = 2000..3000;
    let (before, message) = report
        .split_once(" : mysqlxx::ConnectionFailed: ")
        .or_else(|| report.split_once(", mysqlxx::BadQuery: "))?;
    let code = before.rsplit(' ').next()?.parse().ok().filter(|code| !CLIENT_CODES.contains(code))?;
    Some((code, message.split(" ((").next()?.split(" while executing").next()?))
}

/// MySQL's own code for an error, whether it came directly or through ClickHouse.
pub fn mysql_code(error: &anyhow::Error) -> Option<u32> {
    let rejected = error.downcast_ref::<Rejected>()?;
    Some(of_clickhouse(&rejected.message).map_or(rejected.code, |(code, _)| code))
}

/// `refused` says who refused whom, such as "MySQL at db:3306 refused user `reader`".
pub fn explain(refused: &str, code: u32, message: &str) -> Problem {
    let new_method = "ALTER USER ... IDENTIFIED WITH caching_sha2_password BY '...'";
    let hint = match code {
        _ if PASSWORD_EXPIRED.contains(&code) => {
            let hint = "give the account a new password: ALTER USER ... IDENTIFIED BY '...'";
            return Problem::new(format!("{refused}: its password has expired"), hint);
        }
        // For a user that it does not know, MySQL makes up a method, so as not to tell who exists.
        UNKNOWN_METHOD => {
            return Problem::new(
                format!(
                    "{refused}: it logs in by {message}, which clickferry lacks, or there is no such user"
                ),
                format!("check the user's name, or change its method: {new_method}"),
            );
        }
        _ if ACCOUNT_LOCKED.contains(&code) => "unlock the account: ALTER USER ... ACCOUNT UNLOCK".into(),
        HOST_NOT_ALLOWED => {
            "create the user for that host: CREATE USER ...@'HOST', and grant it SELECT".into()
        }
        _ if METHOD_UNUSABLE.contains(&code) => format!("change the account's login method: {new_method}"),
        _ if TOO_MANY_CONNECTIONS.contains(&code) => "try again later, or have that limit raised".into(),
        INIT_CONNECT_FAILED => "correct MySQL's init_connect, or grant this user what it needs".into(),
        _ => "MySQL was reached, so its administrator has to let this login through".into(),
    };
    Problem::new(format!("{refused}: {message} (error {code})"), hint)
}

/// As [`explain`], with the causes that lie in our own settings.
pub fn explain_ours(endpoint: &MysqlEndpoint, code: u32, message: &str) -> Problem {
    let (address, user) = (endpoint.address(), &endpoint.user);
    let check_password = "check the user and password in the MySQL URL, or in the [mysql] password settings";
    let allow_tls = "take `tls = false` out of the config, and any option that turns TLS off out of the URL";
    let tls = endpoint.tls();
    match code {
        PASSWORD_REFUSED if tls == Tls::Disabled => Problem::new(
            format!(
                "MySQL at {address} refused the password of user `{user}`, or that user requires TLS, which is turned off"
            ),
            format!("{check_password}; or {allow_tls}"),
        ),
        PASSWORD_REFUSED => Problem::new(
            format!("MySQL at {address} refused the password of user `{user}`"),
            format!(
                "{check_password}; the account must be for this host, and get any client certificate that it requires (--mysql-cert)"
            ),
        ),
        CERTIFICATE_REFUSED => Problem::new(
            format!("MySQL at {address} turned down the client certificate: {message}"),
            "give --mysql-cert a current certificate from the CA in the server's ssl_ca",
        ),
        METHOD_UNSAFE => Problem::new(
            format!(
                "MySQL at {address} asks for the password of user `{user}` itself ({message}), which is sent only to a verified host"
            ),
            "use the host name on its certificate with ?ssl-mode=VERIFY_IDENTITY in the URL, and give any CA of its own with --mysql-ca",
        ),
        TLS_REQUIRED if tls == Tls::Disabled => {
            Problem::new(format!("MySQL at {address} requires TLS, which is turned off"), allow_tls)
        }
        TLS_REQUIRED => Problem::new(
            format!("MySQL at {address} requires TLS, but offers none that works with ours"),
            "have the server offer TLS 1.2 or later",
        ),
        TLS_FAILED if tls < Tls::VerifyCa => Problem::new(
            format!("cannot use TLS to MySQL at {address}: {message}"),
            "have the server offer TLS 1.2 or later, or allow a connection in clear with ssl-mode=PREFERRED in the URL",
        ),
        TLS_FAILED => Problem::new(
            format!("cannot trust MySQL at {address}: {message}"),
            "give the CA that signed its certificate with --mysql-ca, and use the host name on the certificate; \
             if it names no host, also add ?ssl-mode=VERIFY_CA to the URL",
        ),
        _ => explain(&format!("MySQL at {address} refused user `{user}`"), code, message),
    }
}
