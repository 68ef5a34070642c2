//! Where an Iceberg table is, and the SQL by which ClickHouse finds it.

use std::fmt;

use crate::problem::Problem;
use crate::schema::clickhouse::table::TableName;
use crate::schema::clickhouse::{quote, syntax};
use crate::secret::Password;
use crate::target::connection::PASSWORD_PARAMETER;

pub const S3_VARIABLES: [&str; 2] = ["CLICKFERRY_S3_ACCESS_KEY_ID", "CLICKFERRY_S3_SECRET_ACCESS_KEY"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Place {
    /// A folder on ClickHouse's machine.
    Folder(String),
    S3(String),
    /// A table of a DataLakeCatalog database, or one with an Iceberg engine.
    Table(TableName),
}

#[derive(Debug, Clone)]
pub struct Location {
    pub place: Place,
    /// Without a key, ClickHouse uses its own credentials for S3.
    pub access_key: Option<String>,
    pub secret: Password,
}

impl Place {
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let forms =
            "give a folder on ClickHouse's machine, an s3:// or https:// URL, or DATABASE.TABLE of a catalog";
        let text = text.trim();
        let bare = text.strip_prefix("file://").unwrap_or(text).trim_end_matches('/');
        if text.contains("://")
            && (text.contains('?') || text.split('/').nth(2).is_some_and(|host| host.contains('@')))
        {
            return Err(Problem::new(
                "the --iceberg URL holds credentials or a query",
                format!("put the key in {}", S3_VARIABLES.join(" and ")),
            ));
        }
        // ClickHouse would take these for patterns, and read other tables' metadata.
        if bare.contains(['*', '?', '{', '}']) {
            return Err(Problem::new(format!("--iceberg {text} holds a wildcard"), "name one table"));
        }
        match (bare.split_once("://"), syntax::split_once(bare, ".")) {
            (Some(("s3" | "s3a", path)), _) => Ok(Self::S3(format!("s3://{path}"))),
            (Some(("http" | "https", _)), _) => Ok(Self::S3(bare.into())),
            (None, _) if text.contains('/') => Ok(Self::Folder(bare.into())),
            (None, Some((database, table))) => {
                Ok(Self::Table(TableName::new(syntax::unquote(database), syntax::unquote(table))))
            }
            (None, None) if !bare.is_empty() => Ok(Self::Folder(bare.into())),
            _ => Err(Problem::new(format!("--iceberg {text} is no Iceberg location"), forms)),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) | Self::S3(path) => f.write_str(path),
            Self::Table(name) => name.fmt(f),
        }
    }
}

impl Location {
    /// What to put after FROM for the table's rows.
    pub fn rows(&self) -> String {
        match &self.place {
            Place::Folder(path) => format!("icebergLocal({})", quote::text(&format!("{path}/"))),
            Place::S3(url) => format!("icebergS3({}{})", quote::text(&format!("{url}/")), self.credentials()),
            Place::Table(name) => name.sql(),
        }
    }

    /// What to put after FROM for files of the metadata folder. A catalog does not show them.
    pub fn metadata(&self, files: &str, format: &str) -> Option<String> {
        let (function, root, credentials) = match &self.place {
            Place::Folder(path) => ("file", path, String::new()),
            Place::S3(url) => ("s3", url, self.credentials()),
            Place::Table(_) => return None,
        };
        Some(format!(
            "{function}({}{credentials}, '{format}')",
            quote::text(&format!("{root}/metadata/{files}"))
        ))
    }

    fn credentials(&self) -> String {
        self.access_key
            .as_ref()
            .map(|key| format!(", {}, {PASSWORD_PARAMETER}", quote::text(key)))
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_three_forms_are_told_apart() {
        let parse = |text| Place::parse(text).unwrap();
        assert_eq!(parse("file:///lake/v1.2/orders/"), Place::Folder("/lake/v1.2/orders".into()));
        assert_eq!(parse("s3a://lake/orders"), Place::S3("s3://lake/orders".into()));
        for text in ["glue.sales.orders", "glue.`sales.orders`"] {
            assert_eq!(parse(text), Place::Table(TableName::new("glue", "sales.orders")));
        }
        assert!(!Place::parse("https://key:hunter2@host/lake").unwrap_err().cause.contains("hunter2"));
    }
}
