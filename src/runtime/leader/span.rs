//! The span between the settled mark and the cursor, where an event may still appear.
//!
//! It is kept as segments, each with a digest of the event ids that have a delivery, so memory
//! does not grow with the number of events. A sweep that computes the same digest has nothing
//! to do; any other asks the deliveries, which are never deleted above the mark.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    time::Duration,
};

use tokio::time::Instant;

use crate::model::{EventId, Position};

/// A segment takes in later pages until it is this large or this old.
const SEGMENT_EVENTS: usize = 1024;
const SEGMENT_AGE: Duration = Duration::from_secs(2);
/// Most late events lost a race by milliseconds.
const FIRST_SWEEP_AFTER: Duration = Duration::from_millis(200);
/// Later sweeps repeat at this interval. Where that would pass the rate below, about 0.5% of a
/// core, they thin out as a segment ages.
const SHORTEST_SWEEP_INTERVAL: Duration = Duration::from_secs(2);
const SWEPT_PER_SECOND: f64 = 5000.0;
/// One sweep reads about this many index entries, so that discovery never waits long.
pub(super) const SWEEP_EVENTS: usize = 4096;

/// Unlike a count, it cannot hide a late event behind one that expired.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Digest {
    count: usize,
    sum: u64,
}

pub(super) fn fingerprint(id: &EventId) -> u64 {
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
    /// `None` where this leader did not write every delivery.
    digest: Option<Digest>,
    opened: Instant,
    /// When the cursor was known to have reached `through`.
    read: Instant,
    /// When the last sweep of it began.
    swept: Option<Instant>,
}

impl Segment {
    fn size(&self) -> usize {
        self.digest.map_or(SWEEP_EVENTS, |digest| digest.count)
    }
}

/// Consecutive segments to sweep with one query.
pub(super) struct Stretch {
    segments: Range<usize>,
    pub after: Position,
    pub through: Position,
    pub limit: usize,
}

pub(super) struct Span {
    settled: Position,
    segments: VecDeque<Segment>,
    lag: Duration,
}

impl Span {
    pub fn new(settled: Position, lag: Duration) -> Self {
        Self { settled, segments: VecDeque::new(), lag }
    }

    pub fn settled(&self) -> &Position {
        &self.settled
    }

    pub fn cursor(&self) -> &Position {
        self.segments.back().map_or(&self.settled, |segment| &segment.through)
    }

    /// Moves the cursor over events with this digest, or over unknown ones.
    pub fn advance(&mut self, through: Position, digest: Option<Digest>, now: Instant) {
        if through <= *self.cursor() {
            return;
        }
        if let Some(last) = self.segments.back_mut()
            && let (Some(known), Some(more)) = (last.digest, digest)
            && known.count < SEGMENT_EVENTS
            && now - last.opened < SEGMENT_AGE
        {
            *last = Segment { through, digest: Some(known.plus(more)), read: now, ..*last };
        } else {
            self.segments.push_back(Segment {
                through,
                digest,
                opened: now,
                read: now,
                swept: None,
            });
        }
    }

    /// When each segment should next be swept.
    fn schedule(&self) -> impl Iterator<Item = Instant> {
        let events: usize = self.segments.iter().map(Segment::size).sum();
        let affordable = Duration::from_secs_f64(events as f64 / SWEPT_PER_SECOND);
        self.segments.iter().map(move |segment| {
            let Some(swept) = segment.swept else { return segment.opened + FIRST_SWEEP_AFTER };
            if swept < segment.read {
                return swept + FIRST_SWEEP_AFTER;
            }
            let age = swept - segment.read;
            let next = swept + affordable.min(age * 3).max(SHORTEST_SWEEP_INTERVAL);
            // The last sweep is not put off for long, since cleanup waits for it.
            let last = segment.read + self.lag + SHORTEST_SWEEP_INTERVAL.min(self.lag);
            if age < self.lag { next.min(last) } else { next }
        })
    }

    pub fn next_sweep(&self) -> Option<Instant> {
        self.schedule().min()
    }

    /// Starts at the most overdue segment. Its young neighbours ride along if they are cheap.
    pub fn due(&self, now: Instant) -> Option<Stretch> {
        let (first, _) =
            self.schedule().enumerate().filter(|(_, at)| *at <= now).min_by_key(|(_, at)| *at)?;
        Some(self.stretch_from(first))
    }

