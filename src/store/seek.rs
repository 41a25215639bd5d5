//! Moving a subscription to another place in its topic.
//!
//! The target is recorded on the subscription, and whoever holds the discovery lease carries it
//! out in place of discovering: a worker, or with none the command. So nothing races it, and any
//! leader finishes one that was interrupted.
//!
//! A replay deletes deliveries so that discovery makes them again from `events`. A dead letter with an
//! event that is left only as a copy could not be made again. So it stays, also once it has been
//! queued for a retry. An open delivery with an expired event stays too, so that the worker that ends
//! it puts the loss on record.

use std::collections::HashSet;

use bson::{DateTime, Document, RawDocument, doc};

use super::{
    DeliveryStatus::{self, DeadLetter, Pending, Processing, Success},
    Result, Store, Subscription,
    collection::{Cursor, Find},
    deliveries::{DELIVERY_POSITION, by_events, event_id_of, event_ids_of},
    indexes::{DELIVERIES_BY_EVENT, DELIVERIES_BY_STATUS, EVENTS_BY_POSITION},
    lease::{RELEASED, held_by},
    legacy::LegacyPosition,
    query::{PositionFields, by_key, collect, merged, statement},
    subscriptions::{CURSOR, INHERITED, SETTLED},
    success_lists::SUCCESS_LIST,
};
use crate::model::{EventId, LockToken, MAX_BATCH_SIZE, Position, SubscriptionKey};

const TARGET: PositionFields = PositionFields("sequence", "eventId");
const DELETE_BATCH: i64 = 2000;
/// A step takes no further delivery once it has this many events, since its queries name each one.
const STEP_EVENTS: usize = 20_000;
/// Set on a delivery that a replay has kept because one of its events has expired, with or without a
/// copy. The replay ends when its query finds nothing, so that query must leave these out. The field
/// is never removed, and later replays keep the delivery too until it has succeeded.
const KEPT_FOR_COPIES: &str = "keptForCopies";

#[derive(Debug, Clone, PartialEq)]
pub struct Seek {
    /// The target lies just after this position.
    pub position: Position,
    /// The same place, for events with no sequence.
    pub time: DateTime,
    /// Skips what is owed up to the position. Otherwise it replays what follows, and drops nothing.
    pub forward: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum SeekStep {
    Deleted(u64),
    /// Only deliveries in flight are left.
    Waiting,
    /// The lease is free again, whether this ended the seek or had already lost it.
    Over,
}

/// A delivery that lies in the range of a seek.
struct InRange {
    id: EventId,
    events: Vec<EventId>,
    succeeded: bool,
    open: bool,
    /// Those of its events that have a copy.
    copied: Vec<EventId>,
    /// A replay leaves it in place. See the top of this module.
    kept: bool,
}

impl Subscription {
    /// A seek that is recorded and not yet finished.
    pub fn seek(&self) -> Option<Seek> {
        let seek = self.document.get_document("seek").ok()?;
        Some(Seek {
            position: TARGET.read(seek)?,
            time: seek.get_datetime("time").ok()?,
            forward: seek.get_bool("forward").ok()?,
        })
    }
}

impl Seek {
    /// The update that records it.
    fn record(&self) -> Document {
        let rest = doc! {"time": self.time, "forward": self.forward};
        doc! {"$set": {"seek": merged(TARGET.write(&self.position), rest)}}
    }

    /// The deliveries that it removes, among those of these statuses: one filter for events with
    /// a sequence, and one for those without.
    fn doomed(&self, key: &SubscriptionKey, statuses: &[DeliveryStatus]) -> [Document; 2] {
        let (sequenced, created) = if self.forward {
            (DELIVERY_POSITION.between(&Position::start(), Some(&self.position)), "$lt")
        } else {
            (DELIVERY_POSITION.between(&self.position, None), "$gte")
        };
        let legacy = doc! {"eventSequence": null, "eventCreatedAt": {created: self.time}};
        let statuses =
            statuses.iter().filter(|it| !self.forward || [Pending, Processing].contains(it));
        let subject = merged(by_key(key), doc! {"status": {"$in": statuses.collect::<Vec<_>>()}});
        [sequenced, legacy].map(|range| merged(subject.clone(), range))
    }

