//! `ordered` and `orderingKey`.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bson::doc;
use parking_lot::Mutex;
use pulse::{HandlerError, Listener, NewEvent, Pulse, Received};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::support::*;

fn by_key() -> Listener {
    quick().ordering_key("headers.key".parse().unwrap())
}

async fn publish_keyed(db: &TestDb, numbers: std::ops::Range<u32>, key: impl Fn(u32) -> u32) {
    let event =
        |n| NewEvent::new(TOPIC, &json!({"n": n})).unwrap().header("key", key(n).to_string());
    db.publisher().await.publish_many(numbers.map(event)).await.unwrap();
}

/// Notes each call's start and end, by key. Every seventh event fails its first call. That is not told
/// by `attempt`: when the heads of all keys fail together, that is an outage, and uses no attempt.
#[derive(Clone, Default)]
struct Timeline(Arc<Mutex<HashMap<String, Vec<u32>>>>);

impl Timeline {
    async fn subscribe(&self, pulse: &Pulse, listener: Listener) {
        let timeline = self.0.clone();
        let answer = move |event: Received<Numbered>| {
            let timeline = timeline.clone();
            async move {
                let (key, n) = (&event.headers["key"], event.data.n);
                let is_first_call = !timeline.lock().get(key).is_some_and(|it| it.contains(&n));
                let note = || timeline.lock().entry(key.clone()).or_default().push(n);
                note();
                tokio::time::sleep(Duration::from_millis(2)).await;
                note();
                if n.is_multiple_of(7) && is_first_call { Err("once".into()) } else { Ok(()) }
            }
        };
        pulse.subscribe(listener, answer).await.unwrap();
    }

