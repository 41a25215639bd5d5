//! When a failed delivery is tried again, and when it becomes a dead letter.

use std::time::Duration;

use bson::DateTime;

use super::{Attempt, BUSY_GRACE, Now, canary};
use crate::model::{Blame, Cause, Failing, Failure, OpenDelivery, Outcome, Settings};

/// Each wait is lengthened by up to this share, so that events that failed together come back apart.
const JITTER: f64 = 0.1;
/// The bounds of the wait after a failure that used no retry, while other events flow.
const SHORTEST_FREE_WAIT: Duration = Duration::from_millis(100);
const LONGEST_FREE_WAIT: Duration = Duration::from_secs(60);

pub(super) struct FailedCall {
    pub attempt: Attempt,
    pub failure: Failure,
    /// `None` for a rejection.
    pub cause: Option<Cause>,
    /// What `Retry-After` asked for.
    pub least_wait: Option<Duration>,
    pub at: Now,
}

/// What a failure costs its event.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Cost {
    /// It uses an attempt, and a rejection is believed.
    Charged(Option<Blame>),
    /// It uses an attempt because an outage has lasted so long. A rejection is not believed.
    LongOutage,
    /// It uses no attempt, and the event waits longer each time.
    Refunded,
    /// It uses no attempt. The event does not wait, because the pauses between probes pace the calls.
    Outage,
}

impl FailedCall {
    pub fn is_rejection(&self) -> bool {
        self.cause.is_none()
    }

    fn failing_since(&self) -> DateTime {
        self.attempt.delivery.failing.map_or(self.at.date, |failing| failing.since)
    }

    fn failing_for(&self) -> Duration {
        self.at.date.saturating_duration_since(self.failing_since())
    }

    /// The sink said that it is busy, and the event has not been failing for long.
    pub fn is_in_grace(&self) -> bool {
        self.cause == Some(Cause::Busy) && self.failing_for() < BUSY_GRACE
    }

    /// The wait before the next attempt if this one counts. `None` if it was the last.
    pub fn scheduled_wait(&self) -> Option<Duration> {
        self.attempt.settings.retry.delay_after(self.attempt.delivery.next_attempt())
    }

    /// `random` is from 0 to 1.
    pub fn outcome(self, cost: Cost, random: f64) -> (Attempt, Outcome) {
        let retry = &self.attempt.settings.retry;
        let (wait, refund, blame) = match cost {
            _ if self.attempt.settings.at_most_once() => (None, false, None),
            Cost::Charged(_) if self.is_rejection() => (None, false, None),
            Cost::Charged(blame) => (self.scheduled_wait(), false, blame),
            Cost::LongOutage => (self.scheduled_wait(), false, Some(Blame::Sink)),
            Cost::Outage => (Some(Duration::ZERO), true, Some(Blame::Sink)),
            Cost::Refunded => {
                // Waiting for as long as it has been failing doubles the wait each time.
                let first = Duration::from_millis(retry.delay_ms.min(1000.0) as u64);
                let longest = retry.max_delay_ms.map(|it| Duration::from_millis(it as u64));
                let wait = self.failing_for().max(first).min(longest.unwrap_or(Duration::MAX));
                (Some(wait.clamp(SHORTEST_FREE_WAIT, LONGEST_FREE_WAIT)), true, Some(Blame::Sink))
            }
        };
        let failing = Some(Failing { since: self.failing_since(), blame });
        let Self { attempt, failure, least_wait, at, .. } = self;
        let Some(wait) = wait else { return (attempt, Outcome::DeadLetter(failure)) };
        let at = due(at.date, wait.max(least_wait.unwrap_or_default()), random);
        (attempt, Outcome::Retry { failure, at, refund, failing })
    }
}

fn due(from: DateTime, wait: Duration, random: f64) -> DateTime {
    /// Keeps the longest schedule that is allowed within the dates that Node can read.
    const MOST_JITTER: Duration = Duration::from_secs(3600);
    from.saturating_add_duration(wait + wait.mul_f64(JITTER * random).min(MOST_JITTER))
}

/// A lock that has expired is a failed attempt, since the event may be what killed its worker.
pub(in crate::consumer) fn outcome_of_lost_lock(
    delivery: &OpenDelivery,
    settings: &Settings,
    now: DateTime,
    random: f64,
) -> Outcome {
    let failure = Failure::worker_lost();
    if canary::held_the_lock(delivery, settings) {
        return canary::refund(failure, now);
    }
    match settings.retry.delay_after(delivery.attempt) {
        Some(wait) => {
            Outcome::Retry { failure, at: due(now, wait, random), refund: false, failing: None }
        }
        None => Outcome::DeadLetter(failure),
    }
}
