//! Claims, retries, dead letters and locks.

use std::time::Duration;

use bson::{DateTime, Document, doc};
use pulse::{HandlerError, NewEvent, Received};
use tokio_util::sync::CancellationToken;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn replicas_share_a_backlog_and_deliver_each_event_once() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let replicas = [db.pulse().await, db.pulse().await, db.pulse().await];
    let mut subscriptions = Vec::new();
    let all_have_work = CancellationToken::new();
    for pulse in &replicas {
        subscriptions.push(inbox.hold_until(pulse, quick(), &all_have_work).await);
    }
    db.publish(0..5000).await;
    inbox.wait_calls(3 * 16).await;
    all_have_work.cancel();

    db.wait_status("v2-success", 5000).await;
    inbox.assert_once_each(0..5000);
    assert!(subscriptions.iter().all(|it| it.report().successes >= 16));
    assert_eq!(subscriptions.iter().filter(|it| it.report().leader).count(), 1);
}

#[tokio::test]
async fn a_leader_works_through_pending_deliveries_without_waiting_for_a_poll() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    db.discover_only(quick(), &db.publish(0..900).await[899]).await;
    let (pulse, mut listener) = (db.pulse().await, quick());
    listener.tuning.poll_interval = Duration::from_hours(1);
    let slowly = async |_| {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(20..60))).await;
        Ok(())
    };
    inbox.subscribe(&pulse, listener, slowly).await;
    db.wait_status("v2-success", 900).await;
}

#[tokio::test]
async fn a_new_subscription_starts_at_the_present_unless_told_otherwise() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    db.publish(0..3).await;
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, TOPIC.into()).await;
    let later = db.publish(3..6).await;
    db.wait_cursor(&later[2]).await;
    pulse.close().await;
    inbox.assert_once_each(3..6);
}

#[tokio::test]
async fn failures_back_off_and_end_in_a_dead_letter_with_the_last_ten_attempts() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let id = db.publish(0..1).await.remove(0);
    let listener = quick().max_retries(11).retry_backoff_multiplier(1.5);
    let pulse = db.pulse().await;
    inbox.subscribe(&pulse, listener, async |_| Err("$attempt is only text".into())).await;
    db.wait_status("v2-error", 1).await;

    assert_eq!(inbox.calls(), (1..=12).map(|attempt| (0, attempt)).collect::<Vec<_>>());
    let delivery = db.delivery(&id).await;
    assert_eq!(delivery.get_i32("finalAttempt").unwrap(), 12);
    assert_eq!(error_field(&delivery, "message"), "$attempt is only text");
    let attempts = attempts(&delivery);
    let numbers: Vec<_> = attempts.iter().map(|it| it.get_i32("attempt").unwrap()).collect();
    assert_eq!(numbers, Vec::from_iter(3..=12));
    for (failed, pair) in (3..).zip(attempts.windows(2)) {
        let time =
            |attempt: &Document, name| attempt.get_datetime(name).unwrap().timestamp_millis();
        let due = time(pair[1], "nextAttemptAt");
        assert!(due - time(pair[0], "startedAt") >= (10.0 * 1.5f64.powi(failed - 1)) as i64 - 1);
        assert!(time(pair[1], "startedAt") >= due);
    }
}

#[tokio::test]
async fn a_panic_is_a_failed_attempt_and_a_rejection_gets_no_retry() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let ids = db.publish(0..2).await;
    let wrong_type = db.publisher().await.publish(TOPIC, &"no number").await.unwrap();
    // Without these, three failures in a row would be an outage.
    db.publish(2..6).await;
    let answer = async |event: Received<Numbered>| match (event.data.n, event.attempt) {
        (0, 1) => panic!("out of ink"),
        (1, _) => Err(HandlerError::reject("never")),
        _ => Ok(()),
    };
    let pulse = db.pulse().await;
    inbox.subscribe(&pulse, quick(), answer).await;
    db.wait_status("v2-success", 5).await;
    db.wait_status("v2-error", 2).await;

    let panicked = db.delivery(&ids[0]).await;
    assert_eq!(error_field(attempts(&panicked)[0], "message"), "out of ink");
    assert_eq!(attempts(&db.delivery(&ids[1]).await).len(), 1);
    assert_eq!(error_field(&db.delivery(&wrong_type).await, "name"), "UnexpectedPayload");
}

#[tokio::test]
async fn a_call_that_outlasts_its_lock_is_kept_alive() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let id = db.publish(0..1).await.remove(0);
    let mut listener = quick();
    listener.tuning.lock_timeout = Duration::from_secs(6);
    let (pulse, release) = (db.pulse().await, CancellationToken::new());
    inbox.hold_until(&pulse, listener, &release).await;
    db.wait_status("v2-processing", 1).await;
    let first_deadline = *db.delivery(&id).await.get_datetime("lockedUntil").unwrap();
    let beyond = doc! {"heartbeatAt": {"$gt": first_deadline}};
    until_equal("renewed locks", 1, async || db.count("deliveries", beyond.clone()).await).await;
    release.cancel();
    db.wait_status("v2-success", 1).await;
    assert_eq!(inbox.calls(), [(0, 1)]);
}

