//! Events that expire before they are delivered go on record.
//!
//! MongoDB's TTL monitor runs once a minute, so these tests delete the events in its place.

use std::time::Duration;

use bson::{DateTime, doc};
use pulse::{EventId, Listener};
use serde_json::{Value, json};

use super::{batched, column, on_pair};
use crate::support::*;

const DAY_MS: i64 = 24 * 3600 * 1000;

fn checking_often() -> Listener {
    settling_in(pulse::model::SETTLE_LAG)
}

impl TestDb {
    pub(super) async fn expire(&self, ids: &[EventId]) {
        let ids: Vec<_> = ids.iter().map(EventId::as_str).collect();
        self.collection("events").delete_many(doc! {"_id": {"$in": ids}}).await.unwrap();
    }

    async fn expired(&self) -> Value {
        self.json(&on_pair(&["status"])).await["subscriptions"][0]["expired"].take()
    }

    /// Waits for a check that began after this call.
    async fn wait_expiry_check(&self) {
        let later = doc! {"expiryCheck.at": {"$gt": self.store.now()}};
        until_equal("a check", 1, async || self.count("subscriptions", later.clone()).await).await;
    }

    /// As if the subscription had been made long ago, and no process had run for this many days.
    async fn unattended_for(&self, days: i64) {
        let then = DateTime::now().saturating_add_millis(-days * DAY_MS);
        let cursor = pulse::model::Position::before(then).sequence;
        let aged = doc! {"$set": {
            "expiryCheck.at": then, "createdAt": then,
            "cursorSequence": cursor, "settledSequence": cursor,
        }};
        self.collection("subscriptions").update_one(doc! {}, aged).await.unwrap();
    }
}

#[tokio::test]
async fn every_owed_event_that_expires_is_counted_once() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let ids = db.publish(0..5000).await;
    let paused = db.pulse().await;
    inbox.accept_all(&paused, Listener { paused: true, ..checking_often() }).await;
    db.wait_cursor(&ids[1023]).await;
    db.expire(&ids[..4990]).await;
    until_equal("the loss", json!(3966), async || db.expired().await["events"].take()).await;
    paused.close().await;

    // The first 1,024 have deliveries, and are counted when a worker finds their events gone.
    let running = db.pulse().await;
    inbox.accept_all(&running, checking_often()).await;
    db.wait_drained().await;
    until_equal("the loss", json!(4990), async || db.expired().await["events"].take()).await;
    db.wait_expiry_check().await;
    inbox.assert_once_each(4990..5000);
    let expired = db.expired().await;
    assert_eq!((&expired["events"], &expired["maybeMore"]), (&json!(4990), &json!(false)));
    assert!(db.run(&on_pair(&["status"])).await.ok().contains("EventsExpired"));
    assert!(db.run(&["doctor"]).await.fails("1 error").out.contains("4990 events"));

    let yesterday = DateTime::now().saturating_add_millis(-DAY_MS - 60_000);
    let aged = doc! {"$set": {"expired.noticedAt": yesterday}};
    db.collection("subscriptions").update_one(doc! {}, aged).await.unwrap();
    assert_eq!(db.json(&on_pair(&["status"])).await["subscriptions"][0]["state"], "Running");
    let findings = db.json(&["doctor"]).await["findings"].take();
    assert_eq!(column(&findings, "check"), ["EventsExpired"]);
    assert_eq!(column(&findings, "severity"), ["note"]);
}

#[tokio::test]
async fn expired_members_of_a_batch_that_succeeds_are_counted() {
    let db = TestDb::new().await;
    let ids = db.publish(0..10).await;
    db.discover_only(batched(quick(), 10), &ids[9]).await;
    db.expire(&ids[..4]).await;
    db.consume_all(batched(quick(), 10), |_| false).await;
    assert_eq!(db.expired().await["events"], 4);
}

#[tokio::test]
async fn events_that_expire_after_their_delivery_are_no_loss() {
    for listener in [checking_often(), batched(checking_often(), 7)] {
        let (db, inbox) = (TestDb::new().await, Inbox::default());
        let ids = db.publish(0..50).await;
        // Its first check counts all 50 as owed, and it makes no second one.
        let seldom = Listener { settings: listener.settings.clone(), ..quick() };
        db.consume_all(seldom, |_| false).await;
        db.expire(&ids).await;
        let pulse = db.pulse().await;
        inbox.accept_all(&pulse, listener).await;
        db.wait_expiry_check().await;
        assert_eq!(db.expired().await, Value::Null);
    }
}

#[tokio::test]
async fn after_a_time_with_no_process_the_period_that_may_be_lost_is_reported() {
    let db = TestDb::new().await;
    let ids = db.publish(0..1).await;
    db.consume_all(quick(), |_| false).await;
    db.expire(&ids).await;
    db.unattended_for(6).await;
    assert_eq!(db.expired().await, Value::Null, "events are kept for seven days");

    db.unattended_for(10).await;
    let assert_reported = |expired: Value| {
        assert_eq!((&expired["events"], &expired["maybeMore"]), (&json!(0), &json!(true)));
        let time = |name| expired[name].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
        assert_eq!(time("until").duration_since(time("from")).as_hours(), 72, "{expired}");
    };
    assert_reported(db.expired().await);
    db.publish(1..2).await;
    db.consume_all(quick(), |_| false).await;
    assert_reported(db.expired().await);
}

