//! The delivery document, and how discovery writes it.

use std::collections::{HashMap, HashSet};

use bson::{
    Bson, DateTime, Document, RawArrayBuf, RawDocument, RawDocumentBuf, Timestamp, doc, raw::cstr,
    rawdoc,
};

use super::{
    LeaderSession, Lock, Result, Store, StoredEvent,
    error::DUPLICATE_KEY,
    indexes::{BATCHES_BY_SEQUENCE, DELIVERIES_BY_EVENT},
    query::{PositionFields, any_of, by_key, collect, field, merged, number},
    subscriptions::CURSOR,
};
use crate::model::{
    Blame, EventId, Failing, LockToken, OpenDelivery, Position, SubscriptionKey, new_uuid,
};

pub(super) const DELIVERY_POSITION: PositionFields = PositionFields("eventSequence", "eventId");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeliveryStatus {
    Pending,
    Processing,
    Success,
    DeadLetter,
}

impl DeliveryStatus {
    pub const ALL: [Self; 4] = [Self::Pending, Self::Processing, Self::Success, Self::DeadLetter];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "v2-pending",
            Self::Processing => "v2-processing",
            Self::Success => "v2-success",
            Self::DeadLetter => "v2-error",
        }
    }
}

impl From<DeliveryStatus> for Bson {
    fn from(status: DeliveryStatus) -> Self {
        status.as_str().into()
    }
}

impl OpenDelivery {
    /// The error is the field that cannot be read.
    pub(super) fn decode(document: &RawDocument) -> Result<Self, &'static str> {
        let event_id = document.get_str("eventId").map_err(|_| "eventId")?.into();
        let sequence = document.get_timestamp("eventSequence");
        let members = field(document, "eventIds").map(|ids| {
            let ids = ids.as_array()?.into_iter().map(|id| Some(id.ok()?.as_str()?.into()));
            ids.collect::<Option<Vec<EventId>>>().filter(|ids| !ids.is_empty())
        });
        let attempt = field(document, "attempt").and_then(number);
        let attempt = attempt.filter(|it| f64::from(*it as u32) == *it).ok_or("attempt")?;
        let processing =
            document.get_str("status").ok() == Some(DeliveryStatus::Processing.as_str());
        let lock = || -> Result<_, &'static str> {
            let token = document.get_str("lockToken").map_err(|_| "lockToken")?;
            Ok((token.into(), document.get_datetime("lockedUntil").map_err(|_| "lockedUntil")?))
        };
        Ok(Self {
            position: Position {
                sequence: sequence.unwrap_or(Position::start().sequence),
                event_id,
            },
            members: members.map(|ids| ids.ok_or("eventIds")).transpose()?,
            attempt: attempt as u32,
            next_attempt_at: document.get_datetime("nextAttemptAt").map_err(|_| "nextAttemptAt")?,
            lock: processing.then(lock).transpose()?,
            head_key: document.get_str("headKey").ok().map(Into::into),
            failing: document.get_datetime("failingSince").ok().map(|since| Failing {
                since,
                blame: Blame::ALL
                    .into_iter()
                    .find(|it| document.get_str("blame").ok() == Some(it.as_str())),
            }),
            canary_token: document.get_str("canaryToken").ok().map(Into::into),
        })
    }
}

/// A delivery about to be inserted.
pub(crate) struct NewDelivery {
    pub delivery: OpenDelivery,
    pub event_created_at: DateTime,
    /// Inserted already claimed, which saves a write.
    pub claimed: bool,
}

impl NewDelivery {
    /// A pending delivery of one event, or a batch of these. `None` if there are none.
    pub fn of(events: &[StoredEvent], batch: bool, due: DateTime) -> Option<Self> {
        let last = events.last()?;
        let ids = || events.iter().map(|event| event.position.event_id.clone()).collect();
        let delivery = OpenDelivery::new(last.position.clone(), batch.then(ids), due);
        Some(Self { delivery, event_created_at: last.created_at, claimed: false })
    }

    fn encode(&self, key: &SubscriptionKey, lock: &Lock) -> RawDocumentBuf {
        let Self { delivery, event_created_at, claimed } = self;
        let status = if *claimed { DeliveryStatus::Processing } else { DeliveryStatus::Pending };
        let mut document = rawdoc! {
            "_id": new_uuid(),
            "eventId": delivery.id().as_str(),
            "consumerGroup": key.consumer_group.as_str(),
            "topic": key.topic.as_str(),
            "eventCreatedAt": *event_created_at,
            "status": status.as_str(),
            "attempt": i32::from(*claimed),
            "attempts": [],
            "createdAt": lock.at,
            "updatedAt": lock.at,
            "attemptId": new_uuid(),
            "attemptCreatedAt": lock.at,
            "nextAttemptAt": delivery.next_attempt_at,
        };
        if !delivery.position.is_start() {
            document.append(cstr!("eventSequence"), delivery.position.sequence);
        }
        match &delivery.members {
            Some(ids) => {
                let ids: RawArrayBuf = ids.iter().map(EventId::as_str).collect();
                document.append(cstr!("eventIds"), ids);
            }
            None => document.append(cstr!("executionVersion"), 2),
        }
        if *claimed {
            lock.fields().for_each(|(name, value)| document.append(name, value));
        }
        document
    }
}

/// Makes an insert depend on the discovery lease, in one transaction with the cursor's move.
pub(crate) struct Fence<'a> {
    pub token: &'a LockToken,
    pub cursor: &'a Position,
    pub session: &'a mut LeaderSession,
}

