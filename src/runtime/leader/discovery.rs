//! Walks the topic, gives each event a delivery, and stores how far it has come.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    Term,
    look_ahead::LookAhead,
    materialize::{Materializer, Order},
    prepare,
    unsettled::{Digest, Unsettled},
};
use crate::{
    model::{MAX_BATCH_SIZE, Position},
    runtime::{claim::EventSize, pacer::Pacer, shared::ERROR_PAUSE},
    store::{Result, Subscription},
};

/// After a crash the next leader reads this much again, and finds the deliveries there.
const SAVE_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Discovery {
    pub term: Arc<Term>,
    pub unsettled: Unsettled,
    pub look_ahead: LookAhead,
    pub materializer: Materializer,
    /// See [`Self::safe_end`].
    pub swept_through: Position,
    pub rest_until: Instant,
    pacer: Pacer,
    event_size: EventSize,
    next_page: Next,
    /// The cursor and the mark as stored, and since when.
    saved: (Position, Position, Instant),
    /// A write failed, and may have moved the stored cursor all the same.
    unsure: bool,
}

#[derive(Clone, Copy)]
enum Next {
    At(Instant),
    /// Or as soon as this worker has room.
    RoomOr(Instant),
}

pub(super) async fn run(term: Arc<Term>) {
    let Some(subscription) = prepare::run(&term).await else { return };
    let mut discovery = Discovery::new(term.clone(), subscription);
    let mut page_is_due = true;
    loop {
        if let Err(error) = discovery.step(page_is_due).await {
            term.shared.log_failure("discovery", &error);
            discovery.unsure = true;
            discovery.set_feeding(false);
            term.wait(sleep(ERROR_PAUSE)).await;
        }
        if !term.wait(async { page_is_due = discovery.wait().await }).await {
            break;
        }
    }
    if let Err(error) = discovery.save().await {
        tracing::warn!(subscription = %term.shared.key, %error, "the last cursor was not stored");
    }
}

/// A change stream is only a hint: polling goes on beside it, at its slowest.
pub(super) async fn watch(term: Arc<Term>) {
    let shared = &term.shared;
    let ring = |inserted| {
        shared.flags.streaming.set(true);
        if inserted {
            shared.discovery.notify_one();
        }
        !term.ended.is_cancelled()
    };
    loop {
        if let Err(error) = shared.store.watch_topic(&shared.key.topic, ring).await {
            tracing::warn!(subscription = %shared.key, %error, "no change stream; polling alone");
        }
        if shared.flags.streaming.set(false) {
            shared.discovery.notify_one();
        }
        if !term.wait(sleep(Duration::from_secs(10))).await {
            return;
        }
    }
}

impl Discovery {
    fn new(term: Arc<Term>, subscription: Subscription) -> Self {
        let restored_through = subscription.restored_through();
        let Subscription { cursor, settled, .. } = subscription;
        let now = Instant::now();
        let mut unsettled = Unsettled::new(settled.clone(), term.shared.tuning().settle_lag);
        unsettled.stay_behind_clock_until(restored_through, now);
        unsettled.advance(cursor.clone(), None, now);
        Self {
            unsettled,
            look_ahead: LookAhead::new(),
            materializer: Materializer::new(term.clone()),
            swept_through: Position::start(),
            rest_until: now,
            pacer: Pacer::new(),
            event_size: EventSize::new(),
            next_page: Next::At(now),
            saved: (cursor, settled, now),
            unsure: false,
            term,
        }
    }

    async fn step(&mut self, page_is_due: bool) -> Result<()> {
        if self.unsure {
            self.catch_up().await?;
        }
        if page_is_due {
            self.next_page = self.page().await?;
        }
        self.unsettled.follow_clock(self.term.shared.store.now(), Instant::now());
        if let Some(range) = self.unsettled.due(Instant::now())
            && !self.sweep(range).await?
        {
            self.term.wait(sleep(ERROR_PAUSE)).await;
        }
        if self.next_save().is_some_and(|at| at <= Instant::now()) {
            self.save().await?;
        }
        Ok(())
    }

    /// True if it is time for a page, false if only for a sweep or a save.
    async fn wait(&self) -> bool {
        let shared = &self.term.shared;
        let (Next::At(poll) | Next::RoomOr(poll)) = self.next_page;
        let chore = [self.unsettled.next_sweep(), self.next_save()].into_iter().flatten().min();
        let page = async {
            tokio::select! {
                biased;
                () = until(poll) => {}
                () = shared.discovery.notified() => {}
                () = shared.slots.ample_room(), if matches!(self.next_page, Next::RoomOr(_)) => {}
            }
        };
        tokio::select! {
            biased;
            () = page => true,
            () = until(chore.unwrap_or(poll)) => false,
        }
    }

