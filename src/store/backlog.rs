//! What a subscription still owes, counted from MongoDB alone, so it is right with no worker.

use bson::{DateTime, doc};

use super::{
    DeliveryStatus::{self, DeadLetter, Pending, Processing},
    Result, Store, Subscription,
    indexes::{DELIVERIES_BY_STATUS, EVENTS_BY_POSITION},
    query::{by_key, collect, count_in, merged},
};
use crate::model::{Position, SubscriptionKey};

/// A limit for [`Store::backlog`] that costs MongoDB some tens of milliseconds.
pub const BACKLOG_COUNT_LIMIT: u64 = 100_000;

/// Every figure counts events, not documents.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Backlog {
    /// Published, with no delivery yet.
    pub undiscovered: u64,
    pub pending: u64,
    pub in_flight: u64,
    /// Those of `pending` that have failed before.
    pub retrying: u64,
    pub dead_letters: u64,
    pub oldest_event_time: Option<DateTime>,
    /// When the oldest owed event reaches its TTL.
    pub oldest_event_expiry: Option<DateTime>,
    /// A count stopped at the limit, so the truth is higher.
    pub approximate: bool,
}

impl Backlog {
    pub fn total(&self) -> u64 {
        self.undiscovered + self.pending + self.in_flight
    }
}

#[derive(Default)]
pub(super) struct Tally {
    pub documents: u64,
    pub events: u64,
    failed_before: u64,
}

impl Store {
    /// Each count reads at most `limit` documents.
    pub async fn backlog(&self, subscription: &Subscription, limit: u64) -> Result<Backlog> {
        let Subscription { key, cursor, .. } = subscription;
        let after_cursor = self.count_after(key, cursor, limit).await?;
        let pending = self.tally(key, Pending, limit).await?;
        let in_flight = self.tally(key, Processing, limit).await?;
        let dead = self.tally(key, DeadLetter, limit).await?;

        let (mut oldest, mut undiscovered) = (Vec::new(), after_cursor);
        if after_cursor > 0 {
            oldest = self.read_page(&key.topic, cursor, None, 1, None).await?.events;
        }
        if (1..limit).contains(&after_cursor) {
            undiscovered = after_cursor.saturating_sub(self.count_ahead(key, cursor, limit).await?);
        }
        if undiscovered == 0 {
            oldest.clear();
        }
        let mut earliest_open = None;
        if pending.documents + in_flight.documents > 0
            && let Some((first, discovered_time)) = self.earliest_open_event(key).await?
        {
            oldest.extend(self.load_event_times(&[&first]).await?);
            earliest_open = discovered_time;
        }
        let expiry = oldest.iter().filter_map(|it| it.event.as_ref().ok()?.expires_at).min();
        let counts = [after_cursor, pending.documents, in_flight.documents, dead.documents];
        Ok(Backlog {
            undiscovered,
            pending: pending.events,
            in_flight: in_flight.events,
            retrying: pending.failed_before,
            dead_letters: dead.events,
            oldest_event_time: oldest.iter().map(|it| it.created_at).chain(earliest_open).min(),
            oldest_event_expiry: expiry,
            approximate: counts.iter().any(|count| *count >= limit),
        })
    }

    /// Two plain ranges of the position index, which MongoDB counts without reading keys.
    async fn count_after(
        &self,
        key: &SubscriptionKey,
        cursor: &Position,
        limit: u64,
    ) -> Result<u64> {
        let later = doc! {"topic": &key.topic, "sequence": {"$gt": cursor.sequence}};
        let tied = doc! {
            "topic": &key.topic, "sequence": cursor.sequence, "_id": {"$gt": &cursor.event_id},
        };
        let count = |filter| self.count(&self.events, filter, EVENTS_BY_POSITION, limit);
        Ok(count(later).await? + count(tied).await?)
    }

    /// Deliveries that the stored cursor has yet to pass, such as those behind a call that is still running.
    async fn count_ahead(
        &self,
        key: &SubscriptionKey,
        cursor: &Position,
        limit: u64,
    ) -> Result<u64> {
        let ahead = doc! {
            "status": {"$in": DeliveryStatus::ALL.as_slice()},
            "eventSequence": {"$gt": cursor.sequence},
        };
        self.count(&self.deliveries, merged(by_key(key), ahead), DELIVERIES_BY_STATUS, limit).await
    }

    pub(super) async fn tally(
        &self,
        key: &SubscriptionKey,
        status: DeliveryStatus,
        limit: u64,
    ) -> Result<Tally> {
        let events = doc! {"$cond": [{"$isArray": "$eventIds"}, {"$size": "$eventIds"}, 1]};
        let pipeline = [
            doc! {"$match": merged(by_key(key), doc! {"status": status})},
            doc! {"$limit": i64::try_from(limit).unwrap_or(i64::MAX)},
            doc! {"$group": {
                "_id": null,
                "documents": {"$sum": 1},
                "events": {"$sum": &events},
                "failedBefore": {"$sum": {"$cond": [{"$gt": ["$attempt", 0]}, &events, 0]}},
            }},
        ];
        let cursor = self.deliveries.aggregate(pipeline).hint(DELIVERIES_BY_STATUS.hint()).await?;
        let tally = collect(cursor, |sums| {
            Some(Tally {
                documents: count_in(sums, "documents"),
                events: count_in(sums, "events"),
                failed_before: count_in(sums, "failedBefore"),
            })
        });
        Ok(tally.await?.pop().unwrap_or_default())
    }

    /// The first event of the earliest open delivery, and the time that the delivery records.
    async fn earliest_open_event(
        &self,
        key: &SubscriptionKey,
    ) -> Result<Option<(crate::model::EventId, Option<DateTime>)>> {
        let find = self
            .deliveries
            .find(merged(by_key(key), doc! {"status": {"$in": [Pending, Processing]}}))
            .hint(DELIVERIES_BY_STATUS.hint())
            .sort(doc! {"eventSequence": 1})
            .projection(doc! {"eventId": 1, "eventCreatedAt": 1, "eventIds": {"$slice": 1}})
            .limit(1);
        let earliest = collect(find.await?, |delivery| {
            let first = delivery.get_array("eventIds").and_then(|ids| ids.get_str(0));
            let id = first.or_else(|_| delivery.get_str("eventId")).ok()?;
            Some((id.into(), delivery.get_datetime("eventCreatedAt").ok()))
        });
        Ok(earliest.await?.pop())
    }
}
