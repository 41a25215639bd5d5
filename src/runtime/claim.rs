//! From deliveries that look free to running jobs. Discovery, the claimer and the sequencer all
//! claim through here.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Instant,
};

use tokio::sync::OwnedSemaphorePermit;

use super::{
    breaker::Probe,
    job::{Job, Payload, dispatch},
    shared::Shared,
    slots::Slot,
};
use crate::{
    model::{EventId, Settings},
    store::{Completion, Lock, OpenDelivery, Outcome, Pick, Result, StoredEvent, Subscription},
};

/// A crash costs an attempt of everything claimed, started or not. So only a delivery that can
/// spare one is claimed ahead of a free slot.
pub(super) fn may_wait(shared: &Shared, settings: &Settings, delivery: &OpenDelivery) -> bool {
    delivery.attempt == 0
        && settings.retry.max_retries > 0
        && settings.ordering().is_none()
        && !shared.options.canary
}

/// Deliveries with a slot each, and the lock that one write is about to put on them.
pub(super) struct Claim {
    pub lock: Lock,
    pub probe: Option<Probe>,
    subscription: Arc<Subscription>,
    began: Instant,
    members: Vec<(OpenDelivery, Payload, Slot)>,
}

impl Claim {
    pub fn new(shared: &Shared, subscription: Arc<Subscription>) -> Self {
        let lock = shared.store.new_lock(&shared.id, shared.tuning().lock_timeout);
        Self { lock, probe: None, subscription, began: Instant::now(), members: Vec::new() }
    }

    /// Adds the delivery if there is a slot for it. Its events are taken from `events`.
    pub fn add(
        &mut self,
        shared: &Shared,
        delivery: &OpenDelivery,
        events: &mut HashMap<EventId, StoredEvent>,
        turn: &mut Option<OwnedSemaphorePermit>,
    ) -> bool {
        let ids = delivery.event_ids();
        let bytes = ids.iter().filter_map(|id| events.get(id)).map(|event| event.size).sum();
        let ahead = may_wait(shared, &self.subscription.settings, delivery);
        let Some(slot) = shared.slots.take(bytes, ahead, turn) else { return false };
        let payload = ids.iter().map(|id| events.remove(id)).collect();
        self.members.push((delivery.clone(), payload, slot));
        true
    }

    fn ids(&self) -> Vec<EventId> {
        self.members.iter().map(|(delivery, ..)| delivery.id().clone()).collect()
    }

    /// Starts a job for each delivery that the write locked. `written` says whether it locked all.
    pub async fn start(self, shared: &Arc<Shared>, written: Result<bool>) -> Result<Vec<EventId>> {
        let (ids, token) = (self.ids(), &self.lock.token);
        let locked = match written {
            Ok(all) if all || ids.is_empty() => Ok(ids.iter().cloned().collect()),
            Ok(_) => shared.store.locked_with(&shared.key, &ids, token).await,
            Err(error) => Err(error),
        };
        let locked: HashSet<_> = locked.inspect_err(|_| self.abandon(shared))?;
        shared.locks.hold(token, self.began, locked.clone());
        let won = self.members.into_iter().filter(|(delivery, ..)| locked.contains(delivery.id()));
        let jobs = won.map(|(delivery, payload, slot)| {
            let (shared, subscription, token) =
                (shared.clone(), self.subscription.clone(), token.clone());
            let (claimed, probe) = (self.began, self.probe);
            (Job { shared, subscription, delivery, payload, token, claimed, probe }, slot)
        });
        dispatch(shared, jobs);
        Ok(locked.into_iter().collect())
    }

    /// A write that seemed to fail may have landed, or may yet: hand back whatever has its token,
    /// now and again before the lock would expire.
    fn abandon(&self, shared: &Arc<Shared>) {
        let (ids, token, shared) = (self.ids(), self.lock.token.clone(), shared.clone());
        let timeout = shared.tuning().lock_timeout;
        let hand_back = move || {
            for id in &ids {
                shared.complete(Completion::new(id.clone(), token.clone(), Outcome::HandBack));
            }
        };
        hand_back();
        tokio::spawn(async move {
            for _ in 0..3 {
                tokio::time::sleep(timeout / 4).await;
                hand_back();
            }
        });
    }
}

pub(super) fn by_id(events: Vec<StoredEvent>) -> HashMap<EventId, StoredEvent> {
    events.into_iter().map(|event| (event.position.event_id.clone(), event)).collect()
}

/// Keeps a read of whole events near its budget, so that little is fetched only to be dropped.
pub(super) struct EventSize(usize);

impl EventSize {
    pub fn new() -> Self {
        Self(1)
    }

    pub fn observe(&mut self, events: &[StoredEvent]) {
        if !events.is_empty() {
            self.0 = events.iter().map(|event| event.size).sum::<usize>().div_ceil(events.len());
        }
    }

    pub fn events_per_read(&self) -> usize {
        (crate::store::READ_BUDGET_BYTES / self.0).clamp(1, crate::model::MAX_BATCH_SIZE as usize)
    }
}

#[derive(Default)]
pub(super) struct Round {
    pub started: Vec<EventId>,
    /// Others took some of them first.
    pub contended: bool,
}

pub(super) struct Request {
    pub subscription: Arc<Subscription>,
    pub pick: Pick,
    pub probe: Option<Probe>,
    pub turn: Option<OwnedSemaphorePermit>,
}

/// Claims as many of the pending deliveries as there are slots for. Events are read first, since
/// their size decides how many fit.
pub(super) async fn claim_pending(
    shared: &Arc<Shared>,
    mut candidates: &[OpenDelivery],
    mut request: Request,
    size: &mut EventSize,
) -> Result<Round> {
    let Some(first) = candidates.first() else { return Ok(Round::default()) };
    let mut ids: Vec<_> = first.event_ids().iter().collect();
    let fitting = candidates[1..].iter().take_while(|delivery| {
        let fits = ids.len() + delivery.event_ids().len() <= size.events_per_read();
        ids.extend(delivery.event_ids().iter().filter(|_| fits));
        fits
    });
    candidates = &candidates[..1 + fitting.count()];
    let loaded = shared.store.load_events(&shared.key, &ids, candidates.len() == 1).await?;
    size.observe(&loaded.events);
    let mut events = by_id(loaded.events);
    let mut whole: Vec<_> = candidates
        .iter()
        .filter(|it| loaded.complete || it.event_ids().iter().all(|id| events.contains_key(id)))
        .collect();
    if whole.is_empty() {
        let ids: Vec<_> = first.event_ids().iter().collect();
        events = by_id(shared.store.load_events(&shared.key, &ids, true).await?.events);
        whole.push(first);
    }

    let mut claim = Claim::new(shared, request.subscription);
    claim.probe = request.probe;
    whole.retain(|delivery| claim.add(shared, delivery, &mut events, &mut request.turn));
    drop((events, request.turn));
    let written = shared.store.claim(&shared.key, &whole, request.pick, &claim.lock).await;
    let started = claim.start(shared, written).await?;
    shared.flags.claimed_pending.set(true);
    Ok(Round { contended: started.len() < whole.len(), started })
}
