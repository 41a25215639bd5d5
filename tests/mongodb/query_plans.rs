//! What a subscription's queries examine does not grow with the other subscriptions of its database.
//!
//! A hinted query never scans a collection, however much of an index it reads. So this test bounds
//! the keys and documents of every query, among neighbours that each have more than the bound.

use std::{collections::BTreeSet, time::Duration};

use bson::{DateTime, Document, Timestamp, doc};
use futures::{FutureExt, TryStreamExt};
use pulse::{
    HandlerError, Listener, Received,
    model::SubscriptionKey,
    store::{BACKLOG_COUNT_LIMIT, Store},
};

use crate::support::*;

/// Each subscription under test has about twenty events.
const MOST_EXAMINED: i64 = 150;
/// Each neighbour has this many deliveries of each kind, and this many events.
const OF_EACH_KIND: u32 = 200;
const TOPICS: [&str; 4] = [TOPIC, "ordered", "keyed", "batches"];

/// Other groups on the same topics, and other topics of the same group. Their names sort on both
/// sides of those under test.
fn neighbours() -> Vec<SubscriptionKey> {
    let groups =
        ["audit", "shipping"].map(|group| TOPICS.map(|it| SubscriptionKey::new(group, it)));
    let topics = ["accounts", "refunds"].map(|topic| SubscriptionKey::new(GROUP, topic));
    groups.into_iter().flatten().chain(topics).collect()
}

async fn make_busy(db: &TestDb, key: &SubscriptionKey) {
    let now = DateTime::now();
    let in_hours = |hours: i64| now.saturating_add_millis(hours * 3_600_000);
    let held = DateTime::parse_rfc3339_str("9999-12-31T00:00:00Z").unwrap();
    let kinds = [
        doc! {"status": "v2-pending", "nextAttemptAt": in_hours(-1)},
        doc! {"status": "v2-pending", "nextAttemptAt": in_hours(1)},
        doc! {"status": "v2-processing", "lockedUntil": in_hours(-1)},
        doc! {"status": "v2-processing", "lockedUntil": now.saturating_add_millis(600_000)},
        doc! {"status": "v2-success", "expiresAt": held},
        doc! {"status": "v2-success", "expiresAt": in_hours(1), "eventIds": ["a", "b"]},
        doc! {"status": "v2-error", "expiresAt": held},
        doc! {"status": "v2-error", "expiresAt": in_hours(1)},
    ];
    let time = (now.timestamp_millis() / 1000) as u32;
    let (group, topic) = (&key.consumer_group, &key.topic);
    let id = || uuid::Uuid::now_v7().to_string();
    let deliveries = kinds.iter().flat_map(|kind| {
        (1..=OF_EACH_KIND).map(move |increment| {
            let mut delivery = doc! {
                "_id": id(), "consumerGroup": group, "topic": topic, "eventId": id(),
                "eventSequence": Timestamp { time, increment }, "createdAt": now, "attempt": 1,
            };
            delivery.extend(kind.clone());
            // MongoDB skips a run of equal keys in one step, which real deadlines would not allow.
            for name in ["nextAttemptAt", "lockedUntil"] {
                if let Ok(time) = delivery.get_datetime_mut(name) {
                    *time = time.saturating_add_millis(increment.into());
                }
            }
            delivery
        })
    });
    db.collection("deliveries").insert_many(deliveries).await.unwrap();
    let report = |_| doc! {"consumerGroup": group, "topic": topic, "expiresAt": in_hours(1)};
    db.collection("workers").insert_many((0..OF_EACH_KIND).map(report)).await.unwrap();
    if !TOPICS.contains(&topic.as_str()) {
        db.publish_to(topic, 0..OF_EACH_KIND).await;
    }
    db.store.declare_subscription(key, &quick().settings).await.unwrap();
}

fn listeners() -> [Listener; 4] {
    let [single, ordered, keyed, mut batches] = TOPICS.map(|topic| {
        let mut listener = Listener { topic: topic.into(), ..settling_in(Duration::from_secs(4)) };
        listener.tuning.lock_timeout = Duration::from_secs(3);
        // Shorter than the events' retention, so that finished deliveries are held.
        listener.tuning.history_retention = Some(Duration::from_hours(1));
        listener
    });
    // Small, so that most batches succeed. Failures in a row would be taken for an outage.
    batches.settings.batch_size = Some(2);
    [single, ordered.ordered(true), keyed.ordering_key("data.n".parse().unwrap()), batches]
}

/// What the operator reads on each pass.
async fn observe(store: &Store, key: &SubscriptionKey) {
    let subscription = store.subscription(key).await.unwrap().unwrap();
    store.backlog(&subscription, BACKLOG_COUNT_LIMIT).await.unwrap();
    store.node_consumer_active(&subscription).await.unwrap();
    store.needs_migration(&subscription).await.unwrap();
    store.check_expiry(&subscription, Duration::ZERO).await.unwrap();
    store.restore_problem(&subscription).await.unwrap();
    store.worker_reports(key).await.unwrap();
    store.has_live_lock(key).await.unwrap();
}

