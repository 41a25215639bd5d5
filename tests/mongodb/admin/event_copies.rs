//! A dead letter can be shown and replayed after its events have expired.

use std::time::Duration;

use bson::{DateTime, doc};
use futures::TryStreamExt;
use pulse::{EventId, HandlerError, Listener, NewEvent, Received, model::MAX_EVENT_BYTES};
use serde_json::{Value, json};

use super::{batched, on_pair};
use crate::support::*;

impl TestDb {
    async fn show(&self, id: &EventId) -> Value {
        self.json(&on_pair(&["dead-letters", "show", "--id", id.as_str()])).await
    }

    async fn retry_all(&self) -> Value {
        self.json(&on_pair(&["dead-letters", "retry", "--all", "--yes"])).await
    }

    async fn with_status(&self, status: &str) -> Vec<bson::Document> {
        let found = self.collection("deliveries").find(doc! {"status": status}).await;
        found.unwrap().try_collect().await.unwrap()
    }

    async fn copies(&self) -> Vec<bson::Document> {
        self.with_status("event-copy").await
    }

    /// As if the event had expired before any process could copy it.
    pub(super) async fn lose(&self, id: &EventId) {
        self.expire(std::slice::from_ref(id)).await;
        self.collection("deliveries").delete_many(doc! {"event._id": id}).await.unwrap();
    }
}

#[tokio::test]
async fn dead_letters_and_dead_batches_outlive_their_events() {
    // In each of these, rejections in a row make dead letters and no outage.
    for listener in [quick().at_most_once(), batched(quick(), 3), quick().ordered(true)] {
        let (db, inbox) = (TestDb::for_ordering().await, Inbox::default());
        let ids = db.publish(0..3).await;
        db.consume_all(listener.clone(), |_| true).await;
        db.expire(&ids).await;
        let shown = db.show(&ids[0]).await;
        assert_eq!(shown["events"][0]["data"], json!({"n": 0}));
        let report = db.json(&["history", "--event", ids[0].as_str()]).await;
        assert_eq!(report["event"]["data"], json!({"n": 0}));
        assert_eq!(report["groups"][0]["state"], "DeadLetter");

        // A replay that fails again can be replayed again.
        assert_eq!(db.retry_all().await["retried"], 3);
        db.consume_all(listener.clone(), |_| true).await;
        assert_eq!(db.retry_all().await["retried"], 3);
        let pulse = db.pulse().await;
        inbox.accept_all(&pulse, listener).await;
        db.wait_drained().await;
        inbox.assert_once_each(0..3);
    }
}

#[tokio::test]
async fn dead_letters_of_the_reaper_and_of_node_get_copies_that_expire_with_them() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let ids = db.publish(0..2).await;
    let listener = settling_in(Duration::from_millis(200)).at_most_once();
    db.discover_only(listener.clone(), &ids[1]).await;
    let (now, in_a_month) =
        (DateTime::now(), DateTime::now().saturating_add_millis(30 * 24 * 3_600_000));
    let abandoned = doc! {"$set": {
        "status": "v2-processing", "attempt": 1, "lockToken": "gone", "lockOwner": "gone",
        "startedAt": now, "lockedAt": now, "heartbeatAt": now, "lockedUntil": now,
    }};
    let by_node = doc! {"$set": {
        "status": "v2-error", "attempt": 1, "finalAttempt": 1, "endedAt": now, "expiresAt": in_a_month,
        "error": {"code": "handler_error", "name": "Error", "message": "no"},
    }};
    for (id, update) in ids.iter().zip([abandoned, by_node]) {
        db.collection("deliveries").update_one(doc! {"eventId": id}, update).await.unwrap();
    }
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, listener).await;
    eventually("copies that expire with their dead letters", async || {
        let expiries = async |status| {
            let found = db.with_status(status).await;
            let times = found.iter().map(|it| *it.get_datetime("expiresAt").unwrap());
            times.collect::<std::collections::BTreeSet<_>>()
        };
        let (letters, copies) = (expiries("v2-error").await, expiries("event-copy").await);
        let released = letters.len() == 2 && letters.last() == Some(&in_a_month);
        if released && letters == copies { Ok(()) } else { Err(format!("{letters:?} {copies:?}")) }
    })
    .await;
    db.expire(&ids).await;
    assert_eq!(db.show(&ids[1]).await["events"][0]["data"], json!({"n": 1}));

    db.run(&on_pair(&["dead-letters", "discard", "--id", ids[1].as_str(), "--yes"])).await.ok();
    assert_eq!(db.copies().await.len(), 1);
    assert_eq!(db.retry_all().await["retried"], 1);
    inbox.wait_calls(1).await;
    inbox.assert_once_each(0..1);
}

