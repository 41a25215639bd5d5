//! What is asked of MongoDB whatever the URI says, and writes whose answers are lost.

use std::time::Duration;

use bson::{Document, doc};
use futures::TryStreamExt;
use tokio_util::sync::CancellationToken;

use crate::support::*;

/// How many of this test's operations are under way and match.
async fn operations(db: &TestDb, mut filter: Document) -> usize {
    filter.insert("appName", db.db.name());
    let pipeline = [doc! {"$currentOp": {}}, doc! {"$match": filter}];
    let found = db.db.client().database("admin").aggregate(pipeline).await.unwrap();
    found.try_collect::<Vec<_>>().await.unwrap().len()
}

#[tokio::test]
async fn options_meant_for_other_clients_stop_nothing_and_a_stream_does_not_fill_the_pool() {
    let (mut db, inbox) = (TestDb::new().await, Inbox::default());
    db.uri += "&maxPoolSize=1&socketTimeoutMS=5000&readConcernLevel=majority";
    let pulse = db.pulse().await;
    for topic in ["a", "b", TOPIC] {
        let mut listener = quick_on(topic);
        listener.tuning.change_stream = true;
        inbox.accept_all(&pulse, listener).await;
    }
    until_equal("waiting streams", 1, async || operations(&db, doc! {"op": "getmore"}).await).await;
    db.publish(0..1).await;
    db.wait_status("v2-success", 1).await;
    pulse.store().index_build_progress().await.unwrap();
}

#[tokio::test]
async fn while_no_majority_follows_locks_are_kept_and_events_and_outcomes_wait() {
    let servers = Servers::replica_set(3).await;
    servers.admin(doc! {"setDefaultRWConcern": 1, "defaultWriteConcern": {"w": 1}}).await;
    let (db, inbox) = (TestDb::on(&servers.uri).await, Inbox::default());
    let (pulse, release) = (db.pulse().await, CancellationToken::new());
    let mut listener = quick();
    listener.tuning.lock_timeout = Duration::from_secs(6);
    inbox.hold_until(&pulse, listener, &release).await;
    let first = db.publish(0..1).await.remove(0);
    inbox.wait_calls(1).await;
    db.wait_cursor(&first).await;

    servers.stop_replication(true).await;
    let stamp = bson::Timestamp { time: 0, increment: 0 };
    let unsafe_event = doc! {"_id": "e", "topic": TOPIC, "sequence": stamp, "data": {"n": 1}};
    db.collection("events").insert_one(unsafe_event).await.unwrap();
    let stalled = db.store.now();
    until_equal("a later renewal", true, async || {
        let renewed = *db.delivery(&first).await.get_datetime("heartbeatAt").unwrap();
        renewed.saturating_duration_since(stalled) > Duration::from_secs(4)
    })
    .await;
    release.cancel();
    let waiting = doc! {"command.update": "orionjs.pulse.deliveries", "secs_running": {"$gte": 1}};
    until_equal("a waiting outcome", true, async || operations(&db, waiting.clone()).await > 0)
        .await;
    assert_eq!(db.store.newest_position(TOPIC).await.unwrap().unwrap().event_id, first);
    assert_eq!(db.count("deliveries", doc! {}).await, 1);

    servers.stop_replication(false).await;
    db.wait_status("v2-success", 2).await;
    inbox.assert_once_each(0..2);
}

/// With a lock of an hour and no retries, so that the reaper cannot make up for either.
#[tokio::test]
async fn an_unconfirmed_claim_is_handed_back_and_a_lost_outcome_is_written_again() {
    let server = Servers::replica_set(1).await;
    let (db, inbox) = (TestDb::on(&server.uri).await, Inbox::default());
    let mut listener = quick().max_retries(0);
    listener.tuning.lock_timeout = Duration::from_hours(1);
    let id = db.publish(0..1).await.remove(0);
    db.discover_only(listener.clone(), &id).await;
    let fail_updates = async |times: i32, mut how: Document| {
        let deliveries = db.collection("deliveries").namespace().to_string();
        how.extend(doc! {"failCommands": ["update"], "namespace": deliveries});
        let mode = doc! {"times": times};
        let command = doc! {"configureFailPoint": "failCommand", "mode": mode, "data": how};
        server.admin(command).await.get_i32("count").unwrap()
    };

    fail_updates(1, doc! {"writeConcernError": {"code": 64, "errmsg": "timed out"}}).await;
    let (pulse, release) = (db.pulse().await, CancellationToken::new());
    inbox.hold_until(&pulse, listener, &release).await;
    inbox.wait_calls(1).await;
    assert_eq!(fail_updates(3, doc! {"closeConnection": true}).await, 1, "the claim did not fail");
    release.cancel();
    db.wait_status("v2-success", 1).await;
    assert_eq!(inbox.calls(), [(0, 1)]);
}
