//! The deliveries that a worker has taken and not yet called, in the order in which their calls begin.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    time::Instant,
};

use super::offer::Admission;
use crate::model::{HeadKey, OpenDelivery};

pub struct Queued<J> {
    pub admission: Admission,
    pub delivery: OpenDelivery,
    pub job: J,
    /// It is handed back if its call has not begun by then.
    pub until: Instant,
}

pub struct Queue<J> {
    /// These go first: they are older, and hold locks.
    claimed: VecDeque<Queued<J>>,
    direct: VecDeque<Queued<J>>,
    /// The ordering keys that have a direct call under way, each with the events that wait for it.
    busy_keys: HashMap<HeadKey, VecDeque<Queued<J>>>,
    waiting_for_keys: usize,
}

impl<J> Default for Queue<J> {
    fn default() -> Self {
        let (claimed, direct, busy_keys) = Default::default();
        Self { claimed, direct, busy_keys, waiting_for_keys: 0 }
    }
}

impl<J> Queue<J> {
    pub fn len(&self) -> usize {
        self.claimed.len() + self.direct.len() + self.waiting_for_keys
    }

    pub fn claimed(&self) -> usize {
        self.claimed.len()
    }

    pub fn push(&mut self, queued: Queued<J>) {
        if !queued.admission.is_direct {
            return self.claimed.push_back(queued);
        }
        match queued.delivery.head_key.clone().map(|key| self.busy_keys.entry(key)) {
            Some(Entry::Occupied(mut waiting)) => {
                self.waiting_for_keys += 1;
                return waiting.get_mut().push_back(queued);
            }
            Some(Entry::Vacant(key)) => drop(key.insert(VecDeque::new())),
            None => {}
        }
        self.direct.push_back(queued);
    }

    /// The wait for a key has no time limit, so the next event gets a new `until`.
    pub fn free_key(&mut self, key: &HeadKey, until: Instant) {
        match self.busy_keys.get_mut(key).and_then(VecDeque::pop_front) {
            Some(next) => {
                self.waiting_for_keys -= 1;
                self.direct.push_back(Queued { until, ..next });
            }
            None => drop(self.busy_keys.remove(key)),
        }
    }

    /// Removes every direct call. Their keys stay busy.
    pub fn take_direct(&mut self) -> impl Iterator<Item = Queued<J>> {
        self.waiting_for_keys = 0;
        let waiting = self.busy_keys.values_mut().flat_map(|waiting| waiting.drain(..));
        self.direct.drain(..).chain(waiting)
    }

    /// No event may be waiting for its key.
    pub fn free_all_keys(&mut self) {
        self.busy_keys.clear();
    }

    pub fn front(&self) -> Option<&Queued<J>> {
        self.claimed.front().or(self.direct.front())
    }

    pub fn pop(&mut self) -> Option<Queued<J>> {
        self.claimed.pop_front().or_else(|| self.direct.pop_front())
    }
}
