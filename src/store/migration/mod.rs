//! The format of Node Pulse 4.5.9 to 4.5.13, whose deliveries keep their attempts in
//! `<prefix>.history`. That collection is only ever read.

mod convert;

use std::collections::HashMap;

use bson::{Bson, DateTime, Document, doc};

use super::{
    Collection, DeliveryStatus, Result, Store, Subscription,
    history::time_of_uuid,
    indexes::{BY_ID, DELIVERIES_BY_STATUS},
    query::{by_key, collect, field, merged, statement},
    subscriptions::OBSOLETE_FIELDS,
};
use crate::model::SubscriptionKey;

pub(crate) const OLD_FINISHED: [&str; 2] = ["success", "error"];
pub(crate) const OLD_PENDING: &str = "pending";
/// In the order of conversion.
pub(crate) const OLD_STATUSES: [&str; 3] = [OLD_FINISHED[0], OLD_FINISHED[1], OLD_PENDING];
const BATCH: i64 = 500;

/// How many old deliveries became each thing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Converted {
    pub pending: u64,
    pub successes: u64,
    pub dead_letters: u64,
}

impl Subscription {
    pub fn obsolete_fields(&self) -> Vec<&'static str> {
        OBSOLETE_FIELDS.into_iter().filter(|name| field(&self.document, name).is_some()).collect()
    }
}

impl Store {
    pub(super) fn old_history(&self) -> Collection {
        let prefix = self.events.name().strip_suffix("events").unwrap_or_default();
        Collection::new(&self.link, &format!("{prefix}history"))
    }

    /// Whether the subscription may still be on the old format.
    pub async fn needs_migration(&self, subscription: &Subscription) -> Result<bool> {
        if !subscription.obsolete_fields().is_empty() {
            return Ok(true);
        }
        if subscription.lease.ours {
            return Ok(false); // made or led by us since any old worker, and perhaps with no index yet
        }
        Ok(self.count_old_deliveries(&subscription.key, &OLD_STATUSES, 1).await? > 0)
    }

    /// Uses the status index, which those versions have too.
    pub(crate) async fn count_old_deliveries(
        &self,
        key: &SubscriptionKey,
        statuses: &[&str],
        limit: u64,
    ) -> Result<u64> {
        let old = merged(by_key(key), doc! {"status": {"$in": statuses}});
        self.count(&self.deliveries, old, DELIVERIES_BY_STATUS, limit).await
    }

    /// What shows that an old worker is still running, if anything does. Uses the history's index
    /// of locks, with no hint since it may have been dropped, and the status index.
    pub(crate) async fn sign_of_old_worker(
        &self,
        subscription: &Subscription,
    ) -> Result<Option<&'static str>> {
        let (key, now) = (&subscription.key, self.now());
        if subscription.document.get_datetime("orderedLockedUntil").is_ok_and(|until| until > now) {
            return Ok(Some("it holds the ordered lock"));
        }
        let locked = merged(by_key(key), doc! {"status": "pending", "lockedUntil": {"$gt": now}});
        if self.old_history().find_one(locked).await?.is_some() {
            return Ok(Some("it holds a lock in the history collection"));
        }
        // A token's time is when its lease began, and only the leader makes deliveries.
        let lease = &subscription.lease;
        let token = lease.token.as_ref().filter(|_| lease.is_held(now) && !lease.ours);
        let Some(led_since) = token.and_then(|it| time_of_uuid(it.as_str())) else {
            return Ok(None);
        };
        let newest = self
            .deliveries
            .find(merged(by_key(key), doc! {"status": {"$in": OLD_STATUSES.as_slice()}}))
            .hint(DELIVERIES_BY_STATUS.hint())
            .sort(doc! {"eventSequence": -1})
            .limit(1);
        let made: Vec<DateTime> =
            collect(newest.await?, |it| it.get_datetime("createdAt").ok()).await?;
        let by_leader = made.iter().any(|made| *made >= led_since);
        Ok(by_leader.then_some("it leads discovery, and makes deliveries of the old kind"))
    }

    /// Converts one batch, each delivery in one atomic update, and adds it to `converted`. Returns
    /// its size. Uses the status index, and the history's index on `deliveryId`.
    pub(crate) async fn convert_old_deliveries(
        &self,
        subscription: &Subscription,
        status: &str,
        converted: &mut Converted,
    ) -> Result<u64> {
        let old = merged(by_key(&subscription.key), doc! {"status": status});
        let find = self.deliveries.find(old.clone()).hint(DELIVERIES_BY_STATUS.hint()).limit(BATCH);
        let deliveries = find.await?.documents().await?;
        let id_in = |document: &Document, name| document.get(name).cloned().unwrap_or(Bson::Null);
        let ids: Vec<_> = deliveries.iter().map(|delivery| id_in(delivery, "_id")).collect();
        let mut rows = HashMap::<_, Vec<_>>::new();
        let found = self.old_history().find(doc! {"deliveryId": {"$in": &ids}}).await?;
        for row in found.documents().await? {
            rows.entry(id_in(&row, "deliveryId").to_string()).or_default().push(row);
        }
        let (mut statements, now) = (Vec::new(), self.now());
        for (delivery, id) in deliveries.iter().zip(ids) {
            let rows = rows.remove(&id.to_string()).unwrap_or_default();
            let (status, update) = convert::update(delivery, rows, &subscription.settings, now);
            *match status {
                DeliveryStatus::Success => &mut converted.successes,
                DeliveryStatus::DeadLetter => &mut converted.dead_letters,
                DeliveryStatus::Pending | DeliveryStatus::Processing => &mut converted.pending,
            } += 1;
            statements.push(statement(
                merged(old.clone(), doc! {"_id": {"$eq": id}}),
                update,
                BY_ID,
            ));
        }
        self.update_deliveries(statements).await?;
        Ok(deliveries.len() as u64)
    }

    /// False if an old worker has taken the ordered lock meanwhile.
    pub(crate) async fn unset_obsolete_fields(&self, key: &SubscriptionKey) -> Result<bool> {
        let unset: Document =
            OBSOLETE_FIELDS.iter().map(|it| (it.to_string(), "".into())).collect();
        let unlocked = doc! {"orderedLockedUntil": {"$not": {"$gt": self.now()}}};
        Ok(self.update_subscription(key, unlocked, doc! {"$unset": unset}).await?.is_some())
    }
}
