//! From deliveries that look free to claimed ones. The claimer and the sequencer both claim through
//! here.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Instant,
};

use tokio::sync::OwnedSemaphorePermit;

use super::{
    Dispatch, Offer,
    call::{Job, Ticket},
    offer::Admission,
    pool::HeldBytes,
};
use crate::{
    model::{EventId, MAX_BATCH_SIZE, OpenDelivery, Outcome, Selection},
    store::{Completion, Lock, READ_BUDGET_BYTES, Result, StoredEvent},
};

/// Admitted deliveries, and the lock that one write is about to put on them.
struct Claim {
    lock: Lock,
    dispatch: Arc<Dispatch>,
    began: Instant,
    members: Vec<(Admission, OpenDelivery, Box<Job>)>,
    /// The right to one call, for which the claimer has waited among the other subscriptions.
    call_permit: Option<OwnedSemaphorePermit>,
}

impl Claim {
    fn new(dispatch: &Arc<Dispatch>, call_permit: Option<OwnedSemaphorePermit>) -> Self {
        let context = &dispatch.context;
        let lock = context.store.new_lock(&context.id, context.tuning().lock_timeout);
        let (dispatch, began) = (dispatch.clone(), Instant::now());
        Self { lock, dispatch, began, members: Vec::new(), call_permit }
    }

    /// Adds the delivery if the dispatcher admits it. Its events are taken from `events`.
    fn add(
        &mut self,
        offer: &Offer,
        delivery: &OpenDelivery,
        events: &mut HashMap<EventId, StoredEvent>,
    ) -> bool {
        let Dispatch { context, memory, state, .. } = &*self.dispatch;
        let permit = self.call_permit.take().or_else(|| context.options.pool.free_call_permit());
        let Some(admission) = state.lock().dispatcher.admit(offer, delivery, permit.is_some())
        else {
            return false;
        };
        let events: Vec<_> = delivery.event_ids().iter().map(|id| events.remove(id)).collect();
        let held = memory.hold(events.iter().flatten().map(|event| event.size).sum());
        let permit = permit.filter(|_| !admission.may_wait);
        let job = Job::new(Ticket::Locked(self.lock.token.clone()), events, held, permit);
        self.members.push((admission, delivery.clone(), job));
        true
    }

    fn ids(&self) -> Vec<EventId> {
        self.members.iter().map(|(_, delivery, _)| delivery.id().clone()).collect()
    }

    /// Gives the dispatcher the deliveries that the write locked, and returns their ids. `locked_all`
    /// is the write's answer.
    async fn confirm(mut self, locked_all: bool) -> Result<HashSet<EventId>> {
        let (Dispatch { context, locks, .. }, ids) = (&*self.dispatch, self.ids());
        let locked = match locked_all || ids.is_empty() {
            true => ids.into_iter().collect(),
            false => context.store.locked_with(&context.key, &ids, &self.lock.token).await?,
        };
        locks.hold(&self.lock.token, self.began, locked.clone());
        // After a long pause of this process, the lock may be somebody else's.
        let safe_until = self.began + context.tuning().lock_timeout * 2 / 3;
        let members = std::mem::take(&mut self.members);
        self.dispatch.with(|dispatcher, now| {
            for (admission, delivery, job) in members {
                match locked.contains(delivery.id()) {
                    true => dispatcher.enqueue(admission, delivery, job, Some(safe_until), now),
                    false => dispatcher.release(admission),
                }
            }
        });
        Ok(locked)
    }
}

/// A write that seemed to fail may have been carried out, or may still be. So whatever has its token
/// is handed back: now, and again before the lock would expire.
impl Drop for Claim {
    fn drop(&mut self) {
        // With no runtime the process is ending, and the locks expire.
        let runtime = tokio::runtime::Handle::try_current();
        let Some(runtime) = runtime.ok().filter(|_| !self.members.is_empty()) else { return };
        let (ids, token, dispatch) = (self.ids(), self.lock.token.clone(), self.dispatch.clone());
        let pause = dispatch.context.tuning().lock_timeout / 4;
        let hand_back = move || {
            for id in &ids {
                let completion = Completion::new(id.clone(), token.clone(), Outcome::HandBack);
                dispatch.state.lock().complete(completion);
            }
        };
        hand_back();
        let members = std::mem::take(&mut self.members).into_iter();
        self.dispatch.with(|dispatcher, _| members.for_each(|it| dispatcher.release(it.0)));
        runtime.spawn(async move {
            for _ in 0..3 {
                tokio::time::sleep(pause).await;
                hand_back();
            }
        });
    }
}

