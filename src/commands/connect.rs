//! Opening both ends.

use anyhow::Result;

use super::homes::Spread;
use crate::plan::cast::Servers;
use crate::problem::problem;
use crate::source::Source;
use crate::source::iceberg::Iceberg;
use crate::source::iceberg::location::Location;
use crate::source::mysql::Mysql;
use crate::source::mysql::connect::directly;
use crate::source::mysql::endpoint::MysqlEndpoint;
use crate::target::http::ClickhouseEndpoint;
use crate::target::{Layout, Target};
use crate::{cancel, parallel};

#[derive(Debug, Clone)]
pub enum SourceAddress {
    Mysql(MysqlEndpoint),
    Iceberg(Location),
}

#[derive(Debug, Clone)]
pub struct Settings {
    pub source: SourceAddress,
    pub clickhouse: ClickhouseEndpoint,
    pub spread: Spread,
    pub layout: Layout,
}

impl Settings {
    pub fn open(&self) -> Result<(Box<dyn Source>, Target)> {
        match &self.source {
            SourceAddress::Mysql(_) => {
                self.open_mysql().map(|(mysql, target)| (Box::new(mysql) as _, target))
            }
            SourceAddress::Iceberg(location) => {
                let target = self.target()?;
                Ok((Box::new(Iceberg::open(&target.clickhouse, location)?), target))
            }
        }
    }

    /// For the commands that take no other source.
    pub fn open_mysql(&self) -> Result<(Mysql, Target)> {
        let SourceAddress::Mysql(endpoint) = &self.source else {
            return Err(problem("this command looks at MySQL", "leave out --iceberg"));
        };
        let (direct, target) = parallel::both(|| directly(endpoint), || self.target());
        cancel::check()?;
        let target = target?;
        Ok((Mysql::new(endpoint, direct, &target.clickhouse)?, target))
    }

    /// The same target, with another database or server as its source.
    pub fn at(&self, endpoint: &MysqlEndpoint) -> Self {
        Self { source: SourceAddress::Mysql(endpoint.clone()), ..self.clone() }
    }

    pub fn target(&self) -> Result<Target> {
        Target::open(&self.clickhouse, &self.layout)
    }
}

pub fn servers<'a>(source: &dyn Source, target: &'a Target) -> Servers<'a> {
    Servers { source: source.place().dialect, clickhouse: &target.clickhouse.server }
}
