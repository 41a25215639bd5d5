use std::{collections::BTreeSet, time::Duration};

use bson::doc;
use pulse::model::SubscriptionKey;
use serde_json::{Value, json};

use super::node_databases::{self, load};
use crate::support::{Sink, TestDb, WorkerProcess, eventually, until_equal};

/// `pulse import`, with a sink added to each manifest.
pub async fn imported(db: &TestDb, sink: &Sink) -> Vec<Value> {
    let mut manifests: Vec<Value> =
        serde_saphyr::from_multiple(&db.run(&["import"]).await.ok()).unwrap();
    for manifest in manifests.iter_mut().filter(|it| it["kind"] == "PulseSubscription") {
        manifest["spec"]["sink"] = json!({"url": sink.url(), "format": "pulse"});
    }
    manifests
}

async fn takes_over(version: &str) {
    let (db, sink) = (load(version).await, Sink::accepting().await);
    let history = db.find("history", doc! {}).await;
    db.run(&["migrate", "--yes"]).await.ok();
    db.check_format().await;
    let migrated = db.snapshot().await;
    assert_eq!(db.run(&["migrate", "--yes"]).await.ok(), "Nothing needs migrating.\n");
    assert_eq!(db.snapshot().await, migrated);

    let mut worker =
        WorkerProcess::start(&imported(&db, &sink).await, &[("mongodb/uri", &db.uri)], |_| {});
    let expected = node_databases::json(version, "expected.json");
    let expected = expected.as_array().unwrap();
    let delivered = |subscription: &Value| -> Vec<String> {
        let bodies = sink.requests().into_iter().map(|request| request.json());
        let events = bodies.flat_map(|body| body.as_array().cloned().unwrap_or(vec![body]));
        let own = events.filter(|it| {
            ["consumerGroup", "topic"].iter().all(|name| it[name] == subscription[name])
        });
        own.map(|event| event["id"].as_str().unwrap().into()).collect()
    };
    let ids = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone()).unwrap();
    for subscription in expected {
        let owed = BTreeSet::from_iter(ids(&subscription["mustDeliver"]));
        until_equal("the deliveries", owed, async || delivered(subscription).into_iter().collect())
            .await;
        let key: SubscriptionKey = serde_json::from_value(subscription.clone()).unwrap();
        db.wait_drained_by(&key).await;
    }
    worker.terminate().await;
    for subscription in expected {
        assert_eq!(
            delivered(subscription).len(),
            ids(&subscription["mustDeliver"]).len(),
            "{subscription}"
        );
        if let Some(order) = subscription.get("order") {
            assert_eq!(delivered(subscription), ids(order));
        }
    }
    db.check_format().await;
    assert_eq!(db.find("history", doc! {}).await, history);
}

#[tokio::test]
async fn a_database_of_4_5_9_gives_exactly_what_it_owes_in_order() {
    takes_over("4.5.9").await;
}

#[tokio::test]
async fn a_database_upgraded_to_4_5_14_gives_exactly_what_it_owes() {
    takes_over("4.5.14").await;
}

#[tokio::test]
async fn a_database_of_4_5_18_gives_exactly_what_it_owes() {
    takes_over("4.5.18").await;
}

#[tokio::test]
async fn nothing_is_touched_before_yes_and_then_only_what_is_named() {
    let (db, sink) = (load("4.5.9").await, Sink::accepting().await);
    let before = db.snapshot().await;
    let plan = db.json(&["migrate", "-g", "billing", "-t", "ledger.posted"]).await;
    let fields = ["orderedLockOwner", "orderedLockToken", "orderedLockedUntil"];
    let expected = json!([{
        "consumerGroup": "billing", "topic": "ledger.posted", "stranded": 3, "finished": 3,
        "obsoleteFields": fields, "ordered": true, "oldWorker": null,
    }]);
    assert_eq!(plan["plan"], expected);
    let mut worker =
        WorkerProcess::start(&imported(&db, &sink).await, &[("mongodb/uri", &db.uri)], |_| {});
    assert!(!worker.exit().await.success() && worker.log().contains("run `pulse migrate`"));
    db.run(&["seek", "-g", "billing", "-t", "ledger.posted", "--to", "latest", "-y"])
        .await
        .fails("pulse migrate");
    assert_eq!(db.snapshot().await, before);

    db.run(&["migrate", "-g", "billing", "-t", "ledger.posted", "--yes"]).await.ok();
    let converted =
        db.collection("deliveries").distinct("topic", doc! {"executionVersion": 2}).await;
    assert_eq!(converted.unwrap(), ["ledger.posted".into()]);
    assert_eq!(
        db.count("subscriptions", doc! {"topic": "ledger.posted", "ordered": true}).await,
        1
    );
}

