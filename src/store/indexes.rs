//! The indexes: Node Pulse's nine, and ours beside them. None is ever dropped here.

use std::time::Duration;

use bson::{Bson, Document, doc};
use tokio::time::{Instant, sleep};

use super::{
    CALL_DEADLINE, Collection, Error, Result, Store,
    collection::Cursor,
    deliveries::DeliveryStatus::{DeadLetter, Pending, Processing},
    query::{Keys, merged},
};

pub(super) const BY_ID: Keys = Keys(&["_id"]);
const BY_EXPIRY: Keys = Keys(&["expiresAt"]);
pub(super) const BY_GROUP_AND_TOPIC: Keys = Keys(&["consumerGroup", "topic"]);
pub(super) const EVENTS_BY_POSITION: Keys = Keys(&["topic", "sequence", "_id"]);
pub(super) const DELIVERIES_BY_EVENT: Keys = Keys(&["consumerGroup", "eventId"]);
pub(super) const DELIVERIES_BY_STATUS: Keys =
    Keys(&["consumerGroup", "topic", "status", "eventSequence", "eventId"]);
/// Only Node reads it. It has `topic` last, so a query would walk the locks of the group's other topics.
const PROCESSING_BY_DEADLINE: Keys = Keys(&["consumerGroup", "lockedUntil", "topic"]);
/// Node's pending index has `topic` last, so one topic's poll would walk its siblings' backlog.
pub(super) const PENDING_BY_DUE_TIME: Keys = Keys(&["consumerGroup", "topic", "nextAttemptAt"]);
/// Finds the batch that holds an event, whatever its status.
pub(super) const BATCHES_BY_SEQUENCE: Keys = Keys(&["consumerGroup", "topic", "eventSequence"]);
/// Finds the dead letters whose events have yet to be copied, or whose expiry is held back.
pub(super) const DEAD_LETTERS_BY_UPKEEP: Keys =
    Keys(&["consumerGroup", "topic", "eventsCopied", "expiresAt"]);
/// Allows one open head for each ordering key.
pub(super) const HEADS: Keys = Keys(&["consumerGroup", "topic", "headKey"]);

const NAMESPACE_NOT_FOUND: i32 = 26;

/// Each set includes the ones before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IndexSet {
    /// Those of the subscriptions and workers collections, which are small.
    Subscriptions,
    /// All that an unordered subscription needs.
    Unordered,
    /// Adds a unique index that limits how `deliveries` can be sharded, so it is made on demand.
    Ordered,
}

