//! Indexes are created, validated and never dropped.

use std::time::Duration;

use bson::{Document, doc};
use pulse::{Error, Options, Pulse};

use crate::support::*;

async fn create_index(db: &TestDb, collection: &str, spec: Document) {
    let command = doc! {"createIndexes": db.collection(collection).name(), "indexes": [spec]};
    db.db.run_command(command).await.unwrap();
}

#[tokio::test]
async fn an_incompatible_index_is_named_and_left_alone() {
    let name = "pulse_events_topic_sequence_id";
    let key = doc! {"topic": 1, "sequence": 1, "_id": 1};
    let db = TestDb::new().await;
    for (problem, spec) in [
        ("key", doc! {"name": name, "key": {"sequence": 1, "topic": 1, "_id": 1}}),
        ("unique", doc! {"name": name, "key": &key, "unique": true}),
        ("sparse", doc! {"name": name, "key": &key, "sparse": true}),
        ("hidden", doc! {"name": name, "key": &key, "hidden": true}),
        ("collation", doc! {"name": name, "key": &key, "collation": {"locale": "fr"}}),
        (
            "partialFilterExpression",
            doc! {"name": "mine", "key": &key, "partialFilterExpression": {"a": 1}},
        ),
        (
            "expireAfterSeconds",
            doc! {"name": "mine", "key": {"expiresAt": 1}, "expireAfterSeconds": 60},
        ),
    ] {
        create_index(&db, "events", spec.clone()).await;
        let refused = Pulse::connect(Options::new(&db.uri, GROUP)).await.err().expect(problem);
        let Error::IncompatibleIndex { name, problem: found, .. } = &refused else {
            panic!("{refused}")
        };
        assert_eq!(name, spec.get_str("name").unwrap());
        assert!(found.starts_with(problem), "{found}");
        db.collection("events").drop_index(name).await.unwrap();
    }
    db.pulse().await;
}

#[tokio::test]
async fn an_index_under_its_older_name_is_accepted() {
    let db = TestDb::new().await;
    let older = doc! {
        "name": "pulse_deliveries_concurrent_processing",
        "key": {"consumerGroup": 1.0, "lockedUntil": 1i64, "topic": 1},
        "partialFilterExpression": {"status": "v2-processing"},
    };
    create_index(&db, "deliveries", older).await;
    db.pulse().await;
    let names = db.collection("deliveries").list_index_names().await.unwrap();
    assert!(names.iter().any(|name| name == "pulse_deliveries_v2_pending"));
    assert!(!names.iter().any(|name| name == "pulse_deliveries_v2_processing"));
}

#[tokio::test]
async fn a_running_worker_rebuilds_a_dropped_index() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, settling_in(Duration::from_mins(2))).await;
    db.publisher().await;
    db.collection("events").drop_index("pulse_events_topic_sequence_id").await.unwrap();
    db.publish(0..3).await;
    db.wait_status("v2-success", 3).await;
}
