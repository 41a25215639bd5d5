//! Copies of the events of dead letters, which would otherwise expire before the dead letters do.
//!
//! A copy is a document in `deliveries`, where workers may already write, with the status
//! `event-copy`, which no query of Node's matches. It is apart from its dead letter because an event
//! can fill a document. A dead letter has `eventsCopied` once its copies exist and expire with it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use bson::{DateTime, Document, doc};

use super::{
    DeadLetter, Deliveries, READ_BUDGET_BYTES, Result, Store,
    collection::Cursor,
    dead_letters::still_dead,
    deliveries::by_events,
    events::with_ids,
    indexes::{BY_ID, DEAD_LETTERS_BY_UPKEEP, DELIVERIES_BY_EVENT},
    outcomes::EXPIRY_HELD,
    query::{by_key, collect, merged, statement},
};
use crate::model::{DEFAULT_EVENT_RETENTION, EventId, SubscriptionKey};

const STATUS: &str = "event-copy";
/// Put before the event's id, to keep a copy apart from the event's delivery in the unique index.
const ID_PREFIX: &str = "\0copy:";

/// One round copies about this many events, and this many bytes.
const ROUND_EVENTS: usize = 1000;
const ROUND_BYTES: usize = 4 * READ_BUDGET_BYTES;

/// How long a copy is kept while it is not known when its delivery will go. A delivery can be deleted
/// without its copies, and nothing but their own expiry removes them then.
const LIFETIME_IF_UNKNOWN: Duration = Duration::from_hours(2160);

fn copies_of<'a>(key: &SubscriptionKey, ids: impl IntoIterator<Item = &'a EventId>) -> Document {
    let ids: Vec<EventId> =
        ids.into_iter().map(|id| format!("{ID_PREFIX}{id}")[..].into()).collect();
    merged(by_events(key, &ids), doc! {"status": STATUS})
}

/// A statement for each dead letter, which keeps a statement small whatever the size of the batches.
fn expire_copies(key: &SubscriptionKey, letter: &DeadLetter, at: Option<DateTime>) -> Document {
    let update = match at {
        Some(at) => doc! {"$set": {"expiresAt": at}},
        None => doc! {"$unset": {"expiresAt": ""}},
    };
    statement(copies_of(key, &letter.event_ids), update, DELIVERIES_BY_EVENT)
}

/// MongoDB's limit on a document, less what a copy adds to its event.
fn fits_a_copy(key: &SubscriptionKey, id: &EventId, size: usize) -> bool {
    let names = 2 * (key.consumer_group.len() + id.as_str().len()) + key.topic.len();
    size + names + 256 <= 16 << 20
}

impl Store {
    /// Makes the copies for some of the dead letters that lack them, whoever made those. True if
    /// there may be more to do.
    pub async fn copy_events_of_dead_letters(&self, key: &SubscriptionKey) -> Result<bool> {
        let (letters, mut more) = self.dead_letters_without_copies(key).await?;
        if letters.is_empty() {
            return Ok(false);
        }
        let _turn = self.cleanup_turn.lock().await;
        let ids: Vec<_> = letters.iter().flat_map(|(letter, _)| &letter.event_ids).collect();
        let events = self.load_event_times(&ids).await?;
        let events: HashMap<_, _> = events.iter().map(|it| (&it.position.event_id, it)).collect();
        let (mut wanted, mut bytes) = (Vec::new(), 0);
        let (mut expiries, mut finished) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (letter, expiry) in &letters {
            if bytes >= ROUND_BYTES {
                more = true;
                break;
            }
            for stored in letter.event_ids.iter().filter_map(|id| events.get(id)) {
                let id = &stored.position.event_id;
                let expires = stored.event.as_ref().ok().and_then(|event| event.expires_at);
                if expires.is_none_or(|expires| expiry.is_some_and(|expiry| expiry <= expires)) {
                    continue;
                }
                if fits_a_copy(key, id, stored.size) {
                    wanted.push(id);
                    bytes += stored.size;
                } else {
                    tracing::warn!(subscription = %key, event = %id, "an event is too large to copy");
                }
            }
            let at = expiry.map(|at| if at == EXPIRY_HELD { self.expiry_if_unknown() } else { at });
            expiries.push(expire_copies(key, letter, at));
            finished.entry(*expiry).or_default().push(&letter.event_id);
        }
        self.copy_events(key, &wanted).await?;
        self.update_deliveries(expiries).await?;
        let finished = finished.into_iter().map(|(expiry, ids)| {
            let unchanged = merged(still_dead(key, ids), doc! {"expiresAt": expiry});
            statement(unchanged, doc! {"$set": {"eventsCopied": true}}, DELIVERIES_BY_EVENT)
        });
        Ok(self.update_deliveries(finished.collect()).await? > 0 && more)
    }

    fn expiry_if_unknown(&self) -> DateTime {
        self.now().saturating_add_duration(LIFETIME_IF_UNKNOWN)
    }

