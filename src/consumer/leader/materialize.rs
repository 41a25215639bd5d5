//! Turns events into deliveries.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::Term;
use crate::{
    consumer::{
        dispatch::{Claim, HeldBytes, Offer, by_id},
        policy::canary,
    },
    model::Position,
    store::{
        Fence, LeaderSession, NewDelivery, READ_BUDGET_BYTES, Result, StoredEvent, Subscription,
    },
};

/// While a canary is named, the leader asks this often whether it runs.
const CANARY_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Materializer {
    term: Arc<Term>,
    reservations: canary::Reservations,
    /// Whether the canary was running, and when that was asked.
    canary_runs: Option<(bool, Instant)>,
    session: LeaderSession,
}

pub(super) enum Origin {
    /// The events lie after the cursor. If anything is offered they have their data, which is in
    /// the reserved memory, and this worker claims those that are admitted.
    Page { offer: Offer, reserved: Option<HeldBytes> },
    /// The events lie behind the cursor, and are known to have no delivery.
    Sweep,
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
        let (reservations, canary_runs, session) = Default::default();
        Self { term, reservations, canary_runs, session }
    }

    /// Gives the events, which are in order, their deliveries. `cursor` is where the cursor stands once
    /// they are written. Returns `None` if the lease is in doubt.
    pub async fn write(
        &mut self,
        subscription: &Subscription,
        mut events: Vec<StoredEvent>,
        origin: Origin,
        cursor: &Position,
    ) -> Result<Option<Written>> {
        let (late, offer, reserved) = match origin {
            Origin::Page { offer, reserved } => (false, offer, reserved),
            Origin::Sweep => (true, Offer::default(), None),
        };
        let term = self.term.clone();
        let (context, settings) = (&term.context, &subscription.settings);
        let (store, key) = (&context.store, &context.key);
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

        let has_canary = self.has_canary(subscription).await?;
        let mut claim = Claim::new(&term.dispatch);
        let mut deliveries: Vec<_> = batches(&events, batch_size.unwrap_or(1) as usize)
            .filter_map(|events| NewDelivery::of(events, batch_size.is_some(), claim.lock.at))
            .collect();
        let mut has_room = offer.total > 0;
        let mut events = by_id(if has_room { events } else { Vec::new() });
        for NewDelivery { delivery, claimed, .. } in &mut deliveries {
            if has_canary && self.reservations.consider(delivery, Instant::now()) {
                term.dispatch.pending_due.ring_in(canary::RESERVED_FOR + canary::POLL_INTERVAL);
            } else if has_room {
                has_room = claim.add(&offer, delivery, &mut events);
                *claimed = has_room;
            }
        }
        drop((events, reserved));

        if !term.is_certain() {
            return Ok(None);
        }
        let all_new = if fenced {
            let fence = Fence { token: &term.token, cursor, session: &mut self.session };
            if !store.insert_deliveries_fenced(key, &deliveries, &claim.lock, fence).await? {
                return Ok(None);
            }
            true
        } else {
            store.insert_deliveries(key, &deliveries, &claim.lock).await?
        };
        claim.confirm(all_new).await?;
        let pending = deliveries.iter().filter(|delivery| !delivery.claimed).count();
        match settings.ordering() {
            _ if pending == 0 => {}
            Some(_) => term.dispatch.heads_changed.ring(),
            None => term.dispatch.pending_due.ring(),
        }
        Ok(Some(Written { pending, collided: !all_new }))
    }

    /// The revision may still be named after its canary has gone, and nothing is reserved then.
    async fn has_canary(&mut self, subscription: &Subscription) -> Result<bool> {
        let Subscription { key, control, settings, .. } = subscription;
        if control.canary_revision.is_none() || !canary::may_take_deliveries(settings) {
            return Ok(false);
        }
        if let Some((runs, _)) =
            self.canary_runs.filter(|(_, at)| at.elapsed() < CANARY_CHECK_INTERVAL)
        {
            return Ok(runs);
        }
        let runs = control.canary_runs(&self.term.context.store.worker_reports(key).await?);
        Ok(self.canary_runs.insert((runs, Instant::now())).0)
    }
}
