//! No recurring query scans a collection or sorts in memory.

use std::{collections::BTreeSet, time::Duration};

use bson::{Document, doc};
use futures::{FutureExt, TryStreamExt};
use pulse::Received;

use crate::support::*;

#[tokio::test]
async fn every_query_of_workers_and_of_the_backlog_uses_an_index() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    db.db.create_collection("system.profile").capped(true).size(200 << 20).await.unwrap();
    db.db.run_command(doc! {"profile": 2}).await.unwrap();

    let on = |topic: &str| {
        let mut listener =
            pulse::Listener { topic: topic.into(), ..settling_in(Duration::from_secs(20)) };
        listener.tuning.lock_timeout = Duration::from_secs(3);
        listener
    };
    let mut batches = on("batches");
    batches.settings.batch_size = Some(5);
    let keyed = on("keyed").ordering_key("data.n".parse().unwrap());
    let answer = async |event: Received<Numbered>| match (event.data.n, event.attempt) {
        (1, 1) => Err("once".into()),
        (2, 1) => tokio::time::sleep(Duration::from_secs(2)).map(Ok).await,
        _ => Ok(()),
    };
    let mut late = db.begin_publish(0).await;
    for listener in [on(TOPIC), on("ordered").ordered(true), keyed, batches] {
        db.publish_to(&listener.topic, 1..20).await;
        inbox.subscribe(&pulse, listener, answer).await;
    }
    let successes =
        async |topic| db.count("deliveries", doc! {"topic": topic, "status": "v2-success"}).await;
    until_equal("successes", 19, async || successes(TOPIC).await).await;
    late.commit_transaction().await.unwrap();
    until_equal("the backlog", 0, async || db.backlog().await.total()).await;
    db.store.node_consumer_active(&db.subscription().await).await.unwrap();
    db.store.worker_reports(&db.key()).await.unwrap();
    until_equal("cleanup", 0, async || successes(TOPIC).await).await;
    pulse.close().await;
    db.db.run_command(doc! {"profile": 0}).await.unwrap();

    // Leaves out the test's own counts, which the driver groups as `n`.
    let ours =
        doc! {"planSummary": {"$exists": true}, "command.pipeline.$group.n": {"$exists": false}};
    let profile = db.db.collection::<Document>("system.profile");
    let queries: Vec<_> = profile.find(ours).await.unwrap().try_collect().await.unwrap();
    let mut plans = BTreeSet::new();
    for query in &queries {
        let plan = query.get_str("planSummary").unwrap();
        assert!(!plan.contains("COLLSCAN") && !query.contains_key("hasSortStage"), "{query}");
        plans.insert(plan);
    }
    let sweeps = |more| {
        profile.count_documents(doc! {"$and": [{"command.projection": {"sequence": 1}}, more]})
    };
    assert!(sweeps(doc! {"nreturned": {"$gt": 1}}).await.unwrap() > 0);
    assert_eq!(sweeps(doc! {"docsExamined": {"$gt": 0}}).await.unwrap(), 0, "a sweep read events");
    for key in [
        "headKey",
        "lockedUntil",
        "nextAttemptAt",
        "expiresAt",
        "topic: 1, eventSequence",
        "sequence",
    ] {
        assert!(plans.iter().any(|plan| plan.contains(key)), "no query used {key}: {plans:?}");
    }
}
