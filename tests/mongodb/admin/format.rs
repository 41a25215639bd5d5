//! The stored format that Node Pulse 4.5.14 to 4.5.18 relies on, stated apart from the code that
//! writes it.

use std::time::Duration;

use bson::{Bson, Document, doc};
use futures::FutureExt;
use pulse::{HandlerError, NewEvent};
use tokio_util::sync::CancellationToken;

use super::on_pair;
use crate::support::{Inbox, Numbered, TestDb, quick, quick_on};

const LOCK: &str =
    "startedAt:date lockOwner:uuid lockToken:uuid lockedAt:date lockedUntil:date heartbeatAt:date";
const OPEN: &str = "attemptId:uuid attemptCreatedAt:date nextAttemptAt:date";
const ENDED: &str = "finalAttempt:count endedAt:date expiresAt?:date";

/// Each rule is `name:type`, with `?` after the name of a field that may be absent.
#[track_caller]
fn has(document: &Document, rules: &str) {
    for (name, kind) in rules.split(' ').map(|rule| rule.split_once(':').unwrap()) {
        let fits = match (kind, document.get(name.trim_end_matches('?'))) {
            (_, None) => name.ends_with('?'),
            ("any", _) | ("text", Some(Bson::String(_))) | ("date", Some(Bson::DateTime(_))) => {
                true
            }
            ("flag", Some(Bson::Boolean(_))) | ("list", Some(Bson::Array(_))) => true,
            ("object", Some(Bson::Document(_))) => true,
            ("stamp", Some(Bson::Timestamp(stamp))) => stamp.time > 0,
            ("uuid", Some(Bson::String(id))) => {
                id.parse::<uuid::Uuid>().is_ok_and(|it| it.get_version_num() == 7)
            }
            ("count" | "number", Some(Bson::Int32(number))) => *number >= 0,
            ("count" | "number", Some(Bson::Int64(number))) => *number >= 0,
            ("number", Some(Bson::Double(number))) => *number >= 0.0,
            (words, Some(Bson::String(word))) => {
                words.contains('|') && words.split('|').any(|it| it == word)
            }
            _ => false,
        };
        assert!(fits, "{name} is not {kind} in {document:#}");
    }
}

#[track_caller]
fn lacks(document: &Document, rules: &str) {
    for name in rules.split(' ').map(|rule| rule.split([':', '?']).next().unwrap()) {
        assert!(!document.contains_key(name), "{name} is left in {document:#}");
    }
}

fn check_error(holder: &Document, failed: bool) {
    assert_eq!(holder.contains_key("error"), failed, "{holder:#}");
    let Ok(error) = holder.get_document("error") else { return };
    has(error, "code:handler_error|worker_lost|event_expired name:text message:text stack?:text");
    for (name, most) in [("name", 256), ("message", 2048), ("stack", 4096)] {
        assert!(error.get_str(name).unwrap_or_default().encode_utf16().count() <= most, "{name}");
    }
}

fn check_delivery(delivery: &Document, event: Option<&Document>) {
    has(
        delivery,
        "_id:uuid eventId:text consumerGroup:text topic:text eventCreatedAt:date eventSequence?:stamp",
    );
    has(delivery, "attempt:count attempts:list createdAt:date updatedAt:date eventIds?:list");
    lacks(delivery, "needsReconciliation");
    if let Some(event) = event {
        assert_eq!(delivery.get("eventSequence"), event.get("sequence"), "{delivery:#}");
        assert_eq!(delivery.get("eventCreatedAt"), event.get("createdAt"), "{delivery:#}");
    }
    if let Ok(members) = delivery.get_array("eventIds") {
        assert_eq!(members.last(), delivery.get("eventId"));
    }
    let status = delivery.get_str("status").unwrap();
    let (present, absent) = match status {
        "v2-pending" => (vec![OPEN], vec![LOCK, ENDED]),
        "v2-processing" => (vec![OPEN, LOCK], vec![ENDED]),
        "v2-success" | "v2-error" => (vec![ENDED], vec![OPEN, LOCK]),
        other => panic!("the status {other}"),
    };
    present.into_iter().for_each(|rules| has(delivery, rules));
    absent.into_iter().for_each(|rules| lacks(delivery, rules));
    check_error(delivery, status == "v2-error");
    let attempts = delivery.get_array("attempts").unwrap();
    assert!(attempts.len() <= 10);
    for attempt in attempts.iter().map(|it| it.as_document().unwrap()) {
        has(
            attempt,
            "_id:uuid attempt:count status:success|error createdAt:date nextAttemptAt:date",
        );
        has(attempt, "endedAt:date durationMs:count expiredEventCount?:count");
        has(attempt, LOCK);
        check_error(attempt, attempt.get_str("status").unwrap() == "error");
    }
}

