//! The discovery lease.

use std::time::Duration;

use bson::{DateTime, Document, doc};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{
    Result, Store, Subscription,
    indexes::BY_GROUP_AND_TOPIC,
    query::{by_keys, merged},
    shared_query::SharedQuery,
    subscriptions::{CURSOR, INHERITED, SETTLED, Subscriptions},
    transaction::{BLOCKED_AFTER, SESSION_FIELD},
};
use crate::model::{LockToken, Position, SubscriptionKey, WorkerId};

pub const LEASE_DURATION: Duration = Duration::from_secs(10);

/// One of our leases that lasts longer than this was restored from a server whose clock was ahead.
pub(super) const LONGEST_LEASE: Duration = Duration::from_mins(1);
/// Leaves connections for other work when a slow database makes every leader renew alone.
const MOST_LONE_RENEWALS: usize = 32;

pub(super) struct Renewals {
    /// Its answer is when the leases were renewed, and the documents as they were afterwards.
    shared: SharedQuery<(SubscriptionKey, LockToken), (Instant, Subscriptions)>,
    lone: Semaphore,
}

impl Default for Renewals {
    fn default() -> Self {
        Self { shared: SharedQuery::default(), lone: Semaphore::new(MOST_LONE_RENEWALS) }
    }
}

pub(super) fn held_by(token: &LockToken) -> Document {
    doc! {"discoveryLockToken": token}
}

/// A leader that stops does not wait for its last renewal, which may therefore come after its release.
fn unless_released(filter: Document) -> Document {
    merged(filter, doc! {"discoveryLockedUntil": {"$ne": RELEASED}})
}

/// The end of a lease that its holder gave up in good order.
pub(super) const RELEASED: DateTime = DateTime::from_millis(0);
/// When the lease that we last took from Node would have ended.
const NODE_LEASE_END: &str = "nodeLeaseEnd";

impl Subscription {
    /// Whether the last leader was one of ours, and did not release the lease.
    pub(crate) fn last_leader_crashed(&self) -> bool {
        self.lease.ours && self.lease.until != Some(RELEASED)
    }

    /// Node goes on inserting deliveries until it next renews its lease, and so at most until then.
    pub(crate) fn node_lease_end(&self) -> Option<DateTime> {
        self.document.get_datetime(NODE_LEASE_END).ok()
    }
}

impl Store {
    /// Takes the lease if it is as `seen` shows it: expired, or Node's. After a Node leader the
    /// settled mark restarts `lag` back, since events may still appear there.
    pub(crate) async fn take_lease(
        &self,
        seen: &Subscription,
        owner: &WorkerId,
        lag: Duration,
    ) -> Result<Option<Subscription>> {
        let (now, token) = (self.now(), LockToken::generate());
        let mut guard = doc! {"discoveryLockToken": seen.lease.token.clone()};
        let mut fields = doc! {
            "discoveryLockOwner": owner, "discoveryLockToken": &token, "settledToken": &token,
            "discoveryLockedUntil": now.saturating_add_duration(LEASE_DURATION),
            SESSION_FIELD: "$$REMOVE",
        };
        if seen.lease.ours {
            // A lease that was restored from a server with a later clock has not run out, but is free.
            let free = match seen.lease.until {
                Some(until) if until > now && !seen.lease.is_held(now) => doc! {"$eq": until},
                _ => doc! {"$lte": now},
            };
            guard.insert("discoveryLockedUntil", free);
        } else {
            let created = seen.document.get_datetime("createdAt").unwrap_or(DateTime::MIN);
            let lag_ago = now.saturating_add_millis(-(lag.as_millis() as i64));
            let mark = Position::before(lag_ago.max(created)).min(seen.cursor.clone());
            if mark > seen.settled {
                let literal = |(name, value)| (name, doc! {"$literal": value}.into());
                fields.extend(SETTLED.write(&mark).into_iter().map(literal));
            }
            // Carried out long after Node went on regardless, it would be a surprise.
            fields.insert("seek", "$$REMOVE");
            // Node has served the subscription since that check, for an unknown time.
            fields.insert(super::expiry::EXPIRY_CHECK, "$$REMOVE");
            // Node may have renewed the lease, and moved the cursor, since they were read.
            fields.insert(NODE_LEASE_END, "$discoveryLockedUntil");
            fields.insert(INHERITED.0, format!("${}", CURSOR.0));
            fields.insert(INHERITED.1, format!("${}", CURSOR.1));
        }
        let take = self.update_subscription(&seen.key, guard, vec![doc! {"$set": fields}]);
        self.unblocking(seen, take).await
    }