#[tokio::test]
async fn a_quiet_subscription_that_node_served_raises_no_alarm() {
    let db = TestDb::new().await;
    let ids = db.publish(0..1).await;
    db.consume_all(quick(), |_| false).await;
    db.expire(&ids).await;
    db.unattended_for(10).await;
    let until = DateTime::now().saturating_add_duration(Duration::from_hours(1));
    let node = doc! {"$set": {"discoveryLockToken": "node", "discoveryLockedUntil": until}};
    db.collection("subscriptions").update_one(doc! {}, node).await.unwrap();
    assert_eq!(db.expired().await, Value::Null);
    db.publish(1..2).await;
    db.consume_all(quick(), |_| false).await;
    assert_eq!(db.expired().await, Value::Null);
}

#[tokio::test]
async fn checks_with_no_worker_count_a_deletion_that_is_under_way_exactly() {
    let db = TestDb::new().await;
    let ids = db.publish(0..2000).await;
    db.store.declare_subscription(&db.key(), &quick().settings).await.unwrap();
    // This is what the operator calls.
    let check = async || {
        let expired = db.store.check_expiry(&db.subscription().await, Duration::ZERO).await;
        expired.unwrap().map(|it| (it.events, it.maybe_more))
    };
    assert_eq!(check().await, None);
    for ids in ids.chunks(200) {
        tokio::join!(db.expire(ids), check(), check());
    }
    until_equal("the loss", Some((2000, false)), check).await;
}

#[tokio::test]
async fn a_loss_is_recorded_once_although_its_write_fails_and_then_goes_unconfirmed() {
    let server = Servers::standalone().await;
    let db = TestDb::on(&server.uri).await;
    let ids = db.publish(0..1).await;
    db.discover_only(quick(), &ids[0]).await;
    db.expire(&ids).await;
    let subscriptions = db.collection("subscriptions");
    let allow_only = async |validator: bson::Document| {
        let command = doc! {"collMod": subscriptions.name(), "validator": validator};
        db.db.run_command(command).await.unwrap();
    };
    allow_only(doc! {"expired": {"$exists": false}}).await;
    let pulse = db.pulse().await;
    Inbox::default().accept_all(&pulse, quick()).await;
    db.wait_status("v2-error", 1).await;
    tokio::time::sleep(Duration::from_millis(500)).await;

    let data = doc! {
        "failCommands": ["findAndModify"], "writeConcernError": {"code": 64, "errmsg": "no answer"},
    };
    server
        .admin(doc! {"configureFailPoint": "failCommand", "mode": "alwaysOn", "data": data})
        .await;
    allow_only(doc! {}).await;
    let lost = async || db.subscription().await.expired_events().map(|it| it.events);
    until_equal("the loss", Some(1), lost).await;
    server.admin(doc! {"configureFailPoint": "failCommand", "mode": "off"}).await;
    // Closing waits until the outcome has been stored.
    pulse.close().await;
    assert_eq!(lost().await, Some(1));
}

#[tokio::test]
async fn a_replay_does_not_hide_owed_events_that_have_expired() {
    for (listener, check_again) in [(quick(), true), (batched(quick(), 3), true), (quick(), false)]
    {
        let (db, inbox) = (TestDb::new().await, Inbox::default());
        let ids = db.publish(0..10).await;
        db.discover_only(listener.clone(), &ids[9]).await;
        // The first check has counted the events as having no delivery, and a later one does not.
        if check_again {
            db.store.check_expiry(&db.subscription().await, Duration::ZERO).await.unwrap();
        }
        db.expire(&ids[..4]).await;
        db.run(&on_pair(&["seek", "--to", "earliest", "--yes"])).await.ok();
        db.store.check_expiry(&db.subscription().await, Duration::ZERO).await.unwrap();
        let pulse = db.pulse().await;
        inbox.accept_all(&pulse, listener).await;
        inbox.wait_calls(6).await;
        db.wait_drained().await;
        pulse.close().await;
        inbox.assert_once_each(4..10);
        assert_eq!(db.expired().await["events"], 4);
    }
}

#[tokio::test]
async fn an_old_backlog_that_outlasts_the_newest_event_raises_no_alarm() {
    let days_from_now = |days: i64| DateTime::now().saturating_add_millis(days * DAY_MS);
    for expiry in [doc! {}, doc! {"expiresAt": days_from_now(20)}] {
        let db = TestDb::new().await;
        db.publish(0..1).await;
        db.consume_all(quick(), |_| false).await;
        db.unattended_for(10).await;
        let mut old = doc! {
            "_id": "old", "topic": TOPIC, "data": {"n": 1}, "createdAt": days_from_now(-9),
            "sequence": pulse::model::Position::before(days_from_now(-9)).sequence,
        };
        old.extend(expiry);
        db.collection("events").insert_one(old).await.unwrap();
        assert_eq!(db.expired().await, Value::Null);
    }
}

#[tokio::test]
async fn a_success_list_of_later_events_hides_no_loss() {
    let db = TestDb::new().await;
    db.publish(0..1).await;
    db.consume_all(quick(), |_| false).await;
    let ids = db.publish(1..51).await;
    db.store.check_expiry(&db.subscription().await, Duration::ZERO).await.unwrap();
    db.expire(&ids[..20]).await;
    db.publish(51..500).await;
    db.consume_all(quick(), |_| false).await;
    db.store.check_expiry(&db.subscription().await, Duration::ZERO).await.unwrap();
    assert_eq!(db.expired().await["events"], 20);
}
