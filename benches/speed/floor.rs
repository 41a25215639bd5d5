//! The bare writes that the same documents need, with no reads, leases or handlers.

use std::time::Instant;

use bson::{DateTime, Document, RawDocumentBuf, Timestamp, doc, rawdoc};
use futures::future::join_all;
use mongodb::options::Hint;

use crate::lab::{GROUP, Lab, PAYLOAD_BYTES, payload};

const WRITERS: usize = 3;
const GROUP_SIZE: usize = 512;

fn id() -> String {
    uuid::Uuid::now_v7().to_string()
}

/// Inserts deliveries already claimed, and ends each group with one update.
pub async fn deliveries(lab: &Lab, count: usize) -> f64 {
    lab.reset().await;
    let (began, rounds) = (Instant::now(), count / WRITERS / GROUP_SIZE);
    let writer = |_| {
        let collection = lab.collection("deliveries").clone_with_type::<RawDocumentBuf>();
        tokio::spawn(async move {
            for _ in 0..rounds {
                let (token, now) = (id(), DateTime::now());
                let events: Vec<_> = (0..GROUP_SIZE).map(|_| id()).collect();
                let claimed = (1..)
                    .zip(&events)
                    .map(|(increment, event)| claimed(event, increment, &token, now));
                collection.insert_many(claimed).ordered(false).await.unwrap();
                let filter =
                    doc! {"consumerGroup": GROUP, "eventId": {"$in": events}, "lockToken": token};
                let index = Hint::Keys(doc! {"consumerGroup": 1, "eventId": 1});
                let ended = collection.update_many(filter, success(now)).hint(index).await.unwrap();
                assert_eq!(ended.modified_count, GROUP_SIZE as u64);
            }
        })
    };
    join_all((0..WRITERS).map(writer)).await.into_iter().for_each(Result::unwrap);
    (rounds * WRITERS * GROUP_SIZE) as f64 / began.elapsed().as_secs_f64()
}

fn claimed(event: &str, increment: u32, token: &str, now: DateTime) -> RawDocumentBuf {
    rawdoc! {
        "_id": id(), "eventId": event, "consumerGroup": GROUP, "topic": "floor", "eventCreatedAt": now,
        "eventSequence": Timestamp { time: (now.timestamp_millis() / 1000) as u32, increment },
        "status": "v2-processing", "attempt": 1, "attempts": [], "createdAt": now, "updatedAt": now,
        "attemptId": id(), "attemptCreatedAt": now, "nextAttemptAt": now, "executionVersion": 2,
        "startedAt": now, "lockOwner": token, "lockToken": token, "lockedAt": now, "lockedUntil": now, "heartbeatAt": now,
    }
}

fn success(now: DateTime) -> Vec<Document> {
    let moved = [
        "nextAttemptAt",
        "startedAt",
        "lockOwner",
        "lockToken",
        "lockedAt",
        "lockedUntil",
        "heartbeatAt",
    ];
    let mut attempt = doc! {
        "_id": "$attemptId", "attempt": 1, "status": "success", "createdAt": "$attemptCreatedAt", "endedAt": now, "durationMs": 0,
    };
    attempt.extend(moved.map(|name| (name.to_owned(), format!("${name}").into())));
    let ended = doc! {
        "status": "v2-success", "finalAttempt": 1, "endedAt": now, "updatedAt": now,
        "expiresAt": now.saturating_add_millis(86_400_000), "attempts": [attempt],
    };
    let gone = [&moved[..], &["attemptId", "attemptCreatedAt"]].concat();
    vec![doc! {"$set": ended}, doc! {"$unset": gone}]
}

/// Inserts events `at_once` at a time, from one task.
pub async fn events(lab: &Lab, at_once: usize, count: usize) -> f64 {
    let collection = lab.collection("events").clone_with_type::<RawDocumentBuf>();
    let data = pulse::model::json::to_bson(&payload(0, PAYLOAD_BYTES)).unwrap();
    let event = |_| {
        let (stamp, now) = (Timestamp { time: 0, increment: 0 }, DateTime::now());
        let expiry = now.saturating_add_millis(86_400_000);
        rawdoc! {"_id": id(), "topic": "floor", "sequence": stamp, "createdAt": now, "expiresAt": expiry, "publisher": GROUP, "data": data.as_raw_bson_ref()}
    };
    let began = Instant::now();
    for _ in 0..count / at_once {
        collection.insert_many((0..at_once).map(event)).await.unwrap();
    }
    count as f64 / began.elapsed().as_secs_f64()
}
