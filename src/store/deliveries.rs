//! The delivery document, and the search for events that have none.

use std::collections::{HashMap, HashSet};

use bson::{Bson, Document, RawDocument, Timestamp, doc};
use mongodb::options::ReadConcern;

use super::{
    Result, Store,
    indexes::{BATCHES_BY_SEQUENCE, DELIVERIES_BY_EVENT, DELIVERIES_BY_STATUS},
    query::{PositionFields, any_of, by_key, collect, field, merged, number},
    success_lists::SUCCESS_LIST,
    take_over::real_deliveries,
};
use crate::model::{Blame, EventId, Failing, OpenDelivery, Position, SubscriptionKey};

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

impl Store {
    /// For a query on several statuses that must overlook no delivery. Otherwise one whose status changes
    /// meanwhile can move to a part of the index that has been read. A standalone server has no snapshots.
    pub(super) fn one_snapshot(&self) -> ReadConcern {
        if self.supports_transactions { ReadConcern::snapshot() } else { ReadConcern::local() }
    }

    /// The position of the newest event that has a delivery. Uses the status index.
    pub(crate) async fn newest_delivery(&self, key: &SubscriptionKey) -> Result<Option<Position>> {
        let any =
            merged(doc! {"status": {"$in": DeliveryStatus::ALL.as_slice()}}, real_deliveries());
        let find = self
            .deliveries
            .find(merged(by_key(key), any))
            .hint(DELIVERIES_BY_STATUS.hint())
            .read_concern(self.one_snapshot())
            .sort(doc! {"eventSequence": -1, "eventId": -1})
            .projection(DELIVERY_POSITION.ascending())
            .limit(1);
        Ok(collect(find.await?, |it| DELIVERY_POSITION.read(it)).await?.pop())
    }

    /// Which of these events, given in order, have no delivery of their own and are in no batch or list.
    /// One that a failover could take back does not count, since the cursor would pass its events for good.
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
            .read_concern(ReadConcern::majority())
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
        // A batch or a list is filed under its last event, so it lies at or after each of its members.
        // One that is presumed done holds the events of a single second.
        let last = events.last().unwrap_or(first).sequence;
        let later = doc! {
            "eventIds": {"$exists": true}, "eventSequence": {"$gte": first.sequence},
            "$nor": [{
                "presumedDone": true, "eventSequence": {"$gt": Timestamp { increment: u32::MAX, ..last }},
            }],
        };
        let later = merged(by_key(key), later);
        // Lists do not overlap, so those behind the first one after these events need not be read.
        if let Some(list) = self.remove_members(later.clone(), last, &mut missing).await? {
            let batches = doc! {"eventSequence": {"$gte": list}, SUCCESS_LIST: {"$ne": true}};
            self.remove_members(merged(later, batches), last, &mut missing).await?;
        }
        Ok(missing)
    }

    /// Removes the members of the matching deliveries from `missing`. If it stops early, at a success
    /// list that ends after `last`, it returns where that list ends.
    async fn remove_members(
        &self,
        filter: Document,
        last: Timestamp,
        missing: &mut HashSet<EventId>,
    ) -> Result<Option<Timestamp>> {
        let mut batches = self
            .deliveries
            .find(filter)
            .hint(BATCHES_BY_SEQUENCE.hint())
            .sort(doc! {"eventSequence": 1})
            .projection(doc! {"eventIds": 1, "eventSequence": 1, SUCCESS_LIST: 1})
            .read_concern(ReadConcern::majority())
            .batch_size(16)
            .await?;
        while !missing.is_empty() && batches.advance().await? {
            let batch = batches.current();
            let members = batch.get_array("eventIds").into_iter().flatten();
            for id in members.filter_map(|id| id.ok()?.as_str()) {
                missing.remove(&id.into());
            }
            let end = batch.get_timestamp("eventSequence")?;
            if end > last && field(batch, SUCCESS_LIST).is_some() && !missing.is_empty() {
                return Ok(Some(end));
            }
        }
        Ok(None)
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

/// An expression that gives each of these deliveries its own value, so that one statement serves all.
pub(super) fn own_value<'a>(
    values: impl Iterator<Item = (&'a EventId, impl Into<Bson>)>,
) -> Document {
    let (ids, values): (Vec<_>, Vec<_>) = values.map(|(id, it)| (id.as_str(), it.into())).unzip();
    doc! {"$arrayElemAt": [{"$literal": values}, {"$indexOfArray": [{"$literal": ids}, "$eventId"]}]}
}