    /// The update that puts the cursors and the mark there. It may be repeated.
    fn arrival(&self, subscription: &Subscription) -> (Document, Document) {
        let Subscription { cursor, settled, .. } = subscription;
        let (target, legacy) = (&self.position, LegacyPosition::before(self.time));
        if self.forward {
            let mut set = subscription.legacy_cursor().max(legacy).fields();
            if !target.is_start() {
                set.extend(merged(
                    CURSOR.write(cursor.max(target)),
                    SETTLED.write(settled.max(target)),
                ));
            }
            return (set, doc! {});
        }
        let mut set = subscription.legacy_cursor().min(legacy).fields();
        let mut unset = doc! {};
        // A cursor that is behind the target stays there, since the events between them are owed.
        let target = target.min(cursor);
        let inherited = subscription.inherited.clone().unwrap_or_else(Position::start);
        // Events may still appear between a mark and a target above it.
        for (fields, position) in
            [(CURSOR, target), (SETTLED, settled.min(target)), (INHERITED, target.min(&inherited))]
        {
            if position.is_start() {
                unset.extend(fields.ascending());
            } else {
                set.extend(fields.write(position));
            }
        }
        (set, unset)
    }
}

impl Store {
    /// Records a seek, replacing any other. False unless the last leader is one of ours.
    pub(crate) async fn record_seek(&self, seen: &Subscription, seek: &Seek) -> Result<bool> {
        let Some(token) = seen.lease.token.as_ref().filter(|_| seen.lease.ours) else {
            return Ok(false);
        };
        Ok(self.update_subscription(&seen.key, held_by(token), seek.record()).await?.is_some())
    }

    /// Carries out the recorded seek, for the holder of the lease, and frees the lease. After
    /// each step `go_on` is told how many deliveries it deleted.
    pub(crate) async fn finish_seek(
        &self,
        key: &SubscriptionKey,
        token: &LockToken,
        mut go_on: impl FnMut(u64) -> bool,
    ) -> Result<()> {
        loop {
            let deleted = match self.advance_seek(key, token).await? {
                SeekStep::Over => return Ok(()),
                SeekStep::Deleted(count) => count,
                SeekStep::Waiting => {
                    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
                    0
                }
            };
            if !go_on(deleted) {
                return self.release_lease(key, token).await;
            }
        }
    }

    /// One bounded step, which renews the lease. Uses the status index, then the unique one.
    async fn advance_seek(&self, key: &SubscriptionKey, token: &LockToken) -> Result<SeekStep> {
        let Some(subscription) = self.renew_lease(key, token).await? else {
            return Ok(SeekStep::Over);
        };
        let Some(seek) = subscription.seek() else {
            return self.release_lease(key, token).await.map(|()| SeekStep::Over);
        };
        let recorded = bson::Bson::try_from(
            subscription.document.get("seek")?.unwrap_or(bson::RawBsonRef::Null),
        )?;
        let guard = merged(held_by(token), doc! {"seek": recorded});
        // A batch across the target may have been made since the seek was planned. Discovery has
        // stopped now, so this is checked once more before the cursor goes back.
        if !seek.forward && seek.position < subscription.cursor {
            let position = self.start_of_whole_batches(key, seek.position.clone()).await?;
            if position < seek.position {
                self.update_subscription(key, guard, Seek { position, ..seek }.record()).await?;
                return Ok(SeekStep::Deleted(0));
            }
            self.split_success_list(key, &seek.position).await?;
            // An older check may have counted events that have deliveries by now. Once the cursor is
            // back, it would report the expired ones, and the worker that ends them would too.
            self.check_expiry(&subscription, std::time::Duration::ZERO).await?;
        }
        let (mut set, mut unset) = seek.arrival(&subscription);
        // The cursor goes back first: if this stops halfway, what it deleted is discovered again.
        if !seek.forward {
            let update = doc! {"$set": &set, "$unset": &unset};
            if self.update_subscription(key, guard.clone(), update).await?.is_none() {
                return Ok(SeekStep::Deleted(0));
            }
        }
        let mut doomed = seek.doomed(key, &DeliveryStatus::ALL);
        if !seek.forward {
            let kept = doc! {KEPT_FOR_COPIES: true, "status": {"$ne": Success}};
            doomed = doomed.map(|filter| doc! {"$and": [filter], "$nor": [&kept]});
        }
        let idle = doc! {"lockedUntil": {"$not": {"$gt": self.now()}}};
        for filter in &doomed {
            let filter = merged(filter.clone(), idle.clone());
            let mut cursor = self.find_in_range(filter.clone()).limit(DELETE_BATCH).await?;
            let found = self.next_in_range(key, &seek, &mut cursor).await?;
            if !found.is_empty() {
                return self.remove_in_range(key, &found, filter).await.map(SeekStep::Deleted);
            }
        }
        for filter in doomed {
            let filter = merged(filter, doc! {"eventId": {"$type": "string"}});
            if self.count(&self.deliveries, filter, DELIVERIES_BY_STATUS, 1).await? > 0 {
                return Ok(SeekStep::Waiting);
            }
        }
        // A new token: no write from before the seek can land, and the next leader starts afresh.
        let next = LockToken::generate();
        set.extend(doc! {
            "discoveryLockToken": &next, "settledToken": &next,
            "discoveryLockedUntil": RELEASED, "updatedAt": self.now(),
        });
        if seek.forward {
            set.extend(subscription.note_of_skip(&seek, self.now()));
        }
        unset.insert("seek", 1);
        let ended =
            self.update_subscription(key, guard, doc! {"$set": set, "$unset": unset}).await?;
        Ok(if ended.is_some() { SeekStep::Over } else { SeekStep::Deleted(0) })
    }

