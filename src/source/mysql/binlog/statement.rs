//! What a logged statement may have done to a table's rows. In doubt, it has changed them.

use super::Reason;

/// Statements that change no row.
const HARMLESS: [&str; 8] =
    ["begin", "commit", "savepoint", "release", "analyze", "flush", "grant", "revoke"];
/// What can be created, altered or dropped, and holds no table's rows.
const ROWLESS: [&str; 17] = [
    "user",
    "role",
    "view",
    "trigger",
    "procedure",
    "function",
    "event",
    "server",
    "instance",
    "tablespace",
    "logfile",
    "sequence",
    "package",
    "library",
    "resource",
    "reference",
    "password",
];

#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    /// The table was built anew, with the same rows.
    Rebuilt,
    /// Rows that were logged before it may have been undone.
    RolledBack,
    Unknown(Reason),
}

/// A step of an XA transaction, with that transaction's id.
#[derive(Debug, PartialEq, Eq)]
pub enum Xa<'a> {
    End(&'a str),
    Commit(&'a str),
    Rollback(&'a str),
}

#[derive(Debug, PartialEq, Eq)]
enum Token<'a> {
    Word(&'a str),
    Quoted(String),
    /// A string stands as its opening quote.
    Sign(char),
}

impl Token<'_> {
    fn name(&self) -> Option<&str> {
        match self {
            Self::Word(word) => Some(word),
            Self::Quoted(name) => Some(name),
            Self::Sign(_) => None,
        }
    }
}

pub struct Statement {
    /// The session's default database, and the text. Both are in lower case.
    database: String,
    text: String,
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$' || !c.is_ascii()
}

/// Whether `name` stands in the lower-case `text`, and not only inside a longer word.
pub fn names(text: &str, name: &str) -> bool {
    let name = name.to_lowercase();
    let stands = |name: &str| {
        text.match_indices(name)
            .any(|(at, _)| !text[..at].ends_with(is_word) && !text[at + name.len()..].starts_with(is_word))
    };
    // The client's character set may have garbled the name.
    let garbled = !name.is_ascii() && text.contains(char::REPLACEMENT_CHARACTER);
    garbled || [name.replace('`', "``"), name.replace('"', "\"\""), name].iter().any(|name| stands(name))
}

/// Comments are left out, apart from what the server runs inside `/*! ... */`.
fn tokens(mut text: &str) -> impl Iterator<Item = Token<'_>> {
    std::iter::from_fn(move || {
        loop {
            text = text.trim_start_matches(|c: char| c.is_ascii_whitespace());
            let after = |end: &str| text.split_once(end).map_or("", |(_, rest)| rest);
            text = match text.as_bytes() {
                [b'/', b'*', b'!', ..] | [b'/', b'*', b'm', b'!', ..] => {
                    after("!").trim_start_matches(|c: char| c.is_ascii_digit())
                }
                [b'/', b'*', ..] | [b'*', b'/', ..] => after("*/"),
                [b'#', ..] | [b'-', b'-', ..=b' ', ..] => after("\n"),
                _ => break,
            };
        }
        let first = text.chars().next()?;
        let length = match first {
            '`' | '"' | '\'' => {
                let mut open = false;
                let is_past = |c: char| {
                    open ^= c == first;
                    !open && c != first
                };
                text.find(is_past)
            }
            _ if is_word(first) => text.find(|c| !is_word(c)),
            _ => Some(1),
        };
        let token;
        (token, text) = text.split_at(length.unwrap_or(text.len()));
        Some(match first {
            '`' | '"' => {
                let inside = token[1..].strip_suffix(first).unwrap_or_default();
                Token::Quoted(inside.replace(&format!("{first}{first}"), &first.to_string()))
            }
            _ if is_word(first) => Token::Word(token),
            _ => Token::Sign(first),
        })
    })
}

impl Statement {
    pub fn new(database: &str, text: &str) -> Self {
        Self { database: database.to_lowercase(), text: text.to_lowercase() }
    }

    fn verb(&self) -> &str {
        match tokens(&self.text).next() {
            Some(Token::Word(verb)) => verb,
            Some(_) => "?",
            None => "",
        }
    }

    pub fn is_harmless(&self) -> bool {
        self.verb().is_empty() || HARMLESS.contains(&self.verb())
    }

