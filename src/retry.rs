//! Trying again after a lost connection, or after a read that was not of one moment.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use backon::{BlockingRetryable, ExponentialBuilder};

use crate::problem::{ProblemKind, is_lost, kind_of};
use crate::{cancel, console};

thread_local! {
    static GIVEN_UP: Cell<u32> = const { Cell::new(0) };
}

/// Repeats `work`, which must be safe to repeat, for about 13 seconds of pauses. Work that has
/// spent those itself is repeated once only, so that the waits do not multiply.
/// After a signal there is one more try only, so that cleaning up does not hold the exit.
pub fn when_lost<T>(work: impl FnMut() -> Result<T>) -> Result<T> {
    let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(6);
    let (mut tries, before) = (0, GIVEN_UP.get());
    work.retry(pauses)
        .sleep(|pause| cancel::sleep(pause).unwrap_or(()))
        .when(|error| {
            tries += 1;
            is_lost(error) && GIVEN_UP.get() - before < 2 && (tries == 1 || !cancel::signalled())
        })
        .notify(|error, pause| console::note(&format!("{error:#}; trying again in {pause:.1?}")))
        .call()
        .inspect_err(|error| GIVEN_UP.set(GIVEN_UP.get() + u32::from(is_lost(error))))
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
