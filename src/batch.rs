//! Answering like questions of many threads with one statement.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;

/// Once so many questions have come together, more are likely to, and a statement waits for them.
const CROWD: usize = 3;
const LINGER: Duration = Duration::from_millis(50);

/// While one statement runs, the questions that come wait, and then all go in the next. So each
/// answer is from after its question, and a lone question waits for nothing.
pub struct Batch<Q, A> {
    state: Mutex<State<Q, A>>,
    answered: Condvar,
}

struct State<Q, A> {
    is_running: bool,
    tickets: u64,
    last_crowd: Option<Instant>,
    waiting: Vec<(u64, Q)>,
    /// `None` where the statement has failed.
    answers: HashMap<u64, Option<A>>,
}

impl<Q, A> Default for Batch<Q, A> {
    fn default() -> Self {
        let state = State {
            is_running: false,
            tickets: 0,
            last_crowd: None,
            waiting: Vec::new(),
            answers: HashMap::new(),
        };
        Self { state: Mutex::new(state), answered: Condvar::new() }
    }
}

impl<Q: Clone, A> Batch<Q, A> {
    /// `run` gives an answer for each question. After a failure, each is asked again alone, and has an error of its own.
    pub fn ask(&self, question: Q, run: impl Fn(&[Q]) -> Result<Vec<A>>) -> Result<A> {
        let mut state = self.state.lock().unwrap();
        state.tickets += 1;
        let own = state.tickets;
        state.waiting.push((own, question.clone()));
        state = self
            .answered
            .wait_while(state, |state| state.is_running && !state.answers.contains_key(&own))
            .unwrap();
        if !state.answers.contains_key(&own) {
            state.is_running = true;
            if state.last_crowd.is_some_and(|last| last.elapsed() < 10 * LINGER) {
                state = self.answered.wait_timeout_while(state, LINGER, |_| true).unwrap().0;
            }
            let (tickets, questions): (Vec<u64>, Vec<Q>) =
                std::mem::take(&mut state.waiting).into_iter().unzip();
            state.last_crowd = (tickets.len() >= CROWD).then(Instant::now).or(state.last_crowd);
            drop(state);
            let result = run(&questions);
            state = self.state.lock().unwrap();
            state.is_running = false;
            self.answered.notify_all();
            let mut answers = match result {
                Err(error) if tickets.len() == 1 => return Err(error),
                result => result.unwrap_or_default().into_iter(),
            };
            state.answers.extend(tickets.into_iter().map(|ticket| (ticket, answers.next())));
        }
        let answer = state.answers.remove(&own).flatten();
        drop(state);
        answer.map_or_else(|| Ok(run(&[question])?.remove(0)), Ok)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn each_gets_its_own_answer_or_its_own_error() {
        for bad in [None, Some(17)] {
            let (batch, runs) = (Batch::default(), AtomicUsize::new(0));
            let run = |questions: &[u32]| {
                runs.fetch_add(1, Ordering::Relaxed);
                std::thread::sleep(Duration::from_millis(5));
                anyhow::ensure!(!questions.iter().any(|question| Some(*question) == bad));
                Ok(questions.iter().map(|question| question * 2).collect())
            };
            let questions = Vec::from_iter(0..64);
            let answers = crate::parallel::map(&questions, 16, |&question| batch.ask(question, run).ok());
            assert!(
                questions.iter().zip(answers).all(|(&n, answer)| answer == (Some(n) != bad).then_some(n * 2))
            );
            assert!(bad.is_some() || runs.into_inner() < 64);
        }
    }
}
