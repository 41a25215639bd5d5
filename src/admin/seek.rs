//! Replaying a topic from an earlier place, or skipping to a later one.

use std::time::Duration;

use bson::DateTime;
use serde::Serialize;

use crate::{
    Error, Result,
    model::{Invalid, Position, SETTLE_LAG, SubscriptionKey, WorkerId},
    store::{
        DeliveryStatus::{self, DeadLetter, Pending, Processing},
        Seek, Store, Subscription,
    },
};

const POLL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SeekTarget {
    Earliest,
    Latest,
    /// The start of its second.
    Time(DateTime),
}

/// What a seek will do, as things stand. The figures count events.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SeekPlan {
    #[serde(skip)]
    seek: Seek,
    /// Already discovered, and to be delivered from a first attempt.
    pub replayed: u64,
    /// Owed now, and never to be delivered.
    pub skipped: u64,
    /// Dead letters that make way for the replay.
    pub dead_letters_removed: u64,
}

impl SeekPlan {
    pub async fn new(
        store: &Store,
        subscription: &Subscription,
        target: SeekTarget,
    ) -> Result<Self> {
        let Subscription { key, cursor, .. } = subscription;
        refuse_node_leader(store, subscription)?;
        let (position, time) = match target {
            SeekTarget::Earliest => (Position::start(), Position::start().time()),
            SeekTarget::Latest => {
                let newest = store.newest_position(&key.topic).await?;
                (newest.map_or(cursor.clone(), |it| it.max(cursor.clone())), store.now())
            }
            SeekTarget::Time(time) => {
                Invalid::unless(time <= store.now(), "to", "is in the future; use latest")?;
                (Position::before(time), Position::before(time).time())
            }
        };
        let seek = Seek { position, time, forward: false };
        let back = whole_batches(store, key, seek.clone()).await?;
        // The cursor runs ahead of what is delivered, so it alone does not tell the direction.
        let discovered = store.count_events_between(&key.topic, &back.position, cursor).await?
            + store.count_legacy_passed_by(subscription, time, false).await?;
        let all_owed = discovered <= store.count_owed_after(key, &back, cursor).await?;
        let forward = target == SeekTarget::Latest || target != SeekTarget::Earliest && all_owed;
        let seek = if forward { Seek { forward, ..seek } } else { back };
        let doomed =
            async |statuses: &[DeliveryStatus]| store.count_doomed(key, &seek, statuses).await;
        let (replayed, skipped) = if forward {
            let skipped = store.count_events_between(&key.topic, cursor, &seek.position).await?
                + doomed(&[Pending, Processing]).await?
                + store.count_legacy_passed_by(subscription, time, true).await?;
            (0, skipped)
        } else {
            (discovered, 0)
        };
        let dead_letters_removed = doomed(&[DeadLetter]).await?;
        Ok(Self { seek, replayed, skipped, dead_letters_removed })
    }

    pub fn is_forward(&self) -> bool {
        self.seek.forward
    }

    /// Records the seek and returns once it is finished, by a leading worker or else here.
    /// `progress` is told how many more deliveries were deleted here.
    pub async fn carry_out(
        &self,
        store: &Store,
        subscription: &Subscription,
        mut progress: impl FnMut(u64),
    ) -> Result<()> {
        let (key, owner) = (&subscription.key, WorkerId::generate());
        let mut recorded = false;
        loop {
            let mut seen =
                store.subscription(key).await?.ok_or_else(|| Error::NoSubscription(key.clone()))?;
            if recorded && seen.seek().is_none() {
                return Ok(());
            }
            refuse_node_leader(store, &seen)?;
            // Taking the lease after Node drops a recorded seek.
            recorded &= seen.lease.ours;
            let mut lease = None;
            if !seen.lease.is_held(store.now())
                && let Some(taken) = store.take_lease(&seen, &owner, SETTLE_LAG).await?
            {
                (lease, seen) = (taken.lease.token.clone(), taken);
            }
            recorded = recorded || store.record_seek(&seen, &self.seek).await?;
            if let Some(token) = lease {
                store
                    .finish_seek(key, &token, |deleted| {
                        progress(deleted);
                        true
                    })
                    .await?;
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

/// A batch is removed whole, so a replay starts at the first event of one that spans its target.
async fn whole_batches(store: &Store, key: &SubscriptionKey, mut seek: Seek) -> Result<Seek> {
    while !seek.position.is_start() {
        let firsts = store.first_members_after(key, &seek.position).await?;
        let events = store.load_event_times(&firsts.iter().collect::<Vec<_>>()).await?;
        let first = events.into_iter().map(|it| it.position).min();
        match first.map(|first| Position { event_id: "".into(), ..first }) {
            Some(before) if before < seek.position => seek.position = before,
            _ => break,
        }
    }
    Ok(seek)
}

/// Node would go on discovering from the cursor that it holds in memory.
fn refuse_node_leader(store: &Store, subscription: &Subscription) -> Result<()> {
    if subscription.lease.is_held(store.now()) && !subscription.lease.ours {
        return Err(Error::NodeLeads(subscription.key.clone()));
    }
    Ok(())
}
