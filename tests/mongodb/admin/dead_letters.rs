use std::time::Duration;

use bson::doc;
use pulse::EventId;
use serde_json::json;

use super::{column, on_pair};
use crate::support::{Inbox, Sink, TOPIC, TestDb, quick, until_equal};

/// Ten events, of which 1, 4 and 7 are dead letters.
async fn three_dead() -> (TestDb, Vec<EventId>) {
    let db = TestDb::new().await;
    let ids = db.publish(0..10).await;
    db.consume_all(quick(), |n| n % 3 == 1).await;
    (db, ids)
}

#[tokio::test]
async fn dead_letters_are_chosen_by_id_time_or_literal_error_text() {
    let (db, ids) = three_dead().await;
    let long_ago = db.store.now().saturating_add_millis(-7_200_000);
    db.collection("deliveries")
        .update_one(doc! {"eventId": &ids[1]}, doc! {"$set": {"endedAt": long_ago}})
        .await
        .unwrap();
    for (filter, expected) in [
        (&[][..], &[7, 4, 1][..]),
        (&["--since", "1h"], &[7, 4]),
        (&["--until", "1h"], &[1]),
        (&["--error", "no PRICE ($) for 4"], &[4]),
        (&["--error", "$error.name"], &[]),
        (&["--error", ".*"], &[]),
        (&["--limit", "1"], &[7]),
    ] {
        let listed = db.json(&[&["dead-letters", "list"], filter].concat()).await;
        let expected: Vec<_> = expected.iter().map(|n: &usize| ids[*n].as_str()).collect();
        assert_eq!(column(&listed["deadLetters"], "eventId"), expected, "{filter:?}");
    }
    let delivery = db.delivery(&ids[4]).await;
    for id in [ids[4].as_str(), delivery.get_str("_id").unwrap()] {
        let shown = db.json(&on_pair(&["dead-letters", "show", "--id", id])).await;
        assert_eq!(
            (&shown["events"][0]["data"], &shown["attempts"][0]["status"]),
            (&json!({"n": 4}), &json!("error"))
        );
    }
}

#[tokio::test]
async fn nothing_changes_without_consent_or_with_a_wrong_id() {
    let (db, ids) = three_dead().await;
    let before = db.snapshot().await;
    for verb in ["retry", "discard"] {
        let run =
            async |args: &[&str]| db.run(&on_pair(&[&["dead-letters", verb], args].concat())).await;
        assert_eq!(
            run(&["--all", "--dry-run", "--yes"]).await.ok(),
            format!("Would {verb} 3 events.\n")
        );
        run(&["--all"]).await.fails("add --yes");
        run(&["--id", ids[1].as_str(), "--id", ids[0].as_str(), "--yes"])
            .await
            .fails("has no dead letter");
        assert_eq!(run(&["--yes"]).await.code, Some(2));
        db.run(&["dead-letters", verb, "--all", "--yes", "--group", "billing"])
            .await
            .fails("both --group and --topic");
    }
    assert_eq!(db.snapshot().await, before);
}

#[tokio::test]
async fn a_retry_keeps_the_event_id_has_all_its_retries_and_reports_what_expired() {
    let (db, ids) = three_dead().await;
    db.lose(&ids[7]).await;
    let stale =
        doc! {"headKey": "k", "blame": "event", "failingSince": db.store.now(), "canaryToken": "t"};
    db.collection("deliveries")
        .update_one(doc! {"eventId": &ids[1]}, doc! {"$set": stale})
        .await
        .unwrap();
    let report = db.json(&on_pair(&["dead-letters", "retry", "--all", "--yes"])).await;
    assert_eq!(
        report,
        json!({"retried": 2, "expired": 1, "expiredEventIds": [ids[7]], "dryRun": false})
    );
    let queued = db.delivery(&ids[1]).await;
    assert!(
        !["headKey", "failingSince", "blame", "canaryToken", "expiresAt"]
            .iter()
            .any(|it| queued.contains_key(it))
    );

    let (pulse, inbox) = (db.pulse().await, Inbox::default());
    inbox
        .subscribe(
            &pulse,
            quick(),
            async |it| if it.data.n == 4 { Err("again".into()) } else { Ok(()) },
        )
        .await;
    db.wait_drained().await;
    let mut calls = inbox.calls();
    calls.sort();
    assert_eq!(calls, [(1, 1), (4, 1), (4, 2), (4, 3), (4, 4)]);
    assert_eq!(db.delivery(&ids[1]).await.get_array("attempts").unwrap().len(), 2);
}

