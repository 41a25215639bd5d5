//! A standalone server, and a sharded cluster.

use std::assert_matches;

use bson::doc;
use pulse::{Error, Received};

use crate::support::*;

#[tokio::test]
async fn a_standalone_server_refuses_batches_and_runs_the_rest() {
    let server = Servers::standalone().await;
    let (db, inbox) = (TestDb::on(&server.uri).await, Inbox::default());
    let pulse = db.pulse().await;
    let refused = pulse.subscribe_batch(TOPIC, 10, async |_: Vec<Received<()>>| Ok(())).await;
    assert_matches!(refused, Err(Error::BatchesNeedTransactions));
    assert_eq!(db.count("subscriptions", doc! {}).await, 0);

    let mut with_change_stream = quick_on("c");
    with_change_stream.tuning.change_stream = true;
    let listeners = [
        TOPIC.into(),
        quick_on("a").ordered(true),
        quick_on("b").at_most_once(),
        with_change_stream,
    ];
    for (first, listener) in (0..).step_by(5).zip(listeners) {
        let topic = listener.topic.clone();
        inbox.accept_all(&pulse, listener).await;
        db.publish_to(&topic, first..first + 5).await;
    }
    db.wait_status("v2-success", 20).await;

    let long_ago = bson::Timestamp { time: 1, increment: 1 };
    let late = doc! {"_id": "late", "topic": "b", "sequence": long_ago, "data": {"n": 20}};
    db.collection("events").insert_one(late).await.unwrap();
    db.wait_status("v2-success", 21).await;
    inbox.assert_once_each(0..21);
}

#[tokio::test]
async fn the_core_tests_pass_through_mongos_with_deliveries_on_two_shards() {
    let cluster = Servers::sharded().await;
    let run = tokio::process::Command::new(std::env::current_exe().unwrap())
        .args(["core::", "event_copies::dead_letters_and", "--test-threads=3"])
        .env("PULSE_TEST_MONGODB_URI", &cluster.uri)
        .kill_on_drop(true)
        .output();
    let output = run.await.unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("core::delivering"), "{printed}");
}