#[tokio::test]
async fn each_sign_of_a_live_old_worker_refuses_its_subscription_alone() {
    let db = load("4.5.9").await;
    let (now, later) =
        (db.store.now(), db.store.now().saturating_add_duration(Duration::from_mins(10)));
    let set = async |suffix, filter, fields| {
        assert!(
            db.collection(suffix)
                .update_many(filter, doc! {"$set": fields})
                .await
                .unwrap()
                .matched_count
                > 0
        );
    };
    set("subscriptions", doc! {"topic": "ledger.posted"}, doc! {"orderedLockedUntil": later}).await;
    set(
        "history",
        doc! {"topic": "email.requested", "status": "pending"},
        doc! {"lockedUntil": later},
    )
    .await;
    let led = doc! {"discoveryLockToken": uuid::Uuid::now_v7().to_string(), "discoveryLockedUntil": later};
    set("subscriptions", doc! {"consumerGroup": "mailer"}, led).await;
    // This leader has made old deliveries. That of mailer/order.created has not: it is an upgraded one.
    let fresh = doc! {"createdAt": now.saturating_add_duration(Duration::from_mins(5))};
    set("deliveries", doc! {"consumerGroup": "mailer", "topic": "stock.changed"}, fresh).await;

    let ran = db.run(&["migrate", "--yes"]).await.fails("3 subscriptions cannot be migrated yet");
    for sign in [
        "billing/ledger.posted: it holds the ordered",
        "mailer/email.requested: it holds a lock",
        "mailer/stock.changed: it leads",
    ] {
        assert!(ran.err.contains(sign), "{}", ran.err);
    }
    let refused = doc! {"$or": [{"topic": {"$in": ["ledger.posted", "email.requested"]}}, {"consumerGroup": "mailer", "topic": "stock.changed"}]};
    assert_eq!(db.count("deliveries", doc! {"$and": [&refused, {"executionVersion": 2}]}).await, 0);
    assert_eq!(db.count("deliveries", doc! {"$nor": [refused, {"executionVersion": 2}]}).await, 0);
}

#[tokio::test]
async fn a_migration_that_is_killed_keeps_workers_away_and_can_be_run_again() {
    const MORE: u64 = 3000;
    let db = load("4.5.9").await;
    let key = SubscriptionKey::new("mailer", "order.created");
    let own = doc! {"consumerGroup": "mailer", "topic": "order.created"};
    let model = db.find("deliveries", doc! {"$and": [&own, {"status": "pending"}]}).await.remove(0);
    let copies = (0..MORE).map(|n| {
        let mut copy = model.clone();
        copy.extend(doc! {"_id": uuid::Uuid::now_v7().to_string(), "eventId": format!("copy-{n}")});
        copy
    });
    db.collection("deliveries").insert_many(copies).await.unwrap();
    let converted = async || {
        db.count(
            "deliveries",
            doc! {"eventId": {"$regex": "^copy"}, "status": "v2-pending", "attempt": 0},
        )
        .await
    };

    let migrate = ["migrate", "-g", "mailer", "-t", "order.created", "--yes"];
    let mut first = db.command(&migrate).stdout(std::process::Stdio::null()).spawn().unwrap();
    eventually("a first batch", async || {
        Some(converted().await).filter(|it| *it > 0).ok_or("none")
    })
    .await;
    first.kill().await.unwrap();
    let stored = db.store.subscription(&key).await.unwrap().unwrap();
    assert!(db.store.needs_migration(&stored).await.unwrap() || converted().await == MORE);

    db.run(&migrate).await.ok();
    assert_eq!(converted().await, MORE);
    assert!(!db.store.needs_migration(&stored).await.unwrap());
}
