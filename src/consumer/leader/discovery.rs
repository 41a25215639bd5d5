//! Walks the topic. It has each event called directly, or gives it a pending delivery.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{
    Term,
    checkpoint::Checkpoints,
    direct::{Handover, OrderedCalls, Route},
    look_ahead::LookAhead,
    materialize::Materializer,
    prepare,
    unsettled::{Digest, Unsettled},
};
use crate::{
    consumer::{
        context::{Context, ERROR_PAUSE},
        dispatch::{Demand, EventSize, Offer, Source, Stock},
        pacer::{Pacer, SHORTEST_SHARED_POLL, leaders_poll},
    },
    model::{MAX_BATCH_SIZE, Position},
    store::{Result, StoredEvent, Subscription, WithData},
};

/// Under steady load this lets a page gather. A read costs MongoDB as much as a hundred events in it.
const SHORTEST_POLL: Duration = Duration::from_millis(8);
/// A majority of healthy members has stored a write by this time.
const COMMITTED_WITHIN: Duration = Duration::from_secs(1);

pub(super) struct Discovery {
    pub term: Arc<Term>,
    pub unsettled: Unsettled,
    pub materializer: Materializer,
    /// See [`Self::safe_end`].
    pub swept_through: Position,
    pub rest_until: Instant,
    pacer: Pacer,
    event_size: EventSize,
    last_page_was_full: bool,
    last_page: Instant,
    next_page: Next,
    document: watch::Receiver<Arc<Subscription>>,
    look_ahead: LookAhead,
    handover: Handover,
    ordered_calls: OrderedCalls,
    /// Pending deliveries are yet to be stored. Nothing more is read until they are, which bounds them.
    pub awaits_checkpoint: bool,
}

#[derive(Clone, Copy)]
enum Next {
    At(Instant),
    /// Or as soon as this source may claim.
    OfferOr(Source, Instant),
    /// All events have been read, and a shared poll says when there are more.
    WhenNew,
}

pub(super) async fn run(term: Arc<Term>) {
    let Some(subscription) = prepare::run(&term).await else { return };
    *term.checkpoints.lock().await = Checkpoints::new(&subscription);
    let mut discovery = Discovery::new(term.clone(), subscription);
    let mut page_is_due = true;
    loop {
        if let Err(error) = term.discovery_step.run(discovery.step(page_is_due)).await {
            term.context.log_failure("discovery", &error);
            term.dispatch.discovery_has_more(false);
            term.wait(sleep(ERROR_PAUSE)).await;
        }
        if !term.wait(async { page_is_due = discovery.wait().await }).await {
            break;
        }
    }
}

impl Discovery {
    fn new(term: Arc<Term>, subscription: Subscription) -> Self {
        let restored_through = subscription.restored_through();
        let handover = Handover::new(&term, &subscription);
        let Subscription { cursor, settled, .. } = subscription;
        let now = Instant::now();
        let mut unsettled = Unsettled::new(settled, term.context.tuning().settle_lag);
        unsettled.stay_behind_clock_until(restored_through, now);
        unsettled.advance_over_unknown(cursor, now);
        Self {
            unsettled,
            look_ahead: LookAhead::new(),
            materializer: Materializer::new(term.clone()),
            swept_through: Position::start(),
            rest_until: now,
            pacer: Pacer::new(),
            event_size: EventSize::default(),
            last_page_was_full: false,
            last_page: now,
            next_page: Next::At(now),
            document: term.context.document.clone(),
            handover,
            ordered_calls: OrderedCalls::default(),
            awaits_checkpoint: false,
            term,
        }
    }

    async fn step(&mut self, page_is_due: bool) -> Result<()> {
        if self.store_pending().await? && page_is_due {
            // After a failure the page is read again, whatever a shared poll says.
            (self.last_page, self.next_page) = (Instant::now(), Next::At(Instant::now()));
            self.next_page = self.page().await?;
        }
        if !self.store_pending().await? {
            return Ok(());
        }
        self.unsettled.follow_clock(self.term.context.store.now(), Instant::now());
        if let Some(range) = self.unsettled.due(Instant::now())
            && !self.sweep(range).await?
        {
            self.term.wait(sleep(ERROR_PAUSE)).await;
        }
        Ok(())
    }