    fn find_in_range(&self, filter: Document) -> Find {
        let find = self.deliveries.find(filter).hint(DELIVERIES_BY_STATUS.hint());
        find.projection(doc! {"eventId": 1, "eventIds": 1, "status": 1, KEPT_FOR_COPIES: 1})
    }

    /// As many deliveries of [`Self::find_in_range`] as one step takes. Empty at the end.
    async fn next_in_range(
        &self,
        key: &SubscriptionKey,
        seek: &Seek,
        cursor: &mut Cursor,
    ) -> Result<Vec<InRange>> {
        let (mut found, mut count) = (Vec::new(), 0);
        while count < STEP_EVENTS && cursor.advance().await? {
            let delivery = cursor.current();
            let Some(id) = event_id_of(delivery) else { continue };
            let events = event_ids_of(delivery, &id);
            let is =
                |status: DeliveryStatus| delivery.get_str("status").ok() == Some(status.as_str());
            let (succeeded, open) = (is(Success), is(Pending) || is(Processing));
            let kept = delivery.get_bool(KEPT_FOR_COPIES).unwrap_or(false);
            count += events.len();
            found.push(InRange { id, events, succeeded, open, copied: Vec::new(), kept });
        }
        if found.is_empty() {
            return Ok(found);
        }
        let events: Vec<_> = found.iter().flat_map(|it| &it.events).collect();
        let copied: HashSet<_> = self.copied(key, &events).await?.into_iter().collect();
        let may_stay = |it: &InRange| !seek.forward && !it.succeeded;
        let is_needed =
            |it: &InRange, id: &EventId| may_stay(it) && (it.open || copied.contains(id));
        let needed = found.iter().flat_map(|it| it.events.iter().filter(|id| is_needed(it, id)));
        let stored = self.still_stored(&needed.collect::<Vec<_>>()).await?;
        for it in &mut found {
            it.copied = it.events.iter().filter(|id| copied.contains(id)).cloned().collect();
            let lacks_event = it.events.iter().any(|id| is_needed(it, id) && !stored.contains(id));
            it.kept = lacks_event || it.kept && may_stay(it);
        }
        Ok(found)
    }

    /// Deletes the deliveries that still match `filter`, with their copies, but marks those that a
    /// replay keeps. Returns how many it deleted.
    async fn remove_in_range(
        &self,
        key: &SubscriptionKey,
        found: &[InRange],
        filter: Document,
    ) -> Result<u64> {
        let (kept, removed): (Vec<_>, Vec<_>) = found.iter().partition(|it| it.kept);
        let these = |deliveries: &[&InRange]| by_events(key, deliveries.iter().map(|it| &it.id));
        if !kept.is_empty() {
            let mark = doc! {"$set": {KEPT_FOR_COPIES: true}};
            self.update_deliveries(vec![statement(these(&kept), mark, DELIVERIES_BY_EVENT)])
                .await?;
        }
        // The copies go first, since nothing leads to them once their deliveries are gone.
        let copies: Vec<_> = removed.iter().flat_map(|it| &it.copied).collect();
        if !copies.is_empty() {
            self.delete_copies(key, copies).await?;
        }
        let still = doc! {"$and": [these(&removed), filter]};
        self.deliveries.delete_many(still, DELIVERIES_BY_EVENT).await
    }

