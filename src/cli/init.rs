//! `clickferry init`

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use toml::Table;

use super::args::{Global, InitFlags};
use super::config::{Config, DEFAULT_PATH, read_text};
use super::endpoint::{CLICKHOUSE, MYSQL};
use super::{Exit, password, settings, url_options};
use crate::commands::connect::{Settings, SourceAddress, servers};
use crate::commands::planning::{inspect, parents};
use crate::plan::job::{KeyFollowing, Selection};
use crate::problem::problem;
use crate::report::init::{self, Draft};
use crate::source::Source;
use crate::source::mysql::endpoint::Tls;
use crate::tls::TlsFiles;
use crate::{cancel, console};

pub fn run(global: &Global, flags: &InitFlags) -> Result<Exit> {
    let path = global.config.as_deref().unwrap_or(Path::new(DEFAULT_PATH));
    if path.symlink_metadata().is_ok() && !flags.force {
        return Err(problem(
            format!("{} exists already", path.display()),
            "pass --force to overwrite it, or --config PATH to write another",
        ));
    }
    // The old file may be the only way to the servers. One that does not load is just replaced.
    let (config, old) = match Config::load(Some(path)) {
        Ok(config) => (Config { tables: Default::default(), ..config }, read_text(path)?.parse()?),
        Err(_) => (Config { path: path.into(), ..Config::default() }, Table::new()),
    };
    let selection = settings::selection_or_all(&flags.scope, &config)?;
    let settings = settings::settings(global, &config)?;
    let (source, target) = settings.open_mysql()?;
    let selection = with_parents(&source, selection)?;
    let tables = inspect::resolved_tables(&source, &target, &selection)?;
    if let Some(first) = tables.first().filter(|_| selection.tenant_column.is_some())
        && tables.iter().all(|table| matches!(table.tenant_column(), Ok(None)))
    {
        return Err(first.no_tenant_column().into());
    }
    let (mysql, clickhouse) = connection_keys(global, &config, &settings, &old)?;
    let draft = Draft {
        source: &source.reader.server,
        servers: servers(&source, &target),
        mysql,
        clickhouse,
        tables,
        guesses: selection.guesses,
    };
    cancel::check()?;
    let file = if flags.force { File::create(path) } else { File::create_new(path) };
    file.and_then(|mut file| file.write_all(draft.to_toml().as_bytes())).map_err(|error| {
        problem(format!("cannot write {}: {error}", path.display()), "check the folder and its permissions")
    })?;
    init::print(global.format, path, &draft);
    for variable in
        [&draft.mysql, &draft.clickhouse].iter().filter_map(|keys| keys.get("password_env")?.as_str())
    {
        if std::env::var_os(variable).is_none() {
            console::note(&format!("no password was written; to use the config's URL, export {variable}"));
        }
    }
    Ok(Exit::Fine)
}

/// Follows the foreign keys. A child's section needs those of its parents, so they are selected too.
fn with_parents(source: &dyn Source, selection: Selection) -> Result<Selection> {
    let mut found =
        parents::resolve(source, &Selection { key_following: KeyFollowing::Guessing, ..selection })?;
    let Some(mut names) = found.tables.clone() else { return Ok(found) };
    for column in names.clone().iter().filter_map(|name| found.inherited(name)) {
        names.extend(column.links().map(|link| link.parent.name.clone()));
    }
    found.tables = Some(settings::distinct(&names));
    parents::resolve(source, &found)
}

/// The keys of the two server sections: the old file's, under what this run was given.
fn connection_keys(
    global: &Global,
    config: &Config,
    settings: &Settings,
    old: &Table,
) -> Result<(Table, Table)> {
    let (SourceAddress::Mysql(source), target) = (&settings.source, &settings.clickhouse) else {
        anyhow::bail!("a config names a MySQL server")
    };
    let section = |name: &str, url: String, tls: Option<Tls>, files: TlsFiles| -> Result<Table> {
        let mut keys = old.get(name).and_then(|keys| keys.as_table()).cloned().unwrap_or_default();
        let mode = tls.and_then(url_options::ssl_mode).map(|mode| format!("?ssl-mode={mode}"));
        keys.insert("url".into(), (url + &mode.unwrap_or_default()).into());
        for (key, path) in files.named() {
            keys.insert(key.into(), std::path::absolute(path)?.to_string_lossy().as_ref().into());
        }
        Ok(keys)
    };
    let given = settings::mysql_url(global, config)?;
    let mode = source.asked_tls.filter(|_| given.tls.is_some());
    let url = plain_url(&format!("mysql://{}", source.address()), &source.user, &source.database);
    let mut mysql = section("mysql", url, mode, global.mysql_tls_files().or(given.tls_files))?;
    if source.asked_tls.is_none() {
        mysql.remove("tls");
    }
    let files = global.clickhouse_tls_files().or(settings::clickhouse_url(global, config)?.tls_files);
    let url = plain_url(target.url.as_str(), &target.user, &target.database);
    let mut clickhouse = section("clickhouse", url, target.accepts_any_host.then_some(Tls::VerifyCa), files)?;
    // What the old file said of other servers must not pass for a fact about these.
    if source.path_is_for.is_some() {
        mysql.retain(|key, _| !["address_from_clickhouse", "named_collection"].contains(&key));
    } else if let Some(address) =
        source.address_from_clickhouse.as_deref().filter(|_| source.named_collection.is_none())
    {
        mysql.remove("named_collection");
        mysql.insert("address_from_clickhouse".into(), address.into());
    }
    if clickhouse.remove("shard_urls").is_some() && !settings.layout.shard_urls.is_empty() {
        let urls = settings
            .layout
            .shard_urls
            .iter()
            .map(|shard| plain_url(shard.url.as_str(), &shard.user, &shard.database));
        clickhouse.insert("shard_urls".into(), urls.collect::<Vec<_>>().into());
    }
    let in_my_cnf = password::my_cnf().is_ok_and(|(_, own)| own.as_deref() == Some(source.password.expose()));
    for (keys, kind, needs_one) in [
        (&mut mysql, MYSQL, !source.password.expose().is_empty() && !in_my_cnf),
        (&mut clickhouse, CLICKHOUSE, !target.password.expose().is_empty()),
    ] {
        if needs_one && !keys.keys().any(|key| key.starts_with("password_")) {
            keys.insert("password_env".into(), kind.password_variable.into());
        }
    }
    Ok((mysql, clickhouse))
}

/// A URL with neither a password nor options. `base` is its scheme, host and port.
fn plain_url(base: &str, user: &str, database: &str) -> String {
    let encode = |part| percent_encoding::utf8_percent_encode(part, RESERVED);
    let (scheme, address) = base.trim_end_matches('/').split_once("://").unwrap_or_default();
    format!("{scheme}://{}@{address}/{}", encode(user), encode(database))
}

const RESERVED: &percent_encoding::AsciiSet =
    &percent_encoding::NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');
