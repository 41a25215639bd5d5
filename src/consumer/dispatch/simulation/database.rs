//! A model of what MongoDB and the leader do: events become deliveries, and ordering makes heads.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    ops::Range,
};

use bson::{DateTime, Timestamp};

use super::super::offer::{Demand, Stock};
use crate::model::{
    Among, LOOK_AHEAD, OpenDelivery, Ordering, Outcome, Position, Selection, Settings,
};

pub const KEYS: u32 = 7;

pub struct Database {
    ordering: Option<Ordering>,
    batch_size: u32,
    /// The events that are published and have no delivery yet.
    pub undiscovered: Range<u32>,
    /// By the number of their last event.
    open: HashMap<u32, (Range<u32>, OpenDelivery)>,
    /// Those that may be claimed, by when they are due.
    untried: BTreeSet<(DateTime, u32)>,
    failed: BTreeSet<(DateTime, u32)>,
    /// With ordering, the open deliveries of each key. Only the first may be claimed.
    queues: HashMap<u32, VecDeque<u32>>,
}

pub fn number(delivery: &OpenDelivery) -> u32 {
    delivery.position.sequence.increment
}

impl Database {
    pub fn new(settings: &Settings) -> Self {
        let (undiscovered, open, untried, failed, queues) = Default::default();
        let (ordering, batch_size) = (settings.ordering(), settings.batch_size.unwrap_or(1));
        Self { ordering, batch_size, undiscovered, open, untried, failed, queues }
    }

    pub fn nothing_is_open(&self) -> bool {
        self.open.is_empty()
    }

    pub fn events_of(&self, delivery: &OpenDelivery) -> Range<u32> {
        self.open[&number(delivery)].0.clone()
    }

    fn key_of(&self, event: u32) -> Option<u32> {
        self.ordering.as_ref().map(|it| if *it == Ordering::Total { 0 } else { event % KEYS })
    }

    /// The next delivery of the topic. Nobody can claim it yet.
    pub fn open_next(&mut self, now: DateTime) -> OpenDelivery {
        let first = self.undiscovered.start;
        self.undiscovered.start = self.undiscovered.end.min(first + self.batch_size);
        let last = self.undiscovered.start - 1;
        let sequence = Timestamp { time: 1, increment: last };
        let position = Position { sequence, event_id: last.to_string().as_str().into() };
        let delivery = OpenDelivery::new(position, None, now);
        self.open.insert(last, (first..last + 1, delivery.clone()));
        delivery
    }

    pub fn any_is_due(&self, now: DateTime) -> bool {
        !self.untried.is_empty() || self.failed.first().is_some_and(|(due, _)| *due <= now)
    }

    pub fn is_ordered(&self) -> bool {
        self.ordering.is_some()
    }

    /// Tops up the look-ahead.
    pub fn discover(&mut self, demand: Demand, now: DateTime) {
        let target = match demand.stock {
            _ if self.undiscovered.is_empty() => return,
            Stock::Nobody | Stock::OtherReplicas if !self.is_ordered() => 32,
            _ => (LOOK_AHEAD / self.batch_size as usize).max(32) << demand.doublings,
        };
        let mut due = match self.ordering {
            Some(_) => self.open.len(),
            None if self.untried.len() >= target * 3 / 4 => return,
            None => self.untried.len() + self.failed.range(..=(now, u32::MAX)).take(target).count(),
        };
        while due < target && !self.undiscovered.is_empty() {
            let last = number(&self.open_next(now));
            let place_in_queue = self.key_of(last).map_or(1, |key| {
                let queue = self.queues.entry(key).or_default();
                queue.push_back(last);
                queue.len()
            });
            if place_in_queue == 1 {
                self.make_claimable(last);
            }
            due += 1;
        }
    }

    pub fn make_claimable(&mut self, number: u32) {
        let delivery = &self.open[&number].1;
        let set = if delivery.is_untried() { &mut self.untried } else { &mut self.failed };
        set.insert((delivery.next_attempt_at, number));
    }

    pub fn find(&self, selection: Selection, limit: usize) -> Vec<OpenDelivery> {
        let [untried, failed] =
            [&self.untried, &self.failed].map(|it| it.range(..=(selection.due_by, u32::MAX)));
        let mut found: Vec<_> = match selection.among {
            Among::All => untried.take(limit).chain(failed.take(limit)).collect(),
            Among::Failed => failed.take(limit).collect(),
            Among::OldestUntried => untried.take(limit).collect(),
            Among::NewestUntried => untried.rev().take(limit).collect(),
        };
        found.sort();
        found.into_iter().take(limit).map(|(_, number)| self.open[number].1.clone()).collect()
    }

    pub fn next_due(&self, now: DateTime) -> Option<DateTime> {
        self.failed.range((now, u32::MAX)..).next().map(|(due, _)| *due)
    }

    pub fn claim(&mut self, delivery: &OpenDelivery) {
        let entry = (delivery.next_attempt_at, number(delivery));
        assert!(self.untried.remove(&entry) || self.failed.remove(&entry), "it was claimed twice");
    }

    pub fn store(&mut self, number: u32, outcome: &Outcome) {
        let delivery = &mut self.open.get_mut(&number).expect("it ended twice").1;
        match outcome {
            Outcome::HandBack => self.make_claimable(number),
            Outcome::Retry { at, refund, failing, .. } => {
                delivery.attempt += u32::from(!refund);
                (delivery.next_attempt_at, delivery.failing) = (*at, failing.or(delivery.failing));
                self.make_claimable(number);
            }
            Outcome::Success | Outcome::DeadLetter(_) => {
                self.open.remove(&number);
                let queue = self.key_of(number).and_then(|key| self.queues.get_mut(&key));
                if let Some(next) =
                    queue.and_then(|queue| queue.pop_front().and(queue.front().copied()))
                {
                    self.make_claimable(next);
                }
            }
        }
    }
}
