use bson::{Document, doc};
use serde_json::{Value, json};

use super::node_databases::{VERSIONS, load};
use crate::support::{TestDb, WorkerProcess, quick_on};

/// What Node compares at start-up, and the cursors.
async fn settings_and_cursors(db: &TestDb) -> Vec<Document> {
    let ours = |name: &str| {
        [
            "discoveryLock",
            "settled",
            "expiryCheck",
            "expired",
            "inherited",
            "updatedAt",
            "lastInsert",
            "nodeLeaseEnd",
        ]
        .iter()
        .any(|it| name.starts_with(it))
    };
    let all = db.find("subscriptions", doc! {}).await.into_iter();
    all.map(|it| it.into_iter().filter(|(name, _)| !ours(name)).collect()).collect()
}

#[tokio::test]
async fn importing_and_running_the_manifests_changes_no_setting_and_no_cursor() {
    for version in VERSIONS {
        let db = load(version).await;
        let before = db.snapshot().await;
        let yaml = db.run(&["import"]).await.ok();
        assert_eq!(db.snapshot().await, before);
        db.run_with(&["validate", "-f", "-"], yaml.as_bytes()).await.ok();
        let manifests: Vec<Value> = serde_saphyr::from_multiple(&yaml).unwrap();
        let stored = db.collection("subscriptions");
        let groups = stored.distinct("consumerGroup", doc! {}).await.unwrap().len();
        let count = |kind| manifests.iter().filter(|it| it["kind"] == kind).count();
        assert_eq!(count("PulseWorkerPool"), groups);
        assert_eq!(count("PulseSubscription") as u64, db.count("subscriptions", doc! {}).await);

        db.run(&["migrate", "--yes"]).await.ok();
        // With nothing to discover, a cursor has no reason to move.
        db.collection("events").delete_many(doc! {}).await.unwrap();
        let before = settings_and_cursors(&db).await;
        let mut worker = WorkerProcess::start(&manifests, &[("mongodb/uri", &db.uri)], |_| {});
        worker.wait_ready().await;
        worker.terminate().await;
        assert_eq!(settings_and_cursors(&db).await, before);
    }
}

#[tokio::test]
async fn a_manifest_carries_the_settings_that_are_no_defaults_and_the_retention_that_node_uses() {
    let db = load("4.5.18").await;
    let yaml = db.run(&["import", "-t", "page.viewed", "-n", "shop", "--secret", "db"]).await.ok();
    let [pool, manifest]: [Value; 2] =
        serde_saphyr::from_multiple(&yaml).unwrap().try_into().unwrap();
    assert_eq!(pool["metadata"], json!({"name": "analytics", "namespace": "shop"}));
    assert_eq!(manifest["metadata"], json!({"name": "analytics-page-viewed", "namespace": "shop"}));
    let expected = json!({
        "mongodb": {"secretRef": {"name": "db"}, "database": db.db.name()},
        "consumerGroup": "analytics", "topic": "page.viewed", "workers": {"pool": "analytics"},
        "offsetReset": "earliest", "maxRetries": 1, "retryDelayMs": 1200, "batchSize": 3,
        "historyRetentionMs": 0,
    });
    assert_eq!(manifest["spec"], expected);
}

#[tokio::test]
async fn odd_names_stay_text_and_what_no_manifest_can_state_is_reported() {
    let db = TestDb::new().await;
    let topics = ["0755", "a: b\n---\nkind: x", "fraction", "managed", "no"];
    for topic in topics {
        let (key, declared) =
            (pulse::model::SubscriptionKey::new("g", topic), quick_on(topic).settings);
        db.store.declare_subscription(&key, &declared).await.unwrap();
    }
    let set = async |topic, fields| {
        db.collection("subscriptions")
            .update_one(doc! {"topic": topic}, doc! {"$set": fields})
            .await
            .unwrap()
    };
    set("fraction", doc! {"retryDelayMs": 0.5}).await;
    set("managed", doc! {"owner": {"cluster": "c", "namespace": "shop", "name": "mine"}}).await;
    let ran = db.run(&["import"]).await.fails("Cannot import g/fraction");
    assert!(ran.err.contains("shop/mine manages it"));
    db.run_with(&["validate", "-f", "-"], ran.out.as_bytes()).await.ok();
    let manifests: Vec<Value> = serde_saphyr::from_multiple(&ran.out).unwrap();
    let printed: Vec<_> = manifests.iter().filter_map(|it| it["spec"]["topic"].as_str()).collect();
    assert_eq!(printed, [topics[0], topics[1], topics[4]]);
}

#[tokio::test]
async fn bad_arguments_fail_and_errors_cannot_drive_the_terminal() {
    let db = TestDb::new().await;
    db.run_with(&["validate", "-f", "-"], b"kind: Service").await.fails("found 1 problem");
    db.run(&["history", "--cursor", "page-2"]).await.fails("cursor: must be");
    db.run(&["publish", "t", "--file", "\u{1b}[2J"]).await.fails(r"\u{1b}[2J: ");
}
