//! Flags beat variables, which beat the config.

use anyhow::Result;

use super::args::{Global, ScopeFlags};
use super::config::Config;
use super::endpoint::{CLICKHOUSE, Kind, MYSQL, Parsed};
use super::password::{self, Sources};
use super::tunnel;
use crate::commands::connect::{Settings, SourceAddress};
use crate::commands::homes::{ANY_DATABASE, DatabaseNames, Spread};
use crate::plan::job::{KeyFollowing, Selection};
use crate::problem::problem;
use crate::secret::Password;
use crate::source::iceberg::location::{Location, Place, S3_VARIABLES};
use crate::source::mysql::endpoint::{MysqlEndpoint, Tls};
use crate::target::Layout;
use crate::target::http::ClickhouseEndpoint;
use crate::tls::TlsFiles;
use crate::{console, parallel};

/// Both ends, with their tunnels up.
pub fn settings(global: &Global, config: &Config) -> Result<Settings> {
    if let Some(place) = &global.iceberg {
        return combine(global, config, SourceAddress::Iceberg(iceberg(place)?), clickhouse(global, config)?);
    }
    let (source, target) = (mysql_endpoint(global, config)?, clickhouse_endpoint(global, config)?);
    let (mysql, clickhouse) = parallel::both(
        || tunnel::to_mysql(global, config, &source),
        || tunnel::to_clickhouse(global, config, &target),
    );
    clickhouse.and(mysql).and_then(|()| combine(global, config, SourceAddress::Mysql(source), target))
}

/// The operator's own AWS variables are left alone: they are for tunnels, not for ClickHouse.
fn iceberg(place: &str) -> Result<Location> {
    let [access_key, secret] =
        S3_VARIABLES.map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()));
    if access_key.is_some() != secret.is_some() {
        return Err(problem(
            format!("only one of {} is set", S3_VARIABLES.join(" and ")),
            "set both, or neither to let ClickHouse use its own credentials",
        ));
    }
    Ok(Location {
        place: Place::parse(place)?,
        access_key,
        secret: Password::new(secret.unwrap_or_default()),
    })
}

/// MySQL alone, with its tunnel up.
pub fn mysql(global: &Global, config: &Config) -> Result<MysqlEndpoint> {
    let endpoint = mysql_endpoint(global, config)?;
    tunnel::to_mysql(global, config, &endpoint).map(|()| endpoint)
}

/// ClickHouse alone, with its tunnel up.
pub fn clickhouse(global: &Global, config: &Config) -> Result<ClickhouseEndpoint> {
    let endpoint = clickhouse_endpoint(global, config)?;
    tunnel::to_clickhouse(global, config, &endpoint).map(|()| endpoint)
}

pub fn combine(
    global: &Global,
    config: &Config,
    source: SourceAddress,
    clickhouse: ClickhouseEndpoint,
) -> Result<Settings> {
    let spread = match &source {
        SourceAddress::Mysql(main) => spread(global, config, main)?,
        SourceAddress::Iceberg(_) => Spread::default(),
    };
    Ok(Settings { layout: layout_with_shards(global, config, &clickhouse)?, spread, source, clickhouse })
}

/// `--mysql` names one server, and so sets the config's shards aside. A shard without a password has that of `main`'s user.
fn spread(global: &Global, config: &Config, main: &MysqlEndpoint) -> Result<Spread> {
    let shard = |url: &String| {
        let url = MYSQL.parse(url)?;
        let is_same_user = url.user.is_empty() || url.user == main.user;
        let password = url.password.clone().or_else(|| is_same_user.then(|| main.password.expose().into()));
        let (user, tls_files) = (
            if is_same_user { main.user.clone() } else { url.user.clone() },
            url.tls_files.map(|path| config.resolve(path)),
        );
        endpoint_of(global, config, Parsed { user, password, tls_files, ..url })
    };
    let urls = if global.typed.mysql { &[][..] } else { &config.mysql.shard_urls };
    Ok(Spread {
        databases: databases(global, config).map(DatabaseNames::parse).transpose()?,
        shards: urls.iter().map(shard).collect::<Result<_>>()?,
    })
}

fn databases<'a>(global: &'a Global, config: &'a Config) -> Option<&'a str> {
    global.databases.as_deref().or(config.mysql.databases.as_deref())
}

pub fn layout_with_shards(
    global: &Global,
    config: &Config,
    clickhouse: &ClickhouseEndpoint,
) -> Result<Layout> {
    let shard = |shard: Parsed| {
        let own_user = !shard.user.is_empty() && shard.user != clickhouse.user;
        let shared_password = || if own_user { Password::default() } else { clickhouse.password.clone() };
        Ok(ClickhouseEndpoint {
            url: shard.base,
            password: shard.password.map_or_else(shared_password, Password::new),
            user: if own_user { shard.user } else { clickhouse.user.clone() },
            database: shard.database.unwrap_or_else(|| "default".into()),
            tls_files: usable(
                shard.tls_files.map(|path| config.resolve(path)).or(clickhouse.tls_files.clone()),
            )?,
            accepts_any_host: shard.tls.map_or(clickhouse.accepts_any_host, |tls| tls == Tls::VerifyCa),
        })
    };
    let shard_urls = shard_urls(global, config)?.into_iter().map(shard).collect::<Result<_>>()?;
    Ok(Layout { shard_urls, ..layout(global, config) })
}

