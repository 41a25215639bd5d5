//! The events that the leader has read, and that have no delivery in MongoDB yet.
//!
//! The leader calls the handler as soon as it has read an event. That is a *direct* call. This keeps
//! what has become of each, in the order of the topic, and says what the next checkpoint stores:
//!
//! | The call | Is stored as |
//! |---|---|
//! | Succeeded | One more id in the checkpoint's success list. A batch gets a finished delivery |
//! | Failed, or runs long | A claimed delivery, which then ends as any other does |
//! | Was not made | A pending delivery |
//!
//! The cursor stops in front of the first event that the checkpoint leaves out. Like the dispatcher,
//! this does no I/O and reads no clock.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    time::{Duration, Instant},
};

use bson::DateTime;

use crate::{
    consumer::policy::Now,
    model::{EventId, HeadKey, LockToken, NewDelivery, Ordering, Outcome, Position, Shape, Stage},
    store::Completion,
};

/// The longest wait for a checkpoint. A call that has run this long is stored as claimed.
const INTERVAL: Duration = Duration::from_millis(250);
/// Failures that come within this time share a checkpoint.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
/// A checkpoint is due at once when this many events have succeeded.
const FULL_CHECKPOINT: usize = 1024;
/// A running call does not hold the cursor back once this many later ones have succeeded.
const OVERTAKEN_BY: usize = 512;
/// With ids of the greatest length, a list of this many has 4 MB.
const LONGEST_LIST: usize = 4096;
/// Under ordering, a call that runs this long ends the direct calls, as a failure does.
const LONG_ORDERED_CALL: Duration = Duration::from_secs(1);

/// Counts the entries from the worker's start.
pub type EntryNumber = u64;

struct Entry {
    /// `None` once it has been stored, or is part of a checkpoint.
    delivery: Option<NewDelivery>,
    position: Position,
    is_ordered: bool,
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Queued,
    Running(Instant),
    /// Its delivery's stage says how.
    Ended,
}

/// A direct call that is stored as claimed, or is about to be.
struct Claimed {
    /// Set once a checkpoint has stored the claim.
    token: Option<LockToken>,
    id: EventId,
    events_expire_at: Option<DateTime>,
    outcome: Option<Outcome>,
}

/// What is to be done about an outcome.
pub enum Next {
    /// A checkpoint will see to it, or the lease is lost.
    Nothing,
    Complete(Completion),
    /// The next event of its ordering key waits until this is stored, so it does not wait for a checkpoint.
    Insert(NewDelivery),
}

/// What one checkpoint stores.
pub struct Plan {
    pub deliveries: Vec<NewDelivery>,
    /// `None` if the cursor stays where it is.
    pub cursor: Option<Position>,
    claimed: Vec<EntryNumber>,
    passed: usize,
}

impl Plan {
    pub fn claimed_ids(&self) -> HashSet<EventId> {
        let claimed = self.deliveries.iter().filter(|it| it.stage == Stage::Claimed);
        claimed.map(|it| it.id().clone()).collect()
    }
}

#[derive(Default)]
pub struct Unrecorded {
    entries: VecDeque<Entry>,
    /// The number of the first entry.
    first: EntryNumber,
    /// Entries that have left for a checkpoint which is not stored yet.
    being_stored: usize,
    claimed: HashMap<EntryNumber, Claimed>,
    /// Successes that wait for a checkpoint, in deliveries and in events.
    successes: (usize, usize),
    /// Ordered calls whose success was inserted since the last checkpoint.
    inserted: usize,
    /// Entries that get a delivery at the next checkpoint, even if the cursor cannot pass them yet.
    ahead: Vec<EntryNumber>,
    /// Pending deliveries of events that a sweep has found.
    late: Vec<NewDelivery>,
    /// The next checkpoint passes every entry before this one, running or not.
    must_pass: EntryNumber,
    /// An event that is subject to ordering needs an open delivery.
    ordering_is_interrupted: bool,
    /// Direct calls keep this order, because no event before them has an open delivery.
    kept_order: Option<Ordering>,
    due: Option<Instant>,
}

