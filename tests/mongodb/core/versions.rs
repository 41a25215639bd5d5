//! The version rules, on the stored document.

use bson::doc;
use futures::{FutureExt, future::join_all};
use pulse::{Error, Received, store::Owner};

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
    assert_eq!(differences.iter().map(|it| &it.field).collect::<Vec<_>>(), ["maxRetries"]);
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

#[tokio::test]
async fn claimed_work_finishes_under_the_settings_that_it_began_with() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let (pulse, release) = (db.pulse().await, tokio_util::sync::CancellationToken::new());
    let held = release.clone();
    let fail_once = move |event: Received<Numbered>| {
        let answer = if event.attempt == 1 { Err("once".into()) } else { Ok(()) };
        held.clone().cancelled_owned().map(|()| answer)
    };
    let running = inbox.subscribe(&pulse, quick(), fail_once).await;
    db.publish(0..1).await;
    inbox.wait_calls(1).await;
    let no_retries = quick().config_version(1).max_retries(0).settings;
    db.store.declare_subscription(&db.key(), &no_retries).await.unwrap();
    until_equal("the version", 1, async || running.settings().config_version).await;
    release.cancel();
    db.wait_status("v2-success", 1).await;
}

#[tokio::test]
async fn of_two_resources_that_saw_no_owner_only_the_first_claims_the_document() {
    let db = TestDb::new().await;
    db.publisher().await;
    db.store.declare_subscription(&db.key(), &quick().settings).await.unwrap();
    let owner =
        |name: &str| Owner { cluster: "c".into(), namespace: "n".into(), name: name.into() };
    for name in ["first", "second"] {
        db.store.claim_subscription(&db.key(), None, &owner(name)).await.unwrap();
    }
    assert_eq!(db.subscription().await.owner(), Some(owner("first")));
}