    /// `None` if the lease has gone to another.
    pub(crate) async fn renew_lease(
        &self,
        key: &SubscriptionKey,
        token: &LockToken,
    ) -> Result<Option<Subscription>> {
        self.update_subscription(key, unless_released(held_by(token)), self.renewal()).await
    }

    /// A renewal that was blocked can be carried out after a newer one, and must not shorten the lease.
    fn renewal(&self) -> Document {
        doc! {"$max": {"discoveryLockedUntil": self.now().saturating_add_duration(LEASE_DURATION)}}
    }

    /// The same, within this time and together with the other leases of this store. It also returns when
    /// the write was sent.
    pub(crate) async fn renew_lease_within(
        &self,
        key: &SubscriptionKey,
        token: &LockToken,
        time: Duration,
    ) -> Result<Option<(Instant, Subscription)>> {
        let renewed = self.renew_together_or_alone(key, token, time).await?;
        // After the server's clock has been set back, the lease lasts so long that it looks free.
        if let Some(end) = renewed.as_ref().and_then(|(_, stored)| stored.lease.until)
            && end.saturating_duration_since(self.now()) > LONGEST_LEASE
        {
            let unchanged = merged(held_by(token), doc! {"discoveryLockedUntil": end});
            let usual_end = self.now().saturating_add_duration(LEASE_DURATION);
            let shorten = doc! {"$set": {"discoveryLockedUntil": usual_end}};
            self.update_subscription(key, unchanged, shorten).await?;
        }
        Ok(renewed)
    }

    async fn renew_together_or_alone(
        &self,
        key: &SubscriptionKey,
        token: &LockToken,
        time: Duration,
    ) -> Result<Option<(Instant, Subscription)>> {
        let renewals = &self.routines.lease_renewals;
        let renew = |leases| self.clone().renew_leases(leases);
        let shared = renewals.shared.ask((key.clone(), token.clone()), time, renew);
        // One subscription's open transaction blocks the shared write, and must not cost the others
        // their leases.
        let alone = async {
            sleep(time + BLOCKED_AFTER).await;
            let _permit = renewals.lone.acquire().await;
            let sent = Instant::now();
            Ok(self.renew_lease(key, token).await?.map(|stored| (sent, stored)))
        };
        let renewed = tokio::select! {
            Ok(renewed) = shared => renewed,
            renewed = alone => return renewed,
        };
        let (sent, stored) = (renewed.0, renewed.1.get(key).cloned().transpose()?);
        // A token is never used again. So if it is there after the write, the write matched it.
        Ok(stored.filter(|it| it.lease.token.as_ref() == Some(token)).map(|it| (sent, it)))
    }

    async fn renew_leases(
        self,
        leases: Vec<(SubscriptionKey, LockToken)>,
    ) -> Result<(Instant, Subscriptions)> {
        let (sent, (keys, tokens)): (_, (Vec<_>, Vec<_>)) =
            (Instant::now(), leases.into_iter().unzip());
        let held = doc! {"discoveryLockToken": {"$in": tokens}};
        let filter = unless_released(merged(by_keys(&keys), held));
        self.subscriptions.update_many(filter, self.renewal(), BY_GROUP_AND_TOPIC).await?;
        Ok((sent, self.read_subscriptions(keys).await?))
    }

    /// Frees the lease. Its token stays, which tells the next leader that the mark holds.
    pub(crate) async fn release_lease(
        &self,
        key: &SubscriptionKey,
        token: &LockToken,
    ) -> Result<()> {
        self.end_lease(key, token, RELEASED).await
    }

    /// Frees the lease as if its holder had crashed, so that the next leader expects unrecorded calls.
    pub(crate) async fn expire_lease(
        &self,
        key: &SubscriptionKey,
        token: &LockToken,
    ) -> Result<()> {
        self.end_lease(key, token, self.now()).await
    }

    async fn end_lease(
        &self,
        key: &SubscriptionKey,
        token: &LockToken,
        at: DateTime,
    ) -> Result<()> {
        // The driver gives the session's id to other work next, which no successor may end.
        let update = doc! {"$set": {"discoveryLockedUntil": at}, "$unset": {SESSION_FIELD: ""}};
        self.update_subscription(key, held_by(token), update).await.map(drop)
    }
}
