//! `retryMaxDelayMs`, from a manifest to the stored document and back.

use std::time::Duration;

use axum::http::StatusCode;
use bson::doc;
use pulse::{Error, Listener};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn the_limit_shortens_the_waits_of_a_worker_and_is_imported() {
    let db = TestDb::new().await;
    let sink = Sink::start(async |_| StatusCode::INTERNAL_SERVER_ERROR).await;
    db.publish(0..1).await;
    // Without the limit, the first retry would be a day away.
    let _worker = db.worker(json!({
        "sink": {"url": sink.url()}, "retryDelayMs": 86_400_000, "retryMaxDelayMs": 20,
    }));
    db.wait_status("v2-error", 1).await;
    assert_eq!(sink.requests().len(), 4);

    let yaml = db.command(&["import"]).output().await.unwrap().stdout;
    let manifests: Vec<Value> = serde_saphyr::from_slice_multiple(&yaml).unwrap();
    assert_eq!(manifests[1]["spec"]["retryMaxDelayMs"], 20);
}

#[tokio::test]
async fn the_limit_belongs_to_the_version_that_stored_it() {
    let db = TestDb::new().await;
    db.publisher().await; // builds the indexes
    let declare = async |listener: Listener| {
        let stored = db.store.declare_subscription(&db.key(), &listener.settings).await;
        stored.map(|it| it.settings.retry.max_delay_ms)
    };
    let plain = |version| quick().config_version(version);
    let limited = |version| plain(version).retry_max_delay(Duration::from_mins(1));
    assert_eq!(declare(limited(1)).await.unwrap(), Some(60_000.0));
    let conflict = declare(plain(1)).await.unwrap_err().to_string();
    assert!(conflict.contains("retryMaxDelayMs is none (stored: 60000)"), "{conflict}");

    // Node stores a higher version by setting only the fields that it knows.
    let from_node = doc! {"$set": {"configVersion": 2}};
    db.collection("subscriptions").update_one(doc! {}, from_node).await.unwrap();
    assert_eq!(declare(plain(2)).await.unwrap(), None);
    assert!(matches!(declare(limited(2)).await, Err(Error::VersionConflict { .. })));

    assert_eq!(declare(limited(3)).await.unwrap(), Some(60_000.0));
    assert_eq!(declare(plain(4)).await.unwrap(), None);
    assert_eq!(db.count("subscriptions", doc! {"retryMaxDelayMs": {"$exists": true}}).await, 0);
}
