//! Removing what the settled mark has passed.

use std::time::Duration;

use bson::doc;

use super::{
    Deliveries,
    DeliveryStatus::Success,
    Result, Store,
    deliveries::DELIVERY_POSITION,
    indexes::{DEAD_LETTERS_BY_UPKEEP, DELIVERIES_BY_STATUS},
    query::{by_key, collect, merged, statement},
};
use crate::model::{Position, SubscriptionKey};

const CLEANUP_BATCH: u64 = 1000;

impl Store {
    /// Deletes one batch of successes between two positions, by the status index. Returns where
    /// to go on, if the batch was full.
    pub(crate) async fn delete_successes(
        &self,
        key: &SubscriptionKey,
        after: &Position,
        settled: &Position,
        require_expiry: bool,
    ) -> Result<Option<Position>> {
        let _turn = self.cleanup_turn.lock().await;
        let successes = |through| {
            let range = DELIVERY_POSITION.between(after, Some(through));
            merged(by_key(key), merged(doc! {"status": Success}, range))
        };
        let last = self
            .deliveries
            .find(successes(settled))
            .hint(DELIVERIES_BY_STATUS.hint())
            .sort(DELIVERY_POSITION.ascending())
            .projection(merged(doc! {"_id": 0}, DELIVERY_POSITION.ascending()))
            .skip(CLEANUP_BATCH - 1)
            .limit(1);
        let last = collect(last.await?, |it| DELIVERY_POSITION.read(it)).await?.pop();
        let mut filter = successes(last.as_ref().unwrap_or(settled));
        if require_expiry {
            filter.insert("expiresAt", doc! {"$exists": true});
        }
        self.deliveries.delete_many(filter, DELIVERIES_BY_STATUS).await?;
        Ok(last)
    }

    /// Starts the retention of dead letters that the mark has passed. The copies of their events are
    /// then given the new expiry by the next round of copying. True if there were any.
    pub(crate) async fn release_held_expiries(
        &self,
        key: &SubscriptionKey,
        settled: &Position,
        retention: Duration,
    ) -> Result<bool> {
        let passed = doc! {"eventSequence": {"$not": {"$gt": settled.sequence}}};
        let held = merged(Deliveries::WithHeldExpiry.filter(self.now()), passed);
        let retention = i64::try_from(retention.as_millis()).unwrap_or(i64::MAX);
        let expiry = doc! {"$add": ["$endedAt", retention]};
        let update = vec![doc! {"$set": {"expiresAt": expiry, "eventsCopied": "$$REMOVE"}}];
        let release = statement(merged(by_key(key), held), update, DEAD_LETTERS_BY_UPKEEP);
        self.update_deliveries(vec![release]).await.map(|released| released > 0)
    }
}
