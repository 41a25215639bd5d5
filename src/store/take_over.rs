//! Records events as done that somebody else has dealt with, and whose deliveries may be gone.
//!
//! A sweep delivers every event above the settled mark that has no delivery. Node deletes a success
//! as soon as its cursor has passed it, so the events that are visible when we take over must be
//! given one. They are listed in finished deliveries that have the shape of a batch and the field
//! `presumedDone`. Those have no attempts, and cleanup removes them like any other success.

use std::time::Duration;

use bson::{Document, RawArrayBuf, RawDocumentBuf, doc, rawdoc};

use super::{
    DeliveryStatus, Result, Store, Subscription, lease::held_by, outcomes::EXPIRY_HELD,
    subscriptions::INHERITED,
};
use crate::model::{Position, SubscriptionKey, new_uuid};

/// With ids of the greatest length, a document that lists this many has 4 MB.
pub(super) const PAGE_EVENTS: usize = 4096;

/// Matches the deliveries that a consumer has really had.
pub(super) fn real_deliveries() -> Document {
    doc! {"presumedDone": {"$ne": true}}
}

impl Subscription {
    /// Matches the document while its lease has the token that was read.
    pub(super) fn same_leader(&self) -> Document {
        self.lease.token.as_ref().map_or_else(|| doc! {"discoveryLockToken": null}, held_by)
    }

    /// Every event up to here counts as done, whether or not it has a delivery.
    pub(crate) fn done_through(&self) -> &Position {
        let inherited = self.inherited.as_ref().map(|it| it.min(&self.cursor));
        inherited.map_or(&self.settled, |inherited| inherited.max(&self.settled))
    }
}

impl Store {
    /// For the holder of the lease, as soon as it has taken it: deals with a restore, and records
    /// what a Node leader left. `None` if the lease is lost, or `go_on` said to stop.
    pub(crate) async fn record_earlier_work(
        &self,
        leading: Subscription,
        lag: Duration,
        go_on: impl Fn() -> bool,
    ) -> Result<Option<Subscription>> {
        // After a restore new events lie behind Node's cursor, and must not be recorded as done.
        match self.record_restore(leading, lag, &go_on).await? {
            Some(leading) => self.record_take_over(leading, go_on).await,
            None => Ok(None),
        }
    }

    async fn record_take_over(
        &self,
        leading: Subscription,
        go_on: impl Fn() -> bool,
    ) -> Result<Option<Subscription>> {
        if leading.inherited.is_none() {
            return Ok(Some(leading));
        }
        let (key, through) = (&leading.key, leading.done_through());
        let mut after = leading.settled.clone();
        while after < *through {
            let mut page = self.read_positions(&key.topic, &after, through, PAGE_EVENTS).await?;
            if !go_on() || !self.record_as_done(&leading, &page).await? {
                return Ok(None);
            }
            after = page.pop().unwrap_or_else(|| through.clone());
        }
        let recorded = doc! {"$unset": INHERITED.ascending()};
        self.update_subscription(key, leading.same_leader(), recorded).await
    }

    /// The events are in order. False if the lease is lost: they may then have committed after the
    /// take-over, and are the next leader's to deliver.
    pub(super) async fn record_as_done(
        &self,
        leading: &Subscription,
        events: &[Position],
    ) -> Result<bool> {
        if events.is_empty() {
            return Ok(true);
        }
        let current = self.subscription(&leading.key).await?;
        if current.is_none_or(|current| current.lease.token != leading.lease.token) {
            return Ok(false);
        }
        // A seek goes to the start of a second, and so never into the middle of one of these.
        let seconds = events.chunk_by(|left, right| left.sequence.time == right.sequence.time);
        let documents = seconds.filter_map(|events| self.presumed_done(&leading.key, events));
        self.deliveries.insert_many(documents.collect(), false).await.map(|()| true)
    }

    fn presumed_done(&self, key: &SubscriptionKey, events: &[Position]) -> Option<RawDocumentBuf> {
        let (last, id, now) = (events.last()?, new_uuid(), self.now());
        let ids: RawArrayBuf = events.iter().map(|event| event.event_id.as_str()).collect();
        Some(rawdoc! {
            "_id": id.as_str(),
            // The last event may have a delivery of its own. This id differs from that one, and
            // sorts after it, so cleanup waits until the mark has passed every member.
            "eventId": format!("{}~{id}", last.event_id),
            "eventIds": ids,
            "consumerGroup": key.consumer_group.as_str(),
            "topic": key.topic.as_str(),
            "eventCreatedAt": last.time(),
            "eventSequence": last.sequence,
            "status": DeliveryStatus::Success.as_str(),
            "presumedDone": true,
            "attempt": 0,
            "finalAttempt": 0,
            "attempts": [],
            "createdAt": now,
            "updatedAt": now,
            "endedAt": now,
            "expiresAt": EXPIRY_HELD,
        })
    }
}
