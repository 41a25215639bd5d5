//! A database that was restored into a server whose clock is an hour behind the old one's.

use std::{ops::Range, time::Duration};

use bson::{DateTime, Timestamp, doc};
use pulse::Listener;

use super::{batched, on_pair};
use crate::support::*;

const HOUR: i64 = 3600;

fn in_seconds(seconds: i64) -> DateTime {
    DateTime::now().saturating_add_millis(seconds * 1000)
}

fn stamp(seconds: i64) -> Timestamp {
    Timestamp { time: (in_seconds(seconds).timestamp_millis() / 1000) as u32, increment: 1 }
}

impl TestDb {
    /// Stores events as a restore does, with their old stamps: this many seconds from now.
    async fn restore_events(&self, numbers: Range<u32>, seconds: i64) -> Timestamp {
        let sequence = stamp(seconds);
        let event = |n| {
            doc! {
                "_id": format!("restored-{n}"), "topic": TOPIC, "sequence": sequence,
                "createdAt": in_seconds(seconds), "data": {"n": n},
            }
        };
        self.collection("events").insert_many(numbers.map(event)).await.unwrap();
        sequence
    }

    /// The backup was taken while a worker led. It had delivered and cleaned up the events from 100 on.
    async fn restored(listener: &Listener) -> Self {
        let db = Self::for_ordering().await;
        db.publisher().await;
        db.store.declare_subscription(&db.key(), &listener.settings).await.unwrap();
        db.restore_events(100..103, -HOUR).await;
        db.restore_events(103..106, 0).await;
        db.restore_events(106..109, 2).await;
        let cursor = db.restore_events(109..112, HOUR).await;
        let ahead = doc! {"$set": {
            "cursorSequence": cursor, "cursorSequenceEventId": "restored-111",
            "settledSequence": cursor, "settledEventId": "restored-111",
            "discoveryLockedUntil": in_seconds(HOUR),
        }};
        db.collection("subscriptions").update_one(doc! {}, ahead).await.unwrap();
        db
    }

    async fn state(&self) -> serde_json::Value {
        self.json(&on_pair(&["status"])).await["subscriptions"][0]["state"].take()
    }

    /// Waits until the mark has passed the events that are published by now.
    async fn wait_settled(&self) {
        let now = stamp(1);
        until_equal("the mark", true, async || self.subscription().await.settled.sequence > now)
            .await;
    }
}

fn settling() -> Listener {
    settling_in(Duration::from_millis(500))
}

#[tokio::test]
async fn new_events_are_delivered_once_and_restored_ones_stay_done() {
    let run = async |listener: Listener| {
        let (db, inbox) = (TestDb::restored(&listener).await, Inbox::default());
        db.publish(0..3).await;
        assert_eq!(db.state().await, "ClockBehind");
        for n in 3..5 {
            let pulse = db.pulse().await;
            inbox.accept_all(&pulse, listener.clone()).await;
            inbox.wait_calls(n as usize).await;
            db.wait_settled().await;
            db.publish(n..n + 1).await;
            inbox.wait_calls(n as usize + 1).await;
            assert_eq!(db.state().await, "Running");
            pulse.close().await;
        }
        inbox.assert_once_each(0..5);
    };
    tokio::join!(run(settling()), run(batched(settling(), 2)));
}

#[tokio::test]
async fn a_restored_backlog_that_is_stamped_in_the_future_hides_no_new_event() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    db.restore_events(0..3, HOUR).await;
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, settling().at_most_once()).await;
    inbox.wait_calls(3).await;
    db.wait_settled().await;
    db.publish(3..5).await;
    inbox.wait_calls(5).await;
    inbox.assert_once_each(0..5);
}

#[tokio::test]
async fn restored_deliveries_do_not_wait_for_the_old_clock() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    db.restore_events(0..2, HOUR).await;
    db.discover_only(quick(), &"restored-1".into()).await;
    let unseen = doc! {"$unset": {"restore": ""}};
    db.collection("subscriptions").update_one(doc! {}, unseen).await.unwrap();
    let then = in_seconds(HOUR);
    let queued = doc! {"$set": {"updatedAt": then, "nextAttemptAt": then}};
    db.collection("deliveries").update_many(doc! {}, queued).await.unwrap();
    let claimed = doc! {"$set": {
        "status": "v2-processing", "attempt": 1, "lockToken": "gone", "lockOwner": "gone",
        "startedAt": then, "lockedAt": then, "heartbeatAt": then, "lockedUntil": then,
    }};
    db.collection("deliveries").update_one(doc! {}, claimed).await.unwrap();
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick()).await;
    inbox.wait_calls(2).await;
    inbox.assert_once_each(0..2);
}

