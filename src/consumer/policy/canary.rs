//! A canary is a worker of a new revision that runs beside the stable ones, so that the operator can
//! compare them. These are all the ways in which it differs:
//!
//! - It never leads, and claims nothing before it has a call free.
//! - It takes deliveries only while the operator names its revision, and none under at-most-once.
//! - It takes only deliveries that nobody has tried. The leader reserves some for it.
//! - Its failures cost the events nothing, and never slow it down, so the operator sees them all.

use std::time::{Duration, Instant};

use bson::DateTime;

use crate::model::{Among, Failure, OpenDelivery, Outcome, Selection, Settings, Verdict};

/// For this long a reserved delivery is due for the canary alone.
pub const RESERVED_FOR: Duration = Duration::from_secs(2);
/// Short enough that the canary reaches what is reserved for it.
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Every other delivery is reserved, but no more often than this.
const RESERVATION_INTERVAL: Duration = Duration::from_millis(100);

/// A canary's failures are tried again, which at-most-once does not allow.
pub fn may_take_deliveries(settings: &Settings) -> bool {
    !settings.at_most_once()
}

pub fn selection(stable: Selection) -> Selection {
    let due_by = stable.due_by.saturating_add_duration(RESERVED_FOR);
    Selection { due_by, among: Among::OldestUntried, canary: true, ..stable }
}

/// Where a payload does not fit, the canary's own types may be what is wrong. So that is a failure.
pub fn verdict(answer: Verdict) -> Verdict {
    match answer {
        Verdict::Partial(failure) => Verdict::Reject(failure),
        other => other,
    }
}

pub(super) fn outcome(verdict: Verdict, now: DateTime) -> Outcome {
    match verdict {
        Verdict::Success => Outcome::Success,
        Verdict::NotSent(_) => Outcome::HandBack,
        Verdict::Retry { failure, after, .. } => {
            refund(failure, now.saturating_add_duration(after.unwrap_or_default()))
        }
        Verdict::Reject(failure) | Verdict::Partial(failure) => refund(failure, now),
    }
}

pub(super) fn held_the_lock(delivery: &OpenDelivery, settings: &Settings) -> bool {
    let token = delivery.lock.as_ref().map(|(token, _)| token);
    token.is_some() && token == delivery.canary_token.as_ref() && may_take_deliveries(settings)
}

pub(super) fn refund(failure: Failure, at: DateTime) -> Outcome {
    Outcome::Retry { failure, at, refund: true, failing: None }
}

/// The leader's choice of deliveries for a canary.
#[derive(Default)]
pub struct Reservations {
    last: Option<Instant>,
    reserved_the_one_before: bool,
}

impl Reservations {
    /// If it reserves the next new delivery, it makes that due later for all but the canary.
    pub fn consider(&mut self, due: &mut DateTime, now: Instant) -> bool {
        let reserve = !self.reserved_the_one_before
            && self.last.is_none_or(|last| now >= last + RESERVATION_INTERVAL);
        self.reserved_the_one_before = reserve;
        if reserve {
            self.last = Some(now);
            *due = due.saturating_add_duration(RESERVED_FOR);
        }
        reserve
    }
}