/// Without the shards' URLs.
pub fn layout(global: &Global, config: &Config) -> Layout {
    let cluster = global.cluster.clone().or_else(|| config.clickhouse.cluster.clone());
    Layout { work_database: config.clickhouse.work_database.clone(), cluster, shard_urls: Vec::new() }
}

/// The config's shards, unless the URL in use names a server that is not known to be of their
/// cluster. A copy into that server would delete rows on these.
fn shard_urls(global: &Global, config: &Config) -> Result<Vec<Parsed>> {
    let shards: Vec<Parsed> =
        config.clickhouse.shard_urls.iter().map(|url| CLICKHOUSE.parse(url)).collect::<Result<_>>()?;
    let used = clickhouse_url(global, config)?;
    let owner = config.clickhouse.url.clone().or_else(|| CLICKHOUSE.url_in_variable());
    match CLICKHOUSE.other_server(owner.as_deref(), &used) {
        Some(other) if !shards.is_empty() && !shards.iter().any(|shard| shard.is_same_server(&used)) => {
            console::note(&format!(
                "shard_urls is not used: it is for {other}, and this run is for {}",
                used.address()
            ));
            Ok(Vec::new())
        }
        _ => Ok(shards),
    }
}

pub fn mysql_url(global: &Global, config: &Config) -> Result<Parsed> {
    let configured = config.mysql.url.as_ref().or(config.mysql.shard_urls.first());
    url(&MYSQL, global.mysql.as_deref(), global.typed.mysql, configured.map(String::as_str), config)
}

pub fn clickhouse_url(global: &Global, config: &Config) -> Result<Parsed> {
    let configured = config.clickhouse.url.as_deref();
    url(&CLICKHOUSE, global.clickhouse.as_deref(), global.typed.clickhouse, configured, config)
}

/// An empty variable counts as unset. An empty flag does not: a script meant it to name a server.
fn url(
    kind: &Kind,
    given: Option<&str>,
    is_flag: bool,
    configured: Option<&str>,
    config: &Config,
) -> Result<Parsed> {
    if let Some(url) = given.filter(|url| is_flag || !url.trim().is_empty()) {
        return kind.parse(url);
    }
    let name = kind.server.to_lowercase();
    let url = kind.parse(configured.ok_or_else(|| {
        let hint = format!(
            "set {} to {}, or pass --{name}, or set url under [{name}] in the config",
            kind.url_variable, kind.example
        );
        problem(format!("no {} URL is set", kind.server), hint)
    })?)?;
    Ok(Parsed { tls_files: url.tls_files.map(|path| config.resolve(path)), ..url })
}

/// The server for which ClickHouse's path to MySQL was written, if it is not the one in `used`.
/// A path belongs to the URL that was set in the same place, or else to the only other one.
fn path_is_for(global: &Global, config: &Config, used: &Parsed) -> Option<String> {
    let (in_config, in_variable) = (config.mysql.url.clone(), MYSQL.url_in_variable());
    let has_path = config.mysql.address_from_clickhouse.is_some() || config.mysql.named_collection.is_some();
    let owner = match global.mysql_from_clickhouse {
        Some(_) if global.typed.mysql_from_clickhouse => None,
        Some(_) => in_variable.or(in_config),
        None => in_config.or(in_variable).filter(|_| has_path),
    };
    MYSQL.other_server(owner.as_deref(), used)
}

fn mysql_endpoint(global: &Global, config: &Config) -> Result<MysqlEndpoint> {
    endpoint_of(global, config, mysql_url(global, config)?)
}

