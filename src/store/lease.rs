//! The discovery lease, and the cursor and settled mark that it fences.

use std::time::Duration;

use bson::{DateTime, Document, doc};

use super::{
    Result, Store, Subscription,
    query::merged,
    subscriptions::{CURSOR, INHERITED, SETTLED},
    transaction::SESSION_FIELD,
};
use crate::model::{LockToken, Position, SubscriptionKey, WorkerId};

pub const LEASE_DURATION: Duration = Duration::from_secs(10);

pub(super) fn held_by(token: &LockToken) -> Document {
    doc! {"discoveryLockToken": token}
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
            // Node may have moved the cursor since it was read.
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
        let until = self.now().saturating_add_duration(LEASE_DURATION);
        let update = doc! {"$set": {"discoveryLockedUntil": until}};
        self.update_subscription(key, held_by(token), update).await
    }

    /// Expires the lease. Its token stays, which tells the next leader that the mark holds.
    pub(crate) async fn release_lease(
        &self,
        key: &SubscriptionKey,
        token: &LockToken,
    ) -> Result<()> {
        // The driver gives the session's id to other work next, which no successor may end.
        let update = doc! {
            "$set": {"discoveryLockedUntil": DateTime::from_millis(0)}, "$unset": {SESSION_FIELD: ""},
        };
        self.update_subscription(key, held_by(token), update).await?;
        Ok(())
    }

    /// Stores the cursor and the mark; false if the lease has gone to another.
    pub(crate) async fn save_progress(
        &self,
        key: &SubscriptionKey,
        token: &LockToken,
        cursor: &Position,
        settled: &Position,
    ) -> Result<bool> {
        let mut fields = merged(CURSOR.write(cursor), doc! {"updatedAt": self.now()});
        if !settled.is_start() {
            fields.extend(SETTLED.write(settled));
        }
        // A write that seemed to fail can land after a later one.
        let forward = doc! {CURSOR.0: {"$not": {"$gt": cursor.sequence}}};
        let guard = merged(held_by(token), forward);
        Ok(self.update_subscription(key, guard, doc! {"$set": fields}).await?.is_some())
    }
}
