//! Forms deliveries from events: one for each, or batches. It reserves some for a canary.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::Term;
use crate::{
    consumer::{dispatch::NewWork, policy::canary},
    model::Shape,
    store::{READ_BUDGET_BYTES, Result, StoredEvent, Subscription},
};

/// While a canary is named, the leader asks this often whether it runs.
const CANARY_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Materializer {
    term: Arc<Term>,
    reservations: canary::Reservations,
    /// Whether the canary was running, and when that was asked.
    canary_runs: Option<(bool, Instant)>,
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
        Self { term, reservations: Default::default(), canary_runs: None }
    }

    /// The events are in order.
    pub async fn deliveries(
        &mut self,
        subscription: &Subscription,
        events: &[StoredEvent],
    ) -> Result<Vec<NewWork>> {
        let has_canary = self.has_canary(subscription).await?;
        let Term { context, dispatch, .. } = &*self.term;
        let batch_size =
            subscription.settings.batch_size.filter(|_| context.store.supports_transactions());
        let (due, mut work) = (context.store.now(), Vec::new());
        for events in batches(events, batch_size.unwrap_or(1) as usize) {
            let mut delivery = events[0].delivery(due);
            events[1..].iter().for_each(|event| delivery.append(event.delivery(due)));
            if batch_size.is_some() {
                delivery.shape = Shape::Batch;
            }
            let is_reserved =
                has_canary && self.reservations.consider(&mut delivery.at, Instant::now());
            if is_reserved {
                dispatch.pending_due.ring_in(canary::RESERVED_FOR + canary::POLL_INTERVAL);
            }
            work.push(NewWork { delivery, is_reserved });
        }
        Ok(work)
    }

    /// The revision may still be named after its canary has gone, and nothing is reserved then.
    pub async fn has_canary(&mut self, subscription: &Subscription) -> Result<bool> {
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
