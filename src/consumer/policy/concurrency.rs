//! Finds how many calls at once a sink handles best, once its calls have begun to time out.
//!
//! The limit is halved for as long as that delivers more, and from time to time it is doubled or
//! halved on trial. A step that delivers less is taken back. Time-outs count only if the calls that succeed are
//! slow too, so events that time out by themselves do not slow the others.
//!
//! After any outage, new calls start again from one, with one more for each success.

use std::time::{Duration, Instant};

use super::{Attempt, cause_of};
use crate::model::{Blame, Cause, Verdict};

const FEWEST_ANSWERS: usize = 8;
const TOLERATED_SHARE: f64 = 0.1;
/// The time between two trials.
const REST: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Halve,
    Double,
}

pub(super) struct ConcurrencyLimit {
    most: usize,
    limit: usize,
    /// The lower limit that holds just after an outage.
    resuming: usize,
    /// The step on trial, with the limit before it and the most deliveries a second in this series of steps.
    trial: Option<(Step, usize, f64)>,
    next_trial: Step,
    rest_until: Option<Instant>,
    /// Calls that began before the limit last changed say nothing about it.
    changed_at: Option<Instant>,
    /// When a call last timed out, and how long it had been given.
    last_timeout: Option<(Instant, Duration)>,
    round: Round,
}

#[derive(Default)]
struct Round {
    timeouts: usize,
    /// The other calls, with the sums of their times and of the calls that were in flight beside them.
    answers: usize,
    call_time: Duration,
    concurrency: usize,
}

impl ConcurrencyLimit {
    pub fn new(most: usize) -> Self {
        let (trial, rest_until, changed_at, last_timeout, round) = Default::default();
        Self {
            most,
            limit: most,
            resuming: most,
            trial,
            next_trial: Step::Double,
            rest_until,
            changed_at,
            last_timeout,
            round,
        }
    }

    pub fn limit(&self) -> usize {
        self.limit.min(self.resuming)
    }

    pub fn is_lowered(&self) -> bool {
        self.limit < self.most
    }

    /// An outage has begun or ended. If calls have just timed out, too many at once may be its cause.
    pub fn start_again(&mut self, in_flight: usize, now: Instant) {
        self.resuming = in_flight + 1;
        if self.last_timeout.is_some_and(|(at, _)| now < at + REST) {
            (self.limit, self.resuming, self.changed_at) = (1, self.most, Some(now));
            (self.trial, self.rest_until, self.round) = Default::default();
        }
    }

    pub fn observe(&mut self, attempt: &Attempt, verdict: &Verdict, now: Instant) {
        let (timed_out, took) =
            (cause_of(verdict) == Some(Cause::Timeout), now - attempt.began.instant);
        if timed_out {
            self.last_timeout = Some((now, took));
        } else {
            self.resuming = (self.resuming + 1).min(self.most);
        }
        let is_known_bad = attempt.delivery.blame() == Some(Blame::Event);
        if attempt.is_probe
            || timed_out && is_known_bad
            || self.changed_at.is_some_and(|at| attempt.began.instant < at)
        {
            return;
        }
        let round = &mut self.round;
        if timed_out {
            round.timeouts += 1;
        } else {
            round.answers += 1;
            round.call_time += took;
            round.concurrency += attempt.concurrency;
        }
        if round.answers + round.timeouts >= self.limit.max(FEWEST_ANSWERS) {
            let round = std::mem::take(round);
            self.step(&round, now);
        }
    }

    fn step(&mut self, round: &Round, now: Instant) {
        let Some((_, timeout)) = self.last_timeout else { return };
        // By Little's law, which needs no steady flow of events to measure.
        let per_second = round.concurrency as f64 / round.call_time.as_secs_f64().max(1e-6);
        let usual_time = round.call_time.checked_div(round.answers as u32).unwrap_or(timeout);
        let overloaded = round.timeouts as f64 > TOLERATED_SHARE * round.answers as f64
            && usual_time > timeout / 10;
        let rested = self.rest_until.is_none_or(|time| now >= time);
        let trial = self.trial.take();
        let undone = trial.filter(|(step, _, best)| match step {
            Step::Halve => per_second < 0.75 * best,
            Step::Double => {
                per_second < 0.8 * best || usual_time > timeout / 2 && per_second < 1.2 * best
            }
        });
        let next = match trial {
            _ if undone.is_some() => None,
            Some((Step::Halve, _, best)) => {
                (overloaded || per_second > 1.1 * best).then_some(Step::Halve)
            }
            Some((Step::Double, ..)) => Some(Step::Double),
            None if overloaded && (rested || round.answers == 0) => Some(Step::Halve),
            None if rested && self.is_lowered() => Some(self.next_trial),
            None => return,
        };
        let limit = match next {
            Some(Step::Halve) => self.limit.div_ceil(2),
            Some(Step::Double) => (self.limit * 2).min(self.most),
            None => undone.map_or(self.limit, |(_, limit, _)| limit),
        };
        let too_many = undone.is_some_and(|(step, ..)| step == Step::Double) && limit > 1;
        self.next_trial = if too_many { Step::Halve } else { Step::Double };
        let best = trial.map_or(per_second, |(.., best)| per_second.max(best));
        self.trial = next.filter(|_| limit != self.limit).map(|step| (step, self.limit, best));
        (self.limit, self.changed_at, self.rest_until) = (limit, Some(now), Some(now + REST));
    }
}
