//! Trying again after a lost connection, or after a read that was not of one moment.

use std::time::Duration;

use anyhow::Result;
use backon::{BlockingRetryable, ExponentialBuilder};

use crate::problem::{ProblemKind, is_lost, kind_of};
use crate::{cancel, console};

/// Repeats `work`, which must be safe to repeat, for about 13 seconds of pauses.
/// After a signal there is one more try only, so that cleaning up does not hold the exit.
pub fn when_lost<T>(work: impl FnMut() -> Result<T>) -> Result<T> {
    let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(6);
    let mut tries = 0;
    work.retry(pauses)
        .sleep(|pause| cancel::sleep(pause).unwrap_or(()))
        .when(|error| {
            tries += 1;
            is_lost(error) && (tries == 1 || !cancel::signalled())
        })
        .notify(|error, pause| console::note(&format!("{error:#}; trying again in {pause:.1?}")))
        .call()
}

/// Repeats a read that was not of one moment. `work` gets the number of the try, from 0.
pub fn when_moved<T>(tries: usize, mut work: impl FnMut(usize) -> Result<T>) -> Result<T> {
    for attempt in 0..tries - 1 {
        match work(attempt) {
            Err(error) if kind_of(&error) == Some(ProblemKind::Moved) => {
                console::note(&format!("{error:#}; reading again"))
            }
            other => return other,
        }
    }
    work(tries - 1)
}