#[tokio::test]
async fn ordered_and_at_most_once_subscriptions_stop_until_the_command_is_run() {
    let run = async |listener: Listener| {
        let (db, inbox) = (TestDb::restored(&listener).await, Inbox::default());
        db.publish(0..3).await;
        let pulse = db.pulse().await;
        inbox.accept_all(&pulse, listener).await;
        let command = format!("pulse resume-after-restore --group {GROUP} --topic {TOPIC}");
        eventually("the command to run", async || {
            let ran = db.run(&["doctor"]).await;
            if ran.out.contains(&command) { Ok(ran.fails("1 error")) } else { Err(ran.out) }
        })
        .await;
        assert_eq!(db.state().await, "ClockBehind");
        assert!(db.run(&on_pair(&["status"])).await.err.contains(&command));
        assert_eq!(inbox.calls(), []);

        db.run(&on_pair(&["resume-after-restore", "--yes"])).await.ok();
        inbox.wait_calls(3).await;
        db.publish(3..4).await;
        inbox.wait_calls(4).await;
        inbox.assert_once_each(0..4);
        assert_eq!(db.state().await, "Running");
        db.run(&on_pair(&["resume-after-restore", "--yes"])).await.fails("has not stopped");
    };
    tokio::join!(run(settling().ordered(true)), run(settling().at_most_once()));
}

#[tokio::test]
async fn where_restored_events_cannot_be_told_from_new_ones_the_command_asks_for_a_time() {
    let (db, inbox) = (TestDb::restored(&settling()).await, Inbox::default());
    db.collection("events").delete_many(doc! {"data.n": {"$gte": 103}}).await.unwrap();
    db.publish(0..3).await;
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, settling()).await;
    eventually("the command to run", async || {
        let out = db.run(&["doctor"]).await.out;
        if out.contains("--since") { Ok(()) } else { Err(out) }
    })
    .await;
    db.run(&on_pair(&["resume-after-restore", "--yes"])).await.fails("--since");
    db.run(&on_pair(&["resume-after-restore", "--since", "10m", "--yes"])).await.ok();
    inbox.wait_calls(3).await;
    db.wait_settled().await;
    inbox.assert_once_each(0..3);
}

#[tokio::test]
async fn a_seek_to_latest_before_the_clock_has_caught_up_hides_and_repeats_nothing() {
    let (db, inbox) = (TestDb::restored(&settling()).await, Inbox::default());
    let pulse = db.pulse().await;
    db.publish(0..2).await;
    inbox.accept_all(&pulse, settling()).await;
    inbox.wait_calls(2).await;
    db.wait_settled().await;
    db.run(&on_pair(&["seek", "--to", "latest", "--yes"])).await.ok();
    db.publish(2..4).await;
    inbox.wait_calls(4).await;
    db.wait_settled().await;
    inbox.assert_once_each(0..4);
}

#[tokio::test]
async fn a_change_of_settings_after_a_seek_to_latest_hides_no_event() {
    let (db, inbox) = (TestDb::restored(&settling()).await, Inbox::default());
    let first = db.pulse().await;
    db.publish(0..2).await;
    inbox.accept_all(&first, settling()).await;
    inbox.wait_calls(2).await;
    db.wait_settled().await;
    first.close().await;
    db.run(&on_pair(&["seek", "--to", "latest", "--yes"])).await.ok();
    db.publish(2..4).await;
    // Stamps count whole seconds.
    tokio::time::sleep(Duration::from_millis(1100)).await;
    let second = db.pulse().await;
    inbox.accept_all(&second, settling().config_version(5)).await;
    inbox.wait_calls(4).await;
    db.wait_settled().await;
    inbox.assert_once_each(0..4);
}

#[tokio::test]
#[ignore = "mongod 8.0 hangs under libfaketime, so make test-mongodb-7 runs it"]
async fn a_standalone_server_whose_time_of_day_steps_back_does_not_look_restored() {
    let offset = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&offset, "+0").unwrap();
    let server = Servers::standalone_with_clock(offset.path()).await;
    let db = TestDb::on(&server.uri).await;
    db.publish(0..1).await;
    db.consume_all(quick(), |_| false).await;
    std::fs::write(&offset, "-1m").unwrap();
    until_equal("the step back", true, async || {
        let hello = server.admin(doc! {"hello": 1}).await;
        *hello.get_datetime("localTime").unwrap() < in_seconds(-30)
    })
    .await;
    assert_ne!(db.state().await, "ClockBehind");
}