impl IndexSet {
    pub fn for_settings(settings: &crate::model::Settings) -> Self {
        if settings.ordering().is_some() { Self::Ordered } else { Self::Unordered }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum IndexState {
    Ready,
    Building,
    Missing,
    /// The named index stands in the way, for this reason.
    Incompatible {
        existing: String,
        problem: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IndexReport {
    pub collection: String,
    pub name: &'static str,
    pub state: IndexState,
    /// Node Pulse builds it too.
    pub in_node: bool,
    /// Backlogs are counted through it.
    pub counts_backlog: bool,
}

impl IndexReport {
    /// Fails if the index is incompatible.
    pub fn check(&self) -> Result<()> {
        match self.state.clone() {
            IndexState::Incompatible { existing: name, problem } => {
                Err(Error::IncompatibleIndex { collection: self.collection.clone(), name, problem })
            }
            _ => Ok(()),
        }
    }
}

struct Index {
    name: &'static str,
    keys: Keys,
    options: Document,
}

impl Index {
    /// Found by its keys as well as by its name: some exist under an older one.
    fn state(&self, listed: &[Document]) -> IndexState {
        let mut state = IndexState::Missing;
        for entry in listed {
            let spec = entry.get_document("spec").unwrap_or(entry);
            let existing = spec.get_str("name").unwrap_or_default();
            if existing != self.name && !same(spec.get("key"), Some(&self.keys.pattern().into())) {
                continue;
            }
            if let Some(problem) = self.mismatch(spec) {
                return IndexState::Incompatible { existing: existing.into(), problem };
            }
            let building = entry.contains_key("buildUUID");
            state = if building { IndexState::Building } else { IndexState::Ready };
        }
        state
    }

    fn mismatch(&self, actual: &Document) -> Option<String> {
        let expected = self.spec();
        let show = |value: Option<&Bson>| value.map_or("not set".into(), Bson::to_string);
        let options = ["unique", "expireAfterSeconds", "partialFilterExpression"];
        let never_set = ["sparse", "hidden", "collation"];
        ["key"].into_iter().chain(options).chain(never_set).find_map(|option| {
            let found = actual.get(option).filter(|value| **value != Bson::Boolean(false));
            let wanted = expected.get(option);
            (!same(found, wanted))
                .then(|| format!("{option} is {}, and should be {}", show(found), show(wanted)))
        })
    }

    fn spec(&self) -> Document {
        merged(doc! {"name": self.name, "key": self.keys.pattern()}, self.options.clone())
    }
}

/// Compares numbers by value, and fields in order.
fn same(left: Option<&Bson>, right: Option<&Bson>) -> bool {
    let json = |value: Option<&Bson>| {
        let raw = bson::RawBson::try_from(value?.clone()).ok()?;
        serde_json::to_string(&crate::model::json::Plain(raw.as_raw_bson_ref())).ok()
    };
    json(left) == json(right)
}

/// A status is part of the filter, so a head that Node finishes frees its key too.
pub(super) fn open_heads() -> Document {
    doc! {"headKey": {"$exists": true}, "status": {"$in": [Pending, Processing]}}
}

impl Store {
    fn expected_indexes(&self, set: IndexSet) -> Vec<(&Collection, Vec<Index>)> {
        let index = |name, keys, options| Index { name, keys, options };
        let ttl = |name| index(name, BY_EXPIRY, doc! {"expireAfterSeconds": 0});
        let unique = |name, keys| index(name, keys, doc! {"unique": true});
        let partial = |name, keys, only| index(name, keys, doc! {"partialFilterExpression": only});

        let by_lease = Keys(&["consumerGroup", "discoveryLockedUntil"]);
        let subscriptions = vec![
            unique("pulse_subscriptions_group_topic_unique", BY_GROUP_AND_TOPIC),
            index("pulse_subscriptions_discovery_lease", by_lease, doc! {}),
        ];
        let workers = vec![
            index("pulse_workers_group_topic", BY_GROUP_AND_TOPIC, doc! {}),
            ttl("pulse_workers_expires_at_ttl"),
        ];
        let events = vec![
            index("pulse_events_topic_sequence_id", EVENTS_BY_POSITION, doc! {}),
            ttl("pulse_events_expires_at_ttl"),
        ];
        let node_pending = Keys(&["consumerGroup", "nextAttemptAt", "createdAt", "topic"]);
        let batches = doc! {"eventIds": {"$exists": true}};
        let mut deliveries = vec![
            unique("pulse_deliveries_group_event_unique", DELIVERIES_BY_EVENT),
            index("pulse_deliveries_sequence_acquisition", DELIVERIES_BY_STATUS, doc! {}),
            partial("pulse_deliveries_v2_pending", node_pending, doc! {"status": Pending}),
            partial(
                "pulse_deliveries_v2_processing",
                PROCESSING_BY_DEADLINE,
                doc! {"status": Processing},
            ),
            ttl("pulse_deliveries_expires_at_ttl"),
            partial(
                "pulse_deliveries_topic_pending",
                PENDING_BY_DUE_TIME,
                doc! {"status": Pending},
            ),
            partial("pulse_deliveries_batches", BATCHES_BY_SEQUENCE, batches),
            partial(
                "pulse_deliveries_dead_letters",
                DEAD_LETTERS_BY_UPKEEP,
                doc! {"status": DeadLetter},
            ),
        ];
        if set == IndexSet::Ordered {
            let options = doc! {"unique": true, "partialFilterExpression": open_heads()};
            deliveries.push(index("pulse_deliveries_heads_unique", HEADS, options));
        }
        let mut all = vec![(&self.subscriptions, subscriptions), (&self.workers, workers)];
        if set > IndexSet::Subscriptions {
            all.extend([(&self.events, events), (&self.deliveries, deliveries)]);
        }
        all
    }

    /// An index that is being built is listed as `{spec, buildUUID}`.
    pub(super) async fn list_indexes(&self, collection: &Collection) -> Result<Vec<Document>> {
        let command = doc! {"listIndexes": collection.name(), "includeBuildUUIDs": true};
        let list =
            |it: mongodb::Database| async move { it.run_cursor_command(command).batch().await };
        match Cursor::open(self.link.clone(), CALL_DEADLINE, list).await {
            Ok(cursor) => cursor.documents().await,
            Err(error) if error.code() == Some(NAMESPACE_NOT_FOUND) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    /// The state of each index of the set. Changes nothing.
    pub async fn inspect_indexes(&self, set: IndexSet) -> Result<Vec<IndexReport>> {
        let mut reports = Vec::new();
        for (collection, indexes) in self.expected_indexes(set) {
            let listed = self.list_indexes(collection).await?;
            reports.extend(indexes.iter().map(|index| {
                IndexReport {
                    collection: collection.name().into(),
                    name: index.name,
                    state: index.state(&listed),
                    in_node: collection.name() != self.workers.name()
                        && ![
                            PENDING_BY_DUE_TIME,
                            BATCHES_BY_SEQUENCE,
                            DEAD_LETTERS_BY_UPKEEP,
                            HEADS,
                        ]
                        .contains(&index.keys),
                    counts_backlog: [EVENTS_BY_POSITION, DELIVERIES_BY_STATUS]
                        .contains(&index.keys),
                }
            }));
        }
        Ok(reports)
    }

    /// Validates what is there and builds what is missing. Returns when all are usable, which on
    /// a large collection takes as long as the build.
    pub async fn create_indexes(&self, set: IndexSet) -> Result<()> {
        let reports = self.inspect_indexes(set).await?;
        reports.iter().try_for_each(IndexReport::check)?;
        let ready = |index: &Index| {
            reports.iter().any(|it| it.name == index.name && it.state == IndexState::Ready)
        };
        for (collection, indexes) in self.expected_indexes(set) {
            let missing: Vec<_> = indexes.iter().filter(|it| !ready(it)).collect();
            if !missing.is_empty() {
                self.build(collection, &missing).await?;
            }
        }
        Ok(())
    }

    /// A build may take hours, so its call can have no fixed deadline. It counts as stalled once
    /// MongoDB has not listed it as running for the time of one.
    async fn build(&self, collection: &Collection, indexes: &[&Index]) -> Result<()> {
        let specs: Vec<_> = indexes.iter().map(|index| index.spec()).collect();
        // This joins a build that is already running.
        let command = doc! {"createIndexes": collection.name(), "indexes": specs};
        let pool = self.link.pool();
        let database = pool.database.clone();
        let create = async move { database.run_command(command).await };
        let create = self.link.call_on(pool, Duration::MAX, create);
        let watch = async {
            let mut last_seen = Instant::now();
            while last_seen.elapsed() < CALL_DEADLINE {
                sleep(CALL_DEADLINE / 4).await;
                let Ok(listed) = self.list_indexes(collection).await else { continue };
                let states: Vec<_> = indexes.iter().map(|index| index.state(&listed)).collect();
                if states.iter().all(|state| *state == IndexState::Ready) {
                    return Ok(());
                }
                if states.contains(&IndexState::Building) {
                    last_seen = Instant::now();
                }
            }
            Err(Error::NoAnswer(CALL_DEADLINE))
        };
        tokio::select! {
            created = create => created.map(drop),
            watched = watch => watched,
        }
    }
}
