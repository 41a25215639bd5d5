//! Finds the rate of calls that a busy sink accepts.
//!
//! Answers are counted in rounds of about a second. If many say "busy", the rate is cut to a little
//! below that of the successes, and then raised step by step. A cut is kept only if it helps: where
//! one tenant's events are refused, or calls are refused at random, it would only slow the others.

use std::time::{Duration, Instant};

use super::{Attempt, cause_of};
use crate::model::{Cause, Verdict};

/// A round ends after this time and this many answers, or else after the longest time.
const ROUND: Duration = Duration::from_secs(1);
const ROUND_ANSWERS: u32 = 10;
const LONGEST_ROUND: Duration = Duration::from_secs(10);
const TOLERATED_SHARE: f64 = 0.1;
const SLOWEST_PER_SECOND: f64 = 1.0;
const FIRST_RISE: f64 = 0.02;
/// After two cuts that did not help, there is no other for this long.
const REST: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct RateLimit {
    limit: Option<Limit>,
    /// Starts at a busy answer, or at the end of the round before while there is a limit.
    round: Option<Round>,
    no_cut_before: Option<Instant>,
}

struct Limit {
    per_second: f64,
    next_start: Instant,
    /// The share by which a good round raises the rate. It grows while rounds are good.
    rise: f64,
    /// The share of busy answers that led to the last cut, if the last round ended in one.
    cut_for: Option<f64>,
    useless_cuts: u32,
}

struct Round {
    began: Instant,
    busy: u32,
    others: u32,
}

impl RateLimit {
    pub fn per_second(&self) -> Option<f64> {
        self.limit.as_ref().map(|limit| limit.per_second)
    }

    pub fn next_start(&self) -> Option<Instant> {
        self.limit.as_ref().map(|limit| limit.next_start)
    }

    pub fn call_began(&mut self, now: Instant) {
        /// Timers are late by about a millisecond, which the following calls may make up for.
        const CATCH_UP: Duration = Duration::from_millis(5);
        if let Some(limit) = &mut self.limit {
            let due = limit.next_start.max(now.checked_sub(CATCH_UP).unwrap_or(now));
            limit.next_start = due + Duration::from_secs_f64(1.0 / limit.per_second);
        }
    }

    pub fn observe(&mut self, attempt: &Attempt, verdict: &Verdict, now: Instant) {
        let busy = cause_of(verdict) == Some(Cause::Busy);
        if busy && self.no_cut_before.is_none_or(|time| now >= time) {
            self.round.get_or_insert(Round { began: attempt.began, busy: 0, others: 0 });
        }
        // A call from before the round shows the rate before the round.
        let Some(round) = self.round.as_mut().filter(|it| attempt.began >= it.began) else {
            return;
        };
        *if busy { &mut round.busy } else { &mut round.others } += 1;
        let (answers, lasted) = (round.busy + round.others, now - round.began);
        if lasted >= ROUND && answers >= ROUND_ANSWERS || lasted >= LONGEST_ROUND {
            let share = f64::from(round.busy) / f64::from(answers);
            let accepted_per_second = f64::from(round.others) / lasted.as_secs_f64();
            self.limit = self.next_limit(share, accepted_per_second, now);
            self.round = self.limit.as_ref().map(|_| Round { began: now, busy: 0, others: 0 });
        }
    }

    fn next_limit(&mut self, share: f64, accepted_per_second: f64, now: Instant) -> Option<Limit> {
        let before = self.limit.take();
        if accepted_per_second == 0.0 {
            return None; // That is an outage, which has its own pauses.
        }
        if share <= TOLERATED_SHARE {
            let limit = before.filter(|it| it.per_second < 4.0 * accepted_per_second)?;
            let (per_second, rise) = (limit.per_second * (1.0 + limit.rise), limit.rise * 1.5);
            return Some(Limit { per_second, rise, cut_for: None, useless_cuts: 0, ..limit });
        }
        let useless_cuts = match before {
            Some(Limit { cut_for: Some(was), useless_cuts, .. }) if share > 0.6 * was => {
                useless_cuts + 1
            }
            _ => 0,
        };
        if useless_cuts == 2 {
            self.no_cut_before = Some(now + REST);
            return None;
        }
        // A sink that allows no burst refuses every other call of a rate that is only a little too
        // high, so a rate that has just been raised is lowered only a little.
        let just_raised = before.filter(|it| it.cut_for.is_none()).map(|it| it.per_second * 0.85);
        let per_second = just_raised.unwrap_or(accepted_per_second * 0.9).max(SLOWEST_PER_SECOND);
        Some(Limit {
            per_second,
            next_start: now,
            rise: FIRST_RISE,
            cut_for: Some(share),
            useless_cuts,
        })
    }
}
