//! Events with no `sequence`, which early versions of Node Pulse published. A second cursor tracks
//! them in (`createdAt`, `_id`) order, and their deliveries have no `eventSequence`.

use bson::{DateTime, Document, doc};

use super::{
    DeliveryStatus, Lock, Result, Store, Subscription,
    deliveries::{by_events, event_id_of},
    indexes::{DELIVERIES_BY_EVENT, DELIVERIES_BY_STATUS, EVENTS_BY_POSITION},
    lease::held_by,
    query::{Keys, by_key, collect, merged},
};
use crate::model::{EventId, LockToken, NewDelivery, OffsetReset, Position, SubscriptionKey};

/// Node Pulse up to 4.5.14 makes it. Without it each page sorts all of a topic's such events.
pub(super) const LEGACY_EVENTS: Keys = Keys(&["topic", "sequence", "createdAt", "_id"]);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LegacyPosition {
    pub created_at: DateTime,
    pub event_id: EventId,
}

impl LegacyPosition {
    pub(super) fn before(created_at: DateTime) -> Self {
        Self { created_at, event_id: "".into() }
    }

    pub(super) fn fields(&self) -> Document {
        doc! {"cursorCreatedAt": self.created_at, "cursorEventId": &self.event_id}
    }

    fn events_after(&self, topic: &str) -> Document {
        doc! {
            "topic": topic, "sequence": null, "createdAt": {"$gte": self.created_at},
            "$or": [{"createdAt": {"$gt": self.created_at}}, {"_id": {"$gt": &self.event_id}}],
        }
    }
}

impl Subscription {
    /// Node 4.5.15 and later store none, so one that they started at `latest` starts when made.
    pub(crate) fn legacy_cursor(&self) -> LegacyPosition {
        let time = |name| self.document.get_datetime(name).ok();
        let latest = self.settings.offset_reset == OffsetReset::Latest;
        let start = time("createdAt").filter(|_| latest).unwrap_or(DateTime::from_millis(0));
        LegacyPosition {
            created_at: time("cursorCreatedAt").unwrap_or(start),
            event_id: self.document.get_str("cursorEventId").unwrap_or_default().into(),
        }
    }
}

impl Store {
    /// How many of a topic's events have no sequence, up to `limit`. Uses the position index.
    pub(crate) async fn count_legacy_events(&self, topic: &str, limit: u64) -> Result<u64> {
        self.count(&self.events, doc! {"topic": topic, "sequence": null}, EVENTS_BY_POSITION, limit)
            .await
    }

    /// How many of them lie between the cursor and a time ahead of it, or behind it.
    pub(crate) async fn count_legacy_passed_by(
        &self,
        subscription: &Subscription,
        time: DateTime,
        forward: bool,
    ) -> Result<u64> {
        let (topic, cursor) = (&subscription.key.topic, subscription.legacy_cursor());
        let target = LegacyPosition::before(time);
        let (from, to) = if forward { (cursor, target) } else { (target, cursor) };
        let filter = doc! {"$and": [from.events_after(topic), {"$nor": [to.events_after(topic)]}]};
        self.count(&self.events, filter, EVENTS_BY_POSITION, u64::MAX).await
    }

    pub(crate) async fn has_legacy_index(&self) -> Result<bool> {
        let usable = |index: &Document| {
            let keys = index.get_document("key").is_ok_and(|keys| keys.keys().eq(LEGACY_EVENTS.0));
            keys && !index.get_bool("hidden").unwrap_or(false)
        };
        Ok(self.list_indexes(&self.events).await?.iter().any(usable))
    }

    /// Uses Node's index for them if `indexed`, and else the position index.
    pub(crate) async fn read_legacy_page(
        &self,
        topic: &str,
        after: &LegacyPosition,
        limit: usize,
        indexed: bool,
    ) -> Result<Vec<LegacyPosition>> {
        let find = self
            .events
            .find(after.events_after(topic))
            .hint(if indexed { LEGACY_EVENTS } else { EVENTS_BY_POSITION }.hint())
            .sort(doc! {"createdAt": 1, "_id": 1})
            .projection(doc! {"createdAt": 1})
            .limit(limit as i64);
        collect(find.await?, |event| {
            let created_at = event.get_datetime("createdAt").ok()?;
            Some(LegacyPosition { created_at, event_id: event.get_str("_id").ok()?.into() })
        })
        .await
    }

    /// Up to `limit`. Uses the status index.
    pub(crate) async fn count_pending_legacy(
        &self,
        key: &SubscriptionKey,
        limit: u64,
    ) -> Result<u64> {
        let pending =
            merged(by_key(key), doc! {"status": DeliveryStatus::Pending, "eventSequence": null});
        self.count(&self.deliveries, pending, DELIVERIES_BY_STATUS, limit).await
    }

    /// One for each event that has none, never a batch: a batch is filed by its sequence.
    pub(crate) async fn insert_legacy_deliveries(
        &self,
        key: &SubscriptionKey,
        events: &[LegacyPosition],
        lock: &Lock,
    ) -> Result<()> {
        let deliveries = events.iter().map(|LegacyPosition { created_at, event_id }| {
            let position = Position { event_id: event_id.clone(), ..Position::start() };
            NewDelivery::single(position, *created_at, lock.at)
        });
        self.insert_deliveries(key, &deliveries.collect::<Vec<_>>(), lock, None).await.map(drop)
    }

    /// False if the lease has gone to another.
    pub(crate) async fn save_legacy_cursor(
        &self,
        key: &SubscriptionKey,
        token: &LockToken,
        cursor: &LegacyPosition,
    ) -> Result<bool> {
        let update = doc! {"$set": cursor.fields()};
        Ok(self.update_subscription(key, held_by(token), update).await?.is_some())
    }

    /// Deletes one batch of the successes that `cursor` has passed; true if the batch was full.
    /// Uses the status index, then the unique one.
    pub(crate) async fn delete_legacy_successes(
        &self,
        key: &SubscriptionKey,
        cursor: &LegacyPosition,
        require_expiry: bool,
    ) -> Result<bool> {
        const BATCH: usize = 1000;
        let mut passed = doc! {
            "status": DeliveryStatus::Success, "eventSequence": null,
            "$or": [
                {"eventCreatedAt": {"$lt": cursor.created_at}},
                {"eventCreatedAt": cursor.created_at, "eventId": {"$lte": &cursor.event_id}},
            ],
        };
        if require_expiry {
            passed.insert("expiresAt", doc! {"$exists": true});
        }
        let find = self.deliveries.find(merged(by_key(key), passed.clone()));
        let find = find.hint(DELIVERIES_BY_STATUS.hint()).projection(doc! {"eventId": 1});
        let ids = collect(find.limit(BATCH as i64).await?, event_id_of).await?;
        if !ids.is_empty() {
            let filter = merged(by_events(key, &ids), passed);
            self.deliveries.delete_many(filter, DELIVERIES_BY_EVENT).await?;
        }
        Ok(ids.len() == BATCH)
    }
}
