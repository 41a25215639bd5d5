//! Turns events into deliveries.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Term;
use crate::{
    model::Position,
    runtime::claim::{Claim, by_id},
    store::{
        Fence, LeaderSession, NewDelivery, OpenDelivery, READ_BUDGET_BYTES, Result, StoredEvent,
        Subscription,
    },
};

/// For this long a reserved delivery is due for a canary alone.
pub(in crate::runtime) const CANARY_RESERVATION: Duration = Duration::from_secs(2);
/// Every other delivery is reserved, but no more often than this.
const RESERVATION_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Materializer {
    term: Arc<Term>,
    last_reserved: Instant,
    passed_one: bool,
    session: LeaderSession,
}

pub(super) struct Order<'a> {
    pub subscription: Arc<Subscription>,
    /// In order.
    pub events: Vec<StoredEvent>,
    /// The events have their data, and this worker takes those that it has a slot for.
    pub feed: bool,
    /// The events lie behind the cursor, and are known to have no delivery.
    pub late: bool,
    /// Where the cursor stands once they are written.
    pub cursor: &'a Position,
}

pub(super) struct Written {
    pub pending: usize,
    /// Some ids had a delivery already, which may have been an earlier event's.
    pub collided: bool,
}

/// Runs of at most `most` events, each ending where a read's budget of bytes would.
fn batches(mut events: &[StoredEvent], most: usize) -> impl Iterator<Item = &[StoredEvent]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fits = |event: &&StoredEvent| {
            bytes += event.size;
            bytes - event.size < READ_BUDGET_BYTES
        };
        let count = events.iter().take(most).take_while(fits).count();
        events.split_off(..count).filter(|batch| !batch.is_empty())
    })
}

impl Materializer {
    pub fn new(term: Arc<Term>) -> Self {
        Self { term, last_reserved: Instant::now(), passed_one: true, session: Default::default() }
    }

    /// `None` if the lease is in doubt.
    pub async fn write(&mut self, order: Order<'_>) -> Result<Option<Written>> {
        let Order { subscription, mut events, feed, late, cursor } = order;
        let term = self.term.clone();
        let (shared, settings) = (&term.shared, &subscription.settings);
        let (store, key) = (&shared.store, &shared.key);
        let batch_size = settings.batch_size.filter(|_| store.supports_transactions());
        // A stale leader's plain insert could repeat an event whose delivery has been cleaned up.
        // At-least-once allows that after a fault, and a transaction for each page costs more.
        let fenced = store.supports_transactions()
            && (late || batch_size.is_some() || settings.at_most_once());
        if fenced && !late {
            let positions: Vec<_> = events.iter().map(|event| &event.position).collect();
            let missing = store.without_delivery(key, &positions).await?;
            events.retain(|event| missing.contains(&event.position.event_id));
        }
        if events.is_empty() {
            return Ok(Some(Written { pending: 0, collided: false }));
        }

        let mut claim = Claim::new(shared, subscription.clone());
        let mut deliveries: Vec<_> = batches(&events, batch_size.unwrap_or(1) as usize)
            .filter_map(|events| NewDelivery::of(events, batch_size.is_some(), claim.lock.at))
            .collect();
        let mut events = by_id(if feed { events } else { Vec::new() });
        let on_trial = subscription.control.canary_revision.is_some() && !settings.at_most_once();
        let mut feed = feed;
        for NewDelivery { delivery, claimed, .. } in &mut deliveries {
            if !(on_trial && self.reserve_for_canary(delivery)) && feed {
                *claimed = claim.add(shared, delivery, &mut events, &mut None);
                feed = *claimed;
            }
        }
        drop(events);

        if !term.is_certain() {
            return Ok(None);
        }
        let written = if fenced {
            let fence = Fence { token: &term.token, cursor, session: &mut self.session };
            match store.insert_deliveries_fenced(key, &deliveries, &claim.lock, fence).await {
                Ok(false) => return Ok(None),
                written => written,
            }
        } else {
            store.insert_deliveries(key, &deliveries, &claim.lock).await
        };
        let collided = matches!(written, Ok(false));
        claim.start(shared, written).await?;
        let pending = deliveries.iter().filter(|delivery| !delivery.claimed).count();
        match settings.ordering() {
            _ if pending == 0 => {}
            Some(_) => shared.sequencer.ring(),
            None => shared.claimer.ring(),
        }
        Ok(Some(Written { pending, collided }))
    }

    fn reserve_for_canary(&mut self, delivery: &mut OpenDelivery) -> bool {
        let reserve = self.passed_one && self.last_reserved.elapsed() >= RESERVATION_INTERVAL;
        self.passed_one = !reserve;
        if reserve {
            self.last_reserved = Instant::now();
            let due = &mut delivery.next_attempt_at;
            *due = due.saturating_add_duration(CANARY_RESERVATION);
            self.term.shared.claimer.ring_in(CANARY_RESERVATION + RESERVATION_INTERVAL);
        }
        reserve
    }
}
