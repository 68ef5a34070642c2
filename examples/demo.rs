//! A first copy and a refresh, on real servers: `cargo run --release --example demo`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clickferry_sandbox::{Pair, Sandbox, release_binary};

const SOURCE: &str = "
CREATE TABLE contacts (
  id           BIGINT UNSIGNED NOT NULL PRIMARY KEY,
  org_id       BIGINT NOT NULL,
  email        VARCHAR(190) NOT NULL,
  stage        ENUM('lead', 'trial', 'customer') NOT NULL,
  is_marketing TINYINT(1) NULL,
  revenue      DECIMAL(14, 2) NULL,
  raw_payload  JSON NULL,
  updated_at   TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6),
  INDEX (org_id)
);
INSERT INTO contacts (id, org_id, email, stage, is_marketing, revenue, raw_payload)
WITH RECURSIVE digits (d) AS (SELECT 0 UNION ALL SELECT d + 1 FROM digits WHERE d < 399)
SELECT n, IF(n % 4 = 0, 7, 42), CONCAT('user', n, '@example.com'), 1 + n % 3, NULLIF(n % 3, 2),
       IF(n % 5 = 0, NULL, CRC32(n) % 100000 / 100), JSON_OBJECT('visits', n % 97)
FROM (SELECT a.d * 400 + b.d + 1 AS n FROM digits a, digits b) numbers;
CREATE TABLE notes (
  id         BIGINT UNSIGNED NOT NULL PRIMARY KEY,
  contact_id BIGINT UNSIGNED NOT NULL,
  body       TEXT NOT NULL,
  FOREIGN KEY (contact_id) REFERENCES contacts (id) ON DELETE CASCADE
);
INSERT INTO notes SELECT id, id, CONCAT('Called ', email) FROM contacts WHERE id % 50 = 0;
ANALYZE TABLE contacts, notes";

const TARGET: &str = "
CREATE TABLE contacts (
  id           UInt64,
  org_id       Nullable(String),
  email        String,
  stage        LowCardinality(String),
  is_marketing UInt8,
  revenue      Nullable(Decimal(14, 2)),
  updated_at   DateTime64(6, 'UTC'),
  loaded_at    DateTime DEFAULT now()
) ENGINE = MergeTree ORDER BY id";

const OTHER_TENANT: &str =
    "INSERT INTO contacts (id, org_id, email) VALUES (900001, '420', 'other@example.com')";

const CHANGES: [&str; 2] = [
    "DELETE FROM contacts WHERE org_id = 42 AND id <= 1000",
    "UPDATE contacts SET stage = 'customer' WHERE org_id = 42 AND id % 100 = 1",
];

const SCOPE: &str = "--tenant 42 --table contacts";

/// Starts MySQL and ClickHouse, and copies one tenant between two tables that do not match.
#[derive(Parser)]
struct Options {
    /// Leave the servers up afterwards and print their URLs, until Enter or Ctrl-C
    #[arg(long)]
    keep: bool,
}

struct Demo {
    binary: PathBuf,
    pair: Pair,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let binary = release_binary();
    println!("# Starting MySQL and ClickHouse");
    let pair = Sandbox::start().database_named("app");
    pair.mysql(SOURCE);
    pair.clickhouse(TARGET);
    pair.clickhouse(OTHER_TENANT);

    let demo = Demo { binary, pair };
    demo.play()?;
    if options.keep {
        demo.hand_over()?;
    }
    Ok(())
}

impl Demo {
    fn play(&self) -> Result<()> {
        println!("\n# The two tables share a name and little else. Exit code 1 means drift.");
        self.clickferry("diff --table contacts", 1)?;

        println!("\n# A dry run prints the SQL and writes nothing.");
        self.clickferry(&format!("copy {SCOPE} --dry-run"), 0)?;

        println!("\n# The first copy.");
        self.clickferry(&format!("copy {SCOPE}"), 0)?;
        self.show_tenants("contacts");

        println!("\n# MySQL moves on.");
        for change in CHANGES {
            println!("mysql> {change};");
            self.pair.mysql(change);
        }
        self.clickferry(&format!("verify {SCOPE}"), 1)?;

        println!("\n# The same command refreshes. No row is doubled, and tenant 420 is untouched.");
        self.clickferry(&format!("copy {SCOPE}"), 0)?;
        self.clickferry(&format!("verify {SCOPE} --checksum"), 0)?;
        self.show_tenants("contacts");

        println!("\n# Notes have no tenant column. Each takes that of its contact.");
        self.clickferry("copy --tenant 42 --table notes --follow-keys", 0)?;
        self.show_tenants("notes");
        Ok(())
    }

    fn clickferry(&self, arguments: &str, expected_code: i32) -> Result<()> {
        println!("$ clickferry {arguments}");
        // An empty folder, so that no clickferry.toml of the user's applies.
        let folder = tempfile::tempdir()?;
        let status = Command::new(&self.binary)
            .args(arguments.split(' '))
            .env("CLICKFERRY_MYSQL_URL", self.pair.mysql_url())
            .env("CLICKFERRY_CLICKHOUSE_URL", self.pair.clickhouse_url())
            .current_dir(&folder)
            .status()
            .with_context(|| format!("cannot run {}", self.binary.display()))?;
        ensure!(status.code() == Some(expected_code), "expected exit code {expected_code}, got {status}");
        if expected_code != 0 {
            println!("(exit code {expected_code})");
        }
        Ok(())
    }

    fn show_tenants(&self, table: &str) {
        let query = format!("SELECT org_id, count() FROM {table} GROUP BY org_id ORDER BY org_id");
        println!("clickhouse> {query};\n{}", self.pair.clickhouse(&query));
    }

    fn hand_over(&self) -> Result<()> {
        println!("\n# The servers stay up until you press Enter or Ctrl-C. In another terminal:");
        println!("export CLICKFERRY_MYSQL_URL={}", self.pair.mysql_url());
        println!("export CLICKFERRY_CLICKHOUSE_URL={}", self.pair.clickhouse_url());
        println!("{} copy --tenant 7 --table contacts", self.binary.display());
        if std::io::stdin().read_line(&mut String::new())? == 0 {
            // In the background there is no Enter to wait for, only a signal.
            loop {
                std::thread::park();
            }
        }
        Ok(())
    }
}
