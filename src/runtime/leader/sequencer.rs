//! Ordering: makes each key's earliest open delivery its head, the only one that may be claimed.
//!
//! A unique index allows one open head for a key, so a stale view can delay a delivery but never
//! run two. A retry keeps the head; a terminal outcome frees it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{LOOK_AHEAD, Term};
use crate::{
    model::{EventId, HeadKey, Ordering},
    runtime::{
        claim::{EventSize, Request, claim_pending},
        claimer::leaders_poll,
        pacer::Pacer,
        shared::Shared,
    },
    store::{IndexSet, OpenDelivery, Pick, Result},
};

/// With one queue, only its front matters.
const SHORTEST_SCAN: usize = 16;
/// Between whole scans, only the front where the last heads were is read.
const WHOLE_SCAN_INTERVAL: Duration = Duration::from_millis(100);
/// A scan reads past this many heads that wait for a retry. They are not in the look-ahead.
const MOST_WAITING_HEADS: usize = 30_000;

struct Sequencer {
    shared: Arc<Shared>,
    /// The keys of the open deliveries, and the ordering that they were worked out for.
    keys: (Option<Ordering>, HashMap<EventId, HeadKey>),
    /// How many open deliveries to read, and until when.
    front: (usize, Instant),
    waiting_heads: usize,
    pacer: Pacer,
    event_size: EventSize,
}

pub(super) async fn run(term: Arc<Term>) {
    let shared = &term.shared;
    let (pacer, event_size) = (Pacer::new(), EventSize::new());
    let (keys, front) = (Default::default(), (0, Instant::now()));
    let mut sequencer =
        Sequencer { shared: shared.clone(), keys, front, waiting_heads: 0, pacer, event_size };
    let mut wait = Duration::ZERO;
    term.wait(term.legacy_queued.cancelled()).await;
    while term.wait(shared.sequencer.wait(wait)).await {
        wait = term.or_pause("ordering", sequencer.step().await);
    }
}

/// What to do with the open deliveries, which are given in event order.
#[derive(Debug, Default)]
struct Plan {
    /// Pending heads, with their key set: `true` for those that have yet to be stored as such.
    heads: Vec<(OpenDelivery, bool)>,
    /// Heads under an earlier ordering.
    demote: Vec<EventId>,
    /// Every key waits for a delivery that has failed.
    all_failing: bool,
    /// The number of open deliveries up to the last head.
    reach: usize,
}

fn plan(open: Vec<OpenDelivery>, key_of: impl Fn(&EventId) -> HeadKey) -> Plan {
    let open: Vec<_> = open.into_iter().map(|delivery| (key_of(delivery.id()), delivery)).collect();
    let leads =
        |key: &HeadKey, it: &OpenDelivery| it.lock.is_some() || it.head_key.as_ref() == Some(key);
    let mut led: HashSet<_> =
        open.iter().filter(|(key, it)| leads(key, it)).map(|(key, _)| key.clone()).collect();
    let mut plan = Plan { all_failing: !open.is_empty(), ..Plan::default() };
    for (number, (key, delivery)) in (1..).zip(open) {
        let is_new = !led.contains(&key) && led.insert(key.clone());
        if is_new || leads(&key, &delivery) {
            plan.reach = number;
            plan.all_failing &= delivery.suspect_since.is_some();
            if delivery.lock.is_none() {
                plan.heads.push((OpenDelivery { head_key: Some(key), ..delivery }, is_new));
            }
        } else if delivery.head_key.is_some() {
            plan.demote.push(delivery.id().clone());
        }
    }
    plan
}

