//! What each answer of the sink means, how many calls may run, and when to retry.
//!
//! The policy does no I/O and reads no clock. It is told when calls begin and how they end, and
//! returns decisions. Each worker has one for each subscription.
//!
//! | File | Question |
//! |---|---|
//! | `evidence` | Is a failure the event's fault, or is the sink failing? |
//! | `outage` | While the sink is failing, what is tried next, and when is that over? |
//! | `rate` | How many calls a second does a sink take that says it is busy? |
//! | `concurrency` | How many calls at once does a sink take that times out? |
//! | `retry` | When is a failed delivery tried again, and when is it a dead letter? |
//! | `canary` | How does a canary differ from a stable worker? |

pub(super) mod canary;
mod concurrency;
mod evidence;
mod outage;
mod rate;
mod retry;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use bson::DateTime;

pub(super) use self::retry::outcome_of_lost_lock;
use self::{
    concurrency::ConcurrencyLimit,
    evidence::{Evidence, Finding},
    outage::{Outage, Progress},
    rate::RateLimit,
    retry::{Cost, FailedCall},
};
use crate::model::{
    Among, Blame, Cause, OpenDelivery, Ordering, Outcome, Position, Settings, SinkTrouble, Verdict,
};

/// For this long after an event's first failure, an answer that says "busy" uses no retry.
pub(super) const BUSY_GRACE: Duration = Duration::from_secs(600);

/// One moment, on both of the clocks that matter.
#[derive(Debug, Clone, Copy)]
pub(super) struct Now {
    /// This process's clock, for waits and for timing calls.
    pub instant: Instant,
    /// MongoDB's clock, for the times that are stored.
    pub date: DateTime,
}

/// Calls are numbered in the order in which they begin.
pub(super) type CallNumber = u64;

/// A call that has begun.
#[derive(Debug)]
pub(super) struct Attempt {
    pub number: CallNumber,
    /// As it was before the claim.
    pub delivery: OpenDelivery,
    /// As they were at the claim: claimed work finishes under the settings that it began with.
    pub settings: Arc<Settings>,
    pub began: Instant,
    /// The calls in flight when it began, itself included.
    concurrency: usize,
    is_probe: bool,
}

/// What may be called.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Allowance {
    /// This many at once, and at most this many a second.
    Calls { limit: usize, per_second: Option<f64> },
    /// The sink is failing, so there is one call at a time. Each entry says what may be tried from
    /// when. The first that is due and finds a delivery is taken.
    Probe([(Among, Instant); 2]),
}

pub(super) struct Policy {
    is_canary: bool,
    calls_begun: CallNumber,
    in_flight: BTreeSet<CallNumber>,
    evidence: Evidence,
    outage: Option<Outage>,
    rejections: outage::Rejections,
    rate: RateLimit,
    concurrency: ConcurrencyLimit,
    random: fastrand::Rng,
    decided: Vec<(Attempt, Outcome)>,
}

impl Policy {
    pub fn new(max_concurrency: usize, is_canary: bool, seed: u64) -> Self {
        Self {
            is_canary,
            calls_begun: 0,
            in_flight: BTreeSet::new(),
            evidence: Evidence::default(),
            outage: None,
            rejections: Default::default(),
            rate: RateLimit::default(),
            concurrency: ConcurrencyLimit::new(max_concurrency),
            random: fastrand::Rng::with_seed(seed),
            decided: Vec::new(),
        }
    }

    pub fn allowance(&self) -> Allowance {
        let not_before = |time: Instant| self.rate.next_start().map_or(time, |it| it.max(time));
        if let Some(outage) = &self.outage {
            return Allowance::Probe(outage.probes().map(|(among, at)| (among, not_before(at))));
        }
        match self.rejections.next_call() {
            Some(at) => Allowance::Probe([(Among::All, at); 2]),
            // The calls in flight are about to show whether this is an outage.
            None if self.evidence.suspects_outage() => {
                Allowance::Calls { limit: 0, per_second: None }
            }
            None => Allowance::Calls {
                limit: self.concurrency.limit(),
                per_second: self.rate.per_second(),
            },
        }
    }

