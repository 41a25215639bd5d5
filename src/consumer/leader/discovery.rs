//! Walks the topic, gives each event a delivery, and stores how far it has come.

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
    look_ahead::LookAhead,
    materialize::{Materializer, Origin},
    prepare,
    unsettled::{Digest, Unsettled},
};
use crate::{
    consumer::{
        context::ERROR_PAUSE,
        dispatch::{EventSize, Source},
        pacer::Pacer,
    },
    model::{MAX_BATCH_SIZE, Position},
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
    last_page_was_full: bool,
    next_page: Next,
    document: watch::Receiver<Arc<Subscription>>,
    /// The cursor and the mark as stored, and since when.
    saved: (Position, Position, Instant),
    /// A write failed, and may have moved the stored cursor all the same.
    unsure: bool,
}

#[derive(Clone, Copy)]
enum Next {
    At(Instant),
    /// Or as soon as this source may claim.
    OfferOr(Source, Instant),
}

pub(super) async fn run(term: Arc<Term>) {
    let Some(subscription) = prepare::run(&term).await else { return };
    let mut discovery = Discovery::new(term.clone(), subscription);
    let mut page_is_due = true;
    loop {
        if let Err(error) = term.discovery_step.run(discovery.step(page_is_due)).await {
            term.context.log_failure("discovery", &error);
            discovery.unsure = true;
            term.dispatch.discovery_has_more(false);
            term.wait(sleep(ERROR_PAUSE)).await;
        }
        if !term.wait(async { page_is_due = discovery.wait().await }).await {
            break;
        }
    }
    if let Err(error) = discovery.save().await {
        tracing::warn!(subscription = %term.context.key, %error, "the last cursor was not stored");
    }
}

/// A change stream is only a hint: polling goes on beside it, at its slowest.
pub(super) async fn watch(term: Arc<Term>) {
    let context = &term.context;
    let ring = |inserted| {
        term.is_streaming.store(true, Relaxed);
        if inserted {
            term.new_events.notify_one();
        }
    };
    loop {
        let watch = context.store.watch_topic(&context.key.topic, ring);
        if let Some(Err(error)) = term.ended.run_until_cancelled(watch).await {
            tracing::warn!(subscription = %context.key, %error, "no change stream; polling alone");
        }
        if term.is_streaming.swap(false, Relaxed) {
            term.new_events.notify_one();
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
        let mut unsettled = Unsettled::new(settled.clone(), term.context.tuning().settle_lag);
        unsettled.stay_behind_clock_until(restored_through, now);
        unsettled.advance(cursor.clone(), None, now);
        Self {
            unsettled,
            look_ahead: LookAhead::new(),
            materializer: Materializer::new(term.clone()),
            swept_through: Position::start(),
            rest_until: now,
            pacer: Pacer::new(),
            event_size: EventSize::default(),
            last_page_was_full: false,
            next_page: Next::At(now),
            document: term.context.document.clone(),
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
        self.unsettled.follow_clock(self.term.context.store.now(), Instant::now());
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
    async fn wait(&mut self) -> bool {
        let (term, next_page) = (self.term.clone(), self.next_page);
        let (Next::At(poll) | Next::OfferOr(_, poll)) = next_page;
        let chore = [self.unsettled.next_sweep(), self.next_save()].into_iter().flatten().min();
        let offer = async {
            let Next::OfferOr(source, _) = next_page else { return None };
            Some(term.dispatch.next_offer(source).await)
        };
        let page = async {
            tokio::select! {
                biased;
                () = until(poll) => {}
                () = term.new_events.notified() => {}
                Ok(()) = self.document.changed() => {}
                Some(_) = offer => {}
            }
        };
        tokio::select! {
            biased;
            () = page => true,
            () = until(chore.unwrap_or(poll)) => false,
        }
    }

    async fn page(&mut self) -> Result<Next> {
        let (context, dispatch) = (self.term.context.clone(), self.term.dispatch.clone());
        let subscription = context.subscription();
        let (settings, ordered) =
            (&subscription.settings, subscription.settings.ordering().is_some());
        let demand = dispatch.demand();
        let for_others = self.look_ahead.room(&self.term, settings, demand).await?;
        let source = Source::NewEvents { overtaking: !self.look_ahead.is_empty() };
        let offer = dispatch.offer(source);
        let own = offer.total;
        if own + for_others == 0 {
            dispatch.discovery_has_more(true);
            return Ok(Next::OfferOr(source, self.next_poll()));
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
        let budget = room.as_ref().map(|room| room.budget);
        let page = context.store.read_page(topic, after, through.as_ref(), limit, budget).await?;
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
        dispatch.discovery_has_more(more);
        if !more && let Some(through) = through.filter(|_| count == 0) {
            self.unsettled.advance(through, Some(Digest::default()), read); // it has expired since
        }
        if let Some(last) = page.events.last().map(|event| event.position.clone()) {
            let digest = Digest::of(page.events.iter().map(|event| &event.position));
            let origin = Origin::Page { offer, reserved };
            let written = self.materializer.write(&subscription, page.events, origin, &last);
            let Some(written) = written.await? else {
                return Ok(Next::At(read + ERROR_PAUSE));
            };
            self.look_ahead.added(written.pending);
            // With no digest, the sweep looks at each delivery.
            self.unsettled.advance(last, (!written.collided).then_some(digest), read);
            self.pacer.found(count);
        }
        Ok(Next::At(match more {
            true => read,
            false if self.term.is_streaming.load(Relaxed) && !ordered => {
                read + context.tuning().poll_interval
            }
            false => self.next_poll(),
        }))
    }

    fn next_poll(&self) -> Instant {
        let context = &self.term.context;
        Instant::now() + self.pacer.wait(context.tuning().poll_interval)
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
        let Term { context, token, .. } = &*self.term;
        let (cursor, settled) = (self.unsettled.cursor(), self.unsettled.settled());
        if context.store.save_progress(&context.key, token, cursor, settled).await? {
            self.saved = (cursor.clone(), settled.clone(), Instant::now());
        } else {
            self.saved.2 = Instant::now();
            self.catch_up().await?;
        }
        Ok(())
    }

    /// Adopts a stored cursor that is ahead, or ends the term if the lease has gone.
    async fn catch_up(&mut self) -> Result<()> {
        let Term { context, token, ended, .. } = &*self.term;
        match context.store.subscription(&context.key).await? {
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