impl Unrecorded {
    /// How many deliveries lie after the stored cursor.
    pub fn count(&self) -> usize {
        self.entries.len() + self.late.len() + self.being_stored
    }

    /// The direct calls that are queued or running, and hold no lock.
    pub fn open_calls(&self) -> usize {
        self.entries.iter().filter(|entry| entry.progress != Progress::Ended).count()
    }

    pub fn checkpoint_due(&self) -> Option<Instant> {
        self.due
    }

    fn due_by(&mut self, time: Instant) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    /// Asks for a checkpoint within the usual interval.
    pub fn want_checkpoint(&mut self, now: Instant) {
        self.due_by(now + INTERVAL);
    }

    /// The ids of the events that have no delivery yet.
    pub fn event_ids(&self) -> HashSet<EventId> {
        let deliveries = self.entries.iter().flat_map(|entry| &entry.delivery).chain(&self.late);
        deliveries.flat_map(NewDelivery::events).map(|event| event.event_id.clone()).collect()
    }

    pub fn keeps_order(&self, ordering: &Ordering) -> bool {
        self.kept_order.as_ref() == Some(ordering)
    }

    /// The caller has seen that there are no entries, and then that no delivery is open.
    pub fn nothing_is_open(&mut self, ordering: Ordering) {
        self.kept_order = Some(ordering);
    }

    fn push(&mut self, entry: Entry, now: Instant) -> EntryNumber {
        self.entries.push_back(entry);
        self.want_checkpoint(now);
        self.first + self.entries.len() as u64 - 1
    }

    /// Adds the next delivery of the topic, for a direct call. With a head key it is subject to ordering.
    pub fn add_call(&mut self, delivery: NewDelivery, now: Instant) -> EntryNumber {
        let is_ordered = delivery.head_key.is_some();
        self.kept_order.take_if(|_| !is_ordered);
        self.push(Entry::queued(delivery, is_ordered), now)
    }

    /// Adds the next delivery of the topic, to be left pending.
    pub fn add_pending(&mut self, delivery: NewDelivery, is_ordered: bool, now: Instant) {
        let number = self.push(Entry::queued(delivery, is_ordered), now);
        self.needs_open_delivery(number, now);
    }

    /// Lets the cursor go on to here, over events that have deliveries already or have expired.
    pub fn add_passed(&mut self, position: Position, now: Instant) {
        let progress = Progress::Ended;
        self.push(Entry { delivery: None, position, is_ordered: false, progress }, now);
    }

    /// Adds a pending delivery of events that were not yet visible when the leader read past them.
    pub fn add_late(&mut self, delivery: NewDelivery, is_ordered: bool, now: Instant) {
        if delivery.shape == Shape::Batch {
            self.must_pass = self.first + self.entries.len() as u64;
        }
        self.late.push(delivery);
        self.opens_delivery(is_ordered, now);
    }

    fn entry(&mut self, number: EntryNumber) -> Option<&mut Entry> {
        self.entries.get_mut(number.checked_sub(self.first)? as usize)
    }

    pub fn call_began(&mut self, number: EntryNumber, now: Now) {
        if let Some(Entry { delivery: Some(delivery), progress, .. }) = self.entry(number) {
            (*progress, delivery.at) = (Progress::Running(now.instant), now.date);
        }
    }

