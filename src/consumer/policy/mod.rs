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

mod calls;
pub(super) mod canary;
mod concurrency;
mod evidence;
mod outage;
mod rate;
mod retry;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bson::DateTime;

pub(super) use self::{calls::CallNumber, retry::outcome_of_lost_lock};
use self::{
    calls::Calls,
    concurrency::ConcurrencyLimit,
    evidence::{Evidence, Finding},
    outage::{Outage, Progress},
    rate::RateLimit,
    retry::{Backoff, Cost, FailedCall},
};
use crate::model::{
    Among, Blame, Cause, LatestAnswers, OpenDelivery, Ordering, Outcome, Settings, SinkTrouble,
    Verdict,
};

/// For this long after an event's first failure, an answer that says "busy" uses no retry.
pub(super) const BUSY_GRACE: Duration = Duration::from_mins(10);

/// One moment, on both of the clocks that matter.
#[derive(Debug, Clone, Copy)]
pub(super) struct Now {
    /// This process's clock, for waits and for timing calls.
    pub instant: Instant,
    /// MongoDB's clock, for the times that are stored.
    pub date: DateTime,
}

/// A call that has begun.
#[derive(Debug)]
pub(super) struct Attempt {
    pub number: CallNumber,
    /// As it was before the claim.
    pub delivery: OpenDelivery,
    /// As they were at the claim: claimed work finishes under the settings that it began with.
    pub settings: Arc<Settings>,
    pub began: Now,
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
    sink_is_untried: bool,
    calls: Calls,
    backoff: Backoff,
    evidence: Evidence,
    outage: Option<Outage>,
    /// The latest probe, and until when the next one waits for it to end.
    probe: Option<(CallNumber, Instant)>,
    rejections: outage::Rejections,
    rate: RateLimit,
    concurrency: ConcurrencyLimit,
    decided: Vec<(Attempt, Outcome)>,
}

impl Policy {
    pub fn new(max_concurrency: usize, is_canary: bool, seed: u64) -> Self {
        Self {
            is_canary,
            sink_is_untried: false,
            calls: Calls::default(),
            backoff: Backoff::new(seed),
            evidence: Evidence::default(),
            outage: None,
            probe: None,
            rejections: Default::default(),
            rate: RateLimit::default(),
            concurrency: ConcurrencyLimit::new(max_concurrency),
            decided: Vec::new(),
        }
    }