#[tokio::test]
async fn a_handler_whose_lock_was_reaped_cannot_end_the_next_claim() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let id = db.publish(0..1).await.remove(0);
    let (stale, release_stale) = (db.pulse().await, CancellationToken::new());
    let mut never_renews = quick();
    never_renews.tuning.lock_timeout = Duration::from_hours(1);
    let stopping = inbox.hold_until(&stale, never_renews, &release_stale).await;
    db.wait_status("v2-processing", 1).await;
    let stopped = tokio::spawn(async move { stopping.unsubscribe().await });
    let expire = doc! {"$set": {"lockedUntil": DateTime::from_millis(0)}};
    db.collection("deliveries").update_one(doc! {}, expire).await.unwrap();

    let (fresh, release_fresh) = (db.pulse().await, CancellationToken::new());
    inbox.hold_until(&fresh, quick(), &release_fresh).await;
    inbox.wait_calls(2).await;
    release_stale.cancel();
    stopped.await.unwrap();
    let delivery = db.delivery(&id).await;
    assert_eq!(delivery.get_str("status").unwrap(), "v2-processing");
    assert_eq!(error_field(attempts(&delivery)[0], "code"), "worker_lost");

    release_fresh.cancel();
    db.wait_status("v2-success", 1).await;
    assert_eq!(inbox.calls(), [(0, 1), (0, 2)]);
}

#[tokio::test]
async fn at_most_once_never_calls_again() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    db.publish(0..8).await;
    let pulse = db.pulse().await;
    inbox.subscribe(&pulse, quick().at_most_once(), async |_| Err("no".into())).await;
    db.wait_status("v2-error", 8).await;
    inbox.assert_once_each(0..8);
}

#[tokio::test]
async fn an_event_that_expired_while_it_waited_is_a_dead_letter() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let ids = db.publish(0..2).await;
    db.discover_only(quick(), &ids[1]).await;
    db.collection("events").delete_one(doc! {"_id": &ids[0]}).await.unwrap();
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick()).await;
    db.wait_status("v2-error", 1).await;
    db.wait_status("v2-success", 1).await;

    let delivery = db.delivery(&ids[0]).await;
    assert_eq!(error_field(&delivery, "code"), "event_expired");
    assert_eq!(delivery.get_i32("expiredEventCount").unwrap(), 1);
    inbox.assert_once_each(1..2);
}

#[tokio::test]
async fn undecodable_documents_become_dead_letters_and_stop_nothing() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let ids = db.publish(0..4).await;
    db.discover_only(quick(), &ids[3]).await;
    for (id, damage) in [
        (&ids[0], doc! {"attempt": "many"}),
        (&ids[1], doc! {"eventIds": 7}),
        (&ids[2], doc! {"attempts": "none", "attempt": 0.0}),
    ] {
        let damage = doc! {"$set": damage};
        db.collection("deliveries").update_one(doc! {"eventId": id}, damage).await.unwrap();
    }
    let stamp = bson::Timestamp { time: 0, increment: 0 };
    let odd =
        doc! {"topic": TOPIC, "sequence": stamp, "data": {"n": 4}, "headers": 1, "createdAt": "x"};
    db.collection("events").insert_one(odd).await.unwrap();
    let mut not_utf8 =
        bson::rawdoc! {"_id": "bad", "topic": TOPIC, "sequence": stamp, "data": "é"}.into_bytes();
    let last_letter = not_utf8.len() - 3;
    not_utf8[last_letter] = 0xff;
    let not_utf8 = bson::RawDocumentBuf::from_bytes(not_utf8).unwrap();
    let insert = bson::rawdoc! {"insert": "orionjs.pulse.events", "documents": [not_utf8]};
    db.db.run_raw_command(insert).await.unwrap();
    db.publish(5..6).await;

    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick()).await;
    db.wait_status("v2-success", 4).await;
    db.wait_status("v2-error", 3).await;
    inbox.assert_once_each(2..6);
    assert_eq!(error_field(&db.delivery(&ids[0]).await, "message"), "its attempt cannot be read");
    assert_eq!(error_field(&db.delivery(&"bad".into()).await, "name"), "UndecodableEvent");
}

#[tokio::test]
async fn events_of_15_mb_are_delivered_and_larger_ones_refused() {
    let db = TestDb::new().await;
    let pulse = db.pulse().await;
    let of_size = |megabytes: usize| NewEvent::new(TOPIC, &"x".repeat(megabytes << 20)).unwrap();
    let refused = pulse.publish_many([of_size(1), of_size(16)]).await.unwrap_err();
    assert!(refused.to_string().contains("the limit is"), "{refused}");
    pulse.publish_many([0, 15, 0, 15, 15, 0].map(of_size)).await.unwrap();

    let (sender, mut sizes) = tokio::sync::mpsc::unbounded_channel();
    let record = move |event: Received<String>| {
        std::future::ready(sender.send(event.data.len() >> 20).map_err(Into::into))
    };
    pulse.subscribe(quick().max_concurrency(1), record).await.unwrap();
    db.wait_status("v2-success", 6).await;
    let mut sizes: Vec<_> = std::iter::from_fn(|| sizes.try_recv().ok()).collect();
    sizes.sort();
    assert_eq!(sizes, [0, 0, 0, 15, 15, 15]);
}