    /// The earliest time at which the rate limit lets another call begin.
    pub fn next_start(&self) -> Option<Instant> {
        self.rate.next_start()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// What the status should say of the sink.
    pub fn trouble(&self) -> SinkTrouble {
        SinkTrouble {
            outage: self.outage.as_ref().and_then(Outage::report),
            rejecting: self.rejections.report(),
            throttled: self.rate.per_second().is_some() || self.concurrency.is_lowered(),
        }
    }

    /// How often the number of pending deliveries should double, so that probes reach past a long
    /// run of bad events.
    pub fn look_ahead_doublings(&self) -> u32 {
        self.outage.as_ref().map_or(0, Outage::look_ahead_doublings)
    }

    pub fn begin(&mut self, delivery: OpenDelivery, settings: Arc<Settings>, now: Now) -> Attempt {
        self.calls_begun += 1;
        self.in_flight.insert(self.calls_begun);
        self.rate.call_began(now.instant);
        Attempt {
            number: self.calls_begun,
            delivery,
            settings,
            began: now.instant,
            concurrency: self.in_flight.len(),
            is_probe: self.outage.is_some(),
        }
    }

    /// Ends a call that never reached the handler, and so says nothing about the sink.
    pub fn withdraw(&mut self, attempt: Attempt, outcome: Outcome) {
        self.in_flight.remove(&attempt.number);
        self.decided.push((attempt, outcome));
    }

    /// The outcome is among the [decisions](Self::decisions) at once, or when there is more evidence.
    pub fn answered(&mut self, attempt: Attempt, verdict: Verdict, now: Now) {
        if self.is_canary {
            return self.withdraw(attempt, canary::outcome(verdict, now.date));
        }
        self.in_flight.remove(&attempt.number);
        if !matches!(verdict, Verdict::NotSent(_)) {
            // Something answers again. The answer itself shows whether the sink is failing.
            self.outage.take_if(|outage| attempt.is_probe && outage.is_only_unreachable());
            self.rate.observe(&attempt, &verdict, now.instant);
            self.concurrency.observe(&attempt, &verdict, now.instant);
        }
        let (failure, cause, least_wait) = match verdict {
            Verdict::Success => return self.succeeded(attempt, Outcome::Success, now),
            Verdict::Partial(failure) => {
                return self.succeeded(attempt, Outcome::DeadLetter(failure), now);
            }
            Verdict::NotSent(failure) => {
                self.concurrency.start_again(now.instant);
                let outage = self.outage.get_or_insert_with(|| Outage::begin(now));
                outage.not_sent(&attempt, &failure, now);
                return self.decided.push((attempt, Outcome::HandBack));
            }
            Verdict::Reject(failure) => (failure, None, None),
            Verdict::Retry { failure, cause, after } => (failure, Some(cause), after),
        };
        self.failed(FailedCall { attempt, failure, cause, least_wait, at: now }, now);
    }

    fn succeeded(&mut self, attempt: Attempt, outcome: Outcome, now: Now) {
        self.rejections = Default::default();
        self.evidence.succeeded(&attempt, now);
        match self.outage.as_mut().map(|outage| outage.succeeded(&attempt, now)) {
            None | Some(Progress::Continues) => {}
            Some(Progress::Over { bad_events_before }) => self.end_outage(bad_events_before, now),
        }
        self.decided.push((attempt, outcome));
    }

    fn failed(&mut self, call: FailedCall, now: Now) {
        let attempt = &call.attempt;
        if call.is_rejection() && attempt.settings.ordering() == Some(Ordering::Total) {
            // No event behind it can be tried, so nothing could show that the sink is wrong.
            self.outage = None;
            self.rejections.add(&call.failure, now);
            return self.decide(call, Cost::Charged(None));
        }
        let finding = match &mut self.outage {
            Some(outage) if attempt.is_probe => {
                let cost = outage.failed(&call, now);
                return self.decide(call, cost);
            }
            Some(outage) if !outage.is_only_unreachable() => {
                let known_bad = self.evidence.is_known_bad(&call, now);
                let cost = if known_bad { Cost::Charged(Some(Blame::Event)) } else { Cost::Outage };
                return self.decide(call, cost);
            }
            _ => self.evidence.failed(call, now),
        };
        self.act_on(finding, now);
    }

    fn act_on(&mut self, finding: Finding, now: Now) {
        match finding {
            Finding::NotYet => {}
            Finding::Judged(call, cost) => self.decide(*call, cost),
            Finding::Outage(last_failure, calls) => {
                self.concurrency.start_again(now.instant);
                self.outage.get_or_insert_with(|| Outage::begin(now)).note(&last_failure);
                calls.into_iter().for_each(|call| self.decide(call, Cost::Outage));
            }
        }
    }

    fn decide(&mut self, call: FailedCall, cost: Cost) {
        self.decided.push(call.outcome(cost, self.random.f64()));
    }

    fn end_outage(&mut self, bad_events_before: Option<Position>, now: Now) {
        self.outage = None;
        self.concurrency.start_again(now.instant);
        self.evidence.outage_ended(bad_events_before, now);
    }

    /// No delivery is open any more, so there is nothing left to probe with.
    pub fn nothing_is_open(&mut self, now: Now) {
        if self.outage.is_some() {
            self.end_outage(None, now);
        }
        self.rejections.queue_is_empty();
    }

    /// The outcomes that have been decided since this was last asked.
    pub fn decisions(&mut self, now: Now) -> impl Iterator<Item = (Attempt, Outcome)> + use<'_> {
        loop {
            match self.evidence.review(self.in_flight.last().copied(), now) {
                Finding::NotYet => return self.decided.drain(..),
                finding => self.act_on(finding, now),
            }
        }
    }

    /// When [`Self::decisions`] has more, if no call ends before then.
    pub fn next_decision(&self) -> Option<Instant> {
        self.evidence.next_review(self.in_flight.last().copied())
    }
}

fn cause_of(verdict: &Verdict) -> Option<Cause> {
    match verdict {
        Verdict::Retry { cause, .. } => Some(*cause),
        _ => None,
    }
}
