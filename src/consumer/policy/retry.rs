//! When a failed delivery is tried again, and when it becomes a dead letter.

use std::time::{Duration, Instant};

use bson::DateTime;

use super::{Attempt, BUSY_GRACE, Now, canary};
use crate::model::{Blame, Cause, Failing, Failure, OpenDelivery, Outcome, Settings};

/// Each wait is lengthened by up to this share, so that events that failed together come back apart.
const JITTER: f64 = 0.1;
/// The bounds of the wait after a failure that used no retry, while other events flow.
const SHORTEST_FREE_WAIT: Duration = Duration::from_millis(100);
const LONGEST_FREE_WAIT: Duration = Duration::from_mins(1);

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

    /// Whether the delivery becomes a dead letter if this failure counts.
    pub fn would_be_final(&self) -> bool {
        self.is_rejection() || self.scheduled_wait().is_none()
    }
}

pub(super) struct Backoff {
    random: fastrand::Rng,
    /// When an event last succeeded whose failure had been put down to the sink.
    last_recovery: Option<Instant>,
}

impl Backoff {
    pub fn new(seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), last_recovery: None }
    }

    pub fn succeeded(&mut self, attempt: &Attempt, now: Now) {
        if attempt.delivery.blame() == Some(Blame::Sink) {
            self.last_recovery = Some(now.instant);
        }
    }

    /// Whether events that the sink had refused have lately succeeded when they were tried again.
    pub fn retries_succeed(&self, now: Instant) -> bool {
        self.last_recovery.is_some_and(|at| now < at + LONGEST_FREE_WAIT)
    }

    /// The wait is a share of the time for which the event has been failing, so it grows each time.
    /// The share is small while such retries succeed, as they do when a sink refuses calls at random.
    /// Otherwise retries would only take calls away from the events that can succeed.
    fn refunded_wait(&self, call: &FailedCall) -> Duration {
        let retry = &call.attempt.settings.retry;
        let promising = self.retries_succeed(call.at.instant);
        let first = Duration::from_millis(retry.delay_ms.min(1000.0) as u64);
        let longest =
            retry.max_delay_ms.map_or(Duration::MAX, |it| Duration::from_millis(it as u64));
        let wait = (call.failing_for() / 2).max(first) / if promising { 8 } else { 1 };
        let wait = wait.min(longest);
        wait.clamp(SHORTEST_FREE_WAIT, LONGEST_FREE_WAIT)
    }

    pub fn outcome(&mut self, call: FailedCall, cost: Cost) -> (Attempt, Outcome) {
        // An outage does not undo the evidence against an event.
        let otherwise = call.attempt.delivery.blame().or(Some(Blame::Sink));
        let (wait, refund, blame) = match cost {
            _ if call.attempt.settings.at_most_once() => (None, false, None),
            Cost::Charged(_) if call.is_rejection() => (None, false, None),
            Cost::Charged(blame) => (call.scheduled_wait(), false, blame),
            Cost::LongOutage => (call.scheduled_wait(), false, otherwise),
            Cost::Outage => (Some(Duration::ZERO), true, otherwise),
            Cost::Refunded => (Some(self.refunded_wait(&call)), true, otherwise),
        };
        let failing = Some(Failing { since: call.failing_since(), blame });
        let FailedCall { attempt, failure, least_wait, at, .. } = call;
        let Some(wait) = wait else { return (attempt, Outcome::DeadLetter(failure)) };
        let at = due(at.date, wait.max(least_wait.unwrap_or_default()), self.random.f64());
        (attempt, Outcome::Retry { failure, at, refund, failing })
    }
}

/// `random` is from 0 to 1.
fn due(from: DateTime, wait: Duration, random: f64) -> DateTime {
    /// Keeps the longest schedule that is allowed within the dates that Node can read.
    const MOST_JITTER: Duration = Duration::from_hours(1);
    let jitter = wait.mul_f64(JITTER * random).min(MOST_JITTER);
    from.saturating_add_duration(wait.saturating_add(jitter))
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
