//! No skipped events: late commits, the settled mark, cleanup, and leaders that come and go.

use std::time::Duration;

use bson::{DateTime, doc};
use pulse::{HandlerError, Listener, NewEvent, store::Backlog};

use crate::support::*;

#[tokio::test]
async fn an_event_that_commits_behind_the_cursor_is_delivered() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    let subscription = inbox.accept_all(&pulse, quick()).await;
    let (mut late, mut aborted) = (db.begin_publish(0).await, db.begin_publish(9).await);
    let ids = db.publish(1..3).await;
    db.wait_cursor(&ids[1]).await;
    db.wait_status("v2-success", 2).await;

    // With one gone and one new, the span holds as many events as before.
    db.collection("events").delete_one(doc! {"_id": &ids[0]}).await.unwrap();
    aborted.abort_transaction().await.unwrap();
    late.commit_transaction().await.unwrap();
    db.wait_status("v2-success", 3).await;
    inbox.assert_once_each(0..3);
    assert_eq!(subscription.report().late_events, 1);
}

#[tokio::test]
async fn an_event_that_commits_while_no_worker_runs_is_delivered_by_the_next() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let first = db.pulse().await;
    inbox.accept_all(&first, quick()).await;
    let mut late = db.begin_publish(0).await;
    db.publish(1..3).await;
    db.wait_status("v2-success", 2).await;
    first.close().await;
    let lease = db.subscription().await.lease;
    assert!(lease.ours && !lease.is_held(db.store.now()));

    late.commit_transaction().await.unwrap();
    let second = db.pulse().await;
    inbox.accept_all(&second, quick()).await;
    db.wait_status("v2-success", 3).await;
    inbox.assert_once_each(0..3);
}

#[tokio::test]
async fn a_paused_leader_goes_on_sweeping() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, Listener { paused: true, ..quick() }).await;
    let mut late = db.begin_publish(0).await;
    db.wait_cursor(&db.publish(1..2).await[0]).await;
    late.commit_transaction().await.unwrap();
    db.wait_status("v2-pending", 2).await;
    assert_eq!(inbox.calls(), []);
}

#[tokio::test]
async fn after_a_node_leader_its_deleted_successes_stay_done_and_late_events_are_found() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    db.publisher().await;
    db.store.declare_subscription(&db.key(), &quick().settings).await.unwrap();
    let mut late = db.begin_publish(0).await;
    db.publish(10..20).await;
    let newest = db.store.newest_position(TOPIC).await.unwrap().unwrap();
    let led_by_node = doc! {"$set": {
        "cursorSequence": newest.sequence, "cursorSequenceEventId": &newest.event_id,
        "discoveryLockOwner": "node", "discoveryLockToken": "node", "discoveryLockedUntil": DateTime::MAX,
    }};
    db.collection("subscriptions").update_one(doc! {}, led_by_node).await.unwrap();

    // The second of our leaders must know as much as the first.
    for n in [1, 2] {
        let pulse = db.pulse().await;
        inbox.accept_all(&pulse, quick()).await;
        db.publish(n..n + 1).await;
        db.wait_status("v2-success", n.into()).await;
        if n == 2 {
            late.commit_transaction().await.unwrap();
            db.wait_status("v2-success", 3).await;
        }
        pulse.close().await;
    }
    inbox.assert_once_each(0..3);
}

#[tokio::test]
async fn cleanup_deletes_settled_successes_and_nothing_is_delivered_again() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    let listener = settling_in(Duration::from_millis(500));
    let reject_first = async |event: pulse::Received<Numbered>| match event.data.n {
        0 => Err(HandlerError::reject("poison")),
        _ => Ok(()),
    };
    inbox.subscribe(&pulse, listener.clone(), reject_first).await;
    db.publish(0..2500).await;
    inbox.wait_calls(2500).await;
    until_equal("deliveries", 1, async || db.count("deliveries", doc! {}).await).await;
    pulse.close().await;

    let next = db.pulse().await;
    inbox.accept_all(&next, listener).await;
    let last = db.publish(2500..2501).await.remove(0);
    until_equal("the mark", last, async || db.subscription().await.settled.event_id).await;
    inbox.assert_once_each(0..2501);
    db.wait_status("v2-error", 1).await;
}

#[tokio::test]
async fn with_no_retention_dead_letters_never_expire_and_successes_are_still_cleaned_up() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let (pulse, mut listener) = (db.pulse().await, settling_in(Duration::from_millis(200)));
    listener.tuning.history_retention = None;
    let reject_first = async |event: pulse::Received<Numbered>| match event.data.n {
        0 => Err(HandlerError::reject("no")),
        _ => Ok(()),
    };
    inbox.subscribe(&pulse, listener, reject_first).await;
    let ids = db.publish(0..3).await;
    inbox.wait_calls(3).await;
    db.wait_status("v2-error", 1).await;
    until_equal("deliveries", 1, async || db.count("deliveries", doc! {}).await).await;
    assert!(!db.delivery(&ids[0]).await.contains_key("expiresAt"));
}

