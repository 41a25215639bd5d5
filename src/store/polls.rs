//! Asks which of many subscriptions have anything to do, so that quiet ones need no queries of their own.
//!
//! An answer is only a reason to look. It may name a subscription that has nothing after all, and it
//! never leaves out one that has.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::Hash,
    sync::Arc,
    time::Duration,
};

use bson::{DateTime, Document, RawDocument, doc};
use mongodb::options::ReadConcern;
use parking_lot::Mutex;

use super::{
    DeliveryStatus::{DeadLetter, Pending, Processing, Success},
    Result, Store,
    collection::Find,
    indexes::{
        DEAD_LETTERS_BY_UPKEEP, DELIVERIES_BY_STATUS, EVENTS_BY_POSITION, PENDING_BY_DUE_TIME,
    },
    outcomes::EXPIRY_HELD,
    query::{Keys, collect, key_of, merged},
    shared_query::SharedQuery,
};
use crate::model::{Position, SubscriptionKey};

/// A query stops after this many matches. It is then repeated without the subscriptions that it found.
const PAGE: usize = 100;
/// When this many pages are full, so many subscriptions have work that all may as well look for theirs.
const MOST_PAGES: usize = 20;
/// Bounds the time that MongoDB takes to plan one query.
const MOST_QUESTIONS: usize = 500;
/// Events on different shards can have the same stamp, and one of them may commit late. Asking for such
/// an event doubles the cost, so that is left out once the stamp is this old.
const LONGEST_LATE_COMMIT: Duration = Duration::from_hours(1);

/// The kinds of delivery that can be asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Deliveries {
    PendingAndDueIn(Duration),
    Locked,
    /// Pending or locked.
    Open,
    Successes,
    #[cfg_attr(not(feature = "kubernetes"), expect(dead_code))]
    DeadLetters,
    /// Dead letters whose events have yet to be copied.
    Uncopied,
    /// Dead letters whose retention has yet to start.
    WithHeldExpiry,
}

impl Deliveries {
    pub(super) fn filter(self, now: DateTime) -> Document {
        match self {
            Self::PendingAndDueIn(time) => {
                doc! {"status": Pending, "nextAttemptAt": {"$lte": now.saturating_add_duration(time)}}
            }
            Self::Locked => doc! {"status": Processing},
            Self::Open => doc! {"status": {"$in": [Pending, Processing]}},
            Self::Successes => doc! {"status": Success},
            Self::DeadLetters => doc! {"status": DeadLetter},
            Self::Uncopied => {
                doc! {"status": DeadLetter, "eventsCopied": null, "eventId": {"$type": "string"}}
            }
            Self::WithHeldExpiry => doc! {
                "status": DeadLetter, "eventsCopied": {"$in": [null, true]}, "expiresAt": EXPIRY_HELD,
            },
        }
    }

    fn index(self) -> Keys {
        match self {
            Self::PendingAndDueIn(_) => PENDING_BY_DUE_TIME,
            Self::Locked | Self::Open | Self::Successes | Self::DeadLetters => DELIVERIES_BY_STATUS,
            Self::Uncopied | Self::WithHeldExpiry => DEAD_LETTERS_BY_UPKEEP,
        }
    }
}

/// A topic, and a position in it.
pub(super) type Place = (String, Position);

/// Its answer is those of the questions for which there is something.
type Poll<Question> = SharedQuery<Question, HashSet<Question>>;

#[derive(Default)]
pub(super) struct Polls {
    events: Poll<Place>,
    legacy_events: Poll<String>,
    deliveries: Mutex<HashMap<Deliveries, Arc<Poll<SubscriptionKey>>>>,
}

impl<Question: Clone + Eq + Hash + Send + Sync + 'static> Poll<Question> {
    /// A failure ends the wait too. The caller's own query then fails, and the caller deals with that.
    async fn until_found<Query>(
        &self,
        question: Question,
        interval: impl Fn() -> Duration,
        query: impl Fn(Vec<Question>) -> Query,
    ) where
        Query: Future<Output = Result<HashSet<Question>>> + Send + 'static,
    {
        while let Ok(found) = self.ask(question.clone(), interval(), &query).await
            && !found.contains(&question)
        {}
    }
}

