//! Polls for pending deliveries: those that the leader had no room for, retries, and probes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Dispatch, EventSize, Offer, Source, claim_pending};
use crate::{
    consumer::{
        context::{Context, ERROR_PAUSE},
        pacer::{Pacer, SHORTEST_SHARED_POLL, leaders_poll, pause},
        policy::canary,
    },
    model::{Among, LOOK_AHEAD, OpenDelivery, Selection},
    store::{Deliveries, Result},
};

/// After a collision, workers choose among up to this many times more candidates.
const WIDEST_SPREAD: usize = 8;

struct Claimer {
    dispatch: Arc<Dispatch>,
    leading: watch::Receiver<bool>,
    stopping: CancellationToken,
    pacer: Pacer,
    event_size: EventSize,
    spread: usize,
}

pub async fn run(
    dispatch: Arc<Dispatch>,
    leading: watch::Receiver<bool>,
    stopping: CancellationToken,
) {
    let (pacer, event_size) = (Pacer::new(), EventSize::default());
    let mut claimer = Claimer {
        dispatch: dispatch.clone(),
        leading,
        stopping: stopping.clone(),
        pacer,
        event_size,
        spread: 1,
    };
    let mut next = Next::After(Duration::ZERO);
    loop {
        let offer = async {
            dispatch.pending_due.wait_or(claimer.wait(next)).await;
            dispatch.next_offer(Source::Pending).await
        };
        let Some(offer) = stopping.run_until_cancelled(offer).await else { return };
        let round = claimer.round(&offer).await;
        let left_waiting = round.as_ref().is_ok_and(|round| round.left_waiting);
        dispatch.with(|dispatcher, _| dispatcher.pending_looked_at(left_waiting));
        next = match round {
            Ok(Round { more: false, left_waiting: false }) => claimer.next_poll(&offer),
            Ok(_) => Next::After(Duration::ZERO),
            Err(error) => {
                dispatch.context.log_failure("claiming", &error);
                Next::After(ERROR_PAUSE)
            }
        };
    }
}

/// When to look for pending deliveries again.
#[derive(Clone, Copy)]
enum Next {
    After(Duration),
    /// When a shared poll has found that one is due.
    WhenDue,
}

#[derive(Default)]
struct Round {
    /// More deliveries are probably due.
    more: bool,
    /// Some found no free call, and may not be prefetched.
    left_waiting: bool,
}

impl Claimer {
    fn poll_interval(&self) -> Duration {
        let options = &self.dispatch.context.options;
        let poll = options.tuning.poll_interval;
        match *self.leading.borrow() {
            _ if options.canary => self.pacer.wait(poll.min(canary::POLL_INTERVAL)),
            true => leaders_poll(poll),
            false => self.pacer.wait(poll),
        }
    }

    fn next_poll(&self, offer: &Offer) -> Next {
        let wait = self.poll_interval();
        match offer.better_at {
            Some(at) => Next::After(wait.min(at.saturating_duration_since(Instant::now()))),
            // While probing, it is also news that nothing is open any more.
            None if offer.is_probe || wait < SHORTEST_SHARED_POLL => Next::After(wait),
            None => Next::WhenDue,
        }
    }

    async fn wait(&self, next: Next) {
        let Context { store, key, options, .. } = &*self.dispatch.context;
        let due_in = if options.canary { canary::RESERVED_FOR } else { Duration::ZERO };
        match next {
            Next::After(time) => pause(time).await,
            Next::WhenDue => {
                let due = Deliveries::PendingAndDueIn(due_in);
                store.until_deliveries(key, due, || self.poll_interval()).await;
            }
        }
    }

    async fn round(&mut self, offer: &Offer) -> Result<Round> {
        let dispatch = self.dispatch.clone();
        let context = &dispatch.context;
        let per_delivery = context.subscription().settings.batch_size.unwrap_or(1) as usize;
        let wanted =
            offer.total.min(self.event_size.events_per_read(&dispatch) / per_delivery).max(1);
        let Some((selection, mut candidates)) = self.find(offer, wanted).await? else {
            if offer.is_probe && context.store.find_earliest_open(&context.key, 1).await?.is_empty()
            {
                dispatch.with(|dispatcher, now| dispatcher.nothing_is_open(now));
            }
            return Ok(Round::default());
        };
        let permit = self.stopping.run_until_cancelled(context.options.pool.call_permit()).await;
        let found = candidates.len();
        let left_waiting = dispatch.with(|dispatcher, _| dispatcher.choose(&mut candidates));
        let size = &mut self.event_size;
        let claimed =
            claim_pending(&dispatch, (offer, selection), &candidates, size, permit.flatten())
                .await?;
        self.pacer.found(claimed.ids.len());
        self.spread = match claimed.contended {
            true => (self.spread * 2).min(WIDEST_SPREAD),
            false => self.spread.div_ceil(2),
        };
        Ok(Round { more: claimed.ids.len() < found || found >= wanted, left_waiting })
    }

    /// The first of the offer's selections that finds any deliveries, with those deliveries.
    async fn find(
        &self,
        offer: &Offer,
        wanted: usize,
    ) -> Result<Option<(Selection, Vec<OpenDelivery>)>> {
        let context = &self.dispatch.context;
        for &selection in &offer.selections {
            // Heads come in no useful order, so all are read and sorted here.
            let limit = if selection.heads { LOOK_AHEAD } else { wanted * self.spread };
            let mut found = context.store.find_claimable(&context.key, selection, limit).await?;
            if selection.heads {
                found
                    .sort_by_key(|delivery| (delivery.next_attempt_at, delivery.position.sequence));
                if selection.among == Among::NewestUntried {
                    found.reverse();
                }
                found.truncate(wanted * self.spread);
            }
            if found.len() > wanted && !offer.is_probe {
                let window = fastrand::usize(..found.len().div_ceil(wanted));
                found.rotate_left(window * wanted);
            }
            if !found.is_empty() {
                return Ok(Some((selection, found)));
            }
        }
        Ok(None)
    }
}
