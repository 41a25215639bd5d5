//! Ordering: makes each key's earliest open delivery its head, the only one that may be claimed.
//!
//! A unique index allows one open head for a key, so a stale view can delay a delivery but never
//! run two. A retry keeps the head; a terminal outcome frees it.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::Term;
use crate::{
    consumer::{
        context::Context,
        dispatch::{EventSize, Source, claim_pending},
        pacer::{Pacer, leaders_poll, pause},
    },
    model::{Among, EventId, HeadKey, LOOK_AHEAD, OpenDelivery, Ordering, Selection},
    store::{Deliveries, IndexSet, Result},
};

/// With one queue, only its front matters.
const SHORTEST_SCAN: usize = 16;
/// Between whole scans, only the front where the last heads were is read.
const WHOLE_SCAN_INTERVAL: Duration = Duration::from_millis(100);
/// A scan reads past this many heads that wait for a retry. They are not in the look-ahead.
const MOST_WAITING_HEADS: usize = 30_000;

struct Sequencer {
    term: Arc<Term>,
    /// The keys of the open deliveries, and the ordering that they were worked out for.
    keys: (Option<Ordering>, HashMap<EventId, HeadKey>),
    /// How many open deliveries to read, and until when.
    front: (usize, Instant),
    waiting_heads: usize,
    pacer: Pacer,
    event_size: EventSize,
}

pub(super) async fn run(term: Arc<Term>) {
    let (pacer, event_size) = (Pacer::new(), EventSize::default());
    let (keys, front) = (Default::default(), (0, Instant::now()));
    let mut sequencer =
        Sequencer { term: term.clone(), keys, front, waiting_heads: 0, pacer, event_size };
    let mut wait = Some(Duration::ZERO);
    term.wait(term.legacy_queued.cancelled()).await;
    while term.wait(next_step(&term, wait)).await {
        wait = sequencer.step().await.transpose().map(|step| term.or_pause("ordering", step));
    }
}

/// With no `wait`, it waits for an open delivery.
async fn next_step(term: &Term, wait: Option<Duration>) {
    let context @ Context { store, key, .. } = &*term.context;
    let poll = async {
        match wait {
            Some(wait) => pause(wait).await,
            None => {
                let interval = || leaders_poll(context.tuning().poll_interval);
                store.until_deliveries(key, Deliveries::Open, interval).await;
            }
        }
    };
    term.dispatch.heads_changed.wait_or(poll).await;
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
            plan.all_failing &= delivery.failing.is_some();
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
    async fn step(&mut self) -> Result<Option<Duration>> {
        let term = self.term.clone();
        let Some(ordering) = term.context.subscription().settings.ordering() else {
            term.all_heads_are_failing.store(false, Relaxed);
            // This empty step only clears the mark of one that failed before ordering was turned
            // off. The leader would otherwise count as stuck.
            return term
                .ordering_step
                .run(async { Ok(Some(leaders_poll(term.context.tuning().poll_interval))) })
                .await;
        };
        if self.keys.0.as_ref() != Some(&ordering) {
            // A build may take hours, so it is no part of the step.
            term.context.store.create_indexes(IndexSet::Ordered).await?;
            self.keys = (Some(ordering.clone()), HashMap::new());
        }
        term.ordering_step.run(self.advance_heads(&ordering)).await
    }

    /// Returns how long to wait before the next time, if any delivery is open.
    async fn advance_heads(&mut self, ordering: &Ordering) -> Result<Option<Duration>> {
        let term = self.term.clone();
        let (store, key, poll) =
            (&term.context.store, &term.context.key, term.context.tuning().poll_interval);
        let (plan, whole) = self.scan(ordering).await?;
        if whole {
            term.all_heads_are_failing.store(plan.all_failing, Relaxed);
        }

        // What this worker has a call free for becomes a head and is claimed in one write.
        let (now, offer) = (store.now(), term.dispatch.offer(Source::NewHeads));
        let due =
            || plan.heads.iter().map(|(head, _)| head).filter(|head| head.next_attempt_at <= now);
        let own: Vec<_> = due().take(offer.calls).cloned().collect();
        let selection = Selection { due_by: now, heads: true, among: Among::All, canary: false };
        let size = &mut self.event_size;
        let started =
            claim_pending(&term.dispatch, (&offer, selection), &own, size, None).await?.ids;

        let new =
            plan.heads.iter().filter(|(head, is_new)| *is_new && !started.contains(head.id()));
        let changes: Vec<_> = (plan.demote.iter().map(|id| (id, None)))
            .chain(new.map(|(head, _)| (head.id(), head.head_key.as_ref())))
            .collect();
        store.set_heads(key, &changes).await?;
        // The claimer takes the rest, as soon as the dispatcher lets it.
        if started.len() < due().count() && (own.is_empty() || started.len() < own.len()) {
            term.dispatch.pending_due.ring();
        }
        if started.len() + changes.len() > 0 {
            self.pacer.found(1);
        }
        let longest = if whole { poll } else { poll.min(WHOLE_SCAN_INTERVAL) };
        Ok((plan.reach > 0).then(|| self.pacer.wait(longest)))
    }

    /// Also says whether the plan covers the whole look-ahead.
    async fn scan(&mut self, ordering: &Ordering) -> Result<(Plan, bool)> {
        let most = if *ordering == Ordering::Total {
            SHORTEST_SCAN
        } else {
            2 * LOOK_AHEAD + self.waiting_heads
        };
        let limit = if Instant::now() < self.front.1 { self.front.0.min(most) } else { most };
        let open =
            self.term.context.store.find_earliest_open(&self.term.context.key, limit).await?;
        let whole = limit == most || open.len() < limit;
        if whole {
            let ids: HashSet<_> = open.iter().map(OpenDelivery::id).collect();
            self.keys.1.retain(|id, _| ids.contains(id));
            self.front.1 = Instant::now() + WHOLE_SCAN_INTERVAL;
        }
        self.learn_keys(ordering, &open).await?;
        let plan = plan(open, |id| self.keys.1.get(id).cloned().unwrap_or_else(HeadKey::total));
        self.front.0 = 2 * plan.reach + SHORTEST_SCAN;
        let now = self.term.context.store.now();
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
        let mut loaded = self.term.context.store.load_ordering_keys(&unknown, path).await?;
        for id in unknown {
            known.insert(id.clone(), loaded.remove(id).unwrap_or_else(|| HeadKey::alone(id)));
        }
        Ok(())
    }
}
