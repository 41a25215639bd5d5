use std::process::Stdio;

use bson::{DateTime, Timestamp, doc};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::on_pair;
use crate::support::{Inbox, TOPIC, TestDb, quick, until_equal};

/// Event N was published at minute N of 2020.
async fn ten_minutes() -> TestDb {
    let db = TestDb::new().await;
    let events = (0..10u32).map(|n| {
        let time = 1_577_836_800 + 60 * n;
        doc! {
            "_id": format!("e{n}"), "topic": TOPIC, "data": {"n": n}, "sequence": Timestamp { time, increment: 1 },
            "createdAt": DateTime::from_millis(i64::from(time) * 1000),
        }
    });
    db.collection("events").insert_many(events).await.unwrap();
    db
}

const MINUTE_6: &str = "2020-01-01T00:06:00Z";

async fn seek(db: &TestDb, place: &str) -> (u64, u64) {
    let report = db.json(&on_pair(&["seek", "--to", place, "--yes"])).await;
    (report["replayed"].as_u64().unwrap(), report["skipped"].as_u64().unwrap())
}

async fn drain(db: &TestDb, listener: pulse::Listener) -> Inbox {
    let (pulse, inbox) = (db.pulse().await, Inbox::default());
    inbox.accept_all(&pulse, listener).await;
    db.wait_drained().await;
    pulse.close().await;
    inbox
}

#[tokio::test]
async fn seeking_back_replays_from_the_time_and_keeps_earlier_dead_letters() {
    let db = ten_minutes().await;
    db.consume_all(quick(), |n| n == 2 || n == 8).await;
    let before = db.snapshot().await;
    let plan = db.json(&on_pair(&["seek", "--to", MINUTE_6, "--dry-run"])).await;
    assert_eq!(
        plan,
        json!({
            "replayed": 4, "skipped": 0, "stillOwed": 0, "deadLettersRemoved": 1,
            "deadLettersKept": 0, "dryRun": true,
        })
    );
    db.run(&on_pair(&["seek", "--to", MINUTE_6])).await.fails("add --yes");
    db.run(&on_pair(&["seek", "--to", "2999-01-01T00:00:00Z", "--yes"])).await.fails("future");
    assert_eq!(db.snapshot().await, before);

    assert_eq!(seek(&db, MINUTE_6).await, (4, 0));
    drain(&db, quick()).await.assert_once_each(6..10);
    assert_eq!(db.backlog().await.dead_letters, 1);
    assert_eq!(seek(&db, "earliest").await, (10, 0));
    drain(&db, quick()).await.assert_once_each(0..10);
}

#[tokio::test]
async fn seeking_forward_skips_what_is_owed_whether_discovered_or_not() {
    let db = ten_minutes().await;
    db.discover_only(quick(), &"e9".into()).await;
    db.run(&on_pair(&["seek", "--to", "earliest", "--skip", "--yes"])).await.fails("a time");
    let report = db.json(&on_pair(&["seek", "--to", MINUTE_6, "--skip", "--yes"])).await;
    assert_eq!((&report["replayed"], &report["skipped"]), (&json!(0), &json!(6)));
    drain(&db, quick()).await.assert_once_each(6..10);

    db.publish(10..15).await;
    assert_eq!(seek(&db, "latest").await, (0, 5));
    db.publish(15..17).await;
    drain(&db, quick()).await.assert_once_each(15..17);
}

#[tokio::test]
async fn a_failed_batch_across_the_target_loses_none_of_its_events() {
    let db = ten_minutes().await;
    db.consume_all(super::batched(quick(), 4), |n| n == 4).await;
    assert_eq!(seek(&db, MINUTE_6).await, (6, 0));
    drain(&db, super::batched(quick(), 4)).await.assert_once_each(4..10);
}

#[tokio::test]
async fn a_running_worker_finishes_a_seek_whose_command_was_killed() {
    let db = ten_minutes().await;
    let (pulse, inbox, release) = (db.pulse().await, Inbox::default(), CancellationToken::new());
    inbox.hold_until(&pulse, quick(), &release).await;
    inbox.wait_calls(10).await;
    db.wait_cursor(&"e9".into()).await;
    let mut command = db
        .command(&on_pair(&["seek", "--to", "earliest", "--yes"]))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    until_equal("the cursor at the start", true, async || {
        db.subscription().await.cursor.is_start()
    })
    .await;
    command.kill().await.unwrap();
    assert_eq!(db.json(&["status"]).await["subscriptions"][0]["state"], "Seeking");
    assert_eq!(db.count("deliveries", doc! {"status": "v2-processing"}).await, 10);

    release.cancel();
    inbox.wait_calls(20).await;
    db.wait_drained().await;
    let mut numbers = inbox.numbers().split_off(10);
    numbers.sort();
    assert_eq!((numbers, db.subscription().await.seek()), (Vec::from_iter(0..10), None));
}