#[tokio::test]
async fn the_largest_event_is_replayed_whole() {
    let db = TestDb::new().await;
    let length = MAX_EVENT_BYTES - 200;
    let event = NewEvent::new(TOPIC, &"x".repeat(length)).unwrap();
    let id = db.publisher().await.publish_event(event).await.unwrap();
    for status in ["v2-error", "v2-success"] {
        let pulse = db.pulse().await;
        let answer = move |event: Received<String>| async move {
            let accept = status == "v2-success" && event.data.len() == length;
            if accept { Ok(()) } else { Err(HandlerError::reject("no")) }
        };
        pulse.subscribe(quick(), answer).await.unwrap();
        db.wait_status(status, 1).await;
        pulse.close().await;
        if status == "v2-error" {
            db.expire(std::slice::from_ref(&id)).await;
            assert_eq!(db.retry_all().await["retried"], 1);
        }
    }
}

#[tokio::test]
async fn a_copy_never_stands_in_for_a_later_event_with_the_same_id() {
    let db = TestDb::new().await;
    let publish = async |n| {
        let event = NewEvent::new(TOPIC, &Numbered { n }).unwrap().id("order-7");
        db.publisher().await.publish_event(event).await.unwrap()
    };
    let id = publish(0).await;
    db.consume_all(quick(), |_| true).await;
    assert_eq!(db.copies().await.len(), 1);
    db.expire(&[id]).await;
    publish(1).await;
    let pulse = db.pulse().await;
    Inbox::default().accept_all(&pulse, Listener { paused: true, ..quick() }).await;
    db.wait_status("v2-pending", 1).await;
    assert_eq!(db.copies().await, []);
}

#[tokio::test]
async fn a_seek_keeps_the_dead_letters_that_only_copies_can_replay_and_leaves_no_other_copy() {
    for (listener, size) in [(quick(), 1), (batched(quick(), 3), 3)] {
        let (db, inbox) = (TestDb::new().await, Inbox::default());
        let ids = db.publish(0..12).await;
        db.consume_all(listener.clone(), |n| matches!(n, 0..3 | 6..9)).await;
        db.expire(&ids[..1]).await;

        let seek = on_pair(&["seek", "--to", "earliest", "--yes"]);
        let plan = db.json(&seek).await;
        assert_eq!(db.show(&ids[0]).await["events"][0]["data"], json!({"n": 0}));
        assert_eq!(db.copies().await.len(), size);
        assert_eq!(plan["deadLettersKept"], size);
        assert_eq!(plan["deadLettersRemoved"], 6 - size);

        // A dead letter that has been queued again is kept too.
        assert_eq!(db.retry_all().await["retried"], size);
        db.json(&seek).await;
        let pulse = db.pulse().await;
        inbox.accept_all(&pulse, listener).await;
        db.wait_drained().await;
        pulse.close().await;
        inbox.assert_once_each(0..12);

        db.json(&seek).await;
        assert_eq!(db.copies().await, []);
    }
}

#[tokio::test]
async fn skipping_a_retried_dead_letter_deletes_its_copy() {
    let db = TestDb::new().await;
    let ids = db.publish(0..1).await;
    db.consume_all(quick(), |_| true).await;
    db.expire(&ids).await;
    db.retry_all().await;
    assert_eq!(db.json(&on_pair(&["seek", "--to", "latest", "--yes"])).await["skipped"], 1);
    assert_eq!(db.copies().await, []);
}

fn in_days(days: i64) -> DateTime {
    DateTime::now().saturating_add_millis(days * 24 * 3_600_000)
}

#[tokio::test]
async fn a_retry_never_brings_the_expiry_of_a_copy_forward() {
    let db = TestDb::new().await;
    let ids = db.publish(0..3).await;
    db.consume_all(quick().at_most_once(), |_| true).await;
    let cases = [
        (doc! {"$set": {"expiresAt": in_days(1)}}, 7),
        (doc! {"$set": {"expiresAt": in_days(30)}}, 30),
        // Nothing deletes a copy after a success, so it needs an expiry.
        (doc! {"$unset": {"expiresAt": ""}}, 90),
    ];
    for (id, (update, _)) in ids.iter().zip(cases.clone()) {
        db.collection("deliveries").update_one(doc! {"event._id": id}, update).await.unwrap();
    }
    db.retry_all().await;
    for (id, (_, days)) in ids.iter().zip(cases) {
        let copy = db.collection("deliveries").find_one(doc! {"event._id": id}).await;
        let expiry = *copy.unwrap().unwrap().get_datetime("expiresAt").unwrap();
        assert!(in_days(days - 1) < expiry && expiry <= in_days(days), "{days} days: {expiry}");
    }
}

#[tokio::test]
async fn the_copies_of_a_held_dead_letter_expire_even_if_it_vanishes() {
    let db = TestDb::new().await;
    let ids = db.publish(0..1).await;
    db.discover_only(quick(), &ids[0]).await;
    let held = DateTime::parse_rfc3339_str("9999-12-31T00:00:00Z").unwrap();
    let dead = doc! {"$set": {"status": "v2-error", "endedAt": DateTime::now(), "expiresAt": held}};
    db.collection("deliveries").update_one(doc! {}, dead).await.unwrap();
    db.store.copy_events_of_dead_letters(&db.key()).await.unwrap();
    let expiry = *db.copies().await[0].get_datetime("expiresAt").unwrap();
    assert!(in_days(89) < expiry && expiry <= in_days(90), "{expiry}");
}
