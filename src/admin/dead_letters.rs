//! Replaying or dropping the events that were given up on.

use serde::Serialize;

use super::DeadLetterFilter;
use crate::{
    Result,
    model::{EventId, Invalid},
    store::{Store, Subscription},
};

/// A report names this many expired events, and counts the rest.
const MOST_NAMED: usize = 1000;

/// Both figures count events.
#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Retried {
    pub retried: u64,
    /// Gone from the events collection before they were copied, so they cannot be delivered.
    pub expired: u64,
    pub expired_event_ids: Vec<EventId>,
}

/// One subscription's dead letters. A batch is retried or discarded whole.
pub struct DeadLetters<'a> {
    store: &'a Store,
    subscription: &'a Subscription,
}

impl<'a> DeadLetters<'a> {
    pub fn new(store: &'a Store, subscription: &'a Subscription) -> Self {
        Self { store, subscription }
    }

    /// For the ids of events or of deliveries, the ids that a filter takes. Fails on one that is
    /// no dead letter.
    pub async fn resolve(&self, ids: &[String]) -> Result<Vec<EventId>> {
        let (store, key) = (self.store, &self.subscription.key);
        let mut holders = Vec::new();
        for id in ids {
            let event_id = id.as_str().into();
            let position =
                store.event_or_copy(key, &event_id).await?.and_then(|(_, position)| position);
            let holder = match store.delivery_named(key, id).await? {
                None => store.delivery_holding(key, &event_id, position.as_ref()).await?,
                named => named,
            };
            let only = DeadLetterFilter { ids: Some(Vec::from_iter(holder)), ..Default::default() };
            let unknown = || Invalid::new("id", format!("{key} has no dead letter {id:?}"));
            holders
                .push(store.dead_letters(key, &only, 1).await?.pop().ok_or_else(unknown)?.event_id);
        }
        Ok(holders)
    }

    /// In events.
    pub async fn count(&self, filter: &DeadLetterFilter) -> Result<u64> {
        self.store.count_dead_letters(&self.subscription.key, filter).await
    }

    /// Queues them again with all their retries. One whose events are all gone stays a dead
    /// letter. `progress` is told how many more events are dealt with.
    pub async fn retry(
        &self,
        filter: &DeadLetterFilter,
        dry_run: bool,
        mut progress: impl FnMut(u64),
    ) -> Result<Retried> {
        let key = &self.subscription.key;
        let mut scan = self.store.scan_dead_letters(key, filter).await?;
        let mut report = Retried::default();
        loop {
            let round = scan.next_round().await?;
            let ids: Vec<_> = round.iter().flat_map(|letter| &letter.event_ids).collect();
            if ids.is_empty() {
                return Ok(report);
            }
            let stored = self.store.replayable(key, &ids).await?;
            if !dry_run {
                let alive =
                    round.iter().filter(|it| it.event_ids.iter().any(|id| stored.contains(id)));
                self.store.requeue_dead_letters(key, &alive.collect::<Vec<_>>()).await?;
            }
            let expired: Vec<_> = ids.iter().copied().filter(|id| !stored.contains(id)).collect();
            report.retried += (ids.len() - expired.len()) as u64;
            report.expired += expired.len() as u64;
            let room = MOST_NAMED - report.expired_event_ids.len();
            report.expired_event_ids.extend(expired.into_iter().take(room).cloned());
            progress(ids.len() as u64);
        }
    }

    /// Returns how many events were dropped for this group. The events themselves stay.
    pub async fn discard(
        &self,
        filter: &DeadLetterFilter,
        mut progress: impl FnMut(u64),
    ) -> Result<u64> {
        let mut scan = self.store.scan_dead_letters(&self.subscription.key, filter).await?;
        let mut discarded = 0;
        loop {
            let round = scan.next_round().await?;
            if round.is_empty() {
                return Ok(discarded);
            }
            self.store.discard_dead_letters(self.subscription, &round).await?;
            let events = round.iter().map(|letter| letter.event_ids.len() as u64).sum();
            discarded += events;
            progress(events);
        }
    }
}
