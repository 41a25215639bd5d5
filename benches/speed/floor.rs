//! The bare writes that the same events need, with nothing of Pulse around them.

use std::time::Instant;

use bson::{DateTime, RawDocumentBuf, Timestamp, rawdoc};

use crate::lab::{GROUP, Lab, PAYLOAD_BYTES, payload};

/// Events a second, when one task makes `writes` majority writes of `at_once` events each.
pub async fn inserts(lab: &Lab, at_once: usize, writes: usize) -> f64 {
    let collection = lab.collection("events").clone_with_type::<RawDocumentBuf>();
    let data = pulse::model::json::to_bson(&payload(0, PAYLOAD_BYTES)).unwrap();
    let event = |_| {
        let (stamp, now) = (Timestamp { time: 0, increment: 0 }, DateTime::now());
        let (id, expiry) =
            (uuid::Uuid::now_v7().to_string(), now.saturating_add_millis(86_400_000));
        rawdoc! {"_id": id, "topic": "floor", "sequence": stamp, "createdAt": now, "expiresAt": expiry, "publisher": GROUP, "data": data.as_raw_bson_ref()}
    };
    let began = Instant::now();
    for _ in 0..writes {
        collection.insert_many((0..at_once).map(event)).await.unwrap();
    }
    (at_once * writes) as f64 / began.elapsed().as_secs_f64()
}
