//! Decides whether a failure is the event's fault, or whether the sink is failing.
//!
//! A failure waits a moment for the answers to the calls that began after it. If those succeed, the
//! event is at fault. If other events fail too, with no success in between, that is an outage. If no
//! other event is tried, the failure counts, so that a lone bad event still becomes a dead letter.
//!
//! Only calls that began later are evidence: one that was under way as the sink broke proves nothing.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bson::DateTime;

use super::{
    Attempt, CallNumber, Now,
    calls::{Answers, Calls},
    retry::{Cost, FailedCall},
};
use crate::model::{Blame, EventId, Failing, Failure, LatestAnswers, Position};

/// How long a failure waits for evidence.
const WAIT: Duration = Duration::from_secs(1);
/// A failure that would make a dead letter waits this long at most, while evidence keeps coming.
const LAST_ATTEMPTS_WAIT: Duration = Duration::from_secs(30);
/// This many later successes end the wait early. One alone could be luck.
const ENOUGH_SUCCESSES: usize = 3;
/// When this many events have failed in a row, no more calls begin. The number grows towards the second
/// where rows of failures have turned out to be ordinary, as when one tenant's events all fail.
const FAILURES_IN_A_ROW: [usize; 2] = [5, 16];
/// How long the finding holds that the events before some position are bad.
const BAD_RUN_LIFETIME: Duration = Duration::from_mins(10);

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

#[derive(Default)]
pub(super) struct Evidence {
    /// The latest call to begin, of those that have succeeded.
    last_success: CallNumber,
    /// For the other replicas, and from them.
    pub own_answers: LatestAnswers,
    pub others_answers: LatestAnswers,
    /// The events that have failed in calls that began after `last_success`.
    failed_since: BTreeMap<EventId, (CallNumber, DateTime)>,
    /// The longest such row that a success has ended since the last outage.
    longest_row: usize,
    /// Set while the row is too long: its first call, when it became so, and the failure that made it so.
    suspicion: Option<(CallNumber, Instant, Failure)>,
    waiting: Vec<Waiting>,
    /// When the latest calls began that succeeded and were no probes, the oldest first.
    successes_began: [Option<DateTime>; ENOUGH_SUCCESSES],
    /// Probes have shown that the events before this position are bad.
    bad_run: Option<(Position, Instant)>,
}

impl Evidence {
    pub fn succeeded(&mut self, attempt: &Attempt, now: Now) {
        if attempt.number > self.last_success {
            self.longest_row = self.longest_row.max(self.failed_since.len());
            (self.last_success, self.own_answers.success_at) = (attempt.number, Some(now.date));
            self.failed_since.retain(|_, (number, _)| *number > attempt.number);
            if !self.row_is_too_long() {
                self.suspicion = None;
            }
        }
        if let Some((end, _)) = &mut self.bad_run
            && attempt.delivery.position < *end
        {
            *end = attempt.delivery.position.clone();
        }
        if !attempt.is_probe {
            self.successes_began[0] = self.successes_began[0].max(Some(attempt.began.date));
            self.successes_began.sort_unstable();
        }
        self.count(attempt.number, true, now);
    }

