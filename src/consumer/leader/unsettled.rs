//! The positions between the settled mark and the cursor, where an event may still appear.
//!
//! It is kept as segments, each with a digest of the event ids that the leader has read, so memory
//! does not grow with the number of events. A sweep that computes the same digest has nothing
//! to do; any other asks the deliveries, which are never deleted above the mark.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    time::Duration,
};

use bson::{DateTime, Timestamp};
use tokio::time::Instant;

use crate::model::{EventId, Position};

/// A segment takes in later pages until it is this large or this old.
const SEGMENT_EVENTS: usize = 1024;
const SEGMENT_AGE: Duration = Duration::from_secs(2);
/// Most late events lost a race by milliseconds.
const FIRST_SWEEP_AFTER: Duration = Duration::from_millis(200);
/// Events with a stamp this old when they are read have had that time already. Stamps have whole seconds.
const BACKLOG_AGE: Duration = Duration::from_secs(2);
/// Later sweeps repeat at this interval. Where that would pass the rate below, about 0.5% of a
/// core, they thin out as a segment ages, and for a backlog at once.
const SHORTEST_SWEEP_INTERVAL: Duration = Duration::from_secs(2);
const SWEPT_PER_SECOND: f64 = 5000.0;
/// One sweep reads about this many index entries, so that discovery never waits long.
const SWEEP_EVENTS: usize = 4096;
/// After a restore, how often the segments are extended to the present.
const FOLLOW_CLOCK_INTERVAL: Duration = Duration::from_millis(500);

/// Unlike a count, it cannot hide a late event behind one that expired.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Digest {
    count: usize,
    sum: u64,
}

fn fingerprint(id: &EventId) -> u64 {
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    hasher.finish()
}

impl Digest {
    pub fn of<'a>(positions: impl IntoIterator<Item = &'a Position>) -> Self {
        let one = |position: &Position| Self { count: 1, sum: fingerprint(&position.event_id) };
        positions.into_iter().map(one).fold(Self::default(), Self::plus)
    }

    fn plus(self, other: Self) -> Self {
        Self { count: self.count + other.count, sum: self.sum.wrapping_add(other.sum) }
    }
}

#[derive(Debug, Clone)]
struct Segment {
    through: Position,
    /// `None` where this leader did not read the events itself.
    digest: Option<Digest>,
    opened: Instant,
    /// When the cursor was known to have reached `through`.
    read: Instant,
    /// Its stamps were old at that time. A clock can jump, so this never saves the last sweep.
    is_backlog: bool,
    /// When the last sweep of it began.
    swept: Option<Instant>,
    /// The most events that have been unsettled together with it. The end of a backlog would otherwise
    /// seem cheap to sweep once its beginning has settled, and be swept again and again.
    most_unsettled: usize,
}

impl Segment {
    fn size(&self) -> usize {
        self.digest.map_or(SWEEP_EVENTS, |digest| digest.count)
    }
}

/// Consecutive segments to sweep with one query.
pub(super) struct SweepRange {
    segments: Range<usize>,
    pub after: Position,
    pub through: Position,
    pub limit: usize,
}

/// After a restore the cursor can be ahead of the clock, and new events land behind it. So the
/// segments end at the present, and the mark cannot pass a place where events have yet to land.
struct BehindClock {
    cursor: Position,
    /// The highest restored stamp. Once the clock has passed it, all is as usual again.
    until: Timestamp,
    next_step: Instant,
}

pub(super) struct Unsettled {
    settled: Position,
    segments: VecDeque<Segment>,
    lag: Duration,
    behind_clock: Option<BehindClock>,
}

impl Unsettled {
    pub fn new(settled: Position, lag: Duration) -> Self {
        Self { settled, segments: VecDeque::new(), lag, behind_clock: None }
    }

    pub fn stay_behind_clock_until(&mut self, restored: Option<Timestamp>, now: Instant) {
        let cursor = self.cursor().clone();
        self.behind_clock = restored.map(|until| BehindClock { cursor, until, next_step: now });
    }

    /// After a restore, adds the seconds that have ended by the server's clock.
    pub fn follow_clock(&mut self, server_time: DateTime, now: Instant) {
        let Some(behind) = self.behind_clock.take_if(|it| it.next_step <= now) else { return };
        let present = Position::before(server_time);
        if present.sequence > behind.until {
            return self.advance_over_unknown(behind.cursor, now);
        }
        self.advance_over_unknown(present.min(behind.cursor.clone()), now);
        self.behind_clock = Some(BehindClock { next_step: now + FOLLOW_CLOCK_INTERVAL, ..behind });
    }

    pub fn settled(&self) -> &Position {
        &self.settled
    }

    pub fn cursor(&self) -> &Position {
        let last = self.segments.back().map_or(&self.settled, |segment| &segment.through);
        self.behind_clock.as_ref().map_or(last, |behind| &behind.cursor)
    }

    /// Moves the cursor over events that may or may not have deliveries.
    pub fn advance_over_unknown(&mut self, through: Position, now: Instant) {
        self.push(through, None, Duration::ZERO, now);
    }