/// The questions for which `find` finds a document. `answers` says whether a document, as `read` has
/// decoded it, is one for a question.
async fn answered<Question: Clone + Eq + Hash, Found>(
    questions: Vec<Question>,
    find: impl Fn(&[Question]) -> Find,
    read: impl Fn(&RawDocument) -> Option<Found>,
    answers: impl Fn(&Found, &Question) -> bool,
) -> Result<HashSet<Question>> {
    let mut answered = HashSet::new();
    for mut open in questions.chunks(MOST_QUESTIONS).map(<[_]>::to_vec) {
        for _ in 0..MOST_PAGES {
            let page = collect(find(&open).limit(PAGE as i64).await?, |it| Some(read(it))).await?;
            let before = open.len();
            for found in &page {
                // A document that cannot be read may be anybody's.
                let is_for = |it: &mut _| found.as_ref().is_none_or(|found| answers(found, it));
                answered.extend(open.extract_if(.., is_for));
            }
            if page.len() < PAGE {
                open.clear();
            }
            if open.is_empty() || open.len() == before {
                break;
            }
        }
        answered.extend(open);
    }
    Ok(answered)
}

impl Store {
    /// Returns when the topic may have an event after `cursor`. `interval` gives the longest wait for the
    /// next poll.
    pub(crate) async fn until_events(
        &self,
        topic: &str,
        cursor: &Position,
        interval: impl Fn() -> Duration,
    ) {
        let query = |places| self.clone().with_events(places);
        self.polls.events.until_found((topic.into(), cursor.clone()), interval, query).await;
    }

    /// Returns when the topic may have an event with no sequence.
    pub(crate) async fn until_legacy_events(&self, topic: &str, interval: Duration) {
        let query = |topics| self.clone().with_legacy_events(topics);
        self.polls.legacy_events.until_found(topic.into(), || interval, query).await;
    }

    /// Returns when the subscription may have a delivery of this kind.
    pub(crate) async fn until_deliveries(
        &self,
        key: &SubscriptionKey,
        kind: Deliveries,
        interval: impl Fn() -> Duration,
    ) {
        let poll = self.polls.deliveries.lock().entry(kind).or_default().clone();
        poll.until_found(key.clone(), interval, |keys| self.clone().with_deliveries(keys, kind))
            .await;
    }

    /// The places that have an event after them. It reads the position index alone. Grouping by topic
    /// would be cheaper, but reads every event once any `topic` has been an array.
    pub(super) async fn with_events(self, places: Vec<Place>) -> Result<HashSet<Place>> {
        let ranges = |(topic, Position { sequence, event_id }): &Place| {
            let later = doc! {"topic": topic, "sequence": {"$gt": sequence}};
            let stamped = DateTime::from_millis(i64::from(sequence.time) * 1000);
            let tied = (self.now().saturating_duration_since(stamped) < LONGEST_LATE_COMMIT)
                .then(|| doc! {"topic": topic, "sequence": sequence, "_id": {"$gt": event_id}});
            [later].into_iter().chain(tied)
        };
        let find = |places: &[Place]| {
            self.events
                .find(doc! {"$or": places.iter().flat_map(ranges).collect::<Vec<_>>()})
                .hint(EVENTS_BY_POSITION.hint())
                .projection(doc! {"_id": 0, "topic": 1, "sequence": 1})
                .read_concern(ReadConcern::majority())
        };
        let read = |event: &RawDocument| {
            Some((event.get_str("topic").ok()?.to_owned(), event.get_timestamp("sequence").ok()?))
        };
        answered(places, find, read, |found, (topic, after)| {
            found.0 == *topic && found.1 >= after.sequence
        })
        .await
    }

    /// Uses the position index.
    async fn with_legacy_events(self, topics: Vec<String>) -> Result<HashSet<String>> {
        let find = |topics: &[String]| {
            let find = self.events.find(doc! {"topic": {"$in": topics}, "sequence": null});
            find.hint(EVENTS_BY_POSITION.hint()).projection(doc! {"_id": 0, "topic": 1})
        };
        answered(topics, find, |event| event.get_str("topic").ok().map(String::from), String::eq)
            .await
    }

    pub(super) async fn with_deliveries(
        self,
        keys: Vec<SubscriptionKey>,
        kind: Deliveries,
    ) -> Result<HashSet<SubscriptionKey>> {
        let find = |keys: &[SubscriptionKey]| {
            let mut topics = BTreeMap::<_, Vec<_>>::new();
            keys.iter()
                .for_each(|it| topics.entry(&it.consumer_group).or_default().push(&it.topic));
            let of_group = |(group, topics): (_, Vec<_>)| {
                let these = doc! {"consumerGroup": group, "topic": {"$in": topics}};
                merged(these, kind.filter(self.now()))
            };
            self.deliveries
                .find(doc! {"$or": topics.into_iter().map(of_group).collect::<Vec<_>>()})
                .hint(kind.index().hint())
                .projection(doc! {"_id": 0, "consumerGroup": 1, "topic": 1})
        };
        answered(keys, find, key_of, SubscriptionKey::eq).await
    }
}
