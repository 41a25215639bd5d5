//! Decides whether a failure is the event's fault, or whether the sink is failing.
//!
//! A failure waits a moment for the answers to the calls that began after it. If those succeed, the
//! event is at fault. If other events fail too, with no success in between, that is an outage. If no
//! other event is tried, the failure counts, so that a lone bad event still becomes a dead letter.
//!
//! Only calls that began later are evidence: one that was under way as the sink broke proves nothing.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use bson::DateTime;

use super::{
    Attempt, CallNumber, Now,
    retry::{Cost, FailedCall},
};
use crate::model::{Blame, EventId, Failure, Ordering, Position};

/// How long a failure waits for evidence.
const WAIT: Duration = Duration::from_secs(1);
/// Before it declares an outage, it waits this long at most for calls that are still running.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// This many later successes end the wait early. One alone could be luck.
const ENOUGH_SUCCESSES: usize = 3;
/// When this many events have failed in a row, no more calls begin. The number grows towards the second
/// where rows of failures have turned out to be ordinary, as when one tenant's events all fail.
const FAILURES_IN_A_ROW: [usize; 2] = [5, 16];
/// How long the finding holds that the events before some position are bad.
const BAD_RUN_LIFETIME: Duration = Duration::from_secs(600);

pub(super) enum Finding {
    NotYet,
    Judged(Box<FailedCall>, Cost),
    /// The sink is failing, most lately in this way, and that explains these calls.
    Outage(Failure, Vec<FailedCall>),
}

struct Waiting {
    call: FailedCall,
    until: Instant,
    later: Answers,
}

#[derive(Default, Clone, Copy)]
struct Answers {
    successes: usize,
    failures: usize,
}

#[derive(Default)]
pub(super) struct Evidence {
    /// The latest call to begin, of those that have succeeded.
    last_success: CallNumber,
    last_success_at: Option<DateTime>,
    /// The events that have failed in calls that began after it.
    failed_since: BTreeMap<EventId, CallNumber>,
    /// The longest such row that a success has ended since the last outage.
    longest_row: usize,
    /// Set while the row is too long: its first call, when it became so, and the failure that made it so.
    suspicion: Option<(CallNumber, Instant, Failure)>,
    waiting: Vec<Waiting>,
    /// The latest answers, for a slow call that fails after later ones have ended.
    recent: VecDeque<(CallNumber, bool)>,
    /// Probes have shown that the events before this position are bad.
    bad_run: Option<(Position, Instant)>,
}

impl Evidence {
    pub fn succeeded(&mut self, attempt: &Attempt, now: Now) {
        if attempt.number > self.last_success {
            self.longest_row = self.longest_row.max(self.failed_since.len());
            (self.last_success, self.last_success_at) = (attempt.number, Some(now.date));
            self.failed_since.retain(|_, number| *number > attempt.number);
            if !self.row_is_too_long() {
                self.suspicion = None;
            }
        }
        if let Some((end, _)) = &mut self.bad_run
            && attempt.delivery.position < *end
        {
            *end = attempt.delivery.position.clone();
        }
        self.count(attempt.number, true);
    }

    fn count(&mut self, number: CallNumber, succeeded: bool) {
        const REMEMBERED: usize = 32;
        let earlier = self.waiting.iter_mut().filter(|it| it.call.attempt.number < number);
        earlier.for_each(|waiting| waiting.later.add(succeeded));
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back((number, succeeded));
    }

    pub fn outage_ended(&mut self, bad_events_before: Option<Position>, now: Now) {
        self.longest_row = 0;
        self.bad_run = bad_events_before.map(|end| (end, now.instant + BAD_RUN_LIFETIME));
    }

    /// Whether earlier evidence is against this event, so that its failure says nothing about the sink.
    pub fn is_known_bad(&self, call: &FailedCall, now: Now) -> bool {
        let delivery = &call.attempt.delivery;
        let in_run =
            |(end, until): &(Position, Instant)| delivery.position < *end && now.instant < *until;
        !call.is_in_grace()
            && (delivery.failing.is_some_and(|it| it.blame == Some(Blame::Event))
                || self.bad_run.as_ref().is_some_and(in_run))
    }

