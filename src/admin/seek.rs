//! Replaying a topic from an earlier place, or skipping to a later one.

use std::time::Duration;

use bson::DateTime;
use serde::Serialize;

use crate::{
    Error, Result,
    model::{Invalid, Position, SETTLE_LAG, WorkerId},
    store::{
        DeliveryStatus::{Pending, Processing},
        Seek, Store, Subscription,
    },
};

const POLL: Duration = Duration::from_millis(100);

/// A replay never drops an event, and a skip never repeats one. A time stands for the start of
/// its second.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SeekTarget {
    /// Replay every stored event.
    Earliest,
    /// Drop everything that is owed.
    Latest,
    /// Replay the events from this time on. Earlier events that are owed stay owed.
    ReplayFrom(DateTime),
    /// Drop what is owed from before this time.
    SkipTo(DateTime),
}

/// What a seek will do, as things stand. The figures count events.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SeekPlan {
    #[serde(skip)]
    seek: Seek,
    #[serde(skip)]
    nothing_to_replay: bool,
    /// Already discovered, and to be delivered from a first attempt.
    pub replayed: u64,
    /// Owed now, and never to be delivered.
    pub skipped: u64,
    /// Owed from before the start of a replay, and still to be delivered.
    pub still_owed: u64,
    /// Dead letters that make way for the replay.
    pub dead_letters_removed: u64,
    /// Dead letters that a replay leaves as they are, because their events have expired.
    pub dead_letters_kept: u64,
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
            SeekTarget::ReplayFrom(time) | SeekTarget::SkipTo(time) => {
                Invalid::unless(time <= store.now(), "to", "is in the future")?;
                (Position::before(time), Position::before(time).time())
            }
        };
        if matches!(target, SeekTarget::Latest | SeekTarget::SkipTo(_)) {
            let seek = Seek { position, time, forward: true };
            return Ok(Self {
                skipped: count_owed_before(store, subscription, &seek).await?,
                seek,
                nothing_to_replay: false,
                replayed: 0,
                still_owed: 0,
                dead_letters_removed: 0,
                dead_letters_kept: 0,
            });
        }
        let position = store.start_of_whole_batches(key, position).await?;
        let seek = Seek { position, time, forward: false };
        let replayed = store.count_events_between(&key.topic, &seek.position, cursor).await?
            + store.count_legacy_passed_by(subscription, time, false).await?;
        let (dead_letters_removed, dead_letters_kept) =
            store.count_dead_letters_in_range(key, &seek).await?;
        Ok(Self {
            // An interrupted replay has moved the cursor back already, and must be finished.
            nothing_to_replay: replayed + dead_letters_removed == 0
                && subscription.seek().is_none(),
            still_owed: count_owed_before(store, subscription, &seek).await?,
            seek,
            replayed,
            skipped: 0,
            dead_letters_removed,
            dead_letters_kept,
        })
    }

    pub fn is_forward(&self) -> bool {
        self.seek.forward
    }

    /// The subscription has not yet come to any event from that time on, so nothing will change.
    pub fn has_nothing_to_replay(&self) -> bool {
        self.nothing_to_replay
    }

    /// Records the seek and returns once it is finished, by a leading worker or else here.
    /// `progress` is told how many more deliveries were deleted here.
    pub async fn carry_out(
        &self,
        store: &Store,
        subscription: &Subscription,
        mut progress: impl FnMut(u64),
    ) -> Result<()> {
        if self.nothing_to_replay {
            return Ok(());
        }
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
                // The next leader may start much later, and would take late commits for Node's work.
                if seen.inherited.is_some() {
                    match store.record_earlier_work(seen, SETTLE_LAG, || true).await? {
                        Some(leading) => seen = leading,
                        None => continue,
                    }
                }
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

/// The owed events before the seek's target, whether they have been discovered or not.
async fn count_owed_before(store: &Store, subscription: &Subscription, seek: &Seek) -> Result<u64> {
    let Subscription { key, cursor, .. } = subscription;
    let skip = Seek { forward: true, ..seek.clone() };
    Ok(store.count_events_between(&key.topic, cursor, &skip.position).await?
        + store.count_doomed(key, &skip, &[Pending, Processing]).await?
        + store.count_legacy_passed_by(subscription, skip.time, true).await?)
}

/// Node would go on discovering from the cursor that it holds in memory.
fn refuse_node_leader(store: &Store, subscription: &Subscription) -> Result<()> {
    if subscription.lease.is_held(store.now()) && !subscription.lease.ours {
        return Err(Error::NodeLeads(subscription.key.clone()));
    }
    Ok(())
}