    async fn page(&mut self) -> Result<Next> {
        let shared = self.term.shared.clone();
        let subscription = shared.subscription();
        let (settings, ordered) =
            (&subscription.settings, subscription.settings.ordering().is_some());
        let room = shared.slots.room();
        let may_feed = shared.may_claim() && !ordered && shared.breaker.lock().outage().is_none();
        // Only a fast worker may overtake what is already pending.
        let fast = may_feed && room.fast && settings.retry.max_retries > 0;
        let for_others = self.look_ahead.room(&shared, settings, fast).await?;
        let feed = may_feed && !room.draining && (fast || self.look_ahead.is_empty());
        let room = shared.slots.room();
        let own = if feed && room.ample { room.total } else { 0 };
        if own + for_others == 0 {
            self.set_feeding(fast);
            let next = self.next_poll();
            return Ok(if feed { Next::RoomOr(next) } else { Next::At(next) });
        }

        let through = match ordered {
            true if Instant::now() < self.rest_until
                && self.swept_through <= *self.unsettled.cursor() =>
            {
                return Ok(Next::At(self.rest_until));
            }
            true => match self.safe_end().await? {
                None => return Ok(Next::At(self.next_poll())),
                end => end,
            },
            false => None,
        };
        // A batch is always read with its data, which bounds its size in bytes.
        let batch = settings.batch_size.unwrap_or(1) as usize;
        let with_data = own > 0 || batch > 1;
        let most =
            if with_data { self.event_size.events_per_read() } else { MAX_BATCH_SIZE as usize };
        let limit = ((own + for_others) * batch).min(most - most % batch.min(most));
        let (topic, after) = (&shared.key.topic, self.unsettled.cursor());
        let page = shared.store.read_page(topic, after, through.as_ref(), limit, with_data).await?;
        let (read, count) = (Instant::now(), page.events.len());
        if with_data {
            self.event_size.observe(&page.events);
        }
        let more = count == limit || !page.complete;
        self.set_feeding(fast && more);
        if !more && let Some(through) = through.filter(|_| count == 0) {
            self.unsettled.advance(through, Some(Digest::default()), read); // it has expired since
        }
        if let Some(last) = page.events.last().map(|event| event.position.clone()) {
            let digest = Digest::of(page.events.iter().map(|event| &event.position));
            let order = Order {
                subscription,
                events: page.events,
                feed: own > 0,
                late: false,
                cursor: &last,
            };
            let Some(written) = self.materializer.write(order).await? else {
                return Ok(Next::At(read + ERROR_PAUSE));
            };
            self.look_ahead.added(written.pending);
            // With no digest, the sweep looks at each delivery.
            self.unsettled.advance(last, (!written.collided).then_some(digest), read);
            self.pacer.found(count);
        }
        Ok(Next::At(match more {
            true => read,
            false if shared.flags.streaming.get() && !ordered => {
                read + shared.tuning().poll_interval
            }
            false => self.next_poll(),
        }))
    }

    fn next_poll(&self) -> Instant {
        let shared = &self.term.shared;
        Instant::now() + self.pacer.wait(shared.tuning().poll_interval)
    }

    fn set_feeding(&self, feeding: bool) {
        let shared = &self.term.shared;
        if shared.flags.discovery_feeds.set(feeding) && !feeding {
            shared.claimer.ring();
        }
    }

    fn is_saved(&self) -> bool {
        (&self.saved.0, &self.saved.1) == (self.unsettled.cursor(), self.unsettled.settled())
    }

    fn next_save(&self) -> Option<Instant> {
        (!self.is_saved()).then(|| self.saved.2 + SAVE_INTERVAL)
    }

    async fn save(&mut self) -> Result<()> {
        if self.is_saved() {
            return Ok(());
        }
        let Term { shared, token, .. } = &*self.term;
        let (cursor, settled) = (self.unsettled.cursor(), self.unsettled.settled());
        if shared.store.save_progress(&shared.key, token, cursor, settled).await? {
            self.saved = (cursor.clone(), settled.clone(), Instant::now());
        } else {
            self.saved.2 = Instant::now();
            self.catch_up().await?;
        }
        Ok(())
    }

    /// Adopts a stored cursor that is ahead, or ends the term if the lease has gone.
    async fn catch_up(&mut self) -> Result<()> {
        let Term { shared, token, ended, .. } = &*self.term;
        match shared.store.subscription(&shared.key).await? {
            Some(stored) if stored.lease.token.as_ref() == Some(token) => {
                self.unsettled.advance(stored.cursor, None, Instant::now());
            }
            _ => ended.cancel(),
        }
        self.unsure = false;
        Ok(())
    }
}

/// A timer rounds up to its next tick, which a time that has come need not wait for.
async fn until(time: Instant) {
    if time > Instant::now() {
        tokio::time::sleep_until(time).await;
    }
}
