//! Numbers the calls in the order in which they begin, and remembers how the later ones have ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub(in crate::consumer) type CallNumber = u64;

/// Bounds the memory while one call runs for very long.
const MOST_REMEMBERED: usize = 4096;
/// The bounds of the time for which a decision waits for a call that is still running.
const LEAST_PATIENCE: Duration = Duration::from_secs(30);
const MOST_PATIENCE: Duration = Duration::from_mins(10);

#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Answers {
    pub successes: usize,
    /// Only those that say something about the sink.
    pub failures: usize,
}

#[derive(Default)]
pub(super) struct Calls {
    begun: CallNumber,
    in_flight: BTreeSet<CallNumber>,
    /// The calls that ended without success after one that is still in flight had begun. The value says
    /// whether the failure counts against the sink.
    unsuccessful: BTreeMap<CallNumber, bool>,
    /// About the longest time that a recent success has taken.
    slow_success: Duration,
}

impl Calls {
    pub fn begin(&mut self) -> CallNumber {
        self.begun += 1;
        self.in_flight.insert(self.begun);
        self.begun
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Whether a call that began after this one is still in flight.
    pub fn any_running_after(&self, number: CallNumber) -> bool {
        self.in_flight.last() > Some(&number)
    }

    pub fn is_running(&self, number: CallNumber) -> bool {
        self.in_flight.contains(&number)
    }

    /// How long a decision waits for a running call. A library's handler may never return.
    pub fn patience(&self) -> Duration {
        (self.slow_success * 2).clamp(LEAST_PATIENCE, MOST_PATIENCE)
    }

    pub fn succeeded(&mut self, number: CallNumber, took: Duration) {
        self.in_flight.remove(&number);
        self.slow_success = took.max(self.slow_success - self.slow_success / 16);
    }

    pub fn did_not_succeed(&mut self, number: CallNumber, counts_against_sink: bool) {
        self.in_flight.remove(&number);
        self.unsuccessful.insert(number, counts_against_sink);
        let oldest = self.in_flight.first().copied().unwrap_or(CallNumber::MAX);
        while self.unsuccessful.len() > MOST_REMEMBERED
            || self.unsuccessful.first_key_value().is_some_and(|(first, _)| *first < oldest)
        {
            self.unsuccessful.pop_first();
        }
    }

    /// The answers so far to the calls that began after this one, which must still be in flight.
    pub fn answers_after(&self, number: CallNumber) -> Answers {
        let unsuccessful = || self.unsuccessful.range(number + 1..);
        let others = self.in_flight.range(number + 1..).count() + unsuccessful().count();
        Answers {
            successes: (self.begun - number) as usize - others,
            failures: unsuccessful().filter(|(_, counts)| **counts).count(),
        }
    }
}