    /// How many events are in the dead letters that a replay removes, and in those that it keeps.
    pub(crate) async fn count_dead_letters_in_range(
        &self,
        key: &SubscriptionKey,
        seek: &Seek,
    ) -> Result<(u64, u64)> {
        let (mut removed, mut kept) = (0, 0);
        for filter in seek.doomed(key, &[DeadLetter]) {
            let mut cursor = self.find_in_range(filter).batch_size(DELETE_BATCH as u32).await?;
            while let found @ [_, ..] = &self.next_in_range(key, seek, &mut cursor).await?[..] {
                for letter in found {
                    let count = if letter.kept { &mut kept } else { &mut removed };
                    *count += letter.events.len() as u64;
                }
            }
        }
        Ok((removed, kept))
    }

    /// Of these statuses, how many events are in the deliveries that the seek removes.
    pub(crate) async fn count_doomed(
        &self,
        key: &SubscriptionKey,
        seek: &Seek,
        statuses: &[DeliveryStatus],
    ) -> Result<u64> {
        let mut events = 0;
        for filter in seek.doomed(key, statuses) {
            events += self.count_held_events(filter, DELIVERIES_BY_STATUS).await?;
        }
        Ok(events)
    }

    /// Uses the position index.
    pub(crate) async fn count_events_between(
        &self,
        topic: &str,
        after: &Position,
        through: &Position,
    ) -> Result<u64> {
        // MongoDB counts a plain range without reading its keys.
        let mut count = 0;
        for range in super::events::EVENT_POSITION.ranges(after, through) {
            let filter = merged(doc! {"topic": topic}, range);
            count += self.count(&self.events, filter, EVENTS_BY_POSITION, u64::MAX).await?;
        }
        Ok(count)
    }

    /// A batch is removed whole, so a replay starts at the first event of one that spans its target.
    pub(crate) async fn start_of_whole_batches(
        &self,
        key: &SubscriptionKey,
        mut target: Position,
    ) -> Result<Position> {
        while !target.is_start() {
            let firsts = self.members_after(key, &target, 1000, 1).await?;
            let mut events = self.load_event_times(&firsts.iter().collect::<Vec<_>>()).await?;
            if events.len() < firsts.len() {
                // A first event has expired, but others of its batch may still be owed.
                let members = self.members_after(key, &target, 10, MAX_BATCH_SIZE).await?;
                events.extend(self.load_event_times(&members.iter().collect::<Vec<_>>()).await?);
            }
            let first = events.into_iter().map(|it| it.position).min();
            match first.map(|first| Position { event_id: "".into(), ..first }) {
                Some(before) if before < target => target = before,
                _ => break,
            }
        }
        Ok(target)
    }

    /// The first `members` events of each batch among the earliest `deliveries` after a position.
    /// Uses the status index.
    async fn members_after(
        &self,
        key: &SubscriptionKey,
        after: &Position,
        deliveries: i64,
        members: u32,
    ) -> Result<Vec<EventId>> {
        let all = doc! {"status": {"$in": DeliveryStatus::ALL.as_slice()}, SUCCESS_LIST: null};
        let all = merged(by_key(key), all);
        let find = self
            .deliveries
            .find(merged(all, DELIVERY_POSITION.between(after, None)))
            .hint(DELIVERIES_BY_STATUS.hint())
            .sort(DELIVERY_POSITION.ascending())
            .projection(doc! {"eventId": 1, "eventIds": {"$slice": members}})
            .limit(deliveries);
        let ids = |batch: &RawDocument| {
            let ids = batch.get_array("eventIds").ok()?.into_iter();
            Some(ids.filter_map(|id| Some(id.ok()?.as_str()?.into())).collect::<Vec<EventId>>())
        };
        Ok(collect(find.await?, ids).await?.concat())
    }
}