#[tokio::test]
async fn a_seek_killed_with_no_worker_is_finished_by_the_next_and_refused_under_node() {
    let db = ten_minutes().await;
    // With no retries, each event has a delivery of its own.
    db.consume_all(quick().max_retries(0), |_| false).await;
    let set = async |suffix, filter, fields| {
        db.collection(suffix).update_one(filter, doc! {"$set": fields}).await.unwrap()
    };
    let (later, past) = (db.store.now().saturating_add_millis(600_000), DateTime::from_millis(0));
    // A live lock holds the command up halfway.
    set("deliveries", doc! {"eventId": "e7"}, doc! {"lockedUntil": later}).await;
    let mut command = db.command(&on_pair(&["seek", "--to", MINUTE_6, "--yes"])).spawn().unwrap();
    until_equal("deliveries", 7, async || db.count("deliveries", doc! {}).await).await;
    command.kill().await.unwrap();
    set("deliveries", doc! {"eventId": "e7"}, doc! {"lockedUntil": past}).await;
    set("subscriptions", doc! {}, doc! {"discoveryLockedUntil": past}).await;
    drain(&db, quick().max_retries(0)).await.assert_once_each(6..10);

    set(
        "subscriptions",
        doc! {},
        doc! {"discoveryLockToken": "node's", "discoveryLockedUntil": later},
    )
    .await;
    db.run(&on_pair(&["seek", "--to", "earliest", "--yes"])).await.fails("a Node consumer leads");
}

#[tokio::test]
async fn a_retrying_batch_across_the_target_does_not_turn_a_replay_into_a_skip() {
    let db = ten_minutes().await;
    db.consume_all(super::batched(quick(), 7), |_| false).await;
    let retrying = doc! {"$set": {"status": "v2-pending", "nextAttemptAt": DateTime::MAX}};
    db.collection("deliveries").update_one(doc! {"eventId": "e6"}, retrying).await.unwrap();
    assert_eq!(seek(&db, MINUTE_6).await, (10, 0));
}

#[tokio::test]
async fn a_time_that_the_subscription_has_not_reached_changes_nothing() {
    let db = ten_minutes().await;
    db.publisher().await; // builds the indexes
    db.store.declare_subscription(&db.key(), &quick().settings).await.unwrap();
    let said = db.run(&on_pair(&["seek", "--to", MINUTE_6, "--yes"])).await.ok();
    assert!(said.contains("Nothing to replay") && said.contains("still owed 6 events"), "{said}");
    drain(&db, quick()).await.assert_once_each(0..10);
}

#[tokio::test]
async fn a_replay_keeps_the_earlier_events_that_are_owed() {
    let db = ten_minutes().await;
    db.discover_only(quick(), &"e9".into()).await;
    assert_eq!(seek(&db, MINUTE_6).await, (4, 0));
    drain(&db, quick()).await.assert_once_each(0..10);

    // Now one earlier event is owed, while all the later ones have been delivered.
    let owed = doc! {
        "$set": {"status": "v2-pending", "nextAttemptAt": DateTime::now()}, "$unset": {"endedAt": 1},
    };
    db.collection("deliveries").update_one(doc! {"eventId": "e5"}, owed).await.unwrap();
    let said = db.run(&on_pair(&["seek", "--to", MINUTE_6, "--yes"])).await.ok();
    assert!(said.contains("Replaying 4 events") && said.contains("still owed 1 event "), "{said}");
    drain(&db, quick()).await.assert_once_each(5..10);
}

/// Records a replay from minute 6 that was planned when the subscription stood elsewhere, and has
/// a worker carry it out.
async fn finish_stale_replay(db: &TestDb) {
    let time = DateTime::parse_rfc3339_str(MINUTE_6).unwrap();
    let sequence = pulse::model::Position::before(time).sequence;
    let seek = doc! {"sequence": sequence, "eventId": "", "time": time, "forward": false};
    db.collection("subscriptions")
        .update_one(doc! {}, doc! {"$set": {"seek": seek}})
        .await
        .unwrap();
    // With a lower version it adopts the stored settings, and with no sink it delivers nothing.
    let mut worker = db.worker(json!({}));
    worker.wait_ready().await;
    until_equal("the seek", None, async || db.subscription().await.seek()).await;
    worker.terminate().await;
}

#[tokio::test]
async fn a_replay_does_not_advance_a_cursor_that_went_back_after_it_was_planned() {
    let db = ten_minutes().await;
    db.consume_all(quick().config_version(1), |_| false).await;
    assert_eq!(seek(&db, "earliest").await, (10, 0));
    finish_stale_replay(&db).await;
    assert_eq!(db.backlog().await.total(), 10);
    drain(&db, quick()).await.assert_once_each(0..10);
}

#[tokio::test]
async fn a_replay_keeps_all_of_an_owed_batch_that_was_made_after_it_was_planned() {
    let db = ten_minutes().await;
    db.discover_only(super::batched(quick().config_version(1), 4), &"e9".into()).await;
    finish_stale_replay(&db).await;
    assert_eq!(db.backlog().await.total(), 10);
    drain(&db, quick()).await.assert_once_each(0..10);
}

#[tokio::test]
async fn a_replay_keeps_the_rest_of_an_owed_batch_whose_first_event_has_expired() {
    let db = ten_minutes().await;
    db.discover_only(super::batched(quick(), 4), &"e9".into()).await;
    db.collection("events").delete_one(doc! {"_id": "e4"}).await.unwrap();
    assert_eq!(seek(&db, MINUTE_6).await, (5, 0));
    let mut delivered = drain(&db, super::batched(quick(), 4)).await.numbers();
    delivered.sort();
    assert_eq!(delivered, [0, 1, 2, 3, 5, 6, 7, 8, 9]);
}
