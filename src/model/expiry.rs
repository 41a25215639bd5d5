//! Tells which events have expired before they were delivered.
//!
//! MongoDB deletes an expired event without a trace. So a check counts, from time to time, the
//! events that are owed and have no delivery yet, and the next check sees how many of them are gone.
//! Events that no check has counted can only be reported as the period in which they were published.

use std::{fmt, time::Duration};

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::{DEFAULT_EVENT_RETENTION, Position, is_near_expiry};

/// A loss counts as a current problem for this long after it last grew.
pub const LOSS_IS_RECENT_FOR: Duration = Duration::from_hours(24);
/// Checks that are no further apart than this show that one of our processes ran all the time.
/// This matters only where the retention is shorter than the gap, since no other event can be
/// published and expire within it. Without it, such a topic would raise an alarm even while quiet.
const LONGEST_USUAL_GAP: Duration = Duration::from_secs(45);

/// Events that expired while they were owed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExpiredEvents {
    /// How many are known to be lost.
    pub events: u64,
    /// Others may have expired without being counted.
    pub maybe_more: bool,
    /// The period in which they were published.
    pub from: DateTime,
    pub until: DateTime,
    /// When the loss last grew.
    pub noticed_at: DateTime,
}

impl ExpiredEvents {
    pub const ADVICE: &str = "Publish them again from their source if they matter. This counts as a problem for 24 hours after the last loss";

    pub fn is_recent(&self, now: DateTime) -> bool {
        now.saturating_duration_since(self.noticed_at) < LOSS_IS_RECENT_FOR
    }

    /// A new loss is added to a recent one, and replaces an older one.
    pub(crate) fn combine(earlier: Option<Self>, new: Option<Self>) -> Option<Self> {
        let Some(new) = new else { return earlier };
        let Some(earlier) = earlier.filter(|it| it.is_recent(new.noticed_at)) else {
            return Some(new);
        };
        Some(Self {
            events: earlier.events + new.events,
            maybe_more: earlier.maybe_more || new.maybe_more,
            from: earlier.from.min(new.from),
            until: earlier.until.max(new.until),
            noticed_at: new.noticed_at,
        })
    }
}

impl fmt::Display for ExpiredEvents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [from, until] = [self.from, self.until].map(|time| {
            jiff::Timestamp::from_second(time.timestamp_millis() / 1000).unwrap_or_default()
        });
        let period = match from == until {
            true => format!("published at {from}"),
            false => format!("published between {from} and {until}"),
        };
        let events = if self.events == 1 { "event" } else { "events" };
        match (self.events, self.maybe_more) {
            (0, _) => write!(f, "Events {period}, if there were any, may have expired undelivered"),
            (count, true) => write!(f, "At least {count} {events} {period} expired undelivered"),
            (count, false) => write!(f, "{count} {events} {period} expired undelivered"),
        }
    }
}

/// What one check saw. It is stored on the subscription for the next one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ExpiryCheck {
    pub at: DateTime,
    /// How many events were stored after the cursor, up to `through`.
    pub events: u64,
    pub cursor: Position,
    pub through: Position,
    /// False if the count stopped at its limit, before the newest event.
    pub complete: bool,
    /// When the first of those events was stamped.
    pub oldest: Option<DateTime>,
    /// How long the topic's events are kept. `None` until one has been seen.
    pub retention_ms: Option<i64>,
}

impl ExpiryCheck {
    /// Whether a check at `now` would find the same, provided that no event follows the cursor. That is
    /// so if this one found nothing owed, and no event can have been published and have expired since.
    pub fn holds_if_no_event_follows(&self, cursor: &Position, now: DateTime) -> bool {
        let retention = self.retention_ms.unwrap_or(DEFAULT_EVENT_RETENTION.as_millis() as i64);
        let is_recent = self.at >= now.saturating_add_millis(-retention.max(0));
        self.events == 0 && self.complete && self.through == *cursor && is_recent
    }
}