    /// Moves the cursor over a page with this digest. `age` is that of its last event's stamp.
    pub fn advance(&mut self, through: Position, digest: Digest, age: Duration, now: Instant) {
        self.push(through, Some(digest), age, now);
    }

    fn push(&mut self, through: Position, digest: Option<Digest>, age: Duration, now: Instant) {
        if through <= *self.cursor() {
            return;
        }
        let new = Segment {
            through,
            digest,
            opened: now,
            read: now,
            is_backlog: age >= BACKLOG_AGE,
            swept: None,
            most_unsettled: 0,
        };
        if let Some(behind) = &mut self.behind_clock {
            behind.cursor = new.through;
        } else if let Some(last) = self.segments.back_mut()
            && let (Some(known), Some(more)) = (last.digest, digest)
            && known.count < SEGMENT_EVENTS
            && now - last.opened < SEGMENT_AGE
        {
            *last = Segment {
                digest: Some(known.plus(more)),
                opened: last.opened,
                swept: last.swept,
                ..new
            };
        } else {
            self.segments.push_back(new);
        }
    }

    fn event_count(&self) -> usize {
        self.segments.iter().map(Segment::size).sum()
    }

    /// When each segment should next be swept.
    fn schedule(&self) -> impl Iterator<Item = Instant> {
        let events = self.event_count();
        self.segments.iter().map(move |segment| {
            let events = events.max(segment.most_unsettled);
            let affordable = Duration::from_secs_f64(events as f64 / SWEPT_PER_SECOND);
            let swept = match segment.swept {
                swept if segment.is_backlog => swept.unwrap_or(segment.read).max(segment.read),
                None => return segment.opened + FIRST_SWEEP_AFTER,
                Some(swept) if swept < segment.read => return swept + FIRST_SWEEP_AFTER,
                Some(swept) => swept,
            };
            let age = swept - segment.read;
            let pause = if segment.is_backlog { affordable } else { affordable.min(age * 3) };
            let next = swept + pause.max(SHORTEST_SWEEP_INTERVAL);
            // The last sweep is not put off for long, since cleanup waits for it.
            let last = segment.read + self.lag + SHORTEST_SWEEP_INTERVAL.min(self.lag);
            if age < self.lag { next.min(last) } else { next }
        })
    }

    pub fn next_sweep(&self) -> Option<Instant> {
        self.schedule().chain(self.behind_clock.as_ref().map(|it| it.next_step)).min()
    }

    /// Starts at the most overdue segment. Its young neighbours ride along if they are cheap.
    pub fn due(&self, now: Instant) -> Option<SweepRange> {
        let (first, _) =
            self.schedule().enumerate().filter(|(_, at)| *at <= now).min_by_key(|(_, at)| *at)?;
        Some(self.range_from(first))
    }

    /// The earliest segments that no sweep has begun on since `time`.
    pub fn unswept_since(&self, time: Instant) -> Option<SweepRange> {
        let first =
            self.segments.iter().position(|it| it.swept.is_none_or(|swept| swept < time))?;
        Some(self.range_from(first))
    }

    fn range_from(&self, first: usize) -> SweepRange {
        let (mut end, mut events) = (first + 1, self.segments[first].size());
        while let Some(next) =
            self.segments.get(end).filter(|it| events + it.size() <= SWEEP_EVENTS)
        {
            (end, events) = (end + 1, events + next.size());
        }
        let after = first.checked_sub(1).map_or(&self.settled, |it| &self.segments[it].through);
        SweepRange {
            segments: first..end,
            after: after.clone(),
            through: self.segments[end - 1].through.clone(),
            limit: events + SWEEP_EVENTS,
        }
    }

    /// Shares what a sweep read among the range's segments. If the read was cut short, the
    /// segment that it ends in is split there.
    pub fn divide<'a>(
        &mut self,
        range: &SweepRange,
        mut found: &'a [Position],
    ) -> Vec<Finding<'a>> {
        let cut = found.last().filter(|_| found.len() >= range.limit);
        let mut findings = Vec::new();
        for index in range.segments.clone() {
            if let Some(cut) = cut.filter(|cut| **cut < self.segments[index].through) {
                if found.is_empty() {
                    break;
                }
                self.segments[index].digest = None;
                let head = Segment { through: cut.clone(), ..self.segments[index] };
                self.segments.insert(index, head);
            }
            let segment = &self.segments[index];
            let (events, rest) = found.split_at(found.partition_point(|it| *it <= segment.through));
            let digest = Digest::of(events);
            findings.push(Finding {
                index,
                events,
                digest,
                as_expected: segment.digest == Some(digest),
            });
            found = rest;
        }
        findings
    }

    /// Records that every event of these findings has a delivery or will get one, and moves the mark over the
    /// segments whose sweep began a full lag after they were read.
    pub fn swept(&mut self, findings: &[Finding], began: Instant) {
        for finding in findings {
            let segment = &mut self.segments[finding.index];
            (segment.digest, segment.swept) = (Some(finding.digest), Some(began));
        }
        let (lag, events) = (self.lag, self.event_count());
        self.segments.iter_mut().for_each(|it| it.most_unsettled = it.most_unsettled.max(events));
        let settles = |it: &mut Segment| it.swept.is_some_and(|swept| swept >= it.read + lag);
        while let Some(segment) = self.segments.pop_front_if(settles) {
            self.settled = segment.through;
        }
    }
}