async fn run(db: &TestDb, topic: &str, args: &[&str]) {
    let output =
        db.command(args).args(["--group", GROUP, "--topic", topic]).output().await.unwrap();
    assert!(output.status.success(), "{args:?}: {output:?}");
}

/// Delivers with retries, lock renewals, dead letters and a late commit, and runs every command.
async fn exercise(db: &TestDb) {
    let (pulse, inbox) = (db.pulse().await, Inbox::default());
    let answer = async |event: Received<Numbered>| match (event.data.n, event.attempt) {
        (1, 1) => Err("once".into()),
        (2, 1) => tokio::time::sleep(Duration::from_millis(1200)).map(Ok).await,
        (7 | 17, _) => Err(HandlerError::reject("never")),
        _ => Ok(()),
    };
    let mut late = db.begin_publish(0).await;
    let mut published = Vec::new();
    for listener in listeners() {
        published.push(db.publish_to(&listener.topic, 1..20).await);
        let key = SubscriptionKey::new(GROUP, &listener.topic);
        db.store.declare_subscription(&key, &listener.settings).await.unwrap();
        observe(pulse.store(), &key).await;
        inbox.subscribe(&pulse, listener, answer).await;
    }
    inbox.wait_calls(1).await;
    late.commit_transaction().await.unwrap();
    let own = |more: Document| {
        doc! {"$and": [{"consumerGroup": GROUP, "topic": {"$in": TOPICS.as_slice()}}, more]}
    };
    let in_a_day = DateTime::now().saturating_add_millis(24 * 3_600_000);
    for (what, filter, count) in [
        ("released dead letters", doc! {"status": "v2-error", "expiresAt": {"$lt": in_a_day}}, 8),
        ("other deliveries", doc! {"status": {"$in": ["v2-pending", "v2-success"]}}, 0),
    ] {
        until_equal(what, count, async || db.count("deliveries", own(filter.clone())).await).await;
    }
    for (topic, ids) in TOPICS.into_iter().zip(&published) {
        observe(pulse.store(), &SubscriptionKey::new(GROUP, topic)).await;
        let (dead, other_dead) = (ids[6].as_str(), ids[16].as_str());
        db.collection("events").delete_one(doc! {"_id": dead}).await.unwrap();
        for args in [
            &["status"][..],
            &["doctor"],
            &["history"],
            &["history", "--status=error", "--since=1h"],
            &["history", "--lock-state=expired"],
            &["history", "--event", dead],
            &["history", "--event", ids[10].as_str()],
            &["dead-letters", "list", "--error=never"],
            &["dead-letters", "show", "--id", dead],
            &["dead-letters", "discard", "--id", dead, "--yes"],
            &["dead-letters", "retry", "--id", other_dead, "--yes"],
            &["dead-letters", "retry", "--all", "--yes"],
        ] {
            run(db, topic, args).await;
        }
    }
    pulse.close().await;
    for topic in TOPICS {
        for to in ["1h", "earliest", "latest"] {
            run(db, topic, &["seek", "--to", to, "--yes"]).await;
        }
    }
}

#[tokio::test]
async fn no_query_examines_the_documents_of_other_subscriptions() {
    let db = TestDb::new().await;
    db.publisher().await;
    for key in neighbours() {
        make_busy(&db, &key).await;
    }
    db.store.create_indexes(pulse::store::IndexSet::Ordered).await.unwrap();
    db.db.create_collection("system.profile").capped(true).size(200 << 20).await.unwrap();
    db.db.run_command(doc! {"profile": 2}).await.unwrap();
    exercise(&db).await;
    db.db.run_command(doc! {"profile": 0}).await.unwrap();

    // The test's own connection has no name. A change stream is no query: it reads the whole oplog.
    let ours = doc! {
        "appName": db.db.name(), "keysExamined": {"$exists": true},
        "command.pipeline.$changeStream": {"$exists": false},
        "originatingCommand.pipeline.$changeStream": {"$exists": false},
    };
    let profile = db.db.collection::<Document>("system.profile");
    let queries: Vec<_> = profile.find(ours).await.unwrap().try_collect().await.unwrap();
    let (mut plans, mut excessive) = (BTreeSet::new(), std::collections::BTreeMap::new());
    for query in &queries {
        let number = |name| query.get_i32(name).map(i64::from).or(query.get_i64(name)).unwrap_or(0);
        let (keys, documents) = (number("keysExamined"), number("docsExamined"));
        let (plan, command) = (
            query.get_str("planSummary").unwrap_or_default(),
            query.get_document("command").unwrap(),
        );
        if keys.max(documents) > MOST_EXAMINED {
            let kind = (plan, command.keys().next());
            excessive.insert(kind, format!("{keys} keys and {documents} documents: {command}"));
        }
        let is_sweep = command.get_document("projection").ok() == Some(&doc! {"sequence": 1});
        assert!(!is_sweep || documents == 0, "a sweep read events: {query}");
        plans.insert(plan);
    }
    assert!(excessive.is_empty(), "{}", Vec::from_iter(excessive.into_values()).join("\n\n"));
    for key in ["headKey", "nextAttemptAt", "eventsCopied", "topic: 1, eventSequence", "sequence"] {
        assert!(plans.iter().any(|plan| plan.contains(key)), "no query used {key}: {plans:?}");
    }
}
