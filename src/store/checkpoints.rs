//! How the leader inserts deliveries, and moves the cursor over them.

use std::time::Duration;

use bson::{DateTime, RawArrayBuf, RawDocumentBuf, doc, raw::cstr, rawdoc};

use super::{
    DeliveryStatus, LeaderSession, Lock, Result, Store,
    error::DUPLICATE_KEY,
    lease::held_by,
    outcomes::expiry,
    query::merged,
    subscriptions::{CURSOR, SETTLED},
    success_lists::new_list_id,
};
use crate::model::{LockToken, NewDelivery, Position, Shape, Stage, SubscriptionKey, new_uuid};

/// Deliveries, and the place up to which every event has one once they are inserted.
pub(crate) struct Checkpoint {
    pub deliveries: Vec<NewDelivery>,
    pub cursor: Position,
    pub settled: Position,
}

fn encode(
    delivery: &NewDelivery,
    key: &SubscriptionKey,
    lock: &Lock,
    retention: Option<Duration>,
) -> RawDocumentBuf {
    let NewDelivery { last, shape, stage, at, .. } = delivery;
    let is_list = *shape == Shape::SuccessList;
    let id = if is_list { new_list_id() } else { new_uuid() };
    let attempt_id = if is_list { id.clone() } else { new_uuid() };
    let status = match stage {
        Stage::Pending => DeliveryStatus::Pending,
        Stage::Claimed => DeliveryStatus::Processing,
        Stage::Succeeded(_) => DeliveryStatus::Success,
    };
    let created = lock.at.min(*at);
    let mut document = rawdoc! {
        "_id": id,
        "eventId": last.event_id.as_str(),
        "consumerGroup": key.consumer_group.as_str(),
        "topic": key.topic.as_str(),
        "eventCreatedAt": delivery.event_created_at,
        "status": status.as_str(),
        "attempt": i32::from(*stage != Stage::Pending),
        "createdAt": created,
        "updatedAt": lock.at,
    };
    if !last.is_start() {
        document.append(cstr!("eventSequence"), last.sequence);
    }
    if *shape == Shape::Single {
        document.append(cstr!("executionVersion"), 2);
    } else {
        let ids: RawArrayBuf = delivery.events().map(|event| event.event_id.as_str()).collect();
        document.append(cstr!("eventIds"), ids);
    }
    if is_list {
        document.append(cstr!("successList"), true);
    }
    let mut attempts = RawArrayBuf::new();
    let lock = Lock { at: *at, ..lock.clone() };
    if let Stage::Succeeded(ended) = *stage {
        attempts.push(first_success(attempt_id, &lock, ended));
        document.append(cstr!("finalAttempt"), 1);
        document.append(cstr!("endedAt"), ended);
        if let Some(expiry) = expiry(ended, retention, delivery.events_expire_at) {
            document.append(cstr!("expiresAt"), expiry);
        }
    } else {
        document.append(cstr!("attemptId"), attempt_id);
        document.append(cstr!("attemptCreatedAt"), created);
        document.append(cstr!("nextAttemptAt"), *at);
    }
    if *stage == Stage::Claimed {
        lock.fields().for_each(|(name, value)| document.append(name, value));
        if let Some(head) = &delivery.head_key {
            document.append(cstr!("headKey"), head.as_str());
        }
    }
    document.append(cstr!("attempts"), attempts);
    document
}

/// The entry of `attempts` for a call that began at the time of the lock.
fn first_success(id: String, lock: &Lock, ended: DateTime) -> RawDocumentBuf {
    let mut entry = rawdoc! {
        "_id": id, "attempt": 1, "status": "success", "createdAt": lock.at, "nextAttemptAt": lock.at,
    };
    lock.fields().for_each(|(name, value)| entry.append(name, value));
    entry.append(cstr!("endedAt"), ended);
    entry.append(cstr!("durationMs"), ended.saturating_duration_since(lock.at).as_millis() as i64);
    entry
}

impl Store {
    /// Inserts deliveries, and passes over events that already have one. True if there were none such.
    /// Nothing stops a leader that has lost its lease from doing this.
    pub(crate) async fn insert_deliveries(
        &self,
        key: &SubscriptionKey,
        deliveries: &[NewDelivery],
        lock: &Lock,
        retention: Option<Duration>,
    ) -> Result<bool> {
        let documents = deliveries.iter().map(|it| encode(it, key, lock, retention)).collect();
        let Err(error) = self.deliveries.insert_many(documents, false).await else {
            return Ok(true);
        };
        match error.refused_documents() {
            Some(refused) if refused.iter().all(|it| it.code == DUPLICATE_KEY) => Ok(false),
            _ => Err(error),
        }
    }

    /// Stores all of the checkpoint in one transaction. If `token` no longer holds the lease, it inserts
    /// nothing and returns false. It fails if an event has a delivery already.
    ///
    /// A standalone server has no transactions. There the deliveries are inserted in order, whoever
    /// holds the lease, and the cursor moves afterwards.
    pub(crate) async fn write_checkpoint(
        &self,
        (key, token): (&SubscriptionKey, &LockToken),
        session: &mut LeaderSession,
        Checkpoint { deliveries, cursor, settled }: &Checkpoint,
        (lock, retention): (&Lock, Option<Duration>),
    ) -> Result<bool> {
        let mut fields = doc! {"updatedAt": lock.at};
        for (names, position) in [(CURSOR, cursor), (SETTLED, settled)] {
            if !position.is_start() {
                fields.extend(names.write(position));
            }
        }
        let documents: Vec<_> =
            deliveries.iter().map(|it| encode(it, key, lock, retention)).collect();
        if !documents.is_empty() && self.supports_transactions {
            // The fresh token makes this a real write, which conflicts with any change of leader.
            fields.insert("lastInsertToken", &lock.token);
            let update = doc! {"$set": fields};
            return self.insert_while_leading((key, token), session, update, documents).await;
        }
        if !documents.is_empty() {
            self.deliveries.insert_many(documents, true).await?;
        }
        // A write that seemed to fail can land after a later one.
        let forward = doc! {CURSOR.0: {"$not": {"$gt": cursor.sequence}}};
        let guard = merged(held_by(token), forward);
        self.update_subscription(key, guard, doc! {"$set": fields}).await?;
        Ok(true)
    }

    /// Takes the events that have a delivery out of these, after a write that failed or collided.
    pub(crate) async fn drop_existing(
        &self,
        key: &SubscriptionKey,
        deliveries: &mut Vec<NewDelivery>,
    ) -> Result<()> {
        /// With ids of the greatest length, a query stays below 16 MB.
        const MOST: usize = 10_000;
        let mut events: Vec<_> = deliveries.iter().flat_map(NewDelivery::events).collect();
        events.sort();
        let mut missing = std::collections::HashSet::new();
        for events in events.chunks(MOST) {
            missing.extend(self.without_delivery(key, events).await?);
        }
        let remaining = std::mem::take(deliveries).into_iter();
        deliveries
            .extend(remaining.filter_map(|it| it.keeping(|it| missing.contains(&it.event_id))));
        Ok(())
    }
}