fn endpoint_of(global: &Global, config: &Config, url: Parsed) -> Result<MysqlEndpoint> {
    let section = &config.mysql;
    let path_is_for = path_is_for(global, config, &url);
    let sources = Sources {
        section: "mysql",
        variable: MYSQL.password_variable,
        env: section.password_env.as_deref(),
        file: section.password_file.as_deref().map(|path| config.resolve(path)),
        command: section.password_command.as_deref(),
    };
    let (mut user, mut password) = (url.user, sources.read(url.password)?);
    if password.is_none() || user.is_empty() {
        let (own_user, own_password) = password::my_cnf()?;
        // Another user's password is not ours to send.
        let is_ours = user.is_empty() || own_user.as_ref().is_none_or(|own| *own == user);
        password = password.or(own_password.filter(|_| is_ours).map(Password::new));
        user = if user.is_empty() { own_user.unwrap_or_default() } else { user };
    }
    let incomplete = |part: &str| {
        problem(format!("the MySQL URL names no {part}"), format!("write it as {}", MYSQL.example))
    };
    let address = global.mysql_from_clickhouse.as_ref().or(section.address_from_clickhouse.as_ref());
    // Where the URL and the config both speak of TLS, the stricter one holds. A file on the command
    // line turns it on in any case.
    let configured_tls = section.tls.map(|is_on| if is_on { Tls::VerifyIdentity } else { Tls::Disabled });
    let asked_tls = url
        .tls
        .max(configured_tls)
        .filter(|&tls| tls != Tls::Disabled || global.mysql_tls_files().named().next().is_none());
    let configured = TlsFiles::new(&section.ca_file, &section.cert_file, &section.key_file)
        .map(|path| config.resolve(path));
    Ok(MysqlEndpoint {
        host: url.host,
        port: url.port,
        user: Some(user).filter(|user| !user.is_empty()).ok_or_else(|| incomplete("user"))?,
        password: password.unwrap_or_default(),
        database: url
            .database
            .or(databases(global, config).map(|_| ANY_DATABASE.into()))
            .ok_or_else(|| incomplete("database"))?,
        asked_tls,
        tls_files: usable(global.mysql_tls_files().or(url.tls_files).or(configured))?,
        path_is_for,
        address_from_clickhouse: address.map(|address| host_and_port(address)).transpose()?,
        named_collection: section.named_collection.clone().filter(|_| global.mysql_from_clickhouse.is_none()),
    })
}

fn usable(files: TlsFiles) -> Result<TlsFiles> {
    files.named().try_for_each(|(_, path)| crate::cli::config::read_text(path).map(drop))?;
    files.client_certificate().map(|_| files)
}

/// ClickHouse would take `|` and braces for a list of servers.
fn host_and_port(address: &str) -> Result<String> {
    let url = url::Url::parse(&format!("mysql://{}", address.trim())).ok();
    let url = url.filter(|url| {
        url.username().is_empty() && url.path().is_empty() && !address.contains(['|', '{', ','])
    });
    let address = url.and_then(|url| Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(3306))));
    address.ok_or_else(|| {
        problem(
            "MySQL's address from ClickHouse is not HOST:PORT",
            "write it as replica.internal:3306, with no scheme or user",
        )
    })
}

fn clickhouse_endpoint(global: &Global, config: &Config) -> Result<ClickhouseEndpoint> {
    let section = &config.clickhouse;
    let url = clickhouse_url(global, config)?;
    let configured = TlsFiles::new(&section.ca_file, &section.cert_file, &section.key_file)
        .map(|path| config.resolve(path));
    let given = global.clickhouse_tls_files().or(url.tls_files);
    if given.cert.is_some() && url.base.scheme() != "https" {
        return Err(problem(
            "a client certificate needs TLS, and the ClickHouse URL has none",
            "start it with https://",
        ));
    }
    let sources = Sources {
        section: "clickhouse",
        variable: CLICKHOUSE.password_variable,
        env: section.password_env.as_deref(),
        file: section.password_file.as_deref().map(|path| config.resolve(path)),
        command: section.password_command.as_deref(),
    };
    Ok(ClickhouseEndpoint {
        url: url.base,
        user: if url.user.is_empty() { "default".into() } else { url.user },
        password: sources.read(url.password)?.unwrap_or_default(),
        database: url.database.unwrap_or_else(|| "default".into()),
        tls_files: usable(given.or(configured))?,
        accepts_any_host: url.tls == Some(Tls::VerifyCa),
    })
}

pub fn selection(flags: &ScopeFlags, config: &Config) -> Result<Selection> {
    let named =
        if flags.table.is_empty() { config.tables.keys().cloned().collect() } else { distinct(&flags.table) };
    if named.is_empty() && !flags.all {
        return Err(problem(
            "no table is selected",
            "pass --table NAME or --all, or list tables in the config",
        ));
    }
    let listed = flags.tenants_from.as_deref().map(super::tenant_list::read).transpose()?;
    Ok(Selection {
        tables: (!flags.all).then_some(named),
        tenants: distinct(&[flags.tenant.clone(), listed.unwrap_or_default()].concat()),
        all_tenants: flags.all_tenants,
        configured: config.tables.clone(),
        tenant_column: flags.tenant_column.clone(),
        null_as: flags.null_as.clone(),
        key_following: if flags.follow_keys { KeyFollowing::Strict } else { KeyFollowing::Off },
        ..Selection::default()
    })
}

/// As [`selection`], but every base table where nothing names one.
pub fn selection_or_all(flags: &ScopeFlags, config: &Config) -> Result<Selection> {
    let all = flags.all || (flags.table.is_empty() && config.tables.is_empty());
    selection(&ScopeFlags { all, ..flags.clone() }, config)
}

pub fn distinct(names: &[String]) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    names.iter().filter(|name| seen.insert(*name)).cloned().collect()
}
