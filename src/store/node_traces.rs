//! When a Node consumer was last seen. An idle one that does not lead leaves no trace, so nothing here
//! can show that Node has gone.

use std::time::Duration;

use bson::{DateTime, doc};

use super::{
    DeliveryStatus::{Processing, Success},
    Result, Store, Subscription,
    indexes::DELIVERIES_BY_STATUS,
    query::{by_key, collect, merged},
    take_over::real_deliveries,
};
use crate::model::WorkerId;

/// Node counts as active for this long after it was seen.
const ACTIVE_FOR: Duration = Duration::from_mins(5);

impl Subscription {
    pub(super) fn node_last_led(&self, now: DateTime) -> Option<DateTime> {
        let lease_end = if self.lease.ours { self.node_lease_end() } else { self.lease.until };
        lease_end.map(|end| end.min(now))
    }
}

impl Store {
    /// When Node last held the lease, or touched one of the newest deliveries. Uses the status index.
    pub async fn node_last_seen(&self, subscription: &Subscription) -> Result<Option<DateTime>> {
        const SAMPLE: i64 = 100;
        let statuses = doc! {"status": {"$in": [Processing, Success]}};
        let find = self
            .deliveries
            .find(merged(by_key(&subscription.key), merged(statuses, real_deliveries())))
            .hint(DELIVERIES_BY_STATUS.hint())
            .sort(doc! {"eventSequence": -1})
            .projection(doc! {"lockOwner": 1, "updatedAt": 1, "attempts": {"$slice": -1}})
            .limit(SAMPLE);
        let by_node = collect(find.await?, |delivery| {
            let last = || delivery.get_array("attempts")?.get_document(0)?.get_str("lockOwner");
            let owner = WorkerId::from(delivery.get_str("lockOwner").or_else(|_| last()).ok()?);
            delivery.get_datetime("updatedAt").ok().filter(|_| owner.is_node())
        });
        Ok(by_node.await?.into_iter().chain(subscription.node_last_led(self.now())).max())
    }

    /// Whether Node was seen in the last five minutes. False does not mean that it has gone.
    pub async fn node_consumer_active(&self, subscription: &Subscription) -> Result<bool> {
        Ok(self.is_lately(self.node_last_seen(subscription).await?))
    }

    pub(crate) fn is_lately(&self, node_last_seen: Option<DateTime>) -> bool {
        node_last_seen.is_some_and(|seen| self.now().saturating_duration_since(seen) < ACTIVE_FOR)
    }
}
