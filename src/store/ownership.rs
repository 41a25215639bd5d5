//! Which Kubernetes resource manages a subscription, and what only that resource may do to it.

use bson::{Bson, Document, doc};
use serde::Deserialize;

use super::indexes::BY_ID;
use super::query::{by_key, merged};
use super::{Result, Store, Subscription};
use crate::model::SubscriptionKey;

const DELETE_BATCH: usize = 1000;

/// No UID is part of it, so a resource that is deleted and made again is the same owner.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Owner {
    pub cluster: String,
    pub namespace: String,
    pub name: String,
}

impl Owner {
    fn fields(&self) -> Document {
        doc! {"owner.cluster": &self.cluster, "owner.namespace": &self.namespace, "owner.name": &self.name}
    }
}

impl Subscription {
    pub fn owner(&self) -> Option<Owner> {
        self.part("owner")
    }
}

impl Store {
    /// Makes `owner` the owner, if `previous` still is. Uses the unique index on group and topic.
    pub async fn claim_subscription(
        &self,
        key: &SubscriptionKey,
        previous: Option<&Owner>,
        owner: &Owner,
    ) -> Result<()> {
        let guard = previous.map_or_else(|| doc! {"owner": Bson::Null}, Owner::fields);
        self.update_subscription(key, guard, doc! {"$set": owner.fields()}).await.map(drop)
    }

    /// Pauses or resumes, if `owner` owns the document. It works on a document that cannot be
    /// decoded too. Uses the unique index on group and topic.
    pub async fn set_paused(
        &self,
        key: &SubscriptionKey,
        owner: &Owner,
        paused: bool,
    ) -> Result<()> {
        let update = doc! {"$set": {"control.paused": paused}};
        let filter = merged(by_key(key), owner.fields());
        self.subscriptions
            .call(|it| async move { it.update_one(filter, update).await })
            .await
            .map(drop)
    }

    /// Deletes a batch of the deliveries or, once none is left, the document; true when all is gone.
    /// The document goes last, since it is the proof of ownership for an attempt that is cut short.
    ///
    /// Uses the deliveries' status index, with no hint, so that it works where that was never built.
    pub async fn delete_subscription(&self, key: &SubscriptionKey, owner: &Owner) -> Result<bool> {
        let batch = self
            .deliveries
            .find(by_key(key))
            .projection(doc! {"_id": 1})
            .limit(DELETE_BATCH as i64);
        let batch = batch.await?.documents().await?;
        let ids: Vec<_> = batch.iter().filter_map(|delivery| delivery.get("_id")).collect();
        self.deliveries
            .delete_many(doc! {"consumerGroup": &key.consumer_group, "_id": {"$in": ids}}, BY_ID)
            .await?;
        if batch.len() == DELETE_BATCH {
            return Ok(false);
        }
        let owned = merged(by_key(key), owner.fields());
        self.subscriptions.call(|it| async move { it.delete_one(owned).await }).await?;
        Ok(true)
    }
}