/// The times of one stored event.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lifetime {
    pub published: DateTime,
    /// `None` if it never expires.
    pub expires: Option<DateTime>,
}

impl Lifetime {
    /// `i64::MAX` if it never expires.
    pub fn retention_ms(self) -> i64 {
        let published = self.published.timestamp_millis();
        self.expires.map_or(i64::MAX, |at| at.timestamp_millis().saturating_sub(published))
    }

    fn is_near_expiry(self, now: DateTime) -> bool {
        self.expires.is_some_and(|expires| is_near_expiry(self.published, expires, now))
    }
}

/// What a check finds now, to compare with the one before.
#[derive(Debug, Clone)]
pub(crate) struct ExpiryReading {
    pub now: DateTime,
    pub subscribed_at: DateTime,
    pub cursor: DateTime,
    pub retention_ms: Option<i64>,
    /// The first event after the cursor, if there is one.
    pub next_event: Option<Lifetime>,
    /// How many of the events that the check before counted are gone and never had a delivery.
    /// `None` if there was no check, or if their deliveries may have been cleaned up since.
    pub vanished: Option<u64>,
}

impl ExpiryReading {
    pub fn loss_since(&self, previous: Option<&ExpiryCheck>) -> Option<ExpiredEvents> {
        let known = [previous.and_then(|it| it.retention_ms), self.retention_ms];
        let retention = known.into_iter().flatten().min();
        let retention = retention.unwrap_or(DEFAULT_EVENT_RETENTION.as_millis() as i64);
        let ago = |millis: i64| self.now.saturating_add_millis(-millis.max(0));
        let expired_until = ago(retention);
        let loss = |events, from, until| ExpiredEvents {
            events,
            maybe_more: events == 0,
            from,
            until,
            noticed_at: self.now,
        };
        let counted = previous.zip(self.vanished.filter(|it| *it > 0)).map(|(check, events)| {
            let (from, last) = (check.oldest.unwrap_or(check.at), check.through.time());
            loss(events, from, if expired_until < from { last } else { last.min(expired_until) })
        });
        // Events that were published after one that is still stored have not expired yet. Those
        // before it are taken to have had its retention, which may differ from the newest event's.
        let until =
            self.next_event.map_or(expired_until, |it| it.published.min(ago(it.retention_ms())));
        let from = self.uncounted_from(previous).map(|from| from.max(self.cursor));
        let uncounted = from.filter(|from| *from < until).map(|from| loss(0, from, until));
        ExpiredEvents::combine(counted, uncounted)
    }

