//! While the sink fails for everything, the worker makes one call at a time, called a probe. Its
//! failure uses no retry, and the pauses between probes grow.
//!
//! Probes alternate between untried events and events that have failed. Several successes in a row
//! end the outage. So does this pattern: newer events keep succeeding while older ones keep failing.
//! It shows that the sink is well, and that the older events are a run of bad ones.

use std::time::{Duration, Instant};

use bson::DateTime;

use super::{
    Attempt, Now,
    retry::{Cost, FailedCall},
};
use crate::model::{Among, Blame, EventId, Failure, Position, Trouble};

/// The pause is this share of the time since the last success, so that a sink that takes one call in
/// ten still gets many.
const PAUSE_SHARE: f64 = 0.1;
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
/// Where each call may cost an event, or no call reaches the sink, the pause doubles from this.
const FIRST_DOUBLING_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// One success could be luck.
const SUCCESSES_THAT_END_IT: u32 = 4;
/// With no success for this long, one probe uses an attempt. Otherwise a bad event that is taken for
/// an outage would hold up the events behind it for ever.
const CHARGE_INTERVAL: Duration = Duration::from_mins(10);

/// Under ordering, bad events at the head of every key would leave nothing else to probe with. So this
/// many of the events that were found to be bad before the outage go on using their retries.
const MOST_CHARGED_HEADS: usize = 3;
/// An outage is over if another replica succeeds this long after our last failure. It has then been
/// taking the deliveries, and has left none to probe with.
const LONGEST_WITHOUT_PROBE: Duration = Duration::from_secs(30);

pub(super) enum Progress {
    Continues,
    Over { bad_events_before: Option<Position> },
}

/// The probes of one kind of event.
#[derive(Clone, Copy)]
struct Probes {
    failures: u32,
    next: Instant,
}

/// A series of successful probes. A failure ends it, unless its event is older than all of theirs.
struct Recovery {
    successes: u32,
    oldest_success: Position,
    newest_failure: Option<Position>,
    /// How many of the successes came straight after such a failure.
    contrasts: u32,
    last_failed: bool,
}

pub(super) struct Outage {
    since: DateTime,
    cause: String,
    /// False while every call has found no connection.
    answered: bool,
    untried: Probes,
    failed: Probes,
    untried_is_next: bool,
    recovery: Option<Recovery>,
    /// The failures since the last success, if there has been one.
    failures_since_success: Option<u32>,
    /// How many failures usually lie between two successes that turn out to be luck.
    usual_failures: f64,
    /// Since the outage began, or since the last success in it.
    failing_since: Instant,
    next_charge: Instant,
    last_charged: Option<EventId>,
    charged_heads: Vec<EventId>,
    last_failure: DateTime,
    /// False once no delivery is left to probe with.
    has_deliveries: bool,
}

fn doubling_pause(failures: u32) -> Duration {
    (FIRST_DOUBLING_PAUSE * (1 << failures.min(16))).min(LONGEST_PAUSE)
}

impl Outage {
    pub fn begin(now: Now) -> Self {
        let probes = Probes { failures: 0, next: now.instant + SHORTEST_PAUSE };
        Self {
            since: now.date,
            cause: String::new(),
            answered: false,
            untried: probes,
            failed: probes,
            untried_is_next: true,
            recovery: None,
            failures_since_success: None,
            usual_failures: 0.0,
            failing_since: now.instant,
            next_charge: now.instant + CHARGE_INTERVAL,
            last_charged: None,
            charged_heads: Vec::new(),
            last_failure: now.date,
            has_deliveries: true,
        }
    }

    /// Notes a failure that the sink answered with.
    pub fn note(&mut self, failure: &Failure) {
        (self.answered, self.cause) = (true, failure.to_string());
    }

    pub fn is_only_unreachable(&self) -> bool {
        !self.answered
    }

    /// `None` if the last probe succeeded, or if there is nothing to probe with.
    pub fn report(&self) -> Option<Trouble> {
        let is_current =
            self.has_deliveries && self.recovery.as_ref().is_none_or(|it| it.last_failed);
        is_current.then(|| Trouble { since: self.since, cause: self.cause.clone() })
    }

    pub fn success_elsewhere(&self, at: Option<DateTime>) -> Progress {
        match at >= Some(self.last_failure.saturating_add_duration(LONGEST_WITHOUT_PROBE)) {
            true => Progress::Over { bad_events_before: None },
            false => Progress::Continues,
        }
    }

    /// No delivery is open any more. If probes have begun to succeed, that ends the outage.
    pub fn nothing_is_open(&mut self) -> Progress {
        self.has_deliveries = false;
        match self.recovery {
            Some(_) => Progress::Over { bad_events_before: None },
            None => Progress::Continues,
        }
    }

    pub fn look_ahead_doublings(&self) -> u32 {
        if self.answered { (self.untried.failures / 10).min(4) } else { 0 }
    }

    pub fn probes(&self) -> [(Among, Instant); 2] {
        // The newest event is the likeliest to lie behind a run of bad ones. The oldest gets its turn
        // too, so that it does not wait for ever on a sink that fails most calls.
        let newest = self.recovery.is_some() || self.untried.failures.is_multiple_of(2);
        let untried = if newest { Among::NewestUntried } else { Among::OldestUntried };
        let (untried, failed) = ((untried, self.untried.next), (Among::Failed, self.failed.next));
        if self.untried_is_next { [untried, failed] } else { [failed, untried] }
    }

