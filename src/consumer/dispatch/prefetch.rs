//! How much work a worker takes before it has calls free for it.
//!
//! A worker with quick calls would otherwise spend its time waiting for MongoDB. Two things bound it:
//! how much work the worker gets through in a short time, and how many outcomes MongoDB has yet to store.

use std::time::Duration;

/// This much work is taken, well within the time after which it is handed back.
const WORK_AHEAD: Duration = Duration::from_millis(250);
/// No work is taken while this many outcomes of claimed deliveries are waiting to be stored. The number
/// moves between the first and the last.
const FEWEST_UNSTORED: usize = 64;
const FIRST_UNSTORED: usize = 512;
const MOST_UNSTORED: usize = 2048;

pub(super) struct Prefetch {
    usual_call_time: Option<Duration>,
    unstored: usize,
    unstored_limit: usize,
}

impl Default for Prefetch {
    fn default() -> Self {
        Self { usual_call_time: None, unstored: 0, unstored_limit: FIRST_UNSTORED }
    }
}

impl Prefetch {
    /// A larger read is no cheaper for each event.
    pub const MOST: usize = 2048;

    /// How many calls a second the worker can make. `None` until a call has been timed.
    pub fn rate(&self, concurrency: usize, per_second: Option<f64>) -> Option<f64> {
        let possible = concurrency as f64 / self.usual_call_time?.as_secs_f64();
        Some(per_second.map_or(possible, |rate| rate.min(possible)))
    }

    /// How many deliveries to take ahead, at this [`Self::rate`].
    pub fn count(rate: Option<f64>) -> usize {
        ((rate.unwrap_or(0.0) * WORK_AHEAD.as_secs_f64()) as usize).min(Self::MOST)
    }

    pub fn call_took(&mut self, time: Duration) {
        self.usual_call_time =
            Some(self.usual_call_time.map_or(time, |usual| (usual * 15 + time) / 16));
    }

    /// A delivery had to be handed back. Nothing is prefetched until a call has been timed again.
    pub fn took_too_many(&mut self) {
        self.usual_call_time = None;
    }

    pub fn unstored(&self) -> usize {
        self.unstored
    }

    pub fn outcomes_keep_up(&self) -> bool {
        self.unstored < self.unstored_limit
    }

    pub fn outcome_waits(&mut self) {
        self.unstored += 1;
    }

    /// A slow write lowers the limit, because a busy MongoDB could not renew so many locks in time.
    pub fn outcomes_stored(&mut self, count: usize, slowly: bool) {
        let limit = if slowly { self.unstored_limit / 2 } else { self.unstored_limit + count };
        self.unstored_limit = limit.clamp(FEWEST_UNSTORED, MOST_UNSTORED);
        self.unstored -= count;
    }
}

#[test]
fn a_worker_holds_less_while_its_outcomes_are_stored_slowly() {
    let mut prefetch = Prefetch::default();
    let count_after = |(writes, slowly)| {
        for _ in 0..writes {
            (0..500).for_each(|_| prefetch.outcome_waits());
            prefetch.outcomes_stored(500, slowly);
        }
        prefetch.unstored_limit
    };
    let writes = [(0, false), (9, false), (1, true), (9, true), (9, false)];
    assert_eq!(writes.map(count_after), [512, 2048, 1024, 64, 2048]);
}