#[tokio::test]
async fn a_batch_is_retried_whole_by_any_member_and_an_ordered_subscription_takes_a_retry() {
    let db = TestDb::new().await;
    let ids = db.publish(0..3).await;
    let listener = || super::batched(quick(), 3).ordered(true);
    db.consume_all(listener(), |n| n == 0).await;
    let (pulse, inbox) = (db.pulse().await, Inbox::default());
    inbox.accept_all(&pulse, listener()).await;
    db.lose(&ids[1]).await;
    let report =
        db.json(&on_pair(&["dead-letters", "retry", "--id", ids[0].as_str(), "--yes"])).await;
    assert_eq!((&report["retried"], &report["expiredEventIds"]), (&json!(2), &json!([ids[1]])));
    db.wait_status("v2-success", 1).await;
    assert_eq!(inbox.numbers(), [0, 2]);
}

#[tokio::test]
async fn a_discarded_event_is_never_delivered_again_and_is_cleaned_up() {
    let (db, ids) = three_dead().await;
    assert!(db.subscription().await.settled.is_start());
    let report = db.json(&on_pair(&["dead-letters", "discard", "--error", "for 1", "--yes"])).await;
    assert_eq!((&report["discarded"], db.backlog().await.dead_letters), (&json!(1), 2));
    assert_eq!(
        db.json(&["history", "-e", ids[1].as_str()]).await["groups"][0]["state"],
        "Discarded"
    );

    let (pulse, inbox, mut listener) = (db.pulse().await, Inbox::default(), quick());
    listener.tuning.settle_lag = Duration::from_millis(200);
    listener.tuning.cleanup_interval = Duration::from_millis(100);
    inbox.accept_all(&pulse, listener).await;
    until_equal("deliveries", 2, async || db.count("deliveries", doc! {}).await).await;
    pulse.close().await;
    assert_eq!(inbox.calls(), []);

    db.run(&on_pair(&["dead-letters", "discard", "--all", "--yes"])).await.ok();
    assert_eq!((db.count("deliveries", doc! {}).await, db.count("events", doc! {}).await), (0, 10));
}

#[tokio::test]
async fn an_event_that_cannot_be_read_can_be_shown_and_discarded() {
    let (db, sink) = (TestDb::new().await, Sink::accepting().await);
    let stamp = bson::Timestamp { time: 0, increment: 0 };
    for (id, data) in [("text", bson::rawbson!("é")), ("nested", bson::rawbson!({"a": "é"}))] {
        let event = bson::rawdoc! {"_id": id, "topic": TOPIC, "sequence": stamp, "data": data};
        let mut bytes = event.into_bytes();
        *bytes.iter_mut().rfind(|byte| **byte != 0).unwrap() = 0xff;
        let not_utf8 = bson::RawDocumentBuf::from_bytes(bytes).unwrap();
        let insert = bson::rawdoc! {"insert": "orionjs.pulse.events", "documents": [not_utf8]};
        db.db.run_raw_command(insert).await.unwrap();
    }
    let _worker = db.worker(json!({"sink": {"url": sink.url()}}));
    db.wait_status("v2-error", 2).await;
    for id in ["text", "nested"] {
        let shown = db.run(&on_pair(&["dead-letters", "show", "--id", id])).await.ok();
        assert!(shown.contains("(it cannot be read: "), "{shown}");
        assert_eq!(db.json(&["history", "--event", id]).await["groups"][0]["state"], "DeadLetter");
        db.run(&on_pair(&["dead-letters", "discard", "--id", id, "--yes"])).await.ok();
    }
    assert_eq!(db.backlog().await.dead_letters, 0);
}