impl TestDb {
    /// Checks every subscription and delivery.
    pub(super) async fn check_format(&self) {
        for it in self.find("subscriptions", doc! {}).await {
            has(
                &it,
                "_id:uuid consumerGroup:text topic:text createdAt:date updatedAt:date configVersion?:count",
            );
            has(
                &it,
                "offsetReset:latest|earliest delivery:at-least-once|at-most-once maxRetries:count",
            );
            has(
                &it,
                "retryDelayMs:number retryBackoffMultiplier:number receiverMode?:single|batch batchSize?:count",
            );
            has(
                &it,
                "cursorSequence?:stamp cursorSequenceEventId?:text cursorCreatedAt?:date cursorEventId?:text",
            );
            has(
                &it,
                "discoveryLockOwner?:uuid discoveryLockToken?:uuid discoveryLockedUntil?:date ordered?:flag",
            );
            assert_eq!(it.contains_key("cursorSequence"), it.contains_key("cursorSequenceEventId"));
            lacks(
                &it,
                "executionVersion embeddedExecutionSeen orderedLockOwner orderedLockToken orderedLockedUntil",
            );
        }
        let events = self.find("events", doc! {}).await;
        for delivery in self.find("deliveries", doc! {}).await {
            check_delivery(
                &delivery,
                events.iter().find(|it| it.get("_id") == delivery.get("eventId")),
            );
        }
    }
}

#[tokio::test]
async fn every_kind_of_document_that_we_write_keeps_to_the_stored_format() {
    let db = TestDb::new().await;
    let pulse = db.pulse().await;
    let ids = db.publish(0..7).await;
    pulse
        .publish_many([NewEvent::new("batches", &Numbered { n: 1 }).unwrap().header("a", "b")])
        .await
        .unwrap();
    db.run_with(&["publish", "batches", "-f", "-", "-H", "a=b"], b"{\"n\":2}\n{\"n\":3}")
        .await
        .ok();
    db.discover_only(quick().max_retries(12).retry_backoff_multiplier(1.0), &ids[6]).await;
    db.collection("events").delete_one(doc! {"_id": &ids[6]}).await.unwrap();

    let release = CancellationToken::new();
    let held = release.clone();
    let answer = move |event: pulse::Received<Numbered>| {
        let held = held.clone();
        async move {
            match event.data.n {
                1 | 2 => Err(HandlerError::reject("🙂".repeat(3000))),
                3 if event.attempt <= 11 => Err("not yet".into()),
                4 => held.cancelled().map(Ok).await,
                _ => Ok(()),
            }
        }
    };
    Inbox::default()
        .subscribe(&pulse, quick().max_retries(12).retry_backoff_multiplier(1.0), answer)
        .await;
    Inbox::default().accept_all(&pulse, super::batched(quick_on("batches"), 5)).await;
    let slow = quick_on("slow").retry_delay(Duration::from_hours(1));
    Inbox::default().subscribe(&pulse, slow, async |_| Err("later".into())).await;
    db.publish_to("slow", 0..1).await;
    for (status, count) in
        [("v2-success", 4), ("v2-error", 3), ("v2-processing", 1), ("v2-pending", 1)]
    {
        db.wait_status(status, count).await;
    }
    db.check_format().await;
    release.cancel();
    pulse.close().await;

    db.run(&on_pair(&["dead-letters", "retry", "--id", ids[1].as_str(), "--yes"])).await.ok();
    db.run(&on_pair(&["dead-letters", "discard", "--id", ids[2].as_str(), "--yes"])).await.ok();
    db.check_format().await;
    assert_eq!(
        db.count("deliveries", doc! {"eventIds": null, "executionVersion": {"$ne": 2}}).await,
        0
    );
    assert_eq!(db.count("subscriptions", doc! {"ordered": {"$type": "bool"}}).await, 3);
    for place in ["latest", "1h", "earliest"] {
        db.run(&on_pair(&["seek", "--to", place, "--yes"])).await.ok();
        db.check_format().await;
    }
    for event in db.find("events", doc! {}).await {
        has(
            &event,
            "_id:uuid topic:text data:any publisher?:text headers?:object createdAt:date sequence:stamp expiresAt:date",
        );
    }
}
