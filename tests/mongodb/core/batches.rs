//! Batch receivers.

use std::sync::Arc;

use bson::doc;
use parking_lot::Mutex;
use pulse::{HandlerError, Listener, Pulse, Received};

use crate::support::*;

#[derive(Clone, Default)]
struct Batches(Arc<Mutex<Vec<Vec<u32>>>>);

impl Batches {
    /// The batch that holds event 0 fails its first attempt.
    async fn subscribe(&self, pulse: &Pulse, listener: Listener, size: u32) {
        let batches = self.0.clone();
        let record = move |events: Vec<Received<Numbered>>| {
            batches.lock().push(events.iter().map(|event| event.data.n).collect());
            let fails = events[0].data.n == 0 && events[0].attempt == 1;
            std::future::ready(if fails { Err("once".into()) } else { Ok(()) })
        };
        pulse.subscribe_batch(listener, size, record).await.unwrap();
    }

    fn sorted(&self) -> Vec<Vec<u32>> {
        let mut batches = self.0.lock().clone();
        batches.sort();
        batches
    }
}

fn storing_batches_of(size: u32) -> Listener {
    let mut listener = quick();
    listener.settings.batch_size = Some(size);
    listener
}

#[tokio::test]
async fn a_batch_is_one_delivery_that_never_waits_to_fill_and_is_retried_whole() {
    let (db, batches) = (TestDb::new().await, Batches::default());
    let (ids, pulse) = (db.publish(0..7).await, db.pulse().await);
    batches.subscribe(&pulse, quick(), 3).await;
    db.wait_status("v2-success", 3).await;
    assert_eq!(batches.sorted(), [vec![0, 1, 2], vec![0, 1, 2], vec![3, 4, 5], vec![6]]);
    let first = db.delivery(&ids[2]).await;
    assert_eq!(first.get("eventIds"), Some(&ids[..3].into()));
    assert!(!first.contains_key("executionVersion"));
}

#[tokio::test]
async fn expired_members_are_left_out_and_counted() {
    let (db, batches) = (TestDb::new().await, Batches::default());
    let ids = db.publish(1..5).await;
    db.discover_only(storing_batches_of(4), &ids[3]).await;
    assert_eq!(db.backlog().await.pending, 4);
    db.collection("events").delete_many(doc! {"_id": {"$in": [&ids[0], &ids[3]]}}).await.unwrap();
    let pulse = db.pulse().await;
    batches.subscribe(&pulse, quick(), 4).await;
    db.wait_status("v2-success", 1).await;
    assert_eq!(batches.sorted(), [[2, 3]]);
    assert_eq!(attempts(&db.delivery(&ids[3]).await)[0].get_i32("expiredEventCount").unwrap(), 2);
}

#[tokio::test]
async fn a_single_handler_runs_a_stored_batch_event_by_event_even_past_a_rejection() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    db.discover_only(storing_batches_of(5), &db.publish(0..5).await[4]).await;
    let pulse = db.pulse().await;
    let reject_one = async |event: Received<Numbered>| match event.data.n {
        1 => Err(HandlerError::reject("no")),
        _ => Ok(()),
    };
    inbox.subscribe(&pulse, quick().config_version(1), reject_one).await;
    db.wait_status("v2-error", 1).await;
    assert_eq!(inbox.numbers(), [0, 1, 2, 3, 4]);
}

#[tokio::test]
async fn singles_ahead_of_the_cursor_are_left_out_of_batches() {
    let (db, batches) = (TestDb::new().await, Batches::default());
    db.discover_only(quick(), &db.publish(1..3).await[1]).await;
    let rewind = doc! {"$unset": {"cursorSequence": "", "cursorSequenceEventId": ""}};
    db.collection("subscriptions").update_one(doc! {}, rewind).await.unwrap();
    let (_, pulse) = (db.publish(3..6).await, db.pulse().await);
    batches.subscribe(&pulse, quick().config_version(1), 10).await;
    db.wait_status("v2-success", 3).await;
    assert_eq!(batches.sorted(), [vec![1], vec![2], vec![3, 4, 5]]);
}