    pub fn failed(&mut self, call: FailedCall, now: Now) -> Finding {
        if self.is_known_bad(&call, now) {
            return Finding::Judged(call.into(), Cost::Charged(Some(Blame::Event)));
        }
        let Attempt { number, delivery, settings, .. } = &call.attempt;
        let blamed_on_sink = delivery.failing.filter(|it| it.blame == Some(Blame::Sink));
        // Perhaps another replica saw the outage begin, or this process has restarted since.
        let still_failing = blamed_on_sink.is_some_and(|it| self.last_success_at < Some(it.since));
        // A retry is no news if its first failure has been counted. One that was refunded for an
        // outage is, since it may show that the outage is back.
        let is_news = delivery.is_untried() || blamed_on_sink.is_some() && !call.is_in_grace();
        if is_news {
            self.count(*number, false);
            if *number > self.last_success {
                self.failed_since.insert(delivery.id().clone(), *number);
            }
        }
        if still_failing {
            let failure = call.failure.clone();
            return Finding::Outage(failure, self.all_waiting().chain([call]).collect());
        }
        if is_news && *number > self.last_success && self.row_is_too_long() {
            let first = self.failed_since.values().min().map_or(*number, |first| *first);
            self.suspicion.get_or_insert_with(|| (first, now.instant, call.failure.clone()));
        }
        if call.is_in_grace() {
            return Finding::Judged(call.into(), Cost::Refunded);
        }
        let wait = match call.scheduled_wait().filter(|_| !call.is_rejection()) {
            _ if settings.ordering() == Some(Ordering::Total) => Duration::ZERO,
            // The wait for evidence does not delay the retry.
            Some(scheduled) => scheduled.min(WAIT),
            None => WAIT,
        };
        let mut later = Answers::default();
        self.recent.iter().filter(|it| it.0 > *number).for_each(|it| later.add(it.1));
        self.waiting.push(Waiting { call, until: now.instant + wait, later });
        Finding::NotYet
    }

    fn row_is_too_long(&self) -> bool {
        let [fewest, most] = FAILURES_IN_A_ROW;
        self.failed_since.len() >= (2 * self.longest_row).clamp(fewest, most)
    }

    pub fn suspects_outage(&self) -> bool {
        self.suspicion.is_some()
    }

    /// An outage explains them all.
    fn all_waiting(&mut self) -> impl Iterator<Item = FailedCall> + use<'_> {
        self.suspicion = None;
        self.waiting.drain(..).map(|waiting| waiting.call)
    }

    /// A second event has failed, and no call that began after this one has succeeded.
    fn looks_like_outage(&self, waiting: &Waiting) -> bool {
        waiting.call.attempt.number > self.last_success && self.failed_since.len() > 1
    }

    /// `running` is the latest call to begin, of those in flight.
    fn deadline(&self, waiting: &Waiting, running: Option<CallNumber>) -> Instant {
        let FailedCall { attempt, at, .. } = &waiting.call;
        match waiting.later {
            Answers { successes, failures } if successes >= ENOUGH_SUCCESSES.max(failures) => {
                at.instant
            }
            _ if running > Some(attempt.number) && self.looks_like_outage(waiting) => {
                at.instant + LONGEST_WAIT
            }
            _ => waiting.until,
        }
    }

    /// When the suspicion of an outage becomes a finding, unless a call succeeds first.
    fn confirmed_at(&self, running: Option<CallNumber>) -> Option<Instant> {
        let (first, since, _) = self.suspicion.as_ref()?;
        Some(if running > Some(*first) { *since + LONGEST_WAIT } else { *since })
    }

    pub fn next_review(&self, running: Option<CallNumber>) -> Option<Instant> {
        let deadlines = self.waiting.iter().map(|waiting| self.deadline(waiting, running));
        deadlines.chain(self.confirmed_at(running)).min()
    }

    /// Makes one finding that has waited long enough.
    pub fn review(&mut self, running: Option<CallNumber>, now: Now) -> Finding {
        let confirmed = self.confirmed_at(running).is_some_and(|at| at <= now.instant);
        if let Some((.., failure)) = self.suspicion.take_if(|_| confirmed) {
            return Finding::Outage(failure, self.all_waiting().collect());
        }
        let due = self.waiting.iter().position(|it| self.deadline(it, running) <= now.instant);
        let Some(index) = due else { return Finding::NotYet };
        if self.looks_like_outage(&self.waiting[index]) {
            return Finding::Outage(
                self.waiting[index].call.failure.clone(),
                self.all_waiting().collect(),
            );
        }
        let waiting = self.waiting.swap_remove(index);
        let cost = match waiting.later {
            Answers { successes: 0, .. } => Cost::Charged(None),
            Answers { successes, failures } if successes >= failures => {
                Cost::Charged(Some(Blame::Event))
            }
            _ => Cost::Refunded,
        };
        Finding::Judged(waiting.call.into(), cost)
    }
}

impl Answers {
    fn add(&mut self, succeeded: bool) {
        *if succeeded { &mut self.successes } else { &mut self.failures } += 1;
    }
}