    fn assert_in_order(&self, keys: usize) {
        let timeline = self.0.lock();
        assert_eq!(timeline.len(), keys);
        for (key, calls) in timeline.iter() {
            assert!(calls.is_sorted(), "key {key}: {calls:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn events_of_a_key_run_one_after_another_across_replicas_and_retries() {
    for (listener, keys, count) in
        [(quick().ordered(true), 1, 60), (by_key().max_concurrency(4), 20, 600)]
    {
        let (db, timeline) = (TestDb::for_ordering().await, Timeline::default());
        let replicas = [db.pulse().await, db.pulse().await, db.pulse().await];
        for pulse in &replicas {
            timeline.subscribe(pulse, listener.clone()).await;
        }
        publish_keyed(&db, 0..count / 2, |n| n % keys).await;
        replicas[0].close().await;
        publish_keyed(&db, count / 2..count, |n| n % keys).await;
        db.wait_status("v2-success", count.into()).await;
        timeline.assert_in_order(keys as usize);
    }
}

#[tokio::test]
async fn keys_and_events_without_one_run_side_by_side() {
    let (db, inbox) = (TestDb::for_ordering().await, Inbox::default());
    publish_keyed(&db, 0..6, |n| n % 3).await;
    db.publish(6..8).await;
    let (pulse, release) = (db.pulse().await, CancellationToken::new());
    inbox.hold_until(&pulse, by_key(), &release).await;
    inbox.wait_calls(5).await;
    let mut started = inbox.numbers();
    started.sort();
    assert_eq!(started, [0, 1, 2, 6, 7]);
    release.cancel();
    db.wait_status("v2-success", 8).await;
}

#[tokio::test]
async fn a_retrying_event_holds_back_the_rest_and_its_dead_letter_releases_them() {
    let (db, inbox) = (TestDb::for_ordering().await, Inbox::default());
    db.publish(0..3).await;
    let pulse = db.pulse().await;
    let fail_first =
        async |event: Received<Numbered>| if event.data.n == 0 { Err("no".into()) } else { Ok(()) };
    inbox.subscribe(&pulse, quick().ordered(true), fail_first).await;
    db.wait_status("v2-success", 2).await;
    assert_eq!(inbox.numbers(), [0, 0, 0, 0, 1, 2]);
}

#[tokio::test]
async fn a_late_commit_goes_before_what_was_published_after_it() {
    let (db, inbox) = (TestDb::for_ordering().await, Inbox::default());
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick().ordered(true)).await;
    for round in 0..5 {
        let mut late = db.begin_publish(round * 3 + 1).await;
        db.publish(round * 3..round * 3 + 1).await;
        inbox.wait_calls(round as usize * 3 + 1).await;
        late.commit_transaction().await.unwrap();
        db.publish(round * 3 + 2..round * 3 + 3).await;
        inbox.wait_calls(round as usize * 3 + 3).await;
    }
    assert_eq!(inbox.numbers(), Vec::from_iter(0..15));
}

#[tokio::test]
async fn ordering_can_be_switched_while_work_is_queued() {
    let (db, inbox) = (TestDb::for_ordering().await, Inbox::default());
    publish_keyed(&db, 0..8, |n| n % 2).await;
    db.discover_only(quick(), &db.store.newest_position(TOPIC).await.unwrap().unwrap().event_id)
        .await;

    let (pulse, release) = (db.pulse().await, CancellationToken::new());
    inbox.hold_until(&pulse, quick().config_version(1).ordered(true), &release).await;
    inbox.wait_calls(1).await;
    assert_eq!(inbox.numbers(), [0]);
    db.store.declare_subscription(&db.key(), &by_key().config_version(2).settings).await.unwrap();
    inbox.wait_calls(2).await;
    assert_eq!(inbox.numbers(), [0, 1]);
    db.store.declare_subscription(&db.key(), &quick().config_version(3).settings).await.unwrap();
    inbox.wait_calls(8).await;
    release.cancel();
    db.wait_status("v2-success", 8).await;
    inbox.assert_once_each(0..8);
}

#[tokio::test]
async fn a_head_that_node_finishes_frees_its_key() {
    let (db, inbox) = (TestDb::for_ordering().await, Inbox::default());
    let (ids, pulse) = (db.publish(0..2).await, db.pulse().await);
    inbox.accept_all(&pulse, Listener { paused: true, ..quick().ordered(true) }).await;
    let is_head = async |id| db.count("deliveries", doc! {"eventId": id, "headKey": "*"}).await;
    until_equal("the first head", 1, async || is_head(&ids[0]).await).await;
    let finish = doc! {"$set": {"status": "v2-success"}};
    db.collection("deliveries").update_many(doc! {"eventId": &ids[0]}, finish).await.unwrap();
    until_equal("the next head", 1, async || is_head(&ids[1]).await).await;
}

#[tokio::test]
async fn a_failing_key_that_fills_the_look_ahead_is_reported() {
    let (db, inbox) = (TestDb::for_ordering().await, Inbox::default());
    publish_keyed(&db, 0..1500, |n| u32::from(n == 5)).await;
    let pulse = db.pulse().await;
    let stall_first = async |event: Received<Numbered>| match event.data.n {
        0 => Err(HandlerError::retry_after(Duration::from_mins(10), "later")),
        _ => Ok(()),
    };
    let subscription = inbox.subscribe(&pulse, by_key(), stall_first).await;
    until_equal("key_blocked", true, async || subscription.report().key_blocked).await;
    let mut called = inbox.numbers();
    called.sort();
    assert_eq!(called, [0, 5]);
}

#[tokio::test]
async fn thousands_of_keys_that_wait_for_a_retry_hold_up_no_other() {
    let (db, inbox) = (TestDb::for_ordering().await, Inbox::default());
    let (listener, later) = (
        quick().ordering_key("data.n".parse().unwrap()),
        db.store.now().saturating_add_millis(3_600_000),
    );
    let waiting = (1..=2100).map(|n| {
        bson::doc! {
            "consumerGroup": GROUP, "topic": TOPIC, "eventId": format!("e{n}"), "status": "v2-pending", "attempt": 1,
            "eventSequence": bson::Timestamp { time: 1, increment: n }, "nextAttemptAt": later,
        }
    });
    db.collection("deliveries").insert_many(waiting).await.unwrap();
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, listener).await;
    db.publish(0..1).await;
    inbox.wait_calls(1).await;
}