    fn count(&mut self, number: CallNumber, succeeded: bool, now: Now) {
        for waiting in self.waiting.iter_mut().filter(|it| it.call.attempt.number < number) {
            waiting.later.add(succeeded);
            // Before a dead letter is made, more evidence is worth waiting for while it keeps coming.
            if waiting.call.would_be_final() {
                waiting.until =
                    (now.instant + WAIT).min(waiting.call.at.instant + LAST_ATTEMPTS_WAIT);
            }
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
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
        let others_succeeded = |failing: Failing| self.successes_began[0] > Some(failing.since);
        !call.is_in_grace()
            && (delivery.blame() == Some(Blame::Event)
                || delivery.attempt > 0 && delivery.failing.is_some_and(others_succeeded)
                || self.bad_run.as_ref().is_some_and(in_run))
    }

    /// Whether this failure says something new about the sink. A retry does not if its first failure has
    /// been counted. One that was refunded does, since it may show that an outage is back.
    pub fn counts_against_sink(&self, call: &FailedCall, now: Now) -> bool {
        let delivery = &call.attempt.delivery;
        let was_refunded = delivery.blame() == Some(Blame::Sink) && !call.is_in_grace();
        (delivery.is_untried() || was_refunded) && !self.is_known_bad(call, now)
    }

    /// `later` has the answers so far to the calls that began after this one.
    pub fn failed(&mut self, call: FailedCall, later: Answers, now: Now) -> Finding {
        if self.is_known_bad(&call, now) {
            return Finding::Judged(call.into(), Cost::Charged(Some(Blame::Event)));
        }
        let Attempt { number, delivery, .. } = &call.attempt;
        let is_news = self.counts_against_sink(&call, now);
        if is_news {
            self.count(*number, false, now);
            self.own_answers.add_failure(delivery.id().clone(), now.date);
            if *number > self.last_success {
                self.failed_since.insert(delivery.id().clone(), (*number, now.date));
            }
        }
        if is_news && *number > self.last_success && self.row_is_too_long() {
            let first = self.failed_since.values().min().map_or(*number, |first| first.0);
            self.suspicion.get_or_insert_with(|| (first, now.instant, call.failure.clone()));
        }
        if call.is_in_grace() && !self.is_still_busy(&call) {
            return Finding::Judged(call.into(), Cost::Refunded);
        }
        let wait = match call.scheduled_wait().filter(|_| !call.would_be_final()) {
            // The wait for evidence does not delay the retry.
            Some(scheduled) => scheduled.min(WAIT),
            None => WAIT,
        };
        self.waiting.push(Waiting { call, until: now.instant + wait, later });
        Finding::NotYet
    }

    /// The sink says again that it is busy, and nothing has succeeded since it first did. That is an
    /// outage, although on a quiet topic no second event comes to confirm it.
    fn is_still_busy(&self, call: &FailedCall) -> bool {
        let success_at = self.own_answers.success_at.max(self.others_answers.success_at);
        let failing = call.attempt.delivery.failing;
        call.is_in_grace() && failing.is_some_and(|it| success_at < Some(it.since))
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

    /// Whether two events have failed, here or at other replicas, since the last success anywhere.
    fn two_events_fail(&self) -> bool {
        let LatestAnswers { success_at, failures } = &self.others_answers;
        let here = self.failed_since.iter().map(|(event, (_, at))| (event, at));
        let elsewhere = failures.iter().map(|(event, at)| (event, at));
        let elsewhere = elsewhere.filter(|(_, at)| Some(**at) > self.own_answers.success_at);
        let mut failed =
            here.chain(elsewhere).filter(|(_, at)| Some(**at) > *success_at).map(|it| it.0);
        let first = failed.next();
        failed.any(|event| Some(event) != first)
    }

    /// For each waiting failure: when it is judged, and whether it then shows an outage.
    fn deadlines(&self, calls: &Calls) -> impl Iterator<Item = (Instant, bool)> {
        let two_events_fail = self.is_waiting() && self.two_events_fail();
        self.waiting.iter().map(move |Waiting { call, until, later }| {
            let is_outage = match call.is_in_grace() {
                true => self.is_still_busy(call),
                false => two_events_fail && call.attempt.number > self.last_success,
            };
            let deadline = if later.are_enough() {
                call.at.instant
            } else if (is_outage || later.are_mixed())
                && calls.any_running_after(call.attempt.number)
            {
                call.at.instant + calls.patience()
            } else {
                *until
            };
            (deadline, is_outage)
        })
    }

    /// When the suspicion of an outage becomes a finding, unless a call succeeds first.
    fn confirmed_at(&self, calls: &Calls) -> Option<Instant> {
        let (first, since, _) = self.suspicion.as_ref()?;
        Some(if calls.any_running_after(*first) { *since + calls.patience() } else { *since })
    }

    pub fn next_review(&self, calls: &Calls) -> Option<Instant> {
        self.deadlines(calls).map(|(deadline, _)| deadline).chain(self.confirmed_at(calls)).min()
    }

    /// Makes one finding that has waited long enough.
    pub fn review(&mut self, calls: &Calls, now: Now) -> Finding {
        let confirmed = self.confirmed_at(calls).is_some_and(|at| at <= now.instant);
        if let Some((.., failure)) = self.suspicion.take_if(|_| confirmed) {
            return Finding::Outage(failure, self.all_waiting().collect());
        }
        let due = self.deadlines(calls).enumerate().find(|(_, (at, _))| *at <= now.instant);
        let Some((index, (_, is_outage))) = due else { return Finding::NotYet };
        if is_outage {
            return Finding::Outage(
                self.waiting[index].call.failure.clone(),
                self.all_waiting().collect(),
            );
        }
        let waiting = self.waiting.swap_remove(index);
        let cost = match waiting.later {
            later if later.are_mixed() || waiting.call.is_in_grace() => Cost::Refunded,
            later if later.are_enough() => Cost::Charged(Some(Blame::Event)),
            _ => Cost::Charged(None),
        };
        Finding::Judged(waiting.call.into(), cost)
    }
}

impl Answers {
    /// They show that the sink is succeeding for other events.
    fn are_enough(self) -> bool {
        self.successes >= ENOUGH_SUCCESSES.max(self.failures)
    }

    /// They show that the sink fails for most events, but not for all.
    fn are_mixed(self) -> bool {
        (1..self.failures).contains(&self.successes)
    }

    fn add(&mut self, succeeded: bool) {
        *if succeeded { &mut self.successes } else { &mut self.failures } += 1;
    }
}
