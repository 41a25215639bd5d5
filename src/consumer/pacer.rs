//! When to poll next.

use std::{collections::BTreeSet, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

/// Under steady load this lets a page gather, at less delay than one majority write.
const SHORTEST_WAIT: Duration = Duration::from_millis(2);

/// A poll that can wait this long is shared with the other subscriptions of the process. That takes one
/// more round trip when it finds something.
pub(super) const SHORTEST_SHARED_POLL: Duration = Duration::from_millis(100);

/// The leader hears of nearly all work from its own tasks or a change stream, so it polls less.
pub(super) fn leaders_poll(poll: Duration) -> Duration {
    (poll * 10).min(Duration::from_secs(5)).max(poll)
}

/// Polls about three times between two arrivals, and ever less often when they stop, so that the
/// cost of polling follows a topic's own traffic.
pub(super) struct Pacer {
    last_found: Instant,
    usual_gap: Duration,
}

impl Pacer {
    pub fn new() -> Self {
        Self { last_found: Instant::now(), usual_gap: Duration::from_millis(100) }
    }

    pub fn found(&mut self, count: usize) {
        if count > 0 {
            let gap = self.last_found.elapsed().min(Duration::from_secs(1)) / count as u32;
            // Quick to speed up and slow to slow down, so that a burst is followed at once.
            self.usual_gap = if gap < self.usual_gap {
                (self.usual_gap + gap * 3) / 4
            } else {
                (self.usual_gap * 3 + gap) / 4
            };
            self.last_found = Instant::now();
        }
    }

    pub fn wait(&self, longest: Duration) -> Duration {
        (self.usual_gap / 3).max(self.last_found.elapsed() / 3).max(SHORTEST_WAIT).min(longest)
    }
}

/// Wakes one task, now or at times that others set.
#[derive(Default)]
pub(super) struct Alarm {
    times: Mutex<BTreeSet<Instant>>,
    changed: Notify,
}

impl Alarm {
    /// Later times are left to ordinary polling.
    const CAPACITY: usize = 1024;

    pub fn ring(&self) {
        self.ring_in(Duration::ZERO);
    }

    pub fn ring_in(&self, delay: Duration) {
        let Some(time) = Instant::now().checked_add(delay) else { return };
        let mut times = self.times.lock();
        times.insert(time);
        if times.len() > Self::CAPACITY {
            times.pop_last();
        }
        self.changed.notify_one();
    }

    /// Returns when it rings, or when `other` has ended.
    pub async fn wait_or(&self, other: impl Future<Output = ()>) {
        tokio::select! {
            biased;
            () = self.wait() => {}
            () = other => {}
        }
    }

    async fn wait(&self) {
        loop {
            let next = {
                let (now, mut times) = (Instant::now(), self.times.lock());
                if times.first().is_some_and(|first| *first <= now) {
                    return times.retain(|time| *time > now);
                }
                times.first().copied()
            };
            match next {
                Some(next) => drop(timeout_at(next, self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }
}

/// A timer rounds up to its next tick, which a wait of no time need not wait for.
pub(super) async fn pause(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}
