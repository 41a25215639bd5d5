//! Events with no `sequence`.

use std::{ops::Range, time::Duration};

use bson::{DateTime, doc};
use pulse::Listener;

use super::on_pair;
use crate::support::{Inbox, TOPIC, TestDb, quick, until_equal};

/// In pairs that share a time.
async fn insert_unsequenced(db: &TestDb, numbers: Range<u32>) {
    let event = |n: u32| {
        let created = DateTime::from_millis(1_577_836_800_000 + i64::from(n / 2));
        doc! {"_id": format!("old-{n:05}"), "topic": TOPIC, "data": {"n": n}, "createdAt": created}
    };
    db.collection("events").insert_many(numbers.map(event)).await.unwrap();
}

fn tidy(mut listener: Listener) -> Listener {
    listener.tuning.cleanup_interval = Duration::from_millis(100);
    listener
}

#[tokio::test]
async fn they_are_delivered_once_over_many_pages_and_cleaned_up_by_their_own_cursor() {
    let db = TestDb::new().await;
    insert_unsequenced(&db, 0..1101).await;
    db.publish(1200..1201).await;
    let (pulse, inbox) = (db.pulse().await, Inbox::default());
    inbox.accept_all(&pulse, tidy(quick())).await;
    inbox.wait_calls(1102).await;
    insert_unsequenced(&db, 1101..1200).await;
    inbox.wait_calls(1201).await;
    // The sequenced success is above the settled mark, so it alone stays.
    until_equal("deliveries", 1, async || db.count("deliveries", doc! {}).await).await;
    pulse.close().await;

    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, tidy(quick())).await;
    insert_unsequenced(&db, 1201..1202).await;
    inbox.wait_calls(1202).await;
    inbox.assert_once_each(0..1202);
}

#[tokio::test]
async fn a_success_that_their_cursor_has_not_passed_is_kept() {
    let db = TestDb::new().await;
    insert_unsequenced(&db, 0..2).await;
    let (pulse, inbox) = (db.pulse().await, Inbox::default());
    let ahead = doc! {
        "_id": "d", "consumerGroup": "billing", "topic": TOPIC, "eventId": "ahead", "status": "v2-success",
        "eventCreatedAt": db.store.now(), "expiresAt": DateTime::MAX,
    };
    db.collection("deliveries").insert_one(ahead).await.unwrap();
    inbox.accept_all(&pulse, tidy(quick())).await;
    inbox.wait_calls(2).await;
    until_equal("old deliveries", 0, async || {
        db.count("deliveries", doc! {"_id": {"$ne": "d"}}).await
    })
    .await;
    assert_eq!(db.count("deliveries", doc! {}).await, 1);
}

#[tokio::test]
async fn latest_passes_over_them_and_a_seek_replays_them_first_in_order() {
    let db = TestDb::new().await;
    insert_unsequenced(&db, 0..5).await;
    let (pulse, inbox) = (db.pulse().await, Inbox::default());
    inbox.accept_all(&pulse, Listener::new(TOPIC).ordered(true)).await;
    db.publish(5..7).await;
    inbox.wait_calls(2).await;
    db.wait_drained().await;
    db.run(&on_pair(&["seek", "--to", "earliest", "--yes"])).await.ok();
    inbox.wait_calls(9).await;
    assert_eq!(inbox.numbers(), [5, 6, 0, 1, 2, 3, 4, 5, 6]);
}

#[tokio::test]
async fn a_topic_with_none_is_probed_once_and_never_polled_for_them() {
    let db = TestDb::new().await;
    db.db.run_command(doc! {"profile": 2}).await.unwrap();
    let (pulse, inbox) = (db.pulse().await, Inbox::default());
    let mut listener = quick();
    listener.tuning.cleanup_interval = Duration::from_hours(1);
    inbox.accept_all(&pulse, listener).await;
    let profile = db.db.collection::<bson::Document>("system.profile");
    let count = async |filter| profile.count_documents(filter).await.unwrap();
    let null = doc! {"$type": "null"};
    let for_them =
        doc! {"$or": [{"command.query.sequence": &null}, {"command.filter.sequence": &null}]};
    until_equal("probes", 1, async || count(for_them.clone()).await).await;
    until_equal("twenty polls", true, async || {
        count(doc! {"command.find": "orionjs.pulse.events"}).await >= 20
    })
    .await;
    assert_eq!(count(for_them).await, 1);
}