    /// False if the lease is lost or in doubt.
    pub async fn store_pending(&mut self) -> Result<bool> {
        self.awaits_checkpoint = self.awaits_checkpoint && !self.term.checkpoint().await?;
        Ok(!self.awaits_checkpoint)
    }

    /// True if it is time for a page.
    async fn wait(&mut self) -> bool {
        let (term, next_page) = (self.term.clone(), self.next_page);
        let Context { store, key, .. } = &*term.context;
        let (cursor, pacer) = (self.unsettled.cursor(), &self.pacer);
        let poll = async {
            match next_page {
                Next::At(time) => until(time).await,
                Next::OfferOr(source, time) => tokio::select! {
                    biased;
                    () = until(time) => {}
                    _ = term.dispatch.next_offer(source) => {}
                },
                Next::WhenNew => {
                    store.until_events(&key.topic, cursor, || poll_interval(&term, pacer)).await;
                }
            }
        };
        let sweep = async {
            match self.unsettled.next_sweep() {
                Some(time) => until(time).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = poll => true,
            () = term.listener.new_events.notified() => true,
            // The poll begins anew, with the interval that now applies.
            () = term.listener.stream_changed.notified() => false,
            Ok(()) = self.document.changed() => true,
            () = sweep => {
                // The shared poll begins anew after each sweep, so frequent sweeps would starve it.
                matches!(next_page, Next::WhenNew) && self.last_page.elapsed() >= poll_interval(&term, pacer)
            }
        }
    }

    async fn route(&mut self, subscription: &Subscription, demand: Demand) -> Result<Route> {
        if self.handover.covers(&self.term, self.unsettled.cursor()).await? {
            return Ok(Route::Handover);
        }
        let Some(ordering) = subscription.settings.ordering() else { return Ok(Route::Direct) };
        // Each delivery that is reserved for a canary would end the direct calls.
        if demand.stock != Stock::Nobody || self.materializer.has_canary(subscription).await? {
            return Ok(Route::Pending);
        }
        self.ordered_calls.route(&self.term, &ordering).await
    }

    async fn page(&mut self) -> Result<Next> {
        let (context, dispatch) = (self.term.context.clone(), self.term.dispatch.clone());
        let subscription = context.subscription();
        let (settings, ordering) = (&subscription.settings, subscription.settings.ordering());
        let (ordered, mut demand) = (ordering.is_some(), dispatch.demand());
        let route = self.route(&subscription, demand).await?;
        match route {
            Route::Direct => {}
            Route::Pending | Route::Handover => demand.stock = Stock::AllReplicas,
            Route::Wait => return Ok(Next::At(self.next_poll())),
        }
        let for_others = self.look_ahead.room(&self.term, settings, demand).await?;
        let source = Source::NewEvents { overtaking: !ordered && !self.look_ahead.is_empty() };
        let is_direct = route == Route::Direct;
        let offer = if is_direct { dispatch.offer(source) } else { Offer::default() };
        let own = offer.total;
        if own + for_others == 0 {
            dispatch.discovery_has_more(is_direct);
            let poll = self.next_poll();
            return Ok(if is_direct { Next::OfferOr(source, poll) } else { Next::At(poll) });
        }

        let through = match ordered {
            true if Instant::now() < self.rest_until
                && self.swept_through <= *self.unsettled.cursor() =>
            {
                return Ok(Next::At(self.rest_until));
            }
            true => match self.safe_end().await? {
                None => return Ok(self.after_last_event()),
                end => end,
            },
            false => None,
        };
        // A batch is always read with its data, which bounds its size in bytes.
        let batch = settings.batch_size.unwrap_or(1) as usize;
        let with_data = own > 0 || batch > 1;
        let most = if with_data {
            self.event_size.events_per_read(&dispatch)
        } else {
            MAX_BATCH_SIZE as usize
        };
        let limit = ((own + for_others) * batch).min(most - most % batch.min(most));
        let (topic, after) = (&context.key.topic, self.unsettled.cursor());
        let room = match with_data {
            true => Some(self.event_size.reserve(&dispatch, limit, self.last_page_was_full).await),
            false => None,
        };
        let keys = ordering.as_ref().filter(|_| own > 0);
        let data = room.as_ref().map(|room| WithData { budget: room.budget, keys });
        let page = context.store.read_page(topic, after, through.as_ref(), limit, data).await?;
        let reserved = room.map(|room| room.reserved);
        let more = page.events.len() == limit || !page.complete;
        self.last_page_was_full = more;
        let (read, count) = (Instant::now(), page.events.len());
        if with_data {
            let was_known = self.event_size.is_known();
            self.event_size.observe(&page.events);
            if !was_known && count > 0 {
                // That read was of one event, only to learn how many fit in memory.
                return Ok(Next::At(read));
            }
        }
        dispatch.discovery_has_more(more && is_direct);
        // With no events, the one at `through` has expired since it was seen.
        if let Some(last) = page.events.last().map(|event| event.position.clone()).or(through) {
            let digest = Digest::of(page.events.iter().map(|event| &event.position));
            let events = match route {
                Route::Handover => self.without_delivery(page.events).await?,
                _ => page.events,
            };
            let work = self.materializer.deliveries(&subscription, &events).await?;
            drop(reserved);
            self.awaits_checkpoint =
                dispatch.add_page(&offer, ordering.as_ref(), (work, events), last.clone());
            let age = context.store.now().saturating_duration_since(last.time());
            self.unsettled.advance(last, digest, age, read);
            self.pacer.found(count);
            self.term.events_read.fetch_add(count, Relaxed);
        }
        Ok(match more {
            true => Next::At(read),
            // That page ended where the sweep did, which may be before the last event.
            false if ordered => Next::At(self.next_poll()),
            false => self.after_last_event(),
        })
    }

    fn after_last_event(&self) -> Next {
        match poll_interval(&self.term, &self.pacer) {
            wait if wait < SHORTEST_SHARED_POLL => Next::At(Instant::now() + wait),
            _ => Next::WhenNew,
        }
    }

    fn next_poll(&self) -> Instant {
        Instant::now() + paced_interval(&self.term, &self.pacer)
    }

    async fn without_delivery(&self, mut events: Vec<StoredEvent>) -> Result<Vec<StoredEvent>> {
        let (context, positions): (_, Vec<_>) =
            (&self.term.context, events.iter().map(|event| &event.position).collect());
        let missing = context.store.without_delivery(&context.key, &positions).await?;
        events.retain(|event| missing.contains(&event.position.event_id));
        Ok(events)
    }
}

fn paced_interval(term: &Term, pacer: &Pacer) -> Duration {
    let longest = term.context.tuning().poll_interval;
    pacer.wait(longest).max(SHORTEST_POLL.min(longest))
}

/// The wait for the next poll, once all events have been read.
fn poll_interval(term: &Term, pacer: &Pacer) -> Duration {
    let slowest = leaders_poll(term.context.tuning().poll_interval);
    match term.listener.stream_age() {
        // An event that was stored just before the stream opened has no notice, and may commit later.
        Some(age) if age < COMMITTED_WITHIN => (age * 3).max(SHORTEST_SHARED_POLL).min(slowest),
        Some(_) => slowest,
        None => paced_interval(term, pacer),
    }
}

/// A timer rounds up to its next tick, which a time that has come need not wait for.
async fn until(time: Instant) {
    if time > Instant::now() {
        tokio::time::sleep_until(time).await;
    }
}
