//! Finding open deliveries, and locking them in groups.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use bson::{Bson, DateTime, Document, RawBsonRef, doc, raw::CStr, raw::cstr};
use mongodb::options::WriteConcern;

use super::{
    DeliveryStatus::{Pending, Processing},
    Result, Store,
    collection::Find,
    deliveries::{DELIVERY_POSITION, by_events, event_id_of, own_value},
    indexes::{DELIVERIES_BY_EVENT, DELIVERIES_BY_STATUS, HEADS, PENDING_BY_DUE_TIME},
    query::{Keys, by_key, collect, field, merged, node_number, statement},
};
use crate::model::{
    Among, EventId, HeadKey, LockToken, OpenDelivery, Selection, SubscriptionKey, WorkerId,
};

/// The lock that one command puts on a group of deliveries.
#[derive(Debug, Clone)]
pub(crate) struct Lock {
    pub owner: WorkerId,
    pub token: LockToken,
    pub at: DateTime,
    pub until: DateTime,
}

impl Lock {
    const NAMES: [&CStr; 6] = [
        cstr!("startedAt"),
        cstr!("lockOwner"),
        cstr!("lockToken"),
        cstr!("lockedAt"),
        cstr!("lockedUntil"),
        cstr!("heartbeatAt"),
    ];

    pub(super) fn field_names() -> [&'static str; 6] {
        Self::NAMES.map(CStr::as_str)
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = (&'static CStr, RawBsonRef<'_>)> {
        let (at, owner, token) = (self.at.into(), self.owner.as_str(), self.token.as_str());
        Self::NAMES.into_iter().zip([at, owner.into(), token.into(), at, self.until.into(), at])
    }
}

impl Selection {
    fn filter(&self) -> Document {
        let mut filter = doc! {"status": Pending, "nextAttemptAt": {"$lte": self.due_by}};
        let untried = doc! {"attempt": 0, "failingSince": {"$exists": false}};
        match self.among {
            Among::All => {}
            Among::Failed => filter.extend(doc! {"$nor": [untried]}),
            Among::OldestUntried | Among::NewestUntried => filter.extend(untried),
        }
        if self.canary {
            filter.insert("canaryToken", doc! {"$exists": false});
        }
        filter
    }
}

impl Store {
    pub(crate) fn new_lock(&self, owner: &WorkerId, timeout: Duration) -> Lock {
        let at = self.now();
        let until = at.saturating_add_duration(timeout);
        Lock { owner: owner.clone(), token: LockToken::generate(), at, until }
    }

    fn find_deliveries(&self, key: &SubscriptionKey, filter: Document, index: Keys) -> Find {
        self.deliveries.find(merged(by_key(key), filter)).hint(index.hint())
    }

    /// A delivery that cannot be read becomes a dead letter, so that it stops nothing.
    async fn read_open(
        &self,
        key: &SubscriptionKey,
        find: Find,
        limit: usize,
    ) -> Result<Vec<OpenDelivery>> {
        let find = find.limit(limit as i64).batch_size(limit as u32 + 1).projection(doc! {
            "eventId": 1, "eventIds": 1, "eventSequence": 1, "status": 1, "attempt": 1,
            "nextAttemptAt": 1, "lockToken": 1, "lockedUntil": 1, "headKey": 1,
            "failingSince": 1, "blame": 1, "canaryToken": 1,
        });
        let mut unreadable = Vec::new();
        let open = collect(find.await?, |document| {
            let id = || Bson::try_from(field(document, "_id")?).ok();
            OpenDelivery::decode(document).map_err(|name| unreadable.push((id(), name))).ok()
        })
        .await?;
        for (id, name) in unreadable {
            self.bury_unreadable(key, id.into(), name).await?;
        }
        Ok(open)
    }

    /// Uses the index of pending deliveries, or that of heads.
    pub(crate) async fn find_claimable(
        &self,
        key: &SubscriptionKey,
        selection: Selection,
        limit: usize,
    ) -> Result<Vec<OpenDelivery>> {
        let mut filter = selection.filter();
        let (index, order) = if selection.heads {
            filter.insert("headKey", doc! {"$exists": true});
            (HEADS, doc! {})
        } else {
            (
                PENDING_BY_DUE_TIME,
                doc! {"nextAttemptAt": if selection.among == Among::NewestUntried { -1 } else { 1 }},
            )
        };
        self.read_open(key, self.find_deliveries(key, filter, index).sort(order), limit).await
    }

    /// How many pending deliveries are due, up to `limit`. Uses the index of pending deliveries.
    pub(crate) async fn count_due(&self, key: &SubscriptionKey, limit: usize) -> Result<usize> {
        let due = doc! {"status": Pending, "nextAttemptAt": {"$lte": self.now()}};
        let filter = merged(by_key(key), due);
        Ok(self.count(&self.deliveries, filter, PENDING_BY_DUE_TIME, limit as u64).await? as usize)
    }