    pub fn call_ended(&mut self, number: EntryNumber, outcome: Outcome, now: Now) -> Next {
        let Some(Entry { delivery: Some(delivery), is_ordered, progress, .. }) = self.entry(number)
        else {
            let Some(claimed) = self.claimed.get_mut(&number) else { return Next::Nothing };
            claimed.outcome = Some(outcome);
            return self.take_completion(number).map_or(Next::Nothing, Next::Complete);
        };
        *progress = Progress::Ended;
        match outcome {
            Outcome::Success => {
                delivery.stage = Stage::Succeeded(now.date);
                if *is_ordered {
                    return Next::Insert(delivery.clone());
                }
                let events = delivery.event_count();
                self.successes = (self.successes.0 + 1, self.successes.1 + events);
                if self.successes.1 >= FULL_CHECKPOINT {
                    self.due_by(now.instant);
                }
                return Next::Nothing;
            }
            Outcome::HandBack => {}
            failure => {
                delivery.stage = Stage::Claimed;
                let claimed = Claimed { outcome: Some(failure), ..Claimed::of(delivery) };
                self.claimed.insert(number, claimed);
            }
        }
        self.needs_open_delivery(number, now.instant);
        Next::Nothing
    }

    fn needs_open_delivery(&mut self, number: EntryNumber, now: Instant) {
        let Some(entry) = self.entry(number) else { return };
        entry.progress = Progress::Ended;
        let is_ordered = entry.is_ordered;
        if entry.delivery.as_ref().is_some_and(|it| it.shape == Shape::Batch) {
            // A leader that found a batch after the cursor would form it again, and Node would fail to
            // insert it for ever.
            self.must_pass = self.must_pass.max(number + 1);
        } else {
            self.ahead.push(number);
        }
        self.opens_delivery(is_ordered, now);
    }

    fn opens_delivery(&mut self, is_ordered: bool, now: Instant) {
        // Ordered calls come first, if ordering has just been turned off.
        self.ordering_is_interrupted |=
            is_ordered || self.entries.front().is_some_and(|it| it.is_ordered);
        self.kept_order = None;
        self.due_by(now + SHORTEST_INTERVAL);
    }

    /// The delivery of [`Next::Insert`] is stored. Returns the key whose next event may now be called.
    pub fn inserted(&mut self, number: EntryNumber, now: Instant) -> Option<HeadKey> {
        self.inserted += 1;
        if self.inserted == FULL_CHECKPOINT {
            self.due_by(now);
        }
        self.entry(number)?.delivery.take()?.head_key
    }

    /// That insert failed, or met another delivery of the event. A checkpoint can deal with both.
    pub fn not_inserted(&mut self, now: Instant) {
        self.opens_delivery(true, now);
    }

    /// Whether the next checkpoint must store everything. Under ordering, the events behind an open
    /// delivery need open deliveries too, so that every replica sees them in order.
    pub fn must_store_all(&self, now: Instant) -> bool {
        let runs_long = |entry: &Entry| matches!(entry.progress, Progress::Running(since) if now >= since + LONG_ORDERED_CALL);
        self.ordering_is_interrupted
            || self.entries.iter().take_while(|entry| entry.is_ordered).any(runs_long)
    }

    /// Makes the next checkpoint pass every entry.
    pub fn store_all(&mut self) {
        self.must_pass = self.first + self.entries.len() as u64;
        (self.ordering_is_interrupted, self.kept_order) = (false, None);
    }

    /// Forgets the newest entries as far as they were never called. The next leader reads them again.
    pub fn forget_uncalled(&mut self) {
        let is_uncalled = |entry: &mut Entry| {
            entry.progress == Progress::Ended
                && entry.delivery.as_ref().is_some_and(|it| it.stage == Stage::Pending)
        };
        while self.entries.pop_back_if(is_uncalled).is_some() {}
        self.must_pass = self.must_pass.min(self.first + self.entries.len() as u64);
    }