fn by_id(events: Vec<StoredEvent>) -> HashMap<EventId, StoredEvent> {
    events.into_iter().map(|event| (event.position.event_id.clone(), event)).collect()
}

/// A read that is expected to find up to this many events does not wait for other subscriptions' reads.
const FEW_EVENTS: usize = 8;

/// The memory for one read of events.
pub(in crate::consumer) struct ReadRoom {
    /// The read keeps no further event once it has this many bytes.
    pub budget: usize,
    pub reserved: HeldBytes,
    /// To be dropped when the read has ended.
    pub permit: Option<OwnedSemaphorePermit>,
}

/// The usual size of the topic's events, by which a read is fitted to the memory that is free.
#[derive(Default)]
pub(in crate::consumer) struct EventSize(Option<usize>);

impl EventSize {
    pub fn observe(&mut self, events: &[StoredEvent]) {
        if !events.is_empty() {
            self.0 =
                Some(events.iter().map(|event| event.size).sum::<usize>().div_ceil(events.len()));
        }
    }

    pub fn is_known(&self) -> bool {
        self.0.is_some()
    }

    /// Until an event has been seen, it is one.
    pub fn events_per_read(&self, dispatch: &Dispatch) -> usize {
        let bytes = read_budget(dispatch);
        self.0.map_or(1, |size| bytes / size.max(1)).clamp(1, MAX_BATCH_SIZE as usize)
    }

    /// Sets aside the memory for a read of this many events. `all_exist` is false for a poll, which
    /// mostly finds few or none.
    pub async fn reserve(&self, dispatch: &Dispatch, events: usize, all_exist: bool) -> ReadRoom {
        let permit = match all_exist && events > FEW_EVENTS {
            true => dispatch.context.options.pool.large_read_permit().await,
            false => None,
        };
        let budget = read_budget(dispatch);
        let reserved = dispatch.memory.hold((self.0.unwrap_or(0) * events).min(budget));
        ReadRoom { budget, reserved, permit }
    }
}

/// Never zero, so that a read gives at least one event.
fn read_budget(dispatch: &Dispatch) -> usize {
    dispatch.memory.usage().free.clamp(1, READ_BUDGET_BYTES)
}

#[derive(Default)]
pub(in crate::consumer) struct Claimed {
    pub ids: HashSet<EventId>,
    /// Other workers took some of the candidates first.
    pub contended: bool,
}

/// Claims as many of the pending deliveries as the dispatcher admits. Their events are read first,
/// since their size decides how many fit.
pub(in crate::consumer) async fn claim_pending(
    dispatch: &Arc<Dispatch>,
    (offer, selection): (&Offer, Selection),
    mut candidates: &[OpenDelivery],
    size: &mut EventSize,
    call_permit: Option<OwnedSemaphorePermit>,
) -> Result<Claimed> {
    let (store, key) = (&dispatch.context.store, &dispatch.context.key);
    let Some(first) = candidates.first() else { return Ok(Claimed::default()) };
    let (mut ids, most): (Vec<_>, _) =
        (first.event_ids().iter().collect(), size.events_per_read(dispatch));
    let fitting = candidates[1..].iter().take_while(|delivery| {
        let fits = ids.len() + delivery.event_ids().len() <= most;
        ids.extend(delivery.event_ids().iter().filter(|_| fits));
        fits
    });
    candidates = &candidates[..1 + fitting.count()];
    let ReadRoom { budget, reserved, permit } = size.reserve(dispatch, ids.len(), true).await;
    // One delivery is read whole, however large it is.
    let budget = if candidates.len() == 1 { usize::MAX } else { budget };
    let loaded = store.load_events(key, &ids, budget).await?;
    drop(permit);
    size.observe(&loaded.events);
    let mut events = by_id(loaded.events);
    let mut whole: Vec<_> = candidates
        .iter()
        .filter(|it| loaded.complete || it.event_ids().iter().all(|id| events.contains_key(id)))
        .collect();
    if whole.is_empty() {
        let ids: Vec<_> = first.event_ids().iter().collect();
        events = by_id(store.load_events(key, &ids, usize::MAX).await?.events);
        whole.push(first);
    }

    let mut claim = Claim::new(dispatch, call_permit);
    whole.retain(|delivery| claim.add(offer, delivery, &mut events));
    drop((events, reserved));
    let locked_all = store.claim(key, &whole, selection, &claim.lock).await?;
    let ids = claim.confirm(locked_all).await?;
    dispatch.state.lock().dispatcher.count_pending_claim();
    Ok(Claimed { contended: ids.len() < whole.len(), ids })
}