    /// The earliest open deliveries, in event order. Uses the status index.
    pub(crate) async fn find_earliest_open(
        &self,
        key: &SubscriptionKey,
        limit: usize,
    ) -> Result<Vec<OpenDelivery>> {
        let open = doc! {"status": {"$in": [Pending, Processing]}};
        let find = self
            .find_deliveries(key, open, DELIVERIES_BY_STATUS)
            .sort(DELIVERY_POSITION.ascending());
        self.read_open(key, find.read_concern(self.one_snapshot()), limit).await
    }

    /// The locks that expire first. Uses the status index, and sorts this subscription's locks.
    pub(crate) async fn find_earliest_locks(
        &self,
        key: &SubscriptionKey,
        limit: usize,
    ) -> Result<Vec<OpenDelivery>> {
        let find = self.find_deliveries(key, doc! {"status": Processing}, DELIVERIES_BY_STATUS);
        self.read_open(key, find.sort(doc! {"lockedUntil": 1}), limit).await
    }

    /// Locks those of the deliveries that are still as they were read; true if all were. One that
    /// comes with a head key is made that key's head in the same write.
    pub(crate) async fn claim(
        &self,
        key: &SubscriptionKey,
        deliveries: &[&OpenDelivery],
        selection: Selection,
        lock: &Lock,
    ) -> Result<bool> {
        let mut fields = doc! {"status": Processing, "updatedAt": lock.at};
        for (name, value) in lock.fields() {
            fields.insert(name.as_str(), Bson::try_from(value)?);
        }
        if selection.canary {
            fields.insert("canaryToken", &lock.token);
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for delivery in deliveries {
            groups.entry(delivery.attempt).or_default().push(*delivery);
        }
        let statements = groups.into_iter().map(|(attempt, group)| {
            let mut filter =
                merged(by_events(key, group.iter().map(|it| it.id())), selection.filter());
            filter.insert("attempt", i64::from(attempt));
            let mut fields = fields.clone();
            fields.insert("attempt", node_number(f64::from(attempt) + 1.0));
            if !selection.heads {
                return statement(filter, doc! {"$set": fields}, DELIVERIES_BY_EVENT);
            }
            let keys = group.iter().map(|it| (it.id(), it.head_key.as_ref().map(HeadKey::as_str)));
            fields.insert("headKey", own_value(keys));
            statement(filter, vec![doc! {"$set": fields}], DELIVERIES_BY_EVENT)
        });
        Ok(self.update_deliveries(statements.collect()).await? == deliveries.len() as u64)
    }

    /// Which of these deliveries carry the token. Uses the unique index.
    pub(crate) async fn locked_with(
        &self,
        key: &SubscriptionKey,
        ids: &[EventId],
        token: &LockToken,
    ) -> Result<HashSet<EventId>> {
        let find = self
            .deliveries
            .find(merged(by_events(key, ids), doc! {"lockToken": token}))
            .hint(DELIVERIES_BY_EVENT.hint())
            .projection(doc! {"eventId": 1})
            .batch_size(ids.len() as u32 + 1);
        Ok(collect(find.await?, event_id_of).await?.into_iter().collect())
    }

    /// Extends locks by their ids: renewing by owner would keep orphans alive.
    pub(crate) async fn renew_locks(
        &self,
        key: &SubscriptionKey,
        locks: &[(LockToken, Vec<EventId>)],
        timeout: Duration,
    ) -> Result<()> {
        let now = self.now();
        let until = now.saturating_add_duration(timeout);
        let statements = locks.iter().map(|(token, ids)| {
            let filter = merged(by_events(key, ids), doc! {"lockToken": token});
            let fields = doc! {"lockedUntil": until, "heartbeatAt": now, "updatedAt": now};
            statement(filter, doc! {"$set": fields}, DELIVERIES_BY_EVENT)
        });
        // The primary alone: while secondaries lag, a wait for them would let these locks expire. A
        // renewal that is rolled back is only one that came late.
        self.update_deliveries_on(WriteConcern::nodes(1), statements.collect()).await.map(drop)
    }

    /// Makes pending deliveries the heads of their keys, or with `None` takes that back. A key
    /// that already has a head keeps it.
    pub(crate) async fn set_heads(
        &self,
        key: &SubscriptionKey,
        heads: &[(&EventId, Option<&HeadKey>)],
    ) -> Result<()> {
        let statements = heads.iter().map(|(id, head)| {
            let update = match head {
                Some(head) => doc! {"$set": {"headKey": head.as_str()}},
                None => doc! {"$unset": {"headKey": ""}},
            };
            let filter = merged(by_events(key, [*id]), doc! {"status": Pending});
            statement(filter, update, DELIVERIES_BY_EVENT)
        });
        self.update_deliveries(statements.collect()).await.map(drop)
    }
}
