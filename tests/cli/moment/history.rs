//! Every state that a reader sees in ClickHouse is one that MySQL has had.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use clickferry_sandbox::Pair;
use mysql::Conn;
use mysql::prelude::Queryable;

use super::{ROWS, WAYS, Way, select_only};
use crate::safety::orders::repeating;
use crate::support::{Cli, database, numbers};

/// With their rows. Only the first is read in ranges.
const TABLES: [(&str, u64); 3] = [("lines_", ROWS), ("orders", 600), ("notes", 60)];
const SESSIONS: u64 = 4;

type State = [String; 3];

/// The same text is valid, and gives the same result, on both servers.
fn digest(table: &str) -> String {
    format!("SELECT concat(count(*), ' ', sum(CRC32(concat(id, ',', org_id, ',', amount)))) FROM {table}")
}

/// Sessions whose transactions overlap. One thread drives them all, and so sees the state after each commit.
struct Sessions {
    /// Each with the statements that its transaction has yet to send.
    open: Vec<(Conn, u32)>,
    observer: Conn,
    random: fastrand::Rng,
}

impl Sessions {
    fn new(pair: &Pair, seed: u64) -> Self {
        let session = |_| {
            let mut conn = pair.mysql_connection();
            // It takes no gap locks, so no session waits for another.
            conn.query_drop("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; SET autocommit = 0")
                .unwrap();
            (conn, 0)
        };
        Self {
            open: (0..SESSIONS).map(session).collect(),
            observer: pair.mysql_connection(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    fn state(&mut self) -> State {
        TABLES.map(|(table, _)| self.observer.query_first(digest(table)).unwrap().unwrap())
    }

    /// Sends one statement. After a commit, gives the new state.
    fn step(&mut self) -> Option<State> {
        let (random, own) = (&mut self.random, self.open.len() as u64);
        let (number, (table, rows)) = (random.u64(..own), TABLES[random.usize(..4) % 3]);
        let (session, left) = &mut self.open[number as usize];
        if *left == 0 {
            // The first session's transactions outlast whole runs.
            *left = if number == 0 { random.u32(20..150) } else { random.u32(1..8) };
        }
        let [id, other] = [(); 2].map(|()| random.u64(..rows / own * 11 / 10) * own + number);
        let amount = random.u32(..1_000_000);
        let statement = match random.u8(..6) {
            0 => format!("DELETE FROM {table} WHERE id = {id}"),
            1 => format!("REPLACE INTO {table} (id, org_id, amount) VALUES ({id}, 1, {amount})"),
            2 => format!("UPDATE IGNORE {table} SET id = {other} WHERE id = {id}"),
            3 => format!("UPDATE {table} SET org_id = 3 - org_id WHERE id = {id}"),
            _ => format!("UPDATE {table} SET amount = {amount} WHERE id = {id}"),
        };
        session.query_drop(statement).unwrap();
        *left -= 1;
        let commits = *left == 0 && random.u8(..8) > 0;
        if *left == 0 {
            session.query_drop(if commits { "COMMIT" } else { "ROLLBACK" }).unwrap();
        }
        commits.then(|| self.state())
    }
}

/// `CLICKFERRY_HISTORY_SEED` chooses other transactions.
#[test]
fn every_published_state_is_in_mysqls_history() {
    const TOGETHER: [Way; 4] = [
        (Cli::new, "copy --consistent", ""),
        (Cli::new, "sync --consistent", "by the binlog"),
        (select_only, "copy --consistent", ""),
        (select_only, "sync --consistent --version-column updated_at", "by updated_at"),
    ];
    let (pair, seed) =
        (database(), std::env::var("CLICKFERRY_HISTORY_SEED").map_or(1, |seed| seed.parse().unwrap()));
    for (table, rows) in TABLES {
        pair.mysql(&format!(
            "CREATE TABLE {table} (id BIGINT PRIMARY KEY, org_id INT NOT NULL, amount INT NOT NULL,
               updated_at TIMESTAMP(6) NOT NULL DEFAULT NOW(6) ON UPDATE NOW(6));
             INSERT INTO {table} SELECT n, 1 + n % 2, n, '2025-01-01' + INTERVAL n MINUTE FROM {}; ANALYZE TABLE {table}",
            numbers(rows)
        ));
    }
    let mut sessions = Sessions::new(&pair, seed);
    let (history, mut seen, mut together) = (Mutex::new(vec![sessions.state()]), HashSet::new(), Vec::new());
    let published = || TABLES.map(|(table, _)| pair.clickhouse(&digest(table)));
    let run = |(cli, command, how): Way| {
        cli(&pair).run(&format!("{command} --all --create --tenant 1 --tenant 2")).ok().says(how);
        published()
    };
    let write = |_| history.lock().unwrap().extend(sessions.step());
    let ended: Vec<State> = repeating(Duration::from_millis(3), write, || {
        let first = run((Cli::new, "copy", ""));
        let read = |_| seen.extend(published().into_iter().enumerate());
        repeating(Duration::from_millis(60), read, || {
            together.extend(TOGETHER.map(run));
            WAYS.into_iter().map(|(cli, command, _)| run((cli, command, ""))).chain([first]).collect()
        })
    });
    let history = history.into_inner().unwrap();
    seen.extend(ended.into_iter().flat_map(|state| state.into_iter().enumerate()));
    assert!(seen.len() > 2 * WAYS.len(), "the tables hardly changed: {seen:?}");
    for (table, state) in &seen {
        assert!(
            history.iter().any(|had| had[*table] == *state),
            "seed {seed}: {} never was {state}",
            TABLES[*table].0
        );
    }
    for (state, (_, command, _)) in together.iter().zip(TOGETHER) {
        assert!(history.contains(state), "seed {seed}: `{command}` left tables of different moments");
    }
}
