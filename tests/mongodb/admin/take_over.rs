//! What a Node leader had finished is recorded once, so that later leaders can tell it from late commits.

use std::time::Duration;

use bson::{DateTime, doc};

use super::{column, on_pair};
use crate::support::*;

/// Leaves the subscription as a Node leader does that has delivered and cleaned up every event.
async fn led_by_node(db: &TestDb) {
    let newest = db.store.newest_position(TOPIC).await.unwrap().unwrap();
    let led = doc! {"$set": {
        "cursorSequence": newest.sequence, "cursorSequenceEventId": &newest.event_id,
        "discoveryLockOwner": "node", "discoveryLockToken": "node", "discoveryLockedUntil": DateTime::MAX,
    }};
    db.collection("subscriptions").update_one(doc! {}, led).await.unwrap();
}

async fn subscribed() -> TestDb {
    let db = TestDb::new().await;
    db.publisher().await;
    db.store.declare_subscription(&db.key(), &quick().settings).await.unwrap();
    db
}

#[tokio::test]
async fn an_event_that_commits_between_our_first_and_second_leader_is_delivered() {
    let (db, inbox) = (subscribed().await, Inbox::default());
    let mut late = db.begin_publish(0).await;
    db.publish(10..2510).await;
    led_by_node(&db).await;
    let first = db.pulse().await;
    inbox.accept_all(&first, quick()).await;
    db.publish(1..2).await;
    inbox.wait_calls(1).await;
    first.close().await;

    late.commit_transaction().await.unwrap();
    let second = db.pulse().await;
    inbox.accept_all(&second, settling_in(Duration::from_millis(300))).await;
    inbox.wait_calls(2).await;
    db.publish(2..3).await;
    inbox.wait_calls(3).await;
    let stored = async || db.collection("deliveries").count_documents(doc! {}).await.unwrap();
    until_equal("deliveries and records", 0, stored).await;
    inbox.assert_once_each(0..3);
}

#[tokio::test]
async fn what_node_had_finished_is_not_shown_as_delivered_and_can_be_replayed() {
    let (db, inbox) = (subscribed().await, Inbox::default());
    let ids = db.publish(0..5).await;
    led_by_node(&db).await;
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick()).await;
    until_equal("the record", None, async || {
        let stored = db.subscription().await;
        if stored.lease.ours { stored.inherited } else { Some(stored.cursor) }
    })
    .await;

    let report = db.json(&["history", "--event", ids[2].as_str()]).await;
    assert_eq!(column(&report["groups"], "state"), ["Passed"]);
    assert_eq!(db.json(&on_pair(&["history"])).await["records"], serde_json::json!([]));
    let status = &db.json(&on_pair(&["status"])).await["subscriptions"][0];
    assert_eq!(status["deliveredPerSecond"], 0.0);
    assert_eq!(inbox.calls(), []);

    assert_eq!(db.json(&on_pair(&["seek", "--to", "earliest", "--yes"])).await["replayed"], 5);
    inbox.wait_calls(5).await;
    inbox.assert_once_each(0..5);
}

#[tokio::test]
async fn an_event_that_commits_during_the_first_expiry_check_is_delivered() {
    let (db, inbox) = (subscribed().await, Inbox::default());
    let mut late = db.begin_publish(0).await;
    db.publish(10..13).await;
    led_by_node(&db).await;
    let proxy = Proxy::start(&db.uri).await;
    // Only the write that stores an expiry check has this field.
    proxy.stall_requests(1, "retentionMs");
    let pulse = pulse::Pulse::connect(pulse::Options::new(&proxy.uri, GROUP)).await.unwrap();
    inbox.accept_all(&pulse, quick()).await;
    proxy.wait_stalled(1).await;
    late.commit_transaction().await.unwrap();
    proxy.resume_requests();
    inbox.wait_calls(1).await;
    inbox.assert_once_each(0..1);
}

#[tokio::test]
async fn an_event_that_commits_after_a_seek_took_the_lease_of_node_is_delivered() {
    let (db, inbox) = (subscribed().await, Inbox::default());
    let mut late = db.begin_publish(0).await;
    db.publish(10..13).await;
    led_by_node(&db).await;
    let stopped = doc! {"$set": {"discoveryLockedUntil": DateTime::from_millis(0)}};
    db.collection("subscriptions").update_one(doc! {}, stopped).await.unwrap();
    db.run(&on_pair(&["seek", "--to", "1h", "--skip", "--yes"])).await.ok();
    assert!(db.subscription().await.lease.ours);
    late.commit_transaction().await.unwrap();
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick()).await;
    inbox.wait_calls(1).await;
    inbox.assert_once_each(0..1);
}