#[tokio::test]
async fn a_short_retention_starts_only_once_the_mark_has_passed() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let id = db.publish(0..1).await.remove(0);
    let kept_for = async || {
        let delivery = db.delivery(&id).await;
        let time = |name| *delivery.get_datetime(name).unwrap();
        time("expiresAt").saturating_duration_since(time("endedAt"))
    };
    let hour = Duration::from_hours(1);
    for lag in [hour, Duration::ZERO] {
        let (pulse, mut listener) = (db.pulse().await, settling_in(lag));
        listener.tuning.history_retention = Some(hour);
        inbox.subscribe(&pulse, listener, async |_| Err(HandlerError::reject("no"))).await;
        db.wait_status("v2-error", 1).await;
        if lag == hour {
            assert!(kept_for().await > pulse::model::DEFAULT_EVENT_RETENTION);
        } else {
            until_equal("the retention", hour, kept_for).await;
        }
        pulse.close().await;
    }
}

#[tokio::test]
async fn a_large_backlog_stays_in_the_events_and_is_counted_with_no_worker() {
    let db = TestDb::new().await;
    let ids = db.publish(0..3000).await;
    db.store.declare_subscription(&db.key(), &quick().settings).await.unwrap();
    let first = db.find("events", doc! {"_id": &ids[0]}).await.remove(0);
    let untouched = Backlog {
        undiscovered: 3000,
        oldest_event_time: first.get_datetime("createdAt").ok().copied(),
        oldest_event_expiry: first.get_datetime("expiresAt").ok().copied(),
        ..Backlog::default()
    };
    assert_eq!(db.backlog().await, untouched);

    db.discover_only(quick(), &ids[1023]).await;
    let discovered = Backlog { undiscovered: 3000 - 1024, pending: 1024, ..untouched };
    assert_eq!(db.backlog().await, discovered);
    // As after a crash between the deliveries' write and the cursor's.
    let rewind = doc! {"$unset": {"cursorSequence": "", "cursorSequenceEventId": ""}};
    db.collection("subscriptions").update_one(doc! {}, rewind).await.unwrap();
    assert_eq!(db.backlog().await, discovered);
    assert!(db.store.backlog(&db.subscription().await, 100).await.unwrap().approximate);

    let (pulse, inbox) = (db.pulse().await, Inbox::default());
    inbox.accept_all(&pulse, quick()).await;
    until_equal("the backlog", Backlog::default(), async || db.backlog().await).await;
    inbox.assert_once_each(0..3000);
}

#[tokio::test]
async fn events_with_one_sequence_are_paged_by_id() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let sequence = bson::Timestamp { time: 1_700_000_000, increment: 1 };
    let event =
        |n| doc! {"_id": format!("{n:05}"), "topic": TOPIC, "sequence": sequence, "data": {"n": n}};
    db.collection("events").insert_many((0..2500).map(event)).await.unwrap();
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick()).await;
    db.wait_status("v2-success", 2500).await;
    inbox.assert_once_each(0..2500);
}

#[tokio::test]
async fn a_change_stream_wakes_a_worker_that_would_not_poll() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let (pulse, mut listener) = (db.pulse().await, quick_on("$topic"));
    listener.tuning.change_stream = true;
    listener.tuning.poll_interval = Duration::from_hours(1);
    inbox.accept_all(&pulse, listener).await;
    // Without an open stream it would poll, and pass all the same.
    let open_streams = [
        doc! {"$currentOp": {"idleCursors": true, "localOps": true}},
        doc! {"$match": {"cursor.tailable": true, "cursor.originatingCommand.$db": db.db.name()}},
    ];
    until_equal("an open stream", true, async || {
        let found = db.db.client().database("admin").aggregate(open_streams.clone()).await;
        found.unwrap().advance().await.unwrap()
    })
    .await;
    for n in 0..3 {
        pulse.publish_event(NewEvent::new("$topic", &Numbered { n }).unwrap()).await.unwrap();
        inbox.wait_calls(n as usize + 1).await;
    }
    inbox.assert_once_each(0..3);
}

#[tokio::test]
async fn an_id_that_comes_again_after_its_event_has_expired_is_delivered() {
    for listener in [quick(), quick().at_most_once()] {
        let (db, inbox) = (TestDb::new().await, Inbox::default());
        let pulse = db.pulse().await;
        let reject_first = async |it: pulse::Received<Numbered>| match it.data.n {
            0 => Err(pulse::HandlerError::reject("no")),
            _ => Ok(()),
        };
        inbox.subscribe(&pulse, listener, reject_first).await;
        for (n, status) in [(0, "v2-error"), (1, "v2-success")] {
            db.collection("events").delete_many(doc! {}).await.unwrap();
            let event = pulse::NewEvent::new(TOPIC, &Numbered { n }).unwrap().id("order-7");
            pulse.publish_event(event).await.unwrap();
            db.wait_status(status, 1).await;
        }
        inbox.assert_once_each(0..2);
    }
}

#[tokio::test]
async fn an_event_with_an_object_id_is_delivered_in_order_too() {
    let (db, inbox) = (TestDb::for_ordering().await, Inbox::default());
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick().ordered(true)).await;
    let stamp = bson::Timestamp { time: 0, increment: 0 };
    db.collection("events")
        .insert_one(doc! {"topic": TOPIC, "sequence": stamp, "data": {"n": 0}})
        .await
        .unwrap();
    inbox.wait_calls(1).await;
}
