//! clickferry.toml.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;

use crate::mask::{KEY_VARIABLE, MaskKey};
use crate::plan::options::TableOptions;
use crate::problem::{nearest_hint, problem};
use crate::schema::clickhouse::syntax;

pub const DEFAULT_PATH: &str = "clickferry.toml";
/// Both are far beyond real use. Parsing takes memory and stack in proportion to them.
const MOST_MEGABYTES: u64 = 8;
const DEEPEST_NESTING: usize = 100;

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    #[serde(skip)]
    pub path: PathBuf,
    pub mysql: MysqlSection,
    pub clickhouse: ClickhouseSection,
    pub tables: BTreeMap<String, TableOptions>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct MysqlSection {
    pub url: Option<String>,
    pub password_env: Option<String>,
    pub password_file: Option<PathBuf>,
    pub password_command: Option<Vec<String>>,
    pub tls: Option<bool>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub databases: Option<String>,
    pub shard_urls: Vec<String>,
    pub address_from_clickhouse: Option<String>,
    pub named_collection: Option<String>,
    pub tunnel: Option<Vec<String>>,
    pub tunnel_timeout: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ClickhouseSection {
    pub url: Option<String>,
    pub password_env: Option<String>,
    pub password_file: Option<PathBuf>,
    pub password_command: Option<Vec<String>>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub work_database: Option<String>,
    pub cluster: Option<String>,
    pub shard_urls: Vec<String>,
    pub tunnel: Option<Vec<String>>,
    pub tunnel_timeout: Option<String>,
}

impl Config {
    /// Without a path, the default file if there is one.
    pub fn load(named: Option<&Path>) -> Result<Self> {
        let path = named.unwrap_or(Path::new(DEFAULT_PATH));
        if named.is_none() && !path.exists() {
            return Ok(Self { path: path.into(), ..Self::default() });
        }
        let text = read_text(path)?;
        let config = toml::from_str(&text).map_err(|error| invalid(path, &text, &error))?;
        let mut config = Self { path: path.into(), ..config };
        let mask_key = std::env::var(KEY_VARIABLE).ok().and_then(|text| MaskKey::new(&text));
        config.tables.values_mut().for_each(|table| table.mask_key = mask_key.clone());
        config.check_sql().and_then(|()| config.check_parents()).map(|()| config)
    }

    fn check_parents(&self) -> Result<()> {
        for (table, options) in &self.tables {
            let (fault, hint) = match &options.parent {
                Some(_) if options.shared => (
                    "has both `parent` and `shared`",
                    "keep `parent` to copy it by tenant, or `shared` to copy it whole",
                ),
                None if !options.via.is_empty() || !options.parent_key.is_empty() => (
                    "has `via` or `parent_key`, and no `parent`",
                    "set `parent` to the table that it refers to",
                ),
                _ => continue,
            };
            return Err(problem(format!("{}: tables.{table} {fault}", self.path.display()), hint));
        }
        Ok(())
    }

    /// Refuses the keys that hold SQL if they are empty or absurdly nested.
    fn check_sql(&self) -> Result<()> {
        for (table, options) in &self.tables {
            let of_table = [
                ("where", &options.condition),
                ("engine", &options.engine),
                ("order_by", &options.order_by),
                ("partition_by", &options.partition_by),
            ];
            let of_columns = options.columns.iter().flat_map(|(name, column)| {
                [("from", &column.from), ("type", &column.created_type)]
                    .map(|(key, sql)| (format!("columns.{name}.{key}"), sql))
            });
            for (key, sql) in of_table.map(|(key, sql)| (key.to_owned(), sql)).into_iter().chain(of_columns) {
                let (fault, hint) = match sql {
                    Some(sql) if sql.trim().is_empty() => ("is empty".into(), "leave that key out"),
                    Some(sql) if syntax::depth(sql) > DEEPEST_NESTING => (
                        format!("nests its brackets more than {DEEPEST_NESTING} deep"),
                        "write it with fewer levels",
                    ),
                    _ => continue,
                };
                return Err(problem(format!("{}: tables.{table}.{key} {fault}", self.path.display()), hint));
            }
        }
        Ok(())
    }

    /// A path in the config is relative to the config.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }
}

/// A text file, without the byte order mark and line ends of Windows.
pub fn read_text(path: &Path) -> Result<String> {
    as_text(&path.display().to_string(), File::open(path).and_then(read_limited))
}

/// The same for what was read from `name`.
pub fn as_text(name: &str, read: io::Result<String>) -> Result<String> {
    let text = read.map_err(|error| {
        let hint = match error.kind() {
            io::ErrorKind::InvalidData => "save it as UTF-8",
            io::ErrorKind::FileTooLarge => "check that the path names the right file",
            _ => "check the path and its permissions",
        };
        problem(format!("cannot read {name}: {error}"), hint)
    })?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Reads text to its end, or gives up at a limit, since a device or a pipe may have no end.
pub fn read_limited(source: impl Read) -> io::Result<String> {
    let (mut bytes, limit) = (Vec::new(), MOST_MEGABYTES << 20);
    if source.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        let why = format!("it is larger than the limit of {MOST_MEGABYTES} MB");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    // PowerShell's `>` writes UTF-16.
    let Some(pairs) = bytes.strip_prefix(b"\xff\xfe") else { return io::read_to_string(&bytes[..]) };
    let units = pairs.as_chunks().0.iter().map(|pair| u16::from_le_bytes(*pair));
    char::decode_utf16(units)
        .collect::<Result<_, _>>()
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// The parser's own report quotes the line, which may hold a password.
fn invalid(path: &Path, text: &str, error: &toml::de::Error) -> anyhow::Error {
    let line = error
        .span()
        .and_then(|span| text.get(..span.start))
        .map_or(1, |before| before.matches('\n').count() + 1);
    let (place, message) = (format!("{}, line {line}", path.display()), error.message());
    let names: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    match &names[..] {
        [unknown, known @ ..] if message.starts_with("unknown field") => {
            problem(format!("{place}: unknown key `{unknown}`"), nearest_hint(unknown, known.iter().copied()))
        }
        [unknown, known @ ..] if message.starts_with("unknown variant") => problem(
            format!("{place}: unknown value `{unknown}`"),
            nearest_hint(unknown, known.iter().copied()),
        ),
        _ => {
            let message = match message.split_once(", expected ") {
                Some((_, expected)) if message.starts_with("invalid ") => format!("expected {expected}"),
                _ => message.into(),
            };
            let is_invisible = |c: &char| c.is_whitespace() && !c.is_ascii();
            let hint = match text.lines().nth(line - 1).and_then(|line| line.chars().find(is_invisible)) {
                Some(space) => {
                    format!("that line holds U+{:04X}, which only looks like a space", u32::from(space))
                }
                None => "correct that line; docs/configuration.md lists every key".into(),
            };
            problem(format!("{place}: {message}"), hint)
        }
    }
}
