//! Finding, retrying and discarding dead letters.

use bson::{Bson, DateTime, Document, RawDocument, doc};
use futures::future::try_join_all;
use serde::Serialize;

use super::{
    AttemptError, DeliveryStatus, Result, Store, Subscription,
    attempts::{as_rfc3339, events_held, expiry_of},
    collection::{Cursor, Find},
    deliveries::{DELIVERY_POSITION, by_events, event_id_of, event_ids_of, own_value},
    indexes::{BY_ID, DELIVERIES_BY_EVENT, DELIVERIES_BY_STATUS},
    link::LONG_CALL_DEADLINE,
    outcomes::EXPIRY_HELD,
    query::{Keys, by_key, collect, count_in, field, merged, statement, text},
};
use crate::model::{EventId, Position, SubscriptionKey, new_uuid};

/// Events in one round of a retry or a discard.
const ROUND_EVENTS: usize = 1000;

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeadLetter {
    pub delivery_id: String,
    #[serde(flatten)]
    pub key: SubscriptionKey,
    /// For a batch, its last event.
    pub event_id: EventId,
    pub event_ids: Vec<EventId>,
    pub attempts: u64,
    #[serde(serialize_with = "as_rfc3339")]
    pub ended_at: Option<DateTime>,
    #[serde(serialize_with = "as_rfc3339")]
    pub expires_at: Option<DateTime>,
    pub error: AttemptError,
}

impl DeadLetter {
    pub(super) fn decode(key: &SubscriptionKey, document: &RawDocument) -> Option<Self> {
        let event_id = event_id_of(document)?;
        Some(Self {
            delivery_id: text(field(document, "_id")?),
            key: key.clone(),
            event_ids: event_ids_of(document, &event_id),
            event_id,
            attempts: count_in(document, "finalAttempt"),
            ended_at: document.get_datetime("endedAt").ok(),
            expires_at: expiry_of(document),
            error: AttemptError::of(document).unwrap_or_default(),
        })
    }
}

/// Every filter that is set must match.
#[derive(Debug, Clone, Default)]
pub struct DeadLetterFilter {
    /// Each delivery's `eventId`.
    pub ids: Option<Vec<EventId>>,
    /// Inclusive, on when the last attempt ended.
    pub since: Option<DateTime>,
    pub until: Option<DateTime>,
    /// Text in the error's code, name or message. The case of ASCII letters does not matter.
    pub error: Option<String>,
}

impl DeadLetterFilter {
    fn query(&self, key: &SubscriptionKey) -> (Document, Keys) {
        let mut all = vec![merged(by_key(key), doc! {"status": DeliveryStatus::DeadLetter})];
        all.extend(self.ids.iter().map(|ids| by_events(key, ids)));
        all.extend(self.since.map(|since| doc! {"endedAt": {"$gte": since}}));
        all.extend(self.until.map(|until| doc! {"endedAt": {"$lte": until}}));
        if let Some(wanted) = &self.error {
            let part = |input| doc! {"$convert": {"input": input, "to": "string", "onError": "", "onNull": ""}};
            let whole = doc! {"$concat": [
                part("$error.code"), " ", part("$error.name"), ": ", part("$error.message"),
            ]};
            let wanted = doc! {"$literal": wanted.to_ascii_lowercase()};
            let found_at = doc! {"$indexOfBytes": [{"$toLower": whole}, wanted]};
            all.push(doc! {"$expr": {"$gte": [found_at, 0]}});
        }
        let index = if self.ids.is_some() { DELIVERIES_BY_EVENT } else { DELIVERIES_BY_STATUS };
        (doc! {"$and": all}, index)
    }
}

/// One pass along an index, so a retry that fails again is not met a second time.
pub(crate) struct DeadLetterScan {
    key: SubscriptionKey,
    cursor: Cursor,
}

impl DeadLetterScan {
    /// Empty at the end.
    pub async fn next_round(&mut self) -> Result<Vec<DeadLetter>> {
        let (mut round, mut events) = (Vec::new(), 0);
        while events < ROUND_EVENTS && self.cursor.advance().await? {
            if let Some(letter) = DeadLetter::decode(&self.key, self.cursor.current()) {
                events += letter.event_ids.len();
                round.push(letter);
            }
        }
        Ok(round)
    }
}

pub(super) fn still_dead<'a>(
    key: &SubscriptionKey,
    ids: impl IntoIterator<Item = &'a EventId>,
) -> Document {
    merged(by_events(key, ids), doc! {"status": DeliveryStatus::DeadLetter})
}

impl Store {
    fn find_dead_letters(&self, key: &SubscriptionKey, filter: &DeadLetterFilter) -> Find {
        let (query, index) = filter.query(key);
        self.deliveries.find(query).hint(index.hint()).projection(doc! {"attempts": 0})
    }