    fn pause_after(&mut self, attempt: &Attempt, now: Now) {
        let was_untried = attempt.delivery.is_untried();
        (self.untried_is_next, self.last_failure, self.has_deliveries) =
            (!was_untried, now.date, true);
        let probes = if was_untried { &mut self.untried } else { &mut self.failed };
        let pause = match self.answered && !attempt.settings.at_most_once() {
            true => (now.instant - self.failing_since)
                .mul_f64(PAUSE_SHARE)
                .clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
            false => doubling_pause(probes.failures),
        };
        *probes = Probes { failures: probes.failures + 1, next: now.instant + pause };
    }

    pub fn not_sent(&mut self, attempt: &Attempt, failure: &Failure, now: Now) {
        self.cause = failure.to_string();
        if attempt.is_probe {
            self.pause_after(attempt, now);
        }
    }

    /// Notes the failure of a probe, and says what it costs.
    pub fn failed(&mut self, call: &FailedCall, is_known_bad: bool, now: Now) -> Cost {
        self.note(&call.failure);
        self.pause_after(&call.attempt, now);
        self.failures_since_success = self.failures_since_success.map(|count| count + 1);
        let position = &call.attempt.delivery.position;
        self.recovery.take_if(|recovery| *position > recovery.oldest_success);
        if let Some(recovery) = &mut self.recovery {
            recovery.newest_failure = recovery.newest_failure.take().max(Some(position.clone()));
            recovery.last_failed = true;
        }
        if call.is_in_grace() {
            return Cost::Outage;
        }
        if self.charges_head(&call.attempt, is_known_bad) {
            return Cost::Charged(Some(Blame::Event));
        }
        // Under ordering the attempts go to one event, since only its dead letter frees a key. It is
        // waited for a little, and is then taken to have ended.
        let id = call.attempt.delivery.id();
        let is_another = call.attempt.settings.ordering().is_some()
            && self.last_charged.as_ref().is_some_and(|it| it != id);
        if now.instant
            < self.next_charge + if is_another { CHARGE_INTERVAL / 2 } else { Duration::ZERO }
        {
            return Cost::Outage;
        }
        (self.next_charge, self.last_charged) = (now.instant + CHARGE_INTERVAL, Some(id.clone()));
        Cost::LongOutage
    }

    fn charges_head(&mut self, attempt: &Attempt, is_known_bad: bool) -> bool {
        let Attempt { delivery, settings, .. } = attempt;
        let is_bad_head = settings.ordering().is_some() && is_known_bad;
        if is_bad_head
            && self.charged_heads.len() < MOST_CHARGED_HEADS
            && !self.charged_heads.contains(delivery.id())
        {
            self.charged_heads.push(delivery.id().clone());
        }
        self.charged_heads.contains(delivery.id())
    }

    pub fn succeeded(&mut self, attempt: &Attempt, now: Now) -> Progress {
        if !attempt.is_probe {
            return Progress::Continues;
        }
        let (position, probes) =
            (&attempt.delivery.position, Probes { failures: 0, next: now.instant });
        (self.untried, self.failed) = (probes, probes);
        self.untried_is_next = !attempt.delivery.is_untried();
        (self.failing_since, self.next_charge) = (now.instant, now.instant + CHARGE_INTERVAL);
        self.recovery.take_if(|it| it.newest_failure.as_ref().is_some_and(|it| position <= it));
        let failures = self.failures_since_success.replace(0);
        if let Some(failures) = failures.filter(|_| self.recovery.is_none()) {
            self.usual_failures = (self.usual_failures * 3.0 + f64::from(failures)) / 4.0;
        }
        let recovery = self.recovery.get_or_insert_with(|| Recovery {
            successes: 0,
            oldest_success: position.clone(),
            newest_failure: None,
            contrasts: 0,
            last_failed: false,
        });
        recovery.successes += 1;
        recovery.contrasts += u32::from(std::mem::take(&mut recovery.last_failed));
        recovery.oldest_success = position.min(&recovery.oldest_success).clone();
        // The more luck a sink has shown, the more it takes to call its events bad.
        let more = if recovery.contrasts > 1 { self.usual_failures.min(12.0) as u32 } else { 0 };
        if recovery.successes < SUCCESSES_THAT_END_IT + more {
            return Progress::Continues;
        }
        let is_bad_run = recovery.contrasts >= SUCCESSES_THAT_END_IT - 1;
        Progress::Over { bad_events_before: is_bad_run.then(|| recovery.oldest_success.clone()) }
    }
}

/// Rejections in a row under `ordered`. Each is believed, but the pauses between them grow, so that
/// a sink that wrongly rejects everything makes dead letters slowly.
#[derive(Default)]
pub(super) struct Rejections {
    count: u32,
    /// Set from the second on, until the queue is empty.
    run: Option<(Trouble, Instant)>,
    last_at: Option<DateTime>,
}

impl Rejections {
    pub fn add(&mut self, failure: &Failure, now: Now) {
        /// Leaves time for the claim and the call, within the longest pause.
        const LONGEST: Duration = Duration::from_secs(8);
        (self.count, self.last_at) = (self.count.saturating_add(1), Some(now.date));
        if self.count > 1 {
            let since = self.run.as_ref().map_or(now.date, |(trouble, _)| trouble.since);
            let next = now.instant + doubling_pause(self.count).min(LONGEST);
            self.run = Some((Trouble { since, cause: failure.to_string() }, next));
        }
    }

    pub fn next_call(&self) -> Option<Instant> {
        self.run.as_ref().map(|(_, next)| *next)
    }

    pub fn report(&self) -> Option<Trouble> {
        self.run.as_ref().map(|(trouble, _)| trouble.clone())
    }

    /// An event has succeeded at this time, here or at another replica.
    pub fn success_at(&mut self, time: Option<DateTime>) {
        if time >= self.last_at {
            *self = Self::default();
        }
    }

    pub fn queue_is_empty(&mut self) {
        self.run = None;
    }
}