    /// While no call to a changed sink has succeeded, a wrong URL is likelier than a bad event. So until
    /// this worker's first success, one failure is an outage.
    pub fn distrust_sink(&mut self, is_untried: bool) {
        self.sink_is_untried = is_untried;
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

    /// The limit of calls while probing. It leaves room for one probe beside the calls that are
    /// running, since those may be slow or may never end.
    pub fn limit_for_probes(&self) -> usize {
        self.in_flight() + usize::from(self.running_probe().is_none())
    }

    fn running_probe(&self) -> Option<Instant> {
        self.probe.filter(|(number, _)| self.calls.is_running(*number)).map(|(_, until)| until)
    }

    /// The earliest time at which the rate limit lets another call begin.
    pub fn next_start(&self) -> Option<Instant> {
        self.rate.next_start()
    }

    pub fn in_flight(&self) -> usize {
        self.calls.in_flight()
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
        self.rate.call_began(now.instant);
        let number = self.calls.begin();
        if matches!(self.allowance(), Allowance::Probe(_)) {
            self.probe = Some((number, now.instant + self.calls.patience()));
        }
        Attempt {
            number,
            delivery,
            settings,
            began: now,
            concurrency: self.calls.in_flight(),
            is_probe: self.outage.is_some(),
        }
    }

    /// Ends a call that never reached the handler, and so says nothing about the sink.
    pub fn withdraw(&mut self, attempt: Attempt, outcome: Outcome) {
        self.calls.did_not_succeed(attempt.number, false);
        self.decided.push((attempt, outcome));
    }

    /// The outcome is among the [decisions](Self::decisions) at once, or when there is more evidence.
    pub fn answered(&mut self, attempt: Attempt, verdict: Verdict, now: Now) {
        if self.is_canary {
            return self.withdraw(attempt, canary::outcome(verdict, now.date));
        }
        if !matches!(verdict, Verdict::NotSent(_)) {
            // Something answers again. The answer itself shows whether the sink is failing.
            self.outage.take_if(|outage| attempt.is_probe && outage.is_only_unreachable());
            let retries_succeed = self.backoff.retries_succeed(now.instant);
            self.rate.observe(&attempt, &verdict, retries_succeed, now.instant);
            self.concurrency.observe(&attempt, &verdict, now.instant);
        }
        let (failure, cause, least_wait) = match verdict {
            Verdict::Success => return self.succeeded(attempt, Outcome::Success, now),
            Verdict::Partial(failure) => {
                return self.succeeded(attempt, Outcome::DeadLetter(failure), now);
            }
            Verdict::NotSent(failure) => {
                self.concurrency.start_again(self.calls.in_flight(), now.instant);
                let outage = self.outage.get_or_insert_with(|| Outage::begin(now));
                outage.not_sent(&attempt, &failure, now);
                return self.withdraw(attempt, Outcome::HandBack);
            }
            Verdict::Reject(failure) => (failure, None, None),
            Verdict::Retry { failure, cause, after } => (failure, Some(cause), after),
        };
        self.failed(FailedCall { attempt, failure, cause, least_wait, at: now }, now);
    }

    fn succeeded(&mut self, attempt: Attempt, outcome: Outcome, now: Now) {
        self.calls.succeeded(attempt.number, now.instant - attempt.began.instant);
        self.backoff.succeeded(&attempt, now);
        self.rejections.success_at(Some(now.date));
        self.evidence.succeeded(&attempt, now);
        let progress = self.outage.as_mut().map(|outage| outage.succeeded(&attempt, now));
        self.note_progress(progress, now);
        self.decided.push((attempt, outcome));
    }

    fn failed(&mut self, call: FailedCall, now: Now) {
        let attempt = &call.attempt;
        let later = self.calls.answers_after(attempt.number);
        self.calls.did_not_succeed(attempt.number, self.evidence.counts_against_sink(&call, now));
        let blames_sink = self.sink_is_untried && self.latest_answers().success_at.is_none();
        let is_one_queue = attempt.settings.ordering() == Some(Ordering::Total);
        if call.is_rejection() && is_one_queue && !blames_sink {
            // No event behind it can be tried, so nothing could show that the sink is wrong.
            self.outage = None;
            self.rejections.add(&call.failure, now);
            return self.decide(call, Cost::Charged(None));
        }
        let known_bad = self.evidence.is_known_bad(&call, now);
        let finding = match &mut self.outage {
            Some(outage) if attempt.is_probe => {
                let cost = outage.failed(&call, known_bad, now);
                self.evidence.own_answers.add_failure(attempt.delivery.id().clone(), now.date);
                return self.decide(call, cost);
            }
            Some(outage) if !outage.is_only_unreachable() => {
                let cost = if known_bad { Cost::Charged(Some(Blame::Event)) } else { Cost::Outage };
                return self.decide(call, cost);
            }
            _ if blames_sink && !known_bad => Finding::Outage(call.failure.clone(), vec![call]),
            _ => self.evidence.failed(call, later, now),
        };
        self.act_on(finding, now);
    }

    fn act_on(&mut self, finding: Finding, now: Now) {
        match finding {
            Finding::NotYet => {}
            Finding::Judged(call, cost) => self.decide(*call, cost),
            Finding::Outage(last_failure, calls) => {
                self.concurrency.start_again(self.calls.in_flight(), now.instant);
                self.outage.get_or_insert_with(|| Outage::begin(now)).note(&last_failure);
                calls.into_iter().for_each(|call| self.decide(call, Cost::Outage));
            }
        }
    }

    fn decide(&mut self, call: FailedCall, cost: Cost) {
        self.decided.push(self.backoff.outcome(call, cost));
    }

    fn note_progress(&mut self, progress: Option<Progress>, now: Now) {
        if let Some(Progress::Over { bad_events_before }) = progress {
            self.outage = None;
            self.concurrency.start_again(self.calls.in_flight(), now.instant);
            self.evidence.outage_ended(bad_events_before, now);
        }
    }

    /// No delivery is open any more, so there is nothing left to probe with.
    pub fn nothing_is_open(&mut self, now: Now) {
        let progress = self.outage.as_mut().map(Outage::nothing_is_open);
        self.note_progress(progress, now);
        self.rejections.queue_is_empty();
    }

    pub fn latest_answers(&self) -> &LatestAnswers {
        &self.evidence.own_answers
    }

    /// Whether a failure is waiting for evidence, which other replicas may have.
    pub fn awaits_evidence(&self) -> bool {
        self.evidence.is_waiting()
    }

    /// Their failures can show an outage. Their successes are never held against an event, because
    /// each replica may have a sink of its own.
    pub fn hear_from_others(&mut self, answers: LatestAnswers, now: Now) {
        self.rejections.success_at(answers.success_at);
        let progress = self.outage.as_ref().map(|it| it.success_elsewhere(answers.success_at));
        self.note_progress(progress, now);
        self.evidence.others_answers = answers;
    }

    /// The outcomes that have been decided since this was last asked.
    pub fn decisions(&mut self, now: Now) -> impl Iterator<Item = (Attempt, Outcome)> + use<'_> {
        self.probe.take_if(|(_, until)| *until <= now.instant);
        loop {
            match self.evidence.review(&self.calls, now) {
                Finding::NotYet => return self.decided.drain(..),
                finding => self.act_on(finding, now),
            }
        }
    }

    /// When to ask for [`Self::decisions`] again, if no call ends before then.
    pub fn next_decision(&self) -> Option<Instant> {
        self.evidence.next_review(&self.calls).into_iter().chain(self.running_probe()).min()
    }
}

fn cause_of(verdict: &Verdict) -> Option<Cause> {
    match verdict {
        Verdict::Retry { cause, .. } => Some(*cause),
        _ => None,
    }
}