impl Store {
    /// Inserts deliveries, passing over events that already have one. True if all were new.
    pub(crate) async fn insert_deliveries(
        &self,
        key: &SubscriptionKey,
        deliveries: &[NewDelivery],
        lock: &Lock,
    ) -> Result<bool> {
        let documents: Vec<_> = deliveries.iter().map(|it| it.encode(key, lock)).collect();
        let Err(error) = self.deliveries.insert_many(documents, false).await else {
            return Ok(true);
        };
        match error.refused_documents() {
            Some(refused) if refused.iter().all(|it| it.code == DUPLICATE_KEY) => Ok(false),
            _ => Err(error),
        }
    }

    /// Inserts all of the deliveries and moves the cursor, or, if the lease is lost, does nothing
    /// and returns false. An event that already has a delivery fails it.
    pub(crate) async fn insert_deliveries_fenced(
        &self,
        key: &SubscriptionKey,
        deliveries: &[NewDelivery],
        lock: &Lock,
        fence: Fence<'_>,
    ) -> Result<bool> {
        let documents: Vec<_> = deliveries.iter().map(|it| it.encode(key, lock)).collect();
        // The fresh token makes this a real write, which conflicts with any change of leader.
        let moved = doc! {"updatedAt": lock.at, "lastInsertToken": &lock.token};
        let update = doc! {"$set": merged(CURSOR.write(fence.cursor), moved)};
        self.insert_while_leading((key, fence.token), fence.session, update, documents).await
    }

    /// Which of these events, given in order, have no delivery of their own and are in no batch.
    /// An ended delivery of an expired event with the same id is deleted, to make way.
    /// Uses the unique index, then the index of batches.
    pub(crate) async fn without_delivery(
        &self,
        key: &SubscriptionKey,
        events: &[&Position],
    ) -> Result<HashSet<EventId>> {
        let mut missing: HashSet<_> = events.iter().map(|it| it.event_id.clone()).collect();
        if missing.is_empty() {
            return Ok(missing);
        }
        let own = self
            .deliveries
            .find(by_events(key, &missing))
            .hint(DELIVERIES_BY_EVENT.hint())
            .projection(doc! {"_id": 0, "eventId": 1, "eventSequence": 1})
            .batch_size(events.len() as u32 + 1);
        let stamps: HashMap<_, _> = events.iter().map(|it| (&it.event_id, it.sequence)).collect();
        let read =
            |it: &RawDocument| Some((event_id_of(it)?, it.get_timestamp("eventSequence").ok()));
        for (id, sequence) in collect(own.await?, read).await? {
            let earlier = sequence.filter(|sequence| Some(sequence) < stamps.get(&id));
            match earlier {
                Some(sequence) if self.delete_ended(key, &id, sequence).await? => {
                    self.delete_copies(key, [&id]).await?;
                }
                _ => drop(missing.remove(&id)),
            }
        }
        let Some(first) = events.iter().find(|it| missing.contains(&it.event_id)) else {
            return Ok(missing);
        };
        // A batch is filed under its last event, so it lies at or after each of its members.
        // One that is presumed done holds the events of a single second.
        let last_second = events.last().unwrap_or(first).sequence.time;
        let last = Timestamp { time: last_second, increment: u32::MAX };
        let later = doc! {
            "eventIds": {"$exists": true}, "eventSequence": {"$gte": first.sequence},
            "$nor": [{"presumedDone": true, "eventSequence": {"$gt": last}}],
        };
        let mut batches = self
            .deliveries
            .find(merged(by_key(key), later))
            .hint(BATCHES_BY_SEQUENCE.hint())
            .sort(doc! {"eventSequence": 1})
            .projection(doc! {"eventIds": 1})
            .batch_size(64)
            .await?;
        while !missing.is_empty() && batches.advance().await? {
            let members = batches.current().get_array("eventIds").into_iter().flatten();
            for id in members.filter_map(|id| id.ok()?.as_str()) {
                missing.remove(&id.into());
            }
        }
        Ok(missing)
    }

    async fn delete_ended(
        &self,
        key: &SubscriptionKey,
        id: &EventId,
        sequence: Timestamp,
    ) -> Result<bool> {
        let ended = [DeliveryStatus::Success, DeliveryStatus::DeadLetter];
        let filter = merged(
            by_events(key, [id]),
            doc! {"eventSequence": sequence, "status": {"$in": ended.as_slice()}},
        );
        Ok(self.deliveries.delete_many(filter, DELIVERIES_BY_EVENT).await? > 0)
    }
}

pub(super) fn event_id_of(delivery: &RawDocument) -> Option<EventId> {
    delivery.get_str("eventId").ok().map(Into::into)
}

/// The members of a batch, or else the delivery's own event.
pub(super) fn event_ids_of(delivery: &RawDocument, own: &EventId) -> Vec<EventId> {
    let members = delivery.get_array("eventIds").into_iter().flatten();
    let ids: Vec<_> = members.filter_map(|id| Some(id.ok()?.as_str()?.into())).collect();
    if ids.is_empty() { vec![own.clone()] } else { ids }
}

/// Matches deliveries by the unique index, which is also the key to shard them on.
pub(super) fn by_events<'a>(
    key: &SubscriptionKey,
    ids: impl IntoIterator<Item = &'a EventId>,
) -> Document {
    doc! {"consumerGroup": &key.consumer_group, "eventId": any_of(ids)}
}