    /// Those of the newest events first. Uses the status index, or with ids the unique one.
    pub async fn dead_letters(
        &self,
        key: &SubscriptionKey,
        filter: &DeadLetterFilter,
        limit: u32,
    ) -> Result<Vec<DeadLetter>> {
        let newest = doc! {"eventSequence": -1, "eventId": -1};
        let find = self.find_dead_letters(key, filter).sort(newest).limit(limit.into());
        collect(find.await?, |document| DeadLetter::decode(key, document)).await
    }

    /// How many events the matching dead letters hold.
    pub(crate) async fn count_dead_letters(
        &self,
        key: &SubscriptionKey,
        filter: &DeadLetterFilter,
    ) -> Result<u64> {
        let (query, index) = filter.query(key);
        self.count_held_events(query, index).await
    }

    /// How many events the matching deliveries hold.
    pub(super) async fn count_held_events(&self, filter: Document, index: Keys) -> Result<u64> {
        let sums = doc! {"_id": null, "events": {"$sum": events_held()}};
        let stages = [doc! {"$match": filter}, doc! {"$group": sums}];
        let cursor =
            self.deliveries.aggregate(stages).hint(index.hint()).within(LONG_CALL_DEADLINE).await?;
        let sums = collect(cursor, |it| Some(count_in(it, "events")));
        Ok(sums.await?.pop().unwrap_or_default())
    }

    pub(crate) async fn scan_dead_letters(
        &self,
        key: &SubscriptionKey,
        filter: &DeadLetterFilter,
    ) -> Result<DeadLetterScan> {
        let cursor = self.find_dead_letters(key, filter).batch_size(ROUND_EVENTS as u32).await?;
        Ok(DeadLetterScan { key: key.clone(), cursor })
    }

    /// The `eventId` of the delivery with this `_id`.
    pub(crate) async fn delivery_named(
        &self,
        key: &SubscriptionKey,
        id: &str,
    ) -> Result<Option<EventId>> {
        let find = self.deliveries.find(merged(by_key(key), doc! {"_id": id})).hint(BY_ID.hint());
        Ok(collect(find.projection(doc! {"eventId": 1}).await?, event_id_of).await?.pop())
    }

    /// Queues dead letters again as untried, keeping their attempts. Uses the unique index.
    pub(crate) async fn requeue_dead_letters(
        &self,
        key: &SubscriptionKey,
        letters: &[&DeadLetter],
    ) -> Result<()> {
        self.keep_copies_for_replay(key, letters).await?;
        let now = self.now();
        let requeue = async |letters: &[&DeadLetter]| {
            let ids = || letters.iter().map(|letter| &letter.event_id);
            let queued = doc! {
                "status": DeliveryStatus::Pending, "attempt": 0, "updatedAt": now,
                "attemptId": own_value(ids().map(|id| (id, new_uuid()))),
                "attemptCreatedAt": now, "nextAttemptAt": now,
            };
            let ended = doc! {"$unset": [
                "finalAttempt", "endedAt", "error", "expiresAt", "expiredEventCount", "headKey",
                "failingSince", "blame", "canaryToken", "eventsCopied",
            ]};
            let update = vec![doc! {"$set": queued}, ended];
            self.update_deliveries(vec![statement(
                still_dead(key, ids()),
                update,
                DELIVERIES_BY_EVENT,
            )])
            .await
        };
        // MongoDB runs each write on one core.
        try_join_all(letters.chunks(ROUND_EVENTS / 4).map(requeue)).await.map(drop)
    }

    /// Deletes those that the settled mark has passed. A sweep would take the absence of another
    /// for a skipped event, so it stays as a finished delivery until cleanup may remove it. Uses
    /// the unique index.
    pub(crate) async fn discard_dead_letters(
        &self,
        subscription: &Subscription,
        letters: &[DeadLetter],
    ) -> Result<()> {
        self.delete_copies(&subscription.key, letters.iter().flat_map(|it| &it.event_ids)).await?;
        let dead = still_dead(&subscription.key, letters.iter().map(|it| &it.event_id));
        let settled = DELIVERY_POSITION.between(&Position::start(), Some(&subscription.settled));
        self.deliveries.delete_many(merged(dead.clone(), settled), DELIVERIES_BY_EVENT).await?;
        let finished = doc! {"$set": {
            "status": DeliveryStatus::Success, "discardedAt": self.now(), "error": "$$REMOVE",
            "expiresAt": {"$ifNull": ["$expiresAt", EXPIRY_HELD]},
        }};
        let update = statement(dead, Bson::from(vec![finished]), DELIVERIES_BY_EVENT);
        self.update_deliveries(vec![update]).await.map(drop)
    }
}