    /// The time from which events may have come and gone without any check seeing them.
    fn uncounted_from(&self, previous: Option<&ExpiryCheck>) -> Option<DateTime> {
        let after_check = previous.and_then(|check| {
            let interrupted = self.now.saturating_duration_since(check.at) > LONGEST_USUAL_GAP;
            if check.complete {
                interrupted.then_some(check.at)
            } else {
                Some(check.through.time())
            }
        });
        // With nothing to compare, an old cursor may only mean that the topic was quiet. It is a
        // sign of loss only if the subscription is so far behind that its next event expires soon.
        let far_behind = self.vanished.is_none()
            && self.next_event.is_some_and(|it| it.is_near_expiry(self.now));
        after_check.into_iter().chain(far_behind.then_some(self.subscribed_at)).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;

    fn hour(number: i64) -> DateTime {
        DateTime::from_millis(number * HOUR)
    }

    /// A check of a subscription that is up to date, on a topic whose events last ten hours.
    fn check(at: DateTime) -> ExpiryCheck {
        let (cursor, through) = (Position::before(hour(1)), Position::before(hour(1)));
        let retention_ms = Some(10 * HOUR);
        ExpiryCheck { at, events: 0, cursor, through, complete: true, oldest: None, retention_ms }
    }

    fn reading(now: i64) -> ExpiryReading {
        ExpiryReading {
            now: hour(now),
            subscribed_at: hour(0),
            cursor: hour(1),
            retention_ms: None,
            next_event: None,
            vanished: Some(0),
        }
    }

    fn published(at: i64) -> Option<Lifetime> {
        Some(Lifetime { published: hour(at), expires: Some(hour(at + 10)) })
    }

    fn summary(loss: Option<ExpiredEvents>) -> Option<(u64, bool, i64, i64)> {
        let hours = |time: DateTime| time.timestamp_millis() / HOUR;
        loss.map(|it| (it.events, it.maybe_more, hours(it.from), hours(it.until)))
    }

    #[test]
    fn a_quiet_topic_raises_no_alarm_however_short_its_retention() {
        let moments_ago = check(hour(100).saturating_add_millis(-10_000));
        for retention_ms in [None, Some(1000), Some(i64::MAX)] {
            let reading = ExpiryReading { retention_ms, ..reading(100) };
            assert_eq!(reading.loss_since(Some(&moments_ago)), None);
            assert_eq!(ExpiryReading { vanished: None, ..reading }.loss_since(None), None);
        }
    }

    #[test]
    fn a_time_without_checks_is_reported_once_it_is_longer_than_the_retention() {
        let last = check(hour(50));
        assert_eq!(reading(59).loss_since(Some(&last)), None);
        assert_eq!(summary(reading(63).loss_since(Some(&last))), Some((0, true, 50, 53)));
        let kept_for_ever = ExpiryCheck { retention_ms: Some(i64::MAX), ..last.clone() };
        assert_eq!(reading(1000).loss_since(Some(&kept_for_ever)), None);
        let not_yet_deleted = ExpiryReading { next_event: published(49), ..reading(63) };
        assert_eq!(not_yet_deleted.loss_since(Some(&last)), None);
    }

    #[test]
    fn a_count_that_stopped_at_its_limit_is_a_lower_bound() {
        let through = Position::before(hour(5));
        let counted = ExpiryCheck { events: 9, through, oldest: Some(hour(2)), ..check(hour(18)) };
        let reading = ExpiryReading { vanished: Some(9), ..reading(18) };
        assert_eq!(summary(reading.loss_since(Some(&counted))), Some((9, false, 2, 5)));
        let cut_short = ExpiryCheck { complete: false, ..counted };
        assert_eq!(summary(reading.loss_since(Some(&cut_short))), Some((9, true, 2, 8)));
    }

    #[test]
    fn uncounted_events_are_judged_by_the_retention_of_the_next_event() {
        let cut_short = ExpiryCheck { complete: false, ..check(hour(100)) };
        let loss = |expires| {
            let next_event = Some(Lifetime { published: hour(50), expires });
            summary(ExpiryReading { next_event, ..reading(100) }.loss_since(Some(&cut_short)))
        };
        assert_eq!([loss(None), loss(Some(hour(150)))], [None, None]);
        assert_eq!(loss(Some(hour(110))), Some((0, true, 1, 40)));
    }

    #[test]
    fn with_no_earlier_check_only_a_backlog_near_expiry_is_a_sign_of_loss() {
        let first = |at| ExpiryReading {
            vanished: None,
            retention_ms: Some(10 * HOUR),
            next_event: published(at),
            ..reading(30)
        };
        assert_eq!(first(25).loss_since(None), None);
        assert_eq!(summary(first(20).loss_since(None)), Some((0, true, 1, 20)));
        let just_subscribed = ExpiryReading { subscribed_at: hour(30), ..first(20) };
        assert_eq!(just_subscribed.loss_since(None), None);
    }

    #[test]
    fn a_loss_is_added_to_a_recent_one_and_replaces_an_older_one() {
        let loss = |events, at| {
            let (from, until, noticed_at) = (hour(at - 2), hour(at - 1), hour(at));
            Some(ExpiredEvents { events, maybe_more: false, from, until, noticed_at })
        };
        let combined = |at| summary(ExpiredEvents::combine(loss(3, 10), loss(4, at)));
        assert_eq!(
            [combined(33), combined(35)],
            [Some((7, false, 8, 32)), Some((4, false, 33, 34))]
        );
    }
}