    /// The server writes these statements itself, always in one form.
    pub fn xa(&self) -> Option<Xa<'_>> {
        match self.text.strip_prefix("xa ")?.split_once(' ')? {
            ("end", id) => Some(Xa::End(id)),
            ("commit", id) => Some(Xa::Commit(id)),
            ("rollback", id) => Some(Xa::Rollback(id)),
            _ => None,
        }
    }

    pub fn effect(&self, database: &str, table: &str) -> Effect {
        let (database, name) = (database.to_lowercase(), table.to_lowercase());
        let verb = self.verb();
        let in_statement_format =
            || Effect::Unknown("the binlog holds a change in statement format, without its rows".into());
        match verb {
            "xa" => return Effect::None,
            "rollback" => return Effect::RolledBack,
            "alter" | "create" | "drop" | "rename" | "truncate" | "repair" | "optimize" | "set" => {}
            _ if self.stays_in_mysql_schema() => return Effect::None,
            // A trigger, a view or a function can carry it to a table in any database.
            _ => return in_statement_format(),
        }
        let mut tokens: Vec<Token> = tokens(&self.text).collect();
        if tokens.get(1) == Some(&Token::Word("statement")) && verb == "set" {
            // MariaDB's way to run any other statement under some settings.
            return in_statement_format();
        }
        let is_object = |word: &str| {
            ["table", "tables", "index", "database", "schema"].contains(&word) || ROWLESS.contains(&word)
        };
        let object = tokens.iter().position(|token| matches!(token, Token::Word(word) if is_object(word)));
        let object = match object.filter(|_| verb != "truncate") {
            Some(at) => tokens.drain(..=at).next_back(),
            None if verb == "set" => return Effect::None,
            None => None,
        };
        let is_table = |at: usize| match &tokens[at..] {
            [first, Token::Sign('.'), second, ..] => {
                (first.name(), second.name()) == (Some(&database), Some(&name))
            }
            [only, ..] => {
                only.name() == Some(&name)
                    && self.database == database
                    && (at == 0 || tokens[at - 1] != Token::Sign('.'))
            }
            [] => false,
        };
        // Where a string ends depends on the session's sql_mode, and a name on its character set.
        let is_unclear = self.text.contains(['\\', char::REPLACEMENT_CHARACTER])
            && (self.database == database || names(&self.text, &database))
            && names(&self.text, &name);
        let comes_after = |words: &[&str]| {
            let leads = |at: usize| matches!(tokens[at], Token::Word(word) if words.contains(&word));
            is_unclear || (0..tokens.len()).any(|at| leads(at) && is_table(at + 1))
        };
        let is_listed = is_unclear || (0..tokens.len()).any(is_table);
        let is_first = is_table(0) || comes_after(&["exists"]);
        let when = |holds: bool, effect: Effect| if holds { effect } else { Effect::None };
        let ddl = Effect::Unknown(format!("the binlog holds DDL on {table} ({})", verb.to_uppercase()));
        match (verb, object.as_ref().and_then(Token::name).unwrap_or("table")) {
            (_, object) if ROWLESS.contains(&object) => Effect::None,
            ("alter", "database" | "schema") => Effect::None,
            (_, "database" | "schema") => when(
                tokens.iter().any(|token| token.name() == Some(&database))
                    && (verb == "drop" || names(&self.text, "replace")),
                Effect::Unknown("the database was dropped".into()),
            ),
            (_, "index") => when(comes_after(&["on"]), Effect::Rebuilt),
            ("optimize", _) => when(is_listed, Effect::Rebuilt),
            // Row format logs the rows of CREATE TABLE ... SELECT, and leaves the SELECT out.
            ("create", _) if tokens.contains(&Token::Word("select")) => in_statement_format(),
            ("create", _) => when(is_first, ddl),
            // It can also take the table's name, or exchange a partition with it.
            ("alter", _) => {
                let renames_to = |at: usize| match tokens[at..] {
                    [Token::Word("rename"), Token::Word("to" | "as"), ..] => is_table(at + 2),
                    _ => false,
                };
                when(is_first || comes_after(&["table", "rename"]) || (0..tokens.len()).any(renames_to), ddl)
            }
            _ => when(is_listed, ddl),
        }
    }

    /// Managed services log their heartbeats as statements. Tables of that schema take no triggers,
    /// and a statement that names no other database calls no function of an application.
    fn stays_in_mysql_schema(&self) -> bool {
        let tokens: Vec<Token> = tokens(&self.text).collect();
        let mut qualifiers = tokens
            .windows(2)
            .filter(|pair| pair[1] == Token::Sign('.'))
            .filter_map(|pair| pair[0].name())
            .filter(|name| name.parse::<u64>().is_err());
        ["", "mysql"].contains(&self.database.as_str()) && qualifiers.all(|name| name == "mysql")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn effect(database: &str, text: &str) -> Effect {
        Statement::new(database, text).effect("app", "user")
    }

    #[test]
    fn what_may_change_the_tables_rows_is_a_gap() {
        for (database, text) in [
            ("app", "TRUNCATE user"),
            ("", "/* by hand */ truncate table `app` . `User`"),
            ("app", "/*!40000 ALTER TABLE user DISCARD TABLESPACE */"),
            ("app", "-- why\nALTER IGNORE TABLE \"user\" DROP PARTITION p0"),
            ("app", "ALTER TABLE IF EXISTS user ADD x INT"),
            ("app", "ALTER TABLE o EXCHANGE PARTITION p0 WITH TABLE user"),
            ("other", "ALTER TABLE o COMMENT 'it''s', RENAME TO app.user"),
            ("app", "ALTER TABLE o RENAME user"),
            ("app", r"ALTER TABLE o COMMENT 'it\'s', RENAME TO user"),
            ("app", "RENAME TABLE _new TO x, user TO _old"),
            ("app", "DROP TABLE IF EXISTS `o`,`user` /* generated by server */"),
            ("app", "CREATE OR REPLACE TABLE user (id INT)"),
            ("other", "DROP DATABASE app"),
            ("other", "CREATE OR REPLACE DATABASE app"),
            ("app", "UPDATE a_view SET n = 1"),
            ("other", "INSERT INTO has_a_trigger VALUES (1)"),
            ("", "INSERT INTO other.has_a_trigger VALUES (1)"),
            ("", "INSERT INTO mysql.heartbeat VALUES (other.f())"),
            ("other", "SELECT `other`.`f`()"),
            ("other", "CREATE TABLE x AS SELECT f()"),
            ("other", "SET STATEMENT max_statement_time = 1 FOR DELETE FROM x"),
        ] {
            assert!(matches!(effect(database, text), Effect::Unknown(_)), "{text}");
        }
    }

    #[test]
    fn a_name_that_is_not_the_table_is_no_gap() {
        for (database, text) in [
            ("app", "ALTER TABLE o ADD user INT"),
            ("app", "ALTER TABLE o ADD FOREIGN KEY (u) REFERENCES user (id), COMMENT 'table user'"),
            ("app", "ALTER TABLE o RENAME COLUMN a TO user, ADD INDEX `user` (b)"),
            ("app", "ALTER TABLE other.user ADD x INT"),
            ("app", "ALTER USER 'x'@'%' ACCOUNT LOCK"),
            ("app", "DROP USER x"),
            ("app", "RENAME USER a TO b"),
            ("app", "SET PASSWORD FOR user = 'x'"),
            ("app", "DROP INDEX user ON o"),
            ("app", "CREATE DEFINER = `root`@`%` VIEW v AS SELECT * FROM user"),
            ("app", "CREATE DEFINER=`a`@`%` TRIGGER t AFTER INSERT ON o FOR EACH ROW DELETE FROM user"),
            ("app", "TRUNCATE user_archive"),
            ("app", "CREATE TABLE x LIKE user"),
            ("app", "DROP DATABASE app2"),
            ("other", "TRUNCATE user"),
            ("", "INSERT INTO mysql.rds_heartbeat2 VALUES (1, 1.5)"),
        ] {
            assert_eq!(effect(database, text), Effect::None, "{text}");
        }
    }

    #[test]
    fn an_index_or_an_optimize_keeps_the_rows() {
        for text in
            ["OPTIMIZE TABLE o, user", "CREATE UNIQUE INDEX i ON user (a)", "DROP INDEX i ON app.user"]
        {
            assert_eq!(effect("app", text), Effect::Rebuilt, "{text}");
        }
    }

    #[test]
    fn no_text_upsets_the_reader() {
        let pieces: Vec<&str> =
            "alter|table|drop|user|.|`|\"|'|/*|/*!|*/|--|#| |\n|é|\\|rename|to".split('|').collect();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let noise: String = (0..random.usize(..12)).map(|_| *random.choice(&pieces).unwrap()).collect();
            effect("app", &noise);
            assert!(matches!(effect("app", &format!("ALTER TABLE user ADD {noise}")), Effect::Unknown(_)));
        }
    }
}