    /// The earliest segments that no sweep has begun on since `time`.
    pub fn unswept_since(&self, time: Instant) -> Option<Stretch> {
        let first =
            self.segments.iter().position(|it| it.swept.is_none_or(|swept| swept < time))?;
        Some(self.stretch_from(first))
    }

    fn stretch_from(&self, first: usize) -> Stretch {
        let (mut end, mut events) = (first + 1, self.segments[first].size());
        while let Some(next) =
            self.segments.get(end).filter(|it| events + it.size() <= SWEEP_EVENTS)
        {
            (end, events) = (end + 1, events + next.size());
        }
        let after = first.checked_sub(1).map_or(&self.settled, |it| &self.segments[it].through);
        Stretch {
            segments: first..end,
            after: after.clone(),
            through: self.segments[end - 1].through.clone(),
            limit: events + SWEEP_EVENTS,
        }
    }

    /// Shares what a sweep read among the stretch's segments. If the read was cut short, the
    /// segment that it ends in is split there.
    pub fn divide<'a>(&mut self, stretch: &Stretch, mut found: &'a [Position]) -> Vec<Finding<'a>> {
        let cut = found.last().filter(|_| found.len() >= stretch.limit);
        let mut findings = Vec::new();
        for index in stretch.segments.clone() {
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

    /// Records that every event of these findings has a delivery, and moves the mark over the
    /// segments whose sweep began a full lag after they were read.
    pub fn swept(&mut self, findings: &[Finding], began: Instant) {
        for finding in findings {
            let segment = &mut self.segments[finding.index];
            (segment.digest, segment.swept) = (Some(finding.digest), Some(began));
        }
        let lag = self.lag;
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

    const LAG: Duration = Duration::from_secs(120);

    fn positions(numbers: impl IntoIterator<Item = u32>) -> Vec<Position> {
        let position = |number: u32| Position {
            sequence: bson::Timestamp { time: 1, increment: number },
            event_id: number.to_string().as_str().into(),
        };
        numbers.into_iter().map(position).collect()
    }

    /// Sweeps the next due stretch of `topic`; true if all was as expected.
    fn sweep(span: &mut Span, topic: &[Position], at: Instant) -> bool {
        let stretch = span.due(at).unwrap();
        let inside = topic.iter().filter(|it| stretch.after < **it && **it <= stretch.through);
        let found: Vec<_> = inside.take(stretch.limit).cloned().collect();
        let findings = span.divide(&stretch, &found);
        span.swept(&findings, at);
        findings.iter().all(|finding| finding.as_expected)
    }

    #[test]
    fn an_expired_event_does_not_hide_a_late_one() {
        let (now, seen) = (Instant::now(), positions([1, 3]));
        let mut span = Span::new(Position::start(), LAG);
        span.advance(seen[1].clone(), Some(Digest::of(&seen)), now);
        assert!(sweep(&mut span, &seen, now + Duration::from_secs(1)));
        assert!(!sweep(&mut span, &positions([2, 3]), now + Duration::from_secs(5)));
    }

    #[test]
    fn the_mark_moves_only_after_a_sweep_that_began_a_full_lag_later() {
        let (now, seen) = (Instant::now(), positions([1, 2]));
        let mut span = Span::new(Position::start(), LAG);
        span.advance(seen[0].clone(), Some(Digest::of(&seen[..1])), now);
        span.advance(seen[1].clone(), Some(Digest::of(&seen[1..])), now + Duration::from_secs(10));
        sweep(&mut span, &seen, now + LAG - Duration::from_secs(3));
        assert!(span.settled().is_start());
        sweep(&mut span, &seen, now + LAG);
        assert_eq!((span.settled(), span.cursor()), (&seen[0], &seen[1]));
    }

    #[test]
    fn an_unknown_stretch_of_any_size_is_checked_piece_by_piece() {
        let (now, topic) = (Instant::now(), positions(1..=20_000));
        let mut span = Span::new(Position::start(), LAG);
        span.advance(topic[19_999].clone(), None, now);
        let soon = now + Duration::from_secs(1);
        while span.due(soon).is_some() {
            assert!(!sweep(&mut span, &topic, soon));
        }
        while span.due(now + LAG).is_some() {
            assert!(sweep(&mut span, &topic, now + LAG));
        }
        assert_eq!(span.settled(), &topic[19_999]);
    }
}
