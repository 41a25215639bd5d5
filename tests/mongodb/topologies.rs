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

/// MongoDB lets other writes in between the steps of a query. The parameter makes it do that at every step.
#[tokio::test]
async fn a_delivery_is_not_overlooked_while_its_status_changes() {
    let servers = Servers::replica_set(1).await;
    servers.admin(doc! {"setParameter": 1, "internalQueryExecYieldIterations": 1}).await;
    for _ in 0..3 {
        let (db, inbox) = (TestDb::on(&servers.uri).await, Inbox::default());
        let first = db.publish(0..1).await.remove(0);
        db.discover_only(quick(), &first).await;
        // A Node leader that crashes can leave a delivery ahead of its cursor.
        let no_cursor = doc! {"$unset": {"cursorSequence": "", "cursorSequenceEventId": ""}};
        db.collection("subscriptions").update_one(doc! {}, no_cursor).await.unwrap();
        let later = db.store.now().saturating_add_millis(3_600_000);
        let change = |status| {
            let fields = doc! {"status": status, "nextAttemptAt": later, "lockedUntil": later};
            doc! {"q": {"eventId": first.as_str()}, "u": {"$set": fields}}
        };
        let changes: Vec<_> =
            ["v2-processing", "v2-pending"].repeat(200).into_iter().map(change).collect();
        let update = doc! {"update": db.collection("deliveries").name(), "updates": changes, "writeConcern": {"w": 1}};
        db.db.run_command(update.clone()).await.unwrap();
        let keep_changing = async {
            loop {
                db.db.run_command(update.clone()).await.unwrap();
            }
        };
        let pulse = db.pulse().await;
        let take_over = async {
            inbox.accept_all(&pulse, quick()).await;
            db.wait_cursor(&db.publish(1..2).await[0]).await;
        };
        tokio::select! {
            () = keep_changing => {}
            () = take_over => {}
        }
        inbox.wait_calls(1).await;
        pulse.close().await;
        inbox.assert_once_each(1..2);
    }
}