    /// Each comes with its stored `expiresAt`. Also says whether there may be more.
    async fn dead_letters_without_copies(
        &self,
        key: &SubscriptionKey,
    ) -> Result<(Vec<(DeadLetter, Option<DateTime>)>, bool)> {
        let uncopied = Deliveries::Uncopied.filter(self.now());
        let find = self.deliveries.find(merged(by_key(key), uncopied));
        let find = find.projection(doc! {"eventId": 1, "eventIds": 1, "expiresAt": 1});
        let mut found = find.hint(DEAD_LETTERS_BY_UPKEEP.hint()).limit(ROUND_EVENTS as i64).await?;
        let (mut letters, mut events) = (Vec::new(), 0);
        while events < ROUND_EVENTS && found.advance().await? {
            if let Some(letter) = DeadLetter::decode(key, found.current()) {
                events += letter.event_ids.len();
                letters.push((letter, found.current().get_datetime("expiresAt").ok()));
            }
        }
        Ok((letters, events >= ROUND_EVENTS))
    }

    /// MongoDB makes the copies itself, so no payload passes through this process.
    async fn copy_events(&self, key: &SubscriptionKey, ids: &[&EventId]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let SubscriptionKey { consumer_group: group, topic } = key;
        let id_after =
            |prefix: &str| doc! {"$concat": [{"$literal": prefix}, {"$toString": "$_id"}]};
        let stages = [
            doc! {"$match": with_ids(ids)},
            doc! {"$replaceWith": {
                // This sorts before every UUID, so a search for the newest deliveries meets no copy.
                "_id": id_after(&format!("#copy:{}:{group}:", group.len())),
                "consumerGroup": {"$literal": group},
                "topic": {"$literal": topic},
                "eventId": id_after(ID_PREFIX),
                "status": STATUS,
                "expiresAt": self.expiry_if_unknown(),
                "event": "$$ROOT",
            }},
            doc! {"$merge": {
                "into": self.deliveries.name(),
                "on": ["consumerGroup", "eventId"],
                "whenMatched": "replace",
            }},
        ];
        self.events.aggregate(stages).hint(BY_ID.hint()).await.map(drop)
    }

    /// The copied events, in the form in which `events` held them.
    pub(super) async fn find_copies(
        &self,
        key: &SubscriptionKey,
        ids: &[&EventId],
    ) -> Result<Cursor> {
        let copies = merged(copies_of(key, ids.iter().copied()), by_key(key));
        let stages = [doc! {"$match": copies}, doc! {"$replaceWith": "$event"}];
        self.deliveries.aggregate(stages).hint(DELIVERIES_BY_EVENT.hint()).await
    }

    /// Which of these events are still stored, or have a copy.
    pub(crate) async fn replayable(
        &self,
        key: &SubscriptionKey,
        ids: &[&EventId],
    ) -> Result<HashSet<EventId>> {
        let mut found = self.still_stored(ids).await?;
        let gone: Vec<_> = ids.iter().copied().filter(|id| !found.contains(id)).collect();
        found.extend(self.copied(key, &gone).await?);
        Ok(found)
    }

    /// Which of these events are still in `events`.
    pub(super) async fn still_stored(&self, ids: &[&EventId]) -> Result<HashSet<EventId>> {
        Ok(self.load_event_times(ids).await?.into_iter().map(|it| it.position.event_id).collect())
    }

    /// Which of these events have a copy.
    pub(super) async fn copied(
        &self,
        key: &SubscriptionKey,
        ids: &[&EventId],
    ) -> Result<Vec<EventId>> {
        let copies = copies_of(key, ids.iter().copied());
        let find = self.deliveries.find(copies).hint(DELIVERIES_BY_EVENT.hint());
        collect(find.projection(doc! {"eventId": 1}).await?, |copy| {
            Some(EventId::from(copy.get_str("eventId").ok()?.strip_prefix(ID_PREFIX)?))
        })
        .await
    }

    /// A replay gets at least as long to be delivered as a new event does. A copy with no expiry gets
    /// one, since it is not deleted when the replay succeeds.
    pub(super) async fn keep_copies_for_replay(
        &self,
        key: &SubscriptionKey,
        letters: &[&DeadLetter],
    ) -> Result<()> {
        let earliest = self.now().saturating_add_duration(DEFAULT_EVENT_RETENTION);
        let stored = doc! {"$ifNull": ["$expiresAt", self.expiry_if_unknown()]};
        let update = vec![doc! {"$set": {"expiresAt": {"$max": [stored, earliest]}}}];
        let copies = copies_of(key, letters.iter().flat_map(|letter| &letter.event_ids));
        self.update_deliveries(vec![statement(copies, update, DELIVERIES_BY_EVENT)]).await.map(drop)
    }

    pub(super) async fn delete_copies(
        &self,
        key: &SubscriptionKey,
        ids: impl IntoIterator<Item = &EventId>,
    ) -> Result<()> {
        self.deliveries.delete_many(copies_of(key, ids), DELIVERIES_BY_EVENT).await.map(drop)
    }
}