#[tokio::test]
async fn a_late_event_gets_a_batch_and_no_member_of_another_is_repeated() {
    let (db, batches) = (TestDb::new().await, Batches::default());
    db.publish(1..3).await;
    let mut late = db.begin_publish(9).await;
    db.publish(3..5).await;
    let first = db.pulse().await;
    batches.subscribe(&first, quick(), 10).await;
    db.wait_status("v2-success", 1).await;
    first.close().await;
    late.commit_transaction().await.unwrap();
    let second = db.pulse().await;
    batches.subscribe(&second, quick(), 10).await;
    db.wait_status("v2-success", 2).await;
    assert_eq!(batches.sorted(), [vec![1, 2, 3, 4], vec![9]]);
}

#[tokio::test]
async fn a_live_subscription_switches_between_singles_and_batches() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    let subscription = inbox.accept_all(&pulse, quick()).await;
    let mut published = 0;
    for listener in [storing_batches_of(5).config_version(1), quick().config_version(2)] {
        db.store.declare_subscription(&db.key(), &listener.settings).await.unwrap();
        until_equal("the version in use", listener.settings.config_version, async || {
            let version = subscription.settings().config_version;
            db.publish(published..published + 20).await;
            published += 20;
            version
        })
        .await;
        inbox.wait_calls(published as usize).await;
    }
    until_equal("the backlog", 0, async || db.backlog().await.total()).await;
    inbox.assert_once_each(0..published);
    assert!(db.count("deliveries", doc! {"eventIds.4": {"$exists": true}}).await > 0);
}

#[tokio::test]
async fn a_batch_of_late_events_is_bounded_in_bytes() {
    let db = TestDb::new().await;
    let (pulse, mut late) = (db.pulse().await, db.begin_publish(0).await);
    pulse
        .subscribe_batch(quick(), 100, async |_: Vec<pulse::Received<Numbered>>| Ok(()))
        .await
        .unwrap();
    let large =
        |n| pulse::NewEvent::new(TOPIC, &doc! {"n": n, "text": "x".repeat(3 << 20)}).unwrap();
    db.publisher().await.publish_in(&mut late, (1..6).map(large)).await.unwrap();
    db.wait_cursor(&db.publish(6..7).await[0]).await;
    late.commit_transaction().await.unwrap();
    db.wait_status("v2-success", 3).await;
    assert_eq!(db.count("deliveries", doc! {"eventIds.4": {"$exists": true}}).await, 0);
}

#[tokio::test]
async fn a_payload_of_another_type_keeps_no_other_member_from_the_handler() {
    let (db, batches) = (TestDb::new().await, Batches::default());
    // More in a row than it takes to show an outage.
    for n in 1..=8 {
        db.publisher().await.publish(TOPIC, &"no number").await.unwrap();
        db.publish(n..n + 1).await;
    }
    let pulse = db.pulse().await;
    batches.subscribe(&pulse, quick(), 2).await;
    db.wait_status("v2-error", 8).await;
    assert_eq!(batches.sorted(), Vec::from_iter((1..=8).map(|n| [n])));
    assert_eq!(db.count("deliveries", doc! {"error.name": "UnexpectedPayload"}).await, 8);
}

#[tokio::test]
async fn the_backlog_counts_members_by_their_state_and_a_lock_shows_a_node_follower() {
    let db = TestDb::new().await;
    let ids = db.publish(0..7).await;
    db.discover_only(storing_batches_of(3), &ids[6]).await;
    let node = async || db.store.node_consumer_active(&db.subscription().await).await.unwrap();
    assert!(!node().await);
    let claimed_by_node = doc! {"status": "v2-processing", "lockOwner": "node"};
    for (id, fields) in [(&ids[2], doc! {"attempt": 1}), (&ids[5], claimed_by_node)] {
        let deliveries = db.collection("deliveries");
        deliveries.update_one(doc! {"eventId": id}, doc! {"$set": fields}).await.unwrap();
    }
    let it = db.backlog().await;
    assert_eq!((it.pending, it.retrying, it.in_flight, it.total()), (4, 3, 3, 7));
    assert!(node().await);
}
