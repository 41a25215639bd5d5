//! Finds the rate of calls that a busy sink accepts.
//!
//! Answers are counted in rounds of about a second. If many say "busy", the rate is cut to a little
//! below that of the successes, and then raised step by step. A cut is kept only if it helps: where
//! one tenant's events are refused, or calls are refused at random, it would only slow the others.

use std::time::{Duration, Instant};

use super::{Attempt, cause_of};
use crate::model::{Cause, Verdict};

/// A round lasts this long. One with a few busy answers goes on, since they could be chance.
const ROUND: Duration = Duration::from_secs(1);
const ENOUGH_BUSY: u32 = 4;
const ENOUGH_ANSWERS: u32 = 40;
const LONGEST_ROUND: Duration = Duration::from_secs(10);
const TOLERATED_SHARE: f64 = 0.05;
const FIRST_TOLERATED_SHARE: f64 = 0.25;
const SLOWEST_PER_SECOND: f64 = 1.0;
/// A good round raises the rate by this share, and each further one by this much more.
const FIRST_RISE: f64 = 0.005;
const RISE_GROWTH: f64 = 1.3;
/// After this many good rounds, a limit that the traffic stays far below is lifted.
const ROUNDS_BEFORE_LIFTING: i32 = 8;
/// After cuts that did not help, there is no other for this long. It grows each time, since the first
/// finding could be chance.
const FIRST_REST: Duration = Duration::from_secs(2);
const MOST_REST_DOUBLINGS: u32 = 7;

#[derive(Default)]
pub(super) struct RateLimit {
    limit: Option<Limit>,
    /// Starts at a busy answer, or at the end of the round before while there is a limit.
    round: Option<Round>,
    no_cut_before: Option<Instant>,
    rest_doublings: u32,
    /// The rate that was last taken back, and how many such in a row were lower than the one before.
    taken_back: Option<(f64, u32)>,
}

struct Limit {
    per_second: f64,
    next_start: Instant,
    last_change: Change,
}

#[derive(Clone, Copy)]
enum Change {
    /// After this many good rounds in a row, the last of which had this rate.
    Raised { good_rounds: i32, from: f64 },
    /// The raise was too much.
    TakenBack,
    /// For this share of busy answers. The earlier cuts in a row had not lowered it.
    Cut { share: f64, useless_cuts: u32 },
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

    /// Unless refused events succeed when they are tried again, it is not the rate that is at fault.
    pub fn observe(
        &mut self,
        attempt: &Attempt,
        verdict: &Verdict,
        retries_succeed: bool,
        now: Instant,
    ) {
        let busy = cause_of(verdict) == Some(Cause::Busy);
        if busy && retries_succeed && self.no_cut_before.is_none_or(|time| now >= time) {
            self.round.get_or_insert(Round { began: attempt.began.instant, busy: 0, others: 0 });
        }
        // A call from before the round shows the rate before the round.
        let Some(round) = self.round.as_mut().filter(|it| attempt.began.instant >= it.began) else {
            return;
        };
        *if busy { &mut round.busy } else { &mut round.others } += 1;
        let (answers, lasted) = (round.busy + round.others, now - round.began);
        // With no limit yet and no `Retry-After`, it takes more. A few refusals may be one sick pod.
        let is_doubtful =
            self.limit.is_none() && !matches!(verdict, Verdict::Retry { after: Some(_), .. });
        let enough_busy = if is_doubtful { 3 * ENOUGH_BUSY } else { ENOUGH_BUSY };
        let is_telling = round.busy == 0 || round.busy >= enough_busy || answers >= ENOUGH_ANSWERS;
        let next = match self.limit {
            // Under ordering each refusal stops a queue for a while, so the first one is heeded.
            Some(Limit { last_change: Change::Raised { from, .. }, .. })
                if busy && answers < ENOUGH_ANSWERS =>
            {
                self.take_back(from, now)
            }
            _ if lasted >= ROUND && is_telling || lasted >= LONGEST_ROUND => {
                let share = f64::from(round.busy) / f64::from(answers);
                let accepted_per_second = f64::from(round.others) / lasted.as_secs_f64();
                let is_chance = is_doubtful && share <= FIRST_TOLERATED_SHARE;
                self.after_round(if is_chance { 0.0 } else { share }, accepted_per_second, now)
            }
            _ => return,
        };
        let next_start = self.next_start().unwrap_or(now);
        self.limit = next.map(|(rate, last_change)| Limit {
            per_second: rate.max(SLOWEST_PER_SECOND),
            next_start,
            last_change,
        });
        self.round = next.map(|_| Round { began: now, busy: 0, others: 0 });
    }

    fn take_back(&mut self, rate: f64, now: Instant) -> Option<(f64, Change)> {
        let falling =
            self.taken_back.filter(|(before, _)| rate < 0.97 * before).map_or(0, |it| it.1 + 1);
        self.taken_back = Some((rate, falling));
        if falling == 3 { self.give_up(now) } else { Some((rate * 0.9, Change::TakenBack)) }
    }

    /// The sink refuses calls at any rate, so a limit does not help.
    fn give_up(&mut self, now: Instant) -> Option<(f64, Change)> {
        let is_recent = self.no_cut_before.is_some_and(|time| now < time + 6 * LONGEST_ROUND);
        self.rest_doublings =
            if is_recent { (self.rest_doublings + 2).min(MOST_REST_DOUBLINGS) } else { 0 };
        (self.no_cut_before, self.taken_back) =
            (Some(now + FIRST_REST * (1 << self.rest_doublings)), None);
        None
    }

    /// The next rate, if there is to be a limit.
    fn after_round(
        &mut self,
        share: f64,
        accepted_per_second: f64,
        now: Instant,
    ) -> Option<(f64, Change)> {
        let last_change = self.limit.as_ref().map(|limit| limit.last_change);
        if share <= TOLERATED_SHARE {
            let from = self.per_second()?;
            let good_rounds = match last_change {
                Some(Change::Raised { good_rounds, .. }) => good_rounds + 1,
                // A cut is only an estimate, so the rate rises quickly after it.
                Some(Change::Cut { .. }) => ROUNDS_BEFORE_LIFTING - 2,
                _ => 1,
            };
            let is_needless =
                good_rounds > ROUNDS_BEFORE_LIFTING && from > 4.0 * accepted_per_second;
            let rise = (FIRST_RISE * RISE_GROWTH.powi(good_rounds - 1)).min(1.0);
            return (!is_needless)
                .then_some((from * (1.0 + rise), Change::Raised { good_rounds, from }));
        }
        let useless_cuts = match last_change {
            // That is an outage, which has its own pauses.
            None if accepted_per_second == 0.0 => return None,
            Some(Change::Cut { share: before, useless_cuts }) => {
                useless_cuts + u32::from(share > 0.5 * before)
            }
            _ => 0,
        };
        if useless_cuts == 2 {
            return self.give_up(now);
        }
        // Calls that wait for their retry are missing from a round, so a rate is at most halved.
        let halved = self.per_second().map_or(0.0, |rate| rate / 2.0);
        Some(((accepted_per_second * 0.9).max(halved), Change::Cut { share, useless_cuts }))
    }
}
