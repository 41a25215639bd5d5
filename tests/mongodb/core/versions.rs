//! The version rules, on the stored document.

use bson::doc;
use futures::future::join_all;
use pulse::{Error, Received};

use crate::support::*;

#[tokio::test]
async fn a_higher_version_reaches_running_workers_and_a_lower_one_changes_nothing() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let (old, new, reverted) = (db.pulse().await, db.pulse().await, db.pulse().await);
    let running = inbox.accept_all(&old, quick()).await;
    inbox.accept_all(&new, quick().config_version(2).max_retries(9)).await;
    until_equal("maxRetries", 9, async || running.settings().retry.max_retries).await;

    let lower = inbox.accept_all(&reverted, quick().config_version(1).max_retries(5)).await;
    assert_eq!((lower.settings().config_version, lower.settings().retry.max_retries), (2, 9));
    assert_eq!(db.subscription().await.settings, lower.settings());
}

#[tokio::test]
async fn other_settings_at_the_same_version_are_a_typed_error() {
    let db = TestDb::new().await;
    let pulse = db.pulse().await;
    db.store.declare_subscription(&db.key(), &quick().settings).await.unwrap();
    let refused = pulse.subscribe(quick().max_retries(5), async |_: Received<()>| Ok(())).await;
    let Err(Error::VersionConflict { version: 0, differences, .. }) = refused else {
        panic!("{refused:?}");
    };
    assert_eq!(differences.iter().map(|it| it.field).collect::<Vec<_>>(), ["maxRetries"]);
    Inbox::default().accept_all(&pulse, quick()).await;
}

#[tokio::test]
async fn racing_versions_leave_one_document_with_the_highest() {
    let db = TestDb::new().await;
    db.publisher().await;
    let declare = async |version: u32| {
        let settings = quick().config_version(version.into()).max_retries(version).settings;
        db.store.declare_subscription(&db.key(), &settings).await.unwrap()
    };
    join_all([3, 7, 1, 9, 2, 9, 8].map(declare)).await;
    assert_eq!(db.count("subscriptions", doc! {}).await, 1);
    let stored = db.subscription().await.settings;
    assert_eq!((stored.config_version, stored.retry.max_retries), (9, 9));
}

#[tokio::test]
async fn nodes_document_is_compared_by_value_and_keeps_the_fields_that_we_do_not_know() {
    let db = TestDb::new().await;
    db.publisher().await;
    let by_node = doc! {
        "_id": "s", "consumerGroup": GROUP, "topic": TOPIC, "offsetReset": "earliest",
        "delivery": "at-least-once", "maxRetries": 3i64, "retryDelayMs": 10.0,
        "retryBackoffMultiplier": 2, "future": "field",
    };
    db.collection("subscriptions").insert_one(&by_node).await.unwrap();
    db.store.declare_subscription(&db.key(), &quick().settings).await.unwrap();
    assert_eq!(db.find("subscriptions", doc! {}).await, [by_node]);
    db.store.declare_subscription(&db.key(), &quick().config_version(1).settings).await.unwrap();
    let bumped =
        doc! {"configVersion": 1, "ordered": false, "receiverMode": "single", "future": "field"};
    assert_eq!(db.count("subscriptions", bumped).await, 1);
}
