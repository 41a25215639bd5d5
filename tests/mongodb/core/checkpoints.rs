//! The leader calls first, and records successes afterwards in lists.

use std::collections::HashSet;

use bson::doc;
use pulse::{
    HandlerError, Listener, NewEvent, Received,
    admin::{AttemptStatus, History, HistoryQuery},
};
use tokio_util::sync::CancellationToken;

use crate::support::*;

#[tokio::test]
async fn successes_share_documents_and_a_failing_or_long_call_has_its_own() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let ids = db.publish(0..3000).await;
    let (pulse, release) = (db.pulse().await, CancellationToken::new());
    let held = release.clone();
    let answer = move |event: Received<Numbered>| {
        let held = held.clone();
        async move {
            match event.data.n {
                1000 => return Err(HandlerError::reject("no price")),
                2000 => held.cancelled().await,
                _ => {}
            }
            Ok(())
        }
    };
    inbox.subscribe(&pulse, quick(), answer).await;
    db.wait_status("v2-success", 2998).await;
    db.wait_status("v2-error", 1).await;
    db.wait_cursor(&ids[2999]).await;
    let backlog = db.backlog().await;
    assert_eq!((backlog.total(), backlog.in_flight, backlog.dead_letters), (1, 1, 1));
    for own in [&ids[1000], &ids[2000]] {
        assert!(!db.delivery(own).await.contains_key("eventIds"));
    }
    assert!(db.count("deliveries", doc! {"successList": true}).await > 1500);
    release.cancel();
    db.wait_status("v2-success", 2999).await;
    inbox.assert_once_each(0..3000);
}

#[tokio::test]
async fn a_leader_that_stops_after_its_lease_has_run_out_still_records_its_calls() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick()).await;
    db.wait_cursor(&db.publish(0..1).await[0]).await;
    let mut session = db.db.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    let subscriptions = db.collection("subscriptions");
    let lock = subscriptions.update_one(doc! {}, doc! {"$set": {"locked": true}});
    lock.session(&mut session).await.unwrap();
    // The later calls come after the checkpoint that waits for the lock.
    for n in 1..20 {
        db.publish(n..n + 1).await;
        inbox.wait_calls(n as usize + 1).await;
    }
    let run_out = || doc! {"discoveryLockedUntil": {"$lt": db.store.now()}};
    until_equal("leases that have run out", 1, async || db.count("subscriptions", run_out()).await)
        .await;

    let ((), unlocked) = tokio::join!(pulse.close(), session.abort_transaction().into_future());
    unlocked.unwrap();
    let successor = db.pulse().await;
    inbox.accept_all(&successor, quick()).await;
    db.wait_cursor(&db.publish(20..21).await[0]).await;
    inbox.wait_calls(21).await;
    inbox.assert_once_each(0..21);
}

#[tokio::test]
async fn history_has_a_record_for_each_event_of_a_list() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let ids = db.publish(0..300).await;
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick()).await;
    db.wait_status("v2-success", 300).await;

    let (history, mut seen) = (History::new(db.store.clone()), Vec::new());
    let mut query = HistoryQuery { limit: Some(70), ..Default::default() };
    loop {
        let page = history.find(query.clone()).await.unwrap();
        seen.extend(page.records.into_iter().map(|record| record.event_id));
        query.cursor = page.next_cursor;
        if query.cursor.is_none() {
            break;
        }
    }
    assert_eq!(seen.len(), 300);
    assert_eq!(HashSet::<_>::from_iter(&seen), HashSet::from_iter(&ids));

    let list = db.find("deliveries", doc! {"successList": true}).await.pop().expect("no list");
    let member = list.get_array("eventIds").unwrap()[0].as_str().unwrap();
    let query = HistoryQuery { event_id: Some(member.into()), ..Default::default() };
    let records = history.find(query).await.unwrap().records;
    let found: Vec<_> = records.iter().map(|it| (it.event_id.as_str(), it.status)).collect();
    assert_eq!(found, [(member, AttemptStatus::Success)]);
}

/// Replaces the only worker four times while it drains this many events.
async fn restart_while_draining(db: &TestDb, listener: Listener, events: usize) -> Inbox {
    let inbox = Inbox::default();
    for round in 1..=5 {
        let pulse = db.pulse().await;
        inbox.accept_all(&pulse, listener.clone()).await;
        inbox.wait_calls((inbox.calls().len() + 1).max(events * round / 5).min(events)).await;
        pulse.close().await;
    }
    assert_eq!(db.backlog().await.total(), 0);
    inbox.assert_once_each(0..events as u32);
    assert!(inbox.calls().iter().all(|(_, attempt)| *attempt == 1));
    inbox
}

#[tokio::test]
async fn restarts_at_full_speed_repeat_nothing_and_use_no_attempt() {
    let db = TestDb::new().await;
    db.publish(0..20_000).await;
    restart_while_draining(&db, quick(), 20_000).await;
}

#[tokio::test]
async fn restarts_at_full_speed_keep_each_key_in_order() {
    let db = TestDb::for_ordering().await;
    let events = (0..2000).map(|n| NewEvent::new(TOPIC, &doc! {"n": n, "key": n % 20}).unwrap());
    db.publisher().await.publish_many(events).await.unwrap();
    let listener = quick().ordering_key("data.key".parse().unwrap());
    let numbers = restart_while_draining(&db, listener, 2000).await.numbers();
    for key in 0..20 {
        assert!(numbers.iter().filter(|n| *n % 20 == key).is_sorted(), "key {key}");
    }
}