    /// Takes out what is to be stored now. Give the plan to [`Self::stored`] when it is.
    pub fn plan(&mut self, now: Instant) -> Plan {
        let deliveries = std::mem::take(&mut self.late);
        let mut plan =
            Plan { passed: deliveries.len(), deliveries, cursor: None, claimed: Vec::new() };
        let mut list: Option<NewDelivery> = None;
        while self.can_pass_first(now)
            && let Some(Entry { delivery, position, is_ordered, progress }) =
                self.entries.pop_front()
        {
            let number = self.first;
            (self.first, plan.passed, plan.cursor) = (number + 1, plan.passed + 1, Some(position));
            let Some(mut delivery) = delivery else { continue };
            if progress != Progress::Ended {
                delivery.stage = Stage::Claimed;
                self.claimed.insert(number, Claimed::of(&delivery));
            }
            if !is_ordered && matches!(delivery.stage, Stage::Succeeded(_)) {
                let events = delivery.event_count();
                self.successes = (self.successes.0 - 1, self.successes.1 - events);
                if delivery.shape == Shape::Single {
                    plan.deliveries.extend(list.take_if(|it| it.event_count() == LONGEST_LIST));
                    match &mut list {
                        Some(list) => {
                            list.shape = Shape::SuccessList;
                            list.append(delivery);
                        }
                        None => list = Some(delivery),
                    }
                    continue;
                }
            }
            plan.add(number, delivery);
        }
        for number in std::mem::take(&mut self.ahead) {
            if let Some(delivery) = self.entry(number).and_then(|entry| entry.delivery.take()) {
                plan.add(number, delivery);
            }
        }
        plan.deliveries.extend(list);
        (self.being_stored, self.inserted) = (self.being_stored + plan.passed, 0);
        self.due = (!self.entries.is_empty()).then(|| now + INTERVAL);
        plan
    }

    fn can_pass_first(&self, now: Instant) -> bool {
        self.entries.front().is_some_and(|entry| match entry.progress {
            _ if self.first < self.must_pass => true,
            _ if entry.is_ordered => entry.delivery.is_none(),
            Progress::Ended => true,
            Progress::Running(since) => now >= since + INTERVAL || self.successes.0 >= OVERTAKEN_BY,
            Progress::Queued => false,
        })
    }

    /// The plan is stored, or may be, with its claims under this token. Returns the outcomes that those
    /// have had meanwhile.
    pub fn stored(&mut self, plan: &Plan, token: &LockToken) -> Vec<Completion> {
        self.being_stored -= plan.passed;
        let complete = |number: &EntryNumber| {
            self.claimed.get_mut(number)?.token = Some(token.clone());
            self.take_completion(*number)
        };
        plan.claimed.iter().filter_map(complete).collect()
    }

    fn take_completion(&mut self, number: EntryNumber) -> Option<Completion> {
        let claimed = self.claimed.get(&number)?;
        if claimed.token.is_none() || claimed.outcome.is_none() {
            return None;
        }
        let Claimed { token, id, events_expire_at, outcome } = self.claimed.remove(&number)?;
        Some(Completion { events_expire_at, ..Completion::new(id, token?, outcome?) })
    }

    /// The lease is gone, so the next leader reads these events again.
    pub fn abandon(&mut self) {
        let mut claimed = std::mem::take(&mut self.claimed);
        claimed.retain(|_, claimed| claimed.token.is_some());
        *self = Self { first: self.first + self.entries.len() as u64, claimed, ..Self::default() };
    }
}

impl Entry {
    fn queued(delivery: NewDelivery, is_ordered: bool) -> Self {
        let (position, progress) = (delivery.last.clone(), Progress::Queued);
        Self { delivery: Some(delivery), position, is_ordered, progress }
    }
}

impl Claimed {
    fn of(delivery: &NewDelivery) -> Self {
        let (id, events_expire_at) = (delivery.id().clone(), delivery.events_expire_at);
        Self { token: None, id, events_expire_at, outcome: None }
    }
}

impl Plan {
    fn add(&mut self, number: EntryNumber, delivery: NewDelivery) {
        if delivery.stage == Stage::Claimed {
            self.claimed.push(number);
        }
        self.deliveries.push(delivery);
    }
}

#[cfg(test)]
mod tests;