impl Sequencer {
    async fn step(&mut self) -> Result<Duration> {
        let shared = self.shared.clone();
        let Shared { store, key, flags, .. } = &*shared;
        let (subscription, poll) = (shared.subscription(), shared.tuning().poll_interval);
        let Some(ordering) = subscription.settings.ordering() else {
            flags.key_blocked.set(false);
            return Ok(leaders_poll(poll));
        };
        if self.keys.0.as_ref() != Some(&ordering) {
            store.create_indexes(IndexSet::Ordered).await?;
            self.keys = (Some(ordering.clone()), HashMap::new());
        }
        let (plan, whole) = self.scan(&ordering).await?;
        if whole {
            flags.key_blocked.set(plan.all_failing && flags.look_ahead_full.get());
        }

        // What this worker has a slot for becomes a head and is claimed in one write.
        let now = store.now();
        let may_claim = shared.may_claim() && shared.breaker.lock().outage().is_none();
        let due =
            || plan.heads.iter().map(|(head, _)| head).filter(|head| head.next_attempt_at <= now);
        let own: Vec<_> =
            due().take(if may_claim { shared.slots.room().now } else { 0 }).cloned().collect();
        let pick =
            Pick { due_by: now, heads: true, untried: false, canary: false, newest_first: false };
        let request = Request { subscription, pick, probe: None, turn: None };
        let round = claim_pending(&shared, &own, request, &mut self.event_size).await?;

        let started: HashSet<_> = round.started.iter().collect();
        let new =
            plan.heads.iter().filter(|(head, is_new)| *is_new && !started.contains(head.id()));
        let changes: Vec<_> = (plan.demote.iter().map(|id| (id, None)))
            .chain(new.map(|(head, _)| (head.id(), head.head_key.as_ref())))
            .collect();
        store.set_heads(key, &changes).await?;
        if started.len() < due().count() && (!may_claim || started.len() < own.len()) {
            shared.claimer.ring();
        }
        if started.len() + changes.len() > 0 {
            self.pacer.found(1);
        }
        Ok(match plan.reach {
            0 => leaders_poll(poll),
            _ => self.pacer.wait(if whole { poll } else { poll.min(WHOLE_SCAN_INTERVAL) }),
        })
    }

    /// Also says whether the plan covers the whole look-ahead.
    async fn scan(&mut self, ordering: &Ordering) -> Result<(Plan, bool)> {
        let most = if *ordering == Ordering::Total {
            SHORTEST_SCAN
        } else {
            2 * LOOK_AHEAD + self.waiting_heads
        };
        let limit = if Instant::now() < self.front.1 { self.front.0.min(most) } else { most };
        let open = self.shared.store.find_earliest_open(&self.shared.key, limit).await?;
        let whole = limit == most || open.len() < limit;
        if whole {
            let ids: HashSet<_> = open.iter().map(OpenDelivery::id).collect();
            self.keys.1.retain(|id, _| ids.contains(id));
            self.front.1 = Instant::now() + WHOLE_SCAN_INTERVAL;
        }
        self.learn_keys(ordering, &open).await?;
        let plan = plan(open, |id| self.keys.1.get(id).cloned().unwrap_or_else(HeadKey::total));
        self.front.0 = 2 * plan.reach + SHORTEST_SCAN;
        let now = self.shared.store.now();
        let waiting = plan.heads.iter().filter(|(head, _)| head.next_attempt_at > now);
        self.waiting_heads = waiting.count().min(MOST_WAITING_HEADS);
        Ok((plan, whole))
    }

    async fn learn_keys(&mut self, ordering: &Ordering, open: &[OpenDelivery]) -> Result<()> {
        let Ordering::ByKey(path) = ordering else { return Ok(()) };
        let known = &mut self.keys.1;
        let unknown: Vec<_> =
            open.iter().map(OpenDelivery::id).filter(|id| !known.contains_key(id)).collect();
        if unknown.is_empty() {
            return Ok(());
        }
        let mut loaded = self.shared.store.load_ordering_keys(&unknown, path).await?;
        for id in unknown {
            known.insert(id.clone(), loaded.remove(id).unwrap_or_else(|| HeadKey::alone(id)));
        }
        Ok(())
    }
}