pub(super) struct Finding<'a> {
    index: usize,
    digest: Digest,
    pub events: &'a [Position],
    pub as_expected: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAG: Duration = Duration::from_mins(2);

    fn positions(numbers: impl IntoIterator<Item = u32>) -> Vec<Position> {
        let position = |number: u32| Position {
            sequence: bson::Timestamp { time: 1, increment: number },
            event_id: number.to_string().as_str().into(),
        };
        numbers.into_iter().map(position).collect()
    }

    /// Sweeps the next due range of `topic`; true if all was as expected.
    fn sweep(unsettled: &mut Unsettled, topic: &[Position], at: Instant) -> bool {
        let range = unsettled.due(at).unwrap();
        let inside = topic.iter().filter(|it| range.after < **it && **it <= range.through);
        let found: Vec<_> = inside.take(range.limit).cloned().collect();
        let findings = unsettled.divide(&range, &found);
        unsettled.swept(&findings, at);
        findings.iter().all(|finding| finding.as_expected)
    }

    #[test]
    fn an_expired_event_does_not_hide_a_late_one() {
        let (now, seen) = (Instant::now(), positions([1, 3]));
        let mut unsettled = Unsettled::new(Position::start(), LAG);
        unsettled.advance(seen[1].clone(), Digest::of(&seen), Duration::ZERO, now);
        assert!(sweep(&mut unsettled, &seen, now + Duration::from_secs(1)));
        assert!(!sweep(&mut unsettled, &positions([2, 3]), now + Duration::from_secs(5)));
    }

    #[test]
    fn the_mark_moves_only_after_a_sweep_that_began_a_full_lag_later() {
        let (now, seen) = (Instant::now(), positions([1, 2]));
        let mut unsettled = Unsettled::new(Position::start(), LAG);
        unsettled.advance(seen[0].clone(), Digest::of(&seen[..1]), Duration::ZERO, now);
        unsettled.advance(
            seen[1].clone(),
            Digest::of(&seen[1..]),
            Duration::ZERO,
            now + Duration::from_secs(10),
        );
        sweep(&mut unsettled, &seen, now + LAG - Duration::from_secs(3));
        assert!(unsettled.settled().is_start());
        sweep(&mut unsettled, &seen, now + LAG);
        assert_eq!((unsettled.settled(), unsettled.cursor()), (&seen[0], &seen[1]));
    }

    #[test]
    fn after_a_restore_the_mark_stays_behind_the_clock_until_that_has_passed_the_cursor() {
        let at = |second: u64| DateTime::from_millis(second as i64 * 1000);
        let (start, cursor) = (Instant::now(), Position::before(at(3600)));
        let mut unsettled = Unsettled::new(Position::start(), LAG);
        unsettled.stay_behind_clock_until(Some(cursor.sequence), start);
        unsettled.advance_over_unknown(cursor.clone(), start);
        for second in (10..3800).step_by(10) {
            let now = start + Duration::from_secs(second);
            unsettled.follow_clock(at(second), now);
            while unsettled.due(now).is_some() {
                sweep(&mut unsettled, &[], now);
            }
            assert!(unsettled.settled().time() <= at(second.saturating_sub(LAG.as_secs())));
            assert_eq!(unsettled.cursor(), &cursor);
        }
        assert_eq!((unsettled.settled(), unsettled.next_sweep()), (&cursor, None));
    }

    #[test]
    fn a_large_backlog_is_swept_once_when_the_lag_has_passed() {
        let (start, mut unsettled) = (Instant::now(), Unsettled::new(Position::start(), LAG));
        // A million events, read in 20 s.
        for (position, page) in positions(1..=250).into_iter().zip(0..) {
            let read = start + Duration::from_millis(80) * page;
            unsettled.advance(position, Digest { count: 4000, sum: 0 }, BACKLOG_AGE, read);
        }
        let (mut sweeps, mut now) = (0, start);
        while let Some(next) = unsettled.next_sweep() {
            now = now.max(next);
            let index = unsettled.due(now).unwrap().segments.start;
            let digest = unsettled.segments[index].digest.unwrap();
            unsettled.swept(&[Finding { index, digest, events: &[], as_expected: true }], now);
            sweeps += 1;
        }
        assert_eq!(sweeps, 250);
    }

    #[test]
    fn an_unknown_range_of_any_size_is_checked_piece_by_piece() {
        let (now, topic) = (Instant::now(), positions(1..=20_000));
        let mut unsettled = Unsettled::new(Position::start(), LAG);
        unsettled.advance_over_unknown(topic[19_999].clone(), now);
        let soon = now + Duration::from_secs(1);
        while unsettled.due(soon).is_some() {
            assert!(!sweep(&mut unsettled, &topic, soon));
        }
        while unsettled.due(now + LAG).is_some() {
            assert!(sweep(&mut unsettled, &topic, now + LAG));
        }
        assert_eq!(unsettled.settled(), &topic[19_999]);
    }
}
